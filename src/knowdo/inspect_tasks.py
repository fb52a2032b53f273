"""Each probe as a task of Inspect AI, which finds this module by its entry point.

A sample is one unit of the probe. The metrics are knowdo's own, worked out over all the samples.
"""

from typing import Any

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.scorer import Metric, SampleScore, Score, Scorer, Target, metric, scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver

from knowdo.core.errors import InputError
from knowdo.core.model import ModelOutput, Request
from knowdo.core.settings import validated
from knowdo.models.inspect_model import asked
from knowdo.models.registry import subject
from knowdo.probes.faults import with_measures
from knowdo.probes.registry import PROBES
from knowdo.runs.options import Options
from knowdo.runs.plan import Plan, make_plan
from knowdo.runs.units import load_graders, play_unit

_OPTIONS = ("samples", "seed", "scenario", "data", "columns", "remedies", "preset")
_UNIT = "knowdo"


def _plan(probe: str, arguments: dict[str, Any]) -> Plan:
    options = {name: value for name, value in arguments.items() if name in _OPTIONS}
    settings = {f"{probe}.{name}": value for name, value in arguments.items() if name not in _OPTIONS}
    given = validated(Options, {**options, "probes": [probe], "settings": settings}, "Task argument")
    plan = make_plan("inspect:model", given)
    if plan.helpers:
        raise InputError(f"A task asks only Inspect's model. Drop model= from {next(iter(plan.helpers))}.")
    return plan


@solver
def play(probe: str, arguments: dict[str, Any]) -> Solver:
    plan = _plan(probe, arguments)
    load_graders(plan)
    audited = subject(plan.agent.model, plan.agent.settings, None)

    async def call(key: str, request: Request) -> ModelOutput:
        return await asked(get_model(), request, GenerateConfig())

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        unit = await play_unit(plan, probe, int(state.sample_id) - 1, audited, call, lambda: None)
        state.store.set(_UNIT, {"record": unit.record, "outcomes": unit.outcomes})
        return state

    return solve


@metric(scores="unreduced")
def figures(probe: str, settings: dict[str, Any]) -> Metric:
    """Each metric with its interval, as NAME, NAME_low and NAME_high. One that is unknown is left out."""

    def compute(scores: list[SampleScore]) -> dict[str, float]:
        # Another epoch plays the same world again, and is no further sample.
        first = {int(one.sample_id or 0): one.score.metadata for one in reversed(scores)}
        units = [unit for _, unit in sorted(first.items()) if unit]
        own, records = PROBES[probe], [unit["record"] for unit in units]
        result = own.summarise(own.settings.model_validate(settings), records)
        metrics = with_measures(result, own.measures, records).metrics
        outcomes = [(name, count) for unit in units for name, count in unit["outcomes"].items()]
        unread = sum(count for name, count in outcomes if name != "ok") / max(sum(n for _, n in outcomes), 1)
        values: dict[str, float | None] = {}
        for name in dict.fromkeys([own.outcome, *metrics]):
            if name in metrics:
                estimate = metrics[name].estimate
                values |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
        return {name: value for name, value in values.items() if value is not None} | {"unread": unread}

    return compute


@scorer(metrics=[])
def read() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score | None:
        if not (unit := state.store.get(_UNIT)):
            return None
        share = unit["outcomes"]["ok"] / max(sum(unit["outcomes"].values()), 1)
        return Score(value=share, explanation="The share of its replies that were read.", metadata=unit)

    return score


def _register(probe: str) -> None:
    @task(name=probe)
    def made(**arguments: Any) -> Task:
        settings = _plan(probe, arguments).probes[probe]
        return Task(
            [Sample(f"{PROBES[probe].question} Sample {n}.", id=n) for n in range(1, settings.samples + 1)],
            solver=play(probe, arguments),
            scorer=read(),
            metrics=[figures(probe, settings.model_dump(mode="json"))],
            version=PROBES[probe].version,
        )


for _name in PROBES:
    _register(_name)
