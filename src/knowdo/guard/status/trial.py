"""Guarded traffic against the hold-out."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from knowdo.core.results import ROUGH_BELOW, Estimate, tidy
from knowdo.guard.status.window import Mask, Window
from knowdo.stats.intervals import SHARE, TAIL, Bounds
from knowdo.stats.samples import apart, bounds_of


@dataclass(frozen=True)
class Sides:
    """The rows to compare. If the two never ran together, they are all the guarded rows and no others."""

    guarded: Mask
    holdout: Mask

    def only(self, rows: Mask) -> "Sides":
        return Sides(self.guarded & rows, self.holdout & rows)

    @property
    def either(self) -> Mask:
        return self.guarded | self.holdout


@dataclass(frozen=True)
class Contrast:
    guarded: Estimate = field(default_factory=Estimate)
    holdout: Estimate = field(default_factory=Estimate)
    difference: Estimate = field(default_factory=Estimate)
    """Guarded minus hold-out."""

    @property
    def sign(self) -> int:
        return self.difference.above(0) - self.difference.below(0)

    @property
    def rough(self) -> bool:
        return min(self.guarded.n, self.holdout.n) < ROUGH_BELOW


@dataclass(frozen=True)
class Trial:
    reward: Contrast
    share: bool
    feedback: Contrast
    """The share of episodes with a reward, among the kinds that get any."""
    fragile: bool
    """The missing rewards could overturn a difference, if they were the worst for it."""

    @property
    def verdict(self) -> Literal["better", "worse", "inconclusive"]:
        if not self.reward.sign or (self.fragile and self.feedback.sign):
            return "inconclusive"
        return "better" if self.reward.sign > 0 else "worse"


def sides(window: Window) -> Sides:
    """The rows under the latest remedies and share that had both sides.

    Over a change of share, whatever else changed with time would pass for the guard's effect.
    """
    every, trials = Sides(window.side("guarded"), window.side("holdout")), window.names["trial"]
    if not trials.given.any():
        return Sides(every.guarded, np.zeros_like(every.holdout))
    return every.only(trials.codes == trials.codes[trials.given][-1])


def contrast(
    window: Window, compared: Sides, values: NDArray[Any], bounds: Bounds = SHARE, tail: float = TAIL
) -> Contrast:
    guarded, holdout = (
        window.mean(values, own, bounds, tail) for own in (compared.guarded, compared.holdout)
    )
    difference = apart(holdout, guarded)
    if difference.value is not None and tidy(guarded.value) == tidy(holdout.value):
        difference = replace(difference, value=0.0)  # and not the last bits of two sums
    return Contrast(guarded, holdout, difference)


def trial(window: Window, compared: Sides) -> Trial:
    rewards, kinds = window.numbers["reward"], window.names["kind"].codes
    fed = ~np.isnan(rewards)
    if (rewarded := fed & compared.either).any():
        compared = compared.only(np.isin(kinds, kinds[rewarded]))
    bounds = bounds_of(rewards[rewarded])
    reward = contrast(window, compared, rewards, bounds)
    heard = np.minimum(window.summed(fed, compared.either), 1)
    found = Trial(reward, bounds == SHARE, contrast(window, compared, heard), False)
    if not reward.sign:
        return found
    worst = np.where(heard == 0, np.where(compared.guarded == (reward.sign > 0), *bounds), rewards)
    return replace(found, fragile=contrast(window, compared, worst, bounds).sign != reward.sign)
