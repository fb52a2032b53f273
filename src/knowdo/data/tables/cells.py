"""Reading a cell as text, a number, a flag or a list, however the file's format stores those."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable
from datetime import datetime, time
from typing import Any

from knowdo.data.tables.json_rows import parse
from knowdo.data.tables.rows import MAX_CELL, Row, quote_value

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

_CURRENCY_SIGNS = "$\u20ac\u00a3\u00a5"
_DECORATED_NUMBER = re.compile(
    rf"([-+]?)[{_CURRENCY_SIGNS}]?\s?([-+]?[\d.,][\d.,'\s]*?(?:[eE][-+]?\d+)?)\s?[{_CURRENCY_SIGNS}%]?", re.A
)
_TO_ASCII = str.maketrans("\u2212\u2019\u00a0\u202f\u2009", "-'   ")
_TO_ASCII |= {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF20)}  # Full-width digits and signs.
# Those who write the sign first group thousands with commas, except where a space follows the euro sign.
_GROUPED_MONEY = re.compile(r"(?:[$\u00a3\u00a5]\s?|\u20ac)[-+]?\d+,")
_ACCOUNTING = re.compile(r"\((.+)\)|(.+)-")


def _number_pattern(decimal: str, group: str) -> re.Pattern[str]:
    """A pattern for a number with this decimal mark and this thousands separator.

    Babel's parser would lose what spreadsheets write. It refuses currency signs, percentages, negatives in
    brackets and, in strict mode, another locale's grouping. It also accepts "inf" and "1_0".
    """
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+"
    if group == ",":
        grouped += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # Lakhs and crores.
    return re.compile(rf"[-+]?(?:(?:{grouped}|\d+)(?:[{decimal}]\d+)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?")


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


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


def is_missing(value: Any) -> bool:
    """Whether the cell is blank, or holds one of the usual marks for "no value"."""
    if isinstance(value, dict | list):
        return not value
    return value == "NA" or as_text(value).casefold() in _ABSENT


def text(row: Row, column: str | None, role: str) -> str:
    """The text in a row's column. `role` names the cell in an error message."""
    return checked_text(row, row.get(column), role)


def checked_text(row: Row, value: Any, role: str) -> str:
    """A value as text. Raises InputError if it is a list or an object, too long, or not valid Unicode."""
    if isinstance(value, dict | list):
        raise row.error(f"{role} is {quote_value(value)}, not text. Give it a single value.")
    found = as_text(value)
    if len(found) > MAX_CELL:
        raise row.error(f"{role} is longer than the limit of {MAX_CELL:,} characters. Shorten it.")
    if not found.isascii() and re.search("[\ud800-\udfff]", found):
        raise row.error(f"{role} holds half of a Unicode character. Retype or remove it.")
    return found


def as_flag(value: Any) -> bool | None:
    """A value as yes or no, in any of several languages. None if it is neither."""
    word = as_text(value).casefold().strip("'.")
    whole = _WHOLE.fullmatch(word)
    return _FLAGS.get(whole[1] if whole else word)


def flag(row: Row, column: str, role: str) -> bool:
    """The yes or no in a row's column. Raises InputError if it is neither."""
    value = row.get(column)
    found = as_flag(value)
    if found is None:
        what = "blank" if value is None else quote_value(value)
        unsaved = value is None and row.origin.part.startswith("sheet")
        formula = (
            " If it is a formula, open and save the workbook, so that it has a value." if unsaved else ""
        )
        raise row.error(f"{role} is {what}. Write yes or no (or true or false, 1 or 0).{formula}")
    return found


def parse_nested(value: Any) -> Any:
    """The list or object that a cell holds as JSON or as a Python literal. Any other cell is returned as it
    is.
    """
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


def number_readings(value: Any) -> dict[str, float]:
    """The cell's value under each decimal mark, "." or ",", with which it is a valid number."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return dict.fromkeys(_PATTERNS, float(value)) if abs(value) < 1e300 else {}
    if not isinstance(value, str) or len(value) > 60:
        return {}
    plain = value.strip().translate(_TO_ASCII)
    if negative := _ACCOUNTING.fullmatch(plain):
        plain = f"-{negative[1] or negative[2]}"
    match = _DECORATED_NUMBER.fullmatch(plain)
    written = match[1] + match[2] if match else ""
    found = {
        mark: float(re.sub(rf"[^-+\deE{mark}]", "", written).replace(",", "."))
        for mark, pattern in _PATTERNS.items()
        if pattern.fullmatch(written)
    }
    return {mark: number for mark, number in found.items() if math.isfinite(number)}


def is_ambiguous(value: Any) -> bool:
    """Whether the cell's value depends on the decimal mark, as that of 1,234 does and $1,234 does not."""
    return len(set(number_readings(value).values())) > 1 and not _GROUPED_MONEY.search(value)


def decimal_mark(values: Iterable[Any]) -> str | None:
    """The decimal mark that a column's unambiguous cells use: "" if none shows it, None if they disagree."""
    marks = {next(iter(found)) for found in map(number_readings, values) if len(found) == 1}
    return None if len(marks) > 1 else "".join(marks)


def number(row: Row, value: Any, mark: str | None, role: str) -> float | None:
    """The cell's number, given its column's `decimal_mark`; None if it is not a number."""
    found = number_readings(value)
    if len(set(found.values())) < 2:
        return next(iter(found.values()), None)
    if mark:
        return found[mark]
    # Programs write 1.234 for a fraction everywhere, except that semicolons go with decimal commas.
    if mark == "" and (_GROUPED_MONEY.search(value) or ("." in value and row.origin.separator != ";")):
        return found["."]
    small, large = sorted(found.values(), key=abs)
    raise row.error(
        f"{role} {quote_value(value)} could be {large:.0f} or {small:g}, and the column does not show which. "
        f"Write {large:.0f} or {small:.4f}."
    )
