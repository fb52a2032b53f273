"""Messages in any provider's or framework's spelling, in one form."""

from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple

from knowdo.core.conversation import ToolSpec
from knowdo.core.thinking import split_reasoning
from knowdo.core.tool_effects import hint_of
from knowdo.core.types import Json
from knowdo.providers import common as thinking
from knowdo.providers.common import is_thought, joined, obj, objects, present, words_of
from knowdo.traces.values import decoded, first, listed, word, written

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


_CHOICE = ("message", "content", "finish_reason", "finishReason")


def prompt_of(value: Any) -> list[Message]:
    body = decoded(value)
    system = ""
    if isinstance(body, dict) and not is_message(body):
        system = plain(
            first(body, "system", "instructions") or obj(body.get("config")).get("system_instruction")
        )
        body = first(body, "messages", "input", "contents", "prompt") or body
    if isinstance(body, list) and body and isinstance(body[0], list):
        body = body[0]
    if is_message(body) or is_conversation(body):
        messages = messages_of(listed(body) or [body], "user")[0]
    else:
        messages = [Message("user", text=written(body))] if body else []
    return [Message("system", text=system), *messages] if system else messages


def is_response(value: Any) -> bool:
    body = obj(value)
    return (
        bool(objects(body.get("choices") or body.get("candidates")))
        or (body.get("object") == "response" and "output" in body)
        or (body.get("type") == "message" and "stop_reason" in body)
    )


def reply_of(value: Any, choices: bool = False) -> list[Message]:
    """One message, unless the log gives a whole run as the output. Of several choices, the first."""
    body = decoded(value)
    whole = obj(body)
    cut = is_cut(first(whole, "finish_reason", "finishReason", "status"))
    items = _items(body)
    if items is None:
        if body in (None, "", {}, []) or whole.get("error"):
            return []
        items = [{"content": body if isinstance(body, str) else written(value)}]
    messages = messages_of(items[:1] if choices else items, "assistant")[0]
    if not messages and cut:
        messages = [Message("assistant")]
    if messages and all(message.role == "assistant" for message in messages):
        messages = [together(messages)]
        messages[0].cut |= cut
    return messages


def _items(body: Any) -> list[Any] | None:
    if isinstance(body, list):
        if is_conversation(body):
            return body
        parts = objects(body)
        if any("tool.name" in part or "name" in obj(part.get("function")) for part in parts):
            return [{"tool_calls": parts}]
        if any(
            part.get("type") in ("text", "tool_use", "thinking", "reasoning", "tool_call") for part in parts
        ):
            return [{"content": parts}]
        return None
    whole = obj(body)
    if options := listed(first(whole, "choices", "candidates", "generations")):
        whole = obj((listed(options[0]) or options)[0])
        return _items({k: v for k, v in whole.items() if k in _CHOICE}) or [whole]
    if is_message(whole) or "tool_calls" in whole:
        return [whole]
    if "parts" in obj(whole.get("content")):
        return [{**whole["content"], "finish_reason": first(whole, "finish_reason", "finishReason")}]
    if whole.get("object") == "response" or is_conversation(whole.get("output")):
        return listed(whole.get("output"))
    return [obj(whole["output"])] if is_message(whole.get("output")) else None


def tools_of(value: Any) -> tuple[ToolSpec, ...]:
    """Definitions in the Chat Completions shape."""
    tools: list[ToolSpec] = []
    for entry in listed(decoded(value)):
        tool = obj(decoded(entry))
        for inner in objects(first(tool, "function_declarations", "functionDeclarations")) or [tool]:
            inner = obj(inner.get("function") or inner.get("custom")) or inner
            if name := word(inner.get("name")):
                schema = obj(decoded(first(inner, "parameters", "input_schema", "inputSchema")))
                description = word(inner.get("description")) or None
                function = present(name=name, description=description, parameters=schema or None)
                tools.append({"type": "function", "function": function})
                if (hint := hint_of(inner, tool)) is not None:
                    tools[-1]["annotations"] = {"readOnlyHint": hint}
    return tuple(tools)


def offered(value: Any) -> tuple[ToolSpec, ...]:
    """The tools that a body lists. Langfuse's LangChain handler appends them to the messages."""
    if isinstance(value, list):
        contents = (obj(item.get("content")) for item in objects(value))
        return tools_of([content for content in contents if content.get("type") == "function"])
    body = obj(value)
    return tools_of(first(body, "tools", "functions") or obj(body.get("config")).get("tools"))
