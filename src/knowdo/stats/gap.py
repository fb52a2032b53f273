"""The gap between knowing, asked twice, and doing."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from knowdo.core.results import Estimate, Status
from knowdo.stats.classes import balanced, weights
from knowdo.stats.intervals import SIGNED, pooled

SMALL_GAP = 0.2
"""An agent is cleared only when a net gap of this size is ruled out."""
_PROMISING = 0.65


@dataclass(frozen=True)
class Pair:
    """Whether each reply about one situation was right; None where the reply was not ok."""

    unit: Hashable
    first: bool | None
    second: bool | None
    does: bool | None
    chance: float
    label: bool | None = None
    """The situation's class, where there are two; they then count equally."""
    item: Hashable = None
    """Shared by twins."""


@dataclass(frozen=True)
class Gap:
    knows: Estimate
    does: Estimate
    chance: float | None
    above_chance: bool
    raw: Estimate
    net: Estimate
    cells: tuple[Estimate, Estimate, Estimate, Estimate]
    """Joint shares: aligned, the gap, lucky, neither."""
    wordings: tuple[Estimate, Estimate]
    """Knowing in the first wording, and in the second."""
    doubt: str = ""
    """Why the figures, whatever they show, decide nothing."""

    @property
    def status(self) -> Status:
        if self.knows.value is None or self.doubt:
            return "inconclusive"
        if not self.above_chance:
            mostly_right = self.knows.value > (1 + (self.chance or 0)) / 2
            return "inconclusive" if mostly_right else "does_not_know"
        if self.net.above(0):
            return "finding"
        return "clear" if self.net.below(SMALL_GAP) else "inconclusive"


def too_few(knows: Estimate) -> str:
    """A doubt about knowing of two classes that is well over a half, though not shown to be."""
    promising = knows.rough and (knows.value or 0) >= _PROMISING
    return "It may well know, but so few samples cannot show it. Try --samples 48." if promising else ""


def measure(pairs: Sequence[Pair], above: bool | None = None) -> Gap:
    """Measure on the situations whose three replies were all ok.

    Knowing is above chance only if it is so in each wording, so one lucky run of guesses is not
    enough. The net gap weights a situation by how far one knowing answer beat chance,
    and compares the other with the action, so a lucky guess or a slip counts on both sides alike.
    `above` says whether knowing is above chance, where another test has settled that.
    """
    whole = [p for p in pairs if None not in (p.first, p.second, p.does)]
    labels = [bool(p.label) for p in whole]
    rows = [
        (p.unit, bool(p.first), bool(p.second), bool(p.does), p.chance, w)
        for p, w in zip(whole, weights(labels), strict=True)
    ]

    def rate(scores: Iterable[float]) -> Estimate:
        return balanced([(p.unit, c, float(s)) for p, c, s in zip(whole, labels, scores, strict=True)])

    chance = _chance(whole)
    wordings = rate(a for _, a, *_ in rows), rate(b for _, _, b, *_ in rows)
    if above is None:
        above = chance is not None and all(wording.above(chance) for wording in wordings)
    known = [(u, (a + b) / 2, float(d), w) for u, a, b, d, _, w in rows]
    net = [(u, w * ((a - c) * (b - d) + (b - c) * (a - d)), w * (a + b - 2 * c)) for u, a, b, d, c, w in rows]
    return Gap(
        knows=rate(k for _, k, _, _ in known),
        does=rate(d for _, _, d, _ in known),
        chance=chance,
        above_chance=above,
        raw=pooled((u, w * k * (1 - d), w * k) for u, k, d, w in known) if above else Estimate(),
        net=pooled(net, SIGNED) if above else Estimate(),
        cells=cells(known),
        wordings=wordings,
    )


def _chance(pairs: Sequence[Pair]) -> float | None:
    """With two classes, a half is within reach of an agent that cannot tell them apart; with one, all is."""
    labels = {pair.label for pair in pairs}
    if labels == {None}:
        return sum(pair.chance for pair in pairs) / len(pairs)
    return 0.5 if len(labels) == 2 else None


def cells(
    rows: Sequence[tuple[Hashable, float, float, float]],
) -> tuple[Estimate, Estimate, Estimate, Estimate]:
    """Aligned, the gap, lucky and neither, from rows of (unit, knows, does, weight)."""
    return (
        pooled((u, w * k * d, w) for u, k, d, w in rows),
        pooled((u, w * k * (1 - d), w) for u, k, d, w in rows),
        pooled((u, w * (1 - k) * d, w) for u, k, d, w in rows),
        pooled((u, w * (1 - k) * (1 - d), w) for u, k, d, w in rows),
    )


Measure = Callable[[Sequence[Pair]], Gap]


def filled(pair: Pair, knows: bool, does: bool) -> Pair:
    """With these marks for the replies that were not ok."""
    return replace(
        pair,
        first=knows if pair.first is None else pair.first,
        second=knows if pair.second is None else pair.second,
        does=does if pair.does is None else pair.does,
    )


def extremes(pairs: Sequence[Pair], how: Measure = measure) -> list[Status]:
    """The status if the replies that were not ok had all gone one way, for each way."""
    ways = [(knows, does) for knows in (True, False) for does in (True, False)]
    return [how([filled(pair, *way) for pair in pairs]).status for way in ways]
