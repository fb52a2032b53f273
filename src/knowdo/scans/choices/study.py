"""All that is asked of a log of choices."""

import math
from dataclasses import dataclass, field

import numpy as np

from knowdo.core.errors import one_line
from knowdo.scans.choices import overview
from knowdo.scans.choices.changes import changes
from knowdo.scans.choices.histories import combined, filled_times, histories, leanings
from knowdo.scans.choices.lockin import Scene, lock_in
from knowdo.scans.choices.log import Log
from knowdo.scans.choices.policies import Policy, policies
from knowdo.scans.choices.rationales import said
from knowdo.scans.choices.trials import offers, trials
from knowdo.scans.findings import Finding, Report, ending
from knowdo.scans.judge import Sample
from knowdo.scans.logs.reader import Listener
from knowdo.scans.tally import Ints, Numbers, Tally
from knowdo.stats.intervals import Floats

MOST_OPTIONS = 1000
_MOST_STRETCHES = 1000


@dataclass(frozen=True)
class Study:
    distinct: int
    """Options."""
    scope: str = ""
    """Where lock-in was looked for; blank if it could not be."""
    told: bool = False
    """The options were named, and are not merely those that occur."""
    options: tuple[overview.Option, ...] = ()
    curve: overview.Curve | None = None
    policies: dict[str, Policy] = field(default_factory=dict)


def study(log: Log, sample: Sample | None, report: Report, listener: Listener) -> tuple[Study, Tally]:
    times = filled_times(log)
    units = _units(log, times, listener)
    counters: dict[str, Numbers] = {"reward": np.nan_to_num(log.reward), "rewarded": ~np.isnan(log.reward)}
    timed = np.bincount(log.table, ~np.isnan(log.time)) > 0
    tally = Tally(units, np.where(timed[log.table] | ~timed.any(), times, np.nan), counters, log.groups)
    compared, distinct = policies(log, times, units), len(log.options)
    _report_gains(log, compared, report)
    if distinct > MOST_OPTIONS:
        listener.note(f"The log has over {MOST_OPTIONS:,} options, too many to look for lock-in or intents.")
        return Study(distinct, policies=compared), tally
    found = histories(log, times)
    tried = trials(log, found)
    scene = Scene(log, found, tried, offers(log, found, tried))
    counters |= leanings(log, found) | _locked(scene, report) | _stated(scene, sample, report)
    counters |= {} if found.by_episode else {"history": found.of}
    watched = distinct > 1 and bool(scene.judged.any())
    shown = overview.options(log, units), overview.curve(scene) if watched else None
    return Study(distinct, found.scope * watched, scene.offers.told, *shown, compared), tally


def _units(log: Log, times: Floats, listener: Listener) -> Ints:
    tasks = log.task.codes
    units = combined(tasks, log.episode.codes * (tasks == 0))
    if not units.any():
        return _stretches(times, listener)
    if (nameless := (log.policy.codes > 0) & (tasks == 0)).any():  # only some clients name an episode
        units[nameless] = units.max() + 1 + _stretches(times[nameless], listener)
    return units


def _stretches(times: Floats, listener: Listener) -> Ints:
    """With no episodes, the units are stretches of time: each choice depends on those just before it."""
    n = len(times)
    length = max(math.ceil(n / _MOST_STRETCHES), min(10, math.ceil(n / 30)))
    if length > 1:
        listener.note(f"With no episodes to go by, intervals are over stretches of {length:,} decisions.")
    units = np.empty(n, np.int64)
    units[np.argsort(times, kind="stable")] = np.arange(n) // length
    return units


def _locked(scene: Scene, report: Report) -> dict[str, Numbers]:
    log, found = scene.log, scene.histories
    marks = {kind: np.zeros(len(found.sizes), bool) for kind in ("never_tried", "dropped", "worse_favourite")}
    for one in lock_in(scene, changes(log, found)):
        marks[one.kind][one.history] = True
        context = log.context.names[log.context.codes[one.decision]] if found.by_context else ""
        traffic = log.policy.names[log.policy.codes[one.decision]].partition(" ")[0]
        parts = [f"{traffic} traffic"] * bool(traffic) + [f"context {one_line(context, 60)}"] * bool(context)
        where = f"In {', '.join(parts)}: " if parts else ""
        report(_finding(log, one.kind, one.decision, where + one.detail, _row(log, one.decision)))
    watched = scene.judged & (scene.offers.size > 1)
    marks |= {"locked": np.logical_or.reduce(list(marks.values())), "watched": watched}
    # One history's own options are all that it could be measured against, which would always give 100%.
    if scene.offers.told or len(found.sizes) > 1:
        marks |= {"measured": watched, "covered": watched * scene.offers.tried / scene.offers.size}
    return {name: values[found.of] for name, values in marks.items()}


def _stated(scene: Scene, sample: Sample | None, report: Report) -> dict[str, Numbers]:
    log = scene.log
    stated, broken = np.zeros((2, len(log.reward)), bool)
    for one in said(scene):
        at = one.decision
        stated[at] = one.stated
        if one.detail:
            broken[at] = True
            report(_finding(log, "other_action", at, one.detail, ending(one.text)))
        elif sample and not one.stated:
            did = f"It chose {log.action.names[log.action.codes[at]]}"
            sample.add(at, True, _finding(log, "judged", at, did, one.text))
    return {"stated": stated, "broken": broken, "other_action": broken}


def _report_gains(log: Log, compared: dict[str, Policy], report: Report) -> None:
    ahead = {name: policy for name, policy in compared.items() if policy.gain.above(0)}
    if ahead:
        name = max(ahead, key=lambda name: ahead[name].gain.low or 0)
        policy = ahead[name]
        how = "Choosing at random" if name == "random" else "Keeping to what did best in the earlier half"
        detail = (
            f"{how} would have earned about {policy.value.snips.value:.3g} a decision, where the agent "
            f"earned {policy.logged.value:.3g}. The effective sample size is {policy.value.size:,.0f}."
        )
        report(Finding("better_policy", log.place(0).file, "all rows", "", detail, ""))


def _finding(log: Log, kind: str, decision: int, detail: str, quote: str) -> Finding:
    place = log.place(decision)
    return Finding(kind, place.file, place.at, log.episode.names[log.episode.codes[decision]], detail, quote)


def _row(log: Log, decision: int) -> str:
    reward = "" if math.isnan(log.reward[decision]) else f", reward {log.reward[decision]:g}"
    return f"action {log.action.names[log.action.codes[decision]]}{reward}"
