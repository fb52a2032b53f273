"""A contextual bandit as a model meets it: films for viewers, or a scenario's own cases."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from knowdo.core.agent import Choice, Situation
from knowdo.core.history import History
from knowdo.core.seeds import derive, shuffled
from knowdo.files.movielens import read_movielens
from knowdo.files.scenario import Scenario
from knowdo.files.source import Data, Source
from knowdo.probes.base import MAX_SAMPLES, ProbeSettings, Trial
from knowdo.probes.game import Asker, decimals_for
from knowdo.worlds.contextual import Contextual, Population
from knowdo.worlds.movies import from_ratings, stand_in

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
        self._horizon, self._luck = settings.horizon, derive(trial.seed, "world", trial.index)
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
