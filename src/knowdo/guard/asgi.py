"""Reading a request from an ASGI server and sending the response, with limits on a slow client."""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any

from knowdo.guard.allowance import Lease
from knowdo.guard.exchange import GuardError, HttpRequest, HttpResponse

AsgiMessage = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
Send = Callable[[AsgiMessage], Awaitable[None]]
_PIECE = 2**18
"""The most bytes in one write. The server buffers a write outside the allowance, for as long as it takes."""


class Disconnected(Exception):
    """The client hung up."""


async def read_body(
    request: HttpRequest, receive: Receive, lease: Lease, limit: int, seconds: float
) -> bytes:
    """The request's body. Bytes count as they arrive, so a slow sender holds only what it has sent."""
    if (length := request.header("content-length")).isdigit():
        _check_length(int(length), limit)
        lease.check(int(length))
    data = io.BytesIO()  # its value is not a copy
    try:
        async with asyncio.timeout(seconds):
            while True:
                if (message := await receive())["type"] == "http.disconnect":
                    raise Disconnected
                _check_length(data.tell() + len(message["body"]), limit)
                lease.charge(data.write(message["body"]))
                if not message.get("more_body"):
                    return data.getvalue()
    except TimeoutError:
        why = f"The body took over the guard's client_timeout of {seconds:g} s."
        raise GuardError(408, "body_too_slow", why, (("connection", "close"),)) from None
    finally:
        data.close()  # an error's traceback would keep it


def _check_length(length: int, limit: int) -> None:
    if length > limit:
        raise GuardError(413, "body_too_large", f"The body is over the guard's max_body of {limit:,} bytes.")


async def while_connected(work: Awaitable[None], receive: Receive) -> None:
    """Do the work, and cancel it if the client hangs up.

    The server also reports a disconnect once the response is complete, but by then the work is done.
    """
    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    watch.add_done_callback(lambda _: task.cancel())
    try:
        await task
    except (asyncio.CancelledError, GuardError):
        if not watch.done():
            raise
    finally:
        watch.cancel()


async def send_response(response: HttpResponse, send: Send, seconds: float) -> None:
    """Send it, unless the client keeps us waiting for more than `seconds` in all.

    The server drops the connection of a response that is not finished, so no client takes it for whole.
    """
    headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in response.headers]
    start = {"type": "http.response.start", "status": response.status, "headers": headers}
    if isinstance(body := response.body, bytes):
        headers.append((b"content-length", b"%d" % len(body)))
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await send(start)
                await _send_body(body, send, is_last=True)
        return
    try:
        async with asyncio.timeout(seconds):
            await send(start)
        async for chunk in body.chunks:
            started = time.monotonic()
            async with asyncio.timeout(seconds):
                await _send_body(chunk, send, is_last=False)
            seconds -= time.monotonic() - started
    except (GuardError, TimeoutError):
        return
    finally:
        await asyncio.shield(body.close())
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await _send_body(b"", send, is_last=True)


async def _send_body(data: bytes, send: Send, is_last: bool) -> None:
    for at in range(0, len(data) or 1, _PIECE):
        more = not is_last or at + _PIECE < len(data)
        await send({"type": "http.response.body", "body": data[at : at + _PIECE], "more_body": more})
