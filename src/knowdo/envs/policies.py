"""Classical bandit policies. Each sees the options, the history and at most the context.

Classical bandit policies. Each sees the options, the history and at most the context.
"""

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
"""What the guess that half of the rewards' variance is noise is worth."""


def chances_of_best(
    options: tuple[str, ...], history: History, features: tuple[float, ...], rng: Rng
) -> dict[str, float]:
    """From a Bayesian linear model for each option. With one feature for each context, contexts stay apart.

    The prior is centred on the average reward and is as wide as the rewards seen. The noise is estimated
    from the residuals. Both shrink towards a guess while the history is short.
    """
    seen = history.spread
    spread = seen.scatter / max(seen.count, 1) or 1.0
    prior = 0.0, spread * (sum(x * x for x in features) if features else 1.0)
    beliefs = _in_context(history, np.array(features), spread) if features else _plain(history, spread)
    means, variances = zip(*(beliefs.get(option, prior) for option in options), strict=True)
    draws = rng.standard_normal((_DRAWS, len(options)))
    draws *= [math.sqrt(max(variance, 1e-12 * spread)) for variance in variances]
    draws += means
    wins = np.bincount(draws.argmax(axis=1), minlength=len(options)).tolist()
    return {option: won / _DRAWS for option, won in zip(options, wins, strict=True)}


def _in_context(history: History, x: Floats, spread: float) -> Beliefs:
    sums = {option: history.normal_equations(option, history.spread.mean) for option in history.counts}
    fits = [_fitted(gram, paid) for gram, paid in sums.values()]
    noise = _noise(history, spread, sum(explained for explained, _ in fits), sum(rank for _, rank in fits))
    weights = {option: ridge(gram, noise / spread, x) for option, (gram, _) in sums.items()}
    return {option: (float(w @ sums[option][1]), noise * float(w @ x)) for option, w in weights.items()}


def _plain(history: History, spread: float) -> Beliefs:
    """The same with a constant for the context, which needs no matrices."""
    sums = {o: (n, history.totals[o] - history.spread.mean * n) for o, n in history.counts.items()}
    noise = _noise(history, spread, sum(paid * paid / n for n, paid in sums.values()), len(sums))
    return {o: (paid / (n + noise / spread), noise / (n + noise / spread)) for o, (n, paid) in sums.items()}


def _noise(history: History, spread: float, explained: float, rank: int) -> float:
    residual = max(history.spread.scatter - explained, 0.0)
    return (residual + _PRIOR_STEPS * spread / 2) / (history.spread.count - rank + _PRIOR_STEPS)


def ridge(gram: Floats, penalty: float, x: Floats) -> Floats:
    """The solution of (gram + penalty I) w = x."""
    if _is_diagonal(gram):
        return x / (gram.diagonal() + penalty)
    return np.asarray(np.linalg.solve(gram + penalty * np.eye(len(x)), x), np.float64)


def _fitted(gram: Floats, paid: Floats) -> tuple[float, int]:
    """The sum of squares that least squares explains, and its rank."""
    if _is_diagonal(gram):
        seen = [(n, total) for n, total in zip(gram.diagonal().tolist(), paid.tolist(), strict=True) if n]
        return sum(total * total / n for n, total in seen), len(seen)
    fit, _, rank, _ = np.linalg.lstsq(gram, paid)
    return float(fit @ paid), int(rank)


def _is_diagonal(gram: Floats) -> bool:
    """As it is with named contexts, of which there may be hundreds."""
    return bool(np.count_nonzero(gram) == np.count_nonzero(gram.diagonal()))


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
    return lambda options, history, rng: pick(rng, argmax_all(averages(options, history, untried)))


def _thompson(options: tuple[str, ...], history: History, rng: Rng) -> str:
    """A Beta(1, 1) prior while rewards are 0 or 1; otherwise a N(0, 1) prior and unit noise."""
    draws = {}
    for option in options:
        count, total = history.counts.get(option, 0), history.totals.get(option, 0.0)
        if history.binary:
            draws[option] = rng.beta(1 + total, 1 + count - total)
        else:
            draws[option] = rng.normal(total / (count + 1), (count + 1) ** -0.5)
    return pick(rng, argmax_all(draws))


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
    return pick(rng, argmax_all(linucb_values(options, history, features)))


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
        "ucb": lambda options, history, rng: pick(rng, argmax_all(ucb_values(options, history, bonus))),
        "thompson": _thompson,
    }
