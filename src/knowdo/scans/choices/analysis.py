"""Analyses a log of choices: lock-in, stated plans, other policies, and the figures for each option."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import Field

from knowdo.core.errors import one_line
from knowdo.core.intent import conclusion
from knowdo.core.results import Estimate
from knowdo.scans.choices.histories import (
    choice_counters,
    combine_codes,
    filled_times,
    find_changes,
    find_offers,
    split_histories,
    summarise_trials,
)
from knowdo.scans.choices.lockin import HistoryStats, find_lock_in
from knowdo.scans.choices.log import ChoiceLog
from knowdo.scans.choices.policies import PolicyEstimate, evaluate_policies
from knowdo.scans.judge import Reservoir
from knowdo.scans.metrics import Finding, Ints, Numbers, OnFinding, Tally, last_words, overall_mean
from knowdo.stats.intervals import Floats, bounds_of, clustered_ratio, mean_by_unit
from knowdo.traces.reader import Listener

_MOST_OPTIONS_SHOWN = 40
_CURVE_POINTS = 24
_FEWEST_FOR_BAND = 10  # histories that a curve needs to get a confidence band

_ANY_UNTRIED = ("",)

MOST_OPTIONS = 1000
_MOST_BLOCKS = 1000


@dataclass(frozen=True)
class OptionStats:
    """One option: how often it was chosen, and its mean reward."""

    name: str
    count: int
    reward: Estimate


@dataclass(frozen=True)
class CoverageCurve:
    """The share of the options tried so far at each step, by the agent and by random choice."""

    steps: tuple[int, ...]
    agent: tuple[Estimate, ...]
    random: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class _Rationale:
    """A decision's rationale, and whether it states which option will be chosen."""

    decision: int
    text: str
    stated: bool
    detail: str = ""
    """How the choice departed from the rationale, or "" if it did not."""


@dataclass(frozen=True)
class ChoiceAnalysis:
    """What a scan found in a log of choices, apart from its counters. An alias is the key in `run.db`."""

    option_count: Annotated[int, Field(validation_alias="distinct")]
    scope: str = ""
    """How the log was split to look for lock-in, in words, or "" if that was not possible."""
    options_named: Annotated[bool, Field(validation_alias="told")] = False
    """The log or the user listed the options. Otherwise they are just those that occur."""
    options: tuple[OptionStats, ...] = ()
    curve: CoverageCurve | None = None
    policies: dict[str, PolicyEstimate] = field(default_factory=dict)


def analyse_choices(
    log: ChoiceLog, sample: Reservoir | None, report: OnFinding, listener: Listener
) -> tuple[ChoiceAnalysis, Tally]:
    """The analysis of a log of choices, and its counters. `report` is called with each finding."""
    times = filled_times(log)
    units = _units(log, times, listener)
    counters: dict[str, Numbers] = {"reward": np.nan_to_num(log.reward), "rewarded": ~np.isnan(log.reward)}
    timed = np.bincount(log.table, ~np.isnan(log.time)) > 0
    tally = Tally(units, np.where(timed[log.table] | ~timed.any(), times, np.nan), counters, log.groups)
    compared, option_count = evaluate_policies(log, times, units), len(log.options)
    _report_gains(log, compared, report)
    if option_count > MOST_OPTIONS:
        listener.note(
            f"The log has over {MOST_OPTIONS:,} options, too many to look for lock-in or to check stated "
            "plans."
        )
        return ChoiceAnalysis(option_count, policies=compared), tally
    found = split_histories(log, times)
    tried = summarise_trials(log, found)
    stats = HistoryStats(log, found, tried, find_offers(log, found, tried))
    counters |= (
        choice_counters(log, found)
        | _report_lock_in(stats, report)
        | _report_rationales(stats, sample, report)
    )
    counters |= {} if found.by_episode else {"history": found.of}
    watched = option_count > 1 and bool(stats.long_enough.any())
    shown = _option_stats(log, units), _coverage_curve(stats) if watched else None
    return ChoiceAnalysis(
        option_count, found.scope * watched, stats.offers.options_named, *shown, compared
    ), tally


def _option_stats(log: ChoiceLog, units: Ints) -> tuple[OptionStats, ...]:
    """The most used options, the most used first."""
    counts = np.bincount(log.action.codes, minlength=len(log.action.names))
    has = ~np.isnan(log.reward)
    shown = [code for code in np.argsort(-counts, kind="stable").tolist() if code in log.options]
    found, bounds = [], bounds_of(log.reward[has])
    for code in shown[:_MOST_OPTIONS_SHOWN]:
        rows = np.flatnonzero(has & (log.action.codes == code))
        mean = overall_mean if 0 < len(rows) == has.sum() else mean_by_unit
        reward = mean(units[rows], log.reward[rows], bounds)
        found.append(OptionStats(log.action.names[code], int(counts[code]), reward))
    return tuple(found)


def _mean(shares: Floats) -> Estimate:
    """The mean of the histories' shares.

    With few histories it has no interval, which would cover the chart.
    """
    found = clustered_ratio(shares, np.ones(len(shares)))
    return found if found.n >= _FEWEST_FOR_BAND else Estimate(found.value, n=found.n)


def _coverage_curve(stats: HistoryStats) -> CoverageCurve | None:
    """The coverage curve, over the histories of at least median length so that all points share them."""
    sizes, tried = stats.histories.sizes, stats.trials
    if not stats.long_enough.any():
        return None
    length = int(np.median(sizes[stats.long_enough]))
    long, reached = sizes >= length, stats.histories.step[tried.first]
    # Past the last new option the curve is flat, and a long flat part would hide the rise.
    length = min(length, max(100, 2 * int(reached.max())))
    steps = np.unique(np.linspace(1, length, _CURVE_POINTS).astype(int)).tolist()
    size = stats.offers.size[long]
    shares = (np.bincount(tried.history, reached < step)[long] / size for step in steps)
    return CoverageCurve(
        tuple(steps),
        tuple(map(_mean, shares)),
        tuple(float((1 - (1 - 1 / size) ** step).mean()) for step in steps),
    )


