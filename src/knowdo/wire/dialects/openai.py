"""What OpenAI's two dialects have in common: the choice of tools, and errors."""

from typing import Any, Literal

from knowdo.core.calls import Json, Request
from knowdo.wire.common import obj
from knowdo.wire.dialects.base import View
from knowdo.wire.dialects.requests import among, limited_in_words, listed, name_of, names, without

JSON_FORMATS = ("json_object", "json_schema")
_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def chosen(choice: Any) -> tuple[Literal["auto", "none", "required"], set[str] | None]:
    """The mode of a `tool_choice`, and the names that it is limited to, if any."""
    if not isinstance(choice, dict):
        return "none" if choice == "none" else "required" if choice in ("required", "any") else "auto", None
    if choice.get("type") != "allowed_tools":
        return "required", {name_of(choice)}
    allowed = _allowed(choice)
    return chosen(str(allowed.get("mode")))[0], names(listed(allowed.get("tools")))


def _allowed(choice: Json) -> Json:
    """Chat Completions nests what Responses keeps flat."""
    return obj(choice.get("allowed_tools")) or choice


def _allowing(choice: Json, **fields: Any) -> Json:
    allowed = {**_allowed(choice), **fields}
    return {**choice, "allowed_tools": allowed} if obj(choice.get("allowed_tools")) else allowed


def retooled(body: Json, view: View, request: Request) -> Json:
    kept = names(request.tools)
    if kept != names(view.tools):
        steered = view.signed and body.get("tools")
        body = _steered(body, kept, request.must_call) if steered else _narrowed(body, kept)
    return {**body, **_requiring(body)} if request.must_call and kept else body


def _steered(body: Json, kept: set[str], must_call: bool) -> Json:
    """The tools stay as they are. Only a model that signs needs this, and some servers ignore it."""
    if not kept:
        return {**body, "tool_choice": "none"}
    chat = "messages" in body
    if must_call and len(kept) == 1:
        named = {"name": min(kept)}
        return {**body, "tool_choice": {"type": "function", **({"function": named} if chat else named)}}
    return limited_in_words(body, "messages" if chat else "input", kept)


def _narrowed(body: Json, kept: set[str]) -> Json:
    for field, *settings in (("tools", "tool_choice", "parallel_tool_calls"), ("functions", "function_call")):
        tools = among(body.get(field), kept)
        body = {**body, field: tools} if tools else without(body, field, *settings)
    if (choice := obj(body.get("tool_choice"))).get("type") == "allowed_tools":
        body["tool_choice"] = _allowing(choice, tools=among(_allowed(choice).get("tools"), kept))
    return body


def _requiring(body: Json) -> Json:
    choice = body.get("tool_choice")
    if not body.get("tools"):  # the legacy field can require a function only by name
        legacy = listed(body.get("functions"))
        return {"function_call": {"name": name_of(legacy[0])}} if len(legacy) == 1 else {}
    if not isinstance(choice, dict):
        return {"tool_choice": "required"}
    return (
        {"tool_choice": _allowing(choice, mode="required")} if choice.get("type") == "allowed_tools" else {}
    )


def error(status: int, code: str, message: str) -> Json:
    kind = _ERRORS.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
