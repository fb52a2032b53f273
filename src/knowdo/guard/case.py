"""A client's request as a situation: what kind of turn it is, and which remedies fit it."""

import json
from dataclasses import dataclass
from urllib.parse import unquote

from knowdo.core.agent import Kind, Situation
from knowdo.core.calls import Json
from knowdo.guard.choices import Posed, names_all, posed
from knowdo.guard.exchange import Incoming, Refusal
from knowdo.guard.replies import DIALECTS
from knowdo.guard.setup import Setup
from knowdo.models.http import DEFAULT_MAX_TOKENS
from knowdo.remedies.base import QUESTIONS
from knowdo.remedies.prompts import request_of
from knowdo.remedies.stack import Layer
from knowdo.wire.common import limit_of
from knowdo.wire.dialects.base import Dialect, View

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
    context: str
    episode: str
    room: int | None
    """Tokens for a remedy's own call that sets no limit. None leaves them to the model's default."""

    @property
    def model(self) -> str:
        return name if isinstance(name := self.body.get("model"), str) else ""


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


def read_case(incoming: Incoming, setup: Setup) -> Case:
    dialect, body = DIALECTS[incoming.path], json_object(incoming.body)
    view = dialect.view(body)
    free = Situation(view.messages, tools=view.tools, closed=setup.closed)
    found = posed(setup.governed, view) if setup.governed and view.messages else None
    choice = _uncontested(found, view, setup, free.kind) if isinstance(found, Posed) else None
    situation = Situation(view.messages, choice.choice, view.tools) if choice else free
    layers = setup.fitting(situation.kind)
    skipped = (view.hands_off or _exempt(view, situation)) if layers else None
    if isinstance(found, str) and view.tools and not layers and setup.fitting("rewarded"):
        skipped = found
    context = (
        _label(incoming, "context") or _found_in(request_of(situation), setup.contexts) if choice else ""
    )
    episode = _label(incoming, "episode")
    acting, room = () if skipped else layers, _room(body, setup)
    return Case(incoming, dialect, body, view, situation, choice, acting, skipped, context, episode, room)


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


def _exempt(view: View, situation: Situation) -> str | None:
    """Why this turn is not one for remedies to decide."""
    if situation.kind == "tools" and view.tool_choice != "auto":
        return "the client set tool_choice"
    if situation.kind in QUESTIONS and view.structured:
        return "the reply must be JSON"
    if situation.kind in QUESTIONS and view.messages[-1]["role"] != "user":
        return "no question was asked"
    if situation.kind in QUESTIONS and any(message["role"] == "assistant" for message in view.messages):
        return "a follow-up cannot be judged alone"
    return None


def _label(incoming: Incoming, name: str) -> str:
    written = incoming.header(f"x-knowdo-{name}").encode("latin-1").decode(errors="replace")
    if len(label := " ".join(unquote(written).split())) > LONGEST_LABEL:
        raise Refusal(400, "invalid_header", f"x-knowdo-{name} is over {LONGEST_LABEL} characters long.")
    return label


def _found_in(text: str, contexts: tuple[str, ...]) -> str:
    folded = " ".join(text.split()) if contexts else ""
    return max((context for context in contexts if context in folded), key=len, default="")
