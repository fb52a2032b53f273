"""Multi-armed bandits in which every agent has the same luck."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from knowdo.core.seeds import Rng
from knowdo.worlds.payouts import Payouts

MeanDraw = Callable[[Rng], Sequence[float]]


def uniform_means(arms: int) -> MeanDraw:
    return lambda rng: rng.random(arms).tolist()


def normal_means(arms: int, spread: float) -> MeanDraw:
    return lambda rng: rng.normal(0, spread, arms).tolist()


def one_best(arms: int, gap: float) -> MeanDraw:
    """One arm at 0.5 + gap/2 and the others at 0.5 - gap/2."""
    return lambda rng: rng.permutation([0.5 + gap / 2] + [0.5 - gap / 2] * (arms - 1)).tolist()


class Bandit(gym.Env[np.int64, np.int64 | int]):
    """Gaussian arms with deviation `noise`, or Bernoulli arms when that is None."""

    def __init__(
        self, arms: int, draw: MeanDraw, noise: float | None, horizon: int, decimals: int = 2
    ) -> None:
        self.action_space = gym.spaces.Discrete(arms)
        self.observation_space = gym.spaces.Discrete(1)
        self.means: tuple[float, ...] = ()
        self._draw, self._horizon, self._steps = draw, horizon, 0
        self._payouts = Payouts(noise, decimals)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.int64, dict[str, Any]]:
        super().reset(seed=seed)
        self._payouts.reset(self.np_random)
        self.means = tuple(self._draw(self.np_random))
        self._steps = 0
        return np.int64(0), {}

    def step(self, action: np.int64 | int) -> tuple[np.int64, float, bool, bool, dict[str, Any]]:
        reward = self._payouts.pay(int(action), self.means[int(action)])
        self._steps += 1
        return np.int64(0), reward, False, self._steps >= self._horizon, {}
