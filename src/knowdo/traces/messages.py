"""Parsing messages in any provider's or framework's spelling, as far as a scan needs them.

The `Parsed` classes are the readers' working state: text, calls and results only. Each message also refers
to the JSON that it came from, of which `conversations.py` makes the core `Message`.
"""

from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

from knowdo.core.thinking import split_reasoning
from knowdo.core.types import Json
from knowdo.providers.common import (
    is_thought,
    join_lines,
    join_unique,
    obj,
    objects,
    reasoning_in_fields,
)
from knowdo.traces.markup import (
    calls_of,
    is_call_list,
    looks_like_call,
    written_calls,
    written_results,
)
from knowdo.traces.parts import (
    CALL_LISTS,
    TEXT_TYPES,
    ParsedCall,
    ParsedResult,
    call_in,
    is_result,
    listed_calls,
    parse_call,
    parse_result,
    plain_text,
    reasoning_in,
    result_in,
    result_text,
)
from knowdo.traces.values import as_json_text, as_list, as_name, decode_json, first_value

CHAT, RESPONSES, ANTHROPIC, SHAREGPT = "OpenAI chat", "OpenAI Responses", "Anthropic messages", "ShareGPT"


_CALL_ROLES = ("function_call", "function-call", "tool_call", "tool_calls", "tool-call")
"""The roles of a turn that is nothing but calls, written as text."""
_ROLES = (
    dict.fromkeys(
        ("assistant", "model", "ai", "gpt", "chatgpt", "agent", "bot", "gemini", "aimessagechunk"),
        "assistant",
    )
    | dict.fromkeys(_CALL_ROLES, "assistant")
    | dict.fromkeys(("user", "human"), "user")
    | dict.fromkeys(("system", "developer"), "system")
    | dict.fromkeys(("tool", "function", "ipython", "observation", "environment", "toolresult"), "tool")
    | dict.fromkeys(("tool_response", "function_response", "function-response"), "tool")
)
CONTENT_KEYS = ("content", "parts", "contents", "text", "value")
_BODY_KEYS = frozenset({*CONTENT_KEYS, "tool_calls", "function_call", "refusal"})
_CUT_REASONS = frozenset(
    {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"}
    | {"error", "content_filter", "incomplete", "failed", "schema_enforcement_failed", "aborted"}
)
_CALL_REASONS = ("tool_calls", "tool_call", "tool-calls", "tool_use", "toolUse", "function_call")
_CALL_FIELDS = (
    *CALL_LISTS,
    "function_call",
    "functionCall",
    "invalid_tool_calls",
    "toolInvocations",
    "tool_use",
)
"""The fields in which a reply may have calls, whether or not they can be read."""
_PART_LISTS = ("parts", "blocks", "items")
_PLAIN_REPLY = frozenset({"role", "content", "tool_calls"})
_PLAIN_RESULT = frozenset({"role", "content", "tool_call_id", "name"})
_RESULT_TAG = "<tool_response>"
_THOUGHT_STARTS = ("analysis", "commentary", "final", "to=", "Here are my", "Here is my")


@dataclass(slots=True)
class ParsedMessage:
    """One message, which a log may have given in several pieces. The flags are those of `Turn`."""

    role: str
    """A Chat Completions role, or `example` for a reply that is no decision, or `injected` for a user's
    message that the agent's harness wrote."""
    number: int = 1
    """The number of its first item in the log's list, or 0 for a system prompt that stands outside it."""
    text: str = ""
    reasoning: str = ""
    calls: list[ParsedCall] = field(default_factory=list)
    results: list[ParsedResult] = field(default_factory=list)
    cut: bool = False
    dialect: str = CHAT
    partial: bool = False
    gap: bool = False
    raw: tuple[Json, ...] = ()
    """The log's own items, of which `conversations.py` makes the whole message on demand."""
    unread: tuple[Any, ...] = ()
    """Items beside it that are not messages of any known kind."""
    rewritten: bool = False
    """Its calls or results were read out of text, so its message is made from these fields, not `raw`."""
    unread_call: bool = False
    expects_call: bool = False
    """The provider says that the reply ended with a call."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Faster to pickle than the default for slots."""
        return ParsedMessage, _FIELDS(self)


_FIELDS = attrgetter(*(each.name for each in fields(ParsedMessage)))


def is_message(value: Any) -> bool:
    """Whether the value is a message in any known spelling."""
    if not isinstance(value, dict):
        return False
    item = unwrap(value)
    return is_item(item) or (bool(_role(item)) and not _BODY_KEYS.isdisjoint(item))


def is_conversation(value: Any) -> bool:
    """Whether the value is a list with a message near its start."""
    return isinstance(value, list) and any(map(is_message, value[:10]))


def is_item(item: Json) -> bool:
    """Whether it is an item of the Responses API that has no role: reasoning, a call or a result."""
    kind = as_name(item.get("type"))
    if kind.endswith(("_call", "_call_output")):
        return "call_id" in item or ("id" in item and "status" in item) or "arguments" in item
    return kind == "reasoning" and ("summary" in item or "content" in item)


def is_cut(reason: Any) -> bool:
    """Whether a finish reason says that the reply was cut off."""
    return isinstance(reason, str) and reason.lower() in _CUT_REASONS


def parse_messages(items: Iterable[Any], default: str = "") -> tuple[list[ParsedMessage], list[int]]:
    """The messages, and the numbers of the items that are not messages.

    `default` is the role of a message that names none.
    """
    found: list[ParsedMessage] = []
    unread: dict[int, Any] = {}
    pieces: list[ParsedMessage] = []
    last = None
    for number, raw in enumerate(items, 1):
        if (message := parse_message(raw, number, default)) is None:
            unread[number] = raw
            continue
        if last and last.role == message.role == "assistant" and continues(last, message):
            pieces.append(message)
        else:
            if pieces:
                _merge_into(found[-1], pieces)
            found.append(message)
        last = message
    if pieces:
        _merge_into(found[-1], pieces)
    if unread:
        _mark_gaps(found, unread)
    return found, list(unread)


def continues(reply: ParsedMessage, piece: ParsedMessage) -> bool:
    """Whether two assistant messages in a row are one reply: Responses items, or blocks that share its id."""
    before, item = unwrap(reply.raw[-1]), unwrap(piece.raw[0])
    return bool(
        any("role" not in one and is_item(one) for one in (before, item))
        or item.get("phase")
        or (item.get("id") and item["id"] == before.get("id"))
        or _role_name(item) in _CALL_ROLES
    )


def _mark_gaps(messages: list[ParsedMessage], unread: dict[int, Any]) -> None:
    """Flag the replies on either side of each unread item, and keep the item with the message before it."""
    replies = [message for message in messages if message.role == "assistant"]
    for number, item in unread.items():
        if messages and item is not None:
            messages[max(bisect(messages, number, key=attrgetter("number")) - 1, 0)].unread += (item,)
        at = bisect(replies, number, key=attrgetter("number"))
        for reply in replies[max(at - 1, 0) : at + 1]:
            reply.gap = True
        if replies and looks_like_call(item):
            replies[max(at - 1, 0)].unread_call = True


def merge_messages(messages: list[ParsedMessage]) -> ParsedMessage:
    """Add the other messages to the first, and return it."""
    _merge_into(messages[0], messages[1:])
    return messages[0]


def _merge_into(message: ParsedMessage, pieces: list[ParsedMessage]) -> None:
    message.text = join_lines(message.text, *(piece.text for piece in pieces))
    message.reasoning = join_lines(message.reasoning, *(piece.reasoning for piece in pieces))
    message.raw += tuple(raw for piece in pieces for raw in piece.raw)
    for piece in pieces:
        message.unread += piece.unread
        message.calls += piece.calls
        message.results += piece.results
        message.cut |= piece.cut
        message.partial |= piece.partial
        message.rewritten |= piece.rewritten
        message.unread_call |= piece.unread_call
        message.expects_call |= piece.expects_call
        message.dialect = message.dialect if piece.dialect == CHAT else piece.dialect
    pieces.clear()


def unwrap(item: Json) -> Json:
    """The message inside a choice, a LangChain object or a like wrapper."""
    if "role" in item:
        return item
    if isinstance(inner := item.get("message"), dict):
        beside = {name: item[name] for name in _CALL_FIELDS if item.get(name) and not inner.get(name)}
        return {"finish_reason": first_value(item, "finish_reason", "stop_reason"), **inner, **beside}
    if "lc" in item and isinstance(item.get("kwargs"), dict):
        kind = as_name((as_list(item.get("id")) or [""])[-1]).removesuffix("Chunk").removesuffix("Message")
        return {"type": kind, **item["kwargs"]}
    inner = item.get("data")
    return {"type": item.get("type"), **inner} if isinstance(inner, dict) and "content" in inner else item


def _role_name(item: Json) -> str:
    return as_name(item.get("role") or item.get("from") or item.get("type")).lower()


def _role(item: Json) -> str:
    name = _role_name(item)
    return _ROLES.get(name, "") if name not in _CALL_ROLES or "role" in item or "from" in item else ""


def parse_message(raw: Any, number: int = 1, default: str = "") -> ParsedMessage | None:
    """The message, or None if the value is not one. The commonest shapes are tried first, for speed."""
    if not isinstance(raw, dict):
        return None
    role, content = raw.get("role"), raw.get("content")
    if role == "assistant":
        if (content is None or type(content) is str) and (
            message := _plain_reply(raw, number, content or "")
        ):
            return message
    elif content and type(content) is str and _RESULT_TAG not in content[:40]:
        if role == "user" or role == "system":
            return ParsedMessage(role, number, content, "", [], [], False, CHAT, False, False, (raw,))
        if role == "tool" and raw.keys() <= _PLAIN_RESULT:
            result = ParsedResult(as_name(raw.get("tool_call_id")), as_name(raw.get("name")), content)
            return ParsedMessage(role, number, "", "", [], [result], False, CHAT, False, False, (raw,))
    if message := _parse_item(unwrap(raw), number, default):
        message.raw = (raw,)
    return message


def _plain_reply(raw: Json, number: int, text: str) -> ParsedMessage | None:
    """A Chat Completions reply that has nothing but text and well-formed calls, or else None."""
    if not raw.keys() <= _PLAIN_REPLY and any(raw[name] for name in raw.keys() - _PLAIN_REPLY):
        return None
    calls = []
    try:
        for call in raw.get("tool_calls") or ():
            function = call["function"]
            call_id, name, arguments = call["id"], function["name"], decode_json(function["arguments"])
            if (
                not (type(call_id) is type(name) is str and name and type(arguments) is dict)
                or "call_id" in call
            ):
                return None
            calls.append(ParsedCall(call_id, name, arguments))
    except (KeyError, TypeError):
        return None
    message = ParsedMessage("assistant", number, text, "", calls, [], False, CHAT, False, False, (raw,))
    if text:
        _read_text(message)
    return message


def _parse_item(item: Json, number: int, default: str) -> ParsedMessage | None:
    if "role" not in item and is_item(item):
        message = ParsedMessage(
            "assistant", number, dialect=RESPONSES, cut=item.get("status") == "incomplete"
        )
        _read_parts(message, [item])
        message.role = "tool" if message.results and not message.calls else "assistant"
        return message
    role = _role(item) or ("" if _BODY_KEYS.isdisjoint(item) else default)
    if not role:
        return None
    message = ParsedMessage(role, number, dialect=SHAREGPT if "from" in item else CHAT)
    content = item.get("content") or first_value(item, *CONTENT_KEYS)
    if _role_name(item) in _CALL_ROLES:
        _read_call_turn(message, item, content)
        return message
    if role == "tool":
        if any(is_result(part) for part in objects(content)):
            _read_parts(message, content)
        elif not (obj(content).get("type") == "function" and "tool_call_id" not in item):
            message.results.append(parse_result(item, content))
            message.rewritten = any("value" in part for part in objects(content))
    elif isinstance(content, str):
        message.text = content
    elif content is not None:
        _read_parts(message, content if isinstance(content, list) else [content])
    if role == "assistant":
        _read_assistant_fields(message, item)
    elif role != "system":
        _read_written_results(message)
    return message


def _read_call_turn(message: ParsedMessage, item: Json, content: Any) -> None:
    """A turn such as ShareGPT's `function_call`, whose text is one call or a list of them."""
    message.reasoning, text = split_reasoning(
        result_text(content) or as_json_text(listed_calls(item) or item)
    )
    if written := written_calls(text):
        message.text, calls, message.unread_call = written
    else:
        calls = calls_of(text) or []
        message.text, message.unread_call = "" if calls else text, not calls
    message.calls, message.rewritten = [*map(parse_call, calls)], True


def _read_written_results(message: ParsedMessage) -> None:
    """Read `<tool_response>` blocks, which stand in a tool's or a user's message."""
    only = message.results[0] if len(message.results) == 1 and message.role == "tool" else None
    text = (only.text if only else message.text) or ""
    if text[:40].lstrip().startswith(_RESULT_TAG) or (only and f"</tool_response>\n{_RESULT_TAG}" in text):
        found, rest = written_results(text)
        results = [parse_result(one, one["content"]) for one in found]
        if only and len(results) == 1:
            results = [
                only._replace(
                    id=only.id or results[0].id, name=only.name or results[0].name, text=results[0].text
                )
            ]
        message.results, message.rewritten = results if only else message.results + results, True
        message.role, message.text = ("user", rest) if rest and not only else ("tool", "")


def _read_assistant_fields(message: ParsedMessage, item: Json) -> None:
    if len(item) > 2 or "content" not in item:
        calls = listed_calls(item)
        # Some frameworks give each call twice: as a block, and in this list.
        if len(calls) >= len(message.calls):
            message.calls = [parse_call(call) for call in calls]
        if not message.reasoning.strip():
            message.reasoning = reasoning_in_fields(item) or reasoning_in_fields(
                obj(item.get("additional_kwargs"))
            )
        message.text = message.text or plain_text(item.get("refusal"))
        reason = first_value(item, "finish_reason", "stop_reason", "stopReason", "status")
        message.cut, message.expects_call = is_cut(reason), reason in _CALL_REASONS
        if not message.calls:
            message.unread_call |= _holds_calls(item) or _is_addressed(item)
    if not all(call.name for call in message.calls):
        message.calls = [call for call in message.calls if call.name]
        message.unread_call = message.rewritten = True
    if message.text:
        _read_text(message)


def _holds_calls(item: Json) -> bool:
    """Whether a field outside a message's content has the name of a list of calls, or the shape of one."""
    content = item.get("content") or first_value(item, *CONTENT_KEYS)
    return any(
        _is_filled(value)
        if name in _CALL_FIELDS
        else value is not content
        and (is_call_list(value) or (name in _PART_LISTS and looks_like_call(value, 1)))
        for name, value in item.items()
    )


def _is_addressed(item: Json) -> bool:
    """Whether a reply in the Harmony format goes to a tool."""
    return "channel" in item and item.get("recipient") not in (None, "", "all", "assistant", "user")


def _is_filled(value: Any) -> bool:
    """Tables write an absent value as a word, or as an object whose fields are all empty."""
    value = decode_json(value)
    return any(value.values()) if isinstance(value, dict) else bool(value) and value not in ("None", "null")


def _read_text(message: ParsedMessage) -> None:
    """Take inline reasoning, and calls that are written as text, out of a reply's text."""
    text = message.text
    marked = "<" in text or "[" in text or text[0] == "{" or "```tool_" in text
    if marked or "\u25c1" in text or "assistant" in text or text.lstrip().startswith(_THOUGHT_STARTS):
        thought, answer = split_reasoning(text)
        if answer != text.strip():
            message.reasoning, message.text = join_unique(message.reasoning, thought), answer
            marked = True
    if marked and not message.calls and (written := written_calls(message.text.strip())):
        message.text, message.calls = written.text, [*map(parse_call, written.calls)]
        message.rewritten |= bool(written.calls)
        message.unread_call |= written.unread


def _read_parts(message: ParsedMessage, parts: list[Any]) -> None:
    texts, thoughts = list[str](), list[str]()
    for part in parts:
        if not isinstance(part, dict):
            texts.append(as_name(part))
            continue
        kind = as_name(part.get("type"))
        if kind in ("tool_use", "tool_result", "thinking"):
            message.dialect = ANTHROPIC
        elif kind in ("output_text", "input_text"):
            message.dialect = RESPONSES
        if "value" in part and kind in ("text", "reasoning", "tool_call"):  # LLaMA-Factory's parts
            value, message.rewritten = as_json_text(part["value"]), True
            if kind != "tool_call":
                (texts if kind == "text" else thoughts).append(value)
            else:
                message.calls += map(parse_call, calls := calls_of(value) or ())
                message.unread_call |= not calls
        elif is_thought(part):
            thoughts.append(reasoning_in(part))
        elif kind in TEXT_TYPES:
            texts.append(as_name(part.get("text") or part.get("content")))
        elif is_result(part):
            message.results.append(parse_result(*result_in(part)))
        elif call := call_in(part):
            message.calls.append(parsed := parse_call(call))
            if (output := first_value(part, "output", "result", "error")) is not None:
                message.results.append(parse_result(part, output)._replace(id=parsed.id))
        else:
            texts.append(as_name(first_value(part, "text", "content", "refusal")))
            message.unread_call |= looks_like_call(part, 0)
    message.text, message.reasoning = join_lines(*texts), join_lines(*thoughts)
