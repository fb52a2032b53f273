"""Anthropic Messages."""

from collections.abc import Iterable
from typing import Final

from knowdo.core.conversation import Message, ToolCall, assistant_message
from knowdo.core.model import ModelOutput, Request, StopReason, Usage
from knowdo.core.thinking import split_reasoning
from knowdo.core.types import Json
from knowdo.providers import common as thinking
from knowdo.providers.common import (
    MalformedReply,
    Params,
    WireFormat,
    arguments_text,
    count,
    obj,
    objects,
    present,
    text_of,
)

_OWN: Final = "anthropic_content"  # a turn's own blocks, whose signed thinking must go back unchanged
_FINISH: dict[str, StopReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refused",
    "schema_enforcement_failed": "error",
}


def headers(key: str | None) -> dict[str, str]:
    """The older version is the one that compatible servers speak, and it still allows a temperature."""
    return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}


def build(model: str, request: Request, params: Params) -> Json:
    system = [m for m in request.messages if m["role"] in ("system", "developer")]
    tools = [
        present(
            name=function["name"],
            description=function.get("description"),
            input_schema=function.get("parameters") or {"type": "object", "properties": {}},
        )
        for function in (tool["function"] for tool in request.tools)
    ]
    return present(
        model=model,
        system="\n\n".join(text_of(m["content"]) for m in system) or None,
        messages=_results_together([_message(m) for m in request.messages if m not in system]),
        tools=tools or None,
        tool_choice={"type": "any"} if request.config.must_call else None,
        max_tokens=params.max_tokens,
        temperature=params.temperature,
        output_config={"effort": params.reasoning_effort} if params.reasoning_effort else None,
        stream=params.stream or None,
    )


def _results_together(messages: list[Json]) -> list[Json]:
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
    return {**block, "input": obj(block.get("input"))} if block.get("type") == "tool_use" else block


def _message(message: Message) -> Json:
    if _OWN in message:
        return {"role": "assistant", "content": message[_OWN]}
    if message["role"] == "tool":
        result = {
            "type": "tool_result",
            "tool_use_id": message["tool_call_id"],
            "content": message["content"],
        }
        return {"role": "user", "content": [result]}
    if not message.get("tool_calls"):
        return {"role": message["role"], "content": message["content"]}
    blocks: list[Json] = [{"type": "text", "text": message["content"]}] if message.get("content") else []
    for entry in message["tool_calls"]:
        call = ToolCall(entry["id"], **entry["function"])
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.parsed() or {}})
    return {"role": "assistant", "content": blocks}


def parse(body: Json) -> ModelOutput:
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
        thinking.once(thinking.in_parts(blocks), inline),
        calls,
        finish,
        _usage(obj(body.get("usage"))),
        detail=explanation or (f"stop_reason {reason}" if finish in ("refused", "error") else ""),
        raw=body,
        turn={**assistant_message(text, calls), _OWN: [*map(_sendable, filter(_says_something, blocks))]}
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
            body.update(delta, usage={**obj(body.get("usage")), **present(**obj(event.get("usage")))})
        stopped = stopped or kind == "message_stop"
    if not body.get("stop_reason") and not (stopped and blocks):
        raise MalformedReply("the stream ended with no stop reason")
    for block in blocks.values():
        if written := text_of(block.pop("partial_json", "")):
            whole = ToolCall("", "", written).parsed()
            block["input"] = written if whole is None else whole
    return {**body, "content": [blocks[index] for index in sorted(blocks)]}


FORMAT = WireFormat("/messages", headers, build, parse, assemble)
