"""Reading and editing OpenAI Responses requests and replies in place.

A reasoning item cannot be sent back without an item after it, and events refer to items by position. So text
is emptied or added last, and never removed or moved. Only a dropped call takes its item out.
"""

import hashlib
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

from knowdo.core.conversation import Message
from knowdo.core.model import ModelOutput, Request, Usage
from knowdo.core.types import Json
from knowdo.providers.common import Params, count, join_lines, obj, objects, text_of
from knowdo.providers.dialects.base import (
    COMPACTION,
    IMPROPER,
    INPUT_TOOLS,
    PROVIDER_TOOLS,
    STORED,
    STORED_PROMPT,
    UNREAD_TOOLS,
    Dialect,
    ReplyEdit,
    RequestView,
    add_usage_to,
    as_list,
    lacks_calls,
    openai_error,
    replace_answer,
    tool_name,
    with_text,
    without,
)
from knowdo.providers.dialects.requests import (
    JSON_FORMATS,
    LocatedMessage,
    first_unsafe_reason,
    has_role,
    is_list_of,
    locate_message,
    may_sign_thinking,
    read_tool_choice,
    rewrite_messages,
    rewrite_openai_tools,
    tool_call_json,
    tool_specs,
)
from knowdo.providers.dialects.responses_stream import ADDED, ARGUMENT_FIELDS, DONE, ENDS, STREAM
from knowdo.providers.responses import FORMAT
from knowdo.providers.sse import restreamed

_PLAIN = ("function", "custom")
# The client runs these, but a `ToolCall` cannot show a call to one in full.
_BUILT_IN = ("namespace", "local_shell", "apply_patch", "computer", "computer_use_preview")
_ADDED_TEXT = "knowdo words"  # a passing key on a call, for text that is added to a turn that had none


def edit_reply(body: Json, edit: ReplyEdit) -> Json:
    """A copy of a reply's body with the edit made."""
    body = deepcopy(body)
    if edit.text is not None:
        _set_text(body, edit.text)
    for at, (name, arguments) in edit.calls.items():
        item = _calls(body["output"])[at]
        item.update({"name": name, ARGUMENT_FIELDS[item["type"]]: arguments})
    if edit.dropped:
        body["output"] = _without_calls(objects(body["output"]), edit.dropped)
    return body


def _without_calls(output: list[Json], dropped: frozenset[int]) -> list[Json]:
    """The items that are left. Reasoning that led to nothing but a dropped call goes with that call."""
    calls = _calls(output)
    gone = {id(calls[at]) for at in dropped}
    kept = [item for item in output if id(item) not in gone]
    while kept and kept[-1].get("type") == "reasoning" and kept[-1] is not output[-1]:
        kept.pop()
    return kept


def _calls(output: object) -> list[Json]:
    return [item for item in objects(output) if text_of(item.get("type")) in ARGUMENT_FIELDS]


def _has_text(part: Json) -> bool:
    """Whether a part holds text. Its type does not matter, as it does not to `parse`."""
    return isinstance(part.get("text"), str)


def _set_text(body: Json, text: str) -> None:
    # Commentary counts as reasoning.
    messages = [
        m for m in objects(body["output"]) if m.get("type") == "message" and m.get("phase") != "commentary"
    ]
    text = replace_answer(join_lines(*(text_of(message.get("content")) for message in messages)), text)
    if not messages and text:
        digest = hashlib.sha256(ascii(body.get("id")).encode()).hexdigest()
        messages = [
            {"id": f"msg_{digest[:48]}", "type": "message", "role": "assistant", "status": "completed"}
        ]
        body["output"] += messages
    for message in messages:
        message["content"] = objects(message.get("content"))
    parts = [part for message in messages for part in message["content"] if _has_text(part)]
    if not parts and text:
        parts = [{"type": "output_text", "annotations": [], "logprobs": []}]
        messages[0]["content"] += parts
    for part in parts:
        part.update(with_text(part, text if part is parts[0] else ""))
    if "output_text" in body:  # the SDK's shortcut, which some servers send
        body["output_text"] = text


