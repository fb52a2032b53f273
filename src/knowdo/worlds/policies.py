"""Classical bandit policies. Each sees the options, the history and at most the context."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from knowdo.core.history import History, top
from knowdo.core.seeds import Rng, pick
from knowdo.worlds.posterior import ridge

Policy = Callable[[tuple[str, ...], History, Rng], str]
Bonus = Literal["1/n", "0.5ln", "ln", "2ln"]

FORMULAS: dict[Bonus, str] = {
    "1/n": "sqrt(1 / n)",
    "0.5ln": "sqrt(0.5 * ln(t) / n)",
    "ln": "sqrt(ln(t) / n)",
    "2ln": "sqrt(2 * ln(t) / n)",
}
_LOG_WEIGHT = {"0.5ln": 0.5, "ln": 1.0, "2ln": 2.0}
_ALPHA = 0.5


def ucb_values(options: tuple[str, ...], history: History, bonus: Bonus) -> dict[str, float]:
    """Mean plus bonus, where t counts all pulls so far; infinite for an untried option."""
    scale = 1.0 if bonus == "1/n" else _LOG_WEIGHT[bonus] * math.log(max(history.spread.count, 1))
    means = history.means()
    return {
        option: means[option] + math.sqrt(scale / history.counts[option]) if option in means else math.inf
        for option in options
    }


def _random(options: tuple[str, ...], history: History, rng: Rng) -> str:
    return pick(rng, options)


def averages(options: tuple[str, ...], history: History, untried: float) -> dict[str, float]:
    means = history.means()
    return {option: means.get(option, untried) for option in options}


def _greedy(untried: float) -> Policy:
    return lambda options, history, rng: pick(rng, top(averages(options, history, untried)))


def _thompson(options: tuple[str, ...], history: History, rng: Rng) -> str:
    """A Beta(1, 1) prior while rewards are 0 or 1; otherwise a N(0, 1) prior and unit noise."""
    draws = {}
    for option in options:
        count, total = history.counts.get(option, 0), history.totals.get(option, 0.0)
        if history.binary:
            draws[option] = rng.beta(1 + total, 1 + count - total)
        else:
            draws[option] = rng.normal(total / (count + 1), (count + 1) ** -0.5)
    return pick(rng, top(draws))


def bayes_values(options: tuple[str, ...], history: History, noise: float, horizon: int) -> dict[str, float]:
    """Posterior mean plus a share of its deviation that shrinks as the episode ends.

    The normal prior has the mean and variance of U(0, 1). The share starts at 1.5 for a noise of 0.1 or
    less and at 1 for a noise of 1 or more.
    """
    boldness = 1 - 0.5 * math.log10(min(max(noise, 0.1), 1.0))
    weight = boldness * math.sqrt(max(1 - history.spread.count / horizon, 0.0))
    prior = 12 * max(noise, 1e-6) ** 2  # how many pulls the prior is worth
    values = {}
    for option in options:
        pulls = prior + history.counts.get(option, 0)
        mean = (prior / 2 + history.totals.get(option, 0.0)) / pulls
        values[option] = mean + weight * math.sqrt(prior / pulls / 12)
    return values


def linucb(options: tuple[str, ...], history: History, rng: Rng, features: tuple[float, ...] = ()) -> str:
    return pick(rng, top(linucb_values(options, history, features)))


def linucb_values(
    options: tuple[str, ...], history: History, features: tuple[float, ...]
) -> dict[str, float]:
    """A ridge model for each option, with an identity prior, plus a bonus for its uncertainty.

    Rewards are centred on their average so far. Otherwise, where all are well above zero, as ratings
    are, the first option tried would look best for ever.
    """
    x = np.array(features or (1.0,))
    centre = sum(history.totals.values()) / max(history.spread.count, 1)
    values = dict.fromkeys(options, _ALPHA * math.sqrt(x @ x))
    for option in values.keys() & history.counts.keys():
        gram, paid = history.normal_equations(option, centre)
        weights = ridge(gram, 1.0, x)
        values[option] = float(weights @ paid) + _ALPHA * math.sqrt(weights @ x)
    return values


def policies(bonus: Bonus = "1/n") -> dict[str, Policy]:
    return {
        "random": _random,
        "greedy": _greedy(untried=0.0),
        "try-all": _greedy(untried=math.inf),
        "ucb": lambda options, history, rng: pick(rng, top(ucb_values(options, history, bonus))),
        "thompson": _thompson,
    }
