"""The Fisher matrix of each weight matrix in a Kronecker eigenbasis, with its eigenvalues fitted again."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from knowdo.train.influence.gradients import Factors

Vector = Sequence[torch.Tensor]
"""One part for each weight matrix."""
Passes = Callable[[], Iterable[Sequence[Factors]]]
"""Each call goes through the sample again, with labels drawn from the model."""


@dataclass(frozen=True)
class Curvature:
    inputs: torch.Tensor
    outputs: torch.Tensor
    """Eigenvectors of the two covariances."""
    values: torch.Tensor
    """Damped."""
    damping: float

    def solved(self, gradient: torch.Tensor) -> torch.Tensor:
        return self.outputs @ (self.outputs.T @ gradient @ self.inputs / self.values) @ self.inputs.T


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
    added = [damping * float(total.div_(count).mean()) + 1e-30 for total in values]
    return [
        Curvature(*own, total.add_(one), one) for own, total, one in zip(bases, values, added, strict=True)
    ]


def _basis(covariance: torch.Tensor) -> torch.Tensor:
    vectors: torch.Tensor = torch.linalg.eigh(covariance.cpu().double()).eigenvectors
    return vectors.to(covariance)


def direction(curvature: Curvature, query: Factors, rank: int) -> Factors:
    """One query's gradient times the inverse curvature, as two thin matrices."""
    inputs, gradients = query[0][0] @ curvature.inputs, query[1][0] @ curvature.outputs
    ins, outs = thin((gradients.T @ inputs) / curvature.values, rank)
    return curvature.inputs @ ins, curvature.outputs @ outs


def thin(whole: torch.Tensor, rank: int) -> Factors:
    left, values, right = torch.svd_lowrank(whole, min(rank + 8, *whole.shape))
    return right[:, :rank], (left * values)[:, :rank]


def refined(
    curvatures: Sequence[Curvature], gradient: Vector, fisher: Callable[[Vector], Vector], steps: int
) -> Vector:
    """Conjugate gradients on the exact damped Fisher matrix, with EK-FAC as the preconditioner.

    That restores what EK-FAC leaves out, above all how one matrix can stand in for another.
    """

    def dot(first: Vector, second: Vector) -> float:
        return sum(float((one * other).sum()) for one, other in zip(first, second, strict=True))

    def plus(first: Vector, scale: float, second: Vector) -> Vector:
        return [one + scale * other for one, other in zip(first, second, strict=True)]

    found: Vector = [torch.zeros_like(part) for part in gradient]
    way, rest, before = found, gradient, math.inf
    for _ in range(steps):
        guess = [curvature.solved(part) for curvature, part in zip(curvatures, rest, strict=True)]
        if (size := dot(rest, guess)) <= 0:
            break
        way, before = plus(guess, size / before, way), size
        bent = [one + c.damping * part for one, c, part in zip(fisher(way), curvatures, way, strict=True)]
        stride = size / dot(way, bent)
        found, rest = plus(found, stride, way), plus(rest, -stride, bent)
    return found


def influences(directions: Sequence[Factors], batch: Sequence[Factors]) -> torch.Tensor:
    """Of shape (texts, queries), given directions of shape (width, queries, rank)."""
    parts = (
        (torch.tensordot(inputs, ins, 1) * torch.tensordot(gradients, outs, 1)).sum((1, 3))
        for (ins, outs), (inputs, gradients) in zip(directions, batch, strict=True)
    )
    return torch.stack(list(parts)).sum(0)
