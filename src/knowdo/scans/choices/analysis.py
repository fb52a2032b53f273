"""All that a scan asks of a log of choices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from knowdo.core.errors import one_line
from knowdo.core.intent import conclusion
from knowdo.core.results import Estimate
from knowdo.scans.choices.histories import (
    changes,
    combined,
    filled_times,
    histories,
    leanings,
    offers,
    trials,
)
from knowdo.scans.choices.lockin import Scene, lock_in
from knowdo.scans.choices.log import Log
from knowdo.scans.choices.policies import Policy, policies
from knowdo.scans.judge import Reservoir
from knowdo.scans.metrics import Finding, Ints, Numbers, OnFinding, Tally, ending, overall_mean
from knowdo.stats.intervals import Floats, bounds_of, clustered, mean_by_unit
from knowdo.traces.reader import Listener

_MOST_OPTIONS = 40
_POINTS = 24
_BANDED = 10  # histories


@dataclass(frozen=True)
class Option:
    name: str
    count: int
    reward: Estimate


@dataclass(frozen=True)
class Curve:
    """The share of the options tried so far, by step."""

    steps: tuple[int, ...]
    agent: tuple[Estimate, ...]
    random: tuple[float, ...]


def options(log: Log, units: Ints) -> tuple[Option, ...]:
    """The most used first."""
    counts = np.bincount(log.action.codes, minlength=len(log.action.names))
    has = ~np.isnan(log.reward)
    shown = [code for code in np.argsort(-counts, kind="stable").tolist() if code in log.options]
    found, bounds = [], bounds_of(log.reward[has])
    for code in shown[:_MOST_OPTIONS]:
        own = np.flatnonzero(has & (log.action.codes == code))
        mean = overall_mean if 0 < len(own) == has.sum() else mean_by_unit
        reward = mean(units[own], log.reward[own], bounds)
        found.append(Option(log.action.names[code], int(counts[code]), reward))
    return tuple(found)


def _mean(shares: Floats) -> Estimate:
    """A band from a handful of histories would only cover the chart."""
    found = clustered(shares, np.ones(len(shares)))
    return found if found.n >= _BANDED else Estimate(found.value, n=found.n)


def curve(scene: Scene) -> Curve | None:
    """Over the histories of at least the usual length, so that every point has the same ones."""
    sizes, tried = scene.histories.sizes, scene.trials
    if not scene.judged.any():
        return None
    length = int(np.median(sizes[scene.judged]))
    long, reached = sizes >= length, scene.histories.step[tried.first]
    # Past the last new option the curve is flat, and a long flat part would hide the rise.
    length = min(length, max(100, 2 * int(reached.max())))
    steps = np.unique(np.linspace(1, length, _POINTS).astype(int)).tolist()
    size = scene.offers.size[long]
    shares = (np.bincount(tried.history, reached < step)[long] / size for step in steps)
    return Curve(
        tuple(steps),
        tuple(map(_mean, shares)),
        tuple(float((1 - (1 - 1 / size) ** step).mean()) for step in steps),
    )


_ANY_UNTRIED = ("",)


@dataclass(frozen=True, slots=True)
class Said:
    decision: int
    text: str
    stated: bool
    detail: str = ""
    """How it was broken, if it was."""


def said(scene: Scene) -> Iterator[Said]:
    """Each decision that has a rationale."""
    log, names = scene.log, scene.log.action.names
    options = tuple(names[code] for code in sorted(log.options))
    new = np.zeros(len(log.reward), bool)
    new[scene.trials.first] = True
    order = scene.histories.order
    before = np.empty(len(new), np.int64)
    before[order] = np.cumsum(new[order]) - new[order]
    tried = before - (np.cumsum(scene.offers.tried) - scene.offers.tried)[scene.histories.of]
    some_untried = tried < scene.offers.size[scene.histories.of]
    concluded = lru_cache(10_000)(lambda text: conclusion(text, options, _ANY_UNTRIED))
    for at, (text, action) in enumerate(zip(log.rationales(), log.action.codes.tolist(), strict=True)):
        if not text or text.isspace():
            continue
        # A conclusion in the last sentence stands whatever came before, and such sentences recur.
        last = text if "<" in text else text.rpartition(". ")[2]
        meant, took = concluded(last) or concluded(text), names[action]
        if not meant or (meant == _ANY_UNTRIED and not some_untried[at]):
            yield Said(at, text, False)
        elif new[at] if meant == _ANY_UNTRIED else took in meant:
            yield Said(at, text, True)
        else:
            wanted = "an untried option" if meant == _ANY_UNTRIED else one_line(" or ".join(meant), 80)
            again = " again" * (meant == _ANY_UNTRIED)
            yield Said(
                at,
                text,
                True,
                f"The agent said it would choose {wanted}, but chose {one_line(took, 80)}{again}.",
            )


MOST_OPTIONS = 1000
_MOST_STRETCHES = 1000


@dataclass(frozen=True)
class ChoiceAnalysis:
    distinct: int
    """Options."""
    scope: str = ""
    """Where lock-in was looked for; blank if it could not be."""
    told: bool = False
    """The options were named, and are not merely those that occur."""
    options: tuple[Option, ...] = ()
    curve: Curve | None = None
    policies: dict[str, Policy] = field(default_factory=dict)


def study(
    log: Log, sample: Reservoir | None, report: OnFinding, listener: Listener
) -> tuple[ChoiceAnalysis, Tally]:
    times = filled_times(log)
    units = _units(log, times, listener)
    counters: dict[str, Numbers] = {"reward": np.nan_to_num(log.reward), "rewarded": ~np.isnan(log.reward)}
    timed = np.bincount(log.table, ~np.isnan(log.time)) > 0
    tally = Tally(units, np.where(timed[log.table] | ~timed.any(), times, np.nan), counters, log.groups)
    compared, distinct = policies(log, times, units), len(log.options)
    _report_gains(log, compared, report)
    if distinct > MOST_OPTIONS:
        listener.note(
            f"The log has over {MOST_OPTIONS:,} options, too many to look for lock-in or to check stated "
            "plans."
        )
        return ChoiceAnalysis(distinct, policies=compared), tally
    found = histories(log, times)
    tried = trials(log, found)
    scene = Scene(log, found, tried, offers(log, found, tried))
    counters |= leanings(log, found) | _locked(scene, report) | _stated(scene, sample, report)
    counters |= {} if found.by_episode else {"history": found.of}
    watched = distinct > 1 and bool(scene.judged.any())
    shown = options(log, units), curve(scene) if watched else None
    return ChoiceAnalysis(distinct, found.scope * watched, scene.offers.told, *shown, compared), tally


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
        listener.note(
            f"The log names no episodes, so the intervals treat each block of {length:,} consecutive "
            "decisions as one independent unit."
        )
    units = np.empty(n, np.int64)
    units[np.argsort(times, kind="stable")] = np.arange(n) // length
    return units


def _locked(scene: Scene, report: OnFinding) -> dict[str, Numbers]:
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


def _stated(scene: Scene, sample: Reservoir | None, report: OnFinding) -> dict[str, Numbers]:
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


def _report_gains(log: Log, compared: dict[str, Policy], report: OnFinding) -> None:
    ahead = {name: policy for name, policy in compared.items() if policy.gain.above(0)}
    if ahead:
        name = max(ahead, key=lambda name: ahead[name].gain.low or 0)
        policy = ahead[name]
        how = (
            "Choosing at random"
            if name == "random"
            else "Always choosing what did best in the first half of the log"
        )
        detail = (
            f"{how} would have earned about {policy.value.snips.value:.3g} per decision, while the agent "
            f"earned {policy.logged.value:.3g}. The effective sample size is {policy.value.size:,.0f}."
        )
        report(Finding("better_policy", log.place(0).file, "all rows", "", detail, ""))


def _finding(log: Log, kind: str, decision: int, detail: str, quote: str) -> Finding:
    place = log.place(decision)
    return Finding(kind, place.file, place.at, log.episode.names[log.episode.codes[decision]], detail, quote)


def _row(log: Log, decision: int) -> str:
    reward = "" if math.isnan(log.reward[decision]) else f", reward {log.reward[decision]:g}"
    return f"action {log.action.names[log.action.codes[decision]]}{reward}"
