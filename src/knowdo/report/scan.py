"""The report of `scan`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from knowdo.core.errors import one_line
from knowdo.core.results import Chart, Estimate, Row, Series, Table
from knowdo.report.page import LABELS, Evidence, Page, Quote, Section, format_amount
from knowdo.scans.breakdown import Breakdown
from knowdo.scans.choices.analysis import ChoiceAnalysis
from knowdo.scans.metrics import KINDS, Finding, figure_of
from knowdo.scans.results import ESTIMATORS, POLICIES, FaultCost, Scan, failure_rate
from knowdo.scans.scope import count_of
from knowdo.scans.verdict import describe_drift, describe_group, metric_figure, provenance, verdict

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
        tables=tuple(table for table in (_ranking_table(scan), *_rule_tables(scan)) if table.rows),
        notes=scan.record.notes,
        evidence=tuple(_evidence(scan)),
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
            ("failed episodes" if cost.link and cost.link.is_binary else "lost in outcome")
            if of_episodes
            else "lost in reward"
        )
        parts.insert(0, f"about {value} {what} ({low} to {high})")
    return "; ".join(parts) or "cannot be measured from this log"


def _rule_tables(scan: Scan) -> Iterator[Table]:
    rules = [rule.record for rule in scan.rules]
    yield Table(
        "By rule",
        ("", "applied", "violations", "unknown"),
        tuple((one.id, f"{one.applied:,}", f"{one.violations:,}", f"{one.unknown:,}") for one in rules),
        "These count calls, or replies for a rule about every reply. An unknown verdict is not a pass.",
    )
    yield Table(
        "Why verdicts are unknown",
        ("", "unknown", "cause"),
        tuple((one.id, f"{count:,}", why) for one in rules for why, count in one.unknowns.items()),
    )
    links = {rule.record.id: rule.link for rule in scan.rules if rule.link}
    failing = all(link.is_binary for link in links.values())
    rows: Iterator[Row] = (
        (
            name,
            f"{link.affected:,}",
            *(
                figure_of(failure_rate(side) if failing else side, link.share)
                for side in (link.flagged, link.others)
            ),
            figure_of(link.failure_ratio, False) if failing else figure_of(link.loss, link.share),
        )
        for name, link in links.items()
    )
    yield Table(
        f"{'Failure' if failing else 'Mean outcome'} in the episodes that broke or kept each rule",
        ("", "episodes", "broke it", "kept it", "times as likely" if failing else "worse by"),
        tuple(rows),
        "This shows association, not cause. An episode kept a rule if the rule applied in it and always "
        "passed.",
    )


def _evidence(scan: Scan) -> Iterator[Evidence]:
    for cost in scan.costs:
        if cost.kind != "violation":
            yield _examples(KINDS[cost.kind].title, scan.examples[cost.kind], cost.findings)
            continue
        for rule in (rule for rule in scan.rules if rule.examples):
            yield _examples(f"Broke rule {rule.record.id}", rule.examples, rule.record.violations)
    if unknowns := [one for rule in scan.rules for one in rule.unknowns]:
        yield Evidence("Examples of unknown verdicts", tuple(map(_quote, unknowns)))


def _examples(title: str, shown: Sequence[Finding], count: int) -> Evidence:
    more = f" ({len(shown)} of {count:,}; --export writes all)" if count > len(shown) else ""
    return Evidence(f"{title}{more}", tuple(map(_quote, shown)))


def _quote(found: Finding) -> Quote:
    episode = f"episode {one_line(found.episode, 80)}" * bool(found.episode)
    return Quote(f"{found.file}, {found.at}", episode, found.detail, found.quote)


def _appendix(scan: Scan) -> Iterator[Table]:
    yield Table("The rules", (), tuple((rule.record.id, rule.record.text) for rule in scan.rules))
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
            failing = link.is_binary
            sides = (failure_rate(side) if failing else side for side in (link.flagged, link.others))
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
