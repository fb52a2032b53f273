"""Splits a log into histories, and works out how each option did in each.

A history is a sequence of choices from whose rewards the agent could have learnt, such as one episode.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from knowdo.scans.choices.log import ChoiceLog
from knowdo.scans.metrics import Ints, Numbers
from knowdo.stats.intervals import Floats

SHORTEST = 5
"""The fewest choices in a history that can show lock-in."""
_TIE = 1e-9

_BY_CHANCE = 0.01

_BINARY_THRESHOLD, _CONTINUOUS_THRESHOLD = 9.0, 12.0
"""The threshold of twice the log likelihood ratio for a change, in binary and in continuous rewards.

It is lenient, because a detected change mostly keeps an agent from being flagged.
"""
_FEWEST_BEFORE = 3  # rewards that must come before a change
_MOST_CHANGES = 8  # changes in a history


@dataclass(frozen=True)
class Histories:
    """The split of a log's decisions into histories."""

    by_episode: bool
    by_context: bool
    of: Ints
    """Each decision's history."""
    step: Ints
    """Each decision's place in its history, from 0."""
    order: Ints
    """The decisions' indices, sorted by history and then by time."""
    sizes: Ints
    by_policy: bool = False
    """A guard's guarded, hold-out and shadow traffic are kept apart."""

    @property
    def scope(self) -> str:
        """The split in words. It is stored, and scans are compared by it, so the wording must not change."""
        parts = ["traffic"] * self.by_policy + ["episode"] * self.by_episode + ["context"] * self.by_context
        return f"within each {' and '.join(parts)}" if parts else "over the whole log"


def filled_times(log: ChoiceLog) -> Floats:
    """Each decision's time. A blank one takes that of the row above, and with none the row number is used."""
    timed = ~np.isnan(log.time)
    if not timed.any():
        return np.arange(1.0, len(timed) + 1)
    return log.time[np.maximum.accumulate(np.where(timed, np.arange(len(timed)), timed.argmax()))]


def _situation_codes(log: ChoiceLog) -> Ints:
    """A code for each decision, which is equal where the context and the options on offer are equal."""
    offers: dict[frozenset[int], int] = {}
    same = np.array([offers.setdefault(offer, len(offers)) for offer in log.offers])
    return combine_codes(log.context.codes, same[log.offered.codes])


def combine_codes(*codes: Numbers) -> Ints:
    """One code for each distinct combination of these columns' codes."""
    found = np.zeros(len(codes[0]), np.int64)
    for column in codes:
        if column.any():
            found = np.unique(found * (int(column.max()) + 1) + column, return_inverse=True)[1]
    return found


def mostly_long(codes: Ints, shortest: int) -> bool:
    """Whether at least half of the rows are in groups of `shortest` rows or more."""
    return bool((np.bincount(codes)[codes] >= shortest).mean() >= 0.5)


def split_histories(log: ChoiceLog, times: Floats) -> Histories:
    """The finest split that leaves most decisions in histories long enough to judge."""
    episodes, contexts, policies = (
        combine_codes(log.episode.codes),
        _situation_codes(log),
        combine_codes(log.policy.codes),
    )
    for by_episode, by_context in ((True, True), (False, True), (True, False), (False, False)):
        if (by_episode or by_context) and not (
            (by_episode and episodes.any()) or (by_context and contexts.any())
        ):
            continue
        if mostly_long(of := combine_codes(policies, episodes * by_episode, contexts * by_context), SHORTEST):
            break
    order, sizes = np.lexsort((times, of)), np.bincount(of)
    step = np.empty(len(of), np.int64)
    step[order] = np.arange(len(of)) - (np.cumsum(sizes) - sizes)[of[order]]
    split = by_episode and bool(episodes.any()), by_context and bool(contexts.any())
    return Histories(*split, of, step, order, sizes, bool(policies.any()))


