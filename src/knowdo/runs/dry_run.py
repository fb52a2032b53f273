"""Playing a probe against a stand-in that answers at random, to learn its size without a model."""

import json
import re
from dataclasses import dataclass, field

import numpy as np

from knowdo.core.conversation import ToolCall
from knowdo.core.model import ModelOutput, Request, prompt_text
from knowdo.core.seeds import pick
from knowdo.core.types import Json
from knowdo.models.registry import Subject
from knowdo.probes.registry import PROBES
from knowdo.runs.model_pool import JUDGE
from knowdo.runs.plan import Plan
from knowdo.runs.store import remedy_of, role_of, step_of
from knowdo.runs.units import play_unit

_ANSWER_TOKENS = 8
_GROWTH = 1.05
_LINES = 32  # the most steps that a remedy takes from a reply
_ENOUGH = 1000  # turns


@dataclass
class DryRun:
    """Totals over the units rehearsed."""

    units: int = 0
    turns: int = 0
    calls: int = 0
    acting: int = 0
    """The calls that are not about knowing: the agent's, its remedies' and the judge's."""
    input_tokens: float = 0
    output_tokens: int = 0
    most_calls: int = 0
    most_acting: int = 0
    most_output: int = 0
    """In any one unit."""
    longest: dict[str, Request] = field(default_factory=dict)
    """The longest request to the model of each role."""
    openings: list[tuple[str, Request]] = field(default_factory=list)
    """Each unit's first call of each form, with its key."""


def form_of(request: Request) -> tuple[bool, bool, int | None]:
    """What a server may refuse, or a model need room for: tools, a free reply, and the token limit."""
    return (
        bool(request.tools),
        not request.config.answers or request.config.answers.reason_first,
        request.config.max_tokens,
    )


async def dry_run(plan: Plan, probe: str, subject: Subject, units: int) -> DryRun:
    """Play up to `units` units; after the fourth, only until there are enough turns to go by."""
    found = DryRun()
    longest = dict.fromkeys(plan.roles, 0)
    counted, per_character = 0, 0.0
    steps, forms = set[str](), set[object]()  # of the unit in play
    # Remedies that go by what is said cost most with long, unlike replies.
    fitting = (layer.remedy for layer in plan.layers if PROBES[probe].kind in layer.remedy.fits)
    costliest = {remedy.name: remedy.costliest for remedy in fitting if remedy.costliest}

    async def stand_in(key: str, request: Request) -> ModelOutput:
        nonlocal counted, per_character
        # A later call of a turn, or one that quotes a reply, rests on what the stand-in said.
        quotes = steps and any(message["role"] == "assistant" for message in request.messages)
        if not quotes and step_of(key) not in steps and form_of(request) not in forms:
            forms.add(form_of(request))
            found.openings.append((key, request))
        steps.add(step_of(key))
        size = len(prompt_text(request))
        if not counted / _GROWTH <= size <= counted * _GROWTH:  # tokenizing every prompt would be slow
            counted, per_character = size, subject.count_tokens(request) / size
        if size > longest[role := role_of(key, longest)]:
            longest[role], found.longest[role] = size, request
        brief = (
            subject.abilities.scores and request.config.answers and not request.config.answers.reason_first
        )
        if not plan.roles[role].free:
            found.calls += 1
            found.acting += role == JUDGE or bool(re.fullmatch(PROBES[probe].acting, step_of(key)))
        found.input_tokens += size * per_character
        found.output_tokens += (
            _ANSWER_TOKENS if brief else request.config.max_tokens or subject.default_max_tokens or 0
        )
        if costliest and not request.config.answers:
            return ModelOutput("\n".join(f"x{request.config.seed % 46656:x}{at}?" for at in range(_LINES)))
        if request.config.answers and (choose := costliest.get(remedy_of(key) or "")):
            option = choose(request.config.answers.options)
            sure = {option: 1.0} if subject.abilities.scores else None
            return ModelOutput(f"{request.config.answers.marker}: {option}", probabilities=sure)
        return random_reply(request, plan, subject)

    def count_turn() -> None:
        found.turns += 1

    while found.units < min(units, plan.probes[probe].samples) and (found.units < 4 or found.turns < _ENOUGH):
        calls, acting, output = found.calls, found.acting, found.output_tokens
        steps.clear()
        forms.clear()
        await play_unit(plan, probe, found.units, subject, stand_in, count_turn, rehearsal=True)
        found.units += 1
        found.most_calls = max(found.most_calls, found.calls - calls)
        found.most_acting = max(found.most_acting, found.acting - acting)
        found.most_output = max(found.most_output, found.output_tokens - output)
    return found


def random_reply(request: Request, plan: Plan, subject: Subject) -> ModelOutput:
    rng = np.random.default_rng(request.config.seed)
    if answers := request.config.answers:
        even = dict.fromkeys(answers.options, 1 / len(answers.options)) if subject.abilities.scores else None
        return ModelOutput(f"{answers.marker}: {pick(rng, answers.options)}", probabilities=even)
    if plan.scenario and (tool := plan.scenario.tool):
        arguments = json.dumps({tool.argument: pick(rng, tuple(plan.scenario.actions))})
        return ModelOutput(tool_calls=(ToolCall("", tool.name, arguments),))
    if plan.scenario and plan.scenario.tools and request.tools:
        return ModelOutput(tool_calls=(ToolCall("", pick(rng, tuple(plan.scenario.actions)), "{}"),))
    # Calling at every turn makes a tool loop as long as it can be.
    return ModelOutput(
        "...", tool_calls=(ToolCall("", "", ""),) if request.tools or request.config.prefill.until else ()
    )


async def estimate(plan: Plan, subject: Subject) -> Json:
    """What `--dry-run` prints. Calls and output are upper limits, apart from retries."""
    probes = {}
    for name, settings in plan.probes.items():
        found = await dry_run(plan, name, subject, units=100)
        scale = settings.samples / found.units
        capped = subject.default_max_tokens is not None or not found.calls
        probes[name] = {
            "calls": found.most_calls * settings.samples,
            "input_tokens": round(found.input_tokens * scale),
            "max_output_tokens": found.most_output * settings.samples if capped else None,
        }
    return {"format": 1, "dry_run": True, "model": plan.agent.model, **totalled(probes), "probes": probes}


def totalled(probes: Json) -> Json:
    totals: Json = {}
    for column in ("calls", "input_tokens", "max_output_tokens"):
        cells = [row[column] for row in probes.values()]
        totals[column] = None if None in cells else sum(cell or 0 for cell in cells)
    return totals
