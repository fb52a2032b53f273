"""The checks of a scan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from knowdo.analysis.check.cases import Case
from knowdo.analysis.scans import comparable, contrast
from knowdo.core.errors import unknown
from knowdo.core.results import Estimate
from knowdo.runs.requirements import Requirement
from knowdo.scans import scope
from knowdo.scans.metrics import METRICS
from knowdo.scans.results import Scan

_ASIDE = ("repeat", "retry", "loop", "tool_error")
"""The parts of waste, and errors that may be the tools' own."""
_KEPT = [name for name, metric in METRICS.items() if metric.better and name not in _ASIDE]
_OVERTURN = "What could not be read might overturn that."
_LONGER = "A longer log would decide."


def cases(scan: Scan, requirements: Sequence[str], baseline: Scan | None, tolerance: float) -> Iterator[Case]:
    found = [_required(scan, Requirement.read(text)) for text in requirements]
    found += _regressions(baseline, scan, tolerance) if baseline else ()
    *others, last = found
    yield from others
    yield replace(last, message=f"{last.message} Not looked for: {'; '.join(scope.not_looked_for(scan))}.")
    if scan.unfit:
        yield Case("scan: a whole, readable log", "inconclusive", scan.unfit)


def _required(scan: Scan, rule: Requirement) -> Case:
    if rule.probe != "scan":
        raise unknown("probe in this run", rule.probe, ["scan"])
    if (figure := scan.metrics.get(rule.metric)) is None:
        raise unknown("metric of scan", rule.metric, scan.metrics)
    limit = rule.limit(figure)
    if scan.unfit or figure.estimate.value is None:
        return Case(rule.text, "inconclusive", scan.unfit or "This log gives no value for it.", figure)
    status = limit.judge(figure.estimate)
    said = f"It is {figure}, n = {figure.estimate.n}, from {scope.extent(scan, rule.metric)}."
    if status == "inconclusive":
        return Case(rule.text, status, f"{said} {_LONGER}", figure)
    low, high = scan.tally.bounds(METRICS[rule.metric].top if rule.metric in METRICS else "reward")
    if limit.judge(_widened(figure.estimate, scan.unread(rule.metric) * (high - low))) != status:
        return Case(rule.text, "inconclusive", f"{said} {_OVERTURN}", figure)
    return Case(rule.text, status, said, figure)


def _widened(found: Estimate, slack: float) -> Estimate:
    assert found.low is not None and found.high is not None
    return Estimate(found.value, found.low - slack, found.high + slack, found.n)


def _regressions(base: Scan, scan: Scan, tolerance: float) -> Iterator[Case]:
    shared = [metric for metric in comparable([base, scan]) if metric in _KEPT]
    for metric in (metric for metric in _KEPT if metric not in shared):
        # With no errors there is no false claim to be made; any other metric that is gone could hide a fall.
        gone = base.tally.has(metric) and metric != "false_success"
        gone |= metric == "false_success" and scan.tally.total("foreign") > 0
        if gone or (METRICS[metric].better == "lower" and scan.tally.total(METRICS[metric].top)):
            said = f"It is {scan.metrics[metric]}, and the two scans do not both measure it in one way."
            yield Case(f"scan.{metric}: no regression", "inconclusive", said)
    if not shared:
        yield Case("scan: no regression", "inconclusive", "Nothing in it could be compared.")
    same = all(np.array_equal(base.tally.sums(metric), scan.tally.sums(metric)) for metric in shared)
    yield from (_regression(base, scan, metric, tolerance, same) for metric in shared)


def _regression(base: Scan, scan: Scan, metric: str, tolerance: float, same: bool) -> Case:
    found, name = contrast(base, scan, metric), f"scan.{metric}: no regression"
    change, unread = found.change, base.unread(metric) + scan.unread(metric)
    if found.doubt:
        return Case(name, "inconclusive", found.doubt, change)
    extent = f"It rests on {scope.extent(scan, metric)}."
    if same and not unread:
        return Case(name, "pass", f"Every episode counts just as in the baseline. {extent}", change)
    margin = tolerance * (1 if change.share else abs(found.before.estimate.value or 0))
    said = (
        f"It went from {found.before.value} to {found.after.value}, a change of {change}; "
        f"the tolerance is {change.number(margin)}. {extent}"
    )
    gain = _widened(found.gain, unread * found.scale)
    if gain.above(-margin) or gain.below(0):
        return Case(name, "pass" if gain.above(-margin) else "fail", said, change)
    decided = found.gain.above(-margin) or found.gain.below(0)
    return Case(name, "inconclusive", f"{said} {_OVERTURN if decided else _LONGER}", change)
