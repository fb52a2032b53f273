"""Reading and editing Anthropic Messages requests and replies in place."""

import json
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Literal

from knowdo.core.conversation import Message, ToolCall
from knowdo.core.model import ModelOutput, Request, Usage
from knowdo.core.types import Json
from knowdo.providers.anthropic import FORMAT, assemble
from knowdo.providers.common import Params, count, obj, objects, text_of
from knowdo.providers.dialects.anthropic_stream import DELTA, START, STOP, STREAM
from knowdo.providers.dialects.base import (
    COMPACTION,
    IMPROPER,
    PROVIDER_TOOLS,
    STORED,
    UNREAD_TOOLS,
    Dialect,
    ReplyEdit,
    RequestView,
    add_usage_to,
    as_list,
    is_text,
    lacks_calls,
    replace_answer,
    replace_text_parts,
    tool_name,
    tool_names,
    with_text,
)
from knowdo.providers.dialects.requests import (
    JsonPath,
    LocatedMessage,
    first_unsafe_reason,
    has_role,
    is_list_of,
    locate_message,
    restrict_tools_in_prompt,
    rewrite_messages,
    tool_call_json,
    tool_specs,
)
from knowdo.providers.sse import restreamed

# Any other type, including one not yet invented, is taken to run at the provider.
_CLIENT_RUNS = ("custom", "bash_", "text_editor_", "computer_", "browser_", "memory_", "wait_")
_NOT_CONTENT = ("thinking", "redacted_thinking", "tool_use")
_MODES: dict[str, Literal["auto", "none", "required"]] = {
    "none": "none",
    "any": "required",
    "tool": "required",
}
_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def edit_reply(body: Json, edit: ReplyEdit) -> Json:
    """A copy of a reply's body with the edit made."""
    body = deepcopy(body)
    if edit.text is not None:
        body["content"] = replace_text_parts(body["content"], _new_text(body, edit.text), {"type": "text"})
    calls = [block for block in objects(body["content"]) if block.get("type") == "tool_use"]
    for at, (name, arguments) in edit.calls.items():
        calls[at].update(name=name, input=_input(arguments))
    if dropped := {id(calls[at]) for at in edit.dropped}:
        body["content"] = [block for block in body["content"] if id(block) not in dropped]
        if len(dropped) == len(calls):
            _end_turn(body)
    return body


def _end_turn(holder: Json) -> None:
    if holder.get("stop_reason") == "tool_use":
        holder["stop_reason"] = "end_turn"


def _new_text(body: Json, text: str) -> str:
    return replace_answer(text_of([*filter(is_text, body["content"])]), text)


def _input(arguments: str) -> Json:
    parsed = ToolCall("", "", arguments).parsed()
    if parsed is None:
        raise ValueError("a call's arguments must be a JSON object")
    return parsed


def edit_stream(text: str, edit: ReplyEdit) -> str:
    """A whole stream with the edit made. Events that need no change keep their text."""

    def edit_events(events: list[Json]) -> list[Json]:
        calls = _block_starts(events, "tool_use")
        for at, (name, arguments) in edit.calls.items():
            calls[at]["content_block"].update(name=name, input={})
            delta = {"type": "input_json_delta", "partial_json": json.dumps(_input(arguments))}
            events = [*_replace_deltas(events, calls[at], delta)]
        if edit.text is not None:
            events = _replace_streamed_text(events, _new_text(assemble(events), edit.text))
        dropped = {_block_index(calls[at]) for at in edit.dropped}
        events = [event for event in events if _block_index(event) not in dropped]
        for event in events if edit.calls or dropped else ():
            message = obj(event.get("message"))
            if message.get("content"):  # some servers also put the whole reply in `message_start`
                message["content"] = []
            if len(dropped) == len(calls):
                _end_turn(message)
                _end_turn(obj(event.get("delta")))
        return _renumber_blocks(events) if dropped or edit.text is not None else events

    return restreamed(text, edit_events)


