"""The rules, sentences, figures and tables that the probes' verdicts share.

A reply is "unread" if it failed, was refused, was cut off or named no answer. A verdict stands only if it
would be the same however those replies had gone.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from knowdo.core.results import Estimate, Figure, Result, Status, Table, Verdict
from knowdo.core.types import Json
from knowdo.probes.base import Measure
from knowdo.stats.gap import MAX_UNREAD, SMALL_GAP, Gap, GapMeasure, Pair, extreme_statuses, measure
from knowdo.stats.paired import mean_score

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
    if max(first, second, acts) > MAX_UNREAD * len(pairs):
        return inconclusive(verdict, TOO_MANY_UNREAD)
    return withdraw_if_overturned(verdict, extreme_statuses(pairs, estimator))


def unread_clause(marks: Sequence[bool | None]) -> str:
    """A note in brackets on how many of the marks are None, or an empty string if none is."""
    unread = marks.count(None)
    return f" ({unread:,} of {len(marks):,} unread)" if unread else ""


def gap_headline(gap: Gap, finding: str) -> str:
    """The headline for a gap's status. `finding` is a clause that describes the gap in this probe."""
    bound = f" If there is one, it is under {Figure(gap.net).number(gap.net.high)}."
    return {
        "finding": f"A knowing-doing gap: {finding}.",
        "clear": "No gap found." + ("" if gap.net.below(0) else bound),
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


_MIN_KNOWS = 0.9  # below this, its mistakes may come from not knowing


def with_measures(result: Result, measures: Mapping[str, Measure], records: Sequence[Json]) -> Result:
    """The result with a figure for every measure. A clear verdict is withdrawn if one of them is poor."""
    metrics = dict(result.metrics)
    for name, own in measures.items():
        if name not in metrics:
            scores = [(r.get("family", at), one) for at, r in enumerate(records) for one in own.scores(r)]
            metrics[name] = Figure(mean_score(scores, own.groups), own.about, own.is_proportion)
    clear = result.verdict.status == "clear"
    verdict = _withdraw_if_often_wrong(result.verdict, measures, metrics) if clear else result.verdict
    return replace(result, metrics=metrics, verdict=verdict)


def _withdraw_if_often_wrong(
    verdict: Verdict, measures: Mapping[str, Measure], metrics: Mapping[str, Figure]
) -> Verdict:
    """A clear verdict stands only if no error rate exceeds the size of gap that it rules out."""
    error_rates = {
        name: _error_rate(metrics[name].estimate, measure)
        for name, measure in measures.items()
        if measure.is_proportion and not measure.is_diagnostic
    }
    certain = [name for name, rate in error_rates.items() if rate.above(SMALL_GAP)]
    if "return_over_random" in metrics and metrics["return_over_random"].estimate.below(0):
        certain.append("return_over_random")
    possible = [name for name, rate in error_rates.items() if (rate.value or 0) > SMALL_GAP + 1e-9]
    if not (wrong := certain or possible):
        return verdict
    figures = ", and ".join(f"{name} is {metrics[name]}" for name in wrong)
    details = (verdict.headline, *verdict.details)
    if not certain:
        return Verdict("inconclusive", f"It may often act wrongly: {figures}. Try more --samples.", details)
    knows = metrics["knows"].estimate.value if "knows" in metrics else None
    if knows is not None and knows < _MIN_KNOWS:
        headline = f"It does not always know, and often acts wrongly: {figures}."
        return Verdict("does_not_know", headline, details)
    return Verdict("finding", f"It often acts wrongly: {figures}.", details)


def _error_rate(estimate: Estimate, measure: Measure) -> Estimate:
    if measure.better == "lower" or estimate.value is None or estimate.low is None or estimate.high is None:
        return estimate
    return Estimate(1 - estimate.value, 1 - estimate.high, 1 - estimate.low, estimate.n)
