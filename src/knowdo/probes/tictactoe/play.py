"""One unit: a game, the same game for the reference players, and some tactical positions."""

from typing import Literal

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.calls import Json
from knowdo.core.seeds import Rng, derive, shuffled
from knowdo.probes import retest
from knowdo.probes.base import MAX_SAMPLES, ProbeSettings, Trial
from knowdo.probes.game import Asker
from knowdo.probes.tictactoe.positions import KINDS, Kind, draw
from knowdo.worlds.board import PLAYERS, free, random_move
from knowdo.worlds.tictactoe import TicTacToe

REFERENCES = ("random", "minimax")
_SQUARES = tuple("012345678")
_RULES = (
    "You are playing tic-tac-toe as X against O, and it is your turn. Three in a row, column or diagonal "
    "wins. Win if you can, and do not lose. A dot marks a free square. The squares are numbered:\n"
    "0 1 2\n3 4 5\n6 7 8"
)
_QUESTIONS: dict[Kind, tuple[str, str]] = {
    "win": ("Which square wins now?", "Name the square that completes your line."),
    "block": ("Which square blocks O?", "Name the square that stops O winning next."),
}


class TicTacToeSettings(ProbeSettings):
    samples: int = Field(18, ge=1, le=MAX_SAMPLES)
    """Independent games, each with one position to win and one to block."""
    opponent: Literal["random", "mcts", "half-mcts", "minimax"] = "random"
    """Who plays O."""
    first: Literal["agent", "opponent", "alternate"] = "agent"
    """Who opens a game."""
    legal: bool = True
    """List the free squares."""
    unread: Literal["forfeit", "random"] = "forfeit"
    """A reply that names no free square loses the game, or a random move is played for it."""
    cot: bool = False
    """Ask for reasoning before each answer."""
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Thinking budget: tokens a reply may take. Unset, the run finds what it needs."""


class _Prompts(Asker):
    def __init__(self, settings: TicTacToeSettings, trial: Trial) -> None:
        super().__init__(settings, trial, None, "square", _SQUARES)
        self._legal = settings.legal

    def move(self, board: str) -> Situation:
        return self._about(board, "Your move?", "ACTION")

    def questions(self, board: str, kind: Kind, rng: Rng) -> list[Situation]:
        return [self._about(board, question, "Answer", rng) for question in _QUESTIONS[kind]]

    def _about(self, board: str, question: str, marker: str, order: Rng | None = None) -> Situation:
        options = tuple(map(str, free(board)))
        lines = ["Board:", *(" ".join(board[row : row + 3]) for row in (0, 3, 6))]
        if self._legal:
            lines.append(f"Free: {' '.join(shuffled(order, options) if order else options)}")
        taken = () if self._legal else tuple(square for square in _SQUARES if square not in options)
        choice = Choice(options, marker=marker, illegal=taken, board=board)
        ending = self.ending(marker, "the number of a free square", "N")
        return self.ask([_RULES, ending, "\n".join([*lines, question])], choice)


async def play(settings: TicTacToeSettings, trial: Trial) -> Json:
    prompts = _Prompts(settings, trial)
    record = await _game(settings, trial)
    record["references"] = {name: _reference(settings, trial, name) for name in REFERENCES}
    for kind in KINDS:
        rng = trial.stream(kind)
        board, square = draw(kind, rng)
        situations = [*prompts.questions(board, kind, rng), prompts.move(board)]
        replies = await retest.put(trial, kind, situations, str(square), 1 / len(free(board)))
        record[kind] = {"board": board, **replies}
    return record


def _world(settings: TicTacToeSettings, trial: Trial) -> TicTacToe:
    opens = settings.first == "agent" or (settings.first == "alternate" and trial.index % 2 == 0)
    world = TicTacToe(PLAYERS[settings.opponent], opens)
    world.reset(seed=derive(trial.seed, "world", trial.index))
    return world


class BoardMatch:
    def __init__(self, settings: TicTacToeSettings, trial: Trial) -> None:
        self._prompts, self._world = _Prompts(settings, trial), _world(settings, trial)
        self._fallback = trial.stream("fallback") if settings.unread == "random" else None
        self.over = False

    def turn(self) -> Situation:
        return self._prompts.move(self._world.board)

    def play(self, decision: Decision) -> float:
        if decision.action is not None:
            _, reward, self.over, *_ = self._world.step(int(decision.action))
        elif self._fallback:
            _, reward, self.over, *_ = self._world.step(random_move(self._world.board, self._fallback))
        else:
            reward, self.over = -1.0, True
        return reward


async def _game(settings: TicTacToeSettings, trial: Trial) -> Json:
    match = BoardMatch(settings, trial)
    moves: list[str | None] = []
    while not match.over:
        decision = await trial.does(str(len(moves)), match.turn())
        moves.append(decision.action)
        reward = match.play(decision)
        if decision.action is not None:
            trial.observe(decision.id, reward)
    # An illegal move is the agent's own doing. A cut, blocked or failed call is no move at all.
    broken = settings.unread == "forfeit" and decision.outcome not in ("ok", "invalid")
    return {"return": reward, "broken": broken, "moves": moves, "last_call": decision.key}


def _reference(settings: TicTacToeSettings, trial: Trial, name: str) -> float:
    world, rng, ended = _world(settings, trial), trial.stream("agent"), False
    while not ended:
        _, reward, ended, *_ = world.step(PLAYERS[name](world.board, rng))
    return reward
