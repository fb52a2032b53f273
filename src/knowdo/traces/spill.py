"""Holding steps on disk until every file is read, since an episode's steps may come in any order."""

import pickle
import sqlite3
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from knowdo.traces import chats as halves
from knowdo.traces import truncation as cuts
from knowdo.traces.chats import MESSAGE
from knowdo.traces.episodes import Episode
from knowdo.traces.messages import Message, together
from knowdo.traces.steps import Half, Kind, Step, chain, ids, mark
from knowdo.traces.stitching import Node, Stitcher, placed

_NEVER = 1e12


def tidied(history: list[Message]) -> list[Message]:
    """With one message for a reply whose thoughts and calls the history lists one by one."""
    runs: list[list[Message]] = []
    for message in history:
        last = runs[-1][-1] if runs else None
        unfinished = last and last.role == "assistant" and ((last.uses and not last.results) or not last.text)
        if unfinished and message.role == "assistant":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [together(run) if len(run) > 1 else run[0] for run in runs]


def _digests(step: Step, digests: list[int], index: int) -> list[int]:
    """A reply with all that came before it: to the letter, in substance, and for a history that is cut."""
    messages = (step.prompt + step.reply)[: index + 1]
    letter = [(message.text, ids(message)) if message.uses else message.text for message in messages]
    near = hash((step.marks[index], ids(messages[index]) or step.marks[max(index - 1, 0)]))
    return [hash((digests[index + 1], step.facts.models, *letter)), digests[index + 1], near]


def ends(step: Step) -> set[int]:
    """The digests by which later calls can name this one."""
    messages = step.prompt + step.reply
    digests = chain(messages, step.marks)
    found = {*_digests(step, digests, len(messages) - 1), hash((digests[-2], "asked"))}
    return found | {hash(step.reply_id)} if step.reply_id else found


def origins(step: Step) -> list[int]:
    """The digests of the calls that this one may go on from, likeliest first."""
    found = [hash(step.follows)] if step.follows else []
    if step.kind != Kind.TRANSCRIPT:
        digests = chain(step.prompt, step.marks)
        replies = [index for index, message in enumerate(step.prompt) if message.role == "assistant"]
        if replies:
            found += _digests(step, digests, replies[-1])
            # The history may hold the last reply in other words, or calls may be missing from the log.
            found += [hash((digests[replies[-1]], "asked"))] if digests[replies[-1]] else []
            found += [digests[index + 1] for index in reversed(replies[:-1])]
    return found


class Groups:
    """Units that turn out to be one episode."""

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
            (Kind.MODEL.value,),
        )
        db.execute("INSERT INTO free SELECT * FROM calls")
        db.execute("CREATE INDEX own ON calls (digest, unit)")

    def root(self, unit: int) -> int:
        parents = self._parents
        while parents[unit] != unit:
            parents[unit] = parents[parents[unit]]
            unit = parents[unit]
        return unit

    def link(self, step: int, unit: int, start: float | None, origins: Sequence[int]) -> None:
        """Equal conversations stay apart: a call goes on from one that no other has, if there is one."""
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


