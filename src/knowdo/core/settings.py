"""Validated settings, whose errors are one line that names the field."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from knowdo.core.errors import InputError, one_line


class Settings(BaseModel):
    """The base of all settings. They are frozen, and unknown keys, NaN and infinity are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def idle(self) -> Mapping[str, str]:
        """The settings that have no effect given the others' values, each with what it would need."""
        return {}


S = TypeVar("S", bound=Settings)
T = TypeVar("T")


def _split(value: Any) -> Any:
    if isinstance(value, str):
        return [part for part in re.split(r"[\s,+]+", value) if part]
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values or len({*values}) < len(values):
        raise ValueError("must list one or more, each once")
    return values


OneOrMany = Annotated[tuple[T, ...], BeforeValidator(_split), AfterValidator(_distinct)]
"""A list of distinct values. Written as text, they are separated by commas, spaces or plus signs."""


def strict_json(value: Any) -> Any:
    """Parse JSON text or copy JSON data, and raise on NaN, dates and other values that JSON lacks."""
    return json.loads(json.dumps(json.loads(value) if isinstance(value, str) else value, allow_nan=False))


def validated(kind: type[S], values: Mapping[str, Any], where: str) -> S:
    """Build settings from `values`, or raise an InputError that starts with `where` and names the field."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        first = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
        name = ".".join(map(str, first["loc"]))
        message = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            known = f"; the keys are {', '.join(kind.model_fields)}" if len(first["loc"]) == 1 else ""
            problem = f"unknown key {name!r}{known}"
        elif first["type"] == "missing":
            problem = f"{name!r} is missing"
        elif name:
            problem = f"{name} = {one_line(repr(first['input']), 60)}: {message[0].lower()}{message[1:]}"
        else:
            problem = message
        raise InputError(f"{where}: {problem}.") from None


class _MaxTokens(Settings):
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)


def token_limit(value: Any, where: str) -> int | None:
    """Validate a `max_tokens` that is given on its own."""
    return validated(_MaxTokens, {"max_tokens": value}, where).max_tokens
