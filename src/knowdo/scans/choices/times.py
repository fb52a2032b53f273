"""Times as tables write them, in seconds since 1970. One without a zone is UTC."""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from knowdo.files.tables import numbers
from knowdo.files.tables.cells import as_text
from knowdo.files.tables.rows import Row, shown
from knowdo.stats.intervals import Floats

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
