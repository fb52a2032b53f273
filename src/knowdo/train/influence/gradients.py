"""Each feed-forward matrix's inputs and output gradients, whose product is a text's gradient."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from transformers.pytorch_utils import Conv1D

from knowdo.core.errors import InputError
from knowdo.models.local.draws import Written

T = TypeVar("T")
Factors = tuple[torch.Tensor, torch.Tensor]
"""Inputs and output gradients, each of shape (texts, tokens, width), and zero on the padding."""
Hook = Callable[[Any, tuple[torch.Tensor, ...], torch.Tensor], torch.Tensor | None]
_NUDGE = 3e-4  # of the weights' norm
_FEED_FORWARD = re.compile(r"\.(\d+)\.(?:.*\.)?(?:mlp|ffn|feed_forward|fc[12])(?:\.|$)")


def matrices(network: Any, layers: int | None) -> list[Any]:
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


def batched(items: Iterable[T], text: Callable[[T], Written], limit: int) -> Iterator[list[T]]:
    """In order, with at most `limit` tokens once padded, or one item."""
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


def factors(
    network: Any, modules: Sequence[Any], texts: Sequence[Written], sampler: torch.Generator | None = None
) -> list[Factors]:
    """Of each text's log-probability. With a `sampler`, each token to be scored is drawn from the model."""

    def total(logits: torch.Tensor) -> torch.Tensor:
        labels = torch.tensor([token for text in texts for token in text.tokens], dtype=torch.long)
        if sampler:
            labels = torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=sampler)[:, 0]
        return -torch.nn.functional.cross_entropy(logits, labels.to(logits.device), reduction="sum")

    return _backward(network, modules, texts, total)


def fisher_times(
    network: Any, modules: Sequence[Any], texts: Sequence[Written], vector: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """The exact Fisher matrix, summed over the texts, times a change of the weights.

    What the change does to the logits comes from a small step, which any architecture can take.
    """
    step = _NUDGE * math.hypot(*(float(module.weight.norm()) for module in modules))
    step /= math.hypot(*(float(part.norm()) for part in vector)) or 1.0
    changes = dict(zip(modules, vector, strict=True))
    with torch.no_grad():
        moved = _logits(network, modules, texts, lambda m, inputs, out: out + step * inputs[0] @ changes[m].T)

    def total(logits: torch.Tensor) -> torch.Tensor:
        chances, change = logits.detach().softmax(-1), (moved - logits.detach()) / step
        return (logits * chances * (change - (chances * change).sum(-1, keepdim=True))).sum()

    return list(map(dense, _backward(network, modules, texts, total)))


def dense(pair: Factors) -> torch.Tensor:
    """The texts' summed gradient, of shape (outputs, inputs)."""
    return pair[1].flatten(0, 1).T @ pair[0].flatten(0, 1)


def _logits(network: Any, modules: Sequence[Any], texts: Sequence[Written], hook: Hook) -> torch.Tensor:
    """For each scored token. The padding comes last, where no token of a causal model sees it."""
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
    texts: Sequence[Written],
    total: Callable[[torch.Tensor], torch.Tensor],
) -> list[Factors]:
    seen: dict[Any, Factors] = {}

    def keep(module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        seen[module] = inputs[0].detach(), output.requires_grad_()

    loss = total(_logits(network, modules, texts, keep))
    gradients = torch.autograd.grad(loss, [seen[module][1] for module in modules])
    sizes = torch.tensor([len(text.prefix) + len(text.tokens) for text in texts])
    read = (torch.arange(int(sizes.max())) < sizes[:, None] - 1).to(network.device)
    return [
        (seen[module][0].reshape(*read.shape, -1) * read[..., None], gradient.reshape(*read.shape, -1))
        for module, gradient in zip(modules, gradients, strict=True)
    ]