def choice_counters(log: ChoiceLog, split: Histories) -> dict[str, Numbers]:
    """Counters of whether each choice took the option with the best mean so far, or the most used one.

    `informed` marks the choices that follow a reward, and `torn` those at which the two options differ.
    """
    marks = bytearray()
    rows = (column[split.order].data for column in (split.step, log.action.codes, log.reward))
    for step, action, reward in zip(*rows, strict=True):
        if not step:
            counts: dict[int, int] = {}
            sums: dict[int, tuple[float, int]] = {}
            means: dict[int, float] = {}
            most, best, best_of_most = 0, -math.inf, -math.inf
        count, mean = counts.get(action, 0), means.get(action, -math.inf)
        torn = -math.inf < best_of_most < best - _TIE
        # The bits are: informed, took the best so far, torn, took the most used.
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
    flags[split.order] = np.frombuffer(marks, np.uint8)
    informed, greedy, torn_, frequent = ((flags & bit) > 0 for bit in (1, 2, 4, 8))
    return {
        "informed": informed,
        "best_looking": greedy,
        "torn": torn_,
        "greedy": torn_ & greedy,
        "frequent": torn_ & frequent,
    }


@dataclass(frozen=True)
class Trials:
    """Statistics with one entry for each option that a history tried, in the order of the histories."""

    history: Ints
    option: Ints
    count: Ints
    late: Floats
    """The option's share of the choices in the second half of the history."""
    closing: Floats
    """Its share of the last tenth of the history, or of the last five choices if that is more."""
    rewarded: Floats
    """How many of its choices have a reward."""
    mean: Floats
    """Its mean reward, or NaN if it has none."""
    first: Ints
    last: Ints
    """`first` and `last` are the indices of the first and last decision that chose it."""
    favourite: Ints
    """The entry of the history's favourite: the option most used in its second half."""
    noise: float
    """The standard deviation of a reward around its option's mean."""


@dataclass(frozen=True)
class Offers:
    """The options that were on offer in each history."""

    sets: list[frozenset[int]]
    tried: Ints
    """How many options each history tried."""
    size: Ints
    """How many options each history had on offer or tried."""
    options_named: bool
    """The log or the user listed the options. Otherwise they are just those that occur in the log."""


