"""Telling one file's format from what it holds, and reading it."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, filterfalse, islice
from operator import attrgetter
from typing import Any, BinaryIO, TextIO

from knowdo.core.errors import InputError
from knowdo.files.tables.delimited import delimited_table
from knowdo.files.tables.documents import values_table
from knowdo.files.tables.encoding import salvaged_text
from knowdo.files.tables.reader import is_archive, lines_above_json, lines_of, text_tables
from knowdo.files.tables.rows import MAX_LINE, Origin, Reading, Table, key
from knowdo.files.tables.workbook import workbook_tables
from knowdo.scans.logs.documents import Documents, Record, line_records, one_to_a_line
from knowdo.scans.logs.evals import eval_members, eval_records
from knowdo.scans.logs.limits import MAX_RECORD, MAX_UNPACKED, MAX_UNREAD
from knowdo.scans.logs.react import is_react, react_episodes
from knowdo.scans.logs.sources import size_of
from knowdo.scans.logs.traces import Traces
from knowdo.scans.logs.window import CHUNK
from knowdo.scans.records import Episode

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

    def _reading(self) -> Reading:
        def note(text: str) -> None:
            self.note(f"{self.name}: {text}")

        return Reading(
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
