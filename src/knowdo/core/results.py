"""What a probe reports: estimates, a verdict, and tables and charts that any renderer can draw."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

ROUGH_BELOW = 30
"""An interval over fewer independent samples than this is marked as rough."""

Status = Literal["finding", "clear", "does_not_know", "inconclusive"]


def round_noise(value: float | None) -> float | None:
    """Round to twelve digits, which drops the floating-point noise of a sum so that 0.1 reads as 0.1."""
    return None if value is None else float(f"{value:.12g}")


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval over `n` independent samples. What cannot be computed is None."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    n: int = 0

    @property
    def rough(self) -> bool:
        """Whether there are too few samples to rely on the interval."""
        return self.value is not None and self.n < ROUGH_BELOW

    @property
    def negated(self) -> "Estimate":
        """The estimate of the negative of this value."""
        value, low, high = (None if part is None else -part for part in (self.value, self.high, self.low))
        return Estimate(value, low, high, self.n)

    def above(self, level: float) -> bool:
        """Whether the whole interval is above `level`."""
        return self.low is not None and self.low > level

    def below(self, level: float) -> bool:
        """Whether the whole interval is below `level`."""
        return self.high is not None and self.high < level


@dataclass(frozen=True)
class Figure:
    """An estimate and how to show it."""

    estimate: Estimate
    about: str = ""
    share: bool = True
    """The value is a proportion, and is shown as a percentage."""
    chance: float | None = None
    """What random answers would score."""
    fine: bool = False
    """Show a small share with two significant digits, as a click rate needs."""

    def number(self, value: float | None) -> str:
        """Format any value as this figure's own is formatted."""
        if value is None:
            return "n/a"
        if not self.share:
            return (
                f"{value:.2g}" if 0 < abs(value) < 0.1 else f"{value + 0.0:.{1 if abs(value) >= 10 else 2}f}"
            )
        if self.fine and 0 < abs(value) < 0.0995:
            return f"{value:.{min(3, -math.floor(math.log10(abs(value))) - 1)}%}"
        # A share that is not exactly 0 or 1 is never rounded to look like one.
        if not (0 < abs(value) < 0.005 or 0.995 <= value < 1):
            return f"{value + 0.0:.0%}"
        distance = round(min(abs(value), 1 - value), 8)
        if not distance:  # it differs only by floating-point error
            return f"{round(value):.0%}"
        return f"{value:.{max(1, -math.floor(math.log10(distance)) - 2)}%}"

    @property
    def value(self) -> str:
        """The value, formatted."""
        return self.number(self.estimate.value)

    @property
    def interval(self) -> str:
        """The interval as "LOW to HIGH", or an empty string if there is no value."""
        if self.estimate.value is None:
            return ""
        return f"{self.number(self.estimate.low)} to {self.number(self.estimate.high)}"

    def summary(self) -> dict[str, Any]:
        """The figure as `summary.json` holds it."""
        return {
            "value": round_noise(self.estimate.value),
            "low": round_noise(self.estimate.low),
            "high": round_noise(self.estimate.high),
            "n": self.estimate.n,
            "rough": self.estimate.rough,
            **({} if self.chance is None else {"chance": round_noise(self.chance)}),
        }

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})" if self.interval else self.value


@dataclass(frozen=True)
class Verdict:
    """What a probe concludes, as a status and in sentences."""

    status: Status
    headline: str
    details: tuple[str, ...] = ()


Row = tuple[str | Figure, ...]


@dataclass(frozen=True)
class Table:
    """Rows of text and figures."""

    title: str
    columns: tuple[str, ...]
    rows: tuple[Row, ...]
    caption: str = ""
    stress: tuple[int, int] | None = None
    """The row and column of the cell to look at first."""


@dataclass(frozen=True)
class Series:
    """One curve of a chart."""

    name: str
    points: tuple[Estimate, ...]
    reference: bool = False
    """It is a baseline, drawn for comparison."""


@dataclass(frozen=True)
class Chart:
    """Curves over numbers, or points with error bars over names."""

    title: str
    x_label: str
    y_label: str
    x: tuple[int, ...] | tuple[str, ...]
    series: tuple[Series, ...]
    share: bool = True
    heat: bool = False
    """A heat map of shares, in which each series is a row."""


@dataclass(frozen=True)
class Example:
    """Stored calls worth reading, each as (label, key)."""

    title: str
    calls: tuple[tuple[str, str], ...]
    trace: bool = False
    """The calls are the steps of one turn, rather than replies to compare side by side."""


@dataclass(frozen=True)
class Result:
    """Everything that one probe reports."""

    verdict: Verdict
    metrics: Mapping[str, Figure]
    tables: tuple[Table, ...] = ()
    charts: tuple[Chart, ...] = ()
    examples: tuple[Example, ...] = ()
    notes: tuple[str, ...] = ()
    baselines: Mapping[str, Mapping[str, Figure]] | None = None
    grader: str | None = None
    """What graded the free replies, where that takes more than comparing them with an answer."""
    by_rule: Mapping[str, Mapping[str, Figure]] | None = None
    """The metrics of each rule of a policy, by the rule's id."""
