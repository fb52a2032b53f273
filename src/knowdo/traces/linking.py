"""Finding the calls to a model that continue each other, where no id says that they are one conversation."""

import sqlite3
from array import array
from collections.abc import Sequence

from knowdo.traces.steps import Step, StepKind, call_ids, prefix_hashes

_NEVER = 1e12


def _reply_hashes(step: Step, prefixes: list[int], index: int) -> list[int]:
    """Three hashes of a reply with its history: exact, loose, and for a history that has lost its start."""
    messages = (step.prompt + step.reply)[: index + 1]
    exact = [(message.text, call_ids(message)) if message.calls else message.text for message in messages]
    near = hash((step.hashes[index], call_ids(messages[index]) or step.hashes[max(index - 1, 0)]))
    return [hash((prefixes[index + 1], step.facts.models, *exact)), prefixes[index + 1], near]


def end_hashes(step: Step) -> set[int]:
    """The hashes by which later calls can refer to this one."""
    messages = step.prompt + step.reply
    prefixes = prefix_hashes(messages, step.hashes)
    if not step.reply:
        return {hash((prefixes[-1], "asked"))} if step.prompt and not step.failed else set()
    found = {*_reply_hashes(step, prefixes, len(messages) - 1), hash((prefixes[-2], "asked"))}
    return found | {hash(step.reply_id)} if step.reply_id else found


def origin_hashes(step: Step) -> list[int]:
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


class Linker:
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
