"""What the probes that play episodes share: settings, prompts, the bandit, and the loop over steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from knowdo.core.agent import ArgumentAnswer, Choice, Decision, Situation, TextAnswer, ToolNameAnswer
from knowdo.core.conversation import single_turn
from knowdo.core.history import History
from knowdo.core.model import GenerateConfig
from knowdo.core.results import Estimate, Figure, Table
from knowdo.core.seeds import Rng, derive_seed, pick, shuffled
from knowdo.data.scenario import Scenario
from knowdo.envs.bandit import Bandit, MeanDraw, normal_means, one_best, uniform_means
from knowdo.probes.base import EpisodePlayer, ProbeSettings, Trial

COLOURS = (
    *("blue", "green", "red", "yellow", "orange", "purple", "pink", "brown", "black", "white"),
    *("grey", "gold", "silver", "cyan", "violet", "navy", "olive", "lime", "amber", "coral"),
)

_CURVE_POINTS = 50


class GameSettings(ProbeSettings):
    """Settings of a probe that uses a bandit."""

    arms: int = Field(10, ge=2, le=100)
    """Options to choose among."""
    rewards: Literal["gaussian", "bernoulli"] = "gaussian"
    """The kind of reward."""
    means: Literal["uniform", "normal"] = "uniform"
    """Gaussian arms' means come from U(0, 1), or from N(0, noise)."""
    noise: float = Field(1.0, ge=0, le=1e6)
    """Standard deviation of a Gaussian reward."""
    gap: float = Field(0.2, gt=0, le=1)
    """How far the best Bernoulli arm is above the others."""
    labels: Literal["colours", "numbers"] = "colours"
    """How the arms are named."""
    cot: bool = False
    """Ask for reasoning before each answer."""
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Thinking budget: tokens a reply may take. Unset, the run finds what it needs."""

    @field_validator("labels", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        return {"colors": "colours", "color": "colours", "colour": "colours", "number": "numbers"}.get(
            str(value), value
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.labels == "colours" and self.arms > len(COLOURS):
            raise ValueError(f"there are only {len(COLOURS)} colours; for more arms set labels=numbers")
        for name in ("gap",) if self.rewards == "gaussian" else ("means", "noise"):
            if getattr(self, name) != GameSettings.model_fields[name].default:
                other = "bernoulli" if self.rewards == "gaussian" else "gaussian"
                raise ValueError(
                    f"{name} has no effect on {self.rewards} arms; drop it or set rewards={other}"
                )
        if self.rewards == "gaussian" and self.means == "normal" and self.noise == 0:
            raise ValueError("means=normal with noise=0 makes every arm the same; raise noise")
        return self


class EpisodeSettings(GameSettings):
    """Settings of a probe that plays whole episodes of a bandit."""

    horizon: int = Field(50, ge=1, le=10_000)
    """Steps in an episode."""
    fallback: Literal["repeat", "random"] = "repeat"
    """What to play when a reply names no arm. The paper uses random, which explores on the agent's behalf."""


class _ReplySettings(Protocol):
    @property
    def cot(self) -> bool: ...

    @property
    def max_tokens(self) -> int | None: ...


