"""Caps on what one command may spend."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from knowdo.core.errors import Stopped


class Budget:
    """Calls never pass their cap, and tokens pass theirs by one call at most.

    A call in flight holds the most that it can cost, so near the cap calls go one at a time.
    """

    def __init__(self, max_calls: int | None, max_tokens: int | None) -> None:
        self._max_calls, self._max_tokens = max_calls, max_tokens
        self._calls = self._held = 0
        self._settled = asyncio.Event()
        self.tokens = 0

    def reopened(self) -> "Budget":
        """For another event loop, with what has been spent."""
        self._settled = asyncio.Event()
        return self

    @asynccontextmanager
    async def call(self, most_tokens: Callable[[], int]) -> AsyncIterator[None]:
        """Wait for room for one call. Add what it cost to `tokens` before leaving."""
        hold = 0
        if self._max_tokens is not None:
            hold = most_tokens()
            while self._held and self.tokens + self._held + hold > self._max_tokens:
                self._settled.clear()
                await self._settled.wait()
            if self.tokens >= self._max_tokens:
                raise Stopped(f"Reached --max-tokens-total {self._max_tokens} with {self.tokens} tokens.")
        if self._max_calls is not None and self._calls >= self._max_calls:
            raise Stopped(f"Reached --max-calls {self._max_calls}.")
        self._calls += 1
        self._held += hold
        try:
            yield
        finally:
            self._held -= hold
            self._settled.set()
