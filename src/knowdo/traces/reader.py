"""Reading a user's logs, whatever their formats. `read_logs` is the entry point."""

import io
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, filterfalse, islice
from operator import attrgetter
from typing import Any, BinaryIO, TextIO, TypeVar

from knowdo.core.errors import InputError, one_line
from knowdo.data import guard_postgres
from knowdo.data.tables.delimited import delimited_table
from knowdo.data.tables.json_rows import values_table
from knowdo.data.tables.parquet import is_parquet, parquet_batches
from knowdo.data.tables.reader import is_archive, lines_above_json, lines_of, open_damaged_text, text_tables
from knowdo.data.tables.rows import MAX_LINE, Origin, ReadOptions, Row, Table, column_key
from knowdo.data.tables.workbook import workbook_tables
from knowdo.traces.accounting import BrokenCall, RecordCounts
from knowdo.traces.agents import AGENT_FORMATS
from knowdo.traces.agents_sdk import AgentsFormat
from knowdo.traces.chats import ChatFormat, MessageFormat
from knowdo.traces.episodes import Episode, GuardChoices
from knowdo.traces.export import ExportFormat
from knowdo.traces.files import LogSource, find_sources, open_source, size_of
from knowdo.traces.formats import RecordFormat, TextFormat
from knowdo.traces.gateways import HeliconeFormat, LiteLLMFormat, RequestFormat
from knowdo.traces.guard_log import is_guard_log, read_guard_log
from knowdo.traces.inspect_logs import InspectFormat, eval_members, eval_records
from knowdo.traces.json_stream import (
    CHUNK,
    DocumentReader,
    JsonRecord,
    is_json_lines,
    line_records,
)
from knowdo.traces.langfuse import LangfuseFormat
from knowdo.traces.langsmith import LangSmithFormat
from knowdo.traces.markup import mentions_call
from knowdo.traces.mlflow import MlflowFormat
from knowdo.traces.otel import SpanFormat
from knowdo.traces.react import ReactFormat
from knowdo.traces.records import RecordReader
from knowdo.traces.snapshots import LateSnapshots, SnapshotMode
from knowdo.traces.tool_spans import NO_CONTENT, ONLY_CALLS
from knowdo.traces.values import MAX_RECORD, MAX_UNPACKED, MAX_UNREAD, Loss, Piece

T = TypeVar("T")

FORMATS: list[type[RecordFormat] | type[TextFormat]] = [
    ExportFormat,
    InspectFormat,
    LangSmithFormat,
    AgentsFormat,
    SpanFormat,
    MlflowFormat,
    LangfuseFormat,
    LiteLLMFormat,
    HeliconeFormat,
    *AGENT_FORMATS,
    MessageFormat,
    RequestFormat,
    ChatFormat,
    ReactFormat,
]
"""The first that matches reads a record or a file. `ChatFormat` takes any object that holds messages, so a
format of records goes before it."""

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
    "unset OPENINFERENCE_HIDE_OUTPUTS, export Langfuse's or Helicone's bodies, set LiteLLM's "
    "store_prompts_in_spend_logs, or add the input and the response to the Agents SDK's response spans."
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
    """Told for each file how many trace records were used, and how many more its broken lines likely held."""
    account: Callable[[RecordCounts], None] = field(default=lambda _: None)
    """Told at the end, for each file, how many of its records were used, skipped and unread."""


