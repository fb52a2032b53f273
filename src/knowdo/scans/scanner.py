"""Scans logs in one pass: episodes go to `episodes`, and decision tables go to `choices`."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from knowdo.core.errors import InputError, one_line
from knowdo.data.tables.rows import Table, column_key
from knowdo.models.gate import Gate
from knowdo.rules.file import RulesFile
from knowdo.scans.choices import columns
from knowdo.scans.choices.analysis import ChoiceAnalysis, analyse_choices
from knowdo.scans.choices.log import ChoiceLogBuilder, ToolChoices
from knowdo.scans.episodes import EpisodeCounter
from knowdo.scans.faults import ScannedEpisode, examine
from knowdo.scans.judge import JudgeResult, Reservoir
from knowdo.scans.metrics import Numbers, Tally, concatenate
from knowdo.scans.rules import RuleCounter
from knowdo.scans.store import ScanRecord, ScanWriter
from knowdo.traces.accounting import RecordCounts, records_json
from knowdo.traces.episodes import GuardChoices
from knowdo.traces.reader import Listener, read_logs
from knowdo.traces.snapshots import SnapshotMode
from knowdo.traces.values import Loss, Piece

_MOST_SKIP_MESSAGES = 1000
_MOST_NOTES = 50
_USUAL_GROUPS = ("model", "context", "file", "traffic")
_MOST_GROUP_VALUES = 12  # distinct values; a column with more is shown only if --by names it


@dataclass(frozen=True)
class ScanRequest:
    """What to scan and how: the logs, and `--column`, `--by`, `--options`, `--gate` and `--rules`."""

    paths: tuple[str, ...]
    columns: Mapping[str, tuple[str, ...]]
    by: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    gate: Gate | None = None
    rules: RulesFile | None = None
    snapshots: SnapshotMode = "note"

    @property
    def groups(self) -> list[str]:
        """The columns by which rates may be broken down: those of `--by`, and the usual ones."""
        return list(dict.fromkeys((*map(column_key, self.by), *_USUAL_GROUPS)))


@dataclass(frozen=True)
class ScanPass:
    """What one pass found, before any judge is asked. Traces and tables each have their own tally."""

    record: ScanRecord
    traces: Tally | None
    tables: Tally | None
    shared: Numbers | None = None
    """For each row of the tables, the unit of the traces that is the same conversation, or -1."""

    def with_rules(self, verdicts: RuleCounter) -> "ScanPass":
        """The pass with the counts of the rules, once any judge has answered for them."""
        rules = verdicts.record(self.record.tools, bool(self.record.only_reads))
        traces = self.traces
        if traces:
            counters = verdicts.counters(len(traces.units))
            counters["rules_unknown"] |= traces.counter("partial") > 0  # the lost part may have been a call
            traces = replace(traces, counters={**traces.counters, **counters})
        return replace(self, record=replace(self.record, rules=rules), traces=traces)

    def tally(self, question: ScanRequest, judged: JudgeResult | None) -> Tally:
        """One tally of the traces, the tables and the judge's grades, with the groups that are
        worth showing.
        """
        parts = []
        for in_table, part in ((False, self.traces), (True, self.tables)):
            if part:
                more = judged.counters[in_table] if judged else {}
                counts = {
                    name: np.bincount([*values.elements()], minlength=len(part.units))
                    for name, values in more.items()
                }
                parts.append(replace(part, counters={**part.counters, **counts}))
        whole, requested = concatenate(parts), set(map(column_key, question.by))
        if self.shared is not None:
            rows = whole.units[-len(self.shared) :]
            rows[self.shared >= 0] = self.shared[self.shared >= 0]
        groups = {
            n: values
            for n, values in whole.groups.items()
            if n in requested or 2 < len(values.names) <= _MOST_GROUP_VALUES + 1
        }
        return replace(whole, groups=groups)


class ReaderEvents:
    """Collects what the log readers report: skipped records, notes and counts."""

    def __init__(self, progress: Callable[[int, int], None]) -> None:
        self.skipped, self.skip_messages, self.notes = 0, list[str](), dict[str, None]()
        self.lost, self.blank = "", 0
        self.records, self.broken = 0.0, 0.0
        self.files: list[RecordCounts] = []
        self.listener = Listener(
            self._skip, self._note, progress, partial(setattr, self, "blank"), self._weigh, self.files.append
        )

    def _weigh(self, read: float, more: float) -> None:
        self.records += read
        self.broken += more

    def _skip(self, message: str) -> None:
        self.skipped += 1
        self.broken += message.share if isinstance(message, Piece) else 1
        if isinstance(message, Loss):
            self.lost = self.lost or str(message)
        if len(self.skip_messages) < _MOST_SKIP_MESSAGES:
            self.skip_messages.append(str(message))

    def _note(self, note: str) -> None:
        self.notes.setdefault(note if len(self.notes) < _MOST_NOTES else "Further notes are left out.")


def scan(
    question: ScanRequest,
    sample: Reservoir | None,
    verdicts: RuleCounter,
    writer: ScanWriter,
    progress: Callable[[int, int], None],
    on_ray: bool = False,
) -> ScanPass:
    """Read the logs, and give `writer` each finding and each episode.

    Plans that code cannot read are offered to `sample`, for a judge, and the checks of the user's rules go to
    `verdicts`. With `on_ray`, episodes are examined on the Ray cluster to which the caller is connected.
    """
    report = writer.report
    events, traces = ReaderEvents(progress), EpisodeCounter(question.groups, question.gate, sample, report)
    listener, errors = events.listener, list[InputError]()
    tool_choices = (
        ToolChoices(question.columns["action"][0], question.groups) if "action" in question.columns else None
    )
    with temporary_file_errors(), tempfile.TemporaryFile() as spill:
        tables = ChoiceLogBuilder(question.columns, question.groups, listener, spill)
        known = columns.role_column_keys(question.columns)
        logs = read_logs(question.paths, question.columns, known, listener, question.snapshots)
        for found in examine(logs, question.rules.rules if question.rules else None, on_ray):
            if isinstance(found, Table):
                verdicts.add_counts(found.verdicts if isinstance(found, GuardChoices) else ())
                errors += add_table(tables, found, question, listener)
                continue
            episode, examined = found
            traces.add(scanned := ScannedEpisode(episode, len(traces)), examined)
            verdicts.add(scanned, examined.checks)
            writer.add_episode(scanned)
            if tool_choices:
                tool_choices.add(episode)
        traces.finish()
        rows, events.files = len(tables), [*map(tables.amended, events.files)]
        if not rows and not traces:
            raise errors[0] if errors else InputError(f"{question.paths[0]} holds no decisions to scan.")
        if tool_choices and tool_choices.places:
            tables.add(tool_choices.table(), {})
        _check_names(question, bool(tables), traces.fields | tables.fields)
        choices, tally, shared = None, None, None
        if tables:
            log = tables.log(question.options, tool_choices.places if tool_choices else ())
            choices, tally = analyse_choices(log, sample, report, listener)
            # Choices that were taken from traces are already counted there.
            from_table = np.arange(len(tables)) < rows
            tally = replace(tally, counters={**tally.counters, "decisions": from_table})
            episodes = len(np.unique(log.episode.codes[from_table]))
            if traces and log.policy.codes.any():
                shared = traces.units_named(log.task.names)[log.task.codes]
    for note in traces.notes():
        listener.note(note)
    trace_tally = traces.tally() if traces else None
    counts = {
        "episodes": len(traces) + (episodes if rows else 0),
        "decisions": rows + (trace_tally.total("decisions") if trace_tally else 0),
        "tool_calls": sum(map(trace_tally.total, ("calls", "named_calls", "unread_calls")))
        if trace_tally
        else 0,
        "skipped": events.skipped,
    }
    return ScanPass(_make_record(question, counts, events, traces, rows, choices), trace_tally, tally, shared)


@contextmanager
def temporary_file_errors() -> Iterator[None]:
    """Turn a failure of a temporary file into an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot use a temporary file: {error.strerror or error}. Free some space, or set TMPDIR."
        ) from None


