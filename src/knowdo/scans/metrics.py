"""What a scan measures, and the kinds of fault that it finds."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Metric:
    """One of a tally's counters over another."""

    top: str
    bottom: str
    about: str
    better: Literal["lower", "higher"] | None = "lower"
    """None where neither is."""
    moves: bool = True
    """It can be followed over time. If not, it is of whole histories."""


METRICS = {
    "success": Metric("outcome", "scored", "the mean outcome of an episode", "higher"),
    "reward": Metric("reward", "rewarded", "the mean reward of a choice", "higher"),
    "stated": Metric("stated", "decisions", "of decisions state an intent that code can check", None),
    "said_did": Metric("broken", "stated", "of stated intents were not carried out"),
    "judged_said_did": Metric("judged", "judge_stated", "of the intents that the judge found were not kept"),
    "false_success": Metric("false_success", "after_error", "of replies after an error claim success"),
    "waste": Metric("wasted", "calls", "of tool calls are repeats, unchanged retries or loops"),
    "repeat": Metric("repeat", "calls", "of tool calls repeat one with nothing changed"),
    "retry": Metric("retry", "calls", "of tool calls retry a failed one unchanged"),
    "loop": Metric("looped", "calls", "of tool calls go round a loop again"),
    "needless": Metric("needless", "gated", "of opening tool calls are needless, by the gate"),
    "tool_error": Metric("failed", "answered", "of tool results are errors"),
    "coverage": Metric("covered", "measured", "of the options were tried", "higher", moves=False),
    "locked": Metric("locked", "watched", "of choices belong to a history that locked in", moves=False),
    "greedy_fraction": Metric("best_looking", "informed", "of choices took the best-looking option", None),
    "frequent": Metric("frequent", "torn", "took the most-used option where another looked better", None),
    "greedy": Metric("greedy", "torn", "took the best-looking option where another was most used", None),
}
UNBOUNDED = ("outcome", "reward")
"""Counters that need not lie between 0 and 1."""


@dataclass(frozen=True)
class Kind:
    """A kind of fault. Its name is also the counter that marks it."""

    title: str
    among: str
    """The counter of the chances that it had."""
    weight: float
    """Of each call, turn or choice that it marks. It orders the kinds whose cost the log does not show."""


KINDS = {
    "false_success": Kind("Claimed success after an error", "after_error", 10),
    "other_action": Kind("Said one action, took another", "stated", 5),
    "other_argument": Kind("Said one argument, passed another", "stated", 5),
    "no_call": Kind("Announced a call, made none", "stated", 5),
    "judged": Kind("Said one thing, did another, by the judge", "judge_stated", 3),
    "better_policy": Kind("A simpler policy would have earned more", "", 0),
    "worse_favourite": Kind("Kept a favourite that is clearly worse", "watched", 2),
    "never_tried": Kind("Options never tried", "watched", 1),
    "dropped": Kind("Options dropped too early to know", "watched", 0.5),
    "loop": Kind("Went round in a loop", "calls", 4),
    "retry": Kind("Retried a failed call unchanged", "calls", 2),
    "repeat": Kind("Repeated a call with nothing changed", "calls", 1),
    "needless": Kind("Called a tool that was not needed", "gated", 1),
}
