"""Running coroutines: several at once, or from synchronous code."""

import asyncio
import threading
from collections.abc import Awaitable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar, cast

T = TypeVar("T")


async def gather_all(*awaitables: Awaitable[T]) -> list[T]:
    """Await all of these at once. If one fails, the others still finish, since they are paid for."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast(list[T], results)


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end. If this thread has a running loop, as in a notebook, use another."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_on_thread(coroutine)
    return asyncio.run(coroutine)


def _run_on_thread(coroutine: Coroutine[Any, Any, T]) -> T:
    interrupted = threading.Event()

    async def run_until_interrupted() -> T:
        task = asyncio.ensure_future(coroutine)
        while not task.done() and not interrupted.is_set():
            await asyncio.wait([task], timeout=0.1)
        task.cancel()
        return await task

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(asyncio.run, run_until_interrupted())
        try:
            return future.result()
        except KeyboardInterrupt:
            interrupted.set()
            with suppress(BaseException):
                future.result()
            raise
