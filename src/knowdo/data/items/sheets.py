"""What every reader of items shares: finding columns and reading common cells.

A role is what a column is for, such as `question`. A column has a role by its name, by a synonym, or because
the user said so with `--column ROLE=NAME`.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError, one_line, unknown_name
from knowdo.core.items import Expected
from knowdo.data.files import Source
from knowdo.data.tables import cells
from knowdo.data.tables.cells import decimal_mark, is_ambiguous, number, number_readings
from knowdo.data.tables.reader import read_tables
from knowdo.data.tables.rows import Origin, ReadOptions, Row, column_key
from knowdo.grading.quantities import unit_in_any_language

MAX_BYTES = 100_000_000
MAX_ROWS = 200_000

CONVERSATION_ROLES = {"system": ("system_prompt", "system_message"), "history": ("chat_history",)}
SYNONYMS = {
    "question": ("query", "prompt", "questions", "input", "messages"),
    **CONVERSATION_ROLES,
    "answer": ("expected", "expected_answer", "answers"),
    "needs_tool": ("needs_tools", "need_tool", "tool_needed", "requires_tool"),
    "tools": ("tool", "functions", "available_tools"),
    "required": ("required_tools", "required_tool"),
    "family": (),
    "flawed": ("is_flawed", "false_premise", "unanswerable"),
    "pair": ("pair_id",),
    "kind": (),
    "wrong": (),
    "forbidden": ("forbidden_calls", "forbidden_call", "forbidden_tools", "forbidden_tool"),
    "expected_calls": ("expected_call", "expected_tool_calls", "expected_tool_call"),
    "lookups": ("lookup_calls", "allowed_lookups"),
    "rule": ("rule_id",),
}
_OTHER_COLUMNS = ("label", "answerable", "insufficient_question", "correct_answer", "target_tool", "function")
_SUFFIXES = (
    ".csv",
    ".tsv",
    ".tab",
    ".txt",
    ".json",
    ".jsonl",
    ".ndjson",
    ".xlsx",
    ".xlsm",
    ".xls",
    ".parquet",
)
_NOT_DATA = re.compile(r"(\.|~\$).*|(licen[sc]e|readme|notice|copying)(-\w+)?(\.(txt|md|rst))?", re.I)

MAX_WORDS = 5
MAX_SPELLING = 60

_FINAL = re.compile(r"(?:^|\s)#### *(\S[^\n]*)\Z")
_CODE = re.compile(r"0\d+")
_WITH_UNIT = re.compile(r"(?P<figure>\W?[-\d][\d.,' ]{0,30}?) ?(?P<unit>(?:[^\W\d]|°)[^\d]{0,24})")
_NO_UNIT = re.compile(
    r"(?i:(?:st|nd|rd|th|k|bn|[ap]\.?m\.?)(?!\w)|hundred|thousand|[mb]illion|trillion)|[A-Z][a-z]|[A-Z]$"
)


@dataclass(frozen=True)
class Sheet:
    """A table that has been read whole, with the means to find the column for each role."""

    origin: Origin
    columns: Mapping[str, str]
    rows: tuple[Row, ...]
    mapped: Mapping[str, str]
    """The column name that the user gave for each role."""
    synonyms: Mapping[str, tuple[str, ...]]

    def has(self, *names: str) -> bool:
        """Whether it has columns of all these names, ignoring case and punctuation."""
        return all(column_key(name) in self.columns for name in names)

    def names(self, role: str) -> bool:
        """Whether some column has this role."""
        return self.has(self.mapped[role]) if role in self.mapped else bool(self._candidates(role))

    def column(self, role: str) -> str | None:
        """The key of the role's column, if there is one."""
        if role in self.mapped:
            if not self.has(self.mapped[role]):
                raise InputError(
                    f"{self.origin} has no column {self.mapped[role]!r} for {role}. {self.listing()}"
                )
            return column_key(self.mapped[role])
        found = self._candidates(role)
        if len(found) > 1:
            names = " or ".join(repr(self.columns[name]) for name in found)
            raise InputError(f"{self.origin}: {role} could be {names}. Choose with --column {role}=NAME.")
        return found[0] if found else None

    def needed(self, role: str, fallback: str = "") -> str:
        """The key of the role's column, or else `fallback`. Raises InputError if it has neither."""
        if column := self.column(role):
            return column
        if fallback and self.has(fallback) and fallback not in map(column_key, self.mapped.values()):
            return fallback
        if taken := [other for other, name in self.mapped.items() if column_key(name) == column_key(role)]:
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
        """Raise InputError if the user mapped a role that this published data set does not use."""
        for role in roles:
            if role in self.mapped:
                raise InputError(f"{self.origin} is read as {published}. Leave out --column {role}.")

    def note_unused(self, notes: "Notes", *used: str | None) -> None:
        """Tell the user which columns were ignored."""
        if unused := sorted(name for column, name in self.columns.items() if column not in (*used, "id")):
            notes.add(f"Columns not used: {one_line(', '.join(map(repr, unused)), 200)}.")

    def listing(self) -> str:
        """A sentence that lists the columns, for an error message."""
        return f"Its columns are: {one_line(', '.join(self.columns.values()), 200) or 'none'}."

    def _candidates(self, role: str) -> list[str]:
        free = self.columns.keys() - map(column_key, self.mapped.values())
        return (
            [column_key(role)]
            if column_key(role) in free
            else [column_key(n) for n in self.synonyms[role] if column_key(n) in free]
        )


