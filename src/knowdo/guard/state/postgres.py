"""One worker's connections to PostgreSQL, behind the interface of its SQLite connection.

Every call has a time limit. After one that finds the server gone or silent, all others fail at once until
`maintain` has reached it again, so that an outage does not slow requests down.
"""

import asyncio
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from greenlet import getcurrent, greenlet

from knowdo.data import guard_postgres
from knowdo.data.guard_postgres import LOCKS, Database, DatabaseFailed, DatabaseRefused, cell, hang_up
from knowdo.guard.state import blocking

_CONNECTIONS = 8
_TABLE = re.compile(rf"\b(FROM|INTO|UPDATE) ({'|'.join(guard_postgres.TABLES)})\b")
_Connection = psycopg.AsyncConnection[tuple[Any, ...]]


@lru_cache(256)
def _translated(sql: str) -> str:
    """One of the guard's statements in PostgreSQL's dialect."""
    numbers = itertools.count(1)
    sql = re.sub(r"\?(\d*)", lambda place: f"${place[1] or next(numbers)}", sql)
    if inserted := re.match(r"INSERT INTO (\w+)", sql):
        sql = sql.replace("ON CONFLICT DO", f"ON CONFLICT ON CONSTRAINT {inserted[1]}_pkey DO")
    return _TABLE.sub(r"\1 knowdo.\2", sql)


class _Rows(list[tuple[Any, ...]]):
    def fetchone(self) -> tuple[Any, ...] | None:
        return self[0] if self else None

    def fetchall(self) -> list[tuple[Any, ...]]:
        return self


class _Pool:
    """The connections, and the circuit breaker before them."""

    def __init__(self, database: Database, seconds: float) -> None:
        self._database, self._seconds = database, seconds
        self._idle: list[_Connection] = []
        self._room = asyncio.Semaphore(_CONNECTIONS)
        self.outage: str | None = "it has not answered yet"

    async def take(self, sql: str, rows: Sequence[Sequence[Any]]) -> tuple[_Connection, _Rows]:
        """A connection, and the result of its first statement, which must be safe to repeat."""
        await self._room.acquire()
        try:
            while True:
                if self.outage:
                    raise DatabaseFailed(self.outage)
                was_idle = bool(self._idle)  # if so, the server may have closed it since
                connection = self._idle.pop() if was_idle else await self._connect()
                try:
                    return connection, await self.run(connection, sql, rows, may_be_stale=was_idle)
                except BaseException as error:
                    connection.pgconn.finish()
                    if not isinstance(error, ConnectionResetError):
                        raise
        except BaseException:
            self._room.release()
            raise

    def give_back(self, connection: _Connection) -> None:
        """A connection that is not idle is closed, which rolls its transaction back."""
        if self.outage or connection.pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            connection.pgconn.finish()
        else:
            self._idle.append(connection)
        self._room.release()

    async def run(
        self, connection: _Connection, sql: str, rows: Sequence[Sequence[Any]], may_be_stale: bool = False
    ) -> _Rows:
        """Run a statement for each row of parameters. psycopg would meet a cancellation by waiting on."""

        def give_up() -> None:
            self.trip(self._silence)
            hang_up(connection)

        timer = asyncio.get_running_loop().call_later(self._seconds, give_up)
        try:
            cursor = psycopg.AsyncRawCursor(connection)
            await (cursor.executemany(sql, rows) if len(rows) > 1 else cursor.execute(sql, rows[0] or None))
            return _Rows(await cursor.fetchall() if cursor.rownumber is not None else ())
        except psycopg.Error as error:
            if may_be_stale and connection.closed and not self.outage:
                raise ConnectionResetError from None
            failure = self._database.failure(error)
            # After a failover, the server that we are connected to may be a standby.
            if connection.closed or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                raise self.trip(str(failure)) from None
            raise failure from None
        finally:
            timer.cancel()

    def trip(self, cause: str) -> DatabaseFailed:
        """Note an outage, and return the error for it."""
        self.outage = self.outage or cause
        while self._idle:
            self._idle.pop().pgconn.finish()
        return DatabaseFailed(self.outage)

    @property
    def _silence(self) -> str:
        return f"it gave no answer in {self._seconds:g} s"

    async def _connect(self) -> _Connection:
        try:
            async with asyncio.timeout(self._seconds):
                return await psycopg.AsyncConnection.connect(**self._database.options(self._seconds))
        except psycopg.Error as error:
            raise self.trip(str(self._database.failure(error))) from None
        except TimeoutError:
            raise self.trip(self._silence) from None


