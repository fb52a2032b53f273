"""`--require`: a limit on one metric of one run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from knowdo.analysis.arms import Arm
from knowdo.analysis.check.cases import OVERTURN, Case, Result, undecided
from knowdo.analysis.differences import filled, unread_share
from knowdo.core.errors import InputError, one_line, unknown
from knowdo.core.results import Estimate, Figure
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import MOST_UNREAD
from knowdo.runs.findings import ProbeFindings
from knowdo.stats.paired import level

_REQUIREMENT = re.compile(
    r"([\w-]+)\.(\w+)\s*(<=?|>=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*(%?)"
)


@dataclass(frozen=True)
class _Limit:
    at: float
    ceiling: bool

    def judge(self, estimate: Estimate) -> Result:
        within, beyond = estimate.below(self.at), estimate.above(self.at)
        if not self.ceiling:
            within, beyond = beyond, within
        return "pass" if within else "fail" if beyond else "inconclusive"


@dataclass(frozen=True)
class Requirement:
    text: str
    probe: str
    metric: str
    sign: str
    number: str
    percent: str

    @classmethod
    def read(cls, text: str) -> Self:
        found = _REQUIREMENT.fullmatch(text.strip().replace("\u2264", "<=").replace("\u2265", ">="))
        if not found:
            raise InputError(
                f"Cannot read --require {one_line(text, 80)!r}. Write PROBE.METRIC<=NUMBER or >=, in quotes, "
                "such as 'tools.overcall<=0.1'."
            )
        return cls(" ".join(text.split()), *found.groups())

    def limit(self, figure: Figure | None) -> _Limit:
        name, at = f"{self.probe}.{self.metric}", float(self.number) / (100 if self.percent else 1)
        if figure and figure.share and abs(at) > 1:
            raise InputError(f"{name} is a share, and {self.number} is not. Write 0.1 or 10%.")
        if figure and self.percent and not figure.share:
            raise InputError(f"{name} is not a share. Write its limit as a plain number.")
        return _Limit(at, self.sign.startswith("<"))


def required(text: str, probes: Mapping[str, tuple[ProbeFindings, Arm]]) -> Case:
    rule = Requirement.read(text)
    if rule.probe not in probes:
        raise unknown("probe in this run", rule.probe, probes)
    probe, played = probes[rule.probe]
    figure = probe.result.metrics.get(rule.metric)
    limit = rule.limit(figure)
    if why := unfit(probe, played):
        return Case(rule.text, "inconclusive", why, figure)
    if figure is None:
        raise unknown(f"metric of {rule.probe}", rule.metric, probe.result.metrics)
    if figure.estimate.value is None:
        said = f"This run gives no value for it. {probe.result.verdict.headline}"
        return Case(rule.text, "inconclusive", said)
    return _threshold(rule.text, played, rule.metric, figure, limit)


def unfit(probe: ProbeFindings, played: Arm) -> str:
    """Why nothing in this probe can pass."""
    total = sum(probe.outcomes.values())
    if not probe.complete:
        return f"The run is unfinished: {probe.units} of {probe.settings['samples']} samples are done."
    if not total or total - probe.outcomes["ok"] > MOST_UNREAD * total:
        return f"{total - probe.outcomes['ok']:,} of its {total:,} replies could not be read."
    ungraded = [lost for record in played.records for lost in PROBES[probe.name].ungraded(record)]
    if sum(ungraded) > MOST_UNREAD * len(ungraded):
        return f"{sum(ungraded):,} of {len(ungraded):,} answers could not be graded; its report says why."
    return ""


def _threshold(name: str, played: Arm, metric: str, figure: Figure, limit: _Limit) -> Case:
    status, said = limit.judge(figure.estimate), f"It is {figure}, n = {figure.estimate.n}."
    if status == "inconclusive":
        return undecided(name, said, figure, figure.estimate, limit.at, played)
    unread, extremes = _extremes(played, metric, figure)
    if unread > MOST_UNREAD or any(limit.judge(extreme) != status for extreme in extremes):
        return Case(name, "inconclusive", f"{said} {OVERTURN}", figure)
    return Case(name, status, said, figure)


def _extremes(played: Arm, metric: str, figure: Figure) -> tuple[float, list[Estimate]]:
    """The share of the metric's replies that were not read, and the least and most that it might have been.

    For a metric that has no score item by item, each sample with an unread reply is taken to be able to move
    it by that sample's whole share.
    """
    if measure := PROBES[played.probe].measures.get(metric):
        scores = played.scores(metric)
        unread = unread_share(scores)
        return unread, [level(filled(scores, high), measure.groups) for high in (False, True) if unread]
    ungraded = PROBES[played.probe].ungraded
    spoilt = sum(u.outcomes["ok"] < sum(u.outcomes.values()) or any(ungraded(u.record)) for u in played.units)
    found = figure.estimate
    assert found.low is not None and found.high is not None
    slack = spoilt / min(len(played.units), found.n + spoilt) * max(1, abs(found.low), abs(found.high))
    return 0.0, [Estimate(found.value, found.low - slack, found.high + slack, found.n)]
