"""Records that hold messages: transcripts, and requests with their responses."""

from collections.abc import Callable, Container, Iterable, Iterator
from itertools import chain, groupby, zip_longest
from typing import Any

from knowdo.core.types import Json
from knowdo.providers.common import obj
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.facts import Columns, Facts, facts_of, find, models
from knowdo.traces.messages import (
    ANTHROPIC,
    CHAT,
    Message,
    is_conversation,
    is_message,
    is_response,
    messages_of,
    offered,
    prompt_of,
    reply_of,
)
from knowdo.traces.steps import Half, Kind, Step
from knowdo.traces.turns import Waiting, drafts_of
from knowdo.traces.values import Piece, decoded, first, moment, word

MESSAGE, REQUEST, RESPONSE = "message", "request", "response"

_MESSAGES = (
    *("messages", "traj", "trajectory", "conversation", "conversations", "history", "chat", "transcript"),
    *("input", "items", "contents", "prompt"),
)
_REQUESTS = ("request", "request_body", "requestBody", "body", "params", "kwargs")
_RESPONSES = ("response", "response_body", "responseBody", "completion", "output", "result", "reply")
_OF_A_CALL = frozenset({*_REQUESTS, *_RESPONSES, "choices", "candidates", "stop_reason"})
_OUTPUTS = ("choices", "output", "data", "results", "records", "rows", "logs")
_OWN = frozenset(
    {"role", "from", "type", "content", "text", "value", "id", "name", "status", "arguments", "output"}
    | {"call_id", "tool_call_id", "reasoning", "reasoning_content", "refusal", "finish_reason"}
)
"""The keys of a message that say nothing of its episode."""


def messages_in(record: Json, columns: Columns) -> list[Any] | None:
    """The list of messages under the mapped key, a usual key, or the only key that has one."""
    for name in columns.get("messages", ()):
        if is_conversation(found := decoded(find(record, name))):
            return list(found)
    for name in _MESSAGES:
        if name in record and is_conversation(found := decoded(record[name])):
            return list(found)
    lists = [value for name, value in record.items() if is_conversation(value) and name not in _OUTPUTS]
    if not lists:
        inner = (value for value in record.values() if isinstance(value, dict))
        lists = [value[name] for value in inner for name in _MESSAGES if is_conversation(value.get(name))]
    return lists[0] if len(lists) == 1 else None


def _body(value: Any) -> Any:
    value = decoded(value)
    if isinstance(value, dict) and (inner := first(value, "body", "parsed_body", "json")) is not None:
        return decoded(inner)
    if isinstance(value, dict) and value.get("type") in ("succeeded", "errored", "canceled", "expired"):
        return value.get("message")
    return value


def _request(record: Json) -> Json | None:
    for name in _REQUESTS:
        if name in record and first(body := obj(_body(record[name])), "messages", "input", "contents"):
            return body
    return None


def is_chat(record: Json, columns: Columns) -> bool:
    return (
        messages_in(record, columns) is not None
        or _request(record) is not None
        or is_response(record)
        or any(is_response(_body(record[name])) for name in _RESPONSES if name in record)
        or ("custom_id" in record and ("response" in record or "result" in record))
        or is_conversation(record.get("output"))
    )


def chat_step(record: Json, place: Place, columns: Columns, skip: Callable[[str], None]) -> Step | Half:
    facts = facts_of(record, columns)
    plain = _OF_A_CALL.isdisjoint(record)
    request = None if plain or columns.get("messages") else _request(record)
    items = None if request else messages_in(record, columns)
    if items is not None:
        prompt, unread = messages_of(items)
        for number in unread:
            skip(Piece(f"{place}, message {number}: not a message with a known role.", 1 / len(items)))
        if plain and prompt:
            facts.tools = offered(record) if "tools" in record or "functions" in record else ()
            return Step(
                Kind.TRANSCRIPT, place, _format(record, prompt), facts, start=facts.time, prompt=prompt
            )
    else:
        request = request or _request(record)
        prompt = prompt_of(request or first(record, "input", "prompt"))
    name = next((name for name in _RESPONSES if name in record and record[name] is not items), None)
    response = record if is_response(record) else _body(record[name]) if name else None
    facts.tools = offered(request or record) or offered(obj(response))
    whole = obj(response)
    if not columns.get("model"):
        facts.models = models(whole.get("model")) or facts.models or models(obj(request).get("model"))
    if not columns.get("time"):
        facts.time = facts.time or moment(first(whole, "created", "created_at"))
    step = Step(Kind.TRANSCRIPT, place, CHAT, facts, start=facts.time, prompt=prompt)
    last = next((message.role for message in reversed(prompt) if message.role != "system"), "")
    # Beside a finished transcript, an "output" or a "result" repeats or judges the last reply.
    answered = is_response(response) or (last != "assistant" and _replies(name, response, prompt))
    if answered or request or not prompt:
        step.kind = Kind.MODEL
        step.reply = [] if _failed(record) else reply_of(response)
        step.failed = not step.reply and name is not None
        step.reply_id = word(whole.get("id"))
        step.follows = word(
            (request or record).get("previous_response_id") or whole.get("previous_response_id")
        )
        _from_request(facts, obj(request), columns)
    step.format = _format(request or record, prompt + step.reply)
    if "custom_id" in record and step.kind == Kind.MODEL and not (prompt and name):
        step.span = word(record["custom_id"])
        return Half(REQUEST if prompt else RESPONSE, step)
    return step


