"""Reading a log's JSON values, which may have any type, and the limits on their size."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

import orjson

from knowdo.core.types import Json
from knowdo.data.tables.cells import as_flag, as_text
from knowdo.data.tables.json_rows import is_deeper_than

MAX_RECORD = 64_000_000
"""Characters of one line, list item or Inspect sample, with its attachments filled in."""
MAX_DEPTH = 128
MAX_UNPACKED = 50_000_000_000
MAX_RATIO = 500
"""Of a compressed file's unpacked size to its own."""
FREE_UNPACKED = 64_000_000
"""Bytes that may be unpacked before the ratio counts."""
MAX_UNREAD = 10_000
"""Broken lines at the start of a file, after which its format counts as unknown."""
MAX_FIELDS = 50
"""How many fields of an episode are kept for grouping."""
MAX_FIELD = 200
"""Characters of such a field."""

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_SHAPES = bytes.maketrans(b"-123456789{", b"0000000000[")
_LONG_NUMBER = b"0" * 20  # in `_SHAPES`; it may be an integer of over 64 bits, which orjson would round
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ESCAPE = re.compile(r"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f]\w\w))", re.I)
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
_YEAR_5138 = 1e11
_OUTCOMES = (
    dict.fromkeys(("c", "correct", "success", "succeeded", "pass", "passed", "resolved", "won"), 1.0)
    | dict.fromkeys(("i", "incorrect", "failure", "fail", "failed", "unresolved", "lost"), 0.0)
    | dict.fromkeys(("p", "partial"), 0.5)
)

_JSON_START = re.compile(r'\s*"?(?:\[\s*){0,3}\{\s*\\?"|\s*\[\s*"')
_TOKEN = 6  # characters of an escape or a literal, in whose middle a cut may fall


class Loss(str):
    """The message for skipped input that may have held any number of records."""


class Piece(str):
    """The message for a skipped part of one record, such as a message. `share` is its part of the record."""

    share: float

    def __new__(cls, message: str, share: float) -> Self:
        piece = super().__new__(cls, message)
        piece.share = share
        return piece


def value_at(text: str, at: int) -> tuple[Any, int]:
    """The JSON value that starts at `at`, and where it ends. Raises ValueError if it is broken.

    NaN becomes None, and half of a surrogate pair becomes U+FFFD.
    """
    try:
        value, end = _DECODER.raw_decode(text, at)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if end - at > 2 * MAX_DEPTH and is_deeper_than(value, MAX_DEPTH):
        raise ValueError(_TOO_DEEP)
    if _SURROGATE.search(text, at, end):
        value = _DECODER.decode(_ESCAPE.sub(lambda m: "\\ufffd" if m[1] else m[0], text[at:end]))
    return value, end


def leading_value(text: str) -> tuple[Any, int]:
    """What `value_at` gives for the start of a stripped text, but faster if that is one plain value."""
    try:
        data = text.encode()
        if not text.endswith(",") and _LONG_NUMBER not in (shapes := data.translate(_SHAPES)):
            value = orjson.loads(data)
            if shapes.count(b"[") <= MAX_DEPTH or not is_deeper_than(value, MAX_DEPTH):
                return value, len(text)
    except ValueError:  # The standard decoder takes NaN and lone surrogates, and words the errors.
        pass
    return value_at(text, 0)


def parse_json(text: str) -> Any:
    """The one JSON value in a text, read as `value_at` reads it."""
    text = text.strip()
    value, end = leading_value(text)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def decode_json(value: Any) -> Any:
    """The value that a string holds as JSON, even if it was encoded twice. Any other value is unchanged."""
    for _ in range(2):
        if not isinstance(value, str) or not value[:20].lstrip().startswith(("{", "[", '"')):
            break
        try:
            value = parse_json(value)
        except ValueError:
            break
    return value


def as_list(value: Any) -> list[Any]:
    """The value if it is a list, and otherwise an empty one."""
    return value if isinstance(value, list) else []


def as_name(value: Any) -> str:
    """A string, number or boolean as text, for use as a name or an id. Anything else gives ""."""
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    return as_text(value) if isinstance(value, (bool, float)) else ""


def as_json_text(value: Any) -> str:
    """A string as it is, None as "", and any other value as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return _ENCODER.encode(value)


def first_value(record: Json, *names: str) -> Any:
    """The first of these keys' values that is neither null nor blank."""
    for name in names:
        value = record.get(name)
        if value is not None and value != "":
            return value
    return None


def as_number(value: Any) -> float | None:
    """A finite number, from a number or its text, or else None."""
    if not isinstance(value, str | int | float):
        return None
    try:
        found = float(value)
    except (ValueError, OverflowError):
        return None
    return found if abs(found) < 1e100 else None


def outcome(value: Any) -> float | None:
    """A reward, from a number, a boolean or a word such as "passed", or else None."""
    if not isinstance(value, str) or as_number(value) is not None:
        return as_number(value)
    flag = as_flag(value)
    return _OUTCOMES.get(value.strip().casefold()) if flag is None else float(flag)


def as_timestamp(value: Any) -> float | None:
    """Seconds since 1970, from an ISO date or a count of seconds, milli-, micro- or nanoseconds."""
    if value is None or isinstance(value, bool):
        return None
    found = as_number(value)
    if found is not None:
        scales = (found / scale for scale in (1, 1e3, 1e6, 1e9))
        return next((seconds for seconds in scales if 0 < seconds < _YEAR_5138), None)
    try:
        time = datetime.fromisoformat(as_name(value).strip().removesuffix(" UTC"))
    except ValueError:
        return None
    seconds = (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    return seconds if 0 < seconds < _YEAR_5138 else None


def is_truncated_json(value: Any) -> bool:
    """Whether the value is a JSON text that was cut short."""
    if not isinstance(value, str) or not _JSON_START.match(value):
        return False
    with suppress(orjson.JSONDecodeError):
        orjson.loads(value)
        return False
    try:
        json.loads(value)
    except json.JSONDecodeError as error:
        at_end = error.msg != "Extra data" and len(value.rstrip()) - error.pos <= _TOKEN
        dotted = value.rstrip().endswith(("...", "\u2026")) or "truncated" in value[error.pos :].lower()
        return at_end or dotted or error.msg.startswith("Unterminated")
    except (ValueError, RecursionError):
        pass
    return False
