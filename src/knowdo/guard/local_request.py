"""Validates a Chat Completions request to a local model, and refuses what the model cannot honour."""

import json
import secrets
from dataclasses import dataclass
from typing import Any, cast

from knowdo.core.agent import Situation
from knowdo.core.conversation import Message, ToolSpec
from knowdo.core.errors import one_line
from knowdo.core.model import (
    GenerateConfig,
)
from knowdo.core.types import Json
from knowdo.guard.exchange import GuardError
from knowdo.providers.common import obj, text_of

_ROLES = ("system", "developer", "user", "assistant", "tool")
_LOWEST_TEMPERATURE = 1e-5  # dividing scores by less than this could overflow
_MOST_STOPS = 16
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "functions": ([],),
    "function_call": (),
    "web_search_options": (),
    "reasoning_effort": (),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
}
_SAMPLING: dict[str, tuple[Any, ...]] = {"top_p": (1,), "top_k": (0, -1), "min_p": (0,)}


@dataclass(frozen=True)
class ChatRequest:
    """A Chat Completions request that a local model can honour."""

    situation: Situation
    """Content is text, or None beside tool calls. The tools are those that `tool_choice` leaves."""
    named: bool
    """Whether `tool_choice` names one tool."""
    one_call: bool
    seed: int
    stops: tuple[str, ...]
    stream: bool
    include_usage: bool


def read_chat_request(body: Json, usual_temperature: float) -> ChatRequest:
    """Check a request's body. What is invalid or unsupported is a 400 that names the field."""
    try:
        json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise _invalid("The request", "valid Unicode, with no lone surrogate") from None
    temperature = _number(body, "temperature", 0, 100)
    if temperature is not None and temperature < _LOWEST_TEMPERATURE:
        temperature = 0.0
    greedy = (usual_temperature if temperature is None else temperature) == 0
    for name, neutral in {**_UNSUPPORTED, **({} if greedy else _SAMPLING)}.items():
        if body.get(name) not in (None, *neutral):
            raise _unsupported(
                name, f"Leave it out{f', or send {json.dumps(neutral[0])}' if neutral else ''}."
            )
    tools, must_call = _allowed_tools(_read_tools(body.get("tools")), body.get("tool_choice"))
    limits = [_integer(body, name, 1) for name in ("max_completion_tokens", "max_tokens")]
    seed = _integer(body, "seed", -(2**63))
    return ChatRequest(
        Situation(
            _read_messages(body.get("messages")),
            tools=tools,
            config=GenerateConfig(
                max_tokens=limits[0] or limits[1], must_call=must_call, temperature=temperature
            ),
        ),
        named=isinstance(body.get("tool_choice"), dict),
        one_call=_flag(body, "parallel_tool_calls") is False,
        seed=secrets.randbits(64) if seed is None else seed % 2**64,
        stops=_stops(body.get("stop")),
        stream=bool(_flag(body, "stream")),
        include_usage=bool(_flag(obj(body.get("stream_options")), "include_usage")),
    )


def _invalid(field: str, wanted: str) -> GuardError:
    return GuardError(400, "invalid_request", f"{field} must be {wanted}.")


def _unsupported(field: str, advice: str) -> GuardError:
    return GuardError(400, "unsupported_parameter", f"A local model cannot honour {field}. {advice}")


def _number(body: Json, name: str, low: float, high: float) -> float | None:
    if (value := body.get(name)) is None:
        return None
    if type(value) not in (int, float) or not low <= value <= high:
        raise _invalid(name, f"a number from {low} to {high}")
    return float(value)


def _integer(body: Json, name: str, low: int) -> int | None:
    if (value := body.get(name)) is None or (type(value) is int and value >= low):
        return value
    raise _invalid(name, "a positive integer" if low == 1 else "a 64-bit integer")


def _flag(body: Json, name: str) -> bool | None:
    if (value := body.get(name)) is None or isinstance(value, bool):
        return value
    raise _invalid(name, "true or false")