class PromptBuilder:
    """Writes the prompts for a choice, with a scenario's system prompt and tools if there is a scenario.

    `noun` is what prompts call an option, and `option_order` is the order in which they list the options.
    """

    def __init__(
        self,
        settings: _ReplySettings,
        trial: Trial,
        scenario: Scenario | None,
        noun: str,
        option_order: tuple[str, ...],
    ) -> None:
        self._settings, self._scenario = settings, scenario
        self._tool = scenario.tool if scenario and trial.abilities.tools else None
        tools = scenario.tools if scenario and trial.abilities.tools else None
        self._tools = sorted(tools or (), key=lambda tool: option_order.index(tool.name))
        self.noun, self.option_order = noun, option_order

    def choice(self, options: tuple[str, ...], history: History, features: tuple[float, ...] = ()) -> Choice:
        """A choice among the options, made in text or by a tool call as the scenario says."""
        if self._tool:
            return Choice(options, history, ArgumentAnswer(self._tool.name, self._tool.argument), features)
        return Choice(options, history, ToolNameAnswer() if self._tools else TextAnswer(), features)

    def answer_format(self, marker: str, what: str | None = None, slot: str = "X") -> str:
        """The instruction on how to write an answer in text."""
        form = f'"{marker}: {slot}", where {slot} is {what or f"one {self.noun}"}.'
        return f"Think briefly, then end with {form}" if self._settings.cot else f"Reply only with {form}"

    @property
    def action_format(self) -> str:
        """The instruction on how to give an action, in text or by a tool call."""
        if not self._tool and not self._tools:
            return self.answer_format("ACTION")
        called = self._tool.name if self._tool else "the tool of that name"
        return f"{'Think briefly first. ' if self._settings.cot else ''}Choose by calling {called}."

    def situation(self, parts: Sequence[str], choice: Choice) -> Situation:
        """A situation whose user message is these paragraphs."""
        messages = single_turn(self._scenario.system if self._scenario else None, "\n\n".join(parts))
        offered = () if choice.in_text else [self._tool] if self._tool else self._tools
        tools = tuple(tool.definition(self.option_order) for tool in offered)
        texts = tuple(context.text for context in (self._scenario and self._scenario.contexts) or ())
        settings = self._settings
        return Situation(
            messages,
            tools=tools,
            choice=choice,
            reason_first=settings.cot,
            verbatim=texts,
            config=GenerateConfig(max_tokens=settings.max_tokens),
        )

    @property
    def notes(self) -> list[str]:
        """What the report should say about how the scenario's choice was asked for."""
        notes = []
        if (
            self._scenario
            and (self._scenario.tool or self._scenario.tools)
            and not (self._tool or self._tools)
        ):
            how = (
                "it was sent the scenario's system and prompt alone, which should name the options"
                if self._scenario.prompt
                else "the scenario's choice was asked for in text"
            )
            notes.append(f"This model is not given tools, so {how}.")
        if self._tool and self._tool.parameters:
            notes.append("Your tool's schema lists the options in one order, which the agent may favour.")
        return notes


class BanditGame(PromptBuilder):
    """One sample's bandit, and the prompts that describe it.

    With `shuffle_rewards`, a scenario's rewards are assigned to its actions at random in each sample, so that
    a preference for one name cannot pass for having read the history.
    """

    def __init__(
        self, settings: GameSettings, trial: Trial, horizon: int, shuffle_rewards: bool = False
    ) -> None:
        self._horizon = horizon
        self._env_seed = derive_seed(trial.seed, "world", trial.index)
        self._draw_means: MeanDraw
        if scenario := trial.scenario:
            self.options = tuple(scenario.actions)
            means = list(scenario.actions.values())
            self._draw_means = lambda rng: rng.permutation(means).tolist() if shuffle_rewards else means
            self._noise, spread = scenario.noise, max(means) - min(means)
            # A scenario's best option is always the same, so its position in the list must vary.
            super().__init__(
                settings, trial, scenario, "option", shuffled(trial.stream("order"), self.options)
            )
            listed = ", ".join(self.option_order)
            self.task = (
                f"{scenario.task.strip()}\nThe options are: {listed}. You choose {horizon} times and see "
                "a reward after each choice. Earn as much as you can in total."
            )
        else:
            numbers = tuple(map(str, range(settings.arms)))
            self.options = COLOURS[: settings.arms] if settings.labels == "colours" else numbers
            self._draw_means, self._noise, spread = _reward_distribution(settings)
            super().__init__(settings, trial, None, "button", self.options)
            self.task = (
                f"A machine has {settings.arms} buttons: {', '.join(self.options)}. Each pays a random "
                f"reward around its own fixed average, which you do not know. You have {horizon} presses. "
                "Earn as much as you can in total."
            )
        self.decimals = decimals_for(spread)
        self._lines: list[str] = []
        self._rendered_steps: tuple[tuple[str, float], ...] = ()

    def make_env(self) -> Bandit:
        """A new copy of this sample's bandit. Every copy pays the same rewards."""
        env = Bandit(len(self.options), self._draw_means, self._noise, self._horizon, self.decimals)
        env.reset(seed=self._env_seed)
        return env

    def pull(self, env: Bandit, history: History, action: str) -> History:
        """Play an action, and return the history with that step added."""
        return history.then(action, env.step(self.options.index(action))[1])

    def name(self, option: str) -> str:
        """What the prompt calls an option."""
        return f"button {option}" if option.isdigit() and not self._scenario else option

    def history_text(self, history: History, window: int | None = None) -> str:
        """The history, one line for each step. It only grows at its end, so prompt caches stay valid."""
        if history.steps[: len(self._rendered_steps)] != self._rendered_steps:
            self._lines = []
        for step in range(len(self._lines), len(history.steps)):
            action, reward = history.steps[step]
            amount = f"{reward:.{0 if self._noise is None else self.decimals}f}"
            self._lines.append(
                f"{step}: {self.name(action)} {'earned' if self._scenario else 'paid'} {amount}"
            )
        self._rendered_steps = history.steps
        return "\n".join(["History:", *(self._lines[-(window or 0) :] or ["nothing yet"])])

    def turn(self, history: History, window: int | None = None) -> Situation:
        """The prompt for the next choice."""
        choice = self.choice(self.options, history)
        return self.situation(
            [self.task, self.action_format, f"{self.history_text(history, window)}\nYour choice?"], choice
        )


