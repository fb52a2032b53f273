"""Joining records that make one step together."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain, groupby, zip_longest
from typing import Any

from knowdo.scans.logs.bodies import prompt_of, reply_of
from knowdo.scans.logs.chats import REQUEST, dialect
from knowdo.scans.logs.messages import messages_of
from knowdo.scans.logs.steps import Half, Kind, Step
from knowdo.scans.logs.turns import Waiting, drafts_of
from knowdo.scans.records import Episode, Place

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
