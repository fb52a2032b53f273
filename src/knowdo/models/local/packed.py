"""The fast backend, which runs the uncached tokens of all queries in one forward pass.

The tokens are packed into a single row with their own position ids, so no matrix product is spent on padding.
Attention is replaced, through transformers' attention interface, by a function that writes keys and values to
a pool of slots and lets each token read only the slots of its own ancestors.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from transformers import AttentionInterface

from knowdo.models.local.backend import PlainBackend, Query
from knowdo.models.local.kv_cache import BlockStack, CachedQuery, Node, PrefixTree, make_stacks

Rows = Sequence[tuple[CachedQuery, int]]
Result = TypeVar("Result")

_MIN_SPLIT_ROWS = 128  # a smaller pass waits on memory, and each half would read all the weights
_LANE_THREAD_COUNTS = (2, 4)  # the gain was measured on two cores, so larger machines use no lanes


_ATTENTION_NAME = "knowdo_tree"
_MAX_PASS_TOKENS = 512  # tokens in one pass, which bounds the activations


class _StackTensors:
    """A stack of blocks, as tensors on the network's device."""

    def __init__(self, stack: BlockStack, device: torch.device, dtype: torch.dtype) -> None:
        self.size = len(stack.rows)
        self.rows = torch.from_numpy(stack.rows).flatten().to(device)
        self.slots = torch.from_numpy(stack.slots).flatten().to(device)
        visible = torch.from_numpy(stack.visible)[:, None]
        self.visible = torch.where(visible, 0.0, -torch.inf).to(device, dtype)

    def gather(self, states: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Select from states of shape (index, head, width), giving (block, head, index, width)."""
        return states.index_select(0, indices).view(self.size, -1, *states.shape[1:]).transpose(1, 2)


@dataclass
class _PassState:
    pools: list[list[torch.Tensor]]
    capacity: int
    slots: torch.Tensor
    groups: list[_StackTensors]
    indices: torch.Tensor
    layer: int = 0

    def store(self, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        """Write this layer's new keys and values; return its two pools of (slot, head, width)."""
        fresh = [states[0].transpose(0, 1) for states in (key, value)]
        if self.layer == len(self.pools):
            self.pools.append([states.new_empty((0, *states.shape[1:])) for states in fresh])
        pools = self.pools[self.layer]
        self.layer += 1
        for i, states in enumerate(fresh):
            if len(pools[i]) < self.capacity:
                old, pools[i] = pools[i], states.new_empty((self.capacity, *states.shape[1:]))
                pools[i][: len(old)] = old
            pools[i][self.slots] = states
        return pools


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    visible: torch.Tensor,
    scaling: float | None,
    softcap: float | None,
) -> torch.Tensor:
    """Compute attention under an additive mask. The result has the shape (block, row, head, width)."""
    if softcap is None:
        # Heads that share their keys go in as further rows of one head, so the keys are read once.
        folded = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
        mask = visible.tile(q.shape[1] // k.shape[1], 1)
        output = torch.nn.functional.scaled_dot_product_attention(folded, k, v, mask, scale=scaling)
        output = output.reshape(*q.shape[:3], -1)
    else:
        k, v = (states.repeat_interleave(q.shape[1] // states.shape[1], 1) for states in (k, v))
        scores = torch.tanh(q @ k.mT * (scaling or q.shape[-1] ** -0.5) / softcap) * softcap
        output = (scores + visible).float().softmax(-1).to(v.dtype) @ v
    return output.transpose(1, 2)


@contextmanager
def use_attention(network: Any, name: str) -> Iterator[None]:
    """Make the network use a registered attention function within the block."""
    config = network.config.get_text_config()
    original, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = original


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    tree_pass: _PassState,
    scaling: float | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    keys, values = tree_pass.store(key, value)
    queries, outputs = query[0].transpose(0, 1), []
    for group in tree_pass.groups:
        k, v = group.gather(keys, group.slots), group.gather(values, group.slots)
        output = attend(group.gather(queries, group.rows), k, v, group.visible, scaling, softcap)
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).index_select(0, tree_pass.indices)[None], None


AttentionInterface.register(_ATTENTION_NAME, _attention)


def _split_rows(rows: Rows) -> list[Rows]:
    """Split the rows into two nearly equal parts, if neither would read a slot that the other writes."""
    size = len(rows)
    boundaries = [at for at in range(size * 2 // 5 + 1, size * 3 // 5) if rows[at][0] is not rows[at - 1][0]]
    for at in sorted(boundaries, key=lambda at: abs(2 * at - size)) if size >= _MIN_SPLIT_ROWS else ():
        written = {owner.nodes[index] for owner, index in rows[:at]}
        readers = {id(owner): owner for owner, _ in rows[at:]}
        if all(written.isdisjoint(owner.nodes) for owner in readers.values()):
            return [rows[:at], rows[at:]]
    return [rows]


class Lanes:
    """Runs the two halves of a large forward pass at once, each on half of the CPU threads.

    A pass is a thousand short operations. Threads that share each operation spend much of their time waiting
    for one another and for Python.
    """

    def __init__(self, threads: int) -> None:
        self._lanes = [ThreadPoolExecutor(1, "knowdo-lane") for _ in range(2)]
        # Each thread has its own count, but new ones take the last that was set, so that is put back.
        with ThreadPoolExecutor(1) as fresh:
            default = fresh.submit(torch.get_num_threads).result()
            for lane in self._lanes:
                lane.submit(_set_thread_count, threads // 2).result()
            fresh.submit(torch.set_num_threads, default).result()

    def run(self, forward: Callable[[Rows], Result], rows: Rows) -> list[Result]:
        """Call `forward` on the two halves of the rows at once, or on all of them if they cannot be split."""
        if len(parts := _split_rows(rows)) == 1:
            return [forward(rows)]
        futures = [lane.submit(forward, part) for lane, part in zip(self._lanes, parts, strict=True)]
        wait(futures)  # so that a failure leaves nothing writing to the cache
        return [future.result() for future in futures]


def lanes_for(device: torch.device) -> Lanes | None:
    """Return lanes if they are faster on this device and thread count, and otherwise None."""
    threads = torch.get_num_threads()
    # Lanes inherit this thread's cores, and OMP_PROC_BIND leaves it only one.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else threads
    return (
        Lanes(threads)
        if device.type == "cpu" and threads in _LANE_THREAD_COUNTS and cores >= threads
        else None
    )


def _set_thread_count(threads: int) -> None:
    torch.get_num_threads()  # a thread's first use of torch resets its count
    torch.set_num_threads(threads)


class PackedBackend:
    """Runs queries in shared forward passes over a prefix cache.

    Sequences longer than `max_length` tokens go to the plain backend.
    """

    def __init__(self, network: Any, capacity: int, max_length: int, lanes: Lanes | None = None) -> None:
        self._network, self.max_length, self._lanes = network, max_length, lanes
        self._plain = PlainBackend(network)
        self._tree = PrefixTree(capacity)
        self._pools: list[list[torch.Tensor]] = []
        self._pool_capacity = 0
        """The slots that every layer's pools have. Lanes must not be the ones to grow them."""
        self.tokens_computed = 0

    @torch.inference_mode()
    def run(self, queries: Sequence[Query]) -> dict[Query, torch.Tensor]:
        """Return the log-probabilities for as many of the queries as fit in the cache together."""
        too_long = [q for q in queries if len(q.prefix) + max(map(len, q.paths)) > self.max_length]
        answers = self._plain.run(too_long)
        placed, new = self._tree.admit([q for q in queries if q not in answers])
        ends = {p.query: p.nodes[len(p.query.prefix) - 1 :] for p in placed}
        wanted = {node for nodes in ends.values() for node in nodes}

        # A wanted node that is already cached runs again, since logits are not kept.
        rows, pending = [], new | wanted
        for owner in sorted(placed, key=lambda one: one.query.prefix):
            for index, node in enumerate(owner.nodes):
                if node in pending:
                    pending.remove(node)
                    rows.append((owner, index))
        logprobs: dict[Node, torch.Tensor] = {}
        try:
            with use_attention(self._network, _ATTENTION_NAME):
                for start in range(0, len(rows), _MAX_PASS_TOKENS):
                    logprobs.update(self._pass(rows[start : start + _MAX_PASS_TOKENS], wanted))
        except BaseException:
            self._tree = PrefixTree(self._tree.capacity)  # it lists slots that were never written
            raise
        return answers | {query: torch.stack([logprobs[n] for n in nodes]) for query, nodes in ends.items()}

    def _pass(self, rows: Rows, wanted: set[Node]) -> dict[Node, torch.Tensor]:
        forward = partial(self._forward, wanted=wanted)
        ready = self._pool_capacity == self._tree.capacity
        parts = self._lanes.run(forward, rows) if self._lanes and ready else [forward(rows)]
        self._pool_capacity = self._tree.capacity
        self.tokens_computed += len(rows)
        return {node: row for part in parts for node, row in part.items()}

    @torch.inference_mode()
    def _forward(self, rows: Rows, wanted: set[Node]) -> dict[Node, torch.Tensor]:
        device = self._network.device
        nodes = [owner.nodes[index] for owner, index in rows]
        stacked, indices = make_stacks(rows)
        groups = [_StackTensors(stack, device, self._network.dtype) for stack in stacked]
        kept = [row for row, node in enumerate(nodes) if node in wanted]
        slots = torch.tensor([node.slot for node in nodes], device=device)
        logits = self._network(
            input_ids=torch.tensor([[node.token for node in nodes]], device=device),
            position_ids=torch.tensor([[node.position for node in nodes]], device=device),
            logits_to_keep=torch.tensor(kept or [0], device=device),
            use_cache=False,
            tree_pass=_PassState(
                self._pools, self._tree.capacity, slots, groups, torch.from_numpy(indices).to(device)
            ),
        ).logits[0]
        return dict(zip((nodes[row] for row in kept), logits.float().log_softmax(-1).cpu(), strict=False))
