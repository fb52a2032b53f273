"""Chat logs: whole transcripts, requests with their responses, batches, and one message to a record."""

import re
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

from knowdo.core.types import Json
from knowdo.providers.common import obj
from knowdo.traces.actions import SHELL_TOOL, read_actions
from knowdo.traces.bodies import is_response, parse_prompt, parse_reply, unlisted_system
from knowdo.traces.conversations import Transcript
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.events import MESSAGE
from knowdo.traces.facts import Columns, Facts, as_models, facts_of, find_path
from knowdo.traces.formats import NO_REPLY, LogRecord, RecordFormat
from knowdo.traces.markup import is_call_list, looks_like_call
from knowdo.traces.messages import (
    ANTHROPIC,
    CHAT,
    SHAREGPT,
    ParsedMessage,
    is_conversation,
    is_message,
    parse_messages,
)
from knowdo.traces.parts import CALL_LISTS
from knowdo.traces.steps import Fragment, Step, StepKind
from knowdo.traces.threads import Event
from knowdo.traces.tools import tool_list
from knowdo.traces.turns import turns_of
from knowdo.traces.values import Piece, as_list, as_name, as_timestamp, decode_json, first_value

EVENT, REQUEST, RESPONSE = "event", "request", "response"
"""The groups of fragments, beside `MESSAGE`."""

_MESSAGES = (
    *("messages", "traj", "trajectory", "conversation", "conversations", "history", "chat", "transcript"),
    *("input", "items", "contents", "prompt"),
)
_REQUESTS = ("request", "request_body", "requestBody", "body", "params", "kwargs")
_RESPONSES = ("response", "response_body", "responseBody", "completion", "output", "result", "reply")
_CALL_KEYS = frozenset({*_REQUESTS, *_RESPONSES, "choices", "candidates", "stop_reason"})
_OUTPUTS = ("choices", "output", "data", "results", "records", "rows", "logs")
_CALLS_BESIDE = frozenset(
    {*CALL_LISTS, "tool_uses", "tools_called", "tools_used", "intermediate_steps", "steps"}
)
_REFERENCE = re.compile("expect|reference|gold|truth|label|target|ideal|reject|example|shot", re.I)
"""In the key of messages that say what the agent should do, and not what it did."""
_MESSAGE_KEYS = frozenset(
    {"role", "from", "type", "content", "text", "value", "id", "name", "status", "arguments", "output"}
    | {"call_id", "tool_call_id", "reasoning", "reasoning_content", "refusal", "finish_reason"}
)
"""The keys of a message that say nothing of its episode."""


class ChatFormat(RecordFormat):
    """Whole transcripts, and requests with their responses, in any provider's spelling."""

    def matches(self, value: Json, around: Json) -> bool:
        if "messages" not in value and (is_message(value) or ("eval" in value and "samples" in value)):
            return False
        return _is_chat(value, self.columns)

    def read(self, record: LogRecord) -> Iterator[Episode | Step | Fragment]:
        step = _chat_step(record.value, record.place, self.columns, record.skip)
        if (
            isinstance(step, Fragment)
            or step.kind == StepKind.MODEL
            or (step.facts.session and self.columns.get("episode"))
        ):
            yield step
            return
        transcript = Transcript(step.system + step.prompt, [step.facts.tool_list])
        if turns := turns_of(step.prompt, step.place, transcript):
            yield step.facts.episode(step.place, step.format, turns)
        else:
            self.counts[NO_REPLY] += 1


class MessageFormat(RecordFormat):
    """Messages that are logged one to a record."""

    counts_when_nested = False

    def matches(self, value: Json, around: Json) -> bool:
        """A row of a decision table may also have a role and a text, but it names an action."""
        if "messages" in value or not (is_message(value) or _is_unknown_call(value)):
            return False
        actions = (value.get("action"), *(find_path(value, name) for name in self.columns.get("action", ())))
        return not any(map(as_name, actions))

    def read(self, record: LogRecord) -> Iterator[Fragment]:
        shown = {name: value for name, value in record.value.items() if name not in _MESSAGE_KEYS}
        facts = facts_of(record.value, self.columns, shown)
        inner = obj(record.value.get("message"))
        facts.models = facts.models or as_models(inner.get("model"))
        step = Step(StepKind.TRANSCRIPT, record.place, "", facts, span=facts.session or record.place.file)
        event = Event(record.value, time=facts.time, reply=as_name(inner.get("id")))
        if not is_message(record.value):
            record.skip(Piece(f"{record.place}: not a message with a known role.", 1))
            event = Event(unread=record.value)
        yield Fragment(MESSAGE, step, [event])


