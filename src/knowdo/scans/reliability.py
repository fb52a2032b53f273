"""How many episodes failed, and which tasks fail always or only sometimes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from knowdo.core.results import Estimate
from knowdo.scans.metrics import SUCCESS, Numbers, Tally, overall_mean, overall_rate
from knowdo.stats.intervals import SHARE
from knowdo.stats.reliability import pass_hat_k

MOST_TASKS = 200
"""How many of the tasks that always fail are named, and how many of the flaky ones."""
_LARGEST_K = 8


@dataclass(frozen=True)
class TaskTrials:
    """A task that failed at least once."""

    name: str
    trials: int
    failed: int

    @property
    def always_fails(self) -> bool:
        """Whether every trial failed. Otherwise the task is flaky."""
        return self.failed == self.trials


@dataclass(frozen=True)
class Tasks:
    """The tasks that have two or more trials with an outcome."""

    always_fail: int
    flaky: int
    always_pass: int
    failing: Sequence[TaskTrials]
    """Those that fail most often, the worst first."""
    pass_k: Mapping[int, Estimate]
    """By k, the chance that k trials of a task all succeed, over all the tasks that have so many."""

    @property
    def repeated(self) -> int:
        """How many there are."""
        return self.always_fail + self.flaky + self.always_pass


@dataclass(frozen=True)
class Reliability:
    """The failures among the episodes that have an outcome."""

    episodes: int
    failed: int
    rate: Estimate
    tasks: Tasks | None


def failed_entries(tally: Tally) -> Numbers:
    """For each entry, whether it is an episode that is known to have failed."""
    return (tally.counter("scored") > 0) & (tally.counter("outcome") < SUCCESS)


def reliability(tally: Tally, task_of: Callable[[int], str]) -> Reliability | None:
    """None if no episode has an outcome. `task_of` names the task of a failed episode, given its index."""
    scored, failed = tally.counter("scored") > 0, failed_entries(tally)
    if not scored.any():
        return None
    rate = overall_mean(tally.units[scored], failed[scored].astype(float), SHARE)
    return Reliability(int(scored.sum()), int(failed.sum()), rate, _tasks(tally, scored, failed, task_of))


def _tasks(tally: Tally, scored: Numbers, failed: Numbers, task_of: Callable[[int], str]) -> Tasks | None:
    entries = np.flatnonzero(scored & (tally.counter("has_task") > 0))
    units, lost = tally.units[entries], failed[entries]
    trials = np.bincount(units)
    if not (repeated := trials > 1).any():
        return None
    failures = np.bincount(units[lost], minlength=len(trials))
    always, never = repeated & (failures == trials), repeated & (failures == 0)
    flaky = repeated & ~always & ~never
    example = np.zeros(len(trials), int)
    example[units[lost]] = entries[lost]
    failing = []
    for own in map(np.flatnonzero, (always, flaky)):
        worst = own[np.lexsort((example[own], -failures[own], -failures[own] / trials[own]))][:MOST_TASKS]
        failing += [TaskTrials(task_of(int(example[u])), int(trials[u]), int(failures[u])) for u in worst]
    pass_k = {}
    for k in range(1, min(int(trials.max()), _LARGEST_K) + 1):
        enough = trials >= k
        chances = pass_hat_k(trials[enough], (trials - failures)[enough], k)
        pass_k[k] = overall_rate(chances, np.ones(len(chances)), SHARE)
    return Tasks(int(always.sum()), int(flaky.sum()), int(never.sum()), failing, pass_k)
