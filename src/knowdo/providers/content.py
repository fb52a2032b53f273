"""Fitting a conversation's content and tools to a wire format that may not be the one they came from.

A message that holds its own provider's form (`anthropic_content`, `responses_output` or `chat_fields`) goes
back to that provider unchanged, except for what a log holds and the API would refuse. Any other is
translated. The table lists all that a format has no place for, and what is sent instead.
`knowdo.traces.export` keeps all of it.

| What                                    | Chat Completions     | Responses       | Anthropic          |
|-----------------------------------------|----------------------|-----------------|--------------------|
| Another provider's reasoning text       | `<think>` text       | `<think>` text  | `<think>` text     |
| Its signatures and encrypted reasoning  | left out             | left out        | left out           |
| Its cache markers, citations, item ids  | left out             | left out        | left out           |
| Its own kinds of content part           | a note               | a note          | a note             |
| The tools that it defines itself        | left out             | left out        | left out           |
| A log's reasoning item, not encrypted   | `<think>` text       | `<think>` text  | `<think>` text     |
| `log_fields`, `metadata`, `annotations` | left out             | left out        | left out           |
| `is_error`                              | "Error: " first      | "Error: " first | sent               |
| Image or file in a tool result          | next user message    | sent            | sent               |
| Image or file in a system prompt        | a note               | sent            | a note             |
| Image or file in an assistant message   | a note               | a note          | a note             |
| Audio and video                         | sent                 | a note          | a note             |
| An assistant's spoken reply             | sent                 | its transcript  | its transcript     |
| Blank text, blank assistant message     | sent                 | unless empty    | left out           |
| Blank user message                      | sent                 | unless empty    | a note             |
| File that is not an inline PDF          | sent                 | sent            | a note             |
| A message's `name`                      | sent                 | left out        | left out           |
| An image's `detail`, a tool's `strict`  | sent                 | sent            | left out           |
| Role and position of system prompts     | sent                 | sent            | joined, first      |
| The text of a call's arguments          | sent                 | sent            | as a JSON object   |
| Call id that repeats or has punctuation | sent                 | sent            | changed to fit     |

A note is a text part such as "[input_audio omitted]". A transcript follows such a note. Free text in place of
a log's arguments becomes the object `{"input": text}`. Ollama takes reasoning and inline images in fields of
their own, gets arguments and transcripts as Anthropic does, gets "Error: " first in a failed result, and gets
a note for every other part that is not text.

In every format, results come straight after their call. A call that has no result is answered with a note,
and a result that has no call is sent as a user's text.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from knowdo.core.conversation import Message, ToolCall, ToolSpec
from knowdo.core.tool_effects import reads_as_error
from knowdo.core.types import Json
from knowdo.providers.common import obj, objects, text_of

ORIGIN_KEYS = frozenset(
    {"anthropic_content", "responses_output", "inspect", "framework_output", "chat_fields", "log_fields"}
)
"""The keys of a message that hold it as a provider or a log had it. No request may contain them."""

NO_RESULT = "[The log holds no result for this call.]"
NO_CALL = "[The log holds no call for this tool result.]\n"

_CHAT_PARTS = ("text", "refusal", "image_url", "file", "input_audio", "audio_url", "video_url")
_DATA_URL = re.compile(r"data:([^;,]*)(?:;[^;,]*)*?;base64,")


def text_part(text: str) -> Json:
    """A content part that holds text."""
    return {"type": "text", "text": text}


def is_chat_part(part: Any) -> bool:
    """Whether a content part is of a kind that Chat Completions servers take."""
    kind = obj(part).get("type")
    return kind in _CHAT_PARTS and kind in part


def inline_data(url: Any) -> tuple[str, str] | None:
    """The media type and the base64 data of a data URL, or None for any other URL."""
    match = _DATA_URL.match(url) if isinstance(url, str) else None
    return (match[1], url[match.end() :]) if match else None


def is_logged(message: Message) -> bool:
    """Whether the provider's own form in a message is from a log, and not from the server being called.

    The log readers give every such message `log_fields`, even if that is empty.
    """
    return "log_fields" in message


def pair_results(messages: Iterable[Message]) -> list[Message]:
    """The messages with exactly one result for each call, straight after the message that makes it.

    A result answers the latest call before it that has its id and no result yet.
    """
    groups: list[list[Message]] = []
    waiting: dict[Any, list[list[Message]]] = {}
    for message in messages:
        if message["role"] != "tool":
            groups.append([message])
            for call in objects(message.get("tool_calls")):
                waiting.setdefault(call.get("id"), []).append(groups[-1])
        elif callers := waiting.get(message.get("tool_call_id")):
            callers.pop().append(message)
        else:
            content = translate_content(message, lambda part: part, NO_CALL + error_prefix(message))
            groups.append([Message(role="user", content=content)])
    for call_id, callers in waiting.items():
        for group in callers:
            group.append(Message(role="tool", tool_call_id=call_id, content=NO_RESULT))
    return [message for group in groups for message in group]


def with_transcript(message: Message) -> Message:
    """The message with a note and the transcript in place of a spoken reply, if it holds one."""
    audio = message.get("chat_fields", {}).get("audio")
    if not audio:
        return message
    content, transcript = message.get("content"), text_of(obj(audio).get("transcript"))
    parts = content if isinstance(content, list) else [text_part(content)] if content else []
    spoken = "[audio omitted]" if transcript in text_of(parts) else f"[audio omitted]\n{transcript}"
    return {**message, "content": [*parts, text_part(spoken)] if parts else spoken}


def arguments_object(message: Message, call: Json) -> Json:
    """The arguments of one of a message's calls, for a format that takes only a JSON object.

    A log's free text is kept. A live model's broken JSON is not sent back.
    """
    text = call["function"]["arguments"]
    if (parsed := ToolCall("", "", text).parsed()) is not None:
        return parsed
    return {} if ORIGIN_KEYS.isdisjoint(message) else {"input": text}


def translate_content(message: Message, translate: Callable[[Json], Json | None], prefix: str = "") -> Any:
    """The message's content for one wire format, with `prefix` before its text.

    `translate` rewrites a Chat Completions part, or returns None if the format has no place for it. A part
    of any other kind passes only if the message has no origin key, since the caller then wrote it for this
    provider.
    """
    content = message.get("content")
    if not isinstance(content, list):
        return prefix + (content or "") if prefix else content
    if prefix and content and is_chat_part(content[0]) and content[0]["type"] == "text":
        content = [text_part(prefix + content[0]["text"]), *content[1:]]
    elif prefix:
        content = [text_part(prefix), *content]
    own = ORIGIN_KEYS.isdisjoint(message)
    return [
        (translate(part) if is_chat_part(part) else part if own else None)
        or translate(text_part(f"[{obj(part).get('type') or 'content'} omitted]"))
        for part in content
    ]


def think_prefix(reasoning: str | None) -> str:
    """Reasoning as inline thinking, for a provider that takes back only its own."""
    return f"<think>\n{reasoning}\n</think>\n\n" if reasoning else ""


def error_prefix(message: Message) -> str:
    """The word that marks a failed tool result where a format has no flag, unless the text says so itself."""
    unmarked = message.get("is_error") and not reads_as_error(text_of(message.get("content")))
    return "Error: " if unmarked else ""


def tool_origin(definition: Json) -> str:
    """Whose spelling a tool's definition is in: "anthropic", "responses", "chat", or "" for another."""
    kind = text_of(definition.get("type"))
    if obj(definition.get("function") or definition.get("custom")):
        return "chat"
    if "input_schema" in definition or re.search(r"_\d{8}$", kind):
        return "anthropic"
    return "responses" if kind else ""


def translate_tools(tools: Iterable[ToolSpec], origin: str, translate: Callable[[Json], Json]) -> list[Json]:
    """The definitions for the wire format `origin`. `translate` rewrites one tool's `function`."""
    definitions = []
    for tool in tools:
        if "original" in tool and tool_origin(tool["original"]) == origin:
            definitions.append(tool["original"])
        elif "original" not in tool or tool["type"] == "function":
            definitions.append(translate(tool["function"]))
    return definitions
