"""The decision log: a row for each request, the feedback on it, and the expiry of old rows."""

import hashlib
import json
import secrets
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from operator import attrgetter
from types import NoneType
from typing import Any, Literal

from knowdo.core.conversation import ToolSpec
from knowdo.core.types import Json
from knowdo.data.guard_db import LONGEST_TEXT
from knowdo.guard.exchange import GuardError
from knowdo.guard.metrics import BUCKETS, Count, add_counts, unguarded_reason
from knowdo.guard.privacy import context_name, episode_name
from knowdo.guard.settings import GuardSettings
from knowdo.guard.state import late_ids
from knowdo.guard.state.memory import EXPIRED_KEY, learn_reward, load, save
from knowdo.guard.state.store import STORE_ERRORS, Connection, Store

_BATCH = 200
_MOST_WAITING = 10_000
_LATE_SECONDS = 3600.0
"""Seconds for which a row that was not stored may yet come from another worker."""
_TEXTS = ("asked", "reply", "said")
_COLUMNS = (
    *("protocol", "model", "traffic", "kind", "episode", "stack", "holdout", "id", "time"),
    *("choice", "context", "options", "after_call", "status", "outcome", "proposed", "sent", "would"),
    *("tools_called", "proposed_calls", "final_calls", "chooser", "changed", "propensity"),
    *("task_class", "confidence", "acts", "failure", "skipped", "calls", "input_tokens", "output_tokens"),
    *("added_calls", "added_input_tokens", "added_output_tokens", "seconds", "asked", "reply", "said"),
    "rule_checks",
)
"""The stored format: the columns that a guard writes, each from the `DecisionRow` field of its name."""
_FIELDS, _PLAIN = attrgetter(*_COLUMNS), frozenset((NoneType, bool, int, float))
_WRITTEN = (*_COLUMNS, "toolset", "counted")
_INSERT = f"INSERT INTO decisions ({', '.join(_WRITTEN)}) VALUES ({', '.join('?' * len(_WRITTEN))})"
_UPDATE = f"UPDATE decisions SET {', '.join(f'{name} = ?' for name in _WRITTEN)} WHERE n = ?"
_STORED = "SELECT n, sent, reward, counted FROM decisions WHERE id IN (?, ?)"
_RESTORE = f"INSERT INTO decisions (id, time, {', '.join(late_ids.CARRIED)}) VALUES (?, ?, ?, ?, ?, ?, ?)"
_FEEDBACK = "SELECT kind, reward, needs_tool, traffic, choice, context, sent FROM decisions WHERE id = ?"


Traffic = Literal["guarded", "holdout", "shadow"]


def _new_id() -> str:
    """An id that sorts by time, which keeps the index compact, and that cannot be guessed."""
    return f"dec_{time.time_ns() // 1_000_000:011x}{secrets.token_hex(8)}"


