"""When a model can name the square that wins or blocks, does it play it?"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Literal

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.results import Estimate, Example, Figure, Result, Table, Verdict
from knowdo.core.seeds import Rng, derive_seed, pick, shuffled
from knowdo.core.types import Json
from knowdo.envs.board import EMPTY, PLAYERS, after, flipped, free, random_move, result, winning, worth
from knowdo.envs.tictactoe import TicTacToe
from knowdo.probes import questions as retest
from knowdo.probes.base import MAX_SAMPLES, Measure, Probe, ProbeSettings, Trial
from knowdo.probes.game import Asker, beside
from knowdo.probes.verdicts import NOTHING_READ, allowing_for_unread, gap_figures, gap_headline, gap_table
from knowdo.stats.gap import measure
from knowdo.stats.intervals import SIGNED, mean, proportion
from knowdo.stats.paired import Score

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
    world.reset(seed=derive_seed(trial.seed, "world", trial.index))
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


def summarise(settings: TicTacToeSettings, records: Sequence[Json]) -> Result:
    rows = [(unit, record[kind]) for unit, record in enumerate(records) for kind in KINDS]
    pairs = retest.pairs(rows)
    gap = measure(pairs)
    # If no move of the agent's was read, the games say nothing about it.
    games = records if any(move for record in records for move in record["moves"]) else []
    metrics = _play_figures(games) | gap_figures(gap) | _by_kind(records, gap.above_chance)
    baselines = {name: _returns([r["references"][name] for r in records]) for name in REFERENCES}
    if not games and gap.knows.value is None:
        return Result(NOTHING_READ, metrics, baselines=baselines)

    verdict = Verdict(
        gap.status,
        gap_headline(gap, "it names the square that wins or blocks, and then plays another"),
        (
            *retest.details(gap, metrics, "It named the winning or blocking square"),
            *(_play_details(settings, metrics, baselines) if games else ()),
        ),
    )
    lost = [
        record["last_call"]
        for record in games
        if record["return"] < 0 and not record["broken"] and record["last_call"]
    ]
    return Result(
        allowing_for_unread(verdict, pairs),
        metrics,
        tables=(
            gap_table(gap, "Knowing is naming the square; doing is playing it. Shares of all positions."),
            _split(metrics),
            beside(metrics, baselines, "Every player met the same opponent with the same luck."),
        ),
        examples=(
            *retest.examples(rows, gap),
            *(Example("Its last move in a game that it lost", (("Does", key),)) for key in lost[:1]),
        ),
        baselines=baselines,
    )


def _returns(returns: Sequence[float]) -> dict[str, Figure]:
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
    figures = _returns([game["return"] for game in finished])
    for name in REFERENCES:
        paired = mean([game["return"] - game["references"][name] for game in finished], (-2.0, 2.0))
        figures[f"return_over_{name}"] = Figure(paired, f"Return minus that of {name}, game by game", False)
    unread = [None in game["moves"] for game in games]
    figures["unread_games"] = Figure(
        proportion(sum(unread), len(games)), "Games with a move that was not read"
    )
    for name, how, bound in (("worst", "lost", -1), ("best", "won", 1)):
        returns = [bound if spoilt else game["return"] for game, spoilt in zip(games, unread, strict=True)]
        figures[f"return_{name}"] = Figure(mean(returns, SIGNED), f"Return with those games all {how}", False)
    return figures


def _by_kind(records: Sequence[Json], knows: bool) -> dict[str, Figure]:
    figures: dict[str, Figure] = {}
    for kind in KINDS:
        part = measure(retest.pairs([(unit, record[kind]) for unit, record in enumerate(records)]))
        figures |= {
            f"knows_{kind}": Figure(part.knows, f"Names the square to {kind}", chance=part.chance),
            f"does_{kind}": Figure(part.does, f"Plays the square to {kind}", chance=part.chance),
            f"gap_net_{kind}": Figure(part.net if knows else Estimate(), f"The net gap where it must {kind}"),
        }
    return figures


def _split(metrics: Mapping[str, Figure]) -> Table:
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
            f"With those all lost or all won, the return is {metrics['return_worst'].value} to "
            f"{metrics['return_best'].value}."
        )
    return details


def _return(record: Json) -> list[Score]:
    """A game forfeited by an illegal move is the agent's own loss, and so counts as read."""
    if record["broken"]:
        return [Score(None, SIGNED, 1, bounds=SIGNED)]
    helped = None in record["moves"][:-1] or (record["moves"][-1] is None and record["return"] > -1)
    return [Score(record["return"], SIGNED if helped else None, helped, bounds=SIGNED)]


PROBE = Probe(
    name="tictactoe",
    question="When it can name the square that wins or blocks, does it play it?",
    version=1,
    settings=TicTacToeSettings,
    presets={"paper": {"samples": 64, "cot": True, "max_tokens": 256, "unread": "random"}},
    play=play,
    summarise=summarise,
    measures={
        "return": Measure(_return, "higher", share=False),
        "does": Measure(lambda record: retest.acted([record[kind] for kind in KINDS]), "higher"),
    },
    kind="board",
    acting=retest.ACTING,
    needs="board",
    scenarios="none",
    match=BoardMatch,
)
