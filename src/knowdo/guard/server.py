"""The proxy: an ASGI application under uvicorn, with access control, limits and the status pages."""

import asyncio
import base64
import gc
import hmac
import ipaddress
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from types import FrameType
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from uvicorn.supervisors import Multiprocess

from knowdo.core.errors import InputError, KnowdoError
from knowdo.data.guard_db import prepare
from knowdo.guard import metrics, tracing
from knowdo.guard.allowance import Allowance, Lease, return_large_blocks
from knowdo.guard.asgi import (
    AsgiMessage,
    Disconnected,
    Receive,
    Send,
    read_body,
    send_response,
    while_connected,
)
from knowdo.guard.exchange import (
    CREDENTIALS,
    GuardError,
    HttpRequest,
    HttpResponse,
    as_json,
    error_response,
    with_v1_root,
)
from knowdo.guard.routes import FEEDBACK, MAX_FEEDBACK_BYTES, handle
from knowdo.guard.setup import GuardOptions, configure
from knowdo.guard.status.renderer import PageRenderer, Renderer
from knowdo.guard.worker import KEY_VARIABLE, LOG, Worker

_LOGGING: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "knowdo: %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "loggers": {"knowdo.guard": {"handlers": ["stderr"], "level": "INFO", "propagate": False}},
}
_OWN_HEADER = "x-knowdo-key"
_SHORTEST_KEY = 8
_LEAST_ALLOWANCE = 64_000_000
_LAME_DUCK = 5
_RETRY_SOON = (("retry-after", "1"),)


def serve(
    options: GuardOptions, host: str, port: int, workers: int, pages: Mapping[str, PageRenderer]
) -> bool:
    """Serve until SIGTERM or Ctrl-C. Returns False if a worker could not start, and has said why."""
    setup, key = configure(options), client_key(host)
    if setup.rules:
        setup.rules.close()  # each worker compiles its own
    with _listen(host, port) as listener:
        path = "PostgreSQL" if setup.database else prepare(setup.folder)
        lame_duck = setup.settings.lame_duck
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        ready = f"{setup.about}\nDecision log: {path}\nStatus: {url}/status\nBase URL: {url}/v1"
        factory = AppFactory(options, key, pages, ready, os.getpid() if workers > 1 else None)
        config = uvicorn.Config(
            factory,
            factory=True,
            interface="asgi3",
            lifespan="on",
            ws="none",
            workers=workers,
            log_config=_LOGGING,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=75,
            timeout_lame_duck=_LAME_DUCK * bool(setup.database) if lame_duck is None else lame_duck,
            timeout_graceful_shutdown=setup.settings.drain,
            timeout_worker_healthcheck=120,
        )
        return _run_several(config, listener) if workers > 1 else _run_one(config, listener)


def _run_one(config: uvicorn.Config, listener: socket.socket) -> bool:
    server = uvicorn.Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again once it has drained
        signal.signal(number, server.handle_exit)
    try:
        server.run([listener])
    except SystemExit:
        return False
    return True


def _run_several(config: uvicorn.Config, listener: socket.socket) -> bool:
    supervisor = Multiprocess(config, [listener])
    supervisor.run()
    return all(process.exitcode != uvicorn.config.STARTUP_FAILURE for process in supervisor.processes)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does not, on a given socket
        return listener
    except (OSError, UnicodeError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host."
        ) from None


def client_key(host: str) -> str | None:
    """The key that clients must bring. None is allowed only on a loopback address."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if key and not (len(key) >= _SHORTEST_KEY and key.isascii() and key.isprintable() and " " not in key):
        raise InputError(f"{KEY_VARIABLE} must be {_SHORTEST_KEY} or more ASCII characters, with no space.")
    if not key and not is_loopback(host):
        raise InputError(
            f"--host {host} can be reached from other machines. Set {KEY_VARIABLE} to a key for your clients."
        )
    return key or None


def is_loopback(host: str) -> bool:
    """Whether a host name or address is this machine's own."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def authorize(request: HttpRequest, key: str | None) -> HttpRequest:
    """Check a client's key, and return the request without it, since it is never passed on."""
    if key is None:
        _check_local(request)
        return request
    offered = {at for at, (name, value) in enumerate(request.headers) if _holds_key(name, value, key)}
    if not offered:
        challenge = (("www-authenticate", 'Basic realm="knowdo"'),)
        raise GuardError(
            401,
            "invalid_api_key",
            f"This guard needs its client key, the value of its {KEY_VARIABLE}.",
            challenge,
        )
    return replace(request, headers=tuple(h for at, h in enumerate(request.headers) if at not in offered))


def _holds_key(name: str, value: str, key: str) -> bool:
    if name not in (*CREDENTIALS, _OWN_HEADER):
        return False
    scheme, _, token = value.rpartition(" ")
    secret = token.encode("latin-1")
    if scheme.lower() == "basic":  # a browser, on the status page
        with suppress(ValueError):
            secret = base64.b64decode(secret).partition(b":")[2]
    return hmac.compare_digest(secret, key.encode())


def _check_local(request: HttpRequest) -> None:
    """Refuse a foreign Host or Origin.

    Any web page can make a browser call loopback, or point a name of its own at it.
    """
    if not _are_local(request.header("host"), request.header("origin")):
        why = f"Without {KEY_VARIABLE}, the guard answers only to localhost, and to no web page."
        raise GuardError(403, "not_local", why)


@lru_cache(16)
def _are_local(host: str, origin: str) -> bool:
    with suppress(ValueError):
        return all(is_loopback(urlsplit(url).hostname or "") for url in (host and f"//{host}", origin) if url)
    return False