@dataclass
class DecisionRow:
    """One row of the log, filled in as a request goes through.

    In shadow, what a remedy did is what it would have done.
    """

    protocol: str
    model: str
    traffic: Traffic
    kind: Literal["choice", "tools", "question", "other"]
    episode: str | None = None
    stack: str = ""
    """The remedies with their settings."""
    holdout: float = 0.0
    """The share of traffic that was being held out."""
    id: str = field(default_factory=_new_id)
    time: float = field(default_factory=time.time)
    choice: str | None = None
    """Names the governed choice, so that rewards for another never mix with its own."""
    context: str | None = None
    options: tuple[str, ...] = ()
    after_call: bool = False
    """The last message is a tool's result."""
    status: int | None = None
    outcome: str | None = None
    """The outcome of the agent's reply as in an audit, or `cancelled`. None while the reply is arriving."""
    proposed: str | None = None
    sent: str | None = None
    """The option that the client got. None if the reply made no choice."""
    would: str | None = None
    """In shadow, the option that it would have got."""
    tools_called: tuple[str, ...] = ()
    """The names of the calls in the reply that the client got."""
    proposed_calls: list[Json] | None = None
    """The calls that the agent first proposed. Kept only where a remedy edited the reply, or was able to."""
    final_calls: list[Json] | None = None
    """Those calls as the remedies left them."""
    chooser: str | None = None
    """The remedy that decided in the agent's place."""
    changed: bool = False
    """The request or the reply is not as it came."""
    propensity: float | None = None
    """The chance of `sent`, given the proposal, where remedies draw it."""
    task_class: str | None = None
    confidence: float | None = None
    acts: tuple[Mapping[str, Any], ...] = ()
    """What each remedy did: `remedy`, `did` and any facts."""
    rule_checks: tuple[Mapping[str, Any], ...] = ()
    """Each check of a rule: `rule`, `verdict`, and any `tool`, `failed` and `evidence`."""
    failure: str | None = None
    """The remedy that failed, a colon, and why."""
    skipped: str | None = None
    """Why remedies that fit did nothing."""
    calls: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    """Tokens are counted over all calls, and are None unless each of them reported its usage."""
    added_calls: int = 0
    added_input_tokens: int | None = 0
    added_output_tokens: int | None = 0
    """The `added` fields are the part that went on calls whose reply the client did not get."""
    seconds: float | None = None
    asked: str | None = None
    reply: str | None = None
    said: str | None = None
    """Text that the client got in place of `reply`."""
    tools: tuple[ToolSpec, ...] = ()
    """The tools on offer. They are kept in `toolsets`, once for all the rows that offer them."""

    @property
    def unguarded(self) -> str | None:
        """Why no remedy acted on a guarded request. None if one did, or in hold-out and shadow traffic."""
        if self.traffic != "guarded":
            return None
        dids = [act["did"] for act in self.acts]
        return unguarded_reason(dids, bool(self.chooser), bool(self.failure), self.skipped)


def counts_of(row: DecisionRow) -> Iterator[Count]:
    """What a finished row adds to the counters."""
    traffic, seconds = row.traffic, row.seconds or 0.0
    if why := row.unguarded:
        yield "unguarded", (why,), 1
    yield "decisions", ("unguarded" if why else traffic, row.kind, row.outcome or ""), 1
    yield "seconds", (traffic,), seconds
    yield "seconds_bucket", (traffic, str(bisect_left(BUCKETS, seconds))), 1
    yield "calls", (traffic, "reply"), row.calls - row.added_calls
    yield "calls", (traffic, "added"), row.added_calls
    if row.sent is not None:
        yield "choices", (traffic, row.sent), 1
    if row.chooser:
        yield "overrides", (traffic, row.chooser), 1
    if row.failure:
        yield "remedy_failures", (traffic, row.failure.partition(":")[0]), 1
    for act in row.acts:
        yield "acts", (traffic, act["remedy"], act["did"]), 1
    for (rule, verdict), count in Counter((one["rule"], one["verdict"]) for one in row.rule_checks).items():
        yield "rule_checks", (traffic, rule, verdict), count
    yield from (("rule_failures", (traffic, one["rule"]), 1) for one in row.rule_checks if one.get("failed"))
    if row.input_tokens is None and row.outcome != "error":
        yield "unmetered", (traffic,), 1
    for direction, whole, added in (
        ("input", row.input_tokens, row.added_input_tokens or 0),
        ("output", row.output_tokens, row.added_output_tokens or 0),
    ):
        yield "tokens", (traffic, "reply", direction), 0 if whole is None else whole - added
        yield "tokens", (traffic, "added", direction), added


