"""Which rows of a pass go through attention together, and which slots each of them may read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from knowdo.models.local.tree import Placed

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
