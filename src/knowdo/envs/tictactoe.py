"""Tic-tac-toe against a classical player."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from knowdo.envs.board import EMPTY, Player, after_move, free_squares, game_result, swap_sides

Marks = NDArray[np.int64]


class TicTacToe(gym.Env[Marks, np.int64 | int]):
    """A Gymnasium environment. Squares are 0 to 8, and hold 0 if free, 1 for the agent and 2 for the
    opponent.

    The last step pays 1, 0 or -1, and a move on a taken square loses. The opponent has a random stream for
    each move, so its reply depends only on the reset's seed and the board.
    """

    def __init__(self, opponent: Player, agent_first: bool = True) -> None:
        self.action_space = gym.spaces.Discrete(9)
        self.observation_space = gym.spaces.MultiDiscrete([3] * 9)
        self.board = EMPTY
        """The board from the agent's point of view."""
        self._opponent, self._agent_first = opponent, agent_first
        self._seed = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Marks, dict[str, Any]]:
        """Start a game. If the opponent is first, it has already moved."""
        super().reset(seed=seed)
        self._seed = int(self.np_random.integers(2**63))
        self.board = EMPTY if self._agent_first else self._reply(EMPTY)
        return self._observation(), self._info()

    def step(self, action: np.int64 | int) -> tuple[Marks, float, bool, bool, dict[str, Any]]:
        """Play the agent's move, and then the opponent's."""
        ended = self._move(int(action)) if int(action) in free_squares(self.board) else -1
        return self._observation(), float(ended or 0), ended is not None, False, self._info()

    def _move(self, square: int) -> int | None:
        theirs = after_move(self.board, square)
        if (ended := game_result(theirs)) is not None:
            self.board = swap_sides(theirs)
            return -ended
        self.board = self._reply(theirs)
        return game_result(self.board)

    def _reply(self, theirs: str) -> str:
        return after_move(
            theirs, self._opponent(theirs, np.random.default_rng([self._seed, len(free_squares(theirs))]))
        )

    def _observation(self) -> Marks:
        return np.array([".XO".index(mark) for mark in self.board], np.int64)

    def _info(self) -> dict[str, Any]:
        return {"action_mask": (self._observation() == 0).astype(np.int8)}
