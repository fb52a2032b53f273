"""For each query, the change of weights whose product with a document's gradient is its influence."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from knowdo.core.seeds import derive
from knowdo.models.local.draws import Written
from knowdo.runs.runner import Progress
from knowdo.train.influence import ekfac, gradients
from knowdo.train.influence.gradients import Factors
from knowdo.train.influence.settings import InfluenceSettings


def directions(
    settings: InfluenceSettings,
    seed: int,
    network: Any,
    modules: Sequence[Any],
    sample: Sequence[Written],
    answers: Sequence[Written],
    progress: Progress,
) -> list[Factors]:
    """For each matrix, two factors of shape (width, queries, rank)."""
    ordered = sorted(sample, key=lambda text: len(text.prefix) + len(text.tokens))
    batches = list(gradients.batched(ordered, lambda text: text, settings.batch_tokens))
    sampler, done = torch.Generator().manual_seed(derive(seed, "labels")), 0

    def passes() -> Iterator[list[Factors]]:
        nonlocal done
        for batch in batches:
            yield gradients.factors(network, modules, batch, sampler)
            progress("curvature", done := done + len(batch), 2 * len(sample))

    def fisher(vector: ekfac.Vector) -> ekfac.Vector:
        totals = [torch.zeros_like(part) for part in vector]
        for batch in batches:
            for total, part in zip(
                totals, gradients.fisher_times(network, modules, batch, vector), strict=True
            ):
                total.add_(part, alpha=1 / len(sample))
        return totals

    curvatures, each = ekfac.fitted(passes, settings.damping), list[list[Factors]]()
    for answer in answers:
        torch.manual_seed(derive(seed, "compression"))
        own = gradients.factors(network, modules, [answer])
        if settings.refine:
            whole = ekfac.refined(curvatures, [*map(gradients.dense, own)], fisher, settings.refine)
            each.append([ekfac.thin(part, settings.rank) for part in whole])
        else:
            each.append([ekfac.direction(*one, settings.rank) for one in zip(curvatures, own, strict=True)])
        progress("queries", len(each), len(answers))
    return [
        (torch.stack([ins for ins, _ in own], 1), torch.stack([outs for _, outs in own], 1))
        for own in zip(*each, strict=True)
    ]