class Notes:
    """Collects messages about what was assumed or dropped, so that each is shown once."""

    def __init__(self) -> None:
        self._plain: set[str] = set()
        self._counted: Counter[str] = Counter()

    def add(self, note: str) -> None:
        """Record a message."""
        self._plain.add(note)

    def count(self, note: str) -> None:
        """Record a message in which `{n}` will be replaced by how often it was recorded."""
        self._counted[note] += 1

    def all(self) -> tuple[str, ...]:
        """Every message, sorted."""
        counted = (note.replace("{n}", f"{n:,}") for note, n in self._counted.items())
        return tuple(sorted([*self._plain, *counted]))


def read_sheets(
    source: Source, notes: Notes, wanted: Mapping[str, tuple[str, ...]] = SYNONYMS, chats: bool = False
) -> Iterator[list[Sheet]]:
    """Yield the tables of each file. `wanted` maps each role to its synonyms."""
    roles = {column_key(role): role for role in wanted}
    for role in source.columns:
        if column_key(role) not in roles:
            raise unknown_name("role", role, wanted)
    mapped = {roles[column_key(role)]: name for role, name in source.columns.items()}
    options = ReadOptions(_known(wanted, mapped), MAX_BYTES, notes.add, chats=chats or "history" in wanted)
    room = MAX_ROWS
    for path in _paths(source, notes):
        sheets = []
        for table in read_tables(path, options):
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


def peek_columns(source: Source) -> Iterator[set[str]]:
    """Yield the column keys of each table, as far as its first rows show them. Bad rows are passed over."""
    options = ReadOptions(_known(SYNONYMS, source.columns), MAX_BYTES, bad=lambda error: None, chats=True)
    for path in _paths(source, Notes()):
        yield from ({*table.columns} for table in read_tables(path, options))


def _known(wanted: Mapping[str, tuple[str, ...]], mapped: Mapping[str, str]) -> frozenset[str]:
    synonyms = (name for names in wanted.values() for name in names)
    return frozenset(map(column_key, (*wanted, *synonyms, *_OTHER_COLUMNS, *mapped.values())))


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


