"""The first few calls of a run, made before any other, to learn what the model needs before much is spent.

They are calls that the run would make in any case, and it finds them stored, so they cost nothing more.
"""

from collections.abc import Sequence

from knowdo.core.concurrency import gather_all
from knowdo.core.errors import InputError, one_line
from knowdo.core.model import ModelOutput, Request
from knowdo.models.registry import Subject, has_server
from knowdo.runs.cached_model import (
    GROWTH,
    MOST_TOKENS,
    THINKER_TOKENS,
    CachedModel,
    cut_while_thinking,
    shows_thinking,
    stored_room,
)
from knowdo.runs.dry_run import dry_run, form_of
from knowdo.runs.model_pool import AGENT
from knowdo.runs.plan import Plan
from knowdo.runs.store import Store, role_of

TOOLS_REFUSED = "tools refused"
"""The name under which a run stores why its model takes no tools."""
_TRIES = 3  # calls of one form that must all fail for the run to stop
_FEWEST_COUNTED = 128  # tokens; a lower count for a cut thought is a placeholder
Calls = Sequence[tuple[str, Request]]


async def preflight(plan: Plan, probes: Sequence[str], subject: Subject, meter: CachedModel) -> None:
    """Try each form of call that the probes make: a choice or a free reply, with tools or without.

    Raises InputError, naming the setting to change, if a form keeps failing.
    """
    forms: dict[tuple[object, ...], list[tuple[str, Request]]] = {}
    for probe in probes:
        for key, request in (await dry_run(plan, probe, subject, _TRIES)).openings:
            if role_of(key, plan.roles) == AGENT:
                forms.setdefault(form_of(request), []).append((key, request))
    rejection = ""
    for form in sorted(forms, key=lambda form: not form[0]):  # a refusal of tools changes the other calls
        calls = forms[form][:_TRIES]
        replies = await gather_all(*(meter.call(key, request) for key, request in calls))
        failures = [reply.detail for reply in replies if reply.finish == "error"]
        if calls[0][1].tools:
            rejection = failures[-1] if len(failures) == _TRIES else rejection
        elif rejection and not failures:
            raise InputError(
                f"The first calls with tools all failed ({one_line(rejection, 200)}), and those without did "
                "not. If the server has no function calling, offer tools in text with --set protocol=text, "
                "in a new --out."
            )
        _check_thinking(plan, calls, replies, meter)
        await _make_room(plan, calls, replies, meter)


def notes(store: Store) -> list[str]:
    """What the report says about how the run adapted to its model."""
    found = []
    if why := store.get(TOOLS_REFUSED):
        found.append(f"The model does not take tools ({why}), so tools and choices were offered in text.")
    if room := stored_room(store, AGENT):
        cause = "thinks before it answers" if room["thinks"] else "writes long replies"
        found.append(f"The model {cause}, so replies had room for {room['tokens']:,} tokens.")
    return found


def _check_thinking(plan: Plan, calls: Calls, replies: Sequence[ModelOutput], meter: CachedModel) -> None:
    if getattr(plan.agent.settings, "thinking", None) is False and all(map(shows_thinking, replies)):
        meter.forget([key for key, _ in calls])
        raise InputError(
            "The model thinks although thinking=false. Drop that setting, and try "
            "--set reasoning_effort=none if the model is on a server."
        )
    request = meter.room.fit(calls[0][1])
    if plan.expects_cuts or sum(cut_while_thinking(request, reply) for reply in replies) < _TRIES:
        return
    meter.forget([key for key, _ in calls])  # a longer context changes no request, and must still be tried
    had = meter.room.limit(request.config.max_tokens)
    used = max(reply.usage.output if reply.usage and not reply.usage.estimated else had for reply in replies)
    mend = f"Raise that with --set max_tokens={max(GROWTH * had, 2 * THINKER_TOKENS)}"
    if _FEWEST_COUNTED <= used < had:
        had, mend = used, "That is the model's own cap, or the end of its context. Raise the context"
        mend += " with --set context=N" * hasattr(plan.agent.settings, "context")
    raise InputError(
        f"The model thinks before it answers, and its first replies were all cut at {had:,} tokens. {mend}, "
        "or make it think less in a new --out, with --set thinking=false or --set reasoning_effort=low."
    )


async def _make_room(plan: Plan, calls: Calls, replies: Sequence[ModelOutput], meter: CachedModel) -> None:
    """A reply that was cut may be long, or endless. More room is kept only if it then finishes.

    A server may send a thought with no opening tag, so one whose replies are all cut is tried further.
    """
    cut = [call for call, reply in zip(calls, replies, strict=True) if reply.finish == "length"]
    if not cut or meter.room.fit(cut[0][1]).config.max_tokens:
        return
    tokens = GROWTH * meter.room.tokens
    most = MOST_TOKENS if len(cut) == _TRIES and has_server(type(plan.agent.settings)) else tokens
    while tokens <= most and not await meter.try_room(*cut[0], tokens):
        tokens *= GROWTH
