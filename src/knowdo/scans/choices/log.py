"""Logged choices as columns, from a decision table or from one argument of a tool."""

import marshal
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, islice
from typing import IO, Any

import numpy as np

from knowdo.core.errors import InputError, one_line
from knowdo.data.tables import cells
from knowdo.data.tables.rows import Origin, Row, Table, shown
from knowdo.scans.choices import cells as times
from knowdo.scans.choices import columns as roles
from knowdo.scans.choices.cells import Labeller, Values, label
from knowdo.scans.choices.columns import Summaries
from knowdo.scans.metrics import MOST_GROUPS, Ints, Labels, Numbers
from knowdo.stats.intervals import Floats
from knowdo.traces.episodes import Episode, Place, Served
from knowdo.traces.reader import Listener

MAX_ROWS = 20_000_000
_CHUNK = 500  # rows; with many more alive at once, the garbage collector takes longer than the reading
_NUMBERS = ("reward", "propensity", "time")
_LONGEST_RATIONALE = 6000
_MENDS = {
    "reward": "Write a number, yes or no, or leave it blank.",
    "propensity": "Write a probability above 0 and up to 1, or leave it blank.",
    "time": "Write it as YYYY-MM-DD HH:MM:SS, or as a number.",
}


@dataclass(frozen=True)
class Log:
    """One entry a decision, in the order of the files. A number that is missing is NaN."""

    action: Labels
    episode: Labels
    task: Labels
    context: Labels
    offered: Labels
    policy: Labels
    """In a guard's trail, the traffic, and then what else tells its histories apart. Otherwise blank."""
    reward: Floats
    propensity: Floats
    time: Floats
    table: Ints
    groups: Mapping[str, Labels]
    place: Callable[[int], Place]
    rationales: Callable[[], Iterator[str]]
    declared: frozenset[int]
    """Options that the user named."""
    offers: Sequence[frozenset[int]]
    """The options behind each code of `offered`."""

    @cached_property
    def options(self) -> frozenset[int]:
        """All that occur or are named."""
        return self.declared.union(np.unique(self.action.codes).tolist(), *self.offers)


