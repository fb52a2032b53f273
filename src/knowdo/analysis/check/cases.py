"""One check's result, and how many more samples an open one needs."""

import math
from dataclasses import dataclass

from knowdo.analysis.arms import Arm
from knowdo.core.calls import Json
from knowdo.core.results import Estimate, Figure
from knowdo.probes.registry import PROBES
from knowdo.runs.requirements import Result

OVERTURN = "Replies that could not be read might overturn that."


@dataclass(frozen=True)
class Case:
    name: str
    status: Result
    message: str
    figure: Figure | None = None
    more_samples: int | None = None
    """About how many more would decide it, were the figure to stay where it is."""

    def summary(self) -> Json:
        return {**vars(self), "figure": self.figure and self.figure.summary()}


def undecided(name: str, said: str, figure: Figure, found: Estimate, limit: float, played: Arm) -> Case:
    """An interval narrows with the root of n; one around a value that every unit shares, with n itself."""
    assert found.value is not None and found.low is not None and found.high is not None
    distance = abs(limit - found.value)
    if distance < 1e-9:
        return Case(
            name, "inconclusive", f"{said} That is the limit itself, which no sample can prove.", figure
        )
    ratio = (found.high - found.value if limit > found.value else found.value - found.low) / distance
    unanimous = found.value in (found.low, found.high) or found.value == 0
    wanted = len(played.units) * (1.2 * ratio if unanimous else ratio**2)
    more = max(1, math.ceil(float(f"{wanted - len(played.units):.2g}")))
    said += f" About {more:,} more samples would decide: --samples {len(played.units) + more}."
    if PROBES[played.probe].family and not (played.plan.get("data") or {}).get(played.probe):
        said += " Built-in items come from a fixed number of families, which limits how narrow it gets."
    return Case(name, "inconclusive", said, figure, more)
