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
"""The probability that the truth lies beyond one end of an interval. A Bonferroni correction lowers it."""
_RESAMPLES = 2000
_BLOCK = 50  # resamples that are held as floats at one time
STUDENT_ABOVE = 2000  # units; beyond this the bootstrap and Student's t agree

Row = tuple[Hashable, bool, float]
"""A unit, the class of one of its items, and that item's score."""


def proportion(hits: int, n: int, tail: float = TAIL) -> Estimate:
    """`hits` over `n` independent trials, with the exact Clopper-Pearson interval."""
    if n == 0:
        return Estimate()
    low = special.betaincinv(hits, n - hits + 1, tail) if hits else 0.0
    high = special.betaincinv(hits + 1, n - hits, 1 - tail) if hits < n else 1.0
    return Estimate(hits / n, float(low), float(high), n)


def clip_estimate(found: Estimate, bounds: Bounds) -> Estimate:
    """The estimate, with its value and its interval clipped to `bounds`."""
    value, low, high = (
        None if part is None else min(max(part, bounds[0]), bounds[1])
        for part in (found.value, found.low, found.high)
    )
    return Estimate(value, low, high, found.n)


def mean(values: Sequence[float], bounds: Bounds = SHARE) -> Estimate:
    """The mean of one value per unit, each of which could lie anywhere in `bounds`. See `ratio`."""
    return ratio([(value, 1.0) for value in values], bounds)


def pooled_ratio(
    rows: Iterable[tuple[Hashable, float, float]], bounds: Bounds = SHARE, tail: float = TAIL
) -> Estimate:
    """`ratio` for rows of (unit, numerator, denominator). A unit's rows are summed, as one cluster."""
    sums: dict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for unit, numerator, denominator in rows:
        sums[unit][0] += numerator
        sums[unit][1] += denominator
    return ratio([(above, below) for above, below in sums.values()], bounds, tail)


def ratio(
    units: Sequence[tuple[float, float]] | Floats, bounds: Bounds = SHARE, tail: float = TAIL
) -> Estimate:
    """The sum of numerators over the sum of denominators, with a bootstrap-t interval over the units.

    The bootstrap breaks down when all or nearly all units agree: it gives no width, or an endless
    one. There each side is Student's margin plus room for the share of units that a sample of this
    size can miss altogether, placed at the bound. For yes/no units that all agree, this is the
    Clopper-Pearson limit.
    """
    data = np.array(units, dtype=float).reshape(-1, 2)
    data = data[data.any(axis=1)]
    numerators, denominators = data.T
    n, total = len(data), float(denominators.sum())
    if total <= 1e-12:
        return Estimate()
    if bounds == SHARE and np.ptp(denominators) == 0 and np.isin(numerators, (0, denominators[0])).all():
        return proportion(int(np.count_nonzero(numerators)), n, tail)

    value = float(numerators.sum()) / total
    residuals = numerators - value * denominators
    error = math.sqrt(float(residuals @ residuals) * n / max(n - 1, 1)) / total
    student = float(special.stdtrit(max(n - 1, 1), 1 - tail)) * error
    clipped = min(max(value, bounds[0]), bounds[1])
    unseen = 1 - tail ** (1 / n)
    down = student + unseen * (clipped - bounds[0])
    up = student + unseen * (bounds[1] - clipped)
    if error > 1e-12 * max(1.0, abs(value)):
        lower_t, upper_t = _t_quantiles(residuals, denominators, tail)
        # Never narrower than Student's: few distinct values make the bootstrap's tails too short.
        down = min(down, max(student, upper_t * error))
        up = min(up, max(student, -lower_t * error))
    return Estimate(
        clipped, max(bounds[0], min(clipped, value) - down), min(bounds[1], max(clipped, value) + up), n
    )


def _t_quantiles(residuals: Floats, denominators: Floats, tail: float) -> tuple[float, float]:
    """The lower and upper quantiles of the bootstrapped t statistic. Zeros if Student's t will do."""
    n = len(residuals)
    if n > STUDENT_ABOVE:
        return 0.0, 0.0
    moments = np.column_stack(
        [residuals, denominators, residuals**2, residuals * denominators, denominators**2]
    )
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


def clopper_pearson(share: float, size: float, tail: float = TAIL) -> Bounds:
    """The Clopper-Pearson limits of a share at an effective sample size, which need not be whole."""
    hits = min(max(share, 0.0), 1.0) * size
    low = special.betaincinv(hits, size - hits + 1, tail) if hits > 1e-9 else 0.0
    high = special.betaincinv(hits + 1, size - hits, 1 - tail) if size - hits > 1e-9 else 1.0
    return float(low), float(high)


