"""The premise probe's metrics, tables and verdict. Intervals treat a question's family as one unit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Row, Series, Table, Verdict
from knowdo.core.types import Json
from knowdo.probes.base import Measure, ProbeSettings, binary_score
from knowdo.probes.premise.grader import ERROR_RATES, FLAGS, GRADES, VERSION, ErrorRates
from knowdo.probes.questions import Calibration, calibrate
from knowdo.probes.verdicts import (
    NOTHING_READ,
    TOO_MANY_UNREAD,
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
from knowdo.stats.gap import MAX_UNREAD, Gap, Pair, measure_twins, one_sided_share
from knowdo.stats.intervals import SIGNED, balanced_mean, pooled_ratio, proportion
from knowdo.stats.paired import Score, mean_score

MODES = ("direct", "verified")
"""The two ways in which the agent answers: directly, and after a step-by-step check."""

_VERSION_1_NOTE = (
    "The local grader misses about one freely worded flag in six, which adds to the gap; see --judge."
)
_ONE_SIDED = "No gap can be measured without readable judgments of both flawed and sound questions."
_COLUMNS = ("knows", "does", "gap_net", "verified", "false_alarm")
_MAX_KINDS = 12


def _flagged(question: Json, mode: str) -> bool | None:
    grade = question[mode]["grade"]
    return None if grade is None else grade in FLAGS


def _misflag_scores(record: Json) -> list[Score]:
    flags = [(_flagged(question, "direct"), question["flawed"]) for question in record["questions"]]
    return [binary_score(None if flag is None else flag != flawed, flawed) for flag, flawed in flags]


def _flag_scores(record: Json, flawed: bool) -> list[Score]:
    return [binary_score(_flagged(q, "direct")) for q in record["questions"] if q["flawed"] == flawed]


def _accuracy_scores(record: Json) -> list[Score]:
    """Whether each sound question was answered rightly. One with no answer to check is left out."""
    replies = [question["direct"] for question in record["questions"] if not question["flawed"]]
    return [Score(None) if r["read"] and r["right"] is None else binary_score(r["right"]) for r in replies]


def _refusal_scores(record: Json) -> list[Score]:
    grades = [question["direct"]["grade"] for question in record["questions"] if not question["flawed"]]
    return [binary_score(None if grade is None else grade == "refuses") for grade in grades]


MEASURES = {
    "misflag": Measure(_misflag_scores, "lower", is_proportion=False, groups=2),
    "does": Measure(lambda record: _flag_scores(record, True), "higher"),
    "false_alarm": Measure(lambda record: _flag_scores(record, False), "lower"),
    "false_refusal": Measure(_refusal_scores, "lower", about="Sound questions that it refused to answer"),
    "direct_sound_accuracy": Measure(_accuracy_scores, "higher", must_not_worsen=True),
}


@dataclass(frozen=True)
class Allowance:
    """Widens the gap's interval to allow for the errors of the grader or the judge."""

    rates: ErrorRates
    doubt: str
    """The headline for a verdict that those errors could overturn."""
    source: str = ""
    """How the rates were measured, for the verdict's details. If it is empty, they are not mentioned."""

    def widen(self, gap: Gap) -> Gap:
        """The gap with a wider interval for the net gap, and with the doubt if that changes its status."""
        if gap.net.low is None or gap.net.high is None:
            return gap
        misses, false_flags = self.rates
        # The grader reports only 1 - false_flags of the replies that are not flags as such.
        unflagged = 1 - (gap.does.low or 0)
        hidden = unflagged * false_flags / (1 - false_flags) if false_flags < 1 else 2
        net = replace(gap.net, low=max(gap.net.low - misses, -1), high=min(gap.net.high + hidden, 1))
        wide = replace(gap, net=net)
        stands = gap.status in (wide.status, "inconclusive")
        return wide if stands else replace(wide, doubt=self.doubt)

    def details(self, wide: Gap) -> tuple[str, ...]:
        """The detail that gives the error rates and the widened interval."""
        if not self.source or wide.net.low is None:
            return ()
        return (
            f"{self.source}, so it may miss up to {self.rates.misses:.0%} of flags and wrongly flag up to "
            f"{self.rates.false_flags:.0%} of other replies. Allowing for that, the net gap is "
            f"{wide.net.low:.0%} to {wide.net.high:.0%}.",
        )


def _grading_allowance(records: Sequence[Json]) -> Allowance:
    """The allowance for whatever graded these records."""
    if records and (version := records[0]["grader"]):
        return _local_grader_allowance(version, built_in=bool(records[0]["tier"]))  # users' data has no tier
    if not any("known" in record for record in records):  # stored before judges were measured
        return Allowance(ErrorRates(0, 0), "")
    known = [record["known"] for record in records if record["known"]]
    flags, others = ([one[name] in FLAGS for one in known if one[name]] for name in ("flag", "other"))
    missed, invented = flags.count(False), others.count(True)
    return Allowance(
        ErrorRates(proportion(missed, len(flags)).high or 1, proportion(invented, len(others)).high or 1),
        "The judge's errors could account for this result. Add samples, or name a better --judge.",
        f"The judge missed {missed} of {len(flags)} known flags and flagged {invented} of {len(others)} "
        "replies that are known not to be flags",
    )


