"""What the guard remembers of the responses and conversations that a provider stores.

The values are JSON, under the names `link/ID`, `item/ID` and `turn/KEY`. A turn is `[the key of the turn
before, items]`. All workers share them through the table `chains`, which holds no name: HKDF derives from a
name both the row's key and the AES-GCM key of its value. So it takes an id to read what led up to it.

A short id could be guessed. Without `keep_text`, the text under one is also encrypted with a secret that the
database does not hold: one that all replicas are given, or else one in the memory of one server's processes.
"""

import hashlib
import json
import multiprocessing
import re
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from knowdo.core.types import Json
from knowdo.guard.allowance import LARGE, charge
from knowdo.guard.settings import GuardSettings
from knowdo.guard.state.store import STORE_ERRORS, Store

MAX_MEMORY_BYTES, MAX_DISK_BYTES = 64_000_000, 1_000_000_000
START = ""
"""In place of a turn's key: nothing came before."""
_ROW_BYTES, _BATCH, _NONCE_BYTES = 100, 200, 12
# Without a prefix, the decision log would keep such an id in the clear if a client named an episode by it.
_UNGUESSABLE = re.compile(r"[a-z]{1,16}_[a-zA-Z0-9]{24,}")
# `n` counts the bytes written so far, so that the oldest rows can be dropped by size.
_PUT = (
    "INSERT INTO chains VALUES ((SELECT coalesce(max(n), 0) FROM chains) + ?, ?, ?, ?) "
    "ON CONFLICT (key) DO UPDATE SET (n, time, value) = (excluded.n, excluded.time, excluded.value)"
)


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
    """The stored turns, with the latest in memory. Whatever is forgotten is unknown.

    A read raises one of STORE_ERRORS if the database fails.
    """

    def __init__(
        self,
        store: Store,
        settings: GuardSettings,
        secret: str,
        redact: Callable[[str], str],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._store, self._settings, self._redact, self._on_failure = store, settings, redact, on_failure
        self._memory: OrderedDict[str, str] = OrderedDict()
        # It may be a password, which a stolen copy of the table must not make easy to guess.
        self._secret = secret and hashlib.scrypt(secret.encode(), salt=b"knowdo chains", n=2**14, r=8, p=1)
        self._unsaved: dict[str, str] = {}
        self._waiting: dict[str, str] = {}
        self._bytes = self._waiting_bytes = 0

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
            charge(len(found))
            turn, items = json.loads(found)
            turns.append(items)
        return [item for items in reversed(turns) for item in items], turn == START

    def add_turn(self, before: str | None, items: Sequence[Json], ids: Sequence[str]) -> str:
        """Remember the items that follow a turn, and return their key, for the links of these ids."""
        # The key has the form of an unguessable id only if all that lead to it do.
        key = "turn_" * all(map(_UNGUESSABLE.fullmatch, ids)) + secrets.token_hex(16)
        self._keep(f"turn/{key}", [before, items])
        return key

    def add_item(self, item: Json, is_changed: bool) -> None:
        """Remember an output item, for requests that name it by its id."""
        self._keep(f"item/{item['id']}", [item, is_changed])

    def save_links(self, links: Mapping[str, Link], conversation: str = "") -> bool:
        """Store links by the ids of their responses or conversations, with the turns and items just added.

        Returns False if that failed. All then waits for `catch_up` but the link of `conversation`, which
        another worker may have replaced by then.
        """
        added, self._unsaved = self._unsaved, {}
        added |= {f"link/{one}": json.dumps(vars(link)) for one, link in links.items()}
        try:
            self._write(added)
        except STORE_ERRORS as error:
            self._on_failure(error)
            added.pop(f"link/{conversation}", None)
            if (size := self._waiting_bytes + sum(map(len, added.values()))) <= MAX_MEMORY_BYTES:
                self._waiting.update(added)
                self._waiting_bytes = size
            return False
        return True

    def catch_up(self) -> bool:
        """Write one batch of the values that wait. Returns True if there are more."""
        if batch := dict(islice(self._waiting.items(), _BATCH)):
            self._write(batch)
            self._waiting = {name: value for name, value in self._waiting.items() if name not in batch}
            self._waiting_bytes = sum(map(len, self._waiting.values()))
        return bool(self._waiting)

    def prune(self) -> bool:
        """Delete one batch of expired rows. Returns True if it was full."""
        db, cutoff = self._store.db, time.time() - self._settings.keep_days * 86_400
        oldest = db.execute(
            "SELECT n, time, (SELECT max(n) FROM chains) FROM chains ORDER BY n LIMIT ?", (_BATCH,)
        )
        if gone := [(n,) for n, at, last in oldest.fetchall() if at < cutoff or n < last - MAX_DISK_BYTES]:
            with self._store.writing():
                self._store.lock("chains")
                db.executemany("DELETE FROM chains WHERE n = ?", gone)
        return len(gone) == _BATCH

    def _keep(self, key: str, value: Any) -> None:
        text = json.dumps(value)
        if old := self._memory.pop(key, None):
            self._bytes -= len(old) + _ROW_BYTES
        if len(text) < LARGE:  # a larger one would push out the turns of many conversations
            self._memory[key] = text
            self._bytes += len(text) + _ROW_BYTES
        while self._bytes > MAX_MEMORY_BYTES:
            self._bytes -= len(self._memory.popitem(last=False)[1]) + _ROW_BYTES
        self._unsaved[key] = self._redact(text)

    def _text(self, key: str) -> str | None:
        if key not in self._memory:
            return self._from_disk(key)
        self._memory.move_to_end(key)
        return self._memory[key]

    def _derive(self, name: str) -> tuple[str, AESGCM]:
        """The key of a name's row, and the cipher of its value."""
        kind, _, stored_id = name.partition("/")
        secret = name.encode(errors="replace")  # an id may hold half of a surrogate pair
        if not (kind == "link" or self._settings.keep_text or _UNGUESSABLE.fullmatch(stored_id)):
            secret += self._secret or multiprocessing.current_process().authkey  # the workers inherit it
        derived = HKDF(SHA256(), 48, self._store.salt.encode(), b"knowdo chains").derive(secret)
        return derived[:16].hex(), AESGCM(derived[16:])

    def _from_disk(self, name: str) -> str | None:
        if name in self._waiting:
            return self._waiting[name]
        key, cipher = self._derive(name)
        with suppress(InvalidTag):
            if row := self._store.db.execute("SELECT value FROM chains WHERE key = ?", (key,)).fetchone():
                return cipher.decrypt(row[0][:_NONCE_BYTES], row[0][_NONCE_BYTES:], None).decode()
        return None

    def _write(self, values: Mapping[str, str]) -> None:
        rows = []
        for name, value in values.items():
            (key, cipher), nonce = self._derive(name), secrets.token_bytes(_NONCE_BYTES)
            encrypted = nonce + cipher.encrypt(nonce, value.encode(), None)
            rows.append((len(encrypted) + _ROW_BYTES, key, time.time(), encrypted))
        with self._store.writing() as db:
            self._store.lock("chains")
            db.executemany(_PUT, rows)
