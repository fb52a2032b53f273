"""The entry point, which turns errors into exit statuses, and the commands influence and list."""

import io
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from knowdo.cli import options as o
from knowdo.cli import rules, train
from knowdo.cli.audit import audit, fix
from knowdo.cli.options import print_json, print_result, stdout_to_stderr
from knowdo.cli.report import check, compare, report
from knowdo.cli.scan import scan
from knowdo.cli.serve import migrate, serve
from knowdo.core.errors import KnowdoError, Stopped
from knowdo.data import permissions

app = typer.Typer(
    help="Measure and close the knowing-doing gap of LLM agents.",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"knowdo {version('knowdo')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def influence(
    model: Annotated[str, Argument(metavar="MODEL", help="A local model, as hf:NAME_OR_FOLDER.")],
    corpus: Annotated[
        list[Path],
        Option(metavar="FILE", help="Its training texts or chats, or a folder of them; repeatable."),
    ],
    queries: Annotated[
        Path, Option(metavar="FILE", help="A table with a question column, and optionally answer and group.")
    ],
    column: Annotated[
        list[str] | None, Option(metavar="ROLE=NAME", help="The column that has a role; repeatable.")
    ] = None,
    set_: o.Set = None,
    seed: Annotated[
        int, Option(metavar="N", help="The seed of the sample that the curvature is fitted on.")
    ] = 0,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder; work there is resumed.")] = None,
    as_json: o.AsJson = False,
) -> None:
    """Rank training documents by their influence on answers. It needs a local model."""
    from knowdo.api.influence import run_influence

    with stdout_to_stderr():
        columns, settings = o.parse_columns(column) or {}, o.parse_settings(set_)
        result = run_influence(model, corpus, queries, columns, settings, seed, out)
    print_result(result, as_json)


def list_(as_json: o.AsJson = False) -> None:
    """Show the probes, remedies and models, with their settings."""
    from rich.console import Console

    from knowdo.cli import listing

    if as_json:
        print_json(listing.catalogue())
    else:
        listing.show(Console())


for _command in (audit, scan, fix, serve, migrate, compare, check, report, influence):
    app.command()(_command)
app.command("list")(list_)
app.add_typer(rules.app, name="rules")
app.add_typer(train.app, name="train")


def _fail(message: str, status: int) -> NoReturn:
    from knowdo.models.secrets import redact
    from knowdo.report.page import printable

    print(f"knowdo: {printable(redact(' '.join(message.splitlines())))}", file=sys.stderr)
    sys.exit(status)


@permissions.scope()
def main() -> NoReturn:
    """Run the command in `sys.argv`. Bad input exits with status 2, and an early stop with 4."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A console that cannot show a name still gets the rest.
            stream.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="knowdo", standalone_mode=False))
    except typer.TyperException as error:
        _fail(f"{error.format_message()} See knowdo --help.", 2)
    except KnowdoError as error:
        _fail(str(error), 4 if isinstance(error, Stopped) else 2)
