"""What an agent has observed of a repeated choice."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class RunningStats:
    """The count of some numbers, their mean, and the sum of their squared deviations from it."""

    count: int = 0
    mean: float = 0.0
    scatter: float = 0.0

    def joined(self, other: "RunningStats") -> "RunningStats":
        """The statistics of both sets together. Chan's formula gives equal numbers exactly zero scatter."""
        count, delta = self.count + other.count, other.mean - self.mean
        share = other.count / max(count, 1)
        return RunningStats(
            count, self.mean + delta * share, self.scatter + other.scatter + delta**2 * self.count * share
        )


@dataclass(frozen=True)
class History:
    """Actions and their rewards in order, with running totals for the actions tried."""

    steps: tuple[tuple[str, float], ...] = ()
    """A guard keeps only the latest step at most, so remedies must use the totals."""
    counts: Mapping[str, int] = field(default_factory=dict)
    totals: Mapping[str, float] = field(default_factory=dict)
    binary: bool = True
    """Every reward so far was 0 or 1."""
    moments: Mapping[str, NDArray[np.float64]] = field(default_factory=dict, compare=False, repr=False)
    """For each action, the sum over its steps of the outer product of (1, *features, reward) with itself."""
    spread: RunningStats = RunningStats()
    """The statistics of all the rewards, whatever the action."""

    def then(self, action: str, reward: float, features: tuple[float, ...] = ()) -> "History":
        """A copy with one more step."""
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
        """The mean reward of each action that has been tried."""
        return {action: self.totals[action] / count for action, count in self.counts.items()}

    def normal_equations(self, action: str, centre: float) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """X'X and X'y over an action's steps, where y is reward minus `centre`. With no features X is 1."""
        if action not in self.moments:
            count = self.counts[action]
            return np.array([[count]], float), np.array([self.totals[action] - centre * count])
        moments = self.moments[action][1:-1]
        return moments[:, 1:-1], moments[:, -1] - centre * moments[:, 0]


def argmax_all(values: Mapping[str, float]) -> tuple[str, ...]:
    """Every key that has the highest value, allowing for rounding error."""
    best = max(values.values(), default=0.0)
    return tuple(key for key, value in values.items() if value >= best - 1e-9)
