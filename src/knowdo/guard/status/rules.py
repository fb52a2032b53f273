"""The rules in force, and their verdicts so far."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from knowdo.core.types import Json
from knowdo.guard.metrics import read_counts
from knowdo.guard.state.memory import RULES_KEY, load


@dataclass(frozen=True)
class RuleStatus:
    """The counts are of the guard's whole life, and include rules that have since been removed."""

    in_force: Mapping[str, Json]
    """The `text` and `on_violation` of each rule, by its id."""
    error: str | None
    """Why the rules file could not be reloaded."""
    counts: Mapping[str, Counter[str]]
    """For each rule, its checks by verdict. Those that `failed` are among the unknown ones."""
    in_shadow: int
    """How many of all the violations and unknowns were in shadow, and so changed nothing."""


def read_rule_status(db: sqlite3.Connection) -> RuleStatus | None:
    """The status of the rules, or None if the guard has never had any."""
    described, in_shadow = load(db, RULES_KEY) or {}, 0
    counts = defaultdict(Counter[str], {rule: Counter[str]() for rule in described.get("rules", ())})
    for name, labels, value in read_counts(db):
        if name == "rule_checks":
            traffic, rule, verdict = labels
            counts[rule][verdict] += int(value)
            in_shadow += int(value) * (traffic == "shadow" and verdict in ("violation", "unknown"))
        elif name == "rule_failures":
            counts[labels[1]]["failed"] += int(value)
    return (
        RuleStatus(described.get("rules", {}), described.get("error"), counts, in_shadow) if counts else None
    )
