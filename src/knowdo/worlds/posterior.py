"""Each option's chance of being the best, for rewards on any scale."""

import numpy as np

from knowdo.core.history import History
from knowdo.core.seeds import Rng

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
        fit, _, rank, _ = np.linalg.lstsq(gram, paid)
        residual, freedom = residual - float(fit @ paid), freedom - int(rank)
    noise = (max(residual, 0.0) + _PRIOR_STEPS * spread / 2) / (freedom + _PRIOR_STEPS)

    means, variances = np.zeros(len(options)), np.full(len(options), spread * float(x @ x))
    for at, option in enumerate(options):
        if option in sums:
            gram, paid = sums[option]
            weights = np.linalg.solve(gram + noise / spread * np.eye(len(x)), x)
            means[at], variances[at] = weights @ paid, noise * weights @ x
    draws = rng.normal(means, np.sqrt(np.maximum(variances, 1e-12 * spread)), (_DRAWS, len(options)))
    wins = np.bincount(draws.argmax(axis=1), minlength=len(options))
    return dict(zip(options, (wins / _DRAWS).tolist(), strict=True))
