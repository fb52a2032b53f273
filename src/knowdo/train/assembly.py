"""From a job to its algorithm, with the lessons or the states that feed it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import torch

from knowdo.core.calls import Json, Request
from knowdo.core.errors import InputError
from knowdo.core.results import Figure
from knowdo.models.local.loading import load_chat
from knowdo.models.local.model import LocalModel, load_model
from knowdo.probes.premise.probe import PremiseSettings
from knowdo.train.engine.learner import Learner
from knowdo.train.engine.loop import Algorithm
from knowdo.train.engine.team import Team, join
from knowdo.train.grpo import Grpo, State, expert_states
from knowdo.train.job import Job
from knowdo.train.lessons import files, roles
from knowdo.train.lessons.cloning import cloning
from knowdo.train.lessons.lesson import Lesson, batch_of
from knowdo.train.lessons.premises import distilling, judging
from knowdo.train.lessons.steps import marked, step_lessons
from knowdo.train.lessons.targets import Encoder
from knowdo.train.ppo import Ppo
from knowdo.train.problems import Problems
from knowdo.train.rollouts import Player, World, flat, training_seed
from knowdo.train.settings import GrpoSettings, PpoSettings, SftSettings, VerifierSettings
from knowdo.train.sft import Sft
from knowdo.train.stepwise import Stepwise
from knowdo.train.teachers import Teacher, teacher
from knowdo.train.verifying import figures


def algorithm(job: Job, learner: Learner) -> Algorithm:
    # A student that has begun to object would hand that on as its own reply to sound questions.
    opener = learner.original if job.distils else learner.actor
    settings, player = job.settings, _player(job, opener, learner.team)
    encoder = Encoder(learner.chat, learner.ends, learner.window)
    if isinstance(settings, VerifierSettings):
        if not job.world:  # one that is too long is refused now, and not an hour in
            for lesson in step_lessons([*job.items, *job.held]):
                encoder.target(lesson)
        return Sft(learner, encoder, _judged(job, settings, learner.team), settings, player.seed)
    if isinstance(settings, PpoSettings) and job.world == "reasoning":
        judge = _other(job, settings.verifier, learner.team, judges=True) if settings.verifier else None
        return Stepwise(learner, player, judge, _problems(job), settings)
    if isinstance(settings, PpoSettings):
        return Ppo(learner, player, *_world(job), settings)
    if isinstance(settings, GrpoSettings) and job.world:
        return Grpo(learner, player, partial(expert_states, player, *_world(job), settings), settings)
    if isinstance(settings, GrpoSettings):
        assert job.asking
        states = [State(files.asked(row, job.asking), (row.action,)) for row in job.items]
        _check_lengths(job, learner)
        return Grpo(learner, player, partial(batch_of, states, settings.states, player.seed), settings)
    assert isinstance(settings, SftSettings)
    if not job.world:
        for lesson in flat(map(files.replies, [*job.items, *job.held])):
            encoder.target(lesson)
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
    if isinstance(settings, VerifierSettings):
        if job.items:
            steps, settings = 1, settings.model_copy(update={"batch": len(job.items)})
        lessons = _judged(job, settings, join("cpu"))
        yield from (lesson.chat for step in range(steps) for lesson in lessons(step))
        return
    assert isinstance(settings, SftSettings)
    if not job.world:
        yield from (conversation.chat for conversation in job.items)
        return
    player = _other(job, job.model, join("cpu"))
    if job.items:
        steps, settings = 1, settings.model_copy(update={"batch": len(job.items)})
    for step in range(steps):
        yield from (lesson.chat for lesson in _lessons(job, settings, player)(step))


def _player(job: Job, opener: Callable[[], LocalModel], team: Team) -> Player:
    return Player(training_seed(job.seed), opener, team, job.local.concurrency)


def _other(job: Job, model: str, team: Team, judges: bool = False) -> Player:
    """A model that training does not change. It is loaded when it is first asked."""
    name, device = model.removeprefix("hf:"), {"device": str(team.device)} if team.size > 1 else {}
    local = job.local.model_copy(update=device | ({"mode": "score"} if judges else {}))

    @cache
    def loaded() -> LocalModel:
        return load_model(name, load_chat(name), local)

    return _player(job, lambda: loaded().reopened(), team)


def _problems(job: Job) -> Problems:
    assert job.plan
    return Problems(job.plan, job.items, training_seed(job.seed))


def _judged(job: Job, settings: VerifierSettings, team: Team) -> Callable[[int], Sequence[Lesson]]:
    if not job.world:
        return lambda step: step_lessons(batch_of(job.items, settings.batch, training_seed(job.seed), step))
    solver, problems = _other(job, settings.solver or job.model, team), _problems(job)
    return lambda step: step_lessons(
        marked(solver, problems.batch(settings.batch, step), settings, str(step))
    )


def verifier_figures(job: Job, trained: str) -> dict[str, Figure]:
    """How a trained verifier does on the problems that were held out."""
    settings, team = job.settings, Team(torch.device("cpu"))
    if not isinstance(settings, VerifierSettings) or not settings.test_samples:
        return {}
    held = job.held
    if job.world:
        tested = _problems(job).tested(settings.test_samples)
        held = marked(_other(job, settings.solver or job.model, team), tested, settings, "test")
    return figures(_other(job, trained, team, judges=True), held)


def _world(job: Job) -> tuple[World, Teacher]:
    assert job.plan and job.world
    world = World(job.world, job.plan, job.local.mode == "score", job.settings.cut)
    return world, teacher(job.settings.teacher, job.world, job.plan.probes[job.world], job.plan.scenario)


def _lessons(job: Job, settings: SftSettings, player: Player) -> Callable[[int], Sequence[Lesson]]:
    batch, plan = partial(batch_of, job.items, settings.batch, player.seed), job.plan
    if plan is None:
        return lambda step: flat(map(files.replies, batch(step)))
    if job.world == "reasoning":
        return partial(roles.generated, _problems(job), settings)
    if not isinstance(asking := plan.probes.get("premise"), PremiseSettings):
        return partial(cloning, player, *_world(job), settings)
    if not job.distils:
        return lambda step: judging(
            asking, settings.lesson == "judge", job.local.mode == "score", batch(step)
        )

    @cache  # asking the frozen model takes longer than the update does
    def distilled(step: int) -> Sequence[Lesson]:
        return distilling(player, asking, batch(step), step)

    lap = -(-len(job.items) // settings.batch)
    return lambda step: distilled(step % lap)
