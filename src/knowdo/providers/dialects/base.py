"""What the dialects share. An edit touches only what it must, so that unknown fields pass through."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple, cast

from knowdo.core.conversation import Conversation, Message, ToolCall, ToolSpec
from knowdo.core.model import ModelOutput, Request, Usage
from knowdo.core.thinking import split_reasoning
from knowdo.core.types import Json
from knowdo.providers.common import (
    WireFormat,
    arguments_text,
    drop_none,
    is_thought,
    join_lines,
    obj,
    objects,
    text_of,
)

_TEXT_METADATA = ("annotations", "citations", "logprobs")
# The values of `RequestView.unsafe_reason` that several dialects use. The decision log stores them.
IMPROPER = "not a proper request"
PROVIDER_TOOLS = "provider-run tools"
UNREAD_TOOLS = "tools that are not plain functions"
STORED = "stored conversation"
COMPACTION = "compaction"
PREFILL = "prefill"
STORED_PROMPT = "stored prompt"
INPUT_TOOLS = "tools defined in the input"
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_THINKING_FIELDS = ("thinking_blocks", "reasoning_details")  # where LiteLLM and OpenRouter put the blocks
JSON_FORMATS = ("json_object", "json_schema")
_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
JsonPath = tuple[str | int, ...]


@dataclass(frozen=True)
class RequestView(Conversation):
    """A client's request as remedies read it.

    Content that is all text is a string, and the tools are those that the client runs itself.
    """

    tool_choice: Literal["auto", "none", "required"] = "auto"
    """If the request requires a call to certain tools, `tools` holds only those."""
    structured: bool = False
    """The reply's text must be JSON."""
    unsafe_reason: str = ""
    """Why the request cannot safely be changed or repeated, in a few fixed words. Empty if it can."""
    signs_thinking: bool = False
    """The model may sign its thinking over the system prompt and the tools, so those must never change."""
    has_stored_history: bool = False
    """The provider holds the earlier turns, and `messages` has only the new one."""


@dataclass(frozen=True)
class ReplyEdit:
    """What must change in a reply. A call is named by its position in the reply's `tool_calls`."""

    text: str | None = None
    """Replaces all of the reply's text. Reasoning stays."""
    calls: Mapping[int, tuple[str, str]] = field(default_factory=dict)
    """The new name and arguments of each call that is changed."""
    dropped: frozenset[int] = frozenset()
    """The calls that are removed."""

    def __bool__(self) -> bool:
        return self.text is not None or bool(self.calls or self.dropped)

    @classmethod
    def between(cls, reply: ModelOutput, text: str, calls: Sequence[ToolCall]) -> "ReplyEdit":
        """The edit that gives a reply this text and these calls.

        Calls are matched by id. They may be changed or left out, and adding or moving one is a ValueError.
        """
        remaining, changed, kept = iter(enumerate(reply.tool_calls)), {}, set()
        for call in calls:
            at, old = next(((at, old) for at, old in remaining if old.id == call.id), (0, None))
            if old is None:
                raise ValueError("a call cannot be added to a reply, or moved within it")
            kept.add(at)
            if call != old:
                changed[at] = call.name, call.arguments
        dropped = frozenset(range(len(reply.tool_calls))) - kept
        return cls(None if text == reply.text else text, changed, dropped)


@dataclass(frozen=True)
class Dialect:
    """The functions that read and edit the requests and replies of one protocol."""

    name: str
    kind: str
    """The kind of model that speaks it, as in `openai:NAME`."""
    format: WireFormat
    view: Callable[[Json], RequestView]
    """Reads any JSON object. One that is not a valid request gets an `unsafe_reason`."""
    rewrite_request: Callable[[Json, RequestView, Request], Json]
    """Copies a request's body, with other messages, tools, `must_call` or temperature."""
    edit_reply: Callable[[Json, ReplyEdit], Json]
    """Copies a reply's body, with the edit made."""
    edit_stream: Callable[[str, ReplyEdit], str]
    """Makes the edit in the text of a whole stream."""
    hides_calls: Callable[[ModelOutput, Iterable[Json]], bool]
    """Whether a client could read a call that a parsed reply lacks, from its body or its stream's events."""
    usage: Callable[[Usage], Json]
    """Writes token counts in this protocol's shape."""
    add_usage: Callable[[Json, Json], bool]
    """Adds usage of that shape to a body or an event, in place. Returns False if that has no usage."""
    error: Callable[[int, str, str], Json]
    """Writes an error's body from a status, a code and a message."""


def comparable(calls: Iterable[ToolCall]) -> list[object]:
    """The name and arguments of each call, in a form in which the spacing of the JSON does not matter."""
    return [(call.name, call.arguments if call.parsed() is None else call.parsed()) for call in calls]


