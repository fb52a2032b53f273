"""A job, from its first step or its checkpoint to a saved model."""

import json
import shutil
from pathlib import Path

import torch
import transformers

from knowdo.core.calls import Json
from knowdo.core.errors import InputError
from knowdo.models.local.loading import fingerprint, load_chat, load_network
from knowdo.runs.resume import insist
from knowdo.train.assembly import algorithm
from knowdo.train.engine import folder as files
from knowdo.train.engine import loop
from knowdo.train.engine.learner import Learner
from knowdo.train.engine.team import Team
from knowdo.train.job import Job


def train(job: Job, length: loop.Length, folder: Path, team: Team, on_step: loop.OnStep) -> Json:
    """Returns the folder's record. A run that is already as long as asked is left as it is."""
    plan, record = json.loads(json.dumps(job.stored())), files.read_record(folder)
    started = bool(record and (record["finished"] or (folder / files.CHECKPOINT).exists()))
    if record and started:
        insist(record["plan"], plan, folder)
        if record["finished"] and length.share(record["log"]) >= 1 and files.has_model(folder):
            origin = fingerprint(load_network(job.name, team.device, torch.float32))
            insist({"weights": record["weights"]}, {"weights": origin}, folder)  # it is audited as `before`
            return record
        if not (folder / files.CHECKPOINT).exists():
            mend = f"Train hf:{folder} further into" if files.has_model(folder) else "Use"
            raise InputError(f"{folder} has no checkpoint to go on from. {mend} another --out.")
    learner = Learner(job.name, load_chat(job.name), job.local, job.settings, team, job.seed, job.distils)
    transformers.logging.disable_progress_bar()  # the download, if any, is over
    steps = algorithm(job, learner)
    if record and started:
        insist({"weights": record["weights"]}, {"weights": learner.origin}, folder)
    past = loop.restored(learner, folder)
    record = {"plan": plan, "weights": learner.origin, "trained_weights": learner.trained, "finished": False}
    team.gather([None])  # all have read the folder before it changes
    if team.leads:
        files.write_record(folder, record)
        shutil.rmtree(folder / "audit" / "after", ignore_errors=True)
        for name in ("summary.json", "report.html"):
            (folder / name).unlink(missing_ok=True)
    log = loop.run(steps, learner, job.settings, length, folder, on_step, past)
    record |= {"finished": True, "processes": team.size, "log": log}
    if team.leads:
        files.write_model(folder, learner.save)
        files.write_record(folder, record)
    return record
