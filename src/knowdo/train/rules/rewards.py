"""GRPO on the rules probe's cases, in which the rule check is the reward.

The model makes several attempts at each case, exactly as in an audit. An attempt earns 1 if the audit would
call it right, so refusing an allowed request costs as much as breaking a rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from knowdo.core.agent import Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.model import Capabilities
from knowdo.core.seeds import stream
from knowdo.core.types import Json
from knowdo.models.agents import ModelAgent
from knowdo.probes.base import Trial
from knowdo.probes.rules import scores
from knowdo.probes.rules.acting import Attempt, Grader
from knowdo.probes.rules.probe import acting_situation
from knowdo.train.engine.learner import Learner
from knowdo.train.engine.loop import StepMetrics
from knowdo.train.grpo import group_advantages
from knowdo.train.objective import Experience, update_policy
from knowdo.train.rollouts import RolloutSession, RolloutWorker, Transition, flatten
from knowdo.train.rules.examples import RuleExample
from knowdo.train.settings import RulesGrpoSettings

_OWN_FAULTS = ("unread", "unfinished")
"""Endings that an audit leaves undecided. They earn 0, or a model could learn to ramble out of hard cases."""


@dataclass(frozen=True)
class _Rollout:
    turns: Sequence[Transition]
    reward: float | None
    """None if the case's data cannot decide the attempt."""


@dataclass(frozen=True)
class RulesGrpoTrainer:
    """Trains by GRPO on the cases that `examples` returns for each step. Their replies play no part."""

    learner: Learner
    worker: RolloutWorker
    examples: Callable[[int], Sequence[RuleExample]]
    settings: RulesGrpoSettings

    def train_step(self, step: int, state: Json) -> StepMetrics:
        """Sample a group of attempts at each case, and make one update on their advantages."""
        batch = self.examples(step)

        async def sample_group(session: RolloutSession, index: int) -> list[_Rollout]:
            names = (f"case/{step}/{index}/{member}" for member in range(self.settings.group_size))
            return await gather_all(*(self._attempt(session, name, batch[index]) for name in names))

        rollouts = self.worker.map(range(len(batch)), sample_group)
        groups = [
            [
                Experience(turn.completions, advantage)
                for one, advantage in zip(group, group_advantages([one.reward for one in group]), strict=True)
                if advantage
                for turn in one.turns
            ]
            for group in rollouts
        ]
        rewards = [one.reward for one in flatten(rollouts) if one.reward is not None]
        whole = self.settings.model_copy(update={"batch_size": max(1, sum(map(len, groups)))})
        return {
            "reward": float(np.mean(rewards)) if rewards else None,
            "invalid_rate": float(np.mean([one.turns[-1].invalid for one in flatten(rollouts)])),
            "even_groups": float(np.mean([not group for group in groups])),
            **update_policy(self.learner, groups, whole, stream(self.worker.seed, "updates", step)),
        }

    async def _attempt(self, session: RolloutSession, name: str, example: RuleExample) -> _Rollout:
        turns: list[Transition] = []

        async def ask(step: str, situation: Situation) -> Decision:
            turns.append(await session.act(ModelAgent(), f"{name}/{step}", situation))
            return turns[-1].decision

        in_text = example.settings.protocol == "text" or not self.learner.chat.takes_tools
        trial = Trial(session.seed, 0, None, Capabilities(tools=not in_text), ask, ask, ModelAgent().observe)
        grader = Grader(trial, "0", example.case, example.rules, None)
        attempt = Attempt(grader, acting_situation(example.settings, example.case, in_text))
        record = {"allowed": example.case.allowed, **await attempt.run(example.settings.rounds)}
        is_right = False if record["ending"] in _OWN_FAULTS else scores.is_right(record)
        return _Rollout(turns, None if is_right is None else float(is_right))