def read_logs(
    paths: Sequence[str],
    columns: Mapping[str, Sequence[str]],
    known: frozenset[str],
    listener: Listener,
    snapshots: SnapshotMode = "note",
) -> Iterator[Episode | Table]:
    """The episodes and decision tables in the logs. Episodes of spans and requests come after all the
    files.

    Read a table's rows before asking for the next item. `columns` has the user's names for each role, and
    `known` has the column keys by which a table is recognised. `snapshots` comes from `rereading`.
    """
    found = find_sources(paths, listener.skip)
    known |= {column_key(name) for name in columns.get("action", ())}
    read = False
    faults: list[str] = []
    try:
        reader = RecordReader(FORMATS, columns, listener.skip, listener.note, snapshots)
        with closing(reader.spill), closing(reader.snapshots):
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
    for counts in reader.ledger.values():
        listener.account(counts)
    for what, count in reader.counts.items():
        if count:
            listener.note(
                f"{what}: {count:,}." + (f" {_CAPTURE}" if what in (NO_CONTENT, ONLY_CALLS) else "")
            )


def rereading(paths: Sequence[str], work: Callable[[SnapshotMode], T]) -> T:
    """The result of `work`, which reads the logs. It starts over if they turn out to hold snapshots."""
    if any(source.size is None for source in find_sources(paths, lambda _: None)):
        return work("note")  # A pipe can be read only once.
    with suppress(LateSnapshots):
        return work("raise")
    return work("expect")


def _read_sources(
    found: list[LogSource],
    known: frozenset[str],
    reader: RecordReader,
    listener: Listener,
    faults: list[str],
) -> Iterator[Episode | Table]:
    total = 0 if any(source.size is None for source in found) else sum(source.size or 0 for source in found)
    done, tallies = 0, list[_FileTally]()
    for source in found:
        size = source.size or 0

        def advance(share: float, done: int = done, size: int = size) -> None:
            listener.progress(done + int(share * size), total)

        tally = _FileTally(reader, listener, source.name)
        reader.snapshots.start_file()
        skip = _HeldSkips(source.name, tally.skip)
        try:
            if not source.path and source.name == guard_postgres.LOG_NAME:
                with guard_postgres.snapshot(guard_postgres.from_environment()) as path:
                    yield from tally.counted(read_guard_log(path, tally.counts, listener.note, advance))
            elif source.path and is_guard_log(source.path):
                yield from tally.counted(read_guard_log(source.path, tally.counts, listener.note, advance))
            else:
                with open_source(source, skip) as file:
                    log = _LogFile(source.name, known, reader, skip, listener.note, advance)
                    yield from tally.counted(log.read(file))
        except InputError as error:
            if source.named:
                raise
            faults[:] = faults or [str(error)]
            listener.skip((Loss if size > _MINOR_SHARE * total else str)(error))
            tally.counts.add_unread(str(error), mentions_call(skip.opening))
        tally.close()
        tallies.append(tally)
        done += size
        listener.progress(done, total)
    yield from reader.snapshots.episodes()
    yield from reader.spill.episodes()
    for tally in tallies:
        tally.weigh()


