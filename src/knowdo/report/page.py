"""A report as a description that the terminal and the HTML page both render."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from knowdo.analysis.arms import Spending
from knowdo.analysis.compare import Prices, Side, money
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
    """Text that cannot steer a terminal or fail to encode."""
    return _UNSAFE.sub("\ufffd", text.replace("\r\n", "\n"))


def basis(probe: ProbeFindings) -> str:
    """What a probe's figures rest on."""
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
        "Average cost of one sample",
        ("", OWN_DECISIONS, "calls", "tokens", "seconds", *(["price of 1,000"] if prices else [])),
        tuple(rows),
        "This counts the calls that the agent and its remedies made to act. Seconds are summed over calls, "
        "which may have overlapped.",
    )


def benefit_plot(
    title: str, sides: Mapping[str, Side], bare: Spending, stressed: str = "", origin: str = NO_REMEDY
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
    return Plot(title, "tokens per sample", benefit, (Point(origin, bare.all_tokens, Estimate(0.0)), *points))
