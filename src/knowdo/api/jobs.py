"""One audit as a job: planning it from a command's arguments, running it, and writing its report."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from knowdo.api.results import StrPath, folder_of
from knowdo.core.concurrency import wait_for
from knowdo.core.errors import InputError, KnowdoError, Stopped
from knowdo.data.files import expanded
from knowdo.models.python.function import Function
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
class Job:
    """An audit that is ready to run."""

    options: Options
    plan: Plan
    pool: ModelPool


@dataclass(frozen=True)
class Outcome:
    """An audit's results, and what stopped it early, if anything did."""

    folder: Path
    findings: Findings
    stop: KnowdoError | None = None


def read_arguments(
    model: str | Function | None, judge: str | Function | None, config: StrPath | None, **others: Any
) -> Arguments:
    """Check a command's arguments, which are named as the fields of `Options`, and add the file's."""
    models = {AGENT: model, JUDGE: judge}
    functions = {role: cast(Function, one) for role, one in models.items() if is_object(one)}
    names = {role: model_name(function) for role, function in functions.items()}
    given = {**others, **models, **names}
    path = Path(config) if config else None
    return Arguments(merged(given, path), given, path, functions)


def make_job(options: Options, functions: Mapping[str, Function], stacked: bool = True) -> Job:
    """Plan an audit. Unless `stacked`, the remedies are only candidates and the plan is the bare agent's."""
    plan = make_plan(options.model_named, options, stacked)
    pool = cast_for(options.ray, options.settings, functions)
    for role, named in plan.roles.items():
        pool.subject(role, named)  # a model that cannot be found is refused before a folder is made
    return Job(options, plan, pool)


def dry_run(job: Job) -> dict[str, Any]:
    """The job's calls and tokens, estimated without calling a model."""
    return wait_for(estimate(job.plan, job.pool.subject(AGENT, job.plan.agent)))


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
                playing = runner.run(job.plan, job.pool, db, folder, budget, display, alone=not within)
                wait_for(job.pool.closing(playing))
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
    """The stop, with a message that says how to resume."""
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
