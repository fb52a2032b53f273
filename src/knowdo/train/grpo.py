"""Group-relative policy optimisation on single states, as in Think in Games (arXiv 2508.21365)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from knowdo.core.agent import Context, Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.seeds import stream
from knowdo.core.types import Json
from knowdo.models.agents import ModelAgent
from knowdo.train.engine.learner import Learner
from knowdo.train.engine.loop import Figures
from knowdo.train.objective import Sample, improve
from knowdo.train.rollouts import Move, Player, Stage, World, flat, visits
from knowdo.train.settings import GrpoSettings
from knowdo.train.teachers import Teacher


@dataclass(frozen=True)
class State:
    situation: Situation
    right: tuple[str, ...]


@dataclass(frozen=True)
class Grpo:
    learner: Learner
    player: Player
    states: Callable[[int], Sequence[State]]
    settings: GrpoSettings

    def __call__(self, step: int, state: Json) -> Figures:
        states = self.states(step)

        async def answer(stage: Stage, at: int) -> list[Move]:
            names = (f"state/{step}/{at}/{draw}" for draw in range(self.settings.group))
            return await gather_all(*(stage.turn(ModelAgent(), name, states[at].situation) for name in names))

        replies = self.player.all(range(len(states)), answer)
        rewards = [[self._reward(m, one) for m in moves] for one, moves in zip(states, replies, strict=True)]
        groups = [
            [Sample(m.draws, a) for m, a in zip(moves, advantages(own), strict=True) if a is not None]
            for moves, own in zip(replies, rewards, strict=True)
        ]
        known = [reward for reward in flat(rewards) if reward is not None]
        return {
            "reward": float(np.mean(known)) if known else None,
            "invalid_rate": float(np.mean([move.invalid for move in flat(replies)])),
            "even_groups": float(np.mean([not any(one.advantage for one in group) for group in groups])),
            **improve(self.learner, groups, self.settings, stream(self.player.seed, "updates", step)),
        }

    def _reward(self, move: Move, state: State) -> float | None:
        if move.decision.outcome == "truncated" and self.settings.truncated == "skip":
            return None
        return float(move.decision.action in state.right)


def advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """Standard scores within a group. A reply with no reward has none, and does not move the others'."""
    known = np.array([reward for reward in rewards if reward is not None] or [0.0])
    mean, spread = float(known.mean()), float(known.std())
    return [None if r is None else (r - mean) / spread if spread > 1e-9 else 0.0 for r in rewards]


class _Greedy(ModelAgent):
    """The student as it is audited, so that its groups are spent on the states that it will meet."""

    async def act(self, situation: Situation, context: Context) -> Decision:
        return await super().act(situation.with_config(temperature=0.0), context)


def expert_states(
    player: Player, world: World, teacher: Teacher, settings: GrpoSettings, step: int
) -> list[State]:
    """States of fresh episodes, in order. One in which every move is right teaches nothing."""
    rng, states = stream(player.seed, "states", step), []
    for move in (moves := visits(player, world, teacher, _Greedy(), settings, step)):
        states.append(State(move.situation, teacher(move.choice, rng).best))
    telling = [
        state
        for state, move in zip(states, moves, strict=True)
        if len(state.right) < len(move.choice.options) + len(move.choice.illegal)
    ] or states
    return [telling[at] for at in sorted(rng.permutation(len(telling))[: settings.states])]
