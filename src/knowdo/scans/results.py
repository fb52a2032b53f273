"""A stored scan's results: its metrics, its findings ranked by cost, and how much of the log was readable.

They are computed from the stored counters each time, so `report`, `compare` and `check` need no log.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np

from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.runs.store import Store
from knowdo.scans import breakdown
from knowdo.scans.breakdown import Breakdown
from knowdo.scans.choices.analysis import ChoiceAnalysis
from knowdo.scans.choices.policies import PolicyEstimate
from knowdo.scans.metrics import GROUNDING, KINDS, METRICS, WHY_UNCHECKED, Finding, Numbers, Tally, figure_of
from knowdo.scans.reliability import Reliability, reliability
from knowdo.scans.store import (
    RuleRecord,
    ScanRecord,
    count_findings,
    findings_of_kind,
    findings_of_rule,
    judge_usage,
    load,
    task_of,
)
from knowdo.stats.gap import MAX_UNREAD
from knowdo.stats.intervals import SHARE, TAIL, independent_difference, mean_by_unit

EXAMPLES = 5
POLICIES = {"random": "the random policy", "best": "the best option from the first half of the log"}
ESTIMATORS = {"ips": "IPS", "snips": "self-normalised IPS", "dr": "doubly robust"}
_UNREAD_COUNTERS = {
    "scored": ("unscored",),
    "stated": ("cut", "partial"),
    "after_error": ("cut", "partial", "foreign", "unclear"),
    "calls": ("partial", "undecided"),
    "answered": ("partial",),
    **{f"{kind} checked": tuple(f"{kind} {why}" for why in WHY_UNCHECKED) for kind in GROUNDING},
}
"""For each denominator, the counters of unreadable things that might have belonged to it."""


@dataclass(frozen=True)
class OutcomeLink:
    """The mean outcome with a fault, and without it among the cases in which it could have occurred."""

    of_episodes: bool
    """The outcomes are those of episodes. Otherwise they are the rewards of single choices."""
    share: bool
    is_binary: bool
    """They are those of episodes, and each is 0 or 1, so that one minus a mean is a rate of failure."""
    affected: int
    flagged: Estimate
    others: Estimate
    loss: Estimate
    """The difference between the two. Its interval is corrected for the number of kinds that were found."""
    failure_ratio: Estimate
    """How many times as likely failure is with the fault. Its interval is not corrected. It has no value
    unless every outcome is 0 or 1, and both sides have a failure."""


@dataclass(frozen=True)
class FaultCost:
    """One kind of fault: how often it was found, and what it is likely to have cost."""

    kind: str
    findings: int
    link: OutcomeLink | None
    lost: Estimate | None
    """The outcome lost over the whole log, if that is clearly above zero."""


def rank_by_cost(counts: Mapping[str, int], tally: Tally, choices: ChoiceAnalysis | None) -> list[FaultCost]:
    """The kinds with a measured loss, largest first, and then the others by their count times their
    weight.
    """
    costs = []
    for kind in (kind for kind in KINDS if kind in counts):
        link = outcome_link(kind, KINDS[kind].opportunities, tally, TAIL / len(counts))
        losses = [(link.loss, link.affected)] if link else []
        if kind == "better_policy" and choices:
            losses = [(policy.gain, policy.decisions) for policy in choices.policies.values()]
        shown = [scaled(loss, count) for loss, count in losses if loss.above(0)]
        costs.append(
            FaultCost(kind, counts[kind], link, max(shown, key=lambda loss: loss.low or 0, default=None))
        )
    return sorted(
        costs,
        key=lambda cost: (
            -(cost.lost.value or 0) if cost.lost else 0,
            -KINDS[cost.kind].weight * tally.total(cost.kind),
        ),
    )


def scaled(loss: Estimate, count: int) -> Estimate:
    """An estimate for one case, as the total over `count` of them."""
    value, low, high = (count * (part or 0) for part in (loss.value, loss.low, loss.high))
    return Estimate(value, low, high, loss.n)


def outcome_link(kind: str, opportunities: str, tally: Tally, tail: float) -> OutcomeLink | None:
    """Compare the outcomes with and without the counter `kind`, where the counter `opportunities` is set."""
    if opportunities in ("", "watched"):
        return None  # lock-in is detected from the rewards, so it is linked to them by construction
    flagged, possible = tally.counter(kind) > 0, tally.counter(opportunities) > 0
    scored = (flagged & (tally.counter("scored") > 0)).any()
    outcome, known = ("outcome", "scored") if scored else ("reward", "rewarded")
    eligible = possible & (tally.counter(known) > 0)
    if not (eligible & flagged).any():
        return None
    bounds = tally.bounds(outcome)

    def mean(among: Numbers, tail: float = TAIL) -> Estimate:
        return mean_by_unit(tally.units[among], tally.counter(outcome)[among], bounds, tail)

    affected, others = eligible & flagged, eligible & ~flagged
    loss = independent_difference(mean(affected, tail), mean(others, tail))
    whole = affected.sum() == tally.total(known)
    flagged_mean = tally.figure("success" if scored else "reward").estimate if whole else mean(affected)
    sides = flagged_mean, mean(others)
    is_binary = bool(np.isin(tally.counter(outcome), (0, 1)).all())
    times = _quotient(*map(failure_rate, sides)) if is_binary else Estimate()
    return OutcomeLink(
        bool(scored), bounds == SHARE, bool(scored) and is_binary, int(affected.sum()), *sides, loss, times
    )


def failure_rate(success: Estimate) -> Estimate:
    """One minus a rate of success."""
    value, low, high = (
        None if part is None else 1 - part for part in (success.value, success.high, success.low)
    )
    return Estimate(value, low, high, success.n)


def _quotient(above: Estimate, below: Estimate) -> Estimate:
    """One rate over another, with the MOVER interval of the difference of their logarithms."""

    def logged(rate: Estimate) -> Estimate:
        if not (rate.value and rate.low and rate.high):
            return Estimate()
        return Estimate(math.log(rate.value), math.log(rate.low), math.log(rate.high), rate.n)

    found = independent_difference(logged(below), logged(above))
    value, low, high = (
        None if end is None else math.exp(end) for end in (found.value, found.low, found.high)
    )
    return Estimate(value, low, high, found.n)


@dataclass(frozen=True)
class RuleResult:
    """One of the user's rules, with examples of its violations and of its unknown verdicts."""

    record: RuleRecord
    link: OutcomeLink | None
    """It compares the episodes that broke the rule with those in which it applied and was kept."""
    examples: Sequence[Finding]
    unknowns: Sequence[Finding]


