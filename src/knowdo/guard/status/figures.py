"""The figures on a guard's status page: overrides, reward and cost against the hold-out, and drift."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from knowdo.core.results import ROUGH_BELOW, Estimate, round_noise
from knowdo.core.types import Json
from knowdo.data import guard_db
from knowdo.guard.privacy import is_identifier
from knowdo.guard.settings import GuardSettings
from knowdo.guard.state.decision_log import Traffic
from knowdo.guard.status.rules import RuleStatus, read_rule_status
from knowdo.guard.status.window import MOST, Categorical, Coverage, Mask, Window, read_coverage, read_window
from knowdo.stats.gap import MAX_UNREAD
from knowdo.stats.intervals import SHARE, TAIL, Bounds, Floats, bounds_of, independent_difference

_EXAMPLES = 5
_EXAMPLE = "SELECT id, time, episode, chooser, proposed, sent, would, acts, asked FROM decisions WHERE n = ?"
_UNEVEN = 0.01  # by which the sides' shares without usage must surely differ to matter
_RECENT = 0.25
_MOST_NAMES = 12


@dataclass(frozen=True)
class Example:
    """One decision that a remedy overrode."""

    id: str
    time: float
    episode: str | None
    chooser: str
    proposed: str | None
    played: str | None
    acts: Sequence[Json]
    asked: str | None


@dataclass(frozen=True)
class Overrides:
    """What the remedies did in one kind of traffic."""

    decisions: int
    """The count leaves out requests that failed or have not ended, and turns that only follow up a result."""
    ended: int
    errors: int
    wasted_rewards: int
    """Rewards for requests that asked for the choice, and whose reply made none."""
    count: int
    rate: Estimate
    changed: Estimate
    by_remedy: Mapping[str, tuple[int, Estimate]]
    acts: Mapping[tuple[str, str], int]
    """Counts by remedy and what it did."""
    moves: Mapping[tuple[str | None, str | None], int]
    """Choices, by what was proposed and what was played."""
    failures: Mapping[str, int]
    skipped: Mapping[str, int]
    withheld: int
    withheld_rate: Estimate
    """The share of requests with tools from which a gate withheld them."""
    called_anyway: int
    """How many of those replies called a tool. In shadow, these are the calls that the gate would have
    stopped.
    """
    examples: Sequence[Example]


def overrides(db: sqlite3.Connection, window: Window, traffic: str, quoting: bool) -> Overrides:
    """Count what the remedies did. Unless `quoting`, text that was stored earlier is not shown."""
    names, ended = window.names, window.side(traffic) & window.ended
    own, rewarded = ended & window.decided, ~np.isnan(window.numbers["reward"])
    chooser = names["chooser"]
    acts, withheld = _acts(window, own)
    latest = window.numbers["n"][own & chooser.given][::-1][:_EXAMPLES]
    return Overrides(
        decisions=int(own.sum()),
        ended=int(ended.sum()),
        errors=int((ended & (window.numbers["failed"] > 0)).sum()),
        wasted_rewards=int((ended & rewarded & names["kind"].are("choice") & ~names["sent"].given).sum()),
        count=int((own & chooser.given).sum()),
        rate=window.mean(chooser.given, own),
        changed=window.mean(window.numbers["changed"], own),
        by_remedy={name: (n, window.mean(chooser.are(name), own)) for name, n in chooser.counts(own).items()},
        acts=acts,
        moves=_moves(window, own & names["kind"].are("choice")),
        failures=names["failure"].counts(ended),
        skipped=names["skipped"].counts(ended),
        withheld=int(withheld.sum()),
        withheld_rate=window.mean(withheld, own & names["kind"].are("tools")),
        called_anyway=int(np.count_nonzero(window.numbers["tool_calls"][withheld])),
        examples=[_example(db, int(n), traffic, quoting) for n in latest],
    )


def _acts(window: Window, own: Mask) -> tuple[dict[tuple[str, str], int], Mask]:
    """Count what each remedy did, and find the rows whose tools were withheld."""
    column, counts = window.names["acts"], Counter[tuple[str, str]]()
    withholding = set()
    for text, count in column.counts(own).items():
        for remedy, did in json.loads(text):
            counts[remedy, did] += count
            withholding |= {text} if did == "withheld" else set()
    withheld = np.array([name in withholding for name in column.names])[column.codes]
    return dict(counts.most_common()), own & withheld


def _moves(window: Window, own: Mask) -> dict[tuple[str | None, str | None], int]:
    proposed, played = window.names["proposed"], window.names["played"]
    pairs = Counter(zip(proposed.codes[own].tolist(), played.codes[own].tolist(), strict=True))
    return {(proposed.names[before], played.names[after]): n for (before, after), n in pairs.most_common()}


def _example(db: sqlite3.Connection, n: int, traffic: str, quoting: bool) -> Example:
    name, time, episode, chooser, proposed, sent, would, acts, asked = db.execute(_EXAMPLE, (n,)).fetchone()
    played = would if traffic == "shadow" else sent
    if not quoting:
        asked, episode = None, episode if episode and is_identifier(episode) else None
    return Example(name, time, episode, chooser, proposed, played, json.loads(acts or "[]"), asked)


@dataclass(frozen=True)
class TrialRows:
    """The guarded and hold-out rows to compare. If the two never ran together, all are guarded."""

    guarded: Mask
    holdout: Mask

    def only(self, rows: Mask) -> "TrialRows":
        """The same two sides, limited to some rows."""
        return TrialRows(self.guarded & rows, self.holdout & rows)

    @property
    def either(self) -> Mask:
        """The rows of both sides."""
        return self.guarded | self.holdout


@dataclass(frozen=True)
class Contrast:
    """A figure on the guarded side and in the hold-out, and their difference."""

    guarded: Estimate = field(default_factory=Estimate)
    holdout: Estimate = field(default_factory=Estimate)
    difference: Estimate = field(default_factory=Estimate)
    """Guarded minus hold-out."""

    @property
    def sign(self) -> int:
        """1 or -1 if the difference's interval is above or below zero, and otherwise 0."""
        return self.difference.above(0) - self.difference.below(0)

    @property
    def rough(self) -> bool:
        """Whether either side has too few units for a reliable interval."""
        return min(self.guarded.n, self.holdout.n) < ROUGH_BELOW


