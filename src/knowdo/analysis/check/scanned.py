"""The checks of a scan."""

from collections.abc import Iterator, Sequence

import numpy as np

from knowdo.analysis.check.cases import Case
from knowdo.analysis.check.thresholds import Requirement
from knowdo.analysis.scans import comparable, contrast
from knowdo.core.errors import unknown
from knowdo.core.results import Estimate
from knowdo.scans.metrics import METRICS
from knowdo.scans.results import Scan

_KEPT = ("success", "reward", "said_did", "false_success", "waste", "needless", "locked")
_OVERTURN = "The records that were skipped might overturn that."
_LONGER = "A longer log would decide."


def cases(scan: Scan, requirements: Sequence[str], baseline: Scan | None, tolerance: float) -> Iterator[Case]:
    yield from (_required(scan, Requirement.read(text)) for text in requirements)
    if baseline:
        yield from _regressions(baseline, scan, tolerance)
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
    status, said = limit.judge(figure.estimate), f"It is {figure}, n = {figure.estimate.n}."
    if status == "inconclusive":
        return Case(rule.text, status, f"{said} {_LONGER}", figure)
    low, high = scan.tally.bounds(METRICS[rule.metric].top if rule.metric in METRICS else "reward")
    if limit.judge(_widened(figure.estimate, scan.unread * (high - low))) != status:
        return Case(rule.text, "inconclusive", f"{said} {_OVERTURN}", figure)
    return Case(rule.text, status, said, figure)


def _widened(found: Estimate, slack: float) -> Estimate:
    assert found.low is not None and found.high is not None
    return Estimate(found.value, found.low - slack, found.high + slack, found.n)


def _regressions(base: Scan, scan: Scan, tolerance: float) -> Iterator[Case]:
    shared = [metric for metric in comparable([base, scan]) if metric in _KEPT]
    # With no errors there is no false claim to be made; any other metric that is gone could hide a fall.
    for metric in (m for m in _KEPT if m not in (*shared, "false_success") and base.tally.has(m)):
        yield Case(
            f"scan.{metric}: no regression",
            "inconclusive",
            "This scan does not measure it as the baseline does.",
        )
    if not shared:
        yield Case("scan: no regression", "inconclusive", "Nothing in it could be compared.")
    same = (
        not base.unread
        and not scan.unread
        and all(np.array_equal(base.tally.sums(m), scan.tally.sums(m)) for m in shared)
    )
    for metric in shared:
        found, name = contrast(base, scan, metric), f"scan.{metric}: no regression"
        margin, change = tolerance * found.scale, found.change
        said = (
            f"It went from {found.before.value} to {found.after.value}, a change of {change}; "
            f"the tolerance is {change.number(margin)}."
        )
        gain = _widened(found.gain, (base.unread + scan.unread) * found.scale)
        if found.doubt:
            yield Case(name, "inconclusive", found.doubt, change)
        elif same:
            yield Case(name, "pass", "Every episode counts just as in the baseline.", change)
        elif gain.above(-margin) or gain.below(0):
            yield Case(name, "pass" if gain.above(-margin) else "fail", said, change)
        else:
            decided = found.gain.above(-margin) or found.gain.below(0)
            yield Case(name, "inconclusive", f"{said} {_OVERTURN if decided else _LONGER}", change)
