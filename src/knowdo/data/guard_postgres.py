"""A guard's state on PostgreSQL: its URL, its schema, and copies from and to `guard.db`.

The tables are those of `guard.db`, in the schema `knowdo`. Whatever reads a decision log reads a snapshot in
that file's format, so its queries are written once. psycopg is imported only once it is needed.
"""

import hashlib
import json
import math
import os
import re
import secrets
import socket
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from knowdo.core.errors import InputError, one_line
from knowdo.core.extras import require
from knowdo.data import guard_db

if TYPE_CHECKING:
    import psycopg

VARIABLE = "KNOWDO_DATABASE_URL"
LOG_NAME = "postgresql:"
"""Stands for the database in `VARIABLE` where a command takes a guard's folder."""
FORMAT = 1
LOCKS = guard_db.APPLICATION
"""The first key of all our advisory locks."""
_URL = re.compile(r"postgres(?:ql)?:/", re.I)
_PATIENCE = 60
"""Seconds for which a command waits for the server to say anything."""
_BATCH = 500
_REFUSED = re.compile(r"authentication failed|no password supplied|does not exist|pg_hba\.conf")


def _hashed(text: str) -> str:
    """A primary key for text, of which a B-tree takes only about 2,700 bytes."""
    return rf"hash bytea GENERATED ALWAYS AS (sha256(decode(replace({text}, '\', '\\'), 'escape'))) STORED"


# Each counter is spread over rows, since a row stays locked until its commit has reached the disk.
_SCHEMA = f"""
CREATE TABLE knowdo.decisions (
    n bigserial PRIMARY KEY, id text NOT NULL UNIQUE, time float8 NOT NULL,
    protocol text, model text, traffic text, kind text, episode text, stack text, holdout float8,
    reward float8, needs_tool integer,
    choice text, context text, options text, after_call integer,
    status integer, outcome text, proposed text, sent text, would text, tools_called text,
    chooser text, changed integer, propensity float8, task_class text, confidence float8,
    acts text, failure text, skipped text,
    calls bigint, input_tokens bigint, output_tokens bigint,
    added_calls bigint, added_input_tokens bigint, added_output_tokens bigint, seconds float8,
    asked text, reply text, said text, toolset text,
    proposed_calls text, final_calls text, rule_checks text, counted integer
);
CREATE TABLE knowdo.toolsets (digest text PRIMARY KEY, tools text NOT NULL, last bigint NOT NULL);
CREATE TABLE knowdo.rewards (
    choice text, context text, action text,
    count float8, total float8, mean float8, scatter float8, "binary" integer, place bigint,
    {_hashed("choice || chr(31) || context || chr(31) || action")} PRIMARY KEY
);
CREATE TABLE knowdo.state (key text NOT NULL, value text NOT NULL, {_hashed("key")} PRIMARY KEY);
CREATE INDEX ON knowdo.state USING hash (key);
CREATE TABLE knowdo.counters (
    name text, labels text, value float8 NOT NULL, shard integer DEFAULT pg_backend_pid() % 32,
    {_hashed("name || labels")}, PRIMARY KEY (hash, shard)
);
CREATE TABLE knowdo.chains (n bigint PRIMARY KEY, key text UNIQUE, time float8, value bytea);
CREATE TABLE knowdo.format AS SELECT {FORMAT} AS version;
"""
TABLES = ("decisions", "toolsets", "rewards", "state", "counters", "chains")


class DatabaseFailed(Exception):
    """The server could not be reached, or did not do what it was asked. The message holds no secret."""


class DatabaseRefused(InputError):
    """The server answers, and waiting will not make it usable."""


@dataclass(frozen=True)
class Database:
    """Where the server is. libpq's own variables, such as PGPASSWORD, fill in what the URL leaves out."""

    parameters: dict[str, Any] = field(repr=False)

    @property
    def password(self) -> str:
        """The password, or an empty string."""
        return str(self.parameters.get("password") or os.environ.get("PGPASSWORD", ""))

    def options(self, seconds: float) -> dict[str, Any]:
        """The arguments of psycopg's `connect`. Nothing outlasts a transaction, so a pooler may be used."""
        usual = {"connect_timeout": math.ceil(seconds), "application_name": "knowdo"}
        fixed = {"autocommit": True, "prepare_threshold": None, "client_encoding": "utf8"}
        return usual | self.parameters | fixed

    def failure(self, error: "psycopg.Error") -> DatabaseFailed:
        """An error in our own words. The server's may quote a row, but not those on access or its health."""
        is_quotable = (error.sqlstate or "08").startswith(("08", "25", "28", "3", "40", "42", "5"))
        text = str(error).strip().partition("\n")[0] if is_quotable else type(error).__name__
        text = text.replace(self.password, "[redacted]") if self.password else text
        return DatabaseFailed(one_line(text.rstrip("."), 300))


