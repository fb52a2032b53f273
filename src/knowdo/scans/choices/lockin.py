"""Histories that stopped exploring: options never tried or dropped early, and favourites that are worse."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import special

from knowdo.core.errors import one_line
from knowdo.scans.choices.histories import SHORTEST, Changes, Histories, Offers, Trials, is_binary, trials
from knowdo.scans.choices.log import Log
from knowdo.scans.metrics import Ints, Numbers
from knowdo.stats.intervals import Floats

_ALARM = 0.05
"""The chance that an agent that chooses at random is flagged anywhere in a log, for each kind."""
_OPEN = 0.15
"""A dropped option is flagged if it has this chance of being clearly better than the favourite,"""
_MISSED_RETURNS = 5
"""and if an agent that tries options by that chance would have come back to it this often."""
_FEW = 2
"""Trials; this many are too few even in a log that has no rewards."""
_LISTED = 8
_MOST = 2 / 3
_PATIENCE = 20
"""Choices in which an agent should have noticed that its favourite fell."""


@dataclass(frozen=True)
class Locked:
    kind: str
    history: int
    decision: int
    detail: str


@dataclass(frozen=True)
class Scene:
    log: Log
    histories: Histories
    trials: Trials
    offers: Offers

    @property
    def judged(self) -> Numbers:
        """By history."""
        return self.histories.sizes >= SHORTEST

    def name(self, entry: int) -> str:
        return one_line(self.log.action.names[self.trials.option[entry]], 60)

    def record(self, entry: int) -> str:
        count, mean = int(self.trials.count[entry]), self.trials.mean[entry]
        earned = "" if math.isnan(mean) else f", mean reward {mean:.3g}"
        return f"{self.name(entry)} (chosen {count:,} time{'s' * (count != 1)}{earned})"


def lock_in(scene: Scene, changed: Changes) -> Iterator[Locked]:
    """Where the rewards changed, what an option paid before then is not held against the agent."""
    alarm = _ALARM / max(int(scene.judged.sum()), 1)
    tried = scene.trials
    worse, steady = _clearly_better(scene, alarm), (changed.start == 0)[tried.history]
    yield from _never_tried(scene, alarm)
    yield from _dropped(scene, alarm, worse | ~steady)
    found = {one.history: one for one in _worse_favourites(scene, worse & steady)}
    if not steady.all():
        recent, rows = _since(scene, changed)
        better = _clearly_better(recent, alarm) & (changed.start > 0)[recent.trials.history]
        stuck = _worse_favourites(scene, worse & _stuck(scene, recent, changed))
        found |= {one.history: one for one in stuck}
        for one in _worse_favourites(recent, better):
            detail = f"After the rewards changed, {one.detail[0].lower()}{one.detail[1:]}"
            found[one.history] = replace(one, decision=int(rows[one.decision]), detail=detail)
    yield from (found[history] for history in sorted(found))


def _worse_favourites(scene: Scene, better: Numbers) -> Iterator[Locked]:
    tried = scene.trials
    for entries in _by_history(scene, better):
        best = max(entries, key=lambda entry: tried.mean[entry])
        favourite = tried.favourite[best]
        detail = (
            f"The agent gave {tried.late[favourite]:.0%} of its later choices to {scene.record(favourite)}, "
            "though "
            f"{scene.record(best)} did clearly better."
        )
        yield Locked("worse_favourite", tried.history[best], tried.last[favourite], detail)


def _since(scene: Scene, changed: Changes) -> tuple[Scene, Ints]:
    """Each history from its last change on, with only the actions and rewards, and those decisions."""
    log, whole = scene.log, scene.histories
    step = whole.step - changed.start[whole.of]
    rows = whole.order[step[whole.order] >= 0]
    sizes = whole.sizes - changed.start
    found = replace(whole, of=whole.of[rows], step=step[rows], order=np.arange(len(rows)), sizes=sizes)
    part = replace(log, action=replace(log.action, codes=log.action.codes[rows]), reward=log.reward[rows])
    return Scene(part, found, trials(part, found), scene.offers), rows


def _stuck(scene: Scene, recent: Scene, changed: Changes) -> Numbers:
    """The options never tried again, though the favourite fell long ago and still takes most choices."""
    tried, since = scene.trials, recent.trials
    favourites = np.unique(since.favourite)
    kept = (since.option[favourites] == changed.fallen) & (since.late[favourites] >= _MOST)
    kept &= recent.histories.sizes >= _PATIENCE
    before = scene.histories.step[tried.last] < changed.start[tried.history]
    same = tried.option[tried.favourite] == changed.fallen[tried.history]
    return np.asarray(kept[tried.history] & before & same)


def _never_tried(scene: Scene, alarm: float) -> Iterator[Locked]:
    """More were left out than choosing at random would leave."""
    size, tried, steps = scene.offers.size, scene.offers.tried, scene.histories.sizes
    ways = special.gammaln(size + 1) - special.gammaln(tried + 1) - special.gammaln(size - tried + 1)
    flagged = scene.judged & (ways + steps * np.log(tried / size) < math.log(alarm))
    # An agent that has tried most options and found one that few could beat is right to stop.
    flagged &= (2 * tried < size) | (_room(scene) * steps * (size - tried) > -2 * math.log(alarm))
    flagged &= ~_flawless(scene)
    for entries in _by_history(scene, flagged[scene.trials.history]):
        history = scene.trials.history[entries[0]]
        untried = sorted(scene.offers.sets[history].difference(scene.trials.option[entries].tolist()))
        names = [one_line(scene.log.action.names[option], 60) for option in untried[:_LISTED]]
        favourite = scene.trials.favourite[entries[0]]
        detail = (
            f"In {steps[history]:,} choices the agent never tried {len(untried):,} of {size[history]:,} "
            "options: "
            f"{_listing(names, len(untried))}. It mostly chose {scene.record(favourite)}. The log cannot "
            "tell "
            "what an untried option would have earned."
        )
        yield Locked("never_tried", history, scene.trials.first[favourite], detail)


def _flawless(scene: Scene) -> Numbers:
    """By history, whether the favourite won every time, so that nothing could have beaten it."""
    tried, favourites = scene.trials, np.unique(scene.trials.favourite)
    return np.asarray(
        is_binary(scene.log) & (tried.mean[favourites] == 1) & (tried.rewarded[favourites] >= 10)
    )


def _room(scene: Scene) -> Floats:
    """By history, the chance that a new option beats the favourite, going by all the options tried."""
    tried = scene.trials
    means = (tried.mean * tried.rewarded + 1) / (tried.rewarded + 2) if is_binary(scene.log) else tried.mean
    known, bar = np.sort(means[~np.isnan(means)]), means[np.unique(tried.favourite)]
    above = len(known) - np.searchsorted(known, bar, "right")
    return np.where(np.isnan(bar), 1.0, (above + 1) / (len(known) + 2))


def _dropped(scene: Scene, alarm: float, spared: Numbers) -> Iterator[Locked]:
    tried, history = scene.trials, scene.trials.history
    steps, size = scene.histories.sizes[history], scene.offers.size[history]
    idle = steps - 1 - scene.histories.step[tried.last]
    by_luck = size * (1 - 1 / size) ** idle >= alarm
    left = (idle >= np.maximum(steps / 2, 10)) & (
        (tried.late[tried.favourite] >= 0.5) & (size > 2) | ~by_luck
    )
    chance = _chance_better(scene, np.flatnonzero(left))
    unknown = np.isnan(chance) & (tried.count <= _FEW)
    flagged = left & ~spared & (unknown | ((chance >= _OPEN) & (chance * idle >= _MISSED_RETURNS)))
    for entries in _by_history(scene, flagged):
        entries = sorted(entries, key=lambda entry: -np.nan_to_num(chance[entry]))
        first = entries[0]
        doubt = (
            "With no rewards to compare, the log cannot tell whether that was right."
            if unknown[first]
            else f"{scene.name(first)} could still be clearly better, but it was tried too few times to tell."
        )
        detail = (
            f"The agent stopped trying {_listing([*map(scene.record, entries[:_LISTED])], len(entries))}, "
            f"and mostly chose {scene.record(tried.favourite[first])}. {doubt}"
        )
        yield Locked("dropped", history[first], tried.last[first], detail)


def _chance_better(scene: Scene, entries: Ints) -> Floats:
    """Of being better by a tenth if rewards are yes or no, and otherwise by half their deviation."""
    tried, rewards = scene.trials, scene.log.reward[~np.isnan(scene.log.reward)]
    chance = np.full(len(tried.mean), np.nan)
    if not len(rewards):
        return chance
    n, mean, bar = tried.rewarded[entries], tried.mean[entries], tried.mean[tried.favourite[entries]]
    if is_binary(scene.log):
        rate = (rewards.sum() + 1) / (len(rewards) + 2)
        prior = 1 / min(rate, 1 - rate)  # as weak as it can be while centred on the log's own rate
        wins, losses = prior * rate + n * mean, prior * (1 - rate) + n * (1 - mean)
        chance[entries] = 1 - special.betainc(wins, losses, np.minimum(1.1 * bar, 1))
    else:
        with np.errstate(divide="ignore", invalid="ignore"):
            chance[entries] = special.ndtr(
                (mean - bar - rewards.std() / 2) * np.sqrt(n) / (tried.noise + 1e-12)
            )
    return chance


def _clearly_better(scene: Scene, alarm: float) -> Numbers:
    """The options whose mean reward is surely above that of a favourite that takes most choices."""
    tried = scene.trials
    found = np.zeros(len(tried.mean), bool)
    ahead = (tried.mean > tried.mean[tried.favourite] + 1e-9) & (tried.late[tried.favourite] >= _MOST)
    ahead &= tried.closing[tried.favourite] >= 0.5  # otherwise it has moved on
    own = np.flatnonzero(ahead & scene.judged[tried.history] & (tried.rewarded > 1))
    tail = alarm / scene.offers.size[tried.history[own]]
    (n, mean), (m, bar) = ((tried.rewarded[at], tried.mean[at]) for at in (own, tried.favourite[own]))
    if is_binary(scene.log):
        down = mean - special.betaincinv(n * mean, n * (1 - mean) + 1, tail)
        up = special.betaincinv(m * bar + 1, m * (1 - bar), 1 - tail) - bar
        margin = np.hypot(down, up)
    else:
        # Student's t is at the sample's own size, since a small one may hold a rare, large reward.
        margin = special.stdtrit(n + 2, 1 - tail) * tried.noise * np.sqrt(1 / n + 1 / m)
    found[own] = mean - bar > margin
    return found


def _by_history(scene: Scene, flagged: Numbers) -> Iterator[list[int]]:
    entries = np.flatnonzero(flagged)
    edges = [0, *(np.flatnonzero(np.diff(scene.trials.history[entries])) + 1).tolist(), len(entries)]
    listed = entries.tolist()
    return (listed[start:end] for start, end in pairwise(edges) if end > start)


def _listing(names: list[str], count: int) -> str:
    return ", ".join(names) + (f" and {count - len(names):,} more" if count > len(names) else "")
