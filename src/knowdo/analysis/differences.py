"""The paired difference in one metric between two arms, and whether unreadable replies could overturn it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from knowdo.analysis.arms import UNREAD, Arm
from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.probes.base import Measure
from knowdo.probes.registry import PROBES
from knowdo.stats import paired
from knowdo.stats.effects import bonferroni_widen, weighted_sum
from knowdo.stats.gap import MAX_UNREAD
from knowdo.stats.paired import Scored

Change = Literal["better", "worse", "not_shown", "inconclusive"]


@dataclass(frozen=True)
class Difference:
    """One metric in a baseline and another arm. Its figures cover the items that could be read in both."""

    probe: str
    metric: str
    measure: Measure
    before: Figure
    after: Figure
    change: Figure
    gains: tuple[Estimate, Estimate]
    """The worst and best case of `gain`, with every unreadable reply counted against it and then for it."""
    unread: float
    """The share of unreadable replies, in the arm that has more of them."""
    caveat: str = ""
    """Why its interval is not valid, if it is not."""

    @property
    def name(self) -> str:
        """The metric's full name, such as `bandit.regret`."""
        return f"{self.probe}.{self.metric}"

    @property
    def gain(self) -> Estimate:
        """The change, signed so that more is better."""
        return _signed(self.change.estimate, self.measure)

    @property
    def doubt(self) -> str:
        """Why the difference cannot be trusted, or "" if it can."""
        if self.change.estimate.value is None:
            return "No item gives a value for it in both runs."
        if self.caveat:
            return self.caveat
        if self.unread > MAX_UNREAD:
            return f"{self.unread:.0%} of one run's replies could not be read or checked."
        least, most = self.gains
        if (self.gain.above(0) and not least.above(0)) or (self.gain.below(0) and not most.below(0)):
            return "The replies that could not be read might overturn this result."
        return ""

    @property
    def status(self) -> Change:
        """Whether the other arm is clearly better or worse."""
        return status_of(self.gain, self.doubt)

    def summary(self) -> Json:
        """Its entry in `summary.json`."""
        figures = {name: getattr(self, name).summary() for name in ("before", "after")}
        doubt = {"doubt": self.doubt} if self.doubt else {}
        return {
            **self.change.summary(),
            **figures,
            "better": self.measure.better,
            "status": self.status,
            **doubt,
        }


def status_of(gain: Estimate, doubt: str) -> Change:
    """The status of a change, from its interval and any reason to doubt it."""
    if doubt:
        return "inconclusive"
    return "better" if gain.above(0) else "worse" if gain.below(0) else "not_shown"


def paired_metrics(arms: Sequence[Arm]) -> list[str]:
    """The probe's paired metrics that can be measured on these items.

    Its outcome, if among them, is first.
    """
    measures = PROBES[arms[0].probe].measures
    return [
        name
        for name, measure in measures.items()
        if len({s.group for one in arms for _, s in one.scores(name) if s.value is not None})
        >= measure.groups
        and all(one.scores(name) for one in arms)  # an older run may not have stored what it takes
    ]


def comparable_metrics(arms: Sequence[Arm]) -> list[str]:
    """Every metric in which one arm could be worse: the paired ones, and any other in which they differ."""
    unread = any(score.value for one in arms for _, score in one.scores(UNREAD))
    unpaired = [
        name
        for name in PROBES[arms[0].probe].comparison.unpaired_metrics
        if len({_figure(one, name).estimate.value for one in arms}) > 1
    ]
    return [*paired_metrics(arms), *unpaired, *[UNREAD] * unread]


def _figure(one: Arm, metric: str) -> Figure:
    return one.figures.get(metric) or Figure(Estimate())


