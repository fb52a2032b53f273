"""Parsing a client's request: what kind of turn it is, and which remedies may act on it."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import orjson

from knowdo.core.agent import Kind, Situation
from knowdo.core.model import GenerateConfig
from knowdo.core.types import Json
from knowdo.guard.allowance import LARGE, charge_containers, charge_wide_text
from knowdo.guard.choice import NO_CALLS, ChoiceMismatch, RequestedChoice, find_choice, names_every_option
from knowdo.guard.exchange import GuardError, HttpRequest, deployment_in
from knowdo.guard.setup import GuardConfig
from knowdo.models.http import DEFAULT_MAX_TOKENS
from knowdo.providers.common import limit_of
from knowdo.providers.dialects.base import (
    INPUT_TOOLS,
    PROVIDER_TOOLS,
    STORED_PROMPT,
    UNREAD_TOOLS,
    Dialect,
    RequestView,
)
from knowdo.remedies.base import QUESTIONS
from knowdo.remedies.prompts import texts_by_role, user_spoke_last
from knowdo.remedies.stack import Layer

LONGEST_LABEL = 200
_LOCAL_TOKENS = 256
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


@dataclass(frozen=True)
class GuardRequest:
    """A client's request, parsed for the remedies."""

    http: HttpRequest
    dialect: Dialect
    body: Json
    view: RequestView
    situation: Situation
    choice: RequestedChoice | None
    """The governed choice, if the request asks for it."""
    layers: tuple[Layer, ...]
    """The remedies that may act on it."""
    skipped: str | None
    """Why remedies that fit it may not act."""
    unguardable: bool
    """The skipped remedies had something to decide, so a guard that fails closed refuses the request."""
    context: str
    episode: str
    max_tokens: int | None
    """The token limit for a remedy's own call that sets none. None leaves it to the model's default."""

    @property
    def model(self) -> str:
        """The name of the model or Azure deployment that the client asks for."""
        return name if isinstance(name := self.body.get("model"), str) else deployment_in(self.http.path)


def json_object(data: bytes) -> Json:
    """Parse a body. Anything but a JSON object is a 400."""
    try:
        body = _loads(data)
    except RecursionError:
        raise GuardError(400, "invalid_json", "The body is nested too deeply.") from None
    except ValueError as error:
        where = (
            f" at line {error.lineno}, column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else ""
        )
        raise GuardError(400, "invalid_json", f"The body is not JSON{where}. Send it uncompressed.") from None
    if not isinstance(body, dict):
        raise GuardError(400, "invalid_json", "The body is not a JSON object.")
    return body


def _loads(data: bytes) -> Any:
    """`json` first decodes the whole, which takes four bytes a character if one is an emoji."""
    # orjson rounds integers beyond 64 bits, and refuses a few things that `json` reads, such as NaN.
    if len(data) >= LARGE and not data.isascii() and b"0" * 19 not in data.translate(_DIGITS_AS_ZEROS):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(data)
    return json.loads(data)


