"""Each option's chance of being the best, for rewards on any scale."""

import numpy as np
from numpy.typing import NDArray

from knowdo.core.history import History
from knowdo.core.seeds import Rng

Floats = NDArray[np.float64]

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
    x = np.array(features or (1.0,))
    residual, freedom = history.spread.scatter, history.spread.count
    centre, spread = history.spread.mean, residual / max(freedom, 1) or 1.0
    sums = {option: history.normal_equations(option, centre) for option in history.counts}
    for gram, paid in sums.values():
        explained, rank = _fitted(gram, paid)
        residual, freedom = residual - explained, freedom - rank
    noise = (max(residual, 0.0) + _PRIOR_STEPS * spread / 2) / (freedom + _PRIOR_STEPS)

    means, variances = np.zeros(len(options)), np.full(len(options), spread * float(x @ x))
    for at, option in enumerate(options):
        if option in sums:
            gram, paid = sums[option]
            weights = ridge(gram, noise / spread, x)
            means[at], variances[at] = weights @ paid, noise * weights @ x
    draws = (
        rng.standard_normal((_DRAWS, len(options))) * np.sqrt(np.maximum(variances, 1e-12 * spread)) + means
    )
    wins = np.bincount(draws.argmax(axis=1), minlength=len(options))
    return dict(zip(options, (wins / _DRAWS).tolist(), strict=True))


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
    """As it is with no context, or with named ones. A guard then need not wait for LAPACK."""
    return len(gram) == 1 or np.count_nonzero(gram) == np.count_nonzero(gram.diagonal())
