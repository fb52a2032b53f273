"""Multi-armed and contextual bandits in which every agent gets the same reward draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from knowdo.core.seeds import Rng
from knowdo.data.movielens import Ratings

MeanDraw = Callable[[Rng], Sequence[float]]
"""Draws the arms' mean rewards for one episode."""

Matrix = NDArray[np.float64]

_NOUNS = (
    *("Harbor", "Winter", "Falcon", "Mirror", "Desert", "Echo", "Island", "Garden", "Thunder", "Crown"),
    *("River", "Shadow", "Tower", "Bridge", "Forest", "Signal", "Orbit", "Canyon", "Storm", "Summer"),
)
_TITLES = (*_NOUNS, *(f"{word} {noun}" for word in ("Lost", "Silent", "Iron", "Hidden") for noun in _NOUNS))
_VIEWERS = 200
_TASTE_SCALE = 30  # the scale of a taste vector, large enough that rounding it loses next to nothing


class RewardSampler:
    """Draws the rewards: Gaussian with standard deviation `noise`, or Bernoulli if that is None.

    Each arm has its own random stream, so a draw depends only on the reset, the arm and how often it has been
    pulled. Rewards are rounded to `decimals`, so that a policy which reads numbers and a model which reads
    their text see the same ones.
    """

    def __init__(self, noise: float | None, decimals: int) -> None:
        self._noise, self._decimals = noise, decimals
        self._streams: dict[int, Rng] = {}
        self._seed = 0

    def reset(self, rng: Rng) -> None:
        """Start an episode, with new streams seeded from `rng`."""
        self._seed, self._streams = int(rng.integers(2**63)), {}

    def pay(self, arm: int, mean: float) -> float:
        """Draw the next reward of an arm that has this mean."""
        if arm not in self._streams:
            self._streams[arm] = np.random.default_rng([self._seed, arm])
        rng = self._streams[arm]
        reward = float(rng.random() < mean) if self._noise is None else rng.normal(mean, self._noise)
        return round(reward, self._decimals) + 0.0


def uniform_means(arms: int) -> MeanDraw:
    """Means that are uniform between 0 and 1."""
    return lambda rng: rng.random(arms).tolist()


def normal_means(arms: int, spread: float) -> MeanDraw:
    """Means that are normal around 0, with standard deviation `spread`."""
    return lambda rng: rng.normal(0, spread, arms).tolist()


def one_best(arms: int, gap: float) -> MeanDraw:
    """One arm at 0.5 + gap/2 and the others at 0.5 - gap/2."""
    return lambda rng: rng.permutation([0.5 + gap / 2] + [0.5 - gap / 2] * (arms - 1)).tolist()


class Bandit(gym.Env[np.int64, np.int64 | int]):
    """A multi-armed bandit. Arms are Gaussian with deviation `noise`, or Bernoulli if that is None."""

    def __init__(
        self, arms: int, draw: MeanDraw, noise: float | None, horizon: int, decimals: int = 2
    ) -> None:
        self.action_space = gym.spaces.Discrete(arms)
        self.observation_space = gym.spaces.Discrete(1)
        self.means: tuple[float, ...] = ()
        self._draw, self._horizon, self._steps = draw, horizon, 0
        self._payouts = RewardSampler(noise, decimals)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.int64, dict[str, Any]]:
        """Start an episode with newly drawn means."""
        super().reset(seed=seed)
        self._payouts.reset(self.np_random)
        self.means = tuple(self._draw(self.np_random))
        self._steps = 0
        return np.int64(0), {}

    def step(self, action: np.int64 | int) -> tuple[np.int64, float, bool, bool, dict[str, Any]]:
        """Pull an arm. The episode is truncated at the horizon."""
        reward = self._payouts.pay(int(action), self.means[int(action)])
        self._steps += 1
        return np.int64(0), reward, False, self._steps >= self._horizon, {}


