"""The result of a fix, its `summary.json`, and the rules that decide its status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from knowdo.analysis.arms import Arm
from knowdo.analysis.check.audits import regression_cases
from knowdo.analysis.check.result import TOLERANCE
from knowdo.analysis.compare import Prices, Side
from knowdo.analysis.differences import Difference, comparable_metrics, paired_metrics, unread_share
from knowdo.analysis.fix.halving import CandidateResult
from knowdo.core.results import Figure, Verdict
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.remedies import rule_check
from knowdo.remedies.base import CHOICES
from knowdo.runs.options import RemedySpec
from knowdo.runs.remedy_stats import failure_note, failure_shares, never_acted_note
from knowdo.runs.results import Findings, ProbeFindings
from knowdo.stats.gap import MAX_UNREAD

FORMAT = 1
BARE, RANDOM = "bare", "random agent"
RANDOM_CONTROL = "the same stack around a random agent"
"""These three are stored, as the names of runs' folders and as a key of `summary.json`."""
FixStatus = Literal["confirmed", "nothing_helped", "inconclusive"]

OUT_OF_BUDGET = "The call budget ran out before it was tried."
Conclusion = tuple[FixStatus, str]
CLEAR_LOSS, ANY_LOSS = 0.05, 0.1
"""For a metric that a fix must not harm: the largest loss allowed if it is significant, and if it is not."""


@dataclass(frozen=True)
class Confirmation:
    """The winner's results on cases that the search never saw. Every side is compared with the bare agent."""

    bare: Arm
    winner: Side
    cut: Figure | None
    """The relative reduction of the goal, for a goal in which less is better."""
    controls: Mapping[str, Side]
    credit: Difference
    """What the model adds: the winner, compared with the same remedies around a random agent."""
    regressed: Sequence[str]
    """The metrics in which `check` would fail the winner, with the bare agent as its baseline."""

    @property
    def goal(self) -> Difference:
        """The winner's difference in the metric that the search aimed at."""
        return self.winner.differences[0]


@dataclass(frozen=True)
class ProbeFix:
    """The result of the fix in one probe."""

    diagnosis: ProbeFindings
    status: FixStatus
    headline: str
    bare: Arm
    goal: str
    """The metric that the search aimed at."""
    entries: Sequence[CandidateResult] = ()
    winner: CandidateResult | None = None
    confirmation: Confirmation | None = None
    reports: Mapping[str, Findings] = field(default_factory=dict)
    """The runs that get a report of their own, by folder."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The probes of the same command that were not searched, each with the reason."""

    @property
    def specs(self) -> tuple[RemedySpec, ...]:
        """The winner's remedies, if it was confirmed."""
        return self.winner.candidate.specs if self.winner and self.status == "confirmed" else ()

    @property
    def enforces(self) -> bool:
        """Whether the guard is to enforce the rules."""
        return any(spec.name == rule_check.REMEDY.name for spec in self.specs)

    def more_summary(self) -> Json:
        """What `summary.json` has for this probe alone."""
        return {}


