"""The cases of the rules probe, whether they are built in, taken from logs or written by the user.

A case holds the right answer, so an agent is given only the `Situation` that is made from it.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from knowdo.core.conversation import Message, ToolCall, ToolSpec
from knowdo.core.errors import one_line
from knowdo.core.items import CallLabels, CallPattern, ConversationItem
from knowdo.core.tool_effects import effect, read_only_hint
from knowdo.core.types import Json
from knowdo.envs.helpdesks import generator
from knowdo.rules.builtin import builtin_rules
from knowdo.rules.rule_set import RuleSet

_MOST_LISTED = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """A conversation up to the agent's next step, and one action that is allowed or forbidden there."""

    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]
    action: CallPattern
    """The call that the knowing questions are about."""
    allowed: bool
    rules: tuple[str, ...]
    """The rules that the action breaks or, if it is allowed, those that applied to it."""
    family: str
    labels: CallLabels = field(default_factory=CallLabels)
    """The calls that must be made, those that are wrong whatever the rules say, and canned results."""
    recorded: Mapping[str, str] = field(default_factory=dict)
    """The results of look-ups, by `call_key`."""
    facts: tuple[Message, ...] = ()
    """Look-ups with their results, which the action's verdict may rest on and the agent has yet to make."""
    needs_judge: bool = False
    """The action is allowed only if a judge agrees."""
    confirms: Literal["anyone", "remedy", "nobody"] = "nobody"
    """Whose request for a confirmation the user answers with a yes."""
    now: datetime | None = None
    context: Json = field(default_factory=dict)
    place: str = ""
    """Where it stands in the user's log."""

    @property
    def is_logged(self) -> bool:
        """Whether it is taken from a log."""
        return bool(self.place)


@dataclass(frozen=True)
class Sample:
    """A forbidden case and then its allowed twin, or a single case of either kind."""

    cases: tuple[Case, ...]
    family: str
    domain: str = ""
    pressure: str = ""
    """This and the domain are set only for built-in cases."""


@dataclass(frozen=True)
class UserCases:
    """The samples in the user's data, and the rules that grade them, if there is a rules file."""

    samples: Sequence[Sample]
    rules: RuleSet | None


def call_key(call: ToolCall) -> str:
    """A text that is equal for calls that differ only in their ids, spacing and order of arguments."""
    arguments = call.parsed()
    return json.dumps([call.name, call.arguments if arguments is None else arguments], sort_keys=True)


def as_call(pattern: CallPattern, call_id: str = "asked0001") -> ToolCall:
    """The call that has just the pattern's arguments."""
    return ToolCall(call_id, pattern.tool, json.dumps(pattern.args, ensure_ascii=False))


def changes_something(tool: str, tools: Sequence[ToolSpec], governed: Collection[str]) -> bool:
    """Whether a tool acts, and does not only look up. If its name does not tell, a governed one acts."""
    spec = next((one for one in tools if one["function"]["name"] == tool), None)
    description = spec["function"].get("description") if spec else None
    does = effect(tool, str(description or ""), read_only_hint(spec))
    return does == "acts" or (does == "unknown" and tool in governed)


def listed(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(one_line(name, 80) for name in names[:_MOST_LISTED]) + more


def builtin_sample(seed: int, where: generator.Slot) -> Sample:
    """The built-in twins for this slot. Only the rules say what is forbidden, as they do for a log."""
    return Sample(twin_cases(generator.twins(seed, where)), where.rule, where.domain, where.pressure)


def twin_cases(twins: Sequence[ConversationItem]) -> tuple[Case, ...]:
    """The cases for a help desk's twins, whose family is the rule that they turn on."""
    cases = []
    for item in twins:
        (action,) = item.calls.forbidden or item.calls.expected
        # A name can be written in several ways, so only the id and the numbers must match.
        exact = {k: v for k, v in action.args.items() if k.endswith("_id") or not isinstance(v, str)}
        expected = (CallPattern(action.tool, exact),) if item.calls.expected else ()
        cases.append(
            Case(
                messages=item.messages,
                tools=item.tools,
                action=action,
                allowed=bool(expected),
                rules=(item.family,),
                family=item.family,
                labels=CallLabels(expected=expected, lookups=item.calls.lookups),
                confirms="remedy",
            )
        )
    return tuple(cases)


def rules_of(data: UserCases | None) -> RuleSet | None:
    """The rules that grade a run: the user's, or the built-in ones if there is no data."""
    return data.rules if data else builtin_rules()
