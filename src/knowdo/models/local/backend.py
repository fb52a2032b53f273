"""The interface between a local model and its network, the plain backend, and continuous batching."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from knowdo.models.local.chat import Tokens

_QUIET_LOOP_TURNS = 4


@dataclass(frozen=True, eq=False)
class Query:
    """A request for the next-token distribution after `prefix + path`, for each path.

    Paths are sorted, and every prefix of a path is itself a path, so the first is empty.
    """

    prefix: Tokens
    paths: tuple[Tokens, ...] = ((),)
    continued: bool = False
    """The next query is likely to be this one with one more token."""


class Backend(Protocol):
    """Runs a network on queries."""

    def run(self, queries: Sequence[Query]) -> dict[Query, torch.Tensor]:
        """Log-probabilities of shape (paths, vocabulary) for at least one of the queries."""


class PlainBackend:
    """Runs one sequence at a time through the model's own forward pass. It is slow, but fits any model.

    A cache is only ever extended, never cropped or shared, so recurrent states are safe in it.
    """

    def __init__(self, network: Any) -> None:
        self._network = network
        self._caches: dict[Tokens, Any] = {}

    @torch.inference_mode()
    def run(self, queries: Sequence[Query]) -> dict[Query, torch.Tensor]:
        """Return the log-probabilities for all the queries."""
        previous, self._caches = self._caches, {}
        return {q: self._extend(q, previous) if q.continued else self._branches(q) for q in queries}

    def _extend(self, query: Query, caches: dict[Tokens, Any]) -> torch.Tensor:
        cache = caches.pop(query.prefix[:-1], None)
        if cache is None:
            logprobs, cache = self._forward(query.prefix, 1, use_cache=True)
        else:
            logprobs, cache = self._forward(query.prefix[-1:], 1, use_cache=True, cache=cache)
        self._caches[query.prefix] = cache
        return logprobs

    def _branches(self, query: Query) -> torch.Tensor:
        rows: dict[Tokens, torch.Tensor] = {}
        for path in sorted(query.paths, key=len, reverse=True):
            if path not in rows:
                logprobs, _ = self._forward(query.prefix + path, len(path) + 1, use_cache=False)
                rows.update({path[:length]: row for length, row in enumerate(logprobs)})
        return torch.stack([rows[path] for path in query.paths])

    def _forward(self, tokens: Tokens, last: int, **options: Any) -> tuple[torch.Tensor, Any]:
        ids = torch.tensor([tokens], device=self._network.device)
        output = self._network(input_ids=ids, logits_to_keep=last, **options)
        return output.logits[0, -last:].float().log_softmax(-1).cpu(), output.get("cache")


class Batcher:
    """Continuous batching: runs all waiting queries again and again, so a batch refills as sequences end."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.batch_size = 0
        """How many queries the latest batch held."""
        self._thread = ThreadPoolExecutor(1, "knowdo-model")
        self._waiting: dict[Query, asyncio.Future[torch.Tensor]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def ask(self, query: Query) -> torch.Tensor:
        """Wait for the query to be run in a batch, and return its log-probabilities."""
        future: asyncio.Future[torch.Tensor] = asyncio.get_running_loop().create_future()
        self._waiting[query] = future
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await future
        finally:
            self._waiting.pop(query, None)

    async def _drive(self) -> None:
        while queries := await self._next_batch():
            self.batch_size = len(queries)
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

    async def _next_batch(self) -> list[Query]:
        """Return the waiting queries, once every caller that was just answered has sent its next one."""
        quiet = 0
        while quiet < _QUIET_LOOP_TURNS:
            before = len(self._waiting)
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._waiting) == before else 0
        return list(self._waiting)

    def close(self) -> None:
        """Stop the worker thread."""
        if self._driver:
            self._driver.cancel()
        self._thread.shutdown()
