"""Running coroutines: several at once, or from plain code."""

import asyncio
import threading
from collections.abc import Awaitable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar, cast

T = TypeVar("T")


async def gather_all(*turns: Awaitable[T]) -> list[T]:
    """Independent turns, at once. On a stop the others still finish, since they are paid for."""
    results = await asyncio.gather(*turns, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast(list[T], results)


Result = TypeVar("Result")


def wait_for(work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine to its end, on another thread if this one has a loop running, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _on_thread(work)
    return asyncio.run(work)


def _on_thread(work: Coroutine[Any, Any, Result]) -> Result:
    interrupted = threading.Event()

    async def watched() -> Result:
        task = asyncio.ensure_future(work)
        while not task.done() and not interrupted.is_set():
            await asyncio.wait([task], timeout=0.1)
        task.cancel()
        return await task

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(asyncio.run, watched())
        try:
            return future.result()
        except KeyboardInterrupt:
            interrupted.set()
            with suppress(BaseException):
                future.result()
            raise
