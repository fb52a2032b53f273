"""Checks a scan rule by rule. A requirement is about a rule's counts, as `summary.json` has them."""

import math
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from knowdo.analysis.check.requirements import is_asked_about
from knowdo.analysis.check.result import CheckCase, RuleFault
from knowdo.core.errors import InputError, unknown_name
from knowdo.core.results import Estimate
from knowdo.runs.stopping import CheckStatus, Requirement
from knowdo.scans.results import Scan
from knowdo.scans.scope import count_of, why_rules_unsure
from knowdo.stats.intervals import SHARE, TAIL, clustered_ratio, independent_difference

_COUNTS = ("applied", "violations", "unknown")
_SIGNS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}


def check_count(scan: Scan, required: Requirement, rule: str) -> CheckCase:
    """Check a count of one rule, or with no `rule` of all. It must hold whatever the log does not show."""
    name, metric, limit = required.text, required.metric, float(required.number)
    if metric not in _COUNTS:
        raise unknown_name("count of a rule", metric, _COUNTS)
    if rule and (required.percent or not limit.is_integer()):
        raise InputError(f"{name} is about a number of calls. Write a whole number, such as 0.")
    records = [one.record for one in scan.rules if rule in (one.record.id, "")]
    count, applied, unknown = (
        sum(getattr(r, key) for r in records) for key in (metric, "applied", "unknown")
    )
    is_blind = any(record.is_misnamed for record in records) or not scan.tally.has("violations")
    is_partial = bool(scan.why_unusable or scan.unread("violations") or scan.tally.total("partial"))
    most = math.inf if is_blind or is_partial else count + unknown * (metric == "violations")
    holds = _SIGNS["<=" if limit == 0 and required.sign == "<" else required.sign]
    message = f"It is {count:,}, in {count_of(applied, 'check')} that applied."
    if holds(count, limit) == holds(most, limit):
        return CheckCase(name, "pass" if holds(count, limit) else "fail", message)
    unread = ["A part of the log could not be read."] * is_partial
    return CheckCase(name, "inconclusive", " ".join([message, *why_rules_unsure(scan), *unread]))


def _extent(scan: Scan, at: int) -> str:
    """How many episodes broke the rule with this index, in words."""
    broken, episodes = scan.tally.total(f"violated {at}"), scan.tally.total("ruled")
    return f"{broken:,} of {count_of(episodes, 'episode')}"


def _rise(base: Scan, scan: Scan, at: int, comparisons: int) -> Estimate:
    def rate(one: Scan) -> Estimate:
        broken, seen = (
            np.bincount(one.tally.units, one.tally.counter(name)).astype(float)
            for name in (f"violated {at}", "ruled")
        )
        return clustered_ratio(broken, seen, SHARE, TAIL / comparisons)

    return independent_difference(rate(base), rate(scan))


def regression_cases(base: Scan, scan: Scan, tolerance: float) -> Iterator[CheckCase]:
    """One case for each rule of two scans with the same rules. It passes unless a rise is shown."""
    for at, rule in enumerate(one.record for one in scan.rules):
        rise, message = (
            _rise(base, scan, at, 1),
            f"violations went from {_extent(base, at)} to {_extent(scan, at)}.",
        )
        status: CheckStatus = "pass"
        if rise.above(0) and not rise.below(tolerance):
            is_clear = _rise(base, scan, at, len(scan.rules)).above(0) and not base.rules[at].record.unknown
            status = "fail" if is_clear else "inconclusive"
            message += " That is clearly worse." if is_clear else " That looks worse, but is not certain."
        elif not rise.below(tolerance):
            message += " No loss is shown, though one is not ruled out."
        if rule.is_misnamed or (rule.unknown and rule.unknown == rule.applied):
            status = "fail" if status == "fail" else "inconclusive"
            message += " The rule could not be checked on this log."
        yield CheckCase(
            f"scan.{rule.id}: no regression", status, message, rule=rule.id, group="scan.*: no regression"
        )


def faults(scan: Scan, base: Scan | None, unmet: Sequence[CheckCase]) -> list[RuleFault]:
    """The rules that are broken more often than in the baseline, or under an unmet requirement."""
    found: list[tuple[tuple[bool, float], RuleFault]] = []
    for at, rule in enumerate(scan.rules):
        record, rise = rule.record, (_rise(base, scan, at, 1).value or 0) if base else 0
        if rule.examples and (rise > 0 or is_asked_about(record.id, "violations", unmet, "scan")):
            first, before = rule.examples[0], _extent(base, at) if base and rise > 0 else ""
            example = f"In {Path(first.file).name}, {first.at}: {first.quote}"
            fault = RuleFault(record.id, record.text, "violations", before, _extent(scan, at), example)
            found.append(((not before, -rise if before else -record.violations), fault))
    return [fault for _, fault in sorted(found, key=lambda one: one[0])]
