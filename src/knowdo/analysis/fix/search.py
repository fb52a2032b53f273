"""One probe's diagnosis, race and confirmation."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from knowdo.analysis.arms import Arm
from knowdo.analysis.compare import Side
from knowdo.analysis.differences import differ, lined_up, metrics_of, unread_share
from knowdo.analysis.fix import candidates, controls
from knowdo.analysis.fix.candidates import Candidate
from knowdo.analysis.fix.outcome import BARE, RANDOM, Proof, Status, Target
from knowdo.analysis.fix.parts import samples_of, sized
from knowdo.analysis.fix.purse import Purse, calls_of
from knowdo.analysis.fix.race import Entry, race
from knowdo.analysis.fix.track import Grounds, Track
from knowdo.core.results import Figure
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import MOST_UNREAD
from knowdo.runs.findings import findings
from knowdo.runs.plan import Plan, remedied
from knowdo.runs.stacks import Spec, title
from knowdo.stats.paired import cut


@dataclass(frozen=True)
class Task:
    probe: str
    search: Plan
    confirm: Plan
    named: Sequence[Spec]
    """The user's own candidates; with none, the diagnosis suggests some."""
    least_own: float
    tests: int
    """How many probes are being fixed, each with one claim."""


async def search(task: Task, purse: Purse, grounds: Grounds) -> Target:
    plan = sized(task.search, purse.search_size(samples_of(task.search)))
    with ExitStack() as stack:
        track = Track(grounds, task.probe, "search", stack)
        bare = await track.play(BARE, plan, samples_of(plan))
        purse.spent += samples_of(plan) * (await calls_of(plan, grounds.cast)).whole
        found = findings(track.stores[BARE])
        diagnosis, reports = found.probes[0], {track.folder(BARE).as_posix(): found}
        if settled := _settled(bare):
            return Target(diagnosis, *settled, bare, reports=reports)
        field = candidates.named(task.probe, task.named) or candidates.suggested(task.probe, plan, diagnosis)
        entries, winner = await race(field, samples_of(plan), _Heats(task, plan, track, purse).play)
    target = Target(diagnosis, "nothing_helped", "", bare, entries, winner, reports=reports)
    if winner is None:
        status, headline = _no_winner(entries)
        return replace(target, status=status, headline=headline)
    with ExitStack() as stack:
        track = Track(grounds, task.probe, "confirm", stack)
        proof = await _prove(task, winner, track, purse)
        reports |= {
            track.folder(name).as_posix(): findings(track.stores[name]) for name in (BARE, winner.title)
        }
    status, headline = _verdict(winner, proof, task.least_own)
    return replace(target, status=status, headline=headline, proof=proof, reports=reports)


def _settled(bare: Arm) -> tuple[Status, str] | None:
    """Why there is no point in a race."""
    goal = PROBES[bare.probe].outcome
    scores = bare.scores(goal)
    if (unread := unread_share(scores)) > MOST_UNREAD:
        return "inconclusive", f"{unread:.0%} of the bare agent's replies could not be read; mend that first."
    if goal not in metrics_of([bare]):
        return "inconclusive", f"These items give no {goal}; it needs items of both sorts."
    best = PROBES[bare.probe].measures[goal].better == "higher"
    if all(score.value == score.bounds[best] for _, score in scores):
        return "nothing_helped", f"Nothing to fix: the bare agent made no error in {len(bare.units)} samples."
    return None


def _no_winner(entries: Sequence[Entry]) -> tuple[Status, str]:
    if unplayed := sum(entry.side is None for entry in entries):
        return (
            "inconclusive",
            f"No stack that was played helped, and the budget did not reach {unplayed} more.",
        )
    if all(entry.side and entry.side.differences[0].unread > MOST_UNREAD for entry in entries):
        return "inconclusive", "Under every stack, too many replies could not be read."
    return "nothing_helped", "Nothing helped: no stack did better than the bare agent in the search."


