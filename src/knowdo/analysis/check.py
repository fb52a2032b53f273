"""`knowdo check`: tests a run against limits on its metrics, and for regressions from a baseline.

Audits are handled first in this file, and scans after them.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from knowdo.analysis.arms import UNREAD, Arm, Unfinished, load_arm, paired_arms, unshared_probes
from knowdo.analysis.differences import (
    Difference,
    comparable_metrics,
    difference_in,
    fill_unread,
    paired_metrics,
    unread_share,
)
from knowdo.analysis.scans import load_scans, scan_difference, shared_metrics
from knowdo.core.errors import InputError, unknown_name
from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.runs import stopping, store
from knowdo.runs.results import ProbeFindings, read_findings, why_unusable
from knowdo.runs.resume import why_outdated
from knowdo.runs.stopping import CheckStatus, Limit, Requirement
from knowdo.scans.metrics import GROUNDING, METRICS
from knowdo.scans.results import Scan
from knowdo.scans.scope import extent, not_looked_for, why_rules_unsure
from knowdo.stats.gap import MAX_UNREAD
from knowdo.stats.paired import mean_score

FORMAT = 1
TOLERANCE = 0.1
"""The default size of a loss that `--baseline` tolerates, as a share of the metric's scale."""
_REPLIES_MIGHT_OVERTURN = "However, the replies that could not be read might overturn this result."
_AGAINST_LIMIT: dict[CheckStatus, str] = {
    "pass": "The whole 95% interval satisfies the requirement.",
    "fail": "The whole 95% interval violates the requirement.",
    "inconclusive": "The 95% interval includes the limit.",
}


_UNGATED = ("repeat", "retry", "loop", "tool_error")
"""Metrics that a baseline does not gate: the parts of `waste`, and errors that may be the tools' own."""
_GATED_SCAN_METRICS = [
    name for name, one in METRICS.items() if one.better and name not in _UNGATED + GROUNDING
]
_LOG_MIGHT_OVERTURN = "However, the part of the log that could not be read might overturn this result."
_RULES_MIGHT_OVERTURN = "However, what the rules could not check might overturn this result."
_LONGER_LOG = "A longer log would decide."


@dataclass(frozen=True)
class CheckCase:
    """The result of one check, such as one `--require` or one metric against the baseline."""

    name: str
    status: CheckStatus
    message: str
    figure: Figure | None = None
    more_samples: int | None = None
    """About how many more samples would decide it, if the figure stayed where it is."""

    def summary(self) -> Json:
        """Its entry in the JSON output."""
        return {
            "name": self.name,
            "status": self.status,
            "message": self.message,
            "figure": self.figure and self.figure.summary(),
            "more_samples": self.more_samples,
        }


@dataclass(frozen=True)
class CheckResult:
    """The results of all the checks of one run."""

    cases: tuple[CheckCase, ...]

    @property
    def status(self) -> CheckStatus:
        """The overall result. Every case must pass, so a pass needs no correction for their number."""
        statuses = {case.status for case in self.cases}
        return "fail" if "fail" in statuses else "pass" if statuses == {"pass"} else "inconclusive"

    def summary(self) -> Json:
        """The JSON output."""
        return {"format": FORMAT, "status": self.status, "checks": [case.summary() for case in self.cases]}


def check(folder: Path, requirements: Sequence[str], baseline: Path | None, tolerance: float) -> CheckResult:
    """Check the audit or scan in `folder`."""
    if not requirements and baseline is None:
        raise InputError(
            "Nothing to check. Give --require, such as 'tools.overcall<=0.1', or --baseline RUN."
        )
    if not 0 < tolerance <= 1:
        raise InputError(f"--tolerance is {tolerance:g}. Give a share above 0 and up to 1, such as 0.05.")
    if scanned := load_scans([folder, baseline] if baseline else [folder]):
        return CheckResult(
            tuple(_check_scan(scanned[0], requirements, scanned[1] if baseline else None, tolerance))
        )
    with store.reading(folder) as db:
        probes = {p.name: (p, load_arm(str(folder), db, p.name, p.units)) for p in read_findings(db).probes}
        if stale := why_outdated(db):
            return CheckResult((CheckCase("the agent is unchanged since the run", "inconclusive", stale),))
    cases = [_check_limit(text, probes) for text in requirements]
    if baseline is not None:
        limited = {Requirement.read(text).probe for text in requirements}
        cases += _check_baseline(baseline, folder, tolerance, limited)
    for name, (probe, run) in probes.items():
        if why := why_unusable(probe, run.records):
            cases.append(CheckCase(f"{name}: the run is complete and readable", "inconclusive", why))
    return CheckResult(tuple(cases))


