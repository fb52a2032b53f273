"""Reading and editing Chat Completions requests and replies in place."""

from collections.abc import Iterator
from copy import deepcopy

from knowdo.core.model import Request, Usage
from knowdo.core.types import Json
from knowdo.providers.chat import FORMAT, grouped
from knowdo.providers.common import count, obj, objects, text_of
from knowdo.providers.dialects import base as openai
from knowdo.providers.dialects.base import (
    IMPROPER,
    PROVIDER_TOOLS,
    Change,
    Dialect,
    Placed,
    View,
    add_to,
    after_thinking,
    call,
    definition,
    first_reason,
    functions,
    has_role,
    is_list_of,
    listed,
    may_sign,
    name_of,
    placed,
    replaced,
    reworded,
)
from knowdo.providers.sse import restreamed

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


_SEARCHES = ("web_search_options", "search_parameters")
_CONSTRAINTS = ("structured_outputs", "guided_json", "json_schema", "grammar")  # of vLLM and llama.cpp


def view(body: Json) -> View:
    messages = tuple(found.message for found in _messages(body))
    defined = [*listed(body.get("tools")), *listed(body.get("functions"))]
    own = [tool for tool in defined if obj(tool).get("type") in (None, "function", "custom")]
    mode, only = openai.chosen(body.get("tool_choice") or body.get("function_call"))
    tools = functions(own, only)
    searches = any(body.get(field) is not None for field in _SEARCHES) or any(
        plugin.get("id") == "web" for plugin in objects(body.get("plugins"))
    )
    hands_off = first_reason(
        messages,
        (not is_list_of(body.get("messages"), has_role), IMPROPER),
        (body.get("n") not in (None, 1), "several choices"),
        (body.get("audio") or "audio" in listed(body.get("modalities")), "audio output"),
        (searches or len(own) < len(defined), PROVIDER_TOOLS),
        (not is_list_of(body.get("tools") or own, name_of) or (mode == "required" and not tools), IMPROPER),
    )
    structured = obj(body.get("response_format")).get("type") in openai.JSON_FORMATS
    structured = structured or any(map(body.get, _CONSTRAINTS))
    return View(messages, tools, mode, structured, hands_off, may_sign(body))


def _messages(body: Json) -> Iterator[Placed]:
    for at, message in enumerate(listed(body.get("messages"))):
        if not has_role(message):
            continue
        role = message["role"]
        more: Json = {}
        # Legacy calls have no ids. A result follows its call, so positions can pair them.
        if role in ("tool", "function"):
            role, more = "tool", {"tool_call_id": text_of(message.get("tool_call_id")) or f"call_{at - 1}"}
        elif role == "assistant" and (calls := _calls(message, f"call_{at}")):
            more = {"tool_calls": calls}
        yield placed(role, message.get("content"), ("messages", at, "content"), **more)


def _calls(message: Json, legacy_id: str) -> list[Json]:
    calls = objects(message.get("tool_calls"))
    if not calls and obj(message.get("function_call")):
        calls = [{"id": legacy_id, "function": message["function_call"]}]
    inners = map(definition, calls)
    return [
        call(outer.get("id"), inner.get("name"), inner.get("arguments", inner.get("input")))
        for outer, inner in zip(calls, inners, strict=True)
    ]


def rewritten(body: Json, view: View, request: Request) -> Json:
    body = reworded(body, [*_messages(body)], request, "messages", lambda role: {"type": "text"})
    return openai.retooled(body, view, request)


def usage(used: Usage) -> Json:
    return {
        "prompt_tokens": used.input,
        "completion_tokens": used.output,
        "total_tokens": used.input + used.output,
        "prompt_tokens_details": {"cached_tokens": used.cached},
        "completion_tokens_details": {"reasoning_tokens": used.reasoning},
    }


def add_usage(payload: Json, extra: Json) -> bool:
    """Wherever usage comes it is the total so far, so each copy of it gets the extra."""
    added = [add_to(holder, extra) for holder in (payload, payload.get("x_groq"))]
    return any(added)


DIALECT = Dialect(
    "chat", "openai", FORMAT, view, rewritten, edited, edited_stream, usage, add_usage, openai.error
)
