"""Running the unfinished samples of a plan, concurrently, and storing each as it finishes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from knowdo.core.errors import KnowdoError
from knowdo.core.model import ModelOutput, Request
from knowdo.models.errors import ToolsRefused
from knowdo.models.registry import Subject, has_server
from knowdo.models.settings import GgufSettings
from knowdo.runs.cached_model import Budget, CachedModel, NotNeeded, TokenLimit
from knowdo.runs.dry_run import dry_run
from knowdo.runs.model_pool import AGENT, JUDGE, WORKER_INDEX, ModelPool
from knowdo.runs.plan import Plan
from knowdo.runs.preflight import TOOLS_REFUSED, preflight
from knowdo.runs.resume import SourceTracker, check_resumable, store_or_match, with_kept_settings
from knowdo.runs.sample import Caller, load_graders, run_sample
from knowdo.runs.stopping import BASELINE_DECISION, LimitTest, SequentialTest, is_over
from knowdo.runs.store import SampleRecord, Store, role_of

Progress = Callable[[str, int, int], None]
"""Takes a probe's name, the number of turns done, and the number of turns in all."""
_LOOKAHEAD = 2  # under --until, how many samples each worker may be ahead of the test


async def run(
    plan: Plan,
    pool: ModelPool,
    store: Store,
    folder: Path,
    budget: Budget,
    progress: Progress,
    max_samples: int | None = None,
    other_runs: Sequence[Store] = (),
    is_only_run: bool = False,
    baseline: Callable[[], SequentialTest] | None = None,
) -> None:
    """Run each probe's samples that are not stored yet, or only its first `max_samples`.

    `other_runs` have the same agent and judge, so their calls are reused. `is_only_run` says that the
    command makes no other run. `baseline` makes one more test that the probe of `plan.until` stops on.
    """
    plan = with_kept_settings(plan, store)
    regraded = check_resumable(store, plan, pool, folder)
    load_graders(plan)
    subject = pool.subject(AGENT, plan.agent)
    if not store.is_empty() and store.get(TOOLS_REFUSED):
        subject = _without_tools(subject)
    dry_runs = {name: await dry_run(plan, name, subject, units=1) for name in plan.probes}
    sources = SourceTracker(plan, pool, store, folder)
    models: dict[str, CachedModel] = {}
    for role, spec in plan.roles.items():
        if (model := pool.model(role, spec)) is None:
            continue
        if role == AGENT:
            store_or_match(store, "identity", model.identity, folder)
        else:
            store_or_match(store, f"{role} identity", {role: model.identity}, folder)
        for sizes in dry_runs.values():
            if request := sizes.longest.get(role):
                model.check(request)
        models[role] = CachedModel(
            model,
            store,
            Budget(None, None) if spec.free else budget,
            TokenLimit(store, role, pool.subject(role, spec).default_max_tokens, plan.user_token_limits),
            spec.settings.concurrency * pool.copies,
            {AGENT: "calls", JUDGE: "calls to the judge"}.get(role, f"calls to {role}'s model"),
            () if role in plan.second_models else other_runs,
            {AGENT: "", JUDGE: "judge_tokens"}.get(role, f"max_tokens, or the tokens of {role}"),
            by_prefix=isinstance(spec.settings, GgufSettings) or has_server(type(spec.settings)),
        )

    async def call(key: str, request: Request) -> ModelOutput:
        try:
            return await models[role_of(key, models)].call(key, request)
        finally:
            sources.save()

    async def run_probes(subject: Subject) -> None:
        if subject.default_max_tokens:  # a language model, not a function or a policy
            await preflight(plan, [n for n in plan.probes if not store.finished(n)], subject, models[AGENT])
        for name, sizes in dry_runs.items():
            samples = max_samples or plan.probes[name].samples
            concurrency = min(plan.agent.settings.concurrency * pool.copies, samples)
            queue = _SampleQueue(plan, name, samples, store, concurrency, baseline)
            for cached in models.values():
                cached.is_needed = queue.needs_calls
            await _run_probe(plan, queue, concurrency, subject, call, sizes.turns, progress)

    sources.begin()
    store.update_plan(plan.stored(), regraded)
    store.put("data notes", {name: plan.notes(name) for name in plan.probes})
    store.forget(store.failed_keys())
    started = time.monotonic()
    try:
        try:
            await run_probes(subject)
        except ToolsRefused as refusal:  # mostly in the preflight, but a remedy may have hidden the tools
            store.put(TOOLS_REFUSED, refusal.detail)
            await run_probes(_without_tools(subject))
    finally:
        sources.end(is_only_run)
        store.put("seconds", (store.get("seconds") or 0) + time.monotonic() - started)
        outages = [outage for cached in models.values() if (outage := cached.settle())]
    if outages:
        raise outages[0]


