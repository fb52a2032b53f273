"""The words and tables of `compare`."""

from collections.abc import Sequence

from knowdo.analysis.compare import Comparison, Prices, Side
from knowdo.analysis.differences import Change, Difference
from knowdo.analysis.scans import Contrast, Contrasts
from knowdo.core.results import Row, Status, Table, Verdict
from knowdo.report.page import Page, Section, benefit_plot, cost_table
from knowdo.runs.remedied import never_acted

Named = Sequence[tuple[str, Sequence[Difference | Contrast]]]
Found = Sequence[tuple[str, Difference | Contrast]]

WORDS: dict[Change, str] = {
    "better": "better",
    "worse": "worse",
    "not_shown": "no clear change",
    "inconclusive": "inconclusive",
}


def page(comparison: Comparison) -> Page:
    changed = "Its agent has changed since, so the figures below are not those of the agent as it is now."
    sections = [
        Section(run, "Outdated", Verdict("inconclusive", changed, (why,)))
        for run, why in comparison.outdated.items()
    ]
    sections += [_section(probe, sides, comparison.prices) for probe, sides in comparison.probes.items()]
    sections += [
        Section(probe, "Inconclusive", Verdict("inconclusive", f"Not compared. {why}"))
        for probe, why in comparison.left_out.items()
    ]
    return _page(
        "The runs are compared on the same items and seeds.", comparison.comparisons, tuple(sections)
    )


def of_scans(contrasts: Contrasts) -> Page:
    named = [(scan.name, own) for scan, own in contrasts.others]
    better, worse, doubted = _sorted(named)
    label, status = _label(bool(better), bool(worse), bool(doubted))
    headline = (
        " ".join(_said(better, worse)) or "These logs show no clear difference. Longer logs might show one."
    )
    verdict = Verdict(status, headline, tuple(dict.fromkeys(one.doubt for _, one in doubted)))
    section = Section("scan", label, verdict, (_changes(contrasts.base.name, named),))
    about = "The logs hold different cases, so a change in the traffic looks like a change in the agent."
    return _page(about, contrasts.comparisons, (section,))


def _page(about: str, count: int, sections: tuple[Section, ...]) -> Page:
    corrected = f" Those of the {count} changes are corrected for multiple comparisons." * (count > 1)
    return Page("knowdo compare", f"{about} Ranges are 95% intervals.{corrected}", sections)


def _changes(base: str, named: Named) -> Table:
    rows: list[Row] = [
        (name if at == 0 else "", d.metric, d.before, d.after, d.change, WORDS[d.status])
        for name, own in named
        for at, d in enumerate(own)
    ]
    return Table(f"Changes from {base}", ("", "metric", "before", "after", "change", ""), tuple(rows))


def _sorted(named: Named) -> list[Found]:
    """Those that are better, worse and inconclusive."""
    found = [(name, d) for name, own in named for d in own]
    return [
        [(n, d) for n, d in found if d.status == status] for status in ("better", "worse", "inconclusive")
    ]


def _said(better: Found, worse: Found) -> list[str]:
    return [f"{_listed(own, word)}." for word, own in (("better", better), ("worse", worse)) if own]


def _section(probe: str, sides: Sequence[Side], prices: Prices) -> Section:
    base, *others = sides
    changes = _changes(base.arm.name, [(side.arm.name, side.differences) for side in others])
    named = {side.arm.name: side for side in others}
    return Section(
        probe,
        *_verdict(sides),
        (changes, cost_table({base.arm.name: base} | named, prices)),
        benefit_plot("Benefit against cost", named, base.arm.spending, origin=base.arm.name),
    )


def _verdict(sides: Sequence[Side]) -> tuple[str, Verdict]:
    better, worse, doubted = _sorted([(side.arm.name, side.differences) for side in sides])
    details = [
        f"{s.arm.name}: {s.arm.plan['model']}{' with ' * bool(s.arm.remedies)}{s.arm.remedies}" for s in sides
    ]
    details += [f"{s.arm.name}: {never_acted(s.arm.idle)}" for s in sides if s.arm.idle]
    details += [f"{name}, {d.metric}: {d.doubt}" for name, d in doubted]
    samples = len(sides[0].arm.units)
    if any(side.arm.plan["probes"][side.arm.probe]["samples"] > samples for side in sides):
        details.append(f"The runs differ in size, so only their first {samples} samples are compared.")
    said = _said(better, worse)
    outcome = sides[-1].differences[0].metric
    if aside := bool(better) and all(d.metric != outcome for _, d in (*better, *worse)):
        said.append(f"There is no clear change in {outcome}, the main metric.")
    label, status = _label(bool(better), bool(worse), bool(doubted))
    if aside and not worse:  # a remedy can raise a lesser metric by construction
        label, status = "Partly better", "inconclusive"
    if doubted:
        said.append(
            f"{', '.join(dict.fromkeys(d.metric for _, d in doubted))} could not be compared reliably."
        )
    headline = (
        " ".join(said) or f"There is no clear difference in {samples} samples. More samples might show one."
    )
    return label, Verdict(status, headline, tuple(details))


def _label(better: bool, worse: bool, doubted: bool) -> tuple[str, Status]:
    if better and doubted and not worse:
        return "Partly better", "inconclusive"
    if better:
        return ("Mixed", "does_not_know") if worse else ("Better", "clear")
    return (
        ("Worse", "finding") if worse else ("Inconclusive" if doubted else "No clear change", "inconclusive")
    )


def _listed(found: Found, word: str) -> str:
    names = dict.fromkeys(name for name, _ in found)
    return "; ".join(
        f"{name} is {word} in {', '.join(d.metric for own, d in found if own == name)}" for name in names
    )
