"""Joining records that make one step together."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from knowdo.scan.logs.bodies import prompt_of, reply_of
from knowdo.scan.logs.chats import REQUEST, dialect
from knowdo.scan.logs.messages import messages_of
from knowdo.scan.logs.steps import Half, Kind, Step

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


def conversations(halves: Iterable[Half]) -> Iterator[Step]:
    """Messages logged one by one. Without an id, a conversation ends where its system prompt comes again."""
    run: list[Half] = []
    for half in halves:
        message = half.prompt[0]
        if run and not half.step.facts.session and message.get("role") == "system":
            opening = run[0].prompt[0]
            if opening.get("role") == "system" and opening.get("content") == message.get("content"):
                yield _conversation(run)
                run = []
        if run:
            run[0].step.facts.add(half.step.facts)
            half.step.facts = run[0].step.facts
        run.append(half)
    yield _conversation(run)


def _conversation(run: list[Half]) -> Step:
    step = run[0].step
    step.prompt = messages_of(half.prompt[0] for half in run)[0]
    step.places = [half.step.place for half in run]
    step.format, step.span, step.start = dialect(step.prompt), "", step.facts.time
    return step
