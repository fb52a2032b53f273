"""The report of `audit --sweep`."""

from collections.abc import Sequence

from knowdo.analysis.sweep import ProbeCurve, Sweep
from knowdo.core.errors import one_line
from knowdo.core.results import Chart, Figure, Row, Series, Table
from knowdo.probes.registry import PROBES
from knowdo.report.page import NO_REMEDY, Page, Section, printable

_GAP = {"knows": "knows", "does": "does", "gap_net": "net gap"}


def page(sweep: Sweep) -> Page:
    """The report, with a section for each probe."""
    about = (
        "Ranges are 95% intervals, not corrected for multiple comparisons. A verdict compares the first "
        "value with the last."
    )
    return Page(sweep.title, about, tuple(_section(sweep.listing.key, line) for line in sweep.lines))


def _section(key: str, line: ProbeCurve) -> Section:
    values, outcome = [result.point.value for result in line.results], line.outcome

    def series_of(names: dict[str, str], bare: bool = False) -> dict[str, list[Figure]]:
        found = {
            label: [result.figure(name, bare) for result in line.results] for name, label in names.items()
        }
        return {label: figures for label, figures in found.items() if any(one.interval for one in figures)}

    def chart(title: str, series: dict[str, list[Figure]], share: bool = True) -> list[Chart]:
        drawn = tuple(
            Series(name, tuple(one.estimate for one in figures)) for name, figures in series.items()
        )
        return [Chart(title, printable(key), "", _ticks(values), drawn, share)] if series else []

    columns = series_of(_GAP) | series_of({outcome: outcome})
    charts = chart("Knowing, doing and the gap" + ", with the remedies" * line.remedied, series_of(_GAP))
    if line.remedied:
        sides = series_of({outcome: NO_REMEDY}, bare=True) | series_of({outcome: "with the remedies"})
        columns |= series_of({outcome: NO_REMEDY}, bare=True) | {"gain": line.gains}
        charts += chart("Knowing, doing and the gap, with no remedy", series_of(_GAP, bare=True))
        charts += chart(outcome, sides, line.share) + chart(
            "The remedies' gain", {"gain": line.gains}, line.share
        )
    else:
        charts += chart(outcome, series_of({outcome: outcome}), line.share)
    for name in PROBES[line.probe].comparison.sweep_metrics:
        columns |= (series := series_of({name: name}))
        charts += chart(name, series, share=False)
    rows: tuple[Row, ...] = tuple(
        (
            value,
            *(
                Figure(figures[at].estimate, share=figures[at].share, chance=figures[at].chance)
                for figures in columns.values()
            ),
        )
        for at, value in enumerate(values)
    )
    verdict = line.verdict
    label = "Changes" if verdict.status == "finding" else "Inconclusive"
    done = [(s.point.run, s.findings) for s in line.results] + [(s.point.bare, s.bare) for s in line.results]
    links = tuple(dict.fromkeys(name for name, found in done if name and found))
    table = Table(f"By {key}", (key, *columns), rows)
    return Section(line.probe, label, verdict, (table,), links=links, charts=tuple(charts))


def _ticks(values: Sequence[str]) -> tuple[str, ...]:
    """Short axis labels. A model's path is cut to its last part, if that tells the models apart."""
    short = [value.rstrip("/").rpartition("/")[2] for value in values]
    return tuple(printable(one_line(one, 30)) for one in (short if len({*short}) == len(short) else values))
