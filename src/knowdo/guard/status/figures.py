"""The numbers on a running guard's status page."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from knowdo.guard.settings import GuardSettings
from knowdo.guard.state import store
from knowdo.guard.state.entry import Traffic
from knowdo.guard.status.drift import Drift, drift
from knowdo.guard.status.overrides import Overrides, overrides
from knowdo.guard.status.reach import Reach, reach
from knowdo.guard.status.spending import Spending, spending
from knowdo.guard.status.trial import Trial, sides, trial
from knowdo.guard.status.window import MOST, Mask, Window, latest


@dataclass(frozen=True)
class Period:
    decisions: int
    start: float
    end: float


@dataclass(frozen=True)
class Status:
    most: int
    """The latest decisions that were looked at, if there are that many."""
    period: Period | None
    decisions: Mapping[str, int]
    """By traffic. Only those in which a remedy acted count as guarded."""
    reach: Reach
    unfinished: int
    overrides: Mapping[str, Overrides]
    """For guarded and for shadow traffic."""
    compared: Period | None
    """In which guarded traffic and the hold-out both ran."""
    trial: Trial
    spending: Spending
    drift: Drift | None


def status(path: Path, settings: GuardSettings, price: tuple[float, float] | None) -> Status:
    # Beyond keep_rows only corrected decisions are left, and they are no fair sample.
    most = min(MOST, settings.keep_rows)
    with store.reading(path) as db:
        window = latest(db, most)
        done = {
            traffic: overrides(db, window, traffic, settings.keep_text) for traffic in ("guarded", "shadow")
        }
        reached = reach(db, window)
    compared = sides(window)
    return Status(
        most,
        _period(window, window.names["traffic"].given),
        {traffic: int(window.side(traffic).sum()) for traffic in get_args(Traffic)}
        | {"guarded": reached.guarded},
        reached,
        int((~window.ended).sum()),
        done,
        _period(window, compared.either) if compared.holdout.any() else None,
        trial(window, compared),
        spending(window, compared, price),
        drift(window),
    )


def _period(window: Window, rows: Mask) -> Period | None:
    times = window.numbers["time"][rows]
    return Period(len(times), float(times[0]), float(times[-1])) if len(times) else None
