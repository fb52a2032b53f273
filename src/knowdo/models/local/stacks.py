"""Padding blocks of like shape, so that one call of attention serves several."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from knowdo.models.local.blocks import ROW_COST, Block, blocks
from knowdo.models.local.tree import Placed

_CALL = 1000  # what a call costs, in units of fetching one slot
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
        return _CALL + len(some) * slots * (1 + ROW_COST * rows)

    joined = [*pile, block]
    return len(joined) * _shape(joined)[0] <= _STACKED and cost(joined) < cost(pile) + cost([block])
