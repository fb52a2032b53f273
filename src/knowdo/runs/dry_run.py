"""Running a probe against a mock that answers at random, to learn its size without calling a model."""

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
from knowdo.runs.sample import run_sample
from knowdo.runs.store import remedy_of, role_of, step_of

_ANSWER_TOKENS = 8
_RECOUNT_RATIO = 1.05  # a prompt is tokenized only if its size differs this much from the last one's
_MAX_STEPS = 32  # the most steps that a remedy takes from a reply
_ENOUGH_TURNS = 1000


@dataclass
class DryRun:
    """Totals over the samples of a dry run."""

    samples: int = 0
    turns: int = 0
    calls: int = 0
    acting: int = 0
    """The calls that do not test knowing: the agent's, its remedies' and the judge's."""
    input_tokens: float = 0
    output_tokens: int = 0
    most_calls: int = 0
    most_acting: int = 0
    most_output: int = 0
    """This and the two above are the most in any one sample."""
    longest: dict[str, Request] = field(default_factory=dict)
    """The longest request to the model of each role."""
    first_calls: list[tuple[str, Request]] = field(default_factory=list)
    """Each sample's first call of each shape, with its key."""


def request_shape(request: Request) -> tuple[bool, bool, int | None]:
    """The parts of a request that a server or model may fail on: tools, free text, and the token limit."""
    return (
        bool(request.tools),
        not request.config.answers or request.config.answers.reason_first,
        request.config.max_tokens,
    )


async def dry_run(plan: Plan, probe: str, subject: Subject, units: int) -> DryRun:
    """Run up to `units` samples against the mock. After four, it stops once it has seen enough turns."""
    totals = DryRun()
    longest = dict.fromkeys(plan.roles, 0)
    counted_size, tokens_per_char = 0, 0.0
    steps, shapes = set[str](), set[object]()  # seen in the current sample
    # A remedy whose calls depend on the replies costs most when they are long and all different.
    fitting = (layer.remedy for layer in plan.layers if PROBES[probe].kind in layer.remedy.fits)
    costliest = {
        remedy.name: remedy.cost.costliest_answer for remedy in fitting if remedy.cost.costliest_answer
    }

    async def mock(key: str, request: Request) -> ModelOutput:
        nonlocal counted_size, tokens_per_char
        # A later call of a turn, or one that quotes a reply, depends on the mock, so a real run differs.
        quotes = steps and any(message["role"] == "assistant" for message in request.messages)
        if not quotes and step_of(key) not in steps and request_shape(request) not in shapes:
            shapes.add(request_shape(request))
            totals.first_calls.append((key, request))
        steps.add(step_of(key))
        size = len(prompt_text(request))
        if not counted_size / _RECOUNT_RATIO <= size <= counted_size * _RECOUNT_RATIO:
            counted_size, tokens_per_char = size, subject.count_tokens(request) / size
        if size > longest[role := role_of(key, longest)]:
            longest[role], totals.longest[role] = size, request
        answers = request.config.answers
        brief = subject.abilities.scores and answers and not answers.reason_first
        if not plan.roles[role].free:
            totals.calls += 1
            is_agent_step = re.fullmatch(PROBES[probe].agent_steps.pattern, step_of(key))
            totals.acting += role == JUDGE or bool(is_agent_step)
        totals.input_tokens += size * tokens_per_char
        totals.output_tokens += (
            _ANSWER_TOKENS if brief else request.config.max_tokens or subject.default_max_tokens or 0
        )
        if costliest and not answers:
            word = f"x{request.config.seed % 46656:x}"
            return ModelOutput("\n".join(f"{word}{at}?" for at in range(_MAX_STEPS)))
        if answers and (choose := costliest.get(remedy_of(key) or "")):
            option = choose(answers.options)
            certain = {option: 1.0} if subject.abilities.scores else None
            return ModelOutput(f"{answers.marker}: {option}", probabilities=certain)
        return random_reply(request, plan, subject)

    def count_turn() -> None:
        totals.turns += 1

    wanted = min(units, plan.probes[probe].samples)
    while totals.samples < wanted and (totals.samples < 4 or totals.turns < _ENOUGH_TURNS):
        calls, acting, output = totals.calls, totals.acting, totals.output_tokens
        steps.clear()
        shapes.clear()
        await run_sample(plan, probe, totals.samples, subject, mock, count_turn, dry_run=True)
        totals.samples += 1
        totals.most_calls = max(totals.most_calls, totals.calls - calls)
        totals.most_acting = max(totals.most_acting, totals.acting - acting)
        totals.most_output = max(totals.most_output, totals.output_tokens - output)
    return totals


def random_reply(request: Request, plan: Plan, subject: Subject) -> ModelOutput:
    """A legal reply to the request, drawn from the request's seed."""
    rng = np.random.default_rng(request.config.seed)
    if answers := request.config.answers:
        uniform = (
            dict.fromkeys(answers.options, 1 / len(answers.options)) if subject.abilities.scores else None
        )
        return ModelOutput(f"{answers.marker}: {pick(rng, answers.options)}", probabilities=uniform)
    if plan.scenario and (tool := plan.scenario.tool):
        arguments = json.dumps({tool.argument: pick(rng, tuple(plan.scenario.actions))})
        return ModelOutput(tool_calls=(ToolCall("", tool.name, arguments),))
    if plan.scenario and plan.scenario.tools and request.tools:
        return ModelOutput(tool_calls=(ToolCall("", pick(rng, tuple(plan.scenario.actions)), "{}"),))
    # Calling a tool at every turn makes a tool loop as long as it can be.
    return ModelOutput(
        "...", tool_calls=(ToolCall("", "", ""),) if request.tools or request.config.prefill.until else ()
    )


async def estimate(plan: Plan, subject: Subject) -> Json:
    """What `--dry-run` prints. Calls and output are upper limits, apart from retries."""
    probes = {}
    for name, settings in plan.probes.items():
        totals = await dry_run(plan, name, subject, units=100)
        scale = settings.samples / totals.samples
        capped = subject.default_max_tokens is not None or not totals.calls
        probes[name] = {
            "calls": totals.most_calls * settings.samples,
            "input_tokens": round(totals.input_tokens * scale),
            "max_output_tokens": totals.most_output * settings.samples if capped else None,
        }
    return {
        "format": 1,
        "dry_run": True,
        "model": plan.agent.model,
        **total_estimate(probes),
        "probes": probes,
    }


def total_estimate(probes: Json) -> Json:
    """The sums of the probes' estimates. A sum is None if any of its terms is unknown."""
    totals: Json = {}
    for column in ("calls", "input_tokens", "max_output_tokens"):
        cells = [row[column] for row in probes.values()]
        totals[column] = None if None in cells else sum(cell or 0 for cell in cells)
    return totals
