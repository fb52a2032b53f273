"""What the commands share: their common options, and keeping stdout for the result."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from knowdo.core.errors import InputError

_MODELS = (
    "hf:NAME_OR_FOLDER, gguf:FILE, ollama:NAME, openai:NAME, responses:NAME, anthropic:NAME, "
    "inspect:PROVIDER/NAME, "
    "py:module:function or baseline:random|greedy|try-all|ucb|thompson|bayes|linucb|minimax. "
    "The default is SmolLM2-360M-Instruct, run locally."
)

AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
Model = Annotated[str | None, Argument(metavar="MODEL", help=_MODELS)]
Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
Scenario = Annotated[Path | None, Option(metavar="FILE", help="Your own choice problem, in TOML.")]
Data = Annotated[
    list[Path] | None, Option(metavar="FILE", help="Your own items, or a MovieLens folder; repeatable.")
]
Column = Annotated[
    list[str] | None, Option(metavar="ROLE=NAME", help="The column of --data for a role; repeatable.")
]
Judge = Annotated[str | None, Option(metavar="MODEL", help="Grades free replies. Default: a local grader.")]
BaseUrl = Annotated[str | None, Option(metavar="URL", help="The server of an API model.")]
Seed = Annotated[int | None, Option(metavar="N", help="Fixes the cases and rewards. Default: 0.")]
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
DryRun = Annotated[bool, Option("--dry-run", help="Estimate calls and tokens; call nothing.")]
Price = Annotated[
    list[str] | None,
    Option(metavar="[MODEL=]IN,OUT", help="The price of a million input and output tokens; repeatable."),
]


def probe_names(incomplete: str) -> list[str]:
    from knowdo.probes.registry import PROBES

    return [name for name in PROBES if name.startswith(incomplete)]


def remedy_names(incomplete: str) -> list[str]:
    from knowdo.remedies.registry import REMEDIES

    return [name for name in REMEDIES if name.startswith(incomplete)]


def settings(texts: list[str] | None) -> dict[str, str]:
    return dict(map(_setting, texts or ()))


def columns(texts: list[str] | None) -> dict[str, str] | None:
    return dict(map(_column, texts or ())) or None


def column_lists(texts: list[str] | None) -> dict[str, list[str]]:
    """Where a role may be given more than once."""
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


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def point_to(what: str, path: Path, as_json: bool) -> None:
    from knowdo.report.page import printable

    print(printable(f"{what}: {path}"), file=sys.stderr if as_json else sys.stdout)
