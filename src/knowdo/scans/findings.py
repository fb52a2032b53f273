"""One fault, with its place and its evidence."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from knowdo.core.calls import Json
from knowdo.core.errors import one_line
from knowdo.models.secrets import redactor

_LONGEST = 600
# A log may hold keys that are not in this environment.
_KEY = re.compile(
    r"(?:\b|(?<=\\[nrt]))(?:"  # also after a line break that JSON has escaped
    r"(?:sk|pk|rk|xai|gsk|hf|gh[opsu]|github_pat|glpat|xox[abp])[-_](?=[\w-]{0,99}?[A-Za-z0-9]{16})[\w-]+"
    r"|AIza[\w-]{30,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{10,}\.[\w.-]{20,})"
    r"|(?<=Bearer )(?=[\w.~+/=-]{0,99}\d)[\w.~+/=-]{16,}"
)
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    file: str
    at: str
    episode: str
    detail: str
    quote: str
    item: Json | None = None
    """The situation, as a row for `audit --data`."""


Report = Callable[[Finding], None]


def masker() -> Callable[[str], str]:
    """What makes a log's text fit to be stored or sent: no key, and no half of a character."""
    redact = redactor()
    return lambda text: _SURROGATE.sub("\ufffd", _KEY.sub("[redacted]", redact(text)))


def excerpt(text: str, mask: Callable[[str], str], limit: int = _LONGEST) -> str:
    """Masked before it is cut, so that no part of a key is left."""
    return one_line(mask(text[: 4 * limit + 1000]), limit)


def ending(text: str, limit: int = _LONGEST) -> str:
    """Cut between words, so that a key is either whole, and can be masked, or gone."""
    return text if len(text) <= limit else re.sub(r"\A\S*", "...", text[3 - limit :])


def masked(value: Any, mask: Callable[[str], str]) -> Any:
    """JSON data with each text in it masked."""
    if isinstance(value, dict):
        return {mask(name): masked(inner, mask) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [masked(inner, mask) for inner in value]
    return mask(value) if isinstance(value, str) else value
