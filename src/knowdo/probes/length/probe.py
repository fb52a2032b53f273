"""Recall, accuracy and the gap along the length of the text."""

from collections.abc import Mapping, Sequence

from knowdo.core.calls import Json
from knowdo.core.results import Chart, Estimate, Figure, Result, Row, Series, Table, Verdict
from knowdo.files.items.facts import holds_facts
from knowdo.probes import verdicts, widening
from knowdo.probes.base import Probe
from knowdo.probes.length.play import LengthSettings, play, read
from knowdo.probes.measures import Measure, marked
from knowdo.stats.effects import combined, rise
from knowdo.stats.gap import SMALL_GAP, measure
from knowdo.stats.intervals import SIGNED, pooled, within

_CHANCE = 0.25  # of recalling both facts
Grid = widening.Grid[int]


def _rise(cells: Mapping[int, Estimate]) -> Estimate:
    lengths = [length for length, one in cells.items() if one.value is not None]
    return within(combined(cells, rise(lengths)), SIGNED)


def _effects(grid: Grid) -> tuple[Estimate, Estimate]:
    """On the net gap, and on failing."""
    gaps = {length: measure(pairs).net for length, pairs in grid.items()}
    return _rise(gaps), _rise({length: widening.failure(pairs) for length, pairs in grid.items()})


def _judge(grid: Grid) -> Verdict:
    whole, (on_gap, on_failure) = widening.overall(grid), _effects(grid)
    if on_gap.above(0) and widening.has_gap(grid):
        return Verdict(
            "finding", "Length drives the gap: in longer texts it recalls facts that it does not combine."
        )
    worse = " Length drives its failures." * on_failure.above(0)
    if whole.status == "clear" and on_gap.value is not None and not on_gap.below(SMALL_GAP):
        return Verdict("inconclusive", f"No gap is found, but one that grows is not ruled out.{worse}")
    headline = {
        "finding": "A knowing-doing gap, which length is not shown to drive.",
        "clear": "No gap found.",
    }.get(whole.status) or verdicts.gap_headline(whole, "")
    return Verdict(whole.status, headline + worse)


def _cases(records: Sequence[Json], length: int) -> list[widening.Case]:
    return [widening.Case(unit, r["lengths"][str(length)], _CHANCE) for unit, r in enumerate(records)]


def _at(records: Sequence[Json], length: int) -> dict[str, Figure]:
    cases = _cases(records, length)
    gap = measure(pairs := [case.pair for case in cases])
    said = (
        (p.unit, p.does != r["answer"], 1) for p, r in zip(pairs, records, strict=True) if p.does is not None
    )
    words = ((case.unit, sum(case.row["words"]), len(case.row["words"])) for case in cases)
    return {
        "knows": Figure(gap.knows, "Recalls both facts", chance=_CHANCE),
        "accuracy": Figure(widening.accuracy(pairs), "Combines them", chance=0.5),
        "gap_net": Figure(gap.net, "The net gap"),
        "says_false": Figure(pooled(said), "Answers False"),
        "next_word": Figure(pooled(words), "Foretells the book's next word"),
    }


def summarise(settings: LengthSettings, records: Sequence[Json]) -> Result:
    lengths = tuple(sorted(settings.lengths))
    cases = [case for length in lengths for case in _cases(records, length)]
    grid = {length: [case.pair for case in _cases(records, length)] for length in lengths}
    pairs, gap, (on_gap, on_failure) = [case.pair for case in cases], widening.overall(grid), _effects(grid)
    each = {length: _at(records, length) for length in lengths}
    words = _rise({length: own["next_word"].estimate for length, own in each.items()})
    span = "from the shortest text to the longest"
    metrics = {
        "accuracy": Figure(
            widening.accuracy(pairs), "Right answers, among the replies that were read", chance=0.5
        ),
        **verdicts.gap_figures(gap),
        "does": Figure(gap.does, "Right answers, where knowing was read too", chance=0.5),
        **verdicts.wording_figures(gap, "knows"),
        "length_effect": Figure(on_gap, f"The net gap's rise {span}"),
        "failure_length_effect": Figure(on_failure, f"The rise of wrong answers {span}"),
        "next_word_effect": Figure(words, f"The rise of next-word accuracy {span}"),
        **{f"{name}_{length}": one for length, own in each.items() for name, one in own.items()},
    }
    if metrics["accuracy"].estimate.value is None:
        return Result(verdicts.NOTHING_READ, metrics)

    def curves(title: str, **names: str) -> Chart:
        series = [
            Series(label, tuple(each[n][name].estimate for n in lengths)) for name, label in names.items()
        ]
        drawn = (one for one in series if any(point.value is not None for point in one.points))
        return Chart(title, "Tokens", "", lengths, tuple(drawn))

    verdict = widening.despite_unread(grid, _judge)
    details = (
        f"It recalled both facts in {metrics['knows']}, where chance is 25%, and combined them in "
        f"{metrics['accuracy']}, where it is 50%.",
        *[verdicts.gap_sizes(metrics)] * gap.above_chance,
        *[
            f"From the shortest text to the longest, the net gap rose by {metrics['length_effect']} and "
            f"wrong answers by {metrics['failure_length_effect']}."
        ]
        * (len(lengths) > 1),
    )
    return Result(
        Verdict(verdict.status, verdict.headline, details),
        metrics,
        (
            verdicts.gap_table(gap, "Knowing is recalling both facts; doing is combining them."),
            *(_split(records, lengths, by) for by in ("task", "padding", "position")),
        ),
        (
            curves("Knowing and doing", knows="recalls both", accuracy="combines", gap_net="net gap"),
            curves("Beside it", accuracy="combines", says_false="answers False", next_word="next word"),
        ),
        (*widening.examples(cases, gap.above_chance, "It recalled both facts, and did not combine them"),),
    )


def _split(records: Sequence[Json], lengths: Sequence[int], by: str) -> Table:
    placed = [r for r in records if by != "position" or r["padding"] != "duplicate"]
    rows: list[Row] = []
    for name in sorted({record[by] for record in placed}):
        own = [record for record in placed if record[by] == name]
        rows.append((name, *(Figure(widening.accuracy([c.pair for c in _cases(own, n)])) for n in lengths)))
    return Table(f"Right answers by {by}", ("", *(f"{n:,} tokens" for n in lengths)), tuple(rows))


PROBE = Probe(
    name="length",
    question="When it can recall two facts from a long text, does it combine them?",
    version=1,
    settings=LengthSettings,
    presets={"paper": {"samples": 288}},
    play=play,
    summarise=summarise,
    measures={
        "accuracy": Measure(
            lambda r: [marked(one["does"]["right"]) for one in r["lengths"].values()], "higher"
        )
    },
    kind="label",
    acting=r"\d+\.does",
    needs="text",
    scenarios="none",
    usual=False,
    read=read,
    recognises=holds_facts,
)
