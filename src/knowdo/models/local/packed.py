"""The fast backend, which runs the uncached tokens of all queries in one forward pass.

The tokens are packed into a single row with their own position ids, so no matrix product is spent on padding.
Attention is replaced, through transformers' attention interface, by a function that writes keys and values to
a pool of slots and lets each token read only the slots of its own ancestors.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import AttentionInterface

from knowdo.models.local.attention import CachePass, Pools, attend_folded, cached_attention
from knowdo.models.local.attention_plan import Rows
from knowdo.models.local.backend import PlainBackend, Query
from knowdo.models.local.kv_cache import PrefixTree

Result = TypeVar("Result")

_MIN_SPLIT_ROWS = 128  # a smaller pass waits on memory, and each half would read all the weights
_LANE_THREAD_COUNTS = (2, 4)  # the gain was measured on two cores, so larger machines use no lanes


_ATTENTION_NAME = "knowdo_tree"
_MAX_PASS_TOKENS = 512  # tokens in one pass, which bounds the activations
_MAX_GPU_PASS_TOKENS = 2048


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    visible: torch.Tensor,
    scaling: float | None,
    softcap: float | None,
) -> torch.Tensor:
    """Compute attention under an additive mask. The result has the shape (block, row, head, width)."""
    folded, mask = q.reshape(len(q), k.shape[1], -1, q.shape[-1]), visible.tile(q.shape[1] // k.shape[1], 1)
    if softcap is None:  # unlike the CPU kernel that attend_folded calls, this follows autocast
        output = torch.nn.functional.scaled_dot_product_attention(folded, k, v, mask, scale=scaling)
    else:
        output = attend_folded(folded, k, v, mask, scaling, softcap)[0]
    return output.reshape(*q.shape[:3], -1).transpose(1, 2)


@contextmanager
def use_attention(network: Any, name: str) -> Iterator[None]:
    """Make the network use a registered attention function within the block."""
    config = network.config.get_text_config()
    original, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = original


AttentionInterface.register(_ATTENTION_NAME, cached_attention)


@contextmanager
def _pruned_last_layer(network: Any, current: threading.local) -> Iterator[None]:
    """Within the block, the last feed-forward layer runs only on the rows in `current.kept`.

    Later rows need only the keys and values of the others, which are made before it.
    """
    layers = getattr(network.get_decoder(), "layers", None)
    mlp: Any = getattr(layers[-1], "mlp", None) if layers else None
    if not hasattr(mlp, "down_proj"):  # only a dense layer is known to treat each row alone
        yield
        return
    whole = mlp.forward

    def forward(states: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = whole(states[:, current.kept])
        return output.new_zeros((*states.shape[:2], output.shape[2])).index_copy_(1, current.kept, output)

    mlp.forward = forward
    try:
        yield
    finally:
        del mlp.forward


def _split_rows(rows: Rows) -> list[Rows]:
    """Split the rows into two nearly equal parts, if neither would read a slot that the other writes."""
    size = len(rows)
    boundaries = [at for at in range(size * 2 // 5 + 1, size * 3 // 5) if rows[at][0] is not rows[at - 1][0]]
    for at in sorted(boundaries, key=lambda at: abs(2 * at - size)) if size >= _MIN_SPLIT_ROWS else ():
        written = [owner.slots[index] for owner, index in rows[:at]]
        if not any(np.isin(owner.slots, written).any() for owner in {owner for owner, _ in rows[at:]}):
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
        self._pools: Pools = []
        self._current = threading.local()
        self._pool_capacity = 0
        """The slots that every layer's pools have. Lanes must not be the ones to grow them."""
        self.tokens_computed = 0

    @torch.inference_mode()
    def run(self, queries: Sequence[Query]) -> dict[Query, torch.Tensor]:
        """Return the log-probabilities for as many of the queries as fit in the cache together."""
        too_long = [q for q in queries if len(q.prefix) + max(map(len, q.paths)) > self.max_length]
        answers = self._plain.run(too_long)
        placed, new = self._tree.admit([q for q in queries if q not in answers])
        ends = {p.query: p.slots[len(p.query.prefix) - 1 :].tolist() for p in placed}
        wanted = {slot for slots in ends.values() for slot in slots}

        # A wanted token that is already cached runs again, since logits are not kept.
        rows, pending = [], np.zeros(self._tree.capacity, bool)
        pending[[*new, *wanted]] = True
        for owner in sorted(placed, key=lambda one: one.query.prefix):
            rows += [(owner, index) for index in np.flatnonzero(pending[owner.slots]).tolist()]
            pending[owner.slots] = False
        logprobs: dict[int, torch.Tensor] = {}
        try:
            with (
                use_attention(self._network, _ATTENTION_NAME),
                _pruned_last_layer(self._network, self._current),
            ):
                size = _MAX_PASS_TOKENS if self._network.device.type == "cpu" else _MAX_GPU_PASS_TOKENS
                for start in range(0, len(rows), size):
                    logprobs.update(self._pass(rows[start : start + size], wanted))
        except BaseException:
            self._tree = PrefixTree(self._tree.capacity)  # it lists slots that were never written
            raise
        return answers | {query: torch.stack([logprobs[s] for s in slots]) for query, slots in ends.items()}

    def _pass(self, rows: Rows, wanted: set[int]) -> dict[int, torch.Tensor]:
        forward = partial(self._forward, wanted=wanted)
        ready = self._pool_capacity == self._tree.capacity
        parts = self._lanes.run(forward, rows) if self._lanes and ready else [forward(rows)]
        self._pool_capacity = self._tree.capacity
        self.tokens_computed += len(rows)
        return {slot: row for part in parts for slot, row in part.items()}

    @torch.inference_mode()
    def _forward(self, rows: Rows, wanted: set[int]) -> dict[int, torch.Tensor]:
        device = self._network.device
        slots = [int(owner.slots[index]) for owner, index in rows]
        kept = [row for row, slot in enumerate(slots) if slot in wanted]
        self._current.kept = torch.tensor(kept or [0], device=device)
        tokens, positions = torch.tensor([owner.token(index) for owner, index in rows], device=device).T
        logits = self._network(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=self._current.kept,
            use_cache=False,
            tree_pass=CachePass(rows, self._pools, self._tree.capacity, device),
        ).logits[0]
        return dict(zip((slots[row] for row in kept), logits.float().log_softmax(-1).cpu(), strict=False))
