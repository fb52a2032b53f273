"""Breaks each rate down by period or by a column, and flags the differences that chance does not explain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from knowdo.core.results import Estimate
from knowdo.scans.choices.columns import DATED, format_time
from knowdo.scans.metrics import METRICS, Categorical, Numbers, Tally
from knowdo.stats.intervals import TAIL, clustered_ratio, independent_difference

_MOST_PERIODS, _UNITS_PER_PERIOD = 10, 10
_MOST_GROUPS = 12
_BUNDLES = 20_000
"""With more units than this, several share a bundle. Bundles are still independent, and keep the work small.
"""


@dataclass(frozen=True)
class FlaggedDifference:
    """A metric that clearly differs between some parts of a breakdown and all the others."""

    metric: str
    parts: range
    within: Estimate
    elsewhere: Estimate


@dataclass(frozen=True)
class Breakdown:
    """A log split into named parts, with each part's number of decisions and its rates."""

    names: Sequence[str]
    decisions: Sequence[int]
    rates: Mapping[str, Sequence[Estimate]]
    shifts: Sequence[FlaggedDifference]


def over_time(tally: Tally) -> Breakdown | None:
    """The rates in periods of about equal size, each named by its start. None if the log is too short."""
    times = tally.times
    if (times >= DATED).any():
        times = np.where(times >= DATED, times, np.nan)
    timed = ~np.isnan(times)
    count = min(_MOST_PERIODS, int(np.count_nonzero(np.bincount(tally.units[timed]))) // _UNITS_PER_PERIOD)
    if count < 2:
        return None
    known = np.sort(times[timed])
    starts = np.unique(known[np.arange(count) * len(known) // count])
    if len(starts) < 2:
        return None
    codes = np.where(timed, np.searchsorted(starts, times, "right") - 1, len(starts))
    names = [format_time(start, float(np.diff(starts).min())) for start in starts.tolist()]
    spans = [range(*ends) for ends in combinations(range(1, len(starts) + 1), 2)]
    return _break_down(
        tally, codes, names, spans, [m for m, definition in METRICS.items() if definition.per_decision], True
    )


def by_group(tally: Tally, labels: Categorical) -> Breakdown:
    """The rates for each value of a column. The rarest values are pooled into one part."""
    sizes = np.bincount(labels.codes)
    ranked = [code for code in np.argsort(-sizes, kind="stable").tolist() if sizes[code]]
    shown = ranked if len(ranked) <= _MOST_GROUPS else ranked[: _MOST_GROUPS - 1]
    places = np.full(len(sizes), len(shown))
    places[shown] = range(len(shown))
    names = [labels.names[code] or "(blank)" for code in shown] + ["(all others)"] * (
        len(shown) < len(ranked)
    )
    singles = [range(at, at + 1) for at in range(len(names) if len(names) > 2 else len(names) - 1)]
    return _break_down(tally, places[labels.codes], names, singles, list(METRICS), False)


def _break_down(
    tally: Tally,
    codes: Numbers,
    names: Sequence[str],
    candidates: Sequence[range],
    metrics: Sequence[str],
    clearest_only: bool,
) -> Breakdown:
    """The rates of each part, and which of the `candidates` (ranges of parts) differ from the rest.

    An entry whose code is past the last name is left out. With `clearest_only`, a metric gives at most one
    shift.
    """
    metrics = [
        metric for metric in metrics if tally.has(metric) and tally.counter(METRICS[metric].numerator).any()
    ]

    def sums_of(metric: str) -> Numbers:
        """The metric's sums, indexed by counter (numerator, denominator), part and bundle."""
        definition, units = METRICS[metric], tally.units_of(metric)
        width = min(int(units.max()) + 1, _BUNDLES)
        cells, size = codes * width + units % width, (len(names) + 1) * width
        sums = [
            np.bincount(cells, tally.counter(counter), size)
            for counter in (definition.numerator, definition.denominator)
        ]
        return np.reshape(sums, (2, -1, width))[:, :-1]

    tail, rates, shifts = TAIL / max(len(candidates) * len(metrics), 1), {}, []
    for metric in metrics:
        sums, bounds = sums_of(metric), tally.bounds(METRICS[metric].numerator)
        rates[metric] = [
            clustered_ratio(numerators, denominators, bounds)
            for numerators, denominators in sums.swapaxes(0, 1)
        ]
        if np.count_nonzero(sizes := sums[1].sum(axis=1)) == 1 and round(sizes.sum()) == tally.total(
            METRICS[metric].denominator
        ):
            rates[metric][int(sizes.argmax())] = tally.figure(metric).estimate  # the part is the whole
        flagged = []
        for parts in candidates:
            inside = np.isin(np.arange(len(names)), parts)
            sides = [sums[:, side].sum(axis=1) for side in (~inside, inside)]
            change = independent_difference(
                *(
                    clustered_ratio(numerators, denominators, bounds, tail)
                    for numerators, denominators in sides
                )
            )
            if change.above(0) or change.below(0):
                elsewhere, within = (
                    clustered_ratio(numerators, denominators, bounds) for numerators, denominators in sides
                )
                flagged.append((_clarity(change), FlaggedDifference(metric, parts, within, elsewhere)))
        shifts += [shift for _, shift in sorted(flagged, key=lambda pair: -pair[0])][
            : 1 if clearest_only else None
        ]
    return Breakdown(
        names,
        np.bincount(codes, tally.counter("decisions"), len(names))[: len(names)].astype(int).tolist(),
        rates,
        shifts,
    )


def _clarity(change: Estimate) -> float:
    """The size of a change relative to the width of its interval."""
    assert change.value is not None and change.low is not None and change.high is not None
    return abs(change.value) / (change.high - change.low)
