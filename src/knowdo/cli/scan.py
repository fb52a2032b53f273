"""`knowdo scan`, the command that reads an agent's logs."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from knowdo.cli import options as o
from knowdo.cli.options import print_json, print_path, print_result, stdout_to_stderr


def scan(
    logs: Annotated[list[str], Argument(metavar="FILE...", help="Logs, folders of them, or - for stdin.")],
    rules: o.Rules = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="The column for a role, such as episode=user,day; repeatable."),
    ] = None,
    options: Annotated[
        str | None, Option(metavar="A,B,...", help="Every option that the agent could choose.")
    ] = None,
    by: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Break the rates down by this column; repeatable.")
    ] = None,
    gate: Annotated[
        Path | None,
        Option(metavar="DIR", help="A classifier from `knowdo train gate`, to find needless tool calls."),
    ] = None,
    judge: Annotated[
        str | None,
        Option(metavar="MODEL", help="A model for judged rules, and for plans that code cannot read."),
    ] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="The judge's server.")] = None,
    set_: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting of the judge; repeatable.")
    ] = None,
    max_calls: Annotated[
        int | None, Option(metavar="N", help="How many questions the judge is asked. Default: 200.")
    ] = None,
    max_tokens_total: o.MaxTokens = None,
    export: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write all findings (.csv or .jsonl), and items for audit --data."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder; a scan there is replaced.")
    ] = None,
    ray: o.Ray = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show how the logs are read: formats, counts and one episode.")
    ] = False,
    as_json: o.AsJson = False,
) -> None:
    """Find broken rules and plans, wasted tool calls and lock-in in logs."""
    from knowdo.api.scan import ScanArguments, preview_scan, run_scan
    from knowdo.report.export import paths

    arguments = ScanArguments(
        logs,
        rules=rules,
        columns=o.parse_column_lists(column),
        by=by and ",".join(by),
        settings=o.parse_settings(set_),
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
    if dry_run:
        _print_preview(preview_scan(arguments), as_json)
        return
    with stdout_to_stderr():
        result, items = run_scan(arguments)
    print_result(result, as_json)
    if export:
        print_path("Findings", export, as_json)
    if export and items:
        print_path(f"Items for audit --data ({items:,})", paths(export)[1], as_json)


def _print_preview(preview: dict[str, Any], as_json: bool) -> None:
    from rich.console import Console

    from knowdo.report.preview import show_preview

    if as_json:
        print_json(preview)
    else:
        show_preview(preview, Console())