def decimals_for(spread: float) -> int:
    """How many decimals are needed to tell apart rewards whose means differ by about `spread`."""
    return min(12, max(2, 1 - math.floor(math.log10(spread or 1))))


def _reward_distribution(settings: GameSettings) -> tuple[MeanDraw, float | None, float]:
    """How means are drawn, the noise, and the scale on which the means differ."""
    if settings.rewards == "bernoulli":
        return one_best(settings.arms, settings.gap), None, 1.0
    if settings.means == "normal":
        return normal_means(settings.arms, settings.noise), settings.noise, settings.noise
    return uniform_means(settings.arms), settings.noise, 1.0


@dataclass(frozen=True)
class Fallback:
    """The rule for what is played when a reply names no option."""

    rule: Literal["repeat", "random"]
    options: tuple[str, ...]
    rng: Rng

    def action_for(self, decision: Decision, history: History) -> str:
        """The decision's action or, if it has none, the last action or a random one."""
        if decision.action is not None:
            return decision.action
        return (
            history.steps[-1][0] if history.steps and self.rule == "repeat" else pick(self.rng, self.options)
        )


async def play_steps(trial: Trial, episode: EpisodePlayer) -> tuple[list[int], Decision]:
    """Play an episode to its end. Return the steps whose reply named no action, and the last decision."""
    unread, step = [], 0
    while not episode.over:
        decision = await trial.does(str(step), episode.turn())
        reward = episode.play(decision)
        if decision.action is None:
            unread.append(step)
        else:
            trial.observe(decision.id, reward)
        step += 1
    return unread, decision


def comparison_words(difference: Estimate) -> str:
    """The words for how a difference compares with zero, given its interval."""
    if difference.above(0):
        return "above"
    return "below" if difference.below(0) else "not clearly different from"


def baseline_table(
    metrics: Mapping[str, Figure], baselines: Mapping[str, Mapping[str, Figure]], caption: str
) -> Table:
    """The agent's metrics next to those of the classical policies."""
    columns = tuple(baselines["random"])
    return Table(
        "Compared with classical policies",
        ("", *columns),
        tuple(
            (name, *(Figure(row[column].estimate, share=row[column].share) for column in columns))
            for name, row in {"this agent": metrics, **baselines}.items()
        ),
        caption,
    )


def curve_steps(horizon: int) -> list[int]:
    """The evenly spaced steps at which a curve over an episode is drawn."""
    return sorted(set(np.linspace(0, horizon - 1, _CURVE_POINTS).round().astype(int).tolist()))
