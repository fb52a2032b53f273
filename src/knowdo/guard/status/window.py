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
from knowdo.guard.coverage import OTHER_ROUTE, unguarded
from knowdo.guard.state import store as counters
from knowdo.stats.intervals import SHARE, TAIL, Bounds, Floats, mean_by_unit

MOST = 50_000

Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]

_NUMBERS = {
    "n": "n",
    "time": "time",
    "ended": "outcome IS NOT NULL",
    "failed": "outcome = 'error'",
    # As in an audit, a turn after a tool's result is a decision only if it makes the choice.
    "aside": "outcome IS NULL OR outcome IN ('error', 'cancelled') OR (after_call AND sent IS NULL)",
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
class Names:
    codes: Ints
    names: Sequence[Any]
    """Code 0 is for None."""

    @property
    def given(self) -> Mask:
        return self.codes > 0

    def are(self, name: str) -> Mask:
        return np.asarray(self.codes == (self.names.index(name) if name in self.names else -1))

    def counts(self, among: Mask) -> dict[str, int]:
        """The commonest first."""
        counts = np.bincount(self.codes[among & self.given])
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return {self.names[code]: int(counts[code]) for code in order.tolist()}


@dataclass(frozen=True)
class Window:
    """In order of arrival. A number that is not known is NaN."""

    numbers: Mapping[str, Floats]
    names: Mapping[str, Names]
    units: Ints
    """The episode, where the client named one, and otherwise the request."""

    def __len__(self) -> int:
        return len(self.units)

    @property
    def ended(self) -> Mask:
        return self.numbers["ended"] > 0

    @property
    def decided(self) -> Mask:
        return self.numbers["aside"] < 1

    def summed(self, values: NDArray[Any], among: Mask) -> Floats:
        """Each unit's total stands in its first row, and is unknown if any part of it is."""
        rows, totals = np.flatnonzero(among), np.full(len(self), np.nan)
        _, first, back = np.unique(self.units[rows], return_index=True, return_inverse=True)
        totals[rows[first]] = np.bincount(back, values[rows].astype(float))
        return totals

    def side(self, traffic: str) -> Mask:
        return self.names["traffic"].are(traffic)

    def mean(self, values: NDArray[Any], among: Mask, bounds: Bounds = SHARE, tail: float = TAIL) -> Estimate:
        """Of the values that are known."""
        own = among & ~np.isnan(values)
        return mean_by_unit(self.units[own], values[own].astype(float), bounds, tail)


def latest(db: sqlite3.Connection, most: int) -> Window:
    cells = dict(zip(_NUMBERS | _NAMES, db.execute(_SELECT, (most,)).fetchone(), strict=True))
    numbers = {name: np.array(json.loads(cells[name]), float) for name in _NUMBERS}
    # Rows are written as their replies begin, which a remedy may delay.
    order = np.lexsort((numbers["n"], numbers["time"]))
    names = {name: _coded(json.loads(cells[name]), order) for name in _NAMES}
    episodes = names["episode"]
    units = np.where(episodes.given, episodes.codes, len(episodes.names) + np.arange(len(order)))
    return Window({name: column[order] for name, column in numbers.items()}, names, units)


def _coded(cells: list[Any], order: Ints) -> Names:
    names = list(dict.fromkeys([None, *cells]))
    code = dict(zip(names, range(len(names)), strict=True))
    return Names(np.fromiter(map(code.__getitem__, cells), np.int64, len(cells))[order], names)


@dataclass(frozen=True)
class Reach:
    guarded: int
    """Requests in which a remedy acted."""
    unguarded: Mapping[str, int]
    """The others outside the hold-out, by reason. Those to other routes are since the state began."""
    ran: frozenset[str]
    """The remedies that ran on any request, in shadow too."""


def reach(db: sqlite3.Connection, window: Window) -> Reach:
    side = window.side("guarded")
    columns = [window.names[name] for name in ("acts", "chooser", "failure", "skipped")]
    reasons = Counter[str | None]()
    for codes, count in Counter(
        zip(*(column.codes[side].tolist() for column in columns), strict=True)
    ).items():
        acts, chooser, failure, skipped = (one.names[code] for one, code in zip(columns, codes, strict=True))
        dids = [did for _, did in json.loads(acts or "[]")]
        reasons[unguarded(dids, bool(chooser), bool(failure), skipped)] += count
    for name, labels, value in counters.stored(db):
        if (name, labels) == ("unguarded", (OTHER_ROUTE,)):
            reasons[OTHER_ROUTE] = int(value)
    ran = frozenset(remedy for acts in columns[0].names for remedy, _ in json.loads(acts or "[]"))
    return Reach(reasons[None], {why: count for why, count in reasons.most_common() if why}, ran)