def _block_starts(events: list[Json], kind: str) -> list[Json]:
    """The events that start blocks of this type, in the order of their indices, as `assemble` reads them."""
    starts = {count(event.get("index")): event for event in events if event.get("type") == START}
    return [e for _, e in sorted(starts.items()) if obj(e.get("content_block")).get("type") == kind]


def _block_index(event: Json) -> int | None:
    return count(event.get("index")) if event.get("type") in (START, DELTA, STOP) else None


def _replace_deltas(events: list[Json], start: Json, delta: Json) -> Iterator[Json]:
    """The events, with one delta in place of all those of a block."""
    for event in events:
        if event.get("type") != DELTA or _block_index(event) != _block_index(start):
            yield event
        if event is start:
            yield {"type": DELTA, "index": _block_index(start), "delta": delta}


def _replace_streamed_text(events: list[Json], text: str) -> list[Json]:
    starts = _block_starts(events, "text")
    dropped = set(map(_block_index, starts[1:] if text.strip() else starts))
    unused = 1 + max(_block_index(event) or 0 for event in events)
    events = [event for event in events if _block_index(event) not in dropped]
    if not text.strip():
        return events
    if not starts:
        later = [*_block_starts(events, "tool_use"), *(e for e in events if e.get("type") == "message_delta")]
        at = events.index(later[0]) if later else 1
        starts = [{"type": START, "index": unused, "content_block": {"type": "text"}}]
        events[at:at] = [starts[0], {"type": STOP, "index": unused}]
    starts[0]["content_block"] = with_text(starts[0]["content_block"], "")
    return [*_replace_deltas(events, starts[0], {"type": "text_delta", "text": text})]


def _renumber_blocks(events: list[Json]) -> list[Json]:
    """Close the gaps between indices, since the SDKs take an index for a position among the blocks so far."""
    positions: dict[int, int] = {}
    for event in events:
        if (block := _block_index(event)) is not None:
            event["index"] = positions.setdefault(block, len(positions))
    return events


def hides_calls(reply: ModelOutput, events: Iterable[Json]) -> bool:
    """Whether a stream starts more calls than the reply has, or lists another one in `message_start`."""
    events = list(events)
    started = [event for event in events if obj(event.get("content_block")).get("type") == "tool_use"]
    contents = (obj(event["message"]).get("content") for event in events if "message" in event)
    return len(started) > len(reply.tool_calls) or any(
        lacks_calls(reply, FORMAT.parse({"content": objects(content)})) for content in contents
    )


def view(body: Json) -> RequestView:
    """Read a request's body as a conversation."""
    messages = tuple(found.message for found in _messages(body))
    defined, choice = objects(body.get("tools")), obj(body.get("tool_choice"))
    own = [tool for tool in defined if text_of(tool.get("type") or "custom").startswith(_CLIENT_RUNS)]
    mode = _MODES.get(text_of(choice.get("type")), "auto")
    tools = tool_specs(own, {tool_name(choice)} if choice.get("type") == "tool" else None, "input_schema")
    unsafe_reason = first_unsafe_reason(
        messages,
        (not body.get("messages") or not is_list_of(body["messages"], has_role), IMPROPER),
        (body.get("mcp_servers") or len(own) < len(defined), PROVIDER_TOOLS),
        (any("_toolset_" in text_of(tool.get("type")) for tool in own), UNREAD_TOOLS),
        (body.get("thread"), STORED),
        (body.get("compaction"), COMPACTION),
        (body.get("fallback_credit_token"), "a retry that must match its original"),
        (not is_list_of(body.get("tools") or [], tool_name) or (mode == "required" and not tools), IMPROPER),
    )
    structured = bool(obj(body.get("output_config")).get("format") or body.get("output_format"))
    signs_thinking = (
        obj(body.get("thinking")).get("type") != "disabled"
    )  # newer models think unless told not to
    others = [text_of(tool.get("type")) for tool in defined if tool not in own]
    return RequestView(
        messages,
        tools,
        mode,
        structured,
        unsafe_reason,
        signs_thinking,
        unread_reason=STORED if body.get("thread") else "",
        unread_tools=(*others, *["mcp"] * bool(body.get("mcp_servers"))),
    )


