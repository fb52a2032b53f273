"""Running the two halves of a large pass at once, each on half of the threads.

A pass is a thousand short operations, and threads that share each one spend much of the time waiting for one
another and for Python.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from knowdo.models.local.tree import Placed

Rows = Sequence[tuple[Placed, int]]
Result = TypeVar("Result")

_LEAST_ROWS = 128  # a smaller pass waits on memory, and each half would read all the weights
_THREADS = (2, 4)  # the gain was measured on two cores, so larger machines keep torch's own way


def halves(rows: Rows) -> list[Rows]:
    """Two nearly equal parts of which neither reads a slot that the other writes, or else the whole."""
    size = len(rows)
    joints = [at for at in range(size * 2 // 5 + 1, size * 3 // 5) if rows[at][0] is not rows[at - 1][0]]
    for at in sorted(joints, key=lambda at: abs(2 * at - size)) if size >= _LEAST_ROWS else ():
        written = {owner.nodes[index] for owner, index in rows[:at]}
        readers = {id(owner): owner for owner, _ in rows[at:]}
        if all(written.isdisjoint(owner.nodes) for owner in readers.values()):
            return [rows[:at], rows[at:]]
    return [rows]


class Lanes:
    def __init__(self, threads: int) -> None:
        self._lanes = [ThreadPoolExecutor(1, "knowdo-lane") for _ in range(2)]
        # Each thread has its own count, but new ones take the last that was set, so that is put back.
        with ThreadPoolExecutor(1) as fresh:
            default = fresh.submit(torch.get_num_threads).result()
            for lane in self._lanes:
                lane.submit(_narrow, threads // 2).result()
            fresh.submit(torch.set_num_threads, default).result()

    def run(self, forward: Callable[[Rows], Result], rows: Rows) -> list[Result]:
        if len(parts := halves(rows)) == 1:
            return [forward(rows)]
        futures = [lane.submit(forward, part) for lane, part in zip(self._lanes, parts, strict=True)]
        wait(futures)  # so that a failure leaves nothing writing to the cache
        return [future.result() for future in futures]


def lanes_for(device: torch.device) -> Lanes | None:
    threads = torch.get_num_threads()
    # Lanes inherit this thread's cores, and OMP_PROC_BIND leaves it only one.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else threads
    return Lanes(threads) if device.type == "cpu" and threads in _THREADS and cores >= threads else None


def _narrow(threads: int) -> None:
    torch.get_num_threads()  # a thread's first use of torch resets its count
    torch.set_num_threads(threads)
