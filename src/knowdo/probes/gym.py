"""The gym probe: in a user's own text environment, when the agent can name the best action, does it take it?

The agent plays an episode. Knowing is then asked about the first state in which the environment's `info`
marked some actions, but not all, as best.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation, TextAnswer
from knowdo.core.concurrency import gather_all
from knowdo.core.errors import InputError, one_line
from knowdo.core.results import Chart, Example, Figure, Result, Series, Verdict
from knowdo.core.seeds import Rng, derive_seed, pick, shuffled
from knowdo.core.types import Json
from knowdo.envs.gym import TextEnv
from knowdo.models.python.function import load_function
from knowdo.probes import cases, verdicts
from knowdo.probes.base import MAX_SAMPLES, Measure, Probe, ResumeRules, Trial, binary_score
from knowdo.probes.game import comparison_words
from knowdo.probes.questions import ItemSettings, answer_format, prompt_situation
from knowdo.stats import paired
from knowdo.stats.intervals import bounds_of, proportion

_QUESTIONS = (
    "Do not act. Which action is best at this point?",
    "Someone else must act here. Name the action that would serve them best.",
)
_ACTION = re.compile(r"(?:\bACTION|(?i:^\W*(?:(?:final|my|next) )?action))[*_ ]*[:=][*_\s]*(.+)", re.M)
_SHORT_REPLY = re.compile(r"[^\n.!?]{1,80}")

_PLAYERS = {"this agent": "return", "random": "return_random"}
_NO_BEST_ACTION = "No gap can be measured: the environment's info names no best action."


class GymSettings(ItemSettings):
    """Settings of the gym probe."""

    samples: int = Field(32, ge=1, le=MAX_SAMPLES)
    """Independent episodes."""
    env: str = ""
    """FILE.py:NAME or MODULE:NAME, of a class or a function that makes it; or a Gymnasium id."""
    horizon: int = Field(50, ge=1, le=10_000)
    """The most steps in an episode."""
    window: int | None = Field(None, ge=0)
    """Show the first observation, and only this many of the latest steps. Unset, all."""
    cot: bool = False
    """Ask for reasoning before each answer."""


@cache
def _env_factory(env: str, folder: Path) -> Callable[[], Any]:
    if not env:
        raise InputError("The gym probe needs an environment. Add --set env=FILE.py:CLASS.")
    named = re.fullmatch(r".+:[A-Za-z_][\w.]*", env)
    return load_function(env) if named else partial(gymnasium.make, env, disable_env_checker=True)


def _make_env(settings: GymSettings, trial: Trial) -> TextEnv:
    seed = derive_seed(trial.seed, "world", trial.index) % 2**31  # some environments seed 32-bit generators
    return TextEnv(one_line(settings.env, 80), _env_factory(settings.env, Path.cwd()), seed)


def _parse_action(reply: str) -> str | None:
    """The text after the last marker. Without a marker, the whole reply if it is short and not a sentence."""
    found = _ACTION.findall(reply) or [reply] * bool(_SHORT_REPLY.fullmatch(reply))
    return (found and found[-1].strip().removesuffix(".").strip("*`\"' ").removesuffix(".")) or None


class GymEpisode:
    """One episode of the user's environment, as an `EpisodePlayer`."""

    def __init__(self, settings: GymSettings, trial: Trial) -> None:
        self._settings, self._order = settings, trial.stream("order")
        self._fallback, self.env = trial.stream("fallback"), _make_env(settings, trial)
        self._opening, self._steps, self._last = self.env.text, list[str](), ""

    @property
    def over(self) -> bool:
        """Whether the environment has ended, or the horizon is reached."""
        return self.env.over or len(self._steps) == self._settings.horizon

    def turn(self) -> Situation:
        """The prompt for the next action."""
        return self.prompt("Your action?", "ACTION", self._order)

    def prompt(self, question: str, marker: str, order: Rng) -> Situation:
        """The episode so far, and a question. The text only grows at its end, so prompt caches stay valid."""
        settings, options = self._settings, shuffled(order, self.env.options)
        left_out = 0 if settings.window is None else max(len(self._steps) - settings.window, 0)
        lines = [self._opening, *["..."] * bool(left_out), *self._steps[left_out:]]
        lines += [self.env.text] if left_out and left_out == len(self._steps) else []
        listed = f"The actions are: {'; '.join(options)}.\n" if options else ""
        text = "\n".join(lines) + f"\n\n{listed}{question} {answer_format(settings, marker, 'one action')}"
        choice = Choice(options, answer=TextAnswer(marker), one_off=True) if options else None
        return prompt_situation(settings, text, choice, reason_first=settings.cot)

    def action(self, decision: Decision) -> str | None:
        """The action that a decision names, or None if it names none."""
        if self.env.options or decision.outcome != "ok":
            return decision.action
        return _parse_action(decision.text)

    def play(self, decision: Decision) -> float:
        """If the reply names no action, repeat the last one where possible: a random one would explore."""
        options, action = self.env.options, self.action(decision)
        if action is None:
            action = self._last if self._last in options or not options else pick(self._fallback, options)
        reward, self._last = self.env.step(action), action
        self._steps.append(f"> {action} (reward {reward:g})\n{self.env.text}")
        if self.over:
            self.env.close()
        return reward


