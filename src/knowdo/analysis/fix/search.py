"""The search for a fix: each probe's diagnosis, successive halving and confirmation."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from knowdo.analysis.arms import Arm
from knowdo.analysis.check import TOLERANCE, between
from knowdo.analysis.compare import Side
from knowdo.analysis.differences import compared, differ, lined_up, metrics_of
from knowdo.analysis.fix import candidates, controls
from knowdo.analysis.fix import outcome as rulings
from knowdo.analysis.fix.candidates import Candidate
from knowdo.analysis.fix.halving import (
    FEWEST,
    Entry,
    SearchBudget,
    SearchContext,
    Track,
    allowing_for,
    calls_of,
    race,
    samples_of,
    sized,
    split,
)
from knowdo.analysis.fix.outcome import BARE, RANDOM, RANDOM_CONTROL, Proof, Target
from knowdo.core.errors import InputError
from knowdo.core.results import Figure
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.remedies.base import CHOICES
from knowdo.remedies.registry import REMEDIES
from knowdo.runs.model_pool import ModelPool
from knowdo.runs.options import Options, RemedySpec, title
from knowdo.runs.plan import Plan, fitting, with_remedies
from knowdo.runs.results import findings
from knowdo.stats.paired import cut


@dataclass(frozen=True)
class SearchTask:
    probe: str
    search: Plan
    confirm: Plan
    named: Sequence[RemedySpec]
    """The user's own candidates; with none, the diagnosis suggests some."""
    least_own: float
    tests: int
    """How many probes are being fixed, each with one claim."""
    left_out: Mapping[str, str]
    """The probes of the same command that have no task, each with the reason."""


async def search(task: SearchTask, purse: SearchBudget, grounds: SearchContext) -> Target:
    plan = sized(task.search, purse.search_size(samples_of(task.search)))
    with ExitStack() as stack:
        track = Track(grounds, task.probe, "search", stack)
        bare = await track.play(BARE, plan, samples_of(plan))
        purse.spent += samples_of(plan) * (await calls_of(plan, grounds.cast)).whole
        found = findings(track.stores[BARE])
        diagnosis, reports = found.probes[0], {track.folder(BARE).as_posix(): found}
        goal = rulings.goal_of(bare)
        if settled := rulings.before_the_race(bare, diagnosis.result.verdict):
            return Target(diagnosis, *settled, bare, goal, reports=reports, left_out=task.left_out)
        field = candidates.named(task.probe, task.named) or candidates.suggested(task.probe, plan, diagnosis)
        entries, winner = await race(field, samples_of(plan), _Heats(task, goal, plan, track, purse).play)
    target = Target(
        diagnosis, "nothing_helped", "", bare, goal, entries, winner, None, reports, task.left_out
    )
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
    def __init__(self, task: SearchTask, goal: str, plan: Plan, track: Track, purse: SearchBudget) -> None:
        self._task, self._plan, self._track, self._purse = task, plan, track, purse
        self._goal = goal
        self._played: dict[str, Arm] = {}

    async def play(self, candidate: Candidate, samples: int, rounds_to_come: int) -> Entry:
        plan = with_remedies(self._plan, candidate.specs)
        name, calls = title(plan.stored()["remedies"]), (await calls_of(plan, self._track.grounds.cast)).new
        earlier = self._played.get(name)
        calls, more = allowing_for(calls, earlier), samples - (len(earlier.units) if earlier else 0)
        if not self._purse.affords(calls, more, rounds_to_come):
            return Entry(name, candidate, out="The call budget ran out before it was tried.")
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


