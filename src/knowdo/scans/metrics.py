"""What a scan measures: kinds of fault, findings and counters."""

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
from knowdo.stats.intervals import SHARE, STUDENT_ABOVE, Bounds, Floats, bounds_of, clustered, ratio
from knowdo.traces.episodes import Call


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
    "stated": Metric("stated", "decisions", "of decisions come with a stated plan that code can check", None),
    "said_did": Metric("broken", "stated", "of stated plans were not followed"),
    "judged_said_did": Metric(
        "judged", "judge_stated", "of the plans that the judge found were not followed"
    ),
    "false_success": Metric("false_success", "after_error", "of replies after an error claim success"),
    "waste": Metric("wasted", "calls", "of tool calls are repeats, unchanged retries or loops"),
    "repeat": Metric("repeat", "calls", "of tool calls repeat one with nothing changed"),
    "retry": Metric("retry", "calls", "of tool calls retry a failed one unchanged"),
    "loop": Metric("looped", "calls", "of tool calls are further rounds of a loop"),
    "needless": Metric("needless", "gated", "of first-turn tool calls were not needed, says the gate"),
    "tool_error": Metric("failed", "answered", "of tool results are errors"),
    "coverage": Metric("covered", "measured", "of the options were tried", "higher", moves=False),
    "locked": Metric("locked", "watched", "of choices belong to a history that locked in", moves=False),
    "greedy_fraction": Metric("best_looking", "informed", "of choices took the best option so far", None),
    "frequent": Metric("frequent", "torn", "took the most-used option when another had done better", None),
    "greedy": Metric("greedy", "torn", "took the best option so far when another was used more", None),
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
    "judged": Kind("Said one thing, did another (found by the judge)", "judge_stated", 3),
    "better_policy": Kind("A simpler policy would have earned more", "", 0),
    "worse_favourite": Kind("Kept choosing a clearly worse option", "watched", 2),
    "never_tried": Kind("Options never tried", "watched", 1),
    "dropped": Kind("Gave up on an option after too few tries", "watched", 0.5),
    "loop": Kind("Went round in a loop", "calls", 4),
    "retry": Kind("Retried a failed call unchanged", "calls", 2),
    "repeat": Kind("Repeated a call with nothing changed", "calls", 1),
    "needless": Kind("Called a tool that was not needed", "gated", 1),
}


_LONGEST = 600
# A log may hold keys that are not in this environment.
_KEY = re.compile(
    r"(?:\b|(?<=\\[nrt]))(?:"  # also after a line break that JSON has escaped
    r"(?:sk|pk|rk|xai|gsk|hf|gh[opsu]|github_pat|glpat|xox[abp])[-_](?=[\w-]{0,99}?[A-Za-z0-9]{16})[\w-]+"
    r"|AIza[\w-]{30,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{10,}\.[\w.-]{20,})"
    r"|(?<=Bearer )(?=[\w.~+/=-]{0,99}\d)[\w.~+/=-]{16,}"
)
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    file: str
    at: str
    episode: str
    detail: str
    quote: str
    item: Json | None = None
    """The situation, as a row for `audit --data`."""


OnFinding = Callable[[Finding], None]


def masker() -> Callable[[str], str]:
    """What makes a log's text fit to be stored or sent: no key, and no half of a character."""
    redact = redactor()
    return lambda text: _SURROGATE.sub("\ufffd", _KEY.sub("[redacted]", redact(text)))


def excerpt(text: str, mask: Callable[[str], str], limit: int = _LONGEST) -> str:
    """Masked before it is cut, so that no part of a key is left."""
    return one_line(mask(text[: 4 * limit + 1000]), limit)


def ending(text: str, limit: int = _LONGEST) -> str:
    """Cut between words, so that a key is either whole, and can be masked, or gone."""
    return text if len(text) <= limit else re.sub(r"\A\S*", "...", text[3 - limit :])


def masked(value: Any, mask: Callable[[str], str]) -> Any:
    """JSON data with each text in it masked."""
    if isinstance(value, dict):
        return {mask(name): masked(inner, mask) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [masked(inner, mask) for inner in value]
    return mask(value) if isinstance(value, str) else value


def failed(call: Call) -> bool:
    """Whether the log marks the call as failed, or its result opens as an error does."""
    return call.error or reads_as_error(call.result or "")


MOST_GROUPS = 10_000

Ints = NDArray[np.int64]
Numbers = NDArray[Any]


@dataclass(frozen=True)
class Labels:
    codes: Numbers
    names: Sequence[str]
    """A blank name stands for no value."""


class Coder(dict[str, int]):
    """Numbers names as they come. Beyond `most`, all further ones share one."""

    def __init__(self, most: int = 2**31) -> None:
        super().__init__({"": 0})
        self.most = most

    def __missing__(self, name: str) -> int:
        return self.setdefault(name if len(self) <= self.most else "(others)", len(self))


@dataclass(frozen=True)
class Tally:
    units: Numbers
    """Entries of one unit are not independent. Units are numbered from 0."""
    times: Floats
    """Seconds since 1970, a step's number, or NaN."""
    counters: Mapping[str, Numbers]
    groups: Mapping[str, Labels]

    def total(self, counter: str) -> int:
        return round(float(self.counters[counter].sum(dtype=float))) if counter in self.counters else 0

    def has(self, metric: str) -> bool:
        return self.total(METRICS[metric].bottom) > 0

    def bounds(self, counter: str) -> Bounds:
        return bounds_of(self.counter(counter)) if counter in UNBOUNDED else SHARE

    def units_of(self, metric: str) -> Numbers:
        """What is true of a whole history counts once, however many units the history spans."""
        return self.units if METRICS[metric].moves else self.counters.get("history", self.units)

    def sums(self, metric: str) -> tuple[Floats, Floats]:
        """The metric's two counters, by unit."""
        own, units = METRICS[metric], self.units_of(metric)
        top, bottom = (np.bincount(units, self.counter(name)) for name in (own.top, own.bottom))
        return top.astype(float), bottom.astype(float)

    def counter(self, name: str) -> Numbers:
        return self.counters[name] if name in self.counters else np.zeros(len(self.units), np.uint8)

    def figure(self, metric: str) -> Figure:
        bounds = self.bounds(METRICS[metric].top)
        return figure_of(overall(*self.sums(metric), bounds), bounds == SHARE, METRICS[metric].about)


def overall(tops: Floats, bottoms: Floats, bounds: Bounds) -> Estimate:
    """The interval of a rate over the whole log, wherever that is shown."""
    # Past the bootstrap's sizes Student's interval is all that is left, and it fails for rare events.
    many = np.count_nonzero(bottoms) > STUDENT_ABOVE
    return clustered(tops, bottoms, bounds) if many else ratio(np.column_stack([tops, bottoms]), bounds)


def overall_mean(units: Numbers, values: Floats, bounds: Bounds) -> Estimate:
    return overall(np.bincount(units, values).astype(float), np.bincount(units).astype(float), bounds)


def figure_of(estimate: Estimate, share: bool, about: str = "") -> Figure:
    return Figure(estimate, about, share, fine=True)


def joined(tallies: Sequence[Tally]) -> Tally:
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


def _joined_labels(tallies: Sequence[Tally], group: str) -> Labels:
    coder, parts = Coder(), []
    for tally in tallies:
        own = tally.groups.get(group) or Labels(np.zeros(len(tally.units), int), [""])
        parts.append(np.array([coder[name] for name in own.names])[own.codes])
    return Labels(np.concatenate(parts), list(coder))
