"""The guard's counters, and their Prometheus text.

They are stored with the state, so they cover all workers and the guard's whole life. Retention does not lower
them.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING

from knowdo.guard.state.store import Connection
from knowdo.remedies.base import AFTER_A_CALL, UNSHUFFLED

if TYPE_CHECKING:
    from prometheus_client.core import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
HELP = {
    "decisions": "Requests that have ended, by the outcome of the agent's reply.",
    "unguarded": "Requests outside the hold-out on which no remedy acted, including those refused for it.",
    "choices": "Options that clients got.",
    "overrides": "Decisions that a remedy made in the agent's place, or in shadow would have made.",
    "acts": "What remedies did, or in shadow would have done.",
    "remedy_failures": "Requests in which a remedy failed.",
    "rule_checks": "Verdicts of rules on proposed calls and replies.",
    "rule_failures": "Checks in which a rule crashed, took too long or got no judgment.",
    "rule_reloads": "Changes of the rules file that were loaded or refused.",
    "calls": "Calls to models: the one whose reply the client got, and those that remedies added.",
    "tokens": "Tokens, where usage was reported.",
    "unmetered": "Requests whose usage was not reported, and is missing from the tokens.",
    "rewards": "Rewards received.",
    "corrections": "Corrections received on whether a tool was needed.",
    "refusals": "Errors that the guard itself answered with.",
    "trail_failures": "Failures to write the decision log.",
    "in_flight": "Requests that this worker is serving now.",
    "bytes_in_flight": "Bytes of requests and replies that this worker holds now.",
    "rules_stale": "1 while the rules file is bad, and the rules that it held before are still in force.",
    "database_up": "0 while this worker cannot write to the database.",
    "waiting_decisions": "Decisions that this worker holds in memory, since it could not write them.",
}
_NOT_COUNTERS = ("seconds", "seconds_bucket", "reward_sum")

Totals = Mapping[str, Mapping[tuple[str, ...], float]]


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
    "rule_checks": ("traffic", "rule", "verdict"),
    "rule_failures": ("traffic", "rule"),
    "rule_reloads": ("result",),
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
"""The labels of each counter. `bucket` is a position in BUCKETS or one past its end, and is not cumulative.
"""


SET_ASIDE, NO_CHOICE = "set aside", "no choice was made"
"""What the decision log says that a remedy `did`, if its decision did not take effect."""
OTHER_ROUTE = "the route is not one that the guard can read"
_IDLE = {
    SET_ASIDE: "a remedy failed",
    NO_CHOICE: "the reply made no choice",
    AFTER_A_CALL: "the turn follows a tool's result",
    UNSHUFFLED: "the options' names are in the conversation, or not in the system prompt",
}


def unguarded_reason(dids: Sequence[str], overridden: bool, failed: bool, skipped: str | None) -> str | None:
    """Why no remedy acted on a request, or None if one did. The reasons are a small fixed set."""
    if failed:
        return _IDLE[SET_ASIDE]
    if overridden or any(did not in _IDLE for did in dids):
        return None
    return skipped or (_IDLE[dids[0]] if dids else "no remedy ran on this kind of request")


def add_counts(db: Connection, counts: Iterable[Count]) -> None:
    """Add to the stored counters, last in a transaction. One order keeps two of those from a deadlock."""
    db.executemany(
        "INSERT INTO counters VALUES (?, ?, ?) "
        "ON CONFLICT DO UPDATE SET value = counters.value + excluded.value",
        sorted((name, _labels_json(labels), amount) for name, labels, amount in counts if amount),
    )


def read_counts(db: Connection) -> list[Count]:
    """All the stored counters."""
    rows = db.execute("SELECT name, labels, sum(value) FROM counters GROUP BY 1, 2 ORDER BY 1, 2")
    return [(name, tuple(json.loads(labels)), value) for name, labels, value in rows]


@lru_cache(4096)
def _labels_json(labels: tuple[str, ...]) -> str:
    return json.dumps(labels)


def exposition(counts: Sequence[Count] | None, gauges: Mapping[str, float]) -> bytes:
    """The body of /metrics: all workers' totals if they could be read, and this worker's own gauges."""
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.core import GaugeMetricFamily
    from prometheus_client.registry import Collector

    totals: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
    for name, labels, value in counts or ():
        totals[name][labels] = value

    own = [GaugeMetricFamily(f"knowdo_{name}", HELP[name], value) for name, value in gauges.items()]

    class Stored(Collector):
        def collect(self) -> list["Metric"]:
            stored = () if counts is None else (*_counters(totals), _seconds(totals), _rewards(totals))
            return [*stored, *own]

    registry = CollectorRegistry()
    registry.register(Stored())
    return generate_latest(registry)


def _counters(totals: Totals) -> Iterator["Metric"]:
    from prometheus_client.core import CounterMetricFamily

    for name, names in LABELS.items():
        if name not in _NOT_COUNTERS:
            family = CounterMetricFamily(f"knowdo_{name}", HELP[name], labels=names)
            # An alert on an increase misses the first event of a series that did not start at zero.
            for labels, value in (totals[name] or ({} if names else {(): 0.0})).items():
                family.add_metric(labels, value)
            yield family


def _seconds(totals: Totals) -> "Metric":
    from prometheus_client.core import HistogramMetricFamily

    about = "Time from a request's arrival to the end of its reply."
    family = HistogramMetricFamily("knowdo_request_seconds", about, labels=("traffic",))
    edges, counts = [*map(str, BUCKETS), "+Inf"], totals["seconds_bucket"]
    for traffic in dict.fromkeys(traffic for traffic, _ in counts):
        within = accumulate(counts.get((traffic, str(at)), 0.0) for at in range(len(edges)))
        buckets = list(zip(edges, within, strict=True))
        family.add_metric((traffic,), buckets, totals["seconds"].get((traffic,), 0.0))
    return family


def _rewards(totals: Totals) -> "Metric":
    from prometheus_client.core import GaugeMetricFamily

    about = "The sum of the rewards received. It falls with a negative one."
    family = GaugeMetricFamily("knowdo_reward_sum", about, labels=("traffic",))
    for labels in totals["rewards"]:  # a sum to which only zeros were added is not stored
        family.add_metric(labels, totals["reward_sum"].get(labels, 0.0))
    return family
