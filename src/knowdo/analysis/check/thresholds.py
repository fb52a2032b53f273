"""`--require`: a limit on one metric of one run."""

from collections.abc import Mapping

from knowdo.analysis.arms import Arm
from knowdo.analysis.check.cases import OVERTURN, Case, undecided
from knowdo.analysis.differences import filled, unread_share
from knowdo.core.errors import unknown
from knowdo.core.results import Estimate, Figure
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import MOST_UNREAD
from knowdo.runs import stopping
from knowdo.runs.findings import ProbeFindings, unfit
from knowdo.runs.requirements import Limit, Requirement
from knowdo.stats.paired import level


def required(text: str, probes: Mapping[str, tuple[ProbeFindings, Arm]]) -> Case:
    rule = Requirement.read(text)
    if rule.probe not in probes:
        raise unknown("probe in this run", rule.probe, probes)
    probe, played = probes[rule.probe]
    figure = probe.result.metrics.get(rule.metric)
    limit = rule.limit(figure)
    if why := unfit(probe, played.records):
        return Case(rule.text, "inconclusive", why, figure)
    if figure is None:
        raise unknown(f"metric of {rule.probe}", rule.metric, probe.result.metrics)
    if probe.until:
        return _at_any_time(rule, played)
    if figure.estimate.value is None:
        said = f"This run gives no value for it. {probe.result.verdict.headline}"
        return Case(rule.text, "inconclusive", said)
    return _threshold(rule.text, played, rule.metric, figure, limit)


def _at_any_time(rule: Requirement, played: Arm) -> Case:
    """The run's size depended on its results, which an ordinary interval does not allow for."""
    if rule.metric not in (names := stopping.shares(rule.probe)):
        said = f"This run was made with --until, so only these can be checked in it: {', '.join(names)}."
        return Case(rule.text, "inconclusive", said)
    found = stopping.ruling(rule, played.units)
    return Case(rule.text, found.status, found.grounds, found.figure)


def _threshold(name: str, played: Arm, metric: str, figure: Figure, limit: Limit) -> Case:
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
