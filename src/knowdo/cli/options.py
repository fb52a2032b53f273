"""What the commands share: their common flags, the parsing of those, and the printing of results."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from knowdo.core.errors import InputError

if TYPE_CHECKING:
    from knowdo.api.results import CommandResult
    from knowdo.report.page import Page
    from knowdo.runs.results import Findings

_MODELS = (
    "hf:NAME_OR_FOLDER, gguf:FILE, ollama:NAME, openai:NAME, responses:NAME, anthropic:NAME, "
    "inspect:PROVIDER/NAME, "
    "py:module:function or baseline:random|greedy|try-all|ucb|thompson|bayes|linucb|minimax. "
    "The default is SmolLM2-360M-Instruct, run locally."
)

Tolerance = Annotated[
    float | None, Option(metavar="SHARE", help="The largest regression that still passes. Default: 0.1.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
Model = Annotated[str | None, Argument(metavar="MODEL", help=_MODELS)]
Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
Scenario = Annotated[
    Path | None, Option(metavar="FILE", help="A TOML file with your own task, actions and rewards.")
]
Data = Annotated[
    list[Path] | None, Option(metavar="FILE", help="Your own items, or a MovieLens folder; repeatable.")
]
Column = Annotated[
    list[str] | None, Option(metavar="ROLE=NAME", help="Which column of --data has a role; repeatable.")
]
Judge = Annotated[
    str | None, Option(metavar="MODEL", help="A model to grade open-ended replies. Default: a local grader.")
]
Rules = Annotated[Path | None, Option(metavar="FILE", help="A rules.toml with the agent's own policy.")]
BaseUrl = Annotated[str | None, Option(metavar="URL", help="The server of an API model.")]
Seed = Annotated[int | None, Option(metavar="N", help="The seed of the cases and rewards. Default: 0.")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting from `knowdo list`; repeatable.")
]
Preset = Annotated[str | None, Option(metavar="NAME", help="quick (default) or paper.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="Read options from a TOML file.")]
MaxTokens = Annotated[int | None, Option(metavar="N", help="Stop after this many new tokens.")]
Ray = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Spread the work over a Ray cluster: HOST:PORT, auto or local."),
]
DryRun = Annotated[bool, Option("--dry-run", help="Estimate calls and tokens without calling a model.")]
Price = Annotated[
    list[str] | None,
    Option(metavar="[MODEL=]IN,OUT", help="The price of a million input and output tokens; repeatable."),
]


def complete_probe(incomplete: str) -> list[str]:
    """The shell's completions of a probe's name."""
    from knowdo.probes.registry import PROBES

    return [name for name in PROBES if name.startswith(incomplete)]


def complete_remedy(incomplete: str) -> list[str]:
    """The shell's completions of a remedy's name."""
    from knowdo.remedies.registry import REMEDIES

    return [name for name in REMEDIES if name.startswith(incomplete)]


def parse_settings(texts: list[str] | None) -> dict[str, str]:
    """The values of --set, by key."""
    return dict(map(_setting, texts or ()))


def parse_columns(texts: list[str] | None) -> dict[str, str] | None:
    """The values of --column by role, or None if there are none."""
    return dict(map(_column, texts or ())) or None


def parse_column_lists(texts: list[str] | None) -> dict[str, list[str]]:
    """The values of --column by role, where a role may be given more than once."""
    found: dict[str, list[str]] = {}
    for role, name in map(_column, texts or ()):
        found.setdefault(role, []).append(name)
    return found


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


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send whatever a user's agent or its subprocesses print to stderr, so that --json stays valid."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def print_json(value: Any) -> None:
    """Print a value as indented JSON."""
    print(json.dumps(value, indent=2))


def print_result(result: "CommandResult[Findings | Page]", as_json: bool) -> None:
    """Print a command's results and the path of its report. If it stopped early, raise that after them."""
    from rich.console import Console

    from knowdo.report import terminal
    from knowdo.report.page import Page

    if as_json:
        print_json(result.run.summary)
    elif isinstance(result.report, Page):
        terminal.show_page(result.report, Console())
    else:
        terminal.show_audit(result.report, Console())
    print_path("Report", result.finished().path / "report.html", as_json)


def print_path(label: str, path: Path | str, as_json: bool) -> None:
    """Print where a file was written, or a command that uses it. With --json this goes to stderr."""
    from knowdo.report.page import printable

    print(printable(f"{label}: {path}"), file=sys.stderr if as_json else sys.stdout)