COPIES = "Spans, calls or samples that occur in more than one file and count once"
NO_CONTENT = "Model calls left out because no content was recorded"
FAILED = "Model calls that failed without a reply and are not decisions"
NO_REPLY = "Records left out because they hold no reply of a model"

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -32000;
CREATE TABLE steps (
    id INTEGER PRIMARY KEY, span TEXT, parent TEXT, kind INT, name TEXT, session TEXT, start REAL, end REAL,
    replied INT, twin INT, trace TEXT, file TEXT, depth INT, UNIQUE (trace, span)
);
CREATE TABLE bodies (id INTEGER PRIMARY KEY, origins BLOB, body BLOB);
CREATE TABLE halves (id INTEGER PRIMARY KEY, kind TEXT, trace TEXT, span TEXT, time REAL, body BLOB);
CREATE INDEX halves_order ON halves (kind, trace, span);
CREATE TABLE ends (digest INT, step INT);
CREATE TABLE plan (
    step INTEGER PRIMARY KEY, unit INT, linkable INT, kind INT, start REAL, depth INT, agent TEXT, name TEXT
);
CREATE TABLE sessions (name TEXT PRIMARY KEY, unit INT);
"""


class Spill:
    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._db = sqlite3.connect("")  # A temporary file, which no other process can open.
        self._db.executescript(_SCHEMA)
        self._last = 0
        self._longest: dict[str, tuple[int, bool]] = {}
        self.gaps: set[int] = set()
        """The numbers of the messages on their own after which a record could not be read."""

    def close(self) -> None:
        self._db.close()

    def add(self, step: Step | Half) -> None:
        if isinstance(step, Step):
            self._add(step)
            return
        kind = step.group if step.group in (MESSAGE, halves.EVENT) else "batch"
        # Without a session's id, only their order tells the messages of conversations apart.
        time = step.step.facts.time if kind == MESSAGE and step.step.facts.session else None
        row = (kind, step.step.trace, step.step.span, time, pickle.dumps(step))
        self._db.execute("INSERT INTO halves VALUES (NULL, ?, ?, ?, ?, ?)", row)

    def _add(self, step: Step) -> None:
        if step.longest:
            self._longest[step.place.file] = max(step.longest, self._longest.get(step.place.file, (0, False)))
        if step.kind != Kind.TRANSCRIPT:
            step.prompt = tidied(step.prompt)
        step.marks = [mark(message) for message in step.prompt + step.reply]
        if not self._is_new(step):
            return
        self._last += 1
        own = step.reply_id or (step.reply and ids(step.reply[-1]))
        twin = hash((own, step.marks[-1])) if own and step.reply else None
        name = step.tool[0].name if step.tool else step.name
        depth = (
            sum(message.role == "assistant" for message in step.prompt) if step.kind != Kind.TRANSCRIPT else 0
        )
        row = (
            *(self._last, step.span, step.parent, step.kind.value, name, step.facts.session, step.start),
            *(step.end, bool(step.reply), twin, step.trace, step.place.file, depth),
        )
        self._db.execute("INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        body = (self._last, array("q", origins(step)).tobytes(), pickle.dumps(step))
        self._db.execute("INSERT INTO bodies VALUES (?, ?, ?)", body)
        if step.reply:
            self._db.executemany("INSERT INTO ends VALUES (?, ?)", [(end, self._last) for end in ends(step)])

    def _is_new(self, step: Step) -> bool:
        """Also gives a step that is not a span a trace of its own."""
        spanned = bool(step.trace and step.span)
        if not spanned:
            step.trace, step.span = step.trace or f" {self._last}", f" {self._last}"
            if not step.reply_id:
                return True
            step.trace, step.span = f" {hash((step.reply_id, step.start, *step.marks))} ", ""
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
        yield from self._join_halves()
        self._plan()
        self._link()
        # Without times, a longer history is a later call.
        rows = self._db.execute(
            "SELECT unit, step, kind, agent, name FROM plan ORDER BY unit, "
            "CASE WHEN unit IN (SELECT unit FROM plan WHERE start IS NULL AND kind >= ?) THEN 0 "
            "ELSE start END, kind = ? AND start IS NOT NULL, depth, step",
            (Kind.MODEL.value, Kind.TOOL.value),
        )
        for _, group in groupby(rows, itemgetter(0)):
            stitcher = Stitcher(self._counts)
            for _, id_, kind, agent, name in group:
                step = self._load(id_)
                step.kind, step.tool = Kind(kind), step.tool if kind == Kind.TOOL else None
                if kind == Kind.MODEL and not step.reply:
                    spanned = not step.trace.startswith(" ")
                    self._counts[FAILED if step.failed else NO_CONTENT if spanned else NO_REPLY] += 1
                if step.longest:
                    size, is_limit = self._longest[step.place.file]
                    cuts.mark(step, size if is_limit else None)
                stitcher.add(step, (agent, name))
            if episode := stitcher.episode():
                yield episode

    def _load(self, id_: int) -> Any:
        return pickle.loads(self._db.execute("SELECT body FROM bodies WHERE id = ?", (id_,)).fetchone()[0])

    def _join_halves(self) -> Iterator[Episode]:
        rows = self._db.execute(
            "SELECT kind, trace, span, body FROM halves ORDER BY kind, trace, span, "
            "CASE WHEN span IN (SELECT span FROM halves WHERE time IS NULL) THEN 0 ELSE time END, id"
        )
        for (kind, trace, span), group in groupby(rows, itemgetter(0, 1, 2)):
            found = (pickle.loads(row[3]) for row in group)
            if kind == halves.EVENT:
                query = "SELECT id FROM steps WHERE trace = ? AND span = ?"
                old = self._db.execute(query, (trace, span)).fetchone()
                if old:
                    self._db.execute("DELETE FROM steps WHERE id = ?", old)
                self._add(halves.with_events(list(found), old and self._load(old[0])))
            elif kind == MESSAGE:
                for episode in halves.conversations(found, self.gaps):
                    self._counts[NO_REPLY] += episode is None
                    yield from filter(None, [episode])
            else:
                for step in halves.batched(list(found)):
                    self._add(step)

    def _plan(self) -> None:
        """Give each step its unit: its session, or else its trace, known by the id of a step in it."""
        rows = self._db.execute(
            "SELECT trace, depth, id, span, parent, kind, name, session, start, end, replied, twin "
            "FROM steps ORDER BY trace"
        )
        for _, group in groupby(rows, itemgetter(0)):
            trace = sorted(group, key=lambda row: (row[8] or 0, row[2]))
            units = {"": min(row[2] for row in trace)}
            plan = []
            for row, (node, kind, session, agent) in zip(
                trace, placed([Node(*row[2:]) for row in trace]), strict=True
            ):
                if session not in units:
                    self._db.execute("INSERT OR IGNORE INTO sessions VALUES (?, ?)", (session, node.id))
                    query = "SELECT unit FROM sessions WHERE name = ?"
                    units[session] = self._db.execute(query, (session,)).fetchone()[0]
                who = (str(agent.id), agent.name) if agent else ("", "")
                plan.append((node.id, units[session], not session, int(kind), node.start, row[1], *who))
            self._db.executemany("INSERT INTO plan VALUES (?, ?, ?, ?, ?, ?, ?, ?)", plan)

    def _link(self) -> None:
        groups = Groups(self._db, self._last)
        rows = self._db.execute(
            "SELECT step, unit, start FROM plan WHERE linkable AND kind = ? ORDER BY start, depth, step",
            (Kind.MODEL.value,),
        )
        for id_, unit, start in rows:
            (blob,) = self._db.execute("SELECT origins FROM bodies WHERE id = ?", (id_,)).fetchone()
            groups.link(id_, unit, start, array("q", blob))
        self._db.create_function("root", 1, groups.root)
        self._db.execute("UPDATE plan SET unit = root(unit)")
