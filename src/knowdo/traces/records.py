"""Handing each JSON record to its format, and counting it as used, skipped or unread."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from knowdo.core.errors import one_line
from knowdo.core.types import Json
from knowdo.traces.accounting import WITHOUT_REPLY, Ledger, Skipped
from knowdo.traces.chats import ChatFormat
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.facts import Columns
from knowdo.traces.formats import NO_REPLY, LogFormat, LogRecord, RecordFormat, TextFormat
from knowdo.traces.json_stream import (
    CONTAINERS,
    JsonRecord,
    enclosing_keys,
)
from knowdo.traces.markup import looks_like_call, mentions_call
from knowdo.traces.messages import is_conversation
from knowdo.traces.snapshots import SnapshotMode, Snapshots
from knowdo.traces.spill import Spill
from knowdo.traces.steps import Fragment
from knowdo.traces.values import Piece

_MAX_LEVELS = 10
_OTLP = frozenset({"resourceSpans", "scopeSpans", "resourceLogs", "scopeLogs", "logRecords"})
_NO_RECORDS = frozenset({"resource", "scope", "processes", "eval", "plan", "reductions"})
"""Keys that stand beside a list of records and hold none."""

_Match = tuple[RecordFormat | None, Any, str, Json]
"""A record's format (None if it is unknown), the record, its place, and the keys around it."""

_UNKNOWN_CALL = "it looks like a call or a model's reply, but is in no known format"
_ALL = 0.999  # of a record, allowing for the rounding of its parts' shares


class RecordReader:
    """Hands each JSON record to its format. Pieces of episodes wait in `spill` until every file is read."""

    def __init__(
        self,
        classes: Iterable[type[LogFormat]],
        columns: Columns,
        skip: Callable[[str], None],
        note: Callable[[str], None],
        snapshots: SnapshotMode,
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.ledger = Ledger(skip)
        self.spill = Spill(self.counts, self.ledger, bool(columns.get("episode")))
        self.snapshots = Snapshots(self.counts, self.ledger, snapshots)
        formats = [format_(columns, note, self.counts) for format_ in classes]
        self._formats = [one for one in formats if isinstance(one, RecordFormat)]
        self._text_formats = [one for one in formats if isinstance(one, TextFormat)]
        self._chat = ChatFormat(columns, note, self.counts)
        self.lines = self.records = 0
        """How many lines or items were read, and how many records those held."""
        self.unread = 0.0
        """How much of those records their formats then skipped."""

    def format_of(self, value: Json, around: Json) -> RecordFormat | None:
        """The first format that recognises the object."""
        if _OTLP.isdisjoint(value):
            for format_ in self._formats:
                if format_.matches(value, around):
                    return format_
        return None

    def text_format_of(self, opening: str) -> TextFormat | None:
        """The first format that recognises a file by its start."""
        return next((format_ for format_ in self._text_formats if format_.matches(opening)), None)

    def holds(self, record: JsonRecord) -> bool:
        """Whether a line or item holds any record of a known format."""
        return any(format_ for format_, *_ in self._matches(record.value, record.at, record.around, 0))

    def read(self, record: JsonRecord, file: str, skip: Callable[[str], None]) -> Iterator[Episode]:
        """The episodes that a line or item holds whole."""
        before, size = self.records, record.size
        for format_, value, at, around in self._matches(record.value, record.at, record.around, 0):
            place = Place(file, at)
            if format_:
                self.records += 1
                for episode in self._read(format_, value, place, around, skip):
                    if isinstance(format_, ChatFormat):
                        yield from self.snapshots.add(episode, size)
                    else:
                        yield from (*self.snapshots.release(), episode)
                    size = 0
            elif not record.remnant:
                is_call = _may_hold_call(value)
                what = _UNKNOWN_CALL if is_call else "not a conversation, a span or a call to a model"
                skip(message := Piece(f"{place}: {what}.", 1))
                self.ledger[file].add_unread(message, is_call)
        self.lines += self.records > before

    def _read(
        self, format_: RecordFormat, value: Any, place: Place, around: Json, skip: Callable[[str], None]
    ) -> Iterator[Episode]:
        """Have a format read a record, and count the record as used, skipped or unread."""
        counts, faults, without_reply = self.ledger[place.file], list[Piece](), self.counts[NO_REPLY]

        def skip_part(message: str) -> None:
            faults.append(message if isinstance(message, Piece) else Piece(message, 1))
            self.unread += faults[-1].share
            skip(faults[-1])

        kind, has_episode, has_piece = "", False, False
        for item in format_.read(LogRecord(value, place, around, skip_part)):
            if isinstance(item, Skipped):
                kind = item.kind
            elif isinstance(item, Episode):
                has_episode = True
                yield item
            else:
                if isinstance(item, Fragment):
                    item.is_counted = not (has_piece or kind or faults)
                has_piece = True
                counts.used += 1  # The spill may find at once that it is a copy.
                self.spill.add(item)
                counts.used -= 1
        if faults and not has_episode and (not has_piece or sum(one.share for one in faults) > _ALL):
            counts.add_unread(faults[0], _may_hold_call(value))
        elif has_episode or (has_piece and not kind):
            counts.used += 1
        elif not kind and self.counts[NO_REPLY] > without_reply and mentions_call(value):
            skip(message := Piece(f"{place}: {_UNKNOWN_CALL}.", 1))
            counts.add_unread(message, True)
        else:
            counts.add_skipped(kind or WITHOUT_REPLY)

    def _matches(self, value: Any, at: str, around: Json, level: int) -> Iterator[_Match]:
        """The value itself if it is a record, or else the records inside it."""
        if isinstance(value, dict) and (format_ := self.format_of(value, around)):
            yield from ((format_, one, at, around) for one in (value, *format_.children(value)))
        elif is_conversation(value):
            yield self.format_of(record := {"messages": value}, around) or self._chat, record, at, around
        elif level == _MAX_LEVELS or not isinstance(value, dict | list):
            yield None, value, at, around
        elif isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield from self._matches(item, f"{at}, item {number}", around, level + 1)
        else:
            wraps, around = False, enclosing_keys(around, value)
            for name, child in value.items():
                if not isinstance(child, dict | list):
                    continue
                where = at if name in CONTAINERS else f"{at}, key {one_line(name, 40)}"
                if name in CONTAINERS and isinstance(child, list):
                    wraps = True
                    yield from self._matches(child, where, around, level + 1)
                elif name not in _NO_RECORDS:
                    inner = list(self._matches(child, where, around, level + 1))
                    if any(format_ and format_.counts_when_nested for format_, *_ in inner):
                        wraps = True
                        yield from inner
            if not wraps:
                yield None, value, at, around


def _may_hold_call(value: Any) -> bool:
    return mentions_call(value) or looks_like_call(value)
