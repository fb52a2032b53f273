"""Opening a file as tables. Its format is told from its content, not from its name."""

import io
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from knowdo.core.errors import InputError
from knowdo.data import permissions
from knowdo.data.encoding import NUL_ON_ERROR, detect_encoding, detect_encoding_despite_damage
from knowdo.data.tables.delimited import delimited_table
from knowdo.data.tables.json_rows import json_tables, values_table
from knowdo.data.tables.parquet import is_parquet, parquet_batches
from knowdo.data.tables.rows import MAX_CELL, MAX_LINE, MAX_WHOLE, Origin, ReadOptions, Table
from knowdo.data.tables.workbook import workbook_tables

_JSON = re.compile(r"""[\s\ufeff\x1e]*(\{\s*(["'}/\u201c]|\w+\s*:|$)|\[\s*([\[\]{"/]|$))""")
_PROLOGUE = re.compile(r"(?:[ \t]*(?:(?:```|//|#).*)?\n)*")
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|html|table)", re.I)
_UNSUPPORTED = (
    (b"\xd0\xcf\x11\xe0", "an old or password-protected Office file. Save it as xlsx without a password"),
    (b"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (b"\x28\xb5\x2f\xfd", "compressed with Zstandard. Unpack it first"),
    (b"%PDF", "a PDF. Save the table as CSV or xlsx"),
    (b"{\\rtf", "rich text. Save it as plain text"),
    (b"version https://git-lfs", "a Git LFS pointer. Fetch the data with git lfs pull"),
)


def read_tables(path: Path, options: ReadOptions) -> Iterator[Table]:
    """The file's tables: one for most text, one for each sheet of a workbook, and none if it is blank.

    Delimited text and JSON Lines are streamed, so read a table's rows before asking for the next table.
    """
    permissions.inherit(path)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a regular file. Save the data to a file and name that.")
        if status.st_size > options.limit:
            raise InputError(f"{path} is larger than the limit of {options.limit:,} bytes. Split it.")
        file = path.open("rb")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}. Check the path."
        ) from None
    with file:
        yield from _tables(file, str(path), status.st_size, options)


def _tables(file: BinaryIO, name: str, size: int, options: ReadOptions) -> Iterator[Table]:
    if is_parquet(file):
        rows = (row for batch, _ in parquet_batches(file, name, options.limit) for row in batch)
        yield from values_table(enumerate(rows, 1), Origin(name, "row"), options)
        return
    if is_archive(file, name):
        yield from workbook_tables(file, name, options)
        return
    encoding = detect_encoding(file, name, options.note)
    file.seek(0)
    with io.TextIOWrapper(file, encoding) as text:
        yield from text_tables(text, name, size, options)


def is_archive(file: BinaryIO, name: str) -> bool:
    """Whether it is a zip file, as a workbook is. Well-known formats that hold no table are refused."""
    start = file.read(32)
    file.seek(0)
    for mark, what in _UNSUPPORTED:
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


def text_tables(text: TextIO, name: str, size: int, options: ReadOptions) -> Iterator[Table]:
    """The tables in decoded text, which may be JSON or delimited."""
    above = lines_above_json(text, name)
    if above is not None:
        # A whole document may stand on one line.
        lines = lines_of(text, name, MAX_WHOLE if size <= MAX_WHOLE else MAX_LINE, options)
        blanked = ("\n" if i < above or line.rstrip() == "```" else line for i, line in enumerate(lines))
        yield from json_tables(blanked, name, size, options)
    elif table := delimited_table(lines_of(text, name, MAX_LINE, options), name, options):
        yield table


def open_damaged_text(file: BinaryIO, note: Callable[[str], None]) -> io.TextIOWrapper:
    """Open a log that may be damaged as text, with a NUL in place of each byte that does not decode."""
    encoding = detect_encoding_despite_damage(file, note)
    file.seek(0)
    return io.TextIOWrapper(file, encoding, NUL_ON_ERROR)


def lines_of(text: TextIO, name: str, longest: int, options: ReadOptions) -> Iterator[str]:
    """Yield the lines. One that is damaged or too long is reported and comes out blank, to keep the
    numbering.
    """
    number = 0
    while line := text.readline(longest + 1):
        number += 1
        if len(line) > longest:
            error = Origin(name).error(number, f"longer than the limit of {longest:,} characters. Split it.")
            if not options.salvage:
                raise error
            while line and not line.endswith("\n"):
                line = text.readline(MAX_CELL)
        elif "\0" in line:
            error = Origin(name).error(number, "it holds a NUL or a byte that is not text.")
        else:
            yield line.lstrip("\ufeff").rstrip("\x1a")
            continue
        options.bad(error)
        yield "\n"
