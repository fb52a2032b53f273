"""All the checks of a run, as one result."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from knowdo.analysis import scans
from knowdo.analysis.arms import arm
from knowdo.analysis.check.cases import Case
from knowdo.analysis.check.regressions import TOLERANCE as TOLERANCE
from knowdo.analysis.check.regressions import regressions
from knowdo.analysis.check.scanned import cases as scan_cases
from knowdo.analysis.check.thresholds import required
from knowdo.core.calls import Json
from knowdo.core.errors import InputError
from knowdo.runs import store
from knowdo.runs.findings import findings, unfit
from knowdo.runs.requirements import Requirement, Result
from knowdo.runs.sources import outdated

FORMAT = 1


@dataclass(frozen=True)
class Gate:
    cases: tuple[Case, ...]

    @property
    def status(self) -> Result:
        """Every case must pass, so no correction for their number is needed to keep a bad run out."""
        statuses = {case.status for case in self.cases}
        return "fail" if "fail" in statuses else "pass" if statuses == {"pass"} else "inconclusive"

    def summary(self) -> Json:
        return {"format": FORMAT, "status": self.status, "checks": [case.summary() for case in self.cases]}


def check(folder: Path, requirements: Sequence[str], baseline: Path | None, tolerance: float) -> Gate:
    if not requirements and baseline is None:
        raise InputError(
            "Nothing to check. Give --require, such as 'tools.overcall<=0.1', or --baseline RUN."
        )
    if not 0 < tolerance <= 1:
        raise InputError(f"--tolerance is {tolerance:g}. Give a share above 0 and up to 1, such as 0.05.")
    if scanned := scans.loaded([folder, baseline] if baseline else [folder]):
        return Gate(tuple(scan_cases(scanned[0], requirements, scanned[1] if baseline else None, tolerance)))
    with store.reading(folder) as db:
        probes = {p.name: (p, arm(str(folder), db, p.name, p.units)) for p in findings(db).probes}
        if stale := outdated(db):
            return Gate((Case("the agent as it is now", "inconclusive", stale),))
    cases = [required(text, probes) for text in requirements]
    if baseline is not None:
        limited = {Requirement.read(text).probe for text in requirements}
        cases += regressions(baseline, folder, tolerance, limited)
    for name, (probe, played) in probes.items():
        if why := unfit(probe, played.records):
            cases.append(Case(f"{name}: a whole, readable run", "inconclusive", why))
    return Gate(tuple(cases))
