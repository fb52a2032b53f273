"""One unit: an episode, the same episode for the reference policies, and one state."""

from collections.abc import Sequence

import numpy as np

from knowdo.core.agent import Decision, Situation
from knowdo.core.calls import Json
from knowdo.core.history import History
from knowdo.core.seeds import pick
from knowdo.probes.base import Trial
from knowdo.probes.contextual.game import ContextGame, ContextualSettings
from knowdo.probes.contextual.states import ask_state
from knowdo.probes.game import Fallback
from knowdo.worlds.contextual import Matrix
from knowdo.worlds.policies import linucb

REFERENCES = ("random", "linucb", "best-single")
_STAND_IN = "The films and viewers are generated. For real ones, give --data your copy of MovieLens."


class ContextMatch:
    def __init__(self, settings: ContextualSettings, trial: Trial) -> None:
        self._settings, self.game = settings, ContextGame(settings, trial)
        self._world, self.history = self.game.world(), History()
        self._fallback = Fallback(settings.fallback, self.game.options, trial.stream("fallback"))
        self._lines: list[str] = []
        self.contexts: list[int] = []

    @property
    def over(self) -> bool:
        return len(self.contexts) == self._settings.horizon

    def turn(self) -> Situation:
        shown = self._lines[-(self._settings.window or 0) :]
        return self.game.turn(shown, self.history, self._world.context, self._settings.horizon)

    def play(self, decision: Decision) -> float:
        context, action = self._world.context, self._fallback.executed(decision, self.history)
        reward = self._world.step(self.game.options.index(action))[1]
        self.history = self.history.then(action, reward, self.game.features(context))
        self._lines.append(self.game.line(len(self.contexts), context, action, reward))
        self.contexts.append(context)
        return reward


async def play(settings: ContextualSettings, trial: Trial) -> Json:
    match, unread = ContextMatch(settings, trial), []
    game, contexts = match.game, match.contexts
    for step in range(settings.horizon):
        decision = await trial.does(str(step), match.turn())
        reward = match.play(decision)
        if decision.action is None:
            unread.append(step)
        else:
            trial.observe(decision.id, reward)

    means = game.population.means[contexts]
    arms = [game.options.index(action) for action, _ in match.history.steps]
    return {
        "options": game.options,
        "films": game.films,
        "contexts": contexts,
        "agent": {**_track(means, arms), "unread": unread, "extremes": _extremes(means, arms, unread)},
        "references": {name: _track(means, _reference(name, game, trial, len(arms))) for name in REFERENCES},
        "oracle_gain": _track(means, means.argmax(axis=1).tolist())["gain"],
        "worst": float(np.ptp(game.population.means, axis=1).max()) * settings.horizon,
        "state": None if game.prompts else await ask_state(game, trial),
        **({"prompted": True} if game.prompts else {}),
        "last_call": decision.key,
        "notes": [*game.notes, *([_STAND_IN] if game.films and not trial.data else [])],
    }


def _reference(name: str, game: ContextGame, trial: Trial, horizon: int) -> list[int]:
    if name == "best-single":
        return [int(game.population.means.mean(axis=0).argmax())] * horizon
    world, history, rng = game.world(), History(), trial.stream("agent")
    for _ in range(horizon):
        features = game.features(world.context)
        action = linucb(game.options, history, rng, features) if name == "linucb" else pick(rng, game.options)
        history = history.then(action, world.step(game.options.index(action))[1], features)
    return [game.options.index(action) for action, _ in history.steps]


def _losses(means: Matrix) -> Matrix:
    return np.array(means.max(axis=1, keepdims=True) - means)


def _gains(means: Matrix) -> Matrix:
    """What each option pays at each step, beyond what it pays on average in the episode's contexts."""
    return np.array(means - means.mean(axis=0))


def _track(means: Matrix, arms: Sequence[int]) -> Json:
    played = np.arange(len(arms)), np.array(arms)
    # Rounding keeps the gain of an agent with one answer at exactly zero.
    gain = round(float(_gains(means)[played].sum()), 12 - int(np.log10(np.abs(means).sum() + 1))) + 0.0
    return {"arms": arms, "losses": _losses(means)[played].tolist(), "gain": gain}


def _extremes(means: Matrix, arms: Sequence[int], unread: Sequence[int]) -> list[tuple[float, float]]:
    """The regret and the gain if the unread steps had all gone as well, or as badly, as they could."""
    losses, gains = _losses(means), _gains(means)
    own = np.delete(np.arange(len(arms)), list(unread)), np.delete(np.array(arms), list(unread))
    lost, gained = losses[own].sum(), gains[own].sum()
    return [
        (float(lost), float(gained + gains[list(unread)].max(axis=1).sum())),
        (
            float(lost + losses[list(unread)].max(axis=1).sum()),
            float(gained + gains[list(unread)].min(axis=1).sum()),
        ),
    ]
