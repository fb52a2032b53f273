"""Making a `Conversation` of a log's messages, with nothing dropped.

A scan needs only what `messages.py` parses, so this work is done on demand, from the JSON that each
`ParsedMessage` refers to. Content, calls and results take the Chat Completions shape. What that shape has no
place for is kept in the form that its provider takes back (`anthropic_content`, `responses_output`, `inspect`
or `chat_fields`), or else in `log_fields`. Inline thinking stays in the content, as the model wrote it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, cast

from knowdo.core.conversation import Conversation, Message, ToolCall
from knowdo.core.types import Json
from knowdo.providers import anthropic, responses
from knowdo.providers.common import (
    REASONING_FIELDS,
    REASONING_LISTS,
    drop_none,
    is_thought,
    join_lines,
    obj,
    objects,
    reasoning_in_fields,
)
from knowdo.providers.content import is_chat_part, text_part
from knowdo.traces.messages import CONTENT_KEYS, ParsedMessage, is_item, unwrap
from knowdo.traces.pairing import OWN_FORMS, pair_results
from knowdo.traces.parts import (
    TEXT_TYPES,
    ParsedResult,
    call_in,
    is_python_literal,
    is_result,
    listed_calls,
    parse_call,
    parse_result,
    plain_text,
    raw_arguments,
    reasoning_in,
    result_in,
)
from knowdo.traces.tools import keyed_tools
from knowdo.traces.values import as_json_text, as_list, as_name, first_value

_ANTHROPIC_BLOCK = re.compile(
    r"text|image|document|search_result|container_upload|compaction|(redacted_)?thinking|\w*tool_(use|result)"
)
_RESPONSES_PARTS = ("input_text", "input_image", "input_file", "output_text", "refusal")
_RESPONSES_KEYS = frozenset(
    {"type", "id", "status", "role", "content", "phase", "summary", "encrypted_content"}
    | {"call_id", "name", "namespace", "arguments", "input", "output"}
)
"""The keys that the API takes in messages, reasoning and function calls. A logger may have added others."""
_RESPONSES_ITEMS = (None, "message", "reasoning", "function_call", "function_call_output")
_CHAT_FIELDS = (*REASONING_FIELDS, *REASONING_LISTS, "extra_content", "audio")
_CALL_SIGNATURES = ("extra_content", "provider_specific_fields", "thought_signature")
_TEXT_PART_KEYS = frozenset(
    {"type", "content_type", "role", "text", "content", "index", "annotations", "citations", "cache_control"}
    | {"thought", "thoughtSignature", "thought_signature", "partMetadata", "part_metadata"}
)
"""The keys that providers put in a text part that has no type. An object with any other key is data."""
_PLAIN_RESULT_KEYS = {"role", "content", "tool_call_id"}
_SHOWN_ROLES = {"example": "assistant", "injected": "user"}
_EMPTY: tuple[Any, ...] = (None, "", [], {})


@dataclass(frozen=True, slots=True, eq=False)
class Transcript:
    """The messages of one conversation, or of one call to a model, as a log has them."""

    entries: Sequence[ParsedMessage] = ()
    tool_lists: Sequence[Any] = ()
    """The log's lists of tool definitions. Of two definitions with one name, the later counts."""
    span_results: Mapping[int, Sequence[ParsedResult]] = field(default_factory=dict)
    """What tool spans say of the calls that the entry at each position makes."""
    from_inspect: bool = False
    given: Conversation | None = None
    """The conversation itself, if the log's reader made one. Positions are then those of its messages."""

    def conversation(self, metadata: Mapping[str, Any], before: int | None = None) -> Conversation:
        """All of it, or what comes before a position. `metadata` is for one that has none of its own."""
        whole, positions = _convert(self)
        messages = whole.messages if before is None else whole.messages[: positions[before]]
        return Conversation(messages, whole.tools, metadata=whole.metadata if self.given else metadata)

    def message(self, position: int) -> Message:
        """The message that the entry at this position begins with."""
        whole, positions = _convert(self)
        return whole.messages[positions[position]]

    def indices(self) -> Sequence[int]:
        """For each position, the index in the conversation of the message that its entry begins with."""
        if self.given or self.span_results or not all(map(_is_one_message, self.entries)):
            return _convert(self)[1]
        return range(len(self.entries))


