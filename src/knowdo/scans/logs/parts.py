"""A message and its parts: text, thoughts, calls and their results."""

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple

from knowdo.core.calls import Json
from knowdo.scans.logs.values import decoded, first, word, written
from knowdo.wire.common import is_thought, joined, obj, objects
from knowdo.wire.thinking import words_of

CHAT, RESPONSES, ANTHROPIC = "OpenAI chat", "OpenAI Responses", "Anthropic messages"

_CALLS = ("_call", "tool_use", "tool-call")
_RESULTS = ("_call_output", "_call_response", "tool_result", "tool-result")
_NESTED_RESULT = ("function_response", "functionResponse", "toolResult")
_NESTED_CALL = ("function_call", "functionCall", "toolUse")
_TEXTS = ("text", "input_text", "output_text")


class Use(NamedTuple):
    id: str
    name: str
    arguments: Json | str


class Result(NamedTuple):
    id: str
    name: str
    text: str | None
    error: bool = False
    final: bool = True
    partial: bool = False


@dataclass(slots=True)
class Message:
    role: str
    number: int = 1
    """Of its first item in the log's list."""
    text: str = ""
    reasoning: str = ""
    uses: list[Use] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    cut: bool = False
    dialect: str = CHAT
    partial: bool = False
    gap: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Faster to pickle than the default for slots."""
        return Message, _FIELDS(self)


_FIELDS = attrgetter(*(each.name for each in fields(Message)))


def is_result(part: Json) -> bool:
    kind = word(part.get("type"))
    return kind.endswith(_RESULTS) if kind else bool(first(part, *_NESTED_RESULT))


def read_parts(message: Message, parts: list[Any]) -> None:
    texts, thoughts = [], []
    for part in parts:
        if not isinstance(part, dict):
            texts.append(word(part))
            continue
        kind = word(part.get("type"))
        if kind in ("tool_use", "tool_result", "thinking"):
            message.dialect = ANTHROPIC
        elif kind in ("output_text", "input_text"):
            message.dialect = RESPONSES
        if is_thought(part):
            raw = "" if part.get("redacted") else words_of({**part, "summary": None})
            thoughts.append(raw if raw.strip() else plain(part.get("summary")))
        elif kind in _TEXTS:
            texts.append(word(part.get("text") or part.get("content")))
        elif is_result(part):
            inner = obj(first(part, *_NESTED_RESULT)) or part
            message.results.append(result_of(inner, first(inner, "response", "output", "result", "content")))
        elif kind.endswith(_CALLS) or first(part, *_NESTED_CALL):
            use = use_of(obj(first(part, *_NESTED_CALL)) or part)
            message.uses.append(use)
            if (output := first(part, "output", "result", "error")) is not None:
                message.results.append(result_of(part, output)._replace(id=use.id))
        else:
            texts.append(word(first(part, "text", "content", "refusal")))
    message.text, message.reasoning = joined(*texts), joined(*thoughts)


def plain(value: Any) -> str:
    if isinstance(value, str):
        return value
    parts = value if isinstance(value, list) else [value]
    return joined(
        *(word(first(p, "text", "summary", "content") if isinstance(p, dict) else p) for p in parts)
    )


def arguments_of(value: Any) -> Json | str:
    found = decoded(value)
    if isinstance(found, dict):
        return found
    return {} if value is None or value == "" else written(value)


def use_of(call: Json) -> Use:
    inner = obj(call.get("function")) or obj(call.get("custom")) or call
    name = word(first(inner, "name", "function", "toolName", "tool.name"))
    return Use(
        word(first(call, "call_id", "id", "toolCallId", "toolUseId")),
        name or word(call.get("type")).removesuffix("_call"),
        arguments_of(first(inner, "arguments", "input", "args", "tool.args", "action")),
    )


def result_text(content: Any) -> str:
    parts = objects(content)
    if parts and len(parts) == len(content) and all(part.get("type") in _TEXTS for part in parts):
        return plain(parts)
    return written(content)


def result_of(item: Json, content: Any) -> Result:
    status, error = item.get("status"), item.get("error")
    failed = status in ("failed", "error") if status else bool(item.get("is_error") or item.get("isError"))
    return Result(
        word(first(item, "tool_call_id", "tool_use_id", "call_id", "toolCallId", "toolUseId", "id")),
        word(first(item, "name", "function", "toolName")),
        result_text(content) or (word(obj(error).get("message") or error) if error else ""),
        failed or bool(error) or obj(content).get("isError") is True,
        status != "running",
    )
