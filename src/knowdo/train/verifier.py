"""What a verifier's job is trained on, and tested on."""

from collections.abc import Callable, Sequence

import torch

from knowdo.core.results import Figure
from knowdo.data.items.solutions import SolutionSet
from knowdo.train.cast import frozen, problems_of
from knowdo.train.engine.distributed import DistributedContext
from knowdo.train.examples.base import SftExample, batch_of
from knowdo.train.examples.steps import marked, step_lessons
from knowdo.train.job import Job
from knowdo.train.rollouts import training_seed
from knowdo.train.settings import VerifierSettings
from knowdo.train.verifying import figures


def lessons(
    job: Job, settings: VerifierSettings, team: DistributedContext
) -> Callable[[int], Sequence[SftExample]]:
    solver = frozen(job, settings.solver or job.model, team)

    def solutions(step: int) -> Sequence[SolutionSet]:
        if not job.world:
            return batch_of(job.items, settings.batch, training_seed(job.seed), step)
        return marked(solver, problems_of(job).batch(settings.batch, step), settings, str(step))

    return lambda step: step_lessons(solutions(step), settings.writing)


def tested(job: Job, trained: str) -> dict[str, Figure]:
    """How a trained verifier does on the problems that were held out."""
    settings, team = job.settings, DistributedContext(torch.device("cpu"))
    if not isinstance(settings, VerifierSettings) or not settings.test_samples:
        return {}
    held = job.held
    if job.world:
        posed = problems_of(job).tested(settings.test_samples)
        held = marked(frozen(job, settings.solver or job.model, team), posed, settings, "test")
    return figures(frozen(job, trained, team, judges=True), held)
