"""A metric item by item, which is what pairing two runs needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from knowdo.core.calls import Json
from knowdo.stats.paired import Score


def _one(records: Sequence[Json]) -> float:
    return 1.0


@dataclass(frozen=True)
class Measure:
    """The metric of the same name is the mean of these scores, or the sum of their groups' means."""

    scores: Callable[[Json], Sequence[Score]]
    """Of one record. Runs on the same items give lists that line up."""
    better: Literal["lower", "higher"]
    share: bool = True
    groups: int = 1
    kept: bool = False
    """A change that makes this clearly worse is no fix, whatever it does to the outcome."""
    scale: Callable[[Sequence[Json]], float] = _one
    """The size of a large change, of which a tolerance is a share."""
    symptom: bool = False
    """A sound agent need not score well in it, so a loss is no fault if the outcome is better for it."""
    about: str = ""
    """What it is, where the probe's summary has no figure of its own for it."""


def marked(mark: bool | None, group: bool = False) -> Score:
    """A yes or no, which is None if the reply could not be read."""
    return Score(None, (0, 1), unread=1, group=group) if mark is None else Score(float(mark), group=group)