def parse_url(url: str, name: str = VARIABLE) -> Database:
    """The database at a URL, which no message repeats. `name` says where the URL came from."""
    require("postgres", "PostgreSQL")
    from psycopg import Error
    from psycopg.conninfo import conninfo_to_dict

    with suppress(Error, ValueError):
        found = conninfo_to_dict(url.strip())
        host, port, dbname = (str(found.get(part, "")) for part in ("host", "port", "dbname"))
        # A password with a bare @ or / spills into these, which errors quote.
        if _URL.match(url.strip()) and "@" not in host + dbname and re.fullmatch(r"[\d,]*", port):
            return Database(dict(found))
    raise InputError(
        f"{name} is not a PostgreSQL URL. Write it like postgresql://USER:PASSWORD@HOST:5432/NAME, "
        "with any @, / or % in the password percent-encoded."
    )


def from_environment() -> Database:
    """The database that `VARIABLE` names."""
    if not (url := os.environ.get(VARIABLE, "").strip()):
        raise InputError(f"Set {VARIABLE} to the URL of the guard's PostgreSQL database.")
    return parse_url(url)


def is_shared_log(given: object) -> bool:
    """Whether a command's argument stands for the shared log. Any other database's URL is refused."""
    url = os.environ.get(VARIABLE, "").strip()
    if str(given) == LOG_NAME or (url and Path(str(given)) == Path(url)):
        return True
    if _URL.match(str(given)):
        raise InputError(f"Put the database's URL in {VARIABLE}, and write {LOG_NAME} in its place.")
    return False


def hang_up(connection: "psycopg.BaseConnection[Any]") -> None:
    """Break a connection, so that whatever waits on it fails at once. It needs no word from the server."""
    from psycopg import Error

    with suppress(Error, OSError), socket.socket(fileno=socket.dup(connection.fileno())) as own:
        own.shutdown(socket.SHUT_RDWR)


class _Session:
    """A blocking connection that is broken if the server is silent for too long."""

    def __init__(self, db: "psycopg.Connection[Any]", seconds: float) -> None:
        self.db, self._seconds = db, seconds
        self._timer: threading.Timer | None = None
        self.renew()

    def renew(self) -> None:
        self.stop()
        self._timer = threading.Timer(self._seconds, hang_up, [self.db])
        self._timer.daemon = True
        self._timer.start()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def value(self, query: str) -> Any:
        row = self.db.execute(query).fetchone()
        return row and row[0]


@contextmanager
def _session(database: Database, seconds: float) -> Iterator[_Session]:
    import psycopg

    try:
        with closing(psycopg.connect(**database.options(seconds))) as db:
            session = _Session(db, seconds)
            try:
                yield session
            finally:
                session.stop()
    except psycopg.Error as error:
        failure = database.failure(error)
        if isinstance(error, psycopg.ProgrammingError) or _REFUSED.search(str(error)):
            raise DatabaseRefused(f"Cannot use the PostgreSQL database: {failure}.") from None
        raise failure from None


def _has_schema(session: _Session) -> bool:
    tables = "SELECT 1 FROM pg_tables WHERE (schemaname, tablename) = ('knowdo', 'format')"
    if not session.value(tables):
        return False
    if (version := session.value("SELECT version FROM knowdo.format")) > FORMAT:
        raise DatabaseRefused(
            f"The PostgreSQL database has format {version}, and this knowdo reads up to {FORMAT}. Upgrade it."
        )
    return True


