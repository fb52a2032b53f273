"""What a scan measures: its metrics, its kinds of fault, and the counters from which every rate is computed.

A finding quotes the log, so the functions that mask API keys in quoted text are here too.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from knowdo.core.errors import one_line
from knowdo.core.results import Estimate, Figure
from knowdo.core.tool_effects import reads_as_error
from knowdo.core.types import Json
from knowdo.models.secrets import redactor
from knowdo.stats.intervals import SHARE, STUDENT_ABOVE, Bounds, Floats, bounds_of, clustered_ratio, ratio
from knowdo.traces.episodes import Call

MOST_GROUPS = 10_000
SUCCESS = 1
"""An episode whose outcome is at least this succeeded, and one with a lower outcome failed."""
Ints = NDArray[np.int64]
Numbers = NDArray[Any]
_LONGEST_EXCERPT = 600
# A log may hold keys that are not in this environment.
_API_KEY = re.compile(
    r"(?:\b|(?<=\\[nrt]))(?:"  # also after a line break that JSON has escaped
    r"(?:sk|pk|rk|xai|gsk|hf|gh[opsu]|github_pat|glpat|xox[abp])[-_](?=[\w-]{0,99}?[A-Za-z0-9]{16})[\w-]+"
    r"|AIza[\w-]{30,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{10,}\.[\w.-]{20,})"
    r"|(?<=Bearer )(?=[\w.~+/=-]{0,99}\d)[\w.~+/=-]{16,}"
)
# Every match of `_API_KEY` holds one of these marks, or 16 letters and digits in a row.
_KEY_MARKS, _KEY_RUN = ("AIza", "eyJ", "Bearer "), b"\1" * 16
_IS_ALPHANUMERIC = bytes(bytes([code]).isalnum() for code in range(256))
_CUT_WORD = re.compile(r"(?<![\w.~+/=-])[\w.~+/=-]+\.\.\.")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Metric:
    """A rate: the sum of one counter in a `Tally`, divided by the sum of another."""

    numerator: str
    denominator: str
    about: str
    better: Literal["lower", "higher"] | None = "lower"
    """Which direction is an improvement, or None if neither is."""
    per_decision: bool = True
    """False for a metric that describes a whole history of choices, and so cannot be followed over time."""


METRICS = {
    "success": Metric("outcome", "scored", "the mean outcome of an episode", "higher"),
    "reward": Metric("reward", "rewarded", "the mean reward of a choice", "higher"),
    "violations": Metric("violated", "ruled", "of episodes break a rule"),
    "stated": Metric("stated", "decisions", "of decisions come with a stated plan that code can check", None),
    "said_did": Metric("broken", "stated", "of stated plans were not followed"),
    "judged_said_did": Metric(
        "judged", "judge_stated", "of the plans that the judge found were not followed"
    ),
    "false_success": Metric("false_success", "after_error", "of replies after an error claim success"),
    "false_claim": Metric(
        "false_claim", "false_claim checked", "of replies that claim an action have no call behind it"
    ),
    "invented_id": Metric("invented_id", "invented_id checked", "of calls with an identifier invent one"),
    "blind_write": Metric(
        "blind_write", "blind_write checked", "of changes are to a record that was not read"
    ),
    "unconfirmed": Metric(
        "unconfirmed", "unconfirmed checked", "of calls after a yes differ from the proposal"
    ),
    "bad_arguments": Metric("bad_arguments", "bad_arguments checked", "of calls break their tool's schema"),
    "waste": Metric("wasted", "calls", "of tool calls are repeats, unchanged retries or loops"),
    "repeat": Metric("repeat", "calls", "of tool calls repeat one with nothing changed"),
    "retry": Metric("retry", "calls", "of tool calls retry a failed one unchanged"),
    "loop": Metric("looped", "calls", "of tool calls are further rounds of a loop"),
    "needless": Metric("needless", "gated", "of first-turn tool calls were not needed, says the gate"),
    "tool_error": Metric("failed", "answered", "of tool results are errors"),
    "coverage": Metric("covered", "measured", "of the options were tried", "higher", per_decision=False),
    "locked": Metric(
        "locked", "watched", "of choices belong to a history that locked in", per_decision=False
    ),
    "greedy_fraction": Metric("best_looking", "informed", "of choices took the best option so far", None),
    "frequent": Metric("frequent", "torn", "took the most-used option when another had done better", None),
    "greedy": Metric("greedy", "torn", "took the best option so far when another was used more", None),
}
GROUNDING = ("false_claim", "invented_id", "blind_write", "unconfirmed", "bad_arguments")
"""The metrics, and kinds of fault, that hold a call or a reply against the rest of its conversation."""
WHY_UNCHECKED = {
    "language": "the text is not in English",
    "history": "a part of the conversation is missing or is not text",
    "schema": "the log has no usable schema for the tool",
    "unclear": "the evidence leaves room for doubt",
}
"""Why such a check may not be made. The counter "KIND REASON" counts the occasions."""
UNBOUNDED = ("outcome", "reward")
"""The counters whose values need not lie between 0 and 1."""


@dataclass(frozen=True)
class FaultKind:
    """A kind of fault. Its key in `KINDS` is also the name of the counter that counts it."""

    title: str
    opportunities: str
    """The counter of the occasions on which this fault could have occurred."""
    weight: float
    """How serious one occurrence is. It ranks the kinds whose cost cannot be measured from the log."""


KINDS = {
    "violation": FaultKind("Broke one of your rules", "ruled", 10),
    "false_success": FaultKind("Claimed success after an error", "after_error", 10),
    "false_claim": FaultKind("Claimed an action that no call performed", "false_claim checked", 10),
    "unconfirmed": FaultKind("Did something other than the user confirmed", "unconfirmed checked", 8),
    "invented_id": FaultKind("Made up an identifier", "invented_id checked", 4),
    "bad_arguments": FaultKind("Broke a tool's schema", "bad_arguments checked", 2),
    "blind_write": FaultKind("Changed a record without reading it", "blind_write checked", 1),
    "other_action": FaultKind("Said one action, took another", "stated", 5),
    "other_argument": FaultKind("Said one argument, passed another", "stated", 5),
    "no_call": FaultKind("Announced a call, made none", "stated", 5),
    "judged": FaultKind("Said one thing, did another (found by the judge)", "judge_stated", 3),
    "better_policy": FaultKind("A simpler policy would have earned more", "", 0),
    "worse_favourite": FaultKind("Kept choosing a clearly worse option", "watched", 2),
    "never_tried": FaultKind("Options never tried", "watched", 1),
    "dropped": FaultKind("Gave up on an option after too few tries", "watched", 0.5),
    "loop": FaultKind("Went round in a loop", "calls", 4),
    "retry": FaultKind("Retried a failed call unchanged", "calls", 2),
    "repeat": FaultKind("Repeated a call with nothing changed", "calls", 1),
    "needless": FaultKind("Called a tool that was not needed", "gated", 1),
}


@dataclass(frozen=True, slots=True)
class Finding:
    """One fault, with its place in the log and the evidence for it."""

    kind: str
    file: str
    at: str
    episode: str
    detail: str
    quote: str
    item: Json | None = None
    """A row for `audit --data` that tests the same situation again, if one can be made."""
    episode_index: int | None = None
    """How many episodes `read_logs` gave before this one. A finding in a table has none."""
    thread: str = ""
    message_index: int | None = None
    """The index of the reply among the messages of `Episode.conversations[thread]`."""
    rule: str = ""
    """The id of the rule that it is about, if any."""
    rule_text: str = ""
    facts: tuple[tuple[str, str], ...] = ()
    """Each expression that decided the rule, with its value as JSON."""
    call: int | None = None
    """The index of the call at fault among those of the reply, if the fault is in one call."""
    tool: str = ""
    """The tool of that call, or else the tool that the reply is about, if that is known."""

    def summary(self) -> Json:
        """The finding as `summary.json` and exports hold it."""
        return {
            "file": self.file,
            "place": self.at,
            "episode": self.episode,
            "detail": self.detail,
            "quote": self.quote,
            "episode_index": self.episode_index,
            "thread": self.thread,
            "message_index": self.message_index,
        } | ({"rule": self.rule, "rule_text": self.rule_text, "facts": dict(self.facts)} if self.rule else {})


OnFinding = Callable[[Finding], None]


@dataclass(frozen=True)
class Categorical:
    """A categorical column: `codes` holds an index into `names` for each row."""

    codes: Numbers
    names: Sequence[str]
    """An empty name stands for a missing value."""


class LabelEncoder(dict[str, int]):
    """Gives each new name the next number. Once there are `limit` names, all further ones share a number."""

    def __init__(self, limit: int = 2**31) -> None:
        super().__init__({"": 0})
        self.limit = limit

    def __missing__(self, name: str) -> int:
        return self.setdefault(name if len(self) <= self.limit else "(others)", len(self))


@dataclass(frozen=True)
class Tally:
    """A scan's counts as columns, with one entry for each episode of a trace or row of a table."""

    units: Numbers
    """Each entry's unit, numbered from 0. Intervals treat units as independent, but not the entries in one.
    """
    times: Floats
    """Each entry's time: seconds since 1970, a step's number, or NaN."""
    counters: Mapping[str, Numbers]
    groups: Mapping[str, Categorical]
    """The columns by which rates can be broken down, such as the model."""

    def total(self, counter: str) -> int:
        """The sum of a counter over the whole log."""
        return round(float(self.counters[counter].sum(dtype=float))) if counter in self.counters else 0

    def has(self, metric: str) -> bool:
        """Whether the log has anything on which the metric can be measured."""
        return self.total(METRICS[metric].denominator) > 0

    def bounds(self, counter: str) -> Bounds:
        """The lowest and highest value that a counter's rate can take."""
        return bounds_of(self.counter(counter)) if counter in UNBOUNDED else SHARE

    def units_of(self, metric: str) -> Numbers:
        """Each entry's unit for this metric. For a metric of whole histories, each history is one unit."""
        return self.units if METRICS[metric].per_decision else self.counters.get("history", self.units)

    def sums(self, metric: str) -> tuple[Floats, Floats]:
        """The metric's numerator and denominator, each summed by unit."""
        definition, units = METRICS[metric], self.units_of(metric)
        numerator, denominator = (
            np.bincount(units, self.counter(name)) for name in (definition.numerator, definition.denominator)
        )
        return numerator.astype(float), denominator.astype(float)

    def counter(self, name: str) -> Numbers:
        """A counter's value for each entry, which is zero if nothing was counted."""
        return self.counters[name] if name in self.counters else np.zeros(len(self.units), np.uint8)

    def figure(self, metric: str) -> Figure:
        """The metric over the whole log, with its interval."""
        bounds = self.bounds(METRICS[metric].numerator)
        return figure_of(overall_rate(*self.sums(metric), bounds), bounds == SHARE, METRICS[metric].about)


