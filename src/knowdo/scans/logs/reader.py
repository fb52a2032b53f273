"""Reading the user's logs, whatever their formats."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from knowdo.core.errors import InputError, one_line
from knowdo.files.tables.rows import Table, key
from knowdo.scans.logs.formats import LogFile, Skips
from knowdo.scans.logs.limits import Loss, Piece
from knowdo.scans.logs.sources import Source, opened, sources
from knowdo.scans.logs.spill import NO_CONTENT
from knowdo.scans.logs.traces import Traces
from knowdo.scans.logs.trails import is_trail, read_trail
from knowdo.scans.records import Episode, Served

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
            if source.path and is_trail(source.path):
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
