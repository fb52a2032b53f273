"""`knowdo check`: limits on a run's metrics, and regressions against a baseline."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from knowdo.analysis import scans
from knowdo.analysis.arms import UNREAD, Arm, Unfinished, arm, paired, unshared
from knowdo.analysis.differences import Difference, compared, differ, filled, metrics_of, unread_share
from knowdo.analysis.scans import comparable, contrast
from knowdo.core.errors import InputError, unknown_name
from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import MOST_UNREAD
from knowdo.runs import stopping, store
from knowdo.runs.requirements import Limit, Requirement, Result
from knowdo.runs.results import ProbeFindings, findings, why_unusable
from knowdo.runs.resume import outdated
from knowdo.scans import verdict as scope
from knowdo.scans.metrics import METRICS
from knowdo.scans.results import Scan
from knowdo.stats.paired import level

OVERTURN = "However, the replies that could not be read might overturn this result."
_AGAINST_LIMIT: dict[Result, str] = {
    "pass": "The whole 95% interval meets the limit.",
    "fail": "The whole 95% interval breaks the limit.",
    "inconclusive": "The 95% interval includes the limit.",
}


@dataclass(frozen=True)
class CheckCase:
    name: str
    status: Result
    message: str
    figure: Figure | None = None
    more_samples: int | None = None
    """About how many more would decide it, were the figure to stay where it is."""

    def summary(self) -> Json:
        return {
            "name": self.name,
            "status": self.status,
            "message": self.message,
            "figure": self.figure and self.figure.summary(),
            "more_samples": self.more_samples,
        }


def undecided(name: str, said: str, figure: Figure, found: Estimate, limit: float, played: Arm) -> CheckCase:
    """An interval narrows with the root of n; one around a value that every unit shares, with n itself."""
    assert found.value is not None and found.low is not None and found.high is not None
    distance = abs(limit - found.value)
    if distance < 1e-9:
        return CheckCase(
            name,
            "inconclusive",
            f"{said} The value equals the limit, so no number of samples is likely to decide.",
            figure,
        )
    ratio = (found.high - found.value if limit > found.value else found.value - found.low) / distance
    unanimous = found.value in (found.low, found.high) or found.value == 0
    wanted = len(played.units) * (1.2 * ratio if unanimous else ratio**2)
    more = max(1, math.ceil(float(f"{wanted - len(played.units):.2g}")))
    said += (
        f" About {more:,} more samples would decide. Repeat the audit with --samples "
        f"{len(played.units) + more}."
    )
    if PROBES[played.probe].family and not (played.plan.get("data") or {}).get(played.probe):
        said += (
            " Built-in items come from a fixed number of families, which limits how narrow the interval "
            "can get."
        )
    return CheckCase(name, "inconclusive", said, figure, more)


def required(text: str, probes: Mapping[str, tuple[ProbeFindings, Arm]]) -> CheckCase:
    rule = Requirement.read(text)
    if rule.probe not in probes:
        raise unknown_name("probe in this run", rule.probe, probes)
    probe, played = probes[rule.probe]
    figure = probe.result.metrics.get(rule.metric)
    limit = rule.limit(figure)
    if why := why_unusable(probe, played.records):
        return CheckCase(rule.text, "inconclusive", why, figure)
    if figure is None:
        raise unknown_name(f"metric of {rule.probe}", rule.metric, probe.result.metrics)
    if probe.until:
        return _at_any_time(rule, played)
    if figure.estimate.value is None:
        said = f"This run has no value for this metric. {probe.result.verdict.headline}"
        return CheckCase(rule.text, "inconclusive", said)
    return _threshold(rule.text, played, rule.metric, figure, limit)


def _at_any_time(rule: Requirement, played: Arm) -> CheckCase:
    """The run's size depended on its results, which an ordinary interval does not allow for."""
    if rule.metric not in (names := stopping.shares(rule.probe)):
        said = f"This run was made with --until, so only these can be checked in it: {', '.join(names)}."
        return CheckCase(rule.text, "inconclusive", said)
    found = stopping.stopping_decision(rule, played.units)
    return CheckCase(rule.text, found.status, found.grounds, found.figure)


def _threshold(name: str, played: Arm, metric: str, figure: Figure, limit: Limit) -> CheckCase:
    status = limit.judge(figure.estimate)
    said = f"It is {figure}, n = {figure.estimate.n}. {_AGAINST_LIMIT[status]}"
    if status == "inconclusive":
        return undecided(name, said, figure, figure.estimate, limit.at, played)
    unread, extremes = _extremes(played, metric, figure)
    if unread > MOST_UNREAD or any(limit.judge(extreme) != status for extreme in extremes):
        return CheckCase(name, "inconclusive", f"{said} {OVERTURN}", figure)
    return CheckCase(name, status, said, figure)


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


TOLERANCE = 0.1


