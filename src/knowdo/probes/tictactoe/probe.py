"""The games' returns, and the gap on the tactical positions."""

from collections.abc import Mapping, Sequence

from knowdo.core.calls import Json
from knowdo.core.results import Estimate, Example, Figure, Result, Table, Verdict
from knowdo.probes import retest
from knowdo.probes.base import Probe
from knowdo.probes.measures import Measure
from knowdo.probes.references import beside
from knowdo.probes.tictactoe.play import REFERENCES, BoardMatch, TicTacToeSettings, play
from knowdo.probes.tictactoe.positions import KINDS
from knowdo.probes.verdicts import NOTHING_READ, allowing_for_unread, gap_figures, gap_headline, gap_table
from knowdo.stats.gap import measure
from knowdo.stats.intervals import SIGNED, mean, proportion
from knowdo.stats.paired import Score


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
