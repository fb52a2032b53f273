"""Holding back the calls of a Chat Completions stream, and continuing it with another reply."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from knowdo.core.conversation import ToolCall
from knowdo.core.types import Json
from knowdo.providers import sse
from knowdo.providers.common import (
    REASONING_FIELDS,
    REASONING_LISTS,
    arguments_text,
    count,
    obj,
    objects,
    text_of,
)
from knowdo.providers.dialects.base import Continuation, StreamDialect

_HEAD = ("id", "created", "model", "system_fingerprint")


def is_text_event(event: Json) -> bool:
    """Whether a chunk has no part of a call, and does not end the reply."""
    choices = event.get("choices")
    if not isinstance(choices, list) or event.get("error") or (event.get("usage") and not choices):
        return False
    return not any(
        choice.get("finish_reason") or choice.get("message") or _call_pieces(obj(choice.get("delta")))
        for choice in objects(choices)
    )


def _call_pieces(message: Json) -> object:
    return message.get("tool_calls") or message.get("function_call")


def _deltas(events: Sequence[Json]) -> list[Json]:
    return [obj(choice.get("delta")) for event in events for choice in objects(event.get("choices"))]


def text_in(event: Json) -> str:
    """The text that a chunk adds."""
    return "".join(text_of(delta.get("content")) for delta in _deltas([event]))


def call_readings(events: Sequence[Json]) -> Iterator[ToolCall]:
    """The calls as the SDKs join them, by index alone, and those in any copy of the whole message."""
    pieces: dict[object, list[Json]] = defaultdict(list)
    for at, choice in enumerate(choice for event in events for choice in objects(event.get("choices"))):
        for source, message in ((None, obj(choice.get("delta"))), (at, obj(choice.get("message")))):
            for position, call in enumerate(objects(message.get("tool_calls"))):
                key = source, count(choice.get("index")), count(call.get("index", position))
                pieces[key].append(obj(call.get("function")) or obj(call.get("custom")))
            if legacy := obj(message.get("function_call")):
                pieces[source].append(legacy)
    for parts in pieces.values():
        arguments = "".join(arguments_text(part.get("arguments", part.get("input"))) for part in parts)
        names = [name for part in parts if (name := text_of(part.get("name")))]
        if len(set(names)) > 1:  # a name that comes in pieces, or several calls under one index
            names = ["".join(names), *names[-1:] * bool(ToolCall("", "", arguments).parsed())]
        yield from (ToolCall("", name, arguments) for name in set(names))


def continue_stream(rest: Continuation) -> Iterator[Json]:
    """The chunks of the new reply, under the id of the first."""
    head = {name: rest.first[name] for name in _HEAD if name in rest.first} | {
        "object": "chat.completion.chunk"
    }
    choice = objects(rest.body.get("choices"))[0]
    message = obj(choice.get("message"))

    def chunk(delta: Json, finish: str | None = None) -> Json:
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    if not any(delta.get("role") for delta in _deltas(rest.sent)):
        yield chunk({"role": "assistant"})
    if reasoning := dict(_unsent_reasoning(rest, message)):
        yield chunk(reasoning)
    if rest.text:
        yield chunk({"content": rest.separator + rest.text})
    for index, call in enumerate(objects(message.get("tool_calls"))):
        yield chunk({"tool_calls": [{**call, "index": index}]})
    if message.get("function_call"):
        yield chunk({"function_call": message["function_call"]})
    yield chunk({}, choice.get("finish_reason") or ("tool_calls" if _call_pieces(message) else "stop"))
    if rest.body.get("usage"):
        yield {**head, "choices": [], "usage": rest.body["usage"]}
    yield sse.DONE


def _unsent_reasoning(rest: Continuation, message: Json) -> Iterator[tuple[str, object]]:
    """It may hold the signatures that must go back with the calls."""
    for name in REASONING_FIELDS if rest.is_retry else ():
        if message.get(name):
            yield name, message[name]
    for name in REASONING_LISTS:
        sent = [entry for delta in _deltas(rest.sent) for entry in objects(delta.get(name))]
        entries = objects(message.get(name))[0 if rest.is_retry else len(sent) :]
        if rest.is_retry:  # the SDK joins the entries that share an index
            start = max((count(entry.get("index")) + 1 for entry in sent), default=0)
            entries = [
                one | {"index": start + count(one["index"])} if "index" in one else one for one in entries
            ]
        if entries:
            yield name, entries


STREAM = StreamDialect(is_text_event, text_in, call_readings, continue_stream)
