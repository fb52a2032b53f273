"""Reading and editing Anthropic Messages requests and replies in place."""

import json
from collections.abc import Iterator
from copy import deepcopy
from typing import Literal

from knowdo.core.conversation import ToolCall
from knowdo.core.model import Request, Usage
from knowdo.core.types import Json
from knowdo.providers.anthropic import FORMAT, assemble
from knowdo.providers.common import count, obj, objects, text_of
from knowdo.providers.dialects.base import (
    COMPACTION,
    IMPROPER,
    PROVIDER_TOOLS,
    STORED,
    UNREAD_TOOLS,
    Change,
    Dialect,
    Path,
    Placed,
    View,
    add_to,
    after_thinking,
    call,
    first_reason,
    functions,
    has_role,
    is_list_of,
    is_text,
    limited_in_words,
    listed,
    name_of,
    names,
    placed,
    replaced,
    retexted,
    reworded,
)
from knowdo.providers.sse import restreamed

_START, _DELTA, _STOP = "content_block_start", "content_block_delta", "content_block_stop"


def edited(body: Json, change: Change) -> Json:
    body = deepcopy(body)
    if change.text is not None:
        body["content"] = replaced(body["content"], _new_text(body, change.text), {"type": "text"})
    if change.call:
        position, name, arguments = change.call
        uses = [block for block in objects(body["content"]) if block.get("type") == "tool_use"]
        uses[position].update(name=name, input=_input(arguments))
    return body


def _new_text(body: Json, text: str) -> str:
    return after_thinking(text_of([*filter(is_text, body["content"])]), text)


def _input(arguments: str) -> Json:
    parsed = ToolCall("", "", arguments).parsed()
    if parsed is None:
        raise ValueError("a call's arguments must be a JSON object")
    return parsed


def edited_stream(text: str, change: Change) -> str:
    def edit(events: list[Json]) -> list[Json]:
        if change.call:
            position, name, arguments = change.call
            start = _starts(events, "tool_use")[position]
            start["content_block"].update(name=name, input={})
            delta = {"type": "input_json_delta", "partial_json": json.dumps(_input(arguments))}
            events = [*_refilled(events, start, delta)]
        if change.text is not None:
            events = _reindexed(_with_text(events, _new_text(assemble(events), change.text)))
        return events

    return restreamed(text, edit)


def _starts(events: list[Json], kind: str) -> list[Json]:
    """In the order of `assemble`, which is that of their indices."""
    starts = {count(event.get("index")): event for event in events if event.get("type") == _START}
    return [e for _, e in sorted(starts.items()) if obj(e.get("content_block")).get("type") == kind]


def _block(event: Json) -> int | None:
    return count(event.get("index")) if event.get("type") in (_START, _DELTA, _STOP) else None


def _refilled(events: list[Json], start: Json, delta: Json) -> Iterator[Json]:
    """With one delta in place of all those of a block."""
    for event in events:
        if event.get("type") != _DELTA or _block(event) != _block(start):
            yield event
        if event is start:
            yield {"type": _DELTA, "index": _block(start), "delta": delta}


def _with_text(events: list[Json], text: str) -> list[Json]:
    starts = _starts(events, "text")
    dropped = set(map(_block, starts[1:] if text.strip() else starts))
    unused = 1 + max(_block(event) or 0 for event in events)
    events = [event for event in events if _block(event) not in dropped]
    if not text.strip():
        return events
    if not starts:
        later = [*_starts(events, "tool_use"), *(e for e in events if e.get("type") == "message_delta")]
        at = events.index(later[0]) if later else 1
        starts = [{"type": _START, "index": unused, "content_block": {"type": "text"}}]
        events[at:at] = [starts[0], {"type": _STOP, "index": unused}]
    starts[0]["content_block"] = retexted(starts[0]["content_block"], "")
    return [*_refilled(events, starts[0], {"type": "text_delta", "text": text})]


def _reindexed(events: list[Json]) -> list[Json]:
    """The SDKs take an index for a position among the blocks begun so far."""
    positions: dict[int, int] = {}
    for event in events:
        if (block := _block(event)) is not None:
            event["index"] = positions.setdefault(block, len(positions))
    return events


# Any other type, including one not yet invented, is taken to run at the provider.
_CLIENT_RUNS = ("custom", "bash_", "text_editor_", "computer_", "browser_", "memory_", "wait_")
_UNSPOKEN = ("thinking", "redacted_thinking", "tool_use")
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


