"""`knowdo train`: training a model and auditing it before and after, or exporting its training data."""

import gc
import shutil
import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from knowdo.analysis import compare
from knowdo.api.audit import make_job, run_job
from knowdo.api.results import CommandResult, Run
from knowdo.api.training_export import write_rows
from knowdo.core.errors import InputError, Stopped
from knowdo.report import files
from knowdo.report import train as train_report
from knowdo.report.page import Page
from knowdo.runs.results import Findings
from knowdo.runs.resume import ResumeMismatch
from knowdo.train import checks, run, verifier
from knowdo.train.engine.distributed import init_distributed
from knowdo.train.engine.folder import lock_folder
from knowdo.train.engine.loop import TrainingLength
from knowdo.train.job import TrainingJob
from knowdo.train.recipe import Recipe, check_recipe
from knowdo.train.resume import as_resumed, check_nothing_lost

_EXPORT_STEPS = 100


def train(job: TrainingJob, length: TrainingLength, folder: Path) -> CommandResult[Page] | None:
    """Train, audit and report. Return None in a job that is not tested, and in all but the first process."""
    distributed = init_distributed(job.local.device)
    if Path(job.name).expanduser().resolve() == folder.resolve():
        raise InputError(f"{folder} holds the model that training starts from. Use another --out.")
    if job.settings.shard and distributed.world_size == 1:
        raise InputError(
            "shard splits the weights over processes, and there is only one. Use torchrun, or drop it."
        )
    job = as_resumed(job, folder)
    check_nothing_lost(job, length, folder)
    with lock_folder(folder) if distributed.is_main_process else nullcontext():
        try:
            with train_report.progress(distributed.is_main_process, job, length) as on_step:
                record = run.train(job, length, folder, distributed, on_step)
            if not job.is_tested:
                distributed.all_gather([None])  # a barrier, since the next stage loads the saved model
                return None
            distributed.leave()
            if not distributed.is_main_process:
                return None
            gc.collect()
            sides = {"before": job.baseline or job.model, "after": f"hf:{folder}"} if job.audit else {}
            audits = {side: _audit(job, model, folder / "audit" / side) for side, model in sides.items()}
            compared = None
            if audits:
                with suppress(InputError):  # no reply could be read, as the report then says
                    compared = compare.compare([folder / "audit" / side for side in sides], [], None)
            checked, judged = (
                checks.compare_models(job, str(folder)),
                verifier.evaluate_verifier(job, str(folder)),
            )
            report = train_report.TrainingReport(job, record, audits, compared, checked, judged)
        except KeyboardInterrupt:
            raise Stopped("Interrupted. Run the same command to resume from the last checkpoint.") from None
        page, summary = train_report.page(report), train_report.summary(report)
        files.write_page(page, summary, folder)
    return CommandResult(Run(folder, summary), page)


def train_recipe(recipe: Recipe, folder: Path) -> CommandResult[Page] | None:
    """Run the stages in order, and report on the last. A stage that is finished is left as it is."""
    check_recipe(recipe, folder)
    model, result = recipe.model, None
    for number, stage in enumerate(recipe.stages, 1):
        job, place = recipe.job(stage, model, folder), recipe.folder(stage, folder)
        if init_distributed(job.local.device).is_main_process:
            print(f"Stage {number} of {len(recipe.stages)}: {stage.name}", file=sys.stderr, flush=True)
        result, model = train(job, TrainingLength(stage.steps), place), f"hf:{place}"
    return result


def _audit(training: TrainingJob, model: str, folder: Path) -> Findings:
    assert training.audit
    job = make_job(training.audit.model_copy(update={"model": model, "out": folder}), {})
    job = replace(job, plan=replace(job.plan, items=training.test_items))
    try:
        result = run_job(job, progress=True)
    except ResumeMismatch:  # the audit's settings have changed since
        shutil.rmtree(folder)
        result = run_job(job, progress=True)
    if result.stop:
        raise Stopped("The model is saved, and its audit was stopped. Run the same command to finish it.")
    return result.report


def export(job: TrainingJob, steps: int | None, path: Path) -> int:
    """Write the training conversations as JSON Lines, and return how many there are."""
    if steps and job.items:
        raise InputError("--export writes each example of this data once. Leave out --steps.")
    return write_rows(run.export_examples(job, steps or _EXPORT_STEPS), path)