def edit_stream(text: str, edit: ReplyEdit) -> str:
    """A whole stream with the edit made. Events that need no change keep their text."""

    def edit_events(events: list[Json]) -> list[Json]:
        # Positions in an edit count the calls as they came, so dropping comes last.
        events = list(_edit_events(events, replace(edit, dropped=frozenset())))
        for event in events if edit.calls or edit.dropped else ():
            snapshot = obj(event.get("response"))
            if snapshot.get("output") and event.get("type") not in ENDS:  # it may repeat the old call
                snapshot["output"] = []
        return _number_events(_drop_events(events, edit.dropped) if edit.dropped else events)

    return restreamed(text, edit_events)


def _last_event(events: list[Json]) -> Json:
    return next(event for event in events if event.get("type") in ENDS)


def _finished_items(events: list[Json]) -> dict[int | str, Json]:
    return {_item_key(event): obj(event.get("item")) for event in events if event.get("type") == DONE}


def _drop_events(events: list[Json], dropped: frozenset[int]) -> list[Json]:
    """The stream without these calls, and with no gap in its output indices or sequence numbers."""
    response = obj(_last_event(events).get("response"))
    final = objects(response.get("output"))
    items = _finished_items(events) or dict(enumerate(final))
    kept = set(map(id, _without_calls([*items.values()], dropped)))
    gone = {key for key, item in items.items() if id(item) not in kept}
    gone |= {str(items[key]["id"]) for key in gone if items[key].get("id")}
    if final:
        response["output"] = _without_calls(final, dropped)
    events = [event for event in events if _item_key(event) not in gone]
    for number, event in enumerate(events, count(events[0].get("sequence_number"))):
        if isinstance(index := event.get("output_index"), int):
            event["output_index"] -= sum(isinstance(key, int) and key < index for key in gone)
        if "sequence_number" in event:
            event["sequence_number"] = number
    return events


def _edit_events(events: list[Json], edit: ReplyEdit) -> Iterator[Json]:
    end, done = _last_event(events), _finished_items(events)
    response = obj(end.get("response"))
    old = done or dict(enumerate(objects(response.get("output"))))
    new = edit_reply({"id": response.get("id"), "output": [*old.values()]}, edit)["output"]
    items = {key: _ItemEvents(item) for key, item in zip(old, new, strict=False) if item != old[key]}
    if response.get("output") or not done:  # some servers leave it empty, having sent each item
        final = objects(response.get("output"))
        agrees = len(_calls(final)) == len(_calls(new))
        end["response"] = edit_reply({**response, "output": final if agrees else [*old.values()]}, edit)
    for event in events:
        # With no items in the stream, `assemble` reads the last event's, and one more would hide those.
        if event is end and len(new) > len(old) and (done or not old):
            index = max([len(old), *(key + 1 for key in old if isinstance(key, int))])
            yield from _ItemEvents(new[-1]).all_events(index)
        item = items.get(_item_key(event))
        yield from item.edit(event) if item else [event]


def _item_key(event: Json) -> int | str:
    """Which item an event is about."""
    index = event.get("output_index")
    return index if isinstance(index, int) else str(event.get("item_id") or obj(event.get("item")).get("id"))