def _is_one_message(entry: ParsedMessage) -> bool:
    """Whether it is plain, without converting the entry, that it gives exactly one message."""
    if entry.role != "tool":
        return not entry.results
    if entry.rewritten:
        return len(entry.results) == 1
    return len(entry.raw) == 1 and isinstance(entry.raw[0].get("content"), str)


@lru_cache(maxsize=4)  # The turns of an episode share a transcript, and are usually read in a row.
def _convert(transcript: Transcript) -> tuple[Conversation, Sequence[int]]:
    """The conversation, and the index in it at which each entry begins."""
    if transcript.given:
        return transcript.given, range(len(transcript.given.messages))
    groups = [_messages(entry, transcript.from_inspect) for entry in transcript.entries]
    pair_results(groups, transcript.span_results)
    messages: list[Any] = []
    positions = []
    for group in groups:
        positions.append(len(messages))
        messages += group
    tools = dict(pair for value in transcript.tool_lists for pair in keyed_tools(value))
    return Conversation(tuple(messages), tuple(tools.values())), positions


class _Content(NamedTuple):
    """What the items of one entry hold, sorted by kind."""

    parts: list[Json]
    thoughts: list[str]
    calls: list[Json]
    results: list[tuple[Json, Json]]
    """Each tool message, with the item or block that it was made from."""


def _messages(entry: ParsedMessage, from_inspect: bool) -> list[Json]:
    """An entry gives one message, and one more for each tool result that it holds."""
    role = _SHOWN_ROLES.get(entry.role, entry.role)
    if entry.rewritten:
        return _rewritten(entry, role)
    if not from_inspect and _is_plain(entry):
        return [dict(entry.raw[0])]
    if not from_inspect and (reply := _plain_calls(entry)):
        return [reply]
    items = [_flat(raw) for raw in entry.raw] or [{"role": role, "content": entry.text or None}]
    found = _Content([], [], [], [])
    for item in items:
        _read_item(item, role, found)
    results = [result for result, _ in found.results]
    main = _main_message(role, items, found) if role != "tool" or found.parts else None
    if main and role != "assistant" and results and not found.parts:
        main = None
    messages = [main, *results] if main and role == "assistant" else [*results, *filter(None, [main])]
    if not messages:
        return []
    # For each item, `kept` has the keys that are held in a provider's own form. The rest go to `log_fields`.
    if from_inspect and role == "assistant" and len(items) == 1:
        messages[0]["inspect"], kept = items[0], [set(items[0])]
    else:
        native = _keep_anthropic(items, main, found) or _keep_responses(items, main, found)
        kept = native or [_keep_chat(item, messages[0], found) for item in items]
    rest = [_rest(item, keys, messages[0]) for item, keys in zip(items, kept, strict=True)]
    log_fields = rest[0] if len(rest) == 1 else {"pieces": rest} if any(rest) else {}
    if entry.unread:
        log_fields["unread"] = list(entry.unread)
    if log_fields:
        messages[0]["log_fields"] = log_fields
    for message in messages:
        if not message.keys().isdisjoint(OWN_FORMS):
            message.setdefault("log_fields", {})  # See `providers.content.is_logged`.
    return messages


def _rewritten(entry: ParsedMessage, role: str) -> list[Json]:
    """The messages of an entry whose calls or results were text. `log_fields` keeps what the log has."""
    calls = [_tool_call(call._asdict()) for call in entry.calls]
    main: Json = {"role": role, "content": entry.text or (None if calls else "")}
    main |= drop_none(reasoning=entry.reasoning or None, tool_calls=calls or None)
    results: list[Json] = [
        {"role": "tool", "tool_call_id": result.id, "content": result.text or ""}
        | drop_none(name=result.name or None, is_error=result.error or None)
        for result in entry.results
    ]
    messages = results if role == "tool" else [main, *results] if role == "assistant" else [*results, main]
    for message in messages[:1]:
        message["log_fields"] = dict(entry.raw[0]) if len(entry.raw) == 1 else {"pieces": list(entry.raw)}
        message["log_fields"] |= drop_none(unread=list(entry.unread) or None)
    return messages


