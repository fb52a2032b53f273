"""95% confidence intervals over independent units."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import special

from knowdo.core.results import Estimate

Floats = NDArray[np.float64]
Bounds = tuple[float, float]

SHARE: Bounds = (0.0, 1.0)
SIGNED: Bounds = (-1.0, 1.0)
TAIL = 0.025
"""The chance that the truth lies beyond one end. A correction for several comparisons lowers it."""
_RESAMPLES = 2000
_BLOCK = 50  # resamples that are held as floats at one time
STUDENT_ABOVE = 2000  # units; beyond this the bootstrap and Student's t agree


def proportion(hits: int, n: int, tail: float = TAIL) -> Estimate:
    """The Clopper-Pearson interval of a rate with one trial per unit."""
    if n == 0:
        return Estimate()
    low = special.betaincinv(hits, n - hits + 1, tail) if hits else 0.0
    high = special.betaincinv(hits + 1, n - hits, 1 - tail) if hits < n else 1.0
    return Estimate(hits / n, float(low), float(high), n)


def within(found: Estimate, bounds: Bounds) -> Estimate:
    """With its value and its interval held to what is possible."""
    value, low, high = (
        None if part is None else min(max(part, bounds[0]), bounds[1])
        for part in (found.value, found.low, found.high)
    )
    return Estimate(value, low, high, found.n)


def mean(values: Sequence[float], bounds: Bounds = SHARE) -> Estimate:
    """The mean of one value per unit, each of which could lie anywhere in `bounds`."""
    return ratio([(value, 1.0) for value in values], bounds)


def pooled(
    rows: Iterable[tuple[Hashable, float, float]], bounds: Bounds = SHARE, tail: float = TAIL
) -> Estimate:
    """`ratio` for rows of (unit, numerator, denominator), where a unit may have many rows."""
    sums: dict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for unit, numerator, denominator in rows:
        sums[unit][0] += numerator
        sums[unit][1] += denominator
    return ratio([(top, bottom) for top, bottom in sums.values()], bounds, tail)


def ratio(
    units: Sequence[tuple[float, float]] | Floats, bounds: Bounds = SHARE, tail: float = TAIL
) -> Estimate:
    """Sum of numerators over sum of denominators, with a bootstrap-t interval over the units.

    The bootstrap breaks down when all or nearly all units agree: it gives no width, or an endless
    one. There each side is Student's margin plus room for the share of units that a sample of this
    size can miss altogether, placed at the bound. For yes/no units that all agree, this is the
    Clopper-Pearson limit.
    """
    data = np.array(units, dtype=float).reshape(-1, 2)
    data = data[data.any(axis=1)]
    tops, bottoms = data.T
    n, total = len(data), float(bottoms.sum())
    if total <= 1e-12:
        return Estimate()
    if bounds == SHARE and np.ptp(bottoms) == 0 and np.isin(tops, (0, bottoms[0])).all():
        return proportion(int(np.count_nonzero(tops)), n, tail)

    value = float(tops.sum()) / total
    residuals = tops - value * bottoms
    error = math.sqrt(float(residuals @ residuals) * n / max(n - 1, 1)) / total
    student = float(special.stdtrit(max(n - 1, 1), 1 - tail)) * error
    shown = min(max(value, bounds[0]), bounds[1])
    unseen = 1 - tail ** (1 / n)
    down = student + unseen * (shown - bounds[0])
    up = student + unseen * (bounds[1] - shown)
    if error > 1e-12 * max(1.0, abs(value)):
        lower_t, upper_t = _t_quantiles(residuals, bottoms, tail)
        # Never narrower than Student's: few distinct values make the bootstrap's tails too short.
        down = min(down, max(student, upper_t * error))
        up = min(up, max(student, -lower_t * error))
    return Estimate(
        shown, max(bounds[0], min(shown, value) - down), min(bounds[1], max(shown, value) + up), n
    )


def _t_quantiles(residuals: Floats, bottoms: Floats, tail: float) -> tuple[float, float]:
    n = len(residuals)
    if n > STUDENT_ABOVE:
        return 0.0, 0.0
    moments = np.column_stack([residuals, bottoms, residuals**2, residuals * bottoms, bottoms**2])
    r, b, rr, rb, bb = np.vstack([block @ moments for block in _resamples(n)]).T
    with np.errstate(divide="ignore", invalid="ignore"):
        shift = r / b
        spread = np.maximum(rr - 2 * shift * rb + shift**2 * bb, 0) * n / (n - 1)
        t = np.nan_to_num(r / np.sqrt(spread), nan=0.0)
    lower, upper = np.quantile(np.clip(t, -1e9, 1e9), [tail, 1 - tail])
    return float(lower), float(upper)


@lru_cache(maxsize=8)
def _resamples(n: int) -> list[NDArray[np.uint8]]:
    """How often each unit is drawn in each resample. Seeded, so equal data gives equal intervals."""
    rng, evenly, rows = np.random.default_rng(n), np.full(n, 1 / n), _RESAMPLES if n <= 64 else _BLOCK
    return [rng.multinomial(n, evenly, rows).astype(np.uint8) for _ in range(_RESAMPLES // rows)]
