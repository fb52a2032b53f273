"""The latest decisions of a guard, as columns, and how many of them the remedies reached."""

import json
import sqlite3
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knowdo.core.results import Estimate
from knowdo.guard.metrics import OTHER_ROUTE, read_counts, unguarded_reason
from knowdo.stats.intervals import SHARE, TAIL, Bounds, Floats, mean_by_unit

MOST = 50_000

Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]

_NUMBERS = {
    "n": "n",
    "time": "time",
    "ended": "outcome IS NOT NULL",
    "failed": "outcome = 'error'",
    # As in an audit, a turn after a tool's result is a decision only if it makes the choice, or if a
    # remedy was able to edit its calls.
    "aside": "outcome IS NULL OR outcome IN ('error', 'cancelled') "
    "OR (after_call AND sent IS NULL AND proposed_calls IS NULL)",
    "changed": "changed",
    "reward": "CASE WHEN abs(reward) <= 1e100 THEN reward END",
    "tool_calls": "ifnull(json_array_length(tools_called), 0)",
    "calls": "calls",
    "added_calls": "added_calls",
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "added_tokens": "added_input_tokens + added_output_tokens",
    "seconds": "seconds",
}
_NAMES = {
    **{name: name for name in ("traffic", "kind", "choice", "proposed", "sent", "chooser", "task_class")},
    "trial": "CASE WHEN holdout > 0 AND holdout < 1 THEN holdout || ' ' || stack END",
    "episode": "substr(episode, 1, 200)",
    "played": "CASE traffic WHEN 'shadow' THEN would ELSE sent END",
    "failure": "substr(failure, 1, 200)",
    "skipped": "substr(skipped, 1, 200)",
    "acts": "CASE WHEN json_valid(acts) THEN '' || (SELECT json_group_array(json_extract(value, '$.remedy', "
    "'$.did')) FROM json_each(acts)) END",
}
# One row for all: a thread must win the interpreter back from the busy server for each row that it fetches.
_SELECT = (
    f"SELECT {', '.join(f'json_group_array({cell})' for cell in (_NUMBERS | _NAMES).values())} "
    "FROM decisions WHERE n > (SELECT max(n) FROM decisions) - ?"
)


@dataclass(frozen=True)
class Categorical:
    """A column of strings, stored as a code for each row."""

    codes: Ints
    names: Sequence[Any]
    """The string of each code. Code 0 stands for None."""

    @property
    def given(self) -> Mask:
        """The rows that have a value."""
        return self.codes > 0

    def are(self, name: str) -> Mask:
        """The rows that have this value."""
        return np.asarray(self.codes == (self.names.index(name) if name in self.names else -1))

    def counts(self, among: Mask) -> dict[str, int]:
        """How often each value occurs among some rows, the commonest first."""
        counts = np.bincount(self.codes[among & self.given])
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return {self.names[code]: int(counts[code]) for code in order.tolist()}


@dataclass(frozen=True)
class Window:
    """The latest decisions as columns, in order of arrival. A number that is not known is NaN."""

    numbers: Mapping[str, Floats]
    names: Mapping[str, Categorical]
    units: Ints
    """Each row's unit for the intervals: its episode if the client named one, and otherwise the request."""

    def __len__(self) -> int:
        return len(self.units)

    @property
    def ended(self) -> Mask:
        """The rows whose reply has ended."""
        return self.numbers["ended"] > 0

    @property
    def decided(self) -> Mask:
        """The rows that count as decisions."""
        return self.numbers["aside"] < 1

    def summed(self, values: NDArray[Any], among: Mask) -> Floats:
        """Sum values by unit. A total stands in its unit's first row, and is unknown if any part of it is."""
        rows, totals = np.flatnonzero(among), np.full(len(self), np.nan)
        _, first, back = np.unique(self.units[rows], return_index=True, return_inverse=True)
        totals[rows[first]] = np.bincount(back, values[rows].astype(float))
        return totals

    def side(self, traffic: str) -> Mask:
        """The rows of one kind of traffic."""
        return self.names["traffic"].are(traffic)

    def mean(self, values: NDArray[Any], among: Mask, bounds: Bounds = SHARE, tail: float = TAIL) -> Estimate:
        """The mean of the known values among some rows, with its interval."""
        own = among & ~np.isnan(values)
        return mean_by_unit(self.units[own], values[own].astype(float), bounds, tail)


def read_window(db: sqlite3.Connection, most: int) -> Window:
    """Read at most this many of the latest decisions."""
    cells = dict(zip(_NUMBERS | _NAMES, db.execute(_SELECT, (most,)).fetchone(), strict=True))
    numbers = {name: np.array(json.loads(cells[name]), float) for name in _NUMBERS}
    # Rows are written as their replies begin, which a remedy may delay.
    order = np.lexsort((numbers["n"], numbers["time"]))
    names = {name: _categorical(json.loads(cells[name]), order) for name in _NAMES}
    episodes = names["episode"]
    units = np.where(episodes.given, episodes.codes, len(episodes.names) + np.arange(len(order)))
    return Window({name: column[order] for name, column in numbers.items()}, names, units)


def _categorical(cells: list[Any], order: Ints) -> Categorical:
    names = list(dict.fromkeys([None, *cells]))
    code = dict(zip(names, range(len(names)), strict=True))
    return Categorical(np.fromiter(map(code.__getitem__, cells), np.int64, len(cells))[order], names)


@dataclass(frozen=True)
class Coverage:
    """How many requests the remedies acted on, and why they did not on the others."""

    guarded: int
    """Requests in which a remedy acted."""
    unguarded: Mapping[str, int]
    """The other requests outside the hold-out, by reason. Those to unread routes are counted for all time."""
    ran: frozenset[str]
    """The remedies that ran on any request, in shadow too."""


def read_coverage(db: sqlite3.Connection, window: Window) -> Coverage:
    """Work out the coverage of a window."""
    side = window.side("guarded")
    columns = [window.names[name] for name in ("acts", "chooser", "failure", "skipped")]
    reasons = Counter[str | None]()
    for codes, count in Counter(
        zip(*(column.codes[side].tolist() for column in columns), strict=True)
    ).items():
        acts, chooser, failure, skipped = (one.names[code] for one, code in zip(columns, codes, strict=True))
        dids = [did for _, did in json.loads(acts or "[]")]
        reasons[unguarded_reason(dids, bool(chooser), bool(failure), skipped)] += count
    for name, labels, value in read_counts(db):
        if (name, labels) == ("unguarded", (OTHER_ROUTE,)):
            reasons[OTHER_ROUTE] = int(value)
    ran = frozenset(remedy for acts in columns[0].names for remedy, _ in json.loads(acts or "[]"))
    return Coverage(reasons[None], {why: count for why, count in reasons.most_common() if why}, ran)
