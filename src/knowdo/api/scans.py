"""Scanning logs."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from knowdo.api.jobs import INTERRUPTED, resumable
from knowdo.api.results import Run, StrPath, folder_of
from knowdo.core.concurrency import wait_for
from knowdo.core.errors import InputError, Stopped
from knowdo.core.settings import token_limit, validated
from knowdo.data import permissions
from knowdo.data.files import expanded
from knowdo.models.gate import read_gate
from knowdo.models.registry import KINDS, has_server, model_name, reads
from knowdo.report import export as exporting
from knowdo.report import files
from knowdo.report import scan as scanning
from knowdo.report.terminal import progress_display
from knowdo.runs import store
from knowdo.runs.cached_model import Budget, CachedModel, TokenLimit
from knowdo.runs.folders import checked_for, discard, fresh_folder
from knowdo.runs.model_pool import JUDGE, WORKERS, ModelPool, ModelSpec
from knowdo.runs.plan import measured
from knowdo.runs.ray_cluster import connected
from knowdo.runs.ray_pool import cast_for
from knowdo.runs.resume import claim
from knowdo.runs.runner import Progress
from knowdo.scans import results, scanner
from knowdo.scans import store as ledger
from knowdo.scans.choices import columns as roles
from knowdo.scans.judge import Judged, Reservoir, judge
from knowdo.scans.metrics import OnFinding
from knowdo.scans.verdict import summary
from knowdo.traces.files import is_export, sources

JUDGE_CALLS = 200
_MOST_CALLS = 100_000


@dataclass(frozen=True)
class ScanArguments:
    """What the user asked of `scan`."""

    logs: Sequence[StrPath | Sequence[StrPath]]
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
class Judge:
    named: ModelSpec
    cast: ModelPool
    calls: int
    tokens: int | None
    max_tokens: int | None
    """For each reply, thinking included."""


def question_of(given: ScanArguments) -> scanner.Question:
    logs = [one for log in given.logs for one in ([log] if isinstance(log, str | PathLike) else log)]
    if not logs or not all(map(os.fspath, logs)):
        raise InputError("Name a log to scan: a file, a folder, or - for standard input.")
    paths = tuple(str(expanded(log)) for log in logs)
    sources(paths, lambda _: None)  # so that a private log is known before anything is written
    return scanner.Question(
        paths,
        roles.checked(given.columns or {}),
        _names(given.by),
        _names(given.options),
        read_gate(expanded(given.gate)) if given.gate else None,
    )


def _names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    names = given.split(",") if isinstance(given, str) else given or ()
    return tuple(name for one in names if (name := str(one).strip()))


def judge_of(given: ScanArguments) -> Judge | None:
    if not given.judge:
        flags = {
            "--base-url": given.base_url,
            "--set": given.settings,
            "--max-calls": given.max_calls,
            "--max-tokens-total": given.max_tokens_total,
        }
        if used := next((flag for flag, value in flags.items() if value not in (None, {})), None):
            raise InputError(f"{used} is for the judge, and there is none. Add --judge MODEL.")
        return None
    name = model_name(given.judge)
    kind = KINDS[name.partition(":")[0]]
    if "text" not in reads(name):
        raise InputError(f"{name} reads no text, so it cannot judge. Name a language model.")
    if given.base_url and not has_server(kind):
        raise InputError(
            f"--base-url is for openai:, responses:, anthropic: and inspect: models, not for {name}."
        )
    calls, tokens = (
        JUDGE_CALLS if given.max_calls is None else given.max_calls,
        given.max_tokens_total,
    )
    if not 0 < calls <= _MOST_CALLS or (tokens is not None and tokens < 1):
        raise InputError(f"--max-calls takes 1 to {_MOST_CALLS:,}, and --max-tokens-total 1 or more.")
    values = {key.removeprefix("judge."): value for key, value in (given.settings or {}).items()}
    cast = cast_for(given.ray, values, {} if isinstance(given.judge, str) else {JUDGE: given.judge})
    values.pop(WORKERS, None)
    url = values.pop("base_url", given.base_url)
    limit = token_limit(values.pop("max_tokens", None), "Setting of the judge")
    named = ModelSpec(name, validated(kind, values, "Setting of the judge"), url)
    cast.subject(JUDGE, named)  # a model that cannot be found is refused before the logs are read
    return Judge(named, cast, calls, tokens, limit)


def out_folder(folder: Path, logs: Sequence[str]) -> Path:
    """A run's folder is never read as logs, so one that holds logs must not become one."""
    with suppress(OSError):
        if (
            any(_holds(log, folder) for log in logs)
            and not (folder / "run.db").exists()
            and any(folder.iterdir())
        ):
            raise InputError(f"{folder} holds logs to be scanned. Use another --out.")
    return checked_for("scan", folder)