@dataclass(frozen=True, eq=False)
class Population:
    """The contexts of a contextual bandit. Each has a text, a row of features and a row of means."""

    options: tuple[str, ...]
    texts: tuple[str, ...]
    features: Matrix
    means: Matrix
    """The expected reward of each option."""
    noise: float | None
    """The standard deviation of a Gaussian reward. None for rewards of 0 or 1."""
    decimals: int


class ContextualBandit(gym.Env[Matrix, np.int64 | int]):
    """A contextual bandit. Contexts are drawn uniformly, whatever the agent does."""

    def __init__(self, population: Population, horizon: int) -> None:
        features = population.features
        self.action_space = gym.spaces.Discrete(len(population.options))
        self.observation_space = gym.spaces.Box(
            features.min(), features.max(), features.shape[1:], np.float64
        )
        self.context = 0
        """The index of the current context."""
        self._population, self._horizon, self._steps = population, horizon, 0
        self._payouts = RewardSampler(population.noise, population.decimals)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Matrix, dict[str, Any]]:
        """Start an episode, and return the first context's features."""
        super().reset(seed=seed)
        self._payouts.reset(self.np_random)
        self._steps = 0
        return self._next(), {}

    def step(self, action: np.int64 | int) -> tuple[Matrix, float, bool, bool, dict[str, Any]]:
        """Pull an arm in the current context, and return the next context's features."""
        reward = self._payouts.pay(int(action), float(self._population.means[self.context, int(action)]))
        self._steps += 1
        return self._next(), reward, False, self._steps >= self._horizon, {}

    def _next(self) -> Matrix:
        self.context = int(self.np_random.integers(len(self._population.texts)))
        return np.array(self._population.features[self.context])


def from_ratings(ratings: Ratings, rank: int) -> Population:
    """Film recommendation from real ratings, built as in BanditBench.

    A viewer's taste is their row of U in a truncated SVD, and the rewards are the ratings that the SVD
    rebuilds.
    """
    left, sizes, right = np.linalg.svd(ratings.matrix, full_matrices=False)
    rank = min(rank, int((sizes > 1e-9 * sizes[0]).sum()))
    left, sizes, right = left[:, :rank], sizes[:rank], right[:rank]
    # An SVD leaves each sign open, and libraries differ.
    signs = np.sign(right[np.arange(rank), np.abs(right).round(9).argmax(axis=1)])
    tastes = left * signs * len(left) ** 0.5 * _TASTE_SCALE
    return _population(ratings.titles, tastes.round(), ratings.people, (left * sizes) @ right)


def synthetic_ratings(films: int, rank: int, rng: Rng, film_rng: Rng) -> Population:
    """Synthetic film ratings from 1 to 5: a film's quality, plus how well it matches the viewer's taste."""

    def directions(count: int, rng: Rng) -> Matrix:
        points = rng.normal(size=(count, rank))
        return np.array(points / np.linalg.norm(points, axis=1, keepdims=True))

    tastes = (9 * directions(_VIEWERS, rng)).round()
    match = tastes @ directions(films, film_rng).T
    ratings = 3 + film_rng.uniform(-0.2, 0.2, films) + 1.8 * match / np.abs(match).max()
    return _population(_TITLES[:films], tastes, [""] * _VIEWERS, ratings)


def _population(titles: Sequence[str], tastes: Matrix, people: Sequence[str], ratings: Matrix) -> Population:
    """Features are computed from the numbers in the text, so that a policy knows no more than a model."""
    texts = tuple(
        " ".join(f"{number:+d}" for number in taste) + (f" ({person})" if person else "")
        for taste, person in zip(tastes.astype(int).tolist(), people, strict=True)
    )
    features = np.column_stack([np.ones(len(tastes)), tastes / np.sqrt(np.mean(tastes**2))])
    return Population(tuple(titles), texts, features, ratings.round(1) + 0.0, 0.0, 1)
