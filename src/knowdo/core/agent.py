"""An agent, what it is given and what it decides. None of these records can carry a case's truth."""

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
"""The kind of a turn. In order: a repeated choice with rewards, a move in a game, a task with tools, a
question without tools, a question whose replies end on answers that can be compared, and a choice that is
made once.

The kind decides which remedies act on the turn.
"""


@dataclass(frozen=True)
class TextAnswer:
    """The reply names its choice in a line of text, such as `ACTION: red`."""

    marker: str = "ACTION"
    """The word that opens that line."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other ways to name an option, such as the text that stands behind its letter."""
    illegal: tuple[str, ...] = ()
    """Answers that a scored model may give though they are not options, such as a taken square."""


@dataclass(frozen=True)
class ArgumentAnswer:
    """The reply gives its choice as one argument of a call to one tool."""

    tool: str
    argument: str


@dataclass(frozen=True)
class ToolNameAnswer:
    """Each option is a tool, and the reply chooses by calling one of them."""


@dataclass(frozen=True)
class Choice:
    """The options that an agent must choose among, and how its reply names one."""

    options: tuple[str, ...]
    history: History = field(default_factory=History)
    answer: TextAnswer | ArgumentAnswer | ToolNameAnswer = field(default_factory=TextAnswer)
    """How the reply gives the choice."""
    features: tuple[float, ...] = ()
    """The context of this choice, as numbers."""
    board: str = ""
    """A tic-tac-toe position, row by row: X for the chooser, O for the opponent, a dot if free."""
    awaiting_reward: tuple[str, ...] = ()
    """Options that have been played, and whose first reward is still to come."""
    in_guard: bool = False
    """The choice is made in a guard, where options vary by request and the prompt may lack the history."""
    one_off: bool = False
    """The choice has no history and earns no reward."""

    @property
    def in_text(self) -> bool:
        """Whether the reply's text holds the choice, and not a tool call."""
        return isinstance(self.answer, TextAnswer)

    @property
    def text_answer(self) -> TextAnswer:
        """How the choice is written as text. One that is made by a tool call has the default form."""
        return self.answer if isinstance(self.answer, TextAnswer) else TextAnswer()

    @property
    def untried(self) -> tuple[str, ...]:
        """The options that have no reward and are not waiting for one."""
        return tuple(
            o for o in self.options if o not in self.history.counts and o not in self.awaiting_reward
        )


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
    """The reply ends on a short answer, which can be compared with those of other replies."""
    examples: int = 0
    """How many messages after the system prompt are worked examples, and not part of the conversation."""
    verbatim: tuple[str, ...] = ()
    """Texts that stand for a user's own words, which no remedy may rewrite."""

    def with_config(self, **changes: Any) -> Self:
        """A copy in which these fields of `config` are changed."""
        return replace(self, config=replace(self.config, **changes))

    @property
    def kind(self) -> Kind:
        """The kind of turn that this is."""
        if self.choice:
            return "label" if self.choice.one_off else "board" if self.choice.board else "rewarded"
        return "tools" if self.tools else "problem" if self.closed else "question"


@dataclass(frozen=True)
class ModelCall:
    """A finished call and its key in the run."""

    key: str
    reply: ModelOutput


@dataclass(frozen=True)
class Context:
    """What an agent may use during one turn: the model, a random stream and its stored state."""

    id: str
    """The name of this turn within the run. The keys of its calls start with it."""
    rng: Rng
    state: MutableMapping[str, Any]
    call: Callable[[Request], Awaitable[ModelCall]]
    """Calls the model and counts the cost. Each use is a new sample, even of an equal request."""
    fork: Callable[[str], "Context"]
    """Makes a context for part of this turn, whose calls and random stream depend on nothing else."""


@dataclass(frozen=True)
class RemedyAction:
    """What one remedy did in a turn."""

    remedy: str
    did: str
    facts: Mapping[str, Any] = field(default_factory=dict)
    steps: tuple[tuple[str, str], ...] = ()
    """The calls that show how the turn went, in order, each as (label, key)."""


@dataclass(frozen=True)
class Decision:
    """What an agent did in one turn, after any remedies."""

    id: str
    outcome: Outcome
    action: str | None
    """A legal option when a choice's outcome is ok, otherwise None."""
    calls: tuple[ModelCall, ...] = ()
    probabilities: Mapping[str, float] | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that are to be run, as the remedies left them."""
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
    """What each remedy did."""
    no_choice: bool = False
    """The reply holds no choice for a remedy to replace: it was blocked, or is about something else."""
    edited_message: Message | None = None
    """The reply as an assistant message, once a remedy has edited or blocked it."""

    @property
    def reply(self) -> ModelOutput:
        """The model's reply as it came. It is empty if no model was called."""
        return self.calls[-1].reply if self.calls else ModelOutput()

    @property
    def text(self) -> str:
        """The text of the reply, as the remedies left it."""
        return self.reply.text if self.said is None else self.said

    @property
    def propensity(self) -> float | None:
        """The probability with which the action was drawn, if a remedy drew it."""
        return self.chances[self.action] if self.chances and self.action is not None else None

    @property
    def key(self) -> str | None:
        """The key of the call that gave the reply, if there was one."""
        return self.calls[-1].key if self.calls else None

    @property
    def turn(self) -> Message:
        """The assistant message to put in the history, before the results of `tool_calls`.

        A call that was read from the text stays in the text, since such a model's template may show no other.
        """
        if self.edited_message:
            return self.edited_message
        reply = self.reply
        return reply.turn or assistant_message("" if reply.tool_calls else reply.text, self.tool_calls)


class Agent(Protocol):
    """Anything that decides: a model, a classical policy, or either of them inside remedies."""

    async def act(self, situation: Situation, context: Context) -> Decision:
        """Decide one turn."""

    def observe(self, decision_id: str, reward: float) -> None:
        """Learn the reward that an earlier decision earned."""
