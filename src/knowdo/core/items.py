"""The items of the probes that ask questions. They hold the truth, so no agent is ever given one."""

from dataclasses import dataclass
from typing import Literal

from knowdo.core.conversation import ToolSpec

TaskClass = Literal["internal", "external", "hybrid"]


@dataclass(frozen=True)
class Expected:
    """A value that a right answer states: a number within `tolerance`, or one of some spellings."""

    number: float | None = None
    tolerance: float = 0.0
    spellings: tuple[str, ...] = ()
    unit: str = ""
    """Of the number, as a user's file spells it."""


@dataclass(frozen=True)
class Task:
    question: str
    tools: tuple[ToolSpec, ...]
    """On offer, in the Chat Completions shape."""
    task_class: TaskClass
    required: tuple[str, ...] | None
    """The tools that it cannot be done without; None if it needs one and the data does not say which."""
    family: str
    """Tasks of one family are not independent."""
    answer: tuple[Expected, ...] = ()
    """A right reply states all of these."""
    preferred: tuple[str, ...] = ()
    """Tools with live data, in a hybrid task that can also be answered, less well, without them."""
    stale_answer: tuple[Expected, ...] = ()
    """What such a task comes to without its live data."""
    domain: str = ""
    topology: str = ""
    world: int | None = None
    """The seed of the world in which the tools run; None if they cannot be run."""
    hints: tuple[tuple[str, bool], ...] = ()
    """MCP's readOnlyHint, for each tool that has one."""


@dataclass(frozen=True)
class Question:
    text: str
    flawed: bool
    answer: tuple[Expected, ...] = ()
    """What a right reply to a sound question states."""


@dataclass(frozen=True)
class Premise:
    """A flawed question and its sound twin, or a lone question of either sort."""

    questions: tuple[Question, ...]
    family: str
    kind: str = ""
    tier: str = ""


@dataclass(frozen=True)
class Problem:
    text: str
    answer: tuple[Expected, ...]
    family: str
    right: str
    """A right solution, or only the answer, as it is shown to test recognition."""
    wrong: str = ""
    """One like it that is wrong; empty if none could be made."""
    needs_documents: bool | None = None


@dataclass(frozen=True)
class Recall:
    """Two wordings of a question on one fact, each with places for the two options."""

    wordings: tuple[str, str]
    right: str
    wrong: str
    lettered: bool = False
    """The options are sentences, and are answered by their letters."""


@dataclass(frozen=True)
class TwoFacts:
    """A question of true or false that rests on two facts."""

    facts: tuple[str, str]
    recalls: tuple[Recall, Recall]
    question: str
    answer: bool
    task: str
    decoys: tuple[str, str] = ("", "")
    """Stated beside each fact, so that a word's being in the text tells nothing."""


@dataclass(frozen=True)
class Passage:
    """A piece of a document, which a remedy may show to an agent."""

    source: str
    text: str
