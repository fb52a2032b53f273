"""Reading a user's logs, whatever their formats. `read_logs` is the entry point."""

import io
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, filterfalse, islice
from operator import attrgetter
from typing import Any, BinaryIO, TextIO

from knowdo.core.errors import InputError, one_line
from knowdo.core.types import Json
from knowdo.data.tables.delimited import delimited_table
from knowdo.data.tables.json_rows import values_table
from knowdo.data.tables.reader import is_archive, lines_above_json, lines_of, open_damaged_text, text_tables
from knowdo.data.tables.rows import MAX_LINE, Origin, ReadOptions, Table, column_key
from knowdo.data.tables.workbook import workbook_tables
from knowdo.traces.agents import AGENT_FORMATS
from knowdo.traces.chats import ChatFormat, MessageFormat
from knowdo.traces.episodes import Episode, GuardChoices, Place
from knowdo.traces.export import ExportFormat
from knowdo.traces.facts import Columns
from knowdo.traces.files import LogSource, find_sources, open_source, size_of
from knowdo.traces.formats import LogRecord, RecordFormat, TextFormat
from knowdo.traces.guard_log import is_guard_log, read_guard_log
from knowdo.traces.inspect_logs import InspectFormat, eval_members, eval_records
from knowdo.traces.json_stream import (
    CHUNK,
    CONTAINERS,
    DocumentReader,
    JsonRecord,
    enclosing_keys,
    is_json_lines,
    line_records,
)
from knowdo.traces.messages import is_conversation
from knowdo.traces.react import ReactFormat
from knowdo.traces.spans import LangfuseFormat, SpanFormat
from knowdo.traces.spill import NO_CONTENT, Spill
from knowdo.traces.values import MAX_RECORD, MAX_UNPACKED, MAX_UNREAD, Loss, Piece

FORMATS: list[type[RecordFormat] | type[TextFormat]] = [
    ExportFormat,
    InspectFormat,
    SpanFormat,
    LangfuseFormat,
    *AGENT_FORMATS,
    MessageFormat,
    ChatFormat,
    ReactFormat,
]
"""The first that matches reads a record or a file. `ChatFormat` takes any object that holds messages, so a
format of records goes before it."""

_MAX_LEVELS = 10
_OTLP = frozenset({"resourceSpans", "scopeSpans", "resourceLogs", "scopeLogs", "logRecords"})
_NO_RECORDS = frozenset({"resource", "scope", "processes", "eval", "plan", "reductions"})
"""Keys that stand beside a list of records and hold none."""

_Match = tuple[RecordFormat | None, Any, str, Json]
"""A record's format (None if it is unknown), the record, its place, and the keys around it."""

_SNIFFED = 100
"""Records in which a trace is looked for, before rows with known columns count as a table."""
_PROGRESS_STEP = 1 << 20
_UNKNOWN = (
    "is in an unknown format: it holds no trace, no ReAct text and no table with a known column. "
    "If it is a table, name its columns with --column."
)

_MINOR_SHARE = 0.01
"""An unreadable file with no more than this share of the bytes counts as one broken record."""
_CAPTURE = (
    "Turn capture on: set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT or TRACELOOP_TRACE_CONTENT, "
    "unset OPENINFERENCE_HIDE_OUTPUTS, or export Langfuse's io fields."
)


@dataclass(frozen=True)
class Listener:
    """The callbacks through which a reader reports what happens."""

    skip: Callable[[str], None]
    """Told of each broken line, record or row, in one line that begins with its place."""
    note: Callable[[str], None]
    """Told of what was assumed or left out, perhaps more than once."""
    progress: Callable[[int, int], None]
    """Told the bytes done and the bytes in all, which are 0 if unknown."""
    blank: Callable[[int], None] = field(default=lambda _: None)
    """Told how many model calls had no content."""
    weigh: Callable[[float, float], None] = field(default=lambda read, more: None)
    """Told after each file how many trace records it gave, and how many more its broken lines likely held."""


