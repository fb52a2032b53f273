"""Holding steps on disk until every file is read, since an episode's steps may come in any order.

Steps are first grouped into units: a session, or else a trace. Units are then linked where a call in one
continues a call in another, and each group of linked units is stitched into an episode.
"""

import pickle
import sqlite3
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from knowdo.traces.chats import EVENT, join_batch, join_events
from knowdo.traces.episodes import Episode
from knowdo.traces.events import MESSAGE, SessionJoiner
from knowdo.traces.formats import COPIES, NO_REPLY
from knowdo.traces.messages import ParsedMessage, merge_messages
from knowdo.traces.steps import (
    Fragment,
    Step,
    StepKind,
    call_ids,
    mark_truncated,
    message_hash,
    prefix_hashes,
)
from knowdo.traces.stitching import SpanNode, Stitcher, resolve_spans

_NEVER = 1e12

NO_CONTENT = "Model calls left out because no content was recorded"
_FAILED = "Model calls that failed without a reply and are not decisions"

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -32000;
CREATE TABLE steps (
    id INTEGER PRIMARY KEY, span TEXT, parent TEXT, kind INT, name TEXT, session TEXT, start REAL, end REAL,
    replied INT, duplicate_key INT, trace TEXT, file TEXT, depth INT, UNIQUE (trace, span)
);
CREATE TABLE bodies (id INTEGER PRIMARY KEY, origins BLOB, body BLOB);
CREATE TABLE fragments (id INTEGER PRIMARY KEY, kind TEXT, trace TEXT, span TEXT, time REAL, body BLOB);
CREATE INDEX fragments_order ON fragments (kind, trace, span);
CREATE TABLE ends (digest INT, step INT);
CREATE TABLE plan (
    step INTEGER PRIMARY KEY, unit INT, linkable INT, kind INT, start REAL, depth INT, agent TEXT, name TEXT
);
CREATE TABLE sessions (name TEXT PRIMARY KEY, unit INT);
"""


class Spill:
    """A temporary SQLite database of steps and fragments."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._db = sqlite3.connect("")  # A temporary file, which no other process can open.
        self._db.executescript(_SCHEMA)
        self._sessions = SessionJoiner(counts)
        self._last = 0
        self._longest: dict[str, tuple[int, bool]] = {}
        self._messages = 0
        self._gaps: set[int] = set()
        """The numbers of the single messages after which a record could not be read."""

    def mark_gap(self) -> None:
        """Note that a record could not be read here, since it may have been a message of a conversation."""
        if self._messages:
            self._gaps.add(self._messages)

    def close(self) -> None:
        """Delete the database."""
        self._db.close()
        self._sessions.close()

    def add(self, step: Step | Fragment) -> None:
        """Store a step or a fragment. A copy of one that is already stored is only counted."""
        if isinstance(step, Step):
            self._add(step)
            return
        kind = step.group if step.group in (MESSAGE, EVENT) else "batch"
        if kind == MESSAGE:
            step.number = self._messages = self._messages + 1
        # Without a session's id, only their order tells the messages of conversations apart.
        time = step.step.facts.time if kind == MESSAGE and step.step.facts.session else None
        row = (kind, step.step.trace, step.step.span, time, pickle.dumps(step))
        self._db.execute("INSERT INTO fragments VALUES (NULL, ?, ?, ?, ?, ?)", row)

    def _add(self, step: Step) -> None:
        if step.longest:
            self._longest[step.place.file] = max(step.longest, self._longest.get(step.place.file, (0, False)))
        if step.kind != StepKind.TRANSCRIPT:
            step.prompt = _merge_split_replies(step.prompt)
        step.hashes = [message_hash(message) for message in step.prompt + step.reply]
        if not self._is_new(step):
            return
        self._last += 1
        own = step.reply_id or (step.reply and call_ids(step.reply[-1]))
        duplicate_key = hash((own, step.hashes[-1])) if own and step.reply else None
        name = step.tool[0].name if step.tool else step.name
        depth = (
            sum(message.role == "assistant" for message in step.prompt)
            if step.kind != StepKind.TRANSCRIPT
            else 0
        )
        row = (
            *(self._last, step.span, step.parent, step.kind.value, name, step.facts.session, step.start),
            *(step.end, bool(step.reply), duplicate_key, step.trace, step.place.file, depth),
        )
        self._db.execute("INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        body = (self._last, array("q", _origin_hashes(step)).tobytes(), pickle.dumps(step))
        self._db.execute("INSERT INTO bodies VALUES (?, ?, ?)", body)
        if step.reply:
            self._db.executemany(
                "INSERT INTO ends VALUES (?, ?)", [(end, self._last) for end in _end_hashes(step)]
            )

    def _is_new(self, step: Step) -> bool:
        """Whether the step is no copy of a stored one. One that is not a span is given a trace of its own."""
        spanned = bool(step.trace and step.span)
        if not spanned:
            step.trace, step.span = step.trace or f" {self._last}", f" {self._last}"
            if not step.reply_id:
                return True
            step.trace, step.span = f" {hash((step.reply_id, step.start, *step.hashes))} ", ""
        query = "SELECT id, file, replied FROM steps WHERE trace = ? AND span = ?"
        if not (old := self._db.execute(query, (step.trace, step.span)).fetchone()):
            return True
        if step.reply and not old[2]:
            self._db.execute("DELETE FROM steps WHERE id = ?", old[:1])
            return True
        if old[1] != step.place.file:
            self._counts[COPIES] += 1
        elif not spanned:
            step.trace = f" {self._last}"  # Some servers give every reply the same id.
            return True
        return False

    def episodes(self) -> Iterator[Episode]:
        """The episodes of everything that was added. Only one is in memory at a time."""
        yield from self._join_fragments()
        self._plan()
        self._link()
        # Without times, a longer history is a later call.
        rows = self._db.execute(
            "SELECT unit, step, kind, agent, name FROM plan ORDER BY unit, "
            "CASE WHEN unit IN (SELECT unit FROM plan WHERE start IS NULL AND kind >= ?) THEN 0 "
            "ELSE start END, kind = ? AND start IS NOT NULL, depth, step",
            (StepKind.MODEL.value, StepKind.TOOL.value),
        )
        for _, group in groupby(rows, itemgetter(0)):
            stitcher = Stitcher(self._counts)
            for _, id_, kind, agent, name in group:
                step = self._load(id_)
                step.kind, step.tool = StepKind(kind), step.tool if kind == StepKind.TOOL else None
                if kind == StepKind.MODEL and not step.reply:
                    spanned = not step.trace.startswith(" ")
                    self._counts[_FAILED if step.failed else NO_CONTENT if spanned else NO_REPLY] += 1
                if step.longest:
                    size, is_limit = self._longest[step.place.file]
                    mark_truncated(step, size if is_limit else None)
                stitcher.add(step, (agent, name))
            if episode := stitcher.episode():
                yield episode

    def _load(self, id_: int) -> Any:
        return pickle.loads(self._db.execute("SELECT body FROM bodies WHERE id = ?", (id_,)).fetchone()[0])

    def _join_fragments(self) -> Iterator[Episode]:
        rows = self._db.execute(
            "SELECT kind, trace, span, body FROM fragments ORDER BY kind, trace, span, "
            "CASE WHEN span IN (SELECT span FROM fragments WHERE time IS NULL) THEN 0 ELSE time END, id"
        )
        for (kind, trace, span), group in groupby(rows, itemgetter(0, 1, 2)):
            found = (pickle.loads(row[3]) for row in group)
            if kind == EVENT:
                query = "SELECT id FROM steps WHERE trace = ? AND span = ?"
                old = self._db.execute(query, (trace, span)).fetchone()
                if old:
                    self._db.execute("DELETE FROM steps WHERE id = ?", old)
                self._add(join_events(list(found), old and self._load(old[0])))
            elif kind == MESSAGE:
                yield from self._sessions.episodes(found, self._gaps)
            else:
                for step in join_batch(list(found)):
                    self._add(step)

    def _plan(self) -> None:
        """Give each step its unit: its session, or else its trace, known by the id of a step in it."""
        rows = self._db.execute(
            "SELECT trace, depth, id, span, parent, kind, name, session, start, end, replied, duplicate_key "
            "FROM steps ORDER BY trace"
        )
        for _, group in groupby(rows, itemgetter(0)):
            trace = sorted(group, key=lambda row: (row[8] or 0, row[2]))
            units = {"": min(row[2] for row in trace)}
            plan = []
            for row, (node, kind, session, agent) in zip(
                trace, resolve_spans([SpanNode(*row[2:]) for row in trace]), strict=True
            ):
                if session not in units:
                    self._db.execute("INSERT OR IGNORE INTO sessions VALUES (?, ?)", (session, node.id))
                    query = "SELECT unit FROM sessions WHERE name = ?"
                    units[session] = self._db.execute(query, (session,)).fetchone()[0]
                who = (str(agent.id), agent.name) if agent else ("", "")
                plan.append((node.id, units[session], not session, int(kind), node.start, row[1], *who))
            self._db.executemany("INSERT INTO plan VALUES (?, ?, ?, ?, ?, ?, ?, ?)", plan)

    def _link(self) -> None:
        linker = _Linker(self._db, self._last)
        rows = self._db.execute(
            "SELECT step, unit, start FROM plan WHERE linkable AND kind = ? ORDER BY start, depth, step",
            (StepKind.MODEL.value,),
        )
        for id_, unit, start in rows:
            (blob,) = self._db.execute("SELECT origins FROM bodies WHERE id = ?", (id_,)).fetchone()
            linker.link(id_, unit, start, array("q", blob))
        self._db.create_function("root", 1, linker.root)
        self._db.execute("UPDATE plan SET unit = root(unit)")


def _merge_split_replies(history: list[ParsedMessage]) -> list[ParsedMessage]:
    """The history, with one message for a reply whose reasoning and calls are listed one by one."""
    runs: list[list[ParsedMessage]] = []
    for message in history:
        last = runs[-1][-1] if runs else None
        unfinished = (
            last and last.role == "assistant" and ((last.calls and not last.results) or not last.text)
        )
        if unfinished and message.role == "assistant":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [merge_messages(run) if len(run) > 1 else run[0] for run in runs]


def _reply_hashes(step: Step, prefixes: list[int], index: int) -> list[int]:
    """Three hashes of a reply with its history: exact, loose, and for a history that has lost its start."""
    messages = (step.prompt + step.reply)[: index + 1]
    exact = [(message.text, call_ids(message)) if message.calls else message.text for message in messages]
    near = hash((step.hashes[index], call_ids(messages[index]) or step.hashes[max(index - 1, 0)]))
    return [hash((prefixes[index + 1], step.facts.models, *exact)), prefixes[index + 1], near]


def _end_hashes(step: Step) -> set[int]:
    """The hashes by which later calls can refer to this one."""
    messages = step.prompt + step.reply
    prefixes = prefix_hashes(messages, step.hashes)
    found = {*_reply_hashes(step, prefixes, len(messages) - 1), hash((prefixes[-2], "asked"))}
    return found | {hash(step.reply_id)} if step.reply_id else found


def _origin_hashes(step: Step) -> list[int]:
    """The hashes of the calls that this one may continue, likeliest first."""
    found = [hash(step.follows)] if step.follows else []
    if step.kind != StepKind.TRANSCRIPT:
        prefixes = prefix_hashes(step.prompt, step.hashes)
        replies = [index for index, message in enumerate(step.prompt) if message.role == "assistant"]
        if replies:
            found += _reply_hashes(step, prefixes, replies[-1])
            # The history may hold the last reply in other words, or calls may be missing from the log.
            found += [hash((prefixes[replies[-1]], "asked"))] if prefixes[replies[-1]] else []
            found += [prefixes[index + 1] for index in reversed(replies[:-1])]
    return found


class _Linker:
    """A union-find structure over the units that turn out to be one episode."""

    def __init__(self, db: sqlite3.Connection, size: int) -> None:
        self._db = db
        self._parents = array("q", range(size + 1))
        self._taken = bytearray(size + 1)
        for table in ("calls", "free"):
            db.execute(
                f"CREATE TABLE {table} (digest INT, start REAL, step INT, unit INT, "
                "PRIMARY KEY (digest, start, step)) WITHOUT ROWID"
            )
        db.execute(
            "INSERT INTO calls SELECT digest, coalesce(start, 0), step, unit FROM ends "
            "JOIN plan USING (step) WHERE linkable AND kind = ? ORDER BY 1, 2, 3",
            (StepKind.MODEL.value,),
        )
        db.execute("INSERT INTO free SELECT * FROM calls")
        db.execute("CREATE INDEX own ON calls (digest, unit)")

    def root(self, unit: int) -> int:
        """The unit that represents this one's episode."""
        parents = self._parents
        while parents[unit] != unit:
            parents[unit] = parents[parents[unit]]
            unit = parents[unit]
        return unit

    def link(self, step: int, unit: int, start: float | None, origins: Sequence[int]) -> None:
        """Join a step's unit to that of the call that it continues.

        A call that nothing continues yet is preferred, so that equal conversations stay apart.
        """
        query = "SELECT step, unit FROM calls INDEXED BY own WHERE digest = ? AND unit = ? AND step != ?"
        for digest in origins:
            found = (
                self._db.execute(query, (digest, unit, step)).fetchone()
                or self._free(digest, step, start or _NEVER)
                or self._free(digest, step, _NEVER)
                or self._before("calls", digest, step, _NEVER)
            )
            if found:
                self._taken[found[0]] = True
                low, high = sorted((self.root(unit), self.root(found[1])))
                self._parents[high] = low
                return

    def _before(self, table: str, digest: int, step: int, start: float) -> tuple[int, int, float] | None:
        query = (
            f"SELECT step, unit, start FROM {table} WHERE digest = ? AND start <= ? AND step != ? "
            "ORDER BY start DESC, step DESC LIMIT 1"
        )
        found: tuple[int, int, float] | None = self._db.execute(query, (digest, start, step)).fetchone()
        return found

    def _free(self, digest: int, step: int, start: float) -> tuple[int, int, float] | None:
        while (found := self._before("free", digest, step, start)) and self._taken[found[0]]:
            self._db.execute(
                "DELETE FROM free WHERE digest = ? AND start = ? AND step = ?", (digest, found[2], found[0])
            )
        return found
