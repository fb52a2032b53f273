"""How each option fared in each history."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from knowdo.scans.choices.histories import SHORTEST, Histories, filled_times
from knowdo.scans.choices.log import Log
from knowdo.scans.tally import Ints, Numbers
from knowdo.stats.intervals import Floats

_BY_CHANCE = 0.01


@dataclass(frozen=True)
class Trials:
    """One entry for each option that a history tried, in the order of the histories."""

    history: Ints
    option: Ints
    count: Ints
    late: Floats
    """Its share of the later half of the history."""
    closing: Floats
    """Its share of the last tenth, and of at least the last five choices."""
    rewarded: Floats
    mean: Floats
    """NaN with no reward."""
    first: Ints
    last: Ints
    """The decisions that first and last took it."""
    favourite: Ints
    """The entry of its history's most-used option in that later half."""
    noise: float
    """The deviation of one reward from its option's mean."""


@dataclass(frozen=True)
class Offers:
    """By history."""

    sets: list[frozenset[int]]
    tried: Ints
    size: Ints
    """Options that were on offer or were tried."""
    told: bool
    """The log or the user named them. Otherwise they are all that occur in the log."""


def trials(log: Log, found: Histories) -> Trials:
    width = len(log.action.names)
    cells, of, count = np.unique(found.of * width + log.action.codes, return_inverse=True, return_counts=True)
    history, has = cells // width, ~np.isnan(log.reward)
    by_cell = found.order[np.argsort(of[found.order], kind="stable")]
    first, last = by_cell[np.cumsum(count) - count], by_cell[np.cumsum(count) - 1]
    late = np.bincount(of, found.step >= found.sizes[found.of] // 2) / ((found.sizes[history] + 1) // 2)
    tail = np.minimum(np.maximum(found.sizes // 10, SHORTEST), found.sizes)
    closing = np.bincount(of, found.step >= (found.sizes - tail)[found.of]) / tail[history]
    rewarded = np.bincount(of, has).astype(float)
    with np.errstate(invalid="ignore"):
        mean = np.bincount(of, np.nan_to_num(log.reward)) / rewarded
    ranked = np.lexsort((count, late, history))
    favourite = ranked[np.cumsum(np.bincount(history)) - 1][history]
    noise = _noise(log.reward[has], mean[of][has], int(np.count_nonzero(rewarded)))
    return Trials(history, cells % width, count, late, closing, rewarded, mean, first, last, favourite, noise)


def _noise(rewards: Floats, means: Floats, fitted: int) -> float:
    """With too few repeats to pool, the spread of all the rewards stands in."""
    residuals, freedom = rewards - means, len(rewards) - fitted
    if freedom >= 5:
        return float(np.sqrt(residuals @ residuals / freedom))
    return float(np.std(rewards)) if len(rewards) else 0.0


def _newcomers(log: Log, found: Histories, tried: Trials) -> Iterator[tuple[int, list[int]]]:
    """Each option that turns up too late for chance, and the histories that had ended before it did."""
    times = filled_times(log)
    ends = times[found.order[np.cumsum(found.sizes) - 1]]
    debuts = np.full(len(log.action.names), np.inf)
    np.minimum.at(debuts, tried.option, times[tried.first])
    missed, takers = np.searchsorted(np.sort(ends), debuts), np.bincount(tried.option, minlength=len(debuts))
    chance = (1 - takers / (len(ends) - missed + 1)) ** missed
    for option in np.flatnonzero(chance < _BY_CHANCE).tolist():
        yield option, np.flatnonzero(ends < debuts[option]).tolist()


def offers(log: Log, found: Histories, tried: Trials) -> Offers:
    seen = frozenset(np.unique(log.action.codes).tolist())
    everything = seen | log.declared
    counts = np.bincount(tried.history)
    if not any(log.offers):
        sets = [everything] * len(found.sizes)
        for option, earlier in () if log.declared else _newcomers(log, found, tried):
            less = {own: own - {option} for own in {sets[history] for history in earlier}}
            for history in earlier:
                sets[history] = less[sets[history]]
        return Offers(sets, counts, np.array([*map(len, sets)]), bool(log.declared))
    # Where offers vary within a history, only what was always on offer can be said to have been passed over.
    always: dict[int, frozenset[int]] = {}
    width = len(log.offers)
    for history, code in (
        divmod(pair, width) for pair in np.unique(found.of * width + log.offered.codes).tolist()
    ):
        offer = log.offers[code] or everything
        always[history] = always[history] & offer if history in always else offer
    sets = list(always.values())
    outside: Numbers = np.array(
        [o not in sets[h] for h, o in zip(tried.history.tolist(), tried.option.tolist(), strict=True)]
    )
    return Offers(
        sets, counts, np.array([*map(len, sets)]) + np.bincount(tried.history, outside).astype(int), True
    )
