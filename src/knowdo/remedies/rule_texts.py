"""What the remedies share that tell a model the words of its rules, and check nothing themselves."""

from collections.abc import Collection, Iterable
from pathlib import Path

from knowdo.core.errors import InputError
from knowdo.core.settings import Settings
from knowdo.data.files import Data
from knowdo.remedies.base import Turn
from knowdo.rules.file import read_rules
from knowdo.rules.rule import Rule

LEFT_ALONE = "left alone"
"""What such a remedy `did` on a turn to which no rule is relevant."""


class RuleTextSettings(Settings):
    """The settings of a remedy that quotes a rules file."""

    rules: Path | None = None
    """The rules file. Unset, the one given with --rules."""


def read_rule_texts(settings: RuleTextSettings) -> Data[tuple[Rule, ...]] | None:
    """The rules in the file, if the settings name one."""
    if not settings.rules:
        return None
    compiled = read_rules(settings.rules).rules
    compiled.close()
    return Data(compiled.rules, compiled.digest)


def rules_of_turn(turn: Turn) -> tuple[Rule, ...]:
    """The rules that `read_rule_texts` gave this turn's remedy."""
    if turn.data is None:
        raise InputError(f"The remedy {turn.remedy} needs a rules file. Give --rules FILE.")
    rules: tuple[Rule, ...] = turn.data
    return rules


def governing(rules: Iterable[Rule], tools: Collection[str]) -> list[Rule]:
    """The rules that govern one of these tools, or every reply."""
    return [rule for rule in rules if not rule.tools or any(tool in tools for tool in rule.tools)]


def bullet_list(rules: Iterable[Rule], tools: Collection[str]) -> str:
    """A line for each rule, which opens with those of these tools that it governs."""
    lines = []
    for rule in rules:
        named = ", ".join(tool for tool in rule.tools if tool in tools)
        lines.append(f"- {named}{': ' * bool(named)}{' '.join(rule.text.split())}")
    return "\n".join(lines)
