"""The gap where a right answer is a set, such as the tools that a task needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from knowdo.stats.classes import balanced
from knowdo.stats.gap import SMALL_GAP, Gap, Pair, measure, too_few
from knowdo.stats.intervals import SIGNED
from knowdo.stats.unread import where_acts_were_read


@dataclass(frozen=True)
class SetPair(Pair):
    """`label` says whether the right set has any member."""

    coarse: tuple[bool | None, bool | None] = (None, None)
    """Whether each answer was at least right about that."""


def coarsely(pairs: Sequence[Pair]) -> Gap:
    """As if the only question were whether the set is empty, on which chance is exactly a half."""
    return measure([_coarse(pair) for pair in pairs])


def _coarse(pair: Pair) -> Pair:
    first, second = pair.coarse if isinstance(pair, SetPair) else (None, None)
    return replace(pair, first=first or pair.first, second=second or pair.second)


def measure_sets(pairs: Sequence[Pair]) -> Gap:
    """The net gap takes a guess to be blind, and a slip to be as likely in an answer as in an action.

    Neither need hold of a set, which is declared member by member, so a verdict needs a second figure.
    """
    coarse = coarsely(pairs)
    gap = where_acts_were_read(measure(pairs, above=coarse.above_chance), pairs)
    if not gap.above_chance:
        return replace(gap, doubt=too_few(coarse.knows))
    whole = [p for p in pairs if None not in (p.first, p.second, p.does)]
    lead = balanced(
        [(p.unit, bool(p.label), (bool(p.first) + bool(p.second)) / 2 - bool(p.does)) for p in whole], SIGNED
    )
    if gap.status == "finding" and not lead.above(0):
        return replace(
            gap, doubt="What it says and what it does differ, but it is not clearly better at saying."
        )
    if gap.status == "clear" and (gap.raw.value or 0) >= SMALL_GAP:
        return replace(gap, doubt="It often errs where it knew, but its answers vary too much to tell why.")
    return gap
