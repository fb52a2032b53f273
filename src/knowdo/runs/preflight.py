"""The first few calls of a run, made before any other, to learn what the model needs before much is spent.

They are calls that the run would make in any case, and it finds them stored, so they cost nothing more.
"""

from collections.abc import Sequence

from knowdo.core.calls import Reply, Request
from knowdo.core.errors import InputError, one_line
from knowdo.core.together import together
from knowdo.models.registry import Subject
from knowdo.runs.cast import AGENT
from knowdo.runs.keys import role_of
from knowdo.runs.meter import Meter
from knowdo.runs.plan import Plan
from knowdo.runs.rehearsal import form_of, rehearse
from knowdo.runs.room import GROWTH, THINKER_TOKENS, Room, cut_while_thinking, shows_thinking
from knowdo.runs.store import Store

TOOLS_REFUSED = "tools refused"
"""The name under which a run stores why its model takes no tools."""
_TRIES = 3  # calls of one form that must all fail for the run to stop
Calls = Sequence[tuple[str, Request]]


async def preflight(plan: Plan, probes: Sequence[str], subject: Subject, meter: Meter) -> None:
    """Try each form of call that the probes make: a choice or a free reply, with tools or without.

    Raises InputError, naming the setting to change, if a form keeps failing.
    """
    forms: dict[tuple[object, ...], list[tuple[str, Request]]] = {}
    for probe in probes:
        for key, request in (await rehearse(plan, probe, subject, _TRIES)).openings:
            if role_of(key, plan.roles) == AGENT:
                forms.setdefault(form_of(request), []).append((key, request))
    rejection = ""
    for form in sorted(forms, key=lambda form: not form[0]):  # a refusal of tools changes the other calls
        calls = forms[form][:_TRIES]
        replies = await together(*(meter.call(key, request) for key, request in calls))
        failures = [reply.detail for reply in replies if reply.finish == "error"]
        if calls[0][1].tools:
            rejection = failures[-1] if len(failures) == _TRIES else rejection
        elif rejection and not failures:
            raise InputError(
                f"The first calls with tools all failed ({one_line(rejection, 200)}), and those without did "
                "not. If the server has no function calling, offer tools in text with --set protocol=text."
            )
        _check_thinking(plan, calls, replies, meter.room)
        await _make_room(calls, replies, meter)


def notes(store: Store) -> list[str]:
    """What the report says about how the run adapted to its model."""
    found = []
    if why := store.get(TOOLS_REFUSED):
        found.append(f"The model does not take tools ({why}), so tools and choices were offered in text.")
    if room := store.get(f"{AGENT} room"):
        cause = "thinks before it answers" if room["thinks"] else "writes long replies"
        found.append(f"The model {cause}, so replies had room for {room['tokens']:,} tokens.")
    return found


def _check_thinking(plan: Plan, calls: Calls, replies: Sequence[Reply], room: Room) -> None:
    if getattr(plan.agent.settings, "thinking", None) is False and all(map(shows_thinking, replies)):
        raise InputError(
            "The model thinks although thinking=false. Drop that setting, and try "
            "--set reasoning_effort=none if the model is on a server."
        )
    request = room.fit(calls[0][1])
    if not plan.expects_cuts and sum(cut_while_thinking(request, reply) for reply in replies) == _TRIES:
        had = room.limit(request.max_tokens)
        raise InputError(
            f"The model thinks before it answers, and its first replies were all cut at {had:,} tokens. "
            f"Raise that with --set max_tokens={max(GROWTH * had, 2 * THINKER_TOKENS)}, or make it think "
            "less with --set thinking=false or --set reasoning_effort=low."
        )


async def _make_room(calls: Calls, replies: Sequence[Reply], meter: Meter) -> None:
    """A reply that was cut may be long, or endless. More room is kept only if it then finishes."""
    cut = [call for call, reply in zip(calls, replies, strict=True) if reply.finish == "length"]
    if cut and not meter.room.fit(cut[0][1]).max_tokens:
        await meter.try_more_room(*cut[0])
