"""Checks a scan against limits on its metrics, and against the scan of another log."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from knowdo.analysis.check import scan_rules
from knowdo.analysis.check.requirements import by_rule, forbids_any
from knowdo.analysis.check.result import AGAINST_LIMIT, CheckCase, CheckResult
from knowdo.analysis.scans import scan_difference, shared_metrics
from knowdo.core.errors import unknown_name
from knowdo.core.results import Estimate
from knowdo.runs.stopping import Requirement
from knowdo.scans.metrics import GROUNDING, METRICS
from knowdo.scans.results import Scan
from knowdo.scans.scope import extent, not_looked_for, why_rules_unsure

_UNGATED = ("repeat", "retry", "loop", "tool_error")
"""Metrics that a baseline does not gate: the parts of `waste`, and errors that may be the tools' own."""
_GATED_SCAN_METRICS = [
    name for name, one in METRICS.items() if one.better and name not in _UNGATED + GROUNDING
]
_LOG_MIGHT_OVERTURN = "However, the part of the log that could not be read might overturn this result."
_RULES_MIGHT_OVERTURN = "However, what the rules could not check might overturn this result."
_LONGER_LOG = "A longer log would decide."


def check_scan(
    scan: Scan, requirements: Sequence[str], baseline: Scan | None, tolerance: float
) -> CheckResult:
    """Check a scan against each requirement, and against the baseline if there is one."""
    found = [case for text in requirements for case in _check_requirement(scan, Requirement.read(text))]
    unmet = [case for case in found if case.status != "pass"]
    has_same_rules = baseline is not None and "violations" in shared_metrics([baseline, scan])
    if baseline and has_same_rules:
        found += scan_rules.regression_cases(baseline, scan, tolerance)
    found += _check_scan_baseline(baseline, scan, tolerance) if baseline else ()
    unseen = f"Not looked for: {'; '.join(not_looked_for(scan))}."
    found[-1] = replace(found[-1], message=f"{found[-1].message} {unseen}", group="")
    if scan.why_unusable:
        found.append(CheckCase("scan: the log is complete and readable", "inconclusive", scan.why_unusable))
    faults = scan_rules.faults(scan, baseline if has_same_rules else None, unmet)
    return CheckResult(tuple(found), tuple(faults))


def _check_requirement(scan: Scan, required: Requirement) -> Iterator[CheckCase]:
    if required.probe != "scan":
        raise unknown_name("probe in this run", required.probe, ["scan"])
    if "." in required.metric:
        for one in by_rule(required, [rule.record.id for rule in scan.rules]):
            yield one.labelled(scan_rules.check_count(scan, one.required, one.rule))
    elif required.metric == "violations" and forbids_any(required) and scan.rules:
        yield scan_rules.check_count(scan, required, "")
    else:
        yield _check_scan_limit(scan, required)


def _check_scan_limit(scan: Scan, rule: Requirement) -> CheckCase:
    if (figure := scan.metrics.get(rule.metric)) is None:
        raise unknown_name("metric of scan", rule.metric, scan.metrics)
    limit = rule.limit(figure)
    if scan.why_unusable or figure.estimate.value is None:
        return CheckCase(
            rule.text, "inconclusive", scan.why_unusable or "This log has no value for this metric.", figure
        )
    status = limit.judge(figure.estimate)
    message = (
        f"It is {figure}, n = {figure.estimate.n}, from {extent(scan, rule.metric)}. {AGAINST_LIMIT[status]}"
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
