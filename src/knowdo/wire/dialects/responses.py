"""OpenAI Responses."""

from typing import Any

from knowdo.core.calls import Json, Request, Usage
from knowdo.wire.common import obj, objects, text_of
from knowdo.wire.dialects import openai
from knowdo.wire.dialects.base import Dialect, View
from knowdo.wire.dialects.requests import (
    COMPACTION,
    IMPROPER,
    INPUT_TOOLS,
    PROVIDER_TOOLS,
    STORED,
    STORED_PROMPT,
    UNREAD_TOOLS,
    Placed,
    call,
    first_reason,
    functions,
    has_role,
    is_list_of,
    listed,
    name_of,
    placed,
    reworded,
    without,
)
from knowdo.wire.dialects.responses_replies import CALLS, edited, edited_stream
from knowdo.wire.dialects.signatures import may_sign
from knowdo.wire.dialects.usage import add_to
from knowdo.wire.responses import FORMAT

_PLAIN = ("function", "custom")
# The client runs these, but a `Reply` cannot show a call to one in full.
_BUILT_IN = ("namespace", "local_shell", "apply_patch", "computer", "computer_use_preview")
_WORDS = "knowdo words"  # on a call, for a moment: text given to a turn that had none


def view(body: Json) -> View:
    messages = tuple(found.message for found in _messages(body))
    given, defined = body.get("input"), objects(body.get("tools"))
    items = objects(given)
    plain = [tool for tool in defined if tool.get("type") in _PLAIN]
    grouped = [inner for tool in defined for inner in objects(tool.get("tools"))]
    mode, only = openai.chosen(body.get("tool_choice"))
    tools = functions([*plain, *grouped], only)
    hands_off = first_reason(
        messages,
        (body.get("background"), "background"),
        (body.get("conversation") or (items and _is_reference(items[-1])), STORED),
        (body.get("prompt"), STORED_PROMPT),
        (not given or not (isinstance(given, str) or is_list_of(given, obj)), IMPROPER),
        (not all(map(_client_runs, defined)), PROVIDER_TOOLS),
        (len(plain) < len(defined), UNREAD_TOOLS),
        (any(item.get("tools") for item in items), INPUT_TOOLS),
        (any(item.get("type") == "compaction_trigger" for item in items), COMPACTION),
        (not is_list_of(body.get("tools") or [], name_of) or (mode == "required" and not tools), IMPROPER),
    )
    structured = obj(obj(body.get("text")).get("format")).get("type") in openai.JSON_FORMATS
    continues = bool(body.get("previous_response_id")) or any(map(_is_reference, items))
    return View(messages, tools, mode, structured, hands_off, may_sign(body), continues)


def _is_reference(item: Json) -> bool:
    return item.get("type") in (None, "item_reference") and "id" in item and not has_role(item)


def _client_runs(tool: Json) -> bool:
    local = tool.get("execution") == "client" or obj(tool.get("environment")).get("type") == "local"
    return local or tool.get("type") in (*_PLAIN, *_BUILT_IN)


def _messages(body: Json) -> list[Placed]:
    instructions, given = body.get("instructions"), body.get("input")
    found = [placed("system", instructions, ("instructions",))] if instructions else []
    if isinstance(given, str):
        found.append(placed("user", given, ("input",)))
    for at, item in enumerate(listed(given)):
        kind = text_of(obj(item).get("type")) or "message"
        if kind == "message" and has_role(item):
            found.append(placed(item["role"], item.get("content"), ("input", at, "content")))
        elif kind in CALLS:
            if not found or found[-1].message["role"] != "assistant":
                found.append(placed("assistant", "", ("input", at, _WORDS)))
            made = call(item.get("call_id"), item.get("name"), item.get(CALLS[kind]))
            found[-1].message.setdefault("tool_calls", []).append(made)
        elif kind.endswith("_output") or kind == "mcp_approval_response":
            call_id = text_of(item.get("call_id"))
            found.append(placed("tool", item.get("output"), ("input", at, "output"), tool_call_id=call_id))
    return found


def rewritten(body: Json, view: View, request: Request) -> Json:
    body = reworded(body, _messages(body), request, "input", _blank)
    if isinstance(body.get("input"), list):
        body["input"] = [each for item in body["input"] for each in _words_apart(item)]
    return openai.retooled(body, view, request)


def _blank(role: str) -> Json:
    return {"type": "output_text", "annotations": []} if role == "assistant" else {"type": "input_text"}


def _words_apart(item: Any) -> list[Any]:
    if _WORDS not in obj(item):
        return [item]
    return [{"role": "assistant", "content": item[_WORDS]}, without(item, _WORDS)]


def usage(used: Usage) -> Json:
    return {
        "input_tokens": used.input,
        "input_tokens_details": {"cached_tokens": used.cached, "cache_write_tokens": 0},
        "output_tokens": used.output,
        "output_tokens_details": {"reasoning_tokens": used.reasoning},
        "total_tokens": used.input + used.output,
    }


def add_usage(payload: Json, extra: Json) -> bool:
    return add_to(payload.get("response"), extra) or add_to(payload, extra)


DIALECT = Dialect(
    "responses", "responses", FORMAT, view, rewritten, edited, edited_stream, usage, add_usage, openai.error
)
