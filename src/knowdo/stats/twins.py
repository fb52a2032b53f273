"""The gap on flawed questions, where sound ones show how much of the knowing is mere suspicion."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

from knowdo.core.results import Estimate
from knowdo.stats.classes import balanced
from knowdo.stats.gap import Gap, Pair, cells, too_few
from knowdo.stats.intervals import SIGNED, pooled
from knowdo.stats.unread import share, where_acts_were_read


@dataclass(frozen=True)
class _Judged:
    unit: Hashable
    item: Hashable
    flags: tuple[float, float]
    """Whether each wording called the question flawed."""
    does: bool | None


def measure_twins(pairs: Sequence[Pair]) -> Gap:
    """`label` is true of a flawed question, and twins share an `item`.

    Knowing is balanced accuracy over both sorts. Doing, the cells and the gaps are over the flawed.
    """
    read = [
        (p, bool(p.label), p.first, p.second) for p in pairs if p.first is not None and p.second is not None
    ]
    flawed, sound = (
        [
            _Judged(p.unit, p.item, (a == label, b == label), p.does)
            for p, label, a, b in read
            if label == sort
        ]
        for sort in (True, False)
    )
    wordings = (
        balanced([(p.unit, label, float(a)) for p, label, a, _ in read]),
        balanced([(p.unit, label, float(b)) for p, label, _, b in read]),
    )
    above = bool(flawed and sound) and all(wording.above(0.5) for wording in wordings)
    acted = [q for q in flawed if q.does is not None]
    known = [(q.unit, fmean(q.flags), float(bool(q.does)), 1.0) for q in acted]
    knows = balanced([(p.unit, label, (a + b) / 2) for p, label, a, b in read])
    gap = Gap(
        knows=knows,
        does=share((p.unit, p.does) for p in pairs if p.label),
        chance=0.5 if flawed and sound else None,
        above_chance=above,
        raw=pooled((u, k * (1 - d), k) for u, k, d, _ in known) if above else Estimate(),
        net=_net(acted, sound) if above else Estimate(),
        cells=cells(known),
        wordings=wordings,
        doubt="" if above else too_few(knows),
    )
    return where_acts_were_read(gap, pairs)


def _net(flawed: Sequence[_Judged], sound: Sequence[_Judged]) -> Estimate:
    """A question's weight is its flag minus its twin's or, with no twin, minus the rate on all sound ones."""
    twins = defaultdict(list)
    for question in sound:
        twins[question.item].append(question)
    rows: list[tuple[Hashable, float, float]] = []
    for this, other in ((0, 1), (1, 0)):
        usual, lone = fmean(q.flags[this] for q in sound), []
        for q in flawed:
            shortfall = q.flags[other] - bool(q.does)
            weight = q.flags[this] - (
                fmean(t.flags[this] for t in twins[q.item]) if q.item in twins else usual
            )
            rows.append((q.unit, weight * shortfall, weight))
            lone += [] if q.item in twins else [shortfall]
        # That rate is an estimate too. These rows sum to nothing, and carry its error into the interval.
        for q in sound:
            error = (usual - q.flags[this]) / len(sound)
            rows.append((q.unit, error * sum(lone), error * len(lone)))
    return pooled(rows, SIGNED)