def _without_tools(subject: Subject) -> Subject:
    return replace(subject, abilities=replace(subject.abilities, tools=False))


class _SampleQueue:
    """Hands out the samples to run, stores them, and closes once `--until` has its answer.

    The test reads only samples that have no unfinished one before them. Those that finish first are biased,
    since a wrong answer may well take longer than a right one.
    """

    def __init__(
        self,
        plan: Plan,
        probe: str,
        samples: int,
        store: Store,
        concurrency: int,
        baseline: Callable[[], SequentialTest] | None,
    ) -> None:
        self.probe, self.samples = probe, samples
        self._store, self._lookahead = store, _LOOKAHEAD * concurrency
        self.finished = {index for index in store.finished(probe) if index < samples}
        self._waiting = (index for index in range(samples) if index not in self.finished)
        self._closed, self._is_decided, self._progressed = False, False, asyncio.Event()
        self._tests, self._tested, self._baseline = list[SequentialTest](), 0, baseline and baseline()
        if (until := plan.until) and until.probe == probe:
            families = plan.count_families(probe, samples)
            self._tests += (LimitTest(rule, until.design, families) for rule in until.rules)
            self._tests += [self._baseline] if self._baseline else []
            store.set_early_stop(probe, None)  # failed calls are retried, which may move the stop
            if store.get(BASELINE_DECISION):
                store.put(BASELINE_DECISION, None)
            self._feed_tests()

    async def next(self) -> int | None:
        index = next(self._waiting, None)
        # While the tests wait for one slow sample, others must not run far ahead and be wasted.
        while index and self._tests and not self._closed and index >= self._tested + self._lookahead:
            self._progressed.clear()
            await self._progressed.wait()
        return None if self._closed else index

    def finish(self, index: int, sample: SampleRecord) -> None:
        self._store.add_sample(self.probe, index, sample)
        self.finished.add(index)
        self._feed_tests()

    def close(self) -> None:
        self._closed = True
        self._progressed.set()

    def needs_calls(self) -> bool:
        return not self._is_decided

    def _feed_tests(self) -> None:
        while self._tests and not self._closed and self._tested in self.finished:
            sample, self._tested = self._store.sample(self.probe, self._tested), self._tested + 1
            for test in self._tests:
                test.add(sample)
            self._progressed.set()
            is_decided = is_over(self._tests)
            if self._baseline and (is_decided or self._tested == self.samples):
                self._store.put(BASELINE_DECISION, self._baseline.decision().stored())
            if is_decided:
                self._store.set_early_stop(self.probe, self._tested)
                self._is_decided = True
                self.close()


async def _run_probe(
    plan: Plan,
    queue: _SampleQueue,
    concurrency: int,
    subject: Subject,
    caller: Caller,
    turns: int,
    progress: Progress,
) -> None:
    """Run one probe. After a stop no new call starts, but those in flight are paid for, so they are kept."""
    name, samples = queue.probe, queue.samples
    done = len(queue.finished) * turns
    stops: list[KnowdoError] = []
    progress(name, done, samples * turns)

    async def worker(worker_index: int) -> None:
        WORKER_INDEX.set(worker_index)
        taken = 0

        def advance(by: int = 1) -> None:
            nonlocal done, taken
            by = min(by, turns - taken)
            done, taken = done + by, taken + by
            progress(name, done, samples * turns)

        while (index := await queue.next()) is not None:
            taken = 0
            try:
                queue.finish(index, await run_sample(plan, name, index, subject, caller, advance))
            except NotNeeded:
                return
            except KnowdoError as stop:
                stops.append(stop)
                queue.close()
            else:
                advance(turns)
                await asyncio.sleep(0)  # a policy never awaits, and Ctrl-C must still stop it

    workers = [asyncio.create_task(worker(worker_index)) for worker_index in range(concurrency)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    if stops:
        raise stops[0]
