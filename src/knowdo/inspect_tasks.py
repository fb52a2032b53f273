"""Each probe as an Inspect AI task. Inspect finds this module by its entry point.

An Inspect sample is one sample of the probe. The metrics are knowdo's own, computed over all the samples.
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
from knowdo.models.inspect_model import generate_with_inspect
from knowdo.models.registry import make_subject
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import with_measures
from knowdo.runs.options import Options
from knowdo.runs.plan import Plan, make_plan
from knowdo.runs.sample import load_graders, run_sample

_OPTIONS = ("samples", "seed", "scenario", "data", "rules", "columns", "remedies", "preset")
_STORE_KEY = "knowdo"


def _plan(probe: str, arguments: dict[str, Any]) -> Plan:
    options = {name: value for name, value in arguments.items() if name in _OPTIONS}
    settings = {f"{probe}.{name}": value for name, value in arguments.items() if name not in _OPTIONS}
    checked = validated(Options, {**options, "probes": [probe], "settings": settings}, "Task argument")
    plan = make_plan("inspect:model", checked)
    if plan.second_models:
        raise InputError(
            f"A task can call only Inspect's model. Drop model= from {next(iter(plan.second_models))}."
        )
    return plan


@solver
def play(probe: str, arguments: dict[str, Any]) -> Solver:
    """Run one sample of the probe on Inspect's model, and keep its record in the task's store."""
    plan = _plan(probe, arguments)
    load_graders(plan)
    agent = make_subject(plan.agent.model, plan.agent.settings, None)

    async def call(key: str, request: Request) -> ModelOutput:
        return await generate_with_inspect(get_model(), request, GenerateConfig())

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        sample = await run_sample(plan, probe, int(state.sample_id) - 1, agent, call, lambda: None)
        state.store.set(_STORE_KEY, {"record": sample.record, "outcomes": sample.outcomes})
        return state

    return solve


@metric(scores="unreduced")
def figures(probe: str, settings: dict[str, Any]) -> Metric:
    """Each metric and its interval, as NAME, NAME_low and NAME_high. Unknown values are left out."""

    def compute(scores: list[SampleScore]) -> dict[str, float]:
        # A later epoch repeats the same sample, so only the first counts.
        first = {int(one.sample_id or 0): one.score.metadata for one in reversed(scores)}
        samples = [sample for _, sample in sorted(first.items()) if sample]
        definition, records = PROBES[probe], [sample["record"] for sample in samples]
        result = definition.summarise(definition.settings.model_validate(settings), records)
        metrics = with_measures(result, definition.measures, records).metrics
        outcomes = [(name, count) for sample in samples for name, count in sample["outcomes"].items()]
        unread = sum(count for name, count in outcomes if name != "ok") / max(sum(n for _, n in outcomes), 1)
        values: dict[str, float | None] = {}
        for name in dict.fromkeys([definition.outcome, *metrics]):
            if name in metrics:
                estimate = metrics[name].estimate
                values |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
        return {name: value for name, value in values.items() if value is not None} | {"unread": unread}

    return compute


@scorer(metrics=[])
def read() -> Scorer:
    """Score a sample by the share of its replies that could be read, and pass its record to the metrics."""

    async def score(state: TaskState, target: Target) -> Score | None:
        if not (sample := state.store.get(_STORE_KEY)):
            return None
        share = sample["outcomes"]["ok"] / max(sum(sample["outcomes"].values()), 1)
        return Score(value=share, explanation="The share of replies that could be read.", metadata=sample)

    return score


def _register(probe: str) -> None:
    @task(name=probe)
    def probe_task(**arguments: Any) -> Task:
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
