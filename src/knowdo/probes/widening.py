"""Knowing and doing over a grid of conditions, for the probes that ask what widens the gap."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from knowdo.core.results import Estimate, Example, Verdict
from knowdo.core.types import Json
from knowdo.probes.verdicts import MOST_UNREAD, TOO_MANY_UNREAD, inconclusive
from knowdo.stats.gap import Gap, Pair, filled, measure, share
from knowdo.stats.intervals import pooled

K = TypeVar("K")
Grid = Mapping[K, Sequence[Pair]]


@dataclass(frozen=True)
class Case:
    """One situation's three replies, with the cell that it belongs to."""

    unit: int
    row: Json
    chance: float

    @property
    def pair(self) -> Pair:
        first, second, does = (self.row[asking]["right"] for asking in ("first", "second", "does"))
        return Pair(self.unit, first, second, does, self.chance)


def accuracy(pairs: Sequence[Pair]) -> Estimate:
    return share((pair.unit, pair.does) for pair in pairs)


def failure(pairs: Sequence[Pair]) -> Estimate:
    return pooled((pair.unit, not pair.does, 1) for pair in pairs if pair.does is not None)


def _where_known(grid: Grid[K]) -> Gap:
    return measure([pair for own in grid.values() if measure(own).above_chance for pair in own], above=True)


def has_gap(grid: Grid[K]) -> bool:
    """Asked before a factor is named, or each factor would be one more chance of a false finding."""
    return _where_known(grid).net.above(0)


def overall(grid: Grid[K]) -> Gap:
    """The gap's size is taken from the cells in which knowing is above chance, if any one is.

    Elsewhere a model that guesses alike in both wordings would seem to have known.
    """
    whole = measure([pair for own in grid.values() for pair in own])
    known = _where_known(grid)
    return replace(whole, raw=known.raw, net=known.net) if whole.above_chance and known.knows.n else whole


def despite_unread(grid: Grid[K], judge: Callable[[Grid[K]], Verdict]) -> Verdict:
    """Replies go unread where tasks are long, so the verdict must stand however they would have gone."""
    verdict, pairs = judge(grid), [pair for own in grid.values() for pair in own]
    unread = max(sum(getattr(p, asking) is None for p in pairs) for asking in ("first", "second", "does"))
    if unread > MOST_UNREAD * len(pairs):
        return inconclusive(verdict, TOO_MANY_UNREAD)
    for way in (True, False) if unread and verdict.status != "inconclusive" else ():
        other = judge({key: [filled(pair, True, way) for pair in own] for key, own in grid.items()})
        if replace(other, details=()) != replace(verdict, details=()):
            return inconclusive(verdict, "The replies that could not be read might change the verdict.")
    return verdict


def examples(cases: Sequence[Case], known: bool, title: str) -> Iterator[Example]:
    marks = [(case.row, case.pair) for case in cases]
    parted = [row for row, pair in marks if (pair.first, pair.second, pair.does) == (True, True, False)]
    for row in parted[:3] if known else ():
        yield Example(title, (("Knows", row["first"]["call"]), ("Does", row["does"]["call"])))
    for right, name in ((True, "A right answer"), (False, "A wrong answer")):
        for row in [row for row, pair in marks if pair.does is right][:1]:
            yield Example(name, (("Does", row["does"]["call"]),))