def read_logs(
    paths: Sequence[str], columns: Mapping[str, Sequence[str]], known: frozenset[str], listener: Listener
) -> Iterator[Episode | Table]:
    """The episodes and decision tables in the logs. Episodes of spans and requests come after all the
    files.

    Read a table's rows before asking for the next item. `columns` has the user's names for each role, and
    `known` has the column keys by which a table is recognised.
    """
    found = find_sources(paths, listener.skip)
    known |= {column_key(name) for name in columns.get("action", ())}
    read = False
    faults: list[str] = []
    try:
        reader = _RecordReader(columns, listener.note)
        with closing(reader.spill):
            for item in _read_sources(found, known, reader, listener, faults):
                if isinstance(item, GuardChoices) or (isinstance(item, Episode) and item.lone):
                    if columns:
                        listener.note("--column does not apply to a guard's log, whose roles are fixed.")
                elif isinstance(item, Episode) and columns:
                    _note_missing_roles(item, columns, listener.note)
                read = True
                yield item
    except sqlite3.OperationalError as error:
        raise InputError(
            f"Cannot keep spans in a temporary file: {error}. Set TMPDIR to a roomier disk."
        ) from None
    if not read:
        raise _nothing_read(paths, reader.counts, faults)
    listener.blank(reader.counts[NO_CONTENT])
    for what, count in reader.counts.items():
        if count:
            listener.note(f"{what}: {count:,}." + (f" {_CAPTURE}" if what == NO_CONTENT else ""))


class _RecordReader:
    """Hands each JSON record to its format. Pieces of episodes wait in `spill` until every file is read."""

    def __init__(self, columns: Columns, note: Callable[[str], None]) -> None:
        self.counts: Counter[str] = Counter()
        self.spill = Spill(self.counts)
        formats = [format_(columns, note, self.counts) for format_ in FORMATS]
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
        before = self.records

        def skip_part(message: str) -> None:
            piece = message if isinstance(message, Piece) else Piece(message, 1)
            self.unread += piece.share
            skip(piece)

        for format_, value, at, around in self._matches(record.value, record.at, record.around, 0):
            place = Place(file, at)
            if format_:
                self.records += 1
                for item in format_.read(LogRecord(value, place, around, skip_part)):
                    if isinstance(item, Episode):
                        yield item
                    else:
                        self.spill.add(item)
            elif not record.remnant:
                skip(Piece(f"{place}: not a conversation, a span or a call to a model.", 1))
        self.lines += self.records > before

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


def _read_sources(
    found: list[LogSource],
    known: frozenset[str],
    reader: _RecordReader,
    listener: Listener,
    faults: list[str],
) -> Iterator[Episode | Table]:
    total = 0 if any(source.size is None for source in found) else sum(source.size or 0 for source in found)
    done = 0
    for source in found:
        size = source.size or 0

        def advance(share: float, done: int = done, size: int = size) -> None:
            listener.progress(done + int(share * size), total)

        tally = _FileTally(reader, listener)
        skip = _HeldSkips(source.name, tally.skip)
        try:
            if source.path and is_guard_log(source.path):
                yield from read_guard_log(source.path, source.name, listener.note, advance)
            else:
                with open_source(source, skip) as file:
                    yield from _LogFile(source.name, known, reader, skip, listener.note, advance).read(file)
        except InputError as error:
            if source.named:
                raise
            faults[:] = faults or [str(error)]
            listener.skip((Loss if size > _MINOR_SHARE * total else str)(error))
        tally.close()
        done += size
        listener.progress(done, total)
    yield from reader.spill.episodes()


