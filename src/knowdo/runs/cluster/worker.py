"""One Ray actor, which holds a copy of each of a command's models."""

import asyncio
import os
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from knowdo.core.calls import Json, Model, Reply, Request
from knowdo.core.errors import KnowdoError
from knowdo.models.registry import subject
from knowdo.runs.cast import Named

T = TypeVar("T")


@dataclass(frozen=True)
class Role:
    named: Named
    source: Any
    """The model's name, or the object that was passed for it."""


class Worker:
    """Errors are returned, since Ray would wrap a raised one in a traceback."""

    def __init__(self, folder: str) -> None:
        with suppress(OSError):  # a node without it can still serve models that need no file
            os.chdir(folder)
        self._models: list[tuple[Model, asyncio.Semaphore]] = []

    async def open(self, role: Role) -> Json | KnowdoError:
        try:
            opener = subject(role.source, role.named.settings, role.named.base_url).open
            assert opener
            self._models.append((model := opener(), asyncio.Semaphore(role.named.settings.concurrency)))
        except KnowdoError as error:
            return error
        return model.identity

    async def check(self, number: int, request: Request) -> KnowdoError | None:
        try:
            self._models[number][0].check(request)
        except KnowdoError as error:
            return error
        return None

    async def complete(self, number: int, request: Request) -> Reply | KnowdoError:
        model, room = self._models[number]
        async with room:
            return await _caught(model.complete(request))


async def _caught(work: Awaitable[T]) -> T | KnowdoError:
    try:
        return await work
    except KnowdoError as error:
        return error
