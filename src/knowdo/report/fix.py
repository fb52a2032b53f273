"""The words and tables of `fix`."""

from collections.abc import Iterator

from knowdo.analysis.compare import Prices, Side
from knowdo.analysis.fix import outcome
from knowdo.analysis.fix.outcome import BARE, Proof, Search, Target
from knowdo.core.results import Row, Status, Table, Verdict
from knowdo.probes.registry import PROBES
from knowdo.report.page import Page, Section, amount, benefit_plot, cost_table, own, tokens

_LABELS: dict[outcome.Status, tuple[str, Status]] = {
    "confirmed": ("Confirmed", "clear"),
    "nothing_helped": ("Nothing helped", "does_not_know"),
    "inconclusive": ("Inconclusive", "inconclusive"),
}


def page(search: Search) -> Page:
    sections = tuple(_section(probe, target, search.prices) for probe, target in search.targets.items())
    return Page(f"knowdo fix: {search.model}", "Ranges are 95% intervals.", sections)


def _section(probe: str, target: Target, prices: Prices) -> Section:
    label, status = _LABELS[target.status]
    if target.status == "nothing_helped" and not target.entries:  # the diagnosis is then the whole verdict
        status = target.diagnosis.result.verdict.status
        label = "Nothing to fix" if status == "clear" else "No remedy"
    proof, winner = target.proof, target.winner.title if target.winner else ""
    details = [f"Diagnosis: {target.diagnosis.result.verdict.headline}", *(_findings(proof) if proof else ())]
    if proof and not PROBES[probe].pays:
        details.append("A remedy can force this metric without earning anything. Judge it on bandit as well.")
    tables: tuple[Table, ...] = ()
    if proof:
        costs = cost_table({BARE: Side(proof.bare, ()), winner: proof.winner}, prices)
        tables = (_confirmation(proof, winner), _metrics(proof), costs)
    played = {entry.title: entry.side for entry in target.entries if entry.side}
    race = (_race(target),) if target.entries else ()
    return Section(
        probe,
        label,
        Verdict(status, target.headline, tuple(details)),
        tables or race,
        benefit_plot("Benefit against cost, in the search", played, target.bare.spending, winner),
        race if tables else (),
        tuple(target.reports),
    )


def _findings(proof: Proof) -> Iterator[str]:
    goal, credit, plan = proof.goal, proof.credit, proof.bare.plan
    cases = "items of other families" if plan["items"] else f"episodes of seed {plan['seed']}"
    cut = f", a cut of {proof.cut}" if proof.cut else ""
    yield f"On {len(proof.bare.units)} {cases}, {goal.metric} changed by {goal.change}{cut}."
    if share := proof.winner.arm.own_share:
        yield f"{share} of the decisions were still the model's own."
    owed = {
        "better": "That much is owed to the model",
        "worse": "The model makes the stack worse",
    }.get(credit.status, "No part of the gain is shown to be the model's")
    yield (
        f"The same stack around a random agent has {goal.metric} {credit.before.value}; with the model it "
        f"differs by {credit.change}. {owed}."
    )
    for other in proof.winner.differences[1:]:
        if other.gain.below(0) or other.measure.kept:
            lead = "Harm: " if other.gain.below(0) else "Its "
            moved = f"went from {other.before.value} to {other.after.value}"
            yield f"{lead}{other.metric} {moved}, a change of {other.change}."


def _confirmation(proof: Proof, winner: str) -> Table:
    goal = proof.goal
    rows: list[Row] = [(BARE, goal.before, "", "all")]
    for name, side in {winner: proof.winner, **proof.controls}.items():
        found = side.differences[0]
        rows.append((name, found.after, found.change, own(side) if side is proof.winner else ""))
    columns = ("", goal.metric, "change from bare", "the model's own decisions")
    return Table("Confirmation", columns, tuple(rows), "All met the same cases with the same luck.")


def _metrics(proof: Proof) -> Table:
    rows = tuple((d.metric, d.before, d.after, d.change) for d in proof.winner.differences)
    caption = "Only the first was named in advance as the test; the others are there to show harm."
    return Table("The winner, metric by metric", ("", BARE, "with it", "change"), rows, caption)


def _race(target: Target) -> Table:
    rows: list[Row] = []
    for entry in sorted(target.entries, key=lambda e: (-len(e.side.arm.units) if e.side else 0, -e.gain)):
        note = entry.out or entry.candidate.reason
        if side := entry.side:
            spent = side.arm.spending
            rows.append(
                (entry.title, side.differences[0].change, own(side), amount(spent.calls), tokens(spent), note)
            )
        else:
            rows.append((entry.title, "", "", "", "", note))
    columns = (
        "",
        f"change in {target.goal}",
        "own decisions",
        "calls",
        "tokens",
        "why",
    )
    caption = (
        "The better stacks played more samples. These figures chose the winner, so they flatter it and prove "
        f"nothing. The bare agent takes {amount(target.bare.spending.calls)} calls and "
        f"{tokens(target.bare.spending)} tokens a sample."
    )
    return Table("The search", columns, tuple(rows), caption)
