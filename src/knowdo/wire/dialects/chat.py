"""OpenAI Chat Completions."""

from collections.abc import Iterator

from knowdo.core.calls import Json, Request, Usage
from knowdo.wire.chat import FORMAT
from knowdo.wire.common import obj, objects, text_of
from knowdo.wire.dialects import openai
from knowdo.wire.dialects.base import Dialect, View
from knowdo.wire.dialects.chat_replies import edited, edited_stream
from knowdo.wire.dialects.requests import (
    IMPROPER,
    PROVIDER_TOOLS,
    Placed,
    call,
    definition,
    first_reason,
    functions,
    has_role,
    is_list_of,
    listed,
    name_of,
    placed,
    reworded,
)
from knowdo.wire.dialects.signatures import may_sign
from knowdo.wire.dialects.usage import add_to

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
