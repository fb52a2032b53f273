import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from knowdo.envs.bandit import Bandit, ContextualBandit, Population, synthetic_ratings, uniform_means
from knowdo.envs.board import EMPTY, PLAYERS, after_move, free_squares, game_result, minimax, move_value
from knowdo.envs.tictactoe import TicTacToe

CASES = Population(("a", "b"), ("x", "y"), np.eye(2), np.array([[0.9, 0.5], [0.1, 0.5]]), None, 0)


@pytest.mark.parametrize(
    "env",
    [
        Bandit(3, uniform_means(3), 1.0, 10),
        ContextualBandit(CASES, 10),
        ContextualBandit(synthetic_ratings(5, 3, *np.random.default_rng(0).spawn(2)), 10),
        *(TicTacToe(opponent, first) for opponent in PLAYERS.values() for first in (True, False)),
    ],
)
def test_every_env_passes_gymnasiums_checker(env):
    check_env(env, skip_render_check=True)


def test_no_line_of_play_beats_minimax():
    def endings(board, its_turn):
        if game_result(board) is not None:
            return {game_result(board) * (1 if its_turn else -1)}
        best = max(move_value(board, square) for square in free_squares(board))
        moves = [
            square for square in free_squares(board) if not its_turn or move_value(board, square) == best
        ]
        return {ending for square in moves for ending in endings(after_move(board, square), not its_turn)}

    assert endings(EMPTY, True) == endings(EMPTY, False) == {0, 1}


@pytest.mark.parametrize(
    ("board", "moves"),
    [(EMPTY, set(range(9))), ("XX.O...O.", {2}), ("OO.X.....", {2})],
    ids=["ties", "fastest win", "slowest loss"],
)
def test_minimax_breaks_ties_at_random_and_minds_the_time(board, moves):
    rng = np.random.default_rng(0)
    assert {minimax(board, rng) for _ in range(100)} == moves


def test_a_taken_square_loses():
    env = TicTacToe(PLAYERS["random"], agent_first=False)
    seen, info = env.reset(seed=0)
    assert info["action_mask"].sum() == 8
    assert env.step(seen.argmax())[1:3] == (-1, True)


def test_contexts_and_an_arms_rewards_do_not_depend_on_other_choices():
    def play(actions):
        env = ContextualBandit(CASES, len(actions))
        env.reset(seed=1)
        steps = [(env.context, action, env.step(action)[1]) for action in actions]
        return [context for context, *_ in steps], [reward for _, action, reward in steps if action == 1]

    assert play([0] * 20 + [1] * 20) == play([1, 0] * 20)
