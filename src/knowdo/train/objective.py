"""The clipped policy objective with a KL penalty, and its minibatch updates. PPO and GRPO share both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from knowdo.core.seeds import Rng
from knowdo.models.local.model import Completion
from knowdo.train.engine.learner import Learner, LossTerms
from knowdo.train.engine.loop import StepMetrics
from knowdo.train.engine.packing import TokenScores
from knowdo.train.rollouts import flatten
from knowdo.train.settings import PolicySettings

_AVERAGED_METRICS = ("loss", "kl", "clip_fraction", "entropy", "value_loss", "gradient_norm", "rate")


@dataclass(frozen=True)
class Experience:
    """One reply that the policy sampled, with what is needed to learn from it."""

    completions: tuple[Completion, ...]
    advantage: float
    value_target: float | None = None
    """The return that the value head is trained to predict, if it is used."""
    ref_logprobs: tuple[float, ...] = ()
    """The reply's log-probabilities under the reference model, which is the one that training began with."""

    @property
    def old_logprobs(self) -> list[float]:
        """The reply's log-probabilities under the policy that sampled it."""
        return flatten(completion.logprobs for completion in self.completions)


def token_losses(
    logprobs: torch.Tensor, experience: Experience, clip: float, kl_weight: float
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Return the loss of each token, and the metrics of each token.

    The KL is the estimate r - ln r - 1, where r is the reference model's probability over the policy's.
    """
    ratio = (logprobs - logprobs.new_tensor(experience.old_logprobs)).exp()
    advantage = experience.advantage
    losses = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    metrics = {"clip_fraction": ((ratio - 1).abs() > clip).float()}
    if experience.ref_logprobs:
        log_ratio = logprobs.new_tensor(experience.ref_logprobs) - logprobs
        metrics["kl"] = log_ratio.exp() - log_ratio - 1
        losses = losses + kl_weight * metrics["kl"]
    return losses, metrics


def update_policy(
    learner: Learner,
    groups: Sequence[Sequence[Experience]],
    settings: PolicySettings,
    rng: Rng,
    value_weight: float = 0.0,
) -> StepMetrics:
    """Run the epochs of minibatch updates on one step's experiences, and return their metrics.

    Groups are shuffled whole, since the experiences of a group share their prompts and pack well together.
    """
    experiences = flatten(groups)
    if settings.shuffle:
        shuffled = rng.permutation([experience.advantage for experience in experiences])
        experiences = [replace(e, advantage=float(a)) for e, a in zip(experiences, shuffled, strict=True)]
    if settings.kl_coef:
        local = [experience.completions for experience in learner.dist.local_share(experiences)]
        scores = learner.score(local, learner.temperature, reference=True)
        ref_logprobs = learner.dist.all_gather(tuple(score.logprobs.tolist()) for score in scores)
        experiences = [replace(e, ref_logprobs=r) for e, r in zip(experiences, ref_logprobs, strict=True)]

    bounds = np.cumsum([0, *map(len, groups)])
    updates = []
    for _ in range(settings.epochs if experiences else 0):
        ordered = flatten(experiences[bounds[g] : bounds[g + 1]] for g in rng.permutation(len(groups)))
        # The minibatches have even sizes, so that no update rests on a small remainder.
        count = -(-len(ordered) // settings.batch_size)
        for index in range(count):
            batch = ordered[len(ordered) * index // count : len(ordered) * (index + 1) // count]
            updates.append(_update_on_batch(learner, batch, settings, value_weight))

    metrics: StepMetrics = {
        name: float(np.mean([update[name] for update in updates])) if updates and name in updates[0] else None
        for name in _AVERAGED_METRICS
    }
    if learner.replay and updates:
        metrics["replay_loss"] = float(np.mean([update["replay_loss"] for update in updates]))
    return metrics | {"samples": len(experiences), "tokens": sum(update["tokens"] for update in updates)}


def _update_on_batch(
    learner: Learner, batch: Sequence[Experience], settings: PolicySettings, value_weight: float
) -> dict[str, float]:
    """Make one update, in which every token has the same weight, however long its reply is."""
    token_count = sum(len(experience.old_logprobs) for experience in batch)

    def loss_terms(experience: Experience, scores: TokenScores) -> LossTerms:
        losses, metrics = token_losses(scores.logprobs, experience, settings.clip_range, settings.kl_coef)
        per_token = {"loss": losses, "entropy": scores.entropies, **metrics}
        terms = {name: values.sum() / token_count for name, values in per_token.items()}
        if experience.value_target is not None:
            terms["value_loss"] = (learner.value(scores) - experience.value_target) ** 2 / len(batch)
            terms["loss"] = terms["loss"] + value_weight * terms["value_loss"]
        return terms

    return learner.update(batch, loss_terms, learner.temperature)
