"""Reading training data for a verifier: solutions labelled with their first wrong step or their outcome."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from knowdo.core.errors import InputError
from knowdo.data.files import Data, Source
from knowdo.data.items import sheets
from knowdo.data.items.digests import family_of
from knowdo.data.items.problems import ROLES
from knowdo.data.items.sheets import Notes, Sheet, read_sheets
from knowdo.data.tables import cells
from knowdo.data.tables.rows import Row, quote_value

MAX_STEPS = 200
_ROLES = {
    "question": ROLES["question"],
    "steps": ("solution", "completions", "completion", "response"),
    "first_error": ("first_wrong_step", "error_step"),
    "labels": ("step_labels",),
    "correct": ("is_correct", "final_answer_correct"),
}
_NOISE = re.compile(r"\A(?i:step) \d{1,3}: *|<<[^<>\n]{0,80}>>")


@dataclass(frozen=True)
class Solution:
    """One labelled solution to a problem."""

    steps: tuple[str, ...]
    right: bool
    """Whether its final answer is right."""
    sound: int | None = None
    """How many steps come before the first wrong one. None if only the outcome is labelled."""

    @property
    def stored(self) -> str:
        """The text by which a training run orders and hashes this solution. It must never change."""
        return f"Solution(steps={self.steps!r}, right={self.right!r}, sound={self.sound!r})"


@dataclass(frozen=True)
class SolutionSet:
    """A problem and all its solutions."""

    text: str
    family: str
    solutions: tuple[Solution, ...]
    place: str = ""

    @property
    def stored(self) -> str:
        """The text by whose hash a training run knows this problem. It must never change."""
        solutions = ", ".join(one.stored for one in self.solutions) + "," * (len(self.solutions) == 1)
        return f"Marked(text={self.text!r}, family={self.family!r}, solutions=({solutions}))"


def read_solutions(source: Source) -> Data[tuple[SolutionSet, ...]]:
    """Read the solutions and group them by problem, in an order that does not depend on the file's."""
    notes, found = Notes(), defaultdict[str, list[tuple[str, Solution, Row]]](list)
    for file in read_sheets(source, notes, _ROLES):
        for sheet in [sheet for sheet in file if sheet.names("question")] or file[:1]:
            question = sheet.needed("question")
            for row, solution in _one_per_row(sheet) if sheet.names("steps") else _side_by_side(sheet):
                text = sheets.question_text(row, question)
                found[family_of(text)].append((text, solution, row))
    problems = []
    for family, entries in sorted(found.items()):
        entries.sort(key=lambda one: f"({one[0]!r}, {one[1].stored})")
        text, _, row = entries[0]
        place = f"{row.origin}, {row.origin.unit} {row.number}"
        problems.append(SolutionSet(text, family, tuple(solution for _, solution, _ in entries), place))
    notes.add("The solutions of one problem count as one row, and are trained on or held out together.")
    stored = f"[{', '.join(problem.stored for problem in problems)}]"
    return Data(tuple(problems), hashlib.sha256(stored.encode()).hexdigest(), notes=notes.all())


def _side_by_side(sheet: Sheet) -> Iterator[tuple[Row, Solution]]:
    """The solutions of a table with a column of objects for each model, as in GSM8K's model solutions."""
    for row in sheet.rows:
        objects = [cells.parse_nested(row.get(column)) for column in sheet.columns]
        labelled = [
            one for one in objects if isinstance(one, dict) and {"solution", "is_correct"} <= one.keys()
        ]
        if not labelled:
            sheet.needed("steps")
        for one in labelled:
            if (right := cells.as_flag(one["is_correct"])) is None:
                raise row.error(f"is_correct is {quote_value(one['is_correct'])}. Write true or false.")
            yield row, Solution(_steps(row, one["solution"]), right)


def _one_per_row(sheet: Sheet) -> Iterator[tuple[Row, Solution]]:
    """The solutions of a table with one in each row."""
    column, first, each, end = (sheet.column(role) for role in ("steps", "first_error", "labels", "correct"))
    # A column of 0 and 1 alone could be either a step or an outcome.
    if not (first or each) and any(cells.as_text(row.get("label")) == "-1" for row in sheet.rows):
        first = "label"
    if not (first or each or end):
        raise InputError(
            f"{sheet.origin} has no labels. {sheet.listing()} Name one with --column first_error=NAME "
            "(from 0, or -1 for none), labels=NAME (one for each step) or correct=NAME."
        )
    for row in sheet.rows:
        steps = _steps(row, row.get(column))
        sound = (
            _first_error(row, first, len(steps))
            if first
            else _first_false_label(row, each, len(steps))
            if each
            else None
        )
        right = cells.flag(row, end, sheet.columns[end]) if end else sound == len(steps)
        yield row, Solution(steps, right, sound)


def _steps(row: Row, value: Any) -> tuple[str, ...]:
    value = cells.parse_nested(value)
    parts = [
        cells.checked_text(row, part, "a step") for part in (value if isinstance(value, list) else [value])
    ]
    steps = tuple(_NOISE.sub("", step) for step in (parts if isinstance(value, list) else _lines(parts[0])))
    if not 0 < len(steps) <= MAX_STEPS:
        raise row.error(f"the solution has {len(steps):,} steps, and must have 1 to {MAX_STEPS}.")
    return steps


def _lines(text: str) -> list[str]:
    """The lines that are not blank. None may be dropped, since the labels count them."""
    return [line.strip() for line in text.split("\n") if line.strip()]


def _first_error(row: Row, column: str, steps: int) -> int:
    text = sheets.identifier(row, column, "the first wrong step")
    if text in ("-1", "-1.0"):
        return steps
    if not (text.isdecimal() and len(text) < 9 and int(text) < steps):
        raise row.error(
            f"the first wrong step is {quote_value(text)}, of {steps} steps. "
            "Count from 0, and write -1 for none."
        )
    return int(text)


def _first_false_label(row: Row, column: str, steps: int) -> int:
    value = cells.parse_nested(row.get(column))
    flags = [cells.as_flag(one) for one in value] if isinstance(value, list) else []
    if len(flags) != steps or None in flags:
        raise row.error(f"labels is {quote_value(value)}. List true or false for each of the {steps} steps.")
    return [*flags, False].index(False)
