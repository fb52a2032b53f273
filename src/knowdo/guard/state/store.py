"""`guard.db`: its format, and transactions that several workers can share."""

import asyncio
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from knowdo.core.errors import InputError
from knowdo.files import permissions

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


def is_trail(path: Path) -> bool:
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
