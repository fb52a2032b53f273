"""Holding back the calls of a Responses stream, and continuing it with another reply."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence

from knowdo.core.conversation import ToolCall
from knowdo.core.types import Json
from knowdo.providers.common import arguments_text, count, obj, objects, text_of
from knowdo.providers.dialects.base import Continuation, StreamDialect

ARGUMENT_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
ENDS = ("response.completed", "response.incomplete", "response.failed")
ADDED, DONE = "response.output_item.added", "response.output_item.done"
_OPENINGS = ("response.created", "response.queued", "response.in_progress")
_TEXT_EVENTS = ("response.content_part.", "response.output_text.", "response.refusal.", "response.reasoning")
_PART_FIELDS = {"output_text": "text", "refusal": "refusal"}


def is_text_event(event: Json) -> bool:
    """Whether an event opens the response, or is about a message or reasoning."""
    kind = text_of(event.get("type"))
    if kind in _OPENINGS:
        return not obj(event.get("response")).get("output")
    if kind in (ADDED, DONE):
        return obj(event.get("item")).get("type") in ("message", "reasoning")
    return kind.startswith(_TEXT_EVENTS) or kind == "keepalive"


def text_in(event: Json) -> str:
    """The text that an event adds."""
    return text_of(event.get("delta")) if event.get("type") == "response.output_text.delta" else ""


def call_readings(events: Sequence[Json]) -> Iterator[ToolCall]:
    """The calls in every copy of an item, in the events that end arguments, and in the joined deltas."""
    names: dict[int, str] = {}
    written: dict[int, str] = defaultdict(str)
    for event in events:
        kind, index = text_of(event.get("type")), count(event.get("output_index"))
        for item in (obj(event.get("item")), *objects(obj(event.get("response")).get("output"))):
            if field := ARGUMENT_FIELDS.get(text_of(item.get("type"))):
                yield ToolCall("", text_of(item.get("name")), arguments_text(item.get(field)))
        if kind == ADDED:
            names[index] = text_of(obj(event.get("item")).get("name"))
        elif kind.endswith(("_call_arguments.delta", "_call_input.delta")):
            written[index] += text_of(event.get("delta"))
        elif kind.endswith(("_call_arguments.done", "_call_input.done")):
            name = text_of(event.get("name")) or names.get(index, "")
            yield ToolCall("", name, arguments_text(event.get("arguments", event.get("input"))))
    yield from (ToolCall("", names.get(index, ""), arguments) for index, arguments in written.items())


def continue_stream(rest: Continuation) -> Iterator[Json]:
    """The items of the new reply, after those that were sent and under the id of the first response."""
    start = max((count(event.get("sequence_number")) for event in rest.sent), default=-1) + 1
    return (event | {"sequence_number": number} for number, event in enumerate(_events(rest), start))


def _events(rest: Continuation) -> Iterator[Json]:
    latest = {
        count(event.get("output_index")): event for event in rest.sent if event.get("type") in (ADDED, DONE)
    }
    items = {index: obj(event.get("item")) for index, event in latest.items()}
    for index, event in latest.items():
        if event["type"] == ADDED:
            *closing, done = _close_item(rest, index, items[index])
            items[index] = done["item"]
            yield from (*closing, done)
    for index, item in enumerate(_new_items(rest, [*items.values()]), max(items, default=-1) + 1):
        items[index] = item
        yield from _item_events(index, item)
    opened = next((obj(event.get("response")) for event in rest.sent if event.get("type") in _OPENINGS), {})
    response = {**rest.body, "id": opened.get("id", rest.first.get("id")), "output": [*items.values()]}
    if "output_text" in response:
        response["output_text"] = "".join(
            text_of(item.get("content")) for item in _messages(response["output"])
        )
    yield {"type": ENDS[response.get("status") == "incomplete"], "response": response}


def _messages(items: list[Json]) -> list[Json]:
    return [item for item in items if item.get("type") == "message"]


def _close_item(rest: Continuation, index: int, item: Json) -> Iterator[Json]:
    """End an item that is still open. A message ends with the text that was sent, and reasoning whole."""
    if item.get("type") != "message":
        same = (one for one in objects(rest.first.get("output")) if one.get("id") == item.get("id"))
        whole = next((one for one in same if one.get("type") == item.get("type")), item)
        yield {"type": DONE, "output_index": index, "item": whole}
        return
    parts: dict[int, Json] = {}
    ended: set[tuple[str, int]] = set()
    for event in rest.sent:
        kind, at = text_of(event.get("type")), count(event.get("content_index"))
        if event.get("output_index") != index:
            continue
        if kind.startswith("response.content_part."):
            parts[at] = dict(obj(event.get("part")))
        elif kind.endswith(".delta") and (field := _PART_FIELDS.get(kind.split(".")[1])):
            part = parts.setdefault(at, {"type": kind.split(".")[1]})
            part[field] = text_of(part.get(field)) + text_of(event.get("delta"))
        ended.add((kind, at))
    for at, part in parts.items():
        yield from (
            event for event in _part_events(index, item, at, part)[-2:] if (event["type"], at) not in ended
        )
    yield {
        "type": DONE,
        "output_index": index,
        "item": item | {"status": "completed", "content": [*parts.values()]},
    }


def _new_items(rest: Continuation, sent: list[Json]) -> Iterator[Json]:
    items, taken = objects(rest.body.get("output")), [item.get("id") for item in sent]
    if not rest.is_retry:
        part = {"type": "output_text", "text": rest.text, "annotations": [], "logprobs": []}
        message = {"id": _new_id("msg"), "type": "message", "role": "assistant", "status": "completed"}
        others = [item for item in items if item.get("type") != "message"]
        items = [*others[len(sent) - len(_messages(sent)) :], message | {"content": [part]}]
    separator = rest.separator
    for item in items:
        if item.get("id") and item["id"] in taken:  # the SDK refuses two items with one id
            item = item | {"id": _new_id(str(item["id"]).partition("_")[0])}
        if item.get("type") == "message" and (parts := objects(item.get("content"))) and "text" in parts[0]:
            item = item | {
                "content": [parts[0] | {"text": separator + text_of(parts[0]["text"])}, *parts[1:]]
            }
            separator = ""
        yield item


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


def _item_events(index: int, item: Json) -> Iterator[Json]:
    kind, about = text_of(item.get("type")), {"item_id": item.get("id"), "output_index": index}
    if field := ARGUMENT_FIELDS.get(kind):
        yield {"type": ADDED, "output_index": index, "item": item | {"status": "in_progress", field: ""}}
        yield {"type": f"response.{kind}_{field}.delta", **about, "delta": item.get(field)}
        yield {
            "type": f"response.{kind}_{field}.done",
            **about,
            "name": item.get("name"),
            field: item.get(field),
        }
    elif kind == "message":
        yield {"type": ADDED, "output_index": index, "item": item | {"status": "in_progress", "content": []}}
        for at, part in enumerate(objects(item.get("content"))):
            yield from _part_events(index, item, at, part)
    else:
        yield {"type": ADDED, "output_index": index, "item": item}
    yield {"type": DONE, "output_index": index, "item": item}


def _part_events(index: int, item: Json, at: int, part: Json) -> list[Json]:
    """A part's events: it is added, gets its text, and then the text and the part are done."""
    about = {"item_id": item.get("id"), "output_index": index, "content_index": at}
    kind = "refusal" if part.get("type") == "refusal" else "output_text"
    field, more = _PART_FIELDS[kind], dict[str, object](logprobs=[]) if kind == "output_text" else {}
    text = text_of(part.get(field))
    return [
        {"type": "response.content_part.added", **about, "part": part | {"type": kind, field: ""}},
        {"type": f"response.{kind}.delta", **about, "delta": text, **more},
        {"type": f"response.{kind}.done", **about, field: text, **more},
        {"type": "response.content_part.done", **about, "part": part},
    ]


STREAM = StreamDialect(is_text_event, text_in, call_readings, continue_stream)
