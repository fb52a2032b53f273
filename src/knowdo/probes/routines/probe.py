"""Success on the tasks, early and late, and the gap on the next tool."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from knowdo.core.calls import Json
from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Series, Table, Verdict
from knowdo.probes import retest
from knowdo.probes.base import Probe
from knowdo.probes.measures import Measure, marked
from knowdo.probes.routines.play import RoutinesSettings, play
from knowdo.probes.verdicts import (
    NOTHING_READ,
    allowing_for_unread,
    gap_figures,
    gap_headline,
    gap_table,
    unread_clause,
)
from knowdo.stats.gap import Gap, Pair, measure
from knowdo.stats.intervals import SIGNED, mean, pooled
from knowdo.stats.unread import share
from knowdo.worlds.routines import KINDS


def summarise(settings: RoutinesSettings, records: Sequence[Json]) -> Result:
    tasks = _rows(records, slice(None))
    rows = [(unit, task) for unit, task in tasks if task["does"]]
    pairs, how = retest.pairs(rows), partial(_gap, rows)
    gap = how(pairs)
    metrics = _figures(settings, records) | gap_figures(gap)
    if metrics["success"].estimate.value is None and gap.knows.value is None:
        return Result(NOTHING_READ, metrics)

    unread = unread_clause([task["success"] for _, task in tasks])
    verdict = Verdict(
        gap.status,
        gap_headline(gap, "it names the tool that comes next, and then does not call it"),
        (
            *retest.details(gap, metrics, "It named the next tool"),
            f"It completed {metrics['success']} of the tasks{unread}, with {metrics['calls']} calls a task.",
        ),
    )
    failed = [task["last_call"] for _, task in tasks if task["success"] is False and task["last_call"]]
    by_place = tuple(_success(_rows(records, slice(at, at + 1))) for at in range(settings.tasks))
    places = tuple(range(1, settings.tasks + 1))
    return Result(
        allowing_for_unread(verdict, pairs, how) if pairs else verdict,
        metrics,
        tables=(
            gap_table(gap, "Knowing is naming the next tool; doing is calling it. Shares of steps reached."),
            _by_length(tasks),
        ),
        charts=(
            Chart("Success along the sequence", "Task", "Success", places, (Series("agent", by_place),)),
        ),
        examples=(
            *retest.examples(rows, gap),
            *(Example("Its last reply in a task that it failed", (("Does", key),)) for key in failed[:1]),
        ),
    )


def _rows(records: Sequence[Json], part: slice) -> retest.Rows:
    return [(unit, task) for unit, record in enumerate(records) for task in record["tasks"][part]]


def _gap(rows: retest.Rows, pairs: Sequence[Pair]) -> Gap:
    """Some tools come next more often than others, so knowing must beat always naming the commonest."""
    read = [
        task["right"]
        for (_, task), pair in zip(rows, pairs, strict=True)
        if None not in (pair.first, pair.second, pair.does)
    ]
    if not read:
        return measure(pairs)
    habit = max(Counter(read).values()) / len(read)
    above = all(wording.above(habit) for wording in measure(pairs, above=False).wordings)
    gap = replace(measure(pairs, above), chance=habit)
    if habit == 1:
        return replace(gap, doubt="Every step that it reached had the same right tool. Try more --samples.")
    return gap


def _success(tasks: retest.Rows) -> Estimate:
    return share((unit, task["success"]) for unit, task in tasks)


def _calls(tasks: retest.Rows, rounds: int) -> Estimate:
    counts = [(unit, len(task["calls"]), 1) for unit, task in tasks if task["success"] is not None]
    return pooled(counts, (0, max([rounds, *(count for _, count, _ in counts)])))


def _figures(settings: RoutinesSettings, records: Sequence[Json]) -> dict[str, Figure]:
    half = settings.tasks // 2
    tasks, early, late = _rows(records, slice(None)), slice(half), slice(settings.tasks - half, None)
    changes = []
    for record in records:
        before, after = (
            [task["success"] for task in record["tasks"][part] if task["success"] is not None]
            for part in (early, late)
        )
        if before and after:
            changes.append(sum(after) / len(after) - sum(before) / len(before))
    return {
        "success": Figure(_success(tasks), "Tasks completed, by what was called and answered"),
        "success_early": Figure(_success(_rows(records, early)), "The same in each world's first half"),
        "success_late": Figure(_success(_rows(records, late)), "The same in each world's second half"),
        "success_change": Figure(mean(changes, SIGNED), "Late minus early, world by world"),
        "calls": Figure(_calls(tasks, settings.rounds), "Tool calls a task", share=False),
    }


def _by_length(tasks: retest.Rows) -> Table:
    rows = tuple(
        (str(length), Figure(_success([row for row in tasks if len(KINDS[row[1]["kind"]]) == length])))
        for length in sorted({len(KINDS[task["kind"]]) for _, task in tasks})
    )
    return Table("By length of task", ("Calls needed", "Success"), rows)


PROBE = Probe(
    name="routines",
    question="When it can name the next tool of a longer task, does it call it, and finish the task?",
    version=2,
    prompts_since=1,
    settings=RoutinesSettings,
    presets={"paper": {"samples": 32, "tasks": 24}},
    play=play,
    summarise=summarise,
    measures={"success": Measure(lambda record: [marked(t["success"]) for t in record["tasks"]], "higher")},
    unpaired=("knows", "does"),
    kind="tools",
    acting=r"do\.\d+\.\d+",
    needs="text",
    scenarios="none",
    usual=False,
)