def _stops(given: Any) -> tuple[str, ...]:
    stops = [] if given is None else given if isinstance(given, list) else [given]
    if len(stops) > _MOST_STOPS or not all(isinstance(stop, str) for stop in stops):
        raise _invalid("stop", f"a string, or a list of up to {_MOST_STOPS}")
    return tuple(filter(None, stops))


def _read_messages(given: Any) -> tuple[Message, ...]:
    if not isinstance(given, list) or not given:
        raise _invalid("messages", "a list of at least one message")
    messages, called = [], list[str]()
    for at, entry in enumerate(given):
        messages.append(message := cast(Message, _read_message(entry, f"messages[{at}]")))
        if message["role"] != "tool":
            called = [call["id"] for call in message.get("tool_calls", ())]
        elif message.get("tool_call_id") not in called:
            raise _invalid(
                f"messages[{at}].tool_call_id", "that of a call in the assistant message before it"
            )
    return tuple(messages)


def _read_message(given: Any, where: str) -> Json:
    if (role := obj(given).get("role")) not in _ROLES:
        raise _invalid(f"{where}.role", f"one of {', '.join(_ROLES)}")
    for name in ("audio", "function_call"):
        if given.get(name):
            raise _unsupported(f"{where}.{name}", "Send text and tool_calls only.")
    message = {name: value for name, value in given.items() if name != "tool_calls"}
    content, calls = given.get("content"), given.get("tool_calls")
    if calls:
        if role != "assistant" or not isinstance(calls, list):
            raise _invalid(f"{where}.tool_calls", "a list, in an assistant message")
        message["tool_calls"] = [
            _read_call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(calls)
        ]
    if role == "assistant" and content is None:
        return {**message, "content": None if calls else ""}
    role = "system" if role == "developer" else role
    return {**message, "role": role, "content": _read_text(content, f"{where}.content")}


def _read_text(content: Any, where: str) -> str:
    if not isinstance(content, str | list):
        raise _invalid(where, "a string or a list of parts")
    for at, part in enumerate(map(obj, content) if isinstance(content, list) else ()):
        if isinstance(kind := part.get("type"), str) and kind != "text":
            raise _unsupported(f"{where}[{at}], of type {one_line(kind, 40)}", "Send text only.")
        if not isinstance(part.get("text"), str):
            raise _invalid(f"{where}[{at}]", 'a part such as {"type": "text", "text": "..."}')
    return text_of(content)


def _read_call(given: Any, where: str) -> Json:
    function = {name: obj(obj(given).get("function")).get(name) for name in ("name", "arguments")}
    if not all(isinstance(value, str) for value in (obj(given).get("id"), *function.values())):
        raise _invalid(where, "a call whose id, function.name and function.arguments are strings")
    return {**given, "function": function}


def _read_tools(given: Any) -> tuple[ToolSpec, ...]:
    if given is not None and not isinstance(given, list):
        raise _invalid("tools", "a list")
    for at, tool in enumerate(map(obj, given or ())):
        if (kind := tool.get("type", "function")) != "function":
            raise _unsupported(f"tools[{at}], of type {one_line(kind, 40)}", "Send functions only.")
        function = obj(tool.get("function"))
        if not isinstance(function.get("name"), str) or not function["name"]:
            raise _invalid(f"tools[{at}].function.name", "a name")
        schema = function.get("parameters") or {}
        if not (
            isinstance(schema, dict)
            and isinstance(schema.get("properties") or {}, dict)
            and isinstance(schema.get("required") or [], list)
        ):
            raise _invalid(f"tools[{at}].function.parameters", "the JSON schema of an object")
    return tuple(given or ())


def _allowed_tools(tools: tuple[ToolSpec, ...], choice: Any) -> tuple[tuple[ToolSpec, ...], bool]:
    """The tools that may be called, and whether one must be."""
    if choice in (None, "auto", "none"):
        return () if choice == "none" else tools, False
    if choice != "required":
        if obj(choice).get("type") != "function":
            raise _invalid("tool_choice", "none, auto, required or a named function")
        name = obj(choice.get("function")).get("name")
        tools = tuple(tool for tool in tools if tool["function"]["name"] == name)[:1]
    if not tools:
        raise _invalid("The tool that tool_choice asks for", "among tools")
    return tools, True
