"""Each rate over time and by a column, with the changes and differences that chance does not explain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from knowdo.core.results import Estimate
from knowdo.scans.choices.cells import DATED, written
from knowdo.scans.metrics import METRICS, Labels, Numbers, Tally
from knowdo.stats.intervals import TAIL, clustered, independent_difference

_MOST_PERIODS, _UNITS_A_PERIOD = 10, 10
_MOST_GROUPS = 12
_BUNDLES = 20_000
"""Beyond this many, units are bundled, which keeps them independent and the work small."""


@dataclass(frozen=True)
class Shift:
    """Some of the parts against all the others."""

    metric: str
    parts: range
    within: Estimate
    elsewhere: Estimate


@dataclass(frozen=True)
class Breakdown:
    names: Sequence[str]
    decisions: Sequence[int]
    rates: Mapping[str, Sequence[Estimate]]
    shifts: Sequence[Shift]


def over_time(tally: Tally) -> Breakdown | None:
    """Periods hold about equally many entries, and are named by their starts."""
    times = tally.times
    if (times >= DATED).any():
        times = np.where(times >= DATED, times, np.nan)
    timed = ~np.isnan(times)
    count = min(_MOST_PERIODS, int(np.count_nonzero(np.bincount(tally.units[timed]))) // _UNITS_A_PERIOD)
    if count < 2:
        return None
    known = np.sort(times[timed])
    starts = np.unique(known[np.arange(count) * len(known) // count])
    if len(starts) < 2:
        return None
    codes = np.where(timed, np.searchsorted(starts, times, "right") - 1, len(starts))
    names = [written(start, float(np.diff(starts).min())) for start in starts.tolist()]
    spells = [range(*ends) for ends in combinations(range(1, len(starts) + 1), 2)]
    return _broken_down(tally, codes, names, spells, [m for m, own in METRICS.items() if own.moves], True)


def by_group(tally: Tally, labels: Labels) -> Breakdown:
    sizes = np.bincount(labels.codes)
    ranked = [code for code in np.argsort(-sizes, kind="stable").tolist() if sizes[code]]
    shown = ranked if len(ranked) <= _MOST_GROUPS else ranked[: _MOST_GROUPS - 1]
    places = np.full(len(sizes), len(shown))
    places[shown] = range(len(shown))
    names = [labels.names[code] or "(blank)" for code in shown] + ["(all others)"] * (
        len(shown) < len(ranked)
    )
    singles = [range(at, at + 1) for at in range(len(names) if len(names) > 2 else len(names) - 1)]
    return _broken_down(tally, places[labels.codes], names, singles, list(METRICS), False)


def _broken_down(
    tally: Tally,
    codes: Numbers,
    names: Sequence[str],
    tried: Sequence[range],
    metrics: Sequence[str],
    one: bool,
) -> Breakdown:
    """A code past the last name is left out. With `one`, each metric gives only its clearest shift."""
    metrics = [metric for metric in metrics if tally.has(metric) and tally.counter(METRICS[metric].top).any()]

    def summed(metric: str) -> Numbers:
        """By counter, part and bundle."""
        own, units = METRICS[metric], tally.units_of(metric)
        width = min(int(units.max()) + 1, _BUNDLES)
        cells, size = codes * width + units % width, (len(names) + 1) * width
        sums = [np.bincount(cells, tally.counter(counter), size) for counter in (own.top, own.bottom)]
        return np.reshape(sums, (2, -1, width))[:, :-1]

    tail, rates, shifts = TAIL / max(len(tried) * len(metrics), 1), {}, []
    for metric in metrics:
        sums, bounds = summed(metric), tally.bounds(METRICS[metric].top)
        rates[metric] = [clustered(tops, bottoms, bounds) for tops, bottoms in sums.swapaxes(0, 1)]
        if np.count_nonzero(held := sums[1].sum(axis=1)) == 1 and round(held.sum()) == tally.total(
            METRICS[metric].bottom
        ):
            rates[metric][int(held.argmax())] = tally.figure(metric).estimate  # the part is the whole
        found = []
        for parts in tried:
            inside = np.isin(np.arange(len(names)), parts)
            sides = [sums[:, side].sum(axis=1) for side in (~inside, inside)]
            change = independent_difference(
                *(clustered(tops, bottoms, bounds, tail) for tops, bottoms in sides)
            )
            if change.above(0) or change.below(0):
                elsewhere, within = (clustered(tops, bottoms, bounds) for tops, bottoms in sides)
                found.append((_clarity(change), Shift(metric, parts, within, elsewhere)))
        shifts += [shift for _, shift in sorted(found, key=lambda pair: -pair[0])][: 1 if one else None]
    return Breakdown(
        names,
        np.bincount(codes, tally.counter("decisions"), len(names))[: len(names)].astype(int).tolist(),
        rates,
        shifts,
    )


def _clarity(change: Estimate) -> float:
    assert change.value is not None and change.low is not None and change.high is not None
    return abs(change.value) / (change.high - change.low)
