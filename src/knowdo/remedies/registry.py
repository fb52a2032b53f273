"""Every remedy, in the order in which remedies wrap an agent, the outermost first."""

from typing import Any

from knowdo.data.entry_points import load_plugins
from knowdo.remedies import (
    adaptive,
    best_of_n,
    cognitive_tools,
    decompose,
    epsilon_greedy,
    explore,
    follow_through,
    legal_actions,
    plan,
    prompt_patch,
    rule_check,
    rule_reminder,
    self_check,
    self_consistency,
    self_correct,
    self_rag,
    self_refine,
    shuffle_labels,
    summary,
    tool_gate,
    tree_search,
    try_all,
    ucb_hints,
    validate_first,
    verifier,
    workflow_memory,
)
from knowdo.remedies.base import Remedy

# The rules come first, so that no other remedy can undo them. Remedies that draw an action at random come
# next, so that the logged propensity is that of the action played. Those that read or quote a reply come
# after shuffle-labels, so that they see the agent's labels.
_ALL: tuple[Remedy[Any], ...] = (
    rule_check.REMEDY,
    try_all.REMEDY,
    explore.REMEDY,
    epsilon_greedy.REMEDY,
    adaptive.REMEDY,
    self_consistency.REMEDY,
    shuffle_labels.REMEDY,
    summary.REMEDY,
    ucb_hints.REMEDY,
    legal_actions.REMEDY,
    follow_through.REMEDY,
    self_correct.REMEDY,
    prompt_patch.REMEDY,
    self_check.REMEDY,
    tool_gate.REMEDY,
    workflow_memory.REMEDY,
    rule_reminder.REMEDY,
    verifier.REMEDY,
    validate_first.REMEDY,
    plan.REMEDY,
    self_rag.REMEDY,
    decompose.REMEDY,
    best_of_n.REMEDY,
    self_refine.REMEDY,
    cognitive_tools.REMEDY,
    tree_search.REMEDY,
)
REMEDIES = {remedy.name: remedy for remedy in _ALL}
REMEDIES |= load_plugins("knowdo.remedies", Remedy, REMEDIES)
