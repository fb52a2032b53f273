"""A scan's `summary.json`."""

from knowdo.core.agent import OUTCOMES
from knowdo.core.results import Estimate, Figure, round_noise
from knowdo.core.types import Json
from knowdo.runs.results import SUMMARY_FORMAT
from knowdo.scans.breakdown import Breakdown
from knowdo.scans.failures import FindingGroup, failed_with_finding, finding_groups
from knowdo.scans.metrics import KINDS, METRICS
from knowdo.scans.reliability import Tasks
from knowdo.scans.results import FaultCost, OutcomeLink, RuleResult, Scan
from knowdo.scans.scope import looked_for, not_looked_for
from knowdo.scans.store import encode_judging
from knowdo.scans.verdict import provenance, verdict

_MOST_SKIPS_IN_SUMMARY = 100


def summary(scan: Scan) -> Json:
    """The contents of the scan's `summary.json`."""
    record, conclusion = scan.record, verdict(scan)
    cut = scan.tally.total("cut") + scan.tally.total("partial")
    outcomes = {"ok": record.counts["decisions"] - cut, "truncated": cut}
    judge = {"judge": {**encode_judging(record.judging), "usage": scan.usage}} if record.judging else {}
    body = {
        "verdict": {
            "status": conclusion.status,
            "headline": conclusion.headline,
            "details": list(conclusion.details),
        },
        "counts": record.counts,
        **({"records": record.accounts} if record.accounts else {}),
        "scope": {
            "looked_for": [
                {
                    "metric": one.metric,
                    "about": one.about,
                    "checked": one.checked,
                    "of": one.of,
                    "unit": one.unit,
                }
                for one in looked_for(scan)
            ],
            "not_looked_for": not_looked_for(scan),
            "unread": {gap.name: round_noise(gap.share) for gap in scan.gaps},
        },
        "metrics": {name: figure.summary() for name, figure in scan.metrics.items()},
        "denominators": {name: scan.tally.total(metric.denominator) for name, metric in METRICS.items()},
        "outcomes": dict.fromkeys(OUTCOMES, 0) | outcomes,
        "failures": _failures_summary(scan),
        "tasks": _tasks_summary(scan.reliability.tasks if scan.reliability else None),
        "findings": [_cost_summary(scan, cost) for cost in scan.costs],
        "rules": {
            rule.id: {"applied": rule.applied, "violations": rule.violations, "unknown": rule.unknown}
            for rule in (record.rules.rules if record.rules else ())
        },
        "rule_details": {rule.record.id: _rule_summary(rule) for rule in scan.rules},
        "policies": {
            name: {
                "decisions": one.decisions,
                "effective_size": round_noise(one.value.size),
                "logged": _estimate_summary(one.logged),
            }
            for name, one in scan.policies.items()
        },
        "drift": scan.drift and _breakdown_summary(scan.drift),
        "by": {name: _breakdown_summary(found) for name, found in scan.groups.items()},
        "formats": record.formats,
        "skipped": list(record.skipped[:_MOST_SKIPS_IN_SUMMARY]),
        **judge,
        "provenance": provenance(scan),
        "notes": list(record.notes),
    }
    complete = not record.judging or record.judging.finished
    return {"format": SUMMARY_FORMAT, "complete": complete, "probes": {"scan": body}}


def _estimate_summary(estimate: Estimate | None) -> Json | None:
    return Figure(estimate).summary() if estimate else None


def _failures_summary(scan: Scan) -> Json | None:
    if not scan.reliability:
        return None
    return {
        "episodes": scan.reliability.episodes,
        "failed": scan.reliability.failed,
        "rate": _estimate_summary(scan.reliability.rate),
        "with_finding": failed_with_finding(scan),
        "by_finding": [found for group in finding_groups(scan) if (found := _group_summary(group))],
    }


def _group_summary(group: FindingGroup) -> Json | None:
    if not group.link:
        return None
    return {
        "name": group.rule or group.kind,
        "is_rule": bool(group.rule),
        "episodes": group.link.episodes,
        "failed": group.link.failed,
        "with": _estimate_summary(group.link.with_it),
        "without": _estimate_summary(group.link.without_it),
        "extra_failures": _estimate_summary(group.link.extra),
    }


def _tasks_summary(tasks: Tasks | None) -> Json | None:
    if not tasks:
        return None
    return {
        "repeated": tasks.repeated,
        "always_fail": tasks.always_fail,
        "flaky": tasks.flaky,
        "always_pass": tasks.always_pass,
        "pass_k": {str(k): _estimate_summary(chance) for k, chance in tasks.pass_k.items()},
        "failing": [{"task": one.name, "trials": one.trials, "failed": one.failed} for one in tasks.failing],
    }


def _cost_summary(scan: Scan, cost: FaultCost) -> Json:
    return {
        "kind": cost.kind,
        "title": KINDS[cost.kind].title,
        "count": cost.findings,
        "lost": _estimate_summary(cost.lost),
        "outcome": cost.link and _link_summary(cost.link),
        "examples": [one.summary() for one in scan.examples[cost.kind]],
    }


def _link_summary(link: OutcomeLink) -> Json:
    return {
        "with": _estimate_summary(link.flagged),
        "without": _estimate_summary(link.others),
        "loss": _estimate_summary(link.loss),
        "failure_ratio": _estimate_summary(link.failure_ratio),
    }


def _rule_summary(rule: RuleResult) -> Json:
    return {
        "text": rule.record.text,
        "unknown": rule.record.unknowns,
        "absent_tools": rule.record.absent,
        "unknown_names": [*rule.record.unknown_names],
        "outcome": rule.link and _link_summary(rule.link),
        "examples": [one.summary() for one in rule.examples],
        "unknown_examples": [one.summary() for one in rule.unknowns],
    }


def _breakdown_summary(found: Breakdown) -> Json:
    return {
        "parts": [
            {
                "name": name,
                "decisions": count,
                "metrics": {m: _estimate_summary(rates[at]) for m, rates in found.rates.items()},
            }
            for at, (name, count) in enumerate(zip(found.names, found.decisions, strict=True))
        ],
        "flagged": [
            {
                "metric": shift.metric,
                "parts": [found.names[at] for at in shift.parts],
                "within": _estimate_summary(shift.within),
                "elsewhere": _estimate_summary(shift.elsewhere),
            }
            for shift in found.shifts
        ],
    }
