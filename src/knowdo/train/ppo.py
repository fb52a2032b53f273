"""Proximal policy optimisation (PPO), in two forms.

`PpoTrainer` trains on a model's own rationales and actions in an environment (Schmied et al., 2025).
`StepwisePpoTrainer` trains on worked solutions, with a reward at the end of each step (Wang et al., 2023).
Both compute advantages here, and leave the update to `knowdo.train.objective`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from knowdo.core.history import RunningStats
from knowdo.core.seeds import stream
from knowdo.core.types import Json
from knowdo.grading.answers import is_right
from knowdo.models.agents import ModelAgent
from knowdo.models.local.chat import Chat
from knowdo.models.local.model import TextCompletion
from knowdo.remedies.follow_through import stated_conclusion
from knowdo.remedies.stack import Stack
from knowdo.train.engine.learner import Learner
from knowdo.train.engine.loop import StepMetrics
from knowdo.train.objective import Experience, update_policy
from knowdo.train.rollouts import (
    ProblemSet,
    RolloutSession,
    RolloutWorker,
    TrainingEnv,
    Transition,
    batch_range,
    flatten,
)
from knowdo.train.settings import PpoSettings
from knowdo.train.teachers import Teacher
from knowdo.train.verifier import step_probabilities

Episode = Sequence[Transition]

_DEFAULT_DISCOUNT = 0.9


@dataclass(frozen=True)
class PpoTrainer:
    """Trains by PPO on episodes of an environment.

    In a game, a value head is the baseline. Elsewhere it is the mean return from the same step in a group of
    episodes.
    """

    learner: Learner
    worker: RolloutWorker
    env: TrainingEnv
    teacher: Teacher
    settings: PpoSettings

    def train_step(self, step: int, state: Json) -> StepMetrics:
        """Play a batch of episodes, and update the policy on their advantages."""
        settings, is_game = self.settings, self.env.name == "tictactoe"
        episodes = self.worker.map(batch_range(settings.episodes, step), self.rollout)
        raw_rewards = [[self.reward(turn) for turn in episode] for episode in episodes]

        mean, std = 0.0, 1.0  # a game's result and an agreement already have a fixed scale
        if settings.reward == "environment" and not is_game:
            mean, std = _update_reward_stats(state, flatten(raw_rewards))
        rewards = [
            [(reward - mean) / std + self.shaping(turn) for turn, reward in zip(episode, raw, strict=True)]
            for episode, raw in zip(episodes, raw_rewards, strict=True)
        ]

        discount = settings.discount
        if discount is None:
            discount = _DEFAULT_DISCOUNT if settings.reward == "environment" else 0.0
        if is_game:
            values = self.values(episodes)
            returns = [
                lambda_returns(r, v, discount, settings.gae_lambda)
                for r, v in zip(rewards, values, strict=True)
            ]
        else:
            returns = [discounted_returns(r, discount) for r in rewards]
            values = same_step_means(
                returns, settings.group_size if settings.group_size > 1 else len(returns)
            )

        on_policy = [
            [
                (turn, ret, ret - (value or 0.0))
                for turn, ret, value in zip(*row, strict=True)
                if _is_on_policy(turn) and not self.env.is_held_out(turn)
            ]
            for row in zip(episodes, returns, values, strict=True)
        ]
        rms = float(np.sqrt(np.mean([advantage**2 for _, _, advantage in flatten(on_policy)] or [0.0])))
        groups = [
            [
                Experience(turn.completions, advantage / rms if rms > 1e-9 else 0.0, ret if is_game else None)
                for turn, ret, advantage in row
            ]
            for row in on_policy
        ]
        rng = stream(self.worker.seed, "updates", step)
        return {
            "reward": float(np.mean(flatten(raw_rewards))),
            **_episode_metrics(episodes),
            **update_policy(self.learner, groups, settings, rng, settings.vf_coef),
        }

    async def rollout(self, session: RolloutSession, number: int) -> list[Transition]:
        """Play the episode with this number. The episodes of a group share their environment's seed."""
        env_index = number // self.settings.group_size
        if self.settings.pool:
            env_index = int(stream(session.seed, "pool", env_index).integers(self.settings.pool))
        agent = Stack(ModelAgent(), self.env.plan.layers)
        return await self.env.play(session, agent, env_index, f"episode/{number}")

    def reward(self, turn: Transition) -> float:
        """Return the reward that the `reward` setting names, before normalising and shaping."""
        if self.settings.reward == "environment":
            return turn.reward
        if self.settings.reward == "conclusion":
            return float(turn.decision.action in stated_conclusion(turn.decision, turn.choice)[1])
        label = self.teacher(turn.choice, stream(self.worker.seed, "teacher", turn.decision.id))
        return float(turn.decision.action in label.best)

    def shaping(self, turn: Transition) -> float:
        """Return the penalty for an invalid reply, or else the bonus for trying a new option."""
        if turn.invalid:  # it earns no bonus for what a fallback tried in its place
            return self.settings.invalid
        if self.env.name == "gym":
            return 0.0
        return self.settings.exploration_bonus * (turn.decision.action in turn.choice.untried)

    def values(self, episodes: Sequence[Episode]) -> list[list[float | None]]:
        """Return the value head's estimate for each turn, or None where the policy did not choose."""
        learner = self.learner
        completions = [turn.completions for turn in flatten(episodes) if _is_on_policy(turn)]
        scores = learner.score(learner.dist.local_share(completions), learner.temperature)
        with torch.no_grad():
            values = iter(learner.dist.all_gather(float(learner.value(score)) for score in scores))
        return [[next(values) if _is_on_policy(turn) else None for turn in episode] for episode in episodes]


