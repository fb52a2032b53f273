"""Rules and wording that the probes' verdicts share."""

from collections.abc import Iterable
from dataclasses import replace

from knowdo.core.results import Figure, Status, Table, Verdict
from knowdo.stats.gap import Gap

MOST_UNREAD = 0.1
NOTHING_READ = Verdict("inconclusive", "No reply could be read, so nothing was measured.")
DOES_NOT_KNOW = "No gap can be measured: the model does not know."


def more_samples(samples: int) -> str:
    return f"Try a new run with --samples {max(32, 4 * samples)}."


def inconclusive(verdict: Verdict, because: str) -> Verdict:
    """Withdraw a verdict's claim and keep its figures."""
    return replace(verdict, status="inconclusive", headline=because)


def unless_overturned(verdict: Verdict, alternatives: Iterable[Status]) -> Verdict:
    """`alternatives` are the statuses that the replies which were not ok could have led to."""
    if verdict.status != "inconclusive" and any(status != verdict.status for status in alternatives):
        return inconclusive(verdict, "The replies that could not be read might change the verdict.")
    return verdict


def gap_figures(gap: Gap) -> dict[str, Figure]:
    return {
        "knows": Figure(gap.knows, "Right when asked, averaged over two wordings", chance=gap.chance),
        "does": Figure(gap.does, "Right when acting on the same situations", chance=gap.chance),
        "gap": Figure(gap.raw, "Acts wrongly where it knew; includes guessing and slips"),
        "gap_net": Figure(gap.net, "The gap net of guessing and slips"),
    }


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
