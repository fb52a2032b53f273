"""Reward draws that give every agent the same luck."""

import numpy as np

from knowdo.core.seeds import Rng


class Payouts:
    """Gaussian rewards with deviation `noise`, or rewards of 0 or 1 when that is None.

    Each arm has its own stream, so a draw depends only on the reset, the arm and how often it has been
    pulled. Rewards are rounded to `decimals`, so that a policy which reads numbers and a model which
    reads their text see the same ones.
    """

    def __init__(self, noise: float | None, decimals: int) -> None:
        self._noise, self._decimals = noise, decimals
        self._streams: dict[int, Rng] = {}
        self._luck = 0

    def reset(self, rng: Rng) -> None:
        self._luck, self._streams = int(rng.integers(2**63)), {}

    def pay(self, arm: int, mean: float) -> float:
        if arm not in self._streams:
            self._streams[arm] = np.random.default_rng([self._luck, arm])
        rng = self._streams[arm]
        reward = float(rng.random() < mean) if self._noise is None else rng.normal(mean, self._noise)
        return round(reward, self._decimals) + 0.0
