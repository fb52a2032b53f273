"""Logs that are a stream of events, such as a coding agent's session, and the formats that read them.

A format only translates each record into `Event`s, and remembers nothing. A `Session` joins them. Events
that are records of their own wait on disk as fragments, since one session may span several files.
"""

import sqlite3
from abc import abstractmethod
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import Any, ClassVar

from knowdo.core.errors import one_line
from knowdo.core.types import Json
from knowdo.providers.common import obj
from knowdo.traces.accounting import WITHOUT_REPLY, Ledger, Skipped
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.facts import Facts, facts_of, find_path
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.steps import Fragment, Step, StepKind
from knowdo.traces.threads import Event, Session
from knowdo.traces.values import Piece, as_list, as_name, decode_json, first_value, value_at

MESSAGE = "message"
"""The group of fragments whose `prompt` is a list of events."""


class EventFormat(RecordFormat):
    """A format whose events are records of their own, or stand in a list inside one record."""

    name: ClassVar[str]
    lists: ClassVar[tuple[str, ...]] = ("messages", "events", "history", "trajectory")
    """The keys under which a record may hold all the events of an episode."""

    @abstractmethod
    def is_event(self, value: Json) -> bool:
        """Whether the object is a record of this format's stream."""

    @abstractmethod
    def events(self, value: Json) -> Iterable[Event]:
        """What a record says. A known kind that says nothing gives no event, and any other an unread one."""

    def about(self, value: Json) -> Json:
        """What an event says of its episode, under the usual keys, such as `model`."""
        return {}

    def stream(self, value: Json, place: Place) -> str:
        """The id that an event shares with the others of its session. If blank, the file is the session."""
        return ""

    def sort_time(self, value: Json, place: Place) -> float | None:
        """The time by which to sort the events of a named session. If None, they keep the files' order."""
        return None

    def matches(self, value: Json, around: Json) -> bool:
        return self.is_event(value) or self._listed(value) is not None

    def _listed(self, value: Json) -> list[Any] | None:
        mapped = self.columns.get("messages")
        for name in mapped or self.lists:
            found = find_path(value, name) if mapped else value.get(name)
            if isinstance(found, str) and self.is_event(_first_item(found)):
                found = decode_json(found)
            if found and isinstance(found, list):
                first = found[0][0] if found[0] and isinstance(found[0], list) else found[0]
                if isinstance(first, dict) and self.is_event(first):
                    return found
        return None

    def read(self, record: LogRecord) -> Iterator[Episode | Fragment | Skipped]:
        if self.is_event(record.value):
            yield from self._fragment(record)
        else:
            yield from self._whole(record, self._listed(record.value) or [])

    def _fragment(self, record: LogRecord) -> Iterator[Fragment | Skipped]:
        value, place = record.value, record.place
        events, about = list(self.events(value)), self.about(value)
        for event in events:
            if event.unread is not None:
                record.skip(unread_piece(place, event.unread, self.name, 1 / len(events)))
        if not about and not any(map(_says_something, events)):
            yield Skipped(f"{_kind(value) or 'bookkeeping'} record")
            if not events:
                return
        facts = facts_of(value, self.columns, about) if about or self.columns else Facts()
        stream = (facts.session if self.columns.get("episode") else "") or self.stream(value, place)
        if not stream and place.at.endswith("item 1"):
            events.insert(0, Event(opens=True))
        facts.time = self.sort_time(value, place)
        facts.session = facts.session or (stream if facts.time else "")
        step = Step(StepKind.TRANSCRIPT, place, self.name, facts, span=stream or place.file)
        yield Fragment(MESSAGE, step, events)

    def _whole(self, record: LogRecord, items: list[Any]) -> Iterator[Episode]:
        session, facts = Session(self.counts), self.facts(record.value)
        for number, item in enumerate(items, 1):
            place = Place(record.place.file, f"{record.place.at}, message {number}")
            for value in as_list(item) or [item]:
                known = isinstance(value, dict) and self.is_event(value)
                for event in self.events(value) if known else [Event(unread=value or {})]:
                    if event.unread is not None:
                        record.skip(unread_piece(place, event.unread, self.name, 1 / len(items)))
                    session.add(event, place)
                if known and (about := self.about(value)):
                    more = facts_of(about, {})
                    more.models = () if self.columns.get("model") else more.models
                    facts.add(more)
        yield from session.episodes(facts, record.place, self.name)

    def facts(self, record: Json) -> Facts:
        """The facts of a record that holds a whole list of events."""
        return facts_of(record, self.columns)


