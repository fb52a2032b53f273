"""Totals over a guard's whole life and all its workers. Retention does not lower them."""

import json
import sqlite3
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from knowdo.guard.state.entry import Entry

Count = tuple[str, tuple[str, ...], float]
"""A name, the values of its labels, and an amount."""

BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0)
LABELS: Mapping[str, tuple[str, ...]] = {
    "decisions": ("traffic", "kind", "outcome"),
    "unguarded": ("reason",),
    "choices": ("traffic", "action"),
    "overrides": ("traffic", "remedy"),
    "acts": ("traffic", "remedy", "did"),
    "remedy_failures": ("traffic", "remedy"),
    "calls": ("traffic", "purpose"),
    "tokens": ("traffic", "purpose", "direction"),
    "unmetered": ("traffic",),
    "seconds": ("traffic",),
    "seconds_bucket": ("traffic", "bucket"),
    "rewards": ("traffic",),
    "reward_sum": ("traffic",),
    "corrections": (),
    "refusals": ("code",),
    "trail_failures": (),
}
"""`bucket` is a position in BUCKETS, or one past its end, and each decision counts in one alone."""


def of_entry(entry: Entry) -> Iterator[Count]:
    traffic, seconds = entry.traffic, entry.seconds or 0.0
    if why := entry.unguarded:
        yield "unguarded", (why,), 1
    yield "decisions", ("unguarded" if why else traffic, entry.kind, entry.outcome or ""), 1
    yield "seconds", (traffic,), seconds
    yield "seconds_bucket", (traffic, str(bisect_left(BUCKETS, seconds))), 1
    yield "calls", (traffic, "reply"), entry.calls - entry.added_calls
    yield "calls", (traffic, "added"), entry.added_calls
    if entry.sent is not None:
        yield "choices", (traffic, entry.sent), 1
    if entry.chooser:
        yield "overrides", (traffic, entry.chooser), 1
    if entry.failure:
        yield "remedy_failures", (traffic, entry.failure.partition(":")[0]), 1
    for act in entry.acts:
        yield "acts", (traffic, act["remedy"], act["did"]), 1
    if entry.input_tokens is None and entry.outcome != "error":
        yield "unmetered", (traffic,), 1
    for direction, whole, added in (
        ("input", entry.input_tokens, entry.added_input_tokens or 0),
        ("output", entry.output_tokens, entry.added_output_tokens or 0),
    ):
        yield "tokens", (traffic, "reply", direction), 0 if whole is None else whole - added
        yield "tokens", (traffic, "added", direction), added


def add(db: sqlite3.Connection, counts: Iterable[Count]) -> None:
    db.executemany(
        "INSERT INTO counters VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = value + excluded.value",
        [(name, _written(labels), amount) for name, labels, amount in counts if amount],
    )


def stored(db: sqlite3.Connection) -> list[Count]:
    rows = db.execute("SELECT name, labels, value FROM counters")
    return [(name, tuple(json.loads(labels)), value) for name, labels, value in rows]


@lru_cache(4096)
def _written(labels: tuple[str, ...]) -> str:
    return json.dumps(labels)
