"""Group-relative policy optimisation (GRPO) on single states, as in Think in Games (arXiv 2508.21365).

Each step samples a group of replies to each of some states. A reply earns 1 if it names a right action, and
its advantage is the standard score of that reward within its group.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from knowdo.core.agent import Context, Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.seeds import stream
from knowdo.core.types import Json
from knowdo.models.agents import ModelAgent
from knowdo.train.engine.learner import Learner
from knowdo.train.engine.loop import StepMetrics
from knowdo.train.objective import Experience, update_policy
from knowdo.train.rollouts import (
    RolloutSession,
    RolloutWorker,
    TrainingEnv,
    Transition,
    collect_states,
    flatten,
)
from knowdo.train.settings import GrpoSettings
from knowdo.train.teachers import Teacher


@dataclass(frozen=True)
class LabelledState:
    """A situation, and the actions that are right in it according to a teacher or a log."""

    situation: Situation
    right_actions: tuple[str, ...]


@dataclass(frozen=True)
class GrpoTrainer:
    """Trains by GRPO on the states that `states` returns for each step."""

    learner: Learner
    worker: RolloutWorker
    states: Callable[[int], Sequence[LabelledState]]
    settings: GrpoSettings

    def train_step(self, step: int, state: Json) -> StepMetrics:
        """Sample a group of replies to each state, and update the policy on their advantages."""
        batch = self.states(step)

        async def sample_group(session: RolloutSession, index: int) -> list[Transition]:
            names = (f"state/{step}/{index}/{member}" for member in range(self.settings.group_size))
            situation = batch[index].situation
            return await gather_all(*(session.act(ModelAgent(), name, situation) for name in names))

        rollouts = self.worker.map(range(len(batch)), sample_group)
        rewards = [
            [self._reward(turn, labelled) for turn in group]
            for labelled, group in zip(batch, rollouts, strict=True)
        ]
        groups = [
            [
                Experience(turn.completions, advantage)
                for turn, advantage in zip(group, group_advantages(group_rewards), strict=True)
                if advantage is not None
            ]
            for group, group_rewards in zip(rollouts, rewards, strict=True)
        ]
        known_rewards = [reward for reward in flatten(rewards) if reward is not None]
        return {
            "reward": float(np.mean(known_rewards)) if known_rewards else None,
            "invalid_rate": float(np.mean([turn.invalid for turn in flatten(rollouts)])),
            "even_groups": float(np.mean([not any(e.advantage for e in group) for group in groups])),
            **update_policy(self.learner, groups, self.settings, stream(self.worker.seed, "updates", step)),
        }

    def _reward(self, turn: Transition, labelled: LabelledState) -> float | None:
        if turn.decision.outcome == "truncated" and self.settings.truncated == "skip":
            return None
        return float(turn.decision.action in labelled.right_actions)


def group_advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """Return the standard scores of a group's rewards. A missing reward has none, and affects no other."""
    known = np.array([reward for reward in rewards if reward is not None] or [0.0])
    mean, std = float(known.mean()), float(known.std())
    return [None if reward is None else (reward - mean) / std if std > 1e-9 else 0.0 for reward in rewards]


def teacher_labelled_states(
    worker: RolloutWorker, env: TrainingEnv, teacher: Teacher, settings: GrpoSettings, step: int
) -> list[LabelledState]:
    """Play new episodes, and return a random sample of their states, in order, with the teacher's labels."""
    rng = stream(worker.seed, "states", step)
    turns = collect_states(worker, env, teacher, _GreedyStudent(), settings, step)
    states = [LabelledState(turn.situation, teacher(turn.choice, rng).best) for turn in turns]
    # A state in which every move is right gives no gradient.
    informative = [
        state
        for state, turn in zip(states, turns, strict=True)
        if len(state.right_actions) < len(turn.choice.options) + len(turn.choice.text_answer.illegal)
    ] or states
    return [informative[index] for index in sorted(rng.permutation(len(informative))[: settings.states])]


class _GreedyStudent(ModelAgent):
    """The student at temperature 0, as in an audit, so that it trains on the states that it will meet."""

    async def act(self, situation: Situation, context: Context) -> Decision:
        return await super().act(situation.with_config(temperature=0.0), context)
