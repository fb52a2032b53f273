"""What one worker holds open (the database, the upstream and any second models), and its housekeeping."""

import asyncio
import json
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from knowdo.core.errors import KnowdoError
from knowdo.core.model import Model, ModelOutput, Request
from knowdo.core.seeds import Rng, derive_seed, stream
from knowdo.data import guard_db, guard_postgres
from knowdo.guard import allowance, metrics
from knowdo.guard.choice import name_of
from knowdo.guard.exchange import Upstream
from knowdo.guard.rules.reloader import Reloader
from knowdo.guard.setup import GuardConfig
from knowdo.guard.state import memory
from knowdo.guard.state.chain_store import ChainStore
from knowdo.guard.state.decision_log import DecisionLog, Traffic
from knowdo.guard.state.store import STORE_ERRORS, Store
from knowdo.guard.status.renderer import LogOpener
from knowdo.guard.status.window import MOST
from knowdo.guard.tracing import Tracing
from knowdo.guard.upstream import HttpUpstream
from knowdo.models.gate import Gate
from knowdo.models.http import HttpModel
from knowdo.models.python.function import Function
from knowdo.models.registry import make_subject
from knowdo.models.secrets import redactor
from knowdo.models.settings import HttpSettings
from knowdo.remedies import explore
from knowdo.remedies.stack import Layer
from knowdo.runs import options
from knowdo.runs.model_pool import ModelSpec

LOG = logging.getLogger("knowdo.guard")
KEY_VARIABLE = "KNOWDO_API_KEY"
_WARNING_INTERVAL = 10.0
"""Seconds between two warnings."""
_REWARDS_INTERVAL = 5.0
"""Seconds after which a worker that gets no requests reads the rewards again, to have them in an outage."""


