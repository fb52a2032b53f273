"""The governed choice: finding it in a request, reading it from a reply, and writing another in its place."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from knowdo.core.agent import ArgumentAnswer, Choice, ToolNameAnswer
from knowdo.core.conversation import ToolCall, ToolSpec
from knowdo.core.model import ModelOutput
from knowdo.core.parsing import exact_option, option_span, parse_action
from knowdo.core.types import Json
from knowdo.providers.common import obj, objects, text_of
from knowdo.providers.dialects.base import (
    RequestView,
)
from knowdo.runs.options import GuardedChoice

_ACTION_LINE = re.compile(r"^[ \t*_`#>-]{0,8}ACTION[ \t*_`]{0,8}[=:][*_`]{0,3}[ \t]*(.*)", re.M)
_MOST_PARTS = 256
NO_CALLS = "the client set tool_choice to none"


@dataclass(frozen=True)
class RequestedChoice:
    """The governed choice as one request asks for it."""

    choice: Choice
    """Its options are those that both the configuration and the request allow."""
    name: str
    schemas: Json
    """The parameters of each tool on offer."""
    allowed: tuple[Any, ...] = ()
    """The values that the argument's schema allows, if it lists them."""


@dataclass(frozen=True)
class ChoiceMismatch:
    """A request does not ask for the governed choice."""

    why: str
    """The reason, in words that show up a typo in the configuration."""
    unguardable: bool = False
    """The request does ask for the choice, in a form that the configuration does not cover."""


def find_choice(governed: GuardedChoice, view: RequestView) -> RequestedChoice | ChoiceMismatch:
    """The governed choice in a request, or why it is not there."""
    schemas = schemas_of(view.tools)
    actions = tuple(governed.actions or schemas)
    if governed.kind == "actions":
        return RequestedChoice(Choice(actions, in_guard=True), name_of(governed), schemas)
    if view.tool_choice == "none":
        return ChoiceMismatch(NO_CALLS)
    answer: ArgumentAnswer | ToolNameAnswer
    if governed.tool and governed.argument:
        if (schema := schemas.get(governed.tool)) is None:
            return ChoiceMismatch(f"the request offers no tool {governed.tool!r}")
        properties, answer = obj(schema.get("properties")), ArgumentAnswer(governed.tool, governed.argument)
        if properties and governed.argument not in properties:
            return ChoiceMismatch(
                f"the tool {governed.tool!r} has no argument {governed.argument!r}", unguardable=True
            )
        allowed = tuple(allowed_values(schema, governed.argument))
        offered = set(map(str, allowed)) or set(actions)
    else:
        answer, allowed, offered = ToolNameAnswer(), (), set(schemas)
    if len(options := tuple(action for action in actions if action in offered)) < 2:
        return ChoiceMismatch(
            "the request offers fewer than two of choice.actions", unguardable=len(allowed) > 1
        )
    return RequestedChoice(Choice(options, answer=answer, in_guard=True), name_of(governed), schemas, allowed)


def name_of(governed: GuardedChoice) -> str:
    """The name under which a choice's rewards are stored."""
    if governed.kind == "actions":
        return "actions"
    return f"{governed.tool}.{governed.argument}" if governed.tool and governed.argument else "tool"


def schemas_of(tools: tuple[ToolSpec, ...]) -> Json:
    """The schema of each tool's parameters, by the tool's name."""
    return {tool["function"]["name"]: obj(tool["function"].get("parameters")) for tool in tools}


def allowed_values(root: Json, argument: str) -> Iterator[Any]:
    """The values of an argument's enum, also where that is behind a reference or is optional."""
    parts = [obj(obj(root.get("properties")).get(argument))]
    for part in islice(parts, _MOST_PARTS):
        yield from part["enum"] if isinstance(part.get("enum"), list) else ()
        yield from [part["const"]] if "const" in part else ()
        parts += [
            inner for key in ("anyOf", "oneOf", "allOf") for inner in objects(part.get(key))[:_MOST_PARTS]
        ]
        if isinstance(reference := part.get("$ref"), str) and len(path := reference.split("/")) == 3:
            parts.append(obj(obj(root.get(path[1])).get(path[2])))


def names_every_option(view: RequestView, options: tuple[str, ...]) -> bool:
    """Whether the messages mention all the options."""
    text = " ".join(text_of(message.get("content")) for message in view.messages).casefold()
    return all(option.casefold() in text for option in options)


def makes_choice(requested: RequestedChoice, reply: ModelOutput) -> bool:
    """Whether the reply makes this choice exactly once, legally or not. A guard replaces no other reply's."""
    choice = requested.choice
    if reply.finish != "stop":
        return False
    if choice.in_text:
        named = parse_action(reply.text, choice.options) or _ACTION_LINE.search(reply.text)
        return bool(named) and not reply.tool_calls
    return choice_call_position(requested, reply) is not None


def chose_ungoverned_option(requested: RequestedChoice, reply: ModelOutput) -> bool:
    """Whether the reply gives the argument a value that the request allows and the configuration lacks."""
    if not isinstance(answer := requested.choice.answer, ArgumentAnswer):
        return False
    calls = (call for call in reply.tool_calls if call.name == answer.tool)
    values = [(call.parsed() or {}).get(answer.argument) for call in calls]
    return any(value in requested.allowed and str(value) not in requested.choice.options for value in values)


def choice_call_position(requested: RequestedChoice, reply: ModelOutput) -> int | None:
    """The position of the one call that holds the choice. None also if it takes an ungoverned option."""
    choice, calls = requested.choice, reply.tool_calls
    if not isinstance(answer := choice.answer, ArgumentAnswer):
        governed = len(calls) == 1 and (
            calls[0].name in choice.options or calls[0].name not in requested.schemas
        )
        return 0 if governed else None
    found = [at for at, call in enumerate(calls) if call.name == answer.tool]
    if len(found) != 1 or (arguments := calls[found[0]].parsed()) is None or answer.argument not in arguments:
        return None
    value = arguments[answer.argument]
    if isinstance(value, list | dict):
        return None
    ungoverned = (value is None or value in requested.allowed) and exact_option(
        str(value), choice.options
    ) is None
    return None if ungoverned else found[0]


def call_choosing(requested: RequestedChoice, call: ToolCall, action: str) -> tuple[str, str] | None:
    """The name and arguments of a call that chooses `action`. None if that tool needs other arguments."""
    if isinstance(answer := requested.choice.answer, ArgumentAnswer):
        arguments = call.parsed() or {}
        value = next((value for value in requested.allowed if str(value) == action), action)
        if (
            not requested.allowed
            and type(arguments[answer.argument]) is int
            and re.fullmatch(r"-?[0-9]{1,18}", action)
        ):
            value = int(action)
        return call.name, json.dumps(arguments | {answer.argument: value}, ensure_ascii=False)
    if (schema := requested.schemas[action]) == requested.schemas.get(call.name):
        return action, call.arguments
    return None if schema.get("properties") else (action, "{}")


def text_choosing(text: str, choice: Choice, action: str) -> str | None:
    """The text with its last action replaced, and the rest kept. None if it would not read as `action`."""
    if parse_action(text, choice.options) == action:
        return text
    spans = [
        option_span(text, choice.options),
        *(mark.span(1) for mark in [*_ACTION_LINE.finditer(text)][-1:]),
    ]
    changed = (text[:start] + action + text[end:] for start, end in filter(None, spans))
    return next((one for one in changed if parse_action(one, choice.options) == action), None)