@dataclass(frozen=True)
class Trial:
    """The reward on the guarded side against that in the hold-out."""

    reward: Contrast
    share: bool
    feedback: Contrast
    """The share of episodes with a reward, among the kinds that get any."""
    fragile: bool
    """The missing rewards could overturn a difference, if they were the worst for it."""

    @property
    def verdict(self) -> Literal["better", "worse", "inconclusive"]:
        """Whether the guarded side earns more. A fragile difference with uneven feedback is inconclusive."""
        if not self.reward.sign or (self.fragile and self.feedback.sign):
            return "inconclusive"
        return "better" if self.reward.sign > 0 else "worse"


def sides(window: Window) -> TrialRows:
    """The rows under the latest remedies and hold-out share that had both sides.

    Across a change of share, whatever else changed with time would pass for the guard's effect.
    """
    every, trials = TrialRows(window.side("guarded"), window.side("holdout")), window.names["trial"]
    if not trials.given.any():
        return TrialRows(every.guarded, np.zeros_like(every.holdout))
    return every.only(trials.codes == trials.codes[trials.given][-1])


def contrast(
    window: Window, compared: TrialRows, values: NDArray[Any], bounds: Bounds = SHARE, tail: float = TAIL
) -> Contrast:
    """Compare the mean of some values between the two sides."""
    guarded, holdout = (
        window.mean(values, own, bounds, tail) for own in (compared.guarded, compared.holdout)
    )
    difference = independent_difference(holdout, guarded)
    if difference.value is not None and round_noise(guarded.value) == round_noise(holdout.value):
        difference = replace(difference, value=0.0)  # and not the last bits of two sums
    return Contrast(guarded, holdout, difference)


