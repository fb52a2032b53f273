"""The bound on the bytes of requests and replies that one worker of the proxy holds at once."""

import asyncio
import ctypes
import gc
import io
import platform
import sys
from collections.abc import AsyncGenerator, Iterable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

from knowdo.core.conversation import Message, message_text
from knowdo.guard.exchange import GuardError, HttpResponse, Stream

LARGE = 1_000_000
"""Bytes from which a body's shape can matter to a worker's memory."""
_REPLY_SHARE = 1.5
"""Replies are paid for already, so they may go on until this share of the allowance is in use."""
_CONTAINER_BYTES = 200
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CURRENT: ContextVar["Lease | None"] = ContextVar("lease", default=None)


class Allowance:
    """What all of a worker's requests share."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._uncollected = 0

    def give_back(self, size: int) -> None:
        """A body may be in a reference cycle, and the collector counts objects and not their bytes."""
        self.used -= size
        self._uncollected += size
        if self._uncollected > self.limit // 4:
            self._uncollected = 0
            asyncio.get_running_loop().call_soon(gc.collect)


class Lease:
    """One request's part of the allowance. Within `with`, this module's functions charge to it."""

    def __init__(self, allowance: Allowance, free: int = 0) -> None:
        """The first `free` bytes are not counted."""
        self._allowance, self._size, self._users = allowance, -free, 1

    def __enter__(self) -> Self:
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _CURRENT.reset(self._token)
        self._leave()

    def check(self, size: int, cause: str = "") -> None:
        """Raise unless the request has room for so many more bytes now.

        It must leave half its size free, so that large requests cannot shut out the small ones.
        """
        limit, spare = self._allowance.limit, (self._size + size) // 2
        if self._size + size + spare > limit:
            why = f"The request is too large for the guard's max_bytes_in_flight of {limit:,}."
            raise GuardError(413, "body_too_large", f"{why} {cause}".strip())
        if not self._fits(size, limit - spare):
            raise no_room()

    def charge(self, size: int, cause: str = "") -> None:
        """Count more bytes of the request, or raise. `cause` says why they are more than its body."""
        self.check(size, cause)
        self._add(size)

    def charge_reply(self, size: int) -> bool:
        """Count more bytes of a reply, if there is room."""
        if fits := self._fits(size, self._allowance.limit * _REPLY_SHARE):
            self._add(size)
        return fits

    def extend_to(self, task: asyncio.Task[Any]) -> None:
        """Keep the bytes counted until this task has ended too."""
        self._users += 1
        task.add_done_callback(lambda _: self._leave())

    def _fits(self, size: int, limit: float) -> bool:
        return self._size + size <= 0 or self._allowance.used + size <= limit

    def _add(self, size: int) -> None:
        if not self._users:  # nothing would give them back
            return
        self._allowance.used += max(self._size + size, 0) - max(self._size, 0)
        self._size += size

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            self._allowance.give_back(max(self._size, 0))
            self._size = 0  # a stream is closed even after its client has gone, and that may extend the lease


def charge(size: int, cause: str = "") -> None:
    """Count more bytes of the running request, or raise. Outside the proxy, nothing is counted."""
    if lease := _CURRENT.get():
        lease.charge(size, cause)


def charge_containers(body: bytes) -> None:
    """Count the objects and arrays of a large JSON body, before it is parsed."""
    if len(body) >= LARGE:
        count = body.count(b"{") + body.count(b"[")
        charge(
            _CONTAINER_BYTES * count, f"Its {count:,} opening brackets count {_CONTAINER_BYTES} bytes each."
        )


def charge_wide_text(body: bytes, messages: Iterable[Message]) -> None:
    """Count what a large body's text has grown by. One emoji makes a string take four bytes a character."""
    if len(body) >= LARGE:
        size = sum(sys.getsizeof(message_text(one)) for one in messages)
        charge(max(size - len(body), 0), f"Its text has wide characters, and takes {size:,} bytes in memory.")


def return_large_blocks() -> None:
    """Have glibc give freed bodies back to the system. Left alone, it keeps blocks of up to 32 MB."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**23)


def charge_reply(size: int) -> bool:
    """Count more bytes of a reply to the running request. Returns False if there is no room."""
    return not (lease := _CURRENT.get()) or lease.charge_reply(size)


def extend_to(task: asyncio.Task[Any]) -> None:
    """Keep the running request's bytes counted until this task has ended too."""
    if lease := _CURRENT.get():
        lease.extend_to(task)


def no_room() -> GuardError:
    """The error for a request or a reply that does not fit beside the others."""
    why = "The guard holds as many bytes as its max_bytes_in_flight allows. Try again."
    return GuardError(503, "no_room", why, (("retry-after", "1"),))


def reply_too_large(limit: int) -> GuardError:
    """The error for a reply that must be read, and is over the limit."""
    return GuardError(502, "reply_too_large", f"A remedy must read the reply, which is over {limit:,} bytes.")


async def read_body(response: HttpResponse, limit: int, strict: bool = False) -> HttpResponse:
    """The response with its body read.

    Over `limit` bytes or the allowance it stays a stream, or is an error if `strict`.
    """
    if isinstance(stream := response.body, bytes):
        return response
    data = io.BytesIO()  # its value is not a copy
    try:
        async for chunk in stream.chunks:
            data.write(chunk)
            if data.tell() > limit or not charge_reply(len(chunk)):
                if strict:
                    raise reply_too_large(limit) if data.tell() > limit else no_room()
                return replace(response, body=Stream(_prepend(data.getvalue(), stream), stream.close))
    except BaseException:
        await stream.close()
        raise
    await stream.close()
    return replace(response, body=data.getvalue())


async def _prepend(head: bytes, stream: Stream) -> AsyncGenerator[bytes, None]:
    yield head
    async for chunk in stream.chunks:
        yield chunk