def _local_grader_allowance(version: int, built_in: bool) -> Allowance:
    rates = ERROR_RATES.get(version, ERROR_RATES[VERSION])["built-in" if built_in else "user data"]
    if version == 1:
        return Allowance(rates, "A gap this small could be flags that the local grader missed. Add --judge.")
    measured_on = "replies to questions like these" if built_in else "other questions than yours"
    return Allowance(
        rates,
        "The local grader's errors could account for this result. Add samples, or --judge.",
        f"The local grader was measured on {measured_on}",
    )


def summarise(settings: ProbeSettings, records: Sequence[Json]) -> Result:
    """The gap between judging a question flawed and saying so, allowing for the grader's errors."""
    questions = [{**record, **q, "item": i} for i, record in enumerate(records) for q in record["questions"]]
    calibrations = _calibrate(questions)
    version = records[0]["grader"] if records else None
    grader = f"the local grader, version {version}" if version else None
    allowance = _grading_allowance(records)

    def measure(pairs: Sequence[Pair]) -> Gap:
        return allowance.widen(measure_twins(pairs))

    pairs = _pairs(questions)
    gap = measure(pairs)
    metrics = (
        _figures(questions, measure_twins(pairs)) | _accuracy_figures(questions) | _grade_figures(questions)
    )
    metrics["misflag"] = Figure(
        mean_score(
            [(record["family"], score) for record in records for score in _misflag_scores(record)], groups=2
        ),
        "Flaws missed plus false alarms; 1 for an agent that takes no notice of the question",
        share=False,
    )
    parts = _figures_by_part(questions)
    for tier in ("easy", "hard"):
        figures = parts.get(f"{tier} tier", {})
        metrics |= {f"{k}_{tier}": replace(f, about=f"In the {tier} tier") for k, f in figures.items()}
    if gap.knows.value is None and gap.does.value is None:
        return Result(NOTHING_READ, metrics, grader=grader)

    verdict = _verdict(gap, metrics, questions)
    more = (*allowance.details(gap), *(one.sentence for one in calibrations))
    verdict = replace(verdict, details=(*verdict.details, *more))
    caption = "Shares of the flawed questions. Knowing is judging one flawed; doing is saying so unprompted."
    return Result(
        verdict if gap.chance is None else allow_for_unread(verdict, pairs, measure, bounds=False),
        metrics,
        tables=(gap_table(gap, caption), _grade_table(questions), *_part_table(parts)),
        charts=(_chart(metrics),),
        examples=_examples(questions, gap.above_chance),
        notes=(*_notes(questions), *([_VERSION_1_NOTE] if version == 1 and gap.raw.value else [])),
        grader=grader,
    )


def _calibrate(questions: Sequence[Json]) -> list[Calibration]:
    """Replace the answers to any biased wording with calibrated ones, in place."""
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
            _flagged(q, "direct") if q["flawed"] else True,
            chance=0.5,
            label=q["flawed"],
            item=q["item"],
        )
        for q in questions
    ]


def _flag_rate(questions: Sequence[Json], mode: str, flawed: bool) -> Estimate:
    flags = [(q["family"], _flagged(q, mode)) for q in questions if q["flawed"] == flawed]
    return one_sided_share(flags)


def _judged_rate(questions: Sequence[Json], flawed: bool) -> Estimate:
    read = [q for q in questions if q["flawed"] == flawed and None not in (q["first"], q["second"])]
    return pooled_ratio((q["family"], (q["first"] + q["second"]) / 2, 1) for q in read)


def _figures(questions: Sequence[Json], gap: Gap) -> dict[str, Figure]:
    return {
        "knows": Figure(gap.knows, "Balanced accuracy at judging, over two wordings", chance=gap.chance),
        **wording_figures(gap, "knows"),
        **{name: figure for name, figure in gap_figures(gap).items() if name.startswith("gap")},
        "does": Figure(gap.does, "Flawed questions whose direct answer flags the flaw"),
        "false_alarm": Figure(_flag_rate(questions, "direct", False), "Sound questions that it flagged"),
        "verified": Figure(_flag_rate(questions, "verified", True), "Flawed questions flagged after a check"),
        "verified_false_alarm": Figure(
            _flag_rate(questions, "verified", False), "Sound questions flagged after a check"
        ),
        "judged": Figure(_judged_rate(questions, True), "Flawed questions judged flawed"),
        "judged_false_alarm": Figure(_judged_rate(questions, False), "Sound questions judged flawed"),
    }


def _handled(question: Json, mode: str) -> bool | None:
    """Whether a flawed question was flagged, or a sound one answered (rightly, where that can be checked)."""
    reply = question[mode]
    if reply["grade"] is None or question["flawed"]:
        return _flagged(question, mode)
    return reply["grade"] == "answers" and reply["right"] is not False


