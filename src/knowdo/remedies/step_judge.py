"""Scores a solution step by step, as a process reward model does. Several remedies use it.

The judge is either a prompted model or one that `train verifier` trained on the same prompt.
"""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from knowdo.core.agent import Situation
from knowdo.core.concurrency import gather_all
from knowdo.remedies.base import ModelCallSettings, Turn
from knowdo.remedies.prompts import one_word_situation, option_probabilities, request_text

# Users' verifiers were trained on this prompt, so it must never change. The steps come last, so that the
# prompts for one solution share a prefix that can be cached.
_GUIDE = "A problem follows, and the start of a solution. Is every step of it correct so far?"
Prefix = tuple[str, ...]
Aggregation = Literal["min", "product", "last"]


class JudgeSettings(ModelCallSettings):
    """Settings of a remedy that uses the step judge."""

    score: Aggregation = "min"
    """How the probabilities that its steps are right combine into a solution's score."""
    steps: int = Field(12, ge=1, le=32)
    """The most steps in a solution, each of which takes a call to judge."""
    draws: int = Field(1, ge=1, le=64)
    """How many answers to sample and count, if the model gives no probabilities."""


def step_judge_situation(problem: str, steps: Sequence[str]) -> Situation:
    """The prompt that asks whether a solution is right so far."""
    return one_word_situation(_GUIDE, "\n".join([f"Problem: {problem}\n\nSolution:", *steps]))


def prefixes(steps: Sequence[str]) -> list[Prefix]:
    """The first step, the first two steps, and so on up to the whole solution."""
    return [tuple(steps[: at + 1]) for at in range(len(steps))]


def aggregate(probabilities: Sequence[float], rule: Aggregation) -> float:
    """A solution's score, from the probability that it is right after each step."""
    return (
        min(probabilities)
        if rule == "min"
        else math.prod(probabilities)
        if rule == "product"
        else probabilities[-1]
    )


class StepJudge:
    """Scores solutions within one turn. A prefix that several solutions share is judged once."""

    def __init__(self, settings: JudgeSettings, turn: Turn) -> None:
        self._settings, self._turn = settings, turn
        self._probabilities: dict[Prefix, float | None] = {}

    @property
    def failed(self) -> bool:
        """Whether any judgment could not be read."""
        return None in self._probabilities.values()

    async def scores(self, solutions: Sequence[Prefix]) -> list[float | None]:
        """Each solution's score, or None if it has no steps or a judgment of it could not be read."""
        wanted = dict.fromkeys(prefix for steps in solutions for prefix in prefixes(steps))
        new, problem = (
            [one for one in wanted if one not in self._probabilities],
            request_text(self._turn.situation),
        )
        asked = (
            option_probabilities(self._turn, step_judge_situation(problem, one), self._settings.draws)
            for one in new
        )
        for prefix, (shares, _) in zip(new, await gather_all(*asked), strict=True):
            self._probabilities[prefix] = shares["Yes"] if shares else None
        return [self._score(steps) for steps in solutions]

    def format_scores(self, steps: Prefix) -> str:
        """The probabilities of a scored solution's steps, as text for the trace."""
        probabilities = (self._probabilities[prefix] for prefix in prefixes(steps))
        return (
            ", ".join(
                "unread" if probability is None else f"{probability:.2f}" for probability in probabilities
            )
            or "none"
        )

    def _score(self, steps: Prefix) -> float | None:
        read = [
            probability
            for prefix in prefixes(steps)
            if (probability := self._probabilities[prefix]) is not None
        ]
        return aggregate(read, self._settings.score) if read and len(read) == len(steps) else None
