"""Running a plan's unfinished units into a store."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

from knowdo.core.calls import Reply, Request
from knowdo.core.errors import KnowdoError
from knowdo.models.registry import Subject
from knowdo.runs.budget import Budget
from knowdo.runs.meter import Meter
from knowdo.runs.plan import Plan
from knowdo.runs.rehearsal import rehearse
from knowdo.runs.resume import claim
from knowdo.runs.store import Store
from knowdo.runs.units import Caller, play_unit

Progress = Callable[[str, int, int], None]
"""Told a probe's name, the turns done and the turns in all."""


async def run(
    plan: Plan, subject: Subject, store: Store, folder: Path, budget: Budget, progress: Progress
) -> None:
    claim(store, "plan", plan.stored(), folder)
    rehearsals = {name: await rehearse(plan, name, subject, units=1) for name in plan.probes}
    async with AsyncExitStack() as stack:
        meter = None
        if subject.open:
            model = subject.open()
            stack.push_async_callback(model.close)
            claim(store, "identity", model.identity, folder)
            for rehearsal in rehearsals.values():
                if rehearsal.longest:
                    model.check(rehearsal.longest)
            store.forget(store.failed())
            meter = Meter(model, store, budget, subject.default_max_tokens or 0)
        started = time.monotonic()
        try:
            for name, rehearsal in rehearsals.items():
                await _probe(
                    plan, name, subject, store, meter.call if meter else _no_model, rehearsal.turns, progress
                )
        finally:
            store.put("seconds", (store.get("seconds") or 0) + time.monotonic() - started)
            outage = meter.settle() if meter else None
        if outage:
            raise outage


async def _no_model(key: str, request: Request) -> Reply:
    raise AssertionError("an agent with no model made a call")


async def _probe(
    plan: Plan, name: str, subject: Subject, store: Store, caller: Caller, turns: int, progress: Progress
) -> None:
    """On a stop, calls in flight finish and are stored, since they are paid for; no new one starts."""
    samples, finished = plan.probes[name].samples, store.finished(name)
    waiting = (index for index in range(samples) if index not in finished)
    done = len(finished) * turns
    stops: list[KnowdoError] = []
    progress(name, done, samples * turns)

    async def worker() -> None:
        taken = 0

        def advance(by: int = 1) -> None:
            nonlocal done, taken
            by = min(by, turns - taken)
            done, taken = done + by, taken + by
            progress(name, done, samples * turns)

        while not stops and (index := next(waiting, None)) is not None:
            taken = 0
            try:
                store.add_unit(name, index, await play_unit(plan, name, index, subject, caller, advance))
            except KnowdoError as stop:
                stops.append(stop)
            else:
                advance(turns)
                await asyncio.sleep(0)  # a policy never waits, and must still be open to interruption

    workers = [asyncio.create_task(worker()) for _ in range(min(plan.model_settings.concurrency, samples))]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    if stops:
        raise stops[0]
