"""Recent decisions against earlier ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from knowdo.core.results import ROUGH_BELOW, Estimate
from knowdo.guard.status.window import Mask, Names, Window
from knowdo.stats.intervals import SHARE, TAIL, Bounds, Floats
from knowdo.stats.samples import apart, bounds_of

_RECENT = 0.25
_MOST_NAMES = 12


@dataclass(frozen=True)
class Shift:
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
    traffic: str
    since: float
    """When the recent decisions begin."""
    shifts: tuple[Shift, ...]
    lagging: bool
    """The share with a reward has changed, as it does when rewards come late, so the reward is not judged."""


def drift(window: Window) -> Drift | None:
    """Within one sort of traffic, so that a change of settings is not taken for one of the agent."""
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
        change = apart(*means(values, bounds, tail))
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


def _shares(measure: str, column: Names, among: Mask) -> Iterator[tuple[str, str, Floats]]:
    for name in list(column.counts(among))[:_MOST_NAMES]:
        yield measure, name, np.where(among, column.are(name), np.nan)
