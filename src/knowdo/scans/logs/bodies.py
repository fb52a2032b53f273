"""The messages and tools in the body of a request or a response, whichever API it was for."""

from typing import Any

from knowdo.core.calls import Json
from knowdo.core.effects import hint_of
from knowdo.scans.logs.messages import is_conversation, is_cut, is_message, messages_of, together
from knowdo.scans.logs.parts import Message, plain
from knowdo.scans.logs.values import decoded, first, listed, word, written
from knowdo.wire.common import obj, objects, present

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


def tools_of(value: Any) -> tuple[Json, ...]:
    """Definitions in the Chat Completions shape."""
    tools = []
    for entry in listed(decoded(value)):
        tool = obj(decoded(entry))
        for inner in objects(first(tool, "function_declarations", "functionDeclarations")) or [tool]:
            inner = obj(inner.get("function") or inner.get("custom")) or inner
            if name := word(inner.get("name")):
                schema = obj(decoded(first(inner, "parameters", "input_schema", "inputSchema")))
                description = word(inner.get("description")) or None
                function = present(name=name, description=description, parameters=schema or None)
                hint = hint_of(inner, tool)
                notes = {} if hint is None else {"annotations": {"readOnlyHint": hint}}
                tools.append({"type": "function", "function": function, **notes})
    return tuple(tools)


def offered(value: Any) -> tuple[Json, ...]:
    """The tools that a body lists. Langfuse's LangChain handler appends them to the messages."""
    if isinstance(value, list):
        contents = (obj(item.get("content")) for item in objects(value))
        return tools_of([content for content in contents if content.get("type") == "function"])
    body = obj(value)
    return tools_of(first(body, "tools", "functions") or obj(body.get("config")).get("tools"))
