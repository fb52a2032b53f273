"""Reading a user's logs, whatever their formats."""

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
from knowdo.data.tables.delimited import delimited_table
from knowdo.data.tables.json_rows import values_table
from knowdo.data.tables.reader import is_archive, lines_above_json, lines_of, salvaged_text, text_tables
from knowdo.data.tables.rows import MAX_LINE, Origin, ReadOptions, Table, key
from knowdo.data.tables.workbook import workbook_tables
from knowdo.traces.episodes import Episode, Served
from knowdo.traces.files import Source, opened, size_of, sources
from knowdo.traces.guard_log import is_guard_log, read_trail
from knowdo.traces.inspect_logs import eval_members, eval_records
from knowdo.traces.json_stream import CHUNK, Documents, Record, line_records, one_to_a_line
from knowdo.traces.react import is_react, react_episodes
from knowdo.traces.records import Traces
from knowdo.traces.spill import NO_CONTENT
from knowdo.traces.values import MAX_RECORD, MAX_UNPACKED, MAX_UNREAD, Loss, Piece

_SNIFFED = 100
"""Records in which a trace is looked for, before rows with known columns count as a table."""
_TICK = 1 << 20
_UNKNOWN = (
    "is in an unknown format: it holds no trace, no ReAct text and no table with a known column. "
    "If it is a table, name its columns with --column."
)


@dataclass
class Skips:
    """Held back until the format is known: a file of another kind is one fault, not one for each line."""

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
        held, self.held = self.held or [], None
        for message in held:
            self.tell(message)

    def refusal(self, what: str = _UNKNOWN) -> InputError:
        cause = f" First fault: {self.held[0].removeprefix(self.name + ', ')}" if self.held else ""
        return InputError(f"{self.name} {what}{cause}")


@dataclass(frozen=True)
class LogFile:
    name: str
    known: frozenset[str]
    traces: Traces
    skip: Skips
    note: Callable[[str], None]
    advance: Callable[[float], None]
    """Told what share of the file is read."""

    def read(self, file: BinaryIO) -> Iterator[Episode | Table]:
        size = size_of(file)
        if is_archive(file, self.name):
            yield from self._archive(file, size)
        else:
            with salvaged_text(file, self._reading().note) as text:
                yield from self._text(text, size, lambda: self.advance(file.tell() / size))
        if self.skip.held is not None:
            raise self.skip.refusal()

    def _reading(self) -> ReadOptions:
        def note(text: str) -> None:
            self.note(f"{self.name}: {text}")

        return ReadOptions(
            self.known, MAX_UNPACKED, note, lambda error: self.skip(str(error)), salvage=True, totals=True
        )

    def _archive(self, file: BinaryIO, size: int) -> Iterator[Episode | Table]:
        entries = eval_members(file, self.name)
        if entries is None:
            yield from self._tables(workbook_tables(file, self.name, self._reading()))
            return
        for record in eval_records(file, entries, self.name, self.skip):
            self.skip.release()
            self.advance(file.tell() / size)
            yield from self.traces.read(record, self.name, self.skip)
        if self.skip.held is not None:
            raise self.skip.refusal("is an Inspect log without readable samples.")

    def _text(self, text: TextIO, size: int, tick: Callable[[], None]) -> Iterator[Episode | Table]:
        opening = text.read(CHUNK)
        if len(opening) < CHUNK and not opening.strip(" \t\n\ufeff") and not self.skip.held:
            raise InputError(f"{self.name} is empty.")
        reading = self._reading()
        above = lines_above_json(text, self.name)
        if one_to_a_line(text):
            lines = _ticking(lines_of(text, self.name, MAX_RECORD, reading), tick)
            yield from self._json(line_records(_blanked(lines, above), self.name, self.skip), text, size)
        elif above is not None:
            comments = ["\n" for _ in range(above) if text.readline()]
            chunks = _ticking(chain(comments, iter(lambda: text.read(CHUNK), "")), tick)
            documents = Documents(chunks, self.name, lambda head: bool(self.traces.kind(head)), self.skip)
            yield from self._json(documents.records(), text, size)
        elif is_react(opening) and self._known_columns(opening) < 2:
            lines = _ticking(lines_of(text, self.name, MAX_LINE, reading), tick)
            for episode in react_episodes(lines, self.name, self.note):
                self.skip.release()
                self.traces.lines += len(episode.turns)
                self.traces.records += len(episode.turns)
                yield episode
        elif self._known_columns(opening):
            lines = _ticking(lines_of(text, self.name, MAX_LINE, reading), tick)
            yield from self._tables(filter(None, [delimited_table(lines, self.name, reading)]))

    def _known_columns(self, opening: str) -> int:
        quiet = replace(self._reading(), note=lambda _: None, bad=lambda _: None)
        table = delimited_table(lines_of(io.StringIO(opening), self.name, MAX_LINE, quiet), self.name, quiet)
        return len(self.known.intersection(table.columns)) if table else 0

    def _json(self, records: Iterator[Record], text: TextIO, size: int) -> Iterator[Episode | Table]:
        head: list[Record] = []
        before = list(self.skip.held or ())
        for record in islice(records, _SNIFFED):
            head.append(record)
            if self.traces.holds(record):
                self.skip.release()
                for each in chain(head, records):
                    yield from self.traces.read(each, self.name, self.skip)
                return
        if any(self._is_row(record.value) for record in head) and (len(head) > 1 or self.skip.held):
            items = head[0].item and head[0].line == head[-1].line
            whole = filterfalse(attrgetter("remnant"), chain(head, records))
            rows = map(attrgetter("item" if items else "line", "value"), whole)
            origin = Origin(self.name, "item" if items else "line")
            yield from self._tables(values_table(rows, origin, self._reading()))
        elif head:
            # Tables in JSON have other shapes too: by column, by id, or as lists under a header.
            self.skip.held = before
            yield from self._tables(text_tables(text, self.name, size, self._reading()))
        else:
            raise self.skip.refusal("holds no JSON record that can be read.")

    def _is_row(self, value: Any) -> bool:
        return isinstance(value, dict) and any(key(name) in self.known for name in value)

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


