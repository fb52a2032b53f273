"""Shares a long run of work between this process and workers on the machine's other cores.

This process never waits for a worker to start, and does a batch itself whenever no worker has room or one has
died. So the results do not depend on the workers, and a short run starts none.

`multiprocessing` is not used, because a fork is unsafe among threads, and its other ways of starting a worker
run the caller's script again.
"""

import gc
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

START_AFTER = 0.5
"""Seconds of work that this process does alone, which is about what a worker takes to start."""
_MOST_WORKERS = 4  # more than this process can supply with items
# Items are measured by the time that they took to read, which limits their size whatever they hold.
_BATCH_SECONDS, _AHEAD_SECONDS = 0.01, 0.25
_MOST_QUEUED = 3  # batches of one worker
_COLLECT_AFTER = 100_000  # new objects
_START = "import sys; sys.path[:] = sys.argv[1:]; from knowdo.scans.workers import main; main()"


def spare_cores() -> int:
    """How many cores this process may use, beside the one that it runs on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores - 1


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Run the garbage collector less often. It would go over every batch several times, and find nothing."""
    before = gc.get_threshold()
    if not 0 < before[0] < _COLLECT_AFTER:  # The caller, or a scan in another thread, has seen to it.
        yield
        return
    gc.set_threshold(_COLLECT_AFTER)
    try:
        yield
    finally:
        gc.set_threshold(*before)


class _Batch(NamedTuple):
    """Items whose results are not yet passed on. A worker has them, or else `results` does."""

    items: list[Any]
    seconds: float
    worker: "_Worker | None"
    results: list[Any] | None


class Workers(Generic[T, R]):
    """Applies a function to items. It must be possible to pickle the function, the items and the results."""

    def __init__(self, function: Callable[[T], R]) -> None:
        self._function, self._worked = function, 0.0
        self._most = min(spare_cores(), _MOST_WORKERS)
        self._workers: list[_Worker] = []

    def map(self, items: Iterable[T]) -> Iterator[tuple[T, R]]:
        """Each item with its result, in order."""
        if not self._most:
            yield from ((item, self._function(item)) for item in items)
            return
        waiting: deque[_Batch] = deque()
        for batch, seconds in _batches(items):
            if worker := self._free_worker():
                worker.send(batch)
            waiting.append(_Batch(batch, seconds, worker, None if worker else self._apply(batch)))
            while waiting and _is_due(waiting):
                yield from self._results(waiting.popleft())
        while waiting:
            yield from self._results(waiting.popleft())

    def close(self) -> None:
        """End the workers."""
        while self._workers:
            self._workers.pop().end()

    def _free_worker(self) -> "_Worker | None":
        """A worker that has room for a batch. If all are busy, another is started for later batches."""
        if free := [one for one in self._workers if one.is_ready and one.queued < _MOST_QUEUED]:
            return min(free, key=lambda one: one.queued)
        is_short = len(self._workers) < self._most and all(one.is_ready for one in self._workers)
        if is_short and self._worked >= START_AFTER:
            try:
                self._workers.append(_Worker(self._function))
            except (OSError, RuntimeError):  # the system allows no more processes or threads
                self._most = len(self._workers)
        return None

    def _results(self, batch: _Batch) -> Iterator[tuple[T, R]]:
        results = batch.worker.receive() if batch.worker else batch.results
        return zip(batch.items, results or self._apply(batch.items), strict=True)

    def _apply(self, items: list[T]) -> list[R]:
        start, results = time.monotonic(), [*map(self._function, items)]
        self._worked += time.monotonic() - start
        return results


def _batches(items: Iterable[T]) -> Iterator[tuple[list[T], float]]:
    """The items in batches, each with the seconds that it took to read."""
    batch, start = list[T](), time.monotonic()
    for item in items:
        batch.append(item)
        if (seconds := time.monotonic() - start) >= _BATCH_SECONDS:
            yield batch, seconds
            batch, start = [], time.monotonic()
    if batch:
        yield batch, time.monotonic() - start


def _is_due(waiting: deque[_Batch]) -> bool:
    """Whether the first batch has its results, or so much is read ahead that they must be waited for."""
    worker = waiting[0].worker
    is_far_ahead = len(waiting) > 2 and sum(batch.seconds for batch in waiting) > _AHEAD_SECONDS
    return not worker or worker.has_results or is_far_ahead


class _Worker:
    """A process that answers batches in order. Two threads tend its pipes, so that `send` never waits."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._requests, self._replies = SimpleQueue[bytes](), SimpleQueue[list[Any] | None]()
        self._requests.put(pickle.dumps(function))
        self._sent = self._answered = 0
        self.is_ready = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **os.environ},
        )
        self._threads = [threading.Thread(target=tend, daemon=True) for tend in (self._write, self._read)]
        try:
            for thread in self._threads:
                thread.start()
        except BaseException:
            self.end()
            raise

    @property
    def queued(self) -> int:
        """How many batches it has yet to answer."""
        return self._sent - self._answered

    @property
    def has_results(self) -> bool:
        """Whether `receive` would return at once."""
        return not self._replies.empty()

    def send(self, batch: list[Any]) -> None:
        """Queue a batch."""
        self._sent += 1
        self._requests.put(pickle.dumps(batch))

    def receive(self) -> list[Any] | None:
        """The results of the oldest batch, or None if the process ended first."""
        if (results := self._replies.get()) is None:
            self._replies.put(None)  # for its other batches
        return results

    def end(self) -> None:
        """End the process. An idle one is left to exit, so that it first ends any processes of its own."""
        if self.queued or not self.is_ready:
            self._process.kill()
        self._requests.put(b"")
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        self._process.wait()

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            while request := self._requests.get():
                pipe.write(request)
                pipe.flush()

    def _read(self) -> None:
        assert self._process.stdout
        with suppress(Exception), self._process.stdout as pipe:  # a cut pickle can raise nearly anything
            self.is_ready = pickle.load(pipe)
            while True:
                results = pickle.load(pipe)
                self._answered += 1
                self._replies.put(results)
        self.is_ready = False
        self._replies.put(None)


def main() -> None:
    """Read the function, and answer batches until the parent closes the pipe."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # anything that prints must not touch the pipe

    def send(value: object) -> None:
        replies.write(pickle.dumps(value))
        replies.flush()

    function = pickle.load(requests)
    gc.set_threshold(_COLLECT_AFTER)
    send(True)
    while requests.peek(1):
        send([*map(function, pickle.load(requests))])
