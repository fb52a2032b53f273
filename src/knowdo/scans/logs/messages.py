"""Messages in any provider's or framework's spelling, in one form."""

from bisect import bisect
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from knowdo.core.calls import Json
from knowdo.core.thoughts import split_reasoning
from knowdo.scans.logs.parts import CHAT, RESPONSES, Message, is_result, plain, read_parts, result_of, use_of
from knowdo.scans.logs.values import decoded, first, listed, word
from knowdo.wire import thinking
from knowdo.wire.common import joined, obj, objects

_ROLES = (
    dict.fromkeys(("assistant", "model", "ai", "gpt", "agent", "bot", "aimessagechunk"), "assistant")
    | dict.fromkeys(("user", "human"), "user")
    | dict.fromkeys(("system", "developer"), "system")
    | dict.fromkeys(("tool", "function", "ipython", "observation", "environment"), "tool")
)
_CONTENT = ("content", "parts", "contents", "text", "value")
_BODY = frozenset({*_CONTENT, "tool_calls", "function_call", "refusal"})
_CUT = frozenset(
    {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"}
    | {"error", "content_filter", "incomplete", "failed", "schema_enforcement_failed"}
)


def is_cut(reason: Any) -> bool:
    return isinstance(reason, str) and reason.lower() in _CUT


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    item = _unwrapped(value)
    return _is_item(item) or (bool(_role(item)) and not _BODY.isdisjoint(item))


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value[:10]))


def messages_of(items: Iterable[Any], default: str = "") -> tuple[list[Message], list[int]]:
    """The messages, and the numbers of the items that are none. `default` is the role of one without."""
    found: list[Message] = []
    unread: list[int] = []
    pieces: list[Message] = []
    was_piece, last_id = False, None
    for number, raw in enumerate(items, 1):
        item = raw if not isinstance(raw, dict) or "role" in raw else _unwrapped(raw)
        message = _message(item, number, default) if isinstance(item, dict) else None
        if message is None:
            unread.append(number)
            continue
        # One reply may be logged in pieces: Responses items, or blocks that share the reply's id.
        piece = message.role == "assistant" and ("role" not in item and _is_item(item))
        follows = message.role == "assistant" and bool(found) and found[-1].role == "assistant"
        same = follows and (item.get("phase") or (last_id and item.get("id") == last_id))
        if follows and (piece or was_piece or same):
            pieces.append(message)
        else:
            if pieces:
                _gather(found[-1], pieces)
            found.append(message)
        was_piece, last_id = piece, item.get("id")
    if pieces:
        _gather(found[-1], pieces)
    if unread:
        _mark_gaps(found, unread)
    return found, unread


def _mark_gaps(messages: list[Message], unread: list[int]) -> None:
    """The replies on either side of what could not be read."""
    replies = [message for message in messages if message.role == "assistant"]
    for number in unread:
        at = bisect(replies, number, key=attrgetter("number"))
        for reply in replies[max(at - 1, 0) : at + 1]:
            reply.gap = True


def _gather(message: Message, pieces: list[Message]) -> None:
    message.text = joined(message.text, *(piece.text for piece in pieces))
    message.reasoning = joined(message.reasoning, *(piece.reasoning for piece in pieces))
    for piece in pieces:
        message.uses += piece.uses
        message.results += piece.results
        message.cut |= piece.cut
        message.partial |= piece.partial
        message.dialect = message.dialect if piece.dialect == CHAT else piece.dialect
    pieces.clear()


def together(messages: list[Message]) -> Message:
    """The first, with the others added to it."""
    _gather(messages[0], messages[1:])
    return messages[0]


def _unwrapped(item: Json) -> Json:
    if "role" in item:
        return item
    if isinstance(inner := item.get("message"), dict):
        return {"finish_reason": first(item, "finish_reason", "stop_reason"), **inner}
    if "lc" in item and isinstance(item.get("kwargs"), dict):
        kind = word((listed(item.get("id")) or [""])[-1]).removesuffix("Chunk").removesuffix("Message")
        return {"type": kind, **item["kwargs"]}
    inner = item.get("data")
    return {"type": item.get("type"), **inner} if isinstance(inner, dict) and "content" in inner else item


def _role(item: Json) -> str:
    return _ROLES.get(word(item.get("role") or item.get("from") or item.get("type")).lower(), "")


def _is_item(item: Json) -> bool:
    kind = word(item.get("type"))
    if kind.endswith(("_call", "_call_output")):
        return "call_id" in item or ("id" in item and "status" in item) or "arguments" in item
    return kind == "reasoning" and ("summary" in item or "content" in item)


def _message(item: Json, number: int, default: str) -> Message | None:
    if "role" not in item and _is_item(item):
        message = Message("assistant", number, dialect=RESPONSES, cut=item.get("status") == "incomplete")
        read_parts(message, [item])
        message.role = "tool" if message.results and not message.uses else "assistant"
        return message
    role = _role(item) or ("" if _BODY.isdisjoint(item) else default)
    if not role:
        return None
    message = Message(role, number)
    content = item.get("content") or first(item, *_CONTENT)
    if role == "tool":
        if any(is_result(part) for part in objects(content)):
            read_parts(message, content)
        elif not (obj(content).get("type") == "function" and "tool_call_id" not in item):
            message.results.append(result_of(item, content))
    elif isinstance(content, str):
        message.text = content
    elif content is not None:
        read_parts(message, content if isinstance(content, list) else [content])
    if role == "assistant":
        _finish(message, item)
    return message


def _finish(message: Message, item: Json) -> None:
    if len(item) > 2 or "content" not in item:
        extra = obj(item.get("additional_kwargs"))
        calls = objects(decoded(item.get("tool_calls") or item.get("toolCalls") or extra.get("tool_calls")))
        if not calls and (legacy := obj(item.get("function_call") or extra.get("function_call"))):
            calls = [legacy]
        # Some frameworks give each call twice: as a block, and in this list.
        if len(calls) >= len(message.uses):
            message.uses = [use_of(call) for call in calls]
        if not message.reasoning.strip():
            message.reasoning = thinking.in_fields(item) or thinking.in_fields(extra)
        message.text = message.text or plain(item.get("refusal"))
        message.cut = is_cut(first(item, "finish_reason", "stop_reason", "status"))
    thought, answer = split_reasoning(message.text)
    if answer != message.text.strip():
        message.reasoning, message.text = thinking.once(message.reasoning, thought), answer
