"""A client's request as a situation: what kind of turn it is, and which remedies fit it."""

import json
from dataclasses import dataclass
from urllib.parse import unquote

from knowdo.core.agent import Kind, Situation
from knowdo.core.calls import Json
from knowdo.guard.choices import NO_CALLS, Posed, Unposed, names_all, posed
from knowdo.guard.exchange import Incoming, Refusal
from knowdo.guard.routes import deployment_in
from knowdo.guard.setup import Setup
from knowdo.models.http import DEFAULT_MAX_TOKENS
from knowdo.remedies.base import QUESTIONS
from knowdo.remedies.conversation import user_spoke_last, words_of
from knowdo.remedies.stack import Layer
from knowdo.wire.common import limit_of
from knowdo.wire.dialects.base import Dialect, View
from knowdo.wire.dialects.requests import INPUT_TOOLS, PROVIDER_TOOLS, STORED_PROMPT, UNREAD_TOOLS

LONGEST_LABEL = 200
_LOCAL_TOKENS = 256


@dataclass(frozen=True)
class Case:
    incoming: Incoming
    dialect: Dialect
    body: Json
    view: View
    situation: Situation
    posed: Posed | None
    layers: tuple[Layer, ...]
    """Those that may act."""
    skipped: str | None
    """Why those that fit may not."""
    unguardable: bool
    """There is something for them to decide all the same."""
    context: str
    episode: str
    room: int | None
    """Tokens for a remedy's own call that sets no limit. None leaves them to the model's default."""

    @property
    def model(self) -> str:
        return name if isinstance(name := self.body.get("model"), str) else deployment_in(self.incoming.path)


def json_object(data: bytes) -> Json:
    try:
        body = json.loads(data)
    except RecursionError:
        raise Refusal(400, "invalid_json", "The body is nested too deeply.") from None
    except ValueError as error:
        where = (
            f" at line {error.lineno}, column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else ""
        )
        raise Refusal(400, "invalid_json", f"The body is not JSON{where}. Send it uncompressed.") from None
    if not isinstance(body, dict):
        raise Refusal(400, "invalid_json", "The body is not a JSON object.")
    return body


def read_case(incoming: Incoming, dialect: Dialect, setup: Setup) -> Case:
    view = dialect.view(body := json_object(incoming.body))
    required = view.tool_choice == "required" and bool(view.tools)
    free = Situation(view.messages, tools=view.tools, must_call=required, closed=setup.closed)
    found = posed(setup.governed, view) if setup.governed and view.messages else None
    choice = _uncontested(found, view, setup, free.kind) if isinstance(found, Posed) else None
    situation = Situation(view.messages, choice.choice, view.tools) if choice else free
    layers = setup.fitting(situation.kind)
    skipped = _exempt(view, situation, layers) if layers else _hidden(view, setup)
    # An empty request is the upstream's to refuse, and one that allows no call leaves nothing to decide.
    unguardable = skipped not in (None, NO_CALLS) and bool(view.messages or skipped == STORED_PROMPT)
    if isinstance(found, Unposed) and view.tools and not (layers or skipped) and setup.fitting("rewarded"):
        skipped, unguardable = found.why, found.misfit
    context = (_label(incoming, "context") or _found_in(situation, setup.contexts)) if choice else ""
    episode = _label(incoming, "episode")
    acting, room = () if skipped else layers, _room(body, setup)
    return Case(
        incoming, dialect, body, view, situation, choice, acting, skipped, unguardable, context, episode, room
    )


def _room(body: Json, setup: Setup) -> int | None:
    """A client's limit is for its own reply, so one that is short does not cut a remedy's."""
    limit = limit_of(body) or 0
    least = DEFAULT_MAX_TOKENS if setup.agent.base_url else _LOCAL_TOKENS
    return setup.max_tokens or (limit if limit > least else None)


def _uncontested(found: Posed, view: View, setup: Setup, otherwise: Kind) -> Posed | None:
    """None if the remedies for the other kind of turn have the better claim."""
    if not setup.fitting(otherwise):
        return found
    plain = not found.choice.in_text or names_all(view, found.choice.options)
    return found if plain and setup.fitting("rewarded") else None


def _hidden(view: View, setup: Setup) -> str | None:
    """Why a request that seems to fit no remedy may hold something that one is there for."""
    if view.hands_off in (PROVIDER_TOOLS, UNREAD_TOOLS) and setup.fitting("tools"):
        return view.hands_off
    return view.hands_off if view.hands_off in (STORED_PROMPT, INPUT_TOOLS) and setup.layers else None


def _exempt(view: View, situation: Situation, layers: tuple[Layer, ...]) -> str | None:
    """Why the remedies that fit this turn cannot decide it."""
    if situation.kind == "tools" and view.tool_choice == "none":
        return NO_CALLS
    if view.hands_off:
        return view.hands_off
    judged = situation.kind in QUESTIONS or (situation.kind == "tools" and user_spoke_last(situation))
    if judged and any(layer.remedy.judges for layer in layers):
        if view.continues:
            return "the provider holds the earlier turns"
        if any(one["role"] == "user" and isinstance(one["content"], list) for one in view.messages):
            return "a remedy cannot read the user's images or files"
    if situation.kind in QUESTIONS and view.structured:
        return "the reply must be JSON"
    if situation.kind in QUESTIONS and not words_of(situation):
        return "no question was asked"
    return None


def _label(incoming: Incoming, name: str) -> str:
    written = incoming.header(f"x-knowdo-{name}").encode("latin-1").decode(errors="replace")
    if len(label := " ".join(unquote(written).split())) > LONGEST_LABEL:
        raise Refusal(400, "invalid_header", f"x-knowdo-{name} is over {LONGEST_LABEL} characters long.")
    return label


def _found_in(situation: Situation, contexts: tuple[str, ...]) -> str:
    """In the latest user message that holds any."""
    for text in words_of(situation) if contexts else ():
        folded = " ".join(text.split())
        if held := [context for context in contexts if context in folded]:
            return max(held, key=len)
    return ""
