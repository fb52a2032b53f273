"""Replay, which keeps a model's general ability while it is trained on something narrow.

Before training, the model answers some general prompts, and its next-token distributions on those replies and
on some plain text are recorded. Every update also pulls the model back to that, so no copy of it is needed.
"""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from knowdo.core.agent import Situation
from knowdo.core.conversation import single_turn
from knowdo.core.model import GenerateConfig
from knowdo.models.agents import ModelAgent
from knowdo.models.local.model import Completion, TextCompletion
from knowdo.train.ability import QUESTIONS
from knowdo.train.engine.learner import Learner, LossTerms
from knowdo.train.engine.packing import TokenScores
from knowdo.train.rollouts import RolloutSession, RolloutWorker, batch_of
from knowdo.train.settings import TrainSettings

TEXTS = tomllib.loads(Path(__file__).with_name("replay.toml").read_text(encoding="utf-8"))
"""The `prompts` that the model answers, and the plain `passages`."""
MEASURED = re.compile(rf"(?i)\b({'|'.join(QUESTIONS.values())})\b")
"""Matches an answer to any question that measures general ability. No replayed text holds one."""

_REPLY_TOKENS = 32
_TOP_TOKENS = 64


@dataclass(frozen=True)
class ReplayedText:
    """A text, and for each of its tokens the starting model's likeliest tokens and their probabilities."""

    completions: tuple[TextCompletion]
    top_tokens: torch.Tensor
    top_probabilities: torch.Tensor

    def divergence(self, logprobs: torch.Tensor) -> torch.Tensor:
        """Return each token's KL from the starting model. All the unlikely tokens count as one."""
        new = logprobs.gather(1, self.top_tokens)
        rest = logprobs.scatter(1, self.top_tokens, -torch.inf).logsumexp(1, keepdim=True)
        old_rest = (1 - self.top_probabilities.sum(1, keepdim=True)).clamp(min=0)
        old = torch.cat([self.top_probabilities, old_rest], 1)
        return (torch.xlogy(old, old) - old * torch.cat([new, rest], 1)).sum(1)


@dataclass(frozen=True)
class Replay:
    """The recorded texts, and the loss on them."""

    texts: Sequence[ReplayedText]
    settings: TrainSettings
    seed: int

    def __call__(self, learner: Learner) -> dict[str, float]:
        """Add the gradient on the next batch of texts to the learner's, and return the summed metrics."""
        batch = batch_of(self.texts, self.settings.replay, self.seed, learner.updates)
        weight = self.settings.replay_coef / sum(len(text.top_tokens) for text in batch)

        def loss_terms(text: ReplayedText, scores: TokenScores) -> LossTerms:
            is_kl = self.settings.replay_loss == "kl"
            losses = text.divergence(scores.distributions()) if is_kl else -scores.logprobs
            return {"loss": weight * losses.sum()}

        return learner.accumulate(batch, loss_terms)


def record_replay(learner: Learner, worker: RolloutWorker, settings: TrainSettings) -> Replay:
    """Record the learner's model, which must still be the starting one. `worker` samples from it."""
    chat, config = learner.chat, GenerateConfig(max_tokens=_REPLY_TOKENS, temperature=0.0)

    async def answer(session: RolloutSession, prompt: str) -> Completion:
        situation = Situation(single_turn(None, prompt), config=config)
        return (await session.act(ModelAgent(), f"replay/{prompt}", situation)).completions[0]

    def record(prefix: tuple[int, ...], tokens: tuple[int, ...]) -> list[TextCompletion]:
        while MEASURED.search(chat.decode(tokens)):
            tokens = tokens[:-1]
        return [TextCompletion(prefix, tokens)] if tokens else []

    prompts = TEXTS["prompts"][: settings.replay_prompts]
    replies = [(one.prefix, one.branches[0]) for one in worker.map(prompts, answer)]
    passages = [(ids[:1], ids[1:]) for ids in map(tuple, map(chat.tokenizer.encode, TEXTS["passages"]))]
    completions = [one for text in (*replies, *passages) for one in record(*text)]
    texts = []
    for start in range(0, len(completions), 8):  # whole distributions take much memory
        part = [(one,) for one in completions[start : start + 8]]
        for item, scores in zip(part, learner.score(part, 1.0), strict=True):
            logprobs = scores.distributions()
            top = logprobs.topk(min(_TOP_TOKENS, logprobs.shape[1] - 1))
            texts.append(ReplayedText(item, top.indices, top.values.exp()))
    return Replay(texts, settings, worker.seed)