def _blanked(lines: Iterator[str], above: int | None) -> Iterator[str]:
    return chain(("\n" for _ in islice(lines, above)), lines) if above else lines


def _ticking(texts: Iterable[str], tick: Callable[[], None]) -> Iterator[str]:
    due = _TICK
    for text in texts:
        if (due := due - len(text)) < 0:
            due = _TICK
            tick()
        yield text


_STRAY = 0.01
"""An unreadable file with no more than this share of the bytes counts as one broken record."""
_CAPTURE = (
    "Turn capture on: set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT or TRACELOOP_TRACE_CONTENT, "
    "unset OPENINFERENCE_HIDE_OUTPUTS, or export Langfuse's io fields."
)


@dataclass(frozen=True)
class Listener:
    skip: Callable[[str], None]
    """Told of each broken line, record or row, in one line that begins with its place."""
    note: Callable[[str], None]
    """Told of what was assumed or left out, perhaps more than once."""
    progress: Callable[[int, int], None]
    """Told the bytes done and the bytes in all, which are 0 if unknown."""
    blank: Callable[[int], None] = field(default=lambda _: None)
    """Told how many model calls had no content."""
    weigh: Callable[[int, float], None] = field(default=lambda read, more: None)
    """Told after a file how many records of traces it gave, and how many more its broken lines stand for."""


def read_logs(
    paths: Sequence[str], columns: Mapping[str, Sequence[str]], known: frozenset[str], listener: Listener
) -> Iterator[Episode | Table]:
    """Read a table's rows before asking for the next item. Episodes of spans come after all the files.

    `columns` has the user's names for each role, and `known` the keys by which a table is told.
    """
    found = sources(paths, listener.skip)
    known |= {key(name) for name in columns.get("action", ())}
    read = False
    faults: list[str] = []
    try:
        with closing(Traces(columns, listener.note)) as traces:
            for item in _items(found, known, traces, listener, faults):
                if isinstance(item, Served) or (isinstance(item, Episode) and item.lone):
                    if columns:
                        listener.note("--column does not apply to a guard's trail, whose roles are fixed.")
                elif isinstance(item, Episode) and columns:
                    _note_gaps(item, columns, listener.note)
                read = True
                yield item
    except sqlite3.OperationalError as error:
        raise InputError(
            f"Cannot keep spans in a temporary file: {error}. Set TMPDIR to a roomier disk."
        ) from None
    if not read:
        raise _nothing(paths, traces.counts, faults)
    listener.blank(traces.counts[NO_CONTENT])
    for what, count in traces.counts.items():
        if count:
            listener.note(f"{what}: {count:,}." + (f" {_CAPTURE}" if what == NO_CONTENT else ""))


class _Account:
    """Of one file. A broken line is taken to have held as many records as the others do."""

    def __init__(self, traces: Traces, listener: Listener) -> None:
        self._traces, self._listener = traces, listener
        self._lines, self._records, self._broken = traces.lines, traces.records, 0

    def skip(self, message: str) -> None:
        self._broken += not isinstance(message, Piece)
        self._traces.gap()
        self._listener.skip(message)

    def close(self) -> None:
        lines, records = self._traces.lines - self._lines, self._traces.records - self._records
        self._listener.weigh(records, self._broken * (records / lines - 1) if lines else 0)


def _items(
    found: list[Source], known: frozenset[str], traces: Traces, listener: Listener, faults: list[str]
) -> Iterator[Episode | Table]:
    total = 0 if any(source.size is None for source in found) else sum(source.size or 0 for source in found)
    done = 0
    for source in found:
        size = source.size or 0

        def advance(share: float, done: int = done, size: int = size) -> None:
            listener.progress(done + int(share * size), total)

        account = _Account(traces, listener)
        skip = Skips(source.name, account.skip)
        try:
            if source.path and is_guard_log(source.path):
                yield from read_trail(source.path, source.name, listener.note, advance)
            else:
                with opened(source, skip) as file:
                    yield from LogFile(source.name, known, traces, skip, listener.note, advance).read(file)
        except InputError as error:
            if source.named:
                raise
            faults[:] = faults or [str(error)]
            listener.skip((Loss if size > _STRAY * total else str)(error))
        account.close()
        done += size
        listener.progress(done, total)
    yield from traces.rest()


def _note_gaps(episode: Episode, columns: Mapping[str, Sequence[str]], note: Callable[[str], None]) -> None:
    held = {"reward": episode.outcome, "time": episode.time, "task": episode.task or None}
    for role, value in (held | {"model": episode.fields.get("model")}).items():
        if value is None and columns.get(role):
            note(f"Some episodes have no {role} under {', '.join(columns[role])}.")


def _nothing(paths: Sequence[str], counts: Counter[str], faults: list[str]) -> InputError:
    names = one_line(", ".join("standard input" if path == "-" else path for path in paths), 200)
    if counts[NO_CONTENT]:
        return InputError(f"{names}: no content was recorded in the spans of model calls. {_CAPTURE}")
    if faults:
        return InputError(f"{names}: nothing could be read. {faults[0]}")
    return InputError(f"{names}: no reply of a model was found, so there is no decision to scan.")
