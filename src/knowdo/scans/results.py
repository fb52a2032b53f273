"""A stored scan's results, worked out afresh from its counters."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.probes.verdicts import MOST_UNREAD
from knowdo.runs.store import Store
from knowdo.scans import breakdown
from knowdo.scans import store as ledger
from knowdo.scans.breakdown import Breakdown
from knowdo.scans.choices.analysis import ChoiceAnalysis
from knowdo.scans.choices.policies import Policy
from knowdo.scans.metrics import KINDS, METRICS, Finding, Numbers, Tally, figure_of
from knowdo.scans.store import Ledger
from knowdo.stats.intervals import SHARE, TAIL, independent_difference, mean_by_unit


@dataclass(frozen=True)
class Link:
    """The mean outcome with a fault, and without it where it could have occurred."""

    of_episodes: bool
    """Otherwise of choices."""
    share: bool
    affected: int
    flagged: Estimate
    others: Estimate
    loss: Estimate
    """Its interval holds for all the kinds together."""


@dataclass(frozen=True)
class Cost:
    kind: str
    findings: int
    link: Link | None
    lost: Estimate | None
    """The outcome lost over the whole log, where that is shown to be above nought."""


def ranked(counts: Mapping[str, int], tally: Tally, study: ChoiceAnalysis | None) -> list[Cost]:
    """Kinds with a loss that the log shows come first. The rest go by their count times their weight."""
    costs = []
    for kind in (kind for kind in KINDS if kind in counts):
        link = _link(kind, tally, TAIL / len(counts))
        losses = [(link.loss, link.affected)] if link else []
        if kind == "better_policy" and study:
            losses = [(policy.gain, policy.decisions) for policy in study.policies.values()]
        shown = [_times(loss, count) for loss, count in losses if loss.above(0)]
        costs.append(Cost(kind, counts[kind], link, max(shown, key=lambda loss: loss.low or 0, default=None)))
    return sorted(
        costs,
        key=lambda cost: (
            -(cost.lost.value or 0) if cost.lost else 0,
            -KINDS[cost.kind].weight * tally.total(cost.kind),
        ),
    )


def _times(loss: Estimate, count: int) -> Estimate:
    value, low, high = (count * (part or 0) for part in (loss.value, loss.low, loss.high))
    return Estimate(value, low, high, loss.n)


def _link(kind: str, tally: Tally, tail: float) -> Link | None:
    if KINDS[kind].among in ("", "watched"):
        return None  # lock-in is told from the rewards themselves, so it would go with them by construction
    flagged, could = tally.counter(kind) > 0, tally.counter(KINDS[kind].among) > 0
    scored = (flagged & (tally.counter("scored") > 0)).any()
    outcome, known = ("outcome", "scored") if scored else ("reward", "rewarded")
    has = could & (tally.counter(known) > 0)
    if not (has & flagged).any():
        return None
    bounds = tally.bounds(outcome)

    def mean(among: Numbers, tail: float = TAIL) -> Estimate:
        return mean_by_unit(tally.units[among], tally.counter(outcome)[among], bounds, tail)

    own, others = has & flagged, has & ~flagged
    loss = independent_difference(mean(own, tail), mean(others, tail))
    whole = own.sum() == tally.total(known)
    flagged_mean = tally.figure("success" if scored else "reward").estimate if whole else mean(own)
    return Link(bool(scored), bounds == SHARE, int(own.sum()), flagged_mean, mean(others), loss)


EXAMPLES = 5
POLICIES = {"random": "the random policy", "best": "the best option from the first half of the log"}
ESTIMATORS = {"ips": "IPS", "snips": "self-normalised IPS", "dr": "doubly robust"}
_UNREAD = {
    "scored": ("unscored",),
    "stated": ("cut", "partial"),
    "after_error": ("cut", "partial", "foreign"),
    "calls": ("partial", "undecided"),
    "answered": ("partial",),
}
"""For a denominator, the counters of what might have belonged to it."""


@dataclass(frozen=True)
class Gap:
    name: str
    count: float
    of: float
    what: str

    @property
    def share(self) -> float:
        return self.count / self.of

    def __str__(self) -> str:
        return f"{figure_of(Estimate(self.share), True).value} of the log's {self.what}."


@dataclass(frozen=True)
class Scan:
    name: str
    ledger: Ledger
    tally: Tally
    counts: Mapping[str, int]
    """Findings, by kind."""
    examples: Mapping[str, Sequence[Finding]]
    usage: Json

    @cached_property
    def metrics(self) -> dict[str, Figure]:
        """Every one is there, with no value if the log cannot give it."""
        found = {name: self.tally.figure(name) for name in METRICS}
        for name, title in POLICIES.items():
            policy = self.policies.get(name)
            share = policy.share if policy else True
            for part, way in ESTIMATORS.items():
                value = getattr(policy.value, part) if policy and not policy.doubt else Estimate()
                found[f"{name}_{part}"] = figure_of(value, share, f"the mean reward of {title}, {way}")
            gain = policy.gain if policy else Estimate()
            found[f"{name}_gain"] = figure_of(gain, share, f"what {title} earns over the logged policy")
        return found

    @property
    def policies(self) -> Mapping[str, Policy]:
        return self.ledger.study.policies if self.ledger.study else {}

    @cached_property
    def costs(self) -> list[Cost]:
        return ranked(self.counts, self.tally, self.ledger.study)

    @cached_property
    def drift(self) -> Breakdown | None:
        return breakdown.over_time(self.tally)

    @cached_property
    def groups(self) -> dict[str, Breakdown]:
        return {name: breakdown.by_group(self.tally, labels) for name, labels in self.tally.groups.items()}

    @property
    def records(self) -> tuple[int, float]:
        """How many were read, and about how many were not."""
        ledger = self.ledger
        read = sum(ledger.formats.values()) if ledger.records is None else ledger.records
        return read, ledger.counts["skipped"] if ledger.broken is None else ledger.broken

    @cached_property
    def gaps(self) -> list[Gap]:
        """Each sort of thing that could not be read or judged."""
        total, decisions = self.tally.total, self.ledger.counts["decisions"]
        (read, broken), blank = self.records, self.ledger.blank
        found = (
            Gap("records", broken, read + broken, "records could not be read"),
            Gap("blank", blank, decisions + blank, "model calls have no content"),
            Gap("cut", total("cut"), decisions, "decisions were cut off"),
            Gap("partial", total("partial"), decisions, "decisions are recorded only in part"),
            Gap(
                "undecided",
                total("undecided"),
                total("calls"),
                "tool calls repeat an earlier call, but have no logged result to show whether that was "
                "wasteful",
            ),
        )
        return [gap for gap in found if gap.count]

    @property
    def unfit(self) -> str:
        """Why no conclusion can rest on this scan."""
        ledger = self.ledger
        if ledger.lost:
            return f"An unknown part of the log is lost: {ledger.lost}"
        if large := next((gap for gap in self.gaps if gap.share > MOST_UNREAD), None):
            return str(large)
        if (share := 1 - math.prod(1 - gap.share for gap in self.gaps)) > MOST_UNREAD + 1e-9:
            return f"In all, {share:.0%} of the log could not be read or judged."
        return "The judge has not finished." if ledger.judging and not ledger.judging.finished else ""

    def unread(self, metric: str) -> float:
        """The share of the metric's denominator that is missing, if all that was not read bears on it."""
        total, (read, broken) = self.tally.total, self.records
        bottom = METRICS[metric if metric in METRICS else "reward"].bottom
        known, entries = total(bottom), int(np.count_nonzero(self.tally.counter(bottom)))
        # A record may be a whole episode, and count as much as one that bears on the metric does.
        each = known / max(entries, 1) * len(self.tally.units) / max(read, 1)
        missing = max(self.ledger.counts["skipped"], broken * each) + self.ledger.blank
        missing += sum(map(total, _UNREAD.get(bottom, ())))
        if metric == "judged_said_did" and self.ledger.judging:
            missing = self.ledger.judging.grades.get("unread", 0)
        return missing / max(missing + known, 1)


def read(store: Store, folder: Path) -> Scan:
    stored, tally = ledger.load(store, folder)
    counts = {kind: count for kind, count in ledger.counted(store).items() if kind in KINDS}
    examples = {kind: _distinct(ledger.of_kind(store, kind)) for kind in counts}
    return Scan(str(folder), stored, tally, counts, examples, ledger.usage(store))


def _distinct(findings: Iterable[Finding]) -> list[Finding]:
    """The first few whose evidence differs, and then any others."""
    first: dict[str, Finding] = {}
    others = []
    for found in islice(findings, 1000):
        if first.setdefault(found.quote, found) is not found:
            others.append(found)
    return [*first.values(), *others][:EXAMPLES]