def _is_on_policy(turn: Transition) -> bool:
    """An action that a remedy chose was not sampled from the policy, so it has no probability ratio."""
    return bool(turn.completions) and turn.decision.chooser is None


def _update_reward_stats(state: Json, rewards: Sequence[float]) -> tuple[float, float]:
    """Add these rewards to the running statistics in `state`, and return their mean and standard deviation.

    Checkpoints store the statistics as [count, mean, sum of squared deviations].
    """
    new = np.array(rewards)
    count, mean, scatter = state.get("rewards", (0, 0.0, 0.0))
    stats = RunningStats(count=count, mean=mean, scatter=scatter).joined(
        RunningStats(count=len(new), mean=new.mean(), scatter=new.var() * len(new))
    )
    state["rewards"] = [float(stats.count), float(stats.mean), float(stats.scatter)]
    return stats.mean, (stats.scatter / stats.count) ** 0.5 or 1.0


def _episode_metrics(episodes: Sequence[Episode]) -> StepMetrics:
    turns = flatten(episodes)
    metrics: StepMetrics = {"return": float(np.mean([sum(turn.reward for turn in e) for e in episodes]))}
    if turns[0].situation.kind == "rewarded":
        tried = [
            len({turn.decision.action for turn in e} - {None}) / len(e[0].choice.options) for e in episodes
        ]
        metrics["coverage"] = float(np.mean(tried))
    invalid = [turn.invalid for turn in turns if turn.completions]
    metrics["invalid_rate"] = float(np.mean(invalid)) if invalid else None
    metrics["overridden"] = float(np.mean([turn.decision.chooser is not None for turn in turns]))
    return metrics


def lambda_returns(
    rewards: Sequence[float], values: Sequence[float | None], discount: float, gae_lambda: float
) -> list[float]:
    """Return each step's value plus its GAE advantage. A step with no value passes its return on whole."""
    returns, future = [], 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        returns.append(reward + discount * future)
        future = returns[-1] if value is None else gae_lambda * returns[-1] + (1 - gae_lambda) * value
    return returns[::-1]


def discounted_returns(rewards: Sequence[float], discount: float) -> list[float]:
    """Return the discounted sum of the rewards from each step on."""
    return lambda_returns(rewards, [None] * len(rewards), discount, 1.0)


def same_step_means(returns: Sequence[Sequence[float]], group_size: int) -> list[list[float | None]]:
    """Return the Monte Carlo baseline: the mean return from the same step in the episodes of a group.

    An episode that has already ended counts as a return of 0.
    """
    longest = max(map(len, returns))
    padded = np.array([[*episode, *[0.0] * (longest - len(episode))] for episode in returns])
    means = padded.reshape(-1, group_size, longest).mean(axis=1).repeat(group_size, axis=0).tolist()
    return [row[: len(episode)] for row, episode in zip(means, returns, strict=True)]


