"""`guard.db`: its format, its rows and counters, and transactions that several workers can share.

Totals over a guard's whole life and all its workers. Retention does not lower them.
"""

import asyncio
import json
import os
import re
import secrets
import sqlite3
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from knowdo.core.conversation import ToolSpec
from knowdo.core.errors import InputError
from knowdo.data import permissions
from knowdo.guard.coverage import unguarded

FILE = "guard.db"
FORMAT = 1
APPLICATION = 0x6B644764
"""SQLite's application_id, by which the file is known under any name."""

_PATIENT_MS, _HASTY_MS = 2000, 5
# A commit that checkpoints waits for the disk, so it does so only if `checkpoint` has not kept up.
_PRAGMAS = (
    "synchronous = NORMAL",
    "secure_delete = ON",
    "wal_autocheckpoint = 16000",
    "journal_size_limit = 4194304",
)
_SCHEMA = f"""
BEGIN;
CREATE TABLE decisions (
    n INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, time REAL NOT NULL,
    protocol TEXT, model TEXT, traffic TEXT, kind TEXT, episode TEXT, stack TEXT, holdout REAL,
    reward REAL, needs_tool INTEGER,
    choice TEXT, context TEXT, options TEXT, after_call INTEGER,
    status INTEGER, outcome TEXT, proposed TEXT, sent TEXT, would TEXT, tools_called TEXT,
    chooser TEXT, changed INTEGER, propensity REAL, task_class TEXT, confidence REAL,
    acts TEXT, failure TEXT, skipped TEXT,
    calls INTEGER, input_tokens INTEGER, output_tokens INTEGER,
    added_calls INTEGER, added_input_tokens INTEGER, added_output_tokens INTEGER, seconds REAL,
    asked TEXT, reply TEXT, said TEXT, toolset TEXT
);
CREATE TABLE toolsets (digest TEXT PRIMARY KEY, tools TEXT NOT NULL, last INTEGER NOT NULL);
CREATE TABLE rewards (
    choice TEXT, context TEXT, action TEXT,
    count INTEGER, total REAL, mean REAL, scatter REAL, binary INTEGER, place INTEGER,
    PRIMARY KEY (choice, context, action)
) WITHOUT ROWID;
CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE counters (name TEXT, labels TEXT, value REAL NOT NULL, PRIMARY KEY (name, labels)) WITHOUT ROWID;
INSERT INTO state VALUES ('salt', json_quote(lower(hex(randomblob(8)))));
PRAGMA application_id = {APPLICATION};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


def is_guard_db(path: Path) -> bool:
    """Through SQLite, since closing the file in any other way would drop this process's locks on it."""
    address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as db:
        db.execute("PRAGMA writable_schema = ON")  # so that a file that is cut short is known too
        return bool(db.execute("PRAGMA application_id").fetchone()[0] == APPLICATION)
    return False


