"""Each option's chance of being the best, for rewards on any scale."""

import math

import numpy as np

from knowdo.core.history import History
from knowdo.core.seeds import Rng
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
