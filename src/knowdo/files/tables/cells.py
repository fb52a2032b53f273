"""A cell as text, as a yes or no, or as a list, whichever way its format stores those."""

import ast
import json
import math
import re
import warnings
from datetime import datetime, time
from typing import Any

from knowdo.files.tables.documents import parse
from knowdo.files.tables.rows import MAX_CELL, Row, shown

_YES = ("yes", "y", "true", "t", "1", "ja", "wahr", "oui", "vrai", "si", "sí", "sim", "verdadero", "✓", "✔")
_NO = ("no", "n", "false", "f", "0", "nein", "falsch", "non", "faux", "não", "falso", "✗", "✘")
_FLAGS = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)
_WHOLE = re.compile(r"([01])[.,]0+")
_ABSENT = frozenset(
    {
        "",
        "-",
        "\u2013",
        "\u2014",
        "n/a",
        "#n/a",
        "nan",
        "none",
        "null",
        "\\n",
        "<na>",
        "#value!",
        "#ref!",
        "#div/0!",
        "#name?",
    }
)


def as_text(value: Any) -> str:
    """A single value as a person would have typed it."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e16 else f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, time) and not value.second:
        return value.isoformat("minutes")
    return str(value).replace("\r\n", "\n").replace("\r", "\n").strip()


def absent(value: Any) -> bool:
    """Whether the cell is blank, or holds one of the usual marks for "no value"."""
    if isinstance(value, dict | list):
        return not value
    return value == "NA" or as_text(value).casefold() in _ABSENT


def text(row: Row, column: str | None, role: str) -> str:
    return checked_text(row, row.get(column), role)


def checked_text(row: Row, value: Any, role: str) -> str:
    if isinstance(value, dict | list):
        raise row.error(f"{role} is {shown(value)}, not text. Give it a single value.")
    found = as_text(value)
    if len(found) > MAX_CELL:
        raise row.error(f"{role} is longer than the limit of {MAX_CELL:,} characters. Shorten it.")
    if not found.isascii() and re.search("[\ud800-\udfff]", found):
        raise row.error(f"{role} holds half of a Unicode character. Retype or remove it.")
    return found


def as_flag(value: Any) -> bool | None:
    word = as_text(value).casefold().strip("'.")
    whole = _WHOLE.fullmatch(word)
    return _FLAGS.get(whole[1] if whole else word)


def flag(row: Row, column: str, role: str) -> bool:
    value = row.get(column)
    found = as_flag(value)
    if found is None:
        what = "blank" if value is None else shown(value)
        unsaved = value is None and row.origin.part.startswith("sheet")
        formula = (
            " If it is a formula, open and save the workbook, so that it has a value." if unsaved else ""
        )
        raise row.error(f"{role} is {what}. Write yes or no (or true or false, 1 or 0).{formula}")
    return found


def nested(value: Any) -> Any:
    """The list or object that a cell spells out in JSON, or as Python prints it; else the cell itself."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")) or len(value) > MAX_CELL:
        return value
    try:
        return parse(value)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return parse(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
        return value
