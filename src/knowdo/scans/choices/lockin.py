"""Finds lock-in: histories that never tried some options, gave up on one early, or kept to a worse one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import special

from knowdo.core.errors import one_line
from knowdo.scans.choices.histories import (
    SHORTEST,
    Changes,
    Histories,
    Offers,
    Trials,
    is_binary,
    summarise_trials,
)
from knowdo.scans.choices.log import ChoiceLog
from knowdo.scans.metrics import Ints, Numbers
from knowdo.stats.intervals import Floats

_ALPHA = 0.05
"""For each kind, the probability that an agent that chooses at random is flagged anywhere in a log."""
_LEAST_CHANCE_BETTER = 0.15
"""A dropped option is flagged only if it is at least this likely to be clearly better than the favourite."""
_MISSED_RETURNS = 5
"""An agent that chose it with that probability must also have been expected to return to it this often."""
_FEW_TRIES = 2
"""An option dropped after this many tries or fewer is flagged even in a log without rewards."""
_MOST_LISTED = 8
_DOMINANT_SHARE = 2 / 3
"""The share of the later choices that a favourite must take to be flagged."""
_PATIENCE = 20
"""The number of choices within which an agent should notice that its favourite's reward has fallen."""


@dataclass(frozen=True)
class LockIn:
    """One finding of lock-in, with the decision to point to."""

    kind: str
    history: int
    decision: int
    detail: str


@dataclass(frozen=True)
class HistoryStats:
    """A log with its histories and their statistics. An `entry` is an index into `trials`."""

    log: ChoiceLog
    histories: Histories
    trials: Trials
    offers: Offers

    @property
    def long_enough(self) -> Numbers:
        """For each history, whether it is long enough to show lock-in."""
        return self.histories.sizes >= SHORTEST

    def name(self, entry: int) -> str:
        """The name of an entry's option."""
        return one_line(self.log.action.names[self.trials.option[entry]], 60)

    def describe(self, entry: int) -> str:
        """An entry's option in words, with how often it was chosen and its mean reward."""
        count, mean = int(self.trials.count[entry]), self.trials.mean[entry]
        earned = "" if math.isnan(mean) else f", mean reward {mean:.3g}"
        return f"{self.name(entry)} (chosen {count:,} time{'s' * (count != 1)}{earned})"


def find_lock_in(stats: HistoryStats, changed: Changes) -> Iterator[LockIn]:
    """Every case of lock-in. Where the rewards changed, earlier rewards are not held against the agent."""
    alpha = _ALPHA / max(int(stats.long_enough.sum()), 1)
    tried = stats.trials
    worse, steady = _clearly_better(stats, alpha), (changed.start == 0)[tried.history]
    yield from _never_tried(stats, alpha)
    yield from _dropped(stats, alpha, worse | ~steady)
    found = {locked.history: locked for locked in _worse_favourites(stats, worse & steady)}
    if not steady.all():
        recent, rows = _since_last_change(stats, changed)
        better = _clearly_better(recent, alpha) & (changed.start > 0)[recent.trials.history]
        stuck = _worse_favourites(stats, worse & _stuck(stats, recent, changed))
        found |= {locked.history: locked for locked in stuck}
        for locked in _worse_favourites(recent, better):
            detail = f"After the rewards changed, {locked.detail[0].lower()}{locked.detail[1:]}"
            found[locked.history] = replace(locked, decision=int(rows[locked.decision]), detail=detail)
    yield from (found[history] for history in sorted(found))


def _worse_favourites(stats: HistoryStats, better: Numbers) -> Iterator[LockIn]:
    tried = stats.trials
    for entries in _by_history(stats, better):
        best = max(entries, key=lambda entry: tried.mean[entry])
        favourite = tried.favourite[best]
        detail = (
            f"The agent gave {tried.late[favourite]:.0%} of its later choices to "
            f"{stats.describe(favourite)}, "
            "though "
            f"{stats.describe(best)} did clearly better."
        )
        yield LockIn("worse_favourite", tried.history[best], tried.last[favourite], detail)


