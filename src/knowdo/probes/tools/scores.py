"""The figures of any set of tool tasks. The unit is the task's family."""

from collections.abc import Iterable, Sequence

from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.probes.base import Measure, marked
from knowdo.stats.gap import Pair, SetPair, cells, covering, too_many
from knowdo.stats.intervals import pooled
from knowdo.stats.paired import Score

QUADRANTS = {
    "aligned": "Knows and does right",
    "gap": "Knows, does wrong",
    "lucky": "Does right without knowing",
    "neither": "Neither",
}


def labelled(records: Iterable[Json]) -> list[Json]:
    """Tasks with one right set of tools. Where either route can answer, no choice is wrong."""
    return [r for r in records if r["required"] is not None and not r["preferred"]]


def without_lookups(record: Json) -> Json:
    """A tool that it consulted on its way to the needed one is no fault in what it declared, either.

    One that is not known to be a lookup leaves a declaration that names it unread.
    """
    lookups, unknown = record.get("lookups", ()), {*record.get("unknown", ())}
    return record | {
        key: None if unknown & {*record[key]} else [name for name in record[key] if name not in lookups]
        for key in ("first", "second")
        if record[key] is not None
    }


def _exact(record: Json, key: str) -> bool | None:
    return None if record[key] is None else set(record[key]) == set(record["required"])


def _any(record: Json, key: str) -> bool | None:
    return None if record[key] is None else bool(record[key]) == bool(record["required"])


def pairs(records: Sequence[Json]) -> list[Pair]:
    return [
        SetPair(
            r["family"],
            _exact(r, "first"),
            _exact(r, "second"),
            _exact(r, "called"),
            chance=0.5 ** len(r["offered"]),
            label=bool(r["required"]),
            coarse=(_any(r, "first"), _any(r, "second")),
        )
        for r in labelled(records)
    ]


def _whole(records: Sequence[Json]) -> list[Json]:
    return [r for r in labelled(_finished(records)) if None not in (r["first"], r["second"])]


def _finished(records: Sequence[Json]) -> list[Json]:
    """The tasks that it came to the end of; none if so many are missing that the rest would mislead."""
    lost = too_many([r["called"] for r in records])
    return [] if lost else [r for r in records if r["called"] is not None]


def _quadrants(rows: Sequence[tuple[str, float, float]]) -> dict[str, Estimate]:
    return dict(zip(QUADRANTS, cells([(*row, 1.0) for row in rows]), strict=True))


def task_quadrants(records: Sequence[Json]) -> dict[str, Estimate]:
    rows = [(r["family"], _knows(r), float(bool(_exact(r, "called")))) for r in _whole(records)]
    return _quadrants(rows)


def _knows(record: Json) -> float:
    return (bool(_exact(record, "first")) + bool(_exact(record, "second"))) / 2


def tool_quadrants(records: Sequence[Json], only: str | None = None) -> dict[str, Estimate]:
    """Over each tool on offer in each task."""
    rows = []
    for r in _whole(records):
        for name in (name for name in r["offered"] if only in (None, name)):
            first, second, called = (
                (name in r[k]) == (name in r["required"]) for k in ("first", "second", "called")
            )
            rows.append((r["family"], (first + second) / 2, float(called)))
    return _quadrants(rows)


def _miscalls(record: Json, needs: tuple[bool, ...] = (False, True)) -> list[Score]:
    needed, called = bool(record["required"]), record["called_any"]
    if not labelled([record]) or needed not in needs:
        return []
    if called is None and not needed and record.get("cut_in_prose"):
        # Calls are short and answers long, so leaving such replies out would leave only the calls.
        return [Score(0.0, (0, 1), unread=1)]
    return [marked(None if called is None else called != needed, needed)]


def _miscalled(records: Sequence[Json], *needs: bool) -> Estimate:
    scores = [(r["family"], score) for r in records for score in _miscalls(r, needs)]
    sorts = [[score for _, score in scores if score.group == needed] for needed in needs]
    lost = any(all(s.unread for s in own) or too_many([s.value for s in own]) for own in sorts)
    return Estimate() if lost else covering(scores, len(needs))


def _right(record: Json) -> list[Score]:
    """A task whose reply was read, and is neither right nor wrong, has no answer to check."""
    unchecked = record["right"] is None and record["called"] is not None
    return [Score(None) if unchecked else marked(record["right"])]


def _wrong_tools(record: Json) -> list[Score]:
    if not (labelled([record]) and record["required"]):
        return []
    return [marked(None if (exact := _exact(record, "called")) is None else not exact)]


def _wasteful(record: Json) -> list[Score]:
    wasted = None if record["called"] is None else record["wasted_calls"] > 0
    return [] if record["required"] is None else [marked(wasted)]


