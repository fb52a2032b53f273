"""Finding the call that another goes on from, where no id says that they are one conversation."""

import sqlite3
from array import array
from collections.abc import Sequence

from knowdo.scans.logs.messages import together
from knowdo.scans.logs.parts import Message
from knowdo.scans.logs.steps import Kind, Step, chain, ids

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