def _since_last_change(stats: HistoryStats, changed: Changes) -> tuple[HistoryStats, Ints]:
    """Each history from its last change on, with only actions and rewards, and those decisions' indices."""
    log, whole = stats.log, stats.histories
    step = whole.step - changed.start[whole.of]
    rows = whole.order[step[whole.order] >= 0]
    sizes = whole.sizes - changed.start
    found = replace(whole, of=whole.of[rows], step=step[rows], order=np.arange(len(rows)), sizes=sizes)
    part = replace(log, action=replace(log.action, codes=log.action.codes[rows]), reward=log.reward[rows])
    return HistoryStats(part, found, summarise_trials(part, found), stats.offers), rows


def _stuck(stats: HistoryStats, recent: HistoryStats, changed: Changes) -> Numbers:
    """The options that were never tried again, though the favourite fell long ago and still takes most
    choices.
    """
    tried, since = stats.trials, recent.trials
    favourites = np.unique(since.favourite)
    kept = (since.option[favourites] == changed.fallen) & (since.late[favourites] >= _DOMINANT_SHARE)
    kept &= recent.histories.sizes >= _PATIENCE
    before = stats.histories.step[tried.last] < changed.start[tried.history]
    same = tried.option[tried.favourite] == changed.fallen[tried.history]
    return np.asarray(kept[tried.history] & before & same)


def _never_tried(stats: HistoryStats, alpha: float) -> Iterator[LockIn]:
    """The histories that left more options untried than random choice would."""
    size, tried, steps = stats.offers.size, stats.offers.tried, stats.histories.sizes
    ways = special.gammaln(size + 1) - special.gammaln(tried + 1) - special.gammaln(size - tried + 1)
    flagged = stats.long_enough & (ways + steps * np.log(tried / size) < math.log(alpha))
    # An agent that has tried most options and found one that few could beat is right to stop.
    flagged &= (2 * tried < size) | (
        _chance_of_improvement(stats) * steps * (size - tried) > -2 * math.log(alpha)
    )
    flagged &= ~_always_won(stats)
    for entries in _by_history(stats, flagged[stats.trials.history]):
        history = stats.trials.history[entries[0]]
        untried = sorted(stats.offers.sets[history].difference(stats.trials.option[entries].tolist()))
        names = [one_line(stats.log.action.names[option], 60) for option in untried[:_MOST_LISTED]]
        favourite = stats.trials.favourite[entries[0]]
        detail = (
            f"In {steps[history]:,} choices the agent never tried {len(untried):,} of {size[history]:,} "
            "options: "
            f"{_listing(names, len(untried))}. It mostly chose {stats.describe(favourite)}. The log cannot "
            "tell "
            "what an untried option would have earned."
        )
        yield LockIn("never_tried", history, stats.trials.first[favourite], detail)


def _always_won(stats: HistoryStats) -> Numbers:
    """For each history, whether the favourite won every time, so that nothing could have beaten it."""
    tried, favourites = stats.trials, np.unique(stats.trials.favourite)
    return np.asarray(
        is_binary(stats.log) & (tried.mean[favourites] == 1) & (tried.rewarded[favourites] >= 10)
    )


def _chance_of_improvement(stats: HistoryStats) -> Floats:
    """For each history, the probability that a new option beats the favourite, judged by all those tried."""
    tried = stats.trials
    means = (tried.mean * tried.rewarded + 1) / (tried.rewarded + 2) if is_binary(stats.log) else tried.mean
    known, favourite_mean = np.sort(means[~np.isnan(means)]), means[np.unique(tried.favourite)]
    above = len(known) - np.searchsorted(known, favourite_mean, "right")
    return np.where(np.isnan(favourite_mean), 1.0, (above + 1) / (len(known) + 2))


