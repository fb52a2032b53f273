"""`knowdo scan`: reading logs, optionally asking a judge about a sample of them, and writing the report."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from knowdo.api.judge import Judge, make_judge, refuse_without_judge
from knowdo.api.results import (
    INTERRUPTED,
    CommandResult,
    Run,
    StrPath,
    check_folder,
    discard,
    new_folder,
    with_resume_hint,
)
from knowdo.core.agent import Situation
from knowdo.core.concurrency import wait_for
from knowdo.core.errors import InputError, Stopped
from knowdo.core.types import Json
from knowdo.data import guard_postgres, permissions
from knowdo.data.files import expand_user
from knowdo.models.gate import read_gate
from knowdo.report import export as export_report
from knowdo.report import files
from knowdo.report import scan as scan_report
from knowdo.report.page import Page
from knowdo.report.terminal import progress_display
from knowdo.report.triage import triage
from knowdo.rules.file import read_rules
from knowdo.runs import store
from knowdo.runs.cached_model import Budget
from knowdo.runs.model_pool import JUDGE
from knowdo.runs.ray_cluster import connected
from knowdo.runs.runner import Progress
from knowdo.scans import results, scanner
from knowdo.scans import store as scan_store
from knowdo.scans.choices import columns as column_roles
from knowdo.scans.faults import GIVE_UP_AFTER
from knowdo.scans.judge import JudgeResult, Reservoir, judge
from knowdo.scans.listing import read_listing
from knowdo.scans.metrics import OnFinding
from knowdo.scans.preview import preview
from knowdo.scans.rules import RuleCounter
from knowdo.scans.summary import summary
from knowdo.traces.files import find_sources, is_export
from knowdo.traces.reader import rereading

_DEFAULT_JUDGE_CALLS = 200
_MAX_JUDGE_CALLS = 100_000


@dataclass(frozen=True)
class ScanArguments:
    """What the user asked of `scan`."""

    logs: Sequence[StrPath | Sequence[StrPath]]
    rules: StrPath | None = None
    columns: Mapping[str, str | Sequence[str]] | None = None
    options: str | Sequence[str] | None = None
    by: str | Sequence[str] | None = None
    gate: StrPath | None = None
    judge: str | Callable[..., Any] | None = None
    base_url: str | None = None
    settings: Mapping[str, Any] | None = None
    max_calls: int | None = None
    max_tokens_total: int | None = None
    export: StrPath | None = None
    ray: str | None = None
    out: StrPath | None = None
    progress: bool = False


@dataclass(frozen=True)
class _JudgeJob:
    """The judge of a scan, and its budget."""

    judge: Judge
    calls: int
    tokens: int | None


@permissions.scope()
def scan(
    *logs: StrPath | Sequence[StrPath],
    rules: StrPath | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    options: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    gate: StrPath | None = None,
    judge: str | Callable[..., Any] | None = None,
    base_url: str | None = None,
    settings: Mapping[str, Any] | None = None,
    max_calls: int | None = None,
    max_tokens_total: int | None = None,
    export: StrPath | None = None,
    ray: str | None = None,
    out: StrPath | None = None,
    progress: bool = False,
) -> Run:
    """Find faults in logs. The arguments mirror `knowdo scan`.

    Raises InputError for bad input, and Stopped when a budget or the provider stops the judge.
    """
    arguments = ScanArguments(
        logs,
        rules=rules,
        columns=columns,
        options=options,
        by=by,
        gate=gate,
        judge=judge,
        base_url=base_url,
        settings=settings,
        max_calls=max_calls,
        max_tokens_total=max_tokens_total,
        export=export,
        ray=ray,
        out=out,
        progress=progress,
    )
    result, _ = run_scan(arguments)
    return result.finished()


def run_scan(given: ScanArguments) -> tuple[CommandResult[Page], int]:
    """Scan the logs and write the report. Also returns how many items `export` wrote.

    If the judge is stopped early, the stop is returned with the results rather than raised.
    """
    question, judge_job = _make_question(given), _make_judge_job(given)
    out = _check_out(expand_user(given.out), question.paths) if given.out else None
    target = _check_export(expand_user(given.export), question.paths) if given.export else None
    is_new = not out or not out.exists()
    folder = out or new_folder(Path(question.paths[0]).stem, "scan-")
    try:
        with store.writing(folder) as db, connected(given.ray):
            stop = rereading(
                question.paths,
                lambda mode: _scan_into(
                    db, folder, replace(question, snapshots=mode), judge_job, given.progress, bool(given.ray)
                ),
            )
            found = results.read(db, folder)
            result = _write_report(db, found, folder)
            findings = (one for cost in found.costs for one in scan_store.findings_of_kind(db, cost.kind))
            items = export_report.export(findings, target, bool(found.rules)) if target else 0
    except (InputError, KeyboardInterrupt) as error:
        _discard_if_empty(folder, is_new)
        raise Stopped(INTERRUPTED) if isinstance(error, KeyboardInterrupt) else error from None
    finally:
        if question.rules:
            question.rules.rules.close()
    return replace(result, stop=stop and with_resume_hint(stop, folder)), items


def rebuild_scan(folder: Path) -> CommandResult[Page] | None:
    """Write a stored scan's summary and report again. Returns None if the run is an audit."""
    with store.reading(folder) as db:
        return _write_report(db, results.read(db, folder), folder) if db.is_scan() else None


def preview_scan(given: ScanArguments) -> Json:
    """How the logs are read. Of the other arguments, only `columns` and `options` play a part."""
    question = _make_question(replace(given, gate=None, rules=None))
    with progress_display(given.progress) as display:
        reading = partial(_show_reading, display)
        return rereading(question.paths, lambda mode: preview(replace(question, snapshots=mode), reading))


