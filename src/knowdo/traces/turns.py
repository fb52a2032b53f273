"""Making turns of parsed messages, and pairing each tool call with its result."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from knowdo.core.types import Json
from knowdo.providers.common import join_lines
from knowdo.traces.conversations import Transcript
from knowdo.traces.episodes import Call, Place, Turn
from knowdo.traces.messages import ParsedCall, ParsedMessage, ParsedResult
from knowdo.traces.values import is_truncated_json


def turns_of(messages: Sequence[ParsedMessage], within: Place, transcript: Transcript) -> tuple[Turn, ...]:
    """The turns of a whole conversation that stands at the place `within`."""
    start = max(0, len(transcript.entries) - len(messages))  # a system prompt may stand before the messages
    drafts = drafts_of(messages, message_places(within), PendingCalls(), transcript, start)
    return tuple([draft.turn() for draft in drafts])


def message_places(within: Place) -> Callable[[int], Place]:
    """A function from a message's number to its place in a record."""
    return lambda number: Place(within.file, f"{within.at}, message {number}")


@dataclass(slots=True, eq=False)
class CallDraft:
    """A tool call whose result may still come."""

    parsed: ParsedCall
    result: str | None = None
    error: bool = False
    partial: bool = False
    span_result: ParsedResult | None = None
    """What the call's tool span says, if it has one."""


@dataclass(slots=True, eq=False)
class TurnDraft:
    """A turn whose calls may still get results."""

    place: Place
    message: ParsedMessage
    calls: list[CallDraft]
    transcript: Transcript
    position: int
    user_text: str = ""
    thread: str = ""
    time: float | None = None
    rule_context: Json | None = None

    def turn(self) -> Turn:
        """The finished turn."""
        message = self.message
        calls = tuple(
            [Call(c.parsed.name, c.parsed.arguments, c.result, c.error, c.parsed.id) for c in self.calls]
        )
        partial = message.partial or any(
            c.partial or is_truncated_json(c.parsed.arguments) for c in self.calls
        )
        return Turn(
            self.place,
            message.text,
            message.reasoning,
            calls,
            self.user_text,
            message.cut,
            self.thread,
            partial,
            message.gap,
            self.transcript,
            self.position,
            self.time,
            self.rule_context,
        )


def draft_of(
    message: ParsedMessage,
    place: Place,
    transcript: Transcript,
    position: int,
    user_text: str,
    thread: str = "",
) -> TurnDraft:
    """The draft of an assistant message, which stands at `position` in `transcript`."""
    return TurnDraft(
        place,
        message,
        [CallDraft(parsed) for parsed in message.calls],
        transcript,
        position,
        user_text,
        thread,
    )


class PendingCalls:
    """Calls without a result. Ids repeat in real logs, so a key refers to the latest turn that has it."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[CallDraft]] = {}
        self._answered: set[CallDraft] = set()

    def add(self, keyed: Iterable[tuple[CallDraft, Iterable[Hashable]]]) -> None:
        """Add one turn's calls, each with the keys that it can be found by."""
        fresh: dict[Hashable, deque[CallDraft]] = {}
        for call, keys in keyed:
            for key in keys:
                fresh.setdefault(key, deque()).append(call)
        self._queues.update(fresh)

    def take(self, keys: Iterable[Hashable], final: bool = True) -> CallDraft | None:
        """The first unanswered call under any of the keys. Unless `final`, it stays pending."""
        for key in keys:
            queue = self._queues.get(key)
            while queue and queue[0] in self._answered:
                queue.popleft()
            if queue:
                if final:
                    self._answered.add(queue[0])
                return queue[0]
            if queue is not None and isinstance(key, str):
                return None  # A second result under one id is not another call's.
        return None

    def expect(self, calls: list[CallDraft], copies: list[ParsedCall]) -> None:
        """Add a turn's calls. `copies` are the same calls as a later history has them, maybe with other
        ids.
        """
        self.add(
            (call, (parsed.id, (parsed.name, True), (None, True)) if parsed.id else _keys_without_id(parsed))
            for call, parsed in zip(calls, copies, strict=False)
        )

    def answer(self, result: ParsedResult) -> None:
        """Give a result to its call, found by id, else by name, else by order."""
        if result.id:
            keys: list[Hashable] = [result.id, (result.name or None, False)]
        else:
            keys = [(result.name, True), (None, True)]
        if call := self.take(keys, result.final):
            if result.text is not None:
                call.result, call.partial = result.text, result.partial
            call.error |= result.error


def _keys_without_id(parsed: ParsedCall) -> tuple[Hashable, ...]:
    """A result with an unknown id may belong to a call without one, but not to a call with another."""
    return (parsed.name, True), (None, True), (parsed.name, False), (None, False)


def drafts_of(
    messages: Iterable[ParsedMessage],
    place: Callable[[int], Place],
    pending: PendingCalls,
    transcript: Transcript,
    start: int = 0,
) -> list[TurnDraft]:
    """A draft for each assistant message. The first message stands at `start` in `transcript`."""
    drafts = []
    user_texts: list[str] = []
    for position, message in enumerate(messages, start):
        if message.role == "assistant":
            draft = draft_of(
                message,
                place(message.number),
                transcript,
                position,
                join_lines(*user_texts) if user_texts else "",
            )
            drafts.append(draft)
            user_texts.clear()
            if message.calls:
                pending.expect(draft.calls, message.calls)
        elif message.role == "user":
            user_texts.append(message.text)
        for result in message.results:
            pending.answer(result)
    return drafts
