"""What a search found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from knowdo.analysis.arms import Arm
from knowdo.analysis.compare import Side
from knowdo.analysis.differences import Difference
from knowdo.analysis.fix.race import Entry
from knowdo.analysis.prices import Prices
from knowdo.core.calls import Json
from knowdo.core.results import Figure
from knowdo.runs.findings import Findings, ProbeFindings
from knowdo.runs.stacks import Spec

FORMAT = 1
BARE, RANDOM = "bare", "random agent"
Status = Literal["confirmed", "nothing_helped", "inconclusive"]


@dataclass(frozen=True)
class Proof:
    """The winner on cases that the search never saw. Every side is set against the bare agent."""

    bare: Arm
    winner: Side
    cut: Figure | None
    """The share of the outcome that the winner took away, where less is better."""
    controls: Mapping[str, Side]
    credit: Difference
    """The winner against the same stack around a random agent: what is owed to the model."""
    regressed: Sequence[str]
    """The metrics in which `check` would fail the winner, with the bare agent for its baseline."""

    @property
    def goal(self) -> Difference:
        return self.winner.differences[0]


@dataclass(frozen=True)
class Target:
    """The search in one probe."""

    diagnosis: ProbeFindings
    status: Status
    headline: str
    bare: Arm
    goal: str
    """The metric that the search aimed at."""
    entries: Sequence[Entry] = ()
    winner: Entry | None = None
    proof: Proof | None = None
    reports: Mapping[str, Findings] = field(default_factory=dict)
    """The runs worth reading, by folder."""

    @property
    def specs(self) -> tuple[Spec, ...]:
        """Only what was confirmed."""
        return self.winner.candidate.specs if self.winner and self.status == "confirmed" else ()


@dataclass(frozen=True)
class Search:
    model: str
    targets: Mapping[str, Target]
    prices: Prices

    def summary(self) -> Json:
        statuses = {target.status for target in self.targets.values()}
        return {
            "format": FORMAT,
            "model": self.model,
            "status": next(s for s in ("confirmed", "inconclusive", "nothing_helped") if s in statuses),
            "remedies": [t.winner.title for t in self.targets.values() if t.specs and t.winner],
            "probes": {name: self._target(target) for name, target in self.targets.items()},
        }

    def _target(self, target: Target) -> Json:
        verdict, proof = target.diagnosis.result.verdict, target.proof
        return {
            "status": target.status,
            "headline": target.headline,
            "diagnosis": {"status": verdict.status, "headline": verdict.headline},
            "goal": target.goal,
            "winner": target.winner and target.winner.title,
            "search": {**_cases(target.bare), "stacks": [self._entry(entry) for entry in target.entries]},
            "confirmation": proof
            and {
                **_cases(proof.bare),
                **proof.winner.summary(self.prices),
                "cut": proof.cut and proof.cut.summary(),
                "bare": Side(proof.bare, ()).summary(self.prices),
                "controls": {name: side.summary(self.prices) for name, side in proof.controls.items()},
                "credit": proof.credit.summary(),
            },
            "runs": list(target.reports),
        }

    def _entry(self, entry: Entry) -> Json:
        """A figure of the search is no claim, so it has no status."""
        played = (
            {"samples": len(entry.side.arm.units), **entry.side.summary(self.prices)} if entry.side else {}
        )
        for difference in played.get("differences", {}).values():
            del difference["status"]
        return {"stack": entry.title, "reason": entry.candidate.reason, "out": entry.out or None, **played}


def _cases(bare: Arm) -> Json:
    return {"seed": bare.plan["seed"], "items": bare.plan["items"], "samples": len(bare.units)}