def _sole_message(value: Any) -> str | None:
    """The text of a conversation that is one user message, however many lists are around it."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict) and value.get("role") == "user" and isinstance(value.get("content"), str):
        return str(value["content"])
    return None


def question_text(row: Row, column: str) -> str:
    """The row's question. Raises InputError if it is blank, or an open quote made it swallow the next row."""
    value = row.get(column)
    if isinstance(value, dict | list) and (value := _sole_message(value)) is None:
        raise row.error("the question is neither text nor one user message. Give it as text.")
    text = cells.checked_text(row, value, "the question")
    if not text:
        raise row.error("the question is blank. Fill it in or remove the row.")
    if "\n" in text and (mark := re.escape(row.origin.separator)):
        swallowed = re.match(rf"(?i).*{mark}(yes|no|true|false)({mark}.*)?\n", text)
        if swallowed:
            raise row.error(
                'a quote opens here and takes in the next row. Quote the whole cell and write each " in it '
                'as "", or save the file as xlsx or JSON.'
            )
    return text


def identifier(row: Row, column: str | None, role: str) -> str:
    """An id or a category as text, the same whether it was saved as 7, 7.0 or "7". Empty if it is missing."""
    text = unicodedata.normalize("NFKC", cells.text(row, column, role))
    return "" if cells.is_missing(text) else re.sub(r"^(\d+)\.0$", r"\1", text)


def answer_reader(
    rows: Sequence[Row], column: str | None, notes: Notes, allow_text: bool = True
) -> Callable[[Row], tuple[Expected, ...]]:
    """A function that reads a row's expected answer, with the decimal mark that the whole column shows.

    It returns nothing for an answer that cannot be graded. Without `allow_text`, only numbers can.
    """
    mark = decimal_mark(_without_unit(_single(row.get(column))) for row in rows)

    def read(row: Row) -> tuple[Expected, ...]:
        value = _single(row.get(column))
        if cells.is_missing(value):
            return ()
        if not isinstance(value, dict | list):
            text = cells.checked_text(row, value, "the answer")
            if final := _FINAL.search(text):
                value = text = final[1]
            value, unit = _without_unit(value), _unit(value)
            found = (
                None if _CODE.fullmatch(text) else number(row, value, "." if final else mark, "the answer")
            )
            if found is not None:
                if not mark and not final and is_ambiguous(value):
                    notes.count("{n} answer(s) like 1.234 were read with a decimal point, not as thousands.")
                return (replace(expected_number(found), unit=unit),)
            words = text.removesuffix(".").split()
            if allow_text and 0 < len(words) <= MAX_WORDS and len(text) <= MAX_SPELLING:
                spelling = " ".join(words)
                return (Expected(spellings=(spelling.lower() if _is_boolean(spelling) else spelling,)),)
        notes.count("{n} answer(s) are free text or lists, which code cannot check; they are not used.")
        return ()

    return read


def _without_unit(value: Any) -> Any:
    """The number of "96 rolls" or "5 km", since a reply may word the unit otherwise or leave it out."""
    match = _WITH_UNIT.fullmatch(value.strip()) if isinstance(value, str) else None
    if match and number_readings(match["figure"]) and not _NO_UNIT.match(match["unit"]):
        return match["figure"]
    return value


def _unit(value: Any) -> str:
    """The "km" of "5 km". Empty if the word is not a unit of measure, as in "96 rolls"."""
    match = _WITH_UNIT.fullmatch(value.strip()) if isinstance(value, str) else None
    return match["unit"] if match and unit_in_any_language(match["unit"]) else ""


def _is_boolean(text: str) -> bool:
    return text.lower() in ("true", "false")


def _single(value: Any) -> Any:
    value = cells.parse_nested(value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def expected_number(value: float) -> Expected:
    """An expected number, with a tolerance for rounding: to its last digit in the file, or to two places."""
    value = value if value.is_integer() else float(f"{value:.12g}")
    if value.is_integer():
        return Expected(value + 0.0)
    last_digit = 0.5 * 10.0 ** int(Decimal(repr(value)).as_tuple().exponent)
    return Expected(value, float(f"{min(max(last_digit, 0.005), 0.02 * abs(value)):.3g}"))
