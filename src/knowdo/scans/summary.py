"""A scan's `summary.json`."""

from dataclasses import asdict

from knowdo.core.agent import OUTCOMES
from knowdo.core.calls import Json
from knowdo.core.results import Estimate, Figure, tidy
from knowdo.runs.findings import SUMMARY_FORMAT
from knowdo.scans import scope
from knowdo.scans.breakdown import Breakdown
from knowdo.scans.costs import Cost
from knowdo.scans.metrics import KINDS, METRICS
from knowdo.scans.results import Scan
from knowdo.scans.verdict import verdict

_LOCATED = 100


def summary(scan: Scan) -> Json:
    ledger, said = scan.ledger, verdict(scan)
    cut = scan.tally.total("cut") + scan.tally.total("partial")
    outcomes = {"ok": ledger.counts["decisions"] - cut, "truncated": cut}
    judge = {"judge": {**asdict(ledger.judging), "usage": scan.usage}} if ledger.judging else {}
    own = {
        "verdict": {**asdict(said), "details": list(said.details)},
        "counts": ledger.counts,
        "scope": {
            "looked_for": [
                {key: getattr(one, key) for key in ("metric", "about", "checked", "of", "unit")}
                for one in scope.looked_for(scan)
            ],
            "not_looked_for": scope.not_looked_for(scan),
            "unread": {gap.name: tidy(gap.share) for gap in scan.gaps},
        },
        "metrics": {name: figure.summary() for name, figure in scan.metrics.items()},
        "denominators": {name: scan.tally.total(metric.bottom) for name, metric in METRICS.items()},
        "outcomes": dict.fromkeys(OUTCOMES, 0) | outcomes,
        "findings": [_kind(scan, cost) for cost in scan.costs],
        "policies": {
            name: {
                "decisions": one.decisions,
                "effective_size": tidy(one.value.size),
                "logged": _of(one.logged),
            }
            for name, one in scan.policies.items()
        },
        "drift": scan.drift and _breakdown(scan.drift),
        "by": {name: _breakdown(found) for name, found in scan.groups.items()},
        "formats": ledger.formats,
        "skipped": list(ledger.skipped[:_LOCATED]),
        **judge,
        "provenance": provenance(scan),
        "notes": list(ledger.notes),
    }
    complete = not ledger.judging or ledger.judging.finished
    return {"format": SUMMARY_FORMAT, "complete": complete, "probes": {"scan": own}}


def provenance(scan: Scan) -> str:
    judging = scan.ledger.judging
    others = ["needless, by a trained gate"] * bool(scan.ledger.gate)
    others += [f"judged_said_did, by the judge model {judging.model}"] if judging else []
    return f"Read from logs and checked by code{'; '.join(['', *others])}."


def _of(estimate: Estimate | None) -> Json | None:
    return Figure(estimate).summary() if estimate else None


def _kind(scan: Scan, cost: Cost) -> Json:
    link = cost.link
    return {
        "kind": cost.kind,
        "title": KINDS[cost.kind].title,
        "count": cost.findings,
        "lost": _of(cost.lost),
        "outcome": link and {"with": _of(link.flagged), "without": _of(link.others), "loss": _of(link.loss)},
        "examples": [
            {
                "file": one.file,
                "place": one.at,
                "episode": one.episode,
                "detail": one.detail,
                "quote": one.quote,
            }
            for one in scan.examples[cost.kind]
        ],
    }


def _breakdown(found: Breakdown) -> Json:
    return {
        "parts": [
            {"name": name, "decisions": count, "metrics": {m: _of(own[at]) for m, own in found.rates.items()}}
            for at, (name, count) in enumerate(zip(found.names, found.decisions, strict=True))
        ],
        "flagged": [
            {
                "metric": shift.metric,
                "parts": [found.names[at] for at in shift.parts],
                "within": _of(shift.within),
                "elsewhere": _of(shift.elsewhere),
            }
            for shift in found.shifts
        ],
    }