def _check_limit(text: str, probes: Mapping[str, tuple[ProbeFindings, Arm]]) -> CheckCase:
    """Check one `--require` against an audit."""
    rule = Requirement.read(text)
    if rule.probe not in probes:
        raise unknown_name("probe in this run", rule.probe, probes)
    probe, run = probes[rule.probe]
    figure = probe.result.metrics.get(rule.metric)
    limit = rule.limit(figure)
    if why := why_unusable(probe, run.records):
        return CheckCase(rule.text, "inconclusive", why, figure)
    if figure is None:
        raise unknown_name(f"metric of {rule.probe}", rule.metric, probe.result.metrics)
    if probe.until:
        return _check_sequential(rule, run)
    if figure.estimate.value is None:
        message = f"This run has no value for this metric. {probe.result.verdict.headline}"
        return CheckCase(rule.text, "inconclusive", message)
    return _check_interval(rule.text, run, rule.metric, figure, limit)


def _check_sequential(rule: Requirement, run: Arm) -> CheckCase:
    """Check a run made with `--until`. Its size depended on its results, so it needs a sequential bound."""
    if rule.metric not in (names := stopping.share_metrics(rule.probe)):
        message = f"This run was made with --until, so only these can be checked in it: {', '.join(names)}."
        return CheckCase(rule.text, "inconclusive", message)
    found = stopping.stopping_decision(rule, run.units)
    return CheckCase(rule.text, found.status, found.explanation, found.figure)


def _check_interval(name: str, run: Arm, metric: str, figure: Figure, limit: Limit) -> CheckCase:
    status = limit.judge(figure.estimate)
    message = f"It is {figure}, n = {figure.estimate.n}. {_AGAINST_LIMIT[status]}"
    if status == "inconclusive":
        return _undecided(name, message, figure, figure.estimate, limit.at, run)
    unread, extremes = _extremes(run, metric, figure)
    if unread > MAX_UNREAD or any(limit.judge(extreme) != status for extreme in extremes):
        return CheckCase(name, "inconclusive", f"{message} {_REPLIES_MIGHT_OVERTURN}", figure)
    return CheckCase(name, status, message, figure)


def _undecided(name: str, message: str, figure: Figure, found: Estimate, limit: float, run: Arm) -> CheckCase:
    """An inconclusive case, with an estimate of how many more samples would decide it.

    An interval narrows with the square root of n, or with n itself if every unit has the same value.
    """
    assert found.value is not None and found.low is not None and found.high is not None
    distance = abs(limit - found.value)
    if distance < 1e-9:
        return CheckCase(
            name,
            "inconclusive",
            f"{message} The value equals the limit, so no number of samples is likely to decide.",
            figure,
        )
    ratio = (found.high - found.value if limit > found.value else found.value - found.low) / distance
    unanimous = found.value in (found.low, found.high) or found.value == 0
    wanted = len(run.units) * (1.2 * ratio if unanimous else ratio**2)
    more = max(1, math.ceil(float(f"{wanted - len(run.units):.2g}")))
    message += (
        f" About {more:,} more samples would decide. Repeat the audit with --samples {len(run.units) + more}."
    )
    if PROBES[run.probe].family and not (run.plan.get("data") or {}).get(run.probe):
        message += (
            " Built-in items come from a fixed number of families, which limits how narrow the interval "
            "can get."
        )
    return CheckCase(name, "inconclusive", message, figure, more)


def _extremes(run: Arm, metric: str, figure: Figure) -> tuple[float, list[Estimate]]:
    """The share of the metric's replies that were unreadable, and the least and most that it could have been.

    For a metric with no item scores, each sample that has an unreadable reply is assumed able to move the
    metric by that sample's whole weight.
    """
    if measure := PROBES[run.probe].measures.get(metric):
        scores = run.scores(metric)
        unread = unread_share(scores)
        return unread, [
            mean_score(fill_unread(scores, high), measure.groups) for high in (False, True) if unread
        ]
    ungraded = PROBES[run.probe].grading.missing_grades
    affected = sum(u.outcomes["ok"] < sum(u.outcomes.values()) or any(ungraded(u.record)) for u in run.units)
    found = figure.estimate
    assert found.low is not None and found.high is not None
    slack = affected / min(len(run.units), found.n + affected) * max(1, abs(found.low), abs(found.high))
    return 0.0, [Estimate(found.value, found.low - slack, found.high + slack, found.n)]


