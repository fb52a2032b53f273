"""What the dialects share for reading and editing a client's request in place.

What the dialects share. An edit touches only what it must, so that unknown fields pass through.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

from knowdo.core.conversation import Conversation, Message, ToolSpec
from knowdo.core.model import Request, Usage
from knowdo.core.thinking import split_reasoning
from knowdo.core.types import Json
from knowdo.providers.common import (
    WireFormat,
    arguments_text,
    is_thought,
    joined,
    obj,
    objects,
    present,
    text_of,
)


@dataclass(frozen=True)
class View(Conversation):
    """A client's request, as remedies read it.

    Content that is all text is a string, and the tools are those that the client runs itself.
    """

    tool_choice: Literal["auto", "none", "required"] = "auto"
    """A call that is required of certain tools leaves only those in `tools`."""
    structured: bool = False
    """The reply's text must be JSON."""
    hands_off: str = ""
    """Why the request cannot safely be changed or repeated, in a few fixed words."""
    signed: bool = False
    """The model may sign its thinking over the system prompt and the tools, so those must never change."""
    continues: bool = False
    """The provider holds the earlier turns, and `messages` has only the new one."""


@dataclass(frozen=True)
class Change:
    """To a reply."""

    text: str | None = None
    """In place of all its text. Reasoning stays."""
    call: tuple[int, str, str] | None = None
    """A position in `Reply.tool_calls`, and the name and JSON arguments that it is to have."""


@dataclass(frozen=True)
class Dialect:
    name: str
    kind: str
    """The kind of model that speaks it, as in `openai:NAME`."""
    format: WireFormat
    view: Callable[[Json], View]
    """Takes any JSON object. One that is no proper request is `hands_off`."""
    rewritten: Callable[[Json, View, Request], Json]
    """A copy of the body with the request's messages, tools, `must_call` and temperature."""
    edited: Callable[[Json, Change], Json]
    """A copy of a reply's body."""
    edited_stream: Callable[[str, Change], str]
    """A whole stream, as text."""
    usage: Callable[[Usage], Json]
    """In this format's own shape."""
    add_usage: Callable[[Json, Json], bool]
    """Adds usage of that shape, in place, to a body or one event. False if it carries none."""
    error: Callable[[int, str, str], Json]
    """The body for a status, a code and a message."""


_ABOUT_THE_TEXT = ("annotations", "citations", "logprobs")


def is_text(part: Any) -> bool:
    typed = obj(part).get("type") in ("text", "input_text", "output_text")
    return typed and isinstance(part.get("text"), str) and not is_thought(part)


def flattened(content: Any) -> str | list[Any]:
    if not isinstance(content, list):
        return text_of(content)
    return joined(*(part["text"] for part in content)) if all(map(is_text, content)) else content


def retexted(part: Json, text: str) -> Json:
    return {**part, **{name: [] for name in _ABOUT_THE_TEXT if part.get(name)}, "text": text}


def extended(parts: list[Any], text: str, blank: Json) -> list[Any]:
    """With a further part modelled on `blank`, ahead of any calls. Anthropic refuses an empty one."""
    at = next((at for at, part in enumerate(parts) if obj(part).get("type") == "tool_use"), len(parts))
    return [*parts[:at], {**blank, "text": text}, *parts[at:]] if text.strip() else parts


def replaced(parts: list[Any], text: str, blank: Json) -> list[Any]:
    """The text parts become one, where the first was. It takes any cache marker from the others."""
    first = next((at for at, part in enumerate(parts) if is_text(part)), None)
    if first is None:
        return extended(parts, text, blank)
    merged = {name: value for part in filter(is_text, parts) for name, value in part.items()}
    others = [part for part in parts if not is_text(part)]
    return [*others[:first], retexted(merged, text), *others[first:]] if text.strip() else others


def after_thinking(old: str, text: str) -> str:
    """`text` in place of the answer in `old`, after any inline thinking."""
    thought, answer = split_reasoning(old)
    if not thought:
        return text
    before, _, after = old.rstrip().rpartition(answer) if answer else (old, "", "")
    if split_reasoning(new := before + text + after) == (thought, text.strip()):
        return new
    return f"<think>{thought}</think>\n\n{text}"


def summed(first: Json, second: Json) -> Json:
    """Numbers add at any depth. What `first` lacks or has as null comes from `second`; the rest stays."""
    return {**first, **{name: _sum(first.get(name), value) for name, value in second.items()}}


def add_to(holder: Any, extra: Json) -> bool:
    """Adds to the `usage` in `holder`, if it has one."""
    if not isinstance(holder, dict) or not isinstance(holder.get("usage"), dict):
        return False
    holder["usage"] = summed(holder["usage"], extra)
    return True


def _sum(own: Any, extra: Any) -> Any:
    if own is None:
        return deepcopy(extra)
    if isinstance(own, dict) and isinstance(extra, dict):
        return summed(own, extra)
    return own + extra if type(own) in (int, float) and type(extra) in (int, float) else own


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
    message: Message
    """As remedies read it."""
    path: Path
    """To its content in the body."""


