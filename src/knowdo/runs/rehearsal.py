"""Playing a probe against a stand-in that answers at random, to learn its size without a model."""

import json
from dataclasses import dataclass

import numpy as np

from knowdo.core.calls import Json, Reply, Request, ToolCall, prompt_text
from knowdo.core.seeds import pick
from knowdo.models.registry import Subject
from knowdo.models.settings import FunctionSettings
from knowdo.runs.plan import Plan
from knowdo.runs.units import play_unit

_ANSWER_TOKENS = 8
_GROWTH = 1.05


@dataclass
class Rehearsal:
    """Totals over the units rehearsed."""

    units: int = 0
    turns: int = 0
    calls: int = 0
    input_tokens: float = 0
    output_tokens: int = 0
    longest: Request | None = None


async def rehearse(plan: Plan, probe: str, subject: Subject, units: int) -> Rehearsal:
    found = Rehearsal(min(units, plan.probes[probe].samples))
    longest, counted, per_character = 0, 0, 0.0

    async def stand_in(key: str, request: Request) -> Reply:
        nonlocal longest, counted, per_character
        size = len(prompt_text(request))
        if not counted / _GROWTH <= size <= counted * _GROWTH:  # tokenizing every prompt would be slow
            counted, per_character = size, subject.count_tokens(request) / size
        if size > longest:
            longest, found.longest = size, request
        brief = subject.abilities.scores and request.answers and not request.answers.reason_first
        found.calls += 1
        found.input_tokens += size * per_character
        found.output_tokens += (
            _ANSWER_TOKENS if brief else request.max_tokens or subject.default_max_tokens or 0
        )
        return _random_reply(request, plan, subject)

    def count_turn() -> None:
        found.turns += 1

    for index in range(found.units):
        await play_unit(plan, probe, index, subject, stand_in, count_turn)
    return found


def _random_reply(request: Request, plan: Plan, subject: Subject) -> Reply:
    rng = np.random.default_rng(request.seed)
    if answers := request.answers:
        even = dict.fromkeys(answers.options, 1 / len(answers.options)) if subject.abilities.scores else None
        return Reply(f"{answers.marker}: {pick(rng, answers.options)}", probabilities=even)
    if plan.scenario and (tool := plan.scenario.tool):
        arguments = json.dumps({tool.argument: pick(rng, tuple(plan.scenario.actions))})
        return Reply(tool_calls=(ToolCall("", tool.name, arguments),))
    return Reply()


async def estimate(plan: Plan, subject: Subject) -> Json:
    """What `--dry-run` prints. Calls and output are upper limits, apart from retries."""
    if subject.open and isinstance(plan.model_settings, FunctionSettings):
        await subject.open().close()  # importing an agent is cheap, and finds a wrong name
    probes = {}
    for name, settings in plan.probes.items():
        found = await rehearse(plan, name, subject, units=4)
        scale = settings.samples / found.units
        capped = subject.default_max_tokens is not None or not found.calls
        probes[name] = {
            "calls": round(found.calls * scale),
            "input_tokens": round(found.input_tokens * scale),
            "max_output_tokens": round(found.output_tokens * scale) if capped else None,
        }
    totals: Json = {}
    for column in ("calls", "input_tokens", "max_output_tokens"):
        cells = [row[column] for row in probes.values()]
        totals[column] = None if None in cells else sum(cell or 0 for cell in cells)
    return {"format": 1, "dry_run": True, "model": plan.model, **totals, "probes": probes}
