"""Runs a fix: for each probe, a diagnosis, then successive halving, then a confirmation on fresh cases."""

from contextlib import ExitStack
from dataclasses import replace

from knowdo.analysis.arms import Arm
from knowdo.analysis.compare import Side
from knowdo.analysis.differences import aligned_scores, difference_in, paired_metrics
from knowdo.analysis.fix import candidates, controls, outcome
from knowdo.analysis.fix.candidates import Candidate
from knowdo.analysis.fix.halving import (
    CandidateResult,
    Phase,
    SearchBudget,
    SearchContext,
    budgeted_calls,
    calls_of,
    samples_of,
    successive_halving,
    with_samples,
)
from knowdo.analysis.fix.outcome import BARE, RANDOM, RANDOM_CONTROL, Confirmation, ProbeFix
from knowdo.analysis.fix.rules.conduct import PROBE as RULES
from knowdo.analysis.fix.rules.search import search_rules
from knowdo.analysis.fix.tasks import SearchTask
from knowdo.core.results import Figure
from knowdo.runs.options import stack_title
from knowdo.runs.plan import Plan, with_remedies
from knowdo.runs.results import read_findings
from knowdo.stats.paired import relative_reduction


async def search(task: SearchTask, budget: SearchBudget, context: SearchContext) -> ProbeFix:
    """Diagnose the agent in one probe, search for a remedy, and confirm the winner."""
    if task.probe == RULES:
        return await search_rules(task, budget, context)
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
        named = candidates.from_user(task.probe, task.named)
        entrants = named or candidates.from_diagnosis(task.probe, plan, diagnosis)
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
            return CandidateResult(name, candidate, out=outcome.OUT_OF_BUDGET)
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
    goal = side.differences[0]
    reduced = goal.status == "better" and goal.measure.better == "lower"
    return Confirmation(
        bare,
        side,
        Figure(relative_reduction(*aligned_scores(bare, best, goal.metric))) if reduced else None,
        {name: _side(bare, other, metric) for name, other in others.items()},
        difference_in(random, best, goal.metric),
        outcome.regressions(bare, best),
    )
