"""Holding back the calls of an Anthropic Messages stream, and continuing it with another reply."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from knowdo.core.conversation import ToolCall
from knowdo.core.types import Json
from knowdo.providers.common import arguments_text, count, obj, objects, text_of
from knowdo.providers.dialects.base import Continuation, StreamDialect, is_text, replace_text_parts

START, DELTA, STOP = "content_block_start", "content_block_delta", "content_block_stop"
_TEXT_BLOCKS = ("text", "thinking", "redacted_thinking")
_TEXT_DELTAS = ("text_delta", "citations_delta", "thinking_delta", "signature_delta")
_ENDING = ("stop_reason", "stop_sequence", "stop_details", "container")


def is_text_event(event: Json) -> bool:
    """Whether an event opens the message, or is about a block of text or thinking."""
    kind = event.get("type")
    if kind == "message_start":
        return not obj(event.get("message")).get("content")
    if kind == START:
        return obj(event.get("content_block")).get("type") in _TEXT_BLOCKS
    return obj(event.get("delta")).get("type") in _TEXT_DELTAS if kind == DELTA else kind in (STOP, "ping")


def text_in(event: Json) -> str:
    """The text that an event adds."""
    return text_of(obj(event.get("delta") or event.get("content_block")).get("text"))


def call_readings(events: Sequence[Json]) -> Iterator[ToolCall]:
    """The calls as their blocks start, and as the SDK joins them, which takes an index for a position."""
    blocks = [obj(event["content_block"]) for event in events if "content_block" in event]
    written: dict[int, str] = defaultdict(str)
    for event in events:
        written[count(event.get("index"))] += text_of(obj(event.get("delta")).get("partial_json"))
    for position, block in enumerate(blocks):
        if block.get("type") == "tool_use":
            yield ToolCall("", text_of(block.get("name")), arguments_text(block.get("input")))
            yield ToolCall("", text_of(block.get("name")), written[position])


def continue_stream(rest: Continuation) -> Iterator[Json]:
    """The blocks of the new reply, after those that were sent."""
    started = {count(event.get("index")): event for event in rest.sent if event.get("type") == START}
    stopped = {count(event.get("index")) for event in rest.sent if event.get("type") == STOP}
    yield from ({"type": STOP, "index": index} for index in started if index not in stopped)
    blocks = objects(rest.body.get("content"))
    if not rest.is_retry:
        thoughts = sum(obj(event.get("content_block")).get("type") != "text" for event in started.values())
        sent = [id(block) for block in blocks if not is_text(block)][:thoughts]
        blocks = [block for block in blocks if id(block) not in sent]
    blocks = replace_text_parts(blocks, rest.text and rest.separator + rest.text, {"type": "text"})
    for index, block in enumerate(blocks, max(started, default=-1) + 1):
        empty, deltas = _streamed(block)
        yield {"type": START, "index": index, "content_block": block | empty}
        yield from ({"type": DELTA, "index": index, "delta": delta} for delta in deltas)
        yield {"type": STOP, "index": index}
    ending = {name: rest.body[name] for name in _ENDING if name in rest.body}
    yield {
        "type": "message_delta",
        "delta": ending,
        "usage": {"output_tokens": 0} | obj(rest.body.get("usage")),
    }
    yield {"type": "message_stop"}


def _streamed(block: Json) -> tuple[Json, list[Json]]:
    """The fields that are empty when a block starts, and the deltas that fill them."""
    if "input" in block:
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments_text(block["input"])}]
    names = [name for name in ("text", "thinking", "signature") if isinstance(block.get(name), str)]
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]


STREAM = StreamDialect(is_text_event, text_in, call_readings, continue_stream)