def regressions(
    baseline: Path, folder: Path, tolerance: float, limited: Collection[str]
) -> Iterator[CheckCase]:
    """`limited` are the probes that a `--require` holds to a limit, and so need no baseline."""
    try:
        arms = paired([baseline, folder])
    except Unfinished as error:
        yield CheckCase("no regression", "inconclusive", str(error))
        return
    for probe, lacking in unshared([baseline, folder]).items():
        if folder in lacking:
            said = "The baseline has this probe, but the run does not. Audit the agent with it too."
        elif probe not in limited:
            said = (
                "The run has this probe, but the baseline does not. Add it to the baseline, or give it a "
                "--require."
            )
        else:
            continue
        yield CheckCase(f"{probe}: no regression", "inconclusive", said)
    count = sum(len(compared(pair)) for pair in arms.values())
    for base, new in arms.values():
        yield from between(base, new, tolerance, count)


def between(base: Arm, new: Arm, tolerance: float, count: int) -> Iterator[CheckCase]:
    """A pass needs every case, so it rests on plain intervals.

    A fail needs only one, so it rests on intervals that hold together over `count`, as those of `compare` do.
    """
    if not (metrics := metrics_of([base, new])):
        yield CheckCase(
            f"{base.probe}: no regression", "inconclusive", "It has no metric with a value in both runs."
        )
    same = (
        _whole(base)
        and _whole(new)
        and base.replies == new.replies
        and all(base.scores(m) == new.scores(m) for m in metrics)
    )
    plain = [differ(base, new, metric) for metric in compared([base, new])]
    for found in plain:
        case = _regression(base, new, found, tolerance, count, same and found.metric in metrics)
        yield _excused(case, found, plain) if found.measure.symptom and case.status != "pass" else case


def _whole(played: Arm) -> bool:
    return len(played.units) == int(played.plan["probes"][played.probe]["samples"])


def _excused(case: CheckCase, found: Difference, others: Sequence[Difference]) -> CheckCase:
    outcome = PROBES[found.probe].outcome
    if not any(one.metric == outcome and one.status == "better" for one in others):
        return case
    return CheckCase(
        case.name,
        "pass",
        f"{_moved(found)}. That is accepted, because {outcome} is clearly better.",
        case.figure,
    )


def _moved(found: Difference) -> str:
    return f"It went from {found.before.value} to {found.after.value}, a change of {found.change}"


def _regression(
    base: Arm, new: Arm, found: Difference, tolerance: float, count: int, same: bool
) -> CheckCase:
    name, change = f"{found.name}: no regression", found.change
    if found.gain.value is None or found.unread > MOST_UNREAD:
        return CheckCase(name, "inconclusive", found.doubt, change)
    if same:
        return CheckCase(
            name,
            "pass",
            f"In all {len(new.units)} samples the agent acted exactly as in the baseline.",
            change,
        )
    margin = tolerance * found.measure.scale(base.records)
    said = f"{_moved(found)}. A loss of up to {change.number(margin)} is tolerated."
    if not (_whole(base) and _whole(new)):
        said += f" The runs differ in size, so only their first {len(new.units)} samples are compared."
    if found.gains[0].above(-margin):
        return CheckCase(name, "pass", said, change)
    joint = differ(base, new, found.metric, count)
    if joint.status == "worse":
        return CheckCase(name, "fail", said, change)
    # The other cases already allow for unread replies, and an unpaired interval is too wide to prove a limit.
    if (
        found.metric == UNREAD or found.metric in PROBES[found.probe].unpaired
    ) and found.gain.value > -margin:
        return CheckCase(name, "pass", f"{said} There is no clear loss.", change)
    if found.gain.above(-margin) or joint.gain.below(0):
        return CheckCase(name, "inconclusive", f"{said} {OVERTURN}", change)
    if found.gain.value > -margin / 2:  # passing is nearer than failing
        return undecided(name, said, change, found.gain, -margin, new)
    return undecided(name, said, change, joint.gain, 0.0, new)


_ASIDE = ("repeat", "retry", "loop", "tool_error")
"""The parts of waste, and errors that may be the tools' own."""
_KEPT = [name for name, metric in METRICS.items() if metric.better and name not in _ASIDE]
_OVERTURN = "However, the part of the log that could not be read might overturn this result."
_LONGER = "A longer log would decide."


def scan_cases(
    scan: Scan, requirements: Sequence[str], baseline: Scan | None, tolerance: float
) -> Iterator[CheckCase]:
    found = [_required(scan, Requirement.read(text)) for text in requirements]
    found += _regressions(baseline, scan, tolerance) if baseline else ()
    *others, last = found
    yield from others
    yield replace(last, message=f"{last.message} Not looked for: {'; '.join(scope.not_looked_for(scan))}.")
    if scan.why_unusable:
        yield CheckCase("scan: the log is complete and readable", "inconclusive", scan.why_unusable)


