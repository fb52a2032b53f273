"""The `knowdo train` commands."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from typer import Argument, Option

from knowdo.cli import options as o
from knowdo.cli.options import print_json, print_path, stdout_to_stderr
from knowdo.core.errors import InputError, unknown_name
from knowdo.core.extras import require

if TYPE_CHECKING:
    from knowdo.api.results import CommandResult
    from knowdo.models.gate import Gate
    from knowdo.report.page import Page
    from knowdo.train.job import TrainingJob

T = TypeVar("T")
_LOG_EVERY = 10.0  # seconds between lines of progress
_DEFAULT_MINUTES = 10.0
_GATE_FIGURES = {
    "accuracy": "Right about needing a tool",
    "majority": "  majority baseline",
    "balanced_accuracy": "  balanced accuracy",
    "three_way_accuracy": "Right about the class",
    "three_way_majority": "  majority baseline",
    "calibration_error": "Expected calibration error",
    "corrections_accuracy": "Right about unseen corrections",
}

Model = Annotated[str, Argument(metavar="MODEL", help="The model to start from, as hf:NAME_OR_FOLDER.")]
World = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The environment: bandit, ucb, contextual, tictactoe, reasoning (sft, ppo) or premise (sft).",
    ),
]
Data = Annotated[
    list[Path] | None,
    Option(
        metavar="FILE", help="Conversations (sft), logged choices (grpo), or data for --world; repeatable."
    ),
]
Steps = Annotated[int | None, Option(metavar="N", min=1, help="Train for this many steps.")]
Minutes = Annotated[
    float | None, Option(metavar="N", help="Train for this many minutes instead. Default: 10.")
]
Out = Annotated[Path | None, Option(metavar="DIR", help="The new model's folder; a run there is resumed.")]
Probe = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Another probe to audit on before and after training; repeatable."),
]
Export = Annotated[
    Path | None, Option(metavar="FILE", help="Write the examples as chat JSON Lines, without training.")
]
Seed = Annotated[int, Option(metavar="N", help="The seed of the training cases and of sampling.")]


app = typer.Typer(
    help="Train a model, or a helper for the remedies.", add_completion=False, rich_markup_mode=None
)


@app.callback()
def _group() -> None:
    pass


@app.command()
def rules(
    model: Annotated[
        str | None,
        Argument(
            metavar="MODEL", help="The model to start from, as hf:NAME_OR_FOLDER. Default: that of --run."
        ),
    ] = None,
    run: Annotated[
        Path | None, Option(metavar="DIR", help="An audit by the rules probe, whose mistakes are stressed.")
    ] = None,
    data: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Your logs or items; repeatable. Default: the built-in cases."),
    ] = None,
    rules: o.Rules = None,
    column: o.Column = None,
    steps: Steps = None,
    minutes: Minutes = None,
    out: Out = None,
    export: Export = None,
    format_: Annotated[
        str | None,
        Option(
            "--format", metavar="NAME", help="For --export: openai (default), openai-dpo, trl or trl-dpo."
        ),
    ] = None,
    seed: Seed = 0,
    set_: o.Set = None,
    as_json: o.AsJson = False,
) -> None:
    """Train a model to keep its rules. It is audited before and after, on held-out cases."""
    _check_flags(steps, minutes, out, export)
    if export and steps:
        raise InputError("--export writes each example of this data once. Leave out --steps.")
    if format_ and not export:
        raise InputError("--format is the format of --export. Add that, or drop it.")
    from knowdo.api.training_export import write_rows
    from knowdo.data.files import expand_user
    from knowdo.train.rules.job import RulesOptions, make_rules_job, rules_export

    columns, settings = o.parse_columns(column) or {}, o.parse_settings(set_)
    options = RulesOptions(model, run, data or (), rules, columns, seed, settings)
    if export:
        rows, notes = rules_export(options, format_ or "openai")
        _print_export(write_rows(rows, expand_user(export)), notes, export, as_json)
    else:
        _require_train_extra("accelerate", "peft", "psutil")
        _run_job(make_rules_job(options), steps, minutes, out, as_json)


@app.command()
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
    """Fine-tune a model on examples. They are an expert's moves, its own judgements, or your chats."""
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


@app.command()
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
            autocompletion=o.complete_remedy,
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
    """Train a model with PPO on the rewards of its own episodes."""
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