@dataclass(frozen=True)
class FixResult:
    """The result of a fix, with a target for each probe that was searched."""

    model: str
    targets: Mapping[str, ProbeFix]
    prices: Prices

    @property
    def left_out(self) -> dict[str, str]:
        """The probes that none of the user's remedies fits, each with the reason."""
        return {probe: why for target in self.targets.values() for probe, why in target.left_out.items()}

    def summary(self) -> Json:
        """The contents of `summary.json`."""
        statuses = {target.status for target in self.targets.values()}
        return {
            "format": FORMAT,
            "model": self.model,
            "status": next(s for s in ("confirmed", "inconclusive", "nothing_helped") if s in statuses),
            "remedies": [t.winner.title for t in self.targets.values() if t.specs and t.winner],
            "left_out": self.left_out,
            "probes": {name: self._target(target) for name, target in self.targets.items()},
        }

    def _target(self, target: ProbeFix) -> Json:
        verdict, confirmation = target.diagnosis.result.verdict, target.confirmation
        return {
            "status": target.status,
            "headline": target.headline,
            "diagnosis": {"status": verdict.status, "headline": verdict.headline},
            "goal": target.goal,
            "winner": target.winner and target.winner.title,
            "search": {**_cases(target.bare), "stacks": [self._entry(entry) for entry in target.entries]},
            "confirmation": confirmation
            and {
                **_cases(confirmation.bare),
                **confirmation.winner.summary(self.prices),
                "cut": confirmation.cut and confirmation.cut.summary(),
                "bare": Side(confirmation.bare, ()).summary(self.prices),
                "controls": {name: side.summary(self.prices) for name, side in confirmation.controls.items()},
                "credit": confirmation.credit.summary(),
            },
            **target.more_summary(),
            "runs": list(target.reports),
        }

    def _entry(self, entry: CandidateResult) -> Json:
        """A candidate's entry. The search's figures are not evidence, so they have no status."""
        played = (
            {"samples": len(entry.side.arm.units), **entry.side.summary(self.prices)} if entry.side else {}
        )
        for difference in played.get("differences", {}).values():
            del difference["status"]
        return {"stack": entry.title, "reason": entry.candidate.reason, "out": entry.out or None, **played}


def _cases(bare: Arm) -> Json:
    return {"seed": bare.plan["seed"], "items": bare.plan["items"], "samples": len(bare.units)}


def goal_of(bare: Arm) -> str:
    """The metric to improve: the probe's outcome, or, if that is nearly perfect, the one that is worst."""
    probe = PROBES[bare.probe]
    losses = {
        name: _loss(bare, name) for name in paired_metrics([bare]) if not probe.measures[name].is_diagnostic
    }
    worst = max(losses, key=losses.__getitem__, default=probe.outcome)
    return worst if losses.get(probe.outcome, 1) <= CLEAR_LOSS < losses.get(worst, 0) else probe.outcome


def _loss(bare: Arm, metric: str) -> float:
    """How far the metric's scores are from the best possible, as a share of their range."""
    best = PROBES[bare.probe].measures[metric].better == "higher"
    return fmean(
        abs(score.value - score.bounds[best]) / (score.bounds[1] - score.bounds[0] or 1)
        for _, score in bare.scores(metric)
        if score.value is not None
    )


def conclude_before_search(bare: Arm, diagnosis: Verdict) -> Conclusion | None:
    """The status and headline if a search would be pointless, or else None.

    Only a diagnosis that is clear can say that there is nothing to fix.
    """
    probe = PROBES[bare.probe]
    scores = bare.scores(probe.outcome)
    if (unread := unread_share(scores)) > MAX_UNREAD:
        advice = "audit --with legal-actions, or " if probe.kind in CHOICES else ""
        return "inconclusive", (
            f"Without a remedy, {unread:.0%} of the agent's replies could not be read, so no improvement "
            f"can be measured. The audit's report says why. Try {advice}a higher max_tokens."
        )
    if probe.outcome not in paired_metrics([bare]):
        return (
            "inconclusive",
            f"{probe.outcome} cannot be measured on these items. Add items so that both labels occur.",
        )
    aims = [
        name
        for name in paired_metrics([bare])
        if name == probe.outcome or not probe.measures[name].is_diagnostic
    ]
    if any(_loss(bare, name) for name in aims):
        return None
    reason = f"the agent made no error in {', '.join(aims)} over {len(bare.units)} samples"
    if diagnosis.status == "clear":
        return "nothing_helped", f"Nothing to fix: {reason}."
    if diagnosis.status == "finding":
        return (
            "nothing_helped",
            f"The audit found a fault, but no remedy can be tested against it, since {reason}.",
        )
    return "inconclusive", f"The audit is inconclusive, and no remedy can be tested, since {reason}."