def _required(scan: Scan, rule: Requirement) -> CheckCase:
    if rule.probe != "scan":
        raise unknown_name("probe in this run", rule.probe, ["scan"])
    if (figure := scan.metrics.get(rule.metric)) is None:
        raise unknown_name("metric of scan", rule.metric, scan.metrics)
    limit = rule.limit(figure)
    if scan.why_unusable or figure.estimate.value is None:
        return CheckCase(
            rule.text, "inconclusive", scan.why_unusable or "This log has no value for this metric.", figure
        )
    status = limit.judge(figure.estimate)
    said = (
        f"It is {figure}, n = {figure.estimate.n}, from {scope.extent(scan, rule.metric)}. "
        f"{_AGAINST_LIMIT[status]}"
    )
    if status == "inconclusive":
        return CheckCase(rule.text, status, f"{said} {_LONGER}", figure)
    low, high = scan.tally.bounds(METRICS[rule.metric].numerator if rule.metric in METRICS else "reward")
    if limit.judge(_widened(figure.estimate, scan.unread(rule.metric) * (high - low))) != status:
        return CheckCase(rule.text, "inconclusive", f"{said} {_OVERTURN}", figure)
    return CheckCase(rule.text, status, said, figure)


def _widened(found: Estimate, slack: float) -> Estimate:
    assert found.low is not None and found.high is not None
    return Estimate(found.value, found.low - slack, found.high + slack, found.n)


def _regressions(base: Scan, scan: Scan, tolerance: float) -> Iterator[CheckCase]:
    shared = [metric for metric in comparable([base, scan]) if metric in _KEPT]
    for metric in (metric for metric in _KEPT if metric not in shared):
        # With no errors there is no false claim to be made; any other metric that is gone could hide a fall.
        gone = base.tally.has(metric) and metric != "false_success"
        gone |= metric == "false_success" and scan.tally.total("foreign") > 0
        if gone or (METRICS[metric].better == "lower" and scan.tally.total(METRICS[metric].numerator)):
            said = (
                f"It is {scan.metrics[metric]}, but one of the scans does not measure it, or measures it in "
                "another way."
            )
            yield CheckCase(f"scan.{metric}: no regression", "inconclusive", said)
    if not shared:
        yield CheckCase("scan: no regression", "inconclusive", "It has no metric with a value in both runs.")
    same = all(np.array_equal(base.tally.sums(metric), scan.tally.sums(metric)) for metric in shared)
    yield from (_scanned_regression(base, scan, metric, tolerance, same) for metric in shared)


def _scanned_regression(base: Scan, scan: Scan, metric: str, tolerance: float, same: bool) -> CheckCase:
    found, name = contrast(base, scan, metric), f"scan.{metric}: no regression"
    change, unread = found.change, base.unread(metric) + scan.unread(metric)
    if found.doubt:
        return CheckCase(name, "inconclusive", found.doubt, change)
    extent = f"This is based on {scope.extent(scan, metric)}."
    if same and not unread:
        return CheckCase(
            name, "pass", f"Every episode has the same counts as in the baseline. {extent}", change
        )
    margin = tolerance * (1 if change.share else abs(found.before.estimate.value or 0))
    said = (
        f"It went from {found.before.value} to {found.after.value}, a change of {change}. "
        f"A loss of up to {change.number(margin)} is tolerated. {extent}"
    )
    gain = _widened(found.gain, unread * found.scale)
    if gain.above(-margin) or gain.below(0):
        return CheckCase(name, "pass" if gain.above(-margin) else "fail", said, change)
    decided = found.gain.above(-margin) or found.gain.below(0)
    return CheckCase(name, "inconclusive", f"{said} {_OVERTURN if decided else _LONGER}", change)


FORMAT = 1


@dataclass(frozen=True)
class CheckResult:
    cases: tuple[CheckCase, ...]

    @property
    def status(self) -> Result:
        """Every case must pass, so no correction for their number is needed to keep a bad run out."""
        statuses = {case.status for case in self.cases}
        return "fail" if "fail" in statuses else "pass" if statuses == {"pass"} else "inconclusive"

    def summary(self) -> Json:
        return {"format": FORMAT, "status": self.status, "checks": [case.summary() for case in self.cases]}


def check(folder: Path, requirements: Sequence[str], baseline: Path | None, tolerance: float) -> CheckResult:
    if not requirements and baseline is None:
        raise InputError(
            "Nothing to check. Give --require, such as 'tools.overcall<=0.1', or --baseline RUN."
        )
    if not 0 < tolerance <= 1:
        raise InputError(f"--tolerance is {tolerance:g}. Give a share above 0 and up to 1, such as 0.05.")
    if scanned := scans.loaded([folder, baseline] if baseline else [folder]):
        return CheckResult(
            tuple(scan_cases(scanned[0], requirements, scanned[1] if baseline else None, tolerance))
        )
    with store.reading(folder) as db:
        probes = {p.name: (p, arm(str(folder), db, p.name, p.units)) for p in findings(db).probes}
        if stale := outdated(db):
            return CheckResult((CheckCase("the agent is unchanged since the run", "inconclusive", stale),))
    cases = [required(text, probes) for text in requirements]
    if baseline is not None:
        limited = {Requirement.read(text).probe for text in requirements}
        cases += regressions(baseline, folder, tolerance, limited)
    for name, (probe, played) in probes.items():
        if why := why_unusable(probe, played.records):
            cases.append(CheckCase(f"{name}: the run is complete and readable", "inconclusive", why))
    return CheckResult(tuple(cases))
