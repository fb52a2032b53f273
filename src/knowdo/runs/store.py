"""`run.db`, the SQLite file that holds a run's plan, every request and reply, and every sample's record.

A call's key is `PROBE/SAMPLE/STEP/DRAW`. A call that a remedy adds has that remedy's forks before `DRAW`.
The tables, and the key `units` of `summary.json`, call a sample a unit.
"""

import json
import sqlite3
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from knowdo.core.errors import InputError, Stopped
from knowdo.core.model import ModelOutput
from knowdo.core.types import Json
from knowdo.data import permissions
from knowdo.models.secrets import redactor
from knowdo.remedies.stack import OWN_MODEL_PREFIX
from knowdo.runs.model_pool import AGENT, JUDGE
from knowdo.runs.schema import decode_reply, encode_reply

FORMAT = 1
SWEEP, INFLUENCE = "sweep.json", "influence.db"
"""The files that mark a folder as a sweep's or as that of `knowdo influence`."""
JUDGE_STEP = "judge:"
"""The prefix of the steps that go to the judge."""
_APPLICATION_ID = 0x4B4E444F  # "KNDO"
_SCHEMA = f"""
BEGIN;
CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE calls (
    key TEXT PRIMARY KEY, probe TEXT NOT NULL, unit INTEGER NOT NULL, digest TEXT NOT NULL,
    seconds REAL NOT NULL, reply TEXT NOT NULL, request TEXT NOT NULL
);
CREATE TABLE records (
    probe TEXT NOT NULL, unit INTEGER NOT NULL, replies TEXT NOT NULL, record TEXT NOT NULL,
    PRIMARY KEY (probe, unit)
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


def step_of(key: str) -> str:
    """The step of the sample in which this call was made."""
    return key.split("/")[2]


def sample_index_of(key: str) -> int:
    """The index of the sample in which this call was made."""
    return int(key.split("/")[1])


def by_judge(key: str) -> bool:
    """Whether this call went to the judge."""
    return step_of(key).startswith(JUDGE_STEP)


def remedy_of(key: str) -> str | None:
    """The remedy that added this call, if one did."""
    forks = key.split("/")[3:-1]
    return forks[-1].removeprefix(OWN_MODEL_PREFIX).partition(".")[0] if forks else None


def role_of(key: str, roles: Container[str]) -> str:
    """The role of the model that takes this call. A remedy with no model of its own uses the agent's."""
    if by_judge(key):
        return JUDGE
    remedy = remedy_of(key)
    return remedy if remedy and remedy in roles and key.split("/")[-2].startswith(OWN_MODEL_PREFIX) else AGENT


@dataclass(frozen=True)
class SampleRecord:
    """A finished sample: the probe's record of it, and how the agent's replies turned out."""

    record: Json
    outcomes: dict[str, int]
    """How many replies had each outcome."""
    unread: dict[str, str]
    """For each outcome other than ok, the key of the first call that had it."""
    remedy_log: dict[str, Json] = field(default_factory=dict)
    """Each decision that went through a remedy, by step."""


@dataclass(frozen=True)
class StoredCall:
    """A row of the `calls` table."""

    digest: str
    request: str
    reply: ModelOutput
    seconds: float


