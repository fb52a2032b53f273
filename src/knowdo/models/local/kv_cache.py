"""The key-value cache as a prefix tree, and which of its slots each token attends to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from knowdo.models.local.backend import Query
from knowdo.models.local.chat import Tokens


@dataclass(slots=True, eq=False)
class Node:
    token: int
    position: int
    parent: "Node | None"
    children: dict[int, "Node"] = field(default_factory=dict)
    slot: int = -1
    used: int = 0


@dataclass(frozen=True)
class Placed:
    """A query's nodes: its prefix, then one for each path but the empty one."""

    query: Query
    nodes: list[Node]


class PrefixTree:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._root = Node(-1, -1, None)
        self._owners: dict[int, Node] = {}
        self._free = list(range(capacity))[::-1]
        self._now = 0

    def admit(self, queries: Sequence[Query]) -> tuple[list[Placed], set[Node]]:
        """Give slots to as many queries as fit together; return them and the nodes that are new.

        Those with the least left to compute go first. So when the episodes outgrow the cache, some
        wait while the others finish, instead of each evicting the next one's history in turn.
        """
        self._now += 1
        placed: list[Placed] = []
        new: list[Node] = []
        held = 0
        for query in sorted(queries, key=lambda q: len(q.prefix) - len(self._known(q.prefix))):
            shared = sum(node.used == self._now for node in self._known(query.prefix))
            needs = len(query.prefix) + len(query.paths) - 1 - shared
            if held + needs > self.capacity:
                if placed:
                    continue
                self._grow(needs + needs // 4)
            held += needs
            placed.append(self._insert(query, new))
        self._evict(len(new) - len(self._free))
        for node in new:
            node.slot = self._free.pop()
            self._owners[node.slot] = node
        return placed, set(new)

    def _known(self, tokens: Tokens) -> list[Node]:
        nodes, node = [], self._root
        for token in tokens:
            if token not in node.children:
                break
            node = node.children[token]
            nodes.append(node)
        return nodes

    def _insert(self, query: Query, new: list[Node]) -> Placed:
        def child(parent: Node, token: int) -> Node:
            node = parent.children.get(token)
            if node is None:
                node = parent.children[token] = Node(token, parent.position + 1, parent)
                new.append(node)
            node.used = self._now
            return node

        nodes, node = [], self._root
        for token in query.prefix:
            node = child(node, token)
            nodes.append(node)
        ends: dict[Tokens, Node] = {(): node}
        for path in query.paths[1:]:
            ends[path] = child(ends[path[:-1]], path[-1])
            nodes.append(ends[path])
        return Placed(query, nodes)

    def _evict(self, count: int) -> None:
        """Free the least recently used slots. A parent is never older than its child, so goes after."""
        if count <= 0:
            return
        for node in sorted(self._owners.values(), key=lambda n: (n.used, -n.position))[:count]:
            assert node.parent is not None and node.used < self._now
            del node.parent.children[node.token], self._owners[node.slot]
            self._free.append(node.slot)

    def _grow(self, capacity: int) -> None:
        self._free[:0] = range(capacity - 1, self.capacity - 1, -1)
        self.capacity = capacity


# What a call of attention costs, and what a row costs for each slot, in units of fetching one slot.
_CALL, ROW_COST = 200, 0.35


@dataclass
class Block:
    """Neighbouring queries. Those that share most of their prefix fetch it once."""

    columns: dict[int, int] = field(default_factory=dict)
    """By slot."""
    members: list[tuple[Placed, list[int], list[int]]] = field(default_factory=list)
    """Each query, the places of its rows among its nodes, and the slots that those reach."""
    rows: int = 0

    def gains_from(self, slots: list[int], rows: int) -> bool:
        joined = len(self.columns) + sum(slot not in self.columns for slot in slots)
        return _cost(joined, self.rows + rows) < _cost(len(self.columns), self.rows) + _cost(len(slots), rows)

    def add(self, owner: Placed, indices: list[int], slots: list[int]) -> None:
        for slot in slots:
            self.columns.setdefault(slot, len(self.columns))
        self.members.append((owner, indices, slots))
        self.rows += len(indices)

    def visible(self) -> NDArray[np.bool_]:
        """For each row, the columns of its own ancestors and itself."""
        sees, start = np.zeros((self.rows, len(self.columns)), bool), 0
        for owner, indices, slots in self.members:
            sees[start : start + len(indices), [self.columns[slot] for slot in slots]] = _own(owner, indices)
            start += len(indices)
        return sees


def _cost(slots: int, rows: int) -> float:
    return _CALL + slots * (1 + ROW_COST * rows)


def _own(owner: Placed, indices: list[int]) -> NDArray[np.bool_]:
    reach, trunk = indices[-1] + 1, len(owner.query.prefix)
    sees = np.arange(reach) <= np.array(indices)[:, None]
    paths = owner.query.paths[1 : reach - trunk + 1]
    for row, index in enumerate(indices):
        if index >= trunk:
            own = paths[index - trunk]
            sees[row, trunk:] = [own[: len(path)] == path for path in paths]
    return sees


def blocks(rows: Sequence[tuple[Placed, int]]) -> Iterator[Block]:
    block = Block()
    for _, same in groupby(rows, key=lambda row: id(row[0])):
        owners, places = zip(*same, strict=True)
        slots = [node.slot for node in owners[0].nodes[: places[-1] + 1]]
        if block.rows and not block.gains_from(slots, len(places)):
            yield block
            block = Block()
        block.add(owners[0], list(places), slots)
    yield block


_STACKS_CALL = 1000  # what a call costs, in units of fetching one slot
_STACKED = 4096  # slots fetched for one call, beyond which they fall out of the processor's cache


@dataclass(frozen=True)
class Stack:
    """Blocks that are padded to one shape, for one call of attention."""

    rows: NDArray[np.int64]
    """By block, their places in the pass."""
    slots: NDArray[np.int64]
    visible: NDArray[np.bool_]
    """By block, row and slot."""


def stacks(rows: Sequence[tuple[Placed, int]]) -> tuple[list[Stack], NDArray[np.int64]]:
    """The stacks, and where each row of the pass stands among all their rows, padding included."""
    found = list(blocks(rows))
    starts = [0, *accumulate(block.rows for block in found)]
    piles: list[list[tuple[int, Block]]] = []
    for start, block in sorted(zip(starts, found, strict=False), key=lambda one: _shape([one[1]])[::-1]):
        if not piles or not _joins([other for _, other in piles[-1]], block):
            piles.append([])
        piles[-1].append((start, block))
    stacked, places, done = [], np.empty(len(rows), np.int64), 0
    for pile in piles:
        width, height = _shape([block for _, block in pile])
        own, slots = np.empty((len(pile), height), np.int64), np.empty((len(pile), width), np.int64)
        visible = np.zeros((len(pile), height, width), bool)
        for i, (start, block) in enumerate(pile):
            # Padding repeats the block's own rows and slots, since a slot never written may hold NaN.
            padded = np.arange(height) % block.rows
            own[i], slots[i] = start + padded, np.resize(list(block.columns), width)
            visible[i, :, : len(block.columns)] = block.visible()[padded]
            places[start : start + block.rows] = done + np.arange(block.rows)
            done += height
        stacked.append(Stack(own, slots, visible))
    return stacked, places


def _shape(pile: list[Block]) -> tuple[int, int]:
    return max(len(block.columns) for block in pile), max(block.rows for block in pile)


def _joins(pile: list[Block], block: Block) -> bool:
    def cost(some: list[Block]) -> float:
        slots, rows = _shape(some)
        return _STACKS_CALL + len(some) * slots * (1 + ROW_COST * rows)

    joined = [*pile, block]
    return len(joined) * _shape(joined)[0] <= _STACKED and cost(joined) < cost(pile) + cost([block])