def _unpaired_difference(base: Arm, other: Arm, metric: str, comparisons: int) -> Difference:
    """The difference in a metric with no item scores.

    Treating the runs as independent widens the interval.
    """
    old, new = _figure(base, metric), _figure(other, metric)
    share = old.share and new.share
    change = bonferroni_widen(
        weighted_sum({0: old.estimate, 1: new.estimate}, {0: -1, 1: 1}), comparisons, 2 - share
    )
    before, after, difference = (Figure(one, share=share) for one in (old.estimate, new.estimate, change))
    measure = Measure(lambda record: (), "higher", share)
    return Difference(base.probe, metric, measure, before, after, difference, (change, change), 0.0)


def difference_in(base: Arm, other: Arm, metric: str, comparisons: int = 1) -> Difference:
    """The difference from `base` to `other`. Its interval is corrected for this many `comparisons`."""
    measures = {UNREAD: Measure(lambda record: (), "lower"), **base.measures}
    if not (measure := measures.get(metric)):
        return _unpaired_difference(base, other, metric, comparisons)
    old, new = aligned_scores(base, other, metric)
    readable = [
        (a, b) for a, b in zip(old, new, strict=True) if a[1].value is not None and b[1].value is not None
    ]
    before, after = (paired.mean_score([pair[side] for pair in readable], measure.groups) for side in (0, 1))
    change = paired.difference(old, new, measure.groups, comparisons)
    unread = max(unread_share(old), unread_share(new))

    def gain(best_case: bool) -> Estimate:
        if not unread:
            return _signed(change, measure)
        rise = best_case == (measure.better == "higher")
        found = paired.difference(
            fill_unread(old, not rise), fill_unread(new, rise), measure.groups, comparisons
        )
        return _signed(found, measure)

    before_figure, after_figure, change_figure = (
        Figure(estimate, share=measure.is_proportion) for estimate in (before, after, change)
    )
    return Difference(
        base.probe,
        metric,
        measure,
        before_figure,
        after_figure,
        change_figure,
        (gain(False), gain(True)),
        unread,
    )


def aligned_scores(base: Arm, other: Arm, metric: str) -> tuple[list[Scored], list[Scored]]:
    """Both arms' scores in matching order.

    A label that is measured can differ between models, and an item whose labels differ is left out.
    """
    old: list[Scored] = []
    new: list[Scored] = []
    for ours, theirs in zip(base.by_unit(metric), other.by_unit(metric), strict=True):
        if [score.group for _, score in ours] == [score.group for _, score in theirs]:
            old += ours
            new += theirs
    return old, new


@dataclass(frozen=True)
class Shift:
    """How a metric in which less is better moved, over the samples that are decided in the baseline."""

    good: int
    bad: int
    """This and `good` count the samples in the baseline."""
    spoiled: int
    mended: int
    worst_rise: float
    """The rise if every sample that is undecided in the other arm went badly."""


def shift_in(base: Arm, other: Arm, metric: str) -> Shift:
    """Count the samples that changed from `base` to `other`."""
    pairs = [
        (old.value, new)
        for (_, old), (_, new) in zip(*aligned_scores(base, other, metric), strict=True)
        if old.value is not None
    ]
    moves = Counter((old, new.value) for old, new in pairs)
    rises = [(new.at(high=True).value or 0) - old for old, new in pairs]
    bad = sum(old == 1 for old, _ in pairs)
    return Shift(len(pairs) - bad, bad, moves[0, 1], moves[1, 0], fmean(rises) if rises else 0.0)


def fill_unread(scores: Sequence[Scored], high: bool) -> list[Scored]:
    """The scores with each unreadable reply counted at its highest possible value, or at its lowest."""
    return [(unit, score.at(high)) for unit, score in scores]


def unread_share(scores: Sequence[Scored]) -> float:
    """The share of these scores that comes from unreadable replies."""
    counted = [score.unread for _, score in scores if score.value is not None or score.unread]
    return sum(counted) / len(counted) if counted else 0.0


def _signed(change: Estimate, measure: Measure) -> Estimate:
    return change if measure.better == "higher" else change.negated
