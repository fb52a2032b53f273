"""Linear contrasts of estimates, such as a trend over sizes, and rank correlation."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from scipy import special

from knowdo.core.results import Estimate
from knowdo.stats.intervals import TAIL

K = TypeVar("K", bound=Hashable)
_FEWEST_RANKED = 5


def weighted_sum(cells: Mapping[K, Estimate], weights: Mapping[K, float]) -> Estimate:
    """The weighted sum of estimates, with Zou and Donner's MOVER interval built from their own intervals.

    It treats the cells as independent. Where they share items, that widens the interval of a difference. `n`
    is that of the smallest cell.
    """
    terms = [(abs(w), cells[key] if w > 0 else cells[key].negated) for key, w in weights.items() if w]
    value, down, up = 0.0, [], []
    for weight, one in terms:
        if one.value is None or one.low is None or one.high is None:
            return Estimate()
        value += weight * one.value
        down.append(weight * (one.value - one.low))
        up.append(weight * (one.high - one.value))
    if not terms:
        return Estimate()
    value = round(value, 12) + 0.0
    return Estimate(value, value - math.hypot(*down), value + math.hypot(*up), min(one.n for _, one in terms))


def bonferroni_widen(found: Estimate, comparisons: int, most: float = math.inf) -> Estimate:
    """A 95% interval with a Bonferroni correction for this many comparisons, clipped to `-most` and `most`.

    Each side is stretched by the ratio of the two normal quantiles.
    """
    if found.value is None or found.low is None or found.high is None:
        return found
    factor = float(special.ndtri(TAIL / comparisons) / special.ndtri(TAIL))
    low, high = (found.value + factor * (end - found.value) for end in (found.low, found.high))
    return Estimate(found.value, max(low, -most), min(high, most), found.n)


def trend_weights(sizes: Sequence[int]) -> dict[int, float]:
    """Contrast weights for a least-squares trend in log size: its change from the smallest to the largest."""
    if len(sizes) < 2:
        return {}
    centred = np.log(sizes) - np.log(sizes).mean()
    return dict(zip(sizes, (centred * np.ptp(centred) / (centred @ centred)).tolist(), strict=True))


def mean_weights(parts: Sequence[Mapping[K, float]]) -> dict[K, float]:
    """The weights of the mean of several contrasts. Empty contrasts are ignored."""
    parts, weights = [part for part in parts if part], dict[K, float]()
    for part in parts:
        for key, weight in part.items():
            weights[key] = weights.get(key, 0.0) + weight / len(parts)
    return weights


def rank_correlation(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """Spearman's correlation, with Bonett and Wright's interval.

    It is 0 if `second` is constant. It is unknown if `first` is constant or there are fewer than five points.
    """
    if (n := len(first)) < _FEWEST_RANKED or len({*first}) < 2:
        return Estimate()
    varies = len({*second}) > 1
    value = float(np.clip(np.corrcoef(_ranks(first), _ranks(second))[0, 1], -1, 1)) if varies else 0.0
    inside = min(max(value, 1 / n**2 - 1), 1 - 1 / n**2)  # a perfect sample does not show a perfect truth
    margin = float(special.ndtri(1 - TAIL)) * math.sqrt((1 + inside**2 / 2) / (n - 3))
    low, high = (math.tanh(math.atanh(inside) + side * margin) for side in (-1, 1))
    return Estimate(value, min(low, value), max(high, value), n)


def _ranks(values: Sequence[float]) -> list[float]:
    """Ranks from 1, with ties given their average rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return list((np.cumsum(counts) - (counts - 1) / 2)[places].tolist())
