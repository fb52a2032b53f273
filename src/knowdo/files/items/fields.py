"""The cells that tasks and premises share: the question and its answer."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from knowdo.core.grading.units import unit_in_any_language
from knowdo.core.items import Expected
from knowdo.files.items.sheets import Notes
from knowdo.files.tables import cells
from knowdo.files.tables.numbers import ambiguous, decimal_mark, number, readings
from knowdo.files.tables.rows import Row

MAX_WORDS = 5
MAX_SPELLING = 60

_FINAL = re.compile(r"(?:^|\s)#### *(\S[^\n]*)\Z")
_CODE = re.compile(r"0\d+")
_WITH_UNIT = re.compile(r"(?P<figure>\W?[-\d][\d.,' ]{0,30}?) ?(?P<unit>(?:[^\W\d]|°)[^\d]{0,24})")
_NO_UNIT = re.compile(
    r"(?i:(?:st|nd|rd|th|k|bn|[ap]\.?m\.?)(?!\w)|hundred|thousand|[mb]illion|trillion)|[A-Z][a-z]|[A-Z]$"
)


def sole_message(value: Any) -> str | None:
    """The text of a conversation that is one user message, however many lists are around it."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict) and value.get("role") == "user" and isinstance(value.get("content"), str):
        return str(value["content"])
    return None


def question(row: Row, column: str) -> str:
    value = row.get(column)
    if isinstance(value, dict | list) and (value := sole_message(value)) is None:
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


def name(row: Row, column: str | None, role: str) -> str:
    """An id or a category, spelt alike whether it was saved as 7, 7.0 or "7"."""
    text = unicodedata.normalize("NFKC", cells.text(row, column, role))
    return "" if cells.absent(text) else re.sub(r"^(\d+)\.0$", r"\1", text)


def answers(
    rows: Sequence[Row], column: str | None, notes: Notes, spelt: bool = True
) -> Callable[[Row], tuple[Expected, ...]]:
    """A reader of the column's answers. Without `spelt`, only numbers count as checkable."""
    mark = decimal_mark(_figure(_single(row.get(column))) for row in rows)

    def read(row: Row) -> tuple[Expected, ...]:
        value = _single(row.get(column))
        if cells.absent(value):
            return ()
        if not isinstance(value, dict | list):
            text = cells.checked_text(row, value, "the answer")
            if final := _FINAL.search(text):
                value = text = final[1]
            value, unit = _figure(value), _unit(value)
            found = (
                None if _CODE.fullmatch(text) else number(row, value, "." if final else mark, "the answer")
            )
            if found is not None:
                if not mark and not final and ambiguous(value):
                    notes.count("{n} answer(s) like 1.234 were read with a decimal point, not as thousands.")
                return (replace(rounded(found), unit=unit),)
            words = text.removesuffix(".").split()
            if spelt and 0 < len(words) <= MAX_WORDS and len(text) <= MAX_SPELLING:
                spelling = " ".join(words)
                return (Expected(spellings=(spelling.lower() if _is_truth(spelling) else spelling,)),)
        notes.count("{n} answer(s) are free text or lists, which code cannot check; they are not used.")
        return ()

    return read


def _figure(value: Any) -> Any:
    """The number of "96 rolls" or "5 km", since a reply may word the unit otherwise or leave it out."""
    match = _WITH_UNIT.fullmatch(value.strip()) if isinstance(value, str) else None
    if match and readings(match["figure"]) and not _NO_UNIT.match(match["unit"]):
        return match["figure"]
    return value


def _unit(value: Any) -> str:
    """The "km" of "5 km". Rolls are no unit."""
    match = _WITH_UNIT.fullmatch(value.strip()) if isinstance(value, str) else None
    return match["unit"] if match and unit_in_any_language(match["unit"]) else ""


def _is_truth(text: str) -> bool:
    return text.lower() in ("true", "false")


def _single(value: Any) -> Any:
    value = cells.nested(value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def rounded(value: float) -> Expected:
    """Either side may have rounded: the file to its last digit, or the reply to two places."""
    value = value if value.is_integer() else float(f"{value:.12g}")
    if value.is_integer():
        return Expected(value + 0.0)
    last_digit = 0.5 * 10.0 ** int(Decimal(repr(value)).as_tuple().exponent)
    return Expected(value, float(f"{min(max(last_digit, 0.005), 0.02 * abs(value)):.3g}"))
