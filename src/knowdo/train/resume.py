"""Fits a job to the folder of an earlier run, so that repeating a command loses nothing."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from knowdo.core.errors import InputError
from knowdo.core.types import Json
from knowdo.runs.plan import make_plan
from knowdo.runs.resume import as_stored
from knowdo.train.engine.folder import (
    read_record,
    started_plan,
)
from knowdo.train.engine.loop import TrainingLength
from knowdo.train.job import TrainingJob

_MAY_GROW = ("samples", "max_tokens", "judge_tokens")
_CHANGED_DEFAULTS = {"replay", "replay_prompts", "replay_loss", "lora_rank", "learning_rate", "warmup_steps"}


def as_resumed(job: TrainingJob, folder: Path) -> TrainingJob:
    """Return the job with the folder's values for settings whose defaults it may predate, unless given."""
    if not (plan := started_plan(folder)):
        return job
    names = _CHANGED_DEFAULTS - job.given
    kept = {name: value for name, value in plan["settings"].items() if name in names}
    return replace(job, settings=job.settings.model_copy(update=kept))


def check_nothing_lost(job: TrainingJob, length: TrainingLength, folder: Path) -> None:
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


def _lost_audit(job: TrainingJob, before: Json | None) -> str | None:
    if not before:
        return None
    wanted = as_stored(make_plan(job.model, job.audit).stored())["probes"] if job.audit else {}
    for name, probe in before["probes"].items():
        old, new = probe["settings"], wanted.get(name)
        if not new or new["samples"] < old["samples"]:
            return f"audits of {name} with test_samples={old['samples']}"
        if changed := next((k for k, v in old.items() if k not in _MAY_GROW and new.get(k, v) != v), None):
            return f"audits of {name} with {changed}={json.dumps(old[changed])}"
    return (
        None if job.audit and before["seed"] == job.audit.seed else f"audits with test_seed={before['seed']}"
    )


def _lost_check(job: TrainingJob, summary: Json) -> str | None:
    if "prose_loss" in summary["checks"] and not job.settings.ability:
        return "the checks of ability=true"
    problems = max((figure["n"] for figure in summary.get("verifier", {}).values()), default=0)
    return f"a test on {problems:,} problems" if problems > job.settings.test_samples else None
