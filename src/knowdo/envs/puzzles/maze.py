"""A grid whose goal is so many moves away. Altered, the edges wrap, and no way leads there without that."""

import math
import re
from collections.abc import Collection
from itertools import pairwise, product

from knowdo.core.seeds import Rng
from knowdo.envs.puzzles.base import NONSENSE, Novelty, Puzzle, methods, plan_part

Cell = tuple[int, int]
_WAYS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_OPENED = 0.5


def _around(cell: Cell, side: int, wraps: bool) -> list[Cell]:
    """In the order of the ways. Off the grid where it does not wrap."""
    cells = [(cell[0] + down, cell[1] + across) for down, across in _WAYS.values()]
    return [(row % side, column % side) for row, column in cells] if wraps else cells


def _distances(goal: Cell, free: Collection[Cell], side: int, wraps: bool) -> dict[Cell, int]:
    found, queue = {goal: 0}, [goal]
    for cell in queue:
        for other in _around(cell, side, wraps):
            if other in free and other not in found:
                found[other] = found[cell] + 1
                queue.append(other)
    return found


def _path(rng: Rng, size: int, side: int, wraps: bool) -> list[Cell]:
    """A walk that never touches itself, and so is the only way between its ends."""
    while True:
        path = [(int(rng.integers(side)), int(rng.integers(side)))]
        while len(path) <= size:
            onward = [
                cell
                for cell in _around(path[-1], side, wraps)
                if 0 <= min(cell) <= max(cell) < side
                and not {cell, *_around(cell, side, wraps)} & {*path[:-1]}
            ]
            if not onward:
                break
            path.append(onward[int(rng.integers(len(onward)))])
        if len(path) > size and wraps == (path[0] not in _distances(path[-1], path, side, False)):
            return path


def _free(rng: Rng, path: list[Cell], side: int, wraps: bool) -> set[Cell]:
    """The path, and other squares that give no shorter way, nor one that needs no wrapping."""
    free, start, goal = set(path), path[0], path[-1]
    for cell in product(range(side), repeat=2):
        wider = free | {(cell[0], cell[1])}
        if rng.random() < _OPENED and _distances(goal, wider, side, wraps)[start] == len(path) - 1:
            free = free if wraps and start in _distances(goal, wider, side, False) else wider
    return free


def make(rng: Rng, size: int, novelty: Novelty, variant: int) -> Puzzle:
    wraps, renamed, side = novelty == "altered", novelty == "relabelled", math.isqrt(2 * size) + 2
    path = _path(rng, size, side, wraps)
    free, start, goal = _free(rng, path, side, wraps), path[0], path[-1]
    names = NONSENSE[variant] if renamed else tuple(_WAYS)
    steps = tuple(names[_around(cell, side, wraps).index(after)] for cell, after in pairwise(path))
    far = _distances(goal, free, side, wraps)
    wrong = [
        (at, name)
        for at, cell in enumerate(path[:-1])
        for name, other in zip(names, _around(cell, side, wraps), strict=True)
        if far.get(other, size) >= far[cell]
    ]
    wrong = [one for one in wrong if math.dist(path[one[0]], path[one[0] + 1]) > 1] or wrong
    at, decoy = wrong[int(rng.integers(len(wrong)))]

    me, end, wall, floor = "@$xo" if renamed else "SG#."
    marks = {**dict.fromkeys(free, floor), start: me, goal: end}
    rows = (" ".join(marks.get((row, column), wall) for column in range(side)) for row in range(side))
    moves = ", ".join(f"{name} goes {way}" for name, way in zip(names, _WAYS, strict=True))
    rule = (
        f"{'This is a map' if renamed else 'This is a maze'}. Walk from {me} to {end}, one square at a time. "
        f'You may step on "{floor}" and never on "{wall}". '
        + (f"The moves have names: {moves}. " if renamed else "The moves are up, down, left and right. ")
        + ("A move off one edge comes in at the opposite edge." if wraps else "You cannot leave the grid.")
    )

    def solved_by(reply: str) -> bool:
        step, cell = rf"\b(?:{'|'.join(names)})\b", start
        for name in re.findall(step, plan_part(reply, step).lower()):
            if (cell := _around(cell, side, wraps)[names.index(name)]) not in free:
                return False
        return cell == goal

    return Puzzle(
        rule,
        "\n".join(rows),
        'End with "Answer:" and every single move by its name, with commas between.',
        steps,
        f"Answer: {', '.join(steps)}",
        solved_by,
        at,
        decoy,
        methods(
            novelty,
            f"In the top row, the move {names[0]} is never of use.",
            f"From the top row, the move {names[0]} can reach the bottom row.",
        ),
    )
