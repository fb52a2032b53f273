"""Reading and editing OpenAI Responses requests and replies in place.

Editing a Responses reply, whole or streamed.

No item or part is removed or moved, only emptied or added last: a reasoning item cannot be sent back
without the item that followed it, and events refer to both by position.
"""

import hashlib
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from knowdo.core.model import Request, Usage
from knowdo.core.types import Json
from knowdo.providers.common import count, joined, obj, objects, text_of
from knowdo.providers.dialects import base as openai
from knowdo.providers.dialects.base import (
    COMPACTION,
    IMPROPER,
    INPUT_TOOLS,
    PROVIDER_TOOLS,
    STORED,
    STORED_PROMPT,
    UNREAD_TOOLS,
    Change,
    Dialect,
    Placed,
    View,
    add_to,
    after_thinking,
    call,
    first_reason,
    functions,
    has_role,
    is_list_of,
    listed,
    may_sign,
    name_of,
    placed,
    retexted,
    reworded,
    without,
)
from knowdo.providers.responses import FORMAT
from knowdo.providers.sse import restreamed

CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
_ENDS = ("response.completed", "response.incomplete", "response.failed")
_ADDED, _DONE = "response.output_item.added", "response.output_item.done"


def edited(body: Json, change: Change) -> Json:
    body = deepcopy(body)
    if change.text is not None:
        _set_text(body, change.text)
    if change.call:
        position, name, arguments = change.call
        item = _calls(body["output"])[position]
        item.update({"name": name, CALLS[item["type"]]: arguments})
    return body


def _calls(output: object) -> list[Json]:
    return [item for item in objects(output) if text_of(item.get("type")) in CALLS]


def _has_text(part: Json) -> bool:
    """Whatever its type, as `parse` reads it."""
    return isinstance(part.get("text"), str)


def _set_text(body: Json, text: str) -> None:
    # Commentary counts as reasoning.
    messages = [
        m for m in objects(body["output"]) if m.get("type") == "message" and m.get("phase") != "commentary"
    ]
    text = after_thinking(joined(*(text_of(message.get("content")) for message in messages)), text)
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
        part.update(retexted(part, text if part is parts[0] else ""))
    if "output_text" in body:  # the SDK's shortcut, which some servers send
        body["output_text"] = text


def edited_stream(text: str, change: Change) -> str:
    return restreamed(text, lambda events: _numbered(list(_edited_events(events, change))))


def _edited_events(events: list[Json], change: Change) -> Iterator[Json]:
    end = next(event for event in events if event.get("type") in _ENDS)
    response = obj(end.get("response"))
    done = {_key(event): obj(event.get("item")) for event in events if event.get("type") == _DONE}
    old = done or dict(enumerate(objects(response.get("output"))))
    new = edited({"id": response.get("id"), "output": [*old.values()]}, change)["output"]
    items = {key: _Item(item) for key, item in zip(old, new, strict=False) if item != old[key]}
    if response.get("output") or not done:  # some servers leave it empty, having sent each item
        final = objects(response.get("output"))
        agrees = len(_calls(final)) == len(_calls(new))
        end["response"] = edited({**response, "output": final if agrees else [*old.values()]}, change)
    for event in events:
        # With no items in the stream, `assemble` reads the last event's, and one more would hide those.
        if event is end and len(new) > len(old) and (done or not old):
            index = max([len(old), *(key + 1 for key in old if isinstance(key, int))])
            yield from _Item(new[-1]).whole(index)
        item = items.get(_key(event))
        yield from item.edited(event) if item else [event]


def _key(event: Json) -> int | str:
    """Which item an event is about."""
    index = event.get("output_index")
    return index if isinstance(index, int) else str(event.get("item_id") or obj(event.get("item")).get("id"))


class _Item:
    """Makes the events about one item agree with what it has become. Each text comes in one delta."""

    def __init__(self, item: Json) -> None:
        self.item = item
        self.field = CALLS.get(item["type"])
        self.parts = {at: part for at, part in enumerate(objects(item.get("content"))) if _has_text(part)}
        self.announced = False
        self.sent: set[int] = set()

    def whole(self, index: int) -> Iterator[Json]:
        begun = {**self.item, "status": "in_progress", "content": []}
        yield from self.edited({"type": _ADDED, "output_index": index, "item": begun})
        yield from self.edited({"type": _DONE, "output_index": index})

    def edited(self, event: Json) -> Iterator[Json]:
        if event.get("type") == _DONE:
            yield from self._unsent_parts(event)
            event["item"] = self.item
            yield event
        elif self.field:
            yield from self._of_call(event, self.field)
        else:
            yield from self._of_message(event)

    def _of_call(self, event: Json, field: str) -> Iterator[Json]:
        family = f"response.{self.item['type']}_{field}"
        if event.get("type") == _ADDED:
            obj(event.get("item")).update({"name": self.item["name"], field: ""})
        elif event.get("type") == f"{family}.done":
            event.update({name: self.item[name] for name in ("name", field) if name in event})
        if event.get("type") != f"{family}.delta":
            yield event
        if event.get("type") in (_ADDED, f"{family}.delta") and not self.sent:
            self.sent.add(0)
            yield self._event(f"{family}.delta", event, delta=self.item[field])

    def _of_message(self, event: Json) -> Iterator[Json]:
        kind, at = text_of(event.get("type")).removeprefix("response."), count(event.get("content_index"))
        if event.get("type") == _ADDED:
            self.announced = True
            for early in filter(_has_text, objects(obj(event.get("item")).get("content"))):
                early.update(retexted(early, ""))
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
            event.update(retexted(event, part["text"]))
            yield event
        elif kind == "content_part.done":
            event["part"] = part
            yield event

    def _unsent_parts(self, done: Json) -> Iterator[Json]:
        for at in sorted(self.parts.keys() - self.sent) if self.announced else ():
            yield from self._of_message(self._event("response.content_part.added", done, content_index=at))
            text = self.parts[at]["text"]
            yield self._event("response.output_text.done", done, content_index=at, text=text, logprobs=[])
            yield self._event("response.content_part.done", done, content_index=at, part=self.parts[at])

    def _event(self, kind: str, beside: Json, **fields: object) -> Json:
        item_id = beside.get("item_id") or self.item.get("id")
        return {"type": kind, "item_id": item_id, "output_index": count(beside.get("output_index")), **fields}