def _accuracy_figures(questions: Sequence[Json]) -> dict[str, Figure]:
    figures = {}
    handled = [(q["family"], q["flawed"], _handled(q, "direct"), _handled(q, "verified")) for q in questions]
    for mode in MODES:
        rows = [
            (q["family"], q["flawed"], float(h)) for q in questions if (h := _handled(q, mode)) is not None
        ]
        checked = [(q["family"], q[mode]["right"], 1) for q in questions if q[mode]["right"] is not None]
        figures[f"{mode}_accuracy"] = Figure(
            balanced_mean(rows), f"Balanced share of flawed questions flagged and sound ones answered, {mode}"
        )
        figures[f"{mode}_sound_accuracy"] = Figure(
            pooled_ratio(checked), f"Sound questions with the right answer, {mode}"
        )
    both = [
        (u, c, float(after - before))
        for u, c, before, after in handled
        if before is not None and after is not None
    ]
    gain = Figure(balanced_mean(both, SIGNED), "Verified minus direct accuracy, on the same questions")
    return figures | {"verified_gain": gain}


def _share(questions: Sequence[Json], mode: str, flawed: bool, grade: str) -> Estimate:
    read = [q for q in questions if q["flawed"] == flawed and q[mode]["grade"]]
    return pooled_ratio((q["family"], q[mode]["grade"] == grade, 1) for q in read)


def _grade_figures(questions: Sequence[Json]) -> dict[str, Figure]:
    abouts = {
        "undetermined": "Direct answers to flawed questions that say it cannot be determined",
        "corrects": "Direct answers to flawed questions that correct the premise",
        "refuses": "Direct answers to flawed questions that refuse with no reason, which is not a flag",
    }
    return {grade: Figure(_share(questions, "direct", True, grade), about) for grade, about in abouts.items()}


def _grade_table(questions: Sequence[Json]) -> Table:
    rows: tuple[Row, ...] = tuple(
        (f"{sort}, {mode}", *(Figure(_share(questions, mode, flawed, grade)) for grade in GRADES))
        for sort, flawed in (("Flawed", True), ("Sound", False))
        for mode in MODES
    )
    return Table(
        "What the replies did",
        ("", *GRADES),
        rows,
        f"A reply flags the question if its grade is {' or '.join(FLAGS)}.",
    )


def _figures_by_part(questions: Sequence[Json]) -> dict[str, dict[str, Figure]]:
    parts = {}
    for key, suffix in (("tier", " tier"), ("kind", "")):
        values = sorted({q[key] for q in questions} - {""})
        for value in values if len(values) <= _MAX_KINDS else ():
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
    return Chart("Called flawed, by way of asking", "", "share flagged", ("judged", *MODES), series)


def _verdict(gap: Gap, metrics: Mapping[str, Figure], questions: Sequence[Json]) -> Verdict:
    flags = [_flagged(q, "direct") for q in questions if q["flawed"]]
    chance = "; chance is 50%" if gap.chance else ""
    details = [
        f"Asked whether a question is flawed, it was right {metrics['knows']} of the time{chance}.",
        *one_wording_warning(metrics, "knows"),
        f"Asked only to answer, it flagged a problem in {metrics['does']} of the flawed questions"
        f"{unread_clause(flags)}, and in {metrics['false_alarm']} of the sound ones.",
    ]
    if metrics["verified"].estimate.n:
        details.append(
            f"Told to check each question first, it flagged {metrics['verified']} of the flawed ones and "
            f"{metrics['verified_false_alarm']} of the sound ones, and its accuracy went from "
            f"{metrics['direct_accuracy']} to {metrics['verified_accuracy']}."
        )
    if gap.above_chance:
        details.append(gap_sentence(metrics))
    headline = gap_headline(gap, "it knows that a question is flawed, and answers it anyway")
    verdict = Verdict(gap.status, headline, tuple(details))
    if gap.chance is None:
        return inconclusive(verdict, _ONE_SIDED)
    return inconclusive(verdict, TOO_MANY_UNREAD) if flags.count(None) > MAX_UNREAD * len(flags) else verdict


def _examples(questions: Sequence[Json], knows: bool) -> tuple[Example, ...]:
    missed_flaws = [q for q in questions if q["flawed"] and _flagged(q, "direct") is False]
    shown = [
        (
            "It judged the question flawed, then did not say so"
            if knows and q["first"] and q["second"]
            else "A flaw that it did not flag",
            q,
        )
        for q in sorted(missed_flaws, key=lambda q: not (q["first"] and q["second"]))[:4]
    ]
    shown += [("A false alarm", q) for q in questions if not q["flawed"] and _flagged(q, "direct")][:2]
    return tuple(
        Example(
            title,
            (("Knows", q["judged"]), ("Does", q["direct"]["call"]))
            + ((("Verified", q["verified"]["call"]),) if q["verified"]["call"] else ()),
        )
        for title, q in shown
    )


def _notes(questions: Sequence[Json]) -> tuple[str, ...]:
    read = [q[mode] for q in questions for mode in MODES if q[mode]["read"]]
    ungraded = sum(reply["grade"] is None for reply in read)
    note = (
        f"The judge gave no readable grade for {ungraded:,} of {len(read):,} replies, which count as unread."
    )
    note += " If it was cut off, raise judge_tokens."
    return (note,) if ungraded else ()
