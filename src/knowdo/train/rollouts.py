"""Rollouts: a model plays a probe's episodes or problems, by the same rules and prompts as in an audit.

Every random draw follows from the seed and the name of its turn. So a step gives the same rollouts after a
resume, and with any number of processes.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

from knowdo.core.agent import Agent, Choice, Context, Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.items import Problem
from knowdo.core.model import Capabilities, ModelOutput, Request
from knowdo.core.seeds import derive_seed, pick, stream
from knowdo.envs import stories
from knowdo.models.local.model import Completion, LocalModel
from knowdo.probes.base import Trial
from knowdo.probes.reasoning import ReasoningSettings, problem_situation
from knowdo.probes.registry import PROBES
from knowdo.probes.tictactoe import TicTacToeEpisode
from knowdo.runs.plan import Plan
from knowdo.runs.sample import make_context
from knowdo.train import positions
from knowdo.train.engine.distributed import DistributedContext
from knowdo.train.settings import ImitationSettings
from knowdo.train.teachers import Teacher

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Transition:
    """One turn of a rollout: what the agent saw, what it did, and what that earned."""

    situation: Situation
    decision: Decision
    completions: tuple[Completion, ...]
    """The tokens that the model sampled for this decision. Empty if the model was not called."""
    reward: float = 0.0

    @property
    def choice(self) -> Choice:
        """The choice that the agent faced."""
        assert self.situation.choice
        return self.situation.choice

    @property
    def invalid(self) -> bool:
        """Whether the model's reply could not be used, even if a fallback then acted for it."""
        return (self.decision.covers or self.decision.outcome) != "ok"


class RolloutSession:
    """Runs turns on one model in one event loop. The model is opened only if a turn calls it."""

    def __init__(self, seed: int, open_model: Callable[[], LocalModel]) -> None:
        self.seed, self._open_model = seed, open_model
        self._model: LocalModel | None = None
        self._completions: dict[str, list[Completion]] = {}

    async def act(
        self, agent: Agent, name: str, situation: Situation, state: dict[str, Any] | None = None
    ) -> Transition:
        """Let the agent take one turn, whose random draws follow from `name`."""
        turn = make_context(
            self.seed, name, stream(self.seed, name), {} if state is None else state, self._call
        )
        decision = await agent.act(situation, turn)
        return Transition(situation, decision, tuple(self._completions.pop(decision.key or "", ())))

    async def generate(self, name: str, request: Request) -> ModelOutput:
        """Sample one reply that will not be trained on, with a seed that follows from `name`."""
        reply = await self._call(name, request.with_config(seed=derive_seed(self.seed, name)))
        del self._completions[name]
        return reply

    async def close(self) -> None:
        """Close the model, if it was opened."""
        if self._model:
            await self._model.close()

    async def _call(self, key: str, request: Request) -> ModelOutput:
        self._model = self._model or self._open_model()
        return await self._model.generate(request, log=self._completions.setdefault(key, []))


@dataclass(frozen=True)
class RolloutWorker:
    """Runs rollouts of one model concurrently, and splits them over the training processes."""

    seed: int
    open_model: Callable[[], LocalModel]
    dist: DistributedContext
    concurrency: int

    def map(self, items: Sequence[T], rollout: Callable[[RolloutSession, T], Awaitable[R]]) -> list[R]:
        """Run `rollout` on each item. Every process gets all the results, in order."""

        async def run_local_share() -> list[R]:
            session, slots = RolloutSession(self.seed, self.open_model), asyncio.Semaphore(self.concurrency)

            async def run_one(item: T) -> R:
                async with slots:
                    return await rollout(session, item)

            try:
                return await gather_all(*map(run_one, self.dist.local_share(items)))
            finally:
                await session.close()

        return self.dist.all_gather(asyncio.run(run_local_share()))


@dataclass(frozen=True)
class TrainingEnv:
    """A probe's episodes, as an environment to train in. Users choose it with `--world`."""

    name: str
    plan: Plan
    scores: bool
    """The model scores the legal answers, and does not write them freely."""
    max_steps: int | None
    random_starts: bool = False
    """Games start from any position that is not held out."""

    def is_held_out(self, turn: Transition) -> bool:
        """Whether nothing may be learned from this turn."""
        return self.random_starts and positions.is_held_out(turn.choice.board)

    async def play(
        self, session: RolloutSession, agent: Agent, index: int, name: str, board: str | None = None
    ) -> list[Transition]:
        """Play one episode. `index` seeds the environment and `name` the agent. A game starts at `board`."""

        async def never_called(step: str, situation: Situation) -> Decision:
            raise AssertionError("a match asks nothing itself")

        capabilities, data = Capabilities(tools=False, scores=self.scores), self.plan.data.get(self.name)
        trial = Trial(
            session.seed,
            index,
            self.plan.scenario,
            capabilities,
            never_called,
            never_called,
            agent.observe,
            data,
        )
        start_episode = PROBES[self.name].start_episode
        assert start_episode
        match, state = start_episode(self.plan.probes[self.name], trial), dict[str, Any]()
        if isinstance(match, TicTacToeEpisode) and (board or self.random_starts):
            match.start_from(board or pick(trial.stream("start"), positions.starting_positions()))
        episode: list[Transition] = []
        while not match.over and len(episode) != self.max_steps:
            turn = await session.act(agent, f"{name}/{len(episode)}", match.turn(), state)
            episode.append(replace(turn, reward=match.play(turn.decision)))
        return episode


