"""What remedies did to one sort of traffic, or in shadow would have done."""

import json
import sqlite3
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from knowdo.core.calls import Json
from knowdo.core.results import Estimate
from knowdo.guard.privacy import is_identifier
from knowdo.guard.status.window import Mask, Window

_EXAMPLES = 5
_EXAMPLE = "SELECT id, time, episode, chooser, proposed, sent, would, acts, asked FROM decisions WHERE n = ?"


@dataclass(frozen=True)
class Example:
    id: str
    time: float
    episode: str | None
    chooser: str
    proposed: str | None
    played: str | None
    acts: Sequence[Json]
    asked: str | None


@dataclass(frozen=True)
class Overrides:
    decisions: int
    """Without requests that failed or have not ended, or turns that only follow up a tool's result."""
    ended: int
    errors: int
    wasted_rewards: int
    """For requests that posed the choice, and whose reply made none."""
    count: int
    rate: Estimate
    changed: Estimate
    by_remedy: Mapping[str, tuple[int, Estimate]]
    acts: Mapping[tuple[str, str], int]
    """By remedy and what it did."""
    moves: Mapping[tuple[str | None, str | None], int]
    """Choices, by what was proposed and what was played."""
    failures: Mapping[str, int]
    skipped: Mapping[str, int]
    withheld: int
    withheld_rate: Estimate
    """Among the requests that offered tools."""
    called_anyway: int
    """Of the withheld; in shadow, those in which the gate would have stopped a call."""
    examples: Sequence[Example]


def overrides(db: sqlite3.Connection, window: Window, traffic: str, quoting: bool) -> Overrides:
    """Unless `quoting`, text that an earlier guard kept is not shown."""
    names, ended = window.names, window.side(traffic) & window.ended
    own, rewarded = ended & window.decided, ~np.isnan(window.numbers["reward"])
    chooser = names["chooser"]
    acts, withheld = _acts(window, own)
    latest = window.numbers["n"][own & chooser.given][::-1][:_EXAMPLES]
    return Overrides(
        decisions=int(own.sum()),
        ended=int(ended.sum()),
        errors=int((ended & (window.numbers["failed"] > 0)).sum()),
        wasted_rewards=int((ended & rewarded & names["kind"].are("choice") & ~names["sent"].given).sum()),
        count=int((own & chooser.given).sum()),
        rate=window.mean(chooser.given, own),
        changed=window.mean(window.numbers["changed"], own),
        by_remedy={name: (n, window.mean(chooser.are(name), own)) for name, n in chooser.counts(own).items()},
        acts=acts,
        moves=_moves(window, own & names["kind"].are("choice")),
        failures=names["failure"].counts(ended),
        skipped=names["skipped"].counts(ended),
        withheld=int(withheld.sum()),
        withheld_rate=window.mean(withheld, own & names["kind"].are("tools")),
        called_anyway=int(np.count_nonzero(window.numbers["tool_calls"][withheld])),
        examples=[_example(db, int(n), traffic, quoting) for n in latest],
    )


def _acts(window: Window, own: Mask) -> tuple[dict[tuple[str, str], int], Mask]:
    """Their counts, and the rows whose tools were withheld."""
    column, counts = window.names["acts"], Counter[tuple[str, str]]()
    withholding = set()
    for text, count in column.counts(own).items():
        for remedy, did in json.loads(text):
            counts[remedy, did] += count
            withholding |= {text} if did == "withheld" else set()
    withheld = np.array([name in withholding for name in column.names])[column.codes]
    return dict(counts.most_common()), own & withheld


def _moves(window: Window, own: Mask) -> dict[tuple[str | None, str | None], int]:
    proposed, played = window.names["proposed"], window.names["played"]
    pairs = Counter(zip(proposed.codes[own].tolist(), played.codes[own].tolist(), strict=True))
    return {(proposed.names[before], played.names[after]): n for (before, after), n in pairs.most_common()}


def _example(db: sqlite3.Connection, n: int, traffic: str, quoting: bool) -> Example:
    name, time, episode, chooser, proposed, sent, would, acts, asked = db.execute(_EXAMPLE, (n,)).fetchone()
    played = would if traffic == "shadow" else sent
    if not quoting:
        asked, episode = None, episode if episode and is_identifier(episode) else None
    return Example(name, time, episode, chooser, proposed, played, json.loads(acts or "[]"), asked)
