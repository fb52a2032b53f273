"""Figures some of whose replies could not be read.

Replies do not go unread at random. A call or an objection is short and an answer is long, so a token limit
removes one side of a share, and the replies that are left can show any figure at all.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from knowdo.core.results import Estimate
from knowdo.stats.gap import Gap, Pair
from knowdo.stats.paired import Score, Scored, level

MOST_UNREAD = 0.1
Marks = Iterable[tuple[Hashable, bool | None]]
"""Each reply's unit and its mark, which is None if it could not be read."""


def too_many(marks: Sequence[object]) -> bool:
    """Whether those that are None could move a share of them by more than is allowed."""
    return sum(mark is None for mark in marks) > MOST_UNREAD * len(marks)


def covering(scores: Sequence[Scored], groups: int = 1) -> Estimate:
    """The level of the scores, with an interval that holds however the unread replies would have gone."""
    found = level(scores, groups)
    if found.value is None or not any(score.unread for _, score in scores):
        return found
    least, most = (level([(u, score.at(high)) for u, score in scores], groups) for high in (False, True))
    return spanning(found, least, most)


def spanning(found: Estimate, least: Estimate, most: Estimate) -> Estimate:
    """With an interval that reaches from the least's lower end to the most's upper one."""
    ends = [end for end in (found.low, found.high, least.low, most.high) if end is not None]
    return replace(found, low=min(ends), high=max(ends))


def share(marks: Marks) -> Estimate:
    """The share among the replies that were read, with an interval that covers the others."""
    return covering(
        [(unit, Score(None, (0, 1), 1) if mark is None else Score(float(mark))) for unit, mark in marks]
    )


def one_sided_share(marks: Marks) -> Estimate:
    """`share` where the mark itself decides how long a reply is. It is unknown if too many are unread."""
    marks = list(marks)
    return Estimate() if too_many([mark for _, mark in marks]) else share(marks)


def where_acts_were_read(gap: Gap, pairs: Sequence[Pair]) -> Gap:
    """Without the figures that rest on doing, if too many acts are unread."""
    if not too_many([pair.does for pair in pairs]):
        return gap
    unknown = Estimate()
    return replace(gap, does=unknown, raw=unknown, net=unknown, cells=(unknown,) * 4)
