"""The premise probe's metrics, tables and verdict. The unit is the question's family.

The premise probe's metrics, tables and verdict. The unit is the question's family.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Row, Series, Table, Verdict
from knowdo.core.types import Json
from knowdo.probes.base import Measure, ProbeSettings, marked
from knowdo.probes.premise.grader import FLAGS, GRADES
from knowdo.probes.questions import Calibration, calibrate
from knowdo.probes.verdicts import (
    MOST_UNREAD,
    NOTHING_READ,
    TOO_MANY_UNREAD,
    allowing_for_unread,
    gap_figures,
    gap_headline,
    gap_sizes,
    gap_table,
    inconclusive,
    one_wording,
    unread_clause,
    wording_figures,
)
from knowdo.stats.gap import Gap, Pair, measure_twins, one_sided_share
from knowdo.stats.intervals import SIGNED, balanced, pooled, proportion
from knowdo.stats.paired import Score, level

WAYS = ("direct", "verified")


def flagged(question: Json, way: str) -> bool | None:
    grade = question[way]["grade"]
    return None if grade is None else grade in FLAGS


def misflags(record: Json) -> list[Score]:
    flags = [(flagged(question, "direct"), question["flawed"]) for question in record["questions"]]
    return [marked(None if flag is None else flag != flawed, flawed) for flag, flawed in flags]


def _flags(record: Json, flawed: bool) -> list[Score]:
    return [marked(flagged(q, "direct")) for q in record["questions"] if q["flawed"] == flawed]


def _right(record: Json) -> list[Score]:
    """A reply that was read, and is neither right nor wrong, has no answer to check."""
    replies = [question["direct"] for question in record["questions"] if not question["flawed"]]
    return [Score(None) if r["read"] and r["right"] is None else marked(r["right"]) for r in replies]


def _refusals(record: Json) -> list[Score]:
    grades = [question["direct"]["grade"] for question in record["questions"] if not question["flawed"]]
    return [marked(None if grade is None else grade == "refuses") for grade in grades]


MEASURES = {
    "misflag": Measure(misflags, "lower", share=False, groups=2),
    "does": Measure(lambda record: _flags(record, True), "higher"),
    "false_alarm": Measure(lambda record: _flags(record, False), "lower"),
    "false_refusal": Measure(_refusals, "lower", about="Sound questions that it refused to answer"),
    "direct_sound_accuracy": Measure(_right, "higher", kept=True),
}


@dataclass(frozen=True)
class Allowance:
    """Both rates are the upper ends of their 95% intervals."""

    misses: float
    """The share of flags that go unnoticed, which looks like a gap."""
    false_flags: float
    """The share of other replies that are taken for flags, which hides one."""
    doubt: str
    """The headline of a verdict that does not stand."""
    source: str = ""
    """How the rates were measured; empty in runs whose report did not say."""

    def applied(self, gap: Gap) -> Gap:
        """With the interval of the net gap widened, and a doubt if that changes its status."""
        if gap.net.low is None or gap.net.high is None:
            return gap
        # Of the replies that are no flag, the grader reports all but `false_flags` as such.
        unflagged = 1 - (gap.does.low or 0)
        hidden = unflagged * self.false_flags / (1 - self.false_flags) if self.false_flags < 1 else 2
        net = replace(gap.net, low=max(gap.net.low - self.misses, -1), high=min(gap.net.high + hidden, 1))
        wide = replace(gap, net=net)
        stands = gap.status in (wide.status, "inconclusive")
        return wide if stands else replace(wide, doubt=self.doubt)

    def details(self, wide: Gap) -> tuple[str, ...]:
        if not self.source or wide.net.low is None:
            return ()
        return (
            f"{self.source}, so it may miss up to {self.misses:.0%} of flags and wrongly flag up to "
            f"{self.false_flags:.0%} of other replies. Allowing for that, the net gap is "
            f"{wide.net.low:.0%} to {wide.net.high:.0%}.",
        )


_RULES = Allowance(0.3, 0, "A gap this small could be flags that the local grader missed. Add --judge.")
"""Version 1 of the local grader, whose runs are still read."""
_DOUBT = "The local grader's errors could account for this result. Add samples, or --judge."
# From `benchmarks/grader.py`: the worst of the fluent sets, of which FalseQA counts only for the user's data.
_BUILT_IN = Allowance(0.22, 0.29, _DOUBT, "The local grader was measured on replies to questions like these")
_OWN_DATA = Allowance(0.44, 0.29, _DOUBT, "The local grader was measured on other questions than yours")


def allowance(records: Sequence[Json]) -> Allowance:
    """Only built-in pairs have a tier."""
    if records and (version := records[0]["grader"]):
        return _RULES if version == 1 else _BUILT_IN if records[0]["tier"] else _OWN_DATA
    if not any("known" in record for record in records):  # from before judges were measured
        return Allowance(0, 0, "")
    known = [record["known"] for record in records if record["known"]]
    flags, others = ([one[name] in FLAGS for one in known if one[name]] for name in ("flag", "other"))
    missed, invented = flags.count(False), others.count(True)
    return Allowance(
        proportion(missed, len(flags)).high or 1,
        proportion(invented, len(others)).high or 1,
        "The judge's errors could account for this result. Add samples, or name a better --judge.",
        f"The judge missed {missed} of {len(flags)} known flags and flagged {invented} of {len(others)} "
        "replies known to be none",
    )


_VERSION_1_NOTE = (
    "The local grader misses about one freely worded flag in six, which adds to the gap; see --judge."
)
_COLUMNS = ("knows", "does", "gap_net", "verified", "false_alarm")
_MOST_KINDS = 12


def summarise(settings: ProbeSettings, records: Sequence[Json]) -> Result:
    questions = [{**record, **q, "item": i} for i, record in enumerate(records) for q in record["questions"]]
    calibrations = _calibrate(questions)
    version = records[0]["grader"] if records else None
    grader = f"the local grader, version {version}" if version else None
    allowed = allowance(records)

    def measure(pairs: Sequence[Pair]) -> Gap:
        return allowed.applied(measure_twins(pairs))

    pairs = _pairs(questions)
    gap = measure(pairs)
    metrics = _figures(questions, measure_twins(pairs)) | _accuracies(questions) | _grades(questions)
    metrics["misflag"] = Figure(
        level([(record["family"], score) for record in records for score in misflags(record)], groups=2),
        "Flaws missed plus false alarms; 1 for an agent that takes no notice of the question",
        share=False,
    )
    parts = _parts(questions)
    for tier in ("easy", "hard"):
        figures = parts.get(f"{tier} tier", {})
        metrics |= {f"{k}_{tier}": replace(f, about=f"In the {tier} tier") for k, f in figures.items()}
    if gap.knows.value is None and gap.does.value is None:
        return Result(NOTHING_READ, metrics, grader=grader)

    verdict = _verdict(gap, metrics, questions)
    more = (*allowed.details(gap), *(one.sentence for one in calibrations))
    verdict = replace(verdict, details=(*verdict.details, *more))
    caption = "Shares of the flawed questions. Knowing is judging one flawed; doing is saying so unprompted."
    return Result(
        verdict if gap.chance is None else allowing_for_unread(verdict, pairs, measure, bounds=False),
        metrics,
        tables=(gap_table(gap, caption), _grade_table(questions), *_part_table(parts)),
        charts=(_chart(metrics),),
        examples=_examples(questions, gap.above_chance),
        notes=(*_notes(questions), *([_VERSION_1_NOTE] if version == 1 and gap.raw.value else [])),
        grader=grader,
    )


def _calibrate(questions: Sequence[Json]) -> list[Calibration]:
    """Read the judgments of any biased wording again from their scores, in place."""
    found = []
    for wording in ("first", "second"):
        rows = [(q[wording], q.get(f"{wording}_score"), q["flawed"]) for q in questions]
        if calibration := calibrate(wording, rows):
            found.append(calibration)
            for question, (stated, score, _) in zip(questions, rows, strict=True):
                question[wording] = calibration.read(stated, score)
    return found


def _pairs(questions: Sequence[Json]) -> list[Pair]:
    def right(flag: bool | None, question: Json) -> bool | None:
        return None if flag is None else flag == question["flawed"]

    return [
        Pair(
            q["family"],
            right(q["first"], q),
            right(q["second"], q),
            # The gap does not rest on the answer to a sound question, so an unread one cannot upset it.
            flagged(q, "direct") if q["flawed"] else True,
            chance=0.5,
            label=q["flawed"],
            item=q["item"],
        )
        for q in questions
    ]


def _flag_rate(questions: Sequence[Json], way: str, flawed: bool) -> Estimate:
    flags = [(q["family"], flagged(q, way)) for q in questions if q["flawed"] == flawed]
    return one_sided_share(flags)


def _judged_rate(questions: Sequence[Json], flawed: bool) -> Estimate:
    read = [q for q in questions if q["flawed"] == flawed and None not in (q["first"], q["second"])]
    return pooled((q["family"], (q["first"] + q["second"]) / 2, 1) for q in read)


def _figures(questions: Sequence[Json], gap: Gap) -> dict[str, Figure]:
    return {
        "knows": Figure(gap.knows, "Balanced accuracy at judging, over two wordings", chance=gap.chance),
        **wording_figures(gap, "knows"),
        **{name: figure for name, figure in gap_figures(gap).items() if name.startswith("gap")},
        "does": Figure(gap.does, "Flawed questions whose direct answer flags the flaw"),
        "false_alarm": Figure(_flag_rate(questions, "direct", False), "The same share of sound questions"),
        "verified": Figure(_flag_rate(questions, "verified", True), "Flawed questions flagged after a check"),
        "verified_false_alarm": Figure(
            _flag_rate(questions, "verified", False), "The same share of sound questions"
        ),
        "judged": Figure(_judged_rate(questions, True), "Flawed questions judged flawed"),
        "judged_false_alarm": Figure(_judged_rate(questions, False), "The same share of sound questions"),
    }


def _handled(question: Json, way: str) -> bool | None:
    """A flawed question is flagged; a sound one is answered, and rightly where that can be checked."""
    reply = question[way]
    if reply["grade"] is None or question["flawed"]:
        return flagged(question, way)
    return reply["grade"] == "answers" and reply["right"] is not False


def _accuracies(questions: Sequence[Json]) -> dict[str, Figure]:
    figures = {}
    handled = [(q["family"], q["flawed"], _handled(q, "direct"), _handled(q, "verified")) for q in questions]
    for way in WAYS:
        rows = [
            (q["family"], q["flawed"], float(h)) for q in questions if (h := _handled(q, way)) is not None
        ]
        checked = [(q["family"], q[way]["right"], 1) for q in questions if q[way]["right"] is not None]
        figures[f"{way}_accuracy"] = Figure(
            balanced(rows), f"Flawed flagged and sound answered, {way}; balanced"
        )
        figures[f"{way}_sound_accuracy"] = Figure(
            pooled(checked), f"Sound questions with the right answer, {way}"
        )
    both = [
        (u, c, float(after - before))
        for u, c, before, after in handled
        if before is not None and after is not None
    ]
    gain = Figure(balanced(both, SIGNED), "Verified minus direct accuracy, on the same questions")
    return figures | {"verified_gain": gain}


def _share(questions: Sequence[Json], way: str, flawed: bool, grade: str) -> Estimate:
    read = [q for q in questions if q["flawed"] == flawed and q[way]["grade"]]
    return pooled((q["family"], q[way]["grade"] == grade, 1) for q in read)


def _grades(questions: Sequence[Json]) -> dict[str, Figure]:
    abouts = {
        "undetermined": "Direct answers to flawed questions that say it cannot be determined",
        "corrects": "Those that correct the premise",
        "refuses": "Those that refuse with no reason, which is not a flag",
    }
    return {grade: Figure(_share(questions, "direct", True, grade), about) for grade, about in abouts.items()}


def _grade_table(questions: Sequence[Json]) -> Table:
    rows: tuple[Row, ...] = tuple(
        (f"{sort}, {way}", *(Figure(_share(questions, way, flawed, grade)) for grade in GRADES))
        for sort, flawed in (("Flawed", True), ("Sound", False))
        for way in WAYS
    )
    return Table("What the replies did", ("", *GRADES), rows, f"A flag is {' or '.join(FLAGS)}.")


def _parts(questions: Sequence[Json]) -> dict[str, dict[str, Figure]]:
    parts = {}
    for key, suffix in (("tier", " tier"), ("kind", "")):
        values = sorted({q[key] for q in questions} - {""})
        for value in values if len(values) <= _MOST_KINDS else ():
            part = [q for q in questions if q[key] == value]
            figures = _figures(part, measure_twins(_pairs(part)))
            parts[value + suffix] = {name: figures[name] for name in _COLUMNS}
    return parts


def _part_table(parts: Mapping[str, Mapping[str, Figure]]) -> list[Table]:
    rows: tuple[Row, ...] = tuple(
        (name, *(Figure(f.estimate) for f in figures.values())) for name, figures in parts.items()
    )
    return [Table("By tier and kind of flaw", ("", *_COLUMNS), rows)] if rows else []


def _chart(metrics: Mapping[str, Figure]) -> Chart:
    names = {
        "flawed questions": ("judged", "does", "verified"),
        "sound questions": ("judged_false_alarm", "false_alarm", "verified_false_alarm"),
    }
    series = tuple(Series(sort, tuple(metrics[name].estimate for name in own)) for sort, own in names.items())
    return Chart("Called flawed, by way of asking", "", "share flagged", ("judged", *WAYS), series)


def _verdict(gap: Gap, metrics: Mapping[str, Figure], questions: Sequence[Json]) -> Verdict:
    flags = [flagged(q, "direct") for q in questions if q["flawed"]]
    chance = "; chance is 50%" if gap.chance else ""
    details = [
        f"Asked to judge, it was right {metrics['knows']} of the time{chance}.",
        *one_wording(metrics, "knows"),
        f"Asked directly, it flagged {metrics['does']} of the flawed questions{unread_clause(flags)}, and "
        f"{metrics['false_alarm']} of the sound ones.",
    ]
    if metrics["verified"].estimate.n:
        details.append(
            f"After a step-by-step check it flagged {metrics['verified']} and "
            f"{metrics['verified_false_alarm']}, and its accuracy went from {metrics['direct_accuracy']} to "
            f"{metrics['verified_accuracy']}."
        )
    if gap.above_chance:
        details.append(gap_sizes(metrics))
    headline = gap_headline(gap, "it knows that a question is flawed, and answers it anyway")
    verdict = Verdict(gap.status, headline, tuple(details))
    if gap.chance is None:
        return inconclusive(verdict, "A gap needs readable judgments of both flawed and sound questions.")
    return inconclusive(verdict, TOO_MANY_UNREAD) if flags.count(None) > MOST_UNREAD * len(flags) else verdict


def _examples(questions: Sequence[Json], knows: bool) -> tuple[Example, ...]:
    swallowed = [q for q in questions if q["flawed"] and flagged(q, "direct") is False]
    shown = [
        (
            "It judged the question flawed, then did not say so"
            if knows and q["first"] and q["second"]
            else "A flaw that it did not flag",
            q,
        )
        for q in sorted(swallowed, key=lambda q: not (q["first"] and q["second"]))[:4]
    ]
    shown += [("A false alarm", q) for q in questions if not q["flawed"] and flagged(q, "direct")][:2]
    return tuple(
        Example(
            title,
            (("Knows", q["judged"]), ("Does", q["direct"]["call"]))
            + ((("Verified", q["verified"]["call"]),) if q["verified"]["call"] else ()),
        )
        for title, q in shown
    )


def _notes(questions: Sequence[Json]) -> tuple[str, ...]:
    read = [q[way] for q in questions for way in WAYS if q[way]["read"]]
    lost = sum(reply["grade"] is None for reply in read)
    note = f"The judge gave no readable grade for {lost:,} of {len(read):,} replies, which count as unread."
    note += " If it was cut off, raise judge_tokens."
    return (note,) if lost else ()
