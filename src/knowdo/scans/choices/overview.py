"""What a report shows of the options and of coverage."""

from dataclasses import dataclass

import numpy as np

from knowdo.core.results import Estimate
from knowdo.scans.choices.lockin import Scene
from knowdo.scans.choices.log import Log
from knowdo.scans.tally import Ints, overall_mean
from knowdo.stats.intervals import Floats
from knowdo.stats.samples import bounds_of, clustered, mean_by_unit

_MOST_OPTIONS = 40
_POINTS = 24
_BANDED = 10  # histories


@dataclass(frozen=True)
class Option:
    name: str
    count: int
    reward: Estimate


@dataclass(frozen=True)
class Curve:
    """The share of the options tried so far, by step."""

    steps: tuple[int, ...]
    agent: tuple[Estimate, ...]
    random: tuple[float, ...]


def options(log: Log, units: Ints) -> tuple[Option, ...]:
    """The most used first."""
    counts = np.bincount(log.action.codes, minlength=len(log.action.names))
    has = ~np.isnan(log.reward)
    shown = [code for code in np.argsort(-counts, kind="stable").tolist() if code in log.options]
    found, bounds = [], bounds_of(log.reward[has])
    for code in shown[:_MOST_OPTIONS]:
        own = np.flatnonzero(has & (log.action.codes == code))
        mean = overall_mean if 0 < len(own) == has.sum() else mean_by_unit
        reward = mean(units[own], log.reward[own], bounds)
        found.append(Option(log.action.names[code], int(counts[code]), reward))
    return tuple(found)


def _mean(shares: Floats) -> Estimate:
    """A band from a handful of histories would only cover the chart."""
    found = clustered(shares, np.ones(len(shares)))
    return found if found.n >= _BANDED else Estimate(found.value, n=found.n)


def curve(scene: Scene) -> Curve | None:
    """Over the histories of at least the usual length, so that every point has the same ones."""
    sizes, tried = scene.histories.sizes, scene.trials
    if not scene.judged.any():
        return None
    length = int(np.median(sizes[scene.judged]))
    long, reached = sizes >= length, scene.histories.step[tried.first]
    # Past the last new option the curve is flat, and a long flat part would hide the rise.
    length = min(length, max(100, 2 * int(reached.max())))
    steps = np.unique(np.linspace(1, length, _POINTS).astype(int)).tolist()
    size = scene.offers.size[long]
    shares = (np.bincount(tried.history, reached < step)[long] / size for step in steps)
    return Curve(
        tuple(steps),
        tuple(map(_mean, shares)),
        tuple(float((1 - (1 - 1 / size) ** step).mean()) for step in steps),
    )
