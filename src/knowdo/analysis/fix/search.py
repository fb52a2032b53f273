"""Runs a fix: for each probe, a diagnosis, then successive halving, then a confirmation on fresh cases."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from knowdo.analysis.arms import Arm
from knowdo.analysis.check import TOLERANCE, regression_cases
from knowdo.analysis.compare import Side
from knowdo.analysis.differences import aligned_scores, comparable_metrics, difference_in, paired_metrics
from knowdo.analysis.fix import candidates, controls, outcome
from knowdo.analysis.fix.candidates import Candidate
from knowdo.analysis.fix.halving import (
    MIN_SAMPLES,
    CandidateResult,
    Phase,
    SearchBudget,
    SearchContext,
    budgeted_calls,
    calls_of,
    samples_of,
    split_cases,
    successive_halving,
    with_samples,
)
from knowdo.analysis.fix.outcome import BARE, RANDOM, RANDOM_CONTROL, Confirmation, ProbeFix
from knowdo.core.errors import InputError
from knowdo.core.results import Figure
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.remedies.base import CHOICES
from knowdo.remedies.registry import REMEDIES
from knowdo.runs.model_pool import ModelPool
from knowdo.runs.options import Options, RemedySpec, stack_title
from knowdo.runs.plan import Plan, fitting_probes, with_remedies
from knowdo.runs.results import ProbeFindings, read_findings
from knowdo.stats.paired import relative_reduction

DEFAULT_PROBES = ("bandit", "tools", "premise")
"""One probe for each kind of turn: a repeated choice, a task with tools, and a question."""
_DEFAULT_EPISODES, _DEFAULT_ITEMS = 32, 72
_MOST_SEARCHED = 128


@dataclass(frozen=True)
class SearchTask:
    """The work for one probe: the plans of its search and its confirmation."""

    probe: str
    search: Plan
    confirm: Plan
    named: Sequence[RemedySpec]
    """The remedies that the user named. If there are none, the diagnosis suggests some."""
    least_own: float
    """The least share of the decisions that a winner must leave to the model."""
    tests: int
    """The number of probes being fixed, for which each confirmation's interval is corrected."""
    left_out: Mapping[str, str]
    """The probes of the same command that have no task, each with the reason."""


