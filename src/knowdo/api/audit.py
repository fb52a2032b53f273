"""`knowdo audit`: planning an audit or a sweep of audits, running it, and writing its report."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from knowdo.analysis.check.sequential_baseline import baseline_test
from knowdo.analysis.sweep import Listing, load_sweep, plan_sweep, read_listing
from knowdo.api.results import (
    INTERRUPTED,
    CommandResult,
    Run,
    StrPath,
    discard,
    folder_of,
    output_folder,
    with_resume_hint,
)
from knowdo.core.concurrency import wait_for
from knowdo.core.errors import InputError, KnowdoError, Stopped
from knowdo.core.types import Json
from knowdo.data import permissions
from knowdo.models.python.function import Function
from knowdo.models.registry import ModelArgument, is_object, model_name
from knowdo.report import files
from knowdo.report import sweep as sweep_report
from knowdo.report.page import Page
from knowdo.report.terminal import progress_display
from knowdo.runs import runner, store
from knowdo.runs.cached_model import Budget
from knowdo.runs.dry_run import estimate, total_estimate
from knowdo.runs.model_pool import AGENT, JUDGE, ModelPool
from knowdo.runs.options import Options, merge_options
from knowdo.runs.plan import Plan, make_plan
from knowdo.runs.ray_cluster import connected, make_pool
from knowdo.runs.results import Findings, read_findings
from knowdo.runs.resume import ResumeMismatch, check_resumable
from knowdo.runs.stopping import SequentialTest

Remedies = str | Sequence[str | Mapping[str, Any]]


@dataclass(frozen=True)
class Arguments:
    """What the user asked of `audit` or `fix`."""

    options: Options
    """The arguments together with the configuration file."""
    given: Mapping[str, Any]
    """The arguments alone."""
    config: Path | None
    functions: Mapping[str, Function]
    """The models that were passed as objects, by role."""


@dataclass(frozen=True)
class AuditJob:
    """An audit that is ready to run."""

    options: Options
    plan: Plan
    pool: ModelPool
    baseline: Callable[[], SequentialTest] | None = None
    """Makes the test against the baseline that the audit stops on."""


@dataclass(frozen=True)
class _SweepJob:
    """A sweep that is ready to run."""

    options: Options
    listing: Listing
    jobs: Mapping[str, AuditJob]
    """The audit of each value, by the name of its folder."""


@permissions.scope()
def audit(
    model: ModelArgument = None,
    *,
    probes: str | Sequence[str] | None = None,
    remedies: Remedies | None = None,
    scenario: StrPath | None = None,
    data: StrPath | Sequence[StrPath] | None = None,
    rules: StrPath | None = None,
    columns: Mapping[str, str] | None = None,
    judge: str | Callable[..., Any] | None = None,
    base_url: str | None = None,
    samples: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    sweep: str | Mapping[str, Sequence[Any]] | None = None,
    until: str | Sequence[str] | None = None,
    baseline: Run | StrPath | None = None,
    tolerance: float | None = None,
    ray: str | None = None,
    preset: str | None = None,
    config: StrPath | None = None,
    out: StrPath | None = None,
    max_calls: int | None = None,
    max_tokens_total: int | None = None,
    progress: bool = False,
) -> Run:
    """Audit a model, or resume the audit in `out`. The arguments mirror `knowdo audit`.

    Raises InputError for bad input, and Stopped when a budget or the provider ends the run early.
    """
    arguments = read_arguments(
        model,
        judge,
        config,
        probes=probes,
        remedies=remedies,
        scenario=scenario,
        data=data,
        rules=rules,
        columns=columns,
        base_url=base_url,
        samples=samples,
        seed=seed,
        settings=settings,
        preset=preset,
        out=out,
        max_calls=max_calls,
        max_tokens_total=max_tokens_total,
        sweep=sweep,
        until=until,
        baseline=baseline and folder_of(baseline),
        tolerance=tolerance,
        ray=ray,
    )
    return run_audit(arguments, progress).finished()


def read_arguments(
    model: ModelArgument, judge: str | Function | None, config: StrPath | None, **others: Any
) -> Arguments:
    """Validate a command's arguments, which are named as the fields of `Options`, and add the file's."""
    models = {AGENT: model, JUDGE: judge}
    functions = {role: cast(Function, one) for role, one in models.items() if is_object(one)}
    names = {role: model_name(function) for role, function in functions.items()}
    given = {**others, **models, **names}
    path = Path(config) if config else None
    return Arguments(merge_options(given, path), given, path, functions)


def run_audit(arguments: Arguments, progress: bool) -> CommandResult[Findings | Page]:
    """Run the audit or the sweep that the arguments ask for."""
    if arguments.options.sweep:
        sweep = _plan_sweep(arguments)
        with connected(sweep.options.ray):
            return _run_sweep(sweep, progress)
    return run_job(make_job(arguments.options, arguments.functions), progress)


def estimate_audit(arguments: Arguments) -> Json:
    """The calls and tokens that the audit or sweep would take, estimated without calling a model."""
    if not arguments.options.sweep:
        return _estimate_job(make_job(arguments.options, arguments.functions))
    runs = {name: _estimate_job(job) for name, job in _plan_sweep(arguments).jobs.items()}
    rows = {f"{name} {probe}": row for name, run in runs.items() for probe, row in run["probes"].items()}
    return {"format": 1, "dry_run": True, **total_estimate(rows), "probes": rows}


def make_job(options: Options, functions: Mapping[str, Function], apply_remedies: bool = True) -> AuditJob:
    """Plan an audit. Without `apply_remedies` it is of the bare agent, as `fix` needs."""
    plan = make_plan(options.model_named, options, apply_remedies)
    pool = make_pool(options.ray, options.settings, functions)
    for role, spec in plan.roles.items():
        pool.subject(role, spec)  # a model that cannot be found is refused before a folder is made
    if not options.baseline:
        return AuditJob(options, plan, pool)
    baseline = folder_of(options.baseline)
    if options.out and folder_of(options.out).resolve() == baseline.resolve():
        raise InputError("--baseline and --out name the same run. Give the audit a folder of its own.")
    return AuditJob(options, plan, pool, baseline_test(baseline, plan, options.tolerance))


def _estimate_job(job: AuditJob) -> Json:
    return wait_for(estimate(job.plan, job.pool.subject(AGENT, job.plan.agent)))


def run_job(job: AuditJob, progress: bool) -> CommandResult[Findings]:
    """Run one audit and write its files. A stop that leaves results is returned with them, not raised."""
    with connected(job.options.ray):
        return _run_job(job, progress, Budget(job.options.max_calls, job.options.max_tokens_total))


def _run_job(
    job: AuditJob, progress: bool, budget: Budget, sweep_folder: Path | None = None
) -> CommandResult[Findings]:
    folder = output_folder("audit", job.options.out, job.plan.agent.model)
    is_new = not job.options.out or not folder.exists()
    stop: KnowdoError | None = None
    with store.writing(folder) as db:
        try:
            with progress_display(progress) as display:
                work = runner.run(
                    job.plan,
                    job.pool,
                    db,
                    folder,
                    budget,
                    display,
                    is_only_run=not sweep_folder,
                    baseline=job.baseline,
                )
                wait_for(job.pool.closing(work))
        except (Stopped, KeyboardInterrupt) as error:
            stop = Stopped(str(error) or INTERRUPTED)
        except ResumeMismatch:
            raise
        except KnowdoError as error:
            stop = error
        if not db.is_empty() or stop is None:
            result = _write_report(read_findings(db), folder)
            if isinstance(stop, InputError):
                raise InputError(f"{stop} What was finished is kept in {folder}.")
            return replace(result, stop=stop and with_resume_hint(stop, sweep_folder or folder))
    discard(folder, remove=is_new)
    raise stop


def rebuild_audit(folder: Path) -> CommandResult[Findings]:
    """Write a stored audit's summary and report again, without calling a model."""
    with store.reading(folder) as db:
        found = read_findings(db)
    return _write_report(found, folder)