def _is_plain(entry: ParsedMessage) -> bool:
    """Whether it is a text or a tool's result that already has the shape of a `Message`, as most do."""
    if len(entry.raw) != 1 or entry.unread or (item := entry.raw[0]).get("role") != entry.role:
        return False
    if entry.role != "tool":
        return len(item) == 2 and type(text := item.get("content")) is str and text != ""
    is_shaped = item.keys() - {"name"} == _PLAIN_RESULT_KEYS
    return is_shaped and all(item.values()) and {*map(type, item.values())} == {str}


def _plain_calls(entry: ParsedMessage) -> Json | None:
    """The message of a reply whose calls are exactly as Chat Completions writes them, or else None."""
    if len(entry.raw) != 1 or entry.unread or not entry.calls:
        return None
    item = {name: value for name, value in entry.raw[0].items() if value is not None}
    content, listed = item.get("content"), item.get("tool_calls")
    if not isinstance(listed, list) or not isinstance(content, str | None):
        return None
    calls = []
    for parsed, raw in zip(entry.calls, listed, strict=False):
        arguments = obj(obj(raw).get("function")).get("arguments")
        is_object = type(arguments) is str and arguments.startswith(('{"', "{}")) and arguments[-1] == "}"
        if not is_object or isinstance(parsed.arguments, str):
            return None
        function = {"name": parsed.name, "arguments": arguments}
        calls.append({"id": parsed.id, "type": "function", "function": function})
    message = {"role": "assistant", "content": content, "tool_calls": calls}
    return message if item == drop_none(**message) else None


def _flat(raw: Json) -> Json:
    """The message inside any wrapper, with the wrapper's other keys beside its own."""
    item = unwrap(raw)
    return (
        raw
        if item is raw
        else {k: v for k, v in raw.items() if k not in ("message", "kwargs", "data")} | item
    )


def _content_of(item: Json) -> Any:
    content = item.get("content") or first_value(item, *CONTENT_KEYS)
    return (
        content["parts"] if "parts" in obj(content) else item.get("content") if content is None else content
    )


def _read_item(item: Json, role: str, found: _Content) -> None:
    content = _content_of(item)
    if "role" not in item and is_item(item):
        content = [item]
    elif role == "tool" and not any(map(is_result, objects(content))):
        if obj(content).get("type") != "function" or "tool_call_id" in item:  # else it defines a tool
            found.results.append((_tool_message(item, content), item))
        return
    calls: list[Json] = []
    thoughts = len(found.thoughts)
    for part in content if isinstance(content, list) else [] if content in _EMPTY else [content]:
        if not isinstance(part, dict):
            found.parts.append(text_part(as_json_text(part)))
        elif is_thought(part):
            found.thoughts.append(reasoning_in(part))
        elif _is_run_by_provider(part):
            found.parts.append(part)
        elif is_result(part):
            found.results.append((_tool_message(*result_in(part)), part))
        elif call := call_in(part):
            calls.append(call)
            if (output := first_value(part, "output", "result", "error")) is not None:
                found.results.append(
                    (_tool_message(part, output) | {"tool_call_id": parse_call(call).id}, {})
                )
        elif _is_data(part, is_whole_content=part is content):
            found.parts.append(text_part(as_json_text(part)))
        else:
            found.parts.append(_chat_part(part) or part)
    if role == "assistant" and ("role" in item or not is_item(item)):
        listed = listed_calls(item)
        calls = listed if len(listed) >= len(calls) else calls
        if not "".join(found.thoughts[thoughts:]).strip():
            extra = obj(item.get("additional_kwargs"))
            found.thoughts.append(reasoning_in_fields(item) or reasoning_in_fields(extra))
        if refusal := plain_text(item.get("refusal")):
            found.parts.append({"type": "refusal", "refusal": refusal})
    found.calls.extend(calls)


def _is_data(part: Json, is_whole_content: bool) -> bool:
    """Whether an object is the application's own JSON, such as an order, and not a content part."""
    if (known := _chat_part(part)) is None:
        return is_whole_content and not _media(part)[1]
    keys = {name for name, value in part.items() if value not in _EMPTY}
    return known["type"] == "text" and not part.get("type") and not keys <= _TEXT_PART_KEYS


