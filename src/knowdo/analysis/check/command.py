"""Reads the run that `check` is given, and checks it as an audit or as a scan."""

from collections.abc import Sequence
from pathlib import Path

from knowdo.analysis.check.audits import check_audit
from knowdo.analysis.check.result import CheckResult
from knowdo.analysis.check.scans import check_scan
from knowdo.analysis.scans import load_scans
from knowdo.core.errors import InputError
from knowdo.runs import store


def check(folder: Path, requirements: Sequence[str], baseline: Path | None, tolerance: float) -> CheckResult:
    """Check the audit or scan in `folder`."""
    if not requirements and baseline is None:
        raise InputError(
            "Nothing to check. Give --require, such as 'tools.overcall<=0.1', or --baseline RUN."
        )
    if not 0 < tolerance <= 1:
        raise InputError(f"--tolerance is {tolerance:g}. Give a share above 0 and up to 1, such as 0.05.")
    if scanned := load_scans([folder, baseline] if baseline else [folder]):
        return check_scan(scanned[0], requirements, scanned[1] if baseline else None, tolerance)
    with store.reading(folder) as db:
        return check_audit(db, folder, requirements, baseline, tolerance)
