"""Attention over the slots of the key-value cache, as a function for transformers' attention interface."""

from dataclasses import dataclass
from typing import Any

import torch

from knowdo.models.local.attention_plan import BlockStack, Rows, plan_attention

Pools = list[list[torch.Tensor]]
"""For each layer, its keys and its values, of shape (head, slot, width)."""


def attend_folded(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    scaling: float | None,
    softcap: float | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attention under an additive mask, and on a CPU the logarithm of each row's sum of weights.

    Heads that share their keys come as further rows of one head, so the keys are read once.
    """
    if softcap is None and q.device.type != "cpu":
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scaling), None
    if softcap is None and k.shape[-1] == v.shape[-1]:
        rows = q.shape[2]
        if rows == 1 and q.dtype == torch.bfloat16:  # this kernel takes a third of the time for two rows
            q, mask = q.repeat(1, 1, 2, 1), None if mask is None else mask.repeat(1, 1, 2, 1)
        output, total = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, attn_mask=mask, scale=scaling
        )
        return output[:, :, :rows], total[:, :, :rows]
    scores = q @ k.mT * (scaling or q.shape[-1] ** -0.5)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = (scores if mask is None else scores + mask).float()
    return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)


@dataclass(frozen=True)
class _StackTensors:
    """A stack of blocks. Its indices run over blocks, then heads, and then rows or slots."""

    size: int
    rows: torch.Tensor
    slots: torch.Tensor
    mask: torch.Tensor


class CachePass:
    """The attention of one forward pass, which writes each layer's keys and values to its pools."""

    def __init__(self, rows: Rows, pools: Pools, capacity: int, device: torch.device) -> None:
        self._pools, self._capacity, self._layer = pools, capacity, 0
        self._slots = torch.tensor([owner.slots[index] for owner, index in rows], device=device)
        self._runs, self._stacks, indices = plan_attention(rows, on_cpu=device.type == "cpu")
        self._indices = torch.from_numpy(indices).to(device)
        self._tensors: dict[tuple[int, int], list[_StackTensors]] = {}

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *options: float | None
    ) -> torch.Tensor:
        """One layer's attention, of shape (1, row, head, width). `options` are scaling and softcap."""
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotating them widens them
        keys, values = self._store(key, value)
        heads, rows = len(keys), query.shape[2]
        q = query[0].unflatten(0, (heads, -1)).transpose(1, 2).contiguous()  # (head, row, group, width)
        group, outputs, totals = q.shape[2], [], []
        if (heads, group) not in self._tensors:
            self._tensors[heads, group] = [self._on_device(stack, q) for stack in self._stacks]
        for stack in self._tensors[heads, group]:
            own, k, v = (
                states.flatten(0, 1).index_select(0, indices).view(stack.size, heads, -1, states.shape[-1])
                for states, indices in ((q, stack.rows), (keys, stack.slots), (values, stack.slots))
            )
            output, total = attend_folded(own, k, v, stack.mask, *options)
            outputs.append(output)
            totals += [total[..., None]] if total is not None and self._runs else []
        output = self._in_row_order(outputs, group)
        if self._runs:
            output, total = output.float(), self._in_row_order(totals, group)
            for run in self._runs:
                own = q[None, :, run.rows].flatten(2, 3)
                part = attend_folded(
                    own, keys[None, :, run.slots], values[None, :, run.slots], None, *options
                )
                _merge(output[run.rows], total[run.rows], *part)
        return output.to(query.dtype).view(1, rows, heads * group, -1)

    def _store(self, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        fresh = key[0], value[0]
        if self._layer == len(self._pools):
            self._pools.append([states[:, :0] for states in fresh])
        pools = self._pools[self._layer]
        self._layer += 1
        for i, states in enumerate(fresh):
            if (size := pools[i].shape[1]) < self._capacity:
                old, pools[i] = pools[i], states.new_empty((len(states), self._capacity, states.shape[2]))
                pools[i][:, :size] = old
            pools[i][:, self._slots] = states
        return pools

    def _on_device(self, stack: BlockStack, q: torch.Tensor) -> _StackTensors:
        head = torch.arange(len(q))[:, None]
        rows, slots = (
            (torch.from_numpy(indices)[:, None] + head * size).flatten().to(q.device)
            for indices, size in ((stack.rows, q.shape[1]), (stack.slots, self._capacity))
        )
        mask = torch.where(torch.from_numpy(stack.visible), 0.0, -torch.inf).to(q.device, q.dtype)
        return _StackTensors(len(stack.rows), rows, slots, mask.repeat_interleave(q.shape[2], 1)[:, None])

    def _in_row_order(self, stacked: list[torch.Tensor], group: int) -> torch.Tensor:
        """Join the stacks' results without their padding, in the shape (row, head, group, width)."""
        parts = [one.unflatten(2, (-1, group)).transpose(1, 2).flatten(0, 1) for one in stacked]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).index_select(0, self._indices)


def _merge(output: torch.Tensor, total: torch.Tensor, part: torch.Tensor, part_total: Any) -> None:
    """Add the attention to further slots, in place. Each side counts by its sum of weights."""
    part, part_total = (
        one[0].unflatten(1, (len(output), -1)).transpose(0, 1) for one in (part, part_total[..., None])
    )
    output.lerp_(part.float(), torch.sigmoid(part_total - total))
    torch.logaddexp(total, part_total, out=total)


def cached_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    tree_pass: CachePass,
    scaling: float | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """The attention function of a network that is called with a `tree_pass`."""
    return tree_pass.attend(query, key, value, scaling, softcap), None
