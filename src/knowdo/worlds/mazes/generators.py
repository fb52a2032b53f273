"""Square grids of walls, each with a start and a goal that can be reached from it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from knowdo.core.seeds import Rng, derive

Cell = tuple[int, int]
Edge = tuple[Cell, Cell]
T = TypeVar("T")
LARGEST = 25


@dataclass(frozen=True)
class Maze:
    side: int
    free: frozenset[Cell]
    start: Cell
    goal: Cell

    @property
    def text(self) -> str:
        walls = " ".join(name(cell) for cell in _grid(self.side) if cell not in self.free) or "none"
        return f"Walls: {walls}\nStart: {name(self.start)}\nGoal: {name(self.goal)}"


def name(cell: Cell) -> str:
    return f"{chr(ord('a') + cell[0])}{cell[1] + 1}"


def beside(cell: Cell, among: Collection[Cell], reach: int = 1) -> list[Cell]:
    x, y = cell
    return [one for one in ((x - reach, y), (x, y - reach), (x, y + reach), (x + reach, y)) if one in among]


def _grid(side: int, every: int = 1) -> dict[Cell, None]:
    return dict.fromkeys((x, y) for x in range(0, side, every) for y in range(0, side, every))


def _one(rng: Rng, among: Collection[T]) -> T:
    return list(among)[int(rng.random() * len(among))]


def _wilson(rng: Rng, nodes: dict[Cell, None]) -> list[Edge]:
    """Loop-erased random walks, which make every tree equally likely."""
    joined, edges = {_one(rng, nodes)}, []
    for first in nodes:
        onward, cell = {}, first
        while cell not in joined:
            onward[cell] = _one(rng, beside(cell, nodes, 2))
            cell = onward[cell]
        cell = first
        while cell not in joined:
            joined.add(cell)
            edges.append((cell, onward[cell]))
            cell = onward[cell]
    return edges


def _kruskal(rng: Rng, nodes: dict[Cell, None]) -> list[Edge]:
    every = [(cell, other) for cell in nodes for other in beside(cell, nodes, 2) if cell < other]
    parts, edges = {cell: {cell} for cell in nodes}, []
    for cell, other in (every[at] for at in rng.permutation(len(every))):
        if parts[cell] is not parts[other]:
            edges.append((cell, other))
            whole = parts[cell] | parts[other]
            parts |= dict.fromkeys(whole, whole)
    return edges


def _depth_first(rng: Rng, nodes: dict[Cell, None]) -> list[Edge]:
    path, edges = [_one(rng, nodes)], []
    unseen = set(nodes) - {*path}
    while path:
        if onward := beside(path[-1], unseen, 2):
            edges.append((path[-1], cell := _one(rng, onward)))
            unseen.remove(cell)
            path.append(cell)
        else:
            path.pop()
    return edges


def _carved(tree: Callable[[Rng, dict[Cell, None]], list[Edge]], rng: Rng, side: int) -> set[Cell]:
    nodes = _grid(side, 2)
    return {*nodes, *(((a[0] + b[0]) // 2, (a[1] + b[1]) // 2) for a, b in tree(rng, nodes))}


def _drunkard(rng: Rng, side: int) -> set[Cell]:
    """A random walk clears 60% of the grid."""
    grid = _grid(side)
    free = {cell := _one(rng, grid)}
    while len(free) < 0.6 * len(grid):
        free.add(cell := _one(rng, beside(cell, grid)))
    return free


def _scattered(rng: Rng, side: int) -> set[Cell]:
    """30% to 50% of the squares are walls, as in Searchformer."""
    share = rng.uniform(0.3, 0.5)
    return {cell for cell in _grid(side) if rng.random() > share}


GENERATORS: dict[str, Callable[[Rng, int], set[Cell]]] = {
    "wilson": partial(_carved, _wilson),
    "kruskal": partial(_carved, _kruskal),
    "depth-first": partial(_carved, _depth_first),
    "drunkard": _drunkard,
    "scattered": _scattered,
    "open": lambda rng, side: set(_grid(side)),
}


def maze(generator: str, rng: Rng, side: int, taught: bool = False) -> Maze:
    """A third of all mazes are for audits, and the others are `taught`, whatever the seed."""
    while True:
        free = GENERATORS[generator](rng, side) or {(0, 0)}
        reached = [_one(rng, sorted(free))]
        unseen = free - {*reached}
        for cell in reached:
            reached += (found := beside(cell, unseen))
            unseen.difference_update(found)
        if len(reached) > 1:
            drawn = Maze(side, frozenset(free), reached[0], _one(rng, reached[1:]))
            if bool(derive(drawn.text) % 3) == taught:
                return drawn