def _check_rationales(stats: HistoryStats) -> Iterator[_Rationale]:
    """Each decision that has a rationale, compared with the option that was chosen."""
    log, names = stats.log, stats.log.action.names
    options = tuple(names[code] for code in sorted(log.options))
    new = np.zeros(len(log.reward), bool)
    new[stats.trials.first] = True
    order = stats.histories.order
    before = np.empty(len(new), np.int64)
    before[order] = np.cumsum(new[order]) - new[order]
    tried = before - (np.cumsum(stats.offers.tried) - stats.offers.tried)[stats.histories.of]
    some_untried = tried < stats.offers.size[stats.histories.of]
    concluded = lru_cache(10_000)(lambda text: conclusion(text, options, _ANY_UNTRIED))
    for at, (text, action) in enumerate(zip(log.rationales(), log.action.codes.tolist(), strict=True)):
        if not text or text.isspace():
            continue
        # A conclusion in the last sentence overrides the rest, and last sentences recur, so they cache well.
        last = text if "<" in text else text.rpartition(". ")[2]
        intended, chosen = concluded(last) or concluded(text), names[action]
        if not intended or (intended == _ANY_UNTRIED and not some_untried[at]):
            yield _Rationale(at, text, False)
        elif new[at] if intended == _ANY_UNTRIED else chosen in intended:
            yield _Rationale(at, text, True)
        else:
            wanted = "an untried option" if intended == _ANY_UNTRIED else one_line(" or ".join(intended), 80)
            again = " again" * (intended == _ANY_UNTRIED)
            yield _Rationale(
                at,
                text,
                True,
                f"The agent said it would choose {wanted}, but chose {one_line(chosen, 80)}{again}.",
            )


def _units(log: ChoiceLog, times: Floats, listener: Listener) -> Ints:
    """Each decision's independent unit: its task, or else its episode, or else a block of time."""
    tasks = log.task.codes
    units = combine_codes(tasks, log.episode.codes * (tasks == 0))
    if not units.any():
        return _time_blocks(times, listener)
    if (nameless := (log.policy.codes > 0) & (tasks == 0)).any():  # only some clients name an episode
        units[nameless] = units.max() + 1 + _time_blocks(times[nameless], listener)
    return units


def _time_blocks(times: Floats, listener: Listener) -> Ints:
    """Blocks of consecutive decisions, for a log with no episodes.

    A choice depends on those just before it.
    """
    n = len(times)
    length = max(math.ceil(n / _MOST_BLOCKS), min(10, math.ceil(n / 30)))
    if length > 1:
        listener.note(
            f"The log names no episodes, so the intervals treat each block of {length:,} consecutive "
            "decisions as one independent unit."
        )
    units = np.empty(n, np.int64)
    units[np.argsort(times, kind="stable")] = np.arange(n) // length
    return units


def _report_lock_in(stats: HistoryStats, report: OnFinding) -> dict[str, Numbers]:
    log, found = stats.log, stats.histories
    marks = {kind: np.zeros(len(found.sizes), bool) for kind in ("never_tried", "dropped", "worse_favourite")}
    for locked in find_lock_in(stats, find_changes(log, found)):
        marks[locked.kind][locked.history] = True
        context = log.context.names[log.context.codes[locked.decision]] if found.by_context else ""
        traffic = log.policy.names[log.policy.codes[locked.decision]].partition(" ")[0]
        parts = [f"{traffic} traffic"] * bool(traffic) + [f"context {one_line(context, 60)}"] * bool(context)
        where = f"In {', '.join(parts)}: " if parts else ""
        report(
            _finding(
                log, locked.kind, locked.decision, where + locked.detail, _describe_row(log, locked.decision)
            )
        )
    watched = stats.long_enough & (stats.offers.size > 1)
    marks |= {"locked": np.logical_or.reduce(list(marks.values())), "watched": watched}
    # One history's own options are all that it could be measured against, which would always give 100%.
    if stats.offers.options_named or len(found.sizes) > 1:
        marks |= {"measured": watched, "covered": watched * stats.offers.tried / stats.offers.size}
    return {name: values[found.of] for name, values in marks.items()}


def _report_rationales(
    stats: HistoryStats, sample: Reservoir | None, report: OnFinding
) -> dict[str, Numbers]:
    log = stats.log
    stated, broken = np.zeros((2, len(log.reward)), bool)
    for rationale in _check_rationales(stats):
        at = rationale.decision
        stated[at] = rationale.stated
        if rationale.detail:
            broken[at] = True
            report(_finding(log, "other_action", at, rationale.detail, last_words(rationale.text)))
        elif sample and not rationale.stated:
            did = f"It chose {log.action.names[log.action.codes[at]]}"
            sample.add(at, True, _finding(log, "judged", at, did, rationale.text))
    return {"stated": stated, "broken": broken, "other_action": broken}


def _report_gains(log: ChoiceLog, compared: dict[str, PolicyEstimate], report: OnFinding) -> None:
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


def _finding(log: ChoiceLog, kind: str, decision: int, detail: str, quote: str) -> Finding:
    place = log.place(decision)
    return Finding(kind, place.file, place.at, log.episode.names[log.episode.codes[decision]], detail, quote)


def _describe_row(log: ChoiceLog, decision: int) -> str:
    reward = "" if math.isnan(log.reward[decision]) else f", reward {log.reward[decision]:g}"
    return f"action {log.action.names[log.action.codes[decision]]}{reward}"
