"""A* written out as a trace, and the checks of anyone's trace and plan (Palod et al., arXiv 2509.07339)."""

import re
from dataclasses import dataclass
from itertools import pairwise

from knowdo.worlds.mazes.generators import Cell, Maze, beside, name
from knowdo.worlds.puzzles.reading import parted, plan_part

_CELL = r"\b([a-z])([1-9]\d?)\b"
_LONGEST_PLAN = 625
_EVENT = re.compile(rf"\b(close|create) +{_CELL} +(\d{{1,4}}) +(\d{{1,4}})\b")


@dataclass(frozen=True)
class Search:
    trace: tuple[str, ...]
    plan: tuple[Cell, ...]
    expansions: int

    @property
    def text(self) -> str:
        return "\n".join([*self.trace, f"Answer: {' '.join(map(name, self.plan))}"])


def _left(maze: Maze, cell: Cell) -> int:
    return abs(cell[0] - maze.goal[0]) + abs(cell[1] - maze.goal[1])


def search(maze: Maze) -> Search:
    """Of equally promising squares, the one that was created last is closed first."""
    costs, waiting, parents = {maze.start: 0}, [maze.start], dict[Cell, Cell]()
    trace, expansions, cell = [], 0, maze.start
    while not expansions or cell != maze.goal:
        waiting.remove(cell := min(reversed(waiting), key=lambda one: costs[one] + _left(maze, one)))
        trace.append(f"close {name(cell)} {costs[cell]} {_left(maze, cell)}")
        expansions += 1
        for other in beside(cell, maze.free) if cell != maze.goal else ():
            if other not in costs or costs[cell] + 1 < costs[other]:
                costs[other], parents[other] = costs[cell] + 1, cell
                waiting = [*(one for one in waiting if one != other), other]
                trace.append(f"create {name(other)} {costs[other]} {_left(maze, other)}")
    plan = [cell]
    while plan[-1] in parents:
        plan.append(parents[plan[-1]])
    return Search(tuple(trace), tuple(reversed(plan)), expansions)


def _cell(letter: str, number: str) -> Cell:
    return ord(letter) - ord("a"), int(number) - 1


def before_the_plan(reply: str) -> str:
    """What precedes the answer, less each place where the whole plan is only spelt out."""
    squares = ["".join(found) for found in re.findall(_CELL, plan_part(reply, _CELL).lower())]
    spelt = r"[^a-z]*?(?:(?:to|then|step)\b[^a-z]*?)?".join(rf"\b{one}\b" for one in squares[:_LONGEST_PLAN])
    return re.sub(spelt, "", parted(reply)[0], flags=re.I)


def moves_in(maze: Maze, reply: str) -> int | None:
    """The length of the reply's plan, if it leads to the goal. It may leave out the start."""
    plan = [_cell(*found) for found in re.findall(_CELL, plan_part(reply, _CELL).lower())]
    plan = plan if plan[:1] == [maze.start] else [maze.start, *plan]
    walks = all(after in beside(cell, maze.free) for cell, after in pairwise(plan))
    return len(plan) - 1 if walks and plan[-1] == maze.goal else None


def traces(maze: Maze, reply: str) -> bool:
    """Whether each event is one that A* could take next, whatever its rule for ties, up to the goal."""
    waiting, closed = {maze.start: 0}, dict[Cell, int]()
    for verb, letter, number, written, left in _EVENT.findall(reply.lower()):
        cell, cost = _cell(letter, number), int(written)
        if int(left) != _left(maze, cell) or cell in closed or maze.goal in closed:
            return False
        if verb == "close":
            best = min((own + _left(maze, one) for one, own in waiting.items()), default=None)
            if waiting.pop(cell, None) != cost or cost + int(left) != best:
                return False
            closed[cell] = cost
        elif closed:
            last = next(reversed(closed))
            if cell not in beside(last, maze.free) or cost != closed[last] + 1:
                return False
            waiting[cell] = min(cost, waiting.get(cell, cost))
        elif (cell, cost) != (maze.start, 0):
            return False
    return maze.goal in closed
