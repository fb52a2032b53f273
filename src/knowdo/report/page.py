"""A report described as plain data, which both the terminal and the HTML page render.

The helpers at the end build the parts that the reports of `fix` and `compare` share.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from knowdo.analysis.arms import Spending
from knowdo.analysis.compare import Prices, Side, price_of
from knowdo.core.results import ROUGH_BELOW, Chart, Estimate, Figure, Status, Table, Verdict
from knowdo.runs.results import ProbeFindings

LABELS: dict[Status, str] = {
    "finding": "Finding",
    "clear": "Clear",
    "does_not_know": "Does not know",
    "inconclusive": "Inconclusive",
}
NO_REMEDY, OWN_DECISIONS = "no remedy", "decided by the model"
# Control characters, lone surrogates and direction overrides, but not tabs and line ends.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with any character replaced that could control a terminal or fail to encode."""
    return _UNSAFE.sub("\ufffd", text.replace("\r\n", "\n"))


def basis(probe: ProbeFindings) -> str:
    """What a probe's figures are based on: its samples, replies, calls and grader."""
    rough = f" (rough: under {ROUGH_BELOW})" if 0 < probe.units < ROUGH_BELOW else ""
    replies = ", ".join(f"{count:,} {outcome}" for outcome, count in probe.outcomes.items() if count)
    usage = probe.usage
    tokens = f"{'about ' if usage['estimated'] else ''}{usage['input_tokens'] + usage['output_tokens']:,}"
    cost = f"; {usage['calls']:,} calls, {tokens} tokens" if usage["calls"] else ""
    if usage["cached_tokens"]:
        cost += f", {usage['cached_tokens'] / max(usage['input_tokens'], 1):.0%} of the input cached"
    if probe.result.grader:
        calls = f" in {probe.judge_usage['calls']:,} calls" if probe.judge_usage else ""
        cost += f"; graded by {probe.result.grader}{calls}"
    return f"n = {probe.units}{rough}; replies: {replies or 'none'}{cost}"


@dataclass(frozen=True)
class PlotPoint:
    """One run in a plot of benefit against cost."""

    name: str
    cost: float
    benefit: Estimate
    stressed: bool = False
    """It is highlighted, as a search's winner is."""


@dataclass(frozen=True)
class Plot:
    """A scatter plot of benefit against cost."""

    title: str
    x_label: str
    y_label: str
    points: tuple[PlotPoint, ...]


@dataclass(frozen=True)
class Quote:
    """A passage from a log or a document, with its place and why it is shown."""

    place: str
    episode: str
    detail: str
    text: str


@dataclass(frozen=True)
class Evidence:
    """Quotes under one title."""

    title: str
    quotes: tuple[Quote, ...]
    """The terminal shows only the first."""


@dataclass(frozen=True)
class Listing:
    """Text whose lines are shown as they are, such as a diff."""

    title: str
    text: str


@dataclass(frozen=True)
class Section:
    """One part of a report, usually about one probe. `label` is the word on its badge."""

    name: str
    label: str
    verdict: Verdict
    """Its status only sets the badge's colour."""
    tables: tuple[Table, ...] = ()
    plot: Plot | None = None
    appendix: tuple[Table, ...] = ()
    """Tables that the terminal leaves out."""
    links: tuple[str, ...] = ()
    """The folders of related runs, relative to this report's folder."""
    notes: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    charts: tuple[Chart, ...] = ()
    listings: tuple[Listing, ...] = ()


@dataclass(frozen=True)
class Page:
    """A whole report. `about` says how to read it."""

    title: str
    about: str
    sections: tuple[Section, ...]


def format_amount(value: float) -> str:
    """A number with three significant digits, or as a whole number from 100 up."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_tokens(spending: Spending) -> str:
    """The tokens per sample, marked if they are estimated."""
    return f"{'about ' if spending.estimated else ''}{format_amount(spending.all_tokens)}"


def own_share_cell(side: Side) -> str | Figure:
    """The table cell for the share of decisions that the model made itself."""
    share = side.arm.own_share
    return Figure(share.estimate) if share else "all"


def cost_table(sides: Mapping[str, Side], prices: Prices) -> Table:
    """A table of each side's cost per sample."""
    rows = []
    for name, side in sides.items():
        spent = side.arm.spending
        paid = (
            ["no price" if (cost := price_of(spent, prices)) is None else format_amount(1000 * cost)]
            if prices
            else []
        )
        rows.append(
            (
                name,
                own_share_cell(side),
                format_amount(spent.calls),
                format_tokens(spent),
                format_amount(spent.seconds),
                *paid,
            )
        )
    return Table(
        "Average cost of one sample",
        ("", OWN_DECISIONS, "calls", "tokens", "seconds", *(["price of 1,000"] if prices else [])),
        tuple(rows),
        "This counts the calls that the agent and its remedies made to act. Seconds are summed over calls, "
        "which may have overlapped.",
    )


def benefit_plot(
    title: str, sides: Mapping[str, Side], bare: Spending, stressed: str = "", origin: str = NO_REMEDY
) -> Plot | None:
    """A plot of each side's gain in the first metric against its tokens, or None if none has a gain."""
    points = [
        PlotPoint(name, side.arm.spending.all_tokens, side.differences[0].gain, name == stressed)
        for name, side in sides.items()
        if side.differences[0].gain.value is not None
    ]
    if not points:
        return None
    goal = next(iter(sides.values())).differences[0]
    benefit = f"{goal.metric} {'saved' if goal.measure.better == 'lower' else 'gained'}"
    return Plot(
        title, "tokens per sample", benefit, (PlotPoint(origin, bare.all_tokens, Estimate(0.0)), *points)
    )