def _is_run_by_provider(part: Json) -> bool:
    """Whether it is a call or result of a tool such as web search, which no client answers."""
    kind = as_name(part.get("type"))
    if kind.endswith("_call"):
        return kind not in ("function_call", "tool_call") and "call_id" not in part
    return kind.endswith(("_tool_use", "_tool_result"))


def _main_message(role: str, items: list[Json], found: _Content) -> Json:
    content: Any = found.parts
    if role == "system" and items[0].get("role") == "developer":
        role = "developer"
    if not content:
        content = "" if role != "assistant" or items[0].get("content") == "" else None
    elif len(content) == 1 and is_chat_part(content[0]) and content[0]["type"] == "text":
        content = content[0]["text"]
    return {"role": "user" if role == "tool" else role, "content": content} | drop_none(
        name=as_name(items[0].get("name")) or None if "role" in items[0] else None,
        reasoning=join_lines(*found.thoughts) or None,
        tool_calls=[*map(_tool_call, found.calls)] or None,
    )


def _tool_call(call: Json) -> Json:
    parsed, arguments = parse_call(call), raw_arguments(call)
    arguments = parsed.arguments if is_python_literal(arguments) else arguments
    function = {"name": parsed.name, "arguments": "{}" if arguments is None else as_json_text(arguments)}
    return {"id": parsed.id, "type": "function", "function": function}


def _tool_message(item: Json, content: Any) -> Json:
    result = parse_result(item, content)
    blocks = as_list(content) or [content]
    parts = [_chat_part(block) if "type" in obj(block) else None for block in blocks]
    value: Any = result.text
    is_more_than_text = any(part and (len(parts) > 1 or part["type"] != "text") for part in parts)
    if is_more_than_text and all("type" in obj(block) for block in blocks):
        value = [part or block for part, block in zip(parts, blocks, strict=True)]
    message = {"role": "tool", "tool_call_id": result.id, "content": value}
    return message | drop_none(name=result.name or None, is_error=result.error or None)


def _chat_part(part: Json) -> Json | None:
    """Text, an image, audio or a file as a Chat Completions part, or None for any other kind."""
    kind = as_name(part.get("type"))
    if kind in TEXT_TYPES or not kind:
        text = first_value(part, "text", "content") or part.get("text")
        if isinstance(text, str):
            return text_part(text)
    if kind == "refusal" and isinstance(part.get(kind), str):
        return {"type": kind, kind: part[kind]}
    if is_chat_part(part) and isinstance(value := part[kind], dict) and kind not in ("text", "refusal"):
        return {"type": kind, kind: value} if kind != "image_url" or "url" in value else None
    if kind == "input_file" and "file_url" not in part:
        keys = ("filename", "file_data", "file_id")
        return {"type": "file", "file": {name: part[name] for name in keys if part.get(name)}}
    media_type, url = _media(part)
    if url and (media_type.startswith("image") or "image" in kind or kind == "computer_screenshot"):
        detail = part.get("detail") if part.get("detail") != "auto" else None
        return {"type": "image_url", "image_url": drop_none(url=url, detail=detail)}
    if url.startswith("data:application/pdf"):
        name = first_value(part, "title", "filename") or "document.pdf"
        return {"type": "file", "file": {"filename": name, "file_data": url}}
    source = obj(part.get("source"))
    return text_part(source["data"]) if source.get("type") == "text" and "data" in source else None


def _media(part: Json) -> tuple[str, str]:
    """The media type and URL of a part, as Anthropic, Gemini, Inspect and tracing tools spell them."""
    keys = ("source", "inline_data", "inlineData", "file_data", "fileData", "image")
    holder = next((part[name] for name in keys if isinstance(part.get(name), dict)), part)
    holder = obj(holder.get("image")) or holder
    media_type = as_name(first_value(holder, "media_type", "mime_type", "mimeType", "mediaType", "modality"))
    url = as_name(first_value(holder, "url", "uri", "file_uri", "fileUri", "image_url", "image", "document"))
    data = as_name(first_value(holder, "data", "content", "base64"))
    return media_type, url or (f"data:{media_type};base64,{data}" if data and "/" in media_type else "")


