"""Which rules and kinds of finding go with failed episodes, the largest first."""

from dataclasses import dataclass, replace

import numpy as np

from knowdo.core.results import Estimate
from knowdo.scans.metrics import KINDS, Numbers, Tally
from knowdo.scans.reliability import failed_entries
from knowdo.scans.results import Scan, failure_rate, outcome_link, scaled
from knowdo.stats.intervals import TAIL


@dataclass(frozen=True)
class FailureLink:
    """Failure in the episodes that have a finding, and in others."""

    episodes: int
    """How many have both the finding and an outcome."""
    failed: int
    with_it: Estimate
    without_it: Estimate
    """Among the episodes in which it could have occurred, and did not."""
    against_all: bool
    """There are no such episodes, so `without_it` is over all the others."""
    extra: Estimate
    """How many more failed than at the rate of `without_it`. It is corrected for multiple comparisons."""


@dataclass(frozen=True)
class FindingGroup:
    """The violations of one rule, or the findings of any other one kind."""

    kind: str
    rule: str
    findings: int
    link: FailureLink | None


def finding_groups(scan: Scan) -> list[FindingGroup]:
    """The groups with the most extra failures first. Without outcomes, they are ordered by likely cost."""
    counted = []
    for cost in scan.costs:
        if cost.kind != "violation":
            counted.append((cost.kind, "", cost.findings, cost.kind, KINDS[cost.kind].opportunities))
            continue
        rules = sorted(enumerate(rule.record for rule in scan.rules), key=lambda one: -one[1].violations)
        counted += [
            (cost.kind, rule.id, rule.violations, f"violated {at}", f"decided {at}")
            for at, rule in rules
            if rule.violations
        ]
    succeeded = (scan.tally.counter("scored") > 0) & ~failed_entries(scan.tally)
    tally = replace(scan.tally, counters={**scan.tally.counters, "outcome": succeeded.astype(float)})
    groups = [
        FindingGroup(kind, rule, count, _link(tally, counter, opportunities, TAIL / len(counted)))
        for kind, rule, count, counter, opportunities in counted
    ]
    return sorted(groups, key=_rank)


def _link(tally: Tally, counter: str, opportunities: str, tail: float) -> FailureLink | None:
    flagged = (tally.counter(counter) > 0) & (tally.counter("scored") > 0)
    if not flagged.any() or not (link := outcome_link(counter, opportunities, tally, tail)):
        return None
    if link.others.value is None and opportunities != "scored":
        wider = _link(tally, counter, "scored", tail)
        return wider and replace(wider, against_all=True)
    failed = np.count_nonzero(flagged & failed_entries(tally) & (tally.counter(opportunities) > 0))
    extra = Estimate() if link.loss.value is None else scaled(link.loss, link.affected)
    rates = failure_rate(link.flagged), failure_rate(link.others)
    return FailureLink(link.affected, int(failed), *rates, False, extra)


def _rank(group: FindingGroup) -> tuple[int, float]:
    if not group.link:
        return 2, 0
    extra = group.link.extra.value
    return (1, -group.link.failed) if extra is None else (0, -extra)


def flagged_entries(scan: Scan) -> Numbers:
    """For each entry of the tally, whether it has a finding."""
    flagged = np.zeros(len(scan.tally.units), bool)
    for kind in scan.counts:
        flagged |= scan.tally.counter(kind) > 0
    return flagged


def failed_with_finding(scan: Scan) -> int:
    """How many of the failed episodes have a finding."""
    return int(np.count_nonzero(flagged_entries(scan) & failed_entries(scan.tally)))
