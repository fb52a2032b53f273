"""Decides which waiting call goes to a model next, so that the model's prefix cache is hit.

A server caches a prompt only once it has read it, and may keep little besides the latest. So a call waits for
one in flight that is reading a long prefix of its own, and a free place goes to the call that shares most
with the one that has just ended. Only the order changes: no call's content, key or seed does.
"""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from knowdo.core.model import Request
from knowdo.models.prompt_cache import SHARED_PREFIXES

_MIN_SHARED = 1000  # characters; fewer are not worth a wait
_MAX_REMEMBERED = 200_000  # prefixes


@dataclass(frozen=True)
class _Prefix:
    """The tools and the first messages of a request."""

    digest: int
    messages: int
    characters: int


@dataclass(eq=False)
class _Call:
    prefixes: list[_Prefix]
    """Its long prefixes, the shortest first."""
    turn: asyncio.Future[tuple[int, ...]] = field(default_factory=asyncio.Future)


def _long_prefixes(request: Request) -> list[_Prefix]:
    prefixes, digest, characters = [], 0, 0
    for messages, part in enumerate((request.tools, *request.messages)):
        text = json.dumps(part)
        digest, characters = hash((digest, text)), characters + len(text)
        if characters >= _MIN_SHARED:
            prefixes.append(_Prefix(digest, messages, characters))
    return prefixes


class CallQueue:
    """Lets `concurrency` calls run at once. Without `by_prefix` they go in the order in which they came."""

    def __init__(self, concurrency: int, by_prefix: bool) -> None:
        self._free, self._by_prefix = concurrency, by_prefix
        self._waiting: dict[_Call, None] = {}
        self._waiting_with: dict[int, dict[_Call, None]] = defaultdict(dict)
        self._in_flight, self._cached = Counter[int](), set[int]()

    @asynccontextmanager
    async def turn(self, request: Request) -> AsyncIterator[Request]:
        """Wait for a place. The request is given back with a note of the prefixes that other calls have."""
        call = _Call(_long_prefixes(request) if self._by_prefix else [])
        self._waiting[call] = None
        for prefix in call.prefixes:
            self._waiting_with[prefix.digest][call] = None
        if call.prefixes:  # the calls that are made together with this one must be in the queue first
            asyncio.get_running_loop().call_soon(self._fill, None)
        else:
            self._fill(None)
        try:
            shared = call.turn.result() if call.turn.done() else await asyncio.shield(call.turn)
            yield (
                replace(request, metadata={**request.metadata, SHARED_PREFIXES: shared})
                if shared
                else request
            )
        finally:
            if call.turn.done():
                self._end(call)
            else:
                self._remove(call)

    def _end(self, call: _Call) -> None:
        digests = [prefix.digest for prefix in call.prefixes]
        if len(self._cached) > _MAX_REMEMBERED:
            self._cached.clear()
        self._cached.update(digests)
        for digest in digests:
            self._in_flight[digest] -= 1
            if not self._in_flight[digest]:
                del self._in_flight[digest]
        self._free += 1
        self._fill(call)

    def _remove(self, call: _Call) -> None:
        del self._waiting[call]
        for prefix in call.prefixes:
            del self._waiting_with[prefix.digest][call]
            if not self._waiting_with[prefix.digest]:
                del self._waiting_with[prefix.digest]

    def _fill(self, ended: _Call | None) -> None:
        while self._free and (call := self._next(ended)):
            self._remove(call)
            call.turn.set_result(self._shared(call))
            self._in_flight.update(prefix.digest for prefix in call.prefixes)
            self._free -= 1

    def _next(self, ended: _Call | None) -> _Call | None:
        """The first call that need not wait, among those that share the most with the one that has ended."""
        sharing = (
            self._waiting_with.get(prefix.digest, {}) for prefix in (ended.prefixes[::-1] if ended else ())
        )
        groups = (*sharing, self._waiting)
        return next((call for calls in groups for call in calls if not self._should_wait(call)), None)

    def _should_wait(self, call: _Call) -> bool:
        cached = reading = 0
        for prefix in call.prefixes:
            if prefix.digest in self._cached:
                cached = prefix.characters
            elif prefix.digest in self._in_flight:
                reading = prefix.characters
            else:
                break
        return reading - cached >= _MIN_SHARED

    def _shared(self, call: _Call) -> tuple[int, ...]:
        """The numbers of messages after which the call parts from earlier calls or from waiting ones."""
        sharing = [
            (prefix.digest in self._cached, len(self._waiting_with.get(prefix.digest, ())))
            for prefix in call.prefixes
        ]
        after = [*sharing[1:], (False, 0)]
        return tuple(
            one.messages
            for one, own, later in zip(call.prefixes, sharing, after, strict=False)
            if own != later
        )
