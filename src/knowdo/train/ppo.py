"""PPO, on a model's own rationales and actions, or on the steps of worked solutions.

RL fine-tuning on the model's own rationales and actions (Schmied et al., 2025).

PPO on worked solutions, with a reward at the end of each step (Wang et al., 2023).
"""

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
import torch

from knowdo.core.history import RunningStats
from knowdo.core.seeds import stream
from knowdo.core.types import Json
from knowdo.grading.answers import is_right
from knowdo.models.agents import ModelAgent
from knowdo.models.local.chat import Chat
from knowdo.models.local.model import TextCompletion
from knowdo.remedies.follow_through import stated
from knowdo.remedies.stack import Stack
from knowdo.train.engine.learner import Learner
from knowdo.train.engine.loop import Figures
from knowdo.train.objective import Sample, improve
from knowdo.train.problems import Problems
from knowdo.train.rollouts import Move, Player, Stage, World, flat
from knowdo.train.settings import PpoSettings
from knowdo.train.teachers import Teacher
from knowdo.train.verifying import judged

Episode = Sequence[Move]


@dataclass(frozen=True)
class Ppo:
    learner: Learner
    player: Player
    world: World
    teacher: Teacher
    settings: PpoSettings

    def __call__(self, step: int, state: Json) -> Figures:
        s = self.settings
        episodes = self.player.all(range(step * s.episodes, (step + 1) * s.episodes), self._play)
        moves, is_game = flat(episodes), self.world.name == "tictactoe"
        has_arms = moves[0].situation.kind == "rewarded"
        earned = [[self._earned(move) for move in episode] for episode in episodes]

        centre, scale = 0.0, 1.0  # a game's result and an agreement have a scale of their own
        if s.reward == "environment" and not is_game:
            new = np.array(flat(earned))
            seen = RunningStats(*state.get("rewards", ())).joined(
                RunningStats(len(new), new.mean(), new.var() * len(new))
            )
            state["rewards"] = [float(part) for part in astuple(seen)]
            centre, scale = seen.mean, (seen.scatter / seen.count) ** 0.5 or 1.0
        rewards = [
            [(reward - centre) / scale + self._shaping(move) for move, reward in zip(*pair, strict=True)]
            for pair in zip(episodes, earned, strict=True)
        ]

        discount = (0.9 if s.reward == "environment" else 0.0) if s.discount is None else s.discount
        if is_game:
            values = self._values(episodes)
            returns = [lambda_returns(r, v, discount, s.gae) for r, v in zip(rewards, values, strict=True)]
        else:
            returns = [lambda_returns(r, [None] * len(r), discount, 1.0) for r in rewards]
            values = same_step_means(returns, s.group if s.group > 1 else len(returns))
        kept = [
            [(m, g - (v or 0.0), g) for m, g, v in zip(*row, strict=True) if is_own(m)]
            for row in zip(episodes, returns, values, strict=True)
        ]
        size = float(np.sqrt(np.mean([gain**2 for _, gain, _ in flat(kept)] or [0.0])))
        groups = [
            [
                Sample(m.draws, gain / size if size > 1e-9 else 0.0, g if is_game else None)
                for m, gain, g in row
            ]
            for row in kept
        ]
        asked = [move for move in moves if move.draws]
        return {
            "reward": float(np.mean(flat(earned))),
            "return": float(np.mean([sum(move.reward for move in episode) for episode in episodes])),
            **({"coverage": float(np.mean([_coverage(e) for e in episodes]))} if has_arms else {}),
            "invalid_rate": float(np.mean([move.invalid for move in asked])) if asked else None,
            "overridden": float(np.mean([move.decision.chooser is not None for move in moves])),
            **improve(self.learner, groups, s, stream(self.player.seed, "updates", step), s.value_weight),
        }

    async def _play(self, stage: Stage, number: int) -> list[Move]:
        index = number // self.settings.group
        if self.settings.pool:
            index = int(stream(stage.seed, "pool", index).integers(self.settings.pool))
        agent = Stack(ModelAgent(), self.world.plan.layers)
        return await self.world.episode(stage, agent, index, f"episode/{number}")

    def _earned(self, move: Move) -> float:
        if self.settings.reward == "environment":
            return move.reward
        if self.settings.reward == "conclusion":
            return float(move.decision.action in stated(move.decision, move.choice)[1])
        advice = self.teacher(move.choice, stream(self.player.seed, "teacher", move.decision.id))
        return float(move.decision.action in advice.best)

    def _shaping(self, move: Move) -> float:
        if move.invalid:  # it earns no bonus for what a fallback tried in its place
            return self.settings.invalid
        if self.world.name == "gym":
            return 0.0
        return self.settings.exploration_bonus * (move.decision.action in move.choice.untried)

    def _values(self, episodes: Sequence[Episode]) -> list[list[float | None]]:
        own = [move.draws for move in flat(episodes) if is_own(move)]
        read = self.learner.read(self.learner.team.share(own), self.learner.local.temperature)
        with torch.no_grad():
            values = iter(self.learner.team.gather(float(self.learner.value(one)) for one in read))
        return [[next(values) if is_own(move) else None for move in episode] for episode in episodes]


