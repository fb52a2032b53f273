"""The report of `scan`."""

from collections.abc import Iterator
from dataclasses import replace

from knowdo.core.errors import one_line
from knowdo.core.results import Chart, Estimate, Row, Series, Table
from knowdo.report.page import LABELS, Evidence, Page, Quote, Section, format_amount
from knowdo.scans.breakdown import Breakdown
from knowdo.scans.choices.analysis import ChoiceAnalysis
from knowdo.scans.metrics import KINDS, figure_of
from knowdo.scans.results import ESTIMATORS, POLICIES, FaultCost, Scan
from knowdo.scans.verdict import count_of, describe_drift, describe_group, metric_figure, provenance, verdict

_MOST_TOOLS, _MOST_SKIPPED = 40, 100
_LABELS = LABELS | {"clear": "Nothing found"}
_WASTE_COUNTERS = {"repeat": "repeat", "retry": "retry", "loop": "looped", "needless": "needless"}


def page(scan: Scan) -> Page:
    """The report: the verdict, the findings with their evidence, and the tables and charts behind them."""
    conclusion, choices = verdict(scan), scan.record.choices
    section = Section(
        "scan",
        _LABELS[conclusion.status],
        conclusion,
        tables=(_ranking_table(scan),) if scan.costs else (),
        notes=scan.record.notes,
        evidence=tuple(_evidence(scan, cost) for cost in scan.costs),
        charts=(
            *(_coverage_chart(choices) if choices else ()),
            *(_drift_charts(scan, scan.drift) if scan.drift else ()),
        ),
        appendix=tuple(table for table in _appendix(scan) if table.rows),
    )
    title = f"knowdo scan of {one_line(', '.join(scan.record.inputs), 120)}"
    terms = "An episode is one run of the agent, and a decision is one of its replies or one row of a table."
    return Page(title, f"{terms} {provenance(scan)} Ranges are 95% intervals.", (section,))


def _ranking_table(scan: Scan) -> Table:
    return Table(
        "Findings, by likely cost",
        ("", "found", "likely cost"),
        tuple(
            (KINDS[cost.kind].title, f"{cost.findings:,}", _describe_cost(scan, cost)) for cost in scan.costs
        ),
        "Kinds that are linked to a worse outcome come first. The rest are ordered by how frequent and how "
        "serious they are.",
    )


def _describe_cost(scan: Scan, cost: FaultCost) -> str:
    parts = (
        [count_of(scan.tally.total(_WASTE_COUNTERS[cost.kind]), "wasted call")]
        if cost.kind in _WASTE_COUNTERS
        else []
    )
    if cost.lost:
        value, low, high = (
            format_amount(round(part or 0, 1)) for part in (cost.lost.value, cost.lost.low, cost.lost.high)
        )
        of_episodes = cost.link and cost.link.of_episodes
        what = (
            ("failed episodes" if cost.link and cost.link.share else "lost in outcome")
            if of_episodes
            else "lost in reward"
        )
        parts.insert(0, f"about {value} {what} ({low} to {high})")
    return "; ".join(parts) or "cannot be measured from this log"


def _evidence(scan: Scan, cost: FaultCost) -> Evidence:
    shown = scan.examples[cost.kind]
    more = f" ({len(shown)} of {cost.findings:,}; --export writes all)" if cost.findings > len(shown) else ""
    quotes = (
        Quote(
            f"{one.file}, {one.at}",
            f"episode {one_line(one.episode, 80)}" * bool(one.episode),
            one.detail,
            one.quote,
        )
        for one in shown
    )
    return Evidence(f"{KINDS[cost.kind].title}{more}", tuple(quotes))


def _appendix(scan: Scan) -> Iterator[Table]:
    yield _outcomes_table(scan)
    yield _policies_table(scan)
    if choices := scan.record.choices:
        yield _options_table(scan, choices)
    if drift := scan.drift:
        flags = (
            " ".join(describe_drift(scan, drift, shift) for shift in drift.shifts)
            or "There is no clear change."
        )
        yield _breakdown_table(
            scan, "Over time", "from", drift, f"{flags} Dates are in UTC; a plain number is a step or a row."
        )
    for name, found in scan.groups.items():
        flags = (
            " ".join(describe_group(scan, name, found, shift) for shift in found.shifts[:6])
            or "There is no clear difference."
        )
        yield _breakdown_table(scan, f"By {name}", name, found, flags)
    tools = scan.record.tools
    used = [f"{one_line(name, 60)} {count:,}" for name, count in tools.items() if count]
    unused = [one_line(name, 60) for name, count in tools.items() if not count]
    listed = (("called", used), ("on offer, never called", unused))
    yield Table(
        "Tools",
        (),
        tuple(
            (what, ", ".join(names[:_MOST_TOOLS]) + ", ..." * (len(names) > _MOST_TOOLS))
            for what, names in listed
            if names
        ),
    )
    known = ((name, replace(one, about=""), one.about) for name, one in scan.metrics.items() if one.interval)
    yield Table(
        "All metrics",
        ("metric", "value", ""),
        tuple(known),
        "A metric that this log cannot give is left out.",
    )
    yield Table("Skipped", (), tuple(("", line) for line in scan.record.skipped[:_MOST_SKIPPED]))


