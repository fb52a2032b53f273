"""Plans a fix: the cases and the budget of each probe's search, and an estimate of its calls."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from knowdo.analysis.fix import candidates
from knowdo.analysis.fix.candidates import Candidate, Stacker
from knowdo.analysis.fix.halving import (
    MIN_FAMILIES,
    MIN_SAMPLES,
    CandidateResult,
    SearchBudget,
    calls_of,
    samples_of,
    split_cases,
    successive_halving,
)
from knowdo.analysis.fix.rules.conduct import PROBE as RULES
from knowdo.analysis.fix.rules.suggestions import suggest
from knowdo.core.errors import InputError
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.remedies.base import CHOICES
from knowdo.remedies.registry import REMEDIES
from knowdo.runs.model_pool import ModelPool
from knowdo.runs.options import Options, RemedySpec
from knowdo.runs.plan import Plan, fitting_probes, with_remedies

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
    why_no_search: str = ""
    """Set if the cases are too few to split. All of them are then in `confirm`, and `search` is not run."""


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
    if lacking := next(
        (s.name for s in named if s.takes_rules and not s.with_rules(plan.rules).paths()), None
    ):
        raise InputError(f"The remedy {lacking} needs a rules file. Give --rules FILE.")
    probes = [name for name in plan.probes if not named or candidates.from_user(name, named)]
    left_out = {name: _why_left_out(name, named) for name in plan.probes if name not in probes}
    if not probes:
        raise InputError(" ".join(left_out.values()))
    found = []
    for probe in probes:
        data = plan.data.get(probe)
        if probe == RULES and (why := _why_too_few_breaks(plan)):
            found.append(SearchTask(probe, plan, plan, named, least_own, len(probes), left_out, why))
            continue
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


def _why_too_few_breaks(plan: Plan) -> str:
    """Why the user's cases for the rules probe cannot be split in two, or "" if they can."""
    if not (data := plan.data.get(RULES)):
        return ""
    firsts = ((sample.family, sample.cases[0]) for sample in data.content.samples)
    count = len({family for family, case in firsts if not case.allowed or case.needs_judge})
    if count >= MIN_FAMILIES:
        return ""
    return f"A search needs forbidden cases from {MIN_FAMILIES} independent tasks, and the data has {count}"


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
    stack = Stacker()

    async def evaluate(candidate: Candidate, samples: int, rounds_to_come: int) -> CandidateResult:
        plan = stack(task.search, candidate)
        name, calls = str(plan.stored()["remedies"]), (await calls_of(plan, pool)).new
        spent[name] = calls * samples
        return CandidateResult(name, candidate, gain=calls)

    entrants: Sequence[Candidate]
    searched = 0 if task.why_no_search else samples_of(task.search)
    if task.probe == RULES:
        suggestions = suggest(task.search, task.named, None, Counter())
        entrants = suggestions.candidates if searched else [suggestions.default]
    else:
        named = candidates.from_user(task.probe, task.named)
        entrants = named or candidates.from_diagnosis(task.probe, task.search, None)
    entries, _ = await successive_halving(entrants, searched, evaluate)
    bare = (searched + samples_of(task.confirm)) * (await calls_of(task.search, pool)).whole
    return bare + sum(spent.values()) + samples_of(task.confirm) * int(max(entry.gain for entry in entries))
