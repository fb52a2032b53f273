"""Lets plain functions wait for a database server without holding up the event loop.

A remedy's state is a plain mapping, and what it reads and writes between two awaits is one transaction. So
each task runs in a greenlet, as under SQLAlchemy's asyncio layer, and `wait` suspends it from any depth.
"""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

T = TypeVar("T")


def run_tasks_in_greenlets(before_await: Callable[[], None]) -> None:
    """Allow `wait` in each new task of this loop. A task calls `before_await` as it awaits or ends."""

    def make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(_in_greenlet(work, before_await), loop=loop, **options)
        task.add_done_callback(lambda _: work.close())  # it may be cancelled before it starts
        return task

    asyncio.get_running_loop().set_task_factory(make_task)


def wait(work: Coroutine[Any, Any, T]) -> T:
    """Run work that has a time limit of its own, while other tasks go on.

    Plain code is not written to be cancelled, so a cancellation is put off until the task's next await.
    """
    task, caller, cancelled = asyncio.Task(work), asyncio.current_task(), False
    while not task.done():
        try:
            _drive(asyncio.wait([task]), lambda: None)
        except asyncio.CancelledError:
            cancelled = True
    if cancelled and caller:
        caller.uncancel()
        caller.cancel()
    return task.result()


async def _in_greenlet(work: Coroutine[Any, Any, T], before_await: Callable[[], None]) -> T:
    child = greenlet(_drive)
    child.gr_context = getcurrent().gr_context
    result: T = await _relay(child, work, before_await)
    return result


@types.coroutine
def _relay(child: greenlet, *arguments: Any) -> Generator[Any, None, Any]:
    """Pass what the greenlet awaits to the task, and the task's answers back."""
    awaited = child.switch(*arguments)
    while not child.dead:
        try:
            yield awaited
        except BaseException as error:
            awaited = child.throw(error)
        else:
            awaited = child.switch()
    return awaited


def _drive(work: Coroutine[Any, Any, Any], before_await: Callable[[], None]) -> Any:
    """Run a coroutine inside a greenlet, and hand each future that it awaits to `_relay`."""
    relay, thrown = getcurrent().parent, None
    assert relay, "this task is not in a greenlet"
    while True:
        try:
            awaited = work.throw(thrown) if thrown else work.send(None)
        except StopIteration as end:
            return end.value
        finally:
            thrown = None
            before_await()
        if asyncio.isfuture(awaited):  # another task may have awaited it meanwhile, which clears this
            awaited._asyncio_future_blocking = True
        try:
            relay.switch(awaited)
        except BaseException as error:
            thrown = error
