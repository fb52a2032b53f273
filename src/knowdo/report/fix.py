"""The report of `fix`."""

from collections.abc import Iterator

from knowdo.analysis.compare import Prices, Side
from knowdo.analysis.fix import outcome
from knowdo.analysis.fix.outcome import RANDOM_CONTROL, Confirmation, FixResult, ProbeFix
from knowdo.analysis.fix.rules.verdict import RulesFix
from knowdo.core.results import Row, Status, Table, Verdict
from knowdo.probes.registry import PROBES
from knowdo.report import fix_rules
from knowdo.report.page import (
    NO_REMEDY,
    OWN_DECISIONS,
    Page,
    Section,
    benefit_plot,
    cost_table,
    format_amount,
    format_tokens,
    own_share_cell,
)

_LABELS: dict[outcome.FixStatus, tuple[str, Status]] = {
    "confirmed": ("Confirmed", "clear"),
    "nothing_helped": ("Nothing helped", "does_not_know"),
    "inconclusive": ("Inconclusive", "inconclusive"),
}


def page(search: FixResult) -> Page:
    """The report, with a section for each probe."""
    sections = [_section(probe, target, search.prices) for probe, target in search.targets.items()]
    sections += [
        Section(probe, "Left out", Verdict("inconclusive", why)) for probe, why in search.left_out.items()
    ]
    return Page(f"knowdo fix: {search.model}", "Ranges are 95% intervals.", tuple(sections))


def _section(probe: str, target: ProbeFix, prices: Prices) -> Section:
    label, status = _LABELS[target.status]
    # With nothing tried, the diagnosis is the whole verdict.
    if target.status == "nothing_helped" and not (target.entries or target.confirmation):
        status = target.diagnosis.result.verdict.status
        label = "Nothing to fix" if status == "clear" else "No remedy"
    if isinstance(target, RulesFix):
        return fix_rules.section(probe, label, status, target, prices)
    confirmation, winner = target.confirmation, target.winner.title if target.winner else ""
    details = [
        f"Diagnosis: {target.diagnosis.result.verdict.headline}",
        *(_details(confirmation) if confirmation else ()),
    ]
    if confirmation and PROBES[probe].comparison.outcome_is_proxy:
        details.append(
            "A remedy can improve this metric without earning more reward, so test it with --probe bandit "
            "too."
        )
    if target.specs:
        details.append("To use the remedy, give guard.toml to knowdo serve --config.")
    tables: tuple[Table, ...] = ()
    if confirmation:
        costs = cost_table({NO_REMEDY: Side(confirmation.bare, ()), winner: confirmation.winner}, prices)
        tables = (_confirmation_table(confirmation, winner), _metrics_table(confirmation), costs)
    sides = {entry.title: entry.side for entry in target.entries if entry.side}
    search_tables = (_search_table(target),) if target.entries else ()
    return Section(
        probe,
        label,
        Verdict(status, target.headline, tuple(details)),
        tables or search_tables,
        benefit_plot("Benefit against cost, in the search", sides, target.bare.spending, winner),
        search_tables if tables else (),
        tuple(target.reports),
    )


def _details(confirmation: Confirmation) -> Iterator[str]:
    goal, credit, plan = confirmation.goal, confirmation.credit, confirmation.bare.plan
    cases = "held-out items" if plan["items"] else f"new episodes (seed {plan['seed']})"
    cut = f", a reduction of {confirmation.cut}" if confirmation.cut else ""
    yield f"Over {len(confirmation.bare.units)} {cases}, {goal.metric} changed by {goal.change}{cut}."
    if share := confirmation.winner.arm.own_share:
        yield f"With the remedy, the model itself still made {share} of the decisions."
    conclusion = {
        "better": "So the model adds that much to what the remedy does without it.",
        "worse": "So the remedy works better with a random agent than with the model.",
        "not_shown": (
            "That is no clear difference, so there is no evidence that the model adds anything here."
        ),
        "inconclusive": f"That does not show what the model adds. {credit.doubt}",
    }[credit.status]
    yield (
        f"A random agent with the same remedy has {goal.metric} {credit.before.value}, and the model "
        f"differs from it by {credit.change}. {conclusion}"
    )
    for other in confirmation.winner.differences[1:]:
        moved = f"went from {other.before.value} to {other.after.value}, a change of {other.change}"
        if other.gain.below(0):
            yield f"The remedy made {other.metric} worse: it {moved}."
        elif other.measure.must_not_worsen:
            yield f"With the remedy, {other.metric} {moved}."


def _confirmation_table(confirmation: Confirmation, winner: str) -> Table:
    goal = confirmation.goal
    rows: list[Row] = [
        (NO_REMEDY, goal.before, "", "all"),
        (winner, goal.after, goal.change, own_share_cell(confirmation.winner)),
    ]
    for name, side in confirmation.controls.items():
        label = "random agent, same remedy" if name == RANDOM_CONTROL else f"{name}, no model"
        rows.append((label, side.differences[0].after, side.differences[0].change, ""))
    columns = ("", goal.metric, "change", OWN_DECISIONS)
    caption = "Every row ran on the same cases with the same seeds. Each change is from the first row."
    return Table("Confirmation on fresh cases", columns, tuple(rows), caption)


def _metrics_table(confirmation: Confirmation) -> Table:
    rows = tuple((d.metric, d.before, d.after, d.change) for d in confirmation.winner.differences)
    caption = (
        "Only the first metric was chosen in advance as the test. The others are shown in case the remedy "
        "harms them."
    )
    return Table("All metrics", ("", NO_REMEDY, "with the remedy", "change"), rows, caption)


def _search_table(target: ProbeFix) -> Table:
    rows: list[Row] = []
    for entry in sorted(target.entries, key=lambda e: (-len(e.side.arm.units) if e.side else 0, -e.gain)):
        note = entry.out or entry.candidate.reason
        if side := entry.side:
            spent = side.arm.spending
            rows.append(
                (
                    entry.title,
                    side.differences[0].change,
                    own_share_cell(side),
                    format_amount(spent.calls),
                    format_tokens(spent),
                    note,
                )
            )
        else:
            rows.append((entry.title, "", "", "", "", note))
    columns = (
        "",
        f"change in {target.goal}",
        OWN_DECISIONS,
        "calls",
        "tokens",
        "why it was tried, or ruled out",
    )
    caption = (
        "The better candidates ran on more samples. The winner was chosen by these figures, so they "
        "overstate its gain, and only the confirmation is evidence. Without a remedy, one sample takes "
        f"{format_amount(target.bare.spending.calls)} calls and {format_tokens(target.bare.spending)} tokens."
    )
    return Table("Remedies tried in the search", columns, tuple(rows), caption)
