"""Passing a stream on as it comes, while keeping a copy for the trail."""

from collections.abc import AsyncGenerator, Awaitable, Callable

from knowdo.core.calls import Json
from knowdo.guard.exchange import Refusal, Stream
from knowdo.guard.replies import with_usage
from knowdo.models.http import MAX_REPLY_BYTES
from knowdo.wire.dialects.base import Dialect
from knowdo.wire.sse import Frames


def relayed(
    stream: Stream, dialect: Dialect, usage: Json, finish: Callable[[bytes, bool], Awaitable[None]]
) -> Stream:
    """On closing, `finish` is told what the upstream sent, and whether the upstream ended it."""
    copy, ended, closed = bytearray(), False, False

    async def chunks() -> AsyncGenerator[bytes, None]:
        nonlocal ended
        frames = Frames()
        try:
            async for chunk in stream.chunks:
                if len(copy) <= MAX_REPLY_BYTES:
                    copy.extend(chunk)
                yield with_usage(dialect, frames.feed(chunk), usage) if usage else chunk
        except Refusal:
            ended = True
            raise
        ended = True
        if rest := frames.rest():
            yield with_usage(dialect, [rest], usage)

    async def release() -> None:
        nonlocal closed
        if not closed:
            closed = True
            try:
                await stream.close()
            finally:
                await finish(bytes(copy), ended)

    return Stream(chunks(), release)
