"""`knowdo report`, `knowdo compare` and `knowdo check`, the commands that read stored runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from knowdo.cli import options as o
from knowdo.cli.options import print_json, print_path, print_result
from knowdo.core.errors import InputError

_EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


def report(
    run: o.Run,
    charts: Annotated[
        Path | None, Option(metavar="DIR", help="Also write its charts there, as SVG and PNG.")
    ] = None,
    as_json: o.AsJson = False,
) -> None:
    """Show a stored run, and write its report again. For a guard's folder, show its status."""
    from knowdo.api.results import can_rebuild, folder_of, load
    from knowdo.data import guard_db, guard_postgres
    from knowdo.guard.status.window import MOST

    if guard_postgres.is_shared_log(run):
        with guard_postgres.snapshot(guard_postgres.from_environment(), MOST) as path:
            _show_guard(path, as_json)
        return
    folder = folder_of(run)
    if not charts and not can_rebuild(folder) and (folder / guard_db.FILE).is_file():
        _show_guard(folder / guard_db.FILE, as_json)
    elif not charts or can_rebuild(folder):
        _rebuild(folder, as_json)
    elif as_json:
        print_json(load(run).summary)
    if charts:
        if not (written := load(run).save_charts(charts)):
            raise InputError(f"The report of {run} has no chart. Leave out --charts.")
        print_path(f"Charts ({len(written) // 2})", charts, as_json)


def _show_guard(path: Path, as_json: bool) -> None:
    from rich.console import Console

    from knowdo.guard.settings import GuardSettings
    from knowdo.report import terminal
    from knowdo.report.guard import status_report, status_summary

    settings = GuardSettings.model_validate({})
    if as_json:
        print_json(status_summary(path, settings))
    else:
        terminal.show_page(status_report(path, "", settings), Console())


def _rebuild(folder: Path, as_json: bool) -> None:
    from knowdo.api.audit import rebuild_audit, rebuild_sweep
    from knowdo.api.influence import rebuild_influence
    from knowdo.api.scan import rebuild_scan

    result = rebuild_sweep(folder) or rebuild_influence(folder) or rebuild_scan(folder)
    print_result(result or rebuild_audit(folder), as_json)


def compare(
    runs: Annotated[
        list[Path], Argument(metavar="RUN RUN...", help="Runs' folders; the first is the baseline.")
    ],
    metric: Annotated[
        list[str] | None, Option(metavar="NAME", help="Compare only this, such as bandit.regret; repeatable.")
    ] = None,
    price: o.Price = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where the report goes.")] = None,
    as_json: o.AsJson = False,
) -> None:
    """Show how runs differ, item by item, and at what cost."""
    from knowdo.api.compare import run_compare

    print_result(run_compare(runs, metric or (), price, out), as_json)


def check(
    run: o.Run,
    require: Annotated[
        list[str] | None,
        Option(
            metavar="RULE",
            help="A limit, such as 'tools.overcall<=0.1' or 'rules.ID.violations<=0'; repeatable.",
        ),
    ] = None,
    baseline: Annotated[Path | None, Option(metavar="RUN", help="Allow no regression from this run.")] = None,
    tolerance: o.Tolerance = None,
    junit: Annotated[
        Path | None, Option(metavar="FILE", help="The JUnit report. Default: junit.xml in the run's folder.")
    ] = None,
    markdown: Annotated[
        Path | None,
        Option(metavar="FILE", help="The Markdown report. Default: check.md in the run's folder."),
    ] = None,
    as_json: o.AsJson = False,
) -> None:
    """Test a run against limits. The exit status is 0 for pass, 1 for fail and 3 for inconclusive."""
    from rich.console import Console

    from knowdo.analysis.check.result import TOLERANCE
    from knowdo.api.compare import run_check
    from knowdo.api.results import folder_of
    from knowdo.report import terminal

    folder = folder_of(run)
    files = junit or folder / "junit.xml", markdown or folder / "check.md"
    found = run_check(folder, require, baseline, TOLERANCE if tolerance is None else tolerance, *files)
    if as_json:
        print_json(found.summary())
    else:
        terminal.show_check(found, Console())
    raise Exit(_EXIT_STATUS[found.status])