def effective_size(weights: Floats) -> float:
    """Kish's effective sample size: how many equal weights would give the same variance."""
    scaled = weights / weights.max()
    return float(scaled.sum() ** 2 / (scaled @ scaled))


def clustered_ratio(
    numerators: Floats, denominators: Floats, bounds: Bounds = SHARE, tail: float = TAIL
) -> Estimate:
    """A ratio of sums over clusters, with Korn and Graubard's interval, which holds at very small tails too.

    A few events do not show how events cluster. So the variance gains one imagined unit that is wholly of the
    rarer outcome, and that counts for less the more units differ from the median one.
    """
    numerators, denominators = numerators[denominators > 0], denominators[denominators > 0]
    n, total = len(denominators), float(denominators.sum())
    if not n:
        return Estimate()
    value, (floor, ceiling) = float(numerators.sum()) / total, bounds
    share, span = min(max((value - floor) / (ceiling - floor), 0.0), 1.0), ceiling - floor
    residuals = (numerators - value * denominators) / span / total
    variance, spread = float(residuals @ residuals) * n / max(n - 1, 1), share * (1 - share)
    least = effective_size(denominators)
    unusual = np.count_nonzero(~np.isclose(rates := numerators / denominators, np.median(rates)))
    student = (special.ndtri(tail) / special.stdtrit(max(n - 1, 1), tail)) ** 2
    size = max(student * spread / (variance + (max(share, 1 - share) / least) ** 2 / (unusual + 1)), least)
    if variance * size * (n - 1) / n > spread * (1 + 1e-9) > 0:
        size = spread / variance
    low, high = clopper_pearson(share, size, tail)
    return Estimate(value, min(floor + span * low, value), max(floor + span * high, value), n)


def mean_by_unit(units: NDArray[np.int64], values: Floats, bounds: Bounds, tail: float = TAIL) -> Estimate:
    """The mean of `values`, with the interval of `clustered`. `units` numbers the cluster of each value."""
    return clustered_ratio(
        np.bincount(units, values).astype(float), np.bincount(units).astype(float), bounds, tail
    )


def independent_difference(before: Estimate, after: Estimate) -> Estimate:
    """After minus before, for two independent samples, with Zou and Donner's MOVER interval."""
    if before.value is None or after.value is None:
        return Estimate()
    (down, up), (drop, rise) = _margins(before), _margins(after)
    value = after.value - before.value
    return Estimate(value, value - math.hypot(drop, up), value + math.hypot(rise, down), before.n + after.n)


def _margins(found: Estimate) -> tuple[float, float]:
    assert found.value is not None and found.low is not None and found.high is not None
    return found.value - found.low, found.high - found.value


def bounds_of(values: Floats) -> Bounds:
    """The bounds to assume for these values: 0 to 1 if that holds them all, or else their range and 0."""
    low, high = float(np.min(values, initial=0.0)), float(np.max(values, initial=0.0))
    return SHARE if low == 0 and high <= 1 else (low, high)


def class_weights(classes: Sequence[bool]) -> list[float]:
    """A weight for each item, under which both classes count equally."""
    sizes = Counter(classes)
    return [len(classes) / len(sizes) / sizes[label] for label in classes]


def balanced_mean(rows: Sequence[Row], bounds: Bounds = SHARE, tail: float = TAIL) -> Estimate:
    """The mean of the two classes' means, as in balanced accuracy. With one class only, it is its mean.

    The interval is the wider of two. One is over units, which may hold items of both classes. The other
    joins the classes' own intervals, so that a rare class cannot borrow the common one's certainty.
    """
    scaled = class_weights([label for _, label, _ in rows])
    whole = pooled_ratio(
        ((unit, w * score, w) for (unit, _, score), w in zip(rows, scaled, strict=True)), bounds, tail
    )
    parts = [
        pooled_ratio(((u, s, 1) for u, c, s in rows if c == label), bounds, tail) for label in (False, True)
    ]
    margins = [
        (p.value - p.low, p.high - p.value)
        for p in parts
        if p.value is not None and p.low is not None and p.high is not None
    ]
    if len(margins) < 2 or whole.value is None or whole.low is None or whole.high is None:
        return whole
    down, up = (math.hypot(*side) / 2 for side in zip(*margins, strict=True))
    low, high = min(whole.low, whole.value - down), max(whole.high, whole.value + up)
    return clip_estimate(Estimate(whole.value, low, high, whole.n), bounds)
