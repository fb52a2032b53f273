"""Collects logged choices into columns, from decision tables or from one argument of a tool."""

import marshal
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, islice
from typing import IO, Any

import numpy as np

from knowdo.core.errors import InputError, one_line
from knowdo.data.tables import cells
from knowdo.data.tables.rows import Origin, Row, Table, quote_value
from knowdo.scans.choices.columns import (
    SYNONYMS,
    Columns,
    LabelColumn,
    NumberColumn,
    has_clock,
    in_seconds,
    join_dates,
    label,
    missing_column_error,
    resolve,
)
from knowdo.scans.choices.totals import TotalRows
from knowdo.scans.metrics import MOST_GROUPS, Categorical, Ints, Numbers
from knowdo.stats.intervals import Floats
from knowdo.traces.accounting import RecordCounts
from knowdo.traces.episodes import Episode, GuardChoices, Place
from knowdo.traces.reader import Listener

MAX_ROWS = 20_000_000
_CHUNK = 500  # rows; with many more alive at once, the garbage collector takes longer than the reading
_NUMBERS = ("reward", "propensity", "time")
_LONGEST_RATIONALE = 6000
_ADVICE = {
    "reward": "Write a number, yes or no, or leave it blank.",
    "propensity": "Write a probability above 0 and up to 1, or leave it blank.",
    "time": "Write it as YYYY-MM-DD HH:MM:SS, or as a number.",
}

_ORIGIN = Origin("")
_ROLES = ("action", "reward", "episode", "task", "time", "options")


@dataclass(frozen=True)
class ChoiceLog:
    """The logged choices as columns, with one entry for each decision in file order.

    A missing number is NaN.
    """

    action: Categorical
    episode: Categorical
    task: Categorical
    context: Categorical
    offered: Categorical
    policy: Categorical
    """In a guard's log, the traffic (such as hold-out) and whatever else separates histories. Otherwise
    blank.
    """
    reward: Floats
    propensity: Floats
    time: Floats
    table: Ints
    """The index of the table that each decision came from."""
    groups: Mapping[str, Categorical]
    place: Callable[[int], Place]
    rationales: Callable[[], Iterator[str]]
    declared: frozenset[int]
    """The options that the user listed with `--options`."""
    offers: Sequence[frozenset[int]]
    """The set of options that each code of `offered` stands for."""

    @cached_property
    def options(self) -> frozenset[int]:
        """Every option that was chosen, offered or listed."""
        return self.declared.union(np.unique(self.action.codes).tolist(), *self.offers)


