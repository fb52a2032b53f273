"""Running a training job, from its first step or its checkpoint to a saved model."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import torch
import transformers

from knowdo.core.errors import InputError
from knowdo.core.model import Request
from knowdo.core.types import Json
from knowdo.models.local.loading import fingerprint, load_chat, load_network
from knowdo.probes.premise.probe import PremiseSettings
from knowdo.runs.resume import require_same
from knowdo.train import verifier
from knowdo.train.cast import frozen, player_of, problems_of
from knowdo.train.engine import folder as checkpoints
from knowdo.train.engine import loop
from knowdo.train.engine.distributed import DistributedContext, join
from knowdo.train.engine.learner import Learner
from knowdo.train.engine.loop import Algorithm
from knowdo.train.examples import roles
from knowdo.train.examples import sources as files
from knowdo.train.examples import sources as studies
from knowdo.train.examples.base import Encoder, SftExample, batch_of
from knowdo.train.examples.sources import cloning, distilling, judging
from knowdo.train.examples.steps import step_lessons
from knowdo.train.grpo import Grpo, State, expert_states
from knowdo.train.job import Job
from knowdo.train.ppo import Ppo, Stepwise
from knowdo.train.rollouts import Player, World, flat
from knowdo.train.settings import (
    STUDIES,
    GrpoSettings,
    PpoSettings,
    SftSettings,
    TrainSettings,
    VerifierSettings,
)
from knowdo.train.sft import Sft
from knowdo.train.teachers import Teacher, teacher


def algorithm(job: Job, learner: Learner) -> Algorithm:
    # A student that has begun to object would hand that on as its own reply to sound questions.
    opener = learner.original if job.distils else learner.actor
    settings, player = job.settings, player_of(job, opener, learner.team)
    if isinstance(settings, PpoSettings) and job.world == "reasoning":
        judge = frozen(job, settings.verifier, learner.team, judges=True) if settings.verifier else None
        return Stepwise(learner, player, judge, problems_of(job), settings)
    if isinstance(settings, PpoSettings):
        return Ppo(learner, player, *_world(job), settings)
    if isinstance(settings, GrpoSettings) and job.world:
        return Grpo(learner, player, partial(expert_states, player, *_world(job), settings), settings)
    if isinstance(settings, GrpoSettings):
        assert job.asking
        states = [State(files.asked(row, job.asking), (row.action,)) for row in job.items]
        _check_lengths(job, learner)
        return Grpo(learner, player, partial(batch_of, states, settings.states, player.seed), settings)
    encoder = Encoder(learner.chat, learner.ends, learner.window, learner.local.thinking)
    rows = () if job.world else (*job.items, *job.held)
    judges = isinstance(settings, VerifierSettings)
    for lesson in step_lessons(rows) if judges else flat(map(files.replies, rows)):
        encoder.target(lesson)  # one that is too long is refused now, and not an hour in
    return Sft(learner, encoder, _lessons(job, settings, player), settings, player.seed)


def _check_lengths(job: Job, learner: Learner) -> None:
    assert job.asking
    model = learner.actor()
    for row in (*job.items, *job.held):
        try:
            model.check(Request(files.asked(row, job.asking).messages))
        except InputError:
            raise InputError(f"{row.place} does not fit the model's context. Shorten it.") from None


def exported(job: Job, steps: int) -> Iterator[Json]:
    """The chats of so many steps, or of one pass over a fixed set. A student in them is the given model."""
    settings = job.settings
    if isinstance(settings, SftSettings) and not job.world:
        yield from (conversation.chat for conversation in job.items)
        return
    if job.items:
        steps, settings = 1, settings.model_copy(update={"batch": len(job.items)})
    lessons = _lessons(job, settings, frozen(job, job.model, join("cpu")))
    yield from (lesson.chat for step in range(steps) for lesson in lessons(step))


def _world(job: Job) -> tuple[World, Teacher]:
    assert job.plan and job.world
    world = World(job.world, job.plan, job.local.mode == "score", job.settings.cut)
    return world, teacher(job.settings.teacher, job.world, job.plan.probes[job.world], job.plan.scenario)


def _lessons(job: Job, settings: TrainSettings, player: Player) -> Callable[[int], Sequence[SftExample]]:
    if isinstance(settings, VerifierSettings):
        return verifier.lessons(job, settings, player.team)
    assert isinstance(settings, SftSettings)
    batch, plan = partial(batch_of, job.items, settings.batch, player.seed), job.plan
    if plan is None:
        return lambda step: flat(map(files.replies, batch(step)))
    if job.world in STUDIES:
        return partial(studies.generated, plan.probes[job.world], settings, player.seed)
    if job.world == "reasoning":
        return partial(roles.generated, problems_of(job), settings)
    if not isinstance(asking := plan.probes.get("premise"), PremiseSettings):
        return partial(cloning, player, *_world(job), settings)
    if not job.distils:
        return lambda step: judging(asking, settings.lesson == "judge", batch(step))

    @cache  # asking the frozen model takes longer than the update does
    def distilled(step: int) -> Sequence[SftExample]:
        return distilling(player, asking, batch(step), step)

    lap = -(-len(job.items) // settings.batch)
    return lambda step: distilled(step % lap)


def train(
    job: Job, length: loop.Length, folder: Path, team: DistributedContext, on_step: loop.OnStep
) -> Json:
    """Returns the folder's record. A run that is already as long as asked is left as it is."""
    plan, record = json.loads(json.dumps(job.stored())), checkpoints.read_record(folder)
    started = bool(record and (record["finished"] or (folder / checkpoints.CHECKPOINT).exists()))
    if record and started:
        require_same(record["plan"], plan, folder)
        if record["finished"] and length.share(record["log"]) >= 1 and checkpoints.has_model(folder):
            origin = fingerprint(load_network(job.name, team.device, torch.float32))
            require_same(
                {"weights": record["weights"]}, {"weights": origin}, folder
            )  # it is audited as `before`
            return record
        if not (folder / checkpoints.CHECKPOINT).exists():
            mend = f"Train hf:{folder} further into" if checkpoints.has_model(folder) else "Use"
            raise InputError(f"{folder} has no checkpoint to go on from. {mend} another --out.")
    learner = Learner(job.name, load_chat(job.name), job.local, job.settings, team, job.seed, job.distils)
    transformers.logging.disable_progress_bar()  # the download, if any, is over
    steps = algorithm(job, learner)
    if record and started:
        require_same({"weights": record["weights"]}, {"weights": learner.origin}, folder)
    past = loop.restored(learner, folder)
    record = {"plan": plan, "weights": learner.origin, "trained_weights": learner.trained, "finished": False}
    team.gather([None])  # all have read the folder before it changes
    if team.leads:
        checkpoints.write_record(folder, record)
        shutil.rmtree(folder / "audit" / "after", ignore_errors=True)
        for name in ("summary.json", "report.html"):
            (folder / name).unlink(missing_ok=True)
    log = loop.run(steps, learner, job.settings, length, folder, on_step, past)
    record |= {"finished": True, "processes": team.size, "log": log}
    if team.leads:
        checkpoints.write_model(folder, learner.save)
        checkpoints.write_record(folder, record)
    return record
