"""Which tokens have keys and values in the cache, and where: a prefix tree over numbered slots."""

from collections.abc import Sequence
from dataclasses import dataclass, field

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