def placed(role: str, content: Any, path: Path, **more: Any) -> Placed:
    return Placed(cast(Message, {"role": role, "content": flattened(content), **more}), path)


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


def functions(
    tools: Sequence[Any], only: set[str] | None, schema: str = "parameters"
) -> tuple[ToolSpec, ...]:
    found: list[ToolSpec] = []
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


def first_reason(messages: Sequence[Message], *reasons: tuple[object, str]) -> str:
    """The first that holds, of a dialect's own reasons to keep hands off and those common to all."""
    common = (not messages, IMPROPER), (messages and messages[-1]["role"] == "assistant", PREFILL)
    return next((reason for holds, reason in (*reasons, *common) if holds), "")


def reworded(
    body: Json, found: Sequence[Placed], request: Request, field: str, blank: Callable[[str], Json]
) -> Json:
    """A copy with the request's messages and temperature, which shares all that is unchanged.

    Further messages go at the end of `field`. `blank` gives an empty text part for a role.
    """
    body = {**body, **present(temperature=request.config.temperature)}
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


_BLOCKS = ("thinking", "redacted_thinking")
_FIELDS = ("thinking_blocks", "reasoning_details")  # in which LiteLLM and OpenRouter carry the blocks


def may_sign(body: Json) -> bool:
    """Of a request in one of OpenAI's protocols, which a gateway may pass to such a model."""
    carried = any(message.get(name) for message in objects(body.get("messages")) for name in _FIELDS)
    return carried or bool(body.get("thinking")) or "claude" in text_of(body.get("model")).lower()


def is_stale(error: bytes) -> bool:
    """Whether a server's refusal is of the signed thinking that it was sent back."""
    return b"signature" in (said := error.lower()) or (b"thinking" in said and b"block" in said)


def unsigned(body: Json) -> Json | None:
    """A copy without the thinking of earlier turns. None if it holds none."""
    messages = listed(body.get("messages"))
    bare = [_unsigned(message) for message in messages]
    return None if bare == messages else {**body, "messages": [one for one in bare if one is not None]}


def _unsigned(message: Any) -> Any:
    if obj(message).get("role") != "assistant":
        return message
    message = without(message, *_FIELDS)
    if not (blocks := listed(message.get("content"))):
        return message
    kept = [block for block in blocks if obj(block).get("type") not in _BLOCKS]
    return {**message, "content": kept} if kept or message.get("tool_calls") else None


JSON_FORMATS = ("json_object", "json_schema")
_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def chosen(choice: Any) -> tuple[Literal["auto", "none", "required"], set[str] | None]:
    """The mode of a `tool_choice`, and the names that it is limited to, if any."""
    if not isinstance(choice, dict):
        return "none" if choice == "none" else "required" if choice in ("required", "any") else "auto", None
    if choice.get("type") != "allowed_tools":
        return "required", {name_of(choice)}
    allowed = _allowed(choice)
    return chosen(str(allowed.get("mode")))[0], names(listed(allowed.get("tools")))


def _allowed(choice: Json) -> Json:
    """Chat Completions nests what Responses keeps flat."""
    return obj(choice.get("allowed_tools")) or choice


def _allowing(choice: Json, **fields: Any) -> Json:
    allowed = {**_allowed(choice), **fields}
    return {**choice, "allowed_tools": allowed} if obj(choice.get("allowed_tools")) else allowed


def retooled(body: Json, view: View, request: Request) -> Json:
    kept = names(request.tools)
    if kept != names(view.tools):
        steered = view.signed and body.get("tools")
        body = _steered(body, kept, request.config.must_call) if steered else _narrowed(body, kept)
    return {**body, **_requiring(body)} if request.config.must_call and kept else body


def _steered(body: Json, kept: set[str], must_call: bool) -> Json:
    """The tools stay as they are. Only a model that signs needs this, and some servers ignore it."""
    if not kept:
        return {**body, "tool_choice": "none"}
    chat = "messages" in body
    if must_call and len(kept) == 1:
        named = {"name": min(kept)}
        return {**body, "tool_choice": {"type": "function", **({"function": named} if chat else named)}}
    return limited_in_words(body, "messages" if chat else "input", kept)


def _narrowed(body: Json, kept: set[str]) -> Json:
    for field, *settings in (("tools", "tool_choice", "parallel_tool_calls"), ("functions", "function_call")):
        tools = among(body.get(field), kept)
        body = {**body, field: tools} if tools else without(body, field, *settings)
    if (choice := obj(body.get("tool_choice"))).get("type") == "allowed_tools":
        body["tool_choice"] = _allowing(choice, tools=among(_allowed(choice).get("tools"), kept))
    return body


def _requiring(body: Json) -> Json:
    choice = body.get("tool_choice")
    if not body.get("tools"):  # the legacy field can require a function only by name
        legacy = listed(body.get("functions"))
        return {"function_call": {"name": name_of(legacy[0])}} if len(legacy) == 1 else {}
    if not isinstance(choice, dict):
        return {"tool_choice": "required"}
    return (
        {"tool_choice": _allowing(choice, mode="required")} if choice.get("type") == "allowed_tools" else {}
    )


def error(status: int, code: str, message: str) -> Json:
    kind = _ERRORS.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
