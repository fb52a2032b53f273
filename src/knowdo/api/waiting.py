"""Running asynchronous work from plain code, inside a running event loop too."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end, on another thread if this one has a loop running, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _on_thread(work)
    return asyncio.run(work)


def _on_thread(work: Coroutine[Any, Any, T]) -> T:
    interrupted = threading.Event()

    async def watched() -> T:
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
