"""Off-policy evaluation: what a target policy would have earned, from a log with propensities."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from knowdo.core.results import Estimate
from knowdo.stats.intervals import TAIL, Bounds, Floats, clopper_pearson, effective_size

_STANDARD_ERRORS = 3.0  # standard errors by which the mean weight must miss 1
_WORST_CASES = 3.0  # pseudo-observations with the largest variance that the bounds allow


@dataclass(frozen=True)
class LoggedDecisions:
    """The logged decisions, with one entry for each in every array."""

    rewards: Floats
    weights: Floats
    """The importance weights: the target policy's probability of the logged action, over its propensity."""
    fitted: Floats
    """A reward model's prediction for the logged action, cross-fitted on other units."""
    direct: Floats
    """The same model's prediction for the target policy."""
    units: NDArray[np.int64]
    """The number of the independent unit that each decision belongs to."""


@dataclass(frozen=True)
class PolicyValue:
    """Three estimates of the target policy's mean reward."""

    ips: Estimate
    """Inverse propensity scoring."""
    snips: Estimate
    """Self-normalised inverse propensity scoring."""
    dr: Estimate
    """Doubly robust."""
    size: float
    """The effective sample size."""
    unseen: float
    """The share of the target policy's choices that the logging policy is shown never to make. It is negative
    if the weights are too large to come from true propensities."""


def evaluate(log: LoggedDecisions, bounds: Bounds, tail: float = TAIL, supported: bool = True) -> PolicyValue:
    """The IPS, SNIPS and doubly robust estimates of the target policy's mean reward.

    Each interval covers both Clopper-Pearson's at the effective sample size and Student's over the units.
    Student's alone fails under heavy weights, since the rewards that would widen it are seldom drawn.

    Unless `supported`, any share of the target policy's choices may have had no chance in the log, even one
    too small to detect. The value then lies between the reward that was seen, and the best reward less the
    shortfall that was seen.
    """
    floor, span = bounds[0], bounds[1] - bounds[0]
    w, r = log.weights, (log.rewards - floor) / span
    if not w.any():
        return PolicyValue(Estimate(), Estimate(), Estimate(), 0.0, 1.0)
    rows = np.bincount(log.units).astype(float)
    n, ones = int(np.count_nonzero(rows)), np.ones(len(w))

    def mean(numerators: Floats, denominators: Floats) -> tuple[float, float]:
        value = float(numerators.sum() / denominators.sum())
        residuals = np.bincount(log.units, numerators - value * denominators) / denominators.sum()
        return value, math.sqrt(float(residuals @ residuals) * n / max(n - 1, 1))

    mass, error = mean(w, ones)
    unseen = max(1 - mass - _STANDARD_ERRORS * error, 0.0) + min(1 - mass + _STANDARD_ERRORS * error, 0.0)
    size, (centre, _) = effective_size(w), mean(w * r, w)
    # Rewards that keep away from the bounds vary less than Bernoulli ones, and so count for more.
    bernoulli, variance = centre * (1 - centre), mean(w * (r - centre) ** 2, w)[0]
    # The heaviest weights are the likeliest to be missing from a log, so one more is allowed for.
    trials = min(size, effective_size(np.append(w, w.max())))
    trials *= max(1.0, bernoulli * (size + _WORST_CASES) / (variance * size + bernoulli * _WORST_CASES or 1))

    missing, student = max(unseen, 0.0), float(special.stdtrit(max(n - 1, 1), 1 - tail))
    (earned, fall), (lacked, rise) = mean(w * r, ones), mean(w * (1 - r), ones)
    lowest, highest = (1.0, 0.0) if supported else (earned - student * fall, 1 - lacked + student * rise)

    def estimate(numerators: Floats, denominators: Floats, scale: float, down: float) -> Estimate:
        """Choices never made could have earned anything; each estimator has its own guess for them."""
        value, error = mean(numerators, denominators)
        value = min(max(value, 0.0), 1.0)
        low, high = clopper_pearson(value, trials, tail)
        margin = student * error
        low, high = scale * min(low, value - margin) - down, scale * max(high, value + margin) + missing
        low, high = min(low, lowest), max(high, highest)
        return Estimate(floor + span * value, floor + span * max(low, 0.0), floor + span * min(high, 1.0), n)

    robust = (log.direct - floor + w * (log.rewards - log.fitted)) / span
    ips, snips = estimate(w * r, ones, 1, 0), estimate(w * r, w, 1 - missing, 0)
    return PolicyValue(ips, snips, estimate(robust, ones, 1, missing), size, unseen)