def _is_unknown_call(value: Json) -> bool:
    return "role" in value and looks_like_call({"role": value["role"]})


def _find_messages(record: Json, columns: Columns) -> list[Any] | None:
    """The list of messages under the mapped key, a usual key, or the only key that has one."""
    for name in columns.get("messages", ()):
        if is_conversation(found := decode_json(find_path(record, name))):
            return list(found)
    for name in _MESSAGES:
        if name in record and is_conversation(found := decode_json(record[name])):
            return list(found)
    lists = [value for name, value in record.items() if is_conversation(value) and name not in _OUTPUTS]
    if not lists:
        inner = (value for value in record.values() if isinstance(value, dict))
        lists = [value[name] for value in inner for name in _MESSAGES if is_conversation(value.get(name))]
    return lists[0] if len(lists) == 1 else None


def _body(value: Any) -> Any:
    """The body of a request or response, out of any HTTP or batch wrapper."""
    value = decode_json(value)
    if isinstance(value, dict) and (inner := first_value(value, "body", "parsed_body", "json")) is not None:
        return decode_json(inner)
    if isinstance(value, dict) and value.get("type") in ("succeeded", "errored", "canceled", "expired"):
        return value.get("message")
    return value


def _request(record: Json) -> Json | None:
    for name in _REQUESTS:
        if name in record and first_value(body := obj(_body(record[name])), "messages", "input", "contents"):
            return body
    return None


def _is_chat(record: Json, columns: Columns) -> bool:
    return (
        _find_messages(record, columns) is not None
        or _request(record) is not None
        or is_response(record)
        or any(is_response(_body(record[name])) for name in _RESPONSES if name in record)
        or ("custom_id" in record and ("response" in record or "result" in record))
        or is_conversation(record.get("output"))
    )


def _chat_step(record: Json, place: Place, columns: Columns, skip: Callable[[str], None]) -> Step | Fragment:
    """A record as a transcript, as a call to a model, or as one line of a batch."""
    facts = facts_of(record, columns)
    plain = _CALL_KEYS.isdisjoint(record)
    request = None if plain or columns.get("messages") else _request(record)
    items = None if request else _find_messages(record, columns)
    if items is not None:
        prompt, unread = parse_messages(items)
        for number in unread:
            skip(Piece(f"{place}, message {number}: not a message with a known role.", 1 / len(items)))
        if plain and prompt:
            facts.offer(first_value(record, "tools", "functions"))
            system = unlisted_system(record, prompt)
            format_ = _read_written(system + prompt, facts) or _format(record, prompt)
            step = Step(
                StepKind.TRANSCRIPT, place, format_, facts, start=facts.time, prompt=prompt, system=system
            )
            _flag_calls_beside(record, step)
            return step
    else:
        request = request or _request(record)
        prompt = parse_prompt(request or first_value(record, "input", "prompt"))
    name = next((name for name in _RESPONSES if name in record and record[name] is not items), None)
    response = record if is_response(record) else _body(record[name]) if name else None
    facts.offer(tool_list(request or record), tool_list(obj(response)))
    whole = obj(response)
    if not columns.get("model"):
        facts.models = as_models(whole.get("model")) or facts.models or as_models(obj(request).get("model"))
    if not columns.get("time"):
        facts.time = facts.time or as_timestamp(first_value(whole, "created", "created_at"))
    step = Step(StepKind.TRANSCRIPT, place, CHAT, facts, start=facts.time, prompt=prompt)
    step.system = unlisted_system(request or record, prompt) or unlisted_system(whole, prompt)
    last = next((message.role for message in reversed(prompt) if message.role != "system"), "")
    # Beside a finished transcript, an "output" or a "result" repeats or judges the last reply.
    answered = is_response(response) or (last != "assistant" and _is_reply(name, response, prompt))
    if answered or request or not prompt:
        step.kind = StepKind.MODEL
        step.reply = [] if _has_error_status(record) else parse_reply(response)
        step.failed = not step.reply and name is not None
        step.reply_id = as_name(whole.get("id"))
        step.follows = as_name(
            (request or record).get("previous_response_id") or whole.get("previous_response_id")
        )
        _take_session(facts, obj(request), columns)
    messages = step.system + prompt + step.reply
    step.format = _read_written(messages, facts) or _format(request or record, prompt + step.reply)
    _flag_calls_beside(record, step)
    if "custom_id" in record and step.kind == StepKind.MODEL and not (prompt and name):
        step.span = as_name(record["custom_id"])
        return Fragment(REQUEST if prompt else RESPONSE, step)
    return step


