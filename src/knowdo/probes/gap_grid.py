"""Measures the gap over a grid of conditions, for the probes that ask what widens it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from knowdo.core.results import Estimate, Example, Verdict
from knowdo.core.types import Json
from knowdo.probes.verdicts import TOO_MANY_UNREAD, UNREAD_MIGHT_OVERTURN, inconclusive
from knowdo.stats.gap import MAX_UNREAD, Gap, Pair, impute_unread, measure, share
from knowdo.stats.intervals import pooled_ratio

K = TypeVar("K")
Grid = Mapping[K, Sequence[Pair]]
"""The results in each cell of the grid."""


@dataclass(frozen=True)
class GridCase:
    """The record of one situation's three replies: two on knowing, and one on doing."""

    unit: int
    row: Json
    chance: float

    @property
    def pair(self) -> Pair:
        """Whether each of the three replies was right."""
        first, second, does = (self.row[asking]["right"] for asking in ("first", "second", "does"))
        return Pair(self.unit, first, second, does, self.chance)


def accuracy(pairs: Sequence[Pair]) -> Estimate:
    """The share of actions that were right, with an interval that allows for unread replies."""
    return share((pair.unit, pair.does) for pair in pairs)


def failure_rate(pairs: Sequence[Pair]) -> Estimate:
    """The share of actions that were wrong, among those that were read."""
    return pooled_ratio((pair.unit, not pair.does, 1) for pair in pairs if pair.does is not None)


def _where_known(grid: Grid[K]) -> Gap:
    return measure(
        [pair for cell in grid.values() if measure(cell).above_chance for pair in cell], above=True
    )


def has_gap(grid: Grid[K]) -> bool:
    """Whether there is a gap over the cells in which the model knows.

    Check this before naming a cause, or each factor would be one more chance of a false finding.
    """
    return _where_known(grid).net.above(0)


def overall_gap(grid: Grid[K]) -> Gap:
    """The gap over the whole grid. Its size comes from the cells in which knowing is above chance, if any.

    In the other cells, a model that guesses alike in both wordings would seem to have known.
    """
    whole = measure([pair for cell in grid.values() for pair in cell])
    known = _where_known(grid)
    return replace(whole, raw=known.raw, net=known.net) if whole.above_chance and known.knows.n else whole


def verdict_despite_unread(grid: Grid[K], judge: Callable[[Grid[K]], Verdict]) -> Verdict:
    """The verdict of `judge`, made inconclusive if the unread replies could change it.

    Replies tend to go unread on long tasks, which could pass for an effect of length.
    """
    verdict, pairs = judge(grid), [pair for cell in grid.values() for pair in cell]
    unread = max(sum(getattr(p, asking) is None for p in pairs) for asking in ("first", "second", "does"))
    if unread > MAX_UNREAD * len(pairs):
        return inconclusive(verdict, TOO_MANY_UNREAD)
    for acted_right in (True, False) if unread and verdict.status != "inconclusive" else ():
        other = judge(
            {key: [impute_unread(pair, True, acted_right) for pair in cell] for key, cell in grid.items()}
        )
        if replace(other, details=()) != replace(verdict, details=()):
            return inconclusive(verdict, UNREAD_MIGHT_OVERTURN)
    return verdict


def examples(cases: Sequence[GridCase], known: bool, title: str) -> Iterator[Example]:
    """Calls to show in the report: up to three gaps if `known`, one right answer and one wrong answer."""
    marks = [(case.row, case.pair) for case in cases]
    gaps = [row for row, pair in marks if (pair.first, pair.second, pair.does) == (True, True, False)]
    for row in gaps[:3] if known else ():
        yield Example(title, (("Knows", row["first"]["call"]), ("Does", row["does"]["call"])))
    for right, name in ((True, "A right answer"), (False, "A wrong answer")):
        for row in [row for row, pair in marks if pair.does is right][:1]:
            yield Example(name, (("Does", row["does"]["call"]),))
