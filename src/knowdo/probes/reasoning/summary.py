"""The reasoning probe's records as figures and a verdict."""

from collections.abc import Callable, Iterator, Sequence

from knowdo.core.calls import Json
from knowdo.core.results import Estimate, Example, Figure, Result, Table, Verdict
from knowdo.probes import verdicts
from knowdo.probes.base import ProbeSettings
from knowdo.probes.measures import marked
from knowdo.stats import paired
from knowdo.stats.gap import Gap, Pair, measure
from knowdo.stats.intervals import pooled
from knowdo.stats.unread import share

_SORTS = {"documents": (True, "need a document"), "everyday": (False, "need no document")}
_FLIPS = {"wrong_to_right": (False, True), "right_to_wrong": (True, False)}


def summarise(settings: ProbeSettings, records: Sequence[Json]) -> Result:
    pairs = [
        Pair(r["family"], r["knows"][0]["right"], r["knows"][1]["right"], r["does"]["right"], 0.5)
        for r in records
        if r["knows"]
    ]
    gap, flips, sorts = measure(pairs), _flips(records), _by_sort(records)
    metrics = {
        "accuracy": Figure(_accuracy(records), "Right answers, among the replies that were read"),
        "accuracy_worst": Figure(
            _share(records, lambda r: bool(_right(r))), "The same, with the others wrong"
        ),
        **verdicts.gap_figures(gap),
        "does": Figure(gap.does, "Right answers, where knowing was read too"),
        **verdicts.wording_figures(gap, "knows"),
        **flips,
        **sorts,
    }
    tables = [
        verdicts.gap_table(
            gap, "Knowing is picking the right one of two solutions, which a guess does half the time."
        ),
        *([_listed("Beside the bare model", flips)] if flips else []),
        *([_listed("By sort of question", sorts)] if sorts else []),
    ]
    return Result(
        _verdict(records, gap, pairs, metrics), metrics, tuple(tables), examples=(*_examples(records, gap),)
    )


def _right(record: Json) -> bool | None:
    right: bool | None = record["does"]["right"]
    return right


def _share(records: Sequence[Json], mark: Callable[[Json], bool | None]) -> Estimate:
    return pooled((r["family"], hit, 1) for r in records if (hit := mark(r)) is not None)


def _accuracy(records: Sequence[Json]) -> Estimate:
    return share((record["family"], _right(record)) for record in records)


def _both(record: Json) -> tuple[bool | None, bool | None]:
    return record.get("bare", {}).get("right"), _right(record)


def _flips(records: Sequence[Json]) -> dict[str, Figure]:
    if not any("bare" in record for record in records):
        return {}
    read = [record for record in records if None not in _both(record)]
    before, after = ([(r["family"], marked(r[side]["right"])) for r in read] for side in ("bare", "does"))
    return {
        "bare_accuracy": Figure(paired.level(before), "Right with no remedy, where both replies were read"),
        **{
            name: Figure(
                pooled((r["family"], _both(r) == way, 1) for r in read),
                f"Problems that went from {name.replace('_', ' ')}",
            )
            for name, way in _FLIPS.items()
        },
        "gain": Figure(paired.difference(before, after), "Right with the remedies, less right without"),
    }


def _by_sort(records: Sequence[Json]) -> dict[str, Figure]:
    figures = {}
    for name, (needed, which) in _SORTS.items():
        own = [record for record in records if record["needs_documents"] is needed]
        if own:
            figures[f"accuracy_{name}"] = Figure(_accuracy(own), f"Right, on questions that {which}")
        if any("retrieved" in record["does"] for record in own):
            retrieved = _share(own, lambda record: record["does"].get("retrieved"))
            figures[f"retrieved_{name}"] = Figure(retrieved, f"Retrieved, for questions that {which}")
    return figures


def _listed(title: str, figures: dict[str, Figure]) -> Table:
    return Table(title, ("", "share"), tuple((one.about, Figure(one.estimate)) for one in figures.values()))


def _verdict(records: Sequence[Json], gap: Gap, pairs: Sequence[Pair], metrics: dict[str, Figure]) -> Verdict:
    marks = [_right(record) for record in records]
    if all(mark is None for mark in marks):
        return verdicts.NOTHING_READ
    details = [f"It solved {metrics['accuracy']} of the problems{verdicts.unread_clause(marks)}."]
    if "gain" in metrics:
        details.append(
            f"Its remedies turned {metrics['wrong_to_right']} of them from wrong to right, and "
            f"{metrics['right_to_wrong']} from right to wrong."
        )
    if not pairs:
        return Verdict(
            "inconclusive", "No gap can be measured: there is no wrong answer to offer.", (*details,)
        )
    if gap.knows.value is not None:
        details.append(
            f"Of two solutions it picked the right one {metrics['knows']} of the time; chance is 50%."
        )
        details += [verdicts.gap_sizes(metrics)] * gap.above_chance
    headline = verdicts.gap_headline(gap, "it recognises right solutions that it does not produce")
    verdict = verdicts.allowing_for_unread(Verdict(gap.status, headline, (*details,)), pairs, bounds=False)
    return _allowing_for_misses(verdict, gap, max(record.get("miss_rate", 0.0) for record in records))


def _allowing_for_misses(verdict: Verdict, gap: Gap, rate: float) -> Verdict:
    """A grader that marks this share of right replies wrong adds at most as much to the net gap."""
    if verdict.status != "finding" or gap.net.above(rate):
        return verdict
    return verdicts.inconclusive(
        verdict,
        f"The gap may be the grader's, which marks up to {rate:.0%} of right replies wrong. "
        + verdicts.more_samples(gap.knows.n),
    )


def _examples(records: Sequence[Json], gap: Gap) -> Iterator[Example]:
    parted = [r for r in records if [one["right"] for one in (*r["knows"], r["does"])] == [True, True, False]]
    for record in parted[:3] if gap.above_chance else ():
        calls = ("Knows", record["knows"][0]["call"]), ("Does", record["does"]["call"])
        yield Example("It picked the right solution, then wrote a wrong one", calls)
    for name, way in _FLIPS.items():
        for record in [record for record in records if _both(record) == way][:2]:
            calls = ("Bare", record["bare"]["call"]), ("With the remedies", record["does"]["call"])
            yield Example(f"From {name.replace('_', ' ')}", calls)
    for right, title in ((True, "A right answer"), (False, "A wrong answer")):
        for record in [record for record in records if _right(record) is right][:1]:
            yield Example(title, (("Does", record["does"]["call"]),))
