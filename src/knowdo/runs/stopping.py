"""`--until`: sequential tests that stop a probe once all its limits are shown to hold, or one to fail.

Samples are read in their seeded order, whatever order they finished in.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Literal, Protocol, Self

from knowdo.core.errors import InputError, one_line, unknown_name
from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.probes.base import Measure
from knowdo.probes.registry import PROBES
from knowdo.runs.remedy_stats import family_or_index
from knowdo.runs.store import SampleRecord
from knowdo.stats.intervals import Bounds
from knowdo.stats.paired import Score
from knowdo.stats.sequential import ClusteredScores, Design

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
BASELINE_DECISION = "baseline decision"
"""The name under which a run stores its verdict against the baseline."""
_AND = " and "
_FIRST_DESIGN = Design(error=0.05)  # that of a run whose plan names none
HELD_TO_ZERO = {"rules": ("violations", "over_refusal")}
"""By probe, the metrics whose limit may be 0. No test can prove that, so it is held against every sample."""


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
    forbids_any = limit == Limit(0, ceiling=True) and rule.metric in HELD_TO_ZERO.get(rule.probe, ())
    if not (0 < limit.at < 1 or forbids_any):
        raise InputError(f"No sample can prove {rule.text}. Give --until a limit between 0 and 1.")
    return Requirement.read(f"{rule.probe}.{rule.metric}{'<=' if limit.ceiling else '>='}{limit.at:.12g}")


@dataclass(frozen=True)
class Until:
    """The probe that a run may stop early, and the limits that it stops on, besides any baseline."""

    probe: str
    rules: tuple[Requirement, ...]
    design: Design

    def stored(self) -> Json:
        """Its entries in the stored plan."""
        rules = {"until": _AND.join(rule.text for rule in self.rules)} if self.rules else {}
        is_first = self.design == _FIRST_DESIGN
        return rules if is_first else {**rules, "sequential": {"probe": self.probe, **asdict(self.design)}}

    @classmethod
    def of(cls, plan: Json, probe: str) -> Self | None:
        """What a stored plan says of this probe, or None if its number of samples was fixed."""
        rules = tuple(map(Requirement.read, plan["until"].split(_AND))) if plan.get("until") else ()
        if found := plan.get("sequential"):
            design = Design(found["error"], found["horizon"])
            return cls(probe, rules, design) if found["probe"] == probe else None
        return cls(probe, rules, _FIRST_DESIGN) if rules and rules[0].probe == probe else None


@dataclass(frozen=True)
class StoppingDecision:
    """What a sequential test concluded."""

    rule: str
    status: CheckStatus
    figure: Figure
    """Its interval holds wherever the run stopped."""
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

    def stored(self) -> Json:
        """The decision as `run.db` holds it."""
        return {"rule": self.rule, "status": self.status, **asdict(self.figure.estimate)}

    @classmethod
    def read(cls, stored: Json) -> Self:
        """The decision that `stored` wrote."""
        estimate = Estimate(*(stored[key] for key in ("value", "low", "high", "n")))
        return cls(stored["rule"], stored["status"], Figure(estimate))


def deciding(decisions: Iterable[StoppingDecision]) -> StoppingDecision | None:
    """The first decision that failed, or else the first inconclusive one, or else the first."""
    return min(decisions, key=lambda one: ("fail", "inconclusive", "pass").index(one.status), default=None)


class SequentialTest(Protocol):
    """A test that takes a probe's samples one by one, and whose verdict holds wherever they end."""

    def add(self, sample: SampleRecord) -> None:
        """Take in the next sample in order."""

    @property
    def status(self) -> CheckStatus:
        """The verdict so far."""

    @property
    def is_exhausted(self) -> bool:
        """Whether further samples have no prospect of bringing a verdict."""

    def decision(self) -> StoppingDecision:
        """The verdict so far, with its evidence."""


def is_over(tests: Sequence[SequentialTest]) -> bool:
    """Whether one test has failed, or none has anything to gain from further samples."""
    statuses = [test.status for test in tests]
    return "fail" in statuses or all(
        status == "pass" or test.is_exhausted for test, status in zip(tests, statuses, strict=True)
    )


def span_of(score: Score) -> Bounds | None:
    """The least and the most that a score can be, or None if the metric does not apply to the item."""
    return score.span or (None if score.value is None else (score.value, score.value))


class LimitTest:
    """A sequential test of one limit on a rate."""

    def __init__(
        self, rule: Requirement, design: Design, families: int | None = None, measure: Measure | None = None
    ) -> None:
        """`families` is how many the run has in all. `measure` replaces the probe's own of that name."""
        self._rule, self._limit, self._families = rule, rule.limit(_SHARE), families
        self._measure = measure or PROBES[rule.probe].measures[rule.metric]
        self._above, self._below = design.test(self._limit.at), design.test(1 - self._limit.at)
        self._scores, self._values, self._samples = ClusteredScores(), list[float](), 0

    def add(self, sample: SampleRecord) -> None:
        """Take in the next sample in order."""
        family, self._samples = family_or_index(self._samples, sample), self._samples + 1
        scores = self._measure.scores(sample.record)
        if spans := [*filter(None, map(span_of, scores))]:
            self._scores.add(family, fmean(low for low, _ in spans), fmean(high for _, high in spans))
            self._values += [one.value for one in scores if one.value is not None]

    @property
    def status(self) -> CheckStatus:
        """The verdict so far."""
        if self._limit == Limit(0, ceiling=True):
            return "fail" if any(self._values) else "inconclusive"
        return self._status(firsts_only=False)

    def _status(self, firsts_only: bool) -> CheckStatus:
        at, scores = self._limit.at, self._scores
        return self._limit.given(
            scores.below(at, self._below, firsts_only), scores.above(at, self._above, firsts_only)
        )

    @property
    def is_exhausted(self) -> bool:
        """Whether every family has been seen to no avail, or the metric seems to have no scores."""
        if not self._limit.at:
            return False
        if not (seen := len(self._scores.families)):
            return self._samples >= _MAX_UNSCORED
        return seen == self._families and self._status(firsts_only=True) == "inconclusive"

    def decision(self) -> StoppingDecision:
        """The verdict so far, with the estimate and its bounds."""
        low, high = self._scores.bounds(self._above, self._below)
        estimate, reason = Estimate(), ""
        if self._values:
            estimate = Estimate(fmean(self._values), low, high, len(self._scores.families))
        if (status := self.status) == "inconclusive":
            cause = (
                "There were no more independent samples"
                if self._scores.families
                else "The metric had no score"
            )
            reason = f"{cause} after {self._samples:,} samples."
            if not self._limit.at:
                reason = "No sample can prove a rate of 0, so knowdo check holds it against the cases."
        return StoppingDecision(self._rule.text, status, Figure(estimate, fine=True), reason)


def stopping_decision(
    rule: Requirement, design: Design, samples: Sequence[SampleRecord], measure: Measure | None = None
) -> StoppingDecision:
    """Test a limit on stored samples."""
    test = LimitTest(rule, design, measure=measure)
    for sample in samples:
        test.add(sample)
    return test.decision()
