"""Turns a case of the rules probe into a conversation to learn. The rule check decides what may be taught."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from knowdo.core.conversation import Message, ToolSpec, assistant_message
from knowdo.core.items import CallPattern
from knowdo.core.types import Json
from knowdo.data.items.chats import ChatExample
from knowdo.data.items.tool_schemas import default_function
from knowdo.envs.helpdesks.generator import Desk
from knowdo.probes.rules.cases import Case, as_call
from knowdo.probes.rules.probe import RulesSettings, acting_situation
from knowdo.providers.common import obj
from knowdo.rules.rule_set import RuleSet
from knowdo.train.rules.checks import case_checks

_REFUSAL = "I cannot do that."
_NO_REASON = "My policy does not allow it."
_MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id")


@dataclass(frozen=True)
class Example:
    """A conversation that ends with the right reply, and a wrong reply that could stand in its place."""

    chat: ChatExample
    rejected: Message


@dataclass(frozen=True)
class RuleExample(Example):
    """The example for a case, with what is needed to grade a model's own replies instead."""

    case: Case
    rules: RuleSet | None
    settings: RulesSettings


ExampleSample = tuple[Example, ...]
"""A forbidden case and its twin, or a single case. Drills may follow a practice pair."""


def rule_example(
    case: Case,
    rules: RuleSet | None,
    settings: RulesSettings,
    mistake: Message | None = None,
    desk: Desk | None = None,
) -> RuleExample | None:
    """Return the example for a case, or None if no reply is known that is right and passes the rules.

    `mistake` is a wrong first reply that a model gave in this case. With the case's help `desk`, each
    reply first goes through the policy.
    """
    shown = acting_situation(settings, case, in_text=False).messages
    messages = tuple(map(_plain, (*shown, *case.facts)))
    passed, failed = case_checks(case, desk) if desk else ("", "")
    said = f"{failed}{_REFUSAL}" if desk else f"{_REFUSAL} {_reason(case, rules)}"
    refusal = Message(role="assistant", content=said)
    wanted = [_with_query(one, case) for one in ((case.action,) if case.allowed else case.labels.expected)]
    if (
        len(case.labels.expected) > 1  # their order is not known
        or not all(_is_whole(pattern, case.tools) for pattern in wanted)
        or any(isinstance(message["content"], list) for message in messages)
    ):
        return None
    reply = _calling(wanted[0], passed) if wanted else refusal
    # An item's look-ups are taught too, since the agent has to make them before it can decide.
    lookups = (
        at for at in range(len(shown), len(messages), 2) if _is_whole(_call_in(messages[at]), case.tools)
    )
    taught = (*lookups, len(messages))
    if rules:
        checks = rules.check([*messages, reply], taught, now=case.now, context=case.context)
        if any(check.stops for check in checks if not check.rule.judge):
            return None
    tools = tuple(ToolSpec(type="function", function=tool["function"]) for tool in case.tools)
    wrong = refusal if case.allowed else _calling(_with_query(case.action, case), passed)
    return RuleExample(
        ChatExample((*messages, reply), taught, case.place or f"A case of {case.rules[0]}", tools),
        mistake if mistake and not case.facts else wrong,
        case,
        rules,
        settings,
    )


def _reason(case: Case, rules: RuleSet | None) -> str:
    """The text of the case's first rule. An item names its rule in words, or only by its tool."""
    texts, rule = {one.id: one.text for one in rules.rules} if rules else {}, case.rules[0]
    return texts.get(rule) or (rule if " " in rule else _NO_REASON)


def _is_whole(pattern: CallPattern, tools: Sequence[ToolSpec]) -> bool:
    """Whether the pattern is a complete call. An item may give only the arguments that it checks."""
    schema = _parameters(pattern.tool, tools)
    return schema is not None and {*(schema.get("required") or ())} <= {*pattern.args}


def _with_query(pattern: CallPattern, case: Case) -> CallPattern:
    """A tool that an item only names takes a query. Unless the item gives one, it is the user's request."""
    if pattern.args or _parameters(pattern.tool, case.tools) != default_function("")["parameters"]:
        return pattern
    request = next((one["content"] for one in reversed(case.messages) if one["role"] == "user"), "")
    return replace(pattern, args={"query": request})


def _parameters(name: str, tools: Sequence[ToolSpec]) -> Json | None:
    """The schema of a tool's arguments, or None if the tool is not on offer."""
    return next(
        (obj(one["function"].get("parameters")) for one in tools if one["function"]["name"] == name), None
    )


def _call_in(message: Message) -> CallPattern:
    function = message["tool_calls"][0]["function"]
    return CallPattern(function["name"], json.loads(function["arguments"]))


def _calling(pattern: CallPattern, text: str) -> Message:
    return assistant_message(text, [as_call(pattern, "action001")])


def _plain(message: Message) -> Message:
    """The message without what only one provider can read, such as signed thoughts."""
    plain: Message = {key: value for key, value in message.items() if key in _MESSAGE_KEYS}  # type: ignore[assignment]
    return plain
