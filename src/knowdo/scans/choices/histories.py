"""The runs of choices that an agent could have learnt from, and what it knew at each choice."""

import math
from dataclasses import dataclass

import numpy as np

from knowdo.scans.choices.log import Log
from knowdo.scans.tally import Ints, Numbers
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
