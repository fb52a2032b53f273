"""Telling a text file's encoding without holding the file in memory."""

import codecs
import io
import re
from collections.abc import Callable
from typing import BinaryIO

from knowdo.core.errors import InputError
from knowdo.files.text import wide_encoding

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
