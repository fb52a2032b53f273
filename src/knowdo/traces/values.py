"""Reading a log's JSON values, which may have any type, within limits."""

import json
import re
from datetime import UTC, datetime
from typing import Any, Self

from knowdo.core.types import Json
from knowdo.data.tables.cells import as_flag, as_text
from knowdo.data.tables.json_rows import deeper

MAX_RECORD = 64_000_000
"""Characters of one line, list item or Inspect sample, with its attachments filled in."""
MAX_DEPTH = 128
MAX_UNPACKED = 50_000_000_000
MAX_RATIO = 500
FREE_UNPACKED = 64_000_000
"""Bytes that may be unpacked before the ratio counts."""
MAX_UNREAD = 10_000
"""Broken lines at the start of a file, after which its format counts as unknown."""
MAX_FIELDS = 50
MAX_FIELD = 200


class Loss(str):
    """The message of a skip that may stand for any number of records."""


class Piece(str):
    """The message of a skip that stands for a share of one record, such as one of its messages."""

    share: float

    def __new__(cls, message: str, share: float) -> Self:
        piece = super().__new__(cls, message)
        piece.share = share
        return piece


_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ESCAPE = re.compile(r"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f]\w\w))", re.I)
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
_YEAR_5138 = 1e11
_OUTCOMES = (
    dict.fromkeys(("c", "correct", "success", "succeeded", "pass", "passed", "resolved", "won"), 1.0)
    | dict.fromkeys(("i", "incorrect", "failure", "fail", "failed", "unresolved", "lost"), 0.0)
    | dict.fromkeys(("p", "partial"), 0.5)
)


def value_at(text: str, at: int) -> tuple[Any, int]:
    """A value and its end, with null for NaN and U+FFFD for half a character. ValueError if it is broken."""
    try:
        value, end = _DECODER.raw_decode(text, at)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if end - at > 2 * MAX_DEPTH and deeper(value, MAX_DEPTH):
        raise ValueError(_TOO_DEEP)
    if _SURROGATE.search(text, at, end):
        value = _DECODER.decode(_ESCAPE.sub(lambda m: "\\ufffd" if m[1] else m[0], text[at:end]))
    return value, end


def parse(text: str) -> Any:
    text = text.strip()
    value, end = value_at(text, 0)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def decoded(value: Any) -> Any:
    """What a string spells out in JSON, even if it was encoded twice; else the value itself."""
    for _ in range(2):
        if not isinstance(value, str) or not value[:20].lstrip().startswith(("{", "[", '"')):
            break
        try:
            value = parse(value)
        except ValueError:
            break
    return value


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def word(value: Any) -> str:
    """A name or an id."""
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    return as_text(value) if isinstance(value, (bool, float)) else ""


def written(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def first(record: Json, *names: str) -> Any:
    """The first of these keys' values that is neither null nor blank."""
    for name in names:
        value = record.get(name)
        if value is not None and value != "":
            return value
    return None


def number(value: Any) -> float | None:
    if not isinstance(value, str | int | float):
        return None
    try:
        found = float(value)
    except (ValueError, OverflowError):
        return None
    return found if abs(found) < 1e100 else None


def outcome(value: Any) -> float | None:
    if not isinstance(value, str) or number(value) is not None:
        return number(value)
    flag = as_flag(value)
    return _OUTCOMES.get(value.strip().casefold()) if flag is None else float(flag)


def moment(value: Any) -> float | None:
    """Seconds since 1970, from an ISO date or from a count of seconds or of their thousandth parts."""
    if value is None or isinstance(value, bool):
        return None
    found = number(value)
    if found is not None:
        scales = (found / scale for scale in (1, 1e3, 1e6, 1e9))
        return next((seconds for seconds in scales if 0 < seconds < _YEAR_5138), None)
    try:
        time = datetime.fromisoformat(word(value).strip().removesuffix(" UTC"))
    except ValueError:
        return None
    seconds = (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    return seconds if 0 < seconds < _YEAR_5138 else None
