"""Plans which slots of the cache each row of a forward pass attends to. A row is a token that is computed.

A long run of neighbouring slots that some rows all see is read in place, once and with no mask. The other
slots are copied out. For those, queries that share most of them form a block, and blocks of similar shape are
padded into a stack, which takes one call of attention.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from knowdo.models.local.kv_cache import CachedQuery, Slots

Rows = Sequence[tuple[CachedQuery, int]]
"""Each row's query, and its index among that query's slots."""

# What a call of attention costs, and what a row costs for each slot, in units of fetching one slot.
_BLOCK_COST, _ROW_COST = 200, 0.35

# What the call for a stack costs, in the same units, and the most slots that it fetches. On a CPU, more would
# fall out of the processor's cache. On a GPU, starting a call takes longer than most calls do.
_CPU_STACKS, _GPU_STACKS = (1000, 4096), (50_000, 65_536)
_MIN_RUN = 32  # slots; merging the result of a shorter run costs as much as attending to it
_RUN_COST = 250  # what the call for a run costs, in the same units


@dataclass(frozen=True)
class Run:
    """Neighbouring slots, all of which each of some neighbouring rows attends to."""

    rows: slice
    slots: slice


@dataclass(frozen=True)
class _Reader:
    """The rows of one query."""

    owner: CachedQuery
    first_row: int
    indices: NDArray[np.int64]
    is_copied: NDArray[np.bool_]
    """For each slot up to its last row's, whether no run has it."""

    @property
    def context(self) -> Slots:
        """The slots that all its rows attend to, besides their own."""
        return self.owner.slots[: min(self.indices[0], len(self.owner.query.prefix))]

    @property
    def slots(self) -> list[int]:
        """The slots that are copied out for it."""
        slots: list[int] = self.owner.slots[np.flatnonzero(self.is_copied)].tolist()
        return slots

    def visible(self) -> NDArray[np.bool_]:
        """The attention mask over `slots`, in which each row sees its ancestors and itself."""
        prefix_length = len(self.owner.query.prefix)
        mask = np.flatnonzero(self.is_copied) <= self.indices[:, None]
        paths = self.owner.query.paths[1 : max(1, len(self.is_copied) - prefix_length + 1)]
        for row in np.flatnonzero(self.indices >= prefix_length):
            row_path = paths[self.indices[row] - prefix_length]
            mask[row, -len(paths) :] = [row_path[: len(path)] == path for path in paths]
        return mask


def _readers(rows: Rows) -> Iterator[_Reader]:
    first_row = 0
    for owner, own in groupby(rows, key=lambda row: row[0]):
        indices = np.array([index for _, index in own])
        yield _Reader(owner, first_row, indices, np.ones(indices[-1] + 1, bool))
        first_row += len(indices)


def _common_length(ours: Slots, theirs: Slots) -> int:
    size = min(len(ours), len(theirs))
    return int(np.append(ours[:size] != theirs[:size], True).argmax())


def _take_runs(readers: Sequence[_Reader]) -> Iterator[Run]:
    """Find the runs, and strike their slots off those that are copied. The readers are sorted by prefix."""
    shared = [_common_length(one.context, other.context) for one, other in pairwise(readers)]
    groups = [(0, len(readers), 0)]  # a range of readers, and the index up to which they are dealt with
    while groups:
        first, end, start = groups.pop()
        group, context = readers[first:end], readers[first].context
        stop = min(shared[first : end - 1], default=len(context))
        gaps = start + 1 + np.flatnonzero(np.diff(context[start:stop]) != 1)
        for low, high in pairwise([start, *gaps.tolist(), stop]):
            if (high - low) * len(group) >= _RUN_COST and high - low >= _MIN_RUN:
                for reader in group:
                    reader.is_copied[low:high] = False
                rows = slice(group[0].first_row, group[-1].first_row + len(group[-1].indices))
                yield Run(rows, slice(int(context[low]), int(context[low]) + high - low))
        if len(group) > 1:
            cuts = [first, *(at + 1 for at in range(first, end - 1) if shared[at] == stop), end]
            groups += [(low, high, stop) for low, high in pairwise(cuts)]