class ChoiceLogBuilder:
    """Reads decision tables one after another, and joins them into one `Log`."""

    def __init__(self, columns: Columns, by: Sequence[str], listener: Listener, spill: IO[bytes]) -> None:
        """Rationales may not fit in memory, so they are written to the temporary file `spill`."""
        self._columns, self._by, self._listener, self._spill = columns, by, listener, spill
        self._labellers = {role: LabelColumn(True) for role in ("action", "context")}
        self._labellers |= {role: LabelColumn(False) for role in ("episode", "task", "options", "policy")}
        self._labellers |= {f"by {name}": LabelColumn(False, MOST_GROUPS) for name in by}
        self._parts: dict[str, list[Numbers]] = defaultdict(list)
        self._kept: list[Numbers] = []
        self._origins: list[Origin] = []
        self._chunks = self._rows = 0
        self._unread, self._totals = Counter[str](), Counter[str]()
        """By file, the rows that could not be used, and those of totals."""
        self.fields: set[str] = set()

    def __len__(self) -> int:
        return sum(int(kept.sum()) for kept in self._kept)

    def add(self, table: Table, columns: Columns | None = None) -> None:
        """Read a table. If it cannot be read as a whole, raise InputError and keep nothing of it."""
        if columns is None:
            columns = {} if isinstance(table, GuardChoices) else self._columns
        mark, chunks, rows = self._spill.tell(), self._chunks, self._rows
        try:
            # Only a user's own table can have rows of totals: a guard's log and choices from traces cannot.
            totals = TotalRows() if columns is self._columns else None
            data, values = self._read(table, columns, totals)
            kept = self._usable_rows(table.origin, data, values, totals)
        except InputError:
            self._spill.seek(mark)
            self._chunks = chunks
            self._unread[table.origin.file] += self._rows - rows
            raise
        self.fields.update(table.columns)
        data["table"] = np.full(len(kept), len(self._origins), np.int32)
        for name, column in data.items():
            self._parts[name].append(column[kept])
        self._kept.append(kept)
        self._origins.append(table.origin)
        if columns is self._columns:
            self._listener.note(_describe_columns(table, columns))

    def _read(
        self, table: Table, columns: Columns, totals: TotalRows | None
    ) -> tuple[dict[str, Numbers], dict[str, NumberColumn]]:
        parts: dict[str, list[Numbers]] = defaultdict(list)
        values = {role: NumberColumn(role, table.origin) for role in _NUMBERS}
        while rows := list(islice(table.rows, _CHUNK)):
            # Only JSON brings new columns as it goes.
            if table.origin.separator and (error := missing_column_error(table, columns)):
                raise error
            self._rows += len(rows)
            if self._rows > MAX_ROWS:
                raise rows[-1].error(
                    f"the tables have more than the limit of {MAX_ROWS:,} rows. Scan fewer at a time."
                )
            keys = resolve(table, columns) | {"policy": ("policy",) * isinstance(table, GuardChoices)}
            parts["line"].append(np.array([row.number for row in rows]))
            for role, numbers in values.items():
                chunk = _column(rows, keys.get(role))
                if role == "time" and has_clock(chunk):
                    chunk = join_dates(chunk, _column(rows, ("date",)), self._listener.note)
                numbers.add(chunk)
            for name, labeller in self._labellers.items():
                group = name.removeprefix("by ")
                if wanted := keys.get(group) or (
                    (group,) if group != name and group in table.columns else ()
                ):
                    parts[name].append(labeller.codes(_column(rows, wanted)))
                else:
                    code = labeller.code(table.origin.file if name == "by file" else "")
                    parts[name].append(np.full(len(rows), code, np.int32))
            if totals:
                totals.add(rows, _column(rows, keys.get("action")))
            rationales = _column(rows, keys.get("rationale"))
            marshal.dump(
                [c[-_LONGEST_RATIONALE:] if isinstance(c, str) else "" for c in rationales], self._spill
            )
            self._chunks += 1
        if error := missing_column_error(table, columns):
            raise error
        if not parts:
            raise InputError(f"{table.origin} has no rows. It needs a header and at least one row under it.")
        return {name: np.concatenate(part) for name, part in parts.items()}, values

    def _usable_rows(
        self,
        origin: Origin,
        data: dict[str, Numbers],
        values: Mapping[str, NumberColumn],
        totals: TotalRows | None,
    ) -> Numbers:
        """A mask of the rows that can be used.

        If most cannot, a column was misidentified, which is an error.
        """
        lines = data["line"]
        faults = dict.fromkeys(np.flatnonzero(data["action"] == 0).tolist(), "the action is blank.")
        for role, column in values.items():
            data[role] = read = column.read(lines)
            odd = column.odd
            if role == "propensity":
                odd = {at: read[at] for at in np.flatnonzero((read < 1e-12) | (read > 1)).tolist()} | odd
            faults |= {at: f"{role} is {quote_value(cell)}. {_ADVICE[role]}" for at, cell in odd.items()}
        if (nameless := data["episode"] == 0).mean() <= 0.5:
            faults |= dict.fromkeys(np.flatnonzero(nameless).tolist(), "the episode is blank.")
        elif not nameless.all():
            self._listener.note("Most rows have no episode, so that column was not used.")
            data["episode"][:] = 0
        kept = ~totals.mask(data) if totals else np.ones(len(lines), bool)
        if not kept.all():
            self._listener.note(
                f"{origin}: left out {int((~kept).sum()):,} row(s) of totals or averages, "
                f"as in {origin.unit} {lines[kept.argmin()]}."
            )
            faults = {at: fault for at, fault in faults.items() if kept[at]}
        if len(faults) > len(lines) / 2:
            first = min(faults)
            most = (
                f"{len(faults):,} of {len(lines):,} rows cannot be read. If this is the wrong column, "
                "choose another with --column ROLE=NAME."
            )
            raise origin.error(int(lines[first]), f"{faults[first]} {most}")
        for at in sorted(faults):
            self._listener.skip(str(origin.error(int(lines[at]), faults[at])))
        self._totals[origin.file] += int((~kept).sum())
        self._unread[origin.file] += len(faults)
        kept[list(faults)] = False
        return kept

    def amended(self, records: RecordCounts) -> RecordCounts:
        """A file's counts, in which the rows that were read but left out no longer count as used."""
        unread, totals = self._unread[records.file], self._totals[records.file]
        skipped = records.skipped + Counter({"row of totals": totals})
        used = max(0, records.used - unread - totals)
        return replace(records, used=used, skipped=skipped, unread=records.unread + unread)

    def log(self, options: Sequence[str], places: Sequence[Place]) -> ChoiceLog:
        """All the tables as one log. `places` locates the rows of a table that was made from traces."""
        whole = {name: np.concatenate(self._parts.pop(name)) for name in list(self._parts)}
        actions = self._labellers["action"]
        declared = frozenset(actions.code(label(name)) for name in options) - {0}
        offers = [
            frozenset(map(actions.code, _split_options(cell))) for cell in self._labellers["options"].names
        ]
        labels = {
            name: Categorical(whole[name], labeller.names) for name, labeller in self._labellers.items()
        }

        def place(at: int) -> Place:
            origin, line = self._origins[whole["table"][at]], whole["line"][at]
            where = f"{origin.part}, {origin.unit} {line}".removeprefix(", ")
            return Place(origin.file, where) if origin.file else places[line]

        def rationales() -> Iterator[str]:
            self._spill.seek(0)
            every = (text for _ in range(self._chunks) for text in marshal.load(self._spill))
            return compress(every, np.concatenate(self._kept).tolist())

        if len(self._origins) > 1 and _spans_tables(whole["episode"], whole["table"]):
            self._listener.note("Rows of several files that have the same episode were read as one episode.")
        return ChoiceLog(
            labels["action"],
            labels["episode"],
            labels["task"],
            labels["context"],
            labels["options"],
            labels["policy"],
            whole["reward"],
            whole["propensity"],
            in_seconds(whole["time"]),
            whole["table"],
            {name: labels[f"by {name}"] for name in self._by},
            place,
            rationales,
            declared,
            offers,
        )


