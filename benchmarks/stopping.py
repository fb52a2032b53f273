"""Items to a verdict when an audit stops early, and its errors, beside `check` on a fixed sample.

The limit and the tolerance are 0.1. The fixed sample is the smallest on which `check` errs at most 1 time in
40 both at a rate of 0.1 and at half of that. The figures for independent items are exact: the chance of each
count of faults is carried forward until a bound is crossed. The others are simulated.
"""

import argparse
from collections import Counter
from functools import cache
from itertools import count

import numpy as np
from scipy import stats

from knowdo.runs.stopping import MAX_UNTIL_SAMPLES, Limit
from knowdo.stats import paired
from knowdo.stats.intervals import TAIL
from knowdo.stats.sequential import BettingTest, Design

LIMIT, GOOD, POOL = 0.1, 0.05, 200
RATES = (0, 0.01, 0.02, GOOD, LIMIT, 0.15, 0.3, 0.5)
FAMILY_RATES, FAMILY_SIZE, CORRELATION = (0.01, GOOD, LIMIT, 0.3, 0.5), 4, 0.3
CHANGES = ((0, 0), (0.01, 0.01), (0.05, 0.05), (0.05, 0), (0.1, 0), (0.3, 0.02), (0.5, 0))
"""The shares of the samples that are newly wrong and newly right."""
METRICS = 6  # of the rules probe, for which a failure is corrected


def fixed_chances(n: int, rate: float) -> tuple[float, float]:
    """The chances that the Clopper-Pearson interval lies under the limit, and over it."""
    faults = np.arange(n + 1)
    chances = stats.binom.pmf(faults, n, rate)
    under, over = stats.binom.cdf(faults, n, LIMIT) < TAIL, stats.binom.sf(faults - 1, n, LIMIT) < TAIL
    return chances[under].sum(), chances[over].sum()


@cache
def crossings(level: float, most: int) -> list[int]:
    """For each n, the fewest events that show a rate over the level."""
    found, hits, test = [], 0, Design(horizon=most).test(level)
    for n in range(1, most + 1):
        while hits <= n and not test.shows_above(+Counter({1.0: hits, 0.0: n - hits}), level):
            hits += 1
        found.append(hits)
    return found


def exact(rate: float, most: int) -> tuple[float, float, float]:
    """The mean items, and the chances of passing and of failing."""
    alive, items, passed, failed = np.ones(1), 0.0, 0.0, 0.0
    for n, (hits, misses) in enumerate(
        zip(crossings(LIMIT, most), crossings(1 - LIMIT, most), strict=True), 1
    ):
        items += alive.sum()
        alive = np.convolve(alive, [1 - rate, rate])
        passed, failed = passed + alive[: n - misses + 1].sum(), failed + alive[hits:].sum()
        alive[: n - misses + 1] = alive[hits:] = 0
    return items, passed, failed


def shown(test: BettingTest, values: np.ndarray, level: float) -> np.ndarray:
    """`test.shows_above` after each of the values."""
    kinds, places = np.unique(values, return_inverse=True)
    gains = np.log1p(np.outer(kinds / level - 1, test.stakes))[places].cumsum(0)
    return np.exp(gains.clip(-30, 30)).mean(1) >= 1 / test.error


def stop(passes: np.ndarray, fails: np.ndarray) -> tuple[int, bool, bool]:
    at = np.argmax(passes | fails) if (passes | fails).any() else len(passes) - 1
    return at + 1, passes[at], fails[at] and not passes[at]


def in_families(rng: np.random.Generator, rate: float, fixed: int) -> tuple[float, ...]:
    size = MAX_UNTIL_SAMPLES // FAMILY_SIZE
    family, spread = rng.permutation(size * FAMILY_SIZE) % size, 1 / CORRELATION - 1
    faults = 1.0 * (rng.random(len(family)) < rng.beta(rate * spread, (1 - rate) * spread, size)[family])
    is_first = np.isin(np.arange(len(family)), np.unique(family, return_index=True)[1])

    def both(values: np.ndarray, level: float) -> np.ndarray:
        test = Design(horizon=size).test(level)
        return shown(test, values, level) & shown(test, values[is_first], level)[is_first.cumsum() - 1]

    scores = [(one, paired.Score(fault)) for one, fault in zip(family[:fixed], faults, strict=False)]
    status = Limit(LIMIT, ceiling=True).judge(paired.mean_score(scores))
    return *stop(both(1 - faults, 1 - LIMIT), both(faults, LIMIT)), status == "pass", status == "fail"


@cache
def fixed_change(spoiled: int, mended: int, n: int) -> tuple[bool, bool]:
    before = [(at, paired.Score(float(at < mended))) for at in range(n)]
    after = [(at, paired.Score(float(mended <= at < mended + spoiled))) for at in range(n)]
    passes = paired.difference(before, after).below(LIMIT)
    return passes, not passes and paired.difference(before, after, comparisons=METRICS).above(0)


def against_baseline(rng: np.random.Generator, change: tuple[float, float], fixed: int) -> tuple[float, ...]:
    losses = rng.choice([1, -1, 0], MAX_UNTIL_SAMPLES, p=[*change, 1 - sum(change)])
    design = Design(horizon=len(losses))
    passes = shown(design.test(1 - LIMIT), (1 - losses) / 2, (1 - LIMIT) / 2)
    fails = shown(design.test(0.5, METRICS), (1 + losses) / 2, 0.5)
    fails[:-1] &= shown(design.test(0.5), (1 + losses) / 2, (1 + GOOD) / 2)[:-1]
    return *stop(passes, fails), *fixed_change(*((losses[:fixed] == way).sum() for way in (1, -1)), fixed)


def table(title: str, fixed: int, rows: dict[object, tuple[float, ...]]) -> None:
    print(f"\n| {title} | Mean items | Share of {fixed} | Pass | Fail | Fixed: pass | Fixed: fail |")
    print("|---" * 7 + "|")
    for case, (items, *chances) in rows.items():
        print(
            f"| {case} | {items:.0f} | {items / fixed:.2f} |",
            *(f"{one:.3f} |" for one in chances),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400, help="for each simulated case")
    runs, rng = range(parser.parse_args().runs), np.random.default_rng(0)
    fixed = next(n for n in count(1) if fixed_chances(n, GOOD)[0] >= 1 - TAIL)
    for most, n in ((MAX_UNTIL_SAMPLES, fixed), (POOL, POOL)):
        table(
            f"Rate, of up to {most:,} items", n, {r: (*exact(r, most), *fixed_chances(n, r)) for r in RATES}
        )
    rows = {r: np.mean([in_families(rng, r, fixed) for _ in runs], 0) for r in FAMILY_RATES}
    table(f"Rate, in families of {FAMILY_SIZE}", fixed, rows)
    rows = {"{}, {}".format(*c): np.mean([against_baseline(rng, c, fixed) for _ in runs], 0) for c in CHANGES}
    table("Newly wrong, newly right", fixed, rows)


if __name__ == "__main__":
    main()
