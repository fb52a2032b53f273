"""`--until`: reading a probe's samples in their seeded order, until a limit is shown to hold or to fail."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from knowdo.core.errors import InputError, unknown_name
from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.runs.remedied import unit_name
from knowdo.runs.requirements import Limit, Requirement, Result
from knowdo.runs.store import Unit
from knowdo.stats.sequential import lower_bound, shown_above

MOST_SAMPLES = 1000
"""Of generated cases, unless the user gives a number."""
_UNSCORED = 100  # samples, after which a metric that none of them has is given up
_SHARE = Figure(Estimate())


def shares(probe: str) -> list[str]:
    """The metrics that are a mean of one score from 0 to 1 for each sample."""
    return [name for name, one in PROBES[probe].measures.items() if one.share and one.groups == 1]


def rule_of(text: str) -> Requirement:
    """The same rule, however it was written."""
    rule = Requirement.read(text, "--until")
    if rule.probe not in PROBES:
        raise unknown_name("probe", rule.probe, PROBES)
    if rule.metric not in (names := shares(rule.probe)):
        raise InputError(
            f"--until cannot stop on {rule.probe}.{rule.metric}. It takes a share that is scored sample by "
            f"sample: {', '.join(names) or f'{rule.probe} has none'}. Use --samples, and then knowdo check."
        )
    limit = rule.limit(_SHARE)
    if not 0 < limit.at < 1:
        raise InputError(f"No sample can prove {rule.text}. Give --until a limit between 0 and 1.")
    return Requirement.read(f"{rule.probe}.{rule.metric}{'<=' if limit.ceiling else '>='}{limit.at:.12g}")


@dataclass(frozen=True)
class Ruling:
    rule: str
    status: Result
    figure: Figure
    """Each end of its range is a one-sided 95% bound, which holds wherever the run stopped."""
    why: str = ""
    """It is inconclusive."""

    def summary(self) -> Json:
        return {"rule": self.rule, "status": self.status, **self.figure.summary()}

    @property
    def grounds(self) -> str:
        said = f"It is {self.figure}, n = {self.figure.estimate.n}, by bounds that allow for stopping early."
        return f"{said} {self.why}".strip()


class _Bets:
    """A reply that could not be read counts against each bound, as the worst that it might have been."""

    def __init__(self) -> None:
        self.hits, self.misses = Counter[float](), Counter[float]()

    def add(self, low: float, high: float) -> None:
        self.hits[low] += 1
        self.misses[1 - high] += 1

    def status(self, limit: Limit) -> Result:
        return limit.given(shown_above(self.misses, 1 - limit.at), shown_above(self.hits, limit.at))


class Watch:
    """Two tests must agree. One takes every sample, and so is about the very rate that the run reports.

    The other takes only the first of each family, since the rest are no new evidence about other families.
    """

    def __init__(self, rule: Requirement) -> None:
        self._rule, self._limit = rule, rule.limit(_SHARE)
        self._every, self._firsts, self._read = _Bets(), _Bets(), list[float]()
        self.families: set[Hashable] = set()
        self.samples = 0

    def add(self, unit: Unit) -> None:
        family, self.samples = unit_name(self.samples, unit), self.samples + 1
        scores = PROBES[self._rule.probe].measures[self._rule.metric].scores(unit.record)
        spans = [one.span or (one.value, one.value) for one in scores]
        if known := [(low, high) for low, high in spans if low is not None and high is not None]:
            span = fmean(low for low, _ in known), fmean(high for _, high in known)
            self._every.add(*span)
            self._read += [one.value for one in scores if one.value is not None]
            if family not in self.families:
                self.families.add(family)
                self._firsts.add(*span)

    @property
    def status(self) -> Result:
        status = self._every.status(self._limit)
        return (
            status
            if status == "inconclusive" or status == self._firsts.status(self._limit)
            else "inconclusive"
        )

    def is_over(self, families: int) -> bool:
        """Once there is a verdict, or no prospect of one. `families` is how many there are in all."""
        spent = len(self.families) == families and self._firsts.status(self._limit) == "inconclusive"
        return self.status != "inconclusive" or spent or (not self.families and self.samples >= _UNSCORED)

    def ruling(self) -> Ruling:
        both = self._every, self._firsts
        bounds = min(lower_bound(one.hits) for one in both), 1 - min(lower_bound(one.misses) for one in both)
        found = Estimate(fmean(self._read), *bounds, len(self.families)) if self._read else Estimate()
        return Ruling(self._rule.text, self.status, Figure(found, fine=True))


def stopping_decision(rule: Requirement, units: Sequence[Unit], unfit: str = "") -> Ruling:
    """`unfit` is why nothing can be concluded from these units, if so."""
    watch = Watch(rule)
    for unit in units:
        watch.add(unit)
    found = watch.ruling()
    if unfit:
        return replace(found, status="inconclusive", why=unfit)
    lack = "The samples, or their families, ran out" if watch.families else "Nothing could be scored for it"
    why = f"{lack} after {len(units):,} samples."
    return replace(found, why=why) if found.status == "inconclusive" else found
