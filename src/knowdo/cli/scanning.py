"""The command that reads logs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from knowdo.cli import options as o
from knowdo.cli.options import point_to, print_json, stdout_to_stderr

if TYPE_CHECKING:
    from knowdo.api.scans import Outcome


def scan(
    logs: Annotated[list[str], Argument(metavar="FILE...", help="Logs, folders of them, or - for stdin.")],
    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="The column for a role, such as episode=user,day; repeatable."),
    ] = None,
    options: Annotated[str | None, Option(metavar="A,B,...", help="All that the agent could choose.")] = None,
    by: Annotated[list[str] | None, Option(metavar="COLUMN", help="Show rates by this; repeatable.")] = None,
    gate: Annotated[
        Path | None, Option(metavar="DIR", help="A trained gate, to find needless calls.")
    ] = None,
    judge: Annotated[str | None, Option(metavar="MODEL", help="Reads the intents that code cannot.")] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="The judge's server.")] = None,
    set_: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting of the judge; repeatable.")
    ] = None,
    max_calls: Annotated[
        int | None, Option(metavar="N", help="How many decisions the judge reads. Default: 200.")
    ] = None,
    max_tokens_total: o.MaxTokens = None,
    export: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write all findings (.csv or .jsonl), and items beside them."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder; a scan there is replaced.")
    ] = None,
    ray: o.Ray = None,
    as_json: o.AsJson = False,
) -> None:
    """Find lock-in, broken intents and wasted calls in logs."""
    from knowdo.api import scans
    from knowdo.report.export import paths

    given = scans.ScanArguments(
        logs,
        columns=o.column_lists(column),
        by=by and ",".join(by),
        settings=o.settings(set_),
        options=options,
        gate=gate,
        judge=judge,
        base_url=base_url,
        max_calls=max_calls,
        max_tokens_total=max_tokens_total,
        export=export,
        ray=ray,
        out=out,
        progress=True,
    )
    with stdout_to_stderr():
        outcome = scans.execute(given)
    show_scan(outcome, as_json)
    if export:
        point_to("Findings", export, as_json)
    if export and outcome.items:
        point_to(f"Items for audit --data ({outcome.items:,})", paths(export)[1], as_json)


def show_scan(outcome: "Outcome", as_json: bool) -> None:
    from rich.console import Console

    from knowdo.report import scan as scanning
    from knowdo.report import terminal
    from knowdo.scans.verdict import summary

    if as_json:
        print_json(summary(outcome.scan))
    else:
        terminal.show_page(scanning.page(outcome.scan), Console())
    if outcome.stop:
        raise outcome.stop
    point_to("Report", outcome.folder / "report.html", as_json)
