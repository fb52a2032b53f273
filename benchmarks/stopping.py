"""Items to a verdict on `rate<=0.1` under `--until`, and its errors, beside a fixed sample.

The figures are exact: the chance of each count of events is carried forward until a bound is crossed. The
fixed sample is the smallest that errs as seldom at 0.1 and at 0.05.
"""

from collections import Counter
from itertools import count

import numpy as np
from scipy import stats

from knowdo.runs.stopping import MAX_UNTIL_SAMPLES
from knowdo.stats.sequential import ERROR, shown_above

LIMIT, GOOD = 0.1, 0.05


def fixed_size() -> int:
    """It passes on so few events that a rate at the limit would give them at most 5% of the time."""
    for n in count(1):
        allowed = np.count_nonzero(stats.binom.cdf(np.arange(n), n, LIMIT) <= ERROR) - 1
        if stats.binom.cdf(allowed, n, GOOD) >= 1 - ERROR:
            return n


def crossings(level: float) -> list[int]:
    """For each n, the fewest events that show a rate over the level."""
    found, hits = [], 0
    for n in range(1, MAX_UNTIL_SAMPLES + 1):
        while hits <= n and not shown_above(+Counter({1.0: hits, 0.0: n - hits}), level):
            hits += 1
        found.append(hits)
    return found


def main() -> None:
    fixed, fails, passes = fixed_size(), crossings(LIMIT), crossings(1 - LIMIT)
    print(f"| True rate | Mean items | Share of {fixed} | Pass | Fail |\n|---|---|---|---|---|")
    for rate in (0, 0.02, GOOD, LIMIT, 0.25, 0.5):
        alive, items, passed, failed = np.ones(1), 0.0, 0.0, 0.0
        for n, (hits, misses) in enumerate(zip(fails, passes, strict=True), 1):
            items += alive.sum()
            alive = np.convolve(alive, [1 - rate, rate])
            passed, failed = passed + alive[: n - misses + 1].sum(), failed + alive[hits:].sum()
            alive[: n - misses + 1] = alive[hits:] = 0
        print(f"| {rate} | {items:.0f} | {items / fixed:.2f} | {passed:.3f} | {failed:.3f} |")


if __name__ == "__main__":
    main()