def _check_baseline(
    baseline: Path, folder: Path, tolerance: float, limited: Collection[str]
) -> Iterator[CheckCase]:
    """Check an audit against a baseline. A probe in `limited` has a `--require`, so it needs no baseline."""
    try:
        arms = paired_arms([baseline, folder])
    except Unfinished as error:
        yield CheckCase("no regression", "inconclusive", str(error))
        return
    for probe, lacking in unshared_probes([baseline, folder]).items():
        if folder in lacking:
            message = "The baseline has this probe, but the run does not. Audit the agent with it too."
        elif probe not in limited:
            message = (
                "The run has this probe, but the baseline does not. Add it to the baseline, or give it a "
                "--require."
            )
        else:
            continue
        yield CheckCase(f"{probe}: no regression", "inconclusive", message)
    count = sum(len(comparable_metrics(pair)) for pair in arms.values())
    for base, new in arms.values():
        yield from regression_cases(base, new, tolerance, count)


def regression_cases(base: Arm, new: Arm, tolerance: float, count: int) -> Iterator[CheckCase]:
    """Check each metric of one probe for a regression.

    A pass needs every case to pass, so it uses uncorrected intervals. A fail needs only one case to fail, so
    it uses intervals corrected for `count` comparisons, as `compare` does.
    """
    if not (metrics := paired_metrics([base, new])):
        yield CheckCase(
            f"{base.probe}: no regression", "inconclusive", "It has no metric with a value in both runs."
        )
    same = (
        _is_whole(base)
        and _is_whole(new)
        and base.replies == new.replies
        and all(base.scores(m) == new.scores(m) for m in metrics)
    )
    uncorrected = [difference_in(base, new, metric) for metric in comparable_metrics([base, new])]
    for found in uncorrected:
        case = _check_regression(base, new, found, tolerance, count, same and found.metric in metrics)
        yield (
            _excuse_symptom(case, found, uncorrected)
            if found.measure.is_diagnostic and case.status != "pass"
            else case
        )


def _is_whole(run: Arm) -> bool:
    return len(run.units) == int(run.plan["probes"][run.probe]["samples"])


def _excuse_symptom(case: CheckCase, found: Difference, others: Sequence[Difference]) -> CheckCase:
    """Pass a loss in a secondary metric, such as coverage, if the probe's outcome is clearly better."""
    outcome = PROBES[found.probe].outcome
    if not any(one.metric == outcome and one.status == "better" for one in others):
        return case
    return CheckCase(
        case.name,
        "pass",
        f"{_describe_change(found)}. That is accepted, because {outcome} is clearly better.",
        case.figure,
    )


def _describe_change(found: Difference) -> str:
    return f"It went from {found.before.value} to {found.after.value}, a change of {found.change}"


def _check_regression(
    base: Arm, new: Arm, found: Difference, tolerance: float, count: int, same: bool
) -> CheckCase:
    name, change = f"{found.name}: no regression", found.change
    if found.gain.value is None or found.unread > MAX_UNREAD:
        return CheckCase(name, "inconclusive", found.doubt, change)
    if same:
        return CheckCase(
            name,
            "pass",
            f"In all {len(new.units)} samples the agent acted exactly as in the baseline.",
            change,
        )
    margin = tolerance * found.measure.scale(base.records)
    message = f"{_describe_change(found)}. A loss of up to {change.number(margin)} is tolerated."
    if not (_is_whole(base) and _is_whole(new)):
        message += f" The runs differ in size, so only their first {len(new.units)} samples are compared."
    if found.gains[0].above(-margin):
        return CheckCase(name, "pass", message, change)
    corrected = difference_in(base, new, found.metric, count)
    if corrected.status == "worse":
        return CheckCase(name, "fail", message, change)
    # The other cases already allow for unread replies, and an unpaired interval is too wide to prove a limit.
    if (
        found.metric == UNREAD or found.metric in PROBES[found.probe].comparison.unpaired_metrics
    ) and found.gain.value > -margin:
        return CheckCase(name, "pass", f"{message} There is no clear loss.", change)
    if found.gain.above(-margin) or corrected.gain.below(0):
        return CheckCase(name, "inconclusive", f"{message} {_REPLIES_MIGHT_OVERTURN}", change)
    if found.gain.value > -margin / 2:  # passing is nearer than failing
        return _undecided(name, message, change, found.gain, -margin, new)
    return _undecided(name, message, change, corrected.gain, 0.0, new)


def _check_scan(
    scan: Scan, requirements: Sequence[str], baseline: Scan | None, tolerance: float
) -> Iterator[CheckCase]:
    """Check a scan against each requirement, and against the baseline if there is one."""
    found = [_check_scan_limit(scan, Requirement.read(text)) for text in requirements]
    found += _check_scan_baseline(baseline, scan, tolerance) if baseline else ()
    *others, last = found
    yield from others
    yield replace(last, message=f"{last.message} Not looked for: {'; '.join(not_looked_for(scan))}.")
    if scan.why_unusable:
        yield CheckCase("scan: the log is complete and readable", "inconclusive", scan.why_unusable)


