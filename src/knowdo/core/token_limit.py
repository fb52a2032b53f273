"""The `max_tokens` setting of commands that run no probe."""

from typing import Any

from pydantic import Field

from knowdo.core.settings import Settings, validated


class _Limit(Settings):
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)


def token_limit(value: Any, where: str) -> int | None:
    return validated(_Limit, {"max_tokens": value}, where).max_tokens
