"""One probe's diagnosis, race and confirmation."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from knowdo.analysis.arms import Arm
from knowdo.analysis.check.regressions import TOLERANCE, between
from knowdo.analysis.compare import Side
from knowdo.analysis.differences import compared, differ, lined_up, metrics_of
from knowdo.analysis.fix import candidates, controls, rulings
from knowdo.analysis.fix.candidates import Candidate
from knowdo.analysis.fix.outcome import BARE, RANDOM, Proof, Target
from knowdo.analysis.fix.parts import samples_of, sized
from knowdo.analysis.fix.purse import Purse, allowing_for, calls_of
from knowdo.analysis.fix.race import Entry, race
from knowdo.analysis.fix.track import Grounds, Track
from knowdo.core.results import Figure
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
        goal = rulings.goal_of(bare)
        if settled := rulings.before_the_race(bare, diagnosis.result.verdict):
            return Target(diagnosis, *settled, bare, goal, reports=reports)
        field = candidates.named(task.probe, task.named) or candidates.suggested(task.probe, plan, diagnosis)
        entries, winner = await race(field, samples_of(plan), _Heats(task, goal, plan, track, purse).play)
    target = Target(diagnosis, "nothing_helped", "", bare, goal, entries, winner, reports=reports)
    if winner is None:
        status, headline = rulings.without_a_winner(entries)
        return replace(target, status=status, headline=headline)
    with ExitStack() as stack:
        track = Track(grounds, task.probe, "confirm", stack)
        proof = await _prove(task, goal, winner, track, purse)
        reports |= {
            track.folder(name).as_posix(): findings(track.stores[name]) for name in (BARE, winner.title)
        }
    status, headline = rulings.on_the_proof(winner.title, proof, task.least_own)
    return replace(target, status=status, headline=headline, proof=proof, reports=reports)


class _Heats:
    def __init__(self, task: Task, goal: str, plan: Plan, track: Track, purse: Purse) -> None:
        self._task, self._plan, self._track, self._purse = task, plan, track, purse
        self._goal = goal
        self._played: dict[str, Arm] = {}

    async def play(self, candidate: Candidate, samples: int, rounds_to_come: int) -> Entry:
        plan = remedied(self._plan, candidate.specs)
        name, calls = title(plan.stored()["remedies"]), (await calls_of(plan, self._track.grounds.cast)).new
        earlier = self._played.get(name)
        calls, more = allowing_for(calls, earlier), samples - (len(earlier.units) if earlier else 0)
        if not self._purse.affords(calls, more, rounds_to_come):
            return Entry(name, candidate, out="The budget did not reach it.")
        self._played[name] = played = await self._track.play(name, plan, samples)
        self._purse.spent += allowing_for(calls, played) * more
        side = _side(self._track.arm(BARE, samples), played, self._goal)
        # Replies that could not be read count against a stack, or it could win by losing its worst items.
        gain, out = (
            side.differences[0].gains[0].value or 0.0,
            rulings.doubt(side) or rulings.objection(side, self._task.least_own),
        )
        return Entry(name, candidate, gain, side.arm.spending.all_tokens, side, out)


def _side(bare: Arm, other: Arm, goal: str, tests: int = 1) -> Side:
    rest = [metric for metric in metrics_of([bare, other]) if metric != goal]
    return Side(other, (differ(bare, other, goal, tests), *(differ(bare, other, metric) for metric in rest)))


async def _prove(task: Task, aim: str, winner: Entry, track: Track, purse: Purse) -> Proof:
    """The size is fixed before the first call, and the figures are looked at once."""
    cast, stacked = track.grounds.cast, remedied(task.confirm, winner.candidate.specs)
    control = controls.around_random(stacked, task.probe)
    calls = allowing_for((await calls_of(stacked, cast)).new, winner.side.arm if winner.side else None)
    calls += (await calls_of(control, cast)).whole
    samples = purse.confirm_size(samples_of(task.confirm), calls)

    async def play(name: str, plan: Plan) -> Arm:
        return await track.play(name, sized(plan, samples), samples)

    bare, best = await play(BARE, task.confirm), await play(winner.title, stacked)
    random = await play(RANDOM, control)
    others = {f"the same stack around a {RANDOM}": random} | {
        f"{name} alone": await play(f"{name} alone", plan)
        for name, plan in controls.classical(task.confirm, task.probe).items()
    }
    side = _side(bare, best, aim, task.tests)
    checks = between(bare, best, TOLERANCE, len(compared([bare, best])))
    goal = side.differences[0]
    lessened = goal.status == "better" and goal.measure.better == "lower"
    return Proof(
        bare,
        side,
        Figure(cut(*lined_up(bare, best, goal.metric))) if lessened else None,
        {name: _side(bare, other, aim) for name, other in others.items()},
        differ(random, best, goal.metric),
        [case.name.partition(":")[0] for case in checks if case.status == "fail"],
    )
