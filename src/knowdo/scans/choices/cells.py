"""Whole columns of cells as numbers, times or labels.

Times as tables write them, in seconds since 1970. One without a zone is UTC.

Whole columns of cells as numbers, times or labels. Plain cells are read in bulk.
"""

import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from knowdo.data.tables import cells
from knowdo.data.tables import cells as numbers
from knowdo.data.tables.cells import as_text
from knowdo.data.tables.rows import CLASH, Origin, Row, shown
from knowdo.scans.metrics import Coder, Ints
from knowdo.stats.intervals import Floats
from knowdo.traces.values import outcome

DATED = 1e8
"""A smaller time is a step's number."""
_EPOCH = datetime(1970, 1, 1)
_CLOCK = re.compile(r"\s*\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)?\s*", re.I)
_EITHER_WAY = re.compile(r"\s*(\d\d?)([/.-]) ?(\d\d?)\2 ?\d\d(?:\d\d)?\b")


def iso(chunk: Sequence[Any]) -> Floats | None:
    with suppress(ValueError, TypeError, OverflowError):
        return np.array([*map(_seconds, map(datetime.fromisoformat, chunk))])
    return None


def has_clock(chunk: Sequence[Any]) -> bool:
    """Whether the cells are times of day, without their dates."""
    return bool(_CLOCK.fullmatch(str(next((cell for cell in chunk if cell), ""))))


def on_days(clocks: Sequence[Any], days: Sequence[Any], note: Callable[[str], None]) -> list[str | None]:
    if not any(days):
        note("The times have no dates, so the rows were taken to be in order.")
    pairs = zip(map(as_text, days), map(as_text, clocks), strict=True)
    return [f"{day} {clock}".strip() if day else None for day, clock in pairs]


def _seconds(moment: datetime) -> float:
    return moment.timestamp() if moment.tzinfo else (moment - _EPOCH).total_seconds()


def in_seconds(times: Floats) -> Floats:
    """From milliseconds, microseconds or nanoseconds, by their size."""
    for _ in range(3):
        times = np.where(np.abs(times) > 1e11, times / 1000, times)
    return times


def reader(filled: Sequence[Any]) -> Callable[[Row, Any], float]:
    """Whether the day or the month comes first is decided for the whole column."""
    found = [match for cell in filled if isinstance(cell, str) and (match := _EITHER_WAY.match(cell))]
    day_first = any(int(match[1]) > 12 or match[2] == "." for match in found)
    unsure = day_first == any(int(match[3]) > 12 for match in found)
    mark = numbers.decimal_mark(filled[:1000])

    def read(row: Row, cell: Any) -> float:
        if isinstance(cell, date):
            return _seconds(cell if isinstance(cell, datetime) else datetime(cell.year, cell.month, cell.day))
        if (number := numbers.number(row, cell, mark, "time")) is not None:
            return number
        either = _EITHER_WAY.match(text := str(cell).strip())
        if (
            either
            and unsure
            and int(either[1]) != int(either[3])
            and max(int(either[1]), int(either[3])) < 13
        ):
            raise row.error(
                f"time {shown(cell)} could have the day or the month first, and the column does not show "
                "which. Write it as YYYY-MM-DD."
            )
        return _parsed(text, bool(either) and day_first)

    return read


def _parsed(text: str, day_first: bool) -> float:
    from dateutil import parser

    with suppress(ValueError, OverflowError):
        return _seconds(datetime.fromisoformat(text))
    with suppress(ValueError, ArithmeticError), warnings.catch_warnings(action="ignore"):
        if len(text) < 60 and re.search(r"\d", text):
            return _seconds(parser.parse(text, default=_EPOCH, dayfirst=day_first))
    return math.inf


def written(time: float, span: float) -> str:
    """As finely as times that lie `span` apart need."""
    if not DATED <= time < 1e11:
        return f"{time:,.10g}"
    form = "%Y-%m-%d" if span > 40 * 86400 else "%Y-%m-%d %H:%M" if span > 3600 else "%Y-%m-%d %H:%M:%S"
    return datetime.fromtimestamp(time, UTC).strftime(form)