def is_own(move: Move) -> bool:
    """A move that a remedy made was not drawn from the policy, so it has no place in the ratio."""
    return bool(move.draws) and move.decision.chooser is None


def lambda_returns(
    rewards: Sequence[float], values: Sequence[float | None], discount: float, weight: float
) -> list[float]:
    """Each step's value plus its GAE advantage. With no values, these are the rewards-to-go."""
    returns, ahead = [], 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        returns.append(reward + discount * ahead)
        ahead = returns[-1] if value is None else weight * returns[-1] + (1 - weight) * value
    return returns[::-1]


def same_step_means(returns: Sequence[Sequence[float]], group: int) -> list[list[float | None]]:
    """The Monte Carlo baseline: the mean return from the same step in the episodes of a group.

    An episode that has ended earns nothing more.
    """
    longest = max(map(len, returns))
    table = np.array([[*own, *[0.0] * (longest - len(own))] for own in returns]).reshape(-1, group, longest)
    means = table.mean(axis=1).repeat(group, axis=0).tolist()
    return [row[: len(own)] for row, own in zip(means, returns, strict=True)]


def _coverage(episode: Episode) -> float:
    return len({move.decision.action for move in episode} - {None}) / len(episode[0].choice.options)


@dataclass(frozen=True)
class Stepwise:
    learner: Learner
    player: Player
    verifier: Player | None
    problems: Problems
    settings: PpoSettings

    def __call__(self, step: int, state: Json) -> Figures:
        s, chat = self.settings, self.learner.chat
        asked = [one for one in self.problems.batch(s.episodes // s.group, step) for _ in range(s.group)]

        async def solve(stage: Stage, at: int) -> Move:
            return await stage.turn(ModelAgent(), f"solution/{step}/{at}", asked[at].situation)

        moves = self.player.all(range(len(asked)), solve)
        pieces = [
            by_step(draw, chat) for move in moves for draw in move.draws if isinstance(draw, TextCompletion)
        ]
        pairs = list(zip(asked, moves, pieces, strict=True))
        right = [
            not move.invalid and is_right(move.decision.text, one.problem.text, one.problem.answer)
            for one, move, _ in pairs
        ]

        # A step earns at most 0, so that a solution gains nothing by padding.
        rewards = [[0.0] * len(own) for own in pieces]
        if self.verifier:
            texts = [(one.problem.text, [tuple(text for text, _ in own)]) for one, _, own in pairs]
            rewards = [[chance - 1 for chance in own] for (own,) in judged(self.verifier, texts)]
        doubt = -float(np.mean(flat(rewards)))
        for own, move, solved in zip(rewards, moves, right, strict=True):
            own[-1] += s.invalid if move.invalid else float(solved and s.reward == "environment")

        discount = 0.9 if s.discount is None else s.discount
        returns = [lambda_returns(own, [None] * len(own), discount, 1.0) for own in rewards]
        gains = advantages(returns, s.group if s.group > 1 else len(returns))
        groups = [
            [Sample((draw,), gain) for (_, draw), gain in zip(own, row, strict=True)]
            for own, row in zip(pieces, gains, strict=True)
        ]
        return {
            "reward": float(np.mean(right)),
            **({"doubt": doubt} if self.verifier else {}),
            "invalid_rate": float(np.mean([move.invalid for move in moves])),
            **improve(self.learner, groups, s, stream(self.player.seed, "updates", step)),
        }


def by_step(draw: TextCompletion, chat: Chat) -> list[tuple[str, TextCompletion]]:
    """Each line of a reply, and the tokens that wrote it. What follows the last line's words goes with it."""
    ends, start = [], 0
    for end in range(1, len(draw.tokens) + 1):
        if re.search(r"[^\W_].*\n\s*\Z", _said(draw.tokens[start:end], chat)):
            ends.append(start := end)
    if ends and not re.search(r"[^\W_]", _said(draw.tokens[start:], chat)):
        ends.pop()
    return [
        (
            _said(tokens, chat).strip(),
            TextCompletion(draw.prefix + draw.tokens[:a], tokens, draw.logprobs[a:b]),
        )
        for a, b in zip([0, *ends], [*ends, len(draw.tokens)], strict=True)
        for tokens in [draw.tokens[a:b]]
    ]


def _said(tokens: Sequence[int], chat: Chat) -> str:
    return str(chat.tokenizer.decode(list(tokens), skip_special_tokens=True))


def advantages(returns: Sequence[Sequence[float]], group: int) -> list[list[float]]:
    """Each return less the mean from the same step of its group, over the root mean square of them all."""
    gains = []
    for at, own in enumerate(returns):
        peers = returns[at - at % group :][:group]
        means = (np.mean([peer[step] for peer in peers if step < len(peer)]) for step in range(len(own)))
        gains.append([value - float(mean) for value, mean in zip(own, means, strict=True)])
    size = float(np.sqrt(np.mean(np.square(flat(gains)))))
    return [[gain / size if size > 1e-9 else 0.0 for gain in own] for own in gains]
