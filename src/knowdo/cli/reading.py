"""The commands that read stored runs, and call no model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from knowdo.cli import options as o
from knowdo.cli.influence import show_influence
from knowdo.cli.options import point_to, print_json
from knowdo.cli.playing import show_run, show_sweep
from knowdo.cli.scanning import show_scan
from knowdo.core.errors import InputError

_STATUSES = {"pass": 0, "fail": 1, "inconclusive": 3}


def report(
    run: o.Run,
    charts: Annotated[
        Path | None, Option(metavar="DIR", help="Also write its charts there, as SVG and PNG.")
    ] = None,
    as_json: o.AsJson = False,
) -> None:
    """Show a stored run, and write its report again."""
    from knowdo.api.results import folder_of, load
    from knowdo.runs.folders import is_rebuilt

    if not charts or is_rebuilt(folder_of(run)):
        _rebuild(run, as_json)
    elif as_json:
        print_json(load(run).summary)
    if charts:
        if not (written := load(run).save_charts(charts)):
            raise InputError(f"The report of {run} has no chart. Leave out --charts.")
        point_to(f"Charts ({len(written) // 2})", charts, as_json)


def _rebuild(run: Path, as_json: bool) -> None:
    from knowdo.api import influences, jobs, scans, sweeps

    if swept := sweeps.rebuild(run):
        show_sweep(swept, as_json)
    elif traced := influences.rebuild(run):
        show_influence(*traced, as_json)
    elif scanned := scans.rebuild(run):
        show_scan(scanned, as_json)
    else:
        show_run(jobs.rebuild(run), as_json)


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
    from rich.console import Console

    from knowdo.api import analyses
    from knowdo.report import terminal

    page, found = analyses.compared(runs, metric or (), price, out)
    if as_json:
        print_json(found.summary)
    else:
        terminal.show_page(page, Console())
    point_to("Report", found.path / "report.html", as_json)


def check(
    run: o.Run,
    require: Annotated[
        list[str] | None, Option(metavar="RULE", help="Such as 'tools.overcall<=0.1'; repeatable.")
    ] = None,
    baseline: Annotated[Path | None, Option(metavar="RUN", help="Allow no regression from this run.")] = None,
    tolerance: Annotated[
        float | None,
        Option(metavar="SHARE", help="The regression that is too small to matter. Default: 0.1."),
    ] = None,
    junit: Annotated[
        Path | None, Option(metavar="FILE", help="Default: junit.xml in the run's folder.")
    ] = None,
    markdown: Annotated[
        Path | None, Option(metavar="FILE", help="Default: check.md in the run's folder.")
    ] = None,
    as_json: o.AsJson = False,
) -> None:
    """Gate on a run. The exit status is 0 for pass, 1 for fail and 3 for inconclusive."""
    from rich.console import Console

    from knowdo.analysis.check import TOLERANCE
    from knowdo.api import analyses
    from knowdo.api.results import folder_of
    from knowdo.report import terminal

    folder = folder_of(run)
    files = junit or folder / "junit.xml", markdown or folder / "check.md"
    found = analyses.checked(folder, require, baseline, TOLERANCE if tolerance is None else tolerance, *files)
    if as_json:
        print_json(found.summary())
    else:
        terminal.show_gate(found, Console())
    raise Exit(_STATUSES[found.status])


def list_(as_json: o.AsJson = False) -> None:
    """Show the probes, remedies and models, with their settings."""
    from rich.console import Console

    from knowdo.cli import listing

    if as_json:
        print_json(listing.catalogue())
    else:
        listing.show(Console())
