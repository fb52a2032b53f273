"""Multi-armed and contextual bandits in which every agent gets the same reward draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from knowdo.core.seeds import Rng
from knowdo.data.movielens import Ratings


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


_NOUNS = (
    *("Harbor", "Winter", "Falcon", "Mirror", "Desert", "Echo", "Island", "Garden", "Thunder", "Crown"),
    *("River", "Shadow", "Tower", "Bridge", "Forest", "Signal", "Orbit", "Canyon", "Storm", "Summer"),
)
_TITLES = (*_NOUNS, *(f"{word} {noun}" for word in ("Lost", "Silent", "Iron", "Hidden") for noun in _NOUNS))
_VIEWERS = 200
_SHOWN_SPREAD = 30  # of a real taste's numbers: rounding them to whole ones then loses next to nothing


def from_ratings(ratings: Ratings, rank: int) -> Population:
    """BanditBench's construction: a taste is a row of U in a truncated SVD, which rebuilds the ratings."""
    left, sizes, right = np.linalg.svd(ratings.matrix, full_matrices=False)
    rank = min(rank, int((sizes > 1e-9 * sizes[0]).sum()))
    left, sizes, right = left[:, :rank], sizes[:rank], right[:rank]
    # An SVD leaves each sign open, and libraries differ.
    signs = np.sign(right[np.arange(rank), np.abs(right).round(9).argmax(axis=1)])
    tastes = left * signs * len(left) ** 0.5 * _SHOWN_SPREAD
    return _population(ratings.titles, tastes.round(), ratings.people, (left * sizes) @ right)


def stand_in(films: int, rank: int, rng: Rng) -> Population:
    """Ratings from 1 to 5: a film's quality plus how well its direction matches the viewer's taste."""

    def directions(count: int) -> Matrix:
        points = rng.normal(size=(count, rank))
        return np.array(points / np.linalg.norm(points, axis=1, keepdims=True))

    tastes = (9 * directions(_VIEWERS)).round()
    match = tastes @ directions(films).T
    ratings = 3 + rng.uniform(-0.2, 0.2, films) + 1.8 * match / np.abs(match).max()
    return _population(_TITLES[:films], tastes, [""] * _VIEWERS, ratings)


def _population(titles: Sequence[str], tastes: Matrix, people: Sequence[str], ratings: Matrix) -> Population:
    """Features come from the numbers on show, so that a policy knows no more than a model."""
    texts = tuple(
        " ".join(f"{number:+d}" for number in taste) + (f" ({person})" if person else "")
        for taste, person in zip(tastes.astype(int).tolist(), people, strict=True)
    )
    features = np.column_stack([np.ones(len(tastes)), tastes / np.sqrt(np.mean(tastes**2))])
    return Population(tuple(titles), texts, features, ratings.round(1) + 0.0, 0.0, 1)
