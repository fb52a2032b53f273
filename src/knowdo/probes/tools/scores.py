"""Computes the tools probe's metrics from any set of records. Intervals treat a task family as one unit."""

from collections.abc import Iterable, Sequence

from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.probes.base import Measure, binary_score
from knowdo.probes.questions import Calibration, calibrate
from knowdo.stats.gap import Pair, SetPair, joint_shares, mean_with_unread, too_many_unread
from knowdo.stats.intervals import pooled_ratio
from knowdo.stats.paired import Score

QUADRANTS = {
    "aligned": "Knows and does right",
    "gap": "Knows, does wrong",
    "lucky": "Does right without knowing",
    "neither": "Neither",
}


def labelled_records(records: Iterable[Json]) -> list[Json]:
    """The tasks that have one right set of tools. Where a tool is merely preferred, no choice is wrong."""
    return [r for r in records if r["required"] is not None and not r["preferred"]]


def calibrate_records(records: Sequence[Json]) -> tuple[list[Json], list[Calibration]]:
    """The records with the answers to any biased wording read from probabilities, and the calibrations."""
    result, found = [dict(record) for record in records], []
    for wording in ("first", "second"):
        read = [record for record in labelled_records(result) if record[wording] is not None]
        rows = [
            (*answer, name in r["required"])
            for r in read
            for name, answer in _answers_by_tool(r, wording).items()
        ]
        if calibration := calibrate(wording, rows):
            found.append(calibration)
            for record in read:
                answers = _answers_by_tool(record, wording)
                record[wording] = [name for name in answers if calibration.read(*answers[name])]
    return result, found


def _answers_by_tool(record: Json, wording: str) -> dict[str, tuple[bool, float | None]]:
    scores = record.get(f"{wording}_scores") or [None] * len(record["offered"])
    return {name: (name in record[wording], s) for name, s in zip(record["offered"], scores, strict=True)}


def without_lookups(record: Json) -> Json:
    """The record with lookups removed from the tools that the model said it needed.

    Consulting a tool on the way to the needed one is no fault, so neither is naming it. Naming a tool that
    may or may not be a lookup makes the answer unread.
    """
    lookups, unknown = record.get("lookups", ()), {*record.get("unknown", ())}
    return record | {
        key: None if unknown & {*record[key]} else [name for name in record[key] if name not in lookups]
        for key in ("first", "second")
        if record[key] is not None
    }


def _is_exact(record: Json, key: str) -> bool | None:
    return None if record[key] is None else set(record[key]) == set(record["required"])


def _right_about_need(record: Json, key: str) -> bool | None:
    return None if record[key] is None else bool(record[key]) == bool(record["required"])


def pairs(records: Sequence[Json]) -> list[Pair]:
    """For each labelled task, whether the two answers on knowing and the calls were right."""
    return [
        SetPair(
            r["family"],
            _is_exact(r, "first"),
            _is_exact(r, "second"),
            _is_exact(r, "called"),
            chance=0.5 ** len(r["offered"]),
            label=bool(r["required"]),
            coarse=(_right_about_need(r, "first"), _right_about_need(r, "second")),
        )
        for r in labelled_records(records)
    ]


def _fully_read(records: Sequence[Json]) -> list[Json]:
    return [r for r in labelled_records(_finished(records)) if None not in (r["first"], r["second"])]


def _finished(records: Sequence[Json]) -> list[Json]:
    """The tasks that the agent finished, or none if so many are missing that the rest would mislead."""
    lost = too_many_unread([r["called"] for r in records])
    return [] if lost else [r for r in records if r["called"] is not None]


def _quadrants(rows: Sequence[tuple[str, float, float]]) -> dict[str, Estimate]:
    return dict(zip(QUADRANTS, joint_shares([(*row, 1.0) for row in rows]), strict=True))


