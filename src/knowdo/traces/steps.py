"""A piece of an episode, which must wait for the others: a span, a request or a transcript."""

import json
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from knowdo.traces.episodes import Place
from knowdo.traces.facts import Facts
from knowdo.traces.messages import Message, Result, Use

_CANONICAL = json.JSONEncoder(sort_keys=True).encode


class Kind(IntEnum):
    OTHER = 0
    AGENT = 1
    MODEL = 2
    TOOL = 3
    TRANSCRIPT = 4
    """Messages that are all new, unless they go on from an earlier transcript."""


@dataclass(slots=True)
class Step:
    kind: Kind
    place: Place
    format: str
    facts: Facts
    trace: str = ""
    span: str = ""
    parent: str = ""
    start: float | None = None
    end: float | None = None
    name: str = ""
    prompt: list[Message] = field(default_factory=list)
    reply: list[Message] = field(default_factory=list)
    reply_id: str = ""
    follows: str = ""
    """The id of the reply that stands for the history."""
    tool: tuple[Use, Result] | None = None
    failed: bool = False
    marks: list[int] = field(default_factory=list)
    """Of the prompt's messages and then the reply's."""
    longest: tuple[int, bool] | None = None
    """For a span, the length of its longest attribute, and whether that looks like a limit."""


@dataclass(slots=True)
class Half:
    """Raw messages that another record completes: a line of a batch, a log event, a message on its own."""

    group: str
    step: Step
    prompt: list[Any] = field(default_factory=list)
    reply: list[Any] = field(default_factory=list)
    number: int = 0
    """Of a message on its own, among all such."""


def use_mark(use: Use) -> int:
    return hash((use.name, _CANONICAL(use.arguments)))


def mark(message: Message) -> int:
    """What stays of a message when it is sent back as history, where ids and thoughts may change."""
    if message.uses:
        return hash(tuple(map(use_mark, message.uses)))
    if message.results and message.role != "assistant":
        return hash(tuple(result.text for result in message.results))
    return hash((message.role, message.text.strip()))


def ids(message: Message) -> tuple[str, ...]:
    return tuple(use.id for use in message.uses if use.id)


def chain(messages: list[Message], marks: list[int]) -> list[int]:
    """A digest of the messages before each, and of them all. System prompts may change, and are left out."""
    digests = [0]
    for message, value in zip(messages, marks, strict=False):
        empty = message.role == "system" or (message.role == "tool" and not message.results)
        digests.append(digests[-1] if empty else hash((digests[-1], value)))
    return digests
