"""The proxy as an ASGI application: access, limits, and a client that may hang up at any time."""

import asyncio
import base64
import hmac
import ipaddress
import multiprocessing
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from knowdo.core.errors import InputError, KnowdoError
from knowdo.guard.exchange import CREDENTIALS, HttpResponse, Incoming, Refusal, as_json
from knowdo.guard.routes import refused, rooted
from knowdo.guard.service import FEEDBACK, handle
from knowdo.guard.setup import GuardOptions, Setup, configure
from knowdo.guard.status import metrics
from knowdo.guard.worker import LOG, Parts

KEY_VARIABLE = "KNOWDO_API_KEY"
_OWN_HEADER = "x-knowdo-key"
_SHORTEST = 8


def client_key(host: str) -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if key and not (len(key) >= _SHORTEST and key.isascii() and key.isprintable() and " " not in key):
        raise InputError(f"{KEY_VARIABLE} must be {_SHORTEST} or more ASCII characters, with no space.")
    if not key and not is_loopback(host):
        raise InputError(
            f"--host {host} can be reached from other machines. Set {KEY_VARIABLE} to a key for your clients."
        )
    return key or None


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def admitted(incoming: Incoming, key: str | None) -> Incoming:
    """The request without the guard's key, which is never passed on."""
    if key is None:
        _check_local(incoming)
        return incoming
    offered = {at for at, (name, value) in enumerate(incoming.headers) if _holds(name, value, key)}
    if not offered:
        asks = (("www-authenticate", 'Basic realm="knowdo"'),)
        raise Refusal(
            401, "invalid_api_key", f"This guard needs its client key, the value of its {KEY_VARIABLE}.", asks
        )
    return replace(incoming, headers=tuple(h for at, h in enumerate(incoming.headers) if at not in offered))


def _holds(name: str, value: str, key: str) -> bool:
    if name not in (*CREDENTIALS, _OWN_HEADER):
        return False
    scheme, _, token = value.rpartition(" ")
    secret = token.encode("latin-1")
    if scheme.lower() == "basic":  # a browser, on the status page
        with suppress(ValueError):
            secret = base64.b64decode(secret).partition(b":")[2]
    return hmac.compare_digest(secret, key.encode())


def _check_local(incoming: Incoming) -> None:
    """Any web page can make a browser call loopback, or point a name of its own at it."""
    host, origin = incoming.header("host"), incoming.header("origin")
    with suppress(ValueError):
        if all(is_loopback(urlsplit(url).hostname or "") for url in (host and f"//{host}", origin) if url):
            return
    raise Refusal(
        403, "not_local", f"Without {KEY_VARIABLE}, the guard answers only to localhost, and to no web page."
    )


Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Draw = Callable[[Path, Setup], HttpResponse]
"""Makes a page from the trail."""

BODY_SECONDS = 60
_SOON = (("retry-after", "1"),)


class Gone(Exception):
    """The client hung up."""


@dataclass(frozen=True)
class Worker:
    """What makes the application in each process."""

    asked: GuardOptions
    key: str | None = field(repr=False)
    pages: Mapping[str, Draw]
    ready: str
    """What to say once requests can be taken."""
    supervisor: int | None = None
    """The process that a worker must not outlive."""

    def __call__(self) -> "App":
        return App(self)


