"""Anytime-valid confidence bounds on a mean, which stay valid however often the data is looked at.

Each is a test by betting (Waudby-Smith and Ramdas, 2024). A gambler stakes a fixed part of a fortune on each
value's being over a level, at odds that are fair if the mean is that level. If the mean is no higher, the
chance that the fortune ever grows twentyfold is at most 5%, by Ville's inequality. The fortune is split
evenly among gamblers with different stakes, since the best stake depends on the unknown mean.
"""

import math
from collections import Counter

import numpy as np

ERROR = 0.05
_STAKES = (np.arange(100) + 0.5) / 100
_HALVINGS = 40


def shown_above(values: Counter[float], level: float) -> bool:
    """Whether independent values in [0, 1], given with their counts, show that the mean is over `level`."""
    if not values or level >= 1:
        return False
    if level <= 0:
        return level < 0 or max(values) > 0
    gains = np.log1p(np.outer(_STAKES, np.array([*values]) / level - 1)) @ np.array([*values.values()])
    return bool(np.logaddexp.reduce(gains) >= math.log(len(_STAKES) / ERROR))


def lower_bound(values: Counter[float]) -> float:
    """The 95% anytime-valid lower bound on the mean of values in [0, 1], given with their counts."""
    low, high = 0.0, 1.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if shown_above(values, middle) else (low, middle)
    return low
