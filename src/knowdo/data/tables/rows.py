"""The types that every table format is read into: tables of rows that know their file and line."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from knowdo.core.errors import InputError, one_line

MAX_CELL = 1_000_000
MAX_LINE = 16_000_000
MAX_DEPTH = 64
MAX_WHOLE = 100_000_000
"""The most bytes of a JSON document or an unpacked workbook, which are held in memory whole."""

CLASH: Any = object()
"""The value of a cell whose row has two columns of that name, with different values."""


def refuse(error: InputError) -> NoReturn:
    """Stop reading at a bad row, which is the default."""
    raise error from None


@dataclass(frozen=True)
class ReadOptions:
    """Which columns the caller expects, and how it is told about assumptions and bad rows."""

    known: frozenset[str]
    """The keys of the expected columns, by which a header is told from a title."""
    limit: int
    """The most bytes that a file may have."""
    note: Callable[[str], None] = field(default=lambda _: None)
    bad: Callable[[InputError], None] = refuse
    """Called for each row that cannot be split into cells; reading goes on if it returns."""
    salvage: bool = False
    """Whether damage that a crash leaves, such as a NUL byte or an open quote, loses only its own line."""
    chats: bool = False
    """Whether a list of messages under a known key is a cell, and not a table of its own."""
    totals: bool = False
    """Whether rows of totals are kept, because the caller recognises them by their numbers."""


@dataclass(frozen=True)
class Origin:
    """Where a table came from, for messages."""

    file: str
    unit: str = "line"
    """What a row's number counts: `line`, `row` or `item`."""
    part: str = ""
    """Which table, in a file that can hold several: "sheet 'Data'"."""
    separator: str = ""

    def __str__(self) -> str:
        return f"{self.file}, {self.part}" if self.part else self.file

    def error(self, number: int, message: str) -> InputError:
        """An error that names this table and the row with this number."""
        return InputError(f"{self}, {self.unit} {number}: {message}")


class Row(NamedTuple):
    """One row of a table, and where it came from."""

    origin: Origin
    number: int
    cells: Mapping[str, Any]
    """The values by column key. Text files give strings, and workbooks and JSON give typed values too."""

    def error(self, message: str) -> InputError:
        """An error that names this row."""
        return self.origin.error(self.number, message)

    def get(self, column: str | None) -> Any:
        """The cell under a column's key, with text stripped; None if it is blank or absent."""
        value = None if column is None else self.cells.get(column)
        if isinstance(value, str):
            return value.strip() or None
        if value is CLASH:
            raise self.error(f"two columns are named {column!r} and differ here. Rename one.")
        return value


@dataclass(frozen=True)
class Table:
    """A table's columns, and its rows as a stream."""

    origin: Origin
    columns: Mapping[str, str]
    """Each column's name as written, by its key. In JSON it grows as later rows bring new names."""
    rows: Iterator[Row]
    """They can be read only once, and must be read before the file's next table."""


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """A column's name without case, spacing or punctuation."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"[\W_]+", "", folded) or folded


def cells_by_key(names: list[str], values: list[Any]) -> dict[str, Any]:
    """A row's cells by key, where a key may occur twice. Two different values become `CLASH`."""
    cells: dict[str, Any] = {}
    for name, value in zip(names, values, strict=False):
        cells[name] = value if cells.get(name, value) == value else CLASH
    return cells


def quote_value(value: object) -> str:
    """A value as a short quotation, for a message."""
    return repr(one_line(value, 40))
