"""The report of `compare`."""

from collections.abc import Sequence

from knowdo.analysis.compare import Comparison, Prices, Side
from knowdo.analysis.differences import Change, Difference
from knowdo.analysis.scans import ScanComparison, ScanDifference
from knowdo.core.results import Row, Status, Table, Verdict
from knowdo.report.page import Page, Section, benefit_plot, cost_table
from knowdo.runs.remedy_stats import never_acted_note

_ByRun = Sequence[tuple[str, Sequence[Difference | ScanDifference]]]
"""Each run's name, with its differences from the baseline."""
_Differences = Sequence[tuple[str, Difference | ScanDifference]]

_STATUS_WORDS: dict[Change, str] = {
    "better": "better",
    "worse": "worse",
    "not_shown": "no clear change",
    "inconclusive": "inconclusive",
}


def page(comparison: Comparison) -> Page:
    """The report of a comparison of audits."""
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


def scans_page(contrasts: ScanComparison) -> Page:
    """The report of a comparison of scans."""
    named = [(scan.name, differences) for scan, differences in contrasts.others]
    better, worse, inconclusive = _by_status(named)
    label, status = _label(bool(better), bool(worse), bool(inconclusive))
    headline = (
        " ".join(_sentences(better, worse))
        or "These logs show no clear difference. Longer logs might show one."
    )
    verdict = Verdict(status, headline, tuple(dict.fromkeys(one.doubt for _, one in inconclusive)))
    section = Section(
        "scan", label, verdict, (_changes_table(contrasts.base.name, named),), notes=tuple(contrasts.notes)
    )
    about = "The logs hold different cases, so a change in the traffic looks like a change in the agent."
    return _page(about, contrasts.comparisons, (section,))


def _page(about: str, count: int, sections: tuple[Section, ...]) -> Page:
    corrected = f" Those of the {count} changes are corrected for multiple comparisons." * (count > 1)
    return Page("knowdo compare", f"{about} Ranges are 95% intervals.{corrected}", sections)


def _changes_table(base: str, named: _ByRun) -> Table:
    rows: list[Row] = [
        (name if at == 0 else "", d.metric, d.before, d.after, d.change, _STATUS_WORDS[d.status])
        for name, differences in named
        for at, d in enumerate(differences)
    ]
    return Table(f"Changes from {base}", ("", "metric", "before", "after", "change", ""), tuple(rows))


def _by_status(named: _ByRun) -> list[_Differences]:
    """The differences that are better, those that are worse, and those that are inconclusive."""
    found = [(name, d) for name, differences in named for d in differences]
    return [
        [(n, d) for n, d in found if d.status == status] for status in ("better", "worse", "inconclusive")
    ]


def _sentences(better: _Differences, worse: _Differences) -> list[str]:
    return [
        f"{_describe(differences, word)}."
        for word, differences in (("better", better), ("worse", worse))
        if differences
    ]


def _section(probe: str, sides: Sequence[Side], prices: Prices) -> Section:
    base, *others = sides
    changes = _changes_table(base.arm.name, [(side.arm.name, side.differences) for side in others])
    named = {side.arm.name: side for side in others}
    return Section(
        probe,
        *_verdict(sides),
        (changes, cost_table({base.arm.name: base} | named, prices)),
        benefit_plot("Benefit against cost", named, base.arm.spending, origin=base.arm.name),
    )


def _verdict(sides: Sequence[Side]) -> tuple[str, Verdict]:
    better, worse, inconclusive = _by_status([(side.arm.name, side.differences) for side in sides])
    details = [
        f"{s.arm.name}: {s.arm.plan['model']}{' with ' * bool(s.arm.remedies)}{s.arm.remedies}" for s in sides
    ]
    details += [f"{s.arm.name}: {never_acted_note(s.arm.idle)}" for s in sides if s.arm.idle]
    details += [f"{name}, {d.metric}: {d.doubt}" for name, d in inconclusive]
    samples = len(sides[0].arm.units)
    if any(side.arm.plan["probes"][side.arm.probe]["samples"] > samples for side in sides):
        details.append(f"The runs differ in size, so only their first {samples} samples are compared.")
    if any(side.arm.until for side in sides):
        details.append("The number of samples depended on the results. The ranges of rates allow for that.")
    sentences = _sentences(better, worse)
    outcome = sides[-1].differences[0].metric
    if only_secondary := bool(better) and all(d.metric != outcome for _, d in (*better, *worse)):
        sentences.append(f"There is no clear change in {outcome}, the main metric.")
    label, status = _label(bool(better), bool(worse), bool(inconclusive))
    if only_secondary and not worse:  # a remedy can raise a secondary metric by construction
        label, status = "Partly better", "inconclusive"
    if inconclusive:
        sentences.append(
            f"{', '.join(dict.fromkeys(d.metric for _, d in inconclusive))} could not be compared reliably."
        )
    headline = (
        " ".join(sentences)
        or f"There is no clear difference in {samples} samples. More samples might show one."
    )
    return label, Verdict(status, headline, tuple(details))


def _label(better: bool, worse: bool, inconclusive: bool) -> tuple[str, Status]:
    if better and inconclusive and not worse:
        return "Partly better", "inconclusive"
    if better:
        return ("Mixed", "does_not_know") if worse else ("Better", "clear")
    return (
        ("Worse", "finding")
        if worse
        else ("Inconclusive" if inconclusive else "No clear change", "inconclusive")
    )


def _describe(found: _Differences, word: str) -> str:
    names = dict.fromkeys(name for name, _ in found)
    return "; ".join(
        f"{name} is {word} in {', '.join(d.metric for run, d in found if run == name)}" for name in names
    )
