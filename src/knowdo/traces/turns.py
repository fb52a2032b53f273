"""Making turns of parsed messages, and pairing each tool call with its result."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from knowdo.core.types import Json
from knowdo.traces.conversations import Transcript
from knowdo.traces.episodes import Call, Place, Turn
from knowdo.traces.messages import ParsedMessage
from knowdo.traces.parts import ParsedCall, ParsedResult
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
        unread_call = message.unread_call or (message.expects_call and not self.calls and not message.cut)
        calls, partial = [], message.partial or unread_call
        for call in self.calls:
            call_id, name, arguments = call.parsed
            calls.append(Call(name, arguments, call.result, call.error, call_id))
            partial = partial or call.partial or (type(arguments) is str and is_truncated_json(arguments))
        return Turn(
            self.place,
            message.text,
            message.reasoning,
            tuple(calls),
            self.user_text,
            message.cut,
            self.thread,
            partial,
            message.gap,
            self.transcript,
            self.position,
            self.time,
            self.rule_context,
            unread_call,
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
        [*map(CallDraft, message.calls)],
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
        if len(calls) == len(copies) == 1:  # The usual case, in which every key can share one queue.
            queue = deque(calls)
            for key in _keys(copies[0]):
                self._queues[key] = queue
        else:
            self.add((call, _keys(parsed)) for call, parsed in zip(calls, copies, strict=False))

    def answer(self, result: ParsedResult) -> bool:
        """Give a result to its call, found by id, else by name, else by order. Returns whether it has one."""
        if result.id:
            keys: list[Hashable] = [result.id, (result.name or None, False)]
        else:
            keys = [(result.name, True), (None, True)]
        if call := self.take(keys, result.final):
            if result.text is not None:
                call.result, call.partial = result.text, result.partial
            call.error |= result.error
        return call is not None or result.id in self._queues


def _keys(parsed: ParsedCall) -> tuple[Hashable, ...]:
    """A result with an unknown id may belong to a call without one, but not to a call with another."""
    if parsed.id:
        return parsed.id, (parsed.name, True), (None, True)
    return (parsed.name, True), (None, True), (parsed.name, False), (None, False)


def drafts_of(
    messages: Iterable[ParsedMessage],
    place: Callable[[int], Place],
    pending: PendingCalls,
    transcript: Transcript,
    start: int = 0,
) -> list[TurnDraft]:
    """A draft for each assistant message. The first message stands at `start` in `transcript`."""
    drafts: list[TurnDraft] = []
    said: list[str] = []
    for position, message in enumerate(messages, start):
        if message.role == "assistant":
            draft = draft_of(message, place(message.number), transcript, position, "\n".join(said))
            drafts.append(draft)
            said.clear()
            if message.calls:
                pending.expect(draft.calls, message.calls)
        elif message.role == "user" and message.text:
            said.append(message.text)
        for result in message.results:
            if not pending.answer(result) and drafts and _answers_unread_call(message, drafts[-1], position):
                drafts[-1].message.unread_call = True
    return drafts


def _answers_unread_call(message: ParsedMessage, draft: TurnDraft, position: int) -> bool:
    """A result straight after a reply without calls shows that it made one. A game's next state does not."""
    from_game = any(raw.get("role") == "environment" for raw in message.raw)
    return draft.position == position - 1 and not draft.calls and not from_game