def _make_question(given: ScanArguments) -> scanner.ScanRequest:
    logs = [one for log in given.logs for one in ([log] if isinstance(log, str | PathLike) else log)]
    if not logs or not all(map(os.fspath, logs)):
        raise InputError("Name a log to scan: a file, a folder, or - for standard input.")
    paths = tuple(
        guard_postgres.LOG_NAME if guard_postgres.is_shared_log(log) else str(expand_user(log))
        for log in logs
    )
    find_sources(paths, lambda _: None)  # notes any private log, so that what is written can be private too
    return scanner.ScanRequest(
        paths,
        column_roles.validate_roles(given.columns or {}),
        _names(given.by),
        _names(given.options),
        read_gate(expand_user(given.gate)) if given.gate else None,
        None if given.rules is None else read_rules(expand_user(given.rules), GIVE_UP_AFTER),
    )


def _names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    names = given.split(",") if isinstance(given, str) else given or ()
    return tuple(name for one in names if (name := str(one).strip()))


def _make_judge_job(given: ScanArguments) -> _JudgeJob | None:
    if not given.judge:
        flags = {
            "--base-url": given.base_url,
            "--set": given.settings,
            "--max-calls": given.max_calls,
            "--max-tokens-total": given.max_tokens_total,
        }
        refuse_without_judge(flags)
        return None
    calls = _DEFAULT_JUDGE_CALLS if given.max_calls is None else given.max_calls
    tokens = given.max_tokens_total
    if not 0 < calls <= _MAX_JUDGE_CALLS or (tokens is not None and tokens < 1):
        raise InputError(f"--max-calls takes 1 to {_MAX_JUDGE_CALLS:,}, and --max-tokens-total 1 or more.")
    return _JudgeJob(make_judge(given.judge, given.base_url, given.settings or {}, given.ray), calls, tokens)


def _check_out(folder: Path, logs: Sequence[str]) -> Path:
    """Refuse to write into a folder of logs, since a run's folder is never read as logs afterwards."""
    with suppress(OSError):
        if (
            any(_contains(log, folder) for log in logs)
            and not (folder / "run.db").exists()
            and any(folder.iterdir())
        ):
            raise InputError(f"{folder} holds logs to be scanned. Use another --out.")
    return check_folder("scan", folder)


def _check_export(target: Path, logs: Sequence[str]) -> Path:
    """Refuse an export that would replace anything but an earlier, unedited export."""
    findings, items = export_report.paths(target)
    for path in (findings, items):
        with suppress(OSError):  # a file that cannot be looked at is reported when it is written
            if not path.is_file() or not path.stat().st_size:
                continue
            if not is_export(path):
                if log := next((log for log in logs if _contains(log, path)), None):
                    raise InputError(f"--export would replace {path}, which is among the logs in {log}.")
                raise InputError(f"--export would replace {path}, which is no export of a scan.")
            if not export_report.is_unedited(path):
                raise InputError(
                    f"--export would replace {path}, which was edited, or moved, or written by an earlier "
                    "release. Remove it, or name another file."
                )
    return target


def _contains(log: str, path: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(log))


def _write_report(db: store.Store, found: results.Scan, folder: Path) -> CommandResult[Page]:
    result = CommandResult(Run(folder, summary(found)), scan_report.page(found))
    files.write_scan(result.report, triage(found, read_listing(db, found)), result.run.summary, folder)
    return result


def _scan_into(
    db: store.Store,
    folder: Path,
    question: scanner.ScanRequest,
    judge_job: _JudgeJob | None,
    progress: bool,
    use_ray: bool,
) -> Stopped | None:
    writer, sample = scan_store.ScanWriter(db), Reservoir(judge_job.calls) if judge_job else None
    budget = judge_job.calls if judge_job else 0
    verdicts = RuleCounter(question.rules, budget, writer.report)
    with progress_display(progress) as display:
        reading = partial(_show_reading, display)
        scanned, judged = scanner.scan(question, sample, verdicts, writer, reading, use_ray), None
        if judge_job and sample:
            questions = verdicts.questions()
            judging = _run_judge(judge_job, questions, sample, db, folder, writer.report, display)
            judged = wait_for(judge_job.judge.pool.closing(judging))
            done = scan_store.JudgeRecord(
                judge_job.judge.spec.model, sample.seen, dict(judged.grades), not judged.stop
            )
            scanned = replace(scanned, record=replace(scanned.record, judging=done))
    if verdicts.has_rules:
        verdicts.answer(judged.answers if judged else {})
        scanned = scanned.with_rules(verdicts)
    writer.save(scanned.record, scanned.tally(question, judged))
    return judged.stop if judged else None


def _show_reading(display: Progress, done: int, total: int) -> None:
    if total:
        display("reading", done, total)


async def _run_judge(
    judge_job: _JudgeJob,
    questions: Mapping[int, Situation],
    sample: Reservoir,
    db: store.Store,
    folder: Path,
    report: OnFinding,
    display: Progress,
) -> JudgeResult:
    cached, _ = judge_job.judge.cached(db, folder, Budget(None, judge_job.tokens), skips_long_prompts=True)
    sampled = sample.sampled()[: judge_job.calls - len(questions)]  # the rules come first in the budget
    return await judge(
        questions, sampled, cached, report, partial(display, JUDGE), judge_job.judge.max_tokens
    )


def _discard_if_empty(folder: Path, is_new: bool) -> None:
    """Delete a run that holds neither a scan nor a paid call."""
    try:
        with store.reading(folder) as db:
            empty = db.is_empty() and db.get("plan") is None
    except InputError:
        return
    if empty:
        discard(folder, remove=is_new)
