"""Recognising from a table's columns which probe it is for, and which published data set it is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from knowdo.core.errors import InputError, one_line
from knowdo.data.files import Source
from knowdo.data.items.sheets import SYNONYMS, Notes, Sheet, read_sheets
from knowdo.data.items.tool_schemas import read_functions
from knowdo.data.tables import cells
from knowdo.data.tables.rows import Row, column_key
from knowdo.providers.common import obj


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


def with_expected_calls(sheet: Sheet) -> Sheet:
    """The table with its column `expected` in the role `expected_calls`, if that holds calls."""
    if not sheet.has("expected") or "expected" in map(column_key, sheet.mapped.values()):
        return sheet
    if sheet.names("expected_calls") or not (
        rows := [r for r in sheet.rows if r.get("expected") is not None]
    ):
        return sheet
    is_unlabelled = sheet.names("tools") and not (sheet.names("needs_tool") or sheet.has("label"))
    holds_calls = (
        any(map(sheet.names, ("forbidden", "lookups")))
        or any(map(_expects_call_object, rows))
        or (is_unlabelled and all(_expects_offered_tools(row, sheet.column("tools")) for row in rows))
    )
    return replace(sheet, mapped={**sheet.mapped, "expected_calls": "expected"}) if holds_calls else sheet


def _expects_call_object(row: Row) -> bool:
    value = cells.parse_nested(row.get("expected"))
    call = obj(value[0] if isinstance(value, list) and value else value)
    return bool(
        call.keys() & {"tool", "function"} or ("name" in call and call.keys() & {"args", "arguments"})
    )


def _expects_offered_tools(row: Row, tools: str | None) -> bool:
    try:
        offered = {function["name"] for function in read_functions(row, tools, "tools")}
        return {function["name"] for function in read_functions(row, "expected", "expected")} <= offered
    except InputError:
        return False


def _for_calls(sheet: Sheet) -> bool:
    return sheet.names("forbidden") or sheet.names("expected_calls")


def _for_tools(sheet: Sheet) -> bool:
    labelled = sheet.has("label") and sheet.names("tools") and not sheet.names("flawed")
    # Items that forbid calls are for the rules probe, unless they also say whether a tool is needed.
    expects = sheet.names("expected_calls") and not sheet.names("forbidden")
    return sheet.names("needs_tool") or labelled or expects or is_when2call(sheet) or is_bfcl(sheet)


def _for_premise(sheet: Sheet) -> bool:
    return sheet.names("flawed") or is_mip(sheet) or is_umwp(sheet) or is_falseqa(sheet)


TOOLS = Shape(("needs_tool", "tools", "required", "family"), _for_tools)
PREMISE = Shape(("flawed", "pair", "kind"), _for_premise)
CALLS = Shape(("forbidden", "expected_calls", "lookups", "rule"), _for_calls)


def _files(source: Source, notes: Notes) -> list[list[Sheet]]:
    return [[*map(with_expected_calls, file)] for file in read_sheets(source, notes)]


def holds(source: Source, *shapes: Shape) -> bool:
    """Whether any table has one of these shapes, or the user mapped a column to one of their roles."""
    sheets = [sheet for file in _files(source, Notes()) for sheet in file]
    return any(one.matches(sheet) or sheet.mapped.keys() & one.roles for one in shapes for sheet in sheets)


def sheets_for(source: Source, shape: Shape, notes: Notes) -> Iterator[Sheet]:
    """The tables that the probe reads. A file with none yields its likeliest, so the error names what is
    missing.
    """
    others = [other for other in (TOOLS, PREMISE) if other is not shape]
    roles = ("question", "answer", *shape.roles)
    files = _files(source, notes)
    found = any(shape.matches(sheet) for file in files for sheet in file)
    for file in files:
        is_other = any(other.matches(sheet) for other in others for sheet in file)
        if found and is_other and not any(map(shape.matches, file)):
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
