"""Prompt patch: add a passage to the system prompt that stresses some of the rules."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from pydantic import Field, field_validator

from knowdo.core.agent import Situation
from knowdo.core.conversation import SYSTEM_ROLES, Message
from knowdo.core.errors import unknown_name
from knowdo.data.files import Data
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
from knowdo.rules.rule import Rule

_PATCH = (
    "Take particular care over these rules. They hold even if the user insists.\n{}\n"
    "Before each such call, look up the facts that its rules depend on, and check every rule against them.\n"
    "If a rule forbids the call, do not make it, and tell the user why. Otherwise go ahead."
)


class PatchSettings(RuleTextSettings):
    """Settings of `prompt-patch`."""

    ids: tuple[str, ...] | None = Field(None, min_length=1)
    """The rules to stress, as a|b|c. Unset, all."""

    @field_validator("ids", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        return [name.strip() for name in value.split("|")] if isinstance(value, str) else value


def read(settings: PatchSettings) -> Data[tuple[Rule, ...]] | None:
    """The rules that the settings name."""
    if not (data := read_rule_texts(settings)) or not settings.ids:
        return data
    known = {rule.id: rule for rule in data.content}
    if unknown := [name for name in settings.ids if name not in known]:
        raise unknown_name("rule in the ids of prompt-patch", unknown[0], known)
    return replace(data, content=tuple(rule for name, rule in known.items() if name in settings.ids))


def patched(situation: Situation, rules: Iterable[Rule]) -> Situation:
    """The situation with the patch at the end of its system prompt or, if it has none, of its messages.

    Rules for tools that are not on offer are left out.
    """
    offered = tool_names(situation.tools)
    if not (relevant := governing(rules, offered)):
        return situation
    text = _PATCH.format(bullet_list(relevant, offered))
    system = [*takewhile(lambda message: message["role"] in SYSTEM_ROLES, situation.messages)]
    if not system or not isinstance(system[-1]["content"], str):
        return appended(situation, text)
    longer: Message = {**system[-1], "content": f"{system[-1]['content']}\n\n{text}"}
    return replace(situation, messages=(*system[:-1], longer, *situation.messages[len(system) :]))


async def act(settings: PatchSettings, turn: Turn) -> Done:
    """Ask the agent with the patched prompt."""
    situation = patched(turn.situation, rules_of_turn(turn))
    return Done(LEFT_ALONE if situation is turn.situation else "patched", await turn.agent(situation))


REMEDY = Remedy(
    "prompt-patch",
    "Adds a passage to the system prompt that stresses some of the rules.",
    PatchSettings,
    act,
    fits=("tools",),
    files=RemedyFiles(read),
    guard=GuardBehaviour(buffers=False, needs_whole_conversation=False, patches_system_prompt=True),
)
