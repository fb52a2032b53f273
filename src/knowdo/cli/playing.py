"""The commands that call a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from knowdo.cli import options as o
from knowdo.cli.options import point_to, print_json, stdout_to_stderr
from knowdo.core.errors import InputError

if TYPE_CHECKING:
    from knowdo.api.jobs import Outcome
    from knowdo.api.sweeps import Outcome as Swept


def audit(
    model: o.Model = None,
    probe: Annotated[
        list[str] | None,
        Option(metavar="NAME", autocompletion=o.probe_names, help="A probe; repeatable. Default: all."),
    ] = None,
    with_: Annotated[
        list[str] | None,
        Option(
            "--with",
            metavar="REMEDY",
            autocompletion=o.remedy_names,
            help="A remedy, as NAME[:KEY=VALUE,...]; repeatable.",
        ),
    ] = None,
    scenario: o.Scenario = None,
    data: o.Data = None,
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
        Option(metavar="RULE", help="Stop once this is shown true or false, such as 'tools.overcall<=0.1'."),
    ] = None,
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
    """Probe a model and write a report."""
    if sweep and len(sweep) > 1:
        raise InputError("--sweep takes one setting. Run a sweep for each value of the other.")
    if until and len(until) > 1:
        raise InputError("--until takes one rule. Test the others afterwards, with knowdo check.")
    from knowdo.api import jobs, sweeps

    outcome: dict[str, Any] | jobs.Outcome | sweeps.Outcome
    with stdout_to_stderr():
        arguments = jobs.read_arguments(
            model,
            judge,
            config,
            probes=",".join(probe) if probe else None,
            remedies=with_ or None,
            data=data or None,
            columns=o.columns(column),
            settings=o.settings(set_),
            scenario=scenario,
            base_url=base_url,
            samples=samples,
            seed=seed,
            preset=preset,
            out=out,
            max_calls=max_calls,
            max_tokens_total=max_tokens_total,
            sweep=sweep[0] if sweep else None,
            until=until[0] if until else None,
            ray=ray,
        )
        if arguments.options.sweep:
            work = sweeps.prepare(arguments)
            outcome = sweeps.dry_run(work) if dry_run else sweeps.execute(work, progress=True)
        else:
            job = jobs.make_job(arguments.options, arguments.functions)
            outcome = jobs.dry_run(job) if dry_run else jobs.execute(job, progress=True)
    if isinstance(outcome, dict):
        _show_estimate(outcome, as_json)
    elif isinstance(outcome, sweeps.Outcome):
        show_sweep(outcome, as_json)
    else:
        show_run(outcome, as_json)


def fix(
    model: o.Model = None,
    probe: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            autocompletion=o.probe_names,
            help="A probe; repeatable. Default: bandit, tools and premise.",
        ),
    ] = None,
    with_: Annotated[
        list[str] | None,
        Option(
            "--with",
            metavar="REMEDY",
            autocompletion=o.remedy_names,
            help="Race these, and not what the diagnosis suggests; repeatable.",
        ),
    ] = None,
    scenario: o.Scenario = None,
    data: o.Data = None,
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
    """Race remedies, confirm the best on fresh cases, and write guard.toml."""
    from rich.console import Console

    from knowdo.api import fixes, jobs
    from knowdo.report import fix as fixing
    from knowdo.report import terminal

    with stdout_to_stderr():
        arguments = jobs.read_arguments(
            model,
            judge,
            config,
            probes=",".join(probe) if probe else None,
            remedies=with_ or None,
            data=data or None,
            columns=o.columns(column),
            settings=o.settings(set_),
            scenario=scenario,
            base_url=base_url,
            samples=samples,
            seed=seed,
            preset=preset,
            out=out,
            max_calls=max_calls,
            max_tokens_total=max_tokens_total,
        )
        work = fixes.prepare(arguments, own, price)
        outcome = fixes.dry_run(work) if dry_run else fixes.execute(work, progress=True)
    if isinstance(outcome, dict):
        _show_estimate(outcome, as_json)
        return
    found, folder = outcome
    if as_json:
        print_json(found.summary())
    else:
        terminal.show_page(fixing.page(found), Console())
    point_to("Report", folder / "report.html", as_json)
    point_to("Configuration", folder / "guard.toml", as_json)


def _show_estimate(estimate: dict[str, Any], as_json: bool) -> None:
    from rich.console import Console

    from knowdo.report import terminal

    if as_json:
        print_json(estimate)
    else:
        terminal.show_estimate(estimate, Console())


def show_sweep(outcome: "Swept", as_json: bool) -> None:
    from rich.console import Console

    from knowdo.report import sweep as sweeping
    from knowdo.report import terminal

    if as_json:
        print_json(outcome.sweep.summary())
    else:
        terminal.show_page(sweeping.page(outcome.sweep), Console())
    if outcome.stop:
        raise outcome.stop
    point_to("Report", outcome.folder / "report.html", as_json)


def show_run(outcome: "Outcome", as_json: bool) -> None:
    from rich.console import Console

    from knowdo.report import terminal

    if as_json:
        print_json(outcome.findings.summary())
    else:
        terminal.show(outcome.findings, Console())
    if outcome.stop:
        raise outcome.stop
    point_to("Report", outcome.folder / "report.html", as_json)
