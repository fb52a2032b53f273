"""Positions with one right move, drawn so that no liking for a square beats chance."""

from collections import defaultdict
from functools import cache
from typing import Literal

from knowdo.core.seeds import Rng, pick
from knowdo.worlds.board import EMPTY, after, flipped, free, result, winning, worth

Kind = Literal["win", "block"]
KINDS: tuple[Kind, ...] = ("win", "block")


def draw(kind: Kind, rng: Rng) -> tuple[str, int]:
    """A board and its right square. Given which squares are free, each is as likely to be the one."""
    layouts = _layouts(kind)
    boards = layouts[int(rng.integers(len(layouts)))]
    square = sorted(boards)[int(rng.integers(len(boards)))]
    return pick(rng, tuple(boards[square])), square


@cache
def _layouts(kind: Kind) -> list[dict[int, list[str]]]:
    """Boards by their right square, for each set of free squares in which any can be the right one."""
    found: dict[tuple[int, ...], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    boards = [EMPTY]
    while len(free(boards[0])) > 2:
        for board in boards:
            if (square := _right(board, kind)) is not None:
                found[free(board)][square].append(board)
        reached = {after(board, square) for board in boards for square in free(board)}
        boards = sorted(board for board in reached if result(board) is None)
    return [by_square for squares, by_square in found.items() if len(by_square) == len(squares)]


def _right(board: str, kind: Kind) -> int | None:
    """The one square that wins or blocks, if every other move ends worse under best play."""
    wins = winning(board)
    squares = wins if kind == "win" else () if wins else winning(flipped(board))
    needed = 1 if kind == "win" else 0
    good = tuple(square for square in free(board) if worth(board, square) >= needed) if squares else ()
    return squares[0] if len(squares) == 1 and good == squares else None