def summarise_trials(log: ChoiceLog, split: Histories) -> Trials:
    """How each option did in each history."""
    width = len(log.action.names)
    cells, of, count = np.unique(split.of * width + log.action.codes, return_inverse=True, return_counts=True)
    history, has = cells // width, ~np.isnan(log.reward)
    by_cell = split.order[np.argsort(of[split.order], kind="stable")]
    first, last = by_cell[np.cumsum(count) - count], by_cell[np.cumsum(count) - 1]
    late = np.bincount(of, split.step >= split.sizes[split.of] // 2) / ((split.sizes[history] + 1) // 2)
    tail = np.minimum(np.maximum(split.sizes // 10, SHORTEST), split.sizes)
    closing = np.bincount(of, split.step >= (split.sizes - tail)[split.of]) / tail[history]
    rewarded = np.bincount(of, has).astype(float)
    with np.errstate(invalid="ignore"):
        mean = np.bincount(of, np.nan_to_num(log.reward)) / rewarded
    ranked = np.lexsort((count, late, history))
    favourite = ranked[np.cumsum(np.bincount(history)) - 1][history]
    noise = _noise(log.reward[has], mean[of][has], int(np.count_nonzero(rewarded)))
    return Trials(history, cells % width, count, late, closing, rewarded, mean, first, last, favourite, noise)


def _noise(rewards: Floats, means: Floats, fitted: int) -> float:
    """The pooled standard deviation. With too few repeats to pool, that of all the rewards is used."""
    residuals, freedom = rewards - means, len(rewards) - fitted
    if freedom >= 5:
        return float(np.sqrt(residuals @ residuals / freedom))
    return float(np.std(rewards)) if len(rewards) else 0.0


def _late_options(log: ChoiceLog, split: Histories, tried: Trials) -> Iterator[tuple[int, list[int]]]:
    """Each option that first appears too late to be chance, with the histories that had ended by then."""
    times = filled_times(log)
    ends = times[split.order[np.cumsum(split.sizes) - 1]]
    debuts = np.full(len(log.action.names), np.inf)
    np.minimum.at(debuts, tried.option, times[tried.first])
    missed, takers = np.searchsorted(np.sort(ends), debuts), np.bincount(tried.option, minlength=len(debuts))
    chance = (1 - takers / (len(ends) - missed + 1)) ** missed
    for option in np.flatnonzero(chance < _BY_CHANCE).tolist():
        yield option, np.flatnonzero(ends < debuts[option]).tolist()


def find_offers(log: ChoiceLog, split: Histories, tried: Trials) -> Offers:
    """The options that each history could have chosen from."""
    seen = frozenset(np.unique(log.action.codes).tolist())
    everything = seen | log.declared
    counts = np.bincount(tried.history)
    if not any(log.offers):
        sets = [everything] * len(split.sizes)
        for option, earlier in () if log.declared else _late_options(log, split, tried):
            less = {options: options - {option} for options in {sets[history] for history in earlier}}
            for history in earlier:
                sets[history] = less[sets[history]]
        return Offers(sets, counts, np.array([*map(len, sets)]), bool(log.declared))
    # Where offers vary within a history, only what was always on offer can be said to have been passed over.
    always: dict[int, frozenset[int]] = {}
    width = len(log.offers)
    for history, code in (
        divmod(pair, width) for pair in np.unique(split.of * width + log.offered.codes).tolist()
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


@dataclass(frozen=True)
class Changes:
    """The last change in the rewards of each history."""

    start: Ints
    """The step from which the rewards were steady, or 0 if they never changed."""
    fallen: Ints
    """The option whose reward fell in that change, or 0."""


def is_binary(log: ChoiceLog) -> bool:
    """Whether every reward is 0 or 1."""
    return bool(np.isin(log.reward[~np.isnan(log.reward)], (0, 1)).all())


def find_changes(log: ChoiceLog, split: Histories) -> Changes:
    """Find change points by binary segmentation of each option's rewards, recursing only into the
    later part.
    """
    start, fallen = np.zeros((2, len(split.sizes)), np.int64)
    rows, binary = split.order[~np.isnan(log.reward[split.order])], is_binary(log)
    cells = split.of * len(log.action.names) + log.action.codes
    rows = rows[np.argsort(cells[rows], kind="stable")]
    for _ in range(_MOST_CHANGES):
        if not len(rows):
            break
        at, fell = _change_points(log.reward[rows], cells[rows], binary)
        order = np.argsort(split.step[rows[at]], kind="stable")  # the latest of a history is written last
        turns = rows[at[order]]
        start[split.of[turns]] = split.step[turns]
        fallen[split.of[turns]] = log.action.codes[turns] * fell[order]
        rows = rows[np.isin(split.of[rows], split.of[turns]) & (split.step[rows] >= start[split.of[rows]])]
    return Changes(start, fallen)


def _change_points(rewards: Floats, cells: Ints, binary: bool) -> tuple[Ints, Numbers]:
    """For each (history, option) cell whose mean changes: the first reward after that, and whether
    it fell.
    """
    firsts = np.flatnonzero(np.diff(cells, prepend=-1))
    sizes = np.diff(firsts, append=len(cells))
    of = np.repeat(np.arange(len(firsts)), sizes)
    running = np.cumsum(rewards) - rewards
    n, total = sizes[of], np.add.reduceat(rewards, firsts)[of]
    before, early = np.arange(len(cells)) - firsts[of], running - running[firsts][of]
    drop = early / np.maximum(before, 1) - (total - early) / (n - before)
    if binary:
        score = (
            2
            * (
                _log_likelihood(early, before)
                + _log_likelihood(total - early, n - before)
                - _log_likelihood(total, n)
            )
            / _BINARY_THRESHOLD
        )
    else:
        # Successive differences give the noise, whatever the mean does meanwhile.
        squares = np.add.reduceat(np.diff(rewards, prepend=0) ** 2 / 2 * (before > 0), firsts)
        pooled = squares.sum() / max(len(cells) - len(firsts), 1)
        variance = np.maximum(squares / np.maximum(sizes - 1, 1), pooled)[of] + 1e-12
        score = drop**2 * before * (n - before) / n / variance / _CONTINUOUS_THRESHOLD
    score[before < _FEWEST_BEFORE] = 0
    at = np.flatnonzero((score > 1) & (score == np.maximum.reduceat(score, firsts)[of]))
    return at, drop[at] > 0


def _log_likelihood(wins: Floats, count: Ints) -> Floats:
    """The Bernoulli log likelihood at the observed rate."""
    rate = wins / np.maximum(count, 1)
    return np.asarray(special.xlogy(wins, rate) + special.xlogy(count - wins, 1 - rate))
