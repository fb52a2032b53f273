"""What remedies remember between requests: the rewards so far, and their own state.

Rewards are totals in the table `rewards`. The table `state` holds JSON under these keys, which are the stored
format: `recent/[choice, context, option]` is `[count, mean, scatter]` of the latest rewards, `last/CHOICE` is
`[option, reward]`, `played/TRAFFIC/CHOICE/OPTION` is a time, `TRAFFIC/REMEDY/SETTINGS` is a remedy's own
state, `guarded/rules` holds the calls that await confirmation, `rules` describes the rules in force, and
`expired` is the time of the latest decision that was deleted.
"""

import json
import math
import time
from collections.abc import Iterator, MutableMapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from knowdo.core.agent import Choice
from knowdo.core.history import History, RunningStats
from knowdo.data.scenario import MAX_CONTEXTS
from knowdo.guard.state.store import STORE_ERRORS, Connection, Store

RULES_KEY, EXPIRED_KEY = "rules", "expired"
_RECENT, _FEWEST = 20, 8
_ERRORS = 3.0
"""By how many standard errors an option's latest rewards must differ from all of them to count as a shift."""
_SET = "INSERT INTO state VALUES (?, ?) ON CONFLICT DO UPDATE SET value = excluded.value"
# `place` keeps the order of first rewards, in which an audit lists the options too.
_LEARN = (
    "INSERT INTO rewards VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, (SELECT count(*) FROM rewards)) "
    'ON CONFLICT DO UPDATE SET (count, total, mean, scatter, "binary") = (?4, ?5, ?6, ?7, ?8)'
)
_WEIGHT = "SELECT coalesce(sum(count), 0) FROM rewards WHERE (choice, context) = (?, ?)"
_FADE = (
    "UPDATE rewards SET count = count * ?1, total = total * ?1, scatter = scatter * ?1 "
    "WHERE (choice, context) = (?2, ?3)"
)
# An option whose rewards have faded away counts as untried again, so that its recovery can be found.
_FORGET = "DELETE FROM rewards WHERE (choice, context) = (?, ?) AND count <= 0.5"


def add_reward(
    overall: RunningStats, recent: RunningStats, reward: float
) -> tuple[RunningStats, RunningStats]:
    """Add a reward to an option's overall and recent statistics. Once the two disagree, only the recent
    count.
    """
    one = RunningStats(1, reward)
    if recent.count >= _RECENT:
        recent = RunningStats(_RECENT - 1, recent.mean, recent.scatter * (_RECENT - 1) / recent.count)
    overall, recent = overall.joined(one), recent.joined(one)
    return recent if _has_shifted(overall, recent) else overall, recent


def _has_shifted(overall: RunningStats, recent: RunningStats) -> bool:
    """The test takes the larger variance, so that a few rare rewards close together are not a shift."""
    if recent.count < _FEWEST or overall.count < 2 * _RECENT:
        return False
    variance = max(overall.scatter / overall.count, recent.scatter / recent.count)
    far = abs(recent.mean - overall.mean) > _ERRORS * math.sqrt(variance / recent.count)
    return far and not math.isclose(recent.mean, overall.mean)


def load(db: Connection, key: str) -> Any:
    """The JSON value under a key of the table `state`, or None."""
    row = db.execute("SELECT value FROM state WHERE key = ?", (key,)).fetchone()
    return json.loads(row[0]) if row else None


def save(db: Connection, key: str, value: Any) -> None:
    """Store a JSON value under a key of the table `state`."""
    db.execute(_SET, (key, json.dumps(value)))


def learn_reward(
    db: Connection, choice: str, context: str, action: str, reward: float, most: float = math.inf
) -> None:
    """Add a reward to the totals. Only totals are kept, so a decision does not slow down as rewards come.

    A context's rewards together weigh at most `most`. From then on, each new one fades all the others.
    """
    known = [
        name for (name,) in db.execute("SELECT DISTINCT context FROM rewards WHERE choice = ?", (choice,))
    ]
    key = choice, _pooled_context(context, known), action
    if (weight := db.execute(_WEIGHT, key[:2]).fetchone()[0]) > most - 1:
        db.execute(_FADE, ((most - 1) / weight, *key[:2]))
        db.execute(_FORGET, key[:2])
    row = db.execute(
        'SELECT count, total, mean, scatter, "binary" FROM rewards '
        "WHERE (choice, context, action) = (?, ?, ?)",
        key,
    ).fetchone()
    count, total, mean, scatter, binary = row or (0, 0.0, 0.0, 0.0, True)
    latest = f"recent/{json.dumps(key)}"
    recent_count, recent_mean, recent_scatter = load(db, latest) or (0, 0.0, 0.0)
    recent = RunningStats(recent_count, recent_mean, recent_scatter)
    spread, recent = add_reward(RunningStats(count, mean, scatter), recent, reward)
    total = recent.mean * recent.count if spread is recent else total + reward
    db.execute(_LEARN, (*key, spread.count, total, spread.mean, spread.scatter, binary and reward in (0, 1)))
    save(db, latest, [recent.count, recent.mean, recent.scatter])
    save(db, f"last/{choice}", (action, reward))


