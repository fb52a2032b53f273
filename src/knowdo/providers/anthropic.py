"""The Anthropic Messages API."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from knowdo.core.conversation import SYSTEM_ROLES, Message, ToolCall, assistant_message
from knowdo.core.model import ModelOutput, Request, StopReason, Usage
from knowdo.core.thinking import split_reasoning
from knowdo.core.types import Json
from knowdo.providers.common import (
    MalformedReply,
    Params,
    WireFormat,
    arguments_text,
    count,
    drop_none,
    join_unique,
    obj,
    objects,
    reasoning_in_parts,
    text_of,
)
from knowdo.providers.content import (
    arguments_object,
    inline_data,
    is_logged,
    pair_results,
    text_part,
    think_prefix,
    translate_content,
    translate_tools,
    with_transcript,
)

_BLOCKS_KEY: Final = "anthropic_content"  # a turn's own blocks, whose signed thinking must go back unchanged
_BLANK = "[empty message]"
_FINISH: dict[str, StopReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refused",
    "schema_enforcement_failed": "error",
}


def headers(key: str | None) -> dict[str, str]:
    """The headers of a request.

    This API version is the one that compatible servers speak, and it takes a temperature.
    """
    return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}


def build(model: str, request: Request, params: Params) -> Json:
    """The body of a request."""
    turns = _with_legal_ids(pair_results(one for one in request.messages if one["role"] not in SYSTEM_ROLES))
    return drop_none(
        model=model,
        system=_system([one for one in request.messages if one["role"] in SYSTEM_ROLES]) or None,
        messages=_merge_results([*filter(None, map(_wire_message, turns))]),
        tools=translate_tools(request.tools, "anthropic", _tool) or None,
        tool_choice={"type": "any"} if request.config.must_call else None,
        max_tokens=params.max_tokens,
        temperature=params.temperature,
        output_config={"effort": params.reasoning_effort} if params.reasoning_effort else None,
        stream=params.stream or None,
    )


def _tool(function: Json) -> Json:
    return drop_none(
        name=function["name"],
        description=function.get("description"),
        input_schema=function.get("parameters") or {"type": "object", "properties": {}},
    )


def _system(messages: Sequence[Message]) -> str | list[Json]:
    """One string, unless a message has blocks of its own, which may hold cache markers."""
    if any(_BLOCKS_KEY in message for message in messages):
        return [block for message in messages for block in wire_blocks(message)]
    return "\n\n".join(text_of(_content(message)) for message in messages)


def _with_legal_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """The API refuses a call id that repeats or has punctuation. The ids that a server made itself stay."""
    used: set[str] = set()
    waiting: dict[str, list[str]] = {}
    for message in messages:
        if message.get("tool_calls"):
            calls, waiting = [], {}
            stays = _BLOCKS_KEY in message and not is_logged(message)
            for call in message["tool_calls"]:
                legal = call["id"] if stays else re.sub(r"[^a-zA-Z0-9_-]", "_", call["id"])
                while legal in used and not stays:
                    legal += f"_{len(used)}"
                used.add(legal)
                waiting.setdefault(call["id"], []).append(legal)
                calls.append({**call, "id": legal})
            yield message if stays else _with_ids_in_blocks({**message, "tool_calls": calls})
        elif new_ids := waiting.get(message.get("tool_call_id", "")):
            yield _with_ids_in_blocks({**message, "tool_call_id": new_ids.pop(0)})
        else:
            yield message


def _with_ids_in_blocks(message: Message) -> Message:
    """The message with the ids of its calls, or of the call that it answers, written into its own blocks."""
    if _BLOCKS_KEY not in message:
        return message
    calls, blocks = iter(message.get("tool_calls", ())), []
    for block in message[_BLOCKS_KEY]:
        ids = {}
        if block.get("type") == "tool_use" and (call := next(calls, None)):
            ids["id"] = call["id"]
        elif block.get("type") == "tool_result" and "tool_call_id" in message:
            ids["tool_use_id"] = message["tool_call_id"]
        blocks.append(block | ids)
    return {**message, _BLOCKS_KEY: blocks}


def _merge_results(messages: list[Json]) -> list[Json]:
    """The results of parallel calls belong in one user message."""
    merged: list[Json] = []
    for message in messages:
        pair = [*merged[-1:], message]
        if merged and all(m["role"] == "user" and isinstance(m["content"], list) for m in pair):
            merged[-1] = {"role": "user", "content": merged[-1]["content"] + message["content"]}
        else:
            merged.append(message)
    return merged


def _says_something(block: Json) -> bool:
    """The API writes empty text blocks at times, and refuses them in a request."""
    return block.get("type") != "text" or bool(text_of([block]).strip())


def _sendable(block: Json) -> Json:
    """The block without what the API refuses: input that is no object, blank text, or an empty error."""
    if block.get("type") == "tool_use":
        return {**block, "input": obj(block.get("input"))}
    if block.get("type") != "tool_result":
        return block
    if isinstance(block.get("content"), list):
        block = {**block, "content": [part for part in block["content"] if _says_something(obj(part))]}
    return {**block, "content": "Error"} if block.get("is_error") and not block.get("content") else block


def _wire_message(message: Message) -> Json | None:
    """None for a reply of which nothing can be sent, such as another provider's encrypted reasoning.

    A blank user message becomes a note, since without it the model would continue its own last reply.
    """
    role = "user" if message["role"] == "tool" else message["role"]
    if not (blocks := wire_blocks(message)):
        return {"role": role, "content": _BLANK} if role == "user" else None
    in_blocks = _BLOCKS_KEY in message or message["role"] == "tool" or message.get("tool_calls")
    content = blocks if in_blocks else _content(message)
    return {"role": role, "content": content if isinstance(content, str) else blocks}


def wire_blocks(message: Message) -> list[Json]:
    """The content blocks that stand for one message."""
    blocks = message[_BLOCKS_KEY] if _BLOCKS_KEY in message else _translated_blocks(message)
    return [*map(_sendable, filter(_says_something, blocks))]


def _translated_blocks(message: Message) -> list[Json]:
    content = _content(message)
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
        return [result | {"is_error": True} if message.get("is_error") else result]
    blocks = content if isinstance(content, list) else [text_part(content)] if content else []
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], arguments_object(message, call)
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return blocks


def _content(message: Message) -> Any:
    translate = _media_block if message["role"] in ("user", "tool") else _text_block
    return translate_content(with_transcript(message), translate, think_prefix(message.get("reasoning")))


def _text_block(part: Json) -> Json | None:
    if part["type"] == "refusal":
        return text_part(part["refusal"])
    return part if part["type"] == "text" else None


def _media_block(part: Json) -> Json | None:
    kind, value = part["type"], part[part["type"]]
    if kind == "image_url":
        return {"type": "image", "source": _source(value["url"])}
    if kind == "file" and (source := _source(value.get("file_data"))).get("media_type") == "application/pdf":
        return drop_none(type="document", source=source, title=value.get("filename"))
    return _text_block(part)


def _source(url: Any) -> Json:
    if inline := inline_data(url):
        return {"type": "base64", "media_type": inline[0], "data": inline[1]}
    return {"type": "url", "url": url}


def parse(body: Json) -> ModelOutput:
    """The reply in a response's body. Raises MalformedReply if it holds none."""
    if not isinstance(body.get("content"), list):
        raise MalformedReply("the body is not a Messages reply")
    blocks, reason = objects(body["content"]), str(body.get("stop_reason"))
    finish = _FINISH.get(reason, "stop")
    inline, text = split_reasoning(text_of([block for block in blocks if block.get("type") == "text"]))
    calls = tuple(
        ToolCall(text_of(block.get("id")), text_of(block.get("name")), arguments_text(block.get("input")))
        for block in blocks
        if block.get("type") == "tool_use" and finish != "error"
    )
    explanation = text_of(obj(body.get("stop_details")).get("explanation"))
    return ModelOutput(
        text,
        join_unique(reasoning_in_parts(blocks), inline),
        calls,
        finish,
        _usage(obj(body.get("usage"))),
        detail=explanation or (f"stop_reason {reason}" if finish in ("refused", "error") else ""),
        raw=body,
        turn={
            **assistant_message(text, calls),
            _BLOCKS_KEY: [*map(_sendable, filter(_says_something, blocks))],
        }
        if calls
        else None,
    )


