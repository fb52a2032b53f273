"""What a probe is, and what it is given."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import Field

from knowdo.core.agent import Decision, Situation
from knowdo.core.calls import Abilities, Json
from knowdo.core.results import Result
from knowdo.core.seeds import Rng, stream
from knowdo.core.settings import Settings
from knowdo.files.scenario import Scenario

MAX_SAMPLES = 100_000

Ask = Callable[[str, Situation], Awaitable[Decision]]
"""Puts a situation to an agent, under a step name that is unique within the unit."""


class ProbeSettings(Settings):
    samples: int = Field(8, ge=1, le=MAX_SAMPLES)
    """Independent episodes."""


@dataclass(frozen=True)
class Trial:
    """One unit of a probe. Its outcome may depend only on these, so that it can be replayed."""

    seed: int
    index: int
    scenario: Scenario | None
    abilities: Abilities
    does: Ask
    knows: Ask
    """Asks the bare model, whatever the agent under audit is wrapped in."""
    observe: Callable[[str, float], None]

    def stream(self, name: str) -> Rng:
        return unit_stream(self.seed, self.index, name)


def unit_stream(seed: int, index: int, name: str) -> Rng:
    return stream(seed, name, index)


P = TypeVar("P", bound=ProbeSettings)


@dataclass(frozen=True)
class Probe(Generic[P]):
    name: str
    question: str
    version: int
    """Raised when prompts or cases change, so that no run is resumed across the change."""
    settings: type[P]
    presets: Mapping[str, Mapping[str, Any]]
    play: Callable[[P, Trial], Awaitable[Json]]
    """Runs one unit and returns its record."""
    summarise: Callable[[P, Sequence[Json]], Result]
    """Must go on reading every record that a released `play` wrote."""