@dataclass
class Block:
    """Neighbouring queries. Those that share most of their slots fetch them once."""

    columns: dict[int, int] = field(default_factory=dict)
    """The column of each slot in the attention mask."""
    members: list[tuple[_Reader, list[int]]] = field(default_factory=list)
    """Each query's rows, and the slots that they attend to."""
    rows: int = 0

    def should_add(self, slots: list[int], rows: int) -> bool:
        """Whether adding a query to this block costs less than giving it a block of its own."""
        joined = len(self.columns) + sum(slot not in self.columns for slot in slots)
        return _cost(joined, self.rows + rows) < _cost(len(self.columns), self.rows) + _cost(len(slots), rows)

    def add(self, reader: _Reader, slots: list[int]) -> None:
        """Add a query's rows, and the slots that they attend to."""
        for slot in slots:
            self.columns.setdefault(slot, len(self.columns))
        self.members.append((reader, slots))
        self.rows += len(reader.indices)

    def visible(self) -> NDArray[np.bool_]:
        """Return the attention mask, in which each row sees its ancestors and itself."""
        mask, start = np.zeros((self.rows, len(self.columns)), bool), 0
        for reader, slots in self.members:
            end = start + len(reader.indices)
            mask[start:end, [self.columns[slot] for slot in slots]] = reader.visible()
            start = end
        return mask


def _cost(slots: int, rows: int) -> float:
    return _BLOCK_COST + slots * (1 + _ROW_COST * rows)


def _make_blocks(readers: Sequence[_Reader]) -> Iterator[Block]:
    block = Block()
    for reader in readers:
        slots = reader.slots
        if block.rows and not block.should_add(slots, len(reader.indices)):
            yield block
            block = Block()
        block.add(reader, slots)
    yield block


@dataclass(frozen=True)
class BlockStack:
    """Blocks that are padded to one shape, for one call of attention."""

    rows: NDArray[np.int64]
    """For each block, the indices of its rows in the forward pass."""
    slots: NDArray[np.int64]
    visible: NDArray[np.bool_]
    """The attention mask, of shape (block, row, slot)."""


def plan_attention(rows: Rows, on_cpu: bool) -> tuple[list[Run], list[BlockStack], NDArray[np.int64]]:
    """Return the runs and the stacks of a forward pass, and each row's index in the stacks' joined output."""
    readers = list(_readers(rows))
    runs = list(_take_runs(readers)) if on_cpu else []
    blocks, limits = list(_make_blocks(readers)), _CPU_STACKS if on_cpu else _GPU_STACKS
    starts = [0, *accumulate(block.rows for block in blocks)]
    groups: list[list[tuple[int, Block]]] = []
    for start, block in sorted(zip(starts, blocks, strict=False), key=lambda one: _shape([one[1]])[::-1]):
        if not groups or not _should_join([other for _, other in groups[-1]], block, *limits):
            groups.append([])
        groups[-1].append((start, block))
    stacked, output_indices, offset = [], np.empty(len(rows), np.int64), 0
    for group in groups:
        width, height = _shape([block for _, block in group])
        row_indices, slots = np.empty((len(group), height), np.int64), np.empty((len(group), width), np.int64)
        visible = np.zeros((len(group), height, width), bool)
        for i, (start, block) in enumerate(group):
            # Padding repeats the block's own rows and slots, since a slot never written may hold NaN.
            padded = np.arange(height) % block.rows
            row_indices[i], slots[i] = start + padded, np.resize(list(block.columns), width)
            visible[i, :, : len(block.columns)] = block.visible()[padded]
            output_indices[start : start + block.rows] = offset + np.arange(block.rows)
            offset += height
        stacked.append(BlockStack(row_indices, slots, visible))
    return runs, stacked, output_indices


def _shape(group: list[Block]) -> tuple[int, int]:
    return max(len(block.columns) for block in group), max(block.rows for block in group)


def _should_join(group: list[Block], block: Block, stack_cost: int, max_slots: int) -> bool:
    def cost(some: list[Block]) -> float:
        slots, rows = _shape(some)
        return stack_cost + len(some) * slots * (1 + _ROW_COST * rows)

    joined = [*group, block]
    return len(joined) * _shape(joined)[0] <= max_slots and cost(joined) < cost(group) + cost([block])
