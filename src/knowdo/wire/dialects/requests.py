"""What reading and rewriting a request come to in every dialect."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from knowdo.core.calls import Json, Request
from knowdo.wire.common import arguments_text, obj, present, text_of
from knowdo.wire.dialects.content import extended, flattened, replaced

IMPROPER = "not a proper request"
PROVIDER_TOOLS = "provider-run tools"
UNREAD_TOOLS = "tools that are not plain functions"
STORED = "stored conversation"
COMPACTION = "compaction"
PREFILL = "prefill"
STORED_PROMPT = "stored prompt"
INPUT_TOOLS = "tools defined in the input"

Path = tuple[str | int, ...]


class Placed(NamedTuple):
    message: Json
    """As remedies read it."""
    path: Path
    """To its content in the body."""


def placed(role: str, content: Any, path: Path, **more: Any) -> Placed:
    return Placed({"role": role, "content": flattened(content), **more}, path)


def has_role(message: Any) -> bool:
    return isinstance(obj(message).get("role"), str)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def is_list_of(value: Any, proper: Callable[[Any], object]) -> bool:
    return isinstance(value, list) and all(map(proper, value))


def call(call_id: Any, name: Any, arguments: Any) -> Json:
    try:
        written = arguments_text(arguments)
    except RecursionError:
        written = ""
    function = {"name": text_of(name), "arguments": written}
    return {"id": text_of(call_id), "type": "function", "function": function}


def name_of(tool: Any) -> str:
    """Of a definition or a choice, in any dialect."""
    name = definition(tool).get("name")
    return name if isinstance(name, str) else ""


def definition(tool: Any) -> Json:
    return obj(obj(tool).get("function")) or obj(obj(tool).get("custom")) or obj(tool)


def functions(tools: Sequence[Any], only: set[str] | None, schema: str = "parameters") -> tuple[Json, ...]:
    found = []
    for tool in tools:
        if (name := name_of(tool)) and (only is None or name in only):
            description, parameters = definition(tool).get("description"), definition(tool).get(schema)
            function = present(
                name=name,
                description=description if isinstance(description, str) else None,
                parameters=parameters if isinstance(parameters, dict) else None,
            )
            found.append({"type": "function", "function": function})
    return tuple(found)


def names(tools: Sequence[Any]) -> set[str]:
    return set(map(name_of, tools))


def among(tools: Any, kept: set[str]) -> list[Any]:
    return [tool for tool in listed(tools) if name_of(tool) in kept]


def limited_in_words(body: Json, field: str, kept: set[str]) -> Json:
    """For tools that must stay defined, where `tool_choice` cannot say which may be called."""
    return _with_messages(
        body, field, [{"role": "user", "content": f"Call no tool other than: {', '.join(sorted(kept))}."}]
    )


def without(body: Json, *fields: str) -> Json:
    return {name: value for name, value in body.items() if name not in fields}


def first_reason(messages: Sequence[Json], *reasons: tuple[object, str]) -> str:
    """The first that holds, of a dialect's own reasons to keep hands off and those common to all."""
    common = (not messages, IMPROPER), (messages and messages[-1]["role"] == "assistant", PREFILL)
    return next((reason for holds, reason in (*reasons, *common) if holds), "")


def reworded(
    body: Json, found: Sequence[Placed], request: Request, field: str, blank: Callable[[str], Json]
) -> Json:
    """A copy with the request's messages and temperature, which shares all that is unchanged.

    Further messages go at the end of `field`. `blank` gives an empty text part for a role.
    """
    body = {**body, **present(temperature=request.temperature)}
    for (old, path), new in zip(found, request.messages, strict=False):
        if new["content"] != old["content"]:
            texts = text_of(old["content"]), text_of(new["content"])
            body = _written(body, path, *texts, blank(old["role"]))
    more = [{"role": m["role"], "content": m["content"]} for m in request.messages[len(found) :]]
    return _with_messages(body, field, more) if more else body


def _with_messages(body: Json, field: str, more: list[Json]) -> Json:
    own = body.get(field)
    before = [{"role": "user", "content": own}] if isinstance(own, str) else listed(own)
    return {**body, field: [*before, *more]}


def _written(node: Any, path: Path, old: str, new: str, blank: Json) -> Any:
    if path:
        copy, step = node.copy(), path[0]
        copy[step] = _written(
            node.get(step) if isinstance(node, dict) else node[step], path[1:], old, new, blank
        )
        return copy
    if not isinstance(node, list):
        return new
    if new.startswith(old):  # the old parts stay, so that a cache of them stays valid
        return extended(node, new.removeprefix(old), blank)
    return replaced(node, new, blank) or new
