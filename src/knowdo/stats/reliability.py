"""How reliably tasks succeed over repeated trials."""

import numpy as np
from numpy.typing import NDArray

from knowdo.stats.intervals import Floats


def pass_hat_k(trials: NDArray[np.int64], successes: NDArray[np.int64], k: int) -> Floats:
    """For each task, the unbiased estimate of the chance that `k` new trials all succeed.

    It is C(successes, k) / C(trials, k), from tau-bench (arXiv 2406.12045). Every task needs `k` trials.
    """
    drawn = np.arange(k)[:, None]
    chances: Floats = np.prod(np.maximum(successes - drawn, 0) / (trials - drawn), axis=0)
    return chances
