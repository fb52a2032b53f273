"""`--until`: a sequential test that stops a probe once a limit is shown to hold or to fail.

Samples are read in their seeded order, whatever order they finished in.
"""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal, Self

from knowdo.core.errors import InputError, one_line, unknown_name
from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.runs.remedy_stats import family_or_index
from knowdo.runs.store import SampleRecord
from knowdo.stats.sequential import lower_bound, shown_above

CheckStatus = Literal["pass", "fail", "inconclusive"]
_REQUIREMENT = re.compile(
    r"([\w-]+)\.((?:[\w.*-]{1,80}\.)?\w+)\s*(<=?|>=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*(%?)"
)


@dataclass(frozen=True)
class Limit:
    """A threshold that a metric must stay under, if it is a `ceiling`, or else above."""

    at: float
    ceiling: bool

    def judge(self, estimate: Estimate) -> CheckStatus:
        """Pass or fail only if the whole interval is on one side of the threshold."""
        return self.given(estimate.below(self.at), estimate.above(self.at))

    def given(self, below: bool, above: bool) -> CheckStatus:
        """The result, given whether the metric is shown to be below or above the threshold."""
        within, beyond = (below, above) if self.ceiling else (above, below)
        return "pass" if within else "fail" if beyond else "inconclusive"


@dataclass(frozen=True)
class Requirement:
    """A rule such as `tools.overcall<=0.1`, split into its parts."""

    text: str
    probe: str
    metric: str
    sign: str
    number: str
    percent: str

    @classmethod
    def read(cls, text: str, flag: str = "--require") -> Self:
        """Parse a rule. `flag` names the option in the error message."""
        found = _REQUIREMENT.fullmatch(text.strip().replace("\u2264", "<=").replace("\u2265", ">="))
        if not found:
            raise InputError(
                f"Cannot read {flag} {one_line(text, 80)!r}. Write PROBE.METRIC<=NUMBER or >=, in quotes, "
                "such as 'tools.overcall<=0.1'."
            )
        return cls(" ".join(text.split()), *found.groups())

    def limit(self, figure: Figure | None) -> Limit:
        """The rule's threshold, after checking that it is written in the units of `figure`."""
        name, at = f"{self.probe}.{self.metric}", float(self.number) / (100 if self.percent else 1)
        if figure and figure.share and abs(at) > 1:
            raise InputError(f"{name} is a share, and {self.number} is not. Write 0.1 or 10%.")
        if figure and self.percent and not figure.share:
            raise InputError(f"{name} is not a share. Write its limit as a plain number.")
        return Limit(at, self.sign.startswith("<"))


MAX_UNTIL_SAMPLES = 1000
"""The most generated samples that `--until` takes, unless the user gives a number."""
_MAX_UNSCORED = 100  # if this many samples give no score for the metric, the run stops
_SHARE = Figure(Estimate())


def share_metrics(probe: str) -> list[str]:
    """The metrics that are a mean of one score from 0 to 1 for each sample."""
    return [name for name, one in PROBES[probe].measures.items() if one.is_proportion and one.groups == 1]


def parse_until(text: str) -> Requirement:
    """Parse and check an `--until` rule, and normalise it so that equal rules have equal text."""
    rule = Requirement.read(text, "--until")
    if rule.probe not in PROBES:
        raise unknown_name("probe", rule.probe, PROBES)
    if rule.metric not in (names := share_metrics(rule.probe)):
        raise InputError(
            f"--until cannot stop on {rule.probe}.{rule.metric}. It takes a share that is scored sample by "
            f"sample: {', '.join(names) or f'{rule.probe} has none'}. Use --samples, and then knowdo check."
        )
    limit = rule.limit(_SHARE)
    if not 0 < limit.at < 1:
        raise InputError(f"No sample can prove {rule.text}. Give --until a limit between 0 and 1.")
    return Requirement.read(f"{rule.probe}.{rule.metric}{'<=' if limit.ceiling else '>='}{limit.at:.12g}")


