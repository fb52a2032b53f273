"""Thinking that a server sends apart from the answer: in a field of the message, or as typed parts."""

from typing import Any

from knowdo.core.calls import Json
from knowdo.wire.common import is_thought, joined, obj, parts_of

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