class _ItemEvents:
    """Makes the events about one item agree with what it has become. Each text comes in one delta."""

    def __init__(self, item: Json) -> None:
        self.item = item
        self.field = ARGUMENT_FIELDS.get(item["type"])
        self.parts = {at: part for at, part in enumerate(objects(item.get("content"))) if _has_text(part)}
        self.announced = False
        self.sent: set[int] = set()

    def all_events(self, index: int) -> Iterator[Json]:
        """The events for an item that the stream did not have."""
        begun = {**self.item, "status": "in_progress", "content": []}
        yield from self.edit({"type": ADDED, "output_index": index, "item": begun})
        yield from self.edit({"type": DONE, "output_index": index})

    def edit(self, event: Json) -> Iterator[Json]:
        """The events that take the place of one."""
        if event.get("type") == DONE:
            yield from self._unsent_parts(event)
            event["item"] = self.item
            yield event
        elif self.field:
            yield from self._edit_call_event(event, self.field)
        else:
            yield from self._edit_message_event(event)

    def _edit_call_event(self, event: Json, field: str) -> Iterator[Json]:
        family = f"response.{self.item['type']}_{field}"
        if event.get("type") == ADDED:
            obj(event.get("item")).update({"name": self.item["name"], field: ""})
        elif event.get("type") == f"{family}.done":
            event.update({name: self.item[name] for name in ("name", field) if name in event})
        if event.get("type") != f"{family}.delta":
            yield event
        if event.get("type") in (ADDED, f"{family}.delta") and not self.sent:
            self.sent.add(0)
            yield self._event(f"{family}.delta", event, delta=self.item[field])

    def _edit_message_event(self, event: Json) -> Iterator[Json]:
        kind, at = text_of(event.get("type")).removeprefix("response."), count(event.get("content_index"))
        if event.get("type") == ADDED:
            self.announced = True
            for early in filter(_has_text, objects(obj(event.get("item")).get("content"))):
                early.update(with_text(early, ""))
        if at not in self.parts or not kind.startswith(("content_part.", "output_text.")):
            yield event
            return
        part = self.parts[at]
        if kind == "content_part.added":
            event["part"] = {**part, "text": ""}
            yield event
        if at not in self.sent and part["text"]:
            yield self._event(
                "response.output_text.delta", event, content_index=at, delta=part["text"], logprobs=[]
            )
        self.sent.add(at)
        if kind == "output_text.done":
            event.update(with_text(event, part["text"]))
            yield event
        elif kind == "content_part.done":
            event["part"] = part
            yield event

    def _unsent_parts(self, done: Json) -> Iterator[Json]:
        for at in sorted(self.parts.keys() - self.sent) if self.announced else ():
            yield from self._edit_message_event(
                self._event("response.content_part.added", done, content_index=at)
            )
            text = self.parts[at]["text"]
            yield self._event("response.output_text.done", done, content_index=at, text=text, logprobs=[])
            yield self._event("response.content_part.done", done, content_index=at, part=self.parts[at])

    def _event(self, kind: str, beside: Json, **fields: object) -> Json:
        item_id = beside.get("item_id") or self.item.get("id")
        return {"type": kind, "item_id": item_id, "output_index": count(beside.get("output_index")), **fields}


def _number_events(events: list[Json]) -> list[Json]:
    """Raise sequence numbers only as far as new events need, so that the other events keep their text."""
    if any("sequence_number" in event for event in events):
        last = -1
        for event in events:
            if "sequence_number" in event or text_of(event.get("type")).startswith("response."):
                last = event["sequence_number"] = max(last + 1, count(event.get("sequence_number")))
    return events


def hides_calls(reply: ModelOutput, events: Iterable[Json]) -> bool:
    """Whether a stream starts more calls than the reply has, or lists another one in its last event."""
    events = list(events)
    started = _calls([event.get("item") for event in events if event.get("type") == ADDED])
    outputs = (obj(event.get("response")).get("output") for event in events if event.get("type") in ENDS)
    return len(started) > len(reply.tool_calls) or any(
        lacks_calls(reply, FORMAT.parse({"output": objects(output)})) for output in outputs
    )


def view(body: Json) -> RequestView:
    """Read a request's body as a conversation."""
    messages = tuple(found.message for found in _messages(body))
    given, defined = body.get("input"), objects(body.get("tools"))
    items = objects(given)
    plain = [tool for tool in defined if tool.get("type") in _PLAIN]
    grouped = [inner for tool in defined for inner in objects(tool.get("tools"))]
    mode, only = read_tool_choice(body.get("tool_choice"))
    tools = tool_specs([*plain, *grouped], only)
    unsafe_reason = first_unsafe_reason(
        messages,
        (body.get("background"), "background"),
        (body.get("conversation") or (items and is_reference(items[-1])), STORED),
        (body.get("prompt"), STORED_PROMPT),
        (not given or not (isinstance(given, str) or is_list_of(given, obj)), IMPROPER),
        (not all(map(_client_runs, defined)), PROVIDER_TOOLS),
        (len(plain) < len(defined), UNREAD_TOOLS),
        (any(item.get("tools") for item in items), INPUT_TOOLS),
        (any(item.get("type") == "compaction_trigger" for item in items), COMPACTION),
        (not is_list_of(body.get("tools") or [], tool_name) or (mode == "required" and not tools), IMPROPER),
    )
    structured = obj(obj(body.get("text")).get("format")).get("type") in JSON_FORMATS
    has_stored_history = bool(body.get("previous_response_id")) or any(map(is_reference, items))
    added = [tool for item in items for tool in objects(item.get("tools"))]
    types = (text_of(tool.get("type")) for tool in (*defined, *grouped, *added))
    return RequestView(
        messages,
        tools,
        mode,
        structured,
        unsafe_reason,
        may_sign_thinking(body),
        has_stored_history,
        unread_reason="background" if body.get("background") else STORED_PROMPT if body.get("prompt") else "",
        unread_tools=tuple(kind for kind in types if kind not in (*_PLAIN, "namespace")),
    )