def _flag_calls_beside(record: Json, step: Step) -> None:
    """If a record has calls beside messages that have none, any of the replies may have made them."""
    messages = step.reply or step.prompt
    if any(message.calls for message in messages):
        return
    listed = any(is_call_list(record[name]) for name in record.keys() & _CALLS_BESIDE)
    # A request's history has calls of its own, under whichever key it is repeated.
    if listed or (step.kind == StepKind.TRANSCRIPT and _has_other_calls(record)):
        for message in messages:
            message.unread_call |= message.role == "assistant"


def _has_other_calls(record: Json) -> bool:
    """Whether a record has several fields of messages, and a call in one of them."""
    fields = {name: one for name, one in record.items() if is_conversation(one) or is_message(one)}
    return len(fields) > 1 and any(
        message.calls
        for name, value in fields.items()
        if not _REFERENCE.search(name)
        for message in parse_messages(as_list(value) or [value])[0]
    )


def _is_reply(name: str | None, response: Any, prompt: list[ParsedMessage]) -> bool:
    """Whether the value under the key `name` is the model's reply."""
    if name in ("response", "response_body", "responseBody", "completion", "reply"):
        return True
    if is_message(response) or is_conversation(response):
        return True
    return name == "output" and not any(message.role == "assistant" for message in prompt)


def _has_error_status(record: Json) -> bool:
    status = first_value(obj(record.get("response")), "status_code", "status") or record.get("status_code")
    return isinstance(status, int) and status >= 400


def _take_session(facts: Facts, request: Json, columns: Columns) -> None:
    if not columns.get("episode") and not facts.session:
        held = request.get("conversation")
        facts.session = as_name(obj(held).get("id") or held) or facts_of(request, {}).session


def _read_written(messages: list[ParsedMessage], facts: Facts) -> str:
    """Read the tools and actions that are written as text. Returns the agent that they show, if any."""
    facts.offer_prompt(messages)
    if agent := read_actions(messages):
        facts.offer([SHELL_TOOL])
    return agent


def _format(request: Json, messages: list[ParsedMessage]) -> str:
    dialect = next((message.dialect for message in messages if message.dialect != CHAT), CHAT)
    return ANTHROPIC if "system" in request and dialect != SHAREGPT else dialect


def join_batch(fragments: list[Fragment]) -> Iterator[Step]:
    """Join the lines with one `custom_id`. Batches reuse ids, so the nth response answers the nth request."""
    requests = [fragment.step for fragment in fragments if fragment.group == REQUEST]
    responses = [fragment.step for fragment in fragments if fragment.group != REQUEST]
    for request, response in zip_longest(requests, responses):
        step = response or request
        if request and response:
            step.prompt, step.follows = request.prompt, request.follows
            step.system = request.system
            step.facts.session = step.facts.session or request.facts.session
            request.facts.models = () if step.facts.models else request.facts.models
            step.facts.add(request.facts)
        step.facts.name, step.span = step.span, ""
        yield step


def join_events(fragments: list[Fragment], span: Step | None) -> Step:
    """A span with the messages that were logged apart from it. A second copy of a file adds none."""
    step = span or fragments[0].step
    files: dict[str, str] = {}
    fragments = [
        fragment
        for fragment in sorted(fragments, key=lambda fragment: fragment.step.start or 0)
        if files.setdefault(repr((fragment.prompt, fragment.reply)), fragment.step.place.file)
        == fragment.step.place.file
    ]
    step.kind = step.kind or StepKind.MODEL
    step.prompt = step.prompt or parse_prompt([item for fragment in fragments for item in fragment.prompt])
    step.reply = step.reply or parse_reply([item for fragment in fragments for item in fragment.reply])
    return step
