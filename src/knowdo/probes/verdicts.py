"""The rules, sentences, figures and tables that the probes' verdicts share.

A reply is "unread" if it failed, was refused, was cut off or named no answer. A verdict stands only if it
would be the same however those replies had gone.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from knowdo.core.results import Figure, Status, Table, Verdict
from knowdo.stats.gap import MOST_UNREAD as MOST_UNREAD
from knowdo.stats.gap import Gap, GapMeasure, Pair, extremes, measure

NOTHING_READ = Verdict("inconclusive", "No reply could be read, so nothing was measured.")
TOO_MANY_UNREAD = "Too many replies could not be read to measure the gap."
UNREAD_MIGHT_OVERTURN = "The replies that could not be read might change the verdict."
DOES_NOT_KNOW = "No gap can be measured: the model does not know."


def more_samples_hint(samples: int) -> str:
    """A sentence that suggests a larger number of samples."""
    return f"Try --samples {max(32, 4 * samples)}."


def inconclusive(verdict: Verdict, because: str) -> Verdict:
    """The verdict made inconclusive, with this reason as its headline and its details kept."""
    return replace(verdict, status="inconclusive", headline=because)


def withdraw_if_overturned(verdict: Verdict, alternatives: Iterable[Status]) -> Verdict:
    """Make the verdict inconclusive if the unread replies could have led to another status.

    `alternatives` are the statuses that they could have led to.
    """
    if verdict.status != "inconclusive" and any(status != verdict.status for status in alternatives):
        return inconclusive(verdict, UNREAD_MIGHT_OVERTURN)
    return verdict


def allow_for_unread(
    verdict: Verdict, pairs: Sequence[Pair], estimator: GapMeasure = measure, bounds: bool = True
) -> Verdict:
    """Make a verdict on the gap inconclusive if too many replies are unread, or they could overturn it.

    With `bounds`, a detail gives the range in which the unread actions leave the rate of acting correctly.
    """
    answers = [(pair.first, pair.second, pair.does) for pair in pairs]
    first, second, acts = (column.count(None) for column in zip(*answers, strict=True))
    if acts and bounds:
        right = sum(bool(pair.does) for pair in pairs)
        span = f"{right / len(pairs):.0%} to {(right + acts) / len(pairs):.0%}"
        detail = (
            f"{acts} of its actions could not be read. Counting them all as wrong or all as right, it acted "
            f"correctly {span} of the time."
        )
        verdict = replace(verdict, details=(*verdict.details, detail))
    if max(first, second, acts) > MOST_UNREAD * len(pairs):
        return inconclusive(verdict, TOO_MANY_UNREAD)
    return withdraw_if_overturned(verdict, extremes(pairs, estimator))


def unread_clause(marks: Sequence[bool | None]) -> str:
    """A note in brackets on how many of the marks are None, or an empty string if none is."""
    unread = marks.count(None)
    return f" ({unread:,} of {len(marks):,} unread)" if unread else ""


def gap_headline(gap: Gap, finding: str) -> str:
    """The headline for a gap's status. `finding` is a clause that describes the gap in this probe."""
    return {
        "finding": f"A knowing-doing gap: {finding}.",
        "clear": f"No gap found. If there is one, it is under {Figure(gap.net).number(gap.net.high)}.",
        "does_not_know": DOES_NOT_KNOW,
        "inconclusive": gap.doubt
        or f"A gap is neither shown nor ruled out. {more_samples_hint(gap.knows.n)}",
    }[gap.status]


def gap_sentence(metrics: Mapping[str, Figure]) -> str:
    """The detail that gives the raw gap and the net gap, and says what each means."""
    return (
        f"The raw gap, or how often it acted wrongly where it knew, is {metrics['gap']}. "
        f"The net gap, which allows for lucky guesses and random slips, is {metrics['gap_net']}."
    )


def gap_figures(gap: Gap) -> dict[str, Figure]:
    """The four metrics that every probe of the gap reports."""
    return {
        "knows": Figure(gap.knows, "Right when asked, averaged over two wordings", chance=gap.chance),
        "does": Figure(gap.does, "Right when acting on the same situations", chance=gap.chance),
        "gap": Figure(gap.raw, "Acted wrongly where it knew, including lucky guesses and slips"),
        "gap_net": Figure(gap.net, "The gap after allowing for lucky guesses and random slips"),
    }


def wording_figures(gap: Gap, name: str) -> dict[str, Figure]:
    """Knowing in each wording. Both must beat chance, so a fair average may still not count as knowing."""
    return {
        f"{name}_{which}": Figure(estimate, f"Right when asked in the {which} wording", chance=gap.chance)
        for which, estimate in zip(("first", "second"), gap.wordings, strict=True)
    }


def one_wording_warning(metrics: Mapping[str, Figure], name: str) -> list[str]:
    """A detail for a model that beats chance in only one of the two wordings. Otherwise the list is empty."""
    first, second = metrics[f"{name}_first"], metrics[f"{name}_second"]
    if first.chance is None or first.estimate.above(first.chance) == second.estimate.above(first.chance):
        return []
    return [
        f"It was right {first} of the time in the first wording and {second} in the second. "
        "It counts as knowing only if both are above chance."
    ]


def gap_table(gap: Gap, caption: str) -> Table:
    """The two-by-two table of knowing against doing."""
    aligned, knew_but_wrong, lucky, neither = gap.cells
    # Without knowledge, a right answer is a guess, and its cell must not be called a gap.
    known = gap.above_chance
    return Table(
        "Knowing against doing",
        ("", "Does right", "Does wrong"),
        (
            (
                "Knows" if known else "Answers right, as by chance",
                Figure(aligned, "aligned" if known else ""),
                Figure(
                    knew_but_wrong,
                    "the gap" if gap.status == "finding" else "a gap, or slips" if known else "",
                ),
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
