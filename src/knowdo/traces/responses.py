"""Bringing a logged response into a shape that `messages.parse_reply` reads.

Gateways keep a streamed response as its events, and frameworks wrap a reply in objects of their own.
"""

from collections.abc import Iterator
from typing import Any

from knowdo.core.types import Json
from knowdo.providers import anthropic, chat, responses, sse
from knowdo.providers.common import MalformedReply, obj, objects
from knowdo.traces.bodies import is_response
from knowdo.traces.messages import is_conversation, is_message, unwrap
from knowdo.traces.values import as_list, as_name, decode_json, first_value

_CUT_CHAT: Json = {"choices": [{"index": 0, "delta": {}, "finish_reason": "error"}]}
_CUT_MESSAGE: Json = {"type": "message_delta", "delta": {"stop_reason": "error"}}


def is_streamed(body: Any) -> bool:
    """Whether a response is a stream: the text of its events, or a list of them."""
    if isinstance(body, str):
        return body[:20].lstrip().startswith(("data: {", "data:{", "event:", ": ")) and "data:" in body
    first = obj((as_list(body) or [body])[0])
    if choices := objects(first.get("choices")):
        return "delta" in choices[0] and "message" not in choices[0]
    is_first_event = first.get("type") in ("message_start", "response.created")
    return isinstance(body, list) and (is_first_event or first.get("choices") == [])


def response_body(value: Any) -> Any:
    """A response as a provider's body, a message or a list of messages. Anything else is unchanged."""
    body = decode_json(value)
    if is_streamed(body):
        return _assembled(body)
    if isinstance(body, list):
        if len(body) == 1 and (isinstance(body[0], str) or is_response(body[0])):
            return body[0]
        if body and all("toolName" in obj(part) and "type" not in part for part in body):
            return {"role": "assistant", "tool_calls": body}
        return body
    if not isinstance(body, dict):
        return value
    if is_response(body) or is_message(body):
        return body
    if "streamed_data" in body:
        return response_body(body["streamed_data"])
    if generations := as_list(body.get("generations")):
        return _generation(obj((as_list(generations[0]) or generations)[0]))
    if is_conversation(body.get("messages")):
        return body["messages"]
    inner = first_value(body, "output", "outputs")
    is_wrapper = isinstance(inner, dict | list) and body.keys() <= {"output", "outputs", "usage_metadata"}
    return response_body(inner) if is_wrapper else body


def _generation(generation: Json) -> Json:
    """The message in one of LangChain's generations."""
    message = unwrap(obj(generation.get("message"))) or {"content": generation.get("text")}
    reason = first_value(
        obj(generation.get("generation_info")) | obj(message.get("response_metadata")),
        *("finish_reason", "stop_reason"),
    )
    if invalid := objects(message.get("invalid_tool_calls")):
        message = message | {"tool_calls": [*objects(message.get("tool_calls")), *invalid]}
    return message | {"role": "assistant", "finish_reason": reason}


def _assembled(stream: Any) -> Json:
    """The body that a stream's events add up to. One that ends early gives a reply that was cut off."""
    events = list(_events(stream)) if isinstance(stream, str) else objects(as_list(stream) or [stream])
    kind = as_name(events[0].get("type")) if events else ""
    if any("candidates" in event for event in events[:1]):
        contents = (
            obj(one.get("content")) for event in events for one in objects(event.get("candidates"))[:1]
        )
        parts = [part for content in contents for part in objects(content.get("parts"))]
        return {"candidates": [{"content": {"role": "model", "parts": _joined(parts)}}]}
    if kind.startswith("response."):
        cut = {"type": "response.incomplete", "response": {"status": "incomplete"}}
        return {"object": "response"} | responses.assemble([*events, cut])
    assemble, ending = (anthropic.assemble, _CUT_MESSAGE) if kind else (chat.assemble, _CUT_CHAT)
    shape = {"type": "message", "role": "assistant", "stop_reason": None} if kind else {}
    for attempt in (events, [*events, ending]):
        try:
            body = assemble(attempt)
        except MalformedReply:
            continue
        return body if "error" in body else shape | body
    return {"choices": [{"message": {"role": "assistant", "content": None}, "finish_reason": "error"}]}


def _events(text: str) -> Iterator[Json]:
    """The events of a stream, up to any that is broken."""
    try:
        yield from sse.events(text)
    except MalformedReply:
        return


def _joined(parts: list[Json]) -> list[Json]:
    """Gemini's streamed parts, with the pieces of each text put together."""
    whole: list[Json] = []
    for part in parts:
        if whole and "text" in part and part.keys() == whole[-1].keys():
            part = part | {"text": as_name(whole.pop()["text"]) + as_name(part["text"])}
        whole.append(part)
    return whole
