"""The parts of a message, in any provider's or framework's spelling: text, reasoning, calls and results."""

from typing import Any, NamedTuple

from knowdo.core.types import Json
from knowdo.providers.common import (
    join_lines,
    obj,
    objects,
    thought_text,
)
from knowdo.traces.markup import (
    literal,
)
from knowdo.traces.values import as_json_text, as_list, as_name, decode_json, first_value

_CALL_TYPES = ("_call", "tool_use", "tool-call", "toolCall")
_RESULT_TYPES = ("_call_output", "_call_response", "tool_result", "tool-result")
_NESTED_RESULT = ("function_response", "functionResponse", "toolResult")
_NESTED_CALL = ("function_call", "functionCall", "toolUse")
_ARGUMENT_KEYS = ("arguments", "input", "args", "tool.args", "action", "parameters")
TEXT_TYPES = ("text", "input_text", "output_text")
CALL_LISTS = ("tool_calls", "toolCalls", "tool_call", "function_calls")
_GENERIC_CALLS = ("function", "custom", "function_call", "tool_call", "tool_use", "tool-call", "toolCall")
"""The types of call that do not name their tool."""


class ParsedCall(NamedTuple):
    """A tool call. Its arguments are text if they are not a JSON object."""

    id: str
    name: str
    arguments: Json | str


class ParsedResult(NamedTuple):
    """A tool's result. It is not `final` while the tool runs, and is `partial` if the log cut it short."""

    id: str
    name: str
    text: str | None
    error: bool = False
    final: bool = True
    partial: bool = False


def is_result(part: Json) -> bool:
    """Whether a content part is a tool's result."""
    kind = as_name(part.get("type"))
    return kind.endswith(_RESULT_TYPES) if kind else bool(first_value(part, *_NESTED_RESULT))


def result_in(part: Json) -> tuple[Json, Any]:
    """The object that describes a part's tool result, and the result's content."""
    inner = obj(first_value(part, *_NESTED_RESULT)) or part
    content = first_value(inner, "response", "output", "result", "content")
    # The AI SDK wraps an output with its type.
    if inner.get("type") == "tool-result" and obj(content).keys() >= {"type", "value"}:
        return inner | {"is_error": as_name(content["type"]).startswith("error")}, content["value"]
    return inner, content


def call_in(part: Json) -> Json | None:
    """The object that describes a part's tool call, or None if the part is not a call."""
    nested = first_value(part, *_NESTED_CALL)
    return obj(nested) or part if nested or as_name(part.get("type")).endswith(_CALL_TYPES) else None


def reasoning_in(part: Json) -> str:
    """The text of a reasoning part, or its summary if the text is hidden."""
    text = "" if part.get("redacted") else thought_text({**part, "summary": None})
    return text if text.strip() else plain_text(part.get("summary"))


def listed_calls(item: Json) -> list[Json]:
    """The tool calls that a message has in a field of their own, outside its content."""
    extra = obj(item.get("additional_kwargs"))
    held = next(filter(None, map(item.get, CALL_LISTS)), None) or extra.get("tool_calls")
    if isinstance(held, str):
        held = literal(held) or decode_json(held)
    calls = [held] if isinstance(held, dict) else [obj(decode_json(call)) for call in as_list(held)]
    if not calls and (legacy := obj(item.get("function_call") or extra.get("function_call"))):
        return [legacy] if any(legacy.values()) else []
    return calls


def raw_arguments(call: Json) -> Any:
    """A call's arguments as the log has them."""
    return first_value(obj(call.get("function")) or obj(call.get("custom")) or call, *_ARGUMENT_KEYS)


def plain_text(value: Any) -> str:
    """The text of a string, a part or a list of parts."""
    if isinstance(value, str):
        return value
    parts = value if isinstance(value, list) else [value]
    return join_lines(
        *(
            as_name(first_value(p, "text", "summary", "content", "value") if isinstance(p, dict) else p)
            for p in parts
        )
    )


def is_python_literal(arguments: Any) -> bool:
    """Whether arguments are text that Python, not a JSON encoder, wrote."""
    return isinstance(arguments, str) and arguments.startswith("{'")


def parse_arguments(value: Any) -> Json | str:
    """A call's arguments as an object, or as text if they are not one."""
    found = literal(value) if is_python_literal(value) else decode_json(value)
    if isinstance(found, dict):
        return found
    return {} if value is None or value == "" else as_json_text(value)


def parse_call(call: Json) -> ParsedCall:
    """A tool call in any spelling. Its name is blank if it has none."""
    inner = obj(call.get("function")) or obj(call.get("custom")) or call
    name = as_name(
        first_value(inner, "name", "function", "toolName", "tool.name", "tool_name", "function_name")
    )
    kind = as_name(call.get("type"))
    return ParsedCall(
        as_name(first_value(call, "call_id", "id", "toolCallId", "toolUseId", "tool_call_id")),
        name or ("" if kind in _GENERIC_CALLS else kind.removesuffix("_call")),
        parse_arguments(first_value(inner, *_ARGUMENT_KEYS)),
    )


def result_text(content: Any) -> str:
    """A result's text parts, joined, or else its JSON."""
    parts = objects(content)
    if parts and len(parts) == len(content) and all(part.get("type") in TEXT_TYPES for part in parts):
        return plain_text(parts)
    return as_json_text(content)


def parse_result(item: Json, content: Any) -> ParsedResult:
    """The result that `item` describes and `content` holds."""
    status, error = item.get("status"), item.get("error")
    failed = status in ("failed", "error") if status else bool(item.get("is_error") or item.get("isError"))
    return ParsedResult(
        as_name(first_value(item, "tool_call_id", "tool_use_id", "call_id", "toolCallId", "toolUseId", "id")),
        as_name(first_value(item, "name", "function", "toolName")),
        result_text(content) or (as_name(obj(error).get("message") or error) if error else ""),
        failed or bool(error) or obj(content).get("isError") is True,
        status != "running",
    )
