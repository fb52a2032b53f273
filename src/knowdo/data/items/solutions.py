"""Solutions with their first wrong step or their outcome, from which a verifier learns."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from knowdo.core.errors import InputError
from knowdo.data.files import Data, Source
from knowdo.data.items import sheets as fields
from knowdo.data.items.problems import ROLES
from knowdo.data.items.sheets import Notes, Sheet, family_of, read_sheets
from knowdo.data.tables import cells
from knowdo.data.tables.rows import Row, shown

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
    steps: tuple[str, ...]
    right: bool
    """Its final answer is."""
    sound: int | None = None
    """How many of its steps come before the first wrong one; None if only its end is labelled."""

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
    notes, found = Notes(), defaultdict[str, list[tuple[str, Solution, Row]]](list)
    for file in read_sheets(source, notes, _ROLES):
        for sheet in [sheet for sheet in file if sheet.names("question")] or file[:1]:
            question = sheet.needed("question")
            for row, solution in _listed(sheet) if sheet.names("steps") else _side_by_side(sheet):
                text = fields.question(row, question)
                found[family_of(text)].append((text, solution, row))
    problems = []
    for family, own in sorted(found.items()):
        own.sort(key=lambda one: f"({one[0]!r}, {one[1].stored})")
        text, _, row = own[0]
        place = f"{row.origin}, {row.origin.unit} {row.number}"
        problems.append(SolutionSet(text, family, tuple(solution for _, solution, _ in own), place))
    notes.add("The solutions of one problem count as one row, and are trained on or held out together.")
    stored = f"[{', '.join(problem.stored for problem in problems)}]"
    return Data(tuple(problems), hashlib.sha256(stored.encode()).hexdigest(), notes=notes.all())


def _side_by_side(sheet: Sheet) -> Iterator[tuple[Row, Solution]]:
    """As in GSM8K's model solutions, where each model has a column of objects."""
    for row in sheet.rows:
        objects = [cells.nested(row.get(column)) for column in sheet.columns]
        own = [one for one in objects if isinstance(one, dict) and {"solution", "is_correct"} <= one.keys()]
        if not own:
            sheet.needed("steps")
        for one in own:
            if (right := cells.as_flag(one["is_correct"])) is None:
                raise row.error(f"is_correct is {shown(one['is_correct'])}. Write true or false.")
            yield row, Solution(_steps(row, one["solution"]), right)


def _listed(sheet: Sheet) -> Iterator[tuple[Row, Solution]]:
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
        sound = _first(row, first, len(steps)) if first else _each(row, each, len(steps)) if each else None
        right = cells.flag(row, end, sheet.columns[end]) if end else sound == len(steps)
        yield row, Solution(steps, right, sound)


def _steps(row: Row, value: Any) -> tuple[str, ...]:
    value = cells.nested(value)
    parts = [
        cells.checked_text(row, part, "a step") for part in (value if isinstance(value, list) else [value])
    ]
    steps = tuple(_NOISE.sub("", step) for step in (parts if isinstance(value, list) else _lines(parts[0])))
    if not 0 < len(steps) <= MAX_STEPS:
        raise row.error(f"the solution has {len(steps):,} steps, and must have 1 to {MAX_STEPS}.")
    return steps


def _lines(text: str) -> list[str]:
    """All that are not blank, since the labels count them."""
    return [line.strip() for line in text.split("\n") if line.strip()]


def _first(row: Row, column: str, steps: int) -> int:
    text = fields.name(row, column, "the first wrong step")
    if text in ("-1", "-1.0"):
        return steps
    if not (text.isdecimal() and len(text) < 9 and int(text) < steps):
        raise row.error(
            f"the first wrong step is {shown(text)}, of {steps} steps. Count from 0, and write -1 for none."
        )
    return int(text)


def _each(row: Row, column: str, steps: int) -> int:
    value = cells.nested(row.get(column))
    flags = [cells.as_flag(one) for one in value] if isinstance(value, list) else []
    if len(flags) != steps or None in flags:
        raise row.error(f"labels is {shown(value)}. Give a list of {steps} times true or false, one a step.")
    return [*flags, False].index(False)
