"""A stored scan's results, worked out afresh from its tally."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from knowdo.core.calls import Json
from knowdo.core.results import Estimate, Figure
from knowdo.probes.verdicts import MOST_UNREAD
from knowdo.runs.store import Store
from knowdo.scans import breakdown, costs, ledger
from knowdo.scans.breakdown import Breakdown
from knowdo.scans.choices.policies import Policy
from knowdo.scans.findings import Finding
from knowdo.scans.ledger import Ledger
from knowdo.scans.metrics import KINDS, METRICS
from knowdo.scans.tally import Tally, figure_of

EXAMPLES = 5
POLICIES = {"random": "the random policy", "best": "the best option of the earlier half"}
ESTIMATORS = {"ips": "IPS", "snips": "self-normalised IPS", "dr": "doubly robust"}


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
    def costs(self) -> list[costs.Cost]:
        return costs.ranked(self.counts, self.tally, self.ledger.study)

    @cached_property
    def drift(self) -> Breakdown | None:
        return breakdown.over_time(self.tally)

    @cached_property
    def groups(self) -> dict[str, Breakdown]:
        return {name: breakdown.by_group(self.tally, labels) for name, labels in self.tally.groups.items()}

    @property
    def unfit(self) -> str:
        """Why no conclusion can rest on this scan."""
        ledger, decisions = self.ledger, self.ledger.counts["decisions"]
        if ledger.lost:
            return f"An unknown part of the log is lost: {ledger.lost}"
        for count, read, what in (
            (ledger.counts["skipped"], sum(ledger.formats.values()), "records could not be read"),
            (ledger.blank, decisions, "model calls have no content"),
            (cut := self.tally.total("cut"), decisions - cut, "decisions were cut off"),
        ):
            if count > MOST_UNREAD * (count + read):
                return f"{count / (count + read):.0%} of the log's {what}."
        return "The judge has not finished." if ledger.judging and not ledger.judging.finished else ""

    def unread(self, metric: str) -> float:
        """The share of the metric's denominator that is missing, if each unread record bears on it."""
        missing = self.ledger.counts["skipped"] + self.ledger.blank
        missing += self.tally.total("unscored") if metric == "success" else 0
        if metric == "judged_said_did" and self.ledger.judging:
            missing = self.ledger.judging.grades.get("unread", 0)
        bottom = METRICS[metric if metric in METRICS else "reward"].bottom
        return missing / max(missing + int(np.count_nonzero(self.tally.counter(bottom))), 1)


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
