"""How much of the traffic the remedies reached."""

import json
import sqlite3
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from knowdo.guard.coverage import OTHER_ROUTE, unguarded
from knowdo.guard.state import counters
from knowdo.guard.status.window import Window


@dataclass(frozen=True)
class Reach:
    guarded: int
    """Requests in which a remedy acted."""
    unguarded: Mapping[str, int]
    """The others outside the hold-out, by reason. Those to other routes are since the state began."""
    ran: frozenset[str]
    """The remedies that ran on any request, in shadow too."""


def reach(db: sqlite3.Connection, window: Window) -> Reach:
    side = window.side("guarded")
    columns = [window.names[name] for name in ("acts", "chooser", "failure", "skipped")]
    reasons = Counter[str | None]()
    for codes, count in Counter(
        zip(*(column.codes[side].tolist() for column in columns), strict=True)
    ).items():
        acts, chooser, failure, skipped = (one.names[code] for one, code in zip(columns, codes, strict=True))
        dids = [did for _, did in json.loads(acts or "[]")]
        reasons[unguarded(dids, bool(chooser), bool(failure), skipped)] += count
    for name, labels, value in counters.stored(db):
        if (name, labels) == ("unguarded", (OTHER_ROUTE,)):
            reasons[OTHER_ROUTE] = int(value)
    ran = frozenset(remedy for acts in columns[0].names for remedy, _ in json.loads(acts or "[]"))
    return Reach(reasons[None], {why: count for why, count in reasons.most_common() if why}, ran)
