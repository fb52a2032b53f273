"""What the guard remembers of the responses and conversations that a provider stores.

Their items stay in one worker's memory, unless `keep_text` lets them into the table `chains`. All workers
always share a `Link` for each id there, which quotes no message. The stored format is JSON under the keys
`link/ID`, `item/ID` and `turn/KEY`. A turn is `[the key of the turn before, items]`.
"""

import json
import secrets
import sqlite3
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from knowdo.core.types import Json
from knowdo.data.guard_db import Store
from knowdo.guard.settings import GuardSettings

MAX_MEMORY_BYTES, MAX_DISK_BYTES = 64_000_000, 1_000_000_000
START = ""
"""In place of a turn's key: nothing came before."""
_ROW_BYTES, _BATCH = 100, 200
# `n` counts the bytes written so far, so that the oldest rows can be dropped by size.
_PUT = "INSERT OR REPLACE INTO chains VALUES ((SELECT ifnull(max(n), 0) FROM chains) + ?, ?, ?, ?)"


@dataclass(frozen=True)
class Link:
    """What a request that continues a stored response or conversation needs. By default nothing is known."""

    turn: str | None = None
    """The key of its latest turn."""
    upstream_id: str = ""
    """The response that the provider must continue instead, if a retry went out under this one's id."""
    repair: Sequence[Json] = field(default_factory=list)
    """Input items that tell the model what became of the calls or the text that the client did not get."""
    asked: str = ""
    """The reference of the request for confirmation that it ends on."""
    is_changed: bool = True
    """The provider's copy is not what the client got."""
    follows_change: bool = True
    """That may be so of it, or of anything before it."""


class ChainStore:
    """One worker's memory of stored turns. Whatever it has forgotten, or cannot read, is unknown."""

    def __init__(
        self,
        store: Store,
        settings: GuardSettings,
        redact: Callable[[str], str],
        on_failure: Callable[[sqlite3.Error], None],
    ) -> None:
        self._store, self._settings, self._redact, self._on_failure = store, settings, redact, on_failure
        self._memory: OrderedDict[str, str] = OrderedDict()
        self._bytes = 0

    def link(self, stored_id: str) -> Link:
        """The link of a response or a conversation."""
        return Link(**json.loads(self._from_disk(f"link/{stored_id}") or "{}"))

    def item(self, item_id: str) -> tuple[Json, bool] | None:
        """An output item as the client got it, and whether the provider's copy may differ."""
        return (*json.loads(found),) if (found := self._text(f"item/{item_id}")) else None

    def items_up_to(self, turn: str | None) -> tuple[list[Json], bool]:
        """The items of a turn and of those before it, as far as they are known, and whether that is all."""
        turns, room = [], self._settings.max_body
        while turn and (found := self._text(f"turn/{turn}")) and (room := room - len(found)) >= 0:
            turn, items = json.loads(found)
            turns.append(items)
        return [item for items in reversed(turns) for item in items], turn == START

    def add_turn(self, before: str | None, items: Sequence[Json]) -> str:
        """Remember the items that follow a turn, and return their key."""
        self._keep(f"turn/{(key := secrets.token_hex(12))}", [before, items])
        return key

    def add_item(self, item: Json, is_changed: bool) -> None:
        """Remember an output item, for requests that name it by its id."""
        self._keep(f"item/{item['id']}", [item, is_changed])

    def save_links(self, links: Mapping[str, Link]) -> None:
        """Store links by the ids of their responses or conversations."""
        self._write({f"link/{stored_id}": json.dumps(vars(link)) for stored_id, link in links.items()})

    def prune(self) -> bool:
        """Delete one batch of expired rows. Returns True if it was full."""
        db, cutoff = self._store.db, time.time() - self._settings.keep_days * 86_400
        oldest = db.execute(
            "SELECT n, time, (SELECT max(n) FROM chains) FROM chains ORDER BY n LIMIT ?", (_BATCH,)
        )
        if gone := [(n,) for n, at, last in oldest.fetchall() if at < cutoff or n < last - MAX_DISK_BYTES]:
            with self._store.writing():
                db.executemany("DELETE FROM chains WHERE n = ?", gone)
        return len(gone) == _BATCH

    def _keep(self, key: str, value: Any) -> None:
        text = json.dumps(value)
        self._bytes += len(text) + _ROW_BYTES
        if old := self._memory.pop(key, None):
            self._bytes -= len(old) + _ROW_BYTES
        self._memory[key] = text
        while self._bytes > MAX_MEMORY_BYTES:
            self._bytes -= len(self._memory.popitem(last=False)[1]) + _ROW_BYTES
        if self._settings.keep_text:
            self._write({key: self._redact(text)})

    def _text(self, key: str) -> str | None:
        if key not in self._memory:
            return self._from_disk(key)
        self._memory.move_to_end(key)
        return self._memory[key]

    def _from_disk(self, key: str) -> str | None:
        with suppress(sqlite3.Error):
            row = self._store.db.execute(
                "SELECT value FROM chains WHERE key = ?", (_storable(key),)
            ).fetchone()
            return str(row[0]) if row else None
        return None

    def _write(self, values: Mapping[str, str]) -> None:
        rows = [
            (len(value) + _ROW_BYTES, _storable(key), time.time(), value) for key, value in values.items()
        ]
        try:
            with self._store.writing() as db:
                db.executemany(_PUT, rows)
        except sqlite3.Error as error:
            self._on_failure(error)


def _storable(key: str) -> str:
    """An id comes from a client or a server, and may hold half of a surrogate pair."""
    return key.encode(errors="replace").decode()