@dataclass(frozen=True)
class StoppingDecision:
    """What the sequential test concluded about an `--until` rule."""

    rule: str
    status: CheckStatus
    figure: Figure
    """Each end of its interval is a one-sided 95% bound, which holds wherever the run stopped."""
    reason: str = ""
    """Why it is inconclusive, if it is."""

    def summary(self) -> Json:
        """The decision as `summary.json` holds it."""
        return {"rule": self.rule, "status": self.status, **self.figure.summary()}

    @property
    def explanation(self) -> str:
        """The evidence for the decision, in a sentence or two."""
        estimate = f"The estimate is {self.figure}, n = {self.figure.estimate.n}"
        return f"{estimate}, with bounds that allow for stopping early. {self.reason}".strip()


class _Evidence:
    """The scores behind the two bounds. An unread reply counts against each as the worst it could be."""

    def __init__(self) -> None:
        self.hits, self.misses = Counter[float](), Counter[float]()

    def add(self, low: float, high: float) -> None:
        self.hits[low] += 1
        self.misses[1 - high] += 1

    def status(self, limit: Limit) -> CheckStatus:
        return limit.given(shown_above(self.misses, 1 - limit.at), shown_above(self.hits, limit.at))


class SequentialTest:
    """Two anytime-valid tests of a rule, which must agree for a verdict.

    One takes every sample, so it tests the same rate that the run reports. The other takes only the first
    sample of each family, since the rest are no new evidence about other families.
    """

    def __init__(self, rule: Requirement) -> None:
        self._rule, self._limit = rule, rule.limit(_SHARE)
        self._all, self._first_of_family, self._scores = _Evidence(), _Evidence(), list[float]()
        self.families: set[Hashable] = set()
        self.samples = 0

    def add(self, sample: SampleRecord) -> None:
        """Take in the next sample in order."""
        family, self.samples = family_or_index(self.samples, sample), self.samples + 1
        scores = PROBES[self._rule.probe].measures[self._rule.metric].scores(sample.record)
        spans = [one.span or (one.value, one.value) for one in scores]
        if known := [(low, high) for low, high in spans if low is not None and high is not None]:
            span = fmean(low for low, _ in known), fmean(high for _, high in known)
            self._all.add(*span)
            self._scores += [one.value for one in scores if one.value is not None]
            if family not in self.families:
                self.families.add(family)
                self._first_of_family.add(*span)

    @property
    def status(self) -> CheckStatus:
        """The verdict so far."""
        status = self._all.status(self._limit)
        return (
            status
            if status == "inconclusive" or status == self._first_of_family.status(self._limit)
            else "inconclusive"
        )

    def is_over(self, families: int) -> bool:
        """Whether there is a verdict, or no prospect of one. `families` is how many there are in all."""
        exhausted = (
            len(self.families) == families and self._first_of_family.status(self._limit) == "inconclusive"
        )
        return (
            self.status != "inconclusive"
            or exhausted
            or (not self.families and self.samples >= _MAX_UNSCORED)
        )

    def decision(self) -> StoppingDecision:
        """The verdict so far, with the estimate and its bounds."""
        both = self._all, self._first_of_family
        bounds = min(lower_bound(one.hits) for one in both), 1 - min(lower_bound(one.misses) for one in both)
        estimate = Estimate(fmean(self._scores), *bounds, len(self.families)) if self._scores else Estimate()
        return StoppingDecision(self._rule.text, self.status, Figure(estimate, fine=True))


def stopping_decision(
    rule: Requirement, samples: Sequence[SampleRecord], unusable: str = ""
) -> StoppingDecision:
    """Test a rule on stored samples. `unusable` is why nothing can be concluded from them, if so."""
    test = SequentialTest(rule)
    for sample in samples:
        test.add(sample)
    decision = test.decision()
    if unusable:
        return replace(decision, status="inconclusive", reason=unusable)
    cause = "There were no more independent samples" if test.families else "The metric had no score"
    reason = f"{cause} after {len(samples):,} samples."
    return replace(decision, reason=reason) if decision.status == "inconclusive" else decision
