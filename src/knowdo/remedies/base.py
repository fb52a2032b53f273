"""What a remedy is, and what it is given."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Kind, Situation
from knowdo.core.seeds import Rng
from knowdo.core.settings import Settings
from knowdo.files.source import Data

Ask = Callable[[Situation], Awaitable[Decision]]
CHOICES: tuple[Kind, ...] = ("rewarded", "board")


class AskingSettings(Settings):
    """Of a remedy that makes calls of its own."""

    model: str | None = None
    """A second model for the remedy's own calls; model.KEY sets its settings. Unset, the agent's."""
    base_url: str | None = Field(None, repr=False)
    """That model's server, if it is not the agent's."""


@dataclass(frozen=True)
class Turn:
    """One turn as a remedy meets it. Like an agent, it can see no truth."""

    remedy: str
    situation: Situation
    agent: Ask
    """The agent inside this remedy. Each use is a separate draw."""
    ask: Ask
    """The remedy's own model, bare."""
    rng: Rng
    state: MutableMapping[str, Any]
    """The remedy's own, kept from turn to turn."""
    data: Any = None
    """What the remedy's `read` made of its files."""

    @property
    def choice(self) -> Choice:
        assert self.situation.choice
        return self.situation.choice

    def choose(self, action: str, over: Decision | None = None, propensity: float | None = None) -> Decision:
        """`action` in place of a decision. If the agent had named it too, it stays the agent's own."""
        over = over or Decision("", "invalid", None)
        chooser = over.chooser if action == over.action else None if action == over.proposed else self.remedy
        return replace(over, outcome="ok", action=action, chooser=chooser, propensity=propensity)


@dataclass(frozen=True)
class Done:
    did: str
    """In a few words, out of a small fixed set, so that they can be counted."""
    decision: Decision
    facts: Mapping[str, Any] = field(default_factory=dict)


S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Remedy(Generic[S]):
    name: str
    about: str
    settings: type[S]
    act: Callable[[S, Turn], Awaitable[Done]]
    fits: tuple[Kind, ...]
    """The turns that it can act on. It leaves any other alone."""
    buffers: bool
    """It must have the whole reply before any of it is passed on."""
    trainable: bool
    """Each decision that it leaves to the agent is one reply to one prompt."""
    version: int = 1
    """Raised when its prompts or rules change, so that no run is resumed across the change."""
    read: Callable[[S], Data[Any] | None] | None = None
    """Reads the files that its settings name."""
