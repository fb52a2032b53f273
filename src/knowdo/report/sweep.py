"""The tables and charts of a sweep."""

from collections.abc import Sequence

from knowdo.analysis.sweep import Line, Sweep
from knowdo.core.errors import one_line
from knowdo.core.results import Chart, Figure, Row, Series, Table
from knowdo.probes.registry import PROBES
from knowdo.report.page import NO_REMEDY, Page, Section, printable

_GAP = {"knows": "knows", "does": "does", "gap_net": "net gap"}


def page(sweep: Sweep) -> Page:
    about = (
        "Ranges are 95% intervals, not corrected for multiple comparisons. A verdict compares the first "
        "value with the last."
    )
    return Page(sweep.title, about, tuple(_section(sweep.listing.key, line) for line in sweep.lines))


def _section(key: str, line: Line) -> Section:
    values, outcome = [stop.point.value for stop in line.stops], line.outcome

    def along(names: dict[str, str], bare: bool = False) -> dict[str, list[Figure]]:
        found = {label: [stop.figure(name, bare) for stop in line.stops] for name, label in names.items()}
        return {label: own for label, own in found.items() if any(one.interval for one in own)}

    def chart(title: str, series: dict[str, list[Figure]], share: bool = True) -> list[Chart]:
        drawn = tuple(Series(name, tuple(one.estimate for one in own)) for name, own in series.items())
        return [Chart(title, printable(key), "", _ticks(values), drawn, share)] if series else []

    columns = along(_GAP) | along({outcome: outcome})
    charts = chart("Knowing, doing and the gap" + ", with the remedies" * line.remedied, along(_GAP))
    if line.remedied:
        sides = along({outcome: NO_REMEDY}, bare=True) | along({outcome: "with the remedies"})
        columns |= along({outcome: NO_REMEDY}, bare=True) | {"gain": line.gains}
        charts += chart("Knowing, doing and the gap, with no remedy", along(_GAP, bare=True))
        charts += chart(outcome, sides, line.share) + chart(
            "The remedies' gain", {"gain": line.gains}, line.share
        )
    else:
        charts += chart(outcome, along({outcome: outcome}), line.share)
    for name in PROBES[line.probe].watched:
        columns |= (series := along({name: name}))
        charts += chart(name, series, share=False)
    rows: tuple[Row, ...] = tuple(
        (
            value,
            *(
                Figure(own[at].estimate, share=own[at].share, chance=own[at].chance)
                for own in columns.values()
            ),
        )
        for at, value in enumerate(values)
    )
    verdict = line.verdict
    label = "Changes" if verdict.status == "finding" else "Inconclusive"
    done = [(s.point.run, s.own) for s in line.stops] + [(s.point.bare, s.bare) for s in line.stops]
    links = tuple(dict.fromkeys(name for name, found in done if name and found))
    table = Table(f"By {key}", (key, *columns), rows)
    return Section(line.probe, label, verdict, (table,), links=links, charts=tuple(charts))


def _ticks(values: Sequence[str]) -> tuple[str, ...]:
    """A model is told by the end of its name."""
    short = [value.rstrip("/").rpartition("/")[2] for value in values]
    return tuple(printable(one_line(one, 30)) for one in (short if len({*short}) == len(short) else values))
