"""Mazes for the trace-length probe, A* search written out as a trace, and checks of a model's trace and plan.

The setup follows Palod et al., arXiv 2509.07339.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeVar

from knowdo.core.seeds import Rng, derive_seed
from knowdo.envs.puzzles.base import plan_part, split_at_answer

Cell = tuple[int, int]
Edge = tuple[Cell, Cell]
T = TypeVar("T")
MAX_SIDE = 25

_CELL = r"\b([a-z])([1-9]\d?)\b"
_LONGEST_PLAN = 625
_EVENT = re.compile(rf"\b(close|create) +{_CELL} +(\d{{1,4}}) +(\d{{1,4}})\b")


@dataclass(frozen=True)
class Maze:
    """A square grid of `side` by `side` cells, with a start and a goal."""

    side: int
    free: frozenset[Cell]
    start: Cell
    goal: Cell

    @property
    def text(self) -> str:
        """The maze as a model is shown it."""
        walls = " ".join(cell_name(cell) for cell in _grid(self.side) if cell not in self.free) or "none"
        return f"Walls: {walls}\nStart: {cell_name(self.start)}\nGoal: {cell_name(self.goal)}"


def cell_name(cell: Cell) -> str:
    """A cell's name, such as `b3`."""
    return f"{chr(ord('a') + cell[0])}{cell[1] + 1}"


def neighbours(cell: Cell, among: Collection[Cell], reach: int = 1) -> list[Cell]:
    """The cells in `among` that are `reach` steps left, right, up or down from this one."""
    x, y = cell
    return [one for one in ((x - reach, y), (x, y - reach), (x, y + reach), (x + reach, y)) if one in among]


def _grid(side: int, every: int = 1) -> dict[Cell, None]:
    return dict.fromkeys((x, y) for x in range(0, side, every) for y in range(0, side, every))


def _pick(rng: Rng, among: Collection[T]) -> T:
    return list(among)[int(rng.random() * len(among))]


def _wilson(rng: Rng, nodes: dict[Cell, None]) -> list[Edge]:
    """A spanning tree by Wilson's loop-erased random walks, which make every tree equally likely."""
    joined, edges = {_pick(rng, nodes)}, []
    for first in nodes:
        onward, cell = {}, first
        while cell not in joined:
            onward[cell] = _pick(rng, neighbours(cell, nodes, 2))
            cell = onward[cell]
        cell = first
        while cell not in joined:
            joined.add(cell)
            edges.append((cell, onward[cell]))
            cell = onward[cell]
    return edges


def _kruskal(rng: Rng, nodes: dict[Cell, None]) -> list[Edge]:
    every = [(cell, other) for cell in nodes for other in neighbours(cell, nodes, 2) if cell < other]
    parts, edges = {cell: {cell} for cell in nodes}, []
    for cell, other in (every[at] for at in rng.permutation(len(every))):
        if parts[cell] is not parts[other]:
            edges.append((cell, other))
            whole = parts[cell] | parts[other]
            parts |= dict.fromkeys(whole, whole)
    return edges


def _depth_first(rng: Rng, nodes: dict[Cell, None]) -> list[Edge]:
    path, edges = [_pick(rng, nodes)], []
    unseen = set(nodes) - {*path}
    while path:
        if onward := neighbours(path[-1], unseen, 2):
            edges.append((path[-1], cell := _pick(rng, onward)))
            unseen.remove(cell)
            path.append(cell)
        else:
            path.pop()
    return edges


