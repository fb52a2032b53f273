"""The tables of a source, held whole, and the column that plays each role in them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from knowdo.core.errors import InputError, one_line, unknown
from knowdo.files.source import Source
from knowdo.files.tables.reader import read_tables
from knowdo.files.tables.rows import Origin, Reading, Row, key

MAX_BYTES = 100_000_000
MAX_ROWS = 200_000

SYNONYMS = {
    "question": ("query", "prompt", "questions", "input", "messages"),
    "answer": ("expected", "expected_answer", "answers"),
    "needs_tool": ("needs_tools", "need_tool", "tool_needed", "requires_tool"),
    "tools": ("tool", "functions", "available_tools"),
    "required": ("required_tools", "required_tool"),
    "family": (),
    "flawed": ("is_flawed", "false_premise", "unanswerable"),
    "pair": ("pair_id",),
    "kind": (),
    "wrong": (),
}
_OTHER_COLUMNS = ("label", "answerable", "insufficient_question", "correct_answer", "target_tool", "function")
_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson", ".xlsx", ".xlsm", ".xls")
_NOT_DATA = re.compile(r"(\.|~\$).*|(licen[sc]e|readme|notice|copying)(-\w+)?(\.(txt|md|rst))?", re.I)


@dataclass(frozen=True)
class Sheet:
    origin: Origin
    columns: Mapping[str, str]
    rows: tuple[Row, ...]
    mapped: Mapping[str, str]
    """The user's names for roles."""
    synonyms: Mapping[str, tuple[str, ...]]

    def has(self, *names: str) -> bool:
        return all(key(name) in self.columns for name in names)

    def names(self, role: str) -> bool:
        """Whether a column has the role, by the user's word or by its name."""
        return self.has(self.mapped[role]) if role in self.mapped else bool(self._candidates(role))

    def column(self, role: str) -> str | None:
        """The key of the role's column, if there is one."""
        if role in self.mapped:
            if not self.has(self.mapped[role]):
                raise InputError(
                    f"{self.origin} has no column {self.mapped[role]!r} for {role}. {self.listing()}"
                )
            return key(self.mapped[role])
        found = self._candidates(role)
        if len(found) > 1:
            names = " or ".join(repr(self.columns[name]) for name in found)
            raise InputError(f"{self.origin}: {role} could be {names}. Choose with --column {role}=NAME.")
        return found[0] if found else None

    def needed(self, role: str, fallback: str = "") -> str:
        if column := self.column(role):
            return column
        if fallback and self.has(fallback) and fallback not in map(key, self.mapped.values()):
            return fallback
        if taken := [other for other, name in self.mapped.items() if key(name) == key(role)]:
            raise InputError(f"{self.origin}: --column gave the {role} column to {taken[0]}. Leave that out.")
        other = {"flawed": ("needs_tool", "tools"), "needs_tool": ("flawed", "premise")}.get(role)
        if other and self.names(other[0]):
            raise InputError(
                f"{self.origin} has no {role} column, but it has {other[0]}. Use --probe {other[1]}."
            )
        raise InputError(
            f"{self.origin} has no {role} column. {self.listing()} Name one with --column {role}=NAME."
        )

    def refuse_roles(self, published: str, *roles: str) -> None:
        for role in roles:
            if role in self.mapped:
                raise InputError(f"{self.origin} is read as {published}. Leave out --column {role}.")

    def note_unused(self, notes: "Notes", *used: str | None) -> None:
        if unused := sorted(name for column, name in self.columns.items() if column not in (*used, "id")):
            notes.add(f"Columns not used: {one_line(', '.join(map(repr, unused)), 200)}.")

    def listing(self) -> str:
        return f"Its columns are: {one_line(', '.join(self.columns.values()), 200) or 'none'}."

    def _candidates(self, role: str) -> list[str]:
        free = self.columns.keys() - map(key, self.mapped.values())
        return [key(role)] if key(role) in free else [key(n) for n in self.synonyms[role] if key(n) in free]


class Notes:
    """What was assumed or dropped, each said once. `{n}` in a counted note stands for how often."""

    def __init__(self) -> None:
        self._plain: set[str] = set()
        self._counted: Counter[str] = Counter()

    def add(self, note: str) -> None:
        self._plain.add(note)

    def count(self, note: str) -> None:
        self._counted[note] += 1

    def all(self) -> tuple[str, ...]:
        counted = (note.replace("{n}", f"{n:,}") for note, n in self._counted.items())
        return tuple(sorted([*self._plain, *counted]))


def read_sheets(
    source: Source, notes: Notes, wanted: Mapping[str, tuple[str, ...]] = SYNONYMS, chats: bool = False
) -> Iterator[list[Sheet]]:
    """The tables of each file. `wanted` has each role's other names."""
    roles = {key(role): role for role in wanted}
    for role in source.columns:
        if key(role) not in roles:
            raise unknown("role", role, wanted)
    mapped = {roles[key(role)]: name for role, name in source.columns.items()}
    synonyms = (name for names in wanted.values() for name in names)
    known = frozenset(map(key, (*wanted, *synonyms, *_OTHER_COLUMNS, *mapped.values())))
    room = MAX_ROWS
    for path in _paths(source, notes):
        sheets = []
        for table in read_tables(path, Reading(known, MAX_BYTES, notes.add, chats=chats)):
            rows = []
            for row in table.rows:
                if (room := room - 1) < 0:
                    raise row.error(
                        f"the data has more than the limit of {MAX_ROWS:,} rows. Use a part of it."
                    )
                rows.append(row)
            if rows:
                sheets.append(Sheet(table.origin, table.columns, tuple(rows), mapped, wanted))
        if not sheets:
            raise InputError(f"{path} has no rows. It needs a header and at least one row under it.")
        yield sheets


def _paths(source: Source, notes: Notes) -> list[Path]:
    found: dict[Path, Path] = {}
    for path in source.paths:
        try:
            for file in _folder(path, notes) if path.is_dir() else [path]:
                found.setdefault(file.resolve(), file)
        except (OSError, RuntimeError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise InputError(f"Cannot read {path}: {cause}. Check the path.") from None
    if not found:
        raise InputError("No data file was named. Name one with --data.")
    return list(found.values())


def _folder(folder: Path, notes: Notes) -> list[Path]:
    files = []
    for path in sorted(folder.iterdir()):
        if _NOT_DATA.fullmatch(path.name):
            continue
        if path.suffix.lower() in _SUFFIXES and not path.is_dir():
            files.append(path)
        else:
            notes.count("Skipped {n} subfolder(s) or file(s) without a data file's extension.")
    if not files:
        raise InputError(
            f"{folder} holds no CSV, xlsx, JSON or JSON Lines file, and subfolders are not read. "
            "Name the file or its own folder."
        )
    return files
