"""What the dialects share in reading and rewriting requests."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple, cast

from knowdo.core.conversation import Message, ToolSpec
from knowdo.core.model import Request
from knowdo.core.types import Json
from knowdo.providers.common import arguments_text, drop_none, join_lines, obj, objects, text_of
from knowdo.providers.dialects.base import (
    IMPROPER,
    PREFILL,
    RequestView,
    append_text_part,
    as_list,
    is_text,
    replace_text_parts,
    tool_definition,
    tool_name,
    tool_names,
    without,
)

_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_THINKING_FIELDS = ("thinking_blocks", "reasoning_details")  # where LiteLLM and OpenRouter put the blocks
JSON_FORMATS = ("json_object", "json_schema")
JsonPath = tuple[str | int, ...]


class LocatedMessage(NamedTuple):
    """A message as remedies read it, and where its content is in the request's body."""

    message: Message
    path: JsonPath


def locate_message(role: str, content: Any, path: JsonPath, **more: Any) -> LocatedMessage:
    """Build a `LocatedMessage`. Content that is all text becomes a string."""
    return LocatedMessage(cast(Message, {"role": role, "content": _flatten(content), **more}), path)


def has_role(message: Any) -> bool:
    """Whether a value is a message with a role."""
    return isinstance(obj(message).get("role"), str)


def _flatten(content: Any) -> str | list[Any]:
    if not isinstance(content, list):
        return text_of(content)
    return join_lines(*(part["text"] for part in content)) if all(map(is_text, content)) else content


def is_list_of(value: Any, proper: Callable[[Any], object]) -> bool:
    """Whether the value is a list whose items all pass a test."""
    return isinstance(value, list) and all(map(proper, value))


def tool_call_json(call_id: Any, name: Any, arguments: Any) -> Json:
    """A call in the Chat Completions shape, from values of any type."""
    try:
        written = arguments_text(arguments)
    except RecursionError:
        written = ""
    function = {"name": text_of(name), "arguments": written}
    return {"id": text_of(call_id), "type": "function", "function": function}


def tool_specs(
    tools: Sequence[Any], only: set[str] | None, schema: str = "parameters"
) -> tuple[ToolSpec, ...]:
    """The tools in the Chat Completions shape. If `only` is given, tools with other names are left out."""
    found: list[ToolSpec] = []
    for tool in tools:
        if (name := tool_name(tool)) and (only is None or name in only):
            description, parameters = (
                tool_definition(tool).get("description"),
                tool_definition(tool).get(schema),
            )
            function = drop_none(
                name=name,
                description=description if isinstance(description, str) else None,
                parameters=parameters if isinstance(parameters, dict) else None,
            )
            found.append({"type": "function", "function": function})
    return tuple(found)


def _filter_tools(tools: Any, kept: set[str]) -> list[Any]:
    return [tool for tool in as_list(tools) if tool_name(tool) in kept]


def restrict_tools_in_prompt(body: Json, key: str, kept: set[str]) -> Json:
    """Tell the model which tools it may call, where all must stay defined and `tool_choice` cannot say."""
    return _append_messages(
        body, key, [{"role": "user", "content": f"Call no tool other than: {', '.join(sorted(kept))}."}]
    )


def first_unsafe_reason(messages: Sequence[Message], *reasons: tuple[object, str]) -> str:
    """The first reason whose condition holds, of the dialect's own and then those that all share."""
    common = (not messages, IMPROPER), (messages and messages[-1]["role"] == "assistant", PREFILL)
    return next((reason for holds, reason in (*reasons, *common) if holds), "")


def rewrite_messages(
    body: Json,
    found: Sequence[LocatedMessage],
    request: Request,
    key: str,
    empty_part: Callable[[str], Json],
    tool_turns: Callable[[tuple[Message, ...]], list[Json]],
) -> Json:
    """A copy of the body with the request's messages and temperature. It shares all that is unchanged.

    Further messages go at the end of `body[key]`. `empty_part` gives an empty text part for a role, and
    `tool_turns` writes calls and their results in the dialect's own form.
    """
    body = {**body, **drop_none(temperature=request.config.temperature)}
    for (old, path), new in zip(found, request.messages, strict=False):
        if new["content"] != old["content"]:
            texts = text_of(old["content"]), text_of(new["content"])
            body = _write_at(body, path, *texts, empty_part(old["role"]))
    more: list[Json] = []
    for uses_tools, run in groupby(request.messages[len(found) :], _is_tool_turn):
        if uses_tools:
            more += tool_turns(tuple(run))
        else:
            more += ({"role": message["role"], "content": message["content"]} for message in run)
    return _append_messages(body, key, more) if more else body


def _is_tool_turn(message: Message) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))


def _append_messages(body: Json, key: str, more: list[Json]) -> Json:
    own = body.get(key)
    before = [{"role": "user", "content": own}] if isinstance(own, str) else as_list(own)
    return {**body, key: [*before, *more]}


