"""Training a model, auditing it before and after, and exporting what it would be trained on."""

import gc
import json
import shutil
from contextlib import nullcontext, suppress
from itertools import zip_longest
from pathlib import Path

from knowdo.analysis import compare
from knowdo.api import jobs
from knowdo.api.results import Run
from knowdo.core.errors import InputError, Stopped
from knowdo.report import files, ownership
from knowdo.report import train as training
from knowdo.report.page import Page
from knowdo.runs.options import Options
from knowdo.runs.results import Findings
from knowdo.runs.resume import Mismatch
from knowdo.train import checks, run, verifier
from knowdo.train.engine.distributed import join
from knowdo.train.engine.folder import claimed
from knowdo.train.engine.loop import Length
from knowdo.train.job import Job
from knowdo.train.rerun import check_nothing_lost

EXPORT_STEPS = 100


def train(job: Job, length: Length, folder: Path) -> tuple[Page, Run] | None:
    """Under torchrun, the first process alone audits and reports; the others return None."""
    team = join(job.local.device)
    if Path(job.name).expanduser().resolve() == folder.resolve():
        raise InputError(f"{folder} holds the model that training starts from. Use another --out.")
    if job.settings.shard and team.size == 1:
        raise InputError(
            "shard splits the weights over processes, and there is one. Use torchrun, or drop it."
        )
    check_nothing_lost(job, length, folder)
    with claimed(folder) if team.leads else nullcontext():
        try:
            with training.progress(team.leads, job.notes) as on_step:
                record = run.train(job, length, folder, team, on_step)
            team.leave()
            if not team.leads:
                return None
            gc.collect()
            sides = {"before": job.model, "after": f"hf:{folder}"} if job.audit else {}
            found = {
                side: _audited(job.audit, model, folder / "audit" / side)
                for side, model in sides.items()
                if job.audit
            }
            compared = None
            if found:
                with suppress(InputError):  # no reply could be read, as the report then says
                    compared = compare.compare([folder / "audit" / side for side in sides], [], None)
            checked, judged = checks.compared(job, str(folder)), verifier.tested(job, str(folder))
            outcome = training.TrainingReport(job, record, found, compared, checked, judged)
        except KeyboardInterrupt:
            raise Stopped("Interrupted. Run the same command to resume from the last checkpoint.") from None
        page, summary = training.page(outcome), training.summary(outcome)
        files.write_page(page, summary, folder)
    return page, Run(folder, summary)


def _audited(options: Options, model: str, folder: Path) -> Findings:
    options = options.model_copy(update={"model": model, "out": folder})
    job = jobs.make_job(options, {})
    try:
        outcome = jobs.execute(job, progress=True)
    except Mismatch:  # the audit's settings have changed since
        shutil.rmtree(folder)
        outcome = jobs.execute(job, progress=True)
    if outcome.stop:
        raise Stopped("The model is saved, and its audit was stopped. Run the same command to finish it.")
    return outcome.findings


def export(job: Job, steps: int | None, path: Path) -> int:
    """Returns how many conversations were written."""
    if steps and job.items:
        raise InputError("--export writes this set once through. Leave out --steps.")
    lines = (json.dumps(chat) + "\n" for chat in run.exported(job, steps or EXPORT_STEPS))
    count = 0

    def is_same(content: bytes) -> bool:
        """Nothing in such a file tells who wrote it, so only these very lessons may stand there."""
        nonlocal count
        count = len(old := content.splitlines(keepends=True))
        return all(one == other for one, other in zip_longest(old, map(str.encode, lines)))

    if not ownership.is_free(path, is_same):
        raise InputError(f"--export would replace {path}. Remove it, or name another file.")
    if not count:
        with files.replacing(path, "") as file:
            for line in lines:
                file.write(line)
                count += 1
    return count
