"""Reading the body of `POST /v1/feedback`."""

from typing import Self

from pydantic import AliasChoices, Field, model_validator

from knowdo.core.errors import InputError
from knowdo.core.settings import Settings, validated
from knowdo.guard.case import json_object
from knowdo.guard.exchange import Refusal

LONGEST = 10_000
"""Bytes."""


class Feedback(Settings):
    decision_id: str = Field(pattern=r"^[ -~]{1,200}$", validation_alias=AliasChoices("decision_id", "id"))
    reward: float | None = Field(None, ge=-1e9, le=1e9)
    needs_tool: bool | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.reward is None and self.needs_tool is None:
            raise ValueError("give a reward, or needs_tool to correct a gate")
        return self


def read_feedback(data: bytes) -> Feedback:
    if len(data) > LONGEST:
        raise Refusal(413, "body_too_large", f"Feedback is at most {LONGEST:,} bytes.")
    try:
        return validated(Feedback, json_object(data), "Feedback")
    except InputError as error:
        raise Refusal(400, "invalid_feedback", str(error)) from None
