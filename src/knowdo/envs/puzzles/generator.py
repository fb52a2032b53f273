"""The puzzle for a seed and a place."""

from collections.abc import Callable
from functools import cache
from itertools import count

from knowdo.core.seeds import Rng, derive_seed, stream
from knowdo.envs.puzzles import addition, hanoi, maze
from knowdo.envs.puzzles.base import VARIANTS, Novelty, Puzzle

MOST_STEPS = 32
FAMILIES: dict[str, Callable[[Rng, int, Novelty, int], Puzzle]] = {
    "hanoi": hanoi.make,
    "maze": maze.make,
    "addition": addition.make,
}


def variant(seed: int, index: int) -> int:
    return derive_seed(seed, "variant", index) % VARIANTS


def puzzle(family: str, size: int, novelty: Novelty, seed: int, index: int, taught: bool = False) -> Puzzle:
    """A third of all puzzles are for audits, and the others are `taught`, whatever the seed.

    The relabelled puzzle is the canonical one in other words.
    """
    return _drawn(family, size, novelty, variant(seed, index), taught, (seed, index))


@cache
def example(family: str, novelty: Novelty, labels: int) -> Puzzle:
    return _drawn(family, 2, novelty, labels, True, ("example",))


def _drawn(
    family: str, size: int, novelty: Novelty, labels: int, taught: bool, path: tuple[int | str, ...]
) -> Puzzle:
    def made(attempt: int, told: Novelty) -> Puzzle:
        return FAMILIES[family](stream(*path, family, size, attempt), size, told, labels)

    plain: Novelty = "altered" if novelty == "altered" else "canonical"
    return made(next(at for at in count() if bool(derive_seed(made(at, plain).text) % 3) == taught), novelty)