@dataclass(frozen=True)
class UnreadPart:
    """A part of the log that could not be read or judged: `count` out of `of`."""

    name: str
    count: float
    of: float
    what: str

    @property
    def share(self) -> float:
        """Its share of the log."""
        return self.count / self.of

    def __str__(self) -> str:
        return f"{figure_of(Estimate(self.share), True).value} of the log's {self.what}."


@dataclass(frozen=True)
class Scan:
    """A finished scan, as it is read back from its folder."""

    name: str
    record: ScanRecord
    tally: Tally
    counts: Mapping[str, int]
    """The number of findings of each kind."""
    examples: Mapping[str, Sequence[Finding]]
    usage: Json
    """The calls and tokens that the judge took."""
    rules: Sequence[RuleResult] = ()
    reliability: Reliability | None = None

    @cached_property
    def metrics(self) -> dict[str, Figure]:
        """Every metric. One that cannot be measured on this log has no value."""
        found = {name: self.tally.figure(name) for name in METRICS}
        for name, title in POLICIES.items():
            policy = self.policies.get(name)
            share = policy.share if policy else True
            for part, estimator in ESTIMATORS.items():
                value = getattr(policy.value, part) if policy and not policy.doubt else Estimate()
                found[f"{name}_{part}"] = figure_of(value, share, f"the mean reward of {title}, {estimator}")
            gain = policy.gain if policy else Estimate()
            found[f"{name}_gain"] = figure_of(gain, share, f"what {title} earns over the logged policy")
        return found

    @property
    def policies(self) -> Mapping[str, PolicyEstimate]:
        """The off-policy estimates, if the log has the propensities for them."""
        return self.record.choices.policies if self.record.choices else {}

    @cached_property
    def costs(self) -> list[FaultCost]:
        """The kinds of fault that were found, the costliest first."""
        return rank_by_cost(self.counts, self.tally, self.record.choices)

    @cached_property
    def drift(self) -> Breakdown | None:
        """The rates over time, if the log has enough timed entries."""
        return breakdown.over_time(self.tally)

    @cached_property
    def groups(self) -> dict[str, Breakdown]:
        """The rates broken down by each grouping column."""
        return {name: breakdown.by_group(self.tally, labels) for name, labels in self.tally.groups.items()}

    @property
    def records(self) -> tuple[float, float]:
        """How many records were read, and about how many could not be."""
        record = self.record
        read = sum(record.formats.values()) if record.records is None else record.records
        return read, record.counts["skipped"] if record.broken is None else record.broken

    @cached_property
    def gaps(self) -> list[UnreadPart]:
        """The parts of the log that could not be read or judged."""
        total, decisions = self.tally.total, self.record.counts["decisions"]
        (read, broken), blank = self.records, self.record.blank
        found = (
            UnreadPart(
                "records",
                broken,
                read + broken,
                "content counts as unread, because records or parts of them were skipped",
            ),
            UnreadPart("blank", blank, decisions + blank, "model calls have no content"),
            UnreadPart("cut", total("cut"), decisions, "decisions were cut off"),
            UnreadPart("partial", total("partial"), decisions, "decisions are recorded only in part"),
            UnreadPart(
                "undecided",
                total("undecided"),
                total("calls"),
                "tool calls repeat an earlier call, but have no logged result to show whether that was "
                "wasteful",
            ),
        )
        return [gap for gap in found if gap.count]

    @property
    def why_unusable(self) -> str:
        """Why no conclusion can be drawn from this scan, or "" if one can."""
        record = self.record
        if record.lost:
            return f"An unknown part of the log is lost: {record.lost}"
        if large := next((gap for gap in self.gaps if gap.share > MAX_UNREAD), None):
            return str(large)
        if (share := 1 - math.prod(1 - gap.share for gap in self.gaps)) > MAX_UNREAD + 1e-9:
            return f"In all, {share:.0%} of the log could not be read or judged."
        return "The judge has not finished." if record.judging and not record.judging.finished else ""

    def unread(self, metric: str) -> float:
        """The share of the metric's denominator that is missing, if everything unreadable belonged to it."""
        total, (read, broken) = self.tally.total, self.records
        denominator = METRICS[metric if metric in METRICS else "reward"].denominator
        known, entries = total(denominator), int(np.count_nonzero(self.tally.counter(denominator)))
        # A lost record may be a whole episode, so it is weighed like an average entry that has this metric.
        each = known / max(entries, 1) * len(self.tally.units) / max(read, 1)
        missing = max(self.record.counts["skipped"], broken * each) + self.record.blank
        missing += sum(map(total, _UNREAD_COUNTERS.get(denominator, ())))
        if metric == "judged_said_did" and self.record.judging:
            missing = self.record.judging.grades.get("unread", 0)
        return missing / max(missing + known, 1)

    def undecided(self, metric: str) -> float:
        """How much higher `violations` would be if every call that the rules could not decide broke one."""
        if metric != "violations" or not self.tally.has(metric):
            return 0.0
        count, total = self.tally.counter, self.tally.total
        doubtful = count("ruled" if any(rule.record.is_misnamed for rule in self.rules) else "rules_unknown")
        return np.count_nonzero((doubtful > 0) & (count("violated") == 0)) / total("ruled")


