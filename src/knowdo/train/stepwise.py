"""PPO on worked solutions, with a reward at the end of each step (Wang et al., 2023)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from knowdo.core.answers import is_right
from knowdo.core.calls import Json
from knowdo.core.seeds import stream
from knowdo.models.agents import ModelAgent
from knowdo.models.local.chat import Chat
from knowdo.models.local.draws import Written
from knowdo.train.engine.learner import Learner
from knowdo.train.engine.loop import Figures
from knowdo.train.objective import Sample, improve
from knowdo.train.ppo import lambda_returns
from knowdo.train.problems import Problems
from knowdo.train.rollouts import Move, Player, Stage, flat
from knowdo.train.settings import PpoSettings
from knowdo.train.verifying import judged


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
        pieces = [by_step(draw, chat) for move in moves for draw in move.draws if isinstance(draw, Written)]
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


def by_step(draw: Written, chat: Chat) -> list[tuple[str, Written]]:
    """Each line of a reply, and the tokens that wrote it. What follows the last line's words goes with it."""
    ends, start = [], 0
    for end in range(1, len(draw.tokens) + 1):
        if re.search(r"[^\W_].*\n\s*\Z", _said(draw.tokens[start:end], chat)):
            ends.append(start := end)
    if ends and not re.search(r"[^\W_]", _said(draw.tokens[start:], chat)):
        ends.pop()
    return [
        (_said(tokens, chat).strip(), Written(draw.prefix + draw.tokens[:a], tokens, draw.logprobs[a:b]))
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
