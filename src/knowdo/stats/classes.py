"""Rates over two classes of item, in which each class counts equally."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from knowdo.core.results import Estimate
from knowdo.stats.intervals import SHARE, TAIL, Bounds, pooled, within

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