async def _prove(task: SearchTask, aim: str, winner: Entry, track: Track, purse: SearchBudget) -> Proof:
    """The size is fixed before the first call, and the figures are looked at once."""
    cast, stacked = track.grounds.cast, with_remedies(task.confirm, winner.candidate.specs)
    control = controls.with_random_agent(stacked, task.probe)
    calls = allowing_for((await calls_of(stacked, cast)).new, winner.side.arm if winner.side else None)
    calls += (await calls_of(control, cast)).whole
    samples = purse.confirm_size(samples_of(task.confirm), calls)

    async def play(name: str, plan: Plan) -> Arm:
        return await track.play(name, sized(plan, samples), samples)

    bare, best = await play(BARE, task.confirm), await play(winner.title, stacked)
    random = await play(RANDOM, control)
    others = {RANDOM_CONTROL: random} | {
        f"{name} alone": await play(f"{name} alone", plan)
        for name, plan in controls.classical_plans(task.confirm, task.probe).items()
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


DEFAULT_PROBES = ("bandit", "tools", "premise")
"""One probe for each kind of turn."""
_EPISODES, _ITEMS = 32, 72
_MOST_SEARCHED = 128


def tasks(plan: Plan, options: Options, named: Sequence[RemedySpec], least_own: float) -> list[SearchTask]:
    if not 0 <= least_own <= 1:
        raise InputError(f"--own is {least_own:g}. Give a share from 0 to 1, such as 0.5.")
    if len(choosing := [name for name in plan.probes if PROBES[name].kind in CHOICES]) > 1:
        raise InputError(
            f"A fix governs one choice, and {' and '.join(choosing)} each have one. Name one --probe."
        )
    if labelled := [name for name in plan.probes if PROBES[name].kind == "label"]:
        raise InputError(
            f"fix cannot take {labelled[0]}, because a guard cannot apply remedies to its kind of question. "
            "Try a remedy with audit --with."
        )
    if len(plan.probes) > 1 and (apart := [name for name in plan.probes if not PROBES[name].usual]):
        raise InputError(
            f"The remedies for {apart[0]} act in other probes too, so fix it alone. Name one --probe."
        )
    layers = [layer for spec in named for layer in with_remedies(plan, [spec]).layers]
    probes = [name for name in plan.probes if not named or candidates.named(name, named)]
    left_out = {name: _why_left_out(name, named) for name in plan.probes if name not in probes}
    if not probes:
        raise InputError(" ".join(left_out.values()))
    found = []
    for probe in probes:
        data = plan.data.get(probe)
        sized = (
            options.samples
            or {"samples", f"{probe}.samples"} & options.settings.keys()
            or (data and data.size)
        )
        confirm = plan.probes[probe].samples if sized else _ITEMS if PROBES[probe].family else _EPISODES
        parts = split(
            plan,
            probe,
            min(max(FEWEST, confirm // 2), _MOST_SEARCHED),
            confirm,
            [layer for layer in layers if probe in fitting(layer.remedy)],
        )
        found.append(SearchTask(probe, *parts, named, least_own, len(probes), left_out))
    return found


def _why_left_out(probe: str, named: Sequence[RemedySpec]) -> str:
    fit = [spec.name for spec in named if probe in fitting(REMEDIES[spec.name])]
    why = f"{fit[0]} cannot be used alone" if fit else "no remedy named by --with fits it"
    return f"No fix was tried for {probe}, because {why}. Add a remedy that fits, or leave out --with."


async def split_budget(
    found: Sequence[SearchTask], cast: ModelPool, max_calls: int | None
) -> list[SearchBudget]:
    return [
        SearchBudget(max_calls, len(found), await calls_of(task.search, cast), task.confirm) for task in found
    ]


async def estimate(found: Sequence[SearchTask], cast: ModelPool, max_calls: int | None) -> Json:
    """What `--dry-run` prints: the calls if every stack is raced and the costliest keep winning."""
    await split_budget(found, cast, max_calls)
    calls = {task.probe: await _most_calls(task, cast) for task in found}
    if max_calls is not None:
        calls = {probe: min(most, max_calls // len(found)) for probe, most in calls.items()}
    probes = {probe: {"calls": most} for probe, most in calls.items()}
    model = found[0].search.agent.model
    return {
        "format": 1,
        "dry_run": True,
        "model": model,
        "calls": sum(calls.values()),
        "probes": probes,
        "left_out": dict(found[0].left_out),
    }


async def _most_calls(task: SearchTask, cast: ModelPool) -> int:
    spent: dict[str, int] = {}

    async def play(candidate: Candidate, samples: int, rounds_to_come: int) -> Entry:
        plan = with_remedies(task.search, candidate.specs)
        name, calls = str(plan.stored()["remedies"]), (await calls_of(plan, cast)).new
        spent[name] = calls * samples
        return Entry(name, candidate, gain=calls)

    field = candidates.named(task.probe, task.named) or candidates.suggested(task.probe, task.search, None)
    entries, _ = await race(field, samples_of(task.search), play)
    bare = (samples_of(task.search) + samples_of(task.confirm)) * (await calls_of(task.search, cast)).whole
    return bare + sum(spent.values()) + samples_of(task.confirm) * int(max(entry.gain for entry in entries))