def _numbered(events: list[Json]) -> list[Json]:
    """Raises sequence numbers only as far as new events need, so that the other events keep their text."""
    if any("sequence_number" in event for event in events):
        last = -1
        for event in events:
            if "sequence_number" in event or text_of(event.get("type")).startswith("response."):
                last = event["sequence_number"] = max(last + 1, count(event.get("sequence_number")))
    return events


_PLAIN = ("function", "custom")
# The client runs these, but a `Reply` cannot show a call to one in full.
_BUILT_IN = ("namespace", "local_shell", "apply_patch", "computer", "computer_use_preview")
_WORDS = "knowdo words"  # on a call, for a moment: text given to a turn that had none


def view(body: Json) -> View:
    messages = tuple(found.message for found in _messages(body))
    given, defined = body.get("input"), objects(body.get("tools"))
    items = objects(given)
    plain = [tool for tool in defined if tool.get("type") in _PLAIN]
    grouped = [inner for tool in defined for inner in objects(tool.get("tools"))]
    mode, only = openai.chosen(body.get("tool_choice"))
    tools = functions([*plain, *grouped], only)
    hands_off = first_reason(
        messages,
        (body.get("background"), "background"),
        (body.get("conversation") or (items and _is_reference(items[-1])), STORED),
        (body.get("prompt"), STORED_PROMPT),
        (not given or not (isinstance(given, str) or is_list_of(given, obj)), IMPROPER),
        (not all(map(_client_runs, defined)), PROVIDER_TOOLS),
        (len(plain) < len(defined), UNREAD_TOOLS),
        (any(item.get("tools") for item in items), INPUT_TOOLS),
        (any(item.get("type") == "compaction_trigger" for item in items), COMPACTION),
        (not is_list_of(body.get("tools") or [], name_of) or (mode == "required" and not tools), IMPROPER),
    )
    structured = obj(obj(body.get("text")).get("format")).get("type") in openai.JSON_FORMATS
    continues = bool(body.get("previous_response_id")) or any(map(_is_reference, items))
    return View(messages, tools, mode, structured, hands_off, may_sign(body), continues)


def _is_reference(item: Json) -> bool:
    return item.get("type") in (None, "item_reference") and "id" in item and not has_role(item)


def _client_runs(tool: Json) -> bool:
    local = tool.get("execution") == "client" or obj(tool.get("environment")).get("type") == "local"
    return local or tool.get("type") in (*_PLAIN, *_BUILT_IN)


def _messages(body: Json) -> list[Placed]:
    instructions, given = body.get("instructions"), body.get("input")
    found = [placed("system", instructions, ("instructions",))] if instructions else []
    if isinstance(given, str):
        found.append(placed("user", given, ("input",)))
    for at, item in enumerate(listed(given)):
        kind = text_of(obj(item).get("type")) or "message"
        if kind == "message" and has_role(item):
            found.append(placed(item["role"], item.get("content"), ("input", at, "content")))
        elif kind in CALLS:
            if not found or found[-1].message["role"] != "assistant":
                found.append(placed("assistant", "", ("input", at, _WORDS)))
            made = call(item.get("call_id"), item.get("name"), item.get(CALLS[kind]))
            found[-1].message.setdefault("tool_calls", []).append(made)
        elif kind.endswith("_output") or kind == "mcp_approval_response":
            call_id = text_of(item.get("call_id"))
            found.append(placed("tool", item.get("output"), ("input", at, "output"), tool_call_id=call_id))
    return found


def rewritten(body: Json, view: View, request: Request) -> Json:
    body = reworded(body, _messages(body), request, "input", _blank)
    if isinstance(body.get("input"), list):
        body["input"] = [each for item in body["input"] for each in _words_apart(item)]
    return openai.retooled(body, view, request)


def _blank(role: str) -> Json:
    return {"type": "output_text", "annotations": []} if role == "assistant" else {"type": "input_text"}


def _words_apart(item: Any) -> list[Any]:
    if _WORDS not in obj(item):
        return [item]
    return [{"role": "assistant", "content": item[_WORDS]}, without(item, _WORDS)]


def usage(used: Usage) -> Json:
    return {
        "input_tokens": used.input,
        "input_tokens_details": {"cached_tokens": used.cached, "cache_write_tokens": 0},
        "output_tokens": used.output,
        "output_tokens_details": {"reasoning_tokens": used.reasoning},
        "total_tokens": used.input + used.output,
    }


def add_usage(payload: Json, extra: Json) -> bool:
    return add_to(payload.get("response"), extra) or add_to(payload, extra)


DIALECT = Dialect(
    "responses", "responses", FORMAT, view, rewritten, edited, edited_stream, usage, add_usage, openai.error
)