class App:
    _parts: Parts

    def __init__(self, worker: Worker) -> None:
        self._worker, self._in_flight, self._drawing = worker, 0, asyncio.Lock()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
            return
        headers = tuple((name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"])
        path, query = (scope[part].decode("latin-1") for part in ("raw_path", "query_string"))
        incoming = rooted(Incoming(scope["method"], path.rstrip("/") or "/", query, headers))
        try:
            await self._serve(incoming, receive, send)
        except Refusal as refusal:
            self._parts.count("refusals", refusal.code)
            await _send(refused(path, refusal), send)
        except Gone:
            pass

    async def _serve(self, incoming: Incoming, receive: Receive, send: Send) -> None:
        parts, settings = self._parts, self._parts.setup.settings
        if incoming.path == "/healthz":
            failing = parts.trail.failing
            await _send(
                as_json(503 if failing else 200, {"status": "trail_failed" if failing else "ok"}), send
            )
            return
        incoming = admitted(incoming, self._worker.key)
        if incoming.method in ("GET", "HEAD") and (page := await self._page(incoming.path)):
            await _send(page, send)
            return
        # Feedback is quick and cannot be had again, so it has room of its own.
        if self._in_flight >= settings.max_in_flight * (2 if incoming.path == FEEDBACK else 1):
            raise Refusal(429, "overloaded", "The guard has as many requests as it takes. Try again.", _SOON)
        self._in_flight += 1
        try:
            body = await _body(incoming, receive, settings.max_body)
            await _while_connected(self._answer(replace(incoming, body=body), send), receive)
        finally:
            self._in_flight -= 1

    async def _answer(self, incoming: Incoming, send: Send) -> None:
        try:
            answer = await handle(incoming, self._parts)
        except asyncio.CancelledError:  # the drain ran out, or the client is gone and hears nothing
            raise Refusal(503, "shutting_down", "The guard is stopping. Try again.", _SOON) from None
        except Exception as error:
            self._parts.warn(f"A request failed inside the guard: {type(error).__name__}.")
            raise Refusal(500, "guard_failed", f"The guard failed ({type(error).__name__}).") from None
        await _send(answer, send)

    async def _page(self, path: str) -> HttpResponse | None:
        parts = self._parts
        try:
            if path == "/metrics":
                parts.flush()
                text = metrics.exposition(parts.store.path, self._in_flight)
                return HttpResponse(200, (("content-type", metrics.CONTENT_TYPE),), text)
            if draw := self._worker.pages.get(path):
                async with self._drawing:
                    return await asyncio.to_thread(draw, parts.store.path, parts.setup)
        except KnowdoError as error:
            raise Refusal(503, "trail_failed", str(error)) from None
        return None

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            self._parts = Parts(configure(self._worker.asked), lends_key=self._worker.key is not None)
        except KnowdoError as error:
            LOG.error("%s", error)
            await send({"type": "lifespan.startup.failed"})
            return
        watch = asyncio.create_task(_follow(self._worker.supervisor))
        await send({"type": "lifespan.startup.complete"})
        if multiprocessing.current_process().name in ("MainProcess", "SpawnProcess-1"):
            print(self._worker.ready, file=sys.stderr, flush=True)
        await receive()
        watch.cancel()
        await self._parts.close()
        await send({"type": "lifespan.shutdown.complete"})


async def _follow(supervisor: int | None) -> None:
    """An orphan would hold the port against the next start."""
    while supervisor is None or os.getppid() == supervisor:
        await asyncio.sleep(0.2)
    signal.raise_signal(signal.SIGTERM)


async def _body(incoming: Incoming, receive: Receive, limit: int) -> bytes:
    too_large = Refusal(413, "body_too_large", f"The body is over the guard's max_body of {limit:,} bytes.")
    if (length := incoming.header("content-length")).isdigit() and int(length) > limit:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while True:
                if (message := await receive())["type"] == "http.disconnect":
                    raise Gone
                data += message["body"]
                if len(data) > limit:
                    raise too_large
                if not message.get("more_body"):
                    return bytes(data)
    except TimeoutError:
        raise Refusal(
            408, "body_too_slow", f"The body took over {BODY_SECONDS} s.", (("connection", "close"),)
        ) from None


async def _while_connected(work: Awaitable[None], receive: Receive) -> None:
    """The server also reports a disconnect once the answer is complete, and by then the work is done."""
    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    watch.add_done_callback(lambda _: task.cancel())
    try:
        await task
    except (asyncio.CancelledError, Refusal):
        if not watch.done():
            raise
    finally:
        watch.cancel()


async def _send(answer: HttpResponse, send: Send) -> None:
    headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in answer.headers]
    start = {"type": "http.response.start", "status": answer.status, "headers": headers}
    if isinstance(body := answer.body, bytes):
        headers.append((b"content-length", b"%d" % len(body)))
        await send(start)
        await send({"type": "http.response.body", "body": body})
        return
    try:
        await send(start)
        async for chunk in body.chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    except Refusal:
        return  # the server then drops the connection, so the client cannot take the stream for whole
    finally:
        await asyncio.shield(body.close())
    await send({"type": "http.response.body"})
