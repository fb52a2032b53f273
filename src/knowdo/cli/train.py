"""The `knowdo train` commands that train a language model."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from knowdo.cli import options as o
from knowdo.cli.options import print_json, print_path, stdout_to_stderr
from knowdo.cli.train_remedies import gate, require_train_extra, workflows
from knowdo.core.errors import InputError

if TYPE_CHECKING:
    from knowdo.api.results import CommandResult
    from knowdo.report.page import Page
    from knowdo.train.job import TrainingJob

_DEFAULT_MINUTES = 10.0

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
        require_train_extra("accelerate", "peft", "psutil")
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
    require_train_extra("accelerate", "peft", "psutil")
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


app.command()(workflows)
app.command()(gate)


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
    require_train_extra("accelerate", "peft", "psutil")
    from knowdo.api import train as training
    from knowdo.data.files import expand_user
    from knowdo.train.job import TrainOptions
    from knowdo.train.resolve import make_job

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