def trial(window: Window, compared: TrialRows) -> Trial:
    """Compare the rewards, and test whether the missing ones could overturn the result."""
    rewards, kinds = window.numbers["reward"], window.names["kind"].codes
    fed = ~np.isnan(rewards)
    if (rewarded := fed & compared.either).any():
        compared = compared.only(np.isin(kinds, kinds[rewarded]))
    bounds = bounds_of(rewards[rewarded])
    reward = contrast(window, compared, rewards, bounds)
    heard = np.minimum(window.summed(fed, compared.either), 1)
    found = Trial(reward, bounds == SHARE, contrast(window, compared, heard), False)
    if not reward.sign:
        return found
    worst = np.where(heard == 0, np.where(compared.guarded == (reward.sign > 0), *bounds), rewards)
    return replace(found, fragile=contrast(window, compared, worst, bounds).sign != reward.sign)


@dataclass(frozen=True)
class Spending:
    """What an episode costs on each side. A remedy can change how many requests an episode takes."""

    costs: Mapping[str, Contrast]
    """An episode's `tool_calls`, `calls`, `tokens`, `seconds` and `money`."""
    sure: Mapping[str, int]
    """The signs of the differences that still hold after correcting for their number."""
    added: Mapping[str, Estimate]
    """The `calls` and `tokens` of an episode that went on replies that the client did not get."""
    unmetered: Contrast
    comparable: bool
    """Enough usage is known, and evenly enough, to compare tokens and money."""
    length: Contrast
    """The number of requests in an episode."""


def spending(window: Window, compared: TrialRows, price: tuple[float, float] | None) -> Spending:
    """Compare the costs of an episode. `price` is for a million input and output tokens."""
    numbers, ended = window.numbers, compared.only(window.ended)
    read, written = numbers["input_tokens"], numbers["output_tokens"]
    columns = {
        "tool_calls": numbers["tool_calls"],
        "calls": numbers["calls"],
        "tokens": read + written,
        "seconds": numbers["seconds"],
        "money": (read * price[0] + written * price[1]) / 1e6 if price else np.full(len(window), np.nan),
    }
    columns = {name: window.summed(values, ended.either) for name, values in columns.items()}
    unknown = window.summed(np.isnan(read + written), ended.either)
    unmetered = contrast(window, ended, np.minimum(unknown, 1))
    uneven = unmetered.difference.above(_UNEVEN) or unmetered.difference.below(-_UNEVEN)
    comparable = not uneven and max(unmetered.guarded.value or 0, unmetered.holdout.value or 0) <= MAX_UNREAD
    costs, sure = {}, {}
    for name, values in columns.items():
        bounds = _bounds(values, ended.either)
        costs[name] = contrast(window, ended, values, bounds)
        if name in ("tokens", "money") and not comparable:
            costs[name] = replace(costs[name], difference=Estimate())
        elif costs[name].sign and (sign := contrast(window, ended, values, bounds, TAIL / len(columns)).sign):
            sure[name] = sign
    extra = {name: window.summed(numbers[f"added_{name}"], ended.guarded) for name in ("calls", "tokens")}
    added = {
        name: window.mean(own, ended.guarded, _bounds(own, ended.guarded)) for name, own in extra.items()
    }
    return Spending(costs, sure, added, unmetered, comparable, _length(window, compared))


def _length(window: Window, compared: TrialRows) -> Contrast:
    lengths = window.summed(np.ones(len(window)), compared.either & window.names["episode"].given)
    return contrast(window, compared, lengths, _bounds(lengths, compared.either))


def _bounds(values: Floats, among: Mask) -> Bounds:
    return 0.0, float(np.nanmax(values[among], initial=0.0)) or 1.0


@dataclass(frozen=True)
class Shift:
    """One measure in the recent decisions against the earlier ones."""

    measure: str
    """`proposed`, `overrides`, `class` or `reward`."""
    name: str
    """The option or class."""
    earlier: Estimate
    recent: Estimate
    share: bool
    flagged: bool


@dataclass(frozen=True)
class Drift:
    """How the latest quarter of the decisions differs from the rest."""

    traffic: str
    since: float
    """When the recent decisions begin."""
    shifts: tuple[Shift, ...]
    lagging: bool
    """The share with a reward has changed, as it does when rewards come late, so the reward is not judged."""


