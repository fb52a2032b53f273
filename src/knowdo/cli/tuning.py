"""The commands that train a model's weights. Each imports what it needs when it runs."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from knowdo.cli import options as o
from knowdo.cli.output import point_to, print_json, stdout_to_stderr
from knowdo.core.errors import InputError
from knowdo.core.extras import require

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
    _train("sft", locals())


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
    _train("ppo", locals())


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
    _train("grpo", locals())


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
    _train("verifier", locals())


def needs_extra(*modules: str) -> None:
    require("train", "Training", "torch", "transformers", *modules)


def _train(algorithm: str, given: Mapping[str, Any]) -> None:
    steps, minutes, out, export = (given.get(name) for name in ("steps", "minutes", "out", "export"))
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
    from knowdo.files.paths import expanded
    from knowdo.report import terminal
    from knowdo.report.wording import printable
    from knowdo.scans.verdict import counted
    from knowdo.train.asked import Asked
    from knowdo.train.engine.loop import Length
    from knowdo.train.job import make_job

    asked = Asked(
        algorithm,
        **{name: given[name] for name in ("model", "world", "seed")},
        scenario=given.get("scenario"),
        preset=given.get("preset"),
        data=given["data"] or (),
        columns=o.columns(given.get("column")) or {},
        probes=[name.strip() for names in given.get("probe") or () for name in names.split(",")],
        remedies=given.get("with_") or (),
        settings=o.settings(given["set_"]),
        export=export and expanded(export),
    )
    job, as_json = make_job(asked), given["as_json"]
    if export:
        count = training.export(job, steps, expanded(export))
        if as_json:
            print_json({"format": 1, "conversations": count, "notes": job.notes})
        for note in job.notes:
            print(printable(note), file=sys.stderr)
        point_to(counted(count, "conversation"), export, as_json)
        return
    with stdout_to_stderr():
        done = training.train(job, Length(steps, minutes or DEFAULT_MINUTES), expanded(given["out"]))
    if done:
        page, run = done
        print_json(run.summary) if as_json else terminal.show_page(page, Console())
        point_to("Model", Path(f"hf:{run.path}"), as_json)
        point_to("Report", run.path / "report.html", as_json)
