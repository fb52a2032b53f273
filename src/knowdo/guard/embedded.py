"""A guard inside the caller's process, which HTTP clients reach through a transport and not a socket."""

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import httpx2

from knowdo.core.errors import InputError
from knowdo.guard.exchange import ROUTES, GuardError, HttpRequest, HttpResponse, Stream, deployment_in
from knowdo.guard.routes import FEEDBACK, handle
from knowdo.guard.setup import GuardConfig
from knowdo.guard.worker import Worker, wait_or_cancel
from knowdo.models.python.function import Function

T = TypeVar("T")
_CALLER = "knowdo-caller"
_CLOSED = "This guard is closed."


class EmbeddedGuard:
    """A worker on a thread and an event loop of its own."""

    def __init__(self, setup: GuardConfig, function: Function | None) -> None:
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="knowdo-guard", daemon=True)
        thread.start()
        opened: list[Worker] = []
        self._finish = weakref.finalize(self, _close, self._loop, thread, opened)

        async def open_worker() -> None:
            opened.append(Worker(setup, function, lends_key=True))
            await opened[0].started()

        try:
            self.start(open_worker).result()
        except BaseException:
            self.close()
            raise
        self.worker = opened[0]

    def start(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Run work on the guard's loop, from any thread."""
        if not self._finish.alive:
            raise InputError(_CLOSED)

        async def run() -> T:
            cast(asyncio.Task[T], asyncio.current_task()).set_name(_CALLER)
            return await work()

        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def close(self) -> None:
        """Let running requests finish, and stop the thread."""
        self._finish()


def _close(loop: asyncio.AbstractEventLoop, thread: threading.Thread, opened: list[Worker]) -> None:
    async def finish() -> None:
        await asyncio.sleep(0)
        for worker in opened:
            await wait_or_cancel(
                {task for task in asyncio.all_tasks() if task.get_name() == _CALLER},
                worker.setup.settings.drain,
            )
            await worker.close()

    done = asyncio.run_coroutine_threadsafe(finish(), loop)
    done.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if threading.current_thread() is not thread:  # the collector may run on any thread
        thread.join()
        loop.close()


class Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """An httpx transport that hands each request to the guard, whatever host it names."""

    def __init__(self, guard: EmbeddedGuard) -> None:
        self._guard = guard

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send a request for a synchronous client."""
        incoming = _http_request(request, request.read())
        started = self._guard.start(lambda: handle(incoming, self._guard.worker))
        with _cancel_on_exit(started):
            return self._response(started.result(_read_timeout(request)), request)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send a request for an asynchronous client."""
        incoming = _http_request(request, await request.aread())
        started = self._guard.start(lambda: handle(incoming, self._guard.worker))
        with _cancel_on_exit(started):
            return self._response(
                await asyncio.wait_for(asyncio.wrap_future(started), _read_timeout(request)), request
            )

    def _response(self, response: HttpResponse, request: httpx2.Request) -> httpx2.Response:
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in response.headers]
        if isinstance(response.body, bytes):
            return httpx2.Response(response.status, headers=headers, content=response.body)
        return httpx2.Response(
            response.status, headers=headers, stream=_Body(self._guard, response.body, _read_timeout(request))
        )


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, guard: EmbeddedGuard, stream: Stream, timeout: float | None) -> None:
        self._guard, self._stream, self._timeout = guard, stream, timeout
        self._lock = asyncio.Lock()

    def __iter__(self) -> Iterator[bytes]:
        while True:
            with _cancel_on_exit(started := self._guard.start(self._next)):
                if (chunk := started.result(self._timeout)) is None:
                    return
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while True:
            with _cancel_on_exit(started := self._guard.start(self._next)):
                if (chunk := await asyncio.wait_for(asyncio.wrap_future(started), self._timeout)) is None:
                    return
            yield chunk

    def close(self) -> None:
        with suppress(InputError):
            self._guard.start(self._close).result()

    async def aclose(self) -> None:
        with suppress(InputError):
            await asyncio.shield(asyncio.wrap_future(self._guard.start(self._close)))

    async def _next(self) -> bytes | None:
        async with self._lock:
            return await anext(self._stream.chunks, None)

    async def _close(self) -> None:
        async with self._lock:  # a read that was cancelled must unwind first
            await self._stream.close()


@contextmanager
def _cancel_on_exit(started: Future[Any]) -> Iterator[None]:
    """Cancel the work when the wait for it ends, as by Ctrl-C, and raise the errors that httpx would."""
    try:
        yield
    except CancelledError:
        raise InputError(_CLOSED) from None
    except TimeoutError:
        raise httpx2.ReadTimeout("The guard gave no answer in time.") from None
    except GuardError as error:
        raise httpx2.RemoteProtocolError(str(error)) from None
    finally:
        started.cancel()


def _read_timeout(request: httpx2.Request) -> float | None:
    seconds: float | None = request.extensions.get("timeout", {}).get("read")
    return seconds


def _http_request(request: httpx2.Request, body: bytes) -> HttpRequest:
    path, _, query = request.url.raw_path.decode("latin-1").partition("?")
    # A client may keep the base URL that it had before, which need not end in /v1.
    known = (route for route in (*ROUTES, FEEDBACK) if path.endswith(route.removeprefix("/v1")))
    route = path[path.rindex("/v1/") :] if "/v1/" in path else next(known, f"/v1{path}")
    if deployment_in(path):
        route = f"/v1{path[path.index('/deployments/') :]}"
    headers = tuple(
        (name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in request.headers.raw
    )
    return HttpRequest(request.method, route, query, headers, body)
