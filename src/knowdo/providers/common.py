"""What the providers' wire formats share."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from knowdo.core.model import ModelOutput, Request
from knowdo.core.types import Json

LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_THOUGHTS = (
    *("thinking", "think", "thought", "redacted_thinking"),
    *("reasoning", "reasoning_text", "reasoning_content", "reasoning.text", "reasoning.summary"),
)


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
    path: str
    headers: Callable[[str | None], dict[str, str]]
    build: Callable[[str, Request, Params], Json]
    parse: Callable[[Json], ModelOutput]
    assemble: Callable[[Iterable[Json]], Json]
    """A stream's events as the body that the same call would have given unstreamed."""


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def obj(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**53 else 0


def parts_of(content: Any) -> list[Json]:
    """Of a list of parts, or of one that comes alone."""
    return [content] if isinstance(content, dict) else objects(content)


def is_thought(part: Json) -> bool:
    kind = part.get("type")
    return kind in _THOUGHTS or part.get("thought") is True or (not kind and "reasoningContent" in part)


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
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def joined(*parts: str) -> str:
    return "\n".join(part for part in parts if part)


FIELDS = ("reasoning", "reasoning_content", "thinking", "reasoning_text")
"""Of a message. Servers that fill several repeat one text in them."""
LISTS = ("reasoning_details", "thinking_blocks")
_WORDS = ("thinking", "reasoning", "text", "content", "summary", "reasoningContent", "reasoningText")
_MAX_DEPTH = 5


def words_of(value: Any, depth: int = 0) -> str:
    """The words of a thought, which is a string, a part or a list of them, nested in any way."""
    if isinstance(value, str):
        return value
    if depth > _MAX_DEPTH:
        return ""
    if isinstance(value, list):
        return "".join(words_of(item, depth + 1) for item in value)
    part = obj(value)
    if part.get("redacted"):
        return ""
    found = [words_of(part[name], depth + 1) for name in _WORDS if name in part]
    return next(filter(str.strip, found), "".join(found[:1]))


def in_fields(message: Json) -> str:
    """From the first field that is not blank."""
    return next(filter(None, (words_of(message.get(name)).strip() for name in (*FIELDS, *LISTS))), "")


def in_parts(content: Any) -> str:
    return joined(*(words_of(part).strip() for part in parts_of(content) if is_thought(part)))


def once(*thoughts: str) -> str:
    """Joined, without the copies that a server leaves when it sends a thought in two places."""
    return joined(*dict.fromkeys(thoughts))