@dataclass(frozen=True)
class AppFactory:
    """Makes the application in each worker process."""

    options: GuardOptions
    key: str | None = field(repr=False)
    pages: Mapping[str, PageRenderer]
    ready: str
    """The message to print once requests can be taken."""
    supervisor: int | None = None
    """The process that a worker must not outlive."""

    def __call__(self) -> "App":
        return App(self)


class App:
    """The ASGI application of one worker."""

    _worker: Worker
    _allowance: Allowance

    def __init__(self, factory: AppFactory) -> None:
        self._factory, self._in_flight, self._renderer = factory, 0, Renderer()
        self._stopping = False

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
            return
        headers = tuple((name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"])
        path, query = (scope[part].decode("latin-1") for part in ("raw_path", "query_string"))
        request = with_v1_root(HttpRequest(scope["method"], path.rstrip("/") or "/", query, headers))
        try:
            await self._serve(request, receive, send)
        except GuardError as error:
            self._worker.count("refusals", error.code)
            await self._send(error_response(path, error), send)
        except Disconnected:
            pass

    async def _serve(self, request: HttpRequest, receive: Receive, send: Send) -> None:
        settings = self._worker.setup.settings
        if health := self._health(request.path):
            await self._send(health, send)
            return
        request = authorize(request, self._factory.key)
        if request.method in ("GET", "HEAD") and (page := await self._page(request.path)):
            await self._send(page, send)
            return
        # Feedback is quick and cannot be had again, so it has room of its own.
        if self._in_flight >= settings.max_in_flight * (2 if request.path == FEEDBACK else 1):
            raise GuardError(
                429, "overloaded", "The guard has as many requests as it takes. Try again.", _RETRY_SOON
            )
        self._in_flight += 1
        try:
            with Lease(self._allowance, MAX_FEEDBACK_BYTES * (request.path == FEEDBACK)) as lease:
                body = await read_body(request, receive, lease, settings.max_body, settings.client_timeout)
                await while_connected(self._respond(replace(request, body=body), send), receive)
        finally:
            self._in_flight -= 1

    async def _send(self, response: HttpResponse, send: Send) -> None:
        await send_response(response, send, self._worker.setup.settings.client_timeout)

    def _health(self, path: str) -> HttpResponse | None:
        """A replica that can still enforce rules stays ready, or an outage would take out all of them."""
        worker = self._worker
        if path == "/livez":
            status = "ok"
        elif path == "/healthz":
            status = "trail_failed" if worker.decision_log.failing else "ok"
        elif path == "/readyz":
            refuses_all = worker.setup.refuses and worker.store.failing
            status = "stopping" if self._stopping else "trail_failed" if refuses_all else "ok"
        else:
            return None
        return as_json(200 if status == "ok" else 503, {"status": status})

    def _note_stop_signals(self) -> None:
        """uvicorn does not tell an application that it is about to stop."""

        def note(
            handle: Callable[[int, FrameType | None], Any], number: int, frame: FrameType | None
        ) -> None:
            self._stopping = True
            handle(number, frame)

        for number in uvicorn.server.HANDLED_SIGNALS:
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, partial(note, handler))

    async def _respond(self, request: HttpRequest, send: Send) -> None:
        try:
            response = await handle(request, self._worker)
        except asyncio.CancelledError:  # the drain ran out, or the client is gone and hears nothing
            raise GuardError(503, "shutting_down", "The guard is stopping. Try again.", _RETRY_SOON) from None
        except Exception as error:
            self._worker.warn(f"A request failed inside the guard: {type(error).__name__}.")
            raise GuardError(500, "guard_failed", f"The guard failed ({type(error).__name__}).") from None
        await self._send(response, send)

    async def _page(self, path: str) -> HttpResponse | None:
        worker = self._worker
        await worker.refresh_rules()
        try:
            if path == "/metrics":
                text = worker.exposition(self._in_flight, self._allowance.used)
                return HttpResponse(200, (("content-type", metrics.CONTENT_TYPE),), text)
            if render := self._factory.pages.get(path):
                setup = worker.setup
                names = [layer.remedy.name for layer in setup.all_layers]
                return await self._renderer.render(
                    render, worker.log_file, setup.about, setup.settings, names
                )
        except KnowdoError as error:
            raise GuardError(503, "trail_failed", str(error), _RETRY_SOON) from None
        return None

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            self._worker = Worker(configure(self._factory.options), lends_key=self._factory.key is not None)
        except KnowdoError as error:
            LOG.error("%s", error)
            await send({"type": "lifespan.startup.failed"})
            return
        settings = self._worker.setup.settings
        self._allowance = Allowance(
            settings.max_bytes_in_flight or max(_LEAST_ALLOWANCE, 2 * settings.max_body)
        )
        stop_tracing = tracing.export_from_environment()
        await self._worker.started()
        return_large_blocks()
        gc.freeze()  # so that a collection does not go over all that was imported
        self._note_stop_signals()
        watch = asyncio.create_task(_stop_with(self._factory.supervisor))
        await send({"type": "lifespan.startup.complete"})
        if multiprocessing.current_process().name in ("MainProcess", "SpawnProcess-1"):
            print(self._factory.ready, file=sys.stderr, flush=True)
        await receive()
        watch.cancel()
        self._renderer.close()
        await self._worker.close()
        await asyncio.to_thread(stop_tracing)
        await send({"type": "lifespan.shutdown.complete"})


async def _stop_with(supervisor: int | None) -> None:
    """Stop this worker when its supervisor is gone. An orphan would hold the port against the next start."""
    while supervisor is None or os.getppid() == supervisor:
        await asyncio.sleep(0.2)
    signal.raise_signal(signal.SIGTERM)
