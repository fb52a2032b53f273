"""What the providers' wire formats share, and helpers for reading JSON that may have any shape."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from knowdo.core.model import ModelOutput, Request
from knowdo.core.types import Json

LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_THOUGHT_TYPES = (
    *("thinking", "think", "thought", "redacted_thinking"),
    *("reasoning", "reasoning_text", "reasoning_content", "reasoning.text", "reasoning.summary"),
)

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking", "reasoning_text")
"""The fields of a message that may hold reasoning. A server that fills several repeats one text."""
REASONING_LISTS = ("reasoning_details", "thinking_blocks")
_THOUGHT_KEYS = ("thinking", "reasoning", "text", "content", "summary", "reasoningContent", "reasoningText")
_MAX_DEPTH = 5


class MalformedReply(ValueError):
    """A body or stream that is not a whole reply in the expected format."""


@dataclass(frozen=True)
class Params:
    """The optional parameters of a request; None is not sent."""

    max_tokens: int
    temperature: float | None = None
    reasoning_effort: str | None = None
    seed: int | None = None
    stream: bool = False
    thinking: bool | None = None


@dataclass(frozen=True)
class WireFormat:
    """How to call one kind of API, and how to read its replies."""

    path: str
    headers: Callable[[str | None], dict[str, str]]
    build: Callable[[str, Request, Params], Json]
    parse: Callable[[Json], ModelOutput]
    assemble: Callable[[Iterable[Json]], Json]
    """Joins a stream's events into the body that the same call would have given unstreamed."""


def bearer(key: str | None) -> dict[str, str]:
    """The header that sends an API key, if there is one."""
    return {"authorization": f"Bearer {key}"} if key else {}


def drop_none(**fields: Any) -> Json:
    """The fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def obj(value: Any) -> Json:
    """The value if it is a JSON object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def objects(value: Any) -> list[Json]:
    """The JSON objects in a list. Any other value has none."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def count(value: Any) -> int:
    """The value as a count, or 0 if it cannot be one."""
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**53 else 0


def parts_of(content: Any) -> list[Json]:
    """The content parts in a list, or a single part as a list."""
    return [content] if isinstance(content, dict) else objects(content)


def is_thought(part: Json) -> bool:
    """Whether a content part holds reasoning, in any server's spelling."""
    kind = part.get("type")
    return kind in _THOUGHT_TYPES or part.get("thought") is True or (not kind and "reasoningContent" in part)


def text_of(content: Any) -> str:
    """The text of a string, or of a list of parts without those that are thoughts."""
    if isinstance(content, str):
        return content
    parts = parts_of(content)
    return "".join(
        part["text"] for part in parts if isinstance(part.get("text"), str) and not is_thought(part)
    )


def limit_of(body: Json) -> int | None:
    """The most tokens that a request allows its reply."""
    return next(filter(None, (count(body.get(name)) for name in LIMITS)), None)


def arguments_text(arguments: Any) -> str:
    """A tool call's arguments as text, whether a server sent text or an object."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def join_lines(*parts: str) -> str:
    """The parts that are not empty, one to a line."""
    return "\n".join(part for part in parts if part)


def thought_text(value: Any, depth: int = 0) -> str:
    """The text of a thought, which is a string, a part or a list of them, nested in any way."""
    if isinstance(value, str):
        return value
    if depth > _MAX_DEPTH:
        return ""
    if isinstance(value, list):
        return "".join(thought_text(item, depth + 1) for item in value)
    part = obj(value)
    if part.get("redacted"):
        return ""
    found = [thought_text(part[name], depth + 1) for name in _THOUGHT_KEYS if name in part]
    return next(filter(str.strip, found), "".join(found[:1]))


def reasoning_in_fields(message: Json) -> str:
    """A message's reasoning, from the first of its reasoning fields that is not blank."""
    for name in (*REASONING_FIELDS, *REASONING_LISTS):
        if name in message and (text := thought_text(message[name]).strip()):
            return text
    return ""


def reasoning_in_parts(content: Any) -> str:
    """The reasoning among a message's content parts."""
    return join_lines(*(thought_text(part).strip() for part in parts_of(content) if is_thought(part)))


def join_unique(*thoughts: str) -> str:
    """The thoughts joined without repeats, since a server may send one in two places."""
    return join_lines(*dict.fromkeys(thoughts))
