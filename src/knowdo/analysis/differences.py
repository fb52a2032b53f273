"""How one metric differs between two arms, and whether unread replies could overturn that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from knowdo.analysis.arms import UNREAD, Arm
from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.probes.base import Measure
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import MOST_UNREAD
from knowdo.stats import paired
from knowdo.stats.effects import combined, widened
from knowdo.stats.paired import Scored

Change = Literal["better", "worse", "not_shown", "inconclusive"]


@dataclass(frozen=True)
class Difference:
    """The three figures are over the items that could be read in both arms."""

    probe: str
    metric: str
    measure: Measure
    before: Figure
    after: Figure
    change: Figure
    gains: tuple[Estimate, Estimate]
    """The change, signed so that more is better, with every unread reply against it and then for it."""
    unread: float
    """The larger of the two arms' shares."""

    @property
    def name(self) -> str:
        return f"{self.probe}.{self.metric}"

    @property
    def gain(self) -> Estimate:
        return _signed(self.change.estimate, self.measure)

    @property
    def doubt(self) -> str:
        if self.change.estimate.value is None:
            return "No item gives a value for it in both runs."
        if self.unread > MOST_UNREAD:
            return f"{self.unread:.0%} of one run's replies could not be read."
        least, most = self.gains
        if (self.gain.above(0) and not least.above(0)) or (self.gain.below(0) and not most.below(0)):
            return "The replies that could not be read might overturn this result."
        return ""

    @property
    def status(self) -> Change:
        return status_of(self.gain, self.doubt)

    def summary(self) -> Json:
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
    if doubt:
        return "inconclusive"
    return "better" if gain.above(0) else "worse" if gain.below(0) else "not_shown"


def metrics_of(arms: Sequence[Arm]) -> list[str]:
    """The probe's measures that apply to these items. Its outcome is first, if it is among them."""
    measures = PROBES[arms[0].probe].measures
    return [
        name
        for name, measure in measures.items()
        if len({s.group for one in arms for _, s in one.scores(name) if s.value is not None})
        >= measure.groups
    ]


def compared(arms: Sequence[Arm]) -> list[str]:
    """Every way in which one of these arms can be worse: the measures, and the rest where they differ."""
    unread = any(score.value for one in arms for _, score in one.scores(UNREAD))
    unpaired = [
        name
        for name in PROBES[arms[0].probe].unpaired
        if len({_figure(one, name).estimate.value for one in arms}) > 1
    ]
    return [*metrics_of(arms), *unpaired, *[UNREAD] * unread]


def _figure(one: Arm, metric: str) -> Figure:
    return one.figures.get(metric) or Figure(Estimate())


def _apart(base: Arm, other: Arm, metric: str, comparisons: int) -> Difference:
    """Treating the runs as independent errs on the wide side, since they share their items."""
    old, new = _figure(base, metric), _figure(other, metric)
    share = old.share and new.share
    change = widened(combined({0: old.estimate, 1: new.estimate}, {0: -1, 1: 1}), comparisons, 2 - share)
    first, second, third = (Figure(one, share=share) for one in (old.estimate, new.estimate, change))
    measure = Measure(lambda record: (), "higher", share)
    return Difference(base.probe, metric, measure, first, second, third, (change, change), 0.0)


def differ(base: Arm, other: Arm, metric: str, comparisons: int = 1) -> Difference:
    measures = {UNREAD: Measure(lambda record: (), "lower"), **PROBES[base.probe].measures}
    if not (measure := measures.get(metric)):
        return _apart(base, other, metric, comparisons)
    old, new = lined_up(base, other, metric)
    read = [
        (a, b) for a, b in zip(old, new, strict=True) if a[1].value is not None and b[1].value is not None
    ]
    before, after = (paired.level([pair[side] for pair in read], measure.groups) for side in (0, 1))
    change = paired.difference(old, new, measure.groups, comparisons)
    unread = max(unread_share(old), unread_share(new))

    def gain(hopeful: bool) -> Estimate:
        if not unread:
            return _signed(change, measure)
        rise = hopeful == (measure.better == "higher")
        found = paired.difference(filled(old, not rise), filled(new, rise), measure.groups, comparisons)
        return _signed(found, measure)

    first, second, third = (Figure(estimate, share=measure.share) for estimate in (before, after, change))
    return Difference(base.probe, metric, measure, first, second, third, (gain(False), gain(True)), unread)


def lined_up(base: Arm, other: Arm, metric: str) -> tuple[list[Scored], list[Scored]]:
    """Labels that are measured can differ between models; an item labelled differently is left out."""
    old: list[Scored] = []
    new: list[Scored] = []
    for ours, theirs in zip(base.by_unit(metric), other.by_unit(metric), strict=True):
        if [score.group for _, score in ours] == [score.group for _, score in theirs]:
            old += ours
            new += theirs
    return old, new


def filled(scores: Sequence[Scored], high: bool) -> list[Scored]:
    return [(unit, score.at(high)) for unit, score in scores]


def unread_share(scores: Sequence[Scored]) -> float:
    counted = [score.unread for _, score in scores if score.value is not None or score.unread]
    return sum(counted) / len(counted) if counted else 0.0


def _signed(change: Estimate, measure: Measure) -> Estimate:
    return change if measure.better == "higher" else change.negated