def _outcomes_table(scan: Scan) -> Table:
    rows: list[Row] = []
    for cost in scan.costs:
        if link := cost.link:
            failing = link.of_episodes and link.share
            sides = (_failure_rate(side) if failing else side for side in (link.flagged, link.others))
            what = "failure" if failing else "mean outcome" if link.of_episodes else "mean reward"
            figures = (figure_of(one, link.share) for one in (*sides, link.loss))
            affected = count_of(link.affected, "episode" if link.of_episodes else "choice")
            rows.append((KINDS[cost.kind].title, affected, what, *figures))
    return Table(
        "Outcomes with and without each finding",
        ("", "in", "measure", "with it", "without it", "worse by"),
        tuple(rows),
        "This shows association, not cause: hard tasks bring both faults and failure. Only episodes or "
        "choices in which the fault could have occurred are compared. The intervals in the last column are "
        "corrected for multiple comparisons.",
    )


def _failure_rate(success: Estimate) -> Estimate:
    value, low, high = (
        None if part is None else 1 - part for part in (success.value, success.high, success.low)
    )
    return Estimate(value, low, high, success.n)


def _policies_table(scan: Scan) -> Table:
    rows: Iterator[Row] = (
        (
            POLICIES[name].removeprefix("the "),
            f"{policy.value.size:,.0f} of {policy.decisions:,}",
            figure_of(policy.logged, policy.share),
            *(replace(scan.metrics[f"{name}_{part}"], about="") for part in (*ESTIMATORS, "gain")),
        )
        for name, policy in scan.policies.items()
    )
    return Table(
        "What other policies would have earned",
        ("", "effective sample size", "logged", *ESTIMATORS.values(), "gain"),
        tuple(rows),
        "The figures are the mean reward per decision, among the options that occur. The best option for "
        "each context is chosen on the first half of the log and evaluated on the second. The gain is "
        "estimated by self-normalised inverse propensity scoring (IPS).",
    )


def _options_table(scan: Scan, choices: ChoiceAnalysis) -> Table:
    rows = (
        (
            one_line(one.name, 80),
            f"{one.count:,}",
            metric_figure(scan, "reward", one.reward) if one.count else "never tried",
        )
        for one in choices.options
    )
    part = f" These are the {len(choices.options)} most used of {choices.option_count:,}." * (
        len(choices.options) < choices.option_count
    )
    caption = f"Mean rewards are as logged: an option used in easy cases looks better than it is.{part}"
    return Table("Options", ("", "chosen", "mean reward"), tuple(rows), caption)


def _breakdown_table(scan: Scan, title: str, part: str, found: Breakdown, caption: str) -> Table:
    rows: Iterator[Row] = (
        (
            one_line(name, 60),
            f"{count:,}",
            *(metric_figure(scan, metric, rates[at]) for metric, rates in found.rates.items()),
        )
        for at, (name, count) in enumerate(zip(found.names, found.decisions, strict=True))
    )
    return Table(title, (part, "decisions", *found.rates), tuple(rows) if found.rates else (), caption)


def _coverage_chart(choices: ChoiceAnalysis) -> Iterator[Chart]:
    if curve := choices.curve:
        random = Series("random choice", tuple(map(Estimate, curve.random)), reference=True)
        series = Series("agent", curve.agent), random
        yield Chart(f"Coverage {choices.scope}", "choices made", "options tried", curve.steps, series)


def _drift_charts(scan: Scan, drift: Breakdown) -> Iterator[Chart]:
    """A chart of the outcome over time, and one of each rate that changed."""
    periods = tuple(range(1, len(drift.names) + 1))
    for metric, points in drift.rates.items():
        if metric in ("success", "reward") or any(shift.metric == metric for shift in drift.shifts):
            rare = max(point.high or 0 for point in points) < 0.2  # it would lie flat on an axis up to 100%
            label = f"period (starting from {drift.names[0]} to {drift.names[-1]})"
            series = (Series(metric, tuple(points)),)
            yield Chart(
                f"{metric} over time", label, metric, periods, series, scan.metrics[metric].share and not rare
            )