def _column(rows: Sequence[Row], keys: Sequence[str] | None) -> list[Any]:
    if not keys:
        return [None] * len(rows)
    columns = [[row.cells.get(key) for row in rows] for key in keys]
    if len(keys) == 1:
        return columns[0]
    # A part's own slashes are doubled, so that no two keys read alike.
    parts = zip(*([label(cell).replace("/", "//") for cell in column] for column in columns), strict=True)
    return [" / ".join(labels) if any(labels) else "" for labels in parts]


def _split_options(cell: str) -> list[str]:
    found = cells.parse_nested(cell)
    names = found if isinstance(found, list | dict) else re.split(r"[,;|\n]", cell)
    return [text for name in names if (text := label(name))]


def _spans_tables(episodes: Ints, tables: Ints) -> bool:
    last = np.zeros(episodes.max() + 1, int)
    last[episodes] = tables
    return bool(((last[episodes] != tables) & (episodes > 0)).any())


def _describe_columns(table: Table, columns: Columns) -> str:
    found = resolve(table, columns)
    names = {role: " and ".join(table.columns[key] for key in keys) for role, keys in found.items()}
    read = (
        role if names[role] == role else f"{role} from {names[role]}" for role in SYNONYMS if role in names
    )
    return f"Columns read: {one_line(', '.join(read))}. To use other columns, give --column ROLE=NAME."


class ToolChoices:
    """Collects one argument of one tool from episodes, as the rows of a decision table."""

    def __init__(self, name: str, by: Sequence[str]) -> None:
        """`name` is TOOL.ARGUMENT."""
        self._tool, _, self._argument = name.rpartition(".")
        self._by = tuple(group for group in by if group not in _ROLES)
        self._rows: list[tuple[Any, ...]] = []
        self.places: list[Place] = []

    def add(self, episode: Episode) -> None:
        """Add a row for each call in the episode that passes the argument."""
        found = [
            (turn.place, call.arguments[self._argument])
            for turn in episode.turns
            for call in turn.calls
            if call.name == self._tool
            and isinstance(call.arguments, dict)
            and label(call.arguments.get(self._argument))
        ]
        # An episode's outcome is a choice's reward only if the episode made no other choice.
        reward = episode.outcome if len(found) == 1 else None
        fields = {"file": episode.place.file, **episode.fields}
        for place, action in found:
            row = action, reward, str(episode.place), episode.unit, episode.time, self._enum(episode)
            self._rows.append((*row, *(fields.get(group) for group in self._by)))
            self.places.append(place)

    def _enum(self, episode: Episode) -> Any:
        for tool in episode.tools:
            if tool["function"]["name"] == self._tool:
                found: Any = tool["function"]
                for part in ("parameters", "properties", self._argument, "enum"):
                    found = found.get(part) if isinstance(found, dict) else None
                return found if isinstance(found, list) else None
        return None

    def table(self) -> Table:
        """The rows collected so far."""
        names = (*_ROLES, *self._by)

        def rows() -> Iterator[Row]:
            for number, values in enumerate(self._rows):
                yield Row(_ORIGIN, number, dict(zip(names, values, strict=True)))

        return Table(_ORIGIN, {name: name for name in names}, rows())