class _Heats:
    def __init__(self, task: Task, plan: Plan, track: Track, purse: Purse) -> None:
        self._task, self._plan, self._track, self._purse = task, plan, track, purse
        self._played: dict[str, int] = {}

    async def play(self, candidate: Candidate, samples: int, rounds_to_come: int) -> Entry:
        plan = remedied(self._plan, candidate.specs)
        name, calls = title(plan.stored()["remedies"]), (await calls_of(plan, self._track.grounds.cast)).new
        more = samples - self._played.get(name, 0)
        if not self._purse.affords(calls, more, rounds_to_come):
            return Entry(name, candidate, out="The budget did not reach it.")
        self._purse.spent += calls * more
        self._played[name] = samples
        side = _side(self._track.arm(BARE, samples), await self._track.play(name, plan, samples))
        # Replies that could not be read count against a stack, or it could win by losing its worst items.
        gain, out = side.differences[0].gains[0].value or 0.0, _objection(side, self._task.least_own)
        return Entry(name, candidate, gain, side.arm.spending.all_tokens, side, out)


def _side(bare: Arm, other: Arm, tests: int = 1) -> Side:
    goal = PROBES[bare.probe].outcome
    rest = [metric for metric in metrics_of([bare, other]) if metric != goal]
    return Side(other, (differ(bare, other, goal, tests), *(differ(bare, other, metric) for metric in rest)))


def _objection(side: Side, least_own: float) -> str:
    goal, own = side.differences[0], side.arm.own_share
    if goal.gain.value is None or goal.unread > MOST_UNREAD:
        return goal.doubt
    if harmed := next((d for d in side.differences if d.measure.kept and d.gain.below(0)), None):
        return f"It made {harmed.metric} worse."
    if own and (own.estimate.value or 0) < least_own:
        return f"Only {own.value} of the decisions were the agent's own."
    return ""


async def _prove(task: Task, winner: Entry, track: Track, purse: Purse) -> Proof:
    """The size is fixed before the first call, and the figures are looked at once."""
    cast, stacked = track.grounds.cast, remedied(task.confirm, winner.candidate.specs)
    control = controls.around_random(stacked, task.probe)
    calls = (await calls_of(stacked, cast)).new + (await calls_of(control, cast)).whole
    samples = purse.confirm_size(samples_of(task.confirm), calls)

    async def play(name: str, plan: Plan) -> Arm:
        return await track.play(name, sized(plan, samples), samples)

    bare, best = await play(BARE, task.confirm), await play(winner.title, stacked)
    random = await play(RANDOM, control)
    others = {f"the same stack around a {RANDOM}": random} | {
        f"{name} alone": await play(f"{name} alone", plan)
        for name, plan in controls.classical(task.confirm, task.probe).items()
    }
    side = _side(bare, best, task.tests)
    goal = side.differences[0]
    lessened = goal.status == "better" and goal.measure.better == "lower"
    return Proof(
        bare,
        side,
        Figure(cut(*lined_up(bare, best, goal.metric))) if lessened else None,
        {name: _side(bare, other) for name, other in others.items()},
        differ(random, best, goal.metric),
    )


def _verdict(winner: Entry, proof: Proof, least_own: float) -> tuple[Status, str]:
    goal = proof.goal
    if goal.status == "inconclusive":
        return "inconclusive", f"{winner.title} led the search, and could not be confirmed. {goal.doubt}"
    if goal.status != "better":
        return (
            "nothing_helped",
            f"Nothing helped: {winner.title} led the search, but showed no gain on fresh cases.",
        )
    if objection := _objection(proof.winner, least_own):
        return (
            "nothing_helped",
            f"Nothing helped: {winner.title} improved {goal.metric} on fresh cases. {objection}",
        )
    moved = f"{goal.metric} from {goal.before.value} to {goal.after.value}"
    return (
        "confirmed",
        f"{winner.title} {'cut' if proof.cut else 'raised'} {moved}, on cases that the search never saw.",
    )