def lacks_calls(reply: ModelOutput, other: ModelOutput) -> bool:
    """Whether another reading of a response has a call that the reply does not."""
    known = comparable(reply.tool_calls)
    return any(call not in known for call in comparable(other.tool_calls))


def is_text(part: Any) -> bool:
    """Whether a content part is text that the user sees, and not a thought."""
    typed = obj(part).get("type") in ("text", "input_text", "output_text")
    return typed and isinstance(part.get("text"), str) and not is_thought(part)


def _flatten(content: Any) -> str | list[Any]:
    if not isinstance(content, list):
        return text_of(content)
    return join_lines(*(part["text"] for part in content)) if all(map(is_text, content)) else content


def with_text(part: Json, text: str) -> Json:
    """A copy of a part with new text, and without the citations and logprobs of the old text."""
    return {**part, **{name: [] for name in _TEXT_METADATA if part.get(name)}, "text": text}


def _append_text_part(parts: list[Any], text: str, blank: Json) -> list[Any]:
    """Add a text part ahead of any calls. Blank text adds none, since Anthropic refuses such a part."""
    at = next((at for at, part in enumerate(parts) if obj(part).get("type") == "tool_use"), len(parts))
    return [*parts[:at], {**blank, "text": text}, *parts[at:]] if text.strip() else parts


def replace_text_parts(parts: list[Any], text: str, blank: Json) -> list[Any]:
    """Replace all text parts with one, where the first was. It keeps any cache marker of the others."""
    first = next((at for at, part in enumerate(parts) if is_text(part)), None)
    if first is None:
        return _append_text_part(parts, text, blank)
    merged = {name: value for part in filter(is_text, parts) for name, value in part.items()}
    others = [part for part in parts if not is_text(part)]
    return [*others[:first], with_text(merged, text), *others[first:]] if text.strip() else others


def replace_answer(old: str, text: str) -> str:
    """Replace the answer in `old` with `text`, and keep any inline thinking before it."""
    thought, answer = split_reasoning(old)
    if not thought:
        return text
    before, _, after = old.rstrip().rpartition(answer) if answer else (old, "", "")
    if split_reasoning(new := before + text + after) == (thought, text.strip()):
        return new
    return f"<think>{thought}</think>\n\n{text}"


def sum_usage(first: Json, second: Json) -> Json:
    """Add two usage objects. Numbers add at any depth, and `second` fills in what `first` lacks."""
    return {**first, **{name: _sum(first.get(name), value) for name, value in second.items()}}


def add_usage_to(holder: Any, extra: Json) -> bool:
    """Add to the `usage` in `holder`. Returns False if it has none."""
    if not isinstance(holder, dict) or not isinstance(holder.get("usage"), dict):
        return False
    holder["usage"] = sum_usage(holder["usage"], extra)
    return True


def _sum(own: Any, extra: Any) -> Any:
    if own is None:
        return deepcopy(extra)
    if isinstance(own, dict) and isinstance(extra, dict):
        return sum_usage(own, extra)
    return own + extra if type(own) in (int, float) and type(extra) in (int, float) else own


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


def as_list(value: Any) -> list[Any]:
    """The value if it is a list, and otherwise an empty one."""
    return value if isinstance(value, list) else []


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


def tool_name(tool: Any) -> str:
    """The name in a tool's definition or in a `tool_choice`, in any dialect."""
    name = tool_definition(tool).get("name")
    return name if isinstance(name, str) else ""


def tool_definition(tool: Any) -> Json:
    """The object that holds a tool's name, which Chat Completions nests and the others do not."""
    return obj(obj(tool).get("function")) or obj(obj(tool).get("custom")) or obj(tool)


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


def tool_names(tools: Sequence[Any]) -> set[str]:
    """The names of tools in any dialect."""
    return set(map(tool_name, tools))


def _filter_tools(tools: Any, kept: set[str]) -> list[Any]:
    return [tool for tool in as_list(tools) if tool_name(tool) in kept]


def restrict_tools_in_prompt(body: Json, key: str, kept: set[str]) -> Json:
    """Tell the model which tools it may call, where all must stay defined and `tool_choice` cannot say."""
    return _append_messages(
        body, key, [{"role": "user", "content": f"Call no tool other than: {', '.join(sorted(kept))}."}]
    )


def without(body: Json, *fields: str) -> Json:
    """A copy of an object without these keys."""
    return {name: value for name, value in body.items() if name not in fields}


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
        return _append_text_part(node, new.removeprefix(old), blank)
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


def openai_error(status: int, code: str, message: str) -> Json:
    """An error's body in the shape of OpenAI's protocols."""
    kind = _ERRORS.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
