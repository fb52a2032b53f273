"""Running a plan's unfinished units into a store."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

from knowdo.core.calls import Reply, Request
from knowdo.core.errors import KnowdoError
from knowdo.models.registry import Subject
from knowdo.models.settings import ModelSettings
from knowdo.runs.budget import Budget
from knowdo.runs.meter import Meter
from knowdo.runs.plan import Plan
from knowdo.runs.rehearsal import rehearse
from knowdo.runs.resume import claim
from knowdo.runs.store import Store
from knowdo.runs.units import Caller, by_judge, play_unit

Progress = Callable[[str, int, int], None]
"""Told a probe's name, the turns done and the turns in all."""


async def run(
    plan: Plan,
    subject: Subject,
    judge: Subject | None,
    store: Store,
    folder: Path,
    budget: Budget,
    progress: Progress,
) -> None:
    claim(store, "plan", plan.stored(), folder)
    store.put("data notes", {name: data.notes for name, data in plan.data.items()})
    rehearsals = {name: await rehearse(plan, name, subject, units=1) for name in plan.probes}
    async with AsyncExitStack() as stack:
        meters: dict[bool, Meter] = {}

        def connect(who: Subject, settings: ModelSettings, is_judge: bool) -> None:
            if who.open is None:
                return
            model = who.open()
            stack.push_async_callback(model.close)
            if is_judge:
                claim(store, "judge identity", {"judge": model.identity}, folder)
            else:
                claim(store, "identity", model.identity, folder)
            for rehearsal in rehearsals.values():
                if request := rehearsal.longest.get(is_judge):
                    model.check(request)
            name = "calls to the judge" if is_judge else "calls"
            meters[is_judge] = Meter(
                model, store, budget, who.default_max_tokens or 0, settings.concurrency, name
            )

        async def call(key: str, request: Request) -> Reply:
            return await meters[by_judge(key)].call(key, request)

        connect(subject, plan.model_settings, False)
        if judge and plan.judge:
            connect(judge, plan.judge.settings, True)
        store.forget(store.failed())
        started = time.monotonic()
        try:
            for name, rehearsal in rehearsals.items():
                await _probe(plan, name, subject, store, call, rehearsal.turns, progress)
        finally:
            store.put("seconds", (store.get("seconds") or 0) + time.monotonic() - started)
            outages = [outage for meter in meters.values() if (outage := meter.settle())]
        if outages:
            raise outages[0]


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