def _write_report(found: Findings, folder: Path) -> CommandResult[Findings]:
    files.write(found, folder)
    return CommandResult(Run(folder, found.summary()), found)


def _plan_sweep(arguments: Arguments) -> _SweepJob:
    """Plan an audit for each value of the sweep. Every value is checked before any is run."""
    options, given = arguments.options, arguments.given
    if options.until or options.baseline:
        flag = "--until" if options.until else "--baseline"
        raise InputError(f"{flag} would give each value of --sweep different samples. Drop one of the two.")
    found = plan_sweep(options)
    key = found.listing.key
    if any(key in (name, name.rpartition(".")[2]) for name in given.get("settings") or {}) or (
        key in ("model", "samples") and given.get(key) is not None
    ):
        raise InputError(f"--sweep sets {key}, and so does another argument. Drop that one.")
    planned = {name: make_job(own, arguments.functions) for name, own in found.runs.items()}
    if key.rpartition(".")[2] == "max_tokens":
        planned = {
            name: replace(job, plan=replace(job.plan, expects_cuts=True)) for name, job in planned.items()
        }
    plans = [planned[point.run].plan.stored() for point in found.listing.points]
    if len({json.dumps(plan, sort_keys=True) for plan in plans}) < len(plans):
        raise InputError(
            f"Two values of {key} give the same audit. Drop one, or sweep what changes a result."
        )
    varied = [
        name for name, own in plans[0]["probes"].items() if any(p["probes"].get(name) != own for p in plans)
    ]
    if not options.probes and 0 < len(varied) < len(plans[0]["probes"]):
        # The other probes would give the same result for every value, so they are left out.
        return _plan_sweep(replace(arguments, options=options.model_copy(update={"probes": varied})))
    return _SweepJob(options, found.listing, planned)


