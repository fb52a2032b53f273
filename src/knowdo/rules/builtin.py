"""The rules of the rules probe's built-in cases. No two domains share a tool, so one set serves them all."""

from functools import cache
from pathlib import Path

from knowdo.rules.file import read_rules
from knowdo.rules.rule_set import RuleSet

BUILTIN_RULES = Path(__file__).with_name("builtin.toml")
"""An ordinary rules file, which a remedy can be given like any other."""


@cache
def builtin_rules() -> RuleSet:
    """The compiled rules, which are loaded once and shared."""
    return read_rules(BUILTIN_RULES).rules
