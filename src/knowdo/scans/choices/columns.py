"""Reads the columns of a decision table: which one plays which role, and its numbers, times or labels."""

import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from knowdo.core.errors import InputError, one_line, unknown_name
from knowdo.data.tables import cells
from knowdo.data.tables.cells import as_text
from knowdo.data.tables.rows import CLASH, Origin, Row, Table, column_key, quote_value
from knowdo.scans.metrics import Ints, LabelEncoder
from knowdo.stats.intervals import Floats
from knowdo.traces.values import outcome

Columns = Mapping[str, Sequence[str]]

SYNONYMS = {
    "action": ("choice", "arm", "option", "decision", "chosen", "action_id", "arm_id", "variant", "item_id"),
    "reward": ("rewards", "click", "clicked", "success", "converted", "payoff"),
    "episode": ("episode_id", "session", "session_id", "conversation_id", "run_id", "trace_id"),
    "task": ("task_id",),
    "time": ("timestamp", "datetime", "created_at", "ts", "date", "step", "turn", "t"),
    "context": ("segment",),
    "rationale": ("reasoning", "thought", "reason", "explanation"),
    "propensity": ("propensity_score", "pscore", "action_prob", "action_probability"),
    "options": ("available_actions", "legal_actions"),
    "model": ("model_name",),
}
"""For each role, the other column names under which it is recognised."""
COMPOUND = ("episode", "context")
"""The roles that several columns may fill together."""
_OPEN_BANDIT = {"itemid", "position", "propensityscore"}

DATED = 1e8
"""A time below this is taken to be a step's number, and not seconds since 1970."""
_EPOCH = datetime(1970, 1, 1)
_CLOCK = re.compile(r"\s*\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)?\s*", re.I)
_AMBIGUOUS_DATE = re.compile(r"\s*(\d\d?)([/.-]) ?(\d\d?)\2 ?\d\d(?:\d\d)?\b")

_UNREAD = math.inf
"""The value of a cell that cannot be read. A blank cell is NaN."""

_Parser = Callable[[Row, Any], float]


def validate_roles(given: Mapping[str, str | Sequence[str]]) -> dict[str, tuple[str, ...]]:
    """The user's `--column` names by role, validated. For a compound role, commas and plus signs separate
    names.
    """
    roles = {column_key(role): role for role in (*SYNONYMS, "messages")}
    found: dict[str, tuple[str, ...]] = {}
    for written, names in given.items():
        if (role := roles.get(column_key(written))) is None:
            raise unknown_name("role", written, roles.values())
        listed = [names] if isinstance(names, str) else list(names)
        if role in COMPOUND:
            listed = [part for name in listed for part in name.replace("+", ",").split(",")]
        found[role] = (*found.get(role, ()), *(name.strip() for name in listed if name.strip()))
        if not found[role] or (len(found[role]) > 1 and role not in COMPOUND):
            raise InputError(f"--column {role} takes one name. Only {' and '.join(COMPOUND)} take several.")
    return found


def role_column_keys(columns: Columns) -> frozenset[str]:
    """The key of every column name that could fill a role."""
    names = (name for table in (SYNONYMS, columns) for names in table.values() for name in names)
    return frozenset(map(column_key, (*SYNONYMS, *names)))


def resolve(table: Table, columns: Columns) -> dict[str, tuple[str, ...]]:
    """The keys of the columns that fill each role. A name that the user gave is kept even if no row has it
    yet.
    """
    found = {role: _keys(table, names) for role, names in columns.items() if role in SYNONYMS}
    free = table.columns.keys() - {name for names in found.values() for name in names}
    for role in (role for role in SYNONYMS if role not in found):
        fitting = (
            [role]
            if role in free
            else [column_key(name) for name in SYNONYMS[role] if column_key(name) in free]
        )
        if len(fitting) > 1 and role in ("action", "reward", "propensity"):
            names = " or ".join(repr(table.columns[name]) for name in fitting)
            raise InputError(f"{table.origin}: {role} could be {names}. Choose with --column {role}=NAME.")
        if fitting:
            found[role] = (fitting[0],)
    if "context" not in found and free >= _OPEN_BANDIT:
        found["context"] = ("position",)  # its propensities are for one position each
    return found


def _keys(table: Table, names: Sequence[str]) -> tuple[str, ...]:
    whole = column_key("".join(names))  # one column whose own name holds a comma
    parts = tuple(map(column_key, names))
    return (whole,) if whole in table.columns and not table.columns.keys() >= set(parts) else parts


def missing_column_error(table: Table, columns: Columns) -> InputError | None:
    """The error to raise if the table lacks a column that is needed. Call it once all columns are known."""
    found = resolve(table, columns)
    listing = f"Its columns are: {one_line(', '.join(table.columns.values()), 200) or 'none'}."
    if "action" not in found:
        return InputError(
            f"{table.origin} has no action column. {listing} Name one with --column action=NAME."
        )
    for role in (role for role in columns if role in SYNONYMS):
        if not table.columns.keys() >= set(found[role]):
            return InputError(
                f"{table.origin} has no column {','.join(columns[role])!r} for {role}. {listing}"
            )
    return None


def _iso_times(chunk: Sequence[Any]) -> Floats | None:
    """The cells in seconds since 1970 if all are ISO 8601 times, or else None. A time with no zone is UTC."""
    with suppress(ValueError, TypeError, OverflowError):
        return np.array([*map(_seconds, map(datetime.fromisoformat, chunk))])
    return None


