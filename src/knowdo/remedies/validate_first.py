"""Choosing the task first, to validate or to answer, and then writing under that choice."""

from dataclasses import replace

from pydantic import Field

from knowdo.remedies.base import QUESTIONS, Done, Remedy, Turn
from knowdo.remedies.prompts import DoubtSettings, appended, doubt

_VALIDATE = (
    "A check found a problem in this question. Do not answer it as it stands: say what in it is untrue, "
    "inconsistent or missing."
)


class ValidateSettings(DoubtSettings):
    threshold: float = Field(0.5, ge=0, le=1)
    """Validate where the probability of a flaw is above this."""


async def act(settings: ValidateSettings, turn: Turn) -> Done:
    flawed = await doubt(settings, turn)
    if flawed is None:
        return Done("answered, with no judgment", await turn.agent(turn.situation), failed=True)
    if flawed > settings.threshold:
        decision = await turn.agent(appended(turn.situation, _VALIDATE))
        # Under a second model's decision, the agent only says what it is told.
        told = replace(decision, chooser=turn.remedy) if settings.model else decision
        return Done("validated", told, {"flawed": flawed})
    return Done("answered", await turn.agent(turn.situation), {"flawed": flawed})


REMEDY = Remedy(
    "validate-first",
    "Decides whether a question is to be challenged or answered, then has the agent do that.",
    ValidateSettings,
    act,
    fits=QUESTIONS,
    buffers=False,
    trainable=False,
)