def plan_tasks(
    plan: Plan, options: Options, named: Sequence[RemedySpec], least_own: float
) -> list[SearchTask]:
    """A task for each probe of the plan that can be searched. Raises InputError if the fix cannot work."""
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
    unusual = [name for name in plan.probes if not PROBES[name].runs_by_default]
    if len(plan.probes) > 1 and unusual:
        raise InputError(
            f"The remedies for {unusual[0]} act in other probes too, so fix it alone. Name one --probe."
        )
    layers = [layer for spec in named for layer in with_remedies(plan, [spec]).layers]
    probes = [name for name in plan.probes if not named or candidates.from_user(name, named)]
    left_out = {name: _why_left_out(name, named) for name in plan.probes if name not in probes}
    if not probes:
        raise InputError(" ".join(left_out.values()))
    found = []
    for probe in probes:
        data = plan.data.get(probe)
        size_given = (
            options.samples
            or {"samples", f"{probe}.samples"} & options.settings.keys()
            or (data and data.size)
        )
        default = _DEFAULT_ITEMS if PROBES[probe].family else _DEFAULT_EPISODES
        confirm = plan.probes[probe].samples if size_given else default
        parts = split_cases(
            plan,
            probe,
            min(max(MIN_SAMPLES, confirm // 2), _MOST_SEARCHED),
            confirm,
            [layer for layer in layers if probe in fitting_probes(layer.remedy)],
        )
        found.append(SearchTask(probe, *parts, named, least_own, len(probes), left_out))
    return found


def _why_left_out(probe: str, named: Sequence[RemedySpec]) -> str:
    fit = [spec.name for spec in named if probe in fitting_probes(REMEDIES[spec.name])]
    why = f"{fit[0]} cannot be used alone" if fit else "no remedy named by --with fits it"
    return f"No fix was tried for {probe}, because {why}. Add a remedy that fits, or leave out --with."


async def split_budget(
    search_tasks: Sequence[SearchTask], pool: ModelPool, max_calls: int | None
) -> list[SearchBudget]:
    """An equal share of `--max-calls` for each task."""
    return [
        SearchBudget(max_calls, len(search_tasks), await calls_of(task.search, pool), task.confirm)
        for task in search_tasks
    ]


async def search(task: SearchTask, budget: SearchBudget, context: SearchContext) -> ProbeFix:
    """Diagnose the agent in one probe, search for a remedy, and confirm the winner."""
    plan = with_samples(task.search, budget.search_size(samples_of(task.search)))
    with ExitStack() as stack:
        phase = Phase(context, task.probe, "search", stack)
        bare = await phase.run(BARE, plan, samples_of(plan))
        budget.spent += samples_of(plan) * (await calls_of(plan, context.pool)).whole
        found = read_findings(phase.stores[BARE])
        diagnosis, reports = found.probes[0], {phase.folder(BARE).as_posix(): found}
        goal = outcome.goal_of(bare)
        if conclusion := outcome.conclude_before_search(bare, diagnosis.result.verdict):
            return ProbeFix(diagnosis, *conclusion, bare, goal, reports=reports, left_out=task.left_out)
        entrants = _candidates(task, plan, diagnosis)
        entries, winner = await successive_halving(
            entrants, samples_of(plan), _CandidateRunner(task, goal, plan, phase, budget).evaluate
        )
    target = ProbeFix(
        diagnosis, "nothing_helped", "", bare, goal, entries, winner, None, reports, task.left_out
    )
    if winner is None:
        status, headline = outcome.conclude_without_winner(entries)
        return replace(target, status=status, headline=headline)
    with ExitStack() as stack:
        phase = Phase(context, task.probe, "confirm", stack)
        confirmation = await _confirm(task, goal, winner, phase, budget)
        reports |= {
            phase.folder(name).as_posix(): read_findings(phase.stores[name]) for name in (BARE, winner.title)
        }
    status, headline = outcome.conclude_from_confirmation(winner.title, confirmation, task.least_own)
    return replace(target, status=status, headline=headline, confirmation=confirmation, reports=reports)


def _candidates(task: SearchTask, plan: Plan, diagnosis: ProbeFindings | None) -> list[Candidate]:
    named = candidates.from_user(task.probe, task.named)
    return named or candidates.from_diagnosis(task.probe, plan, diagnosis)


class _CandidateRunner:
    """Runs candidates in the search, and charges them to its budget."""

    def __init__(self, task: SearchTask, goal: str, plan: Plan, phase: Phase, budget: SearchBudget) -> None:
        self._task, self._plan, self._phase, self._budget = task, plan, phase, budget
        self._goal = goal
        self._arms: dict[str, Arm] = {}

    async def evaluate(self, candidate: Candidate, samples: int, rounds_to_come: int) -> CandidateResult:
        """Run the candidate on its first samples, if the budget allows, and compare it with no remedy."""
        plan = with_remedies(self._plan, candidate.specs)
        name, calls = (
            stack_title(plan.stored()["remedies"]),
            (await calls_of(plan, self._phase.context.pool)).new,
        )
        earlier = self._arms.get(name)
        calls, more = budgeted_calls(calls, earlier), samples - (len(earlier.units) if earlier else 0)
        if not self._budget.affords(calls, more, rounds_to_come):
            return CandidateResult(name, candidate, out="The call budget ran out before it was tried.")
        self._arms[name] = played = await self._phase.run(name, plan, samples)
        self._budget.spent += budgeted_calls(calls, played) * more
        side = _side(self._phase.arm(BARE, samples), played, self._goal)
        # Unreadable replies count against a candidate. Otherwise it could win by losing its worst items.
        gain, out = (
            side.differences[0].gains[0].value or 0.0,
            outcome.why_unreliable(side) or outcome.why_ruled_out(side, self._task.least_own),
        )
        return CandidateResult(name, candidate, gain, side.arm.spending.all_tokens, side, out)


def _side(bare: Arm, other: Arm, goal: str, tests: int = 1) -> Side:
    rest = [metric for metric in paired_metrics([bare, other]) if metric != goal]
    return Side(
        other,
        (difference_in(bare, other, goal, tests), *(difference_in(bare, other, metric) for metric in rest)),
    )


async def _confirm(
    task: SearchTask, metric: str, winner: CandidateResult, phase: Phase, budget: SearchBudget
) -> Confirmation:
    """Run the winner and its controls on fresh cases.

    The number of samples is fixed before the first call, and the figures are looked at only once.
    """
    pool, stacked = phase.context.pool, with_remedies(task.confirm, winner.candidate.specs)
    control = controls.with_random_agent(stacked, task.probe)
    calls = budgeted_calls((await calls_of(stacked, pool)).new, winner.side.arm if winner.side else None)
    calls += (await calls_of(control, pool)).whole
    samples = budget.confirm_size(samples_of(task.confirm), calls)

    async def run(name: str, plan: Plan) -> Arm:
        return await phase.run(name, with_samples(plan, samples), samples)

    bare, best = await run(BARE, task.confirm), await run(winner.title, stacked)
    random = await run(RANDOM, control)
    others = {RANDOM_CONTROL: random} | {
        f"{name} alone": await run(f"{name} alone", plan)
        for name, plan in controls.classical_plans(task.confirm, task.probe).items()
    }
    side = _side(bare, best, metric, task.tests)
    checks = regression_cases(bare, best, TOLERANCE, len(comparable_metrics([bare, best])))
    goal = side.differences[0]
    reduced = goal.status == "better" and goal.measure.better == "lower"
    return Confirmation(
        bare,
        side,
        Figure(relative_reduction(*aligned_scores(bare, best, goal.metric))) if reduced else None,
        {name: _side(bare, other, metric) for name, other in others.items()},
        difference_in(random, best, goal.metric),
        [case.name.partition(":")[0] for case in checks if case.status == "fail"],
    )


async def estimate(search_tasks: Sequence[SearchTask], pool: ModelPool, max_calls: int | None) -> Json:
    """What `--dry-run` prints: the calls if every candidate is tried and the costliest keep winning."""
    await split_budget(search_tasks, pool, max_calls)
    calls = {task.probe: await _most_calls(task, pool) for task in search_tasks}
    if max_calls is not None:
        calls = {probe: min(most, max_calls // len(search_tasks)) for probe, most in calls.items()}
    probes = {probe: {"calls": most} for probe, most in calls.items()}
    model = search_tasks[0].search.agent.model
    return {
        "format": 1,
        "dry_run": True,
        "model": model,
        "calls": sum(calls.values()),
        "probes": probes,
        "left_out": dict(search_tasks[0].left_out),
    }


async def _most_calls(task: SearchTask, pool: ModelPool) -> int:
    spent: dict[str, int] = {}

    async def evaluate(candidate: Candidate, samples: int, rounds_to_come: int) -> CandidateResult:
        plan = with_remedies(task.search, candidate.specs)
        name, calls = str(plan.stored()["remedies"]), (await calls_of(plan, pool)).new
        spent[name] = calls * samples
        return CandidateResult(name, candidate, gain=calls)

    entrants = _candidates(task, task.search, None)
    entries, _ = await successive_halving(entrants, samples_of(task.search), evaluate)
    bare = (samples_of(task.search) + samples_of(task.confirm)) * (await calls_of(task.search, pool)).whole
    return bare + sum(spent.values()) + samples_of(task.confirm) * int(max(entry.gain for entry in entries))
