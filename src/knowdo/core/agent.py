"""An agent and what it is given. None of these records can carry a case's truth."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self, get_args

from knowdo.core.conversation import Conversation, Message, ToolCall, assistant_message
from knowdo.core.history import History
from knowdo.core.model import GenerateConfig, ModelOutput, Request
from knowdo.core.seeds import Rng

Outcome = Literal["ok", "invalid", "truncated", "refused", "error"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
Kind = Literal["rewarded", "board", "tools", "question", "problem", "label"]
"""A repeated choice with rewards, a move in a game, a task with tools, a question without, a question
whose replies end on answers that can be compared, or a choice that is made once."""


@dataclass(frozen=True)
class Choice:
    """The decision inside a situation, as data."""

    options: tuple[str, ...]
    history: History = field(default_factory=History)
    marker: str = "ACTION"
    tool: tuple[str, str] | None = None
    """The tool, and its argument, that hold the choice; otherwise the reply's text does."""
    by_tool: bool = False
    """Each option is a tool, and the choice is which of them is called."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other ways to name an option, such as the text that stands behind its letter."""
    illegal: tuple[str, ...] = ()
    """What a model that is scored may also name, though it is not an option, such as a taken square."""
    features: tuple[float, ...] = ()
    """The context of this choice, as numbers."""
    board: str = ""
    """A tic-tac-toe position, row by row: X for the chooser, O for the opponent, a dot if free."""
    awaited: tuple[str, ...] = ()
    """Options that have been played, and whose first reward is still to come."""
    live: bool = False
    """In a guard, where the options may vary by request and the prompt need not tell the history."""
    once: bool = False
    """It has no history and earns no reward."""

    @property
    def in_text(self) -> bool:
        return self.tool is None and not self.by_tool

    @property
    def untried(self) -> tuple[str, ...]:
        return tuple(o for o in self.options if o not in self.history.counts and o not in self.awaited)


@dataclass(frozen=True, kw_only=True)
class Situation(Conversation):
    """A conversation for an agent to continue, and how its reply is to be asked for and read."""

    choice: Choice | None = None
    """Without one the reply is free: text, or calls to the tools."""
    config: GenerateConfig = field(default=GenerateConfig())
    reason_first: bool = False
    """The agent writes a rationale before it names its choice."""
    tools_in_text: bool = False
    """Offer the tools through the text protocol, and not in the request's own field."""
    opening_only: bool = False
    """Only the start of the reply is wanted, so prose that `max_tokens` cuts is no failure."""
    closed: bool = False
    """A free reply to this ends on a short answer."""
    examples: int = 0
    """So many messages after the system prompt are worked examples, and no part of the conversation."""
    verbatim: tuple[str, ...] = ()
    """Texts that stand for a user's own words, which no remedy may rewrite."""

    def with_config(self, **changes: Any) -> Self:
        """A copy in which these fields of `config` are changed."""
        return replace(self, config=replace(self.config, **changes))

    @property
    def kind(self) -> Kind:
        if self.choice:
            return "label" if self.choice.once else "board" if self.choice.board else "rewarded"
        return "tools" if self.tools else "problem" if self.closed else "question"


@dataclass(frozen=True)
class ModelCall:
    """A finished call and its key in the run."""

    key: str
    reply: ModelOutput


@dataclass(frozen=True)
class Context:
    id: str
    """Names this turn within the run; calls made in it are keyed under it."""
    rng: Rng
    state: MutableMapping[str, Any]
    call: Callable[[Request], Awaitable[ModelCall]]
    """The metered model. Each use is a separate draw, even of an equal request."""
    fork: Callable[[str], "Context"]
    """A part of this turn, with draws and a random stream of its own, whatever else runs meanwhile."""


@dataclass(frozen=True)
class RemedyAction:
    """What one remedy did in a turn."""

    remedy: str
    did: str
    facts: Mapping[str, Any] = field(default_factory=dict)
    steps: tuple[tuple[str, str], ...] = ()
    """The calls that tell how it went, in order, each as (label, key)."""


@dataclass(frozen=True)
class Decision:
    id: str
    outcome: Outcome
    action: str | None
    """A legal option when a choice's outcome is ok, otherwise None."""
    calls: tuple[ModelCall, ...] = ()
    probabilities: Mapping[str, float] | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    """What a free reply asks to have run."""
    proposed: str | None = None
    """Under remedies, the option that the agent itself first named."""
    chooser: str | None = None
    """The remedy that decided in the agent's place."""
    covers: Outcome | None = None
    """The outcome of the agent's reply, if it could not be read and a remedy played for it."""
    chances: Mapping[str, float] | None = None
    """Where remedies draw the action, each option's chance, given the agent's reply."""
    said: str | None = None
    """Text that a remedy put in place of the reply's."""
    acts: tuple[RemedyAction, ...] = ()

    @property
    def text(self) -> str:
        if self.said is not None:
            return self.said
        return self.calls[-1].reply.text if self.calls else ""

    @property
    def propensity(self) -> float | None:
        return self.chances[self.action] if self.chances and self.action is not None else None

    @property
    def key(self) -> str | None:
        return self.calls[-1].key if self.calls else None

    @property
    def turn(self) -> Message:
        """The assistant message that the results of `tool_calls` follow.

        A call that was read from the text stays in it: such a model's template may show no other.
        """
        reply = self.calls[-1].reply if self.calls else ModelOutput()
        return reply.turn or assistant_message("" if reply.tool_calls else reply.text, self.tool_calls)


class Agent(Protocol):
    async def act(self, situation: Situation, context: Context) -> Decision: ...

    def observe(self, decision_id: str, reward: float) -> None: ...