def _begin_with_schema(session: _Session) -> None:
    """Begin a transaction in which the tables exist. Replicas that start together take turns."""
    db = session.db
    db.execute(f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({LOCKS}, 0)")
    if _has_schema(session):
        return
    if (encoding := session.value("SHOW server_encoding")) not in ("UTF8", "SQL_ASCII"):
        raise DatabaseRefused(f"The PostgreSQL database is in {encoding}. Create one with ENCODING 'UTF8'.")
    if not session.value("SELECT 1 FROM pg_namespace WHERE nspname = 'knowdo'"):
        db.execute("CREATE SCHEMA knowdo")  # IF NOT EXISTS would need the right to create it in any case
    db.execute(_SCHEMA)
    db.execute("INSERT INTO knowdo.state VALUES ('salt', %s)", [json.dumps(secrets.token_hex(8))])


def prepare(database: Database, seconds: float) -> tuple[str, bool]:
    """Create the tables, or check them. Returns the salt, and whether a `guard.db` was copied into them."""
    with _session(database, seconds) as session:
        _begin_with_schema(session)
        salt, copied = (
            session.value(f"SELECT value FROM knowdo.state WHERE key = '{key}'") for key in ("salt", "copied")
        )
        session.db.execute("COMMIT")
    return json.loads(salt), bool(copied)


def cell(value: Any) -> Any:
    """A value as PostgreSQL takes it. Its text has no place for a NUL, or half of a surrogate pair."""
    if isinstance(value, str):
        return (value if value.isascii() else value.encode(errors="replace").decode()).replace("\0", "\ufffd")
    return int(value) if isinstance(value, bool) else value


def _columns(file: sqlite3.Connection, table: str) -> list[str]:
    return [f'"{column[1]}"' for column in file.execute(f"PRAGMA table_info({table})")]


@contextmanager
def snapshot(database: Database, latest: int | None = None, seconds: float = _PATIENCE) -> Iterator[Path]:
    """A temporary `guard.db` that holds one consistent view of the state, without the stored conversations.

    With `latest`, it has only that many decisions, and none of their replies.
    """
    with tempfile.TemporaryDirectory(prefix="knowdo-") as folder:
        path = guard_db.prepare(Path(folder))
        try:
            with _session(database, seconds) as session, closing(sqlite3.connect(path)) as file:
                session.db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
                if not _has_schema(session):
                    raise InputError(f"No guard has used the PostgreSQL database. Check {VARIABLE}.")
                file.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; DELETE FROM state")
                for table in TABLES[:-1]:
                    _download(session, file, table, latest)
                file.commit()
        except DatabaseFailed as error:
            raise InputError(f"Cannot read the PostgreSQL database: {error}.") from None
        except sqlite3.Error as error:
            raise InputError(f"Cannot copy the shared log: {error}. Set TMPDIR to a roomier disk.") from None
        yield path


@contextmanager
def reading(log: Path) -> Iterator[sqlite3.Connection]:
    """Open a `guard.db`, or a snapshot if `log` stands for the shared log."""
    shared = is_shared_log(log)
    with snapshot(from_environment()) if shared else nullcontext(log) as path, guard_db.reading(path) as db:
        yield db


def _download(session: _Session, file: sqlite3.Connection, table: str, latest: int | None) -> None:
    columns = [name for name in _columns(file, table) if not (latest and name in ('"reply"', '"said"'))]
    query = f"SELECT {', '.join(columns)} FROM knowdo.{table}"
    if table == "counters":
        query = "SELECT name, labels, sum(value) FROM knowdo.counters GROUP BY 1, 2"
    elif table == "decisions" and latest:
        query += f" WHERE n > (SELECT max(n) FROM knowdo.decisions) - {latest:d}"
    # Many rows in a statement: this thread must win the interpreter back from a busy server after each.
    insert, places = (
        f"INSERT INTO {table} ({', '.join(columns)}) VALUES ",
        f"({','.join('?' * len(columns))})",
    )
    with session.db.cursor(table, binary=True) as cursor:
        cursor.execute(query)
        while rows := cursor.fetchmany(_BATCH):
            file.execute(insert + ",".join([places] * len(rows)), [*chain.from_iterable(rows)])
            session.renew()


def copy_from(path: Path, database: Database) -> dict[str, int] | None:
    """Copy a `guard.db` in one transaction. Returns the rows by table, or None if it was copied before."""
    with guard_db.reading_alone(path) as file:
        tables = {table: ", ".join(names) for table in TABLES if (names := _columns(file, table))}
        digest = hashlib.sha256()
        for table, columns in tables.items():
            for row in file.execute(f"SELECT {columns} FROM {table}"):
                digest.update(repr(row).encode())
        try:
            with _session(database, _PATIENCE) as session:
                return _upload(session, file, tables, json.dumps(digest.hexdigest()), path)
        except DatabaseFailed as error:
            raise InputError(f"The copy did not finish: {error}. It is safe to run it again.") from None


def _upload(
    session: _Session, file: sqlite3.Connection, tables: dict[str, str], digest: str, path: Path
) -> dict[str, int] | None:
    db, counts = session.db, dict.fromkeys(TABLES, 0)
    _begin_with_schema(session)
    if (copied := session.value("SELECT value FROM knowdo.state WHERE key = 'copied'")) == digest:
        return None
    db.execute(f"LOCK {', '.join(f'knowdo.{table}' for table in TABLES)} IN EXCLUSIVE MODE")
    if copied or any(session.value(f"SELECT 1 FROM knowdo.{t} LIMIT 1") for t in ("decisions", "rewards")):
        held = f"another state, or {path} as it was earlier" if copied else "decisions of its own"
        raise InputError(
            f"Nothing was copied, since the database already holds {held}. Two states cannot be merged, "
            "so copy into an empty database."
        )
    for table in TABLES:
        db.execute(f"DELETE FROM knowdo.{table}")  # what replicas wrote without serving anything
    for table, columns in tables.items():
        rows = file.execute(f"SELECT {columns} FROM {table}")
        with db.cursor().copy(f"COPY knowdo.{table} ({columns}) FROM STDIN") as copy:
            while batch := rows.fetchmany(_BATCH):
                for row in batch:
                    copy.write_row([*map(cell, row)])
                counts[table] += len(batch)
                session.renew()
    db.execute("SELECT setval('knowdo.decisions_n_seq', max(n)) FROM knowdo.decisions")
    db.execute("INSERT INTO knowdo.state VALUES ('copied', %s)", [digest])
    db.execute("COMMIT")
    return counts
