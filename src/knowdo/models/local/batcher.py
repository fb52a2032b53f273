"""Gathering the queries of concurrent episodes into batches."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import torch

from knowdo.models.local.backend import Backend, Query

_QUIET_TURNS = 4


class Batcher:
    """Runs whatever is waiting, again and again, so a batch refills as its sequences end."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.load = 0
        """How many queries the latest batch held."""
        self._thread = ThreadPoolExecutor(1, "knowdo-model")
        self._waiting: dict[Query, asyncio.Future[torch.Tensor]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def ask(self, query: Query) -> torch.Tensor:
        future: asyncio.Future[torch.Tensor] = asyncio.get_running_loop().create_future()
        self._waiting[query] = future
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await future
        finally:
            self._waiting.pop(query, None)

    async def _drive(self) -> None:
        while queries := await self._settled():
            self.load = len(queries)
            try:
                answers = await asyncio.get_running_loop().run_in_executor(
                    self._thread, self.backend.run, queries
                )
            except Exception as error:
                for future in self._unanswered(queries):
                    future.set_exception(error)
                continue
            for query, answer in answers.items():
                for future in self._unanswered([query]):
                    future.set_result(answer)

    def _unanswered(self, queries: list[Query]) -> list[asyncio.Future[torch.Tensor]]:
        futures = [self._waiting.pop(query) for query in queries if query in self._waiting]
        return [future for future in futures if not future.done()]

    async def _settled(self) -> list[Query]:
        """The waiting queries, once every episode that was just answered has asked its next."""
        quiet = 0
        while quiet < _QUIET_TURNS:
            before = len(self._waiting)
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._waiting) == before else 0
        return list(self._waiting)

    def close(self) -> None:
        if self._driver:
            self._driver.cancel()
        self._thread.shutdown()
