"""The `knowdo rules` commands: `init` drafts a rules file, and `check` tries one on logs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from knowdo.cli import options as o
from knowdo.cli.options import print_json, print_path, stdout_to_stderr
from knowdo.core.errors import InputError

if TYPE_CHECKING:
    from knowdo.core.types import Json
    from knowdo.report.page import Page

Column = Annotated[
    list[str] | None,
    Option(metavar="ROLE=NAME", help="The key for a role, such as reward=score; repeatable."),
]

app = Typer(help="Draft and check the rules of an agent's policy.", rich_markup_mode=None)


@app.command()
def init(
    logs: Annotated[list[str], Argument(metavar="LOG...", help="Logs, folders of them, or - for stdin.")],
    out: Annotated[Path, Option(metavar="FILE", help="The file to write. It must be new.")] = Path(
        "rules.toml"
    ),
    column: Column = None,
    judge: Annotated[
        str | None, Option(metavar="MODEL", help="A model to draft rules from the policy's text too.")
    ] = None,
    policy: Annotated[
        Path | None, Option(metavar="FILE", help="The policy's text. Default: the logged system prompt.")
    ] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="The judge's server.")] = None,
    set_: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting of the judge; repeatable.")
    ] = None,
    max_calls: Annotated[
        int | None, Option(metavar="N", min=1, help="Stop after this many new calls.")
    ] = None,
    max_tokens_total: o.MaxTokens = None,
    calls: Annotated[
        Path | None, Option(metavar="DIR", help="The folder of the judge's calls; those there are reused.")
    ] = None,
    as_json: o.AsJson = False,
) -> None:
    """Draft rules from logs: from tool schemas, the agent's habits and, with --judge, its policy."""
    from knowdo.api.rules import JudgeArguments, run_init

    given = JudgeArguments(
        judge, policy, base_url, o.parse_settings(set_), max_calls, max_tokens_total, calls
    )
    with stdout_to_stderr():
        summary, page = run_init(logs, out, o.parse_column_lists(column), given, progress=True)
    _print(summary, page, as_json)
    if summary["calls"]:
        print_path("The judge's calls", summary["calls"], as_json)
    print_path("Rules", out, as_json)


@app.command()
def check(
    rules: Annotated[Path, Argument(metavar="RULES", help="The rules file.")],
    logs: Annotated[
        list[str] | None, Argument(metavar="[LOG...]", help="Logs, folders of them, or - for stdin.")
    ] = None,
    column: Column = None,
    as_json: o.AsJson = False,
) -> None:
    """Compile a rules file, and show where each rule fires in logs and what it never reached."""
    from knowdo.api.rules import run_check

    summary, page = run_check(rules, logs or (), o.parse_column_lists(column), progress=True)
    _print(summary, page, as_json)
    if errors := summary["errors"]:
        raise InputError(errors[0] + (f" It is the first of {len(errors):,} errors." if errors[1:] else ""))


def _print(summary: "Json", page: "Page", as_json: bool) -> None:
    from rich.console import Console

    from knowdo.report import terminal

    if as_json:
        print_json(summary)
    else:
        terminal.show_page(page, Console())