class _TaskConnection:
    """One task's statements. It has a connection of its own only while it is in a transaction."""

    def __init__(self, pool: _Pool) -> None:
        self._pool = pool
        self.open: _Connection | None = None
        self.held: dict[str, Any] | None = None
        self.lost: DatabaseFailed | None = None
        """Why a commit failed that nobody was there to hear of."""

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> _Rows:
        return self.executemany(sql, [parameters])

    def executemany(self, sql: str, parameters: Iterable[Sequence[Any]], /) -> _Rows:
        if not (rows := [[*map(cell, row)] for row in parameters]):
            return _Rows()
        if not self.open:  # only reads come outside a transaction
            found = self.begin(_translated(sql), rows)
            self.end()
            return found
        try:
            return blocking.wait(self._pool.run(self.open, _translated(sql), rows))
        except DatabaseFailed:
            self.end()
            raise

    def begin(self, sql: str, rows: Sequence[Sequence[Any]] = ((),)) -> _Rows:
        if self._pool.outage:
            raise DatabaseFailed(self._pool.outage)
        self.open, found = blocking.wait(self._pool.take(sql, rows))
        return found

    def commit(self) -> None:
        if self.open:
            self.execute("COMMIT")
            self.end()

    def end(self) -> None:
        if self.open:
            self._pool.give_back(self.open)
        self.open = self.held = None


class PostgresStore:
    """A `Store` for the tasks that are created on this event loop from now on."""

    name = "the PostgreSQL database"

    def __init__(self, database: Database, seconds: float) -> None:
        """Raises InputError if the server refuses us. One that cannot be reached is left to `maintain`."""
        self._database, self._seconds, self._pool = database, seconds, _Pool(database, seconds)
        self._tasks: WeakKeyDictionary[greenlet, _TaskConnection] = WeakKeyDictionary()
        self._salt, self.failing, self.was_copied = "", False, True
        # The server ends the transaction of a replica that has frozen, whose locks would stop all the others.
        limit = round(seconds * 1000)
        self._begin = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = {limit}; "
            f"SET LOCAL statement_timeout = {2 * limit}; SELECT set_config('synchronous_commit', 'on', true) "
            "WHERE current_setting('synchronous_commit') = 'off'"
        )
        try:
            self._salt, self.was_copied = guard_postgres.prepare(database, seconds)
            self._pool.outage = None
        except DatabaseFailed as error:
            self._pool.outage, self.failing = str(error), True
        blocking.run_tasks_in_greenlets(self._release)

    @property
    def db(self) -> _TaskConnection:
        """The connection of the running task."""
        if (task := getcurrent()) not in self._tasks:
            self._tasks[task] = _TaskConnection(self._pool)
        return self._tasks[task]

    @property
    def held(self) -> dict[str, Any]:
        """For what has been read since `hold` took the lock."""
        held = self.db.held
        assert held is not None
        return held

    @property
    def salt(self) -> str:
        """The key of all digests, which all replicas share."""
        if not self._salt:
            raise DatabaseFailed(self._pool.outage)
        return self._salt

    def hold(self) -> None:
        """Keep all others from the table `state` until this task next awaits."""
        if (db := self.db).held is None:
            with self._noting_failure():
                db.begin(f"{self._begin}; SELECT pg_advisory_xact_lock({LOCKS}, 1)")
            db.held = {}

    def commit(self) -> None:
        """Commit what was written under `hold` now, and raise if any of it was lost."""
        with self._noting_failure():
            self.db.commit()
            if self.db.lost:
                raise self.db.lost

    @contextmanager
    def writing(self) -> Iterator[_TaskConnection]:
        """A transaction that is on the server's disk once it has been left."""
        db = self.db
        with self._noting_failure():
            if not db.open:
                db.begin(self._begin)
            try:
                yield db
            finally:
                db.commit()
        self.failing = False

    def lock(self, name: str) -> None:
        """Wait for the other transactions that have locked this name."""
        self.db.execute(f"SELECT pg_advisory_xact_lock(hashtextextended(?, {LOCKS}))", (name,))

    async def maintain(self) -> None:
        """Reach the server again after an outage, and read the salt, which a copied `guard.db` replaces."""
        with self._noting_failure():
            if not self._pool.outage:
                row = self.db.execute("SELECT value FROM state WHERE key = 'salt'").fetchone()
                self._salt = json.loads(row[0]) if row else self._salt
                return
            try:
                self._salt, _ = await asyncio.to_thread(guard_postgres.prepare, self._database, self._seconds)
            except DatabaseRefused as error:
                raise DatabaseFailed(str(error).partition(": ")[2].rstrip(".") or error) from None
            self._pool.outage = None

    def close(self) -> None:
        """Close the connections."""
        self._pool.trip("the guard has stopped")

    def _release(self) -> None:
        if db := self._tasks.get(getcurrent()):
            try:
                db.commit()
            except DatabaseFailed as error:
                db.lost, self.failing = DatabaseFailed(str(error)), True

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except DatabaseFailed:
            self.failing = True
            raise
