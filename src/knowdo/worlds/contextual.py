"""Contextual bandits in which every agent meets the same contexts and has the same luck."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from knowdo.worlds.payouts import Payouts

Matrix = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Population:
    """Everything that a world can show, one row for each context."""

    options: tuple[str, ...]
    texts: tuple[str, ...]
    features: Matrix
    means: Matrix
    """The expected reward of each option."""
    noise: float | None
    """The deviation of a Gaussian reward; None for rewards of 0 or 1."""
    decimals: int


class Contextual(gym.Env[Matrix, np.int64 | int]):
    """Contexts are drawn evenly, whatever the agent does, and each arm has its own stream."""

    def __init__(self, population: Population, horizon: int) -> None:
        features = population.features
        self.action_space = gym.spaces.Discrete(len(population.options))
        self.observation_space = gym.spaces.Box(
            features.min(), features.max(), features.shape[1:], np.float64
        )
        self.context = 0
        """The row of the context on show."""
        self._population, self._horizon, self._steps = population, horizon, 0
        self._payouts = Payouts(population.noise, population.decimals)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Matrix, dict[str, Any]]:
        super().reset(seed=seed)
        self._payouts.reset(self.np_random)
        self._steps = 0
        return self._next(), {}

    def step(self, action: np.int64 | int) -> tuple[Matrix, float, bool, bool, dict[str, Any]]:
        reward = self._payouts.pay(int(action), float(self._population.means[self.context, int(action)]))
        self._steps += 1
        return self._next(), reward, False, self._steps >= self._horizon, {}

    def _next(self) -> Matrix:
        self.context = int(self.np_random.integers(len(self._population.texts)))
        return np.array(self._population.features[self.context])
