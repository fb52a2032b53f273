"""The `knowdo train` commands. Each imports what it needs when it runs."""

import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from typer import Argument, Option

from knowdo.cli import options as o
from knowdo.cli.options import AsJson, Column, column_lists, columns, point_to, print_json, stdout_to_stderr
from knowdo.core.errors import InputError, unknown_name
from knowdo.core.extras import require

_LOG_EVERY = 10.0  # seconds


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
        float | None, Option(metavar="X", help="The least reward of a success. Default: 1.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the file even if it was edited.")] = False,
    as_json: AsJson = False,
) -> None:
    """Induce routines of tool calls from successful episodes, for workflow-memory."""
    from knowdo.data.files import expanded
    from knowdo.data.workflows import FORMAT, check_replaceable, write_workflows
    from knowdo.report.page import printable
    from knowdo.train.workflows import ROLES, from_sources

    path, columns, last = expanded(out), column_lists(column), time.monotonic()
    for role in columns.keys() - set(ROLES):
        raise unknown_name("role", role, ROLES)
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
    induced = from_sources(sources, columns, min_reward, progress)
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
    point_to("Routines", path, as_json)


DEFAULT_MINUTES = 10.0

Model = Annotated[str, Argument(metavar="MODEL", help="The model to start from, as hf:NAME_OR_FOLDER.")]
World = Annotated[
    str | None,
    Option(metavar="NAME", help="bandit, contextual or tictactoe; also reasoning (sft, ppo), premise (sft)."),
]
Data = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help="Conversations (sft), logged choices (grpo), or a world's data; repeatable."),
]
Steps = Annotated[int | None, Option(metavar="N", min=1, help="Train for this many steps.")]
Minutes = Annotated[float | None, Option(metavar="N", help="Or for this long. Default: 10.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The new model's folder; a run there is resumed.")]
Probe = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Audit on this before and after, besides the world; repeatable."),
]
Export = Annotated[
    Path | None, Option(metavar="FILE", help="Write the lessons as chat JSON Lines, and train nothing.")
]
Seed = Annotated[int, Option(metavar="N", help="Fixes the training cases and draws.")]


def sft(
    model: Model,
    world: World = None,
    scenario: o.Scenario = None,
    data: Data = None,
    column: o.Column = None,
    steps: Steps = None,
    minutes: Minutes = None,
    out: Out = None,
    export: Export = None,
    probe: Probe = None,
    seed: Seed = 0,
    set_: o.Set = None,
    preset: o.Preset = None,
    as_json: o.AsJson = False,
) -> None:
    """Teach a model a teacher's moves, its own judgement, or your conversations."""
    _train(
        "sft",
        model,
        world,
        steps,
        minutes,
        out,
        as_json,
        scenario=scenario,
        data=data,
        column=column,
        export=export,
        probe=probe,
        seed=seed,
        set_=set_,
        preset=preset,
    )


def ppo(
    model: Model,
    world: World = None,
    scenario: o.Scenario = None,
    data: Data = None,
    with_: Annotated[
        list[str] | None,
        Option(
            "--with",
            metavar="REMEDY",
            autocompletion=o.remedy_names,
            help="A remedy for the rollouts; repeatable.",
        ),
    ] = None,
    steps: Steps = None,
    minutes: Minutes = None,
    out: Out = None,
    probe: Probe = None,
    seed: Seed = 0,
    set_: o.Set = None,
    preset: o.Preset = None,
    as_json: o.AsJson = False,
) -> None:
    """Train a model on the rewards of its own episodes."""
    _train(
        "ppo",
        model,
        world,
        steps,
        minutes,
        out,
        as_json,
        scenario=scenario,
        data=data,
        with_=with_,
        probe=probe,
        seed=seed,
        set_=set_,
        preset=preset,
    )


def grpo(
    model: Model,
    world: World = None,
    scenario: o.Scenario = None,
    data: Data = None,
    column: o.Column = None,
    steps: Steps = None,
    minutes: Minutes = None,
    out: Out = None,
    probe: Probe = None,
    seed: Seed = 0,
    set_: o.Set = None,
    preset: o.Preset = None,
    as_json: o.AsJson = False,
) -> None:
    """Reward a model's answers for matching an expert's or a log's."""
    _train(
        "grpo",
        model,
        world,
        steps,
        minutes,
        out,
        as_json,
        scenario=scenario,
        data=data,
        column=column,
        probe=probe,
        seed=seed,
        set_=set_,
        preset=preset,
    )


