"""Running an audit, and rebuilding its report."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knowdo.api.results import Run, StrPath, folder_of
from knowdo.core.concurrency import wait_for
from knowdo.core.errors import InputError, KnowdoError, Stopped
from knowdo.data import permissions
from knowdo.data.files import expanded
from knowdo.models.registry import is_object, model_name
from knowdo.report import files
from knowdo.report.terminal import progress_display
from knowdo.runs import runner, store
from knowdo.runs.cached_model import Budget
from knowdo.runs.dry_run import estimate
from knowdo.runs.folders import checked_for, discard, fresh_folder
from knowdo.runs.model_pool import AGENT, JUDGE, ModelPool
from knowdo.runs.options import Options, merged
from knowdo.runs.plan import Plan, make_plan
from knowdo.runs.ray_cluster import connected
from knowdo.runs.ray_pool import cast_for
from knowdo.runs.results import Findings, findings
from knowdo.runs.resume import Mismatch

INTERRUPTED = "Interrupted."
Remedies = str | Sequence[str | Mapping[str, Any]]


@permissions.scope()
def audit(
    model: str | Callable[..., Any] | None = None,
    *,
    probes: str | Sequence[str] | None = None,
    remedies: Remedies | None = None,
    scenario: StrPath | None = None,
    data: StrPath | Sequence[StrPath] | None = None,
    columns: Mapping[str, str] | None = None,
    judge: str | Callable[..., Any] | None = None,
    base_url: str | None = None,
    samples: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    sweep: str | Mapping[str, Sequence[Any]] | None = None,
    until: str | None = None,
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
    given = {name: value for name, value in locals().items() if name in Options.model_fields}
    options = options_of(given, Path(config) if config else None)
    if options.sweep:
        from knowdo.api import sweeps  # it builds on this module

        swept = sweeps.execute(sweeps.prepare(given, options), progress)
        if swept.stop:
            raise swept.stop
        return Run(swept.folder, swept.sweep.summary())
    outcome = execute(job_of(given, options), progress)
    if outcome.stop:
        raise outcome.stop
    return Run(outcome.folder, outcome.findings.summary())


@dataclass(frozen=True)
class Job:
    options: Options
    plan: Plan
    cast: ModelPool


@dataclass(frozen=True)
class Outcome:
    folder: Path
    findings: Findings
    stop: KnowdoError | None = None


def _functions(given: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    return {role: given[role] for role in (AGENT, JUDGE) if is_object(given[role])}


def options_of(given: Mapping[str, Any], config: Path | None) -> Options:
    return merged({**given, **{role: model_name(f) for role, f in _functions(given).items()}}, config)


def job_of(given: Mapping[str, Any], options: Options, stacked: bool = True) -> Job:
    plan = make_plan(options.model_named, options, stacked)
    cast = cast_for(options.ray, options.settings, _functions(given))
    for role, named in plan.roles.items():
        cast.subject(role, named)  # a model that cannot be found is refused before a folder is made
    return Job(options, plan, cast)


def dry_run(job: Job) -> dict[str, Any]:
    return wait_for(estimate(job.plan, job.cast.subject(AGENT, job.plan.agent)))


def execute(job: Job, progress: bool, budget: Budget | None = None, within: Path | None = None) -> Outcome:
    """Run the job and write its files. A stop that leaves results is returned with them, not raised.

    A job that is part of a larger one has that one's `budget`, and is resumed by its folder, `within`.
    """
    with connected(job.options.ray):
        return _execute(job, progress, budget, within)


def _execute(job: Job, progress: bool, budget: Budget | None, within: Path | None) -> Outcome:
    options = job.options
    folder = (
        checked_for("audit", expanded(options.out)) if options.out else fresh_folder(job.plan.agent.model)
    )
    is_new = not options.out or not folder.exists()
    stop: KnowdoError | None = None
    with store.writing(folder) as db:
        budget = budget or Budget(options.max_calls, options.max_tokens_total)
        try:
            with progress_display(progress) as display:
                playing = runner.run(job.plan, job.cast, db, folder, budget, display, alone=not within)
                wait_for(job.cast.closing(playing))
        except (Stopped, KeyboardInterrupt) as error:
            stop = Stopped(str(error) or INTERRUPTED)
        except KnowdoError as error:
            if isinstance(error, Mismatch):
                raise
            stop = error
        if not db.is_empty() or stop is None:
            found = findings(db)
            files.write(found, folder)
            if isinstance(stop, InputError):
                raise InputError(f"{stop} What was finished is kept in {folder}.")
            return Outcome(folder, found, stop and resumable(stop, within or folder))
    discard(folder, remove=is_new)
    raise stop


def resumable(stop: BaseException, folder: Path) -> Stopped:
    return Stopped(
        f"{str(stop) or INTERRUPTED} Run the same command with --out {shlex.quote(str(folder))} to resume."
    )


def rebuild(folder: Path) -> Outcome:
    """Write a stored run's summary and report again, with no model."""
    folder = folder_of(folder)
    with store.reading(folder) as db:
        found = findings(db)
    files.write(found, folder)
    return Outcome(folder, found)
