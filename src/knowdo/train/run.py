"""Runs a training job, from its first step or its checkpoint to a saved model, or exports its examples."""

import json
import shutil
from collections.abc import Iterator, Sequence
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
from knowdo.train import sft_data
from knowdo.train.engine import loop
from knowdo.train.engine.distributed import DistributedContext, init_distributed
from knowdo.train.engine.folder import (
    CHECKPOINT,
    has_model,
    read_checkpoint,
    read_record,
    taught_before,
    write_model,
    write_record,
)
from knowdo.train.engine.learner import Learner
from knowdo.train.grpo import GrpoTrainer, LabelledState, teacher_labelled_states
from knowdo.train.job import TrainingJob
from knowdo.train.ppo import PpoTrainer, StepwisePpoTrainer
from knowdo.train.replay import Replay, record_replay
from knowdo.train.rollouts import RolloutWorker, TrainingEnv, batch_of, flatten
from knowdo.train.rules.examples import RuleExample
from knowdo.train.rules.rewards import RulesGrpoTrainer
from knowdo.train.settings import (
    GENERATED_WORLDS,
    GrpoSettings,
    PpoSettings,
    RulesGrpoSettings,
    RulesTrainSettings,
    SftSettings,
    TrainSettings,
    VerifierSettings,
)
from knowdo.train.sft import ExampleEncoder, ExampleSource, SftExample, SftTrainer
from knowdo.train.teachers import Teacher, make_teacher
from knowdo.train.verifier import step_examples, verifier_examples


def train(
    job: TrainingJob,
    length: loop.TrainingLength,
    folder: Path,
    dist: DistributedContext,
    on_step: loop.OnStep,
) -> Json:
    """Train or resume, and return the folder's record. A run that is already long enough is left as it is."""
    plan, previous = json.loads(json.dumps(job.stored())), read_record(folder)
    has_checkpoint = (folder / CHECKPOINT).exists()
    if previous and not (previous["finished"] or has_checkpoint):
        previous = None  # that attempt saved nothing, so this one may have other settings
    if previous:
        require_same(previous["plan"], plan, folder)
        if previous["finished"] and length.progress(previous["log"]) >= 1 and has_model(folder):
            # The starting model must still be the same, since it is audited as "before".
            weights = fingerprint(load_network(job.name, dist.device, torch.float32))
            require_same({"weights": previous["weights"]}, {"weights": weights}, folder)
            return previous
        if not has_checkpoint:
            advice = f"Train hf:{folder} further into" if has_model(folder) else "Use"
            raise InputError(f"{folder} has no checkpoint to go on from. {advice} another --out.")

    learner = Learner(job.name, load_chat(job.name), job.local, job.settings, dist, job.seed, job.distils)
    transformers.logging.disable_progress_bar()  # the download, if any, is over
    trainer = make_trainer(job, learner)
    if previous:
        require_same({"weights": previous["weights"]}, {"weights": learner.initial_fingerprint}, folder)
    if job.settings.replay and length.progress((read_checkpoint(folder) or {}).get("log", [])) < 1:
        learner.replay = _replay(job, learner)
    log, state = loop.restore(learner, folder)
    record = {
        "plan": plan,
        "weights": learner.initial_fingerprint,
        "trained_weights": learner.trainable_count,
        "finished": False,
        "taught": sorted(job.taught | taught_before(job.name)),
    }
    dist.all_gather([None])  # a barrier, so that every process has read the folder before it changes
    if dist.is_main_process:
        write_record(folder, record)
        shutil.rmtree(folder / "audit" / "after", ignore_errors=True)
        for name in ("summary.json", "report.html"):
            (folder / name).unlink(missing_ok=True)

    loop.train_loop(trainer, learner, job.settings, length, folder, on_step, log, state)
    record |= {"finished": True, "processes": dist.world_size, "log": log}
    if dist.is_main_process:
        write_model(folder, learner.save)
        write_record(folder, record)
    return record


def _replay(job: TrainingJob, learner: Learner) -> Replay:
    """Record the starting model or, in a recipe's later stage, the model that the recipe began with."""
    if job.origin and job.origin != job.model:
        unsharded = job.settings.model_copy(update={"shard": False})
        name = job.origin.removeprefix("hf:")
        learner = Learner(name, learner.chat, job.local, unsharded, learner.dist, job.seed)
    return record_replay(learner, job.worker(learner.policy, learner.dist), job.settings)


def export_examples(job: TrainingJob, steps: int) -> Iterator[Json]:
    """Yield the examples of this many steps, or of one epoch of a fixed set, as rows of a chat file.

    Where the student takes part in making them, it is the untrained model.
    """
    settings = job.settings
    if isinstance(settings, SftSettings) and not job.world:
        yield from (conversation.chat for conversation in job.items)
        return
    if job.items:
        steps, settings = 1, settings.model_copy(update={"batch_size": len(job.items)})
    examples = _example_source(job, settings, job.frozen_worker(job.model, init_distributed("cpu")))
    yield from (example.exported for step in range(steps) for example in examples(step))


