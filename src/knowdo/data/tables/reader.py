"""Opening a file as tables, going by what it holds and not by its name."""

import codecs
import io
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from knowdo.core.errors import InputError
from knowdo.data import permissions
from knowdo.data.files import wide_encoding
from knowdo.data.tables.delimited import delimited_table
from knowdo.data.tables.json_rows import json_tables
from knowdo.data.tables.rows import MAX_CELL, MAX_LINE, MAX_WHOLE, Origin, ReadOptions, Table
from knowdo.data.tables.workbook import workbook_tables

_CHUNK = 1 << 20
_EVIDENCE = 1 << 16
_HIGH_LINE = re.compile(rb"^[\0-\t\x0b-\x7f]*+[\x80-\xff].*", re.M)
_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\x84][\x80-\xbf]|\A\xef\xbb\xbf")
# What other code pages look like when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"[\ufffd\u0192\u02c6\u02dc\u2020\u2021\xa4\xa6\xa8\xac\xaf\xb8]"
    r"|[\xc0-\xff]{4}|[^\0-\x7f]{6}|[a-z][\xc0-\xd6\xd8-\xde\u201a\u201e\u0152\u0160\u0178\u017d]"
    r"|[A-Za-z][\u201a\u201e\u2030\u2039\u203a\xa1-\xa3\xa5\xa7\xb1\xb3\xb6\xb9\xbc-\xbf][a-z]"
    r"|[\xa3\xa5\xb1\xb3\xb6\xb9][a-z\xe0-\xff]{2}|[a-z]{3}[\xb1\xb3\xb6\xb9]"
)
_AS_NUL = "knowdo.nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", getattr(error, "end", 0)))


def encoding_of(file: BinaryIO, name: str, note: Callable[[str], None]) -> str:
    """An encoding in which the whole file decodes."""
    wide = wide_encoding(file.read(4))
    line = _first_fault(file, wide or "utf-8", name)
    if line is None:
        return wide or "utf-8-sig"
    guess = None if wide else _legacy(_beyond_ascii(file))
    if guess is None or _first_fault(file, guess, name) is not None:
        raise InputError(f"{name}, line {line}: cannot tell the text's encoding. Save the file as UTF-8.")
    note(_guessed(guess))
    return guess


def salvaged_text(file: BinaryIO, note: Callable[[str], None]) -> io.TextIOWrapper:
    """The file as text, with a NUL for each byte that does not decode."""
    start = file.read(4)
    encoding = wide_encoding(start) if any(start) else None
    if not encoding and _first_fault(file, "utf-8") is not None:
        evidence = _beyond_ascii(file)
        lines = evidence.decode(errors=_AS_NUL).splitlines()
        if 2 * sum("\0" in line for line in lines) > len(lines) and (encoding := _legacy(evidence)):
            note(_guessed(encoding))
    file.seek(0)
    return io.TextIOWrapper(file, encoding or "utf-8-sig", _AS_NUL)


def _guessed(encoding: str) -> str:
    return f"The text is not UTF-8 and was read as {encoding}. If letters look wrong, save it as UTF-8."


def _first_fault(file: BinaryIO, encoding: str, name: str | None = None) -> int | None:
    """The first line that does not decode. Given the file's name, it also refuses a NUL."""
    file.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    while True:
        chunk = file.read(_CHUNK)
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            if name and b"\0" in chunk and not encoding.startswith(("utf-16", "utf-32")):
                raise _binary(name, line + chunk.count(b"\n", 0, chunk.index(0))) from None
            return line + error.object.count(b"\n", 0, error.start)
        if name and "\0" in text:
            raise _binary(name, line + text.count("\n", 0, text.index("\0")))
        if not chunk:
            return None
        line += text.count("\n")


def _binary(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: a NUL byte, which text does not hold. Remove it, or save the data as CSV, "
        "xlsx, JSON or JSON Lines."
    )


def _beyond_ascii(file: BinaryIO) -> bytes:
    """The first lines that say anything about the encoding."""
    file.seek(0)
    found = b""
    while len(found) < _EVIDENCE and (chunk := file.read(_CHUNK) + file.readline(_CHUNK)):
        found += b"".join(line + b"\n" for line in _HIGH_LINE.findall(chunk))
    return found[: found.find(b"\n", _EVIDENCE) + 1 or None]