def has_clock(chunk: Sequence[Any]) -> bool:
    """Whether the cells are times of day, without their dates."""
    return bool(_CLOCK.fullmatch(str(next((cell for cell in chunk if cell), ""))))


def join_dates(clocks: Sequence[Any], days: Sequence[Any], note: Callable[[str], None]) -> list[str | None]:
    """Times of day joined to the dates in another column."""
    if not any(days):
        note("The times have no dates, so the rows were taken to be in order.")
    pairs = zip(map(as_text, days), map(as_text, clocks), strict=True)
    return [f"{day} {clock}".strip() if day else None for day, clock in pairs]


def _seconds(moment: datetime) -> float:
    return moment.timestamp() if moment.tzinfo else (moment - _EPOCH).total_seconds()


def in_seconds(times: Floats) -> Floats:
    """Times in seconds. Milliseconds, microseconds and nanoseconds are recognised by their size."""
    for _ in range(3):
        times = np.where(np.abs(times) > 1e11, times / 1000, times)
    return times


def _time_parser(filled: Sequence[Any]) -> Callable[[Row, Any], float]:
    """A parser for a column of times. Whether the day or the month comes first is decided for all of it."""
    found = [match for cell in filled if isinstance(cell, str) and (match := _AMBIGUOUS_DATE.match(cell))]
    day_first = any(int(match[1]) > 12 or match[2] == "." for match in found)
    unsure = day_first == any(int(match[3]) > 12 for match in found)
    mark = cells.decimal_mark(filled[:1000])

    def read(row: Row, cell: Any) -> float:
        if isinstance(cell, date):
            return _seconds(cell if isinstance(cell, datetime) else datetime(cell.year, cell.month, cell.day))
        if (number := cells.number(row, cell, mark, "time")) is not None:
            return number
        either = _AMBIGUOUS_DATE.match(text := str(cell).strip())
        if (
            either
            and unsure
            and int(either[1]) != int(either[3])
            and max(int(either[1]), int(either[3])) < 13
        ):
            raise row.error(
                f"time {quote_value(cell)} could have the day or the month first, and the column does not "
                "show which. Write it as YYYY-MM-DD."
            )
        return _parse_time(text, bool(either) and day_first)

    return read


def _parse_time(text: str, day_first: bool) -> float:
    from dateutil import parser

    with suppress(ValueError, OverflowError):
        return _seconds(datetime.fromisoformat(text))
    with suppress(ValueError, ArithmeticError), warnings.catch_warnings(action="ignore"):
        if len(text) < 60 and re.search(r"\d", text):
            return _seconds(parser.parse(text, default=_EPOCH, dayfirst=day_first))
    return math.inf


def format_time(time: float, span: float) -> str:
    """A time as text, with enough precision to tell apart times that are `span` seconds apart."""
    if not DATED <= time < 1e11:
        return f"{time:,.10g}"
    form = "%Y-%m-%d" if span > 40 * 86400 else "%Y-%m-%d %H:%M" if span > 3600 else "%Y-%m-%d %H:%M:%S"
    return datetime.fromtimestamp(time, UTC).strftime(form)


class NumberColumn:
    """A column of numbers or times. Plain chunks are parsed at once, and others wait for the whole column.

    Only the whole column shows its decimal mark, or the order of its days and months.
    """

    def __init__(self, role: str, origin: Origin) -> None:
        self._role, self._origin = role, origin
        self._parts: list[Floats | list[Any]] = []
        self.odd: dict[int, Any] = {}
        """After `read`, the cells that could not be read, by index."""

    def add(self, chunk: list[Any]) -> None:
        """Add the next cells of the column."""
        plain = _plain_numbers(chunk, self._origin)
        if plain is None and self._role == "time":
            plain = _iso_times(chunk)
        self._parts.append([*map(_hashable, chunk)] if plain is None else plain)

    def read(self, lines: Ints) -> Floats:
        """The whole column as numbers. `lines` locates each cell, for errors."""
        distinct = dict.fromkeys(cell for part in self._parts if isinstance(part, list) for cell in part)
        filled = [cell for cell in distinct if not cells.is_missing(cell)]
        parse = _time_parser(filled) if self._role == "time" else _number_parser(filled, self._role)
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


def _plain_numbers(chunk: list[Any], origin: Origin) -> Floats | None:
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


def _number_parser(filled: Sequence[Any], role: str) -> _Parser:
    mark = cells.decimal_mark(filled)

    def read(row: Row, cell: Any) -> float:
        # A propensity is never in the thousands, so a comma in it is the decimal mark.
        value = cells.number(row, cell, "," if role == "propensity" and "," in str(cell) else mark, role)
        if value is not None:
            return value / 100 if "%" in str(cell) else value
        return _UNREAD if (value := outcome(cells.as_text(cell))) is None else value

    return read


class LabelColumn:
    """Encodes a column's cells as codes. With `loose`, names that differ only in case or spacing are one."""

    def __init__(self, loose: bool, limit: int = 2**31) -> None:
        self._loose, self._seen, self._encoder = loose, dict[Any, int](), LabelEncoder(limit)
        self.names = [""]

    def codes(self, chunk: Sequence[Any]) -> Ints:
        """The code of each cell."""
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
        """The code of one name, which is added if it is new."""
        code = self._encoder[_folded(name) if self._loose else name]
        if code == len(self.names):
            self.names.append(name if code <= self._encoder.limit else "(others)")
        return code


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".") or name


def label(cell: Any) -> str:
    """A cell as text, without the ".0" that data frames add to whole-number ids."""
    text = cells.as_text(None if cell is CLASH else _hashable(cell))
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text
