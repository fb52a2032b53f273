"""Holding steps on disk until every file is read, since an episode's steps may come in any order.

Steps are first grouped into units: a session, or else a trace. Units are then linked where a call in one
continues a call in another, and each group of linked units is stitched into an episode.
"""

import pickle
import sqlite3
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from knowdo.traces.accounting import COPY, Ledger
from knowdo.traces.chats import EVENT, join_batch, join_events
from knowdo.traces.episodes import Episode
from knowdo.traces.events import MESSAGE, SessionJoiner
from knowdo.traces.formats import COPIES
from knowdo.traces.linking import Linker, end_hashes, origin_hashes
from knowdo.traces.messages import ParsedMessage, merge_messages
from knowdo.traces.span_tree import SpanNode, resolve_spans
from knowdo.traces.steps import (
    UNKNOWN_TRACE,
    Fragment,
    Step,
    StepKind,
    call_ids,
    mark_truncated,
    message_hash,
)
from knowdo.traces.stitching import Stitcher

_FIRM, _LOOSE = "=", "~"
"""What a stored session starts with. A call in a loose one may continue a call in another."""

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
    step INTEGER PRIMARY KEY, unit INT, linkable INT, kind INT, start REAL, depth INT, agent TEXT, name TEXT,
    inside_tool INT
);
CREATE TABLE twins (step INT, first INT, digest INT, file TEXT);
CREATE TABLE strays (step INT, digest INT, is_model INT, start REAL);
CREATE INDEX strays_order ON strays (digest, is_model, start);
CREATE TABLE sessions (name TEXT PRIMARY KEY, unit INT);
"""


class Spill:
    """A temporary SQLite database of steps and fragments."""

    def __init__(self, counts: Counter[str], ledger: Ledger, is_mapped: bool) -> None:
        """`is_mapped` says that the user has named the key of an episode."""
        self._counts, self._ledger, self._is_mapped = counts, ledger, is_mapped
        self._db = sqlite3.connect("")  # A temporary file, which no other process can open.
        self._db.executescript(_SCHEMA)
        self._sessions = SessionJoiner(counts, ledger)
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
        step.hashes = _hashes(step)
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
            *(self._last, step.span, step.parent, step.kind.value, name, self._session(step), step.start),
            *(step.end, bool(step.reply), duplicate_key, step.trace, step.place.file, depth),
        )
        self._db.execute("INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        body = (self._last, array("q", origin_hashes(step)).tobytes(), pickle.dumps(step))
        self._db.execute("INSERT INTO bodies VALUES (?, ?, ?)", body)
        if step.longest and not step.parent:
            self._db.executemany(
                "INSERT INTO strays VALUES (?, ?, ?, ?)",
                [(self._last, one, step.kind == StepKind.MODEL, step.start) for one in _stray_hashes(step)],
            )
        if step.reply or step.kind == StepKind.MODEL:
            self._db.executemany(
                "INSERT INTO ends VALUES (?, ?)", [(end, self._last) for end in end_hashes(step)]
            )

    def _session(self, step: Step) -> str:
        """The session as it is stored. A trace's id seldom covers more than one request or one turn."""
        if not (session := step.facts.session):
            return ""
        is_trace = session == step.facts.fields.get("traceid") and not self._is_mapped
        return (_LOOSE if step.loose_session or is_trace else _FIRM) + session

    def _is_new(self, step: Step) -> bool:
        """Whether the step is no copy of a stored one. One that is not a span is given a trace of its own."""
        spanned, request_id = bool(step.trace and step.span), step.span
        if not spanned:
            step.trace, step.span = step.trace or f" {self._last}", f" {self._last}"
            if not (request_id or step.reply_id):
                return True
            step.trace, step.span = f" {hash((request_id, step.reply_id, step.start, *step.hashes))} ", ""
        query = "SELECT id, file, replied, end FROM steps WHERE trace = ? AND span = ?"
        if not (old := self._db.execute(query, (step.trace, step.span)).fetchone()):
            return True
        id_, file, replied, end = old
        if (step.reply and not replied) or (end is None) != (step.end is None):
            _complete(step, self._load(id_))
            self._db.execute("DELETE FROM steps WHERE id = ?", (id_,))
            self._ledger.skip(file, COPY)
            return True
        if file != step.place.file:
            self._counts[COPIES] += 1
        elif not (spanned or request_id):
            if step.start and step.reply:
                row = (self._last + 1, id_, hash(step.reply_id), file)
                self._db.execute("INSERT INTO twins VALUES (?, ?, ?, ?)", row)
            step.trace = f" {self._last}"
            return True
        self._ledger.skip(step.place.file, COPY)
        return False

    def _drop_twins(self) -> None:
        """Delete the requests that were logged twice. Some servers give every reply the same id, though."""
        rows = self._db.execute(
            "SELECT step, file FROM twins "
            "JOIN (SELECT first, count(*) AS copies FROM twins GROUP BY first) USING (first) "
            "JOIN (SELECT digest, count(*) AS uses FROM ends WHERE digest IN (SELECT digest FROM twins) "
            "GROUP BY digest) USING (digest) WHERE uses = copies + 1"
        )
        for id_, file in rows if self._db.execute("SELECT 1 FROM twins").fetchone() else ():
            self._db.execute("DELETE FROM steps WHERE id = ?", (id_,))
            self._ledger.skip(file, COPY)

    def _find_traces(self) -> None:
        """Give each span that names only its parent the id of the span at the top as its trace."""
        self._db.execute(
            "CREATE TABLE orphans AS SELECT id, span, parent FROM steps WHERE trace = ?", (UNKNOWN_TRACE,)
        )
        self._db.execute("CREATE INDEX children ON orphans (parent)")
        tops = self._db.execute(
            "WITH RECURSIVE tree (top, id, span) AS (SELECT coalesce(nullif(parent, ''), span), id, span "
            "FROM orphans WHERE parent NOT IN (SELECT span FROM orphans) UNION ALL "
            "SELECT top, orphans.id, orphans.span FROM tree JOIN orphans ON parent = tree.span) "
            "SELECT top, id FROM tree"
        )
        self._db.executemany("UPDATE OR IGNORE steps SET trace = ? WHERE id = ?", tops)

    def _gather_strays(self) -> None:
        """Move a tool's or an agent's span that is alone in its trace to the model call that it repeats.

        JavaScript's SDK gives every span a trace of its own if no context manager is registered.
        """
        moves = self._db.execute(
            "SELECT (SELECT trace FROM strays JOIN steps ON id = step WHERE digest = stray.digest "
            "AND is_model = 1 AND strays.start BETWEEN iif(own.kind = ?, 0, own.start) AND own.end "
            "ORDER BY strays.start DESC LIMIT 1), own.id "
            "FROM strays AS stray JOIN steps AS own ON own.id = stray.step "
            "WHERE NOT is_model AND (SELECT count(*) FROM steps WHERE trace = own.trace) = 1",
            (StepKind.TOOL.value,),
        )
        self._db.executemany("UPDATE OR IGNORE steps SET trace = coalesce(?, trace) WHERE id = ?", moves)

    def episodes(self) -> Iterator[Episode]:
        """The episodes of everything that was added. Only one is in memory at a time."""
        yield from self._join_fragments()
        self._drop_twins()
        self._find_traces()
        self._gather_strays()
        self._plan()
        self._link()
        # Without times, a longer history is a later call.
        rows = self._db.execute(
            "SELECT unit, step, kind, agent, name, inside_tool FROM plan ORDER BY unit, "
            "CASE WHEN unit IN (SELECT unit FROM plan WHERE start IS NULL AND kind >= ?) THEN 0 "
            "ELSE start END, kind = ? AND start IS NOT NULL, depth, step",
            (StepKind.MODEL.value, StepKind.TOOL.value),
        )
        for _, group in groupby(rows, itemgetter(0)):
            stitcher = Stitcher(self._counts, self._ledger)
            for _, id_, kind, agent, name, inside_tool in group:
                step = self._load(id_)
                if step.trace == UNKNOWN_TRACE:
                    step.facts.name = step.span
                if kind == StepKind.OTHER and step.kind >= StepKind.MODEL:
                    step.label = "repeated"
                step.kind, step.tool = StepKind(kind), step.tool if kind == StepKind.TOOL else None
                if step.longest:
                    size, is_limit = self._longest[step.place.file]
                    mark_truncated(step, size if is_limit else None)
                stitcher.add(step, (agent, name), inside_tool)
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
            for row, (node, kind, session, agent, inside_tool) in zip(
                trace, resolve_spans([SpanNode(*row[2:]) for row in trace]), strict=True
            ):
                if session not in units:
                    self._db.execute("INSERT OR IGNORE INTO sessions VALUES (?, ?)", (session, node.id))
                    query = "SELECT unit FROM sessions WHERE name = ?"
                    units[session] = self._db.execute(query, (session,)).fetchone()[0]
                who = (str(agent.id), agent.name) if agent else ("", "")
                linkable = not session.startswith(_FIRM)
                plan.append(
                    (node.id, units[session], linkable, int(kind), node.start, row[1], *who, inside_tool)
                )
            self._db.executemany("INSERT INTO plan VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", plan)

    def _link(self) -> None:
        linker = Linker(self._db, self._last)
        rows = self._db.execute(
            "SELECT step, unit, start FROM plan WHERE linkable AND kind = ? ORDER BY start, depth, step",
            (StepKind.MODEL.value,),
        )
        for id_, unit, start in rows:
            (blob,) = self._db.execute("SELECT origins FROM bodies WHERE id = ?", (id_,)).fetchone()
            linker.link(id_, unit, start, array("q", blob))
        self._db.create_function("root", 1, linker.root)
        self._db.execute("UPDATE plan SET unit = root(unit)")


