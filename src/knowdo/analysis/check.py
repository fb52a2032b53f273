"""The gate: thresholds on a run, and no regression against a baseline."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from knowdo.analysis.arms import Arm, arm
from knowdo.analysis.differences import differ, filled, metrics_of, unread_share
from knowdo.analysis.pairing import Unfinished, paired
from knowdo.core.calls import Json
from knowdo.core.errors import InputError, one_line, unknown
from knowdo.core.results import Estimate, Figure
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import MOST_UNREAD
from knowdo.runs import store
from knowdo.runs.findings import ProbeFindings, findings
from knowdo.stats.paired import level

FORMAT = 1
TOLERANCE = 0.1
Result = Literal["pass", "fail", "inconclusive"]

_REQUIREMENT = re.compile(
    r"([\w-]+)\.(\w+)\s*(<=?|>=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*(%?)"
)


@dataclass(frozen=True)
class Case:
    name: str
    status: Result
    message: str
    figure: Figure | None = None
    more_samples: int | None = None
    """About how many more would decide it, were the figure to stay where it is."""

    def summary(self) -> Json:
        return {**vars(self), "figure": self.figure and self.figure.summary()}


@dataclass(frozen=True)
class Gate:
    run: str
    cases: tuple[Case, ...]

    @property
    def status(self) -> Result:
        """Every case must pass, so no correction for their number is needed to keep a bad run out."""
        statuses = {case.status for case in self.cases}
        return "fail" if "fail" in statuses else "pass" if statuses == {"pass"} else "inconclusive"

    def summary(self) -> Json:
        return {"format": FORMAT, "status": self.status, "checks": [case.summary() for case in self.cases]}


@dataclass(frozen=True)
class _Limit:
    at: float
    ceiling: bool

    def judge(self, estimate: Estimate) -> Result:
        within, beyond = estimate.below(self.at), estimate.above(self.at)
        if not self.ceiling:
            within, beyond = beyond, within
        return "pass" if within else "fail" if beyond else "inconclusive"


def check(folder: Path, requirements: Sequence[str], baseline: Path | None, tolerance: float) -> Gate:
    if not requirements and baseline is None:
        raise InputError(
            "Nothing to check. Give --require, such as 'tools.overcall<=0.1', or --baseline RUN."
        )
    if not 0 < tolerance <= 1:
        raise InputError(f"--tolerance is {tolerance:g}. Give a share above 0 and up to 1, such as 0.05.")
    with store.reading(folder) as db:
        probes = {probe.name: probe for probe in findings(db).probes}
        cases = []
        for text in requirements:
            probe, metric, limit = _requirement(text, probes)
            played = arm(str(folder), db, probe.name, probe.units)
            cases.append(_threshold(" ".join(text.split()), probe, played, metric, limit))
    if baseline is not None:
        cases += _regressions(baseline, folder, tolerance)
    for probe in probes.values():
        if unfit := _unfit(probe):
            cases.append(Case(f"{probe.name}: a whole, readable run", "inconclusive", unfit))
    return Gate(str(folder), tuple(cases))


def _requirement(text: str, probes: dict[str, ProbeFindings]) -> tuple[ProbeFindings, str, _Limit]:
    found = _REQUIREMENT.fullmatch(text.strip().replace("\u2264", "<=").replace("\u2265", ">="))
    if not found:
        raise InputError(
            f"Cannot read --require {one_line(text, 80)!r}. Write PROBE.METRIC<=NUMBER or >=, in quotes, "
            "such as 'tools.overcall<=0.1'."
        )
    name, metric, sign, number, percent = found.groups()
    if name not in probes:
        raise unknown("probe in this run", name, probes)
    metrics, at = probes[name].result.metrics, float(number) / (100 if percent else 1)
    if metric not in metrics and not _unfit(probes[name]):
        raise unknown(f"metric of {name}", metric, metrics)
    if metric in metrics and metrics[metric].share and abs(at) > 1:
        raise InputError(f"{name}.{metric} is a share, and {number} is not. Write 0.1 or 10%.")
    return probes[name], metric, _Limit(at, sign.startswith("<"))


def _unfit(probe: ProbeFindings) -> str:
    """Why nothing in this probe can pass."""
    total = sum(probe.outcomes.values())
    if not probe.complete:
        return f"The run is unfinished: {probe.units} of {probe.settings['samples']} samples are done."
    if not total or total - probe.outcomes["ok"] > MOST_UNREAD * total:
        return f"{total - probe.outcomes['ok']:,} of its {total:,} replies could not be read."
    return ""


def _threshold(name: str, probe: ProbeFindings, played: Arm, metric: str, limit: _Limit) -> Case:
    figure = probe.result.metrics.get(metric)
    if unfit := _unfit(probe):
        return Case(name, "inconclusive", unfit, figure)
    assert figure
    if figure.estimate.value is None:
        return Case(name, "inconclusive", f"This run gives no value for it. {probe.result.verdict.headline}")
    status, said = limit.judge(figure.estimate), f"It is {figure}, n = {figure.estimate.n}."
    if status == "inconclusive":
        return _undecided(name, said, figure, figure.estimate, limit.at, played)
    unread, extremes = _extremes(played, metric, figure)
    if unread > MOST_UNREAD or any(limit.judge(extreme) != status for extreme in extremes):
        return Case(
            name, "inconclusive", f"{said} Replies that could not be read might overturn that.", figure
        )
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
    spoilt = sum(unit.outcomes["ok"] < sum(unit.outcomes.values()) for unit in played.units)
    found = figure.estimate
    assert found.low is not None and found.high is not None
    slack = spoilt / min(len(played.units), found.n + spoilt) * max(1, abs(found.low), abs(found.high))
    return 0.0, [Estimate(found.value, found.low - slack, found.high + slack, found.n)]


def _undecided(name: str, said: str, figure: Figure, found: Estimate, limit: float, played: Arm) -> Case:
    """An interval narrows with the root of n; one around a value that every unit shares, with n itself."""
    assert found.value is not None and found.low is not None and found.high is not None
    distance = abs(limit - found.value)
    if distance < 1e-9:
        return Case(
            name, "inconclusive", f"{said} That is the limit itself, which no sample can prove.", figure
        )
    ratio = (found.high - found.value if limit > found.value else found.value - found.low) / distance
    unanimous = found.value in (found.low, found.high) or found.value == 0
    wanted = len(played.units) * (1.2 * ratio if unanimous else ratio**2)
    more = max(1, math.ceil(float(f"{wanted - len(played.units):.2g}")))
    said += f" About {more:,} more samples would decide: --samples {len(played.units) + more}."
    if PROBES[played.probe].family and not (played.plan.get("data") or {}).get(played.probe):
        said += " Built-in items come from a fixed number of families, which limits how narrow it gets."
    return Case(name, "inconclusive", said, figure, more)


def _regressions(baseline: Path, folder: Path, tolerance: float) -> Iterator[Case]:
    """Each probe's outcome, and what a fix must keep, may be worse by less than the tolerance."""
    try:
        arms = paired([baseline, folder])
    except Unfinished as error:
        yield Case("no regression", "inconclusive", str(error))
        return
    for probe in [name for name in arms[next(iter(arms))][0].plan["probes"] if name not in arms]:
        yield Case(
            f"{probe}: no regression", "inconclusive", "The baseline has this probe, and the run has not."
        )
    for probe, (base, new) in arms.items():
        metrics, measures = metrics_of([base, new]), PROBES[probe].measures
        if not metrics:
            yield Case(f"{probe}: no regression", "inconclusive", "Nothing in it could be compared.")
        same = base.replies == new.replies and all(base.scores(m) == new.scores(m) for m in metrics)
        for metric in (m for m in metrics if m == metrics[0] or measures[m].kept):
            yield _regression(base, new, metric, tolerance * measures[metric].scale(base.records), same)


def _regression(base: Arm, new: Arm, metric: str, margin: float, same: bool) -> Case:
    found = differ(base, new, metric)
    name, change = f"{found.name}: no regression", found.change
    if found.gain.value is None or found.unread > MOST_UNREAD:
        return Case(name, "inconclusive", found.doubt, change)
    if same:
        return Case(
            name, "pass", f"In all {len(new.units)} samples it acted just as the baseline did.", change
        )
    said = (
        f"It went from {found.before.value} to {found.after.value}, a change of {change}; "
        f"the tolerance is {change.number(margin)}."
    )
    if found.gains[0].above(-margin):
        return Case(name, "pass", said, change)
    if found.gains[1].below(0):
        return Case(name, "fail", said, change)
    if found.gain.above(-margin) or found.gain.below(0):
        return Case(
            name, "inconclusive", f"{said} Replies that could not be read might overturn that.", change
        )
    # Whichever of passing and failing is the nearer.
    return _undecided(name, said, change, found.gain, -margin if found.gain.value > -margin / 2 else 0.0, new)
