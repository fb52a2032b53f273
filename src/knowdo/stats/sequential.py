"""Anytime-valid confidence bounds on a mean, which stay valid however often the data is looked at.

Each is a test by betting (Waudby-Smith and Ramdas, 2024). A gambler stakes a fixed part of a fortune on each
value's being over a level, at odds that are fair if the mean is that level. If the mean is no higher, the
chance that the fortune ever grows fortyfold is at most 1 in 40, by Ville's inequality. The fortune is split
evenly among gamblers with different stakes, since the best stake depends on the unknown mean.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import rel_entr

from knowdo.stats.intervals import TAIL

_STAKES = (np.arange(100) + 0.5) / 100
_HALVINGS = 40


@dataclass(frozen=True)
class BettingTest:
    """A one-sided test of the mean of independent values in [0, 1], which are given with their counts."""

    stakes: NDArray[np.float64]
    error: float

    def shows_above(self, values: Counter[float], level: float) -> bool:
        """Whether the values show that their mean is over `level`."""
        if not values or level >= 1:
            return False
        if level <= 0:
            return level < 0 or max(values) > 0
        gains = np.log1p(np.outer(self.stakes, np.array([*values]) / level - 1)) @ np.array(
            [*values.values()]
        )
        return bool(np.logaddexp.reduce(gains) >= math.log(len(self.stakes) / self.error))

    def lower_bound(self, values: Counter[float]) -> float:
        """The highest level that the mean is shown to be over."""
        low, high = 0.0, 1.0
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (middle, high) if self.shows_above(values, middle) else (low, middle)
        return low


@dataclass(frozen=True)
class Design:
    """What is fixed about a run's sequential tests before it has any result."""

    error: float = TAIL
    """The chance of each wrong verdict. By default it is that of one end of a 95% interval."""
    horizon: int | None = None
    """The most independent values that there can be."""

    def test(self, level: float, comparisons: int = 1) -> BettingTest:
        """The test for a mean over `level`, with a Bonferroni correction for `comparisons`.

        Each stake is the best for one rate. If even that rate could not be expected to win within the
        horizon, the stake gets no money, and the others win sooner.
        """
        error, rates = self.error / comparisons, level + _STAKES * (1 - level)
        growth = rel_entr(rates, level) + rel_entr(1 - rates, 1 - level)
        useful = _STAKES[growth >= -math.log(error) / (self.horizon or math.inf)]
        return BettingTest(useful if len(useful) else _STAKES, error)


class ClusteredScores:
    """Scores in [0, 1] that come in families, and what they show about their mean.

    Two tests must agree. One takes every score, so it tests the same rate that a run reports. The other takes
    only the first score of each family, since the rest are no new evidence about other families. A score that
    is not known exactly counts against each claim as the worst that it could be.
    """

    def __init__(self) -> None:
        self.families: set[Hashable] = set()
        self._lows = Counter[float](), Counter[float]()
        self._shortfalls = Counter[float](), Counter[float]()

    def add(self, family: Hashable, low: float, high: float) -> None:
        """Take in a score that lies between `low` and `high`."""
        for part in (0,) if family in self.families else (0, 1):
            self._lows[part][low] += 1
            self._shortfalls[part][1 - high] += 1
        self.families.add(family)

    def above(self, level: float, test: BettingTest, firsts_only: bool = False) -> bool:
        """Whether the mean is shown to be over `level`."""
        return all(test.shows_above(values, level) for values in self._lows[firsts_only:])

    def below(self, level: float, test: BettingTest, firsts_only: bool = False) -> bool:
        """Whether the mean is shown to be under `level`."""
        return all(test.shows_above(values, 1 - level) for values in self._shortfalls[firsts_only:])

    def bounds(self, above: BettingTest, below: BettingTest) -> tuple[float, float]:
        """The lower and the upper bound on the mean, from the tests that `above` and `below` take."""
        return min(map(above.lower_bound, self._lows)), 1 - min(map(below.lower_bound, self._shortfalls))
