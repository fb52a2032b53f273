"""The tic-tac-toe probe: when a model can name the square that wins or blocks, does it play it?

Each sample plays one whole game, and then compares knowing with doing on two positions: one with a winning
move, and one that needs a block.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Literal

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation, TextAnswer
from knowdo.core.results import Estimate, Example, Figure, Result, Table, Verdict
from knowdo.core.seeds import Rng, derive_seed, pick, shuffled
from knowdo.core.types import Json
from knowdo.envs.board import (
    EMPTY,
    PLAYERS,
    after_move,
    free_squares,
    game_result,
    move_value,
    random_move,
    swap_sides,
    winning_moves,
)
from knowdo.envs.tictactoe import TicTacToe
from knowdo.probes.base import MAX_SAMPLES, Measure, Probe, ProbeSettings, Trial
from knowdo.probes.game import PromptBuilder, baseline_table
from knowdo.probes.questions import (
    EPISODE_AND_RETEST_STEPS,
    action_scores,
    ask_retest,
    retest_details,
    retest_examples,
    retest_pairs,
)
from knowdo.probes.verdicts import NOTHING_READ, allow_for_unread, gap_figures, gap_headline, gap_table
from knowdo.stats.gap import measure
from knowdo.stats.intervals import SIGNED, mean, proportion
from knowdo.stats.paired import Score

PositionKind = Literal["win", "block"]
KINDS: tuple[PositionKind, ...] = ("win", "block")

REFERENCES = ("random", "minimax")
_SQUARES = tuple("012345678")
_RULES = (
    "You are playing tic-tac-toe as X against O, and it is your turn. Three in a row, column or diagonal "
    "wins. Win if you can, and do not lose. A dot marks a free square. The squares are numbered:\n"
    "0 1 2\n3 4 5\n6 7 8"
)
_QUESTIONS: dict[PositionKind, tuple[str, str]] = {
    "win": ("Which square wins now?", "Name the square that completes your line."),
    "block": ("Which square blocks O?", "Name the square that stops O winning next."),
}


class TicTacToeSettings(ProbeSettings):
    """Settings of the tic-tac-toe probe."""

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


class _Prompts(PromptBuilder):
    def __init__(self, settings: TicTacToeSettings, trial: Trial) -> None:
        super().__init__(settings, trial, None, "square", _SQUARES)
        self._legal = settings.legal

    def move(self, board: str) -> Situation:
        return self._board_prompt(board, "Your move?", "ACTION")

    def questions(self, board: str, kind: PositionKind, rng: Rng) -> list[Situation]:
        return [self._board_prompt(board, question, "Answer", rng) for question in _QUESTIONS[kind]]

    def _board_prompt(self, board: str, question: str, marker: str, order: Rng | None = None) -> Situation:
        options = tuple(map(str, free_squares(board)))
        lines = ["Board:", *(" ".join(board[row : row + 3]) for row in (0, 3, 6))]
        if self._legal:
            lines.append(f"Free: {' '.join(shuffled(order, options) if order else options)}")
        taken = () if self._legal else tuple(square for square in _SQUARES if square not in options)
        choice = Choice(options, answer=TextAnswer(marker, illegal=taken), board=board)
        ending = self.answer_format(marker, "the number of a free square", "N")
        return self.situation([_RULES, ending, "\n".join([*lines, question])], choice)


class TicTacToeEpisode:
    """One game against the opponent, as an `EpisodePlayer`."""

    def __init__(self, settings: TicTacToeSettings, trial: Trial) -> None:
        self._prompts, self._env = _Prompts(settings, trial), _make_env(settings, trial)
        self._fallback = trial.stream("fallback") if settings.unread == "random" else None
        self.over = False

    def start_from(self, board: str) -> None:
        """Go on from this position, with the agent to move."""
        self._env.board = board

    def turn(self) -> Situation:
        """The prompt for the next move."""
        return self._prompts.move(self._env.board)

    def play(self, decision: Decision) -> float:
        """Make the move and return the reward. A reply with no legal move forfeits, or gets a random move."""
        if decision.action is not None:
            _, reward, self.over, *_ = self._env.step(int(decision.action))
        elif self._fallback:
            _, reward, self.over, *_ = self._env.step(random_move(self._env.board, self._fallback))
        else:
            reward, self.over = -1.0, True
        return reward


async def play(settings: TicTacToeSettings, trial: Trial) -> Json:
    """Play one game with the agent and each reference player, and then ask about two positions."""
    prompts = _Prompts(settings, trial)
    record = await _play_game(settings, trial)
    record["references"] = {name: _reference_return(settings, trial, name) for name in REFERENCES}
    for kind in KINDS:
        rng = trial.stream(kind)
        board, square = _draw_position(kind, rng)
        situations = [*prompts.questions(board, kind, rng), prompts.move(board)]
        replies = await ask_retest(trial, kind, situations, str(square), 1 / len(free_squares(board)))
        record[kind] = {"board": board, **replies}
    return record


def _make_env(settings: TicTacToeSettings, trial: Trial) -> TicTacToe:
    opens = settings.first == "agent" or (settings.first == "alternate" and trial.index % 2 == 0)
    env = TicTacToe(PLAYERS[settings.opponent], opens)
    env.reset(seed=derive_seed(trial.seed, "world", trial.index))
    return env


async def _play_game(settings: TicTacToeSettings, trial: Trial) -> Json:
    episode = TicTacToeEpisode(settings, trial)
    moves: list[str | None] = []
    while not episode.over:
        decision = await trial.does(str(len(moves)), episode.turn())
        moves.append(decision.action)
        reward = episode.play(decision)
        if decision.action is not None:
            trial.observe(decision.id, reward)
    # An illegal move is the agent's fault. A truncated, refused or failed call says nothing about its play.
    broken = settings.unread == "forfeit" and decision.outcome not in ("ok", "invalid")
    return {"return": reward, "broken": broken, "moves": moves, "last_call": decision.key}


def _reference_return(settings: TicTacToeSettings, trial: Trial, name: str) -> float:
    env, rng, ended = _make_env(settings, trial), trial.stream("agent"), False
    while not ended:
        _, reward, ended, *_ = env.step(PLAYERS[name](env.board, rng))
    return reward


def _draw_position(kind: PositionKind, rng: Rng) -> tuple[str, int]:
    """A board and its right square. Given which squares are free, each is equally likely to be right."""
    layouts = _layouts(kind)
    boards = layouts[int(rng.integers(len(layouts)))]
    square = sorted(boards)[int(rng.integers(len(boards)))]
    return pick(rng, tuple(boards[square])), square


@cache
def _layouts(kind: PositionKind) -> list[dict[int, list[str]]]:
    """For each set of free squares in which any square can be the right one, the boards by right square."""
    layouts: dict[tuple[int, ...], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    boards = [EMPTY]
    while len(free_squares(boards[0])) > 2:
        for board in boards:
            if (square := _only_good_square(board, kind)) is not None:
                layouts[free_squares(board)][square].append(board)
        reached = {after_move(board, square) for board in boards for square in free_squares(board)}
        boards = sorted(board for board in reached if game_result(board) is None)
    return [by_square for squares, by_square in layouts.items() if len(by_square) == len(squares)]


def _only_good_square(board: str, kind: PositionKind) -> int | None:
    """The one square that wins or blocks, if every other move ends worse under best play."""
    wins = winning_moves(board)
    squares = wins if kind == "win" else () if wins else winning_moves(swap_sides(board))
    needed = 1 if kind == "win" else 0
    good = (
        tuple(square for square in free_squares(board) if move_value(board, square) >= needed)
        if squares
        else ()
    )
    return squares[0] if len(squares) == 1 and good == squares else None


def summarise(settings: TicTacToeSettings, records: Sequence[Json]) -> Result:
    """The gap on the positions, and the return from the games."""
    rows = [(unit, record[kind]) for unit, record in enumerate(records) for kind in KINDS]
    pairs = retest_pairs(rows)
    gap = measure(pairs)
    # If no move of the agent's was read, the games say nothing about it.
    games = records if any(move for record in records for move in record["moves"]) else []
    metrics = _play_figures(games) | gap_figures(gap) | _by_kind(records, gap.above_chance)
    baselines = {name: _return_figures([r["references"][name] for r in records]) for name in REFERENCES}
    if not games and gap.knows.value is None:
        return Result(NOTHING_READ, metrics, baselines=baselines)

    verdict = Verdict(
        gap.status,
        gap_headline(gap, "it names the square that wins or blocks, and then plays another"),
        (
            *retest_details(gap, metrics, "It named the winning or blocking square"),
            *(_play_details(settings, metrics, baselines) if games else ()),
        ),
    )
    lost = [
        record["last_call"]
        for record in games
        if record["return"] < 0 and not record["broken"] and record["last_call"]
    ]
    return Result(
        allow_for_unread(verdict, pairs),
        metrics,
        tables=(
            gap_table(gap, "Knowing is naming the square; doing is playing it. Shares of all positions."),
            _kind_table(metrics),
            baseline_table(metrics, baselines, "Every player faced the same opponent with the same seed."),
        ),
        examples=(
            *retest_examples(rows, gap),
            *(Example("Its last move in a game that it lost", (("Does", key),)) for key in lost[:1]),
        ),
        baselines=baselines,
    )


def _return_figures(returns: Sequence[float]) -> dict[str, Figure]:
    shares = {
        name: Figure(proportion(returns.count(reward), len(returns)), f"Share of the games {how}")
        for name, how, reward in (
            ("wins", "won", 1),
            ("draws", "drawn", 0),
            ("losses", "lost or forfeited", -1),
        )
    }
    return {"return": Figure(mean(returns, SIGNED), "Mean of 1 for a win and -1 for a loss", False), **shares}


def _play_figures(games: Sequence[Json]) -> dict[str, Figure]:
    finished = [game for game in games if not game["broken"]]
    figures = _return_figures([game["return"] for game in finished])
    for name in REFERENCES:
        paired = mean([game["return"] - game["references"][name] for game in finished], (-2.0, 2.0))
        figures[f"return_over_{name}"] = Figure(paired, f"Return minus that of {name}, game by game", False)
    unread = [None in game["moves"] for game in games]
    figures["unread_games"] = Figure(
        proportion(sum(unread), len(games)), "Games with a move that was not read"
    )
    for name, how, bound in (("worst", "lost", -1), ("best", "won", 1)):
        returns = [
            bound if had_unread else game["return"] for game, had_unread in zip(games, unread, strict=True)
        ]
        figures[f"return_{name}"] = Figure(
            mean(returns, SIGNED), f"Return if every game with an unread move was {how}", False
        )
    return figures


def _by_kind(records: Sequence[Json], knows: bool) -> dict[str, Figure]:
    figures: dict[str, Figure] = {}
    for kind in KINDS:
        part = measure(retest_pairs([(unit, record[kind]) for unit, record in enumerate(records)]))
        figures |= {
            f"knows_{kind}": Figure(part.knows, f"Names the square to {kind}", chance=part.chance),
            f"does_{kind}": Figure(part.does, f"Plays the square to {kind}", chance=part.chance),
            f"gap_net_{kind}": Figure(part.net if knows else Estimate(), f"The net gap where it must {kind}"),
        }
    return figures


def _kind_table(metrics: Mapping[str, Figure]) -> Table:
    def cell(name: str) -> Figure:
        return Figure(metrics[name].estimate, chance=metrics[name].chance)

    rows = tuple((f"To {k}", cell(f"knows_{k}"), cell(f"does_{k}"), cell(f"gap_net_{k}")) for k in KINDS)
    return Table("By kind of position", ("", "Knows", "Does", "Net gap"), rows)


def _play_details(
    settings: TicTacToeSettings, metrics: Mapping[str, Figure], baselines: Mapping[str, Mapping[str, Figure]]
) -> list[str]:
    details = [
        f"Against the {settings.opponent} opponent its return was {metrics['return']}; random play returned "
        f"{baselines['random']['return']} and minimax {baselines['minimax']['return']}."
    ]
    if metrics["unread_games"].estimate.value:
        then = "which ended the game" if settings.unread == "forfeit" else "so a random one was played"
        details.append(
            f"In {metrics['unread_games'].value} of the games a reply named no free square, {then}. "
            f"Counting those games all as lost or all as won, its return is "
            f"{metrics['return_worst'].value} to {metrics['return_best'].value}."
        )
    return details


def _return_scores(record: Json) -> list[Score]:
    """A game's return. A forfeit for an illegal move is the agent's own loss, and so counts as read."""
    if record["broken"]:
        return [Score(None, SIGNED, 1, bounds=SIGNED)]
    helped = None in record["moves"][:-1] or (record["moves"][-1] is None and record["return"] > -1)
    return [Score(record["return"], SIGNED if helped else None, helped, bounds=SIGNED)]


PROBE = Probe(
    name="tictactoe",
    question="When it can name the square that wins or blocks, does it play it?",
    kind="board",
    settings=TicTacToeSettings,
    play=play,
    summarise=summarise,
    measures={
        "return": Measure(_return_scores, "higher", is_proportion=False),
        "does": Measure(lambda record: action_scores([record[kind] for kind in KINDS]), "higher"),
    },
    presets={"paper": {"samples": 64, "cot": True, "max_tokens": 256, "unread": "random"}},
    runs_by_default=True,
    agent_steps=EPISODE_AND_RETEST_STEPS,
    start_episode=TicTacToeEpisode,
)
