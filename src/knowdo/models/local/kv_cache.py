"""The key-value cache as a prefix tree, and the attention masks over its slots.

Each cached token has a slot in the key and value pools. In a forward pass, each token that is computed is a
row. Queries that share most of their prefix form a block, and blocks of similar shape are padded into a
stack, which takes one call of attention.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from knowdo.models.local.backend import Query
from knowdo.models.local.chat import Tokens

# What a call of attention costs, and what a row costs for each slot, in units of fetching one slot.
_BLOCK_COST, _ROW_COST = 200, 0.35

_STACK_COST = 1000  # what the call for a stack costs, in the same units
_MAX_STACK_SLOTS = 4096  # slots fetched for one call, beyond which they fall out of the processor's cache


@dataclass(slots=True, eq=False)
class Node:
    """One cached token."""

    token: int
    position: int
    parent: "Node | None"
    children: dict[int, "Node"] = field(default_factory=dict)
    slot: int = -1
    last_used: int = 0


@dataclass(frozen=True)
class CachedQuery:
    """A query with its nodes: those of its prefix, then one for each path except the empty one."""

    query: Query
    nodes: list[Node]


class PrefixTree:
    """Assigns cache slots to tokens, so that a shared prefix is computed once. Eviction is LRU."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._root = Node(-1, -1, None)
        self._owners: dict[int, Node] = {}
        self._free = list(range(capacity))[::-1]
        self._clock = 0

    def admit(self, queries: Sequence[Query]) -> tuple[list[CachedQuery], set[Node]]:
        """Give slots to as many queries as fit together; return them and the nodes that are new.

        Those with the least left to compute go first. So when the episodes outgrow the cache, some
        wait while the others finish, instead of each evicting the next one's history in turn.
        """
        self._clock += 1
        placed: list[CachedQuery] = []
        new: list[Node] = []
        reserved = 0
        for query in sorted(queries, key=lambda q: len(q.prefix) - len(self._cached_prefix(q.prefix))):
            shared = sum(node.last_used == self._clock for node in self._cached_prefix(query.prefix))
            needs = len(query.prefix) + len(query.paths) - 1 - shared
            if reserved + needs > self.capacity:
                if placed:
                    continue
                self._grow(needs + needs // 4)
            reserved += needs
            placed.append(self._insert(query, new))
        self._evict(len(new) - len(self._free))
        for node in new:
            node.slot = self._free.pop()
            self._owners[node.slot] = node
        return placed, set(new)

    def _cached_prefix(self, tokens: Tokens) -> list[Node]:
        nodes, node = [], self._root
        for token in tokens:
            if token not in node.children:
                break
            node = node.children[token]
            nodes.append(node)
        return nodes

    def _insert(self, query: Query, new: list[Node]) -> CachedQuery:
        def child(parent: Node, token: int) -> Node:
            node = parent.children.get(token)
            if node is None:
                node = parent.children[token] = Node(token, parent.position + 1, parent)
                new.append(node)
            node.last_used = self._clock
            return node

        nodes, node = [], self._root
        for token in query.prefix:
            node = child(node, token)
            nodes.append(node)
        ends: dict[Tokens, Node] = {(): node}
        for path in query.paths[1:]:
            ends[path] = child(ends[path[:-1]], path[-1])
            nodes.append(ends[path])
        return CachedQuery(query, nodes)

    def _evict(self, count: int) -> None:
        """Free the least recently used slots. A parent is never older than its child, so goes after."""
        if count <= 0:
            return
        for node in sorted(self._owners.values(), key=lambda n: (n.last_used, -n.position))[:count]:
            assert node.parent is not None and node.last_used < self._clock
            del node.parent.children[node.token], self._owners[node.slot]
            self._free.append(node.slot)

    def _grow(self, capacity: int) -> None:
        self._free[:0] = range(capacity - 1, self.capacity - 1, -1)
        self.capacity = capacity


@dataclass
class Block:
    """Neighbouring queries. Those that share most of their prefix fetch it once."""

    columns: dict[int, int] = field(default_factory=dict)
    """The column of each slot in the attention mask."""
    members: list[tuple[CachedQuery, list[int], list[int]]] = field(default_factory=list)
    """Each query, the indices of its rows among its nodes, and the slots that those attend to."""
    rows: int = 0

    def should_add(self, slots: list[int], rows: int) -> bool:
        """Whether adding a query to this block costs less than giving it a block of its own."""
        joined = len(self.columns) + sum(slot not in self.columns for slot in slots)
        return _cost(joined, self.rows + rows) < _cost(len(self.columns), self.rows) + _cost(len(slots), rows)

    def add(self, owner: CachedQuery, indices: list[int], slots: list[int]) -> None:
        """Add a query's rows, and the slots that they attend to."""
        for slot in slots:
            self.columns.setdefault(slot, len(self.columns))
        self.members.append((owner, indices, slots))
        self.rows += len(indices)

    def visible(self) -> NDArray[np.bool_]:
        """Return the attention mask, in which each row sees its ancestors and itself."""
        mask, start = np.zeros((self.rows, len(self.columns)), bool), 0
        for owner, indices, slots in self.members:
            mask[start : start + len(indices), [self.columns[slot] for slot in slots]] = _query_mask(
                owner, indices
            )
            start += len(indices)
        return mask


def _cost(slots: int, rows: int) -> float:
    return _BLOCK_COST + slots * (1 + _ROW_COST * rows)


def _query_mask(owner: CachedQuery, indices: list[int]) -> NDArray[np.bool_]:
    width, prefix_length = indices[-1] + 1, len(owner.query.prefix)
    mask = np.arange(width) <= np.array(indices)[:, None]
    paths = owner.query.paths[1 : width - prefix_length + 1]
    for row, index in enumerate(indices):
        if index >= prefix_length:
            row_path = paths[index - prefix_length]
            mask[row, prefix_length:] = [row_path[: len(path)] == path for path in paths]
    return mask


def _make_blocks(rows: Sequence[tuple[CachedQuery, int]]) -> Iterator[Block]:
    block = Block()
    for _, same in groupby(rows, key=lambda row: id(row[0])):
        owners, places = zip(*same, strict=True)
        slots = [node.slot for node in owners[0].nodes[: places[-1] + 1]]
        if block.rows and not block.should_add(slots, len(places)):
            yield block
            block = Block()
        block.add(owners[0], list(places), slots)
    yield block


@dataclass(frozen=True)
class BlockStack:
    """Blocks that are padded to one shape, for one call of attention."""

    rows: NDArray[np.int64]
    """For each block, the indices of its rows in the forward pass."""
    slots: NDArray[np.int64]
    visible: NDArray[np.bool_]
    """The attention mask, of shape (block, row, slot)."""


def make_stacks(rows: Sequence[tuple[CachedQuery, int]]) -> tuple[list[BlockStack], NDArray[np.int64]]:
    """Return the stacks for a forward pass, and each row's index in their joined, padded output."""
    blocks = list(_make_blocks(rows))
    starts = [0, *accumulate(block.rows for block in blocks)]
    groups: list[list[tuple[int, Block]]] = []
    for start, block in sorted(zip(starts, blocks, strict=False), key=lambda one: _shape([one[1]])[::-1]):
        if not groups or not _should_join([other for _, other in groups[-1]], block):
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
    return stacked, output_indices


def _shape(group: list[Block]) -> tuple[int, int]:
    return max(len(block.columns) for block in group), max(block.rows for block in group)


def _should_join(group: list[Block], block: Block) -> bool:
    def cost(some: list[Block]) -> float:
        slots, rows = _shape(some)
        return _STACK_COST + len(some) * slots * (1 + _ROW_COST * rows)

    joined = [*group, block]
    return len(joined) * _shape(joined)[0] <= _MAX_STACK_SLOTS and cost(joined) < cost(group) + cost([block])
