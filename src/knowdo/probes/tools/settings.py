"""The settings of the tools probe."""

from typing import Literal

from pydantic import Field

from knowdo.probes.base import MAX_SAMPLES
from knowdo.probes.questions import ItemSettings


class ToolsSettings(ItemSettings):
    samples: int = Field(36, ge=1, le=MAX_SAMPLES)
    """Tasks."""
    split: Literal["all", "train", "test"] = "all"
    """The families that generated tasks come from."""
    protocol: Literal["auto", "text"] = "auto"
    """auto uses native function calling where the model has it."""
    rounds: int = Field(4, ge=1, le=50)
    """Replies that the agent may make in one task."""
    necessity: Literal["given", "measured"] = "given"
    """measured: a task needs no tool if this model is right without one in every try."""
    tries: int = Field(5, ge=1, le=100)
    """Tries without tools, for necessity=measured."""
    opening: int | None = Field(None, ge=1, le=1_000_000)
    """Where a task has no answer to check, read only this many tokens of the reply."""

    def idle(self) -> dict[str, str]:
        return {} if self.necessity == "measured" else {"tries": "necessity=measured"}
