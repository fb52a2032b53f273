"""A report on a scan or on several runs, as a description that the terminal and HTML both draw."""

from collections.abc import Mapping
from dataclasses import dataclass

from knowdo.analysis.arms import Spending
from knowdo.analysis.compare import Side
from knowdo.analysis.prices import Prices, money
from knowdo.core.results import Chart, Estimate, Figure, Table, Verdict


@dataclass(frozen=True)
class Point:
    name: str
    cost: float
    benefit: Estimate
    stressed: bool = False


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    points: tuple[Point, ...]


@dataclass(frozen=True)
class Quote:
    place: str
    episode: str
    detail: str
    text: str


@dataclass(frozen=True)
class Evidence:
    title: str
    quotes: tuple[Quote, ...]
    """The terminal shows only the first."""


@dataclass(frozen=True)
class Section:
    name: str
    label: str
    verdict: Verdict
    """Its status gives only the colour."""
    tables: tuple[Table, ...] = ()
    plot: Plot | None = None
    appendix: tuple[Table, ...] = ()
    """Left out in the terminal."""
    links: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    charts: tuple[Chart, ...] = ()


@dataclass(frozen=True)
class Page:
    title: str
    about: str
    sections: tuple[Section, ...]


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def tokens(spending: Spending) -> str:
    return f"{'about ' if spending.estimated else ''}{amount(spending.all_tokens)}"


def own(side: Side) -> str | Figure:
    share = side.arm.own_share
    return Figure(share.estimate) if share else "all"


def cost_table(sides: Mapping[str, Side], prices: Prices) -> Table:
    rows = []
    for name, side in sides.items():
        spent = side.arm.spending
        paid = (
            ["no price" if (cost := money(spent, prices)) is None else amount(1000 * cost)] if prices else []
        )
        rows.append((name, own(side), amount(spent.calls), tokens(spent), amount(spent.seconds), *paid))
    return Table(
        "Cost of a sample",
        ("", "own decisions", "calls", "tokens", "seconds", *(["money for 1,000"] if prices else [])),
        tuple(rows),
        "What acting took, remedies included. Seconds are summed over calls, which may have overlapped.",
    )


def benefit_plot(
    title: str, sides: Mapping[str, Side], bare: Spending, stressed: str = "", origin: str = "bare"
) -> Plot | None:
    """Each side's gain in the first metric, against its tokens."""
    points = [
        Point(name, side.arm.spending.all_tokens, side.differences[0].gain, name == stressed)
        for name, side in sides.items()
        if side.differences[0].gain.value is not None
    ]
    if not points:
        return None
    goal = next(iter(sides.values())).differences[0]
    benefit = f"{goal.metric} {'saved' if goal.measure.better == 'lower' else 'gained'}"
    return Plot(title, "tokens a sample", benefit, (Point(origin, bare.all_tokens, Estimate(0.0)), *points))