def _usage(usage: Json) -> Usage | None:
    cached = count(usage.get("cache_read_input_tokens"))
    found = Usage(
        count(usage.get("input_tokens")) + count(usage.get("cache_creation_input_tokens")) + cached,
        count(usage.get("output_tokens")),
        cached,
        count(obj(usage.get("output_tokens_details")).get("thinking_tokens")),
    )
    return found if found.input + found.output else None


def assemble(events: Iterable[Json]) -> Json:
    """Join a stream's events into a body."""
    body: Json = {}
    blocks: dict[int, Json] = {}
    stopped = False
    for event in events:
        kind, index, delta = event.get("type"), count(event.get("index")), obj(event.get("delta"))
        if kind == "error":
            return event
        if kind == "message_start":
            body = dict(obj(event.get("message")))
        elif kind == "content_block_start":
            blocks[index] = dict(obj(event.get("content_block")))
        elif kind == "content_block_delta":
            block = blocks.setdefault(index, {})
            for name in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
                block[name] = text_of(block.get(name)) + text_of(delta[name])
        elif kind == "message_delta":
            body.update(delta, usage={**obj(body.get("usage")), **drop_none(**obj(event.get("usage")))})
        stopped = stopped or kind == "message_stop"
    if not body.get("stop_reason") and not (stopped and blocks):
        raise MalformedReply("the stream ended with no stop reason")
    for block in blocks.values():
        if written := text_of(block.pop("partial_json", "")):
            whole = ToolCall("", "", written).parsed()
            block["input"] = written if whole is None else whole
    return {**body, "content": [blocks[index] for index in sorted(blocks)]}


FORMAT = WireFormat("/messages", headers, build, parse, assemble)
