"""Each feed-forward matrix's inputs and output gradients, whose product is a text's gradient."""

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
    ids = torch.zeros(len(texts), max(len(t.prefix) + len(t.tokens) for t in texts), dtype=torch.long)
    read, scored = torch.zeros_like(ids, dtype=torch.bool), torch.zeros_like(ids, dtype=torch.bool)
    for row, text in enumerate(texts):
        end = len(text.prefix) + len(text.tokens)
        ids[row, :end] = torch.tensor([*text.prefix, *text.tokens])
        read[row, : end - 1], scored[row, len(text.prefix) - 1 : end - 1] = True, True
    ids, read, scored = (one.to(network.device) for one in (ids, read, scored))
    seen: dict[Any, Factors] = {}

    def keep(module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        seen[module] = inputs[0].detach(), output.requires_grad_()

    hooks = [module.register_forward_hook(keep) for module in modules]
    try:  # the padding comes last, where no token of a causal model sees it
        logits = network(input_ids=ids, use_cache=False).logits[scored]
    finally:
        for hook in hooks:
            hook.remove()
    labels = ids.roll(-1, 1)[scored]
    if sampler:
        chances = logits.detach().softmax(-1).cpu()
        labels = torch.multinomial(chances, 1, generator=sampler)[:, 0].to(ids.device)
    total = -torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    gradients = torch.autograd.grad(total, [seen[module][1] for module in modules])
    return [
        (seen[module][0].reshape(*ids.shape, -1) * read[..., None], gradient.reshape(*ids.shape, -1))
        for module, gradient in zip(modules, gradients, strict=True)
    ]
