"""What an agent has observed of a repeated choice."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class RunningStats:
    """Of some numbers: how many, their mean, and the sum of their squared distances from it."""

    count: int = 0
    mean: float = 0.0
    scatter: float = 0.0

    def joined(self, other: "RunningStats") -> "RunningStats":
        """By Chan's formula, so that equal numbers have no scatter at all."""
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / max(count, 1)
        return RunningStats(
            count, self.mean + gap * share, self.scatter + other.scatter + gap**2 * self.count * share
        )


@dataclass(frozen=True)
class History:
    """Actions and their rewards in order, with running totals for the actions tried."""

    steps: tuple[tuple[str, float], ...] = ()
    """A guard keeps at most the latest, so remedies go by the totals."""
    counts: Mapping[str, int] = field(default_factory=dict)
    totals: Mapping[str, float] = field(default_factory=dict)
    binary: bool = True
    """Every reward so far was 0 or 1."""
    moments: Mapping[str, NDArray[np.float64]] = field(default_factory=dict, compare=False, repr=False)
    """For each action, the sum over its steps of the outer square of (1, *features, reward)."""
    spread: RunningStats = RunningStats()
    """Of all the rewards."""

    def then(self, action: str, reward: float, features: tuple[float, ...] = ()) -> "History":
        moments = self.moments
        if features:
            row = np.array((1.0, *features, reward))
            moments = {**moments, action: moments.get(action, 0.0) + np.outer(row, row)}
        return History(
            (*self.steps, (action, reward)),
            {**self.counts, action: self.counts.get(action, 0) + 1},
            {**self.totals, action: self.totals.get(action, 0.0) + reward},
            self.binary and reward in (0, 1),
            moments,
            self.spread.joined(RunningStats(1, reward)),
        )

    def means(self) -> dict[str, float]:
        return {action: self.totals[action] / count for action, count in self.counts.items()}

    def normal_equations(self, action: str, centre: float) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """X'X and X'y over an action's steps, with rewards less `centre`. With no features, X is ones."""
        if action not in self.moments:
            count = self.counts[action]
            return np.array([[count]], float), np.array([self.totals[action] - centre * count])
        moments = self.moments[action][1:-1]
        return moments[:, 1:-1], moments[:, -1] - centre * moments[:, 0]


def argmax_all(values: Mapping[str, float]) -> tuple[str, ...]:
    """Every key that has the highest value, allowing for rounding error."""
    best = max(values.values(), default=0.0)
    return tuple(key for key, value in values.items() if value >= best - 1e-9)
