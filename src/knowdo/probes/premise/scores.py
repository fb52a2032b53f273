"""What each direct answer of the premise probe came to."""

from knowdo.core.calls import Json
from knowdo.probes.measures import Measure, marked
from knowdo.probes.premise.grader import FLAGS
from knowdo.stats.paired import Score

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
