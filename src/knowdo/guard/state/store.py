"""What the guard asks of SQLite and of PostgreSQL. Its statements are those that both understand."""

import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from knowdo.data.guard_postgres import DatabaseFailed

STORE_ERRORS = (sqlite3.Error, DatabaseFailed)


class Connection(Protocol):
    """The part of `sqlite3.Connection` that is used."""

    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Any:
        """Run a statement. The result has `fetchone` and `fetchall`, and can be iterated."""

    def executemany(self, sql: str, parameters: Iterable[Sequence[Any]], /) -> Any:
        """Run a statement for each row of parameters."""


class Store(Protocol):
    """One worker's access to the state. With PostgreSQL, other tasks run during any of these calls."""

    failing: bool
    """The last attempt to write failed."""

    @property
    def name(self) -> str:
        """What to call it in messages."""

    @property
    def db(self) -> Connection:
        """The connection of the running task."""

    @property
    def held(self) -> dict[str, Any]:
        """For what has been read since `hold` took the lock, and so cannot have changed."""

    @property
    def salt(self) -> str:
        """The key of all digests. It raises one of STORE_ERRORS if the database has never been reached."""

    def hold(self) -> None:
        """Keep all others from the table `state` until this task next awaits, and commit then."""

    def commit(self) -> None:
        """Commit what was written under `hold` now, and raise if any of it was lost."""

    def writing(self) -> AbstractContextManager[Connection]:
        """A transaction that is committed on leaving, along with whatever was written under `hold`."""

    def lock(self, name: str) -> None:
        """Within `writing`, wait for the other transactions that have locked this name."""

    async def maintain(self) -> None:
        """Do what is due about once a second."""

    def close(self) -> None:
        """Commit and close."""
