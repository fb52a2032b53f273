"""Pydantic AI's message histories, as `all_messages_json()` and `new_messages_json()` write them."""

from collections.abc import Iterator
from typing import Any

from knowdo.core.types import Json
from knowdo.providers.common import drop_none, join_lines, obj
from knowdo.traces.episodes import Place
from knowdo.traces.events import EventFormat
from knowdo.traces.threads import Event
from knowdo.traces.values import as_json_text, as_name, first_value

_RESULTS = ("tool-return", "builtin-tool-return")
_CALLS = ("tool-call", "builtin-tool-call")
_SETTINGS = frozenset(
    {"tool-availability-delta", "capability-load-delta", "model-settings-delta", "capability", "compaction"}
    | {"instruction-digest", "instruction-baseline", "file"}
)
"""The kinds of part that hold nothing that is said or done."""


class PydanticAiFormat(EventFormat):
    """Requests and responses that are made of parts. The tools' definitions are not among them."""

    name = "Pydantic AI"
    lists = (*EventFormat.lists, "all_messages", "new_messages", "message_history", "message_list")

    def is_event(self, value: Json) -> bool:
        return value.get("kind") in ("request", "response") and isinstance(value.get("parts"), list)

    def stream(self, value: Json, place: Place) -> str:
        return as_name(value.get("conversation_id"))

    def about(self, value: Json) -> Json:
        names = ("model_name", "conversation_id", "metadata")
        return {name: value[name] for name in names if value.get(name)}

    def events(self, value: Json) -> Iterator[Event]:
        parts = [obj(part) for part in value["parts"]]
        time = as_name(value.get("timestamp") or (parts and parts[0].get("timestamp")))
        exact = "." in time  # A time in microseconds identifies a message in each dump that repeats it.
        events = _response(value, parts) if value["kind"] == "response" else _request(value, parts)
        for number, event in enumerate(events):
            own = f"{value['kind']} {time} {number}" if exact else ""
            yield event._replace(id=event.id or own, time=time, stamp=time, inherits=exact)


def _request(value: Json, parts: list[Json]) -> Iterator[Event]:
    results = [part for part in parts if _is_result(part)]
    yield from (Event(_result(part)) for part in results)
    if instructions := as_name(value.get("instructions")):  # Every request repeats them.
        yield Event({"role": "system", "content": instructions}, id=instructions)
    for part in parts:
        kind, content = as_name(part.get("part_kind")), first_value(part, "content", "transcript")
        if kind in ("system-prompt", "instruction", "instruction-delta"):
            yield Event({"role": "system", "content": content})
        elif kind in ("user-prompt", "speech"):
            shown = [*map(_user_part, content)] if isinstance(content, list) else content
            yield Event({"role": "user", "content": shown})
        elif kind in ("retry-prompt", "retry-feedback") and not _is_result(part):
            yield Event({"role": "user", "content": as_json_text(content)}, role="injected")
        elif kind not in _SETTINGS and not _is_result(part):
            yield Event(unread=part)


def _is_result(part: Json) -> bool:
    kind = part.get("part_kind")
    return kind in _RESULTS or (kind == "retry-prompt" and bool(part.get("tool_name")))


def _result(part: Json) -> Json:
    failed = part.get("part_kind") == "retry-prompt" or part.get("outcome") not in (None, "success")
    item = {"role": "tool", "tool_call_id": part.get("tool_call_id"), "name": part.get("tool_name")}
    return item | {"content": as_json_text(part.get("content")), "is_error": failed}


def _user_part(part: Any) -> Any:
    fields, kind = obj(part), as_name(obj(part).get("kind"))
    if isinstance(part, str) or kind.endswith("-content"):
        return {"type": "text", "text": fields.get("content", part)}
    return {"type": "image" if kind == "image-url" else kind, **fields}


def _response(value: Json, parts: list[Json]) -> Iterator[Event]:
    texts, thoughts, calls, rest = [], [], [], []
    for part in parts:
        kind = as_name(part.get("part_kind"))
        if kind in ("text", "speech"):
            texts.append(as_name(first_value(part, "content", "transcript")))
        elif kind == "thinking":
            thoughts.append(as_name(part.get("content")))
        elif kind in _CALLS:
            function = {"name": part.get("tool_name"), "arguments": _arguments(part.get("args"))}
            calls.append({"id": part.get("tool_call_id"), "type": "function", "function": function})
        elif kind not in _SETTINGS:
            rest.append(Event(_result(part)) if kind in _RESULTS else Event(unread=part))
    reason = "incomplete" if value.get("state") not in (None, "complete") else value.get("finish_reason")
    more = drop_none(reasoning=join_lines(*thoughts) or None, tool_calls=calls or None, finish_reason=reason)
    yield Event({"role": "assistant", "content": join_lines(*texts) or None} | more)
    yield from rest


def _arguments(args: Any) -> Any:
    """The first versions wrap them in an object with one key."""
    return next(iter(args.values())) if obj(args).keys() in ({"args_json"}, {"args_dict"}) else args
