"""The settings of `knowdo influence`, and `influence.db`, which holds every document's score."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pydantic import Field

from knowdo.core.errors import InputError, one_line
from knowdo.core.settings import Settings
from knowdo.data import permissions
from knowdo.data.items.corpus import Document
from knowdo.runs.store import INFLUENCE


class InfluenceSettings(Settings):
    """The settings of `knowdo influence`."""

    layers: int | None = Field(None, ge=1)
    """Use the feed-forward weights of only the last so many layers. Unset, all."""
    sample: int = Field(1000, ge=1, le=100_000)
    """Documents, drawn at random, from which the curvature is estimated."""
    damping: float = Field(0.1, gt=0, le=1e6)
    """Added to each matrix's eigenvalues, as a share of their mean."""
    rank: int = Field(32, ge=1, le=100_000)
    """A query's gradient is compressed to this rank in each matrix."""
    refine: int = Field(0, ge=0, le=1000)
    """Steps from EK-FAC towards exact influence. Each takes a pass over the sample for every query."""
    chat: bool = True
    """Ask the queries through the chat template. Otherwise an answer goes on from its question's text."""
    size: int = Field(2000, ge=20, le=100_000)
    """A longer text is cut into parts of up to so many characters, each of which is a document."""
    batch_tokens: int = Field(1024, ge=1, le=1_000_000)
    """Tokens in one pass, which bounds its memory."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""


FORMAT = 1
_KEPT_CHARACTERS = 400  # from the end of each document
_SCHEMA = f"""
BEGIN;
CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE documents (document INTEGER PRIMARY KEY, name TEXT NOT NULL, text TEXT NOT NULL);
CREATE TABLE scores (
    query INTEGER, document INTEGER, influence REAL NOT NULL, bm25 REAL NOT NULL,
    PRIMARY KEY (query, document)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class ScoreStore:
    """An open `influence.db`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def get(self, name: str) -> Any:
        """Return the value that `put` stored under this name, or None."""
        row = self._db.execute("SELECT value FROM meta WHERE name = ?", (name,)).fetchone()
        return row and json.loads(row[0])

    def put(self, name: str, value: Any) -> None:
        """Store a JSON value under a name."""
        with self._db:
            self._db.execute("REPLACE INTO meta VALUES (?, ?)", (name, json.dumps(value)))

    @property
    def done(self) -> int:
        """The number of documents that have been scored. They are scored in order."""
        return int(self._db.execute("SELECT coalesce(max(document) + 1, 0) FROM documents").fetchone()[0])

    def add(self, rows: Sequence[tuple[int, Document, Sequence[float], Sequence[float]]]) -> None:
        """Store rows of a document's number, the document, and its influence and BM25 scores by query."""
        with self._db:
            for at, document, influences, matches in rows:
                texts = (
                    text.encode(errors="replace").decode()
                    for text in (document.name, document.whole[-_KEPT_CHARACTERS:])
                )
                self._db.execute("INSERT INTO documents VALUES (?, ?, ?)", (at, *texts))
                scores = (
                    (query, at, *pair) for query, pair in enumerate(zip(influences, matches, strict=True))
                )
                self._db.executemany("INSERT INTO scores VALUES (?, ?, ?, ?)", scores)

    def influences(self, query: int, start: int, end: int) -> list[float]:
        """Return a query's scores for the documents from `start` up to `end`."""
        within = "query = ? AND document >= ? AND document < ?"
        sql = f"SELECT influence FROM scores WHERE {within} ORDER BY document"
        return [score for (score,) in self._db.execute(sql, (query, start, end))]

    def top_documents(
        self, query: int, count: int, by_bm25: bool = False
    ) -> list[tuple[int, str, str, float]]:
        """Return the number, name, text and score of a query's top documents."""
        score = "bm25" if by_bm25 else "influence"
        top = f"SELECT document, {score} AS score FROM scores WHERE query = ? ORDER BY 2 DESC, 1 LIMIT ?"
        named = f"({top}) JOIN documents USING (document)"
        sql = f"SELECT document, name, text, score FROM {named} ORDER BY 4 DESC, 1"
        return self._db.execute(sql, (query, count)).fetchall()


@contextmanager
def open_scores(folder: Path) -> Iterator[ScoreStore]:
    """Open the folder's `influence.db`, creating it if need be."""
    path = folder / INFLUENCE
    try:
        folder.mkdir(parents=True, exist_ok=True)
        permissions.prepare_database(path)
        with closing(sqlite3.connect(path)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise InputError(f"{path} is from a later knowdo. Upgrade knowdo.")
            if not version:
                db.executescript(_SCHEMA)
            yield ScoreStore(db)
    except sqlite3.IntegrityError:
        raise InputError(f"Another command is writing {path}. Wait for it, or use another --out.") from None
    except (OSError, sqlite3.Error) as error:
        raise InputError(
            f"Cannot use {path}: {one_line(error, 120)}. Check it, or use another --out."
        ) from None