def _carve(tree: Callable[[Rng, dict[Cell, None]], list[Edge]], rng: Rng, side: int) -> set[Cell]:
    """The free cells of a maze whose corridors are a spanning tree."""
    nodes = _grid(side, 2)
    return {*nodes, *(((a[0] + b[0]) // 2, (a[1] + b[1]) // 2) for a, b in tree(rng, nodes))}


def _drunkard(rng: Rng, side: int) -> set[Cell]:
    """A random walk clears 60% of the grid."""
    grid = _grid(side)
    free = {cell := _pick(rng, grid)}
    while len(free) < 0.6 * len(grid):
        free.add(cell := _pick(rng, neighbours(cell, grid)))
    return free


def _random_walls(rng: Rng, side: int) -> set[Cell]:
    """30% to 50% of the squares are walls, as in Searchformer."""
    share = rng.uniform(0.3, 0.5)
    return {cell for cell in _grid(side) if rng.random() > share}


GENERATORS: dict[str, Callable[[Rng, int], set[Cell]]] = {
    "wilson": partial(_carve, _wilson),
    "kruskal": partial(_carve, _kruskal),
    "depth-first": partial(_carve, _depth_first),
    "drunkard": _drunkard,
    "scattered": _random_walls,
    "open": lambda rng, side: set(_grid(side)),
}


def maze(generator: str, rng: Rng, side: int, taught: bool = False) -> Maze:
    """A random solvable maze. Whatever the seed, two thirds of all mazes are the training split, `taught`."""
    while True:
        free = GENERATORS[generator](rng, side) or {(0, 0)}
        reached = [_pick(rng, sorted(free))]
        unseen = free - {*reached}
        for cell in reached:
            reached += (found := neighbours(cell, unseen))
            unseen.difference_update(found)
        if len(reached) > 1:
            drawn = Maze(side, frozenset(free), reached[0], _pick(rng, reached[1:]))
            if bool(derive_seed(drawn.text) % 3) == taught:
                return drawn


@dataclass(frozen=True)
class SearchResult:
    """A run of A*: the lines of its trace, the path that it found, and how many cells it expanded."""

    trace: tuple[str, ...]
    plan: tuple[Cell, ...]
    expansions: int

    @property
    def text(self) -> str:
        """The trace and the plan, as a model should write them."""
        return "\n".join([*self.trace, f"Answer: {' '.join(map(cell_name, self.plan))}"])


def _heuristic(maze: Maze, cell: Cell) -> int:
    """The A* heuristic: the Manhattan distance to the goal."""
    return abs(cell[0] - maze.goal[0]) + abs(cell[1] - maze.goal[1])


def a_star(maze: Maze) -> SearchResult:
    """Run A*. Of equally promising cells, the one that was created last is closed first."""
    costs, frontier, parents = {maze.start: 0}, [maze.start], dict[Cell, Cell]()
    trace, expansions, cell = [], 0, maze.start
    while not expansions or cell != maze.goal:
        frontier.remove(cell := min(reversed(frontier), key=lambda one: costs[one] + _heuristic(maze, one)))
        trace.append(f"close {cell_name(cell)} {costs[cell]} {_heuristic(maze, cell)}")
        expansions += 1
        for other in neighbours(cell, maze.free) if cell != maze.goal else ():
            if other not in costs or costs[cell] + 1 < costs[other]:
                costs[other], parents[other] = costs[cell] + 1, cell
                frontier = [*(one for one in frontier if one != other), other]
                trace.append(f"create {cell_name(other)} {costs[other]} {_heuristic(maze, other)}")
    plan = [cell]
    while plan[-1] in parents:
        plan.append(parents[plan[-1]])
    return SearchResult(tuple(trace), tuple(reversed(plan)), expansions)


def _cell(letter: str, number: str) -> Cell:
    return ord(letter) - ord("a"), int(number) - 1


def before_the_plan(reply: str) -> str:
    """The reply before its answer, without any place where it only spells out the whole plan."""
    squares = ["".join(found) for found in re.findall(_CELL, plan_part(reply, _CELL).lower())]
    whole_plan = r"[^a-z]*?(?:(?:to|then|step)\b[^a-z]*?)?".join(
        rf"\b{one}\b" for one in squares[:_LONGEST_PLAN]
    )
    return re.sub(whole_plan, "", split_at_answer(reply)[0], flags=re.I)


def plan_length(maze: Maze, reply: str) -> int | None:
    """The number of moves in the reply's plan, or None if it misses the goal. It may leave out the start."""
    plan = [_cell(*found) for found in re.findall(_CELL, plan_part(reply, _CELL).lower())]
    plan = plan if plan[:1] == [maze.start] else [maze.start, *plan]
    walks = all(after in neighbours(cell, maze.free) for cell, after in pairwise(plan))
    return len(plan) - 1 if walks and plan[-1] == maze.goal else None


def is_valid_trace(maze: Maze, reply: str) -> bool:
    """Whether the reply holds a valid A* trace up to the goal, under any rule for ties."""
    frontier, closed = {maze.start: 0}, dict[Cell, int]()
    for verb, letter, number, written, estimate in _EVENT.findall(reply.lower()):
        cell, cost = _cell(letter, number), int(written)
        if int(estimate) != _heuristic(maze, cell) or cell in closed or maze.goal in closed:
            return False
        if verb == "close":
            best = min((own + _heuristic(maze, one) for one, own in frontier.items()), default=None)
            if frontier.pop(cell, None) != cost or cost + int(estimate) != best:
                return False
            closed[cell] = cost
        elif closed:
            last = next(reversed(closed))
            if cell not in neighbours(last, maze.free) or cost != closed[last] + 1:
                return False
            frontier[cell] = min(cost, frontier.get(cell, cost))
        elif (cell, cost) != (maze.start, 0):
            return False
    return maze.goal in closed
