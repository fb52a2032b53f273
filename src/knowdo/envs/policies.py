"""Classical bandit policies. Each sees only the options, the history and, in some cases, the context."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from knowdo.core.history import History, argmax_all
from knowdo.core.seeds import Rng, pick
from knowdo.stats.intervals import Floats

Beliefs = dict[str, tuple[float, float]]
"""The mean and the variance of each tried option's centred reward."""

_DRAWS = 1000
_PRIOR_STEPS = 1.0
"""The weight, in observations, of the prior guess that half of the rewards' variance is noise."""

Policy = Callable[[tuple[str, ...], History, Rng], str]
"""Picks one of the options, given the history."""
Bonus = Literal["1/n", "0.5ln", "ln", "2ln"]

FORMULAS: dict[Bonus, str] = {
    "1/n": "sqrt(1 / n)",
    "0.5ln": "sqrt(0.5 * ln(t) / n)",
    "ln": "sqrt(ln(t) / n)",
    "2ln": "sqrt(2 * ln(t) / n)",
}
_LOG_WEIGHT = {"0.5ln": 0.5, "ln": 1.0, "2ln": 2.0}
_ALPHA = 0.5


def policies(bonus: Bonus = "1/n") -> dict[str, Policy]:
    """The policies that need no context, by name. `bonus` is the exploration bonus of UCB."""
    return {
        "random": _random,
        "greedy": _greedy(untried=0.0),
        "try-all": _greedy(untried=math.inf),
        "ucb": lambda options, history, rng: pick(rng, argmax_all(ucb_values(options, history, bonus))),
        "thompson": _thompson,
    }


def _random(options: tuple[str, ...], history: History, rng: Rng) -> str:
    return pick(rng, options)


def averages(options: tuple[str, ...], history: History, untried: float) -> dict[str, float]:
    """Each option's mean reward so far, or `untried` if it has not been played."""
    means = history.means()
    return {option: means.get(option, untried) for option in options}


def _greedy(untried: float) -> Policy:
    return lambda options, history, rng: pick(rng, argmax_all(averages(options, history, untried)))


def _thompson(options: tuple[str, ...], history: History, rng: Rng) -> str:
    """Thompson sampling, with a Beta(1, 1) prior for rewards of 0 or 1, or else N(0, 1) and unit noise."""
    draws = {}
    for option in options:
        count, total = history.counts.get(option, 0), history.totals.get(option, 0.0)
        if history.binary:
            draws[option] = rng.beta(1 + total, 1 + count - total)
        else:
            draws[option] = rng.normal(total / (count + 1), (count + 1) ** -0.5)
    return pick(rng, argmax_all(draws))


def ucb_values(options: tuple[str, ...], history: History, bonus: Bonus) -> dict[str, float]:
    """Each option's mean plus its exploration bonus, where t counts all pulls. Infinite if it is untried."""
    scale = 1.0 if bonus == "1/n" else _LOG_WEIGHT[bonus] * math.log(max(history.spread.count, 1))
    means = history.means()
    return {
        option: means[option] + math.sqrt(scale / history.counts[option]) if option in means else math.inf
        for option in options
    }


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
    """The option that LinUCB picks, with ties broken at random."""
    return pick(rng, argmax_all(linucb_values(options, history, features)))


def linucb_values(
    options: tuple[str, ...], history: History, features: tuple[float, ...]
) -> dict[str, float]:
    """LinUCB's scores: a ridge regression for each option, plus a bonus for its uncertainty.

    Rewards are centred on their average so far. Otherwise, where all are well above zero, as ratings
    are, the first option tried would look best for ever.
    """
    x = np.array(features or (1.0,))
    centre = sum(history.totals.values()) / max(history.spread.count, 1)
    values = dict.fromkeys(options, _ALPHA * math.sqrt(x @ x))
    for option in values.keys() & history.counts.keys():
        gram, moment = history.normal_equations(option, centre)
        weights = _ridge(gram, 1.0, x)
        values[option] = float(weights @ moment) + _ALPHA * math.sqrt(weights @ x)
    return values


def chances_of_best(
    options: tuple[str, ...], history: History, features: tuple[float, ...], rng: Rng
) -> dict[str, float]:
    """The posterior probability that each option is the best, from a Bayesian linear model for each.

    With one feature for each context, contexts share no data. The prior is centred on the average reward and
    is as wide as the rewards seen. The noise is estimated from the residuals. Both shrink towards a guess
    while the history is short.
    """
    seen = history.spread
    spread = seen.scatter / max(seen.count, 1) or 1.0
    prior = 0.0, spread * (sum(x * x for x in features) if features else 1.0)
    beliefs = (
        _in_context(history, np.array(features), spread) if features else _without_context(history, spread)
    )
    means, variances = zip(*(beliefs.get(option, prior) for option in options), strict=True)
    draws = rng.standard_normal((_DRAWS, len(options)))
    draws *= [math.sqrt(max(variance, 1e-12 * spread)) for variance in variances]
    draws += means
    wins = np.bincount(draws.argmax(axis=1), minlength=len(options)).tolist()
    return {option: won / _DRAWS for option, won in zip(options, wins, strict=True)}


def _in_context(history: History, x: Floats, spread: float) -> Beliefs:
    """The posterior of each option's reward in the context `x`."""
    sums = {option: history.normal_equations(option, history.spread.mean) for option in history.counts}
    fits = [_least_squares(gram, moment) for gram, moment in sums.values()]
    noise = _noise(history, spread, sum(explained for explained, _ in fits), sum(rank for _, rank in fits))
    weights = {option: _ridge(gram, noise / spread, x) for option, (gram, _) in sums.items()}
    return {option: (float(w @ sums[option][1]), noise * float(w @ x)) for option, w in weights.items()}


def _without_context(history: History, spread: float) -> Beliefs:
    """The same posterior without a context, which needs no matrices."""
    sums = {o: (n, history.totals[o] - history.spread.mean * n) for o, n in history.counts.items()}
    noise = _noise(history, spread, sum(total * total / n for n, total in sums.values()), len(sums))
    return {o: (total / (n + noise / spread), noise / (n + noise / spread)) for o, (n, total) in sums.items()}


def _noise(history: History, spread: float, explained: float, rank: int) -> float:
    residual = max(history.spread.scatter - explained, 0.0)
    return (residual + _PRIOR_STEPS * spread / 2) / (history.spread.count - rank + _PRIOR_STEPS)


def _ridge(gram: Floats, penalty: float, x: Floats) -> Floats:
    """The solution of (gram + penalty I) w = x."""
    if _is_diagonal(gram):
        return x / (gram.diagonal() + penalty)
    return np.asarray(np.linalg.solve(gram + penalty * np.eye(len(x)), x), np.float64)


def _least_squares(gram: Floats, moment: Floats) -> tuple[float, int]:
    """The sum of squares that least squares explains, and its rank."""
    if _is_diagonal(gram):
        seen = [(n, total) for n, total in zip(gram.diagonal().tolist(), moment.tolist(), strict=True) if n]
        return sum(total * total / n for n, total in seen), len(seen)
    fit, _, rank, _ = np.linalg.lstsq(gram, moment)
    return float(fit @ moment), int(rank)


def _is_diagonal(gram: Floats) -> bool:
    """Whether the matrix is diagonal, as it is with named contexts, of which there may be hundreds."""
    return bool(np.count_nonzero(gram) == np.count_nonzero(gram.diagonal()))