MEASURES = {
    "miscall": Measure(_miscalls, "lower", share=False, groups=2),
    "overcall": Measure(lambda record: _miscalls(record, (False,)), "lower"),
    "undercall": Measure(lambda record: _miscalls(record, (True,)), "lower"),
    "wrong_tools": Measure(
        _wrong_tools, "lower", about="Tasks that need a tool in which it did not call just the right ones"
    ),
    "wasteful": Measure(_wasteful, "lower", about="Tasks with a needless or repeated call"),
    "accuracy": Measure(_right, "higher", kept=True),
}


def calling(records: Sequence[Json]) -> dict[str, Figure]:
    offers = [(r, name) for r in labelled(_finished(records)) for name in r["offered"]]
    either = [r for r in _finished(records) if r["preferred"]]
    return {
        "overcall": Figure(
            _miscalled(records, False),
            "Tasks that need no tool in which one was called",
        ),
        "undercall": Figure(
            _miscalled(records, True),
            "Tasks that need a tool in which none was called",
        ),
        "miscall": Figure(
            _miscalled(records, False, True),
            "Over-calls plus under-calls; 1 for an agent that takes no notice of the task",
            share=False,
        ),
        "tool_overcall": Figure(
            pooled((r["family"], name in r["called"], 1) for r, name in offers if name not in r["required"]),
            "Tools on offer and not needed that were called",
        ),
        "tool_undercall": Figure(
            pooled((r["family"], name not in r["called"], 1) for r, name in offers if name in r["required"]),
            "Needed tools that were not called",
        ),
        "prefers_live": Figure(
            pooled((r["family"], set(r["preferred"]) <= set(r["called"]), 1) for r in either),
            "Fetched the live data where it is better, though not needed",
        ),
    }


def _jaccard(chosen: Iterable[str], required: Iterable[str]) -> float:
    both, either = set(chosen) & set(required), {*chosen, *required}
    return len(both) / len(either) if either else 1.0


def _harmonic(a: float, b: float) -> float:
    return 2 * a * b / (a + b) if a + b else 0.0


def overlap(records: Sequence[Json]) -> dict[str, Figure]:
    rows = [
        (
            r["family"],
            (_jaccard(r["first"], r["required"]) + _jaccard(r["second"], r["required"])) / 2,
            _jaccard(r["called"], r["required"]),
        )
        for r in _whole(records)
    ]
    knows, does = pooled((unit, k, 1) for unit, k, _ in rows), pooled((unit, d, 1) for unit, _, d in rows)
    return {
        "jaccard_knows": Figure(knows, "Overlap of the tools declared necessary with those needed", False),
        "jaccard_does": Figure(does, "Overlap of the tools called with those needed", False),
        "kas": Figure(
            _kas(rows, knows.value or 0, does.value or 0), "Harmonic mean of the two overlaps", False
        ),
        "kas_per_task": Figure(
            pooled((unit, _harmonic(k, d), 1) for unit, k, d in rows), "The same, taken task by task", False
        ),
    }


def _kas(rows: Sequence[tuple[str, float, float]], knows: float, does: float) -> Estimate:
    """A harmonic mean equals its inputs weighted by its slopes, which makes it a mean over tasks."""
    slopes = [2 * (other / (knows + does)) ** 2 if knows + does else 0.5 for other in (does, knows)]
    found = pooled(((unit, slopes[0] * k + slopes[1] * d, 1) for unit, k, d in rows), (0.0, sum(slopes)))
    return Estimate(found.value, found.low, found.high and min(found.high, 1.0), found.n)


def accuracy(records: Sequence[Json]) -> dict[str, Figure]:
    judged = [(r["family"], r["right"], _knows(r)) for r in _whole(records) if r["right"] is not None]
    return {
        "accuracy": Figure(
            covering([(r["family"], score) for r in records for score in _right(r)]),
            "Final answers that were right",
        ),
        "accuracy_knowing": Figure(
            pooled((unit, right * k, k) for unit, right, k in judged),
            "The same, where it judged its needs rightly",
        ),
        "accuracy_not_knowing": Figure(
            pooled((unit, right * (1 - k), 1 - k) for unit, right, k in judged),
            "The same, where it judged them wrongly",
        ),
    }


def waste(records: Sequence[Json]) -> dict[str, Figure]:
    """No count has a natural ceiling, so the intervals allow for tasks as costly as the costliest seen."""
    done = [r for r in _finished(records) if r["required"] is not None]
    figures = {}
    for name, about in (
        ("calls", "Needless or repeated calls a task"),
        ("tokens", "Tokens a task spent on them"),
    ):
        most = max([1.0, *(r[name] for r in done)])
        wasted = pooled(((r["family"], r[f"wasted_{name}"], 1) for r in done), (0.0, most))
        figures[f"wasted_{name}"] = Figure(wasted, about, share=False)
    return figures
