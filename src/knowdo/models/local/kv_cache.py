"""The key-value cache as a prefix tree. Each cached token has a slot in the key and value pools."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from knowdo.models.local.backend import Query
from knowdo.models.local.chat import Tokens

Slots = NDArray[np.int64]
_NO_SLOT = -1


@dataclass(slots=True, eq=False)
class _Node:
    """Cached tokens that follow one another with no branch among them."""

    tokens: Tokens
    slots: Slots
    parent: "_Node | None"
    last_used: int
    children: dict[int, "_Node"] = field(default_factory=dict)
    """By their first token."""

    def split(self, at: int) -> "_Node":
        """Move the first `at` tokens to a new parent, and return that."""
        assert self.parent
        head = _Node(self.tokens[:at], self.slots[:at], self.parent, self.last_used, {self.tokens[at]: self})
        self.parent.children[self.tokens[0]] = head
        self.tokens, self.slots, self.parent = self.tokens[at:], self.slots[at:], head
        return head

    def absorb_parent(self) -> None:
        """Undo a split."""
        head = self.parent
        assert head and head.parent
        self.tokens, self.slots = head.tokens + self.tokens, np.concatenate([head.slots, self.slots])
        self.parent, head.parent.children[head.tokens[0]] = head.parent, self


@dataclass(frozen=True, eq=False)
class CachedQuery:
    """A query with its slots: those of its prefix, then one for each path except the empty one."""

    query: Query
    slots: Slots

    def token(self, index: int) -> tuple[int, int]:
        """The token that has the slot at this index, and its position in its sequence."""
        prefix = self.query.prefix
        if index < len(prefix):
            return prefix[index], index
        path = self.query.paths[index - len(prefix) + 1]
        return path[-1], len(prefix) + len(path) - 1


class PrefixTree:
    """Assigns cache slots to tokens, so that a shared prefix is computed once. Eviction is LRU.

    Tokens that arrive together get neighbouring slots where they can, so that attention reads them in place.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._root = _Node((), np.empty(0, np.int64), None, 0)
        self._free = np.arange(capacity)
        self._clock = 0

    def admit(self, queries: Sequence[Query]) -> tuple[list[CachedQuery], set[int]]:
        """Give slots to as many queries as fit together; return them and the slots that are new.

        Those with the least left to compute go first. So when the episodes outgrow the cache, some
        wait while the others finish, instead of each evicting the next one's history in turn.
        """
        self._clock += 1
        admitted: list[Query] = []
        reserved = missing = 0
        for query in sorted(queries, key=lambda q: len(q.prefix) - _length(self._walk(self._root, q.prefix))):
            held = [node for node in self._walk(self._root, query.prefix) if node.last_used == self._clock]
            needs = len(query.prefix) + len(query.paths) - 1 - _length(held)
            if reserved + needs > self.capacity:
                if admitted:
                    continue
                self._grow(needs + needs // 4)
            reserved += needs
            missing += sum(len(node.slots) for node in self._insert(query)[1])
            admitted.append(query)
        self._evict(missing - len(self._free))
        new = set(self._free[:missing].tolist())
        placed = [CachedQuery(query, self._assign(query)) for query in admitted]
        for query in admitted:
            self._join(query.prefix)
        return placed, new

    def _walk(self, node: _Node, tokens: Tokens) -> list[_Node]:
        """The nodes that hold the cached start of the tokens. One that holds more than that is split."""
        nodes, at = [], 0
        while at < len(tokens) and (child := node.children.get(tokens[at])):
            wanted = tokens[at : at + len(child.tokens)]
            if wanted != child.tokens:
                pairs = enumerate(zip(wanted, child.tokens, strict=False))
                child = child.split(next((i for i, (a, b) in pairs if a != b), len(wanted)))
            nodes.append(node := child)
            at += len(node.tokens)
        return nodes

    def _insert(self, query: Query) -> tuple[list[_Node], list[_Node]]:
        """Mark the query's nodes as in use. Return them, and those that had to be made, which lack slots."""
        nodes: list[_Node] = []
        made: list[_Node] = []

        def extend(start: _Node, tokens: Tokens) -> _Node:
            found = self._walk(start, tokens)
            if rest := tokens[_length(found) :]:
                parent = found[-1] if found else start
                parent.children[rest[0]] = _Node(rest, np.full(len(rest), _NO_SLOT), parent, 0)
                made.append(parent.children[rest[0]])
                found.append(made[-1])
            for node in found:
                node.last_used = self._clock
            nodes.extend(found)
            return found[-1]

        ends: dict[Tokens, _Node] = {(): extend(self._root, query.prefix)}
        for path in query.paths[1:]:
            ends[path] = extend(ends[path[:-1]], path[-1:])
        return nodes, made

    def _assign(self, query: Query) -> Slots:
        nodes = self._insert(query)[0]
        for node in nodes:
            if node.slots[0] == _NO_SLOT:
                node.slots, self._free = self._free[: len(node.slots)].copy(), self._free[len(node.slots) :]
        return np.concatenate([node.slots for node in nodes])

    def _join(self, tokens: Tokens) -> None:
        """Merge nodes that have no branch between them, or a long reply would leave a node for each token."""
        for node in self._walk(self._root, tokens)[1:]:
            if node.parent and len(node.parent.children) == 1:
                node.absorb_parent()

    def _evict(self, count: int) -> None:
        """Free the least recently used slots. A parent is never older than its child, so goes after."""
        if count <= 0:
            return
        freed, deepest_first = [self._free], [*self._breadth_first()][::-1]
        for node in sorted(deepest_first, key=lambda node: node.last_used):
            assert node.parent and node.last_used < self._clock
            if len(node.tokens) > count:
                node.split(len(node.tokens) - count)
            del node.parent.children[node.tokens[0]]
            freed.append(node.slots)
            if not (count := count - len(node.slots)):
                break
        self._free = np.sort(np.concatenate(freed))

    def _breadth_first(self) -> Iterator[_Node]:
        level = [self._root]
        while level := [child for node in level for child in node.children.values()]:
            yield from level

    def _grow(self, capacity: int) -> None:
        self._free = np.concatenate([self._free, np.arange(self.capacity, capacity)])
        self.capacity = capacity


def _length(nodes: Sequence[_Node]) -> int:
    return sum(len(node.tokens) for node in nodes)