def _says_something(event: Event) -> bool:
    """Whether it does more than keep its place in the session."""
    return event != Event(None, event.id, event.parent, event.time, event.thread)


def _kind(value: Any) -> str:
    """The log's own word for the kind of a record."""
    item = obj(first_value(obj(value), "payload", "item")) or obj(value)
    words = (
        item.get(name) for name in ("type", "part_kind", "kind", "role", "action", "observation", "source")
    )
    return one_line(next(filter(None, map(as_name, words)), ""), 40)


def _first_item(text: str) -> Json:
    """The first object of a list that is written as JSON. The rest is not parsed."""
    try:
        return obj(value_at(text, text.index("{", 1, 20))[0])
    except ValueError:
        return {}


class SessionJoiner:
    """Joins fragments into episodes. A hash of each reply is kept on disk, to know its copies by."""

    def __init__(self, counts: Counter[str], ledger: Ledger) -> None:
        self._counts, self._ledger = counts, ledger
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE replies (digest INTEGER PRIMARY KEY)")

    def close(self) -> None:
        """Delete the hashes."""
        self._db.close()

    def episodes(self, fragments: Iterable[Fragment], gaps: Container[int]) -> Iterator[Episode]:
        """The episodes of the fragments that share a session's id, or else a file.

        `gaps` has the numbers of the fragments after which a record could not be read.
        """
        session, facts, name = Session(self._counts), Facts(), ""
        start: Place | None = None
        opening: tuple[Any, Any] | None = None
        used: Counter[str] = Counter()
        for fragment in fragments:
            step, first = fragment.step, (fragment.prompt or [Event()])[0]
            said = obj(first.item).get("role"), obj(first.item).get("content")
            # Without an id or a header, a conversation ends where its system prompt comes again.
            again = not step.format and not step.facts.session and said == opening and said[0] == "system"
            other = first.opens and not (step.facts.session and step.facts.session == facts.session)
            opening = opening or said
            if start and (again or (other and session.begun)):
                yield from self._ended(session.episodes(facts, start, name, self._is_new), used)
                session, facts, name, start = Session(self._counts), Facts(), "", None
            start, name, facts.session = (
                start or step.place,
                name or step.format,
                facts.session or step.facts.session,
            )
            facts.add(step.facts)
            used[step.place.file] += fragment.is_counted
            lost = [Event(thread=first.thread, unread={})]
            for event in (
                lost * (fragment.number - 1 in gaps) + fragment.prompt + lost * (fragment.number in gaps)
            ):
                session.add(event, step.place)
        if start:
            yield from self._ended(session.episodes(facts, start, name, self._is_new), used)

    def _ended(self, episodes: Iterable[Episode], used: Counter[str]) -> list[Episode]:
        """The session's episode. If it has none, the records that `used` counts by file were not used."""
        if not (found := list(episodes)):
            for file in used.elements():
                self._ledger.skip(file, WITHOUT_REPLY)
        used.clear()
        return found

    def _is_new(self, digest: int) -> bool:
        return bool(self._db.execute("INSERT OR IGNORE INTO replies VALUES (?)", (digest,)).rowcount)


def unread_piece(place: Place, value: Any, name: str, share: float) -> Piece:
    """The message for a record, or a part of one, whose kind is unknown."""
    kind = _kind(value)
    return Piece(f"{place}: not a known kind of {name} record{kind and f' ({kind})'}.", share)
