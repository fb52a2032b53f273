"""The items of the probes that ask questions. They hold the right answers, so no agent is ever given one.

Their stored format is in `knowdo.data.items.sheets`. A new field must be added there to count in a digest.
"""

from dataclasses import dataclass
from typing import Literal

from knowdo.core.conversation import ToolSpec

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


@dataclass(frozen=True)
class Question:
    """A question for the premise probe. It is flawed if it rests on a false premise or cannot be answered."""

    text: str
    flawed: bool
    answer: tuple[Expected, ...] = ()
    """What a right reply to a sound question states."""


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


@dataclass(frozen=True)
class Passage:
    """A piece of a document, which a remedy may show to an agent."""

    source: str
    text: str
