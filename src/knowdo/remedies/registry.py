"""The remedies, in the order in which they nest, the outermost first."""

from typing import Any

from knowdo.remedies import (
    epsilon_greedy,
    explore,
    follow_through,
    legal_actions,
    plan,
    self_consistency,
    self_correct,
    shuffle_labels,
    summary,
    tool_gate,
    try_all,
    ucb_hints,
    validate_first,
    verifier,
    workflow_memory,
)
from knowdo.remedies.base import Remedy

# What draws an action stands outermost, so that its propensity is that of the action played. What reads or
# quotes a reply stands inside shuffle-labels, so that it meets the names that the agent met.
_ALL: tuple[Remedy[Any], ...] = (
    try_all.REMEDY,
    explore.REMEDY,
    epsilon_greedy.REMEDY,
    self_consistency.REMEDY,
    shuffle_labels.REMEDY,
    summary.REMEDY,
    ucb_hints.REMEDY,
    legal_actions.REMEDY,
    follow_through.REMEDY,
    self_correct.REMEDY,
    tool_gate.REMEDY,
    workflow_memory.REMEDY,
    verifier.REMEDY,
    validate_first.REMEDY,
    plan.REMEDY,
)
REMEDIES = {remedy.name: remedy for remedy in _ALL}
