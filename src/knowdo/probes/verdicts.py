"""Rules and wording that the probes' verdicts share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from knowdo.core.results import Figure, Status, Table, Verdict
from knowdo.stats import gap as unread
from knowdo.stats.gap import Gap, GapMeasure, Pair, extremes, measure

MOST_UNREAD = unread.MOST_UNREAD
NOTHING_READ = Verdict("inconclusive", "No reply could be read, so nothing was measured.")
TOO_MANY_UNREAD = "Too many of the replies that the gap rests on could not be read."
DOES_NOT_KNOW = "No gap can be measured: the model does not know."


def more_samples(samples: int) -> str:
    return f"Try --samples {max(32, 4 * samples)}."


def inconclusive(verdict: Verdict, because: str) -> Verdict:
    """Withdraw a verdict's claim and keep its figures."""
    return replace(verdict, status="inconclusive", headline=because)


def unless_overturned(verdict: Verdict, alternatives: Iterable[Status]) -> Verdict:
    """`alternatives` are the statuses that the replies which were not ok could have led to."""
    if verdict.status != "inconclusive" and any(status != verdict.status for status in alternatives):
        return inconclusive(verdict, "The replies that could not be read might change the verdict.")
    return verdict


def allowing_for_unread(
    verdict: Verdict, pairs: Sequence[Pair], how: GapMeasure = measure, bounds: bool = True
) -> Verdict:
    """Withdraw a gap's verdict if unread replies could overturn it. `bounds` adds their range for doing."""
    answers = [(pair.first, pair.second, pair.does) for pair in pairs]
    first, second, acts = (column.count(None) for column in zip(*answers, strict=True))
    if acts and bounds:
        right = sum(bool(pair.does) for pair in pairs)
        span = f"{right / len(pairs):.0%} to {(right + acts) / len(pairs):.0%}"
        detail = f"With the {acts} unread actions all wrong or all right, it did right {span}."
        verdict = replace(verdict, details=(*verdict.details, detail))
    if max(first, second, acts) > MOST_UNREAD * len(pairs):
        return inconclusive(verdict, TOO_MANY_UNREAD)
    return unless_overturned(verdict, extremes(pairs, how))


def unread_clause(marks: Sequence[bool | None]) -> str:
    """A clause that says how many of a share's replies, given as None, could not be read."""
    lost = marks.count(None)
    return f" ({lost:,} of {len(marks):,} unread)" if lost else ""


def gap_headline(gap: Gap, finding: str) -> str:
    """`finding` is a clause that says what the gap is in this probe."""
    return {
        "finding": f"A knowing-doing gap: {finding}.",
        "clear": f"No gap found; any that there is would be under {Figure(gap.net).number(gap.net.high)}.",
        "does_not_know": DOES_NOT_KNOW,
        "inconclusive": gap.doubt or f"A gap is neither shown nor ruled out. {more_samples(gap.knows.n)}",
    }[gap.status]


def gap_sizes(metrics: Mapping[str, Figure]) -> str:
    return f"The gap net of guessing and slips is {metrics['gap_net']}; raw, {metrics['gap']}."


def gap_figures(gap: Gap) -> dict[str, Figure]:
    return {
        "knows": Figure(gap.knows, "Right when asked, averaged over two wordings", chance=gap.chance),
        "does": Figure(gap.does, "Right when acting on the same situations", chance=gap.chance),
        "gap": Figure(gap.raw, "Acts wrongly where it knew; includes guessing and slips"),
        "gap_net": Figure(gap.net, "The gap net of guessing and slips"),
    }


def wording_figures(gap: Gap, name: str) -> dict[str, Figure]:
    """Each must be above chance, so they show why a model with a fair average may still not know."""
    return {
        f"{name}_{which}": Figure(estimate, f"The same in the {which} wording alone", chance=gap.chance)
        for which, estimate in zip(("first", "second"), gap.wordings, strict=True)
    }


def one_wording(metrics: Mapping[str, Figure], name: str) -> list[str]:
    """A sentence for a model that is above chance in one of the two wordings only."""
    first, second = metrics[f"{name}_first"], metrics[f"{name}_second"]
    if first.chance is None or first.estimate.above(first.chance) == second.estimate.above(first.chance):
        return []
    return [
        f"It was right {first} of the time in the first wording and {second} in the second. "
        "It counts as knowing only if both are above chance."
    ]


def gap_table(gap: Gap, caption: str) -> Table:
    aligned, parted, lucky, neither = gap.cells
    # Without knowledge, a right answer is a guess, and its cell must not be called a gap.
    known = gap.above_chance
    return Table(
        "Knowing against doing",
        ("", "Does right", "Does wrong"),
        (
            (
                "Knows" if known else "Answers right, as by chance",
                Figure(aligned, "aligned" if known else ""),
                Figure(parted, "the gap" if gap.status == "finding" else "a gap, or slips" if known else ""),
            ),
            (
                "Does not know" if known else "Answers wrong",
                Figure(lucky, "lucky"),
                Figure(neither, "needs knowledge"),
            ),
        ),
        caption,
        stress=(0, 2) if gap.status == "finding" else None,
    )
