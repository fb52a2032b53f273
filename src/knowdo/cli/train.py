"""The `knowdo train` commands. Each imports what it needs when it runs."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from typer import Option

from knowdo.cli import tuning, workflows
from knowdo.cli.options import AsJson, Column, columns
from knowdo.core.errors import InputError

if TYPE_CHECKING:
    from knowdo.models.gate import Gate

T = TypeVar("T")

app = typer.Typer(
    help="Train a model, or a helper for the remedies.", add_completion=False, rich_markup_mode=None
)

_LOG_EVERY = 10.0  # seconds
_FIGURES = {
    "accuracy": "Right about needing a tool",
    "majority": "  always the commoner answer",
    "balanced_accuracy": "  both sorts counting equally",
    "three_way_accuracy": "Right about the class",
    "three_way_majority": "  always the commonest class",
    "calibration_error": "Expected calibration error",
    "corrections_accuracy": "Right about unseen corrections",
}


@app.callback()
def _group() -> None:
    pass


for _command in (tuning.sft, tuning.ppo, tuning.grpo, tuning.verifier, workflows.workflows):
    app.command()(_command)


@app.command()
def gate(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for gate.json; a gate there is replaced.")],
    data: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE", help="Your own labels, or a guard's trail; repeatable. Default: generated tasks."
        ),
    ] = None,
    column: Column = None,
    embedder: Annotated[
        str | None, Option(metavar="NAME", help="An encoder's hub name or folder. Default: all-MiniLM-L6-v2.")
    ] = None,
    samples: Annotated[
        int | None, Option(metavar="N", help="Tasks to learn from. Default: all of --data, or 1,944.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Fixes the tasks and the folds.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Train a classifier of whether a request needs a tool."""
    tuning.needs_extra("sklearn")
    if column and not data:
        raise InputError("--column names a column of --data, and there is none.")
    from knowdo.files.paths import expanded
    from knowdo.files.source import Source
    from knowdo.models.embedder import DEFAULT_EMBEDDER
    from knowdo.models.gate import FILE, FORMAT
    from knowdo.report.wording import printable
    from knowdo.train.gate import train_gate

    folder = expanded(out)
    source = Source(tuple(map(expanded, data)), columns(column) or {}) if data else None
    name = DEFAULT_EMBEDDER if embedder is None else embedder.removeprefix("hf:")
    trained = train_gate(folder, source, name, samples, seed, _logged)
    if as_json:
        summary = trained.model_dump(
            mode="json", include={"classes", "trained_on", "held_out"}, exclude={"trained_on": {"seen"}}
        )
        print(json.dumps({"format": FORMAT, "digest": trained.digest, **summary}, indent=2))
    else:
        print(printable("\n".join(_lines(trained))))
    print(printable(f"Gate: {folder / FILE}"), file=sys.stderr if as_json else sys.stdout)


def _logged(items: Sequence[T]) -> Iterator[T]:
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last >= _LOG_EVERY:
            last = time.monotonic()
            print(f"embedding: {done / len(items):.0%}", file=sys.stderr, flush=True)
        yield item


def _lines(trained: "Gate") -> Iterator[str]:
    from knowdo.core.results import ROUGH_BELOW, Figure

    basis, held_out = trained.trained_on, trained.held_out
    total = sum(basis.rows.values())
    counts = ", ".join(f"{count:,} {label}" for label, count in basis.rows.items())
    yield f"Trained on {total:,} tasks of {basis.families:,} families: {counts}."
    yield "\nOn held-out families, with 95% intervals:"
    for key, title in _FIGURES.items():
        if estimate := held_out.get(key):
            rough = f" (rough: under {ROUGH_BELOW})" if estimate.rough else ""
            yield f"  {title:<31}{Figure(estimate)!s:<22} n = {estimate.n:,}{rough}"
    yield ""
    if not held_out["balanced_accuracy"].above(0.5):
        yield "This gate is not clearly better than chance. Give it more rows before you rely on it."
    prior = Figure(held_out["majority"]).number(1 - basis.rows["internal"] / total)
    yield f"Its chances assume that {prior} of requests need a tool, as in these labels."
    if basis.source == "built-in" and "corrections_accuracy" not in held_out:
        yield "It has seen generated tasks only. For your own requests, train it with --data."
    yield from (f"Note: {note}" for note in basis.notes)
