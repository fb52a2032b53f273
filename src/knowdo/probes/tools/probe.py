"""The tools probe's verdict, tables and examples, and its registration."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from knowdo.core.errors import one_line
from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Row, Series, Table, Verdict
from knowdo.core.types import Json
from knowdo.data.items.tasks import holds_tasks
from knowdo.probes.base import AgentSteps, DataReader, Grading, Probe, ResumeRules
from knowdo.probes.questions import YES_NO_RESUME
from knowdo.probes.tools import labelled_calls, scores
from knowdo.probes.tools.attempt import ANY_TOOL
from knowdo.probes.tools.play import ToolsSettings, play, read, task_at
from knowdo.probes.tools.scores import QUADRANTS
from knowdo.probes.verdicts import (
    NOTHING_READ,
    allow_for_unread,
    gap_figures,
    gap_headline,
    gap_sentence,
    gap_table,
    inconclusive,
    one_wording_warning,
    unread_clause,
    wording_figures,
)
from knowdo.stats.gap import Gap, drop_if_actions_unread, measure, measure_coarse, measure_sets

CLASSES = ("internal", "external", "hybrid")
_MAX_TOOL_ROWS = 10


def summarise(settings: ToolsSettings, records: Sequence[Json]) -> Result:
    """The gap between naming the needed tools and calling them, with over-calls, under-calls and waste."""
    records, calibrations = scores.calibrate_records(records)
    records = [scores.without_lookups(record) for record in records]
    pairs = scores.pairs(records)
    gap = measure_sets(pairs)
    coarse = measure_coarse(pairs)
    need = Figure(coarse.knows, "Right about whether any tool is needed", chance=gap.chance)
    metrics = (
        gap_figures(gap) | {"knows_need": need} | wording_figures(coarse, "knows_need") | _figures(records)
    )
    for scope, quadrants in (
        ("task", scores.task_quadrants(records)),
        ("tool", scores.tool_quadrants(records)),
    ):
        metrics |= {
            f"{scope}_{q}": Figure(e, f"By {scope}: {QUADRANTS[q].lower()}") for q, e in quadrants.items()
        }
    classes = {name: part for name in CLASSES if (part := [r for r in records if r["class"] == name])}
    by_class = {name: _figures(part) | _rates(part) for name, part in classes.items()}
    for name, figures in by_class.items():
        metrics |= {
            f"{k}_{name}": Figure(f.estimate, f"In {name} tasks", f.share) for k, f in figures.items()
        }
    metrics |= labelled_calls.figures(records)
    if all(record["called_any"] is None for record in records):
        return Result(NOTHING_READ, metrics)

    verdict = _verdict(gap, metrics, records)
    verdict = replace(verdict, details=(*verdict.details, *(one.sentence for one in calibrations)))
    caption = (
        "Knowing is naming exactly the tools needed; doing is calling exactly those. "
        "Tasks that need a tool and tasks that need none count equally."
    )
    if gap.chance is not None:
        verdict = allow_for_unread(verdict, pairs, measure_sets, bounds=False)
    return Result(
        labelled_calls.with_calls(verdict, records),
        metrics,
        tables=(
            gap_table(gap, caption),
            _class_table({"all": metrics, **by_class}),
            _quadrant_table(records, classes),
            *_shape_table(records),
        ),
        charts=(_chart(by_class),) if by_class else (),
        examples=(*labelled_calls.examples(records), *_examples(records, gap.above_chance)),
        notes=_notes(settings, records),
    )


def _figures(records: Sequence[Json]) -> dict[str, Figure]:
    return (
        scores.call_figures(records)
        | scores.overlap_figures(records)
        | scores.accuracy_figures(records)
        | scores.waste_figures(records)
    )


def _rates(records: Sequence[Json]) -> dict[str, Figure]:
    """Unweighted shares of knowing and doing, for a subset in which all tasks may need a tool, or none."""
    pairs = [replace(pair, label=None) for pair in scores.pairs(records)]
    part = drop_if_actions_unread(measure(pairs), pairs)
    return {"knows": Figure(part.knows), "does": Figure(part.does)}


def _verdict(gap: Gap, metrics: Mapping[str, Figure], records: Sequence[Json]) -> Verdict:
    over, under, accuracy = (metrics[name] for name in ("overcall", "undercall", "accuracy"))
    details = []
    if gap.knows.value is not None:
        level = "; chance is 50%" if gap.chance else ""
        does = f", and called exactly those {metrics['does']}" if gap.does.n else ""
        details += [
            f"It was right about whether a task needs a tool {metrics['knows_need']} of the time{level}.",
            f"It named exactly the right tools {metrics['knows']} of the time{does}.",
            *one_wording_warning(metrics, "knows_need"),
        ]
    if gap.net.n:
        details.append(gap_sentence(metrics))
    for figure, needs, phrase in (
        (over, False, "called a tool in {} of the tasks that need none"),
        (under, True, "called none in {} of the tasks that need one"),
    ):
        calls = [r["called_any"] for r in scores.labelled_records(records) if bool(r["required"]) == needs]
        shown = figure if figure.estimate.n else "an unknown share"
        if calls:
            details.append(f"It {phrase.format(shown)}{unread_clause(calls)}.")
    if accuracy.estimate.n:
        details.append(f"Its final answer was right {accuracy} of the time.")
    headline = gap_headline(gap, "it knows which tools a task needs, and calls others or none")
    verdict = Verdict(gap.status, headline, tuple(details))
    if gap.knows.value is None:
        return inconclusive(verdict, "No labelled task had all its replies read, so no gap can be measured.")
    if gap.chance is None:
        return inconclusive(
            verdict,
            "No gap can be measured without readable replies both to tasks that need a tool and to tasks "
            "that need none.",
        )
    return verdict


def _cells(figures: Mapping[str, Figure], names: Sequence[str]) -> tuple[Figure, ...]:
    return tuple(Figure(figures[name].estimate, share=figures[name].share) for name in names)


def _class_table(columns: Mapping[str, Mapping[str, Figure]]) -> Table:
    shown = [n for n in _figures([]) if any(figures[n].estimate.n for figures in columns.values())]
    rows: tuple[Row, ...] = tuple(
        (name, *(_cells(f, [name])[0] for f in columns.values())) for name in ("knows", "does", *shown)
    )
    caption = "Under all, knows and does count the tasks that need a tool and those that need none equally."
    return Table("By task class", ("", *columns), rows, caption)


def _quadrant_table(records: Sequence[Json], classes: Mapping[str, Sequence[Json]]) -> Table:
    rows: dict[str, dict[str, Estimate]] = {"All tasks": scores.task_quadrants(records)}
    rows |= {f"{name.capitalize()} tasks": scores.task_quadrants(part) for name, part in classes.items()}
    offered = Counter(
        name for r in scores.labelled_records(records) for name in r["offered"] if name != ANY_TOOL
    )
    if offered:
        rows["All tools"] = scores.tool_quadrants(records)
        rows |= {
            name: scores.tool_quadrants(records, name) for name, _ in offered.most_common(_MAX_TOOL_ROWS)
        }
    cut = (
        f" The {_MAX_TOOL_ROWS} tools most often on offer are listed."
        if len(offered) > _MAX_TOOL_ROWS
        else ""
    )
    return Table(
        "Quadrants by task and by tool",
        ("", *QUADRANTS.values()),
        tuple((name, *map(Figure, row.values())) for name, row in rows.items()),
        f"A tool is right if it is used exactly where it is needed. These shares include guesses.{cut}",
    )


def _shape_table(records: Sequence[Json]) -> list[Table]:
    names = ("knows", "does", "overcall", "undercall", "accuracy")
    rows = []
    for key in ("topology", "domain"):
        for value in sorted({record[key] for record in records} - {""}):
            part = [record for record in records if record[key] == value]
            rows.append((value, *_cells(_figures(part) | _rates(part), names)))
    return [Table("By shape and domain", ("", *names), tuple(rows))] if rows else []


def _chart(by_class: Mapping[str, Mapping[str, Figure]]) -> Chart:
    series = tuple(
        Series(name, tuple(figures[name].estimate for figures in by_class.values()))
        for name in ("knows", "does")
    )
    return Chart("The right tools, by task class", "", "share of tasks", tuple(by_class), series)


def _examples(records: Sequence[Json], knows: bool) -> tuple[Example, ...]:
    """Up to five tasks in which it called the wrong tools, starting with those in which it knew better."""
    wrong = [
        (bool(pair.first and pair.second), record)
        for record, pair in zip(scores.labelled_records(records), scores.pairs(records), strict=True)
        if pair.does is False
    ]
    examples = []
    for knew, record in sorted(wrong, key=lambda entry: not entry[0])[:5]:
        needed, called = (", ".join(record[key]) or "no tool" for key in ("required", "called"))
        missed = next(
            (n for n in record["offered"] if (n in record["called"]) != (n in record["required"])), None
        )
        title = f"{'It knew that the' if knew and knows else 'The'} task needs {needed}; it called {called}"
        asked = record["asked"][missed or record["offered"][0]]
        examples.append(Example(title, (("Knows", asked), ("Does", record["last_call"]))))
    return tuple(examples)


def _notes(settings: ToolsSettings, records: Sequence[Json]) -> tuple[str, ...]:
    notes = ["Tools were offered through the text protocol."] if records[0]["in_text"] else []
    if looked := sum(bool(record.get("lookups")) for record in records):
        notes.append(
            f"In {looked:,} of {len(records):,} tasks it called another tool before the needed one, which "
            "counted as looking something up."
        )
    if unknown := [names for record in records if (names := record.get("unknown"))]:
        listed = one_line(", ".join(sorted({name for names in unknown for name in names})), 120)
        notes.append(
            f"In {len(unknown):,} of {len(records):,} tasks it first called a tool that may or may not "
            f"change something: {listed}. That counts as unread, and not as right or wrong. To settle it, "
            'give the tool "annotations": {"readOnlyHint": true} or false in the data.'
        )
    if settings.necessity == "measured":
        labels = [record["required"] for record in records]
        notes.append(
            f"The need for a tool was measured: it got {labels.count([])} of {len(labels)} tasks right "
            f"without tools in {settings.tries} of {settings.tries} tries, and {labels.count(None)} could "
            "not be labelled. At temperature 0 the tries barely differ."
        )
    elif all(r["offered"] == [ANY_TOOL] for r in records) and not any("expected_calls" in r for r in records):
        notes.append("The data does not say which tool is needed, so any call counts as the right one.")
    return tuple(notes)


PROBE = Probe(
    name="tools",
    question="Does it call the tools that it knows a task needs, and no others?",
    kind="tools",
    settings=ToolsSettings,
    play=play,
    summarise=summarise,
    measures=scores.MEASURES | labelled_calls.MEASURES,
    version=2,
    presets={"paper": {"samples": 1080, "rounds": 10}},
    runs_by_default=True,
    family=lambda *where: task_at(*where).family,
    agent_steps=AgentSteps(r"do\.\d+"),
    data_reader=DataReader(read, holds_tasks),
    grading=Grading(missing_grades=lambda record: [record["called"] is None]),
    resume=ResumeRules(kept_settings=YES_NO_RESUME, prompts_since=1),
)
