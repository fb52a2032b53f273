"""The clipped policy objective with a KL penalty, which PPO and GRPO share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from knowdo.core.seeds import Rng
from knowdo.models.local.model import Completion
from knowdo.train.engine.learner import Learner, Terms
from knowdo.train.engine.loop import Figures
from knowdo.train.engine.scoring import Scored
from knowdo.train.rollouts import flat
from knowdo.train.settings import PolicySettings

_MEANS = ("loss", "kl", "clip_fraction", "entropy", "value_loss", "gradient_norm", "rate")


@dataclass(frozen=True)
class Sample:
    """One reply of the policy's own."""

    draws: tuple[Completion, ...]
    advantage: float
    target: float | None = None
    """For the value head."""
    reference: tuple[float, ...] = ()
    """Its log-probabilities under the starting model."""

    @property
    def sampled(self) -> list[float]:
        return flat(draw.logprobs for draw in self.draws)


def token_losses(
    logprobs: torch.Tensor, sample: Sample, clip: float, kl: float
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The KL is the estimate r - ln r - 1, with r the starting model's probability over the policy's."""
    ratio = (logprobs - logprobs.new_tensor(sample.sampled)).exp()
    losses = -torch.minimum(ratio * sample.advantage, ratio.clamp(1 - clip, 1 + clip) * sample.advantage)
    figures = {"clip_fraction": ((ratio - 1).abs() > clip).float()}
    if sample.reference:
        gap = logprobs.new_tensor(sample.reference) - logprobs
        figures["kl"] = gap.exp() - gap - 1
        losses = losses + kl * figures["kl"]
    return losses, figures


def improve(
    learner: Learner,
    groups: Sequence[Sequence[Sample]],
    settings: PolicySettings,
    rng: Rng,
    value_weight: float = 0.0,
) -> Figures:
    """Updates on a step's samples. Those of a group share their prompts, so they stay side by side."""
    temperature, samples = learner.local.temperature, flat(groups)
    if settings.shuffle:
        dealt = rng.permutation([sample.advantage for sample in samples])
        samples = [replace(sample, advantage=float(a)) for sample, a in zip(samples, dealt, strict=True)]
    if settings.kl:
        read = learner.read(
            [sample.draws for sample in learner.team.share(samples)], temperature, frozen=True
        )
        found = learner.team.gather(tuple(one.logprobs.tolist()) for one in read)
        samples = [replace(sample, reference=own) for sample, own in zip(samples, found, strict=True)]
    ends = np.cumsum([0, *map(len, groups)])
    updates = []
    for _ in range(settings.epochs if samples else 0):
        order = flat(samples[ends[group] : ends[group + 1]] for group in rng.permutation(len(groups)))
        count = -(-len(order) // settings.batch)  # of even size, so that no few samples make an update
        for at in range(count):
            batch = order[len(order) * at // count : len(order) * (at + 1) // count]
            updates.append(_update(learner, batch, settings, value_weight))
    figures: Figures = {
        name: float(np.mean([one[name] for one in updates])) if updates and name in updates[0] else None
        for name in _MEANS
    }
    return figures | {"samples": len(samples), "tokens": sum(one["tokens"] for one in updates)}


def _update(
    learner: Learner, batch: Sequence[Sample], settings: PolicySettings, value_weight: float
) -> dict[str, float]:
    """Every token of the batch weighs the same, however long its reply."""
    tokens = sum(len(sample.sampled) for sample in batch)

    def terms(sample: Sample, scored: Scored) -> Terms:
        losses, figures = token_losses(scored.logprobs, sample, settings.clip, settings.kl)
        each = {"loss": losses, "entropy": scored.entropies, **figures}
        parts = {name: values.sum() / tokens for name, values in each.items()}
        if sample.target is not None:
            parts["value_loss"] = (learner.value(scored) - sample.target) ** 2 / len(batch)
            parts["loss"] = parts["loss"] + value_weight * parts["value_loss"]
        return parts

    return learner.update(batch, terms, learner.local.temperature)