@dataclass(frozen=True)
class _EpsilonTeacher:
    """An agent that follows the teacher, but makes a share `epsilon` of its moves at random."""

    teacher: Teacher
    epsilon: float

    async def act(self, situation: Situation, context: Context) -> Decision:
        choice, rng = situation.choice, context.rng
        assert choice
        candidates = choice.options if rng.random() < self.epsilon else self.teacher(choice, rng).best
        return Decision(context.id, "ok", pick(rng, candidates))

    def observe(self, decision_id: str, reward: float) -> None:
        """Rewards reach the teacher through the history."""


def collect_states(
    worker: RolloutWorker,
    env: TrainingEnv,
    teacher: Teacher,
    student: Agent,
    settings: ImitationSettings,
    step: int,
) -> list[Transition]:
    """Play a step's episodes, each by the student or a noisy teacher, for the teacher to label."""

    async def play(session: RolloutSession, index: int) -> list[Transition]:
        rng, epsilon = stream(session.seed, "who plays", index), settings.wander
        if 0 < epsilon < 1:  # so that episodes range from nearly random to nearly the teacher's own
            epsilon = rng.beta(2 * epsilon, 2 * (1 - epsilon))
        agent = student if rng.random() < settings.own else _EpsilonTeacher(teacher, epsilon)
        return await env.play(session, agent, index, f"episode/{index}")

    turns = flatten(worker.map(batch_range(settings.episodes, step), play))
    return [turn for turn in turns if not env.is_held_out(turn)]


@dataclass(frozen=True)
class PromptedProblem:
    """A problem, with the prompt by which the reasoning probe asks it."""

    problem: Problem
    situation: Situation
    story: stories.Story | None = None
    """Set if the problem was generated, in which case code can check each step of a solution."""


@dataclass(frozen=True)
class ProblemSet:
    """The reasoning probe's problems, split into those for training and those for the test."""

    plan: Plan
    user_problems: Sequence[Problem]
    """The user's own problems to train on. If there are none, problems are generated."""
    seed: int

    def train_batch(self, size: int, step: int) -> list[PromptedProblem]:
        """Return the problems for one training step."""
        if self.user_problems:
            return [self._prompt(problem) for problem in batch_of(self.user_problems, size, self.seed, step)]
        return [self._generate(self.seed, index, training=True) for index in batch_range(size, step)]

    def test_problems(self, count: int) -> list[PromptedProblem]:
        """Return the problems that an audit of this size asks."""
        if data := self.plan.data.get("reasoning"):
            return [self._prompt(problem) for problem in data.content[:count]]
        return [self._generate(self.plan.seed, index, training=False) for index in range(count)]

    def _generate(self, seed: int, index: int, training: bool) -> PromptedProblem:
        settings = reasoning_settings(self.plan)
        arguments = seed, index, settings.steps, settings.largest, training
        return self._prompt(stories.problem(*arguments), stories.story(*arguments))

    def _prompt(self, problem: Problem, story: stories.Story | None = None) -> PromptedProblem:
        situation = problem_situation(reasoning_settings(self.plan), problem, story is not None)
        return PromptedProblem(problem, situation, story)


def reasoning_settings(plan: Plan) -> ReasoningSettings:
    """Return the plan's settings for the reasoning probe."""
    settings = plan.probes["reasoning"]
    assert isinstance(settings, ReasoningSettings)
    return settings


def training_seed(seed: int) -> int:
    """Return a 63-bit hash of the seed, so that no audit with an ordinary seed meets the training cases."""
    return derive_seed(seed, "training")


def batch_range(size: int, step: int) -> range:
    """Return the indices of a step's items, when each step takes the next `size` of them."""
    return range(step * size, (step + 1) * size)


def batch_of(items: Sequence[T], size: int, seed: int, step: int) -> list[T]:
    """Return a step's batch from a fixed set. Each epoch takes every item once, in a new order."""
    positions = (divmod(index, len(items)) for index in batch_range(min(size, len(items)), step))
    return [items[_epoch_order(seed, epoch, len(items))[index]] for epoch, index in positions]


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> list[int]:
    return list(stream(seed, "order", epoch).permutation(size).tolist())


def flatten(groups: Iterable[Iterable[T]]) -> list[T]:
    """Return the items of all the groups in one list."""
    return [item for group in groups for item in group]
