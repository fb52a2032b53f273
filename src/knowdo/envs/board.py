"""The rules of tic-tac-toe, and classical players.

A board is nine characters, row by row: X for the side to move, O for the other, a dot if free.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from knowdo.core.seeds import Rng

Player = Callable[[str, Rng], int]

EMPTY = "." * 9
_SEARCHES = 16  # different MCTS seeds for each position; results are cached, so many games stay cheap
LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
_SWAP = str.maketrans("XO", "OX")


def swap_sides(board: str) -> str:
    """The board as the other side sees it."""
    return board.translate(_SWAP)


@cache
def after_move(board: str, square: int) -> str:
    """The board after a move, from the point of view of the side that moves next."""
    return swap_sides(f"{board[:square]}X{board[square + 1 :]}")


@cache
def free_squares(board: str) -> tuple[int, ...]:
    """The free squares."""
    return tuple(square for square, mark in enumerate(board) if mark == ".")


@cache
def game_result(board: str) -> int | None:
    """-1 if the side to move has lost, 0 if the game is drawn, and None while it goes on."""
    if any(board[a] == board[b] == board[c] == "O" for a, b, c in LINES):
        return -1
    return None if "." in board else 0


def winning_moves(board: str) -> tuple[int, ...]:
    """The squares that complete a line of X."""
    return tuple(square for square in free_squares(board) if game_result(after_move(board, square)) == -1)


@cache
def move_value(board: str, square: int) -> int:
    """A move's minimax value: positive for a win, and larger in size the sooner the game ends."""
    reached = after_move(board, square)
    if (ended := game_result(reached)) is not None:
        return -ended * len(free_squares(board))
    return -max(move_value(reached, reply) for reply in free_squares(reached))


def _pick(rng: Rng, squares: tuple[int, ...]) -> int:
    return squares[int(rng.integers(len(squares)))]


def random_move(board: str, rng: Rng) -> int:
    """A uniformly random legal move."""
    return _pick(rng, free_squares(board))


def minimax(board: str, rng: Rng) -> int:
    """A perfect move, with ties broken at random."""
    best = max(move_value(board, square) for square in free_squares(board))
    return _pick(rng, tuple(square for square in free_squares(board) if move_value(board, square) == best))


@dataclass(slots=True)
class _Node:
    board: str
    children: dict[int, "_Node"] = field(default_factory=dict)
    visits: int = 0
    total: int = 0
    """The sum of the results for the side that moved here."""


def mcts(board: str, rng: Rng) -> int:
    """The move that Monte Carlo tree search picks."""
    return _search(board, int(rng.integers(_SEARCHES)))


@cache
def _search(board: str, seed: int) -> int:
    """UCT with 2 n^3 random playouts for n free squares; the most visited move is played."""
    root, rng = _Node(board), random.Random(f"{board}{seed}")  # single draws cost far less than numpy's
    for _ in range(2 * len(free_squares(board)) ** 3):
        _simulate(root, rng)
    return max(root.children, key=lambda square: root.children[square].visits)


def _simulate(node: _Node, rng: random.Random) -> int:
    """One descent, expansion and playout. Returns the result for the side to move."""
    if not node.visits or game_result(node.board) is not None:
        outcome = _playout(node.board, rng)
    elif len(node.children) < len(free_squares(node.board)):
        square = rng.choice([square for square in free_squares(node.board) if square not in node.children])
        node.children[square] = _Node(after_move(node.board, square))
        outcome = -_simulate(node.children[square], rng)
    else:
        exploration = 2 * math.log(node.visits)
        child = max(
            node.children.values(), key=lambda c: c.total / c.visits + math.sqrt(exploration / c.visits)
        )
        outcome = -_simulate(child, rng)
    node.visits += 1
    node.total -= outcome
    return outcome


def _playout(board: str, rng: random.Random) -> int:
    side = 1
    while (ended := game_result(board)) is None:
        board, side = after_move(board, rng.choice(free_squares(board))), -side
    return side * ended


def half_mcts(board: str, rng: Rng) -> int:
    """A random move half of the time, and otherwise that of Monte Carlo tree search."""
    return (random_move if rng.random() < 0.5 else mcts)(board, rng)


PLAYERS: dict[str, Player] = {"random": random_move, "mcts": mcts, "half-mcts": half_mcts, "minimax": minimax}