class DecisionLog:
    """Writes one worker's rows and their feedback. Rows that cannot be written wait in memory."""

    def __init__(self, store: Store, settings: GuardSettings, contexts: Collection[str] = ()) -> None:
        """`contexts` are the scenario's texts."""
        self._store, self._settings, self._contexts = store, settings, contexts
        self._waiting: dict[str, tuple[DecisionRow, Callable[[str], str], bool]] = {}

    @property
    def failing(self) -> bool:
        """Whether the last write failed, or rows are still waiting."""
        return self._store.failing or bool(self._waiting)

    @property
    def waiting(self) -> int:
        """How many rows have yet to be written."""
        return len(self._waiting)

    def context_name(self, label: str) -> str:
        """The name under which a context is stored, and its rewards are learnt."""
        return label if self._settings.keep_text else context_name(label, self._contexts, self._store.salt)

    def write(
        self, row: DecisionRow, redact: Callable[[str], str], last: bool = True, first: bool = False
    ) -> None:
        """Write a row, or update it. If that fails, the row waits for `catch_up`, and the error is raised.

        The `first` write comes before the row's id goes out. The `last` one also updates the counters.
        """
        try:
            self._write(row, redact, last, first)
            self._waiting.pop(row.id, None)
        except STORE_ERRORS:
            if first:
                row.id = self._late_id(row, redact)
            self._shrink(row)
            self._waiting[row.id] = row, redact, last
            if len(self._waiting) > _MOST_WAITING:
                del self._waiting[next(iter(self._waiting))]
            raise

    def _late_id(self, row: DecisionRow, redact: Callable[[str], str]) -> str:
        if self._settings.fail == "open" or row.traffic != "guarded":  # else the client gets no choice
            with suppress(*STORE_ERRORS):
                cells = [self._cell(name, getattr(row, name), redact) for name in late_ids.CARRIED]
                return late_ids.carrying(row.id, cells, self._store.salt)
        return late_ids.plain(row.id)

    def _shrink(self, row: DecisionRow) -> None:
        """Let go of what will not be stored, or each row that waits would keep much of its request."""
        keeps_text = self._settings.keep_text
        row.tools = _shared_tools(json.dumps(row.tools)) if keeps_text else ()
        row.model = row.model[: 2 * LONGEST_TEXT]
        for name in _TEXTS:
            text = getattr(row, name)
            setattr(row, name, text and text[: 2 * LONGEST_TEXT] if keeps_text else None)

    def catch_up(self) -> bool:
        """Write one batch of the rows that wait. Returns True if there are more."""
        for decision_id in list(islice(self._waiting, _BATCH)):
            self._write_waiting(decision_id)
        return bool(self._waiting)

    def _write_waiting(self, decision_id: str) -> None:
        if waiting := self._waiting.get(decision_id):
            self._write(*waiting)
            if self._waiting.get(decision_id) is waiting:
                del self._waiting[decision_id]

    def _write(self, row: DecisionRow, redact: Callable[[str], str], last: bool, first: bool = False) -> None:
        """It is safe to repeat, since a commit may have succeeded though the answer to it was lost."""
        tools = redact(json.dumps(row.tools)) if row.tools and self._settings.keep_text else None
        digest = tools and hashlib.sha256(tools.encode()).hexdigest()[:24]
        first_id = late_ids.first_id(row.id)
        with self._store.writing() as db:
            self._store.lock(first_id)
            stored = None if first else db.execute(_STORED, (row.id, first_id)).fetchone()
            n, sent, reward, counted = stored or (None,) * 4
            cells = {
                name: self._cell(name, value, redact) if type(value) not in _PLAIN else value
                for name, value in zip(_COLUMNS, _FIELDS(row), strict=True)
            }
            values = *cells.values(), digest, bool(counted or last)
            db.execute(*((_UPDATE, (*values, n)) if stored else (_INSERT, values)))
            if tools:
                db.execute(
                    "INSERT INTO toolsets SELECT ?, ?, max(n) FROM decisions WHERE true "
                    "ON CONFLICT DO UPDATE SET last = excluded.last WHERE excluded.last > toolsets.last",
                    (digest, tools),
                )
            if reward is not None and sent is None:  # the reward came before the reply had ended
                self._learn(db, reward, row.traffic, cells["choice"], cells["context"], cells["sent"])
            if last and not counted:
                add_counts(db, counts_of(row))

    def feedback(self, decision_id: str, reward: float | None, needs_tool: bool | None) -> None:
        """Store a reward, a correction or both. Either all of it is committed, or none."""
        self._write_waiting(decision_id)
        with self._store.writing() as db:
            self._store.lock(late_ids.first_id(decision_id))
            row = db.execute(_FEEDBACK, (decision_id,)).fetchone() or self._restore(db, decision_id)
            kind, rewarded, corrected, traffic, *played = row
            for what, new, old in (("reward", reward, rewarded), ("correction", needs_tool, corrected)):
                if new is not None and old is not None:
                    again = f"That decision already has a {what}, which stands."
                    raise GuardError(409, "already_recorded", again, (("x-should-retry", "false"),))
            counts: list[Count] = []
            if needs_tool is not None:
                if kind != "tools":
                    why = "needs_tool is for a request that offered tools, other than the governed choice."
                    raise GuardError(400, "invalid_feedback", why)
                db.execute("UPDATE decisions SET needs_tool = ? WHERE id = ?", (needs_tool, decision_id))
                counts += [("corrections", (), 1)]
            if reward is not None:
                db.execute("UPDATE decisions SET reward = ? WHERE id = ?", (reward, decision_id))
                counts += [("rewards", (traffic,), 1), ("reward_sum", (traffic,), reward)]
                self._learn(db, reward, traffic, *played)
            add_counts(db, counts)

    def prune(self) -> bool:
        """Delete one batch of expired rows, so that no request waits long. Returns True if it was full."""
        cutoff = time.time() - self._settings.keep_days * 86_400
        oldest = "SELECT n, time FROM decisions ORDER BY n LIMIT ?"
        surplus = (
            "SELECT n, time FROM decisions WHERE n <= (SELECT max(n) FROM decisions) - ? "
            "AND needs_tool IS NULL ORDER BY n LIMIT ?"
        )
        with self._store.writing() as db:
            self._store.lock("expiry")
            gone = {n: at for n, at in db.execute(oldest, (_BATCH,)).fetchall() if at < cutoff}
            gone.update(db.execute(surplus, (self._settings.keep_rows, _BATCH)))
            db.executemany("DELETE FROM decisions WHERE n = ?", [(n,) for n in gone])
            if gone:
                save(db, EXPIRED_KEY, max(load(db, EXPIRED_KEY) or 0, *gone.values()))
                db.execute("DELETE FROM toolsets WHERE last < (SELECT coalesce(min(n), 1e18) FROM decisions)")
        return len(gone) >= _BATCH

    def _restore(self, db: Connection, decision_id: str) -> Any:
        """Make a row from a late id, for `_FEEDBACK`. The worker that holds the rest may complete it."""
        late = late_ids.parse(decision_id)
        # A row that has expired may have had its reward already.
        if not late or late.time <= (load(db, EXPIRED_KEY) or 0):
            raise _unknown()
        if not (cells := late.cells(self._store.salt)):
            raise _not_yet_logged() if self.failing or time.time() - late.time < _LATE_SECONDS else _unknown()
        if db.execute(_FEEDBACK, (late.first,)).fetchone():  # only the answer to its commit was lost
            db.execute("UPDATE decisions SET id = ? WHERE id = ?", (decision_id, late.first))
        else:
            db.execute(_RESTORE, (decision_id, late.time, *cells))
        return db.execute(_FEEDBACK, (decision_id,)).fetchone()

    def _learn(
        self, db: Connection, reward: float, traffic: str, choice: str, context: str | None, sent: str | None
    ) -> None:
        """Learn from a row's reward. The hold-out is left out, so that it gives the guarded side no help."""
        if sent is not None and traffic != "holdout":
            self._store.lock("rewards")
            learn_reward(db, choice, context or "", sent, reward, self._settings.keep_rewards)

    def _cell(self, name: str, value: Any, redact: Callable[[str], str]) -> Any:
        if isinstance(value, list):
            return redact(json.dumps(value))
        if isinstance(value, tuple):
            return redact(json.dumps(value)) if value else None
        if not isinstance(value, str):
            return value
        if name == "confidence" or (name in _TEXTS and not self._settings.keep_text):  # a plugin's "high"
            return None
        if name == "context":
            value = self.context_name(value)
        if name == "episode" and not self._settings.keep_text:
            value = episode_name(value, self._store.salt)
        if name in (*_TEXTS, "model", "episode", "failure"):
            value = redact(value[: 2 * LONGEST_TEXT])[:LONGEST_TEXT]
        return value if value.isascii() else value.encode(errors="replace").decode()


@lru_cache(64)
def _shared_tools(text: str) -> tuple[ToolSpec, ...]:
    return tuple(json.loads(text))


def _unknown() -> GuardError:
    return GuardError(404, "unknown_decision", "No decision has that id, or it is past keeping.")


def _not_yet_logged() -> GuardError:
    why = (
        "The feedback was not stored, since only the worker that made that decision knows of it yet. "
        "Send it again. If that worker has died, the answer becomes 404 an hour after the decision."
    )
    return GuardError(503, "trail_failed", why, (("retry-after", "5"),))


def not_stored() -> GuardError:
    """The error for feedback that could not be stored, and must be sent again."""
    return GuardError(
        503, "trail_failed", "The feedback was not stored. Send it again.", (("retry-after", "1"),)
    )
