"""Guarded traffic against the hold-out."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

from knowdo.core.results import ROUGH_BELOW, Estimate
from knowdo.guard.window import Mask, Window
from knowdo.stats.intervals import SHARE, TAIL, Bounds
from knowdo.stats.samples import apart, bounds_of

_BREAK = 20.0  # twice the log likelihood ratio; a steady share passes it in about 1 of 1,000 trails
_MOST_SPELLS = 50


@dataclass(frozen=True)
class Sides:
    """The rows to compare. If the two never ran together, they are all the guarded rows and no others."""

    guarded: Mask
    holdout: Mask

    def only(self, rows: Mask) -> "Sides":
        return Sides(self.guarded & rows, self.holdout & rows)

    @property
    def either(self) -> Mask:
        return self.guarded | self.holdout


@dataclass(frozen=True)
class Contrast:
    guarded: Estimate = field(default_factory=Estimate)
    holdout: Estimate = field(default_factory=Estimate)
    difference: Estimate = field(default_factory=Estimate)
    """Guarded minus hold-out."""

    @property
    def sign(self) -> int:
        return self.difference.above(0) - self.difference.below(0)

    @property
    def rough(self) -> bool:
        return min(self.guarded.n, self.holdout.n) < ROUGH_BELOW


@dataclass(frozen=True)
class Trial:
    reward: Contrast
    share: bool
    feedback: Contrast
    """The share of decisions with a reward, among the kinds that get any."""
    fragile: bool
    """The missing rewards could overturn a difference, if they were the worst for it."""

    @property
    def verdict(self) -> Literal["better", "worse", "inconclusive"]:
        if not self.reward.sign or (self.fragile and self.feedback.sign):
            return "inconclusive"
        return "better" if self.reward.sign > 0 else "worse"


def sides(window: Window) -> Sides:
    """The latest period with both sides and a steady share between them.

    Over a change of share, whatever else changed with time would pass for the guard's effect.
    """
    guarded, holdout = window.side("guarded"), window.side("holdout")
    rows = np.flatnonzero(guarded | holdout)
    starts = rows[np.sort(np.unique(window.units[rows], return_index=True)[1])]
    spell = _steady(holdout[starts])
    if not spell or not len(begun := starts[_overlap(holdout[starts], spell)]):
        return Sides(guarded, np.zeros_like(holdout))
    # An episode belongs where it began. Its later rows count until the settings change.
    over = spell.stop < len(starts)
    running = np.arange(len(window)) < (starts[spell.stop] if over else len(window))
    return Sides(
        *(
            own & running & np.isin(window.units, window.units[begun[own[begun]]])
            for own in (guarded, holdout)
        )
    )


def _steady(held: Mask) -> range | None:
    spells = [range(len(held))]
    for _ in range(_MOST_SPELLS):
        if not spells:
            break
        spell = spells.pop()
        if (own := held[spell.start : spell.stop]).all() or not own.any():
            continue
        if not (at := _break(own)):
            return spell
        spells += [spell[:at], spell[at:]]
    return None


def _break(held: Mask) -> int:
    """Where the share most surely changes, or 0 if it is steady."""

    def fit(hits: Any, n: Any) -> Any:
        return xlogy(hits, hits / n) + xlogy(n - hits, 1 - hits / n)

    n, total, before, hits = len(held), held.sum(), np.arange(1, len(held)), np.cumsum(held)[:-1]
    gains = 2 * (fit(hits, before) + fit(total - hits, n - before) - fit(total, n))
    return int(gains.argmax()) + 1 if gains.max() > _BREAK else 0


def _overlap(held: Mask, spell: range) -> slice:
    """A stretch of one side alone at either end may be too short to show as a break."""
    turns = spell.start + np.flatnonzero(np.diff(held[spell.start : spell.stop]))
    return slice(turns[0], turns[-1] + 2) if len(turns) > 1 else slice(0)


def contrast(
    window: Window, compared: Sides, values: NDArray[Any], bounds: Bounds = SHARE, tail: float = TAIL
) -> Contrast:
    guarded, holdout = (
        window.mean(values, own, bounds, tail) for own in (compared.guarded, compared.holdout)
    )
    return Contrast(guarded, holdout, apart(holdout, guarded))


def trial(window: Window, compared: Sides) -> Trial:
    rewards, kinds = window.numbers["reward"], window.names["kind"].codes
    fed = ~np.isnan(rewards)
    if (rewarded := fed & compared.either).any():
        compared = compared.only(np.isin(kinds, kinds[rewarded]))
    bounds = bounds_of(rewards[rewarded])
    reward = contrast(window, compared, rewards, bounds)
    found = Trial(reward, bounds == SHARE, contrast(window, compared, fed), False)
    if not reward.sign:
        return found
    worst = np.where(fed, rewards, np.where(compared.guarded == (reward.sign > 0), *bounds))
    return replace(found, fragile=contrast(window, compared, worst, bounds).sign != reward.sign)