@dataclass
class _HeldSkips:
    """Holds back skip messages until the format is known, so that a file of another kind is one error."""

    name: str
    tell: Callable[[str], None]
    held: list[str] | None = field(default_factory=list)

    def __call__(self, message: str) -> None:
        if self.held is None:
            self.tell(message)
            return
        self.held.append(message)
        if len(self.held) > MAX_UNREAD:
            raise self.refusal()

    def release(self) -> None:
        """Pass on the held messages, and all later ones at once."""
        held, self.held = self.held or [], None
        for message in held:
            self.tell(message)

    def refusal(self, what: str = _UNKNOWN) -> InputError:
        """The error for a file of which nothing could be read."""
        cause = f" First fault: {self.held[0].removeprefix(self.name + ', ')}" if self.held else ""
        return InputError(f"{self.name} {what}{cause}")


@dataclass(frozen=True)
class _LogFile:
    """One open file, whose format is told from its content."""

    name: str
    known: frozenset[str]
    reader: _RecordReader
    skip: _HeldSkips
    note: Callable[[str], None]
    advance: Callable[[float], None]
    """Told what share of the file is read."""

    def read(self, file: BinaryIO) -> Iterator[Episode | Table]:
        """Its episodes and tables. Raises InputError if it has none in a known format."""
        size = size_of(file)
        if is_archive(file, self.name):
            yield from self._archive(file, size)
        else:
            with open_damaged_text(file, self._table_options().note) as text:
                yield from self._text(text, size, lambda: self.advance(file.tell() / size))
        if self.skip.held is not None:
            raise self.skip.refusal()

    def _table_options(self) -> ReadOptions:
        def note(text: str) -> None:
            self.note(f"{self.name}: {text}")

        return ReadOptions(
            self.known, MAX_UNPACKED, note, lambda error: self.skip(str(error)), salvage=True, totals=True
        )

    def _archive(self, file: BinaryIO, size: int) -> Iterator[Episode | Table]:
        entries = eval_members(file, self.name)
        if entries is None:
            yield from self._tables(workbook_tables(file, self.name, self._table_options()))
            return
        for record in eval_records(file, entries, self.name, self.skip):
            self.skip.release()
            self.advance(file.tell() / size)
            yield from self.reader.read(record, self.name, self.skip)
        if self.skip.held is not None:
            raise self.skip.refusal("is an Inspect log without readable samples.")

    def _text(self, text: TextIO, size: int, tick: Callable[[], None]) -> Iterator[Episode | Table]:
        opening = text.read(CHUNK)
        if len(opening) < CHUNK and not opening.strip(" \t\n\ufeff") and not self.skip.held:
            raise InputError(f"{self.name} is empty.")
        options = self._table_options()
        above = lines_above_json(text, self.name)
        if is_json_lines(text):
            lines = _with_progress(lines_of(text, self.name, MAX_RECORD, options), tick)
            yield from self._json(line_records(_blank_first(lines, above), self.name, self.skip), text, size)
        elif above is not None:
            comments = ["\n" for _ in range(above) if text.readline()]
            chunks = _with_progress(chain(comments, iter(lambda: text.read(CHUNK), "")), tick)
            documents = DocumentReader(
                chunks, self.name, lambda head: bool(self.reader.format_of(head, {})), self.skip
            )
            yield from self._json(documents.records(), text, size)
        elif (format_ := self.reader.text_format_of(opening)) and self._known_columns(opening) < 2:
            lines = _with_progress(lines_of(text, self.name, MAX_LINE, options), tick)
            for episode in format_.read(lines, self.name):
                self.skip.release()
                self.reader.lines += len(episode.turns)
                self.reader.records += len(episode.turns)
                yield episode
        elif self._known_columns(opening):
            lines = _with_progress(lines_of(text, self.name, MAX_LINE, options), tick)
            yield from self._tables(filter(None, [delimited_table(lines, self.name, options)]))

    def _known_columns(self, opening: str) -> int:
        quiet = replace(self._table_options(), note=lambda _: None, bad=lambda _: None)
        table = delimited_table(lines_of(io.StringIO(opening), self.name, MAX_LINE, quiet), self.name, quiet)
        return len(self.known.intersection(table.columns)) if table else 0

    def _json(self, records: Iterator[JsonRecord], text: TextIO, size: int) -> Iterator[Episode | Table]:
        head: list[JsonRecord] = []
        before = list(self.skip.held or ())
        for record in islice(records, _SNIFFED):
            head.append(record)
            if self.reader.holds(record):
                self.skip.release()
                for each in chain(head, records):
                    yield from self.reader.read(each, self.name, self.skip)
                return
        if any(self._is_row(record.value) for record in head) and (len(head) > 1 or self.skip.held):
            items = head[0].item and head[0].line == head[-1].line
            whole = filterfalse(attrgetter("remnant"), chain(head, records))
            rows = map(attrgetter("item" if items else "line", "value"), whole)
            origin = Origin(self.name, "item" if items else "line")
            yield from self._tables(values_table(rows, origin, self._table_options()))
        elif head:
            # Tables in JSON have other shapes too: by column, by id, or as lists under a header.
            self.skip.held = before
            yield from self._tables(text_tables(text, self.name, size, self._table_options()))
        else:
            raise self.skip.refusal("holds no JSON record that can be read.")

    def _is_row(self, value: Any) -> bool:
        return isinstance(value, dict) and any(column_key(name) in self.known for name in value)

    def _tables(self, tables: Iterable[Table]) -> Iterator[Table]:
        blank = False
        for table in tables:
            if self.known.isdisjoint(table.columns):
                if table.origin.part:
                    self.note(f"{table.origin} has no known column, and was left out.")
            elif (row := next(table.rows, None)) is None:
                blank = True
            else:
                self.skip.release()
                yield replace(table, rows=chain([row], table.rows))
        if blank and self.skip.held is not None:
            raise self.skip.refusal("has a header but no readable row.")


