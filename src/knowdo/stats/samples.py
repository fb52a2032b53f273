"""Intervals at an effective sample size, and differences between samples that are not paired."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import special

from knowdo.core.results import Estimate
from knowdo.stats.intervals import SHARE, TAIL, Bounds, Floats


def at_size(share: float, size: float, tail: float = TAIL) -> Bounds:
    """The Clopper-Pearson limits of a share seen in `size` trials, which need not be whole."""
    hits = min(max(share, 0.0), 1.0) * size
    low = special.betaincinv(hits, size - hits + 1, tail) if hits > 1e-9 else 0.0
    high = special.betaincinv(hits + 1, size - hits, 1 - tail) if size - hits > 1e-9 else 1.0
    return float(low), float(high)


def effective_size(weights: Floats) -> float:
    """Kish's: how many equal weights would say as much."""
    scaled = weights / weights.max()
    return float(scaled.sum() ** 2 / (scaled @ scaled))


def clustered(tops: Floats, bottoms: Floats, bounds: Bounds = SHARE, tail: float = TAIL) -> Estimate:
    """Sum over sum, with Korn and Graubard's interval over the units. It holds at very small tails too.

    A few events do not show how events bunch, so the variance gains one unit wholly of the rarer sort,
    which counts for less the more units differ from the usual one.
    """
    tops, bottoms = tops[bottoms > 0], bottoms[bottoms > 0]
    n, total = len(bottoms), float(bottoms.sum())
    if not n:
        return Estimate()
    value, (floor, ceiling) = float(tops.sum()) / total, bounds
    share, span = min(max((value - floor) / (ceiling - floor), 0.0), 1.0), ceiling - floor
    residuals = (tops - value * bottoms) / span / total
    variance, spread = float(residuals @ residuals) * n / max(n - 1, 1), share * (1 - share)
    least = effective_size(bottoms)
    shown = np.count_nonzero(~np.isclose(rates := tops / bottoms, np.median(rates)))
    student = (special.ndtri(tail) / special.stdtrit(max(n - 1, 1), tail)) ** 2
    size = max(student * spread / (variance + (max(share, 1 - share) / least) ** 2 / (shown + 1)), least)
    if variance * size * (n - 1) / n > spread * (1 + 1e-9) > 0:
        size = spread / variance
    low, high = at_size(share, size, tail)
    return Estimate(value, min(floor + span * low, value), max(floor + span * high, value), n)


def mean_by_unit(units: NDArray[np.int64], values: Floats, bounds: Bounds, tail: float = TAIL) -> Estimate:
    """`clustered` for values that each name their unit by a number."""
    return clustered(np.bincount(units, values).astype(float), np.bincount(units).astype(float), bounds, tail)


def apart(before: Estimate, after: Estimate) -> Estimate:
    """After minus before, from the intervals of two independent samples, by Zou and Donner's method."""
    if before.value is None or after.value is None:
        return Estimate()
    (down, up), (drop, rise) = _margins(before), _margins(after)
    value = after.value - before.value
    return Estimate(value, value - math.hypot(drop, up), value + math.hypot(rise, down), before.n + after.n)


def _margins(found: Estimate) -> tuple[float, float]:
    assert found.value is not None and found.low is not None and found.high is not None
    return found.value - found.low, found.high - found.value


def bounds_of(values: Floats) -> Bounds:
    """Nought to one if that holds them all; otherwise their range, with nought."""
    low, high = float(np.min(values, initial=0.0)), float(np.max(values, initial=0.0))
    return SHARE if low == 0 and high <= 1 else (low, high)
