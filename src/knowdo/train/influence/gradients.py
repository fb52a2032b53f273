"""Per-document gradients, and the EK-FAC approximation that turns them into influence scores.

A document's influence on a query is the product of the query's gradient, the inverse of the damped Fisher
matrix, and the document's gradient. `query_directions` multiplies the first two once, and `influence_scores`
multiplies the result by the gradients of each batch of documents.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from transformers.pytorch_utils import Conv1D

from knowdo.core.errors import InputError
from knowdo.core.seeds import derive_seed
from knowdo.models.local.model import TextCompletion
from knowdo.runs.runner import Progress
from knowdo.train.influence.store import InfluenceSettings

T = TypeVar("T")
Factors = tuple[torch.Tensor, torch.Tensor]
"""Inputs and output gradients, each of shape (texts, tokens, width), and zero on the padding."""
Hook = Callable[[Any, tuple[torch.Tensor, ...], torch.Tensor], torch.Tensor | None]
_FINITE_DIFFERENCE_STEP = 3e-4  # as a fraction of the weights' norm
_FEED_FORWARD = re.compile(r"\.(\d+)\.(?:.*\.)?(?:mlp|ffn|feed_forward|fc[12])(?:\.|$)")

Vector = Sequence[torch.Tensor]
"""One part for each weight matrix."""
Passes = Callable[[], Iterable[Sequence[Factors]]]
"""Each call goes through the sample again, with labels drawn from the model."""


def query_directions(
    settings: InfluenceSettings,
    seed: int,
    network: Any,
    modules: Sequence[Any],
    sample: Sequence[TextCompletion],
    answers: Sequence[TextCompletion],
    progress: Progress,
) -> list[Factors]:
    """Return each query's gradient times the inverse curvature, which is estimated on `sample`.

    For each weight matrix, the result has two low-rank factors of shape (width, queries, rank).
    """
    ordered = sorted(sample, key=lambda text: len(text.prefix) + len(text.tokens))
    batches = list(batched(ordered, lambda text: text, settings.batch_tokens))
    sampler, done = torch.Generator().manual_seed(derive_seed(seed, "labels")), 0

    def passes() -> Iterator[list[Factors]]:
        nonlocal done
        for batch in batches:
            yield gradient_factors(network, modules, batch, sampler)
            progress("curvature", done := done + len(batch), 2 * len(sample))

    def fisher(vector: Vector) -> Vector:
        totals = [torch.zeros_like(part) for part in vector]
        for batch in batches:
            for total, part in zip(
                totals, _fisher_vector_product(network, modules, batch, vector), strict=True
            ):
                total.add_(part, alpha=1 / len(sample))
        return totals

    curvatures, per_query = _fit_ekfac(passes, settings.damping), list[list[Factors]]()
    for answer in answers:
        torch.manual_seed(derive_seed(seed, "compression"))
        factors = gradient_factors(network, modules, [answer])
        if settings.refine:
            solution = _conjugate_gradients(
                curvatures, [*map(_dense_gradient, factors)], fisher, settings.refine
            )
            per_query.append([_low_rank(part, settings.rank) for part in solution])
        else:
            per_query.append(
                [_preconditioned(*one, settings.rank) for one in zip(curvatures, factors, strict=True)]
            )
        progress("queries", len(per_query), len(answers))
    return [
        (torch.stack([ins for ins, _ in factors], 1), torch.stack([outs for _, outs in factors], 1))
        for factors in zip(*per_query, strict=True)
    ]


def influence_scores(directions: Sequence[Factors], batch: Sequence[Factors]) -> torch.Tensor:
    """Return scores of shape (texts, queries), given directions of shape (width, queries, rank)."""
    parts = (
        (torch.tensordot(inputs, ins, 1) * torch.tensordot(gradients, outs, 1)).sum((1, 3))
        for (ins, outs), (inputs, gradients) in zip(directions, batch, strict=True)
    )
    return torch.stack(list(parts)).sum(0)


def feed_forward_modules(network: Any, layers: int | None) -> list[Any]:
    """Return the linear modules of the feed-forward blocks, in the last `layers` layers or in all."""
    found = [
        (int(place[1]), module)
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and (place := _FEED_FORWARD.search(name))
    ]
    if not found or any("expert" in name for name, _ in network.named_modules()):
        raise InputError(
            "Influence needs plain feed-forward layers, and this model has none. Use a dense one."
        )
    return [module for layer, module in found if layer > found[-1][0] - (layers or len(found))]


def batched(items: Iterable[T], text: Callable[[T], TextCompletion], limit: int) -> Iterator[list[T]]:
    """Yield batches in order, each of at most `limit` tokens once padded, or else of one item."""
    batch: list[T] = []
    longest = 0
    for item in items:
        size = len(text(item).prefix) + len(text(item).tokens)
        if batch and (len(batch) + 1) * max(longest, size) > limit:
            yield batch
            batch, longest = [], 0
        batch.append(item)
        longest = max(longest, size)
    yield from [batch] if batch else []


def gradient_factors(
    network: Any,
    modules: Sequence[Any],
    texts: Sequence[TextCompletion],
    sampler: torch.Generator | None = None,
) -> list[Factors]:
    """Return the gradient of each text's log-probability for each module, as two factors.

    With a `sampler`, each scored token is drawn from the model, as the Fisher matrix requires.
    """

    def total(logits: torch.Tensor) -> torch.Tensor:
        labels = torch.tensor([token for text in texts for token in text.tokens], dtype=torch.long)
        if sampler:
            labels = torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=sampler)[:, 0]
        return -torch.nn.functional.cross_entropy(logits, labels.to(logits.device), reduction="sum")

    return _backward(network, modules, texts, total)


def _fisher_vector_product(
    network: Any, modules: Sequence[Any], texts: Sequence[TextCompletion], vector: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Multiply a change of the weights by the exact Fisher matrix, summed over the texts.

    The effect of the change on the logits is found by a finite difference, which works for any architecture.
    """
    step = _FINITE_DIFFERENCE_STEP * math.hypot(*(float(module.weight.norm()) for module in modules))
    step /= math.hypot(*(float(part.norm()) for part in vector)) or 1.0
    changes = dict(zip(modules, vector, strict=True))
    with torch.no_grad():
        moved = _logits(network, modules, texts, lambda m, inputs, out: out + step * inputs[0] @ changes[m].T)

    def total(logits: torch.Tensor) -> torch.Tensor:
        probs, change = logits.detach().softmax(-1), (moved - logits.detach()) / step
        return (logits * probs * (change - (probs * change).sum(-1, keepdim=True))).sum()

    return list(map(_dense_gradient, _backward(network, modules, texts, total)))


