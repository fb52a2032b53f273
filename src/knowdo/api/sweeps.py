"""Running a sweep, and rebuilding its report."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from knowdo.analysis.sweep import Listing, Sweep, loaded, read_listing, swept
from knowdo.api import jobs
from knowdo.api.results import folder_of
from knowdo.core.errors import InputError, KnowdoError
from knowdo.data.files import expanded
from knowdo.report import files
from knowdo.report import sweep as sweeping
from knowdo.runs import store
from knowdo.runs.cached_model import Budget
from knowdo.runs.dry_run import totalled
from knowdo.runs.folders import checked_for, fresh_folder
from knowdo.runs.options import Options
from knowdo.runs.ray_cluster import connected
from knowdo.runs.resume import check_growth
from knowdo.runs.store import SWEEP


@dataclass(frozen=True)
class Work:
    options: Options
    listing: Listing
    jobs: Mapping[str, jobs.Job]
    """By folder."""


@dataclass(frozen=True)
class Outcome:
    folder: Path
    sweep: Sweep
    stop: KnowdoError | None = None


def prepare(arguments: jobs.Arguments) -> Work:
    """Plan an audit for each value of the sweep. Every value is checked before any is run."""
    options, given = arguments.options, arguments.given
    if options.until:
        raise InputError("--until would give a sweep's points unlike samples. Drop one of the two.")
    found = swept(options)
    key = found.listing.key
    if any(key in (name, name.rpartition(".")[2]) for name in given.get("settings") or {}) or (
        key in ("model", "samples") and given.get(key) is not None
    ):
        raise InputError(f"--sweep sets {key}, and so does another argument. Drop that one.")
    planned = {name: jobs.make_job(own, arguments.functions) for name, own in found.runs.items()}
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
    if not options.probes and 0 < len(varied) < len(plans[0]["probes"]):  # the others would repeat themselves
        return prepare(replace(arguments, options=options.model_copy(update={"probes": varied})))
    return Work(options, found.listing, planned)


def dry_run(work: Work) -> dict[str, Any]:
    runs = {name: jobs.dry_run(job) for name, job in work.jobs.items()}
    rows = {f"{name} {probe}": row for name, run in runs.items() for probe, row in run["probes"].items()}
    return {"format": 1, "dry_run": True, **totalled(rows), "probes": rows}


def execute(work: Work, progress: bool) -> Outcome:
    """One run after another, under one budget, so that only one model is in memory."""
    with connected(work.options.ray):
        return _execute(work, progress)


def _execute(work: Work, progress: bool) -> Outcome:
    options, key = work.options, work.listing.key
    folder = checked_for("audit --sweep", expanded(options.out)) if options.out else fresh_folder("sweep")
    if (before := read_listing(folder)) and before.key != key:
        raise InputError(f"{folder} holds a sweep of {before.key}. Use another --out.")
    for name, job in work.jobs.items():  # before any is run, or the folder would hold two experiments
        if (folder / name / "run.db").is_file():
            with store.reading(folder / name) as db:
                check_growth(db, job.plan, job.pool, folder / name)
    budget, stop = Budget(options.max_calls, options.max_tokens_total), None
    try:
        for name, job in work.jobs.items():
            own = replace(job, options=job.options.model_copy(update={"out": folder / name}))
            if stop := jobs.execute(own, progress, budget := budget.reopened(), folder).stop:
                break
    except KnowdoError as error:
        if before or not any(folder.glob("*/run.db")):
            with suppress(OSError):
                folder.rmdir()
            raise
        stop = error
    files.write_text(folder / SWEEP, work.listing.model_dump_json(indent=2) + "\n")
    return replace(_written(folder, work.listing), stop=stop)


def rebuild(folder: Path) -> Outcome | None:
    """None if the folder holds no sweep."""
    listing = read_listing(folder := folder_of(folder))
    return _written(folder, listing) if listing else None


def _written(folder: Path, listing: Listing) -> Outcome:
    sweep = loaded(folder, listing)
    files.write_page(sweeping.page(sweep), sweep.summary(), folder)
    return Outcome(folder, sweep)
