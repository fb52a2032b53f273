"""The reasoning probe's problems as a world to train in."""

from collections.abc import Sequence
from dataclasses import dataclass

from knowdo.core.agent import Situation
from knowdo.core.errors import InputError
from knowdo.core.items import Problem
from knowdo.envs import stories, transfer
from knowdo.probes.reasoning import ReasoningSettings, posed
from knowdo.runs.plan import Plan
from knowdo.train.examples.base import batch_of
from knowdo.train.settings import ROLES, PpoSettings, SftSettings, TrainSettings, VerifierSettings


@dataclass(frozen=True)
class Posed:
    problem: Problem
    situation: Situation
    story: stories.Story | None = None
    """Where it is generated, and its steps can be checked."""


@dataclass(frozen=True)
class Problems:
    plan: Plan
    own: Sequence[Problem]
    """The user's that are trained on. With none, they are generated."""
    seed: int

    def batch(self, size: int, step: int) -> list[Posed]:
        if self.own:
            return [self._posed(problem) for problem in batch_of(self.own, size, self.seed, step)]
        return [self._story(self.seed, at, taught=True) for at in range(step * size, (step + 1) * size)]

    def tested(self, count: int) -> list[Posed]:
        """Those that an audit asks."""
        if data := self.plan.data.get("reasoning"):
            return [self._posed(problem) for problem in data.content[:count]]
        return [self._story(self.plan.seed, at, taught=False) for at in range(count)]

    def _story(self, seed: int, at: int, taught: bool) -> Posed:
        settings = _settings(self.plan)
        which = seed, at, settings.steps, settings.largest, taught
        return self._posed(stories.problem(*which), stories.story(*which))

    def _posed(self, problem: Problem, story: stories.Story | None = None) -> Posed:
        return Posed(problem, posed(_settings(self.plan), problem.text, story is not None), story)


def _settings(plan: Plan) -> ReasoningSettings:
    settings = plan.probes["reasoning"]
    assert isinstance(settings, ReasoningSettings)
    return settings


def unseen(plan: Plan, tested: int) -> list[Problem]:
    """Of the user's problems, those that the test does not ask."""
    if not (data := plan.data.get("reasoning")):
        return []
    held = {problem.family for problem in data.content[:tested]}
    if not (kept := [problem for problem in data.content if problem.family not in held]):
        raise InputError(f"The test's {tested:,} problems leave none to train on. Lower --set test_samples.")
    return kept


def check(settings: TrainSettings, plan: Plan) -> None:
    lesson = settings.lesson if isinstance(settings, SftSettings) else None
    if (kind := _settings(plan).problems) in transfer.DOMAINS:
        raise InputError(f"problems={kind} is kept for testing transfer. Train on the stories.")
    if lesson and lesson not in ROLES:
        raise InputError(f"Say which role to teach, with --set lesson= one of: {', '.join(ROLES)}.")
    if lesson and plan.data:
        raise InputError(
            f"Questions and answers do not show how to be a {lesson}. Audit a teacher on them with the "
            "remedy, and give that run as --data, with no --world."
        )
    if (lesson == "critic") != (_settings(plan).problems == "documents"):
        raise InputError("lesson=critic and problems=documents go together. Set both, or neither.")
    if isinstance(settings, PpoSettings):
        if settings.reward not in ("environment", "verifier"):
            raise InputError("In reasoning, reward is environment or verifier.")
        if settings.reward == "verifier" and not settings.verifier:
            raise InputError("reward=verifier needs one. Add --set verifier=hf:DIR.")
    other = settings.solver if isinstance(settings, VerifierSettings) else getattr(settings, "verifier", None)
    if other and not other.startswith("hf:"):
        raise InputError(f"Training asks local models only, and not {other}. Write hf:NAME_OR_FOLDER.")
