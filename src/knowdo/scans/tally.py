"""A scan's counters, with one entry for each episode of a trace and each row of a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knowdo.core.results import Estimate, Figure
from knowdo.scans.metrics import METRICS, UNBOUNDED
from knowdo.stats.intervals import SHARE, STUDENT_ABOVE, Bounds, Floats, ratio
from knowdo.stats.samples import bounds_of, clustered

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