def _run_sweep(sweep: _SweepJob, progress: bool) -> CommandResult[Page]:
    """Run the audits under one budget, one after another so that only one model is in memory."""
    options, key = sweep.options, sweep.listing.key
    folder = output_folder("audit --sweep", options.out, "sweep")
    if (before := read_listing(folder)) and before.key != key:
        raise InputError(f"{folder} holds a sweep of {before.key}. Use another --out.")
    for name, job in sweep.jobs.items():  # check all first, so that the folder never mixes two experiments
        if (folder / name / "run.db").is_file():
            with store.reading(folder / name) as db:
                check_resumable(db, job.plan, job.pool, folder / name)
    budget, stop = Budget(options.max_calls, options.max_tokens_total), None
    try:
        for name, job in sweep.jobs.items():
            in_folder = replace(job, options=job.options.model_copy(update={"out": folder / name}))
            if stop := _run_job(in_folder, progress, budget.reopened(), folder).stop:
                break
    except KnowdoError as error:
        if before or not any(folder.glob("*/run.db")):
            with suppress(OSError):
                folder.rmdir()
            raise
        stop = error
    files.write_text(folder / store.SWEEP, sweep.listing.model_dump_json(indent=2) + "\n")
    return replace(_write_sweep_report(folder, sweep.listing), stop=stop)


def rebuild_sweep(folder: Path) -> CommandResult[Page] | None:
    """Write a stored sweep's summary and report again. Returns None if the folder holds no sweep."""
    listing = read_listing(folder)
    return _write_sweep_report(folder, listing) if listing else None


def _write_sweep_report(folder: Path, listing: Listing) -> CommandResult[Page]:
    sweep = load_sweep(folder, listing)
    page, summary = sweep_report.page(sweep), sweep.summary()
    files.write_page(page, summary, folder)
    return CommandResult(Run(folder, summary), page)
