"""`knowdo compare` and `knowdo check`: comparing stored runs, and testing one against requirements."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

from knowdo.analysis import compare as audits
from knowdo.analysis import scans
from knowdo.analysis.check import command as checks
from knowdo.analysis.check.result import TOLERANCE, CheckCase, CheckResult
from knowdo.api.results import CommandResult, Run, StrPath, check_comparison_folder, folder_of, new_folder
from knowdo.core.errors import InputError
from knowdo.data import permissions
from knowdo.data.files import expand_user
from knowdo.report import check as check_report
from knowdo.report import compare as compare_report
from knowdo.report import files, ownership
from knowdo.report.page import Page

RunOrPath = Run | StrPath
Texts = str | Sequence[str]


@dataclass(frozen=True)
class Check:
    """The result of `check`. It is true only if the run passed."""

    status: Literal["pass", "fail", "inconclusive"]
    summary: dict[str, Any]

    def __bool__(self) -> bool:
        return self.status == "pass"


def compare(
    *runs: RunOrPath | Sequence[RunOrPath],
    metrics: Texts | None = None,
    prices: Texts | None = None,
    out: StrPath | None = None,
) -> Run:
    """Compare runs with the first. The arguments mirror `knowdo compare`."""
    given = [one for run in runs for one in ([run] if isinstance(run, Run | str | PathLike) else run)]
    return run_compare(given, _as_list(metrics), prices, out).run


@permissions.scope()
def run_compare(
    runs: Sequence[RunOrPath], metrics: Sequence[str], prices: Texts | None, out: StrPath | None
) -> CommandResult[Page]:
    """Compare audits or scans with the first, and write the report."""
    if len(folders := [folder_of(run) for run in runs]) < 2:
        raise InputError("compare needs two runs or more; the first is the baseline.")
    if scanned := scans.load_scans(folders):
        if prices:
            raise InputError("--price is for audits; a scan holds no tokens. Leave it out.")
        contrasts = scans.compare(scanned, metrics)
        page, summary = compare_report.scans_page(contrasts), contrasts.summary()
    else:
        found = audits.compare(folders, metrics, prices)
        page, summary = compare_report.page(found), found.summary()
    folder = check_comparison_folder(summary, expand_user(out)) if out else new_folder("compare")
    files.write_page(page, summary, folder)
    return CommandResult(Run(folder, summary), page)


def check(
    run: RunOrPath,
    require: Texts | None = None,
    *,
    baseline: RunOrPath | None = None,
    tolerance: float = TOLERANCE,
    junit: StrPath | None = None,
    markdown: StrPath | None = None,
) -> Check:
    """Test a run against requirements or a baseline. The arguments mirror `knowdo check`.

    A file is written only if it is named.
    """
    found = run_check(run, require, baseline, tolerance, junit, markdown)
    return Check(found.status, found.summary())


@permissions.scope()
def run_check(
    run: RunOrPath,
    require: Texts | None,
    baseline: RunOrPath | None,
    tolerance: float,
    junit: StrPath | None = None,
    markdown: StrPath | None = None,
) -> CheckResult:
    """Test a run, and write the JUnit and Markdown files that are named."""
    reports = {
        expand_user(path): render
        for path, render in ((junit, check_report.junit), (markdown, check_report.markdown))
        if path
    }
    if reserved := next(
        (path for path in reports if path.name in ("run.db", "summary.json", "report.html")), None
    ):
        raise InputError(f"{reserved} has the name of one of a run's own files. Choose another.")
    baseline_folder = None if baseline is None else folder_of(baseline)
    writable = {
        path: render for path, render in reports.items() if ownership.is_free(path, ownership.is_check)
    }
    try:
        if taken := next((path for path in reports if path not in writable), None):
            raise InputError(f"{taken} holds something other than a check's result. Name another file.")
        if junit and markdown and len(reports) == 1:
            raise InputError("--junit and --markdown name the same file. Give each its own.")
        found = checks.check(folder_of(run), _as_list(require), baseline_folder, tolerance)
    except InputError as error:
        # Overwrite an earlier check's files, or CI would publish its pass as this check's result.
        for path, render in writable.items():
            with suppress(InputError, OSError):
                if path.is_file():
                    files.write_text(
                        path, render(CheckResult((CheckCase("usage", "inconclusive", str(error)),)))
                    )
        raise
    for path, render in reports.items():
        files.write_text(path, render(found))
    return found


def assert_passes(
    run: RunOrPath, *require: Texts, baseline: RunOrPath | None = None, tolerance: float = TOLERANCE
) -> None:
    """For pytest: raise AssertionError unless the run passes. Inconclusive is not a pass."""
    __tracebackhide__ = True
    found = run_check(run, [rule for rules in require for rule in _as_list(rules)], baseline, tolerance)
    if found.status != "pass":
        rows = [f"  {status}  {line}" for status, line in check_report.lines(found)]
        rows += (f"  {line}" for line in check_report.fault_lines(found))
        raise AssertionError("\n".join([f"knowdo check: {found.status}", *rows]))


def _as_list(texts: Texts | None) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())