@dataclass(frozen=True)
class StepwisePpoTrainer:
    """Trains by PPO on worked solutions, in which each line is an action. A verifier may reward each one."""

    learner: Learner
    worker: RolloutWorker
    verifier: RolloutWorker | None
    problems: ProblemSet
    settings: PpoSettings

    def train_step(self, step: int, state: Json) -> StepMetrics:
        """Sample solutions to a batch of problems, and update the policy on the advantages of their steps."""
        settings = self.settings
        problems = self.problems.train_batch(settings.episodes // settings.group_size, step)
        batch = [problem for problem in problems for _ in range(settings.group_size)]

        async def solve(session: RolloutSession, index: int) -> Transition:
            return await session.act(ModelAgent(), f"solution/{step}/{index}", batch[index].situation)

        turns = self.worker.map(range(len(batch)), solve)
        completions = flatten(turn.completions for turn in turns)
        solutions = [split_steps(c, self.learner.chat) for c in completions if isinstance(c, TextCompletion)]
        solved = [
            not turn.invalid and is_right(turn.decision.text, item.problem.text, item.problem.answer)
            for item, turn in zip(batch, turns, strict=True)
        ]

        # A step earns at most 0, so that a solution gains nothing by padding.
        rewards = [[0.0] * len(steps) for steps in solutions]
        if self.verifier:
            texts = [
                (item.problem.text, [tuple(text for text, _ in steps)])
                for item, steps in zip(batch, solutions, strict=True)
            ]
            rewards = [[p - 1 for p in row] for (row,) in step_probabilities(self.verifier, texts)]
        doubt = -float(np.mean(flatten(rewards)))
        for row, turn, is_solved in zip(rewards, turns, solved, strict=True):
            row[-1] += (
                settings.invalid if turn.invalid else float(is_solved and settings.reward == "environment")
            )

        discount = _DEFAULT_DISCOUNT if settings.discount is None else settings.discount
        returns = [discounted_returns(row, discount) for row in rewards]
        advantages = step_advantages(
            returns, settings.group_size if settings.group_size > 1 else len(returns)
        )
        groups = [
            [
                Experience((completion,), advantage)
                for (_, completion), advantage in zip(steps, row, strict=True)
            ]
            for steps, row in zip(solutions, advantages, strict=True)
        ]
        return {
            "reward": float(np.mean(solved)),
            **({"doubt": doubt} if self.verifier else {}),
            "invalid_rate": float(np.mean([turn.invalid for turn in turns])),
            **update_policy(self.learner, groups, settings, stream(self.worker.seed, "updates", step)),
        }


def split_steps(completion: TextCompletion, chat: Chat) -> list[tuple[str, TextCompletion]]:
    """Split a reply into its lines, each with its tokens. The last line takes any tokens after its words."""
    prefix, tokens, logprobs = completion.prefix, completion.tokens, completion.logprobs

    def text(start: int, end: int) -> str:
        return str(chat.tokenizer.decode(list(tokens[start:end]), skip_special_tokens=True))

    ends, start = [], 0
    for end in range(1, len(tokens) + 1):
        if re.search(r"[^\W_].*\n\s*\Z", text(start, end)):
            ends.append(start := end)
    if ends and not re.search(r"[^\W_]", text(start, len(tokens))):
        ends.pop()
    return [
        (
            text(start, end).strip(),
            TextCompletion(prefix + tokens[:start], tokens[start:end], logprobs[start:end]),
        )
        for start, end in zip([0, *ends], [*ends, len(tokens)], strict=True)
    ]


def step_advantages(returns: Sequence[Sequence[float]], group_size: int) -> list[list[float]]:
    """Return each return minus its group's mean at the same step, scaled to a root mean square of 1."""
    advantages = []
    for index, row in enumerate(returns):
        group = returns[index - index % group_size :][:group_size]
        means = (np.mean([other[step] for other in group if step < len(other)]) for step in range(len(row)))
        advantages.append([ret - float(mean) for ret, mean in zip(row, means, strict=True)])
    rms = float(np.sqrt(np.mean(np.square(flatten(advantages)))))
    return [[advantage / rms if rms > 1e-9 else 0.0 for advantage in row] for row in advantages]