def _dense_gradient(pair: Factors) -> torch.Tensor:
    """The texts' summed gradient, of shape (outputs, inputs)."""
    return pair[1].flatten(0, 1).T @ pair[0].flatten(0, 1)


def _logits(
    network: Any, modules: Sequence[Any], texts: Sequence[TextCompletion], hook: Hook
) -> torch.Tensor:
    """Return the logits of each scored token. Padding comes last, where a causal model cannot see it."""
    rows = [torch.tensor([*text.prefix, *text.tokens]) for text in texts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(network.device)
    hooks = [module.register_forward_hook(hook) for module in modules]
    try:
        logits = network(input_ids=ids, use_cache=False).logits
    finally:
        for one in hooks:
            one.remove()
    scored = torch.zeros_like(ids, dtype=torch.bool)
    for at, (text, row) in enumerate(zip(texts, rows, strict=True)):
        scored[at, len(text.prefix) - 1 : len(row) - 1] = True
    picked: torch.Tensor = logits[scored]
    return picked


def _backward(
    network: Any,
    modules: Sequence[Any],
    texts: Sequence[TextCompletion],
    total: Callable[[torch.Tensor], torch.Tensor],
) -> list[Factors]:
    seen: dict[Any, Factors] = {}

    def keep(module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        seen[module] = inputs[0].detach(), output.requires_grad_()

    loss = total(_logits(network, modules, texts, keep))
    gradients = torch.autograd.grad(loss, [seen[module][1] for module in modules])
    sizes = torch.tensor([len(text.prefix) + len(text.tokens) for text in texts])
    is_input = (torch.arange(int(sizes.max())) < sizes[:, None] - 1).to(network.device)
    return [
        (
            seen[module][0].reshape(*is_input.shape, -1) * is_input[..., None],
            gradient.reshape(*is_input.shape, -1),
        )
        for module, gradient in zip(modules, gradients, strict=True)
    ]


@dataclass(frozen=True)
class _Curvature:
    """The EK-FAC approximation of the Fisher matrix, for one weight matrix."""

    inputs: torch.Tensor
    outputs: torch.Tensor
    """Eigenvectors of the two covariances."""
    values: torch.Tensor
    """The corrected eigenvalues, with the damping added."""
    damping: float

    def solve(self, gradient: torch.Tensor) -> torch.Tensor:
        return self.outputs @ (self.outputs.T @ gradient @ self.inputs / self.values) @ self.inputs.T


def _fit_ekfac(passes: Passes, damping: float) -> list[_Curvature]:
    """Fit EK-FAC in two passes: the covariances' eigenvectors first, and then the eigenvalues."""
    sums: dict[tuple[int, int], torch.Tensor] = {}
    for batch in passes():
        for at, pair in enumerate(batch):
            for side, rows in enumerate(one.flatten(0, 1) for one in pair):
                sums[at, side] = (rows.T @ rows).add_(sums.get((at, side), 0))
    bases = [
        (_eigenvectors(sums.pop((at, 0))), _eigenvectors(sums.pop((at, 1)))) for at in range(len(sums) // 2)
    ]
    values, count = [left.new_zeros(len(right), len(left)) for left, right in bases], 0
    for batch in passes():
        count += len(batch[0][0])
        for (inputs, gradients), (left, right), total in zip(batch, bases, values, strict=True):
            for one, other in zip(gradients @ right, inputs @ left, strict=True):
                total.addcmul_(rotated := one.T @ other, rotated)
    added = [damping * float(total.div_(count).mean()) + 1e-30 for total in values]
    return [
        _Curvature(*own, total.add_(one), one) for own, total, one in zip(bases, values, added, strict=True)
    ]


def _eigenvectors(covariance: torch.Tensor) -> torch.Tensor:
    vectors: torch.Tensor = torch.linalg.eigh(covariance.cpu().double()).eigenvectors
    return vectors.to(covariance)


def _preconditioned(curvature: _Curvature, query: Factors, rank: int) -> Factors:
    """One query's gradient times the inverse curvature, as two thin matrices."""
    inputs, gradients = query[0][0] @ curvature.inputs, query[1][0] @ curvature.outputs
    ins, outs = _low_rank((gradients.T @ inputs) / curvature.values, rank)
    return curvature.inputs @ ins, curvature.outputs @ outs


def _low_rank(matrix: torch.Tensor, rank: int) -> Factors:
    left, values, right = torch.svd_lowrank(matrix, min(rank + 8, *matrix.shape))
    return right[:, :rank], (left * values)[:, :rank]


def _conjugate_gradients(
    curvatures: Sequence[_Curvature], gradient: Vector, fisher: Callable[[Vector], Vector], steps: int
) -> Vector:
    """Conjugate gradients on the exact damped Fisher matrix, with EK-FAC as the preconditioner.

    That restores what EK-FAC leaves out, above all how one matrix can stand in for another.
    """

    def dot(first: Vector, second: Vector) -> float:
        return sum(float((one * other).sum()) for one, other in zip(first, second, strict=True))

    def plus(first: Vector, scale: float, second: Vector) -> Vector:
        return [one + scale * other for one, other in zip(first, second, strict=True)]

    solution: Vector = [torch.zeros_like(part) for part in gradient]
    direction, residual, previous_rho = solution, gradient, math.inf
    for _ in range(steps):
        preconditioned = [curvature.solve(part) for curvature, part in zip(curvatures, residual, strict=True)]
        if (rho := dot(residual, preconditioned)) <= 0:
            break
        direction, previous_rho = plus(preconditioned, rho / previous_rho, direction), rho
        product = [
            one + c.damping * part
            for one, c, part in zip(fisher(direction), curvatures, direction, strict=True)
        ]
        step_size = rho / dot(direction, product)
        solution, residual = plus(solution, step_size, direction), plus(residual, -step_size, product)
    return solution
