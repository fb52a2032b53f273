"""Counting a conversation once, where a log holds it again each time that it has grown.

Most logs of whole transcripts have no such snapshots, and are passed on as they are read. So only the first
records of each file are compared. If one of them is the start of another, the transcripts wait on disk from
then on, and those that a longer one continues are left out.

Snapshots that lie further apart show only when some have been passed on. The logs must then be read again.
"""

import pickle
import sqlite3
from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

from knowdo.traces.accounting import Ledger
from knowdo.traces.episodes import Episode, Turn
from knowdo.traces.messages import ParsedMessage
from knowdo.traces.steps import call_ids, message_hash, prefix_hashes

_SNAPSHOTS = "Records that are earlier snapshots of a longer conversation and count once"
_LATE = (
    "Transcripts that look like snapshots of another, but lie too far from it to be joined, so that their "
    "decisions count twice (--column episode=NAME joins them)"
)
_MOST_COMPARED, _FEWEST_COMPARED = 200, 10
_COMPARED_SIZE = 4_000_000  # characters
_RANDOM_ID = 20  # characters; independent conversations may share a shorter id, such as call_1
_LONG_CHAIN = 8
_MOST_REMEMBERED = 1_000_000  # turns; a transcript's own entry weighs as much as _ENTRY of them
_ENTRY = 16
_FEWEST_CONTINUED, _CONTINUED_SHARE = 10, 0.1
_SESSIONS = ("episodeid", "episode", "conversationid", "sessionid", "threadid")

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE transcripts (
    id INTEGER PRIMARY KEY, length INT, digest INT, file TEXT, starts BLOB, sure INT, unfinished INT,
    outcome REAL
);
CREATE INDEX digests ON transcripts (digest);
CREATE TABLE bodies (id INTEGER PRIMARY KEY, body BLOB);
CREATE TABLE starts (digest INTEGER PRIMARY KEY, continued INT, taken INT, outcome REAL);
"""


SnapshotMode = Literal["note", "raise", "expect"]
"""Snapshots that show late get a note, or raise `LateSnapshots`. With `expect`, all transcripts wait."""


class LateSnapshots(Exception):
    """Snapshots of a conversation were passed on as episodes before they were known to be such."""


class _Passed:
    """A hash of each turn of the transcripts that were lately passed on, by their openings."""

    def __init__(self) -> None:
        self._turns: dict[int, bytes] = {}
        self._continued: set[int] = set()
        self._size = 0

    def shows_snapshots(self, episode: Episode, remember: bool) -> bool:
        """Whether it starts or continues one of them, as independent conversations seldom would."""
        if episode.outcome is not None and not _session(episode):
            return False
        opening = hash(_opening(episode))
        said = (
            (turn.user_text, turn.text, *(call.id or call.name for call in turn.calls))
            for turn in episode.turns
        )
        own = array("q", map(hash, said)).tobytes()
        other = self._turns.get(opening, own)
        if remember:
            self._remember(opening, own, len(episode.turns))
        if own == other or not (own.startswith(other) or other.startswith(own)):
            return False
        self._continued.add(opening)
        # Short conversations that are often held share a few openings, while snapshots are of all.
        is_common = len(self._continued) >= max(_FEWEST_CONTINUED, _CONTINUED_SHARE * len(self._turns))
        shared = episode.turns[: min(len(own), len(other)) // 8]
        return is_common or bool(_session(episode)) or _has_random_id(shared)

    def _remember(self, opening: int, hashes: bytes, turns: int) -> None:
        if self._size > _MOST_REMEMBERED:
            self._turns, self._continued, self._size = {}, set(), 0
        self._turns[opening] = hashes
        self._size += _ENTRY + turns


class _Outline(NamedTuple):
    """What tells whether a transcript is a snapshot of another."""

    digest: int
    starts: list[int]
    """The digest of each transcript that it could continue, shortest first."""
    sure: bool
    """It has an id that no independent conversation would share."""
    unfinished: bool
    """It ends before the agent's answer does."""