def add_table(
    tables: ChoiceLogBuilder, table: Table, question: ScanRequest, listener: Listener
) -> Sequence[InputError]:
    """Add a table, and return its error if it cannot be read.

    An unreadable file ends the scan if the user named it, and is skipped if it was only found in a folder.
    """
    try:
        tables.add(table)
    except InputError as error:
        if table.origin.part and "action" not in columns.resolve(table, {}) | _columns_present(
            table, question
        ):
            listener.note(f"Skipped {table.origin}, which has no action column.")
        elif table.origin.file in question.paths or table.origin.file == "standard input":
            raise
        else:
            listener.skip(Loss(error))
        return [error]
    return []


def _columns_present(table: Table, question: ScanRequest) -> dict[str, tuple[str, ...]]:
    return {role: names for role, names in question.columns.items() if column_key(names[0]) in table.columns}


def _check_names(question: ScanRequest, has_choices: bool, fields: set[str]) -> None:
    if "action" in question.columns and not has_choices:
        raise InputError(
            f"No logged call has {question.columns['action'][0]!r}. Write --column action=TOOL.ARGUMENT."
        )
    if question.options and not has_choices:
        raise InputError("--options needs a decision table, or for traces --column action=TOOL.ARGUMENT.")
    for name in question.by:
        if column_key(name) not in {*fields, "file", *question.columns}:
            raise InputError(
                f"The logs have no column {name!r} for --by. They have: "
                f"{one_line(', '.join(sorted({*fields, 'file'})), 200)}."
            )


def _make_record(
    question: ScanRequest,
    counts: dict[str, int],
    events: ReaderEvents,
    traces: EpisodeCounter,
    rows: int,
    choices: ChoiceAnalysis | None,
) -> ScanRecord:
    formats = {**traces.formats, **({"decision table": rows} if rows else {})}
    tools, gate = dict(traces.tools.most_common()), question.gate.digest if question.gate else None
    return ScanRecord(
        question.paths,
        counts,
        formats,
        tuple(events.skip_messages),
        events.lost,
        events.blank,
        tuple(events.notes),
        tools,
        choices,
        gate,
        None,
        events.records + rows + traces.formats["guard trail"],
        events.broken,
        traces.only_reads,
        accounts=records_json(events.files),
        unread_call=next(filter(None, (file.first_unread_call for file in events.files)), ""),
    )
