"""The Tower of Hanoi, so many moves from its goal. Altered, disks go one way round."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import permutations

from knowdo.core.seeds import Rng
from knowdo.envs.puzzles.base import NONSENSE, Novelty, Puzzle, methods, plan_part

State = tuple[int, ...]
"""The peg of each disk, the smallest first."""
Move = tuple[int, int]


def _moves(state: State) -> Iterator[tuple[Move, State]]:
    for source, target in permutations(range(3), 2):
        if source in state and target not in state[: (disk := state.index(source))]:
            yield (source, target), (*state[:disk], target, *state[disk + 1 :])


def _allowed(state: State, cyclic: bool) -> dict[Move, State]:
    return {move: after for move, after in _moves(state) if not cyclic or move[1] == (move[0] + 1) % 3}


@cache
def _distances(goal: State, cyclic: bool) -> Mapping[State, int]:
    found, queue = {goal: 0}, [goal]
    for state in queue:
        for (source, target), before in _moves(state):
            if before not in found and (not cyclic or source == (target + 1) % 3):
                found[before] = found[state] + 1
                queue.append(before)
    return found


def _route(start: State, goal: State, cyclic: bool) -> list[tuple[State, Move]]:
    far, state, route = _distances(goal, cyclic), start, []
    while state != goal:
        move, after = next(one for one in _allowed(state, cyclic).items() if far[one[1]] < far[state])
        route.append((state, move))
        state = after
    return route


def _decoy(route: list[tuple[State, Move]], goal: State, cyclic: bool, rng: Rng) -> tuple[int, Move]:
    """A move that the usual rule allows. Where it can be, one that would be best under that rule."""
    far, usual = _distances(goal, cyclic), _distances(goal, False)
    wrong = [
        (at, move, usual[after] < usual[state])
        for at, (state, _) in enumerate(route)
        for move, after in _moves(state)
        if move not in _allowed(state, cyclic) or far[after] >= far[state]
    ]
    wrong = [one for one in wrong if one[2]] or wrong
    return wrong[int(rng.integers(len(wrong)))][:2]


def make(rng: Rng, size: int, novelty: Novelty, variant: int) -> Puzzle:
    cyclic, renamed = novelty == "altered", novelty == "relabelled"
    goal = (int(rng.integers(3)),) * (size.bit_length() + int(rng.integers(1, 3)))
    starts = [state for state, far in _distances(goal, cyclic).items() if far == size]
    starts = [state for state in starts if _distances(goal, False)[state] < size] or starts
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
            if (after := _allowed(state, cyclic).get((folded.index(source), folded.index(target)))) is None:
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
        methods(
            novelty,
            f"To take a lone {disk} from {names[0]} to an empty {names[2]}, move it there at once.",
            f"To take a lone {disk} from {names[0]} to an empty {names[2]}, it must first go to {names[1]}.",
        ),
    )
