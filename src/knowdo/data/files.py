"""Reading a user's small text and TOML files, and the two types that every reader of data shares."""

import io
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Generic, TypeVar

from knowdo.core.errors import InputError, one_line
from knowdo.data import permissions
from knowdo.data.encoding import detect_encoding

MAX_BYTES = 1_000_000
MAX_DEPTH = 32

_HINTS = (
    (r"[\u2018\u2019\u201c\u201d]", 'Use straight quotes (").'),
    (r"=\s*-?\d+,\d+\s*(#|$)", "Write decimals with a point."),
    (r"=\s*[\d.]+\s*%", "Write a share as a number, such as 0.4."),
    (r"=\s*-?\.\d", "Put a digit before the point, as in 0.4."),
    (r"^\s*[^\s\"'=\[#][^\"'=#]*(\s[^\s=]|[^\w\s.=-]|[^\0-\x7f])[^=]*=", "Put the name in double quotes."),
    (r"^\s*[\w-]+\s*:", "Write name = value."),
    (r"=\s*[A-Za-z]", "Put text in double quotes."),
)
# Strings and comments are matched so that they are left alone. One that is never closed runs to the end.
_PASTED = re.compile(
    r"""(?P<kept>"{3}(?:[^"\\]|\\.?|"{1,2}(?!"))*+"{0,5}|'{3}(?:[^']|'{1,2}(?!'))*+'{0,5}"""
    r"""|"(?:[^"\\\n]|\\[^\n])*+"?|'[^'\n]*+'?|#[^\n]*+)"""
    r"|^[^\S\n]*+(?:`{3,}+|~{3,}+)[\w. \u00a0]*+$"
    r"|[\u00a0\u2007\u202f]",
    re.MULTILINE | re.DOTALL,
)
_NUMBER = re.compile(r"[-+]?(?:\d{1,30}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Source:
    """The files that the user named with `--data`, and the columns named with `--column`."""

    paths: tuple[Path, ...]
    """Files, or folders of them."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The column that holds each role, where it is not named after the role."""
    rules: Path | None = None
    """The file named with `--rules`, by which logs become cases."""
    has_judge: bool = False
    """There is a judge model, so rules that need one can be checked."""


@dataclass(frozen=True)
class Data(Generic[T]):
    """What a reader returns: the content, its digest, and notes for the user."""

    content: T
    digest: str
    """A hash of the content, not of the bytes, so saving the file another way keeps a run resumable."""
    size: int | None = None
    """How many samples it holds, if it is a list of them."""
    notes: tuple[str, ...] = ()
    """What the user should know about how it was read. No note names a path."""


def expand_user(path: str | PathLike[str]) -> Path:
    """The path with `~` expanded. It is left as it is if `~name` names no user."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        return Path(path)


def read_text(path: Path, limit: int, legacy: str | None = None) -> str:
    """The file's text with Unix line ends. A file of more than `limit` bytes is refused.

    `legacy` is the encoding to use if the file is not Unicode, for formats that are published in one.
    """
    permissions.inherit(path)
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes.")
    text = data.decode(detect_encoding(io.BytesIO(data), str(path), legacy=legacy))
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file. A syntax error comes with a hint on how to fix it.

    What pasting leaves outside strings is ignored: Markdown fences and non-breaking spaces.
    """
    text = _PASTED.sub(lambda found: found["kept"] or " ", read_text(path, MAX_BYTES))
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
    if "format" in data:  # every kind of file has this number
        data["format"] = unquoted(data["format"])
    return data


def unquoted(value: Any) -> Any:
    """The number that was written in quotes, or else the value as it is."""
    if isinstance(value, str) and (found := _NUMBER.fullmatch(value.strip())):
        return int(found[0]) if found[0].lstrip("+-").isdigit() else float(found[0])
    return value


def _children(value: dict[str, Any] | list[Any]) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value


def _hint(text: str, error: str) -> str:
    """Advice for a TOML error, from the common mistakes that its line matches."""
    if "overwrite" in error:
        return " A name may appear only once."
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place.group(1)) - 1][:200] if place else ""
    return next((f" {hint}" for pattern, hint in _HINTS if re.search(pattern, line)), "")
