"""The records that pass between a `RuleSet` and its worker process, and the worker's limits."""

from collections.abc import Sequence
from datetime import datetime, tzinfo
from typing import NamedTuple

from knowdo.rules.cel_source import variables
from knowdo.rules.history import RawCall
from knowdo.rules.rule import Missing, Rule, RuleVerdict

CHECK_SECONDS = 2.0
"""How long one check may take."""
LOAD_SECONDS = 30.0
MAX_BYTES = 2**30


class Task(NamedTuple):
    """One check to make."""

    rule: int
    position: int
    call: int | None
    """The index of the call in its reply."""
    earlier: int
    """How many calls of the conversation come before it."""


class Batch(NamedTuple):
    """A conversation, and the checks to make on its replies."""

    messages: Sequence[tuple[str, str]]
    """The role and text of each. Texts and results that none of the tasks' rules reads may be empty."""
    calls: Sequence[RawCall]
    context: str
    """A JSON object."""
    now: datetime | None
    zone: tzinfo | None
    is_partial: bool
    seconds: float
    tasks: Sequence[Task]
    at_once: bool = False
    """`seconds` is for all the tasks, and the outcomes come in one list. That hides which one failed."""


class Outcome(NamedTuple):
    """The result of one task. Its fields are the last five of a `RuleCheck`."""

    verdict: RuleVerdict
    reason: str = ""
    facts: tuple[tuple[str, str], ...] = ()
    missing: Missing | None = None
    failed: bool = False


class Problem(NamedTuple):
    """Why a rule could not be compiled."""

    key: str
    line: int
    """Within the key's value, from 1."""
    cause: str


def reads_all_history(source: str) -> bool:
    """Whether CEL goes over the messages or the calls. `calls.last` needs only the latest of them."""
    return not variables(source).isdisjoint(("calls", "messages"))


def reads_messages(rule: Rule) -> bool:
    """Whether a rule may read the text of earlier messages."""
    return bool(rule.check) or "messages" in variables(rule.when) | variables(rule.require)


def reads_results(rule: Rule) -> bool:
    """Whether a rule may read the arguments or the results of earlier calls."""
    return bool(rule.check) or "calls" in rule.when or "calls" in rule.require


def reads_calls(rule: Rule) -> bool:
    """Whether a rule may read earlier calls that have no result."""
    return bool(rule.check) or "calls" in variables(rule.when) | variables(rule.require)
