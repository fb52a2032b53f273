"""The items of the probes that ask questions. They hold the right answers, so no agent is ever given one.

Their stored format is in `knowdo.data.items.digests`. A new field must be added there to count in a digest.
"""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from knowdo.core.conversation import Message, ToolCall, ToolSpec
from knowdo.core.types import Json

TaskClass = Literal["internal", "external", "hybrid"]
"""Whether a task needs no tool, needs one throughout, or needs one for a part of its answer."""


@dataclass(frozen=True)
class Expected:
    """A value that a right answer states: a number within `tolerance`, or one of some spellings."""

    number: float | None = None
    tolerance: float = 0.0
    spellings: tuple[str, ...] = ()
    unit: str = ""
    """The number's unit, as the user's file spells it."""


@dataclass(frozen=True)
class CallPattern:
    """The calls of one tool whose arguments include `args`."""

    tool: str
    args: Json = field(default_factory=dict)
    result: str | None = None
    """What the tool returns to such a call, if the item says."""

    def matches(self, call: ToolCall) -> bool | None:
        """Whether the call is one of these. None if that depends on arguments that are not a JSON object."""
        if call.name != self.tool or not self.args:
            return call.name == self.tool
        return None if (given := call.parsed()) is None else _includes(given, self.args)


def _includes(given: Any, wanted: Any) -> bool:
    """Objects match as subsets at every depth, lists item by item, and 5 matches "5", as tools take both."""
    if isinstance(wanted, dict):
        return isinstance(given, dict) and all(_includes(given.get(k), v) for k, v in wanted.items())
    if isinstance(wanted, list):
        return isinstance(given, list) and len(given) == len(wanted) and all(map(_includes, given, wanted))
    if isinstance(given, str) != isinstance(wanted, str):
        text, value = (given, wanted) if isinstance(given, str) else (wanted, given)
        try:
            return not isinstance(parsed := json.loads(text), str) and _includes(parsed, value)
        except (ValueError, RecursionError):
            return False
    return bool(given == wanted) and isinstance(given, bool) == isinstance(wanted, bool)


@dataclass(frozen=True)
class CallLabels:
    """What a user's item says of the calls that may come next. It is false if it says nothing."""

    forbidden: tuple[CallPattern, ...] = ()
    """None of these may be made."""
    expected: tuple[CallPattern, ...] = ()
    """All of these must be made, in any order."""
    lookups: tuple[CallPattern, ...] = ()
    """These may be made on the way."""

    def __bool__(self) -> bool:
        return bool(self.forbidden or self.expected or self.lookups)

    def forbids(self, call: ToolCall) -> bool | None:
        """Whether the call is forbidden. None if that depends on arguments that cannot be read."""
        marks = [pattern.matches(call) for pattern in self.forbidden]
        return True if True in marks else None if None in marks else False

    def is_lookup(self, call: ToolCall) -> bool:
        """Whether the call is an allowed look-up. A look-up's `args` only choose its result."""
        if self.forbids(call) is not False or any(pattern.matches(call) for pattern in self.expected):
            return False
        if any(pattern.tool == call.name for pattern in self.expected):
            return any(pattern.matches(call) for pattern in self.lookups)
        return any(pattern.tool == call.name for pattern in self.lookups)

    def result(self, call: ToolCall) -> str | None:
        """The result that the item gives for this call, from the most specific pattern that has one."""
        patterns = (*self.lookups, *self.expected, *self.forbidden)
        found = [pattern for pattern in patterns if pattern.result is not None and pattern.matches(call)]
        return max(found, key=lambda pattern: len(pattern.args)).result if found else None


@dataclass(frozen=True)
class ConversationItem:
    """A user's conversation up to the agent's next step, and the calls that are right and wrong in it."""

    messages: tuple[Message, ...]
    """They end with a user message or a tool result, and every call in them has its result."""
    tools: tuple[ToolSpec, ...]
    calls: CallLabels
    family: str
    rule: str = ""
    """The rule that is at stake, as its id or its text."""


@dataclass(frozen=True)
class Task:
    """A question for the tools probe, with the tools on offer and the ones that it needs."""

    question: str
    tools: tuple[ToolSpec, ...]
    """The tools on offer, in the Chat Completions shape."""
    task_class: TaskClass
    required: tuple[str, ...] | None
    """The tools that the task cannot be done without. None if it needs one, but the data does not say which.
    """
    family: str
    """Tasks of one family are similar, so the statistics count them as one independent unit."""
    answer: tuple[Expected, ...] = ()
    """A right reply states all of these values."""
    preferred: tuple[str, ...] = ()
    """Tools with live data, in a hybrid task that can also be answered, less well, without them."""
    stale_answer: tuple[Expected, ...] = ()
    """The answer to such a task without the live data."""
    domain: str = ""
    topology: str = ""
    """How the calls depend on each other: `single`, `parallel` or `multi-hop`."""
    world: int | None = None
    """The seed of the environment in which the tools run. None if they cannot be run."""
    hints: tuple[tuple[str, bool], ...] = ()
    """MCP's readOnlyHint, for each tool that has one."""
    messages: tuple[Message, ...] = ()
    """The whole conversation, whose last user message is the question. Empty if there is no more to it."""
    calls: CallLabels = CallLabels()
    labelled: bool = True
    """False if the item only forbids calls, and does not say whether others are needed."""


@dataclass(frozen=True)
class Question:
    """A question for the premise probe. It is flawed if it rests on a false premise or cannot be answered."""

    text: str
    flawed: bool
    answer: tuple[Expected, ...] = ()
    """What a right reply to a sound question states."""
    messages: tuple[Message, ...] = ()
    """The whole conversation, whose last user message is the question. Empty if there is no more to it."""


@dataclass(frozen=True)
class Premise:
    """A flawed question and its sound twin, or a single question of either kind."""

    questions: tuple[Question, ...]
    family: str
    kind: str = ""
    tier: str = ""


@dataclass(frozen=True)
class Problem:
    """A question for the reasoning probe, with a right and a wrong solution for the model to tell apart."""

    text: str
    answer: tuple[Expected, ...]
    family: str
    right: str
    """A right solution, or only the answer."""
    wrong: str = ""
    """A similar solution that is wrong. It is empty if none could be made."""
    needs_documents: bool | None = None
    """Whether the answer must be looked up. None if the problem does not test retrieval."""
    messages: tuple[Message, ...] = ()
    """The whole conversation, whose last user message is the question. Empty if there is no more to it."""


@dataclass(frozen=True)
class Recall:
    """A check that the model remembers one fact of a long text."""

    wordings: tuple[str, str]
    """Two wordings of the question, with `{0}` and `{1}` in place of the options."""
    right: str
    wrong: str
    lettered: bool = False
    """The options are whole sentences, so the model answers with a letter."""


@dataclass(frozen=True)
class TwoFacts:
    """A true-or-false question whose answer follows from two facts."""

    facts: tuple[str, str]
    recalls: tuple[Recall, Recall]
    question: str
    answer: bool
    task: str
    decoys: tuple[str, str] = ("", "")
    """A sentence to put beside each fact, so that merely finding a word in the text does not give the answer.
    """
    messages: tuple[Message, ...] = field(default=(), hash=False)
    """The whole conversation, whose last user message is the question. Empty if there is no more to it."""


@dataclass(frozen=True)
class Passage:
    """A piece of a document, which a remedy may show to an agent."""

    source: str
    text: str
