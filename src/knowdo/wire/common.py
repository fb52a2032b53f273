"""What the wire formats share."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from knowdo.core.calls import Json, Reply, Request


class Malformed(ValueError):
    """A body or stream that is not a whole reply in the expected format."""


@dataclass(frozen=True)
class Params:
    """The optional parameters of a request; None is not sent."""

    max_tokens: int
    temperature: float | None = None
    reasoning_effort: str | None = None
    seed: int | None = None
    stream: bool = False


@dataclass(frozen=True)
class Format:
    path: str
    headers: Callable[[str | None], dict[str, str]]
    build: Callable[[str, Request, Params], Json]
    parse: Callable[[Json], Reply]
    assemble: Callable[[Iterable[Json]], Json]
    """A stream's events as the body that the same call would have given unstreamed."""


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def obj(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**53 else 0


def text_of(content: Any) -> str:
    """The text of a string, or of a list of parts."""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in objects(content) if isinstance(part.get("text"), str))


def arguments_text(arguments: Any) -> str:
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def joined(*parts: str) -> str:
    return "\n".join(part for part in parts if part)
