"""Putting a Chat Completions stream together."""

from collections.abc import Iterable
from copy import copy
from typing import Any

from knowdo.core.calls import Json
from knowdo.wire import sse, thinking
from knowdo.wire.call_fragments import grouped, whole_call, whole_function
from knowdo.wire.common import Malformed, count, is_thought, obj, objects, parts_of, present, text_of

_TEXT_FIELDS = ("refusal", *thinking.FIELDS)
_GROWING = ("text", "thinking", "reasoning", "content", "summary", "signature")


def assemble(events: Iterable[Json]) -> Json:
    """A stream is whole if it gives a finish reason, or says something and then `[DONE]`."""
    body: Json = {}
    choices: dict[int, Json] = {}
    done = False
    for event in events:
        if event.get("error") or event.get("object") == "error":
            return {"error": event.get("error") or event}
        done = event is sse.DONE
        body.update(present(**{name: value for name, value in event.items() if name != "choices"}))
        body.update(present(usage=obj(event.get("x_groq")).get("usage")))
        for piece in objects(event.get("choices")):
            index = count(piece.get("index"))
            _add(choices.setdefault(index, {"index": index, "message": {"role": "assistant"}}), piece)
    ended = [choice.get("finish_reason") or (done and _says_something(choice)) for choice in choices.values()]
    if not (ended and all(ended)):
        raise Malformed("the stream ended with no finish reason")
    for message in (choice["message"] for choice in choices.values()):
        if "tool_calls" in message:
            message["tool_calls"] = [*map(whole_call, grouped(message["tool_calls"]))]
        if "function_call" in message:
            message["function_call"] = whole_function(message["function_call"])
    return {**body, "object": "chat.completion", "choices": [choices[index] for index in sorted(choices)]}


def _says_something(choice: Json) -> bool:
    return any(value for name, value in choice["message"].items() if name != "role")


def _add(choice: Json, piece: Json) -> None:
    ending = {name: piece.get(name) or None for name in ("finish_reason", "native_finish_reason", "error")}
    choice.update(present(**ending))
    if tokens := objects(obj(piece.get("logprobs")).get("content")):
        choice.setdefault("logprobs", {"content": []})["content"] += tokens
    message, delta = choice["message"], obj(piece.get("delta"))
    if "delta" not in piece and not _says_something(choice):  # a whole reply, sent as one event
        delta = obj(piece.get("message"))
    for name, value in present(**delta).items():
        if name == "content":
            message[name] = _content(message.get(name, ""), value)
        elif name in _TEXT_FIELDS:
            message[name] = message.get(name, "") + thinking.words_of(value)
        elif name in ("tool_calls", "function_call"):
            if fragments := [fragment for fragment in parts_of(value) if fragment]:
                message.setdefault(name, []).extend(fragments)
        elif name == "reasoning_details":
            message.setdefault(name, []).extend(objects(value))
        elif name == "thinking_blocks":
            _extend(message.setdefault(name, []), objects(value))
        else:
            message[name] = value


def _content(so_far: str | list[Json], value: Any) -> str | list[Json]:
    """A string, until a thought comes as a part."""
    if isinstance(so_far, str) and not any(map(is_thought, parts_of(value))):
        return so_far + text_of(value)
    parts = _as_parts(so_far) if isinstance(so_far, str) else so_far
    _extend(parts, _as_parts(value))
    return parts


def _as_parts(value: Any) -> list[Json]:
    return [{"type": "text", "text": value}] if value and isinstance(value, str) else parts_of(value)


def _extend(parts: list[Json], pieces: list[Json]) -> None:
    """A piece of the same sort as the last part goes on with it."""
    for piece in pieces:
        last = parts[-1] if parts else None
        if last is None or any(last.get(name) != piece.get(name) for name in ("type", "thought", "data")):
            parts.append({name: copy(value) for name, value in piece.items()})
            continue
        for name, value in present(**piece).items():
            grows = name in _GROWING and isinstance(value, str | list) and type(last.get(name)) is type(value)
            if grows:
                last[name] += value
            else:
                last[name] = value