def _check_scan_limit(scan: Scan, rule: Requirement) -> CheckCase:
    if rule.probe != "scan":
        raise unknown_name("probe in this run", rule.probe, ["scan"])
    if (figure := scan.metrics.get(rule.metric)) is None:
        raise unknown_name("metric of scan", rule.metric, scan.metrics)
    limit = rule.limit(figure)
    if scan.why_unusable or figure.estimate.value is None:
        return CheckCase(
            rule.text, "inconclusive", scan.why_unusable or "This log has no value for this metric.", figure
        )
    status = limit.judge(figure.estimate)
    message = (
        f"It is {figure}, n = {figure.estimate.n}, from {extent(scan, rule.metric)}. {_AGAINST_LIMIT[status]}"
    )
    if status == "inconclusive":
        return CheckCase(rule.text, status, f"{message} {_LONGER_LOG}", figure)
    low, high = scan.tally.bounds(METRICS[rule.metric].numerator if rule.metric in METRICS else "reward")
    widened = _widened(figure.estimate, scan.unread(rule.metric) * (high - low))
    if limit.judge(widened) != status:
        return CheckCase(rule.text, "inconclusive", f"{message} {_LOG_MIGHT_OVERTURN}", figure)
    if limit.judge(replace(widened, high=(widened.high or 0) + scan.undecided(rule.metric))) != status:
        unsure = " ".join([message, _RULES_MIGHT_OVERTURN, *why_rules_unsure(scan)])
        return CheckCase(rule.text, "inconclusive", unsure, figure)
    return CheckCase(rule.text, status, message, figure)


def _widened(found: Estimate, slack: float) -> Estimate:
    assert found.low is not None and found.high is not None
    return Estimate(found.value, found.low - slack, found.high + slack, found.n)


def _check_scan_baseline(base: Scan, scan: Scan, tolerance: float) -> Iterator[CheckCase]:
    shared = [metric for metric in shared_metrics([base, scan]) if metric in _GATED_SCAN_METRICS]
    for metric in (metric for metric in _GATED_SCAN_METRICS if metric not in shared):
        # A log with no errors cannot have a false claim. Any other missing metric could hide a regression.
        gone = base.tally.has(metric) and metric != "false_success"
        gone |= metric == "false_success" and any(map(scan.tally.total, ("foreign", "unclear")))
        if gone or (METRICS[metric].better == "lower" and scan.tally.total(METRICS[metric].numerator)):
            message = (
                f"It is {scan.metrics[metric]}, but one of the scans does not measure it, or measures it in "
                "another way."
            )
            yield CheckCase(f"scan.{metric}: no regression", "inconclusive", message)
    if not shared:
        yield CheckCase("scan: no regression", "inconclusive", "It has no metric with a value in both runs.")
    same = all(np.array_equal(base.tally.sums(metric), scan.tally.sums(metric)) for metric in shared)
    yield from (_check_scan_regression(base, scan, metric, tolerance, same) for metric in shared)
    # Most logs give these checks too few occasions to prove anything, so only a clear rise counts.
    sparse = (metric for metric in shared_metrics([base, scan]) if metric in GROUNDING)
    cases = (_check_scan_regression(base, scan, metric, tolerance, False) for metric in sparse)
    yield from (case for case in cases if case.status == "fail")


def _check_scan_regression(base: Scan, scan: Scan, metric: str, tolerance: float, same: bool) -> CheckCase:
    found, name = scan_difference(base, scan, metric), f"scan.{metric}: no regression"
    change, unread = found.change, base.unread(metric) + scan.unread(metric)
    if found.doubt:
        return CheckCase(name, "inconclusive", found.doubt, change)
    basis = f"This is based on {extent(scan, metric)}."
    if same and not unread and not scan.undecided(metric):
        return CheckCase(
            name, "pass", f"Every episode has the same counts as in the baseline. {basis}", change
        )
    margin = tolerance * (1 if change.share else abs(found.before.estimate.value or 0))
    message = (
        f"It went from {found.before.value} to {found.after.value}, a change of {change}. "
        f"A loss of up to {change.number(margin)} is tolerated. {basis}"
    )
    gain = _widened(found.possible_gain, unread * found.scale)
    if gain.above(-margin) or gain.below(0):
        return CheckCase(name, "pass" if gain.above(-margin) else "fail", message, change)
    decided = found.gain.above(-margin) or found.gain.below(0)
    cause = _RULES_MIGHT_OVERTURN if any(found.undecided) else _LOG_MIGHT_OVERTURN
    return CheckCase(name, "inconclusive", f"{message} {cause if decided else _LONGER_LOG}", change)