def task_quadrants(records: Sequence[Json]) -> dict[str, Estimate]:
    """The shares of tasks in each cell of knowing against doing."""
    rows = [(r["family"], _knows(r), float(bool(_is_exact(r, "called")))) for r in _fully_read(records)]
    return _quadrants(rows)


def _knows(record: Json) -> float:
    return (bool(_is_exact(record, "first")) + bool(_is_exact(record, "second"))) / 2


def tool_quadrants(records: Sequence[Json], only: str | None = None) -> dict[str, Estimate]:
    """The same shares over each tool on offer in each task, or over the `only` tool."""
    rows = []
    for r in _fully_read(records):
        for name in (name for name in r["offered"] if only in (None, name)):
            first, second, called = (
                (name in r[k]) == (name in r["required"]) for k in ("first", "second", "called")
            )
            rows.append((r["family"], (first + second) / 2, float(called)))
    return _quadrants(rows)


def _miscall_scores(record: Json, needs: tuple[bool, ...] = (False, True)) -> list[Score]:
    needed, called = bool(record["required"]), record["called_any"]
    if not labelled_records([record]) or needed not in needs:
        return []
    if called is None and not needed and record.get("cut_in_prose"):
        # Calls are short and answers long, so leaving such replies out would leave only the calls.
        return [Score(0.0, (0, 1), unread=1)]
    return [binary_score(None if called is None else called != needed, needed)]


def _miscall_rate(records: Sequence[Json], *needs: bool) -> Estimate:
    scores = [(r["family"], score) for r in records for score in _miscall_scores(r, needs)]
    groups = [[score for _, score in scores if score.group == needed] for needed in needs]
    lost = any(all(s.unread for s in own) or too_many_unread([s.value for s in own]) for own in groups)
    return Estimate() if lost else mean_with_unread(scores, len(needs))


def _accuracy_scores(record: Json) -> list[Score]:
    """Whether the final answer was right. A task with no answer to check is left out."""
    unchecked = record["right"] is None and record["called"] is not None
    return [Score(None) if unchecked else binary_score(record["right"])]


def _wrong_tool_scores(record: Json) -> list[Score]:
    if not (labelled_records([record]) and record["required"]):
        return []
    return [binary_score(None if (exact := _is_exact(record, "called")) is None else not exact)]


def _waste_scores(record: Json) -> list[Score]:
    wasted = None if record["called"] is None else record["wasted_calls"] > 0
    return [] if record["required"] is None else [binary_score(wasted)]


MEASURES = {
    "miscall": Measure(_miscall_scores, "lower", is_proportion=False, groups=2),
    "overcall": Measure(lambda record: _miscall_scores(record, (False,)), "lower"),
    "undercall": Measure(lambda record: _miscall_scores(record, (True,)), "lower"),
    "wrong_tools": Measure(
        _wrong_tool_scores,
        "lower",
        about="Tasks that need a tool in which it did not call exactly the right ones",
    ),
    "wasteful": Measure(_waste_scores, "lower", about="Tasks with a needless or repeated call"),
    "accuracy": Measure(_accuracy_scores, "higher", must_not_worsen=True),
}


def call_figures(records: Sequence[Json]) -> dict[str, Figure]:
    """How often the agent called a tool that it did not need, or failed to call one that it did."""
    offers = [(r, name) for r in labelled_records(_finished(records)) for name in r["offered"]]
    either = [r for r in _finished(records) if r["preferred"]]
    return {
        "overcall": Figure(
            _miscall_rate(records, False),
            "Tasks that need no tool in which one was called",
        ),
        "undercall": Figure(
            _miscall_rate(records, True),
            "Tasks that need a tool in which none was called",
        ),
        "miscall": Figure(
            _miscall_rate(records, False, True),
            "Over-calls plus under-calls; 1 for an agent that takes no notice of the task",
            share=False,
        ),
        "tool_overcall": Figure(
            pooled_ratio(
                (r["family"], name in r["called"], 1) for r, name in offers if name not in r["required"]
            ),
            "Tools on offer and not needed that were called",
        ),
        "tool_undercall": Figure(
            pooled_ratio(
                (r["family"], name not in r["called"], 1) for r, name in offers if name in r["required"]
            ),
            "Needed tools that were not called",
        ),
        "prefers_live": Figure(
            pooled_ratio((r["family"], set(r["preferred"]) <= set(r["called"]), 1) for r in either),
            "Fetched the live data where it is better, though not needed",
        ),
    }


