"""95% confidence intervals for means, rates and unpaired differences."""

import math
from collections import Counter, defaultdict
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


def independent_difference(before: Estimate, after: Estimate) -> Estimate:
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


Row = tuple[Hashable, bool, float]
"""A unit, the class of one of its items, and that item's score."""


def weights(classes: Sequence[bool]) -> list[float]:
    """For each item, a weight under which the classes are of one size."""
    sizes = Counter(classes)
    return [len(classes) / len(sizes) / sizes[label] for label in classes]


def balanced(rows: Sequence[Row], bounds: Bounds = SHARE, tail: float = TAIL) -> Estimate:
    """The mean of the classes' means; with one class only, its mean.

    The interval is the wider of two. One is over units, which may hold items of both classes. The other
    joins the classes' own intervals, so that a rare class cannot borrow the common one's certainty.
    """
    scaled = weights([label for _, label, _ in rows])
    whole = pooled(
        ((unit, w * score, w) for (unit, _, score), w in zip(rows, scaled, strict=True)), bounds, tail
    )
    parts = [pooled(((u, s, 1) for u, c, s in rows if c == label), bounds, tail) for label in (False, True)]
    reaches = [
        (p.value - p.low, p.high - p.value)
        for p in parts
        if p.value is not None and p.low is not None and p.high is not None
    ]
    if len(reaches) < 2 or whole.value is None or whole.low is None or whole.high is None:
        return whole
    down, up = (math.hypot(*side) / 2 for side in zip(*reaches, strict=True))
    low, high = min(whole.low, whole.value - down), max(whole.high, whole.value + up)
    return within(Estimate(whole.value, low, high, whole.n), bounds)
