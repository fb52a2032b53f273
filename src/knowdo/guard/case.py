"""A client's request as a situation: what kind of turn it is, and which remedies fit it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any
from urllib.parse import unquote

from knowdo.core.agent import Choice, Kind, Situation
from knowdo.core.conversation import ToolCall, ToolSpec
from knowdo.core.model import GenerateConfig, ModelOutput
from knowdo.core.parsing import exact_option, option_span, parse_action
from knowdo.core.types import Json
from knowdo.guard.exchange import Incoming, Refusal
from knowdo.guard.routes import deployment_in
from knowdo.guard.setup import Setup
from knowdo.models.http import DEFAULT_MAX_TOKENS
from knowdo.providers.common import limit_of, obj, objects, text_of
from knowdo.providers.dialects.base import (
    INPUT_TOOLS,
    PROVIDER_TOOLS,
    STORED_PROMPT,
    UNREAD_TOOLS,
    Dialect,
    View,
)
from knowdo.remedies.base import QUESTIONS
from knowdo.remedies.prompts import user_spoke_last, words_of
from knowdo.remedies.stack import Layer
from knowdo.runs.options import GuardedChoice

_MARKED = re.compile(r"^[ \t*_`#>-]{0,8}ACTION[ \t*_`]{0,8}[=:][*_`]{0,3}[ \t]*(.*)", re.M)
_MOST_PARTS = 256
NO_CALLS = "the client set tool_choice to none"


@dataclass(frozen=True)
class Posed:
    choice: Choice
    """Its options are those that both the configuration and the request allow."""
    name: str
    schemas: Json
    """The parameters of each tool on offer."""
    listed: tuple[Any, ...] = ()
    """What the argument's schema allows, if it says."""


@dataclass(frozen=True)
class Unposed:
    why: str
    """In words that show up a typo in the configuration."""
    misfit: bool = False
    """The request does ask for the choice, in a form that the configuration does not cover."""


def posed(governed: GuardedChoice, view: View) -> Posed | Unposed:
    schemas = schemas_of(view.tools)
    actions = tuple(governed.actions or schemas)
    if governed.kind == "actions":
        return Posed(Choice(actions, live=True), "actions", schemas)
    if view.tool_choice == "none":
        return Unposed(NO_CALLS)
    if governed.tool and governed.argument:
        if (schema := schemas.get(governed.tool)) is None:
            return Unposed(f"the request offers no tool {governed.tool!r}")
        properties, tool = obj(schema.get("properties")), (governed.tool, governed.argument)
        if properties and governed.argument not in properties:
            return Unposed(f"the tool {governed.tool!r} has no argument {governed.argument!r}", misfit=True)
        listed = tuple(allowed_values(schema, governed.argument))
        offered, name = set(map(str, listed)) or set(actions), ".".join(tool)
    else:
        tool, listed, offered, name = None, (), set(schemas), "tool"
    if len(options := tuple(action for action in actions if action in offered)) < 2:
        return Unposed("the request offers fewer than two of choice.actions", misfit=len(listed) > 1)
    return Posed(Choice(options, tool=tool, by_tool=tool is None, live=True), name, schemas, listed)


def schemas_of(tools: tuple[ToolSpec, ...]) -> Json:
    return {tool["function"]["name"]: obj(tool["function"].get("parameters")) for tool in tools}


def allowed_values(root: Json, argument: str) -> Iterator[Any]:
    """An enum's values, also where a generator has put it behind a reference or made it optional."""
    parts = [obj(obj(root.get("properties")).get(argument))]
    for part in islice(parts, _MOST_PARTS):
        yield from part["enum"] if isinstance(part.get("enum"), list) else ()
        yield from [part["const"]] if "const" in part else ()
        parts += [
            inner for key in ("anyOf", "oneOf", "allOf") for inner in objects(part.get(key))[:_MOST_PARTS]
        ]
        if isinstance(reference := part.get("$ref"), str) and len(path := reference.split("/")) == 3:
            parts.append(obj(obj(root.get(path[1])).get(path[2])))


def names_all(view: View, options: tuple[str, ...]) -> bool:
    text = " ".join(text_of(message.get("content")) for message in view.messages).casefold()
    return all(option.casefold() in text for option in options)


def attempted(asked: Posed, reply: ModelOutput) -> bool:
    """Whether the reply makes this choice once, legally or not. A guard replaces choices and invents none."""
    choice = asked.choice
    if reply.finish != "stop":
        return False
    if choice.in_text:
        named = parse_action(reply.text, choice.options) or _MARKED.search(reply.text)
        return bool(named) and not reply.tool_calls
    return position(asked, reply) is not None


def strayed(asked: Posed, reply: ModelOutput) -> bool:
    """Whether the reply gives the argument a value that the request allows and the configuration lacks."""
    name, argument = asked.choice.tool or ("", "")
    values = [(call.parsed() or {}).get(argument) for call in reply.tool_calls if call.name == name]
    return any(value in asked.listed and str(value) not in asked.choice.options for value in values)


def position(asked: Posed, reply: ModelOutput) -> int | None:
    """Of the one call that holds the choice. None also if it names something legal that is not governed."""
    choice, calls = asked.choice, reply.tool_calls
    if not choice.tool:
        governed = len(calls) == 1 and (calls[0].name in choice.options or calls[0].name not in asked.schemas)
        return 0 if governed else None
    found = [at for at, call in enumerate(calls) if call.name == choice.tool[0]]
    if len(found) != 1 or (arguments := calls[found[0]].parsed()) is None or choice.tool[1] not in arguments:
        return None
    value = arguments[choice.tool[1]]
    if isinstance(value, list | dict):
        return None
    ungoverned = (value is None or value in asked.listed) and exact_option(str(value), choice.options) is None
    return None if ungoverned else found[0]


def call_for(asked: Posed, call: ToolCall, action: str) -> tuple[str, str] | None:
    """The name and arguments that choose `action`. None if that tool needs arguments of its own."""
    if tool := asked.choice.tool:
        arguments = call.parsed() or {}
        value = next((value for value in asked.listed if str(value) == action), action)
        if not asked.listed and type(arguments[tool[1]]) is int and re.fullmatch(r"-?[0-9]{1,18}", action):
            value = int(action)
        return call.name, json.dumps(arguments | {tool[1]: value}, ensure_ascii=False)
    if (schema := asked.schemas[action]) == asked.schemas.get(call.name):
        return action, call.arguments
    return None if schema.get("properties") else (action, "{}")


def text_for(text: str, choice: Choice, action: str) -> str | None:
    """The reply with its last action replaced, and the rest kept. None if it would not read as `action`."""
    if parse_action(text, choice.options) == action:
        return text
    spans = [option_span(text, choice.options), *(mark.span(1) for mark in [*_MARKED.finditer(text)][-1:])]
    changed = (text[:start] + action + text[end:] for start, end in filter(None, spans))
    return next((one for one in changed if parse_action(one, choice.options) == action), None)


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
    free = Situation(
        view.messages, tools=view.tools, closed=setup.closed, config=GenerateConfig(must_call=required)
    )
    found = posed(setup.governed, view) if setup.governed and view.messages else None
    choice = _uncontested(found, view, setup, free.kind) if isinstance(found, Posed) else None
    situation = Situation(view.messages, tools=view.tools, choice=choice.choice) if choice else free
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
