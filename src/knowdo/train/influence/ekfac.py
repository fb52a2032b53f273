"""The Fisher matrix of each weight matrix in a Kronecker eigenbasis, with its eigenvalues fitted again."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from knowdo.train.influence.gradients import Factors

Passes = Callable[[], Iterable[Sequence[Factors]]]
"""Each call goes through the sample again, with labels drawn from the model."""


@dataclass(frozen=True)
class Curvature:
    inputs: torch.Tensor
    outputs: torch.Tensor
    """Eigenvectors of the two covariances."""
    values: torch.Tensor
    """Damped."""


def fitted(passes: Passes, damping: float) -> list[Curvature]:
    sums: dict[tuple[int, int], torch.Tensor] = {}
    for batch in passes():
        for at, pair in enumerate(batch):
            for side, rows in enumerate(one.flatten(0, 1) for one in pair):
                sums[at, side] = (rows.T @ rows).add_(sums.get((at, side), 0))
    bases = [(_basis(sums.pop((at, 0))), _basis(sums.pop((at, 1)))) for at in range(len(sums) // 2)]
    values, count = [left.new_zeros(len(right), len(left)) for left, right in bases], 0
    for batch in passes():
        count += len(batch[0][0])
        for (inputs, gradients), (left, right), total in zip(batch, bases, values, strict=True):
            for one, other in zip(gradients @ right, inputs @ left, strict=True):
                total.addcmul_(rotated := one.T @ other, rotated)
    return [
        Curvature(left, right, total.add_(damping * total.mean() + 1e-30).div_(count))
        for (left, right), total in zip(bases, values, strict=True)
    ]


def _basis(covariance: torch.Tensor) -> torch.Tensor:
    vectors: torch.Tensor = torch.linalg.eigh(covariance.cpu().double()).eigenvectors
    return vectors.to(covariance)


def direction(curvature: Curvature, query: Factors, rank: int) -> Factors:
    """One query's gradient times the inverse curvature, as two thin matrices."""
    inputs, gradients = query[0][0] @ curvature.inputs, query[1][0] @ curvature.outputs
    whole = (gradients.T @ inputs) / curvature.values
    left, values, right = torch.svd_lowrank(whole, min(rank + 8, *whole.shape))
    return curvature.inputs @ right[:, :rank], curvature.outputs @ (left * values)[:, :rank]


def influences(directions: Sequence[Factors], batch: Sequence[Factors]) -> torch.Tensor:
    """Of shape (texts, queries), given directions of shape (width, queries, rank)."""
    parts = (
        (torch.tensordot(inputs, ins, 1) * torch.tensordot(gradients, outs, 1)).sum((1, 3))
        for (ins, outs), (inputs, gradients) in zip(directions, batch, strict=True)
    )
    return torch.stack(list(parts)).sum(0)
