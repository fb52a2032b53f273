"""Steps, the pieces of an episode that must wait for the others: spans, requests and transcripts.

This also has the hashes by which steps are matched, and the test for text that an exporter cut short, which
it seldom says.
"""

import json
import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import orjson

from knowdo.traces.episodes import Place
from knowdo.traces.facts import Facts
from knowdo.traces.messages import ParsedMessage
from knowdo.traces.parts import ParsedCall, ParsedResult
from knowdo.traces.values import is_truncated_json

UNKNOWN_TRACE = "?"
"""The trace of a span that names only its parent."""

_CANONICAL = json.JSONEncoder(sort_keys=True).encode

_TRUNCATION_MARK = re.compile(
    r"(?:(?:\.\.\.|\u2026) ?truncated|[\[<(][^\[<(\n]{0,40}\btruncated\b[^\n]{0,60}[\]>)])[.\u2026\s]*$", re.I
)
_END = 120  # characters in which a mark is looked for
_MIN_LIMIT = 50
_ENDINGS = tuple(".!?}]\u3002\uff01\uff1f")


class StepKind(IntEnum):
    """What a step records."""

    OTHER = 0
    AGENT = 1
    MODEL = 2
    TOOL = 3
    TRANSCRIPT = 4
    """Messages that are all new, unless they continue an earlier transcript."""


@dataclass(slots=True)
class Step:
    """One span, one request with its response, or one transcript."""

    kind: StepKind
    place: Place
    format: str
    facts: Facts
    trace: str = ""
    span: str = ""
    parent: str = ""
    start: float | None = None
    end: float | None = None
    name: str = ""
    prompt: list[ParsedMessage] = field(default_factory=list)
    reply: list[ParsedMessage] = field(default_factory=list)
    system: list[ParsedMessage] = field(default_factory=list)
    """A system prompt that is not in `prompt`. It joins the conversation, but plays no part in matching."""
    reply_id: str = ""
    follows: str = ""
    """The request's `previous_response_id`."""
    tool: tuple[ParsedCall, ParsedResult] | None = None
    failed: bool = False
    hashes: list[int] = field(default_factory=list)
    """The `message_hash` of each message of the prompt, and then of the reply."""
    longest: tuple[int, bool] | None = None
    """For a span, the length of its longest attribute, and whether that looks like a limit."""
    loose_session: bool = False
    """Its session may be shorter than its conversation, as an id that is made up for each request is."""
    other_name: str = ""
    """What a tool span's tool may be called instead."""
    label: str = ""
    """The log's word for a span that records no call, such as "chain"."""
    sample: str = ""
    """The start of such a span's content, which may be a call in a convention that is not known."""


@dataclass(slots=True)
class Fragment:
    """Part of a step that other records complete: a line of a batch, a log event, or a single message."""

    group: str
    step: Step
    prompt: list[Any] = field(default_factory=list)
    reply: list[Any] = field(default_factory=list)
    number: int = 0
    """For a single message, its number among all such messages."""
    is_counted: bool = False
    """It stands for a record that was counted as used."""


def call_hash(call: ParsedCall) -> int:
    """A hash of a call's name and arguments."""
    try:
        return hash((call.name, orjson.dumps(call.arguments, option=orjson.OPT_SORT_KEYS)))
    except TypeError:  # a huge integer, or half of a surrogate pair
        return hash((call.name, _CANONICAL(call.arguments)))


def message_hash(message: ParsedMessage) -> int:
    """A hash of what stays the same when a message is sent back as history. Ids and reasoning may change."""
    if message.calls:
        return hash(tuple(map(call_hash, message.calls)))
    if message.results and message.role != "assistant":
        return hash(tuple(result.text for result in message.results))
    return hash((message.role, message.text.strip()))


def call_ids(message: ParsedMessage) -> tuple[str, ...]:
    """The ids of a message's calls."""
    return tuple(call.id for call in message.calls if call.id)


def prefix_hashes(messages: list[ParsedMessage], hashes: list[int]) -> list[int]:
    """A hash of each prefix of the messages. System prompts are left out, since they may change."""
    prefixes = [0]
    for message, value in zip(messages, hashes, strict=False):
        empty = message.role == "system" or (message.role == "tool" and not message.results)
        prefixes.append(prefixes[-1] if empty else hash((prefixes[-1], value)))
    return prefixes


def _says_truncated(text: str) -> bool:
    return bool(_TRUNCATION_MARK.search(text[-_END:]))


def length_limit(text: str) -> bool:
    """Whether the length of a span's longest text is plainly the exporter's limit."""
    size = len(text)
    is_round = not size % _MIN_LIMIT or size.bit_count() == 1 or (size + 1).bit_count() == 1
    return size >= _MIN_LIMIT and (is_round or is_truncated_json(text))


def mark_truncated(step: Step, limit: int | None) -> None:
    """Flag the span's replies and results that look cut, or are as long as the exporter's `limit`."""

    def is_cut(text: Any) -> bool:
        if not isinstance(text, str):
            return False
        return (
            (len(text) == limit and not text.endswith(_ENDINGS))
            or _says_truncated(text)
            or is_truncated_json(text)
        )

    def flagged(result: ParsedResult) -> ParsedResult:
        return result._replace(partial=True) if is_cut(result.text) else result

    for message in (*step.prompt, *step.reply):
        if message.role == "assistant":
            texts = (message.text, message.reasoning, *(call.arguments for call in message.calls))
            message.partial |= any(map(is_cut, texts))
        message.results = [*map(flagged, message.results)]
    if step.tool:
        step.tool = step.tool[0], flagged(step.tool[1])