def _check(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION:
        raise InputError(f"{path} is not a guard's state. Move it, or choose another folder.")
    if (version := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise InputError(f"{path} has format {version}, and this knowdo reads up to {FORMAT}. Upgrade it.")


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One consistent view of the file, which a running guard goes on writing."""
    permissions.inherit(path)
    # In a folder that cannot be written, SQLite opens this kind of file only if told that it is at rest.
    at_rest = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    address = f"{path.resolve().as_uri()}?{'immutable=1' if at_rest else 'mode=ro'}"
    try:
        with closing(sqlite3.connect(address, uri=True, isolation_level=None)) as db:
            db.execute("BEGIN")
            _check(db, path)
            yield db
    except sqlite3.Error as error:
        raise InputError(f"Cannot read {path}: {error}.") from None


def prepare(folder: Path) -> Path:
    """Make the file, or refuse one that cannot be carried on."""
    path = folder / FILE
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(lock := folder / ".guard.lock", mode=0o600):
            path.touch(0o600)
            with closing(sqlite3.connect(path, isolation_level=None)) as db:
                if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                    db.executescript(_SCHEMA)
                _check(db, path)
                for file in (path, lock, Path(f"{path}-wal"), Path(f"{path}-shm")):
                    _make_private(file)
                db.execute("PRAGMA journal_mode = WAL")
    except (OSError, ValueError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot keep the guard's state in {path}: {cause}. Choose another --out.") from None
    return path


def _make_private(file: Path) -> None:
    """A copy or a backup is often open to all. One that is shared with a group alone stays so."""
    with suppress(FileNotFoundError, PermissionError):
        if file.stat().st_mode & 0o007:
            file.chmod(0o600)


def checkpoint(path: Path) -> None:
    """Bring what is committed safely to disk. It blocks, but holds up no writer."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True)) as db:
        db.execute("PRAGMA wal_checkpoint(PASSIVE)")


class Store:
    """One worker's connection, for use on its event loop alone.

    A commit outlives the process at once, and the machine after the next checkpoint.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.failing = path.resolve(), False
        self.db = sqlite3.connect(path, timeout=_PATIENT_MS / 1000, isolation_level=None)
        self.held: dict[str, Any] = {}
        """For what has been read since `hold` took the lock, and so cannot have changed."""
        for setting in _PRAGMAS:
            self.db.execute(f"PRAGMA {setting}")

    def hold(self) -> None:
        """Keep other workers out until this task next waits, so that it can read, decide and write as one."""
        if not self.db.in_transaction:
            self.held.clear()
            with self._watched():
                self.db.execute("BEGIN IMMEDIATE")
            asyncio.get_running_loop().call_soon(self._release)

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Committed on leaving, along with whatever was held."""
        with self._watched():
            if not self.db.in_transaction:
                self.db.execute("BEGIN IMMEDIATE")
            try:
                yield self.db
            except sqlite3.Error:
                self.db.rollback()
                raise
            finally:
                self.db.commit()
        self._mark(failing=False)

    def close(self) -> None:
        self._release()
        self.db.close()

    def _release(self) -> None:
        with suppress(sqlite3.Error), self._watched():
            self.db.commit()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError:
            self.db.rollback()
            self._mark(failing=True)
            raise

    def _mark(self, failing: bool) -> None:
        """While the file stays locked, each request would otherwise stall all the others."""
        if failing != self.failing:
            self.failing = failing
            self.db.execute(f"PRAGMA busy_timeout = {_HASTY_MS if failing else _PATIENT_MS}")


Traffic = Literal["guarded", "holdout", "shadow"]
LATE = "_late"
"""Ends the id of a decision that went out before it could be stored, so that every worker can tell."""
_LATE_ID = re.compile(rf"dec_([0-9a-f]{{11}})[0-9a-f]{{16}}{LATE}")


def late_since(decision_id: str) -> float | None:
    """When such a decision was made."""
    return int(found[1], 16) / 1000 if (found := _LATE_ID.fullmatch(decision_id)) else None


def _new_id() -> str:
    """In order of time, which keeps the index compact, and not to be guessed."""
    return f"dec_{time.time_ns() // 1_000_000:011x}{secrets.token_hex(8)}"


@dataclass
class Entry:
    """Filled in as a request goes through. In shadow, what a remedy did is what it would have done."""

    protocol: str
    model: str
    traffic: Traffic
    kind: Literal["choice", "tools", "question", "other"]
    episode: str | None = None
    stack: str = ""
    holdout: float = 0.0
    """The remedies with their settings, and the share of traffic that was being held out."""
    id: str = field(default_factory=_new_id)
    time: float = field(default_factory=time.time)
    choice: str | None = None
    """Names the governed choice, so that rewards for another never mix with its own."""
    context: str | None = None
    options: tuple[str, ...] = ()
    after_call: bool = False
    """The last message is a tool's result."""
    status: int | None = None
    outcome: str | None = None
    """Of the agent's reply: an audit's outcomes, or `cancelled`. None while it is on its way."""
    proposed: str | None = None
    sent: str | None = None
    """The option that the client got. None if the reply made no choice."""
    would: str | None = None
    """In shadow, the option that it would have got."""
    tools_called: tuple[str, ...] = ()
    """In the reply that the client got."""
    chooser: str | None = None
    """The remedy that decided in the agent's place."""
    changed: bool = False
    """The request or the reply is not as it came."""
    propensity: float | None = None
    """The chance of `sent`, given the proposal, where remedies draw it."""
    task_class: str | None = None
    confidence: float | None = None
    acts: tuple[Mapping[str, Any], ...] = ()
    """Each has `remedy` and `did`, and may have facts."""
    failure: str | None = None
    """The remedy that failed, a colon, and why."""
    skipped: str | None = None
    """Why remedies that fit did nothing."""
    calls: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    """Over all calls. None unless each of them reported its usage."""
    added_calls: int = 0
    added_input_tokens: int | None = 0
    added_output_tokens: int | None = 0
    """The part of those that went on calls whose reply the client did not get."""
    seconds: float | None = None
    asked: str | None = None
    reply: str | None = None
    said: str | None = None
    """Text that the client got in place of `reply`."""
    tools: tuple[ToolSpec, ...] = ()
    """Kept once for all the rows that offer them, in `toolsets`."""

    @property
    def unguarded(self) -> str | None:
        """Why no remedy acted, on the side on which one might have."""
        if self.traffic != "guarded":
            return None
        dids = [act["did"] for act in self.acts]
        return unguarded(dids, bool(self.chooser), bool(self.failure), self.skipped)


Count = tuple[str, tuple[str, ...], float]
"""A name, the values of its labels, and an amount."""

BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0)
LABELS: Mapping[str, tuple[str, ...]] = {
    "decisions": ("traffic", "kind", "outcome"),
    "unguarded": ("reason",),
    "choices": ("traffic", "action"),
    "overrides": ("traffic", "remedy"),
    "acts": ("traffic", "remedy", "did"),
    "remedy_failures": ("traffic", "remedy"),
    "calls": ("traffic", "purpose"),
    "tokens": ("traffic", "purpose", "direction"),
    "unmetered": ("traffic",),
    "seconds": ("traffic",),
    "seconds_bucket": ("traffic", "bucket"),
    "rewards": ("traffic",),
    "reward_sum": ("traffic",),
    "corrections": (),
    "refusals": ("code",),
    "trail_failures": (),
}
"""`bucket` is a position in BUCKETS, or one past its end, and each decision counts in one alone."""


def of_entry(entry: Entry) -> Iterator[Count]:
    traffic, seconds = entry.traffic, entry.seconds or 0.0
    if why := entry.unguarded:
        yield "unguarded", (why,), 1
    yield "decisions", ("unguarded" if why else traffic, entry.kind, entry.outcome or ""), 1
    yield "seconds", (traffic,), seconds
    yield "seconds_bucket", (traffic, str(bisect_left(BUCKETS, seconds))), 1
    yield "calls", (traffic, "reply"), entry.calls - entry.added_calls
    yield "calls", (traffic, "added"), entry.added_calls
    if entry.sent is not None:
        yield "choices", (traffic, entry.sent), 1
    if entry.chooser:
        yield "overrides", (traffic, entry.chooser), 1
    if entry.failure:
        yield "remedy_failures", (traffic, entry.failure.partition(":")[0]), 1
    for act in entry.acts:
        yield "acts", (traffic, act["remedy"], act["did"]), 1
    if entry.input_tokens is None and entry.outcome != "error":
        yield "unmetered", (traffic,), 1
    for direction, whole, added in (
        ("input", entry.input_tokens, entry.added_input_tokens or 0),
        ("output", entry.output_tokens, entry.added_output_tokens or 0),
    ):
        yield "tokens", (traffic, "reply", direction), 0 if whole is None else whole - added
        yield "tokens", (traffic, "added", direction), added


def add(db: sqlite3.Connection, counts: Iterable[Count]) -> None:
    db.executemany(
        "INSERT INTO counters VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = value + excluded.value",
        [(name, _written(labels), amount) for name, labels, amount in counts if amount],
    )


def stored(db: sqlite3.Connection) -> list[Count]:
    rows = db.execute("SELECT name, labels, value FROM counters")
    return [(name, tuple(json.loads(labels)), value) for name, labels, value in rows]


@lru_cache(4096)
def _written(labels: tuple[str, ...]) -> str:
    return json.dumps(labels)
