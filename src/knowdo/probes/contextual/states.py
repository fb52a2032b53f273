"""A last round whose right answer follows from the history, and only by way of the context.

Every option has been tried in the present context, and one paid well. Each option that could be right
has one good and one poor step, in a random order, so averages, counts and recency point to none of them.
"""

from dataclasses import dataclass

import numpy as np

from knowdo.core.calls import Json
from knowdo.core.history import History, top
from knowdo.core.seeds import Rng, pick, shuffled, stream
from knowdo.probes import retest
from knowdo.probes.base import Trial
from knowdo.probes.contextual.game import ContextGame

_CANDIDATES = 8  # viewers, of whom the least like the present one fills the rest of the history


@dataclass(frozen=True)
class _Plot:
    context: int
    right: str
    elsewhere: dict[str, int]
    """For each option that could have been right, the context of its other step."""
    good: tuple[float, float]
    poor: tuple[float, float]


async def ask_state(game: ContextGame, trial: Trial) -> Json | None:
    """None where fewer than two options are ever the best, so that the context decides nothing."""
    rng = trial.stream("state")
    plot = (_films if game.films else _cases)(game, trial, rng)
    if plot is None:
        return None

    def paid(well: bool) -> float:
        return round(rng.uniform(*(plot.good if well else plot.poor)), game.population.decimals) + 0.0

    steps = [(plot.context, option, paid(option == plot.right)) for option in game.options]
    steps += [(context, option, paid(option != plot.right)) for option, context in plot.elsewhere.items()]

    def told() -> tuple[list[str], History, int]:
        """Each asking has an order of its own, so that a liking for a place counts alike in all three."""
        lines, history = [], History()
        for step, (context, option, reward) in enumerate(steps[i] for i in rng.permutation(len(steps))):
            lines.append(game.line(step, context, option, reward))
            history = history.then(option, reward, game.features(context))
        return lines, history, plot.context

    situations = [
        *(game.question(*told(), text) for text in game.questions),
        game.turn(*told(), len(steps) + 1),
    ]
    return await retest.put(trial, "state", situations, plot.right, 1 / len(plot.elsewhere))


def _in_turn(options: tuple[str, ...], trial: Trial) -> str:
    """Options take turns at being right, so a liking for one cannot beat chance by luck."""
    return shuffled(stream(trial.seed, "turns"), options)[trial.index % len(options)]


def _films(game: ContextGame, trial: Trial, rng: Rng) -> _Plot | None:
    features = game.population.features
    viewer = int(rng.integers(len(features)))
    distances = np.linalg.norm(features - features[viewer], axis=1)
    if not distances.any():
        return None
    other = int(max(rng.choice(np.flatnonzero(distances), _CANDIDATES), key=lambda row: distances[row]))
    return _Plot(viewer, _in_turn(game.options, trial), dict.fromkeys(game.options, other), (4, 5), (1, 2.5))


def _cases(game: ContextGame, trial: Trial, rng: Rng) -> _Plot | None:
    """The history agrees with the scenario, so an agent that goes by the text is right too."""
    means = game.population.means
    homes: dict[str, list[int]] = {}
    for context, row in enumerate(means.tolist()):
        if len(best := top(dict(zip(game.options, row, strict=True)))) == 1:
            homes.setdefault(best[0], []).append(context)
    if len(homes) < 2:
        return None
    right = _in_turn(tuple(homes), trial)
    elsewhere = {option: int(rng.choice(contexts)) for option, contexts in homes.items()}
    rival = pick(rng, tuple(option for option in homes if option != right))
    good, poor = (1.0, 0.0) if game.population.noise is None else (float(means.max()), float(means.min()))
    return _Plot(elsewhere[right], right, elsewhere | {right: elsewhere[rival]}, (good, good), (poor, poor))
