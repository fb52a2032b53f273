"""The models and the problems that a job plays with."""

from collections.abc import Callable
from functools import cache

from knowdo.models.local.loading import load_chat
from knowdo.models.local.model import LocalModel, load_model
from knowdo.train.engine.distributed import DistributedContext
from knowdo.train.job import Job
from knowdo.train.problems import Problems
from knowdo.train.rollouts import Player, training_seed


def player_of(job: Job, opener: Callable[[], LocalModel], team: DistributedContext) -> Player:
    return Player(training_seed(job.seed), opener, team, job.local.concurrency)


def frozen(job: Job, model: str, team: DistributedContext, judges: bool = False) -> Player:
    """A model that training does not change. It is loaded when it is first asked."""
    name, device = model.removeprefix("hf:"), {"device": str(team.device)} if team.size > 1 else {}
    local = job.local.model_copy(update=device | ({"mode": "score"} if judges else {}))

    @cache
    def loaded() -> LocalModel:
        return load_model(name, load_chat(name), local)

    return player_of(job, lambda: loaded().reopened(), team)


def problems_of(job: Job) -> Problems:
    assert job.plan
    return Problems(job.plan, job.items, training_seed(job.seed))