def _replies(name: str | None, response: Any, prompt: list[Message]) -> bool:
    if name in ("response", "response_body", "responseBody", "completion", "reply"):
        return True
    if is_message(response) or is_conversation(response):
        return True
    return name == "output" and not any(message.role == "assistant" for message in prompt)


def _failed(record: Json) -> bool:
    status = first(obj(record.get("response")), "status_code", "status") or record.get("status_code")
    return isinstance(status, int) and status >= 400


def _from_request(facts: Facts, request: Json, columns: Columns) -> None:
    if not columns.get("episode") and not facts.session:
        held = request.get("conversation")
        facts.session = word(obj(held).get("id") or held) or facts_of(request, {}).session


def _format(request: Json, messages: list[Message]) -> str:
    return ANTHROPIC if "system" in request else dialect(messages)


def dialect(messages: list[Message]) -> str:
    return next((message.dialect for message in messages if message.dialect != CHAT), CHAT)


def single_message(record: Json, place: Place, columns: Columns) -> Half:
    shown = {name: value for name, value in record.items() if name not in _OWN}
    facts = facts_of(record, columns, shown)
    facts.models = facts.models or models(obj(record.get("message")).get("model"))
    step = Step(Kind.TRANSCRIPT, place, CHAT, facts, span=facts.session or place.file)
    return Half(MESSAGE, step, [record])


EVENT = "event"


def batched(halves: list[Half]) -> Iterator[Step]:
    """The lines with one `custom_id`. Batches reuse ids, so the nth response goes with the nth request."""
    requests = [half.step for half in halves if half.group == REQUEST]
    responses = [half.step for half in halves if half.group != REQUEST]
    for request, response in zip_longest(requests, responses):
        step = response or request
        if request and response:
            step.prompt, step.follows = request.prompt, request.follows
            step.facts.session = step.facts.session or request.facts.session
            request.facts.models = () if step.facts.models else request.facts.models
            step.facts.add(request.facts)
        step.facts.name, step.span = step.span, ""
        yield step


def with_events(halves: list[Half], span: Step | None) -> Step:
    """A span, with the messages that were logged apart from it. A copy of a file adds none."""
    step = span or halves[0].step
    files: dict[str, str] = {}
    halves = [
        half
        for half in sorted(halves, key=lambda half: half.step.start or 0)
        if files.setdefault(repr((half.prompt, half.reply)), half.step.place.file) == half.step.place.file
    ]
    step.kind = step.kind or Kind.MODEL
    step.prompt = step.prompt or prompt_of([item for half in halves for item in half.prompt])
    step.reply = step.reply or reply_of([item for half in halves for item in half.reply])
    return step


def conversations(halves: Iterable[Half], gaps: Container[int]) -> Iterator[Episode | None]:
    """Of messages logged one by one; None for one without a reply. `gaps` follow those numbers."""
    opening: list[Any] = []
    count = 0

    def number(half: Half) -> int:
        """Without an id, a conversation ends where its system prompt comes again."""
        nonlocal count
        message = half.prompt[0]
        if not opening:
            opening.extend((message.get("role"), message.get("content")))
        elif not half.step.facts.session and message.get("role") == "system":
            count += opening == ["system", message.get("content")]
        return count

    for _, run in groupby(halves, number):
        yield _conversation(run, gaps)


def _conversation(run: Iterator[Half], gaps: Container[int]) -> Episode | None:
    first = next(run)
    facts, places = first.step.facts, list[Place]()

    def items() -> Iterator[Any]:
        for half in chain([first], run):
            if half is not first:
                facts.add(half.step.facts)
            own = [None] * (half.number - 1 in gaps) + half.prompt + [None] * (half.number in gaps)
            places.extend([half.step.place] * len(own))
            yield from own

    messages = messages_of(items())[0]
    turns = tuple(draft.turn() for draft in drafts_of(messages, lambda number: places[number - 1], Waiting()))
    return facts.episode(places[0], dialect(messages), turns) if turns else None
