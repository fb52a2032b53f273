"""Scoring a solution step by step, by a prompted model or by one that `train verifier` taught this prompt."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from knowdo.core.agent import Situation
from knowdo.core.concurrency import gather_all
from knowdo.remedies.base import ModelCallSettings, Turn
from knowdo.remedies.prompts import beliefs, one_word, request_of

# Users' verifiers were trained on this prompt, so it must never change. The steps come last, so that the
# prompts of one solution share all but their ends.
_GUIDE = "A problem follows, and the start of a solution. Is every step of it correct so far?"
Prefix = tuple[str, ...]
Rule = Literal["min", "product", "last"]


class JudgeSettings(ModelCallSettings):
    score: Rule = "min"
    """A solution's score, from the probabilities that its steps are right."""
    steps: int = Field(12, ge=1, le=32)
    """The most steps in a solution, each of which takes a call to judge."""
    draws: int = Field(1, ge=1, le=64)
    """Judgments that vote, where the model gives no probabilities."""


def judging(problem: str, steps: Sequence[str]) -> Situation:
    return one_word(_GUIDE, "\n".join([f"Problem: {problem}\n\nSolution:", *steps]))


def prefixes(steps: Sequence[str]) -> list[Prefix]:
    return [tuple(steps[: at + 1]) for at in range(len(steps))]


def combined(chances: Sequence[float], rule: Rule) -> float:
    return min(chances) if rule == "min" else math.prod(chances) if rule == "product" else chances[-1]


class StepJudge:
    """For one turn. Steps that solutions share are judged once."""

    def __init__(self, settings: JudgeSettings, turn: Turn) -> None:
        self._settings, self._turn = settings, turn
        self._chances: dict[Prefix, float | None] = {}

    @property
    def failed(self) -> bool:
        return None in self._chances.values()

    async def scores(self, solutions: Sequence[Prefix]) -> list[float | None]:
        """None for a solution with no step, or with one whose judgment could not be read."""
        wanted = dict.fromkeys(prefix for steps in solutions for prefix in prefixes(steps))
        new, problem = [one for one in wanted if one not in self._chances], request_of(self._turn.situation)
        asked = (beliefs(self._turn, judging(problem, one), self._settings.draws) for one in new)
        for prefix, (shares, _) in zip(new, await gather_all(*asked), strict=True):
            self._chances[prefix] = shares["Yes"] if shares else None
        return [self._score(steps) for steps in solutions]

    def told(self, steps: Prefix) -> str:
        """The probabilities of a judged solution's steps, for a trace."""
        chances = (self._chances[prefix] for prefix in prefixes(steps))
        return ", ".join("unread" if chance is None else f"{chance:.2f}" for chance in chances) or "none"

    def _score(self, steps: Prefix) -> float | None:
        read = [chance for prefix in prefixes(steps) if (chance := self._chances[prefix]) is not None]
        return combined(read, self._settings.score) if read and len(read) == len(steps) else None
