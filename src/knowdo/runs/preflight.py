"""The first few calls of a run, made before any other to learn what the model needs before much is spent.

The run would make these calls in any case. It later finds them stored, so they cost nothing extra.
"""

from collections.abc import Sequence

from knowdo.core.concurrency import gather_all
from knowdo.core.errors import InputError, one_line
from knowdo.core.model import ModelOutput, Request
from knowdo.models.registry import Subject, has_server
from knowdo.runs.cached_model import (
    LIMIT_GROWTH,
    MAX_TOKEN_LIMIT,
    THINKING_TOKEN_LIMIT,
    CachedModel,
    cut_while_thinking,
    shows_thinking,
    stored_token_limit,
)
from knowdo.runs.dry_run import dry_run, request_shape
from knowdo.runs.model_pool import AGENT
from knowdo.runs.plan import Plan
from knowdo.runs.store import Store, role_of

TOOLS_REFUSED = "tools refused"
"""The name under which a run stores why its model takes no tools."""
_TRIES = 3  # calls of one shape that must all fail for the run to stop
_MIN_REAL_COUNT = 128  # tokens; a lower count for a cut thought is a placeholder
Calls = Sequence[tuple[str, Request]]


async def preflight(plan: Plan, probes: Sequence[str], subject: Subject, model: CachedModel) -> None:
    """Try each shape of call that the probes make: a choice or a free reply, with tools or without.

    Raises InputError, naming the setting to change, if calls of one shape keep failing.
    """
    by_shape: dict[tuple[object, ...], list[tuple[str, Request]]] = {}
    for probe in probes:
        for key, request in (await dry_run(plan, probe, subject, _TRIES)).first_calls:
            if role_of(key, plan.roles) == AGENT:
                by_shape.setdefault(request_shape(request), []).append((key, request))
    rejection = ""
    for shape in sorted(by_shape, key=lambda shape: not shape[0]):  # tools first: a refusal changes the rest
        calls = by_shape[shape][:_TRIES]
        replies = await gather_all(*(model.call(key, request) for key, request in calls))
        failures = [reply.detail for reply in replies if reply.finish == "error"]
        if calls[0][1].tools:
            rejection = failures[-1] if len(failures) == _TRIES else rejection
        elif rejection and not failures:
            raise InputError(
                f"The first calls with tools all failed ({one_line(rejection, 200)}), and those without did "
                "not. If the server has no function calling, offer tools in text with --set protocol=text, "
                "in a new --out."
            )
        _check_thinking(plan, calls, replies, model)
        await _try_higher_limit(plan, calls, replies, model)


def adaptation_notes(store: Store) -> list[str]:
    """What the report says about how the run adapted to its model."""
    notes = []
    if why := store.get(TOOLS_REFUSED):
        notes.append(f"The model does not take tools ({why}), so tools and choices were offered in text.")
    if raised := stored_token_limit(store, AGENT):
        cause = "thinks before it answers" if raised["thinks"] else "writes long replies"
        notes.append(f"The model {cause}, so replies had room for {raised['tokens']:,} tokens.")
    return notes


def _check_thinking(plan: Plan, calls: Calls, replies: Sequence[ModelOutput], model: CachedModel) -> None:
    if getattr(plan.agent.settings, "thinking", None) is False and all(map(shows_thinking, replies)):
        model.forget([key for key, _ in calls])
        raise InputError(
            "The model thinks although thinking=false. Drop that setting, and try "
            "--set reasoning_effort=none if the model is on a server."
        )
    request = model.token_limit.apply(calls[0][1])
    if plan.expects_cuts or sum(cut_while_thinking(request, reply) for reply in replies) < _TRIES:
        return
    model.forget([key for key, _ in calls])  # a longer context changes no request, and must still be tried
    limit = model.token_limit.effective(request.config.max_tokens)
    used = max(
        reply.usage.output if reply.usage and not reply.usage.estimated else limit for reply in replies
    )
    advice = f"Raise that with --set max_tokens={max(LIMIT_GROWTH * limit, 2 * THINKING_TOKEN_LIMIT)}"
    if _MIN_REAL_COUNT <= used < limit:
        limit, advice = used, "That is the model's own cap, or the end of its context. Raise the context"
        advice += " with --set context=N" * hasattr(plan.agent.settings, "context")
    raise InputError(
        f"The model thinks before it answers, and its first replies were all cut at {limit:,} tokens. "
        f"{advice}, "
        "or make it think less in a new --out, with --set thinking=false or --set reasoning_effort=low."
    )


async def _try_higher_limit(
    plan: Plan, calls: Calls, replies: Sequence[ModelOutput], model: CachedModel
) -> None:
    """A reply that was cut may be long or endless, so keep a higher limit only if the reply then finishes.

    A server may send a thought with no opening tag. If all replies are cut, try up to the highest limit.
    """
    cut = [call for call, reply in zip(calls, replies, strict=True) if reply.finish == "length"]
    if not cut or model.token_limit.apply(cut[0][1]).config.max_tokens:
        return
    tokens = LIMIT_GROWTH * model.token_limit.tokens
    ceiling = MAX_TOKEN_LIMIT if len(cut) == _TRIES and has_server(type(plan.agent.settings)) else tokens
    while tokens <= ceiling and not await model.retry_with_limit(*cut[0], tokens):
        tokens *= LIMIT_GROWTH
