"""Making turns of messages, and giving each call its own result."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from knowdo.providers.common import joined
from knowdo.traces.episodes import Call, Place, Turn
from knowdo.traces.messages import Message, Result, Use
from knowdo.traces.truncation import ends_early


@dataclass(slots=True, eq=False)
class Slot:
    use: Use
    result: str | None = None
    error: bool = False
    partial: bool = False


@dataclass(slots=True, eq=False)
class Draft:
    """A turn whose calls may yet get results."""

    place: Place
    message: Message
    slots: list[Slot]
    user_text: str = ""
    thread: str = ""

    def turn(self) -> Turn:
        said = self.message
        calls = tuple([Call(s.use.name, s.use.arguments, s.result, s.error) for s in self.slots])
        partial = said.partial or any(s.partial or ends_early(s.use.arguments) for s in self.slots)
        return Turn(
            self.place,
            said.text,
            said.reasoning,
            calls,
            self.user_text,
            said.cut,
            self.thread,
            partial,
            said.gap,
        )


def draft_of(message: Message, place: Place, heard: str, thread: str = "") -> Draft:
    return Draft(place, message, [Slot(use) for use in message.uses], heard, thread)


class Waiting:
    """Calls without a result. Ids repeat in real logs, so a key stands for the latest turn that has it."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[Slot]] = {}
        self._answered: set[Slot] = set()

    def add(self, keyed: Iterable[tuple[Slot, Iterable[Hashable]]]) -> None:
        fresh: dict[Hashable, deque[Slot]] = {}
        for slot, keys in keyed:
            for key in keys:
                fresh.setdefault(key, deque()).append(slot)
        self._queues.update(fresh)

    def take(self, keys: Iterable[Hashable], final: bool = True) -> Slot | None:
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

    def expect(self, slots: list[Slot], uses: list[Use]) -> None:
        """`uses` are the calls as this copy of the message has them, perhaps with other ids."""
        self.add(
            (slot, (use.id, (use.name, True), (None, True)) if use.id else _unnamed(use))
            for slot, use in zip(slots, uses, strict=False)
        )

    def answer(self, result: Result) -> None:
        if result.id:
            keys: list[Hashable] = [result.id, (result.name or None, False)]
        else:
            keys = [(result.name, True), (None, True)]
        if slot := self.take(keys, result.final):
            if result.text is not None:
                slot.result, slot.partial = result.text, result.partial
            slot.error |= result.error


def _unnamed(use: Use) -> tuple[Hashable, ...]:
    """A result with an unknown id may belong to a call without one, but not to a call with another."""
    return (use.name, True), (None, True), (use.name, False), (None, False)


def drafts_of(messages: Iterable[Message], place: Callable[[int], Place], waiting: Waiting) -> list[Draft]:
    drafts = []
    heard: list[str] = []
    for message in messages:
        if message.role == "assistant":
            draft = draft_of(message, place(message.number), joined(*heard) if heard else "")
            drafts.append(draft)
            heard.clear()
            if message.uses:
                waiting.expect(draft.slots, message.uses)
        elif message.role == "user":
            heard.append(message.text)
        for result in message.results:
            waiting.answer(result)
    return drafts


def turns_of(messages: Iterable[Message], within: Place) -> tuple[Turn, ...]:
    return tuple([draft.turn() for draft in drafts_of(messages, numbered(within), Waiting())])


def numbered(within: Place) -> Callable[[int], Place]:
    return lambda number: Place(within.file, f"{within.at}, message {number}")
