"""How each kind of fault goes with the outcome, and their order by likely cost."""

from collections.abc import Mapping
from dataclasses import dataclass

from knowdo.core.results import Estimate
from knowdo.scans.choices.study import Study
from knowdo.scans.metrics import KINDS
from knowdo.scans.tally import Numbers, Tally
from knowdo.stats.intervals import SHARE, TAIL
from knowdo.stats.samples import apart, mean_by_unit


@dataclass(frozen=True)
class Link:
    """The mean outcome with a fault, and without it where it could have occurred."""

    of_episodes: bool
    """Otherwise of choices."""
    share: bool
    affected: int
    flagged: Estimate
    others: Estimate
    loss: Estimate
    """Its interval holds for all the kinds together."""


@dataclass(frozen=True)
class Cost:
    kind: str
    findings: int
    link: Link | None
    lost: Estimate | None
    """The outcome lost over the whole log, where that is shown to be above nought."""


def ranked(counts: Mapping[str, int], tally: Tally, study: Study | None) -> list[Cost]:
    """Kinds with a loss that the log shows come first. The rest go by their count times their weight."""
    costs = []
    for kind in (kind for kind in KINDS if kind in counts):
        link = _link(kind, tally, TAIL / len(counts))
        losses = [(link.loss, link.affected)] if link else []
        if kind == "better_policy" and study:
            losses = [(policy.gain, policy.decisions) for policy in study.policies.values()]
        shown = [_times(loss, count) for loss, count in losses if loss.above(0)]
        costs.append(Cost(kind, counts[kind], link, max(shown, key=lambda loss: loss.low or 0, default=None)))
    return sorted(
        costs,
        key=lambda cost: (
            -(cost.lost.value or 0) if cost.lost else 0,
            -KINDS[cost.kind].weight * tally.total(cost.kind),
        ),
    )


def _times(loss: Estimate, count: int) -> Estimate:
    value, low, high = (count * (part or 0) for part in (loss.value, loss.low, loss.high))
    return Estimate(value, low, high, loss.n)


def _link(kind: str, tally: Tally, tail: float) -> Link | None:
    if KINDS[kind].among in ("", "watched"):
        return None  # lock-in is told from the rewards themselves, so it would go with them by construction
    flagged, could = tally.counter(kind) > 0, tally.counter(KINDS[kind].among) > 0
    scored = (flagged & (tally.counter("scored") > 0)).any()
    outcome, known = ("outcome", "scored") if scored else ("reward", "rewarded")
    has = could & (tally.counter(known) > 0)
    if not (has & flagged).any():
        return None
    bounds = tally.bounds(outcome)

    def mean(among: Numbers, tail: float = TAIL) -> Estimate:
        return mean_by_unit(tally.units[among], tally.counter(outcome)[among], bounds, tail)

    own, others = has & flagged, has & ~flagged
    loss = apart(mean(own, tail), mean(others, tail))
    whole = own.sum() == tally.total(known)
    flagged_mean = tally.figure("success" if scored else "reward").estimate if whole else mean(own)
    return Link(bool(scored), bounds == SHARE, int(own.sum()), flagged_mean, mean(others), loss)
