"""The guard's counters as Prometheus text."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from knowdo.guard.state import store
from knowdo.guard.state import store as counters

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
    "calls": "Calls to models: the one whose reply the client got, and those that remedies added.",
    "tokens": "Tokens, where usage was reported.",
    "unmetered": "Requests whose usage was not reported, and is missing from the tokens.",
    "rewards": "Rewards received.",
    "corrections": "Corrections received on whether a tool was needed.",
    "refusals": "Errors that the guard itself answered with.",
    "trail_failures": "Failures to write the audit trail.",
}
_NOT_COUNTERS = ("seconds", "seconds_bucket", "reward_sum")

Totals = Mapping[str, Mapping[tuple[str, ...], float]]


def exposition(path: Path, in_flight: int) -> bytes:
    """Every worker gives the same totals, apart from `in_flight`."""
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.registry import Collector

    totals: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
    with store.reading(path) as db:
        for name, labels, value in counters.stored(db):
            totals[name][labels] = value

    class Stored(Collector):
        def collect(self) -> list["Metric"]:
            return [*_counters(totals), _seconds(totals), *_gauges(totals, in_flight)]

    registry = CollectorRegistry()
    registry.register(Stored())
    return generate_latest(registry)


def _counters(totals: Totals) -> Iterator["Metric"]:
    from prometheus_client.core import CounterMetricFamily

    for name, names in counters.LABELS.items():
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
    edges, counts = [*map(str, counters.BUCKETS), "+Inf"], totals["seconds_bucket"]
    for traffic in dict.fromkeys(traffic for traffic, _ in counts):
        within = accumulate(counts.get((traffic, str(at)), 0.0) for at in range(len(edges)))
        buckets = list(zip(edges, within, strict=True))
        family.add_metric((traffic,), buckets, totals["seconds"].get((traffic,), 0.0))
    return family


def _gauges(totals: Totals, in_flight: int) -> Iterator["Metric"]:
    from prometheus_client.core import GaugeMetricFamily

    about = "The sum of the rewards received. It falls with a negative one."
    family = GaugeMetricFamily("knowdo_reward_sum", about, labels=("traffic",))
    for labels in totals["rewards"]:  # a sum to which only zeros were added is not stored
        family.add_metric(labels, totals["reward_sum"].get(labels, 0.0))
    yield family
    yield GaugeMetricFamily("knowdo_in_flight", "Requests that this worker is serving now.", in_flight)
