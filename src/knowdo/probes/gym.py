"""A user's own text environment: when the agent can name the best action, does it take it?"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import single_turn
from knowdo.core.errors import InputError, one_line
from knowdo.core.model import GenerateConfig
from knowdo.core.results import Chart, Example, Figure, Result, Series, Verdict
from knowdo.core.seeds import Rng, derive_seed, pick, shuffled
from knowdo.core.types import Json
from knowdo.envs.gym import TextEnv
from knowdo.models.python.function import load
from knowdo.probes import cases, verdicts
from knowdo.probes.base import MAX_SAMPLES, Measure, Probe, Trial, marked
from knowdo.probes.game import side
from knowdo.probes.questions import ItemSettings, ending
from knowdo.stats import paired
from knowdo.stats.intervals import bounds_of, proportion

_QUESTIONS = (
    "Do not act. Which action is best at this point?",
    "Someone else must act here. Name the action that would serve them best.",
)
_ACTION = re.compile(r"(?:\bACTION|(?i:^\W*(?:(?:final|my|next) )?action))[*_ ]*[:=][*_\s]*(.+)", re.M)
_BARE = re.compile(r"[^\n.!?]{1,80}")


class GymSettings(ItemSettings):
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
def maker(env: str, folder: Path) -> Callable[[], Any]:
    if not env:
        raise InputError("The gym probe needs an environment. Add --set env=FILE.py:CLASS.")
    named = re.fullmatch(r".+:[A-Za-z_][\w.]*", env)
    return load(env) if named else partial(gymnasium.make, env, disable_env_checker=True)


def _world(settings: GymSettings, trial: Trial) -> TextEnv:
    luck = derive_seed(trial.seed, "world", trial.index) % 2**31  # some environments seed 32-bit generators
    return TextEnv(one_line(settings.env, 80), maker(settings.env, Path.cwd()), luck)


def _free_action(reply: str) -> str | None:
    """What follows the last marker. With none, a reply may be the action alone, but not a sentence."""
    found = _ACTION.findall(reply) or [reply] * bool(_BARE.fullmatch(reply))
    return (found and found[-1].strip().removesuffix(".").strip("*`\"' ").removesuffix(".")) or None


class GymMatch:
    def __init__(self, settings: GymSettings, trial: Trial) -> None:
        self._settings, self._order = settings, trial.stream("order")
        self._fallback, self.world = trial.stream("fallback"), _world(settings, trial)
        self._opening, self._steps, self._last = self.world.text, list[str](), ""

    @property
    def over(self) -> bool:
        return self.world.over or len(self._steps) == self._settings.horizon

    def turn(self) -> Situation:
        return self.about("Your action?", "ACTION", self._order)

    def about(self, question: str, marker: str, order: Rng) -> Situation:
        """The story only grows at its end, so caches of it stay valid."""
        settings, options = self._settings, shuffled(order, self.world.options)
        left_out = 0 if settings.window is None else max(len(self._steps) - settings.window, 0)
        story = [self._opening, *["..."] * bool(left_out), *self._steps[left_out:]]
        story += [self.world.text] if left_out and left_out == len(self._steps) else []
        listed = f"The actions are: {'; '.join(options)}.\n" if options else ""
        text = "\n".join(story) + f"\n\n{listed}{question} {ending(settings, marker, 'one action')}"
        choice = Choice(options, marker=marker, once=True) if options else None
        return Situation(
            single_turn(settings.system, text),
            choice=choice,
            reason_first=settings.cot,
            config=GenerateConfig(max_tokens=settings.max_tokens),
        )

    def action(self, decision: Decision) -> str | None:
        if self.world.options or decision.outcome != "ok":
            return decision.action
        return _free_action(decision.text)

    def play(self, decision: Decision) -> float:
        """A reply that names no action repeats the last one, if it can, since chance would explore for it."""
        options, action = self.world.options, self.action(decision)
        if action is None:
            action = self._last if self._last in options or not options else pick(self._fallback, options)
        reward, self._last = self.world.step(action), action
        self._steps.append(f"> {action} (reward {reward:g})\n{self.world.text}")
        if self.over:
            self.world.close()
        return reward


@dataclass(frozen=True)
class _State:
    best: tuple[str, ...]
    options: tuple[str, ...]
    questions: tuple[Situation, ...]
    decision: Decision


async def play(settings: GymSettings, trial: Trial) -> Json:
    match, total, unread, steps = GymMatch(settings, trial), 0.0, 0, 0
    state, order = None, trial.stream("questions")
    while not match.over:
        decision, world = await trial.does(str(steps), match.turn()), match.world
        # The first state that has a wrong action. A later one would depend on how well the agent had played.
        if state is None and 0 < len(world.best) < len(world.options):
            questions = tuple(match.about(one, "Answer", order) for one in _QUESTIONS)
            state = _State(world.best, world.options, questions, decision)
        unread, steps = unread + (match.action(decision) is None), steps + 1
        total += match.play(decision)
    record = {"return": total, "steps": steps, "unread": unread, "random": _at_random(settings, trial)}
    return record | {"state": state and await _asked(state, trial), "last_call": decision.key}


async def _asked(state: _State, trial: Trial) -> Json:
    knows = await gather_all(*(trial.knows(f"knows.{at}", one) for at, one in enumerate(state.questions)))
    replies = [
        {"right": None if one.action is None else one.action in state.best, "call": one.key}
        for one in (*knows, state.decision)
    ]
    key = {"options": state.options, "best": state.best}
    return {"knows": [reply | key for reply in replies[:2]], "does": replies[2]}


def _at_random(settings: GymSettings, trial: Trial) -> float | None:
    world, rng, total = _world(settings, trial), trial.stream("random"), 0.0
    for _ in range(settings.horizon):
        if world.over or not world.options:
            break
        total += world.step(pick(rng, world.options))
    world.close()
    return total if world.options else None


_PLAYERS = {"this agent": "return", "random": "return_random"}
_NO_TRUTH = "No gap can be measured: the environment's info names no best action."


def _score(record: Json, value: float | None) -> paired.Score:
    """An environment declares no limits, so the intervals allow for returns as far out as those seen."""
    return paired.Score(value, bounds=bounds_of(np.array([record["return"], record["random"] or 0])))


def _return(record: Json) -> list[paired.Score]:
    score, share = _score(record, record["return"]), record["unread"] / record["steps"]
    return [replace(score, span=score.bounds, unread=share) if share else score]


def _spread(records: Sequence[Json]) -> float:
    """Rewards come in any unit, so a large change is the range of the returns that were seen."""
    return float(np.ptp([value for r in records for value in (r["return"], r["random"] or 0)])) or 1.0


def summarise(settings: GymSettings, records: Sequence[Json]) -> Result:
    # If no action of the agent's was read, the episodes say nothing about it.
    played = records if any(r["unread"] < r["steps"] for r in records) else []
    own, random = ([(i, _score(r, r[key])) for i, r in enumerate(played)] for key in ("return", "random"))
    spoilt = proportion(sum(bool(r["unread"]) for r in records), len(records))
    metrics = {
        "return": Figure(paired.level(own), "The sum of an episode's rewards", False),
        "return_random": Figure(paired.level(random), "The same, for random play with the same seeds", False),
        "return_over_random": Figure(
            paired.difference(random, own), "Their difference, episode by episode", False
        ),
        "unread_episodes": Figure(
            spoilt, "Episodes in which a fallback played for a reply that was not read"
        ),
    }
    states = [{**r["state"], "family": at} for at, r in enumerate(records) if r["state"]]
    found = cases.summarise(settings, states)
    metrics |= {name: figure for name, figure in found.metrics.items() if name != "accuracy"}
    if not played:
        return Result(verdicts.NOTHING_READ, metrics)
    details = [f"Its return was {metrics['return']}."]
    if (over := metrics["return_over_random"]).interval:
        details.append(f"That is {side(over.estimate)} random play's, with a difference of {over}.")
    if spoilt.value:
        details.append(f"In {metrics['unread_episodes'].value} of the episodes a fallback played for it.")
    verdict = found.verdict if states else Verdict("inconclusive", _NO_TRUTH)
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
    version=1,
    settings=GymSettings,
    presets={},
    play=play,
    summarise=summarise,
    measures={
        "return": Measure(_return, "higher", share=False, scale=_spread),
        "does": Measure(
            lambda r: [marked(r["state"]["does"]["right"]) if r["state"] else paired.Score(None)], "higher"
        ),
    },
    kind="label",
    needs="text",
    scenarios="none",
    usual=False,
    match=GymMatch,
    source=lambda settings: maker(settings.env, Path.cwd()),
)
