"""What every format is read into: tables of rows that know their place."""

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
"""Bytes of a JSON document or an unpacked workbook, which are held in memory whole."""

CLASH: Any = object()
"""Stands in a cell whose row has two columns of that name, with different values."""


def refuse(error: InputError) -> NoReturn:
    raise error from None


@dataclass(frozen=True)
class ReadOptions:
    """What the caller looks for, and where it hears of what was assumed or could not be read."""

    known: frozenset[str]
    """The keys of the columns that it expects, by which a header is told from a title."""
    limit: int
    """The most bytes that a file may have."""
    note: Callable[[str], None] = field(default=lambda _: None)
    bad: Callable[[InputError], None] = refuse
    """Called for each row that cannot be split into cells; reading goes on if it returns."""
    salvage: bool = False
    """Whether damage that a crash leaves, such as a NUL byte or an open quote, costs only its own line."""
    chats: bool = False
    """Whether a list of messages under a known key is a cell, and not a table of its own."""
    totals: bool = False
    """Whether the caller itself tells a row of totals from data, by its figures."""


@dataclass(frozen=True)
class Origin:
    file: str
    unit: str = "line"
    part: str = ""
    """Which table, in a file that can hold several: "sheet 'Data'"."""
    separator: str = ""

    def __str__(self) -> str:
        return f"{self.file}, {self.part}" if self.part else self.file

    def error(self, number: int, message: str) -> InputError:
        return InputError(f"{self}, {self.unit} {number}: {message}")


class Row(NamedTuple):
    origin: Origin
    number: int
    cells: Mapping[str, Any]
    """By column key. Text files give text; workbooks and JSON give typed values too."""

    def error(self, message: str) -> InputError:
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
    origin: Origin
    columns: Mapping[str, str]
    """Each column's name as written, by its key. In JSON it grows as later rows bring new names."""
    rows: Iterator[Row]
    """Read once, and before the file's next table."""


@lru_cache(maxsize=4096)
def key(name: str) -> str:
    """A column's name without case, spacing or punctuation."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"[\W_]+", "", folded) or folded


def keyed(names: list[str], values: list[Any]) -> dict[str, Any]:
    """The cells of a row in which a key may occur twice."""
    cells: dict[str, Any] = {}
    for name, value in zip(names, values, strict=False):
        cells[name] = value if cells.get(name, value) == value else CLASH
    return cells


def shown(value: object) -> str:
    return repr(one_line(value, 40))