UNREAD = math.inf
"""Stands for a cell that holds something else. A blank one is NaN."""

Reader = Callable[[Row, Any], float]


class Values:
    """One column of one table. Odd cells wait until the whole column shows how they are meant."""

    def __init__(self, role: str, origin: Origin) -> None:
        self._role, self._origin = role, origin
        self._parts: list[Floats | list[Any]] = []
        self.odd: dict[int, Any] = {}
        """After `read`, the cells that could not be read, by index."""

    def add(self, chunk: list[Any]) -> None:
        plain = _plain(chunk, self._origin)
        if plain is None and self._role == "time":
            plain = iso(chunk)
        self._parts.append([*map(_hashable, chunk)] if plain is None else plain)

    def read(self, lines: Ints) -> Floats:
        distinct = dict.fromkeys(cell for part in self._parts if isinstance(part, list) for cell in part)
        filled = [cell for cell in distinct if not cells.absent(cell)]
        parse = reader(filled) if self._role == "time" else _number_reader(filled, self._role)
        found = dict.fromkeys(distinct.keys() - filled, math.nan)
        values, start = np.empty(len(lines)), 0
        for part in self._parts:
            if isinstance(part, list):
                for at, cell in enumerate(part, start):
                    if cell not in found:
                        found[cell] = parse(Row(self._origin, int(lines[at]), {}), cell)
            read = np.array([found[cell] for cell in part]) if isinstance(part, list) else part
            values[start : start + len(part)] = read
            self.odd |= {start + at: part[at] for at in np.flatnonzero(np.abs(read) > 1e100).tolist()}
            start += len(part)
        return values


def _plain(chunk: list[Any], origin: Origin) -> Floats | None:
    if origin.separator == ";" and any("." in cell for cell in chunk if cell):
        return None  # 1.234 may be a thousand here
    with suppress(ValueError, TypeError, OverflowError):
        found = np.array([None if cell == "" else cell for cell in chunk] if "" in chunk else chunk, float)
        return found if found.ndim == 1 else None
    return None


def _hashable(cell: Any) -> Any:
    if cell is CLASH:
        return "two columns of one name"
    return json.dumps(cell, sort_keys=True) if isinstance(cell, dict | list) else cell


def _number_reader(filled: Sequence[Any], role: str) -> Reader:
    mark = numbers.decimal_mark(filled)

    def read(row: Row, cell: Any) -> float:
        # A propensity is never in the thousands, so its one mark is the decimal one.
        value = numbers.number(row, cell, "," if role == "propensity" and "," in str(cell) else mark, role)
        if value is not None:
            return value / 100 if "%" in str(cell) else value
        return UNREAD if (value := outcome(cells.as_text(cell))) is None else value

    return read


class Labeller:
    """Numbers a column's cells. With `loose`, spellings that differ in case or spacing are one."""

    def __init__(self, loose: bool, most: int = 2**31) -> None:
        self._loose, self._seen, self._coder = loose, dict[Any, int](), Coder(most)
        self.names = [""]

    def codes(self, chunk: Sequence[Any]) -> Ints:
        try:
            distinct = dict.fromkeys(chunk)
        except TypeError:
            distinct = dict.fromkeys(chunk := [*map(_hashable, chunk)])
        if len(self._seen) > 100_000:
            self._seen.clear()
        for cell in distinct:
            if cell not in self._seen:
                self._seen[cell] = self.code(label(cell))
        return np.fromiter(map(self._seen.__getitem__, chunk), np.int32, len(chunk))

    def code(self, name: str) -> int:
        code = self._coder[_folded(name) if self._loose else name]
        if code == len(self.names):
            self.names.append(name if code <= self._coder.most else "(others)")
        return code


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".") or name


def label(cell: Any) -> str:
    text = cells.as_text(None if cell is CLASH else _hashable(cell))
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text  # as data frames write ids
