"""Reloads the rules when their files change. A bad file leaves the old rules in force."""

import asyncio
import hashlib
import logging
import time
from contextlib import suppress
from dataclasses import replace

from knowdo.core.errors import KnowdoError
from knowdo.guard.metrics import add_counts
from knowdo.guard.rules.files import Stamp, rule_files, stamp_of
from knowdo.guard.setup import GuardConfig
from knowdo.guard.state.memory import RULES_KEY, load, save
from knowdo.guard.state.store import STORE_ERRORS, Store
from knowdo.remedies.stack import Layer

LOG = logging.getLogger("knowdo.guard")
_PATIENCE = 10.0
"""Seconds for which requests wait for new rules to compile, before they go on under the old ones."""


class Reloader:
    """Keeps one worker's configuration up to date with its rules file, and the store with both."""

    def __init__(self, setup: GuardConfig, store: Store) -> None:
        self._setup, self._store, self._stamp = setup, store, setup.rules_stamp
        self._loading: asyncio.Task[None] | None = None
        self._deadline = 0.0
        self.error: str | None = None
        """Why the files, as they are now, were refused."""
        self._unpublished: tuple[str | None, str] | None = None, _version(self._stamp)

    async def current(self) -> GuardConfig:
        """The configuration, with the rules that the files now hold if those compile."""
        if not self._loading and stamp_of(file for file, _ in self._stamp) != self._stamp:
            self._loading, self._deadline = asyncio.create_task(self._reload()), time.monotonic() + _PATIENCE
        if self._loading and (left := self._deadline - time.monotonic()) > 0:
            await asyncio.wait([self._loading], timeout=left)
        return self._setup

    async def close(self) -> None:
        """End the processes that run the rules."""
        if self._loading:
            await asyncio.wait([self._loading])
        if self._setup.rules:
            self._setup.rules.close()

    async def _reload(self) -> None:
        old, path = self._setup, self._stamp[0][0]
        try:
            self._stamp = stamp_of(rule_files(path))
            enforcement, *layers = await asyncio.to_thread(_read_again, old.all_layers, self._stamp)
        except Exception as error:
            cause = str(error) if isinstance(error, KnowdoError) else f"{path}: {type(error).__name__}."
            LOG.error("The rules were not reloaded, and the old ones stay in force. %s", cause)
            self.error, self._unpublished = cause, ("refused", _version(self._stamp))
        else:
            self._setup = replace(old, enforcement=enforcement, layers=tuple(layers))
            LOG.info("Reloaded the rules from %s.", path)
            self.error, self._unpublished = None, ("loaded", _version(self._stamp))
            assert old.rules
            old.rules.close()
        finally:
            with suppress(*STORE_ERRORS):
                self.publish()
            self._loading = None

    def publish(self) -> None:
        """Describe the rules for the status page. A change that several workers meet is counted once."""
        if not (change := self._unpublished):
            return
        (result, version), rules = change, self._setup.rules
        described = rules and {
            "rules": {
                r.id: {
                    "text": r.text,
                    "tools": r.tools,
                    "on_violation": r.on_violation,
                    "from_schema": r.from_schema,
                }
                for r in rules.rules
            },
            "digest": rules.digest,
            "error": self.error,
            "version": version,
        }
        if rules or load(self._store.db, RULES_KEY):
            with self._store.writing() as db:
                self._store.lock(RULES_KEY)
                is_new = (load(db, RULES_KEY) or {}).get("version") != version
                save(db, RULES_KEY, described)
                if result and is_new:
                    add_counts(db, [("rule_reloads", (result,), 1)])
        if self._unpublished is change:
            self._unpublished = None


def _version(stamp: Stamp) -> str:
    """A digest of the files, which is the same on every replica."""
    digest = hashlib.sha256()
    for file, _ in stamp:
        with suppress(OSError, ValueError):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _read_again(layers: tuple[Layer, ...], stamp: Stamp) -> list[Layer]:
    """The layers, of which those that work from the rules file have read it again."""
    return [
        replace(layer, data=layer.remedy.files.read(layer.settings))
        if layer.remedy.files and getattr(layer.settings, "rules", None) == stamp[0][0]
        else layer
        for layer in layers
    ]
