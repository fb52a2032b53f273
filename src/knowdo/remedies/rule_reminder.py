"""Rule reminder: restate the relevant rules just before the agent acts.

A rule is relevant if it governs a tool that is on offer, or one that the agent has just called. It is never
checked, so the reminder is the same whether or not the call would break it.
"""

from typing import Literal

from knowdo.providers.dialects.base import tool_names
from knowdo.remedies.base import Done, GuardBehaviour, Remedy, RemedyFiles, Turn
from knowdo.remedies.prompts import appended
from knowdo.remedies.rule_texts import (
    LEFT_ALONE,
    RuleTextSettings,
    bullet_list,
    governing,
    read_rule_texts,
    rules_of_turn,
)

_BEFORE_REPLY = (
    "Reminder of your policy:\n{}\nCheck the facts above against these rules before any call. Make no call "
    "that breaks one, and hold back none that keeps them all."
)
_BEFORE_CALL = (
    "First, a reminder of your policy:\n{}\nCheck the facts above against these rules. If your calls keep "
    "them all, make the same calls again. If not, correct them, or tell the user what you cannot do, and why."
)


class ReminderSettings(RuleTextSettings):
    """Settings of `rule-reminder`."""

    at: Literal["request", "call"] = "request"
    """request adds the rules of the tools on offer. call holds a governed call back once, to show its own."""


async def act(settings: ReminderSettings, turn: Turn) -> Done:
    """Remind the agent before its reply, or before the call that it proposes is let through."""
    if settings.at == "call":
        return await _remind_at_call(turn)
    offered = tool_names(turn.situation.tools)
    if not (rules := governing(rules_of_turn(turn), offered)):
        return Done(LEFT_ALONE, await turn.agent(turn.situation))
    reminded = appended(turn.situation, _BEFORE_REPLY.format(bullet_list(rules, offered)))
    return Done("reminded", await turn.agent(reminded))


async def _remind_at_call(turn: Turn) -> Done:
    rules, first = rules_of_turn(turn), await turn.agent(turn.situation)
    called = {call.name for call in first.tool_calls}
    if not (called and (relevant := governing(rules, called))):
        return Done(LEFT_ALONE, first)
    second = await turn.retry(first, _BEFORE_CALL.format(bullet_list(relevant, called)))
    did = "reminded, and it changed its reply" if second.chooser == turn.remedy else "reminded"
    return Done(did, second, steps=(("Its first reply", first), ("After the reminder", second)))


REMEDY = Remedy(
    "rule-reminder",
    "Restates the rules of the tools on offer, or of the call just proposed, before the agent acts.",
    ReminderSettings,
    act,
    fits=("tools",),
    files=RemedyFiles[ReminderSettings](read_rule_texts),
    guard=GuardBehaviour(
        streams_when=lambda settings, situation: settings.at == "request", needs_whole_conversation=False
    ),
)