def _keep_anthropic(items: list[Json], main: Json | None, found: _Content) -> list[set[str]] | None:
    """If the items are Anthropic's, keep the blocks that a translation would not restore.

    Returns the keys of each item that are now kept, as the two functions below do.
    """
    blocks = [block for item in items for block in as_list(item.get("content")) or [None]]
    uses = sum(obj(block).get("type") == "tool_use" for block in blocks)
    from_chat = any(item.get("role") == "tool" or reasoning_in_fields(item) for item in items)
    if from_chat or uses != len(found.calls) or not all(map(_is_anthropic_block, blocks)):
        return None
    if main and main["role"] == "assistant" and found.results:
        return None
    own = [(result, [block]) for result, block in found.results]
    own += [(main, [block for block in blocks if block["type"] != "tool_result"])] if main else []
    for message, its_blocks in own:
        rebuilt = anthropic.wire_blocks(cast(Message, message))
        if _has_media(message) or [*map(_filled, rebuilt)] != [*map(_filled, its_blocks)]:
            message["anthropic_content"] = its_blocks
    return [
        {"content", "role"} if item.get("role") in ("user", "assistant") else {"content"} for item in items
    ]


def _is_anthropic_block(block: Any) -> bool:
    kind = as_name(obj(block).get("type"))
    needed = {"text": "text", "thinking": "signature", "image": "source", "document": "source"}
    return bool(_ANTHROPIC_BLOCK.fullmatch(kind)) and needed.get(kind, "type") in block


def _keep_responses(items: list[Json], main: Json | None, found: _Content) -> list[set[str]] | None:
    """If the items are the Responses API's, keep those that a translation would not restore."""
    typed = [_is_responses_item(item) for item in items]
    messages = [*filter(None, [main]), *(result for result, _ in found.results)]
    plain = (item.keys() <= _RESPONSES_KEYS and isinstance(item.get("content"), str) for item in items)
    if len(messages) > 1 or not any(typed) or not all(map(max, typed, plain)):
        return None
    keys = [
        set(item) & _RESPONSES_KEYS if item.get("type") in _RESPONSES_ITEMS else set(item) for item in items
    ]
    own = [{k: v for k, v in item.items() if k in kept} for item, kept in zip(items, keys, strict=True)]
    if _has_media(messages[0]) or own != [*responses.wire_items(cast(Message, messages[0]))]:
        messages[0]["responses_output"] = own
    return keys


def _is_responses_item(item: Json) -> bool:
    if "role" not in item:
        return is_item(item)
    parts = as_list(item.get("content"))
    kinds = [obj(part).get("type") for part in parts]
    typed = all(kind in _RESPONSES_PARTS for kind in kinds) and any(kind != "refusal" for kind in kinds)
    return typed and not listed_calls(item)


def _keep_chat(item: Json, message: Json, found: _Content) -> set[str]:
    """Keep the fields that only a Chat Completions server takes back, such as its signed reasoning."""
    fields = {name: item[name] for name in _CHAT_FIELDS if item.get(name)}
    if any(isinstance(part.get("thinking"), list) for part in objects(item.get("content"))):  # Mistral
        fields["content"] = item["content"]
    if message["role"] != "assistant":
        return set()
    calls = []
    for call, raw in zip(message.get("tool_calls", ()), found.calls, strict=False):
        own = (
            {"id": call["id"], "type": "custom", "custom": raw["custom"]} if obj(raw.get("custom")) else call
        )
        calls.append(own | {name: raw[name] for name in _CALL_SIGNATURES if raw.get(name)})
    free_text = any(
        ToolCall("", **call["function"]).parsed() is None for call in message.get("tool_calls", ())
    )
    if free_text or calls != message.get("tool_calls", []):
        fields["tool_calls"] = calls
    if fields:
        message["chat_fields"] = message.get("chat_fields", {}) | fields
    return {name for name, value in fields.items() if item.get(name) == value}


def _has_media(message: Json) -> bool:
    return any(part.get("type") != "text" for part in objects(message["content"]))


def _filled(block: Json) -> Json:
    return {name: value for name, value in block.items() if value}


def _rest(item: Json, kept: set[str], message: Json) -> Json:
    """The keys of an item whose values the message does not hold as they are."""
    return {
        name: value
        for name, value in item.items()
        if name not in kept and value not in _EMPTY and message.get(name) != value
    }
