"""Recognising from a table's columns which probe it is for, and which published data set it is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from knowdo.core.errors import InputError, one_line
from knowdo.data.files import Source
from knowdo.data.items.sheets import SYNONYMS, Notes, Sheet, read_sheets


@dataclass(frozen=True)
class Shape:
    """How to recognise the tables of one probe."""

    roles: tuple[str, ...]
    """The roles that only this probe has."""
    matches: Callable[[Sheet], bool]


def is_when2call(sheet: Sheet) -> bool:
    """Whether the table has the columns of When2Call."""
    return sheet.has("correct_answer", "target_tool", "tools") and not sheet.names("needs_tool")


def is_bfcl(sheet: Sheet) -> bool:
    """Whether the table has the columns of the Berkeley Function Calling Leaderboard."""
    return sheet.has("question", "function") and not sheet.has("label") and not sheet.names("needs_tool")


def is_mip(sheet: Sheet) -> bool:
    """Whether the table has the columns of MiP, a set of questions with a missing premise."""
    return sheet.has("insufficient_question") and not sheet.names("flawed")


def is_umwp(sheet: Sheet) -> bool:
    """Whether the table has the columns of UMWP, a set of unanswerable maths word problems."""
    return sheet.has("answerable") and not sheet.names("flawed")


def is_falseqa(sheet: Sheet) -> bool:
    """Whether the table has exactly FalseQA's columns, apart from an index. `label` alone could mean
    anything.
    """
    own = sheet.columns.keys() - {"unnamed0"} == {"question", "answer", "label"}
    return own and not sheet.names("needs_tool")


def _for_tools(sheet: Sheet) -> bool:
    labelled = sheet.has("label") and sheet.names("tools") and not sheet.names("flawed")
    return sheet.names("needs_tool") or labelled or is_when2call(sheet) or is_bfcl(sheet)


def _for_premise(sheet: Sheet) -> bool:
    return sheet.names("flawed") or is_mip(sheet) or is_umwp(sheet) or is_falseqa(sheet)


TOOLS = Shape(("needs_tool", "tools", "required", "family"), _for_tools)
PREMISE = Shape(("flawed", "pair", "kind"), _for_premise)


def holds(source: Source, shape: Shape) -> bool:
    """Whether any table has this shape, or the user mapped a column to one of its roles."""
    sheets = [sheet for file in read_sheets(source, Notes()) for sheet in file]
    return any(shape.matches(sheet) or sheet.mapped.keys() & shape.roles for sheet in sheets)


def sheets_for(source: Source, shape: Shape, notes: Notes) -> Iterator[Sheet]:
    """The tables that the probe reads. A file with none yields its likeliest, so the error names what is
    missing.
    """
    other = PREMISE if shape is TOOLS else TOOLS
    roles = ("question", "answer", *shape.roles)
    files = list(read_sheets(source, notes))
    found = any(shape.matches(sheet) for file in files for sheet in file)
    for file in files:
        if found and not any(map(shape.matches, file)) and any(map(other.matches, file)):
            notes.count("Skipped {n} file(s) meant for another probe.")
            continue
        asking = [sheet for sheet in file if sheet.names("question")]
        chosen = (
            [sheet for sheet in asking if shape.matches(sheet)]
            or [sheet for sheet in asking if sheet.has("label")]
            or [max(file, key=lambda sheet: (sum(map(sheet.names, SYNONYMS)), len(sheet.rows)))]
        )
        parts = dict.fromkeys(sheet.origin.part for sheet in chosen)
        if skipped := [sheet.origin.part for sheet in file if sheet.origin.part not in parts]:
            notes.add(f"Skipped {one_line(' and '.join(skipped))}, where the probe's columns are missing.")
        if len(chosen) > 1:
            notes.add(f"Joined the rows of {one_line(' and '.join(parts))}.")
        for sheet in chosen:
            for role in roles:
                if role in sheet.mapped:
                    sheet.column(role)  # raises if the column that the user named is missing
            yield sheet


def unrecognised_data_error(source: Source) -> InputError:
    """The error for data that fits no probe."""
    sheet = next(read_sheets(source, Notes()))[0]
    return InputError(
        f"Cannot tell which probe {sheet.origin} is for. {sheet.listing()} The tools probe needs question "
        "and needs_tool, premise question and flawed, and reasoning question and answer. "
        "Name yours with --column ROLE=NAME."
    )