def make_trainer(job: TrainingJob, learner: Learner) -> loop.Trainer:
    """Return the trainer for the job's algorithm and data."""
    # Self-distillation samples the starting model. A student that had begun to object to sound questions
    # would otherwise go on to learn from those objections.
    settings = job.settings
    worker = job.worker(learner.reference_model if job.distils else learner.policy, learner.dist)
    if isinstance(settings, PpoSettings) and job.world == "reasoning":
        verifier = (
            job.frozen_worker(settings.verifier, learner.dist, scoring=True) if settings.verifier else None
        )
        return StepwisePpoTrainer(learner, worker, verifier, job.problems, settings)
    if isinstance(settings, PpoSettings):
        return PpoTrainer(learner, worker, *_env_and_teacher(job), settings)
    if isinstance(settings, RulesGrpoSettings):
        return RulesGrpoTrainer(learner, worker, partial(_rule_examples, job, worker.seed), settings)
    if isinstance(settings, GrpoSettings) and job.world:
        labelled = partial(teacher_labelled_states, worker, *_env_and_teacher(job), settings)
        return GrpoTrainer(learner, worker, labelled, settings)
    if isinstance(settings, GrpoSettings):
        logged = partial(batch_of, _logged_states(job, learner), settings.states, worker.seed)
        return GrpoTrainer(learner, worker, logged, settings)

    encoder = ExampleEncoder(
        learner.chat, learner.end_tokens, learner.context_length, job.local.thinking, job.tools_in_text
    )
    if isinstance(settings, RulesTrainSettings):

        def examples(step: int) -> list[SftExample]:
            return flatten(sft_data.chat_examples(one.chat) for one in _rule_examples(job, worker.seed, step))

        return SftTrainer(learner, encoder, examples, settings, worker.seed)
    rows = () if job.world else (*job.items, *job.held)
    is_verifier = isinstance(settings, VerifierSettings)
    for example in step_examples(rows) if is_verifier else flatten(map(sft_data.chat_examples, rows)):
        encoder.encode(example)  # an example that is too long is refused now, and not an hour in
    return SftTrainer(learner, encoder, _example_source(job, settings, worker), settings, worker.seed)


def _rule_examples(job: TrainingJob, seed: int, step: int) -> Sequence[RuleExample]:
    return flatten(batch_of(job.items, 1, seed, step))


def _env_and_teacher(job: TrainingJob) -> tuple[TrainingEnv, Teacher]:
    assert job.plan and job.world
    return job.env, make_teacher(
        job.settings.teacher, job.world, job.plan.probes[job.world], job.plan.scenario
    )


def _logged_states(job: TrainingJob, learner: Learner) -> list[LabelledState]:
    """Return the log's training rows as states, after checking that all its rows fit the model's context."""
    assert job.log_settings
    model = learner.policy()
    for row in (*job.items, *job.held):
        try:
            model.check(Request(sft_data.logged_situation(row, job.log_settings).messages))
        except InputError:
            raise InputError(f"{row.place} does not fit the model's context. Shorten it.") from None
    return [
        LabelledState(sft_data.logged_situation(row, job.log_settings), (row.action,)) for row in job.items
    ]


def _example_source(job: TrainingJob, settings: TrainSettings, worker: RolloutWorker) -> ExampleSource:
    if isinstance(settings, VerifierSettings):
        return verifier_examples(job, settings, worker.dist)
    assert isinstance(settings, SftSettings)
    batch, plan = partial(batch_of, job.items, settings.batch_size, worker.seed), job.plan
    if plan is None:
        return lambda step: flatten(map(sft_data.chat_examples, batch(step)))
    if job.world in GENERATED_WORLDS:
        return partial(sft_data.generated_examples, plan.probes[job.world], settings, worker.seed)
    if job.world == "reasoning":
        return partial(sft_data.role_examples, job.problems, settings)
    if not isinstance(premise := plan.probes.get("premise"), PremiseSettings):
        return partial(sft_data.teacher_examples, worker, *_env_and_teacher(job), settings)
    if not job.distils:
        return lambda step: sft_data.premise_label_examples(premise, settings.lesson == "judge", batch(step))

    @cache  # sampling the starting model takes longer than the update does
    def distilled(step: int) -> Sequence[SftExample]:
        return sft_data.self_distillation_examples(worker, premise, batch(step), step)

    steps_per_epoch = -(-len(job.items) // settings.batch_size)
    return lambda step: distilled(step % steps_per_epoch)
