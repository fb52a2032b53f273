"""Thinking that a model has signed, which is valid only after the very prompt that it was written for."""

from typing import Any

from knowdo.core.calls import Json
from knowdo.wire.common import obj, objects, text_of
from knowdo.wire.dialects.requests import listed, without

_BLOCKS = ("thinking", "redacted_thinking")
_FIELDS = ("thinking_blocks", "reasoning_details")  # in which LiteLLM and OpenRouter carry the blocks


def may_sign(body: Json) -> bool:
    """Of a request in one of OpenAI's protocols, which a gateway may pass to such a model."""
    carried = any(message.get(name) for message in objects(body.get("messages")) for name in _FIELDS)
    return carried or bool(body.get("thinking")) or "claude" in text_of(body.get("model")).lower()


def is_stale(error: bytes) -> bool:
    """Whether a server's refusal is of the signed thinking that it was sent back."""
    return b"signature" in (said := error.lower()) or (b"thinking" in said and b"block" in said)


def unsigned(body: Json) -> Json | None:
    """A copy without the thinking of earlier turns. None if it holds none."""
    messages = listed(body.get("messages"))
    bare = [_unsigned(message) for message in messages]
    return None if bare == messages else {**body, "messages": [one for one in bare if one is not None]}


def _unsigned(message: Any) -> Any:
    if obj(message).get("role") != "assistant":
        return message
    message = without(message, *_FIELDS)
    if not (blocks := listed(message.get("content"))):
        return message
    kept = [block for block in blocks if obj(block).get("type") not in _BLOCKS]
    return {**message, "content": kept} if kept or message.get("tool_calls") else None
