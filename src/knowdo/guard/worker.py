"""What one worker holds open, and its work between requests."""

import asyncio
import json
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import numpy as np

from knowdo.core.seeds import Rng, derive_seed, stream
from knowdo.guard.models import SecondModels, open_upstream
from knowdo.guard.privacy import context_name
from knowdo.guard.setup import Setup
from knowdo.guard.state import memory
from knowdo.guard.state import store as counters
from knowdo.guard.state.decision_log import Trail
from knowdo.guard.state.store import Store, Traffic, checkpoint, prepare
from knowdo.models.gate import Gate
from knowdo.models.python.function import Function
from knowdo.models.secrets import redactor
from knowdo.remedies.stack import Layer
from knowdo.runs import options as stacks

LOG = logging.getLogger("knowdo.guard")
_QUIET = 10.0
"""Seconds between two warnings."""


class Parts:
    """Made, used and closed on one event loop."""

    def __init__(self, setup: Setup, function: Function | None = None, lends_key: bool = False) -> None:
        self.setup, self.redact = setup, redactor()
        self.keys = {layer.remedy.name: _state_key(layer) for layer in setup.layers}
        for layer in setup.layers:
            if layer.data and isinstance(gate := layer.data.content, Gate):
                gate.classify("Is the embedder there?", ())
        self.store = Store(prepare(setup.folder))
        self.seconds = SecondModels(setup.helpers)
        self.upstream = open_upstream(setup, function, lends_key)
        self.trail = Trail(self.store, setup.settings)
        self.salt: str = memory.recall(self.store.db, "salt")
        self._fresh = np.random.default_rng()
        self._counts: Counter[tuple[str, tuple[str, ...]]] = Counter()
        self._background: set[asyncio.Task[None]] = set()
        self._warned, self._mentioned = -_QUIET, set[str]()
        self._tidying = asyncio.create_task(self._tidy())

    def rng(self) -> Rng:
        if (seed := self.setup.settings.seed) is None:
            return self._fresh
        # The count is in the store, or a restart and every other worker would draw the same again.
        with suppress(sqlite3.Error):
            self.store.hold()
            memory.keep(self.store.db, "draws", count := (memory.recall(self.store.db, "draws") or 0) + 1)
            return stream(seed, "guard", count)
        return self._fresh

    def traffic(self, episode: str, rng: Rng) -> Traffic:
        """All the requests of an episode fall on one side."""
        settings = self.setup.settings
        if settings.shadow:
            return "shadow"
        if not settings.holdout:
            return "guarded"
        salt = self.salt if settings.seed is None else settings.seed
        lot = derive_seed(salt, "holdout", episode) / 2**63 if episode else rng.random()
        return "holdout" if lot < settings.holdout else "guarded"

    def context(self, label: str) -> str:
        """The name under which a context is stored, and its rewards are learnt."""
        return label if self.setup.settings.keep_text else context_name(label, self.setup.contexts, self.salt)

    def in_background(self, work: Callable[[], Coroutine[Any, Any, None]]) -> bool:
        if len(self._background) >= self.setup.settings.max_in_flight:
            return False
        self._background.add(task := asyncio.create_task(work()))
        task.add_done_callback(self._background.discard)
        return True

    def count(self, name: str, *labels: str) -> None:
        """Stored a little later, so that a refusal never waits for the disk."""
        self._counts[name, labels] += 1

    def trail_failed(self, error: sqlite3.Error) -> None:
        self.count("trail_failures")
        self.warn(f"Cannot write {self.store.path}: {error}.")

    def warn(self, message: str) -> None:
        if (now := time.monotonic()) - self._warned >= _QUIET:
            self._warned = now
            LOG.warning("%s", self.redact(message))

    def mention(self, message: str) -> None:
        """Once. The messages are out of a fixed set."""
        if message not in self._mentioned:
            self._mentioned.add(message)
            LOG.info("%s", message)

    def flush(self) -> None:
        if self._counts:
            with suppress(sqlite3.Error):
                with self.store.writing() as db:
                    counters.add(db, [(name, labels, n) for (name, labels), n in self._counts.items()])
                self._counts.clear()

    async def close(self) -> None:
        await settle({self._tidying}, 0)
        await settle(self._background, self.setup.settings.drain)
        with suppress(sqlite3.Error):
            while self.trail.catch_up():
                pass
        self.flush()
        await self.seconds.close()
        await self.upstream.close()
        self.store.close()

    async def _tidy(self) -> None:
        while True:
            self.flush()
            more = behind = False
            with suppress(sqlite3.Error):
                behind = self.trail.catch_up()
            with suppress(sqlite3.Error, RuntimeError):  # no thread starts once the main one has ended
                if not (more := self.trail.prune()):
                    await asyncio.to_thread(checkpoint, self.store.path)
            await asyncio.sleep(0.01 if more or behind else 1)


async def settle(tasks: set[asyncio.Task[Any]], seconds: float) -> None:
    """Those that do not end in time are cancelled."""
    if tasks and (late := (await asyncio.wait(tasks, timeout=seconds))[1]):
        for task in late:
            task.cancel()
        await asyncio.wait(late)


def _state_key(layer: Layer) -> str:
    """Under other settings a remedy starts afresh: a new budget is not charged for the old one."""
    return f"{layer.remedy.name}/{json.dumps(stacks.stored(layer), sort_keys=True)}"
