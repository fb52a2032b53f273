"""Reading scenario and configuration files."""

import re
import tomllib
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError, one_line
from knowdo.files.text import read_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 32

_HINTS = (
    ("\u00a0", "Replace the non-breaking space with a plain one."),
    ("^```", "Remove the Markdown fence."),
    (r"[\u2018\u2019\u201c\u201d]", 'Use straight quotes (").'),
    (r"=\s*-?\d+,\d+\s*(#|$)", "Write decimals with a point."),
    (r"=\s*[\d.]+\s*%", "Write a share as a number, such as 0.4."),
    (r"=\s*-?\.\d", "Put a digit before the point, as in 0.4."),
    (r"^\s*[^\s\"'=\[#][^\"'=#]*(\s[^\s=]|[^\w\s.=-]|[^\0-\x7f])[^=]*=", "Put the name in double quotes."),
    (r"^\s*[\w-]+\s*:", "Write name = value."),
    (r"=\s*[A-Za-z]", "Put text in double quotes."),
)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES)
    too_deep = InputError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.")
    # A long dotted key takes the parser quadratic time and memory, so it is refused unparsed.
    if re.search(rf"(?m)^[ \t\[]*(?:(?:[\w-]+|\"[^\"\n]*\"|'[^'\n]*')[ \t]*\.[ \t]*){{{MAX_DEPTH}}}", text):
        raise too_deep
    try:
        data = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {one_line(error)}.{_hint(text, str(error))}") from None
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        level = [c for v in level if isinstance(v, dict | list) for c in _children(v)]
    if level:
        raise too_deep
    return data


def _children(value: dict[str, Any] | list[Any]) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value


def _hint(text: str, error: str) -> str:
    if "overwrite" in error:
        return " A name may appear only once."
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place.group(1)) - 1][:200] if place else ""
    return next((f" {hint}" for pattern, hint in _HINTS if re.search(pattern, line)), "")
