"""Awaiting several turns at once."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar, cast

T = TypeVar("T")


async def together(*turns: Awaitable[T]) -> list[T]:
    """Independent turns, at once. On a stop the others still finish, since they are paid for."""
    results = await asyncio.gather(*turns, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast(list[T], results)
