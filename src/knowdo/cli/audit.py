"""`knowdo audit` and `knowdo fix`, the commands that run probes on a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from knowdo.cli import options as o
from knowdo.cli.options import print_json, print_path, print_result, stdout_to_stderr
from knowdo.core.errors import InputError

_MoreData = Annotated[list[Path] | None, Argument(hidden=True, metavar="FILE")]


def audit(
    model: o.Model = None,
    more_data: _MoreData = None,
    probe: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            autocompletion=o.complete_probe,
            help="A probe; repeatable. Default: a standard set.",
        ),
    ] = None,
    with_: Annotated[
        list[str] | None,
        Option(
            "--with",
            metavar="REMEDY",
            autocompletion=o.complete_remedy,
            help="A remedy, as NAME[:KEY=VALUE,...]; repeatable.",
        ),
    ] = None,
    scenario: o.Scenario = None,
    data: o.Data = None,
    rules: o.Rules = None,
    column: o.Column = None,
    judge: o.Judge = None,
    base_url: o.BaseUrl = None,
    samples: Annotated[int | None, Option(metavar="N", help="Episodes or items for each probe.")] = None,
    seed: o.Seed = None,
    set_: o.Set = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="Audit once for each value of a setting, or of model."),
    ] = None,
    until: Annotated[
        list[str] | None,
        Option(
            metavar="RULE", help="Stop once a limit such as 'tools.overcall<=0.1' is decided; repeatable."
        ),
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="RUN", help="Stop once a regression from this run is shown or ruled out.")
    ] = None,
    tolerance: o.Tolerance = None,
    preset: o.Preset = None,
    config: o.Config = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder; a run there is resumed.")
    ] = None,
    max_calls: Annotated[int | None, Option(metavar="N", help="Stop after this many new calls.")] = None,
    max_tokens_total: o.MaxTokens = None,
    ray: o.Ray = None,
    dry_run: o.DryRun = False,
    as_json: o.AsJson = False,
) -> None:
    """Run probes on a model and write a report."""
    if sweep and len(sweep) > 1:
        raise InputError("--sweep takes one setting. Run a sweep for each value of the other.")
    from knowdo.api.audit import estimate_audit, read_arguments, run_audit

    with stdout_to_stderr():
        arguments = read_arguments(
            model,
            judge,
            config,
            probes=",".join(probe) if probe else None,
            remedies=with_ or None,
            data=_data_files(data, more_data),
            rules=rules,
            columns=o.parse_columns(column),
            settings=o.parse_settings(set_),
            scenario=scenario,
            base_url=base_url,
            samples=samples,
            seed=seed,
            preset=preset,
            out=out,
            max_calls=max_calls,
            max_tokens_total=max_tokens_total,
            sweep=sweep[0] if sweep else None,
            until=until or None,
            baseline=baseline,
            tolerance=tolerance,
            ray=ray,
        )
        result = estimate_audit(arguments) if dry_run else run_audit(arguments, progress=True)
    if isinstance(result, dict):
        _print_estimate(result, as_json)
    else:
        print_result(result, as_json)


def fix(
    model: o.Model = None,
    more_data: _MoreData = None,
    probe: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            autocompletion=o.complete_probe,
            help="A probe; repeatable. Default: bandit, tools and premise.",
        ),
    ] = None,
    with_: Annotated[
        list[str] | None,
        Option(
            "--with",
            metavar="REMEDY",
            autocompletion=o.complete_remedy,
            help="A remedy to try instead of the suggested ones; repeatable.",
        ),
    ] = None,
    scenario: o.Scenario = None,
    data: o.Data = None,
    rules: o.Rules = None,
    column: o.Column = None,
    judge: o.Judge = None,
    base_url: o.BaseUrl = None,
    samples: Annotated[
        int | None,
        Option(metavar="N", help="Episodes or items to confirm on. The search takes half as many."),
    ] = None,
    seed: o.Seed = None,
    set_: o.Set = None,
    preset: o.Preset = None,
    config: o.Config = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder; a search there is resumed.")] = None,
    max_calls: Annotated[
        int | None, Option(metavar="N", help="Plan the whole fix within this many calls.")
    ] = None,
    max_tokens_total: o.MaxTokens = None,
    own: Annotated[
        float, Option(metavar="SHARE", help="The least share of decisions that must stay the model's own.")
    ] = 0.0,
    price: o.Price = None,
    dry_run: o.DryRun = False,
    as_json: o.AsJson = False,
) -> None:
    """Find the remedy that helps most. It is confirmed on new cases, and written to guard.toml."""
    from knowdo.api.audit import read_arguments
    from knowdo.api.fix import command_to_serve, estimate_fix, plan_fix, run_fix

    with stdout_to_stderr():
        arguments = read_arguments(
            model,
            judge,
            config,
            probes=",".join(probe) if probe else None,
            remedies=with_ or None,
            data=_data_files(data, more_data),
            rules=rules,
            columns=o.parse_columns(column),
            settings=o.parse_settings(set_),
            scenario=scenario,
            base_url=base_url,
            samples=samples,
            seed=seed,
            preset=preset,
            out=out,
            max_calls=max_calls,
            max_tokens_total=max_tokens_total,
        )
        job = plan_fix(arguments, own, price)
        result = estimate_fix(job) if dry_run else run_fix(job, progress=True)
    if isinstance(result, dict):
        _print_estimate(result, as_json)
    else:
        print_result(result, as_json)
        print_path("Configuration", result.run.path / "guard.toml", as_json)
        if command := command_to_serve(job, result.run):
            print_path("To serve it", command, as_json)


def _data_files(data: list[Path] | None, more: list[Path] | None) -> list[Path] | None:
    """The files of --data. A shell's wildcard leaves all but the first of them as further arguments."""
    if more and not data:
        raise InputError(f"Unexpected argument {str(more[0])!r}. Name one model, and give files with --data.")
    return [*data, *(more or ())] if data else None


def _print_estimate(estimate: dict[str, Any], as_json: bool) -> None:
    from rich.console import Console

    from knowdo.report import terminal

    if as_json:
        print_json(estimate)
    else:
        terminal.show_estimate(estimate, Console())