def _write_at(node: Any, path: JsonPath, old: str, new: str, blank: Json) -> Any:
    if path:
        copy, step = node.copy(), path[0]
        copy[step] = _write_at(
            node.get(step) if isinstance(node, dict) else node[step], path[1:], old, new, blank
        )
        return copy
    if not isinstance(node, list):
        return new
    if new.startswith(old):  # the old parts stay, so that a cache of them stays valid
        return append_text_part(node, new.removeprefix(old), blank)
    return replace_text_parts(node, new, blank) or new


def may_sign_thinking(body: Json) -> bool:
    """Whether a request in one of OpenAI's protocols may reach a model that signs its thinking."""
    carried = any(message.get(name) for message in objects(body.get("messages")) for name in _THINKING_FIELDS)
    return carried or bool(body.get("thinking")) or "claude" in text_of(body.get("model")).lower()


def is_signature_error(error: bytes) -> bool:
    """Whether an error says that the signed thinking in the request was not accepted."""
    return b"signature" in (said := error.lower()) or (b"thinking" in said and b"block" in said)


def without_thinking(body: Json) -> Json | None:
    """A copy of a request without the thinking of earlier turns, or None if it has none."""
    messages = as_list(body.get("messages"))
    bare = [_message_without_thinking(message) for message in messages]
    return None if bare == messages else {**body, "messages": [one for one in bare if one is not None]}


def _message_without_thinking(message: Any) -> Any:
    if obj(message).get("role") != "assistant":
        return message
    message = without(message, *_THINKING_FIELDS)
    if not (blocks := as_list(message.get("content"))):
        return message
    kept = [block for block in blocks if obj(block).get("type") not in _THINKING_BLOCKS]
    return {**message, "content": kept} if kept or message.get("tool_calls") else None


def read_tool_choice(choice: Any) -> tuple[Literal["auto", "none", "required"], set[str] | None]:
    """The mode of one of OpenAI's `tool_choice` values, and any names that it is limited to."""
    if not isinstance(choice, dict):
        return "none" if choice == "none" else "required" if choice in ("required", "any") else "auto", None
    if choice.get("type") != "allowed_tools":
        return "required", {tool_name(choice)}
    allowed = _allowed_tools(choice)
    return read_tool_choice(str(allowed.get("mode")))[0], tool_names(as_list(allowed.get("tools")))


def _allowed_tools(choice: Json) -> Json:
    """The object that lists the allowed tools, which Chat Completions nests and Responses does not."""
    return obj(choice.get("allowed_tools")) or choice


def _with_allowed_tools(choice: Json, **fields: Any) -> Json:
    allowed = {**_allowed_tools(choice), **fields}
    return {**choice, "allowed_tools": allowed} if obj(choice.get("allowed_tools")) else allowed


def rewrite_openai_tools(body: Json, view: RequestView, request: Request) -> Json:
    """A copy of a body in one of OpenAI's protocols, with the request's tools and `must_call`."""
    kept = tool_names(request.tools)
    if kept != tool_names(view.tools):
        steered = view.signs_thinking and body.get("tools")
        body = (
            _restrict_by_tool_choice(body, kept, request.config.must_call)
            if steered
            else _remove_other_tools(body, kept)
        )
    return {**body, **_require_call(body)} if request.config.must_call and kept else body


def _restrict_by_tool_choice(body: Json, kept: set[str], must_call: bool) -> Json:
    """Leave the tools defined. A model that signs its thinking needs this, but some servers ignore it."""
    if not kept:
        return {**body, "tool_choice": "none"}
    chat = "messages" in body
    if must_call and len(kept) == 1:
        named = {"name": min(kept)}
        return {**body, "tool_choice": {"type": "function", **({"function": named} if chat else named)}}
    return restrict_tools_in_prompt(body, "messages" if chat else "input", kept)


def _remove_other_tools(body: Json, kept: set[str]) -> Json:
    for key, *settings in (("tools", "tool_choice", "parallel_tool_calls"), ("functions", "function_call")):
        tools = _filter_tools(body.get(key), kept)
        body = {**body, key: tools} if tools else without(body, key, *settings)
    if (choice := obj(body.get("tool_choice"))).get("type") == "allowed_tools":
        body["tool_choice"] = _with_allowed_tools(
            choice, tools=_filter_tools(_allowed_tools(choice).get("tools"), kept)
        )
    return body


def _require_call(body: Json) -> Json:
    choice = body.get("tool_choice")
    if not body.get("tools"):  # the legacy field can require a function only by name
        legacy = as_list(body.get("functions"))
        return {"function_call": {"name": tool_name(legacy[0])}} if len(legacy) == 1 else {}
    if not isinstance(choice, dict):
        return {"tool_choice": "required"}
    return (
        {"tool_choice": _with_allowed_tools(choice, mode="required")}
        if choice.get("type") == "allowed_tools"
        else {}
    )