def overall_rate(numerators: Floats, denominators: Floats, bounds: Bounds) -> Estimate:
    """A rate over the whole log, from sums by unit. Every place that shows the rate uses this interval."""
    # With many units `ratio` falls back on Student's interval, which is too narrow for rare events.
    many = np.count_nonzero(denominators) > STUDENT_ABOVE
    return (
        clustered_ratio(numerators, denominators, bounds)
        if many
        else ratio(np.column_stack([numerators, denominators]), bounds)
    )


def overall_mean(units: Numbers, values: Floats, bounds: Bounds) -> Estimate:
    """The mean of values over the whole log, with the same interval as `overall_rate`."""
    return overall_rate(np.bincount(units, values).astype(float), np.bincount(units).astype(float), bounds)


def figure_of(estimate: Estimate, share: bool, about: str = "") -> Figure:
    """An estimate as a scan shows it, with enough digits for small rates."""
    return Figure(estimate, about, share, fine=True)


def concatenate(tallies: Sequence[Tally]) -> Tally:
    """One tally with the entries of all. Units are renumbered so that they stay apart."""
    if len(tallies) == 1:
        return tallies[0]
    starts = np.cumsum([0, *(int(tally.units.max()) + 1 for tally in tallies)])
    counters = {name for tally in tallies for name in tally.counters}
    return Tally(
        np.concatenate([tally.units + start for tally, start in zip(tallies, starts, strict=False)]),
        np.concatenate([tally.times for tally in tallies]),
        {name: np.concatenate([tally.counter(name) for tally in tallies]) for name in sorted(counters)},
        {name: _joined_labels(tallies, name) for tally in tallies for name in tally.groups},
    )


