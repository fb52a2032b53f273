"""The commands. Each imports what it needs when it runs, so that `--help` stays quick."""

import io
import sys
from typing import Annotated, NoReturn

import typer
from typer import Option

from knowdo.cli import influence, playing, reading, scanning, serving, train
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


for _command in (
    playing.audit,
    scanning.scan,
    playing.fix,
    serving.serve,
    reading.compare,
    reading.check,
    reading.report,
    influence.influence,
):
    app.command()(_command)
app.command("list")(reading.list_)
app.add_typer(train.app, name="train")


def _fail(message: str, status: int) -> NoReturn:
    from knowdo.models.secrets import redact
    from knowdo.report.page import printable

    print(f"knowdo: {printable(redact(' '.join(message.splitlines())))}", file=sys.stderr)
    sys.exit(status)


@permissions.scope()
def main() -> NoReturn:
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
