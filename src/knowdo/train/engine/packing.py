"""Prompts and replies as trees of tokens, so that what they share is computed once."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from knowdo.models.local.chat import Tokens
from knowdo.models.local.model import ChoiceCompletion, Completion, continuations

ROOT = -1


class Pack:
    """The tokens of some items, each once. A node comes after its parent.

    A reply's last token has no node, since nothing is predicted from it. There is no padding.
    """

    def __init__(self, items: Sequence[Sequence[Completion]] = (), shared: bool = True) -> None:
        self.shared = shared
        self.items: list[Sequence[Completion]] = []
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._prefixes: dict[Tokens, int] = {}
        for item in items:
            self.add(item)

    def add(self, item: Sequence[Completion]) -> None:
        self.items.append(item)
        for draw in item:
            for branch in draw.branches:
                self.nodes(draw, branch)

    def nodes(self, draw: Completion, branch: Tokens) -> list[int]:
        """The node that predicts each token of a branch, and one more if another branch goes on from it."""
        if draw.prefix not in self._prefixes:
            self._prefixes[draw.prefix] = self._walk(ROOT, draw.prefix)[-1]
        whole = isinstance(draw, ChoiceCompletion) and continuations(branch, draw.branches)
        return self._walk(self._prefixes[draw.prefix], branch if whole else branch[:-1])

    def _walk(self, node: int, tokens: Tokens) -> list[int]:
        nodes = [node]
        for token in tokens:
            parent, node = node, self._children.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.parents.append(parent)
                self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)
            nodes.append(node)
        return nodes

    def ancestry(self) -> NDArray[np.bool_]:
        """For each node, which nodes it sees: itself and its ancestors."""
        sees = np.eye(len(self.tokens), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent != ROOT:
                sees[node, :node] = sees[parent, :node]
        return sees

    def lines(self) -> list[list[int]]:
        """The nodes from the root to each leaf."""
        lines = []
        for leaf in sorted(set(range(len(self.tokens))) - set(self.parents)):
            line = [leaf]
            while self.parents[line[-1]] != ROOT:
                line.append(self.parents[line[-1]])
            lines.append(line[::-1])
        return lines


def length(item: Sequence[Completion]) -> int:
    return max(len(draw.prefix) + max(map(len, draw.branches)) for draw in item)


def packs(items: Sequence[Sequence[Completion]], limit: int, reach: int) -> Iterator[Pack]:
    """The items in order. One that is longer than `reach` goes alone, through the model's own attention."""
    pack = Pack()
    for item in items:
        if length(item) > reach:
            yield from [pack] if pack.items else []
            yield Pack([item], shared=False)
            pack = Pack()
            continue
        pack.add(item)
        if len(pack.tokens) > limit and len(pack.items) > 1:
            yield Pack(pack.items[:-1])
            pack = Pack([item])
    yield from [pack] if pack.items else []
