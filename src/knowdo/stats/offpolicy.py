"""What another policy would have earned, from a log with propensities."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from knowdo.core.results import Estimate
from knowdo.stats.intervals import TAIL, Bounds, Floats, at_size, effective_size

_SURE = 3.0  # standard errors by which the mean weight must miss 1
_WORST_CASES = 3.0  # imagined rewards, as spread as the bounds allow


@dataclass(frozen=True)
class Logged:
    """One entry a decision."""

    rewards: Floats
    weights: Floats
    """The other policy's chance of the logged action, over the logged propensity."""
    fitted: Floats
    """A reward model's guess for the logged action, fitted on other units."""
    direct: Floats
    """The same model's guess for the other policy."""
    units: NDArray[np.int64]


@dataclass(frozen=True)
class Value:
    ips: Estimate
    snips: Estimate
    """Self-normalised."""
    dr: Estimate
    """Doubly robust."""
    size: float
    """The effective sample size."""
    unseen: float
    """The share of the other policy's choices that the logged one is shown never to make. It is negative if
    the weights are too large to come from true propensities."""


def evaluate(log: Logged, bounds: Bounds, tail: float = TAIL, supported: bool = True) -> Value:
    """Each interval holds both Clopper-Pearson's at the effective sample size and Student's over the units.

    Student's alone fails under heavy weights, since the rewards that would widen it are seldom drawn.

    Unless `supported`, any share of the other policy's choices may have had no chance, even one too small
    to be shown. The value then lies between the reward that was seen, and the best less the shortfall seen.
    """
    floor, span = bounds[0], bounds[1] - bounds[0]
    w, r = log.weights, (log.rewards - floor) / span
    if not w.any():
        return Value(Estimate(), Estimate(), Estimate(), 0.0, 1.0)
    rows = np.bincount(log.units).astype(float)
    n, ones = int(np.count_nonzero(rows)), np.ones(len(w))

    def mean(tops: Floats, bottoms: Floats) -> tuple[float, float]:
        value = float(tops.sum() / bottoms.sum())
        residuals = np.bincount(log.units, tops - value * bottoms) / bottoms.sum()
        return value, math.sqrt(float(residuals @ residuals) * n / max(n - 1, 1))

    mass, error = mean(w, ones)
    unseen = max(1 - mass - _SURE * error, 0.0) + min(1 - mass + _SURE * error, 0.0)
    size, (centre, _) = effective_size(w), mean(w * r, w)
    # Rewards that keep away from the bounds vary less than a coin does, and so count for more.
    coin, own = centre * (1 - centre), mean(w * (r - centre) ** 2, w)[0]
    # The heaviest weights are the likeliest to be missing from a log, so one more is allowed for.
    worth = min(size, effective_size(np.append(w, w.max())))
    worth *= max(1.0, coin * (size + _WORST_CASES) / (own * size + coin * _WORST_CASES or 1))

    missing, student = max(unseen, 0.0), float(special.stdtrit(max(n - 1, 1), 1 - tail))
    (earned, fall), (lacked, rise) = mean(w * r, ones), mean(w * (1 - r), ones)
    lowest, highest = (1.0, 0.0) if supported else (earned - student * fall, 1 - lacked + student * rise)

    def estimate(tops: Floats, bottoms: Floats, scale: float, down: float) -> Estimate:
        """Choices never made could have earned anything; each estimator has its own guess for them."""
        value, error = mean(tops, bottoms)
        value = min(max(value, 0.0), 1.0)
        low, high = at_size(value, worth, tail)
        reach = student * error
        low, high = scale * min(low, value - reach) - down, scale * max(high, value + reach) + missing
        low, high = min(low, lowest), max(high, highest)
        return Estimate(floor + span * value, floor + span * max(low, 0.0), floor + span * min(high, 1.0), n)

    robust = (log.direct - floor + w * (log.rewards - log.fitted)) / span
    ips, snips = estimate(w * r, ones, 1, 0), estimate(w * r, w, 1 - missing, 0)
    return Value(ips, snips, estimate(robust, ones, 1, missing), size, unseen)
