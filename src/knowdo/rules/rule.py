"""A rule, and the result of checking it on one proposed call or reply."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from knowdo.rules.cel_source import variables

RuleVerdict = Literal["pass", "violation", "not_applicable", "unknown"]
VERDICTS: tuple[RuleVerdict, ...] = get_args(RuleVerdict)
OnViolation = Literal["retry", "block", "confirm", "log"]


class PythonCheck(NamedTuple):
    """A user's function. Its source is kept, so that editing the file does not change rules in force."""

    path: str
    function: str
    source: str


@dataclass(frozen=True)
class Rule:
    """One rule of a policy. Exactly one of `require`, `check` and `judge` is set."""

    id: str
    text: str
    """The rule in its owner's words, which reports show and the model is told."""
    tools: tuple[str, ...] = ()
    """The tools whose calls it governs. With none, it governs every reply."""
    when: str = ""
    """CEL. Where it is false, the rule does not apply."""
    require: str = ""
    """CEL that must be true."""
    check: PythonCheck | None = None
    judge: str = ""
    """A question for a judge model, to which the answer must be yes."""
    on_violation: OnViolation = "retry"
    from_schema: bool = False
    """It only restates a tool's schema, so it does not tell whether a call was allowed."""

    @property
    def reads_arguments(self) -> bool:
        """Whether it may read the proposed call's arguments."""
        return bool(self.check) or "args" in variables(self.when) | variables(self.require)

    @property
    def reads_context(self) -> bool:
        """Whether its CEL reads the facts that an application passes, which no model is shown."""
        return "context" in variables(self.when) | variables(self.require)

    @property
    def source(self) -> str:
        """All of its CEL and Python."""
        return f"{self.when}\n{self.require}\n{self.check.source if self.check else ''}"

    @property
    def is_about_calls(self) -> bool:
        """Whether it is checked for each call of a reply, and not once for the whole reply."""
        uses_tool = "tool" in variables(self.when) | variables(self.require)
        return bool(self.tools) or self.reads_arguments or uses_tool


@dataclass(frozen=True)
class UserMessages:
    """The owner's sentences for end users, under their keys in a rules file. An empty one is not set."""

    blocked_message: str = ""
    partly_blocked_message: str = ""
    unchecked_message: str = ""
    confirm_message: str = ""
    confirm_instruction: str = ""
    """It holds `{number}`, where the number that confirms goes."""


class Missing(NamedTuple):
    """A fact that a rule needed and the conversation lacks."""

    kind: Literal["call", "field", "context", "time", "history", "result", "judge"]
    """In order: a successful call of a tool, a field, a field of `context`, the time, the earlier messages,
    the result of an earlier call, and a judge's answer."""
    name: str = ""
    """The tool or the field."""
    arguments: str = ""
    """For a call, the arguments that it must have had, as JSON."""
    nearest: str = ""
    """For a field, the most similar one that the conversation does have."""

    @property
    def about(self) -> str:
        """What is missing, as a noun phrase without the arguments."""
        return {
            "call": f"a successful call of {self.name or 'a tool'}",
            "field": f"the field {self.name!r}" if self.name else "a field",
            "context": f"{self.name!r} in the context" if self.name else "a fact in the context",
            "time": "the time",
            "history": "the earlier part of the conversation",
            "result": f"the result of {self.name or 'an earlier call'}",
            "judge": "a judge's answer",
        }[self.kind]


@dataclass(frozen=True)
class RuleCheck:
    """What one rule says of one proposed call, or of a reply as a whole."""

    rule: Rule
    position: int
    """The index of the reply among the conversation's messages."""
    call: int | None
    """The index of the call among the reply's, or None if the reply was checked as a whole."""
    verdict: RuleVerdict
    reason: str = ""
    """Why the verdict is unknown, or what a Python check or a judge said. It may quote the conversation."""
    facts: tuple[tuple[str, str], ...] = ()
    """For a violation of a CEL rule, each expression that it read, with its value as JSON."""
    missing: Missing | None = None
    failed: bool = False
    """The verdict is unknown because the rule itself crashed, took too long or met the wrong type."""

    @property
    def stops(self) -> bool:
        """Whether the call may not go ahead as it is. An unknown is never a pass."""
        return self.verdict in ("violation", "unknown")

    @property
    def evidence(self) -> str:
        """The reason and the facts, in one line."""
        facts = "; ".join(f"{expression} is {value}" for expression, value in self.facts)
        return " ".join(filter(None, [self.reason, facts and f"{facts}."]))
