"""Paired comparisons of two runs on the same items."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from knowdo.core.results import Estimate
from knowdo.stats.intervals import SHARE, SIGNED, TAIL, Bounds, balanced_mean, class_weights, pooled_ratio

_EXACT_UP_TO = 14  # units
_FLIPS = 20_000
_MAX_FLIPPED = 500  # units; beyond this the interval needs no second opinion


@dataclass(frozen=True)
class Score:
    """One item's score. `value` is None if it could not be read."""

    value: float | None
    span: Bounds | None = None
    """The least and the most that the score might have been, had every reply been read."""
    unread: float = 0.0
    """The share of the item's replies that could not be read."""
    group: bool = False
    """The item's class, where there are two."""
    bounds: Bounds = SHARE
    """The lowest and the highest score that any agent could get."""

    def at(self, high: bool) -> "Score":
        """The score at the upper or the lower end of its span."""
        return replace(self, value=self.span[high]) if self.span else self


Scored = tuple[Hashable, Score]
"""A score and the unit that it belongs to."""


def mean_score(scores: Sequence[Scored], groups: int = 1) -> Estimate:
    """The mean of the groups' mean scores, times `groups`. It is unknown if a group has no score."""
    rows = [(unit, score.group, score.value) for unit, score in scores if score.value is not None]
    return _sum_of_means(rows, _bounds(scores), groups, TAIL)


def difference(
    before: Sequence[Scored], after: Sequence[Scored], groups: int = 1, comparisons: int = 1
) -> Estimate:
    """The paired difference, after minus before, over the items that were read in both runs.

    The interval is Bonett and Price's for yes-or-no scores and a bootstrap-t otherwise, with a Bonferroni
    correction for `comparisons`. With few units that differ, a t interval excludes zero too readily, so it
    may do that only if a sign-flip permutation test agrees.
    """
    # The same rewards summed in another order differ in their last bits, and that is no change.
    rows = [
        (u, group, 0.0 if math.isclose(old, new) else new - old)
        for u, group, old, new in _read_in_both(before, after)
    ]
    low, high = _bounds([*before, *after])
    tail = TAIL / comparisons
    yes_or_no = (low, high) == SHARE and all(s.value in (0, 1, None) for _, s in (*before, *after))
    if yes_or_no and len({group for _, group, _ in rows}) == groups:
        found = _bonett_price(rows, tail)
    else:
        found = _sum_of_means(rows, (low - high, high - low), groups, tail)
    if (found.above(0) or found.below(0)) and _sign_flip_p(rows) > tail:
        return replace(found, low=min(found.low or 0.0, 0.0), high=max(found.high or 0.0, 0.0))
    return found


def relative_reduction(before: Sequence[Scored], after: Sequence[Scored]) -> Estimate:
    """The relative reduction of a loss, (before - after) / before, over the items read in both runs."""
    read = _read_in_both(before, after)
    scaled = class_weights([group for _, group, _, _ in read])
    rows = ((unit, w * (old - new), w * old) for (unit, _, old, new), w in zip(read, scaled, strict=True))
    return pooled_ratio(rows, SIGNED)


def _read_in_both(
    before: Sequence[Scored], after: Sequence[Scored]
) -> list[tuple[Hashable, bool, float, float]]:
    return [
        (unit, old.group, old.value, new.value)
        for (unit, old), (_, new) in zip(before, after, strict=True)
        if old.value is not None and new.value is not None
    ]


def _bounds(scores: Sequence[Scored]) -> Bounds:
    ends = [end for _, score in scores for end in score.bounds] or SHARE
    return min(ends), max(ends)


def _sum_of_means(
    rows: Sequence[tuple[Hashable, bool, float]], bounds: Bounds, groups: int, tail: float
) -> Estimate:
    if len({group for _, group, _ in rows}) < groups:
        return Estimate()
    mean = balanced_mean(rows, bounds, tail)
    value, low, high = (None if part is None else groups * part for part in (mean.value, mean.low, mean.high))
    return Estimate(value, low, high, mean.n)


def _bonett_price(rows: Sequence[tuple[Hashable, bool, float]], tail: float) -> Estimate:
    """Bonett and Price's interval for paired rates: each group gains a unit that rose and one that fell.

    A bootstrap over so few distinct values is far too wide.
    """
    influence: dict[Hashable, float] = defaultdict(float)
    groups = {group for _, group, _ in rows}
    value = centre = 0.0
    for label in groups:
        in_group = [(unit, change, 1.0) for unit, group, change in rows if group == label]
        total, size = (
            sum(change for _, change, _ in in_group),
            len(in_group) / len({unit for unit, _, _ in in_group}),
        )
        value += total / len(in_group)
        centre += (mean := total / (weight := len(in_group) + 2 * size))
        for unit, change, count in (*in_group, (object(), 1.0, size), (object(), -1.0, size)):
            influence[unit] += count * (change - mean) / weight
    n = len(influence) - 2 * len(groups)
    margin = float(special.stdtrit(len(influence) - 1, 1 - tail)) * math.hypot(*influence.values())
    low, high = max(centre - margin, -len(groups)), min(centre + margin, len(groups))
    return Estimate(value, min(low, value), max(high, value), n)


def _sign_flip_p(rows: Sequence[tuple[Hashable, bool, float]]) -> float:
    """The one-sided p-value of a sign-flip permutation test over the units. It is exact for few units."""
    sizes = [sum(group == label for _, group, _ in rows) for label in (False, True)]
    sums: dict[Hashable, float] = defaultdict(float)
    for unit, group, change in rows:
        sums[unit] += change / sizes[group]
    changes = np.array([change for change in sums.values() if change])
    if (count := len(changes)) > _MAX_FLIPPED:
        return 0.0
    if exact := count <= _EXACT_UP_TO:
        flips = (np.arange(2**count)[:, None] >> np.arange(count)) & 1
    else:
        flips = np.random.default_rng(count).integers(2, size=(_FLIPS, count), dtype=np.int8)
    as_large = int(((2 * flips - 1) @ changes >= abs(changes.sum()) * (1 - 1e-9)).sum())
    return as_large / len(flips) if exact else (as_large + 1) / (len(flips) + 1)
