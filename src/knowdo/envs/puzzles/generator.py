"""Seeded puzzles for the complexity probe: the Tower of Hanoi, mazes and long addition.

A puzzle's size is the number of steps in its shortest solution. Its novelty is varied separately.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from itertools import accumulate, count, pairwise, permutations, product

from knowdo.core.seeds import Rng, derive_seed, stream
from knowdo.envs.puzzles.base import (
    NONSENSE,
    VARIANTS,
    Novelty,
    Puzzle,
    order_methods,
    plan_part,
    split_at_answer,
    without_asides,
)

MAX_STEPS = 32

State = tuple[int, ...]
"""The peg of each disk, the smallest first."""
Move = tuple[int, int]

Cell = tuple[int, int]
_DIRECTIONS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_OPEN_SHARE = 0.5

_DIGITS = "0123456789"
_LETTERS = ("QMZKRWJTXP", "HVNCYGSLDF", "TBXWQLKZRM", "PJFRDNVHGC")
_BASES = (8, 9, 7, 6)
_REMARK = re.compile(r"\bbase[ -]?\d+|(?<=\w)\(\d+\)|\b(?:which|that) (?:is|equals)\b.*", re.I)


def variant(seed: int, index: int) -> int:
    """Which set of labels, or which number base, the puzzle at this index uses."""
    return derive_seed(seed, "variant", index) % VARIANTS


def puzzle(family: str, size: int, novelty: Novelty, seed: int, index: int, taught: bool = False) -> Puzzle:
    """The puzzle at this index. The relabelled one is the canonical one in other words.

    Whatever the seed, two thirds of all puzzles are the training split, `taught`, and the rest are for
    audits.
    """
    return _draw(family, size, novelty, variant(seed, index), taught, (seed, index))


@cache
def example(family: str, novelty: Novelty, labels: int) -> Puzzle:
    """A two-step puzzle from the training split, for a worked example."""
    return _draw(family, 2, novelty, labels, True, ("example",))


def _draw(
    family: str, size: int, novelty: Novelty, labels: int, taught: bool, path: tuple[int | str, ...]
) -> Puzzle:
    """The first seeded puzzle that falls in the wanted split."""

    def build(attempt: int, form: Novelty) -> Puzzle:
        return FAMILIES[family](stream(*path, family, size, attempt), size, form, labels)

    plain: Novelty = "altered" if novelty == "altered" else "canonical"
    return build(
        next(at for at in count() if bool(derive_seed(build(at, plain).text) % 3) == taught), novelty
    )


# The Tower of Hanoi. Under the altered rule, disks may only move round the pegs in one direction.


def _moves(state: State) -> Iterator[tuple[Move, State]]:
    for source, target in permutations(range(3), 2):
        if source in state and target not in state[: (disk := state.index(source))]:
            yield (source, target), (*state[:disk], target, *state[disk + 1 :])


def _legal_moves(state: State, cyclic: bool) -> dict[Move, State]:
    return {move: after for move, after in _moves(state) if not cyclic or move[1] == (move[0] + 1) % 3}


@cache
def _hanoi_distances(goal: State, cyclic: bool) -> Mapping[State, int]:
    found, queue = {goal: 0}, [goal]
    for state in queue:
        for (source, target), before in _moves(state):
            if before not in found and (not cyclic or source == (target + 1) % 3):
                found[before] = found[state] + 1
                queue.append(before)
    return found


def _route(start: State, goal: State, cyclic: bool) -> list[tuple[State, Move]]:
    distance, state, route = _hanoi_distances(goal, cyclic), start, []
    while state != goal:
        move, after = next(
            one for one in _legal_moves(state, cyclic).items() if distance[one[1]] < distance[state]
        )
        route.append((state, move))
        state = after
    return route


def _decoy(route: list[tuple[State, Move]], goal: State, cyclic: bool, rng: Rng) -> tuple[int, Move]:
    """A step, and a wrong move there that the usual rule allows. If possible, it is best under that rule."""
    distance, usual = _hanoi_distances(goal, cyclic), _hanoi_distances(goal, False)
    wrong = [
        (at, move, usual[after] < usual[state])
        for at, (state, _) in enumerate(route)
        for move, after in _moves(state)
        if move not in _legal_moves(state, cyclic) or distance[after] >= distance[state]
    ]
    wrong = [one for one in wrong if one[2]] or wrong
    return wrong[int(rng.integers(len(wrong)))][:2]


def _hanoi(rng: Rng, size: int, novelty: Novelty, variant: int) -> Puzzle:
    cyclic, renamed = novelty == "altered", novelty == "relabelled"
    goal = (int(rng.integers(3)),) * (size.bit_length() + int(rng.integers(1, 3)))
    starts = [state for state, distance in _hanoi_distances(goal, cyclic).items() if distance == size]
    starts = [state for state in starts if _hanoi_distances(goal, False)[state] < size] or starts
    start = starts[int(rng.integers(len(starts)))]
    sizes = sorted(rng.choice(9, len(goal), replace=False) + 1)
    route = _route(start, goal, cyclic)
    at, decoy = _decoy(route, goal, cyclic, rng)

    names = NONSENSE[variant][:3] if renamed else ("A", "B", "C")
    peg, disk, larger = ("dock", "crate", "heavier") if renamed else ("peg", "disk", "larger")
    rule = (
        f"{'Crates are piled at three docks' if renamed else 'This is the Tower of Hanoi, with three pegs'}. "
        f"A {disk} with a higher number is {larger}. A move takes the top {disk} of one {peg} to another "
        f"{peg}, and never puts a {larger} {disk} on another."
    ) + " A disk may only go from A to B, from B to C, or from C to A." * cyclic
    stacks = (
        " ".join(str(sizes[one]) for one in reversed(range(len(start))) if start[one] == place) or "empty"
        for place in range(3)
    )
    lines = [f"{name}: {stack}" for name, stack in zip(names, stacks, strict=True)]
    steps = tuple(f"{names[source]} to {names[target]}" for _, (source, target) in route)

    def solved_by(reply: str) -> bool:
        name, folded, state = f"({'|'.join(names)})", [one.lower() for one in names], start
        step = rf"\b{name}\W{{0,3}}?(?:to|->|>|\u2192|-)\W{{0,3}}(?:{peg} )?{name}\b"
        for source, target in re.findall(step, plan_part(reply, step).lower(), re.I | re.A):
            if (
                after := _legal_moves(state, cyclic).get((folded.index(source), folded.index(target)))
            ) is None:
                return False
            state = after
        return state == goal

    return Puzzle(
        rule,
        "\n".join(["From bottom to top:", *lines, f"Bring every {disk} to {names[goal[0]]}."]),
        f'End with "Answer:" and the moves, each as "{names[0]} to {names[1]}", with commas between.',
        steps,
        f"Answer: {', '.join(steps)}",
        solved_by,
        at,
        f"{names[decoy[0]]} to {names[decoy[1]]}",
        order_methods(
            novelty,
            f"To take a lone {disk} from {names[0]} to an empty {names[2]}, move it there at once.",
            f"To take a lone {disk} from {names[0]} to an empty {names[2]}, it must first go to {names[1]}.",
        ),
    )


# A maze. Under the altered rule the edges wrap around, and the goal cannot be reached without that.


def _neighbours(cell: Cell, side: int, wraps: bool) -> list[Cell]:
    """The four neighbours, in the order of `_DIRECTIONS`. They may be off the grid if it does not wrap."""
    cells = [(cell[0] + down, cell[1] + across) for down, across in _DIRECTIONS.values()]
    return [(row % side, column % side) for row, column in cells] if wraps else cells


def _maze_distances(goal: Cell, free: Collection[Cell], side: int, wraps: bool) -> dict[Cell, int]:
    found, queue = {goal: 0}, [goal]
    for cell in queue:
        for other in _neighbours(cell, side, wraps):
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
                for cell in _neighbours(path[-1], side, wraps)
                if 0 <= min(cell) <= max(cell) < side
                and not {cell, *_neighbours(cell, side, wraps)} & {*path[:-1]}
            ]
            if not onward:
                break
            path.append(onward[int(rng.integers(len(onward)))])
        if len(path) > size and wraps == (path[0] not in _maze_distances(path[-1], path, side, False)):
            return path


def _free_cells(rng: Rng, path: list[Cell], side: int, wraps: bool) -> set[Cell]:
    """The path, and other squares that give no shorter way, nor one that needs no wrapping."""
    free, start, goal = set(path), path[0], path[-1]
    for cell in product(range(side), repeat=2):
        wider = free | {(cell[0], cell[1])}
        if rng.random() < _OPEN_SHARE and _maze_distances(goal, wider, side, wraps)[start] == len(path) - 1:
            free = free if wraps and start in _maze_distances(goal, wider, side, False) else wider
    return free


def _maze(rng: Rng, size: int, novelty: Novelty, variant: int) -> Puzzle:
    wraps, renamed, side = novelty == "altered", novelty == "relabelled", math.isqrt(2 * size) + 2
    path = _path(rng, size, side, wraps)
    free, start, goal = _free_cells(rng, path, side, wraps), path[0], path[-1]
    names = NONSENSE[variant] if renamed else tuple(_DIRECTIONS)
    steps = tuple(names[_neighbours(cell, side, wraps).index(after)] for cell, after in pairwise(path))
    distance = _maze_distances(goal, free, side, wraps)
    wrong = [
        (at, name)
        for at, cell in enumerate(path[:-1])
        for name, other in zip(names, _neighbours(cell, side, wraps), strict=True)
        if distance.get(other, size) >= distance[cell]
    ]
    wrong = [one for one in wrong if math.dist(path[one[0]], path[one[0] + 1]) > 1] or wrong
    at, decoy = wrong[int(rng.integers(len(wrong)))]

    me, end, wall, floor = "@$xo" if renamed else "SG#."
    marks = {**dict.fromkeys(free, floor), start: me, goal: end}
    rows = (" ".join(marks.get((row, column), wall) for column in range(side)) for row in range(side))
    moves = ", ".join(f"{name} goes {way}" for name, way in zip(names, _DIRECTIONS, strict=True))
    rule = (
        f"{'This is a map' if renamed else 'This is a maze'}. Walk from {me} to {end}, one square at a time. "
        f'You may step on "{floor}" and never on "{wall}". '
        + (f"The moves have names: {moves}. " if renamed else "The moves are up, down, left and right. ")
        + ("A move off one edge comes in at the opposite edge." if wraps else "You cannot leave the grid.")
    )

    def solved_by(reply: str) -> bool:
        step, cell = rf"\b(?:{'|'.join(names)})\b", start
        for name in re.findall(step, plan_part(reply, step).lower()):
            if (cell := _neighbours(cell, side, wraps)[names.index(name)]) not in free:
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
        order_methods(
            novelty,
            f"In the top row, the move {names[0]} is never of use.",
            f"From the top row, the move {names[0]} can reach the bottom row.",
        ),
    )


# Addition, one column in each step. Relabelled, the digits are letters. Altered, the base is not ten.


def _stated_sum(reply: str, symbols: str) -> str:
    """The sum that a reply gives: the one number after its answer marker or, without a marker, its last."""
    before, marked = split_at_answer(reply)
    number = rf"\b[{symbols}]+(?:(?:, ?| )[{symbols}]+)*(?![A-Za-z0-9])"
    written = [line for line in (marked or before).splitlines() if re.search(r"[^\W_]", line)]
    lines = (without_asides(_REMARK.sub("", line), number) for line in written[0 if marked else -1 :])
    found = [runs for line in lines if (runs := re.findall(number, line.rpartition("=")[2]))]
    if not found or (marked and len(found[0]) > 1):
        return ""
    return re.sub(r"\W", "", found[0][-1]).lstrip(symbols[0])


def _sum_with_carry(rng: Rng, base: int, carry: int, least: int) -> int:
    """The sum of a random column that carries."""
    while (total := int(rng.integers(least, base, size=2).sum()) + carry) < base:
        pass
    return total


def _addition(rng: Rng, size: int, novelty: Novelty, variant: int) -> Puzzle:
    base = _BASES[variant] if novelty == "altered" else 10
    symbols = _LETTERS[variant] if novelty == "relabelled" else _DIGITS
    while True:  # the lowest column is first
        columns: list[list[int]] = rng.integers(base, size=(size, 2)).tolist()
        carries = list(accumulate(columns, lambda carry, pair: (carry + sum(pair)) // base, initial=0))
        if not (all(columns[-1]) and any(carries)):
            continue
        sums = [sum(pair) + carry for pair, carry in zip(columns, carries, strict=False)]
        at = int(rng.choice([place for place in range(size) if carries[place + 1]]))
        # The wrong sum is drawn as the right one was, so that neither its length nor its size tells.
        if (wrong := _sum_with_carry(rng, base, carries[at], int(at == size - 1))) != sums[at]:
            break

    def in_symbols(digits: object) -> str:
        return str(digits).translate(str.maketrans(_DIGITS, symbols))

    def line(place: int, total: int) -> str:
        written = 10 * (total // base) + total % base
        return in_symbols(f"{columns[place][0]} + {columns[place][1]} + {carries[place]} = {written}")

    first, second = (in_symbols("".join(str(pair[side]) for pair in reversed(columns))) for side in (0, 1))
    total = in_symbols("1" * carries[-1] + "".join(str(one % base) for one in reversed(sums)))
    steps = tuple(map(line, range(size), sums))
    key = ", ".join(f"{letter} is {digit}" for digit, letter in enumerate(symbols))
    other = _BASES[variant]
    return Puzzle(
        f"Add numbers in base {base}, column by column from the right. "
        + f"Every digit is written as a letter: {key}. " * (symbols != _DIGITS)
        + f"A step adds a column's two digits and its carry, and gives the sum in base {base}.",
        f"{first} + {second}",
        'Write a step a line, then "Answer:" and the sum.',
        steps,
        "\n".join([*steps, f"Answer: {total}"]),
        lambda reply: _stated_sum(reply, symbols) == total,
        at,
        line(at, wrong),
        order_methods(novelty, *(f"A column carries once it reaches {n} units." for n in (10, other))),
    )


FAMILIES: dict[str, Callable[[Rng, int, Novelty, int], Puzzle]] = {
    "hanoi": _hanoi,
    "maze": _maze,
    "addition": _addition,
}