class Worker:
    """The resources that all of a worker's requests share. It is made, used and closed on one event loop."""

    def __init__(self, setup: GuardConfig, function: Function | None = None, lends_key: bool = False) -> None:
        self.setup, self.redact = setup, redactor()
        self.state_keys = {layer.remedy.name: _state_key(layer) for layer in setup.layers}
        for layer in setup.layers:
            if layer.data and isinstance(gate := layer.data.content, Gate):
                gate.classify("Is the embedder there?", ())
        self.store = _open_store(setup)
        self.second_models = SecondModels(setup.second_models)
        self.upstream = open_upstream(setup, function, lends_key)
        self.decision_log = DecisionLog(self.store, setup.settings, setup.contexts)
        self.tracing = Tracing()
        self._unseeded_rng = np.random.default_rng()
        self._counts: Counter[tuple[str, tuple[str, ...]]] = Counter()
        self._background: set[asyncio.Task[None]] = set()
        self._warned, self._logged = -_WARNING_INTERVAL, set[str]()
        secret = (
            (setup.database.password or os.environ.get(KEY_VARIABLE, "").strip()) if setup.database else ""
        )
        self.chains = ChainStore(self.store, setup.settings, secret, self.redact, self.write_failed)
        self._reloader = Reloader(setup, self.store)
        self._log = setup.database or (setup.folder / guard_db.FILE).resolve()
        self._rewards: memory.Rewards | None = None
        self._rewards_due = 0.0
        self._local_state: dict[str, Any] = {}
        self._published = asyncio.Event()
        self._housekeeping = asyncio.create_task(self._housekeep())

    async def started(self) -> None:
        """Wait until the rules are described in the state, or that has failed."""
        await self._published.wait()

    @property
    def log_file(self) -> LogOpener:
        """Gives the decision log as a file. That may block, and any thread or process may do it."""
        if isinstance(self._log, Path):
            return partial(_as_it_is, self._log)
        return partial(guard_postgres.snapshot, self._log, MOST, self.setup.settings.database_timeout)

    def exposition(self, in_flight: int, bytes_in_flight: int) -> bytes:
        """The body of /metrics."""
        self.flush()
        counts = None
        with suppress(*STORE_ERRORS):
            counts = metrics.read_counts(self.store.db)
        gauges = {
            "in_flight": in_flight,
            "bytes_in_flight": bytes_in_flight,
            "database_up": counts is not None and not self.store.failing,
            "waiting_decisions": self.decision_log.waiting,
        }
        stale = {"rules_stale": bool(self._reloader.error)} if self.setup.rules else {}
        return metrics.exposition(counts, gauges | stale)

    async def refresh_rules(self) -> None:
        """Put the rules file into force if it has changed. Running requests keep their rules."""
        self.setup = await self._reloader.current()

    def rewards(self) -> memory.Rewards:
        """What is learned about the governed choice or, while the database is down, was when last read."""
        assert self.setup.governed
        try:
            self._rewards = memory.read_rewards(self.store.db, name_of(self.setup.governed))
            self._rewards_due = time.monotonic() + _REWARDS_INTERVAL
        except STORE_ERRORS:
            if self._rewards is None or self.setup.refuses:
                raise
        return self._rewards

    def local_state(self, remedy: str) -> dict[str, Any] | None:
        """Where a remedy may keep a state of this worker's own while the database is down, if anywhere.

        The budget of `explore` is a share of its choices, so it holds for the whole if it does for each part.
        """
        return self._local_state if remedy == explore.REMEDY.name and not self.setup.refuses else None

    def rng(self) -> Rng:
        """The random stream for one request."""
        if (seed := self.setup.settings.seed) is None:
            return self._unseeded_rng
        # The count is in the store, or a restart and every other worker would draw the same again.
        with suppress(*STORE_ERRORS):
            self.store.hold()
            memory.save(self.store.db, "draws", count := (memory.load(self.store.db, "draws") or 0) + 1)
            return stream(seed, "guard", count)
        return self._unseeded_rng

    @property
    def holdout(self) -> float:
        """The share that is held out now. Without the salt, an episode could land on both sides."""
        with suppress(*STORE_ERRORS):
            if self.store.salt and not self.setup.settings.shadow:
                return self.setup.settings.holdout
        return 0.0

    def traffic(self, episode: str, rng: Rng) -> Traffic:
        """Assign a request to guarded, hold-out or shadow traffic. An episode is never split."""
        settings = self.setup.settings
        if settings.shadow:
            return "shadow"
        if not self.holdout:
            return "guarded"
        salt = self.store.salt if settings.seed is None else settings.seed
        draw = derive_seed(salt, "holdout", episode) / 2**63 if episode else rng.random()
        return "holdout" if draw < settings.holdout else "guarded"

    def in_background(self, work: Callable[[], Coroutine[Any, Any, None]]) -> bool:
        """Start work that no client waits for. Returns False if too much is running already."""
        if len(self._background) >= self.setup.settings.max_in_flight:
            return False
        self._background.add(task := asyncio.create_task(work()))
        task.add_done_callback(self._background.discard)
        allowance.extend_to(task)
        return True

    def count(self, name: str, *labels: str) -> None:
        """Add one to a counter. It is stored a little later, so that an error response never waits for the
        disk.
        """
        self._counts[name, labels] += 1

    def write_failed(self, error: Exception) -> None:
        """Count and report a failure to write the database."""
        self.count("trail_failures")
        self.warn(f"Cannot use {self.store.name}: {error}.")

    def warn(self, message: str) -> None:
        """Log a warning, unless another was logged in the last few seconds."""
        if (now := time.monotonic()) - self._warned >= _WARNING_INTERVAL:
            self._warned = now
            LOG.warning("%s", self.redact(message))

    def log_once(self, message: str, level: int = logging.INFO) -> None:
        """Log a message the first time that it comes. The messages must be out of a fixed set."""
        if message not in self._logged:
            self._logged.add(message)
            LOG.log(level, "%s", message)

    def flush(self) -> None:
        """Store the counts that are waiting."""
        if counts := self._counts:
            self._counts = Counter()
            try:
                with self.store.writing() as db:
                    metrics.add_counts(db, [(name, labels, n) for (name, labels), n in counts.items()])
            except STORE_ERRORS:
                self._counts += counts

    async def close(self) -> None:
        """Finish the background work, write what is waiting, and release everything."""
        await wait_or_cancel({self._housekeeping}, 0)
        await wait_or_cancel(self._background, self.setup.settings.drain)
        await asyncio.create_task(self._write_the_rest())  # this task may be older than the store
        await self.second_models.close()
        await self.upstream.close()
        await self._reloader.close()
        self.store.close()

    async def _write_the_rest(self) -> None:
        with suppress(*STORE_ERRORS, RuntimeError):
            if self.store.failing:
                await self.store.maintain()
        with suppress(*STORE_ERRORS):
            while self.decision_log.catch_up() | self.chains.catch_up():
                await asyncio.sleep(0)
        self.flush()
        if lost := self.decision_log.waiting:
            LOG.error("%d decision(s) could not be written to %s, and are lost.", lost, self.store.name)

    def _refresh_rewards(self) -> None:
        if self.setup.governed and self.setup.layers and time.monotonic() > self._rewards_due:
            self.rewards()

    async def _housekeep(self) -> None:
        with suppress(*STORE_ERRORS):
            self._reloader.publish()
            self._refresh_rewards()
        self._published.set()
        while True:
            await self.refresh_rules()
            more, was_failing = False, self.store.failing
            with suppress(*STORE_ERRORS):
                more = self.decision_log.prune() | self.chains.prune()
            try:
                if not more:
                    with suppress(RuntimeError):  # no thread starts once the main one has ended
                        await self.store.maintain()
                self.flush()
                self._reloader.publish()
                self._refresh_rewards()
                more |= self.decision_log.catch_up() | self.chains.catch_up()
            except STORE_ERRORS as error:
                self.warn(f"Cannot use {self.store.name}: {error}.")
            if was_failing and not self.store.failing:
                LOG.info("The guard can use %s again.", self.store.name)
            await asyncio.sleep(0.01 if more else 1)