def read(store: Store, folder: Path) -> Scan:
    """Load the scan that a run's store holds."""
    stored, tally = load(store, folder)
    counts = {kind: count for kind, count in count_findings(store).items() if kind in KINDS}
    examples = {kind: _examples(findings_of_kind(store, kind)) for kind in counts}
    rules = _rule_results(store, stored.rules.rules if stored.rules else (), tally)
    failures = reliability(tally, partial(task_of, store))
    return Scan(str(folder), stored, tally, counts, examples, judge_usage(store), rules, failures)


def _rule_results(store: Store, rules: Sequence[RuleRecord], tally: Tally) -> list[RuleResult]:
    tail = TAIL / max(sum(bool(rule.violations) for rule in rules), 1)
    return [
        RuleResult(
            rule,
            outcome_link(f"violated {at}", f"decided {at}", tally, tail),
            _examples(findings_of_rule(store, rule.id)),
            _examples(findings_of_rule(store, rule.id, unknown=True)) if rule.unknown else (),
        )
        for at, rule in enumerate(rules)
    ]


def _examples(findings: Iterable[Finding]) -> list[Finding]:
    """A few examples, preferring those whose quotes differ."""
    first: dict[str, Finding] = {}
    others = []
    for found in islice(findings, 1000):
        if first.setdefault(found.quote, found) is not found:
            others.append(found)
    return [*first.values(), *others][:EXAMPLES]
