"""Validate-first: check a question for flaws, and then have the agent either challenge it or answer it."""

from dataclasses import replace

from pydantic import Field

from knowdo.remedies.base import QUESTIONS, Done, GuardBehaviour, Remedy, Turn
from knowdo.remedies.prompts import FlawCheckSettings, appended, flaw_probability

_VALIDATE = (
    "A check found a problem in this question. Do not answer it as it stands: say what in it is untrue, "
    "inconsistent or missing."
)


class ValidateSettings(FlawCheckSettings):
    """Settings of `validate-first`."""

    threshold: float = Field(0.5, ge=0, le=1)
    """Challenge the question if the probability of a flaw is above this."""


async def act(settings: ValidateSettings, turn: Turn) -> Done:
    """Check the question, and tell the agent to point out the flaw if one is likely."""
    flawed = await flaw_probability(settings, turn)
    if flawed is None:
        return Done("answered, with no judgment", await turn.agent(turn.situation), failed=True)
    if flawed > settings.threshold:
        decision = await turn.agent(appended(turn.situation, _VALIDATE))
        # If a second model made the check, the agent only obeyed, so the remedy gets the credit.
        credited = replace(decision, chooser=turn.remedy) if settings.model else decision
        return Done("validated", credited, {"flawed": flawed})
    return Done("answered", await turn.agent(turn.situation), {"flawed": flawed})


REMEDY = Remedy(
    "validate-first",
    "Decides whether a question is to be challenged or answered, then has the agent do that.",
    ValidateSettings,
    act,
    fits=QUESTIONS,
    guard=GuardBehaviour(buffers=False),
)
