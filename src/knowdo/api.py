"""The Python interface, which the command line also goes through."""

import asyncio
import shlex
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from knowdo.core.errors import InputError, KnowdoError, Stopped
from knowdo.files.paths import expanded
from knowdo.models.registry import DEFAULT_MODEL, Subject, model_name, subject
from knowdo.report import files
from knowdo.report.progress import progress_display
from knowdo.runs import runner, store
from knowdo.runs.budget import Budget
from knowdo.runs.findings import Findings, findings
from knowdo.runs.folders import discard, fresh_folder
from knowdo.runs.options import Options, merged
from knowdo.runs.plan import Plan, make_plan
from knowdo.runs.rehearsal import estimate
from knowdo.runs.resume import Mismatch

T = TypeVar("T")
StrPath = str | PathLike[str]


@dataclass(frozen=True)
class Run:
    """An audit's folder and the contents of its `summary.json`."""

    path: Path
    summary: dict[str, Any]


def audit(
    model: str | Callable[..., Any] | None = None,
    *,
    probes: str | Sequence[str] | None = None,
    scenario: StrPath | None = None,
    data: StrPath | Sequence[StrPath] | None = None,
    columns: Mapping[str, str] | None = None,
    judge: str | Callable[..., Any] | None = None,
    base_url: str | None = None,
    samples: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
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
    outcome = execute(prepare(given, Path(config) if config else None), progress)
    if outcome.stop:
        raise outcome.stop
    return Run(outcome.folder, outcome.findings.summary())


@dataclass(frozen=True)
class Job:
    options: Options
    plan: Plan
    subject: Subject
    judge: Subject | None


@dataclass(frozen=True)
class Outcome:
    folder: Path
    findings: Findings
    stop: KnowdoError | None = None


def prepare(given: Mapping[str, Any], config: Path | None) -> Job:
    functions = {role: given[role] for role in ("model", "judge") if callable(given[role])}
    options = merged({**given, **{role: model_name(f) for role, f in functions.items()}}, config)
    plan = make_plan(model_name(DEFAULT_MODEL if options.model is None else options.model), options)
    audited = subject(functions.get("model", plan.model), plan.model_settings, options.base_url)
    if plan.judge is None:
        return Job(options, plan, audited, None)
    judge = subject(functions.get("judge", plan.judge.model), plan.judge.settings, plan.judge.base_url)
    return Job(options, plan, audited, judge)


def dry_run(job: Job) -> dict[str, Any]:
    return _wait_for(estimate(job.plan, job.subject))


def execute(job: Job, progress: bool) -> Outcome:
    """Run the job and write its files. A stop that leaves results is returned with them, not raised."""
    options = job.options
    folder = expanded(options.out) if options.out else fresh_folder(job.plan.model)
    is_new = not options.out or not folder.exists()
    stop: KnowdoError | None = None
    with store.writing(folder) as db:
        budget = Budget(options.max_calls, options.max_tokens_total)
        try:
            with progress_display(progress) as display:
                _wait_for(runner.run(job.plan, job.subject, job.judge, db, folder, budget, display))
        except (Stopped, KeyboardInterrupt) as error:
            stop = Stopped(str(error) or "Interrupted.")
        except KnowdoError as error:
            if isinstance(error, Mismatch):
                raise
            stop = error
        if not db.is_empty() or stop is None:
            found = findings(db)
            files.write(found, folder)
            if isinstance(stop, InputError):
                raise InputError(f"{stop} What was finished is kept in {folder}.")
            resume = f"Run the same command with --out {shlex.quote(str(folder))} to resume."
            return Outcome(folder, found, stop and Stopped(f"{stop} {resume}"))
    discard(folder, remove=is_new)
    raise stop


def rebuild(folder: Path) -> Outcome:
    """Write a stored run's summary and report again, with no model."""
    folder = folder.parent if folder.is_file() else folder
    with store.reading(folder) as db:
        found = findings(db)
    files.write(found, folder)
    return Outcome(folder, found)


def _wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end, on another thread if this one has a loop running, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _on_thread(work)
    return asyncio.run(work)


def _on_thread(work: Coroutine[Any, Any, T]) -> T:
    interrupted = threading.Event()

    async def watched() -> T:
        task = asyncio.ensure_future(work)
        while not task.done() and not interrupted.is_set():
            await asyncio.wait([task], timeout=0.1)
        task.cancel()
        return await task

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(asyncio.run, watched())
        try:
            return future.result()
        except KeyboardInterrupt:
            interrupted.set()
            with suppress(BaseException):
                future.result()
            raise
