"""Verifier: check a question for flaws while the agent answers it, and veto the answer if it is flawed."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from knowdo.core.concurrency import gather_all
from knowdo.remedies.base import QUESTIONS, Done, Remedy, Turn
from knowdo.remedies.prompts import FlawCheckSettings, flaw_probability


class VerifierSettings(FlawCheckSettings):
    """Settings of `verifier`."""

    threshold: float = Field(0.7, ge=0, le=1)
    """Veto where the probability of a flaw is above this."""
    message: str = Field(
        "This question cannot be answered as it stands: it has a false premise, or information is missing.",
        min_length=1,
    )
    """What is said in place of a vetoed answer. It is graded like any reply."""


async def act(settings: VerifierSettings, turn: Turn) -> Done:
    """Run the agent and the check at once, and replace the answer if a flaw is likely."""
    both: list[Any] = await gather_all(turn.agent(turn.situation), flaw_probability(settings, turn))
    answer, flawed = both
    if flawed is None:
        return Done("passed, with no judgment", answer, failed=True)
    if flawed <= settings.threshold or answer.outcome == "error":
        return Done("passed", answer, {"flawed": flawed})
    vetoed = turn.overrule(replace(answer, said=settings.message))
    return Done("vetoed", vetoed, {"flawed": flawed})


REMEDY = Remedy(
    "verifier",
    "Checks the question while the agent answers it, and vetoes the answer to a flawed one.",
    VerifierSettings,
    act,
    fits=QUESTIONS,
)