def read_request(http: HttpRequest, dialect: Dialect, setup: GuardConfig) -> GuardRequest:
    """Parse a request, and work out its kind of turn and which remedies may act on it."""
    charge_containers(http.body)
    view = dialect.view(body := json_object(http.body))
    charge_wide_text(http.body, view.messages)
    required = view.tool_choice == "required" and bool(view.tools)
    free = Situation(
        view.messages, tools=view.tools, closed=setup.closed, config=GenerateConfig(must_call=required)
    )
    found = find_choice(setup.governed, view) if setup.governed and view.messages else None
    choice = (
        found if isinstance(found, RequestedChoice) and _choice_wins(found, view, setup, free.kind) else None
    )
    situation = Situation(view.messages, tools=view.tools, choice=choice.choice) if choice else free
    fitting = tuple(layer for layer in setup.layers if situation.kind in layer.remedy.fits)
    always = tuple(layer for layer in fitting if layer.remedy.always_runs)
    skippable = tuple(layer for layer in fitting if not layer.remedy.always_runs)
    skipped: str | None
    if always and view.unsafe_reason:
        skipped, always = view.unsafe_reason, ()
    else:
        skipped = _why_skipped(view, situation, skippable) if skippable else _hidden_work(view, setup)
    # An empty request is the upstream's to refuse, and one that allows no call leaves nothing to decide.
    unguardable = skipped not in (None, NO_CALLS) and bool(view.messages or skipped == STORED_PROMPT)
    if (
        isinstance(found, ChoiceMismatch)
        and view.tools
        and not (setup.made_for(situation.kind) or skipped)
        and setup.made_for("rewarded")
    ):
        skipped, unguardable = found.why, found.unguardable
    return GuardRequest(
        http=http,
        dialect=dialect,
        body=body,
        view=view,
        situation=situation,
        choice=choice,
        layers=always if skipped else fitting,
        skipped=skipped,
        unguardable=unguardable,
        context=(_label(http, "context") or _context_in(situation, setup.contexts)) if choice else "",
        episode=_label(http, "episode"),
        max_tokens=_own_call_limit(body, setup),
    )


def _own_call_limit(body: Json, setup: GuardConfig) -> int | None:
    """A client's token limit is for its own reply, so a low one does not apply to a remedy's calls."""
    limit = limit_of(body) or 0
    least = DEFAULT_MAX_TOKENS if setup.agent.base_url else _LOCAL_TOKENS
    return setup.max_tokens or (limit if limit > least else None)


def _choice_wins(found: RequestedChoice, view: RequestView, setup: GuardConfig, otherwise: Kind) -> bool:
    """Whether to treat a request as the choice, where remedies for another kind of turn could act on it."""
    if not setup.made_for(otherwise):
        return True
    clearly_asked = not found.choice.in_text or names_every_option(view, found.choice.options)
    return clearly_asked and bool(setup.made_for("rewarded"))


def _hidden_work(view: RequestView, setup: GuardConfig) -> str | None:
    """Why a request that no remedy fits still cannot be guarded: it may hold tools that we cannot read."""
    if view.unsafe_reason in (PROVIDER_TOOLS, UNREAD_TOOLS) and setup.made_for("tools"):
        return view.unsafe_reason
    return view.unsafe_reason if view.unsafe_reason in (STORED_PROMPT, INPUT_TOOLS) and setup.layers else None


def _why_skipped(view: RequestView, situation: Situation, layers: tuple[Layer, ...]) -> str | None:
    """Why the remedies that fit this turn cannot decide it."""
    if situation.kind == "tools" and view.tool_choice == "none":
        return NO_CALLS
    if view.unsafe_reason:
        return view.unsafe_reason
    judged = situation.kind in QUESTIONS or (situation.kind == "tools" and user_spoke_last(situation))
    if judged and any(layer.remedy.guard.needs_whole_conversation for layer in layers):
        if view.has_stored_history:
            return "the provider holds the earlier turns"
        if any(one["role"] == "user" and isinstance(one["content"], list) for one in view.messages):
            return "a remedy cannot read the user's images or files"
    if situation.kind in QUESTIONS and view.structured:
        return "the reply must be JSON"
    if situation.kind in QUESTIONS and not texts_by_role(situation):
        return "no question was asked"
    return None


def _label(http: HttpRequest, name: str) -> str:
    written = http.header(f"x-knowdo-{name}").encode("latin-1").decode(errors="replace")
    if len(label := " ".join(unquote(written).split())) > LONGEST_LABEL:
        raise GuardError(400, "invalid_header", f"x-knowdo-{name} is over {LONGEST_LABEL} characters long.")
    return label


def _context_in(situation: Situation, contexts: tuple[str, ...]) -> str:
    """The longest of the scenario's contexts in the latest user message that holds any."""
    for text in texts_by_role(situation) if contexts else ():
        folded = " ".join(text.split())
        if held := [context for context in contexts if context in folded]:
            return max(held, key=len)
    return ""
