"""Writing decisions and their feedback, and forgetting old ones."""

import hashlib
import json
import sqlite3
import time
from collections.abc import Callable
from dataclasses import fields
from itertools import islice
from typing import Any

from knowdo.guard.exchange import Refusal
from knowdo.guard.settings import GuardSettings
from knowdo.guard.state import store as counters
from knowdo.guard.state.memory import learn
from knowdo.guard.state.store import LATE, Entry, Store, late_since

LONGEST_TEXT = 8000
_BATCH = 200
_MOST_WAITING = 10_000
_AWAITED = 3600.0
"""Seconds for which a row that was not stored may yet come from another worker."""
_TEXTS = ("asked", "reply", "said")
_COLUMNS = tuple(field.name for field in fields(Entry) if field.name != "tools")
_WRITE = (
    f"INSERT INTO decisions ({', '.join(_COLUMNS)}, toolset) VALUES ({'?, ' * len(_COLUMNS)}?) "
    f"ON CONFLICT (id) DO UPDATE SET {', '.join(f'{c} = excluded.{c}' for c in _COLUMNS if c != 'id')}"
)
_FED = "SELECT traffic, kind, reward, needs_tool FROM decisions WHERE id = ?"
_LESSON = "SELECT traffic, choice, context, sent, reward FROM decisions WHERE id = ?"


class Trail:
    def __init__(self, store: Store, settings: GuardSettings) -> None:
        self._store, self._settings = store, settings
        self._waiting: dict[str, tuple[Entry, Callable[[str], str], bool]] = {}

    @property
    def failing(self) -> bool:
        return self._store.failing or bool(self._waiting)

    def write(
        self, entry: Entry, redact: Callable[[str], str], last: bool = True, first: bool = False
    ) -> None:
        """A row is `first` written before its id goes out. One that is not yet complete is written again.

        If that fails, the row waits for `catch_up`.
        """
        try:
            self._write(entry, redact, last)
        except sqlite3.Error:
            entry.id += LATE * first
            self._waiting[entry.id] = entry, redact, last
            if len(self._waiting) > _MOST_WAITING:
                del self._waiting[next(iter(self._waiting))]
            raise

    def catch_up(self) -> bool:
        """Write one batch of the rows that wait. True if there are more."""
        for waiting in list(islice(self._waiting.values(), _BATCH)):
            self._write(*waiting)
        return bool(self._waiting)

    def _write(self, entry: Entry, redact: Callable[[str], str], last: bool) -> None:
        row = [self._cell(name, getattr(entry, name), redact) for name in _COLUMNS]
        tools = redact(json.dumps(entry.tools)) if entry.tools and self._settings.keep_text else None
        digest = tools and hashlib.sha256(tools.encode()).hexdigest()[:24]
        with self._store.writing() as db:
            early = db.execute(
                "SELECT reward FROM decisions WHERE id = ? AND sent IS NULL", (entry.id,)
            ).fetchone()
            db.execute(_WRITE, (*row, digest))
            if tools:
                db.execute(
                    "INSERT INTO toolsets SELECT ?, ?, max(n) FROM decisions WHERE true "
                    "ON CONFLICT DO UPDATE SET last = excluded.last",
                    (digest, tools),
                )
            if early and early[0] is not None:  # the reward came before the reply had ended
                self._teach(db, entry.id)
            if last:
                counters.add(db, counters.of_entry(entry))
        self._waiting.pop(entry.id, None)

    def feedback(self, decision_id: str, reward: float | None, needs_tool: bool | None) -> None:
        """All of it is committed when this returns, or none of it."""
        if waiting := self._waiting.get(decision_id):
            self._write(*waiting)
        with self._store.writing() as db:
            if not (row := db.execute(_FED, (decision_id,)).fetchone()):
                raise self._missing(decision_id)
            traffic, kind, rewarded, corrected = row
            for what, new, old in (("reward", reward, rewarded), ("correction", needs_tool, corrected)):
                if new is not None and old is not None:
                    again = f"That decision already has a {what}, which stands."
                    raise Refusal(409, "already_recorded", again, (("x-should-retry", "false"),))
            if needs_tool is not None:
                if kind != "tools":
                    why = "needs_tool is for a request that offered tools, other than the governed choice."
                    raise Refusal(400, "invalid_feedback", why)
                db.execute("UPDATE decisions SET needs_tool = ? WHERE id = ?", (needs_tool, decision_id))
                counters.add(db, [("corrections", (), 1)])
            if reward is not None:
                db.execute("UPDATE decisions SET reward = ? WHERE id = ?", (reward, decision_id))
                counters.add(db, [("rewards", (traffic,), 1), ("reward_sum", (traffic,), reward)])
                self._teach(db, decision_id)

    def prune(self) -> bool:
        """Forget one batch, so that no request waits long. True if there may be more."""
        cutoff = time.time() - self._settings.keep_days * 86_400
        oldest = "SELECT n, time FROM decisions ORDER BY n LIMIT ?"
        surplus = (
            "SELECT n FROM decisions WHERE n <= (SELECT max(n) FROM decisions) - ? "
            "AND needs_tool IS NULL LIMIT ?"
        )
        with self._store.writing() as db:
            gone = {(n,) for n, at in db.execute(oldest, (_BATCH,)).fetchall() if at < cutoff}
            gone.update(db.execute(surplus, (self._settings.keep_rows, _BATCH)))
            db.executemany("DELETE FROM decisions WHERE n = ?", gone)
            if gone:
                db.execute("DELETE FROM toolsets WHERE last < (SELECT ifnull(min(n), 1e18) FROM decisions)")
        return len(gone) >= _BATCH

    def _missing(self, decision_id: str) -> Refusal:
        since = late_since(decision_id)
        if since is not None and (self.failing or time.time() - since < _AWAITED):
            return not_stored()
        return Refusal(404, "unknown_decision", "No decision has that id, or it is past keeping.")

    def _teach(self, db: sqlite3.Connection, decision_id: str) -> None:
        """The hold-out teaches nothing, so that the guarded side has no help that it would lack alone."""
        traffic, choice, context, sent, reward = db.execute(_LESSON, (decision_id,)).fetchone()
        if sent is not None and traffic != "holdout":
            learn(db, choice, context or "", sent, reward, self._settings.keep_rewards)

    def _cell(self, name: str, value: Any, redact: Callable[[str], str]) -> Any:
        if isinstance(value, tuple):
            return redact(json.dumps(value)) if value else None
        if not isinstance(value, str):
            return value
        if name in _TEXTS and not self._settings.keep_text:
            return None
        if name in (*_TEXTS, "model", "episode", "failure"):
            value = redact(value[: 2 * LONGEST_TEXT])[:LONGEST_TEXT]
        return value if value.isascii() else value.encode(errors="replace").decode()


def not_stored() -> Refusal:
    return Refusal(
        503, "trail_failed", "The feedback was not stored. Send it again.", (("retry-after", "1"),)
    )