class Snapshots:
    """Takes the episodes of whole transcripts, and gives back those that no other continues."""

    def __init__(self, counts: Counter[str], ledger: Ledger, mode: SnapshotMode) -> None:
        self._counts, self._ledger, self._mode = counts, ledger, mode
        self._passed = _Passed()
        self._held: list[Episode] = []
        self._size, self._comparing = 0, True
        self._db = _database() if mode == "expect" else None

    def start_file(self) -> None:
        """Compare the next records, also with those of any small files before."""
        self._comparing = True

    def add(self, episode: Episode, size: int) -> Sequence[Episode]:
        """Take an episode that was read from `size` characters. Returns those that need not wait."""
        if not (self._db or self._comparing):
            return self._pass([episode])
        if not _messages(episode):
            return [*self.release(), episode]
        if self._db:
            self._store(self._db, episode)
            return ()
        self._held.append(episode)
        self._size += size
        if len(self._held) < (_FEWEST_COMPARED if self._size > _COMPARED_SIZE else _MOST_COMPARED):
            return ()
        self._comparing = False
        return self.release()

    def release(self) -> Sequence[Episode]:
        """The episodes that were held to be compared, unless there are snapshots among them."""
        held, self._held, self._size = self._held, [], 0
        if len(held) < 2 or not _has_snapshots(held):
            return self._pass(held)
        self._db = _database()
        for episode in held:
            self._store(self._db, episode)
        return ()

    def episodes(self) -> Iterator[Episode]:
        """The episodes that are left when every file is read."""
        yield from self.release()
        if db := self._db:
            query = "SELECT id, file, digest, starts, sure, unfinished, outcome FROM transcripts"
            for id_, file, digest, starts, sure, unfinished, outcome in db.execute(
                f"{query} ORDER BY length DESC, id DESC"
            ):
                if _is_snapshot(db, _Outline(digest, array("q", starts).tolist(), sure, unfinished), outcome):
                    db.execute("DELETE FROM bodies WHERE id = ?", (id_,))
                    self._counts[_SNAPSHOTS] += 1
                    self._ledger.skip(file, "earlier snapshot of a conversation")
            for (body,) in db.execute("SELECT body FROM bodies ORDER BY id"):
                yield pickle.loads(body)

    def close(self) -> None:
        """Delete the database."""
        if self._db:
            self._db.close()

    def _pass(self, episodes: list[Episode]) -> list[Episode]:
        for episode in episodes:
            self._watch(episode, True)
        return episodes

    def _watch(self, episode: Episode, is_passed: bool) -> None:
        if self._passed.shows_snapshots(episode, is_passed):
            if self._mode == "raise":
                raise LateSnapshots
            self._counts[_LATE] += 1

    def _store(self, db: sqlite3.Connection, episode: Episode) -> None:
        self._watch(episode, False)
        digest, starts, sure, unfinished = _outline(episode)
        row = (len(starts), digest, episode.place.file, array("q", starts).tobytes(), sure, unfinished)
        added = db.execute(
            "INSERT INTO transcripts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", (*row, episode.outcome)
        )
        db.execute("INSERT INTO bodies VALUES (?, ?)", (added.lastrowid, pickle.dumps(episode)))


def _database() -> sqlite3.Connection:
    db = sqlite3.connect("")
    db.executescript(_SCHEMA)
    return db


def _has_random_id(turns: Sequence[Turn]) -> bool:
    return any(len(call.id) >= _RANDOM_ID for turn in turns for call in turn.calls)


def _messages(episode: Episode) -> Sequence[ParsedMessage]:
    """The messages of an episode that is one transcript, or else none."""
    transcript = episode.turns[0].transcript
    return transcript.entries if transcript is episode.turns[-1].transcript else ()


def _session(episode: Episode) -> str:
    return next(filter(None, map(episode.fields.get, _SESSIONS)), "")


def _opening(episode: Episode) -> Hashable:
    """What all the snapshots of a conversation share."""
    first = episode.turns[0]
    return _session(episode), episode.task, first.user_text, first.text, *(call.id for call in first.calls)


def _outline(episode: Episode) -> _Outline:
    messages, opening = list(_messages(episode)), hash(_opening(episode))
    hashes = [hash((opening, message_hash(message), call_ids(message))) for message in messages]
    *starts, digest = dict.fromkeys(prefix_hashes(messages, hashes))
    last = next(message for message in reversed(messages) if message.role != "system")
    sure = bool(_session(episode)) or _has_random_id(episode.turns)
    return _Outline(digest, starts[1:], sure, last.role != "assistant" or bool(last.calls))


def _has_snapshots(episodes: list[Episode]) -> bool:
    """Whether some are the start of others, in a way that independent conversations would seldom be."""
    alike = defaultdict(list)
    for episode in episodes:
        alike[_opening(episode)].append(episode)
    single = 0
    for group in alike.values():
        if len({len(_messages(episode)) for episode in group}) < 2:
            continue
        outlines = [*map(_outline, group)]
        starts = {start for outline in outlines for start in outline.starts}
        copies = Counter(outline.digest for outline in outlines)
        continued = [pair for pair in zip(group, outlines, strict=True) if pair[1].digest in starts]
        if any(_session(episode) or (one.sure and copies[one.digest] == 1) for episode, one in continued):
            return True
        # A start that many share is more likely a short conversation that is often held.
        unscored = {one.digest for episode, one in continued if episode.outcome is None}
        single += sum(copies[digest] == 1 for digest in unscored)
        if single > 1 or len(unscored) >= _LONG_CHAIN:
            return True
    return False


def _is_snapshot(db: sqlite3.Connection, outline: _Outline, outcome: float | None) -> bool:
    """Whether a longer transcript continues this one. If none does, it is kept for the shorter ones.

    Each conversation accounts for one snapshot of each length, so those that merely start alike stay apart.
    """
    query = "SELECT continued - taken, outcome FROM starts WHERE digest = ?"
    if found := db.execute(query, (outline.digest,)).fetchone():
        free = found[0] > 0 and (outline.unfinished or outcome in (None, found[1]))
        if free or outline.sure or (outline.unfinished and _is_retry(db, outline)):
            db.execute("UPDATE starts SET taken = taken + 1 WHERE digest = ?", (outline.digest,))
            return True
    db.executemany(
        "INSERT INTO starts VALUES (?, 1, ?, ?) "
        "ON CONFLICT DO UPDATE SET continued = continued + 1, taken = taken + excluded.taken",
        [(start, start == outline.digest, outcome) for start in (*outline.starts, outline.digest)],
    )
    return False


def _is_retry(db: sqlite3.Connection, outline: _Outline) -> bool:
    """Whether the snapshots just before it all belong to other conversations, so it has none of its own."""
    query = (
        "SELECT (SELECT count(*) FROM transcripts WHERE digest = ?1), continued FROM starts WHERE digest = ?1"
    )
    for start in reversed(outline.starts):
        logged, continued = db.execute(query, (start,)).fetchone()
        if logged:
            return bool(logged <= continued)
    return False
