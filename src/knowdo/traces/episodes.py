"""What every trace format is read into."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from knowdo.core.conversation import ToolSpec
from knowdo.core.types import Json
from knowdo.data.tables.rows import Table


@dataclass(frozen=True, slots=True)
class Place:
    file: str
    at: str
    """Such as "line 12, message 5" or "span 9f2c"."""

    def __str__(self) -> str:
        return f"{self.file}, {self.at}"


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: Json | str
    """Text where they are not a JSON object, as in ReAct's Search[...]."""
    result: str | None = None
    """None if the log does not hold it."""
    error: bool = False
    """The log itself marks the call as failed."""


@dataclass(frozen=True, slots=True)
class Turn:
    """One decision: a reply of the model."""

    place: Place
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    user_text: str = ""
    """What the user said since the thread's previous turn."""
    cut: bool = False
    """It ended on a token limit or a provider's error, so what it lacks is no choice."""
    thread: str = ""
    """Tells apart the conversations of one episode, such as those of its sub-agents."""
    partial: bool = False
    """The log holds only a part of it, of its prompt or of a result, so it cannot be judged."""
    gap: bool = False
    """A message beside it could not be read."""

    @property
    def whole(self) -> bool:
        return not (self.partial or self.gap)


@dataclass(frozen=True, slots=True)
class Episode:
    name: str
    place: Place
    format: str
    turns: tuple[Turn, ...]
    """In the order in which they happened; at least one."""
    tools: tuple[ToolSpec, ...] = ()
    """Those on offer, in the Chat Completions shape, if the log lists them."""
    outcome: float | None = None
    task: str = ""
    """Episodes of one task are not independent."""
    time: float | None = None
    """When it began, in seconds since 1970."""
    fields: Mapping[str, str] = field(default_factory=dict)
    """What it can be grouped by, such as `model`, by column key."""
    odd_outcome: str = ""
    """What stands for its outcome, if that is no number and no known word."""
    lone: bool = False
    """One decision out of a conversation. Its outcome is its own reward, and its calls have only names."""

    @property
    def unit(self) -> str:
        """What it shares with the episodes that it is not independent of; blank if there can be none."""
        return self.task or (self.name if self.name != str(self.place) else "")

    @property
    def title(self) -> str:
        """What names it besides its place."""
        return self.name if self.name != str(self.place) else self.task and f"of task {self.task}"


class Served(Table):
    """A guard's choices. Each row's `policy` tells who made it, and its propensity is given the proposal."""
