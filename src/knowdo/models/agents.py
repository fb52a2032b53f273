"""The two bare agents: a model that is prompted, and a classical policy."""

import re
from dataclasses import dataclass

from knowdo.core.agent import Choice, Context, Decision, Outcome, Situation
from knowdo.core.calls import Answers, Finish, Reply, Request
from knowdo.core.parsing import exact_option, parse_action
from knowdo.worlds.policies import Policy

_UNFINISHED: dict[Finish, Outcome] = {"length": "truncated", "refused": "refused", "error": "error"}


class ModelAgent:
    """Sends the situation as it is and reads the action from the reply."""

    async def act(self, situation: Situation, context: Context) -> Decision:
        choice = situation.choice
        assert choice
        call = await context.call(
            Request(
                situation.messages,
                situation.tools,
                situation.max_tokens,
                None if choice.tool else Answers((*choice.options, *choice.illegal), choice.marker, situation.reason_first),
                situation.want_probabilities,
            )
        )
        if call.reply.finish != "stop":
            return Decision(context.id, _UNFINISHED[call.reply.finish], None, (call,))
        action = _action(call.reply, choice)
        if action is None:
            return Decision(context.id, "invalid", None, (call,))
        return Decision(context.id, "ok", action, (call,), call.reply.probabilities)

    def observe(self, decision_id: str, reward: float) -> None:
        """Rewards reach the model through the history in its next prompt."""


def _action(reply: Reply, choice: Choice) -> str | None:
    if choice.tool is None:
        return _from_text(reply.text, choice)
    name, argument = choice.tool
    values = [(call.parsed() or {}).get(argument) for call in reply.tool_calls if call.name == name]
    named = {None if value is None else exact_option(str(value), choice.options) for value in values}
    return named.pop() if len(named) == 1 else None


def _from_text(text: str, choice: Choice) -> str | None:
    """An answer to a question may also come as a sentence, or under the marker of an action."""
    marker = choice.marker
    if marker != "ACTION":
        text = re.sub(rf"\bthe (?:correct )?{marker} is\b:?", f"\n{marker}:", text, flags=re.I)
        text = re.sub(r"^\W*([A-Z]\) [^\n]*)$", rf"{marker}: \1", text)
        marker = marker if marker.lower() in text.lower() else "ACTION"
    found = parse_action(text, choice.options, marker)
    if found is None and choice.aliases:
        return choice.aliases.get(parse_action(text, tuple(choice.aliases), marker) or "")
    return found


@dataclass(frozen=True)
class PolicyAgent:
    policy: Policy

    async def act(self, situation: Situation, context: Context) -> Decision:
        choice = situation.choice
        return Decision(context.id, "ok", self.policy(choice.options, choice.history, context.rng))

    def observe(self, decision_id: str, reward: float) -> None:
        """Rewards reach the policy through the history in its next choice."""