@dataclass
class _HeldSkips:
    """Holds back skip messages until the format is known, so that a file of another kind is one error."""

    name: str
    tell: Callable[[str], None]
    held: list[str] | None = field(default_factory=list)
    opening: str = ""
    """The start of the file's text, until its format is known."""

    def __call__(self, message: str) -> None:
        if self.held is None:
            self.tell(message)
            return
        self.held.append(message)
        if len(self.held) > MAX_UNREAD:
            raise self.refusal()

    def release(self) -> None:
        """Pass on the held messages, and all later ones at once."""
        held, self.held, self.opening = self.held or [], None, ""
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
    reader: RecordReader
    skip: _HeldSkips
    note: Callable[[str], None]
    advance: Callable[[float], None]
    """Told what share of the file is read."""

    def read(self, file: BinaryIO) -> Iterator[Episode | Table]:
        """Its episodes and tables. Raises InputError if it has none in a known format."""
        size = size_of(file)
        if is_parquet(file):
            yield from self._parquet(file, size)
        elif is_archive(file, self.name):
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

    def _parquet(self, file: BinaryIO, size: int) -> Iterator[Episode | Table]:
        def records() -> Iterator[JsonRecord]:
            number = 0
            try:
                for rows, unpacked in parquet_batches(file, self.name, MAX_UNPACKED):
                    self.advance(file.tell() / size)
                    for row in rows:
                        yield JsonRecord(row, number := number + 1, size=unpacked // len(rows), unit="row")
            except InputError as error:
                if not number:
                    raise
                self.skip(Loss(f"{error} Nothing after row {number:,} could be read."))

        rest = records()
        head, has_traces = self._sniff(rest)
        if has_traces:
            yield from self._traces(chain(head, rest))
        else:
            rows = map(attrgetter("line", "value"), chain(head, rest))
            yield from self._tables(values_table(rows, Origin(self.name, "row"), self._table_options()))

    def _text(self, text: TextIO, size: int, tick: Callable[[], None]) -> Iterator[Episode | Table]:
        opening = self.skip.opening = text.read(CHUNK)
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
                self.reader.ledger[self.name].used += len(episode.turns)
                yield from (*self.reader.snapshots.release(), episode)
        elif self._known_columns(opening):
            lines = _with_progress(lines_of(text, self.name, MAX_LINE, options), tick)
            yield from self._tables(filter(None, [delimited_table(lines, self.name, options)]))

    def _known_columns(self, opening: str) -> int:
        quiet = replace(self._table_options(), note=lambda _: None, bad=lambda _: None)
        table = delimited_table(lines_of(io.StringIO(opening), self.name, MAX_LINE, quiet), self.name, quiet)
        return len(self.known.intersection(table.columns)) if table else 0

    def _sniff(self, records: Iterator[JsonRecord]) -> tuple[list[JsonRecord], bool]:
        """The first records, up to one that holds a trace, and whether there is such a one."""
        head: list[JsonRecord] = []
        for record in islice(records, _SNIFFED):
            head.append(record)
            if self.reader.holds(record):
                return head, True
        return head, False

    def _traces(self, records: Iterable[JsonRecord]) -> Iterator[Episode]:
        self.skip.release()
        for record in records:
            yield from self.reader.read(record, self.name, self.skip)

    def _json(self, records: Iterator[JsonRecord], text: TextIO, size: int) -> Iterator[Episode | Table]:
        before = list(self.skip.held or ())
        head, has_traces = self._sniff(records)
        if has_traces:
            yield from self._traces(chain(head, records))
        elif any(self._is_row(record.value) for record in head) and (len(head) > 1 or self.skip.held):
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

    def __init__(self, reader: RecordReader, listener: Listener, name: str) -> None:
        self._reader, self._listener, self.counts = reader, listener, reader.ledger[name]
        self._lines, self._records, self._broken = reader.lines, reader.records, 0
        self._unread, self._known_unread = reader.unread, 0

    def skip(self, message: str) -> None:
        """Report something that could not be read."""
        if not isinstance(message, Piece):
            self._broken += 1
            self.counts.add_unread(message, isinstance(message, BrokenCall))
        self._reader.spill.mark_gap()
        self._listener.skip(message)

    def counted(self, items: Iterable[Episode | Table]) -> Iterator[Episode | Table]:
        """The file's episodes, and its tables with each row counted as it is read."""
        for item in items:
            yield replace(item, rows=self._rows(item.rows)) if isinstance(item, Table) else item

    def _rows(self, rows: Iterator[Row]) -> Iterator[Row]:
        for row in rows:
            self.counts.used += 1
            yield row

    def close(self) -> None:
        """Take the file's counts out of the reader's running totals."""
        self._lines, self._records = self._reader.lines - self._lines, self._reader.records - self._records
        self._unread, self._known_unread = self._reader.unread - self._unread, self.counts.unread

    def weigh(self) -> None:
        """Report the counts, once the episodes are joined and it is known which records were of use."""
        records = self._records - self.counts.skipped.total()
        read = max(0, records - self._unread - (self.counts.unread - self._known_unread))
        self._listener.weigh(read, self._broken * max(0, records / self._lines - 1) if self._lines else 0)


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