class Store:
    """An open `run.db`. Each write is a transaction, so a killed process loses only the calls in flight."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db, self._redact = connection, redactor()

    @property
    def connection(self) -> sqlite3.Connection:
        """The database itself, for a scan, which keeps tables of its own."""
        return self._db

    def is_scan(self) -> bool:
        """Whether this is a scan rather than an audit."""
        return "scan" in (self.get("plan") or {}).get("probes", ())

    def get(self, name: str) -> Any:
        """The JSON value that is stored under this name, or None."""
        row = self._db.execute("SELECT value FROM meta WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def put(self, name: str, value: Any) -> None:
        """Store a JSON value under this name, with any secret redacted."""
        self._db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (name, self._redact(json.dumps(value))))

    def is_empty(self) -> bool:
        """Whether no call and no sample is stored yet."""
        return not self._db.execute("SELECT 1 FROM calls UNION ALL SELECT 1 FROM records LIMIT 1").fetchone()

    def stored_call(self, key: str) -> StoredCall | None:
        """The call under this key, whatever its request was."""
        query = "SELECT digest, request, reply, seconds FROM calls WHERE key = ?"
        row = self._db.execute(query, (key,)).fetchone()
        return StoredCall(row[0], row[1], decode_reply(row[2]), row[3]) if row else None

    def add_call(
        self, key: str, digest: str, request: str, reply: ModelOutput, seconds: float
    ) -> ModelOutput:
        """Store a call, and return the reply exactly as a resumed run would read it."""
        text = self._redact(encode_reply(reply))
        row = (key, *_probe_and_index(key), digest, seconds, text, self._redact(request))
        self._db.execute("INSERT OR REPLACE INTO calls VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        return decode_reply(text)

    def forget(self, keys: Sequence[str]) -> None:
        """Delete calls and the samples that they belong to, so that a resumed run makes them again."""
        with self._db:
            self._db.execute("BEGIN")
            for key in keys:
                self._db.execute("DELETE FROM records WHERE probe = ? AND unit = ?", _probe_and_index(key))
                self._db.execute("DELETE FROM calls WHERE key = ?", (key,))

    def update_plan(self, plan: Json, regraded: Sequence[str]) -> None:
        """Store the plan, and delete the records of the probes that are to be graded again."""
        with self._db:
            self._db.execute("BEGIN")
            self._db.executemany("DELETE FROM records WHERE probe = ?", [(probe,) for probe in regraded])
            self.put("plan", plan)

    def failed_keys(self) -> list[str]:
        """The keys of the calls that ended in an error."""
        query = "SELECT key FROM calls WHERE json_extract(reply, '$.finish') = 'error'"
        return [key for (key,) in self._db.execute(query)]

    def call(self, key: str) -> tuple[Json, ModelOutput]:
        """The request and the reply under this key, which must be stored."""
        request, reply = self._db.execute("SELECT request, reply FROM calls WHERE key = ?", (key,)).fetchone()
        return json.loads(request), decode_reply(reply)

    def replies(self, probe: str) -> Iterator[tuple[str, ModelOutput, float]]:
        """The key, reply and duration in seconds of each of a probe's calls."""
        rows = self._db.execute("SELECT key, reply, seconds FROM calls WHERE probe = ?", (probe,))
        return ((key, decode_reply(text), seconds) for key, text, seconds in rows)

    def add_sample(self, probe: str, index: int, sample: SampleRecord) -> None:
        """Store a finished sample."""
        row = (probe, index, *map(self._redact, _encode_sample(sample)))
        self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?)", row)

    def finished(self, probe: str) -> set[int]:
        """The indices of a probe's finished samples."""
        return {index for (index,) in self._db.execute("SELECT unit FROM records WHERE probe = ?", (probe,))}

    def set_early_stop(self, probe: str, samples: int | None) -> None:
        """Record after how many samples `--until` stopped a probe. Later ones are kept but not read."""
        self.put("ends", {probe: samples} if samples else {})

    def early_stops(self) -> dict[str, int]:
        """By probe, the number of samples after which `--until` stopped it."""
        return self.get("ends") or {}

    def sample(self, probe: str, index: int) -> SampleRecord:
        """One finished sample."""
        query = "SELECT replies, record FROM records WHERE probe = ? AND unit = ?"
        return _decode_sample(*self._db.execute(query, (probe, index)).fetchone())

    def units(self, probe: str) -> list[SampleRecord]:
        """The samples before the first unfinished one. Later ones finished early, so they are biased."""
        samples, stop = list[SampleRecord](), self.early_stops().get(probe)
        rows = self._db.execute(
            "SELECT unit, replies, record FROM records WHERE probe = ? ORDER BY unit", (probe,)
        )
        for index, replies, record in rows.fetchall():
            if index != len(samples) or index == stop:
                break
            samples.append(_decode_sample(replies, record))
        return samples


def _encode_sample(sample: SampleRecord) -> tuple[str, str]:
    """The `replies` and `record` columns of a sample's row. These keys are the stored format."""
    replies: Json = {"outcomes": sample.outcomes, "unread": sample.unread}
    if sample.remedy_log:
        replies["trail"] = sample.remedy_log
    return json.dumps(replies), json.dumps(sample.record, allow_nan=False)


def _decode_sample(replies: str, record: str) -> SampleRecord:
    fields = json.loads(replies)
    return SampleRecord(json.loads(record), fields["outcomes"], fields["unread"], fields.get("trail", {}))


def _probe_and_index(key: str) -> tuple[str, int]:
    probe, unit, _ = key.split("/", 2)
    return probe, int(unit)


@contextmanager
def writing(folder: Path) -> Iterator[Store]:
    """Open the run in `folder` for writing, creating it if need be, and lock out other processes."""
    path = folder / "run.db"
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
            permissions.prepare_database(path)
        except Timeout:
            raise InputError(
                f"Another audit is writing to {folder}. Wait for it, or use another --out."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Use another --out.") from None
        db = stack.enter_context(_connect(path))
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            db.executescript(_SCHEMA)
        _check_format(db, path)
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        try:
            yield Store(db)
        finally:
            with suppress(sqlite3.OperationalError):  # back to one file, unless a reader has it open
                db.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE;")


@contextmanager
def reading(folder: Path) -> Iterator[Store]:
    """Open a consistent snapshot of the run in `folder`, even while an audit is writing to it."""
    path = folder / "run.db"
    if not path.is_file():
        if (folder / "guard.toml").is_file():
            raise InputError(f"{folder} holds a fix. Its runs are in {folder / 'PROBE/confirm/STACK'}.")
        if (folder / SWEEP).is_file():
            raise InputError(f"{folder} holds a sweep. Name one of the runs in it.")
        if (folder / "training.json").is_file():
            raise InputError(f"{folder} holds a trained model. Its runs are in {folder / 'audit'}.")
        raise InputError(
            f"{folder} is not a run: it holds no run.db. Give the folder that an audit or a scan wrote."
        )
    permissions.inherit(path)
    with _connect(path) as db:
        _check_format(db, path)
        db.execute("BEGIN")
        yield Store(db)


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=30)) as db:
            yield db
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            raise Stopped(f"Cannot write {path}: {error}. Free some disk space.") from None
        raise InputError(f"Cannot use {path}: {error}. Restore the file, or use another folder.") from None


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise InputError(f"{path} is not a knowdo run. Use another folder.")
    if (version := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this knowdo reads up to {FORMAT}. Upgrade knowdo."
        )
