"""What every log format is read into: episodes, their turns and their tool calls.

The fields are the digest that scans work on. `Episode.conversations`, `Turn.context` and `Turn.message`
give the log's messages whole, and are built only when they are asked for. Nothing changes a `Place`, a
`Call` or a `Turn` once it is made. They are not frozen only because that takes five times as long to build.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from knowdo.core.conversation import Conversation, Message, ToolSpec
from knowdo.core.types import Json
from knowdo.data.tables.rows import Table
from knowdo.rules.rule import Rule, RuleCheck, RuleVerdict
from knowdo.traces.conversations import Transcript


@dataclass(slots=True, unsafe_hash=True)
class Place:
    """Where in a log something stands."""

    file: str
    at: str
    """Such as "line 12, message 5" or "span 9f2c"."""

    def __str__(self) -> str:
        return f"{self.file}, {self.at}"


@dataclass(slots=True, unsafe_hash=True)
class Call:
    """A tool call, with its result."""

    name: str
    arguments: Json | str
    """Text where they are not a JSON object, as in ReAct's Search[...]."""
    result: str | None = None
    """None if the log does not hold it."""
    error: bool = False
    """The log itself marks the call as failed."""
    id: str = field(default="", compare=False)
    """Blank if the log has none. Calls that differ only in their ids are equal."""


@dataclass(slots=True, unsafe_hash=True)
class Turn:
    """One decision: a reply of the model."""

    place: Place
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    user_text: str = ""
    """What the user said since the thread's previous turn."""
    cut: bool = False
    """It ended on a token limit or a provider's error, so the model did not choose to stop there."""
    thread: str = ""
    """Tells apart the conversations of one episode, such as those of its sub-agents."""
    partial: bool = False
    """The log holds only a part of it, of its prompt or of a result, so it cannot be judged."""
    gap: bool = False
    """A message beside it could not be read."""
    transcript: Transcript = field(default=Transcript(), compare=False, repr=False)
    position: int = field(default=0, compare=False, repr=False)
    """Where the reply stands in `transcript`."""
    time: float | None = field(default=None, compare=False, repr=False)
    """When the model was called, if the log has a record for each call."""
    rule_context: Json | None = field(default=None, compare=False, repr=False)
    """The `context` object of that record."""
    unread_call: bool = False
    """Something in it looks like a call, but could not be read as one. The turn is then `partial`."""

    @property
    def context(self) -> Conversation:
        """What the model was given before it wrote this reply, as far as the log has it."""
        return self.transcript.conversation({"place": str(self.place)}, self.position)

    @property
    def message(self) -> Message:
        """The reply as an assistant message. A call that has no id in the log is given one."""
        return self.transcript.message(self.position)

    @property
    def whole(self) -> bool:
        """Whether the log holds all of the turn and of the messages beside it."""
        return not (self.partial or self.gap)


@dataclass(frozen=True, slots=True)
class LoggedChecks:
    """What a guard's rules said of the calls that were proposed for one request, stopped or not."""

    rules: tuple[Rule, ...]
    """The rules that the guard has now."""
    digest: str
    checks: tuple[RuleCheck, ...]
    tools: frozenset[str]
    """The tools whose calls were checked."""
    versions: Mapping[str, str]
    """By its id, the version of each rule that made a check. See `RuleSet.versions`."""


@dataclass(frozen=True, slots=True)
class Episode:
    """One conversation or run of an agent."""

    name: str
    place: Place
    format: str
    turns: tuple[Turn, ...]
    """In the order in which they happened; at least one."""
    tools: tuple[ToolSpec, ...] = ()
    """The names, descriptions and schemas of the tools on offer, if the log lists them."""
    outcome: float | None = None
    task: str = ""
    """Episodes of one task are not independent."""
    time: float | None = None
    """When it began, in seconds since 1970."""
    fields: Mapping[str, str] = field(default_factory=dict)
    """What it can be grouped by, such as `model`, by column key."""
    odd_outcome: str = ""
    """The logged outcome, if that is neither a number nor a known word."""
    lone: bool = False
    """It is one decision from a guard's log. Its outcome is its reward, and its calls have only names."""
    transcripts: Mapping[str, Transcript] = field(default_factory=dict, compare=False, repr=False)
    """By thread, where a thread was put together from several records. Otherwise its turns share one."""
    rule_context: Json | None = field(default=None, compare=False, repr=False)
    """The `context` object of its first record that has one: facts that the application passed."""
    logged: LoggedChecks | None = field(default=None, compare=False, repr=False)
    """For a decision of a guard that had rules, their verdicts."""

    @property
    def conversations(self) -> dict[str, Conversation]:
        """The whole conversation of each thread, by the thread's name, which is blank for the first.

        Where each call repeats the history, it has each message once, as first recorded. What a later call
        changed in the history, such as a summary in place of old messages, is in that turn's `context`.
        """
        transcripts = self.transcripts or {turn.thread: turn.transcript for turn in self.turns}
        facts = {"episode": self.name, "place": str(self.place), "task": self.task, "outcome": self.outcome}
        return {name: one.conversation(facts | {"thread": name}) for name, one in transcripts.items()}

    def message_indices(self) -> list[int]:
        """For each turn, the index of its reply among the messages of its thread in `conversations`."""
        transcripts = self.transcripts or {turn.thread: turn.transcript for turn in self.turns}
        indices = {name: one.indices() for name, one in transcripts.items()}
        replies = {
            name: iter([at for at, entry in enumerate(one.entries) if entry.role == "assistant"])
            for name, one in self.transcripts.items()
        }
        return [
            indices[turn.thread][next(replies[turn.thread]) if replies else turn.position]
            for turn in self.turns
        ]

    @property
    def unit(self) -> str:
        """The task or id that it shares with episodes that are not independent of it, or blank."""
        return self.task or (self.name if self.name != str(self.place) else "")

    @property
    def title(self) -> str:
        """Its id, or else its task, for a message that gives its place anyway."""
        return self.name if self.name != str(self.place) else self.task and f"of task {self.task}"


@dataclass(frozen=True)
class GuardChoices(Table):
    """A guard's choices. A row's `policy` says who chose, and its propensity is conditional on the
    proposal.
    """

    verdicts: Sequence[tuple[Rule, str, RuleVerdict, int]] = ()
    """How often each rule, in each of its versions, gave each verdict on these choices."""