def _pooled_context(context: str, known: list[str]) -> str:
    """Contexts beyond the limit are pooled with the requests that have none."""
    return context if context in known or len(known) - ("" in known) < MAX_CONTEXTS else ""


class Rewards(NamedTuple):
    """All that is learned about one choice, as it is stored."""

    rows: list[Any]
    last: Any


def read_rewards(db: Connection, name: str) -> Rewards:
    """Read what is learned about a choice."""
    rows = db.execute(
        'SELECT context, action, count, total, mean, scatter, "binary" FROM rewards '
        "WHERE choice = ? ORDER BY place",
        (name,),
    ).fetchall()
    return Rewards(rows, load(db, f"last/{name}"))


def with_history(rewards: Rewards, choice: Choice, context: str, contextual: bool) -> Choice:
    """The choice with the history that an audit would give it: one feature for each context, if any."""
    rows, last = rewards
    contexts = list(dict.fromkeys(row[0] for row in rows))
    context = _pooled_context(context, contexts)
    column = {known: at for at, known in enumerate(dict.fromkeys([*contexts, context]), 1)}
    contextual = contextual or any(column)
    counts: dict[str, int] = {}
    totals: dict[str, float] = {}
    moments, spread, binary, size = {}, RunningStats(), True, len(column) + 2
    for where, action, weight, total, mean, scatter, whole in (
        row for row in rows if row[1] in choice.options
    ):
        count = round(weight)  # a history counts whole steps
        total, scatter = total * (count / weight), scatter * (count / weight)
        counts[action], totals[action] = counts.get(action, 0) + count, totals.get(action, 0.0) + total
        spread, binary = spread.joined(RunningStats(count, mean, scatter)), binary and bool(whole)
        if contextual:
            if action not in moments:
                moments[action] = np.zeros((size, size))
            square, at = moments[action], column[where]
            square[0, at] = square[at, 0] = square[at, at] = count
            square[at, -1] = square[-1, at] = total
            square[-1, -1] += scatter + total * mean
    for action, square in moments.items():
        square[0, 0], square[0, -1], square[-1, 0] = counts[action], totals[action], totals[action]
    steps = ((last[0], last[1]),) if last and last[0] in counts else ()
    features = tuple(float(known == context) for known in column) if contextual else ()
    return replace(choice, history=History(steps, counts, totals, binary, moments, spread), features=features)


def awaited_options(db: Connection, choice: Choice, name: str, patience: float) -> tuple[str, ...]:
    """The options with no reward yet that were played lately."""
    since = time.time() - patience
    return tuple(o for o in choice.untried if (load(db, f"played/{name}/{o}") or 0) > since)


def mark_played(db: Connection, name: str, option: str, played: bool = True) -> None:
    """Note that an option has just been played, or take that note back."""
    save(db, f"played/{name}/{option}", time.time() if played else 0)


class RemedyState(MutableMapping[str, Any]):
    """One remedy's state in one turn. All that it reads and writes between two waits is one transaction."""

    def __init__(self, store: Store, key: str, local: dict[str, Any] | None = None) -> None:
        """With `local`, a turn that finds the database down keeps its state in that, under the same key."""
        self._store, self._key, self._local = store, key, local
        self._in_use: dict[str, Any] | None = None
        self._change: tuple[dict[str, Any], dict[str, Any]] | None = None

    def _read(self) -> dict[str, Any]:
        if self._in_use is None:
            try:
                return self._read_shared()
            except STORE_ERRORS:
                if self._local is None or self._change:
                    raise
                self._in_use = self._local
        state: dict[str, Any] = self._in_use.get(self._key, {})
        return state

    def _read_shared(self) -> dict[str, Any]:
        self._store.hold()
        if self._key not in (held := self._store.held):
            held[self._key] = load(self._store.db, self._key) or {}
        state: dict[str, Any] = held[self._key]
        return state

    def _write(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        if self._in_use is None:
            save(self._store.db, self._key, after)
        (self._store.held if self._in_use is None else self._in_use)[self._key] = after
        self._change = self._change[0] if self._change else before, after

    def undo(self) -> None:
        """Take back this turn's changes, so that a turn that made no choice uses up no budget."""
        if self._change and self._read() == self._change[1]:
            self._write(*reversed(self._change))

    def commit(self) -> None:
        """Make sure that this turn's changes are stored, or raise."""
        if self._change:
            self._store.commit()

    def __getitem__(self, name: str) -> Any:
        return self._read()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        before = self._read()
        self._write(before, {**before, name: value})

    def __delitem__(self, name: str) -> None:
        after = dict(before := self._read())
        del after[name]
        self._write(before, after)

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())