class Gatherer:
    def __init__(
        self, columns: roles.Columns, by: Sequence[str], listener: Listener, spill: IO[bytes]
    ) -> None:
        """Rationales, which may not fit in memory, wait in `spill`."""
        self._columns, self._by, self._listener, self._spill = columns, by, listener, spill
        self._labellers = {role: Labeller(True) for role in ("action", "context")}
        self._labellers |= {role: Labeller(False) for role in ("episode", "task", "options", "policy")}
        self._labellers |= {f"by {name}": Labeller(False, MOST_GROUPS) for name in by}
        self._parts: dict[str, list[Numbers]] = defaultdict(list)
        self._kept: list[Numbers] = []
        self._origins: list[Origin] = []
        self._chunks = self._rows = 0
        self.fields: set[str] = set()

    def __len__(self) -> int:
        return sum(int(kept.sum()) for kept in self._kept)

    def add(self, table: Table, columns: roles.Columns | None = None) -> None:
        """Raises InputError, and keeps nothing of the table, if it cannot be read as a whole."""
        if columns is None:
            columns = {} if isinstance(table, Served) else self._columns
        mark, chunks = self._spill.tell(), self._chunks
        try:
            # A trail and the choices taken from traces are no spreadsheets.
            summaries = Summaries() if columns is self._columns else None
            own, values = self._read(table, columns, summaries)
            kept = self._sound(table.origin, own, values, summaries)
        except InputError:
            self._spill.seek(mark)
            self._chunks = chunks
            raise
        self.fields.update(table.columns)
        own["table"] = np.full(len(kept), len(self._origins), np.int32)
        for name, column in own.items():
            self._parts[name].append(column[kept])
        self._kept.append(kept)
        self._origins.append(table.origin)
        if columns is self._columns:
            self._listener.note(_reading(table, columns))

    def _read(
        self, table: Table, columns: roles.Columns, summaries: Summaries | None
    ) -> tuple[dict[str, Numbers], dict[str, Values]]:
        parts: dict[str, list[Numbers]] = defaultdict(list)
        values = {role: Values(role, table.origin) for role in _NUMBERS}
        while rows := list(islice(table.rows, _CHUNK)):
            # Only JSON brings new columns as it goes.
            if table.origin.separator and (error := roles.lacking(table, columns)):
                raise error
            self._rows += len(rows)
            if self._rows > MAX_ROWS:
                raise rows[-1].error(
                    f"the tables have more than the limit of {MAX_ROWS:,} rows. Scan fewer at a time."
                )
            keys = roles.resolve(table, columns) | {"policy": ("policy",) * isinstance(table, Served)}
            parts["line"].append(np.array([row.number for row in rows]))
            for role, own in values.items():
                chunk = _column(rows, keys.get(role))
                if role == "time" and times.has_clock(chunk):
                    chunk = times.on_days(chunk, _column(rows, ("date",)), self._listener.note)
                own.add(chunk)
            for name, labeller in self._labellers.items():
                group = name.removeprefix("by ")
                if wanted := keys.get(group) or (
                    (group,) if group != name and group in table.columns else ()
                ):
                    parts[name].append(labeller.codes(_column(rows, wanted)))
                else:
                    code = labeller.code(table.origin.file if name == "by file" else "")
                    parts[name].append(np.full(len(rows), code, np.int32))
            if summaries:
                summaries.add(rows, _column(rows, keys.get("action")))
            said = _column(rows, keys.get("rationale"))
            marshal.dump([c[-_LONGEST_RATIONALE:] if isinstance(c, str) else "" for c in said], self._spill)
            self._chunks += 1
        if error := roles.lacking(table, columns):
            raise error
        if not parts:
            raise InputError(f"{table.origin} has no rows. It needs a header and at least one row under it.")
        return {name: np.concatenate(part) for name, part in parts.items()}, values

    def _sound(
        self,
        origin: Origin,
        own: dict[str, Numbers],
        values: Mapping[str, Values],
        summaries: Summaries | None,
    ) -> Numbers:
        """Which rows can be used. Where most cannot, the column is not what it was taken for."""
        lines = own["line"]
        faults = dict.fromkeys(np.flatnonzero(own["action"] == 0).tolist(), "the action is blank.")
        for role, column in values.items():
            own[role] = read = column.read(lines)
            odd = column.odd
            if role == "propensity":
                odd = {at: read[at] for at in np.flatnonzero((read < 1e-12) | (read > 1)).tolist()} | odd
            faults |= {at: f"{role} is {shown(cell)}. {_MENDS[role]}" for at, cell in odd.items()}
        if (nameless := own["episode"] == 0).mean() <= 0.5:
            faults |= dict.fromkeys(np.flatnonzero(nameless).tolist(), "the episode is blank.")
        elif not nameless.all():
            self._listener.note("Most rows have no episode, so that column was not used.")
            own["episode"][:] = 0
        kept = ~summaries.among(own) if summaries else np.ones(len(lines), bool)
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
        kept[list(faults)] = False
        return kept

    def log(self, options: Sequence[str], places: Sequence[Place]) -> Log:
        """`places` are those of the rows of a table that has no file."""
        whole = {name: np.concatenate(self._parts.pop(name)) for name in list(self._parts)}
        actions = self._labellers["action"]
        declared = frozenset(actions.code(label(name)) for name in options) - {0}
        offers = [frozenset(map(actions.code, _listed(cell))) for cell in self._labellers["options"].names]
        labels = {name: Labels(whole[name], own.names) for name, own in self._labellers.items()}

        def place(at: int) -> Place:
            origin, line = self._origins[whole["table"][at]], whole["line"][at]
            where = f"{origin.part}, {origin.unit} {line}".removeprefix(", ")
            return Place(origin.file, where) if origin.file else places[line]

        def rationales() -> Iterator[str]:
            self._spill.seek(0)
            every = (text for _ in range(self._chunks) for text in marshal.load(self._spill))
            return compress(every, np.concatenate(self._kept).tolist())

        if len(self._origins) > 1 and _recurs(whole["episode"], whole["table"]):
            self._listener.note("Rows of several files that have the same episode were read as one episode.")
        return Log(
            labels["action"],
            labels["episode"],
            labels["task"],
            labels["context"],
            labels["options"],
            labels["policy"],
            whole["reward"],
            whole["propensity"],
            times.in_seconds(whole["time"]),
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
    return [" / ".join(own) if any(own) else "" for own in parts]


def _listed(cell: str) -> list[str]:
    found = cells.nested(cell)
    names = found if isinstance(found, list | dict) else re.split(r"[,;|\n]", cell)
    return [text for name in names if (text := label(name))]


def _recurs(episodes: Ints, tables: Ints) -> bool:
    last = np.zeros(episodes.max() + 1, int)
    last[episodes] = tables
    return bool(((last[episodes] != tables) & (episodes > 0)).any())


def _reading(table: Table, columns: roles.Columns) -> str:
    found = roles.resolve(table, columns)
    names = {role: " and ".join(table.columns[key] for key in keys) for role, keys in found.items()}
    read = (
        role if names[role] == role else f"{role} from {names[role]}"
        for role in roles.SYNONYMS
        if role in names
    )
    return f"Columns read: {one_line(', '.join(read))}. To use other columns, give --column ROLE=NAME."


_ORIGIN = Origin("")
_ROLES = ("action", "reward", "episode", "task", "time", "options")


class Chosen:
    def __init__(self, name: str, by: Sequence[str]) -> None:
        """`name` is TOOL.ARGUMENT."""
        self._tool, _, self._argument = name.rpartition(".")
        self._by = tuple(group for group in by if group not in _ROLES)
        self._rows: list[tuple[Any, ...]] = []
        self.places: list[Place] = []

    def add(self, episode: Episode) -> None:
        found = [
            (turn.place, call.arguments[self._argument])
            for turn in episode.turns
            for call in turn.calls
            if call.name == self._tool
            and isinstance(call.arguments, dict)
            and label(call.arguments.get(self._argument))
        ]
        # An outcome is the reward of a choice only if there was no other.
        reward = episode.outcome if len(found) == 1 else None
        fields = {"file": episode.place.file, **episode.fields}
        for place, action in found:
            own = action, reward, str(episode.place), episode.unit, episode.time, self._enum(episode)
            self._rows.append((*own, *(fields.get(group) for group in self._by)))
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
        names = (*_ROLES, *self._by)

        def rows() -> Iterator[Row]:
            for number, values in enumerate(self._rows):
                yield Row(_ORIGIN, number, dict(zip(names, values, strict=True)))

        return Table(_ORIGIN, {name: name for name in names}, rows())
