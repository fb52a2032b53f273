"""Playing a probe's episodes with the model under training, by the rules and prompts of an audit."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from knowdo.core.agent import Agent, Choice, Context, Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.model import Capabilities, ModelOutput, Request
from knowdo.core.seeds import derive_seed, pick, stream
from knowdo.models.local.model import Completion, LocalModel
from knowdo.probes.base import Trial
from knowdo.probes.registry import PROBES
from knowdo.runs.plan import Plan
from knowdo.runs.units import context
from knowdo.train.engine.distributed import DistributedContext
from knowdo.train.settings import TaughtSettings
from knowdo.train.teachers import Teacher

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Move:
    situation: Situation
    decision: Decision
    draws: tuple[Completion, ...]
    """What the model drew in the reply that the decision rests on. Empty if it was not asked."""
    reward: float = 0.0

    @property
    def choice(self) -> Choice:
        assert self.situation.choice
        return self.situation.choice

    @property
    def invalid(self) -> bool:
        return (self.decision.covers or self.decision.outcome) != "ok"


class Stage:
    """Turns that share one model. It is opened only if a turn calls it."""

    def __init__(self, seed: int, opener: Callable[[], LocalModel]) -> None:
        self.seed, self._opener = seed, opener
        self._model: LocalModel | None = None
        self._draws: dict[str, list[Completion]] = {}

    async def turn(
        self, agent: Agent, name: str, situation: Situation, state: dict[str, Any] | None = None
    ) -> Move:
        own = context(self.seed, name, stream(self.seed, name), {} if state is None else state, self._call)
        decision = await agent.act(situation, own)
        return Move(situation, decision, tuple(self._draws.pop(decision.key or "", ())))

    async def reply(self, name: str, request: Request) -> ModelOutput:
        reply = await self._call(name, request.with_config(seed=derive_seed(self.seed, name)))
        del self._draws[name]
        return reply

    async def _call(self, key: str, request: Request) -> ModelOutput:
        self._model = self._model or self._opener()
        return await self._model.generate(request, log=self._draws.setdefault(key, []))

    async def close(self) -> None:
        if self._model:
            await self._model.close()


@dataclass(frozen=True)
class Player:
    """The student, and the processes over which its work is spread."""

    seed: int
    opener: Callable[[], LocalModel]
    team: DistributedContext
    concurrency: int

    def each(self, items: Sequence[T], work: Callable[[Stage, T], Awaitable[R]]) -> list[R]:
        """The results for this process's share of the items."""

        async def play() -> list[R]:
            stage, room = Stage(self.seed, self.opener), asyncio.Semaphore(self.concurrency)

            async def one(item: T) -> R:
                async with room:
                    return await work(stage, item)

            try:
                return await gather_all(*map(one, self.team.share(items)))
            finally:
                await stage.close()

        return asyncio.run(play())

    def all(self, items: Sequence[T], work: Callable[[Stage, T], Awaitable[R]]) -> list[R]:
        return self.team.gather(self.each(items, work))


def training_seed(seed: int) -> int:
    """A 63-bit hash, so that no seed that a user would give an audit deals the training cases."""
    return derive_seed(seed, "training")


@dataclass(frozen=True)
class World:
    name: str
    plan: Plan
    scores: bool
    cut: int | None

    async def episode(self, stage: Stage, agent: Agent, index: int, name: str) -> list[Move]:
        """`index` fixes the world and its luck, and `name` the agent's."""

        async def unused(step: str, situation: Situation) -> Decision:
            raise AssertionError("a match asks nothing itself")

        abilities, data = Capabilities(tools=False, scores=self.scores), self.plan.data.get(self.name)
        trial = Trial(stage.seed, index, self.plan.scenario, abilities, unused, unused, agent.observe, data)
        begin = PROBES[self.name].match
        assert begin
        match, state = begin(self.plan.probes[self.name], trial), dict[str, Any]()
        moves: list[Move] = []
        while not match.over and len(moves) != self.cut:
            move = await stage.turn(agent, f"{name}/{len(moves)}", match.turn(), state)
            moves.append(Move(move.situation, move.decision, move.draws, match.play(move.decision)))
        return moves


@dataclass(frozen=True)
class _Guide:
    """The teacher, with a share of its moves made at random."""

    teacher: Teacher
    wander: float

    async def act(self, situation: Situation, context: Context) -> Decision:
        choice, rng = situation.choice, context.rng
        assert choice
        among = choice.options if rng.random() < self.wander else self.teacher(choice, rng).best
        return Decision(context.id, "ok", pick(rng, among))

    def observe(self, decision_id: str, reward: float) -> None:
        """Rewards reach the teacher through the history."""


def visits(
    player: Player, world: World, teacher: Teacher, student: Agent, settings: TaughtSettings, step: int
) -> list[Move]:
    """The moves of a step's episodes, whose states are there for the teacher to label."""

    async def play(stage: Stage, index: int) -> list[Move]:
        rng, wander = stream(stage.seed, "who plays", index), settings.wander
        if 0 < wander < 1:  # from episodes that are nearly all chance to ones that are nearly the teacher's
            wander = rng.beta(2 * wander, 2 * (1 - wander))
        agent = student if rng.random() < settings.own else _Guide(teacher, wander)
        return await world.episode(stage, agent, index, f"episode/{index}")

    return flat(player.all(range(step * settings.episodes, (step + 1) * settings.episodes), play))


def flat(groups: Iterable[Iterable[T]]) -> list[T]:
    return [one for group in groups for one in group]
