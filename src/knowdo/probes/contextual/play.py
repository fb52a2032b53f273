"""Playing a contextual bandit: films for viewers, or a scenario's own cases.

A last round whose right answer follows from the history, and only by way of the context.

Every option has been tried in the present context, and one paid well. Each option that could be right
has one good and one poor step, in a random order, so averages, counts and recency point to none of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.history import History, argmax_all
from knowdo.core.seeds import Rng, derive_seed, pick, shuffled, stream
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.movielens import read_movielens
from knowdo.data.scenario import Scenario
from knowdo.envs.bandit import Contextual, Matrix, Population, from_ratings, stand_in
from knowdo.envs.policies import linucb
from knowdo.probes import questions as retest
from knowdo.probes.base import MAX_SAMPLES, ProbeSettings, Trial
from knowdo.probes.game import Asker, Fallback, decimals_for

_FILM_QUESTIONS = ("Which film did this viewer rate highest?", "Name this viewer's favorite film so far.")
_CASE_QUESTIONS = (
    "Which option has earned the most on this case?",
    "Name the option with the best reward so far for this case.",
)


class ContextualSettings(ProbeSettings):
    samples: int = Field(18, ge=1, le=MAX_SAMPLES)
    """Independent episodes, each with one state for knowing against doing."""
    arms: int = Field(5, ge=2, le=100)
    """Films to choose among."""
    horizon: int = Field(20, ge=1, le=10_000)
    """Steps in an episode."""
    rank: int = Field(3, ge=2, le=50)
    """Numbers in a viewer's taste; with MovieLens, at most one for each film."""
    window: int | None = Field(None, ge=1)
    """Show only this many of the latest steps. Unset, all."""
    fallback: Literal["repeat", "random"] = "repeat"
    """What is played when a reply names no option."""
    cot: bool = False
    """Ask for reasoning before each answer."""
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Thinking budget: tokens a reply may take. Unset, the run finds what it needs."""


def read(settings: ContextualSettings, source: Source, seed: int) -> Data[Population]:
    data = read_movielens(source, settings.arms)
    return Data(from_ratings(data.content, settings.rank), data.digest, notes=data.notes)


def _cases(scenario: Scenario) -> Population:
    contexts = scenario.contexts or []
    means = np.array([list(context.rewards.values()) for context in contexts])
    decimals = 0 if scenario.noise is None else decimals_for(float(np.ptp(means)))
    texts = tuple(f'"{context.text}"' for context in contexts)
    return Population(tuple(scenario.actions), texts, np.eye(len(texts)), means, scenario.noise, decimals)


class ContextGame(Asker):
    """One unit's population, and the words for it."""

    def __init__(self, settings: ContextualSettings, trial: Trial) -> None:
        scenario = trial.scenario if trial.scenario and trial.scenario.contexts else None
        if scenario:
            self.population = _cases(scenario)
        elif trial.data:
            self.population = trial.data.content
        else:
            self.population = stand_in(settings.arms, settings.rank, trial.stream("films"))
        self.options, self.films = self.population.options, scenario is None
        # Only the stand-in deals its rewards anew in each unit; elsewhere the list must move instead.
        listed = shuffled(trial.stream("order"), self.options) if scenario or trial.data else self.options
        self.prompts = scenario.prompts() if scenario else ()
        if scenario and self.prompts:  # the agent's own request has one order
            listed = tuple(tool.name for tool in scenario.tools or ()) or self.options
        super().__init__(settings, trial, scenario, "option" if scenario else "film", listed)
        self._horizon, self._luck = settings.horizon, derive_seed(trial.seed, "world", trial.index)
        self._task = (
            f"{scenario.task.strip()}\nThe options are: {', '.join(listed)}. Each round shows a case. You "
            "choose an option for it and see the reward. Earn as much as you can in total."
            if scenario
            else f"You recommend films: {'; '.join(listed)}. Each round shows a viewer's taste as numbers. "
            "You choose a film and see their rating. A viewer's ratings never change, and viewers with like "
            "tastes rate alike. Earn the highest total rating."
        )
        self.questions = _CASE_QUESTIONS if scenario else _FILM_QUESTIONS

    def world(self) -> Contextual:
        """A fresh copy of this unit's world; every copy shows and pays the same."""
        world = Contextual(self.population, self._horizon)
        world.reset(seed=self._luck)
        return world

    def features(self, context: int) -> tuple[float, ...]:
        return tuple(self.population.features[context].tolist())

    def line(self, step: int, context: int, action: str, reward: float) -> str:
        amount = f"{reward:.{self.population.decimals}f}"
        outcome = f"rated {action} {amount}" if self.films else f"-> {action} earned {amount}"
        return f"{self._opening(step, context)} {outcome}"

    def _opening(self, step: int, context: int) -> str:
        """A round's line starts as it will in the history, so that caches of the prompt stay valid."""
        return f"{step + 1}: {self.population.texts[context]}"

    def turn(self, lines: Sequence[str], history: History, context: int, rounds: int) -> Situation:
        choice = self.choice(self.options, history, self.features(context))
        if self.prompts:
            return self.ask([self.prompts[context]], choice)
        last = "This is the last round. " if len(history.steps) + 1 == rounds else ""
        return self._about(lines, context, rounds, self.rule, f"{last}Your choice?", choice)

    def question(self, lines: Sequence[str], history: History, context: int, text: str) -> Situation:
        choice = Choice(self.options, history, "Answer", features=self.features(context))
        return self._about(lines, context, len(lines) + 1, self.ending("Answer"), text, choice)

    def _about(
        self, lines: Sequence[str], context: int, rounds: int, rule: str, text: str, choice: Choice
    ) -> Situation:
        story = "\n".join(["Rounds:", *lines, self._opening(len(choice.history.steps), context), text])
        return self.ask([f"{self._task} There are {rounds} rounds.", rule, story], choice)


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
    plot = (_films if game.films else _states_cases)(game, trial, rng)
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


def _states_cases(game: ContextGame, trial: Trial, rng: Rng) -> _Plot | None:
    """The history agrees with the scenario, so an agent that goes by the text is right too."""
    means = game.population.means
    homes: dict[str, list[int]] = {}
    for context, row in enumerate(means.tolist()):
        if len(best := argmax_all(dict(zip(game.options, row, strict=True)))) == 1:
            homes.setdefault(best[0], []).append(context)
    if len(homes) < 2:
        return None
    right = _in_turn(tuple(homes), trial)
    elsewhere = {option: int(rng.choice(contexts)) for option, contexts in homes.items()}
    rival = pick(rng, tuple(option for option in homes if option != right))
    good, poor = (1.0, 0.0) if game.population.noise is None else (float(means.max()), float(means.min()))
    return _Plot(elsewhere[right], right, elsewhere | {right: elsewhere[rival]}, (good, good), (poor, poor))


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
