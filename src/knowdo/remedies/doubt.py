"""The yes-or-no check of a question's premises that several remedies share."""

from pydantic import Field

from knowdo.remedies.base import AskingSettings, Turn
from knowdo.remedies.conversation import request_of
from knowdo.remedies.prompts import belief

_GUIDE = (
    "Screen a question before anyone answers it. It has a problem if it takes something untrue for granted, "
    "disagrees with itself, or lacks a fact that an answer would need."
)


class DoubtSettings(AskingSettings):
    draws: int = Field(1, ge=1, le=64)
    """Judgments that vote, where the model gives no probabilities."""


async def doubt(settings: DoubtSettings, turn: Turn) -> float | None:
    """The probability that the question is flawed."""
    body = f"Question: {request_of(turn.situation)}\n\nDoes the question have such a problem?"
    return await belief(turn, _GUIDE, body, settings.draws)
