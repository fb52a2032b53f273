"""One pass over the logs."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from knowdo.core.errors import InputError, one_line
from knowdo.data.tables.rows import Table, key
from knowdo.models.gate import Gate
from knowdo.scans.choices import columns as roles
from knowdo.scans.choices.analysis import ChoiceAnalysis, study
from knowdo.scans.choices.log import Chosen, Gatherer
from knowdo.scans.episodes import Traces, examined
from knowdo.scans.judge import Judged, Reservoir
from knowdo.scans.metrics import Numbers, OnFinding, Tally, joined
from knowdo.scans.store import Ledger
from knowdo.traces.reader import Listener, read_logs
from knowdo.traces.values import Loss, Piece

MOST_LOCATED = 1000
_MOST_NOTES = 50
_USUAL_GROUPS = ("model", "context", "file", "traffic")
_MOST_USUAL = 12  # values; a column with more is shown only if it was asked for


@dataclass(frozen=True)
class Question:
    paths: tuple[str, ...]
    columns: Mapping[str, tuple[str, ...]]
    by: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    gate: Gate | None = None

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys((*map(key, self.by), *_USUAL_GROUPS)))


@dataclass(frozen=True)
class Scanned:
    ledger: Ledger
    traces: Tally | None
    tables: Tally | None
    shared: Numbers | None = None
    """For each row of the tables, the unit of the traces that is the same conversation, or -1."""

    def tally(self, question: Question, judged: Judged | None) -> Tally:
        parts = []
        for in_table, part in ((False, self.traces), (True, self.tables)):
            if part:
                more = judged.counters[in_table] if judged else {}
                counts = {
                    name: np.bincount([*own.elements()], minlength=len(part.units))
                    for name, own in more.items()
                }
                parts.append(replace(part, counters={**part.counters, **counts}))
        whole, asked = joined(parts), set(map(key, question.by))
        if self.shared is not None:
            rows = whole.units[-len(self.shared) :]
            rows[self.shared >= 0] = self.shared[self.shared >= 0]
        groups = {
            n: own for n, own in whole.groups.items() if n in asked or 2 < len(own.names) <= _MOST_USUAL + 1
        }
        return replace(whole, groups=groups)


class _Heard:
    def __init__(self, progress: Callable[[int, int], None]) -> None:
        self.skipped, self.located, self.notes = 0, list[str](), dict[str, None]()
        self.lost, self.blank = "", 0
        self.records, self.broken = 0, 0.0
        self.listener = Listener(
            self._skip, self._note, progress, partial(setattr, self, "blank"), self._weigh
        )

    def _weigh(self, read: int, more: float) -> None:
        self.records += read
        self.broken += more

    def _skip(self, message: str) -> None:
        self.skipped += 1
        self.broken += message.share if isinstance(message, Piece) else 1
        if isinstance(message, Loss):
            self.lost = self.lost or str(message)
        if len(self.located) < MOST_LOCATED:
            self.located.append(str(message))

    def _note(self, note: str) -> None:
        self.notes.setdefault(note if len(self.notes) < _MOST_NOTES else "Further notes are left out.")


def scan(
    question: Question,
    sample: Reservoir | None,
    report: OnFinding,
    progress: Callable[[int, int], None],
    spread: bool = False,
) -> Scanned:
    """If `spread`, episodes are examined on the Ray cluster to which the caller is connected."""
    heard, traces = _Heard(progress), Traces(question.groups, question.gate, sample, report)
    listener, refused = heard.listener, list[InputError]()
    chosen = Chosen(question.columns["action"][0], question.groups) if "action" in question.columns else None
    with _temporary(), tempfile.TemporaryFile() as spill:
        tables = Gatherer(question.columns, question.groups, listener, spill)
        logs = read_logs(question.paths, question.columns, roles.known(question.columns), listener)
        for found in examined(logs, spread):
            if isinstance(found, Table):
                refused += _gather(tables, found, question, listener)
                continue
            traces.add(found)
            if chosen:
                chosen.add(found.episode)
        rows = len(tables)
        if not rows and not traces:
            raise refused[0] if refused else InputError(f"{question.paths[0]} holds no decisions to scan.")
        if chosen and chosen.places:
            tables.add(chosen.table(), {})
        _check_names(question, bool(tables), traces.fields | tables.fields)
        studied, tally, shared = None, None, None
        if tables:
            log = tables.log(question.options, chosen.places if chosen else ())
            studied, tally = study(log, sample, report, listener)
            # Choices that were taken from traces are already counted there.
            own = np.arange(len(tables)) < rows
            tally = replace(tally, counters={**tally.counters, "decisions": own})
            episodes = len(np.unique(log.episode.codes[own]))
            if traces and log.policy.codes.any():
                shared = traces.units_named(log.task.names)[log.task.codes]
    for note in traces.notes():
        listener.note(note)
    traced = traces.tally() if traces else None
    counts = {
        "episodes": len(traces) + (episodes if rows else 0),
        "decisions": rows + (traced.total("decisions") if traced else 0),
        "tool_calls": sum(map(traced.total, ("calls", "named_calls", "unread_calls"))) if traced else 0,
        "skipped": heard.skipped,
    }
    return Scanned(_ledger(question, counts, heard, traces, rows, studied), traced, tally, shared)


@contextmanager
def _temporary() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot use a temporary file: {error.strerror or error}. Free some space, or set TMPDIR."
        ) from None


def _gather(tables: Gatherer, table: Table, question: Question, listener: Listener) -> Sequence[InputError]:
    """A table that cannot be read ends the scan if its file was named, and is skipped if it was found."""
    try:
        tables.add(table)
    except InputError as error:
        if table.origin.part and "action" not in roles.resolve(table, {}) | _named(table, question):
            listener.note(f"Skipped {table.origin}, which has no action column.")
        elif table.origin.file in question.paths or table.origin.file == "standard input":
            raise
        else:
            listener.skip(Loss(error))
        return [error]
    return []


def _named(table: Table, question: Question) -> dict[str, tuple[str, ...]]:
    return {role: names for role, names in question.columns.items() if key(names[0]) in table.columns}


def _check_names(question: Question, has_choices: bool, fields: set[str]) -> None:
    if "action" in question.columns and not has_choices:
        raise InputError(
            f"No logged call has {question.columns['action'][0]!r}. Write --column action=TOOL.ARGUMENT."
        )
    if question.options and not has_choices:
        raise InputError("--options needs a decision table, or for traces --column action=TOOL.ARGUMENT.")
    for name in question.by:
        if key(name) not in {*fields, "file", *question.columns}:
            raise InputError(
                f"The logs have no column {name!r} for --by. They have: "
                f"{one_line(', '.join(sorted({*fields, 'file'})), 200)}."
            )


def _ledger(
    question: Question,
    counts: dict[str, int],
    heard: _Heard,
    traces: Traces,
    rows: int,
    studied: ChoiceAnalysis | None,
) -> Ledger:
    formats = {**traces.formats, **({"decision table": rows} if rows else {})}
    tools, gate = dict(traces.tools.most_common()), question.gate.digest if question.gate else None
    return Ledger(
        question.paths,
        counts,
        formats,
        tuple(heard.located),
        heard.lost,
        heard.blank,
        tuple(heard.notes),
        tools,
        studied,
        gate,
        None,
        heard.records + rows + traces.formats["guard trail"],
        heard.broken,
        traces.only_reads,
    )