def _hashes(step: Step) -> list[int]:
    return [message_hash(message) for message in step.prompt + step.reply]


def _stray_hashes(step: Step) -> list[int]:
    """What a model's span shares with the span of the agent around it, and with those of its tools."""
    if step.tool:
        return [hash(step.tool[0].id)] if step.tool[0].id else []
    if not step.reply:
        return []
    called = call_ids(step.reply[-1]) if step.kind == StepKind.MODEL else ()
    return [step.hashes[-1], *map(hash, called)]


def _complete(step: Step, other: Step) -> None:
    """Add to a span what its other record holds, where it was logged both when it began and when it ended."""
    step.prompt, step.system = step.prompt or other.prompt, step.system or other.system
    step.reply, step.reply_id = step.reply or other.reply, step.reply_id or other.reply_id
    step.start, step.end, step.failed = (
        step.start or other.start,
        step.end or other.end,
        step.failed or other.failed,
    )
    step.follows, step.hashes = step.follows or other.follows, _hashes(step)
    step.facts.session = step.facts.session or other.facts.session
    step.facts.add(other.facts)
    if step.tool and other.tool:
        call = step.tool[0] if step.tool[0].arguments else other.tool[0]
        step.tool = call, other.tool[1] if step.tool[1].text is None else step.tool[1]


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