def verifier(
    model: Model,
    world: Annotated[
        str | None, Option(metavar="NAME", help="reasoning, to judge solutions that are sampled for it.")
    ] = None,
    data: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE", help="Labelled solutions or, with --world, questions and answers; repeatable."
        ),
    ] = None,
    column: o.Column = None,
    steps: Steps = None,
    minutes: Minutes = None,
    out: Out = None,
    export: Export = None,
    seed: Seed = 0,
    set_: o.Set = None,
    as_json: o.AsJson = False,
) -> None:
    """Teach a model to judge the steps of a solution, for best-of-n, tree-search, adaptive and ppo."""
    _train(
        "verifier",
        model,
        world,
        steps,
        minutes,
        out,
        as_json,
        data=data,
        column=column,
        export=export,
        seed=seed,
        set_=set_,
    )


def needs_extra(*modules: str) -> None:
    require("train", "Training", "torch", "transformers", *modules)


def _train(
    algorithm: str,
    model: str,
    world: str | None,
    steps: int | None,
    minutes: float | None,
    out: Path | None,
    as_json: bool,
    *,
    data: list[Path] | None,
    seed: int,
    set_: list[str] | None,
    scenario: Path | None = None,
    column: list[str] | None = None,
    with_: list[str] | None = None,
    export: Path | None = None,
    probe: list[str] | None = None,
    preset: str | None = None,
) -> None:
    """Check the flags that the four commands share, and then train or export."""
    if steps and minutes is not None:
        raise InputError("Give --steps or --minutes, and not both.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError("--minutes must be a number above 0.")
    if export and (out or minutes):
        raise InputError("--export trains nothing. Leave out --out and --minutes.")
    if not export and not out:
        raise InputError("Name the new model's folder with --out DIR.")
    needs_extra("accelerate", "peft", "psutil")
    from rich.console import Console

    from knowdo.api import training
    from knowdo.data.files import expanded
    from knowdo.report import terminal
    from knowdo.report.page import printable
    from knowdo.scans.verdict import counted
    from knowdo.train.engine.loop import Length
    from knowdo.train.job import TrainOptions, make_job

    asked = TrainOptions(
        algorithm,
        model=model,
        world=world,
        seed=seed,
        scenario=scenario,
        preset=preset,
        data=data or (),
        columns=o.columns(column) or {},
        probes=[name.strip() for names in probe or () for name in names.split(",")],
        remedies=with_ or (),
        settings=o.settings(set_),
        export=export and expanded(export),
    )
    job = make_job(asked)
    if export:
        count = training.export(job, steps, expanded(export))
        if as_json:
            print_json({"format": 1, "conversations": count, "notes": job.notes})
        for note in job.notes:
            print(printable(note), file=sys.stderr)
        point_to(counted(count, "conversation"), export, as_json)
        return
    assert out
    with stdout_to_stderr():
        done = training.train(job, Length(steps, minutes or DEFAULT_MINUTES), expanded(out))
    if done:
        page, run = done
        print_json(run.summary) if as_json else terminal.show_page(page, Console())
        point_to("Model", Path(f"hf:{run.path}"), as_json)
        point_to("Report", run.path / "report.html", as_json)


if TYPE_CHECKING:
    from knowdo.models.gate import Gate

T = TypeVar("T")

app = typer.Typer(
    help="Train a model, or a helper for the remedies.", add_completion=False, rich_markup_mode=None
)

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


for _command in (sft, ppo, grpo, verifier, workflows):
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
    needs_extra("sklearn")
    if column and not data:
        raise InputError("--column names a column of --data, and there is none.")
    from knowdo.data.files import Source, expanded
    from knowdo.models.embedder import DEFAULT_EMBEDDER
    from knowdo.models.gate import FILE, FORMAT
    from knowdo.report.page import printable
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
