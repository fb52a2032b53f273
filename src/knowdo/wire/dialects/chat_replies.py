"""Editing a Chat Completions reply, whole or streamed."""

from copy import deepcopy

from knowdo.core.calls import Json
from knowdo.wire.call_fragments import grouped
from knowdo.wire.common import count, obj, objects, text_of
from knowdo.wire.dialects.base import Change
from knowdo.wire.dialects.content import after_thinking, replaced
from knowdo.wire.dialects.streams import restreamed

_HEAD = ("id", "object", "created", "model", "system_fingerprint")


def edited(body: Json, change: Change) -> Json:
    body = deepcopy(body)
    choice = objects(body.get("choices"))[0]
    message = choice["message"] = obj(choice.get("message")) or {"role": "assistant"}
    if change.text is not None:
        _set_text(message, after_thinking(text_of(message.get("content")), change.text))
        _forget(choice, message)
    if change.call:
        position, name, arguments = change.call
        if calls := objects(message.get("tool_calls")):
            _set_call([calls[position]], name, arguments)
        else:
            _set_legacy([message], position, name, arguments)
    return body


def edited_stream(text: str, change: Change) -> str:
    def edit(events: list[Json]) -> list[Json]:
        if change.text is not None:
            events = _with_text(events, change.text)
        if change.call:
            position, name, arguments = change.call
            deltas = [_delta(event) for event in events]
            if fragments := [fragment for delta in deltas for fragment in objects(delta.get("tool_calls"))]:
                _set_call(grouped(fragments)[position], name, arguments)
            else:
                _set_legacy(deltas, position, name, arguments)
        return events

    return restreamed(text, edit)


def _choice(event: Json) -> Json:
    return next((choice for choice in objects(event.get("choices")) if not count(choice.get("index"))), {})


def _delta(event: Json) -> Json:
    return obj(_choice(event).get("delta"))


def _with_text(events: list[Json], text: str) -> list[Json]:
    speaking = [delta for delta in map(_delta, events) if text_of(delta.get("content"))]
    text = after_thinking("".join(text_of(delta["content"]) for delta in speaking), text)
    for event in events:
        _forget(_choice(event), _delta(event))
    for delta in speaking:
        _set_text(delta, text if delta is speaking[0] else "")
    if speaking or not text:
        return events
    # A chunk of its own: some clients read no content beside a call or a finish reason.
    ends = (
        at for at, e in enumerate(events) if _choice(e).get("finish_reason") or _delta(e).get("tool_calls")
    )
    at = next(ends, 1 + max(at for at, event in enumerate(events) if _choice(event)))
    beside = events[min(at, len(events) - 1)]
    head = {name: beside[name] for name in _HEAD if name in beside}
    chunk = {**head, "choices": [{"index": 0, "delta": {"content": text}, "finish_reason": None}]}
    return [*events[:at], chunk, *events[at:]]


def _set_text(message: Json, text: str) -> None:
    content = message.get("content")
    message["content"] = replaced(content, text, {"type": "text"}) if isinstance(content, list) else text


def _forget(choice: Json, message: Json) -> None:
    if choice.get("logprobs"):
        choice["logprobs"] = None
    if message.get("annotations"):
        message["annotations"] = []


def _set_call(fragments: list[Json], name: str, arguments: str) -> None:
    custom = not any(obj(f.get("function")) for f in fragments) and any(
        obj(f.get("custom")) for f in fragments
    )
    key, field = ("custom", "input") if custom else ("function", "arguments")
    fragments[0][key] = obj(fragments[0].get(key))
    _set([obj(fragment.get(key)) for fragment in fragments], name, field, arguments)


def _set_legacy(messages: list[Json], position: int, name: str, arguments: str) -> None:
    pieces = [piece for message in messages if (piece := obj(message.get("function_call")))]
    if position or not pieces:
        raise IndexError("the reply has no such call")
    _set(pieces, name, "arguments", arguments)


def _set(pieces: list[Json], name: str, field: str, arguments: str) -> None:
    """The first piece says it all. The others stay, as they may hold signatures."""
    pieces[0].update({"name": name, field: arguments})
    for piece in pieces[1:]:
        if piece.get("name"):
            del piece["name"]
        if piece.get(field) is not None:
            piece[field] = ""