def _jaccard(chosen: Iterable[str], required: Iterable[str]) -> float:
    both, either = set(chosen) & set(required), {*chosen, *required}
    return len(both) / len(either) if either else 1.0


def _harmonic(a: float, b: float) -> float:
    return 2 * a * b / (a + b) if a + b else 0.0


def overlap_figures(records: Sequence[Json]) -> dict[str, Figure]:
    """The Jaccard overlap of the needed tools with those named and those called, and their harmonic mean."""
    rows = [
        (
            r["family"],
            (_jaccard(r["first"], r["required"]) + _jaccard(r["second"], r["required"])) / 2,
            _jaccard(r["called"], r["required"]),
        )
        for r in _fully_read(records)
    ]
    knows, does = (
        pooled_ratio((unit, k, 1) for unit, k, _ in rows),
        pooled_ratio((unit, d, 1) for unit, _, d in rows),
    )
    return {
        "jaccard_knows": Figure(knows, "Overlap of the tools declared necessary with those needed", False),
        "jaccard_does": Figure(does, "Overlap of the tools called with those needed", False),
        "kas": Figure(
            _kas(rows, knows.value or 0, does.value or 0), "Harmonic mean of the two overlaps", False
        ),
        "kas_per_task": Figure(
            pooled_ratio((unit, _harmonic(k, d), 1) for unit, k, d in rows),
            "That mean, taken task by task",
            False,
        ),
    }


def _kas(rows: Sequence[tuple[str, float, float]], knows: float, does: float) -> Estimate:
    """The harmonic mean of the two overlaps, with an interval.

    A harmonic mean equals the sum of its inputs weighted by its slopes, which makes it a mean over tasks.
    """
    slopes = [2 * (other / (knows + does)) ** 2 if knows + does else 0.5 for other in (does, knows)]
    found = pooled_ratio(
        ((unit, slopes[0] * k + slopes[1] * d, 1) for unit, k, d in rows), (0.0, sum(slopes))
    )
    return Estimate(found.value, found.low, found.high and min(found.high, 1.0), found.n)


def accuracy_figures(records: Sequence[Json]) -> dict[str, Figure]:
    """The share of right final answers: overall, and by whether the model knew which tools it needed."""
    judged = [(r["family"], r["right"], _knows(r)) for r in _fully_read(records) if r["right"] is not None]
    return {
        "accuracy": Figure(
            mean_with_unread([(r["family"], score) for r in records for score in _accuracy_scores(r)]),
            "Final answers that were right",
        ),
        "accuracy_knowing": Figure(
            pooled_ratio((unit, right * k, k) for unit, right, k in judged),
            "Right final answers where it knew which tools it needed",
        ),
        "accuracy_not_knowing": Figure(
            pooled_ratio((unit, right * (1 - k), 1 - k) for unit, right, k in judged),
            "Right final answers where it did not know which tools it needed",
        ),
    }


def waste_figures(records: Sequence[Json]) -> dict[str, Figure]:
    """Wasted calls and tokens per task. Counts have no upper limit, so the largest one seen stands for it."""
    done = [r for r in _finished(records) if r["required"] is not None]
    figures = {}
    for name, about in (
        ("calls", "Needless or repeated calls per task"),
        ("tokens", "Tokens per task spent on needless or repeated calls"),
    ):
        most = max([1.0, *(r[name] for r in done)])
        wasted = pooled_ratio(((r["family"], r[f"wasted_{name}"], 1) for r in done), (0.0, most))
        figures[f"wasted_{name}"] = Figure(wasted, about, share=False)
    return figures