def _messages(body: Json) -> Iterator[LocatedMessage]:
    if body.get("system"):
        yield locate_message("system", body["system"], ("system",))
    for at, message in enumerate(as_list(body.get("messages"))):
        if has_role(message):
            yield from _split_message(message["role"], message.get("content"), ("messages", at, "content"))


def _split_message(role: str, content: object, path: JsonPath) -> Iterator[LocatedMessage]:
    """One of Anthropic's messages as ours, in which each tool result is a message of its own."""
    blocks = [obj(block) for block in as_list(content)]
    if role == "assistant" and blocks:
        uses = [block for block in blocks if block.get("type") == "tool_use"]
        calls = [tool_call_json(use.get("id"), use.get("name"), use.get("input")) for use in uses]
        visible = [block for block in blocks if block.get("type") not in _NOT_CONTENT]
        yield locate_message(role, visible, path, **{"tool_calls": calls} if calls else {})
        return
    others = [block for block in blocks if block.get("type") != "tool_result"]
    if len(others) == len(blocks):
        yield locate_message(role, content, path)
        return
    for at, block in enumerate(blocks):
        if block.get("type") == "tool_result":
            more: Json = {"tool_call_id": text_of(block.get("tool_use_id"))}
            more |= {"is_error": True} if block.get("is_error") else {}
            yield locate_message("tool", block.get("content"), (*path, at, "content"), **more)
    if others:  # a harness's reminders, not a human's words
        yield locate_message("tool", others, path, tool_call_id="")


def rewrite_request(body: Json, view: RequestView, request: Request) -> Json:
    """A copy of a request's body with other messages, tools or settings."""
    body = rewrite_messages(
        body, [*_messages(body)], request, "messages", lambda role: {"type": "text"}, _tool_turns
    )
    kept, choice = tool_names(request.tools), obj(body.get("tool_choice"))
    # The tools stay defined: signed thinking depends on them, and so do calls in the history and the cache.
    if kept != tool_names(view.tools):
        if not kept:
            return {**body, "tool_choice": {"type": "none"}}
        if request.config.must_call and len(kept) == 1:
            return {**body, "tool_choice": {**choice, "type": "tool", "name": min(kept)}}
        body = restrict_tools_in_prompt(body, "messages", kept)
    if request.config.must_call and kept and choice.get("type") != "tool":
        body["tool_choice"] = {**choice, "type": "any"}
    return body


def _tool_turns(messages: tuple[Message, ...]) -> list[Json]:
    return as_list(FORMAT.build("", Request(messages), Params(0))["messages"])


def usage(used: Usage) -> Json:
    """Token counts in this protocol's shape."""
    details = {"output_tokens_details": {"thinking_tokens": used.reasoning}} if used.reasoning else {}
    return {
        "input_tokens": max(0, used.input - used.cached),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": used.cached,
        "output_tokens": used.output,
        **details,
    }


def add_usage(payload: Json, extra: Json) -> bool:
    """Add to the usage in a body or event.

    A count in `message_delta` replaces that of `message_start`, so one that it leaves out must stay out.
    """
    if payload.get("type") == "message_delta":
        own = obj(payload.get("usage"))
        extra = {name: value for name, value in extra.items() if own.get(name) is not None}
    return add_usage_to(payload.get("message"), extra) or add_usage_to(payload, extra)


def error(status: int, code: str, message: str) -> Json:
    """An error's body in this protocol's shape."""
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, "details": {"error_code": code}}}


DIALECT = Dialect(
    "messages",
    "anthropic",
    FORMAT,
    view,
    rewrite_request,
    edit_reply,
    edit_stream,
    hides_calls,
    usage,
    add_usage,
    error,
    STREAM,
)