@app.command()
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
    """Train a model with GRPO to match an expert or a log."""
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


@app.command()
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
    """Train a judge of solution steps. It is for best-of-n, tree-search, adaptive and ppo."""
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


@app.command()
def recipe(
    name: Annotated[
        str | None,
        Argument(
            metavar="RECIPE",
            help="A built-in recipe's name, or a TOML file. Default: list the built-in ones.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        Argument(
            metavar="MODEL", help="The model to start from, as hf:NAME_OR_FOLDER. Default: the recipe's."
        ),
    ] = None,
    out: Out = None,
    set_: o.Set = None,
    as_json: o.AsJson = False,
) -> None:
    """Run a chain of training runs whose settings are known to work."""
    _require_train_extra("accelerate", "peft", "psutil")
    from knowdo.api.train import train_recipe
    from knowdo.data.files import expand_user
    from knowdo.train.recipe import built_in_recipes, load_recipe

    if name is None:
        if out or set_:
            raise InputError(f"Name a recipe: {', '.join(built_in_recipes())}, or a TOML file.")
        listed = {
            key: {"about": load_recipe(key).about, "file": str(path)}
            for key, path in built_in_recipes().items()
        }
        if as_json:
            print_json({"format": 1, "recipes": listed})
        else:
            print("\n".join(f"{key}: {one['about']}\n  {one['file']}" for key, one in listed.items()))
        return
    loaded = load_recipe(name, model, o.parse_settings(set_))
    _check_flags(None, None, out, None)
    assert out
    with stdout_to_stderr():
        result = train_recipe(loaded, expand_user(out))
    _print_result(result, as_json)


@app.command()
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


@app.command()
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
    _require_train_extra("sklearn")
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
    _check_flags(steps, minutes, out, export)
    _require_train_extra("accelerate", "peft", "psutil")
    from knowdo.api import train as training
    from knowdo.data.files import expand_user
    from knowdo.train.job import TrainOptions, make_job

    options = TrainOptions(
        algorithm,
        model=model,
        world=world,
        seed=seed,
        scenario=scenario,
        preset=preset,
        data=data or (),
        columns=o.parse_columns(column) or {},
        probes=[name.strip() for names in probe or () for name in names.split(",")],
        remedies=with_ or (),
        settings=o.parse_settings(set_),
        export=export and expand_user(export),
        out=out and expand_user(out),
    )
    job = make_job(options)
    if export:
        _print_export(training.export(job, steps, expand_user(export)), job.notes, export, as_json)
    else:
        _run_job(job, steps, minutes, out, as_json)


def _check_flags(steps: int | None, minutes: float | None, out: Path | None, export: Path | None) -> None:
    if steps and minutes is not None:
        raise InputError("Give --steps or --minutes, and not both.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError("--minutes must be a number above 0.")
    if export and (out or minutes):
        raise InputError("--export trains nothing. Leave out --out and --minutes.")
    if not export and not out:
        raise InputError("Name the new model's folder with --out DIR.")


def _print_export(count: int, notes: Sequence[str], path: Path, as_json: bool) -> None:
    from knowdo.report.page import printable
    from knowdo.scans.scope import count_of

    if as_json:
        print_json({"format": 1, "conversations": count, "notes": notes})
    for note in notes:
        print(printable(note), file=sys.stderr)
    print_path(count_of(count, "conversation"), path, as_json)


def _run_job(
    job: "TrainingJob", steps: int | None, minutes: float | None, out: Path | None, as_json: bool
) -> None:
    from knowdo.api import train as training
    from knowdo.data.files import expand_user
    from knowdo.train.engine.loop import TrainingLength

    assert out
    with stdout_to_stderr():
        result = training.train(job, TrainingLength(steps, minutes or _DEFAULT_MINUTES), expand_user(out))
    _print_result(result, as_json)


def _print_result(result: "CommandResult[Page] | None", as_json: bool) -> None:
    from rich.console import Console

    from knowdo.report import terminal

    if result:
        if as_json:
            print_json(result.run.summary)
        else:
            terminal.show_page(result.report, Console())
        print_path("Model", Path(f"hf:{result.run.path}"), as_json)
        print_path("Report", result.run.path / "report.html", as_json)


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


def _require_train_extra(*modules: str) -> None:
    require("train", "Training", "torch", "transformers", *modules)
