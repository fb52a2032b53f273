"""`knowdo train workflows` and `knowdo train gate`, which make files for remedies."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Argument, Option

from knowdo.cli import options as o
from knowdo.cli.options import print_json, print_path
from knowdo.core.errors import InputError, unknown_name
from knowdo.core.extras import require

if TYPE_CHECKING:
    from knowdo.models.gate import Gate

T = TypeVar("T")
_LOG_EVERY = 10.0  # seconds between lines of progress
_GATE_FIGURES = {
    "accuracy": "Right about needing a tool",
    "majority": "  majority baseline",
    "balanced_accuracy": "  balanced accuracy",
    "three_way_accuracy": "Right about the class",
    "three_way_majority": "  majority baseline",
    "calibration_error": "Expected calibration error",
    "corrections_accuracy": "Right about unseen corrections",
}


def workflows(
    sources: Annotated[
        list[str],
        Argument(
            metavar="FILE...", help="Logs as for scan, runs of the routines probe, or a guard's folder."
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The TOML file to write.")],
    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="The field for reward, task or episode; repeatable."),
    ] = None,
    min_reward: Annotated[
        float | None, Option(metavar="X", help="The lowest reward that counts as a success. Default: 1.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the file even if it was edited.")] = False,
    as_json: o.AsJson = False,
) -> None:
    """Extract routines of tool calls from successful episodes. They are for workflow-memory."""
    from knowdo.data.files import expand_user
    from knowdo.data.workflows import FORMAT, check_replaceable, write_workflows
    from knowdo.report.page import printable
    from knowdo.train.workflows import COLUMN_ROLES, induce_workflows

    path, columns, last = expand_user(out), o.parse_column_lists(column), time.monotonic()
    for role in columns.keys() - set(COLUMN_ROLES):
        raise unknown_name("role", role, COLUMN_ROLES)
    if min_reward is not None and not math.isfinite(min_reward):
        raise InputError("--min-reward must be a finite number.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file, such as {path / 'workflows.toml'}.")

    def progress(done: int, total: int) -> None:
        nonlocal last
        if total and time.monotonic() - last >= _LOG_EVERY:
            last = time.monotonic()
            print(f"reading: {done / total:.0%}", file=sys.stderr, flush=True)

    if not force:
        check_replaceable(path)
    induced = induce_workflows(sources, columns, min_reward, progress)
    if not force:
        check_replaceable(path)  # reading may have taken minutes
    write_workflows(path, induced.routines)
    counts = {
        "episodes": induced.episodes,
        "used": induced.successes,
        "routines": len(induced.routines),
        "nested": sum(any(step.nested for step in routine.steps) for routine in induced.routines),
    }
    if as_json:
        print_json({"format": FORMAT, "counts": counts, "notes": list(induced.notes)})
    else:
        line = (
            "{routines:,} routine(s), {nested:,} built from others, from {used:,} of {episodes:,} episodes."
        )
        print(printable("\n".join([line.format(**counts), *(f"Note: {note}" for note in induced.notes)])))
    print_path("Routines", path, as_json)


def gate(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for gate.json; a gate there is replaced.")],
    data: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Your own labels, or a guard's decision log; repeatable. Default: generated tasks.",
        ),
    ] = None,
    column: o.Column = None,
    embedder: Annotated[
        str | None, Option(metavar="NAME", help="An encoder's hub name or folder. Default: all-MiniLM-L6-v2.")
    ] = None,
    samples: Annotated[
        int | None, Option(metavar="N", help="Tasks to learn from. Default: all of --data, or 1,944.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of the tasks and the folds.")] = 0,
    as_json: o.AsJson = False,
) -> None:
    """Train a classifier of whether a request needs a tool."""
    require_train_extra("sklearn")
    if column and not data:
        raise InputError("--column names a column of --data, and there is none.")
    from knowdo.data.files import Source, expand_user
    from knowdo.models.embedder import DEFAULT_EMBEDDER
    from knowdo.models.gate import FILE, FORMAT
    from knowdo.report.page import printable
    from knowdo.train.gate.training import train_gate

    folder = expand_user(out)
    source = Source(tuple(map(expand_user, data)), o.parse_columns(column) or {}) if data else None
    name = DEFAULT_EMBEDDER if embedder is None else embedder.removeprefix("hf:")
    trained = train_gate(folder, source, name, samples, seed, _with_progress)
    if as_json:
        summary = trained.model_dump(
            mode="json", include={"classes", "trained_on", "held_out"}, exclude={"trained_on": {"seen"}}
        )
        print_json({"format": FORMAT, "digest": trained.digest, **summary})
    else:
        print(printable("\n".join(_gate_report(trained))))
    print_path("Gate", folder / FILE, as_json)


def _with_progress(items: Sequence[T]) -> Iterator[T]:
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last >= _LOG_EVERY:
            last = time.monotonic()
            print(f"embedding: {done / len(items):.0%}", file=sys.stderr, flush=True)
        yield item


def _gate_report(trained: "Gate") -> Iterator[str]:
    from knowdo.core.results import ROUGH_BELOW, Figure

    data, held_out = trained.trained_on, trained.held_out
    total = sum(data.rows.values())
    counts = ", ".join(f"{count:,} {label}" for label, count in data.rows.items())
    yield f"Trained on {total:,} tasks of {data.families:,} families: {counts}."
    yield "\nOn held-out families, with 95% intervals:"
    for key, title in _GATE_FIGURES.items():
        if estimate := held_out.get(key):
            rough = f" (rough: under {ROUGH_BELOW})" if estimate.rough else ""
            yield f"  {title:<31}{Figure(estimate)!s:<22} n = {estimate.n:,}{rough}"
    yield ""
    if not held_out["balanced_accuracy"].above(0.5):
        yield "This gate is not clearly better than chance. Give it more rows before you rely on it."
    prior = Figure(held_out["majority"]).number(1 - data.rows["internal"] / total)
    yield f"Its probabilities assume that {prior} of requests need a tool, as in these labels."
    if data.source == "built-in" and "corrections_accuracy" not in held_out:
        yield "It has seen built-in requests only. For your own requests, train it with --data."
    yield from (f"Note: {note}" for note in data.notes)


def require_train_extra(*modules: str) -> None:
    """Raise InputError unless PyTorch, transformers and these modules are installed."""
    require("train", "Training", "torch", "transformers", *modules)
