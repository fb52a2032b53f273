"""The runs of choices that an agent could have learnt from, and how each option fared in them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from knowdo.scans.choices.log import Log
from knowdo.scans.metrics import Ints, Numbers
from knowdo.stats.intervals import Floats

SHORTEST = 5
"""Choices; a shorter history says nothing of lock-in."""
_TIE = 1e-9


@dataclass(frozen=True)
class Histories:
    by_episode: bool
    by_context: bool
    of: Ints
    """Each decision's history."""
    step: Ints
    """Each decision's place in its history, from 0."""
    order: Ints
    """The decisions by history, and then by time."""
    sizes: Ints
    by_policy: bool = False

    @property
    def scope(self) -> str:
        parts = ["traffic"] * self.by_policy + ["episode"] * self.by_episode + ["context"] * self.by_context
        return f"within each {' and '.join(parts)}" if parts else "over the whole log"


def filled_times(log: Log) -> Floats:
    """A blank time is that of the row above. With no times at all, the row's number stands in."""
    timed = ~np.isnan(log.time)
    if not timed.any():
        return np.arange(1.0, len(timed) + 1)
    return log.time[np.maximum.accumulate(np.where(timed, np.arange(len(timed)), timed.argmax()))]


def situations(log: Log) -> Ints:
    """Decisions are in one situation if their contexts and the options on offer are the same."""
    offers: dict[frozenset[int], int] = {}
    same = np.array([offers.setdefault(offer, len(offers)) for offer in log.offers])
    return combined(log.context.codes, same[log.offered.codes])


def combined(*codes: Numbers) -> Ints:
    found = np.zeros(len(codes[0]), np.int64)
    for own in codes:
        if own.any():
            found = np.unique(found * (int(own.max()) + 1) + own, return_inverse=True)[1]
    return found


def mostly_long(codes: Ints, shortest: int) -> bool:
    return bool((np.bincount(codes)[codes] >= shortest).mean() >= 0.5)


def histories(log: Log, times: Floats) -> Histories:
    """The finest split that leaves most decisions in histories long enough to judge."""
    episodes, contexts, policies = combined(log.episode.codes), situations(log), combined(log.policy.codes)
    for by_episode, by_context in ((True, True), (False, True), (True, False), (False, False)):
        if (by_episode or by_context) and not (
            (by_episode and episodes.any()) or (by_context and contexts.any())
        ):
            continue
        if mostly_long(of := combined(policies, episodes * by_episode, contexts * by_context), SHORTEST):
            break
    order, sizes = np.lexsort((times, of)), np.bincount(of)
    step = np.empty(len(of), np.int64)
    step[order] = np.arange(len(of)) - (np.cumsum(sizes) - sizes)[of[order]]
    split = by_episode and bool(episodes.any()), by_context and bool(contexts.any())
    return Histories(*split, of, step, order, sizes, bool(policies.any()))


def leanings(log: Log, found: Histories) -> dict[str, Numbers]:
    """For each choice, whether it took the option with the best mean reward so far or the most-used one."""
    marks = bytearray()
    rows = (column[found.order].data for column in (found.step, log.action.codes, log.reward))
    for step, action, reward in zip(*rows, strict=True):
        if not step:
            counts: dict[int, int] = {}
            sums: dict[int, tuple[float, int]] = {}
            means: dict[int, float] = {}
            most, best, best_of_most = 0, -math.inf, -math.inf
        count, mean = counts.get(action, 0), means.get(action, -math.inf)
        torn = -math.inf < best_of_most < best - _TIE
        marks.append(bool(means) and 1 | 2 * (mean >= best - _TIE) | 4 * torn | 8 * (count == most))
        counts[action] = count = count + 1
        if not math.isnan(reward):
            total, seen = sums.get(action, (0.0, 0))
            sums[action] = total + reward, seen + 1
            was_best, mean = mean >= best, (total + reward) / (seen + 1)
            means[action] = mean
            best = mean if mean >= best else max(means.values()) if was_best else best
        if count >= most:
            most, best_of_most = count, mean if count > most else max(best_of_most, mean)
    flags = np.empty(len(marks), np.uint8)
    flags[found.order] = np.frombuffer(marks, np.uint8)
    informed, greedy, torn_, frequent = ((flags & bit) > 0 for bit in (1, 2, 4, 8))
    return {
        "informed": informed,
        "best_looking": greedy,
        "torn": torn_,
        "greedy": torn_ & greedy,
        "frequent": torn_ & frequent,
    }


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


_YES_OR_NO, _AMOUNTS = 9.0, 12.0
"""Twice the log likelihood ratio that shows a change. It is lenient: a change mostly spares an agent."""
_BEFORE = 3  # rewards
_MOST = 8  # changes in a history


@dataclass(frozen=True)
class Changes:
    """By history."""

    start: Ints
    """The step from which its rewards were steady."""
    fallen: Ints
    """The option whose fall was the last change, or 0."""


def is_binary(log: Log) -> bool:
    return bool(np.isin(log.reward[~np.isnan(log.reward)], (0, 1)).all())


def changes(log: Log, found: Histories) -> Changes:
    """Binary segmentation of each option's own rewards, which goes on only in the later part."""
    start, fallen = np.zeros((2, len(found.sizes)), np.int64)
    rows, binary = found.order[~np.isnan(log.reward[found.order])], is_binary(log)
    cells = found.of * len(log.action.names) + log.action.codes
    rows = rows[np.argsort(cells[rows], kind="stable")]
    for _ in range(_MOST):
        if not len(rows):
            break
        at, fell = _splits(log.reward[rows], cells[rows], binary)
        order = np.argsort(found.step[rows[at]], kind="stable")  # the latest of a history is written last
        turns = rows[at[order]]
        start[found.of[turns]] = found.step[turns]
        fallen[found.of[turns]] = log.action.codes[turns] * fell[order]
        rows = rows[np.isin(found.of[rows], found.of[turns]) & (found.step[rows] >= start[found.of[rows]])]
    return Changes(start, fallen)


def _splits(rewards: Floats, cells: Ints, binary: bool) -> tuple[Ints, Numbers]:
    """For each cell whose mean changes, the first reward after the change, and whether it fell."""
    firsts = np.flatnonzero(np.diff(cells, prepend=-1))
    sizes = np.diff(firsts, append=len(cells))
    of = np.repeat(np.arange(len(firsts)), sizes)
    running = np.cumsum(rewards) - rewards
    n, total = sizes[of], np.add.reduceat(rewards, firsts)[of]
    before, early = np.arange(len(cells)) - firsts[of], running - running[firsts][of]
    drop = early / np.maximum(before, 1) - (total - early) / (n - before)
    if binary:
        score = 2 * (_fit(early, before) + _fit(total - early, n - before) - _fit(total, n)) / _YES_OR_NO
    else:
        # Successive differences give the noise, whatever the mean does meanwhile.
        squares = np.add.reduceat(np.diff(rewards, prepend=0) ** 2 / 2 * (before > 0), firsts)
        pooled = squares.sum() / max(len(cells) - len(firsts), 1)
        variance = np.maximum(squares / np.maximum(sizes - 1, 1), pooled)[of] + 1e-12
        score = drop**2 * before * (n - before) / n / variance / _AMOUNTS
    score[before < _BEFORE] = 0
    at = np.flatnonzero((score > 1) & (score == np.maximum.reduceat(score, firsts)[of]))
    return at, drop[at] > 0


def _fit(wins: Floats, count: Ints) -> Floats:
    rate = wins / np.maximum(count, 1)
    return np.asarray(special.xlogy(wins, rate) + special.xlogy(count - wins, 1 - rate))
