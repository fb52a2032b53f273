"""`guard.db`: its schema, and transactions that several workers can share."""

import asyncio
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from knowdo.core.errors import InputError
from knowdo.data import permissions

FILE = "guard.db"
LONGEST_TEXT = 8000
"""The most characters that the decision log keeps of one text."""
FORMAT = 1
APPLICATION = 0x6B644764
"""SQLite's application_id, by which the file is known under any name."""

_BUSY_MS, _FAILING_BUSY_MS = 2000, 5
# A commit that checkpoints waits for the disk, so it does so only if `maintain` has not kept up.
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
# These are added to any file that lacks them. The format stays 1, since all queries name their columns.
_OPTIONAL_COLUMNS = ("proposed_calls TEXT", "final_calls TEXT", "rule_checks TEXT", "counted INTEGER")
_CHAINS = "CREATE TABLE IF NOT EXISTS chains (n INTEGER PRIMARY KEY, key TEXT UNIQUE, time REAL, value BLOB)"


def is_guard_db(path: Path) -> bool:
    """Whether a file is a guard's database.

    It asks SQLite, since closing the file in any other way would drop this process's locks on it.
    """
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
    """Open one consistent, read-only view of the file, which a running guard may go on writing."""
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


@contextmanager
def reading_alone(path: Path) -> Iterator[sqlite3.Connection]:
    """Open the file, unless a guard has it open, and keep any from opening it."""
    if not os.access(path, os.W_OK) or not os.access(path.parent, os.W_OK):
        with reading(path) as db:
            yield db
        return
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as db:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            db.execute("BEGIN EXCLUSIVE")
            _check(db, path)
            yield db
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise InputError(f"{path} is in use. Stop its guard, or later feedback would be lost.") from None
        raise InputError(f"Cannot read {path}: {error}.") from None


def prepare(folder: Path) -> Path:
    """Create the file in a folder, or check the one that is there. Returns its path."""
    path = folder / FILE
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(lock := folder / ".guard.lock", mode=0o600):
            path.touch(0o600)
            with closing(sqlite3.connect(path, isolation_level=None)) as db:
                if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                    db.executescript(_SCHEMA)
                _check(db, path)
                present = {column[1] for column in db.execute("PRAGMA table_info(decisions)")}
                for column in _OPTIONAL_COLUMNS:
                    if column.split()[0] not in present:
                        db.execute(f"ALTER TABLE decisions ADD COLUMN {column}")
                db.execute(_CHAINS)
                for file in (path, lock, Path(f"{path}-wal"), Path(f"{path}-shm")):
                    _make_private(file)
                db.execute("PRAGMA journal_mode = WAL")
    except (OSError, ValueError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot keep the guard's state in {path}: {cause}. Choose another --out.") from None
    return path


def _make_private(file: Path) -> None:
    """Close a file that anyone can read, as a copy often is. One that only a group shares stays so."""
    with suppress(FileNotFoundError, PermissionError):
        if file.stat().st_mode & 0o007:
            file.chmod(0o600)


def _checkpoint(path: Path) -> None:
    """Bring what is committed safely to disk. It blocks, but holds up no writer."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", uri=True)) as db:
        db.execute("PRAGMA wal_checkpoint(PASSIVE)")


class Store:
    """One worker's connection, for use on its event loop alone.

    A commit outlives the process at once, and the machine after the next checkpoint.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.failing = path.resolve(), False
        self.db = sqlite3.connect(path, timeout=_BUSY_MS / 1000, isolation_level=None)
        self.held: dict[str, Any] = {}
        """For what has been read since `hold` took the lock, and so cannot have changed."""
        for setting in _PRAGMAS:
            self.db.execute(f"PRAGMA {setting}")
        self.name = str(self.path)
        self.salt: str = json.loads(
            self.db.execute("SELECT value FROM state WHERE key = 'salt'").fetchone()[0]
        )

    def hold(self) -> None:
        """Keep other workers out until this task next waits, so that it can read, decide and write as one."""
        if not self.db.in_transaction:
            self.held.clear()
            with self._noting_failure():
                self.db.execute("BEGIN IMMEDIATE")
            asyncio.get_running_loop().call_soon(self._release)

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """A transaction that is committed on leaving, along with whatever was written under `hold`."""
        with self._noting_failure():
            if not self.db.in_transaction:
                self.db.execute("BEGIN IMMEDIATE")
            try:
                yield self.db
            except sqlite3.Error:
                self.db.rollback()
                raise
            finally:
                self.db.commit()
        self._set_failing(failing=False)

    def commit(self) -> None:
        """Commit what was written under `hold` now."""
        with self._noting_failure():
            self.db.commit()

    def lock(self, name: str) -> None:
        """Do nothing, since a transaction locks the whole file."""

    async def maintain(self) -> None:
        """Bring what is committed safely to disk."""
        await asyncio.to_thread(_checkpoint, self.path)

    def close(self) -> None:
        """Commit and close."""
        self._release()
        self.db.close()

    def _release(self) -> None:
        with suppress(sqlite3.Error):
            self.commit()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError:
            self.db.rollback()
            self._set_failing(failing=True)
            raise

    def _set_failing(self, failing: bool) -> None:
        """Wait only briefly while the file stays locked, or each request would stall all the others."""
        if failing != self.failing:
            self.failing = failing
            self.db.execute(f"PRAGMA busy_timeout = {_FAILING_BUSY_MS if failing else _BUSY_MS}")