def why_unreliable(side: Side) -> str:
    """Why a candidate cannot be evaluated, or "" if it can."""
    for found in (d for at, d in enumerate(side.differences) if at == 0 or d.measure.must_not_worsen):
        if found.gain.value is None or found.unread > MAX_UNREAD:
            return f"For {found.metric}: {found.doubt}"
    lost = ((name, share) for name, share in failure_shares(side.arm.units).items() if share > MAX_UNREAD)
    return next((failure_note(name, share) for name, share in lost), "")


def why_ruled_out(side: Side, least_own: float, final: bool = False) -> str:
    """Why a candidate is no fix whatever its gain, or "".

    The search has few samples, so only a significant loss counts until the `final` confirmation.
    """
    for kept in (d for d in side.differences if d.measure.must_not_worsen and not side.arm.idle):
        loss = -(kept.gain.value or 0)
        if (kept.gain.below(0) and loss > CLEAR_LOSS) or (final and loss > ANY_LOSS):
            return f"It lowered {kept.metric} from {kept.before.value} to {kept.after.value}."
    return why_idle_or_too_active(side.arm, least_own)


def why_idle_or_too_active(arm: Arm, least_own: float) -> str:
    """Why a candidate is no fix, if one of its remedies never acted or they decided too much. Or else ""."""
    if unused := arm.idle:
        return never_acted_note(unused)
    own_share = arm.own_share
    if own_share and (own_share.estimate.value or 0) < least_own:
        return (
            f"Only {own_share.value} of the decisions were the agent's own, which is less than --own asks "
            "for."
        )
    return ""


def regressions(bare: Arm, winner: Arm) -> list[str]:
    """The metrics in which `check` would fail the winner, with the bare agent as its baseline."""
    cases = regression_cases(bare, winner, TOLERANCE, len(comparable_metrics([bare, winner])))
    return [case.name.partition(":")[0] for case in cases if case.status == "fail"]


def conclude_without_winner(entries: Sequence[CandidateResult]) -> Conclusion:
    """The status and headline of a search that had no winner."""
    if unplayed := sum(entry.side is None for entry in entries):
        return (
            "inconclusive",
            f"No remedy that was tried helped, and the call budget ran out before {unplayed} more could be "
            "tried. Raise --max-calls, with a new --out.",
        )
    best = max(entries, key=lambda entry: entry.gain)
    if all(entry.side and why_unreliable(entry.side) for entry in entries):
        return "inconclusive", f"No remedy could be evaluated. {best.out}"
    if all(entry.side and not entry.side.arm.remedies for entry in entries):
        return "inconclusive", f"No remedy ever acted, so none was tested. {best.out}"
    if best.gain > 0 and best.out:
        return (
            "nothing_helped",
            f"Nothing helped: {best.title} did best in the search, but is ruled out. {best.out}",
        )
    return (
        "nothing_helped",
        "Nothing helped: no remedy did better in the search than the agent did without one.",
    )


def conclude_from_confirmation(name: str, confirmation: Confirmation, least_own: float) -> Conclusion:
    """The status and headline for a winner, from its confirmation."""
    goal = confirmation.goal
    if unsure := why_unreliable(confirmation.winner) or goal.doubt:
        return "inconclusive", f"{name} did best in the search, but could not be confirmed. {unsure}"
    if goal.status != "better" and not goal.gain.below(
        TOLERANCE * goal.measure.scale(confirmation.bare.records)
    ):
        return "inconclusive", (
            f"{name} did best in the search, but the fresh cases neither confirm its gain nor rule it out. "
            "Try more --samples."
        )
    if goal.status != "better":
        return (
            "nothing_helped",
            f"Nothing helped: {name} did best in the search, but showed no gain on fresh cases.",
        )
    harm = f"It is clearly worse in {', '.join(confirmation.regressed)}." if confirmation.regressed else ""
    if against := why_ruled_out(confirmation.winner, least_own, final=True) or harm:
        return "nothing_helped", f"Nothing helped: {name} improved {goal.metric}, but is ruled out. {against}"
    moved = (
        f"{'cut' if confirmation.cut else 'raised'} {goal.metric} from {goal.before.value} to "
        f"{goal.after.value}"
    )
    return "confirmed", f"{name} {moved}, on cases that the search never saw."
