"""Running a plan's unfinished units into a store."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from knowdo.core.errors import KnowdoError
from knowdo.core.model import ModelOutput, Request
from knowdo.models.limits import ToolsRefused
from knowdo.models.registry import Subject
from knowdo.runs.cached_model import Budget, CachedModel, TokenLimit
from knowdo.runs.dry_run import dry_run
from knowdo.runs.model_pool import AGENT, JUDGE, LANE, ModelPool
from knowdo.runs.plan import Plan
from knowdo.runs.preflight import TOOLS_REFUSED, preflight
from knowdo.runs.resume import Witness, check_growth, claim
from knowdo.runs.stopping import Watch
from knowdo.runs.store import Store, Unit, role_of
from knowdo.runs.units import Caller, load_graders, play_unit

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


Progress = Callable[[str, int, int], None]
"""Told a probe's name, the turns done and the turns in all."""


async def run(
    plan: Plan,
    cast: ModelPool,
    store: Store,
    folder: Path,
    budget: Budget,
    progress: Progress,
    upto: int | None = None,
    lenders: Sequence[Store] = (),
    alone: bool = False,
) -> None:
    """Play the first `upto` units, or all.

    `lenders` are runs of the same agent and judge. A run is `alone` if its command makes no other.
    """
    regraded = check_growth(store, plan, cast, folder)
    load_graders(plan)
    subject = cast.subject(AGENT, plan.agent)
    if not store.is_empty() and store.get(TOOLS_REFUSED):
        subject = _without_tools(subject)
    rehearsals = {name: await dry_run(plan, name, subject, units=1) for name in plan.probes}
    witness = Witness(plan, cast, store, folder)
    meters: dict[str, CachedModel] = {}
    for role, named in plan.roles.items():
        if (model := cast.model(role, named)) is None:
            continue
        if role == AGENT:
            claim(store, "identity", model.identity, folder)
        else:
            claim(store, f"{role} identity", {role: model.identity}, folder)
        for rehearsal in rehearsals.values():
            if request := rehearsal.longest.get(role):
                model.check(request)
        meters[role] = CachedModel(
            model,
            store,
            Budget(None, None) if named.free else budget,
            TokenLimit(store, role, cast.subject(role, named).default_max_tokens, plan.limits),
            named.settings.concurrency * cast.copies,
            {AGENT: "calls", JUDGE: "calls to the judge"}.get(role, f"calls to {role}'s model"),
            () if role in plan.helpers else lenders,
            {AGENT: "", JUDGE: "judge_tokens"}.get(role, f"max_tokens, or the tokens of {role}"),
        )

    async def call(key: str, request: Request) -> ModelOutput:
        try:
            return await meters[role_of(key, meters)].call(key, request)
        finally:
            witness.save()

    async def play(subject: Subject) -> None:
        if subject.default_max_tokens:  # a model, and not a function or a policy
            await preflight(plan, [n for n in plan.probes if not store.finished(n)], subject, meters[AGENT])
        for name, rehearsal in rehearsals.items():
            samples = upto or plan.probes[name].samples
            lanes = min(plan.agent.settings.concurrency * cast.copies, samples)
            await _probe(plan, name, samples, lanes, subject, store, call, rehearsal.turns, progress)

    witness.begin()
    store.replan(plan.stored(), regraded)
    store.put("data notes", {name: plan.notes(name) for name in plan.probes})
    store.forget(store.failed())
    started = time.monotonic()
    try:
        try:
            await play(subject)
        except ToolsRefused as refusal:  # mostly in the preflight, but a remedy may have hidden the tools
            store.put(TOOLS_REFUSED, refusal.detail)
            await play(_without_tools(subject))
    finally:
        witness.end(alone)
        store.put("seconds", (store.get("seconds") or 0) + time.monotonic() - started)
        outages = [outage for meter in meters.values() if (outage := meter.settle())]
    if outages:
        raise outages[0]


def _without_tools(subject: Subject) -> Subject:
    return replace(subject, abilities=replace(subject.abilities, tools=False))


async def _probe(
    plan: Plan,
    name: str,
    samples: int,
    lanes: int,
    subject: Subject,
    store: Store,
    caller: Caller,
    turns: int,
    progress: Progress,
) -> None:
    """On a stop, calls in flight finish and are stored, since they are paid for; no new one starts."""
    queue = Queue(plan, name, samples, store, lanes)
    done = len(queue.finished) * turns
    stops: list[KnowdoError] = []
    progress(name, done, samples * turns)

    async def worker(lane: int) -> None:
        LANE.set(lane)
        taken = 0

        def advance(by: int = 1) -> None:
            nonlocal done, taken
            by = min(by, turns - taken)
            done, taken = done + by, taken + by
            progress(name, done, samples * turns)

        while (index := await queue.next()) is not None:
            taken = 0
            try:
                queue.finish(index, await play_unit(plan, name, index, subject, caller, advance))
            except KnowdoError as stop:
                stops.append(stop)
                queue.close()
            else:
                advance(turns)
                await asyncio.sleep(0)  # a policy never waits, and must still be open to interruption

    workers = [asyncio.create_task(worker(lane)) for lane in range(lanes)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    if stops:
        raise stops[0]