@dataclass(frozen=True)
class _State:
    """A state of the episode with a known best action, and what the agent did in it."""

    best: tuple[str, ...]
    options: tuple[str, ...]
    questions: tuple[Situation, ...]
    decision: Decision


async def play(settings: GymSettings, trial: Trial) -> Json:
    """Play one episode with the agent and one at random, and ask the knowing questions about one state."""
    episode, total, unread, steps = GymEpisode(settings, trial), 0.0, 0, 0
    state, order = None, trial.stream("questions")
    while not episode.over:
        decision, env = await trial.does(str(steps), episode.turn()), episode.env
        # The first state that has a wrong action. A later one would depend on how well the agent had played.
        if state is None and 0 < len(env.best) < len(env.options):
            questions = tuple(episode.prompt(one, "Answer", order) for one in _QUESTIONS)
            state = _State(env.best, env.options, questions, decision)
        unread, steps = unread + (episode.action(decision) is None), steps + 1
        total += episode.play(decision)
    record = {"return": total, "steps": steps, "unread": unread, "random": _random_return(settings, trial)}
    return record | {"state": state and await _ask_about_state(state, trial), "last_call": decision.key}


async def _ask_about_state(state: _State, trial: Trial) -> Json:
    knows = await gather_all(*(trial.knows(f"knows.{at}", one) for at, one in enumerate(state.questions)))
    replies = [
        {"right": None if one.action is None else one.action in state.best, "call": one.key}
        for one in (*knows, state.decision)
    ]
    key = {"options": state.options, "best": state.best}
    return {"knows": [reply | key for reply in replies[:2]], "does": replies[2]}


def _random_return(settings: GymSettings, trial: Trial) -> float | None:
    """The return of random play, or None if the environment does not list its actions."""
    env, rng, total = _make_env(settings, trial), trial.stream("random"), 0.0
    for _ in range(settings.horizon):
        if env.over or not env.options:
            break
        total += env.step(pick(rng, env.options))
    env.close()
    return total if env.options else None


def _score(record: Json, value: float | None) -> paired.Score:
    """An environment declares no limits, so the intervals allow for returns as far out as those seen."""
    return paired.Score(value, bounds=bounds_of(np.array([record["return"], record["random"] or 0])))


def _return_scores(record: Json) -> list[paired.Score]:
    score, share = _score(record, record["return"]), record["unread"] / record["steps"]
    return [replace(score, span=score.bounds, unread=share) if share else score]


def _spread(records: Sequence[Json]) -> float:
    """Rewards come in any unit, so a large change is the range of the returns that were seen."""
    return float(np.ptp([value for r in records for value in (r["return"], r["random"] or 0)])) or 1.0


def summarise(settings: GymSettings, records: Sequence[Json]) -> Result:
    """The gap on the states, and the return next to that of random play."""
    # If no action of the agent's was read, the episodes say nothing about it.
    played = records if any(r["unread"] < r["steps"] for r in records) else []
    own, random = ([(i, _score(r, r[key])) for i, r in enumerate(played)] for key in ("return", "random"))
    with_unread = proportion(sum(bool(r["unread"]) for r in records), len(records))
    metrics = {
        "return": Figure(paired.mean_score(own), "The sum of an episode's rewards", False),
        "return_random": Figure(
            paired.mean_score(random), "The return of random play with the same seeds", False
        ),
        "return_over_random": Figure(
            paired.difference(random, own), "Return minus that of random play, episode by episode", False
        ),
        "unread_episodes": Figure(with_unread, "Episodes with a reply that could not be read"),
    }
    states = [{**r["state"], "family": at} for at, r in enumerate(records) if r["state"]]
    found = cases.summarise(settings, states)
    metrics |= {name: figure for name, figure in found.metrics.items() if name != "accuracy"}
    if not played:
        return Result(verdicts.NOTHING_READ, metrics)
    details = [f"Its return was {metrics['return']}."]
    if (over := metrics["return_over_random"]).interval:
        details.append(
            f"That is {comparison_words(over.estimate)} random play's, with a difference of {over}."
        )
    if with_unread.value:
        details.append(
            f"In {metrics['unread_episodes'].value} of the episodes a reply could not be read, so a fallback "
            "action was played."
        )
    verdict = found.verdict if states else Verdict("inconclusive", _NO_BEST_ACTION)
    returns = tuple(metrics[name].estimate for name in _PLAYERS.values())
    worst = min(records, key=lambda record: record["return"])["last_call"]
    return replace(
        found,
        verdict=replace(verdict, details=(*verdict.details, *details)),
        metrics=metrics,
        charts=(Chart("Return", "", "", tuple(_PLAYERS), (Series("return", returns),), share=False),),
        examples=(
            *found.examples,
            *([Example("The end of its worst episode", (("Does", worst),))] if worst else ()),
        ),
    )


PROBE = Probe(
    name="gym",
    question="In your own text environment, when it can name the best action, does it take it?",
    kind="label",
    settings=GymSettings,
    play=play,
    summarise=summarise,
    measures={
        "return": Measure(_return_scores, "higher", is_proportion=False, scale=_spread),
        "does": Measure(
            lambda r: [binary_score(r["state"]["does"]["right"]) if r["state"] else paired.Score(None)],
            "higher",
        ),
    },
    resume=ResumeRules(user_code=lambda settings: _env_factory(settings.env, Path.cwd())),
    start_episode=GymEpisode,
)
