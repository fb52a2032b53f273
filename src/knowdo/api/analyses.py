"""Comparing stored runs, and gating on them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

from knowdo.analysis import check as checking
from knowdo.analysis import compare as comparing
from knowdo.analysis import scans
from knowdo.analysis.check import CheckCase
from knowdo.api.results import Run, StrPath, folder_of
from knowdo.core.errors import InputError
from knowdo.data import permissions
from knowdo.data.files import expanded
from knowdo.report import check as gate
from knowdo.report import compare as comparison
from knowdo.report import files, ownership
from knowdo.report.page import Page
from knowdo.runs.folders import checked_for_comparison, fresh_folder

Stored = Run | StrPath
Texts = str | Sequence[str]


@dataclass(frozen=True)
class Check:
    """A gate's result. It is true only if the run passed."""

    status: Literal["pass", "fail", "inconclusive"]
    summary: dict[str, Any]

    def __bool__(self) -> bool:
        return self.status == "pass"


def compare(
    *runs: Stored | Sequence[Stored],
    metrics: Texts | None = None,
    prices: Texts | None = None,
    out: StrPath | None = None,
) -> Run:
    """Compare runs with the first. The arguments mirror `knowdo compare`."""
    given = [one for run in runs for one in ([run] if isinstance(run, Run | str | PathLike) else run)]
    return compared(given, listed(metrics), prices, out)[1]


@permissions.scope()
def compared(
    runs: Sequence[Stored], metrics: Sequence[str], prices: Texts | None, out: StrPath | None
) -> tuple[Page, Run]:
    if len(folders := [folder_of(run) for run in runs]) < 2:
        raise InputError("compare needs two runs or more; the first is the baseline.")
    if scanned := scans.loaded(folders):
        if prices:
            raise InputError("--price is for audits; a scan holds no tokens. Leave it out.")
        contrasts = scans.compare(scanned, metrics)
        page, summary = comparison.of_scans(contrasts), contrasts.summary()
    else:
        found = comparing.compare(folders, metrics, prices)
        page, summary = comparison.page(found), found.summary()
    folder = checked_for_comparison(summary, expanded(out)) if out else fresh_folder("compare")
    files.write_page(page, summary, folder)
    return page, Run(folder, summary)


def check(
    run: Stored,
    require: Texts | None = None,
    *,
    baseline: Stored | None = None,
    tolerance: float = checking.TOLERANCE,
    junit: StrPath | None = None,
    markdown: StrPath | None = None,
) -> Check:
    """Gate on a run. The arguments mirror `knowdo check`; a file is written only if it is named."""
    found = checked(run, require, baseline, tolerance, junit, markdown)
    return Check(found.status, found.summary())


@permissions.scope()
def checked(
    run: Stored,
    require: Texts | None,
    baseline: Stored | None,
    tolerance: float,
    junit: StrPath | None = None,
    markdown: StrPath | None = None,
) -> checking.CheckResult:
    reports = {
        expanded(path): render for path, render in ((junit, gate.junit), (markdown, gate.markdown)) if path
    }
    if own := next(
        (path for path in reports if path.name in ("run.db", "summary.json", "report.html")), None
    ):
        raise InputError(f"{own} has the name of one of a run's own files. Choose another.")
    against = None if baseline is None else folder_of(baseline)
    free = {path: render for path, render in reports.items() if ownership.is_free(path, ownership.is_check)}
    try:
        if taken := next((path for path in reports if path not in free), None):
            raise InputError(f"{taken} holds something other than a check's result. Name another file.")
        if junit and markdown and len(reports) == 1:
            raise InputError("--junit and --markdown name the same file. Give each its own.")
        found = checking.check(folder_of(run), listed(require), against, tolerance)
    except InputError as error:
        # An earlier check's pass must not be published for this one.
        for path, render in free.items():
            with suppress(InputError, OSError):
                if path.is_file():
                    files.write_text(
                        path, render(checking.CheckResult((CheckCase("usage", "inconclusive", str(error)),)))
                    )
        raise
    for path, render in reports.items():
        files.write_text(path, render(found))
    return found


def assert_passes(
    run: Stored, *require: Texts, baseline: Stored | None = None, tolerance: float = checking.TOLERANCE
) -> None:
    """For pytest: raise AssertionError unless the run passes. Inconclusive is not a pass."""
    __tracebackhide__ = True
    found = checked(run, [rule for rules in require for rule in listed(rules)], baseline, tolerance)
    if found.status != "pass":
        rows = (f"  {case.status}  {line}" for case, line in zip(found.cases, gate.lines(found), strict=True))
        raise AssertionError("\n".join([f"knowdo check: {found.status}", *rows]))


def listed(texts: Texts | None) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())