def _legacy(data: bytes) -> str | None:
    if data.startswith(codecs.BOM_UTF8):
        return None
    if not _NOT_WESTERN.search(data.decode("cp1252", "replace")):
        # UTF-8 with a stray byte would come out as Windows-1252 nonsense.
        return None if _UTF8.search(data) else "cp1252"
    from charset_normalizer import from_bytes

    matches = sorted(from_bytes(data[:_EVIDENCE], threshold=0.1), key=lambda match: -match.coherence)
    if not matches or matches[0].coherence < 0.5 or len(data) - len(data.decode("ascii", "ignore")) < 40:
        return None
    rivals = [match for match in matches[1:] if str(match) != str(matches[0])]
    return None if rivals and rivals[0].coherence > matches[0].coherence - 0.1 else matches[0].encoding


_JSON = re.compile(r"""[\s\ufeff\x1e]*(\{\s*(["'}/\u201c]|\w+\s*:|$)|\[\s*([\[\]{"/]|$))""")
_PROLOGUE = re.compile(r"(?:[ \t]*(?:(?:```|//|#).*)?\n)*")
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|html|table)", re.I)
_OTHER = (
    (b"\xd0\xcf\x11\xe0", "an old or password-protected Office file. Save it as xlsx without a password"),
    (b"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (b"\x28\xb5\x2f\xfd", "compressed with Zstandard. Unpack it first"),
    (b"PAR1", "a Parquet file. Save it as CSV or JSON Lines"),
    (b"%PDF", "a PDF. Save the table as CSV or xlsx"),
    (b"{\\rtf", "rich text. Save it as plain text"),
    (b"version https://git-lfs", "a Git LFS pointer. Fetch the data with git lfs pull"),
)


def read_tables(path: Path, reading: ReadOptions) -> Iterator[Table]:
    """The file's tables: one for most text, one a sheet in a workbook, none if it is blank.

    Delimited text and JSON Lines are streamed, so read a table's rows before asking for the next table.
    """
    permissions.inherit(path)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a regular file. Save the data to a file and name that.")
        if status.st_size > reading.limit:
            raise InputError(f"{path} is larger than the limit of {reading.limit:,} bytes. Split it.")
        file = path.open("rb")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}. Check the path."
        ) from None
    with file:
        yield from _tables(file, str(path), status.st_size, reading)


def _tables(file: BinaryIO, name: str, size: int, reading: ReadOptions) -> Iterator[Table]:
    if is_archive(file, name):
        yield from workbook_tables(file, name, reading)
        return
    encoding = encoding_of(file, name, reading.note)
    file.seek(0)
    with io.TextIOWrapper(file, encoding) as text:
        yield from text_tables(text, name, size, reading)


def is_archive(file: BinaryIO, name: str) -> bool:
    """Whether it is a zip file, as a workbook is. Well-known formats that hold no table are refused."""
    start = file.read(32)
    file.seek(0)
    for mark, what in _OTHER:
        if start.startswith(mark):
            raise InputError(f"{name} is {what}.")
    return start.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def lines_above_json(text: TextIO, name: str) -> int | None:
    """How many lines of comments come before the JSON; None if the text is not JSON."""
    text.seek(0)
    opening = text.read(4096).lstrip("\ufeff")
    text.seek(0)
    if _MARKUP.match(opening):
        raise InputError(f"{name} is HTML or XML. Save the table as CSV or xlsx.")
    body = _PROLOGUE.sub("", opening, count=1)
    return opening.count("\n") - body.count("\n") if body.strip() and _JSON.match(body) else None


def text_tables(text: TextIO, name: str, size: int, reading: ReadOptions) -> Iterator[Table]:
    above = lines_above_json(text, name)
    if above is not None:
        # A whole document may stand on one line.
        lines = lines_of(text, name, MAX_WHOLE if size <= MAX_WHOLE else MAX_LINE, reading)
        blanked = ("\n" if i < above or line.rstrip() == "```" else line for i, line in enumerate(lines))
        yield from json_tables(blanked, name, size, reading)
    elif table := delimited_table(lines_of(text, name, MAX_LINE, reading), name, reading):
        yield table


def lines_of(text: TextIO, name: str, longest: int, reading: ReadOptions) -> Iterator[str]:
    """A line that is salvaged comes out blank, so that the others keep their numbers."""
    number = 0
    while line := text.readline(longest + 1):
        number += 1
        if len(line) > longest:
            error = Origin(name).error(number, f"longer than the limit of {longest:,} characters. Split it.")
            if not reading.salvage:
                raise error
            while line and not line.endswith("\n"):
                line = text.readline(MAX_CELL)
        elif "\0" in line:
            error = Origin(name).error(number, "it holds a NUL or a byte that is not text.")
        else:
            yield line.lstrip("\ufeff").rstrip("\x1a")
            continue
        reading.bad(error)
        yield "\n"
