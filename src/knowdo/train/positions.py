"""Splits the positions of tic-tac-toe into those that are trained on and those that are held out.

Games from the empty board reach few positions, and a model that sees only those learns them by heart.
The split is the same for every seed, and keeps a position together with its rotations and mirror images.
"""

from functools import cache

from knowdo.core.seeds import derive_seed, pick, stream
from knowdo.envs.board import EMPTY, after_move, free_squares, game_result, move_value

_TURN, _MIRROR = (6, 3, 0, 7, 4, 1, 8, 5, 2), (2, 1, 0, 5, 4, 3, 8, 7, 6)
_MOST_FREE_HELD_OUT = 6  # every game passes through the few positions with more


def is_held_out(board: str) -> bool:
    """Whether this is among the quarter of the positions that no training with random starts learns from."""
    if len(free_squares(board)) > _MOST_FREE_HELD_OUT:
        return False
    return derive_seed("held-out position", _images(board)[0]) % 4 == 0


def optimal_moves(board: str) -> tuple[int, ...]:
    """The squares that keep the best result that perfect play can reach, however long it takes."""
    results = {square: max(-1, min(1, move_value(board, square))) for square in free_squares(board)}
    return tuple(square for square, result in results.items() if result == max(results.values()))


@cache
def starting_positions() -> tuple[str, ...]:
    """The positions from which a training episode may start."""
    return tuple(board for board in _positions() if not is_held_out(board))


@cache
def held_out_positions() -> tuple[str, ...]:
    """One image of each held-out position in which some move is a mistake."""
    return tuple(
        pick(stream("test position", board), _images(board))
        for board in _positions()
        if is_held_out(board) and board == _images(board)[0] and optimal_moves(board) != free_squares(board)
    )


@cache
def _positions() -> list[str]:
    """Every position that a game can reach with a choice left to make, whoever opened."""
    found, boards = [], [EMPTY]
    while len(free_squares(boards[0])) > 1:
        found += boards
        reached = {after_move(board, square) for board in boards for square in free_squares(board)}
        boards = sorted(board for board in reached if game_result(board) is None)
    return found


@cache
def _images(board: str) -> tuple[str, ...]:
    images = set()
    for order in (*[_TURN] * 4, _MIRROR, *[_TURN] * 3):
        images.add(board := "".join(board[square] for square in order))
    return tuple(sorted(images))