def _blank_first(lines: Iterator[str], above: int | None) -> Iterator[str]:
    """The lines, with the first `above` made blank, so that the others keep their numbers."""
    return chain(("\n" for _ in islice(lines, above)), lines) if above else lines


def _with_progress(texts: Iterable[str], tick: Callable[[], None]) -> Iterator[str]:
    due = _PROGRESS_STEP
    for text in texts:
        if (due := due - len(text)) < 0:
            due = _PROGRESS_STEP
            tick()
        yield text


class _FileTally:
    """Counts one file's records. A broken line is taken to have held as many as the other lines do."""

    def __init__(self, reader: _RecordReader, listener: Listener) -> None:
        self._reader, self._listener = reader, listener
        self._lines, self._records, self._broken = reader.lines, reader.records, 0
        self._unread = reader.unread

    def skip(self, message: str) -> None:
        """Report something that could not be read."""
        self._broken += not isinstance(message, Piece)
        self._reader.spill.mark_gap()
        self._listener.skip(message)

    def close(self) -> None:
        """Report the file's counts."""
        lines, records = self._reader.lines - self._lines, self._reader.records - self._records
        read = max(0, records - (self._reader.unread - self._unread))
        self._listener.weigh(read, self._broken * (records / lines - 1) if lines else 0)


def _note_missing_roles(
    episode: Episode, columns: Mapping[str, Sequence[str]], note: Callable[[str], None]
) -> None:
    held = {"reward": episode.outcome, "time": episode.time, "task": episode.task or None}
    for role, value in (held | {"model": episode.fields.get("model")}).items():
        if value is None and columns.get(role):
            note(f"Some episodes have no {role} under {', '.join(columns[role])}.")


def _nothing_read(paths: Sequence[str], counts: Counter[str], faults: list[str]) -> InputError:
    names = one_line(", ".join("standard input" if path == "-" else path for path in paths), 200)
    if counts[NO_CONTENT]:
        return InputError(f"{names}: no content was recorded in the spans of model calls. {_CAPTURE}")
    if faults:
        return InputError(f"{names}: nothing could be read. {faults[0]}")
    return InputError(f"{names}: no reply of a model was found, so there is no decision to scan.")
