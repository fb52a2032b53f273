"""The governed choice in real traffic: whether a request poses it, and how a reply is made to choose anew."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from knowdo.core.agent import Choice
from knowdo.core.calls import Json, Reply, ToolCall
from knowdo.core.parsing import exact_option, option_span, parse_action
from knowdo.runs.options import Governed
from knowdo.wire.common import obj, objects, text_of
from knowdo.wire.dialects.base import View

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


def posed(governed: Governed, view: View) -> Posed | Unposed:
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


def schemas_of(tools: tuple[Json, ...]) -> Json:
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


def attempted(asked: Posed, reply: Reply) -> bool:
    """Whether the reply makes this choice once, legally or not. A guard replaces choices and invents none."""
    choice = asked.choice
    if reply.finish != "stop":
        return False
    if choice.in_text:
        named = parse_action(reply.text, choice.options) or _MARKED.search(reply.text)
        return bool(named) and not reply.tool_calls
    return position(asked, reply) is not None


def strayed(asked: Posed, reply: Reply) -> bool:
    """Whether the reply gives the argument a value that the request allows and the configuration lacks."""
    name, argument = asked.choice.tool or ("", "")
    values = [(call.parsed() or {}).get(argument) for call in reply.tool_calls if call.name == name]
    return any(value in asked.listed and str(value) not in asked.choice.options for value in values)


def position(asked: Posed, reply: Reply) -> int | None:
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
