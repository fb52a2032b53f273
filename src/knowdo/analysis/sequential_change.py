"""The paired change in one rate from a baseline, with bounds that allow for stopping early."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from knowdo.analysis.arms import UNREAD, Arm
from knowdo.analysis.differences import Difference, difference_in
from knowdo.core.results import Estimate, Figure
from knowdo.runs.stopping import share_metrics, span_of
from knowdo.stats.intervals import Bounds
from knowdo.stats.paired import Score
from knowdo.stats.sequential import ClusteredScores, Design

_NO_LOSS = 0.5  # a loss lies in [-1, 1], and is tested as (1 + loss) / 2

_NO_BOUND = "The number of samples depended on the results, and this metric's interval cannot allow for that."


def _spans(pairs: Iterable[tuple[Score, Score]]) -> list[tuple[Bounds, Bounds]]:
    """What each score can be before and after, for the items to which the metric applies in both runs."""
    return [(was, now) for old, new in pairs if (was := span_of(old)) and (now := span_of(new))]


def _change_in(spans: Sequence[tuple[Bounds, Bounds]]) -> Bounds:
    """The least and the most that the mean change can be."""
    return fmean(now[0] - was[1] for was, now in spans), fmean(now[1] - was[0] for was, now in spans)


class SequentialChange:
    """Tests whether a rate's loss is under the tolerance, and whether there is a loss at all.

    Only the second test is corrected for `comparisons`, since one failure fails a check and one pass does not
    pass it.
    """

    def __init__(self, lower_is_better: bool, design: Design, tolerance: float, comparisons: int) -> None:
        self._sign, self._margin = 1 if lower_is_better else -1, (1 + tolerance) / 2
        # While few samples differ, this is the test of a rate of new faults against the tolerance.
        self._tolerated = design.test(1 - tolerance)
        self._looks_worse, self._worse = design.test(_NO_LOSS), design.test(_NO_LOSS, comparisons)
        self._losses, self._read = ClusteredScores(), list[tuple[float, float]]()

    def add(self, family: Hashable, before: Sequence[Score], after: Sequence[Score]) -> None:
        """Take in the scores of the next sample in both runs."""
        pairs = list(zip(before, after, strict=True)) if len(before) == len(after) else []
        self._read += [(a.value, b.value) for a, b in pairs if a.value is not None and b.value is not None]
        if spans := _spans(pairs):
            ends = sorted(self._sign * end for end in _change_in(spans))
            self._losses.add(family, *((1 + end) / 2 for end in ends))

    @property
    def has_pairs(self) -> bool:
        """Whether some item could be read in both runs."""
        return bool(self._read)

    @property
    def loss(self) -> float:
        """The measured loss, over the items that could be read in both runs."""
        return self._sign * fmean(new - old for old, new in self._read)

    @property
    def is_tolerated(self) -> bool:
        """Whether a loss as large as the tolerance is ruled out."""
        return self._losses.below(self._margin, self._tolerated)

    @property
    def looks_worse(self) -> bool:
        """Whether a loss is shown, without the correction."""
        return self._losses.above(_NO_LOSS, self._looks_worse)

    @property
    def is_worse(self) -> bool:
        """Whether a loss is shown."""
        return self._losses.above(_NO_LOSS, self._worse)

    @property
    def fails_early(self) -> bool:
        """Whether a loss is shown, and to be over half the tolerance. A smaller one may yet be tolerated."""
        return self.is_worse and self._losses.above((_NO_LOSS + self._margin) / 2, self._looks_worse)

    def figures(self) -> tuple[str, str, Figure]:
        """The rate before and after, formatted, and the change with its bounds."""
        before, after = map(fmean, zip(*self._read, strict=True))
        ends = sorted(
            self._sign * (2 * end - 1) for end in self._losses.bounds(self._looks_worse, self._tolerated)
        )
        change = Figure(Estimate(after - before, ends[0], ends[1], len(self._losses.families)))
        return change.number(before), change.number(after), change


def sequential_change(
    base: Arm, new: Arm, metric: str, design: Design, tolerance: float, comparisons: int
) -> SequentialChange:
    """The change in a metric over all the samples of two arms."""
    change = SequentialChange(base.measures[metric].better == "lower", design, tolerance, comparisons)
    for old, now in zip(base.by_unit(metric), new.by_unit(metric), strict=True):
        if old:
            change.add(old[0][0], [score for _, score in old], [score for _, score in now])
    return change


def sequential_difference(base: Arm, new: Arm, metric: str, comparisons: int, design: Design) -> Difference:
    """The difference that `compare` shows where a run chose its own size. Only a rate has valid bounds."""
    fixed = difference_in(base, new, metric, comparisons)
    if metric not in (*share_metrics(base.probe), UNREAD):
        return replace(fixed, caveat=_NO_BOUND)
    before, after, changes = ClusteredScores(), ClusteredScores(), ClusteredScores()
    for old, now in zip(base.by_unit(metric), new.by_unit(metric), strict=True):
        pairs = [(a, b) for (_, a), (_, b) in zip(old, now, strict=True)] if len(old) == len(now) else []
        if spans := _spans(pairs):
            family = old[0][0]
            changes.add(family, *((1 + end) / 2 for end in _change_in(spans)))
            for side, own in zip((before, after), zip(*spans, strict=True), strict=True):
                side.add(family, *map(fmean, zip(*own, strict=True)))

    def bounded(figure: Figure, bounds: Iterable[float]) -> Figure:
        if (value := figure.estimate.value) is None:
            return figure
        low, high = bounds
        return replace(figure, estimate=replace(figure.estimate, low=min(low, value), high=max(high, value)))

    alone, corrected = design.test(_NO_LOSS), design.test(_NO_LOSS, comparisons)
    found = replace(
        fixed,
        before=bounded(fixed.before, before.bounds(alone, alone)),
        after=bounded(fixed.after, after.bounds(alone, alone)),
        change=bounded(fixed.change, (2 * end - 1 for end in changes.bounds(corrected, corrected))),
    )
    return replace(found, gains=(found.gain, found.gain))  # the bounds allow for unread replies already
