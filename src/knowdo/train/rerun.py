"""Checks that running a finished training again would take nothing out of its report."""

import json
from contextlib import suppress
from pathlib import Path

from knowdo.core.errors import InputError
from knowdo.core.types import Json
from knowdo.runs.plan import make_plan
from knowdo.runs.resume import as_stored
from knowdo.train.engine.folder import read_record
from knowdo.train.engine.loop import Length
from knowdo.train.job import Job

_MAY_GROW = ("samples", "max_tokens", "judge_tokens")


def check_nothing_lost(job: Job, length: Length, folder: Path) -> None:
    """Raise InputError if the folder's report has a result that this job would not produce again.

    A run that trains further is not checked, since the old report does not apply to its new model.
    """
    lost = None
    with suppress(OSError, ValueError, KeyError, TypeError):  # there is no report that can be read
        summary, record = json.loads((folder / "summary.json").read_bytes()), read_record(folder)
        if record and record["finished"] and length.progress(record["log"]) >= 1:
            lost = _lost_audit(job, summary.get("before")) or _lost_check(job, summary)
    if lost:
        raise InputError(
            f"The report in {folder} has {lost}, which this command would lose. Ask for that again, or "
            f"measure the model apart with knowdo audit hf:{folder}."
        )


def _lost_audit(job: Job, before: Json | None) -> str | None:
    if not before:
        return None
    wanted = as_stored(make_plan(job.model, job.audit).stored())["probes"] if job.audit else {}
    for name, probe in before["probes"].items():
        old, new = probe["settings"], wanted.get(name)
        if not new or new["samples"] < old["samples"]:
            return f"audits of {name} with test_samples={old['samples']}"
        if changed := next((k for k, v in old.items() if k not in _MAY_GROW and new.get(k, v) != v), None):
            return f"audits of {name} with {changed}={json.dumps(old[changed])}"
    return None if before["seed"] == job.settings.test_seed else f"audits with test_seed={before['seed']}"


def _lost_check(job: Job, summary: Json) -> str | None:
    if "prose_loss" in summary["checks"] and not job.settings.ability:
        return "the checks of ability=true"
    problems = max((figure["n"] for figure in summary.get("verifier", {}).values()), default=0)
    return f"a test on {problems:,} problems" if problems > job.settings.test_samples else None
