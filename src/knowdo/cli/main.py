"""The commands. Each imports what it needs when it runs, so that `--help` stays quick."""

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from knowdo.core.errors import InputError, KnowdoError, Stopped

if TYPE_CHECKING:
    from knowdo.api import Outcome

app = typer.Typer(
    help="Measure the knowing-doing gap of LLM agents.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
_MODELS = (
    "hf:NAME_OR_FOLDER, openai:NAME, responses:NAME, anthropic:NAME, py:module:function or "
    "baseline:random|greedy|try-all|ucb|thompson|linucb|minimax. "
    "The default is SmolLM2-360M-Instruct, run locally."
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


@app.command()
def audit(
    model: Annotated[str | None, Argument(metavar="MODEL", help=_MODELS)] = None,
    probe: Annotated[
        list[str] | None, Option(metavar="NAME", help="A probe; repeatable. Default: all.")
    ] = None,
    scenario: Annotated[Path | None, Option(metavar="FILE", help="Your own choice problem, in TOML.")] = None,
    data: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Your own items, or a MovieLens folder; repeatable.")
    ] = None,
    column: Annotated[
        list[str] | None, Option(metavar="ROLE=NAME", help="The column of --data for a role; repeatable.")
    ] = None,
    judge: Annotated[
        str | None, Option(metavar="MODEL", help="Grades free replies. Default: a local grader.")
    ] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="The server of an API model.")] = None,
    samples: Annotated[int | None, Option(metavar="N", help="Episodes or items for each probe.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Fixes the cases and rewards. Default: 0.")] = None,
    set_: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting from `knowdo list`; repeatable."),
    ] = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="quick (default) or paper.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="Read options from a TOML file.")] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder; a run there is resumed.")
    ] = None,
    max_calls: Annotated[int | None, Option(metavar="N", help="Stop after this many new calls.")] = None,
    max_tokens_total: Annotated[
        int | None, Option(metavar="N", help="Stop after this many new tokens.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Estimate calls and tokens; call nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Probe a model and write a report."""
    from rich.console import Console

    from knowdo import api
    from knowdo.report import terminal

    given = {
        "model": model,
        "probes": ",".join(probe) if probe else None,
        "scenario": scenario,
        "data": data or None,
        "columns": dict(map(_column, column or ())) or None,
        "judge": judge,
        "base_url": base_url,
        "samples": samples,
        "seed": seed,
        "settings": dict(map(_setting, set_ or ())),
        "preset": preset,
        "out": out,
        "max_calls": max_calls,
        "max_tokens_total": max_tokens_total,
    }
    with _stdout_to_stderr():
        job = api.prepare(given, config)
        outcome = api.dry_run(job) if dry_run else api.execute(job, progress=True)
    if isinstance(outcome, api.Outcome):
        _show(outcome, as_json)
    elif as_json:
        print(json.dumps(outcome, indent=2))
    else:
        terminal.show_estimate(outcome, Console())


@app.command()
def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A run's folder.")], as_json: AsJson = False
) -> None:
    """Show a stored run, and write its report again."""
    from knowdo import api

    _show(api.rebuild(run), as_json)


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """Show the probes and models, with their settings."""
    from rich.console import Console

    from knowdo.cli import listing

    if as_json:
        print(json.dumps(listing.catalogue(), indent=2))
    else:
        listing.show(Console())


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Whatever a user's agent or its subprocesses print stays out of --json."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"Cannot read --set {text!r}. Write KEY=VALUE, such as arms=5.")
    return key.strip().replace("-", "_"), value if key.endswith("stop") else value.strip()


def _column(text: str) -> tuple[str, str]:
    role, _, name = text.partition("=")
    if not role.strip() or not name.strip():
        raise InputError(f"Cannot read --column {text!r}. Write ROLE=NAME, such as question=prompt.")
    return role.strip(), name.strip()


def _show(outcome: "Outcome", as_json: bool) -> None:
    from rich.console import Console

    from knowdo.report import terminal
    from knowdo.report.wording import printable

    if as_json:
        print(json.dumps(outcome.findings.summary(), indent=2))
    else:
        terminal.show(outcome.findings, Console())
    if outcome.stop:
        raise outcome.stop
    print(printable(f"Report: {outcome.folder / 'report.html'}"), file=sys.stderr if as_json else sys.stdout)


def _fail(message: str, status: int) -> NoReturn:
    from knowdo.models.secrets import redact
    from knowdo.report.wording import printable

    print(f"knowdo: {printable(redact(' '.join(message.splitlines())))}", file=sys.stderr)
    sys.exit(status)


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