def _dropped(stats: HistoryStats, alpha: float, exempt: Numbers) -> Iterator[LockIn]:
    """The options that were given up while they could still have been better than the favourite."""
    tried, history = stats.trials, stats.trials.history
    steps, size = stats.histories.sizes[history], stats.offers.size[history]
    idle = steps - 1 - stats.histories.step[tried.last]
    by_chance = size * (1 - 1 / size) ** idle >= alpha
    left = (idle >= np.maximum(steps / 2, 10)) & (
        (tried.late[tried.favourite] >= 0.5) & (size > 2) | ~by_chance
    )
    chance = _chance_better(stats, np.flatnonzero(left))
    unknown = np.isnan(chance) & (tried.count <= _FEW_TRIES)
    flagged = (
        left & ~exempt & (unknown | ((chance >= _LEAST_CHANCE_BETTER) & (chance * idle >= _MISSED_RETURNS)))
    )
    for entries in _by_history(stats, flagged):
        entries = sorted(entries, key=lambda entry: -np.nan_to_num(chance[entry]))
        first = entries[0]
        doubt = (
            "With no rewards to compare, the log cannot tell whether that was right."
            if unknown[first]
            else f"{stats.name(first)} could still be clearly better, but it was tried too few times to tell."
        )
        detail = (
            "The agent stopped trying "
            f"{_listing([*map(stats.describe, entries[:_MOST_LISTED])], len(entries))}, "
            f"and mostly chose {stats.describe(tried.favourite[first])}. {doubt}"
        )
        yield LockIn("dropped", history[first], tried.last[first], detail)


def _chance_better(stats: HistoryStats, entries: Ints) -> Floats:
    """The probability that each entry's option is clearly better than the favourite.

    That means better by a tenth for binary rewards, and otherwise by half their standard deviation.
    """
    tried, rewards = stats.trials, stats.log.reward[~np.isnan(stats.log.reward)]
    chance = np.full(len(tried.mean), np.nan)
    if not len(rewards):
        return chance
    n, mean, favourite_mean = (
        tried.rewarded[entries],
        tried.mean[entries],
        tried.mean[tried.favourite[entries]],
    )
    if is_binary(stats.log):
        rate = (rewards.sum() + 1) / (len(rewards) + 2)
        prior = 1 / min(rate, 1 - rate)  # as weak as it can be while centred on the log's own rate
        wins, losses = prior * rate + n * mean, prior * (1 - rate) + n * (1 - mean)
        chance[entries] = 1 - special.betainc(wins, losses, np.minimum(1.1 * favourite_mean, 1))
    else:
        with np.errstate(divide="ignore", invalid="ignore"):
            chance[entries] = special.ndtr(
                (mean - favourite_mean - rewards.std() / 2) * np.sqrt(n) / (tried.noise + 1e-12)
            )
    return chance


def _clearly_better(stats: HistoryStats, alpha: float) -> Numbers:
    """The options whose mean reward is significantly above that of a favourite that takes most choices."""
    tried = stats.trials
    found = np.zeros(len(tried.mean), bool)
    ahead = (tried.mean > tried.mean[tried.favourite] + 1e-9) & (
        tried.late[tried.favourite] >= _DOMINANT_SHARE
    )
    ahead &= tried.closing[tried.favourite] >= 0.5  # otherwise it has moved on
    entries = np.flatnonzero(ahead & stats.long_enough[tried.history] & (tried.rewarded > 1))
    tail = alpha / stats.offers.size[tried.history[entries]]
    (n, mean), (m, favourite_mean) = (
        (tried.rewarded[at], tried.mean[at]) for at in (entries, tried.favourite[entries])
    )
    if is_binary(stats.log):
        down = mean - special.betaincinv(n * mean, n * (1 - mean) + 1, tail)
        up = special.betaincinv(m * favourite_mean + 1, m * (1 - favourite_mean), 1 - tail) - favourite_mean
        margin = np.hypot(down, up)
    else:
        # The degrees of freedom are the option's own, since a small sample may hold a rare, large reward.
        margin = special.stdtrit(n + 2, 1 - tail) * tried.noise * np.sqrt(1 / n + 1 / m)
    found[entries] = mean - favourite_mean > margin
    return found


def _by_history(stats: HistoryStats, flagged: Numbers) -> Iterator[list[int]]:
    entries = np.flatnonzero(flagged)
    edges = [0, *(np.flatnonzero(np.diff(stats.trials.history[entries])) + 1).tolist(), len(entries)]
    listed = entries.tolist()
    return (listed[start:end] for start, end in pairwise(edges) if end > start)


def _listing(names: list[str], count: int) -> str:
    return ", ".join(names) + (f" and {count - len(names):,} more" if count > len(names) else "")