def drift(window: Window) -> Drift | None:
    """Look for drift within one kind of traffic, so that a change of settings is not taken for drift."""
    remedied = np.flatnonzero(~window.side("holdout"))
    traffics = window.names["traffic"]
    traffic = traffics.names[traffics.codes[remedied[-1]]] if len(remedied) else "holdout"
    rows = np.flatnonzero(own := window.side(traffic) & window.ended)
    if (count := int(len(rows) * _RECENT)) < ROUGH_BELOW:
        return None
    recent = own & (np.arange(len(window)) >= rows[-count])

    def means(values: Floats, bounds: Bounds, tail: float = TAIL) -> tuple[Estimate, Estimate]:
        return window.mean(values, own & ~recent, bounds, tail), window.mean(values, recent, bounds, tail)

    def moved(values: Floats, bounds: Bounds, tail: float) -> bool:
        change = independent_difference(*means(values, bounds, tail))
        return change.above(0) or change.below(0)

    lagging = moved(1.0 * np.isnan(window.numbers["reward"]), SHARE, TAIL)
    tried, shifts = list(_measures(window, own)), []
    for measure, name, values in tried:
        bounds = bounds_of(values[own & ~np.isnan(values)])
        flagged = not (measure == "reward" and lagging) and moved(values, bounds, TAIL / len(tried))
        shifts.append(Shift(measure, name, *means(values, bounds), bounds == SHARE, flagged))
    return Drift(traffic, float(window.numbers["time"][rows[-count]]), tuple(shifts), lagging)


def _measures(window: Window, own: Mask) -> Iterator[tuple[str, str, Floats]]:
    names, choices = window.names, window.names["choice"].codes
    if (proposing := own & names["proposed"].given).any():
        yield from _shares("proposed", names["proposed"], proposing & (choices == choices[proposing][-1]))
    yield "overrides", "", np.where(window.decided, names["chooser"].given, np.nan)
    yield from _shares("class", names["task_class"], own & names["task_class"].given)
    if not np.isnan(window.numbers["reward"][own]).all():
        yield "reward", "", window.numbers["reward"]


def _shares(measure: str, column: Categorical, among: Mask) -> Iterator[tuple[str, str, Floats]]:
    for name in list(column.counts(among))[:_MOST_NAMES]:
        yield measure, name, np.where(among, column.are(name), np.nan)


@dataclass(frozen=True)
class Period:
    """A number of decisions, and the times of the first and the last."""

    decisions: int
    start: float
    end: float


@dataclass(frozen=True)
class Status:
    """All the figures on the status page."""

    most: int
    """How many of the latest decisions were looked at, if there are that many."""
    period: Period | None
    decisions: Mapping[str, int]
    """Counts by traffic. Only requests on which a remedy acted count as guarded."""
    reach: Coverage
    unfinished: int
    overrides: Mapping[str, Overrides]
    """What the remedies did in guarded and in shadow traffic."""
    compared: Period | None
    """The period in which guarded traffic and the hold-out both ran."""
    trial: Trial
    spending: Spending
    drift: Drift | None
    rules: RuleStatus | None


def read_status(path: Path, settings: GuardSettings, price: tuple[float, float] | None) -> Status:
    """Work out the figures from the decision log at a path."""
    # Beyond keep_rows only corrected decisions are left, and they are no fair sample.
    most = min(MOST, settings.keep_rows)
    with guard_db.reading(path) as db:
        window = read_window(db, most)
        done = {
            traffic: overrides(db, window, traffic, settings.keep_text) for traffic in ("guarded", "shadow")
        }
        reached, rules = read_coverage(db, window), read_rule_status(db)
    compared = sides(window)
    return Status(
        most,
        _period(window, window.names["traffic"].given),
        {traffic: int(window.side(traffic).sum()) for traffic in get_args(Traffic)}
        | {"guarded": reached.guarded},
        reached,
        int((~window.ended).sum()),
        done,
        _period(window, compared.either) if compared.holdout.any() else None,
        trial(window, compared),
        spending(window, compared, price),
        drift(window),
        rules,
    )


def _period(window: Window, rows: Mask) -> Period | None:
    times = window.numbers["time"][rows]
    return Period(len(times), float(times[0]), float(times[-1])) if len(times) else None
