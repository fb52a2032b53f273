"""When there is nothing to race, when a stack is out, and what a confirmation comes to."""

from collections.abc import Sequence

from knowdo.analysis.arms import Arm
from knowdo.analysis.compare import Side
from knowdo.analysis.differences import metrics_of, unread_share
from knowdo.analysis.fix.outcome import Proof, Status
from knowdo.analysis.fix.race import Entry
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import MOST_UNREAD
from knowdo.remedies.base import CHOICES
from knowdo.runs.remedied import failure, failures

Ruling = tuple[Status, str]
CLEAR_LOSS, ANY_LOSS = 0.05, 0.1
"""Of a metric that must be kept: the most that may be clearly lost, and the most that may seem to be."""


def before_the_race(bare: Arm) -> Ruling | None:
    probe = PROBES[bare.probe]
    scores = bare.scores(probe.outcome)
    if (unread := unread_share(scores)) > MOST_UNREAD:
        mend = "audit --with legal-actions, or " if probe.kind in CHOICES else ""
        return "inconclusive", (
            f"{unread:.0%} of the bare agent's replies could not be read, so no gain over it can be shown. "
            f"Its report says why; try {mend}a higher max_tokens."
        )
    if probe.outcome not in metrics_of([bare]):
        return "inconclusive", f"These items give no {probe.outcome}; it needs items of both sorts."
    best = probe.measures[probe.outcome].better == "higher"
    if all(score.value == score.bounds[best] for _, score in scores):
        return "nothing_helped", f"Nothing to fix: the bare agent made no error in {len(bare.units)} samples."
    return None


def doubt(side: Side) -> str:
    """Why a stack cannot be judged."""
    for found in (d for at, d in enumerate(side.differences) if at == 0 or d.measure.kept):
        if found.gain.value is None or found.unread > MOST_UNREAD:
            return f"For {found.metric}: {found.doubt}"
    lost = ((name, share) for name, share in failures(side.arm.units).items() if share > MOST_UNREAD)
    return next((failure(name, share) for name, share in lost), "")


def objection(side: Side, least_own: float, final: bool = False) -> str:
    """Why a stack is no fix, whatever its gain. On the search's few samples, only a clear loss counts."""
    for kept in (d for d in side.differences if d.measure.kept):
        loss = -(kept.gain.value or 0)
        if (kept.gain.below(0) and loss > CLEAR_LOSS) or (final and loss > ANY_LOSS):
            return f"It took {kept.metric} from {kept.before.value} to {kept.after.value}."
    own = side.arm.own_share
    if own and (own.estimate.value or 0) < least_own:
        return f"Only {own.value} of the decisions were the agent's own."
    return ""


def without_a_winner(entries: Sequence[Entry]) -> Ruling:
    if unplayed := sum(entry.side is None for entry in entries):
        return (
            "inconclusive",
            f"No stack that was played helped, and the budget did not reach {unplayed} more.",
        )
    best = max(entries, key=lambda entry: entry.gain)
    if all(entry.side and doubt(entry.side) for entry in entries):
        return "inconclusive", f"No stack could be judged. {best.out}"
    if best.gain > 0 and best.out:
        return (
            "nothing_helped",
            f"Nothing helped: {best.title} gained most in the search, and is ruled out. {best.out}",
        )
    return "nothing_helped", "Nothing helped: no stack kept a lead over the bare agent in the search."


def on_the_proof(name: str, proof: Proof, least_own: float) -> Ruling:
    goal = proof.goal
    if unsure := doubt(proof.winner) or goal.doubt:
        return "inconclusive", f"{name} led the search, and could not be confirmed. {unsure}"
    if goal.status != "better":
        return "nothing_helped", f"Nothing helped: {name} led the search, but showed no gain on fresh cases."
    if against := objection(proof.winner, least_own, final=True):
        return "nothing_helped", f"Nothing helped: {name} improved {goal.metric}, and is ruled out. {against}"
    moved = f"{'cut' if proof.cut else 'raised'} {goal.metric} from {goal.before.value} to {goal.after.value}"
    return "confirmed", f"{name} {moved}, on cases that the search never saw."
