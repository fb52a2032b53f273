"""The messages in the body of a request or a response, as any provider or tracing tool writes it."""

from typing import Any

from knowdo.providers.common import (
    obj,
    objects,
)
from knowdo.traces.markup import (
    mentions_call,
)
from knowdo.traces.messages import (
    ParsedMessage,
    is_conversation,
    is_cut,
    is_message,
    merge_messages,
    parse_messages,
)
from knowdo.traces.parts import plain_text
from knowdo.traces.values import as_json_text, as_list, decode_json, first_value

_SYSTEM_KEYS = ("system", "system_prompt", "system_instruction", "systemInstruction")
_CHOICE_KEYS = ("message", "content", "finish_reason", "finishReason")


def is_response(value: Any) -> bool:
    """Whether the value is the body of a provider's response."""
    body = obj(value)
    return (
        bool(objects(body.get("choices") or body.get("candidates")))
        or (body.get("object") == "response" and "output" in body)
        or (body.get("type") == "message" and "stop_reason" in body)
    )


def parse_prompt(value: Any) -> list[ParsedMessage]:
    """The messages of a request's body, of a list of messages, or of plain text."""
    body = decode_json(value)
    system = None
    if isinstance(body, dict) and not is_message(body):
        system = first_value(body, "system", "instructions") or obj(body.get("config")).get(
            "system_instruction"
        )
        body = first_value(body, "messages", "input", "contents", "prompt") or body
    if isinstance(body, list) and body and isinstance(body[0], list):
        body = body[0]
    if is_message(body) or is_conversation(body):
        messages = parse_messages(as_list(body) or [body], "user")[0]
    else:
        messages = [ParsedMessage("user", text=as_json_text(body))] if body else []
    return [system_message(system), *messages] if system and plain_text(system) else messages


def system_message(content: Any) -> ParsedMessage:
    """A system prompt that stands outside the list of messages."""
    return ParsedMessage("system", 0, plain_text(content), raw=({"role": "system", "content": content},))


def unlisted_system(body: Any, prompt: list[ParsedMessage]) -> list[ParsedMessage]:
    """The system prompt in a body's own keys, unless `prompt` already starts with it."""
    if not isinstance(body, dict) or (prompt and prompt[0].number == 0):
        return []
    is_responses = "input" in body or body.get("object") == "response"
    content = first_value(body, *_SYSTEM_KEYS, *["instructions"] * is_responses)
    content = content or first_value(obj(body.get("config")), *_SYSTEM_KEYS)
    if not content or (prompt and prompt[0].role == "system" and prompt[0].text == plain_text(content)):
        return []
    return [system_message(content)]


def parse_reply(value: Any, choices: bool = False) -> list[ParsedMessage]:
    """The reply: one message, unless the log gives a whole run as the output.

    With `choices`, a list holds alternatives, and the first counts.
    """
    body = decode_json(value)
    whole = obj(body)
    cut = is_cut(first_value(whole, "finish_reason", "finishReason", "status"))
    items, is_unknown = _reply_items(body), False
    if items is None:
        if body in (None, "", {}, []) or whole.get("error"):
            return []
        items = [{"content": body if isinstance(body, str) else as_json_text(value)}]
        is_unknown = mentions_call(items[0]["content"])
    messages = parse_messages(items[:1] if choices else items, "assistant")[0]
    if is_unknown:  # Unless a tool span gives the call, it was lost in a shape that is not known.
        messages[0].expects_call = True
    if not messages and cut:
        messages = [ParsedMessage("assistant")]
    if messages and all(message.role == "assistant" for message in messages):
        messages = [merge_messages(messages)]
        messages[0].cut |= cut
    return messages


def _reply_items(body: Any) -> list[Any] | None:
    """The list of messages in a reply's body, or None if it has no known shape."""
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
    if options := as_list(first_value(whole, "choices", "candidates", "generations")):
        whole = obj((as_list(options[0]) or options)[0])
        if (
            obj(whole.get("message")).get("role") == "user"
        ):  # A choice is the model's, whatever its role says.
            whole = whole | {"message": whole["message"] | {"role": "assistant"}}
        return _reply_items({k: v for k, v in whole.items() if k in _CHOICE_KEYS}) or [whole]
    if is_message(whole) or "tool_calls" in whole:
        return [whole]
    if "parts" in obj(whole.get("content")):
        return [{**whole["content"], "finish_reason": first_value(whole, "finish_reason", "finishReason")}]
    if whole.get("object") == "response" or is_conversation(whole.get("output")):
        return as_list(whole.get("output"))
    return [obj(whole["output"])] if is_message(whole.get("output")) else None