def is_reference(item: Json) -> bool:
    """Whether an input item only names an item that the provider holds."""
    return item.get("type") in (None, "item_reference") and "id" in item and not has_role(item)


def _client_runs(tool: Json) -> bool:
    local = tool.get("execution") == "client" or obj(tool.get("environment")).get("type") == "local"
    return local or tool.get("type") in (*_PLAIN, *_BUILT_IN)


def _messages(body: Json) -> list[LocatedMessage]:
    instructions, given = body.get("instructions"), body.get("input")
    found = [locate_message("system", instructions, ("instructions",))] if instructions else []
    if isinstance(given, str):
        found.append(locate_message("user", given, ("input",)))
    for at, item in enumerate(as_list(given)):
        kind = text_of(obj(item).get("type")) or "message"
        if kind == "message" and has_role(item):
            found.append(locate_message(item["role"], item.get("content"), ("input", at, "content")))
        elif kind in ARGUMENT_FIELDS:
            if not found or found[-1].message["role"] != "assistant":
                found.append(locate_message("assistant", "", ("input", at, _ADDED_TEXT)))
            made = tool_call_json(item.get("call_id"), item.get("name"), item.get(ARGUMENT_FIELDS[kind]))
            found[-1].message.setdefault("tool_calls", []).append(made)
        elif kind.endswith("_output") or kind == "mcp_approval_response":
            call_id = text_of(item.get("call_id"))
            found.append(
                locate_message("tool", item.get("output"), ("input", at, "output"), tool_call_id=call_id)
            )
    return found


def rewrite_request(body: Json, view: RequestView, request: Request) -> Json:
    """A copy of a request's body with other messages, tools or settings."""
    body = rewrite_messages(body, _messages(body), request, "input", _empty_part, _tool_turns)
    if isinstance(body.get("input"), list):
        body["input"] = [each for item in body["input"] for each in _split_added_text(item)]
    if body.get("conversation") and len(request.messages) > len(view.messages):
        body["input"] = _after_last_reply(objects(body["input"]))
    return rewrite_openai_tools(body, view, request)


def _after_last_reply(items: list[Json]) -> list[Json]:
    """The input of a retry in a stored conversation, which already holds the first attempt and its input."""
    own = (at for at, one in enumerate(items) if one.get("role") == "assistant" or _calls([one]))
    later = items[max(own, default=-1) + 1 :]
    return [item for item in later if item.get("type") != "reasoning"]


def _tool_turns(messages: tuple[Message, ...]) -> list[Json]:
    """Calls and their results as input items. A custom tool's result has a type of its own."""
    items = objects(FORMAT.build("", Request(messages), Params(0))["input"])
    custom = [item.get("call_id") for item in items if item.get("type") == "custom_tool_call"]
    for item in items:
        if item.get("type") == "function_call_output" and item["call_id"] in custom:
            item["type"] = "custom_tool_call_output"
    return items


def _empty_part(role: str) -> Json:
    return {"type": "output_text", "annotations": []} if role == "assistant" else {"type": "input_text"}


def _split_added_text(item: Any) -> list[Any]:
    if _ADDED_TEXT not in obj(item):
        return [item]
    return [{"role": "assistant", "content": item[_ADDED_TEXT]}, without(item, _ADDED_TEXT)]


def usage(used: Usage) -> Json:
    """Token counts in this protocol's shape."""
    return {
        "input_tokens": used.input,
        "input_tokens_details": {"cached_tokens": used.cached, "cache_write_tokens": 0},
        "output_tokens": used.output,
        "output_tokens_details": {"reasoning_tokens": used.reasoning},
        "total_tokens": used.input + used.output,
    }


def add_usage(payload: Json, extra: Json) -> bool:
    """Add to the usage in a body or event."""
    return add_usage_to(payload.get("response"), extra) or add_usage_to(payload, extra)


DIALECT = Dialect(
    "responses",
    "responses",
    FORMAT,
    view,
    rewrite_request,
    edit_reply,
    edit_stream,
    hides_calls,
    usage,
    add_usage,
    openai_error,
    STREAM,
)