def _as_it_is(path: Path) -> AbstractContextManager[Path]:
    return nullcontext(path)


def _open_store(setup: GuardConfig) -> Store:
    if not setup.database:
        return guard_db.Store(guard_db.prepare(setup.folder))
    from knowdo.guard.state.postgres import PostgresStore

    store = PostgresStore(setup.database, setup.settings.database_timeout)
    if not store.was_copied and (path := setup.folder / guard_db.FILE).is_file():
        LOG.warning(
            "What %s has learned is not in use. Before any traffic, run: knowdo migrate %s",
            path,
            setup.folder,
        )
    return store


async def wait_or_cancel(tasks: set[asyncio.Task[Any]], seconds: float) -> None:
    """Wait for tasks, and cancel those that do not end in time."""
    if tasks and (late := (await asyncio.wait(tasks, timeout=seconds))[1]):
        for task in late:
            task.cancel()
        await asyncio.wait(late)


def _state_key(layer: Layer) -> str:
    """A remedy's state is kept by its settings, so that a new budget is not charged for the old one."""
    return f"{layer.remedy.name}/{json.dumps(options.encode_layer(layer), sort_keys=True)}"


def open_upstream(setup: GuardConfig, function: Function | None, lends_key: bool) -> Upstream:
    """Open the server or the local model that the guard stands in front of."""
    agent = setup.agent
    if agent.base_url and isinstance(agent.settings, HttpSettings):
        kind, timeout = agent.model.partition(":")[0], setup.settings.upstream_timeout
        return HttpUpstream(kind, agent.base_url, agent.settings, timeout, lends_key, setup.whole_host)
    from knowdo.guard.local import LocalUpstream

    return LocalUpstream(
        agent.model, make_subject(function or agent.model, agent.settings, None), agent.settings
    )


class SecondModels:
    """The models that remedies use for their own calls in place of the agent's, by remedy."""

    def __init__(self, specs: Mapping[str, ModelSpec]) -> None:
        self._open = {remedy: _open_model(one) for remedy, one in specs.items()}

    def __contains__(self, remedy: str) -> bool:
        return remedy in self._open

    async def ask(self, remedy: str, request: Request) -> ModelOutput:
        """Call a remedy's model once. A failure is a reply whose `finish` is "error"."""
        model = self._open[remedy]
        try:
            return await (model.attempt if isinstance(model, HttpModel) else model.generate)(request)
        except KnowdoError as error:
            return ModelOutput(finish="error", detail=str(error))

    async def close(self) -> None:
        """Close all the models."""
        while self._open:
            await self._open.popitem()[1].close()


def _open_model(spec: ModelSpec) -> Model:
    settings = spec.settings
    if isinstance(settings, HttpSettings) and "retries" not in settings.model_fields_set:
        settings = settings.model_copy(update={"retries": 0})  # a client is waiting
    opener = make_subject(spec.model, settings, spec.base_url).open
    assert opener, "a classical policy is refused as a second model"
    return opener()
