"""Editing a Messages reply, whole or streamed."""

import json
from collections.abc import Iterator
from copy import deepcopy

from knowdo.core.calls import Json, ToolCall
from knowdo.wire.anthropic import assemble
from knowdo.wire.common import count, obj, objects, text_of
from knowdo.wire.dialects.base import Change
from knowdo.wire.dialects.content import after_thinking, is_text, replaced, retexted
from knowdo.wire.dialects.streams import restreamed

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