def export_target(target: Path, logs: Sequence[str]) -> Path:
    """An export must replace nothing but an earlier export that is unedited."""
    findings, items = exporting.paths(target)
    for path in (findings, items):
        with suppress(OSError):  # a file that cannot be looked at is reported when it is written
            if not path.is_file() or not path.stat().st_size:
                continue
            if not is_export(path):
                if log := next((log for log in logs if _holds(log, path)), None):
                    raise InputError(f"--export would replace {path}, which is among the logs in {log}.")
                raise InputError(f"--export would replace {path}, which is no export of a scan.")
            if not exporting.is_unedited(path):
                raise InputError(
                    f"--export would replace {path}, which was edited, or moved, or written by an earlier "
                    "release. Remove it, or name another file."
                )
    return target


def _holds(log: str, path: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(log))


@permissions.scope()
def scan(
    *logs: StrPath | Sequence[StrPath],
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
    outcome = execute(
        ScanArguments(
            logs,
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
    )
    if outcome.stop:
        raise outcome.stop
    return Run(outcome.folder, summary(outcome.scan))


@dataclass(frozen=True)
class Outcome:
    folder: Path
    scan: results.Scan
    stop: Stopped | None = None
    items: int = 0


def execute(given: ScanArguments) -> Outcome:
    """Scan the logs and write the report. A stop of the judge is returned with the results, not raised."""
    question, judging = question_of(given), judge_of(given)
    out = out_folder(expanded(given.out), question.paths) if given.out else None
    target = export_target(expanded(given.export), question.paths) if given.export else None
    is_new = not out or not out.exists()
    folder = out or fresh_folder(Path(question.paths[0]).stem, "scan-")
    try:
        with store.writing(folder) as db, connected(given.ray):
            stop = _scan_into(db, folder, question, judging, given.progress, bool(given.ray))
            found = _written(db, folder)
            every = (one for cost in found.costs for one in ledger.of_kind(db, cost.kind))
            items = exporting.export(every, target) if target else 0
    except (InputError, KeyboardInterrupt) as error:
        _tidy(folder, is_new)
        raise Stopped(INTERRUPTED) if isinstance(error, KeyboardInterrupt) else error from None
    return Outcome(folder, found, stop and resumable(stop, folder), items)


def rebuild(run: StrPath) -> Outcome | None:
    """Write a stored scan's summary and report again. None if the run is an audit."""
    with store.reading(folder := folder_of(run)) as db:
        return Outcome(folder, _written(db, folder)) if db.is_scan() else None


def _written(db: store.Store, folder: Path) -> results.Scan:
    found = results.read(db, folder)
    files.write_page(scanning.page(found), summary(found), folder)
    return found


def _scan_into(
    db: store.Store,
    folder: Path,
    question: scanner.Question,
    judging: Judge | None,
    shown: bool,
    spread: bool,
) -> Stopped | None:
    writer, sample = ledger.Writer(db), Reservoir(judging.calls) if judging else None
    with progress_display(shown) as display:
        scanned = scanner.scan(question, sample, writer.report, partial(_reading, display), spread)
        stored, judged = scanned.ledger, None
        if judging and sample:
            judged = wait_for(judging.cast.closing(_ask(judging, sample, db, folder, writer.report, display)))
            done = ledger.Judging(judging.named.model, sample.seen, dict(judged.grades), not judged.stop)
            stored = replace(stored, judging=done)
    writer.save(stored, scanned.tally(question, judged))
    return judged.stop if judged else None


def _reading(display: Progress, done: int, total: int) -> None:
    if total:
        display("reading", done, total)


async def _ask(
    judging: Judge, sample: Reservoir, db: store.Store, folder: Path, report: OnFinding, display: Progress
) -> Judged:
    named, cast = judging.named, judging.cast
    model = cast.model(JUDGE, named)
    assert model is not None
    identity = {"model": named.model, **measured(named.settings), **model.identity}
    claim(db, "judge identity", {JUDGE: identity}, folder)
    db.forget(db.failed())
    room = TokenLimit(db, JUDGE, cast.subject(JUDGE, named).default_max_tokens, [judging.max_tokens])
    budget = Budget(None, judging.tokens)
    meter = CachedModel(
        model, db, budget, room, named.settings.concurrency * cast.copies, "calls to the judge"
    )
    return await judge(sample, meter, report, partial(display, JUDGE), judging.max_tokens)


def _tidy(folder: Path, is_new: bool) -> None:
    """A folder that holds no scan and no paid call is not left behind."""
    try:
        with store.reading(folder) as db:
            empty = db.is_empty() and db.get("plan") is None
    except InputError:
        return
    if empty:
        discard(folder, remove=is_new)
