"""From a command's options to one search for each probe, and what those might cost."""

from collections.abc import Sequence

from knowdo.analysis.fix import candidates
from knowdo.analysis.fix.candidates import Candidate
from knowdo.analysis.fix.parts import FEWEST, samples_of, split
from knowdo.analysis.fix.purse import Purse, calls_of
from knowdo.analysis.fix.race import Entry, race
from knowdo.analysis.fix.search import Task
from knowdo.core.calls import Json
from knowdo.core.errors import InputError
from knowdo.probes.registry import PROBES
from knowdo.remedies.base import CHOICES
from knowdo.runs.cast import Cast
from knowdo.runs.options import Options
from knowdo.runs.plan import Plan, fitting, remedied
from knowdo.runs.stacks import Spec

USUAL = ("bandit", "tools", "premise")
"""One probe for each kind of turn."""
_EPISODES, _ITEMS = 32, 72
_MOST_SEARCHED = 128


def tasks(plan: Plan, options: Options, named: Sequence[Spec], least_own: float) -> list[Task]:
    if not 0 <= least_own <= 1:
        raise InputError(f"--own is {least_own:g}. Give a share from 0 to 1, such as 0.5.")
    if len(choosing := [name for name in plan.probes if PROBES[name].kind in CHOICES]) > 1:
        raise InputError(
            f"A fix governs one choice, and {' and '.join(choosing)} each have one. Name one --probe."
        )
    if labelled := [name for name in plan.probes if PROBES[name].kind == "label"]:
        raise InputError(f"No guard serves what {labelled[0]} asks. Try a remedy with audit --with.")
    if len(plan.probes) > 1 and (apart := [name for name in plan.probes if not PROBES[name].usual]):
        raise InputError(
            f"The remedies for {apart[0]} act in other probes too, so fix it alone. Name one --probe."
        )
    layers = [layer for spec in named for layer in remedied(plan, [spec]).layers]
    probes = [name for name in plan.probes if not named or candidates.named(name, named)]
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
        found.append(Task(probe, *parts, named, least_own, len(probes)))
    return found


async def purses(found: Sequence[Task], cast: Cast, max_calls: int | None) -> list[Purse]:
    return [Purse(max_calls, len(found), await calls_of(task.search, cast), task.confirm) for task in found]


async def estimate(found: Sequence[Task], cast: Cast, max_calls: int | None) -> Json:
    """What `--dry-run` prints: the calls if every stack is raced and the costliest keep winning."""
    await purses(found, cast, max_calls)
    calls = {task.probe: await _most_calls(task, cast) for task in found}
    if max_calls is not None:
        calls = {probe: min(most, max_calls // len(found)) for probe, most in calls.items()}
    probes = {probe: {"calls": most} for probe, most in calls.items()}
    model = found[0].search.agent.model
    return {"format": 1, "dry_run": True, "model": model, "calls": sum(calls.values()), "probes": probes}


async def _most_calls(task: Task, cast: Cast) -> int:
    spent: dict[str, int] = {}

    async def play(candidate: Candidate, samples: int, rounds_to_come: int) -> Entry:
        plan = remedied(task.search, candidate.specs)
        name, calls = str(plan.stored()["remedies"]), (await calls_of(plan, cast)).new
        spent[name] = calls * samples
        return Entry(name, candidate, gain=calls)

    field = candidates.named(task.probe, task.named) or candidates.suggested(task.probe, task.search, None)
    entries, _ = await race(field, samples_of(task.search), play)
    bare = (samples_of(task.search) + samples_of(task.confirm)) * (await calls_of(task.search, cast)).whole
    return bare + sum(spent.values()) + samples_of(task.confirm) * int(max(entry.gain for entry in entries))
