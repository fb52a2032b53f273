"""Which of a probe's units is played next, and when there are no more."""

import asyncio

from knowdo.runs.plan import Plan
from knowdo.runs.stopping import Watch
from knowdo.runs.store import Store, Unit

_LEAD = 2


class Queue:
    """Under `--until`, the rule reads only the finished start of the order.

    Samples that finish first are no fair draw: a wrong answer may well take longer than a right one.
    """

    def __init__(self, plan: Plan, probe: str, samples: int, store: Store, lanes: int) -> None:
        self._probe, self._store, self._lead = probe, store, _LEAD * lanes
        self.finished = {index for index in store.finished(probe) if index < samples}
        self._waiting = (index for index in range(samples) if index not in self.finished)
        self._closed, self._moved = False, asyncio.Event()
        self._watch = Watch(plan.until) if plan.until and plan.until.probe == probe else None
        if self._watch:
            self._families = len({plan.family(probe, index) or index for index in range(samples)})
            store.end(probe, None)  # calls that failed are made again, and may move it
            self._read()

    async def next(self) -> int | None:
        index = next(self._waiting, None)
        # Behind one slow sample, the others would run on and be paid for in vain.
        while index and self._watch and not self._closed and index >= self._watch.samples + self._lead:
            self._moved.clear()
            await self._moved.wait()
        return None if self._closed else index

    def finish(self, index: int, unit: Unit) -> None:
        self._store.add_unit(self._probe, index, unit)
        if self._watch:
            self.finished.add(index)
            self._read()

    def close(self) -> None:
        self._closed = True
        self._moved.set()

    def _read(self) -> None:
        watch = self._watch
        while watch and not self._closed and watch.samples in self.finished:
            watch.add(self._store.unit(self._probe, watch.samples))
            self._moved.set()
            if watch.is_over(self._families):
                self._store.end(self._probe, watch.samples)
                self.close()