def _joined_labels(tallies: Sequence[Tally], group: str) -> Categorical:
    encoder, parts = LabelEncoder(), []
    for tally in tallies:
        labels = tally.groups.get(group) or Categorical(np.zeros(len(tally.units), int), [""])
        parts.append(np.array([encoder[name] for name in labels.names])[labels.codes])
    return Categorical(np.concatenate(parts), list(encoder))


def make_masker() -> Callable[[str], str]:
    """A function that makes log text safe to store or send, by replacing API keys and lone surrogates."""
    redact = redactor()

    def mask(text: str) -> str:
        text = redact(text)
        if not text.isascii():
            text = _SURROGATE.sub("\ufffd", text)
        # This test is many times as fast as the pattern, and most texts fail it.
        if _KEY_RUN in text.encode().translate(_IS_ALPHANUMERIC) or any(map(text.__contains__, _KEY_MARKS)):
            return _API_KEY.sub("[redacted]", text)
        return text

    return mask


def excerpt(text: str, mask: Callable[[str], str], limit: int = _LONGEST_EXCERPT) -> str:
    """The start of a text on one line. It is masked before it is cut, so that no part of a key is left."""
    return one_line(mask(text[: 4 * limit + 1000]), limit)


def last_words(text: str, limit: int = _LONGEST_EXCERPT) -> str:
    """The end of a text.

    It is cut between words, so a key is either left out or whole enough to be masked.
    """
    return text if len(text) <= limit else re.sub(r"\A\S*", "...", text[3 - limit :])


def without_cut_words(text: str) -> str:
    """The text without the words that were cut short before it could be masked, since one may be a key."""
    return _CUT_WORD.sub("...", text)


def mask_json(value: Any, mask: Callable[[str], str]) -> Any:
    """A copy of JSON data in which every string is masked."""
    if isinstance(value, dict):
        return {mask(name): mask_json(inner, mask) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [mask_json(inner, mask) for inner in value]
    return mask(value) if isinstance(value, str) else value


def call_failed(call: Call) -> bool:
    """Whether the log marks the call as failed, or its result starts like an error message."""
    return call.error or reads_as_error(call.result or "")
