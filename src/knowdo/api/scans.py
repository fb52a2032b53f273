"""Scanning logs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from knowdo.api.audits import INTERRUPTED, resumable
from knowdo.api.results import Run, StrPath, folder_of
from knowdo.api.scan_arguments import Judge, export_target, judge_of, out_folder, question_of
from knowdo.api.waiting import wait_for
from knowdo.core.errors import InputError, Stopped
from knowdo.files import permissions
from knowdo.files.paths import expanded
from knowdo.report import export as exporting
from knowdo.report import files, scanning
from knowdo.report.progress import progress_display
from knowdo.runs import store
from knowdo.runs.budget import Budget
from knowdo.runs.cast import JUDGE
from knowdo.runs.cluster.connection import connected
from knowdo.runs.folders import discard, fresh_folder
from knowdo.runs.meter import Meter
from knowdo.runs.plan import measured
from knowdo.runs.resume import claim
from knowdo.runs.room import Room
from knowdo.runs.runner import Progress
from knowdo.scans import ledger, results, scanner
from knowdo.scans.findings import Report
from knowdo.scans.judge import Judged, Sample, judge
from knowdo.scans.summary import summary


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
    outcome = execute(locals())
    if outcome.stop:
        raise outcome.stop
    return Run(outcome.folder, summary(outcome.scan))


@dataclass(frozen=True)
class Outcome:
    folder: Path
    scan: results.Scan
    stop: Stopped | None = None
    items: int = 0


def execute(given: Mapping[str, Any]) -> Outcome:
    """`given` has the arguments of `scan`."""
    question, judging = question_of(given), judge_of(given)
    out = given["out"] and out_folder(expanded(given["out"]), question.paths)
    target = export_target(expanded(given["export"]), question.paths) if given["export"] else None
    is_new = not out or not out.exists()
    folder = out or fresh_folder(Path(question.paths[0]).stem, "scan-")
    try:
        with store.writing(folder) as db, connected(given["ray"]):
            stop = _scan_into(db, folder, question, judging, given["progress"], bool(given["ray"]))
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
    writer, sample = ledger.Writer(db), Sample(judging.calls) if judging else None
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
    judging: Judge, sample: Sample, db: store.Store, folder: Path, report: Report, display: Progress
) -> Judged:
    named, cast = judging.named, judging.cast
    model = cast.model(JUDGE, named)
    assert model is not None
    identity = {"model": named.model, **measured(named.settings), **model.identity}
    claim(db, "judge identity", {JUDGE: identity}, folder)
    db.forget(db.failed())
    room = Room(db, JUDGE, cast.subject(JUDGE, named).default_max_tokens, [judging.max_tokens])
    budget = Budget(None, judging.tokens)
    meter = Meter(model, db, budget, room, named.settings.concurrency * cast.copies, "calls to the judge")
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