def view(body: Json) -> View:
    messages = tuple(found.message for found in _messages(body))
    defined, choice = objects(body.get("tools")), obj(body.get("tool_choice"))
    own = [tool for tool in defined if text_of(tool.get("type") or "custom").startswith(_CLIENT_RUNS)]
    mode = _MODES.get(text_of(choice.get("type")), "auto")
    tools = functions(own, {name_of(choice)} if choice.get("type") == "tool" else None, "input_schema")
    hands_off = first_reason(
        messages,
        (not body.get("messages") or not is_list_of(body["messages"], has_role), IMPROPER),
        (body.get("mcp_servers") or len(own) < len(defined), PROVIDER_TOOLS),
        (any("_toolset_" in text_of(tool.get("type")) for tool in own), UNREAD_TOOLS),
        (body.get("thread"), STORED),
        (body.get("compaction"), COMPACTION),
        (body.get("fallback_credit_token"), "a retry that must match its original"),
        (not is_list_of(body.get("tools") or [], name_of) or (mode == "required" and not tools), IMPROPER),
    )
    structured = bool(obj(body.get("output_config")).get("format") or body.get("output_format"))
    signed = obj(body.get("thinking")).get("type") != "disabled"  # newer models think unless told not to
    return View(messages, tools, mode, structured, hands_off, signed)


def _messages(body: Json) -> Iterator[Placed]:
    if body.get("system"):
        yield placed("system", body["system"], ("system",))
    for at, message in enumerate(listed(body.get("messages"))):
        if has_role(message):
            yield from _turn(message["role"], message.get("content"), ("messages", at, "content"))


def _turn(role: str, content: object, path: Path) -> Iterator[Placed]:
    blocks = [obj(block) for block in listed(content)]
    if role == "assistant" and blocks:
        uses = [block for block in blocks if block.get("type") == "tool_use"]
        calls = [call(use.get("id"), use.get("name"), use.get("input")) for use in uses]
        spoken = [block for block in blocks if block.get("type") not in _UNSPOKEN]
        yield placed(role, spoken, path, **{"tool_calls": calls} if calls else {})
        return
    others = [block for block in blocks if block.get("type") != "tool_result"]
    if len(others) == len(blocks):
        yield placed(role, content, path)
        return
    for at, block in enumerate(blocks):
        if block.get("type") == "tool_result":
            call_id = text_of(block.get("tool_use_id"))
            yield placed("tool", block.get("content"), (*path, at, "content"), tool_call_id=call_id)
    if others:  # a harness's reminders, not a human's words
        yield placed("tool", others, path, tool_call_id="")


def rewritten(body: Json, view: View, request: Request) -> Json:
    body = reworded(body, [*_messages(body)], request, "messages", lambda role: {"type": "text"})
    kept, choice = names(request.tools), obj(body.get("tool_choice"))
    # The tools stay defined: signed thinking depends on them, and so do calls in the history and the cache.
    if kept != names(view.tools):
        if not kept:
            return {**body, "tool_choice": {"type": "none"}}
        if request.config.must_call and len(kept) == 1:
            return {**body, "tool_choice": {**choice, "type": "tool", "name": min(kept)}}
        body = limited_in_words(body, "messages", kept)
    if request.config.must_call and kept and choice.get("type") != "tool":
        body["tool_choice"] = {**choice, "type": "any"}
    return body


def usage(used: Usage) -> Json:
    details = {"output_tokens_details": {"thinking_tokens": used.reasoning}} if used.reasoning else {}
    return {
        "input_tokens": max(0, used.input - used.cached),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": used.cached,
        "output_tokens": used.output,
        **details,
    }


def add_usage(payload: Json, extra: Json) -> bool:
    """A field of `message_delta` replaces that of `message_start`; one that it leaves out must stay out."""
    if payload.get("type") == "message_delta":
        own = obj(payload.get("usage"))
        extra = {name: value for name, value in extra.items() if own.get(name) is not None}
    return add_to(payload.get("message"), extra) or add_to(payload, extra)


def error(status: int, code: str, message: str) -> Json:
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, "details": {"error_code": code}}}


DIALECT = Dialect(
    "messages", "anthropic", FORMAT, view, rewritten, edited, edited_stream, usage, add_usage, error
)
