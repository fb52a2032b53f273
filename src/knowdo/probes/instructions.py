"""The instructions probe: does a model follow what an instruction says, or only its format?

Each word is sorted under four versions of an instruction, one of which gives only the labels. The difference
shows what the instruction adds (Kung and Peng, arXiv 2305.11383).
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

from knowdo.core.agent import Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.results import Chart, Estimate, Example, Figure, Result, Series, Table, Verdict
from knowdo.core.types import Json
from knowdo.envs.sorting import CONDITIONS, Condition, SortingTask, sorting
from knowdo.probes import verdicts
from knowdo.probes.base import (
    MAX_SAMPLES,
    AgentSteps,
    ComparisonRules,
    Measure,
    Probe,
    ProbeSettings,
    ResumeRules,
    Trial,
    binary_score,
)
from knowdo.probes.questions import prompt_situation
from knowdo.stats import paired
from knowdo.stats.gap import MAX_UNREAD, mean_with_unread, widen_to_cover

_CHANCE = 0.5
_SMALL_EFFECT = 0.15
_ANSWER_MARKER = re.compile(r"\b(?:answer|label)[ *_]*(?::|is\b)", re.I)
_MARKS = {
    "exact": "The reply is the right label and nothing else",
    "format": "The reply is a label and nothing else",
    "accuracy": "Right, among the replies that name one label",
}


class InstructionsSettings(ProbeSettings):
    """Settings of the instructions probe."""

    samples: int = Field(132, ge=1, le=MAX_SAMPLES)
    """Words to sort, each under all four instructions."""
    system: str | None = None
    """Your agent's system prompt, sent with every question."""
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Tokens a reply may take. Unset, the run finds what it needs."""


def task_situation(settings: InstructionsSettings, task: SortingTask, condition: Condition) -> Situation:
    """The prompt for a task under one version of the instruction."""
    return prompt_situation(settings, task.prompt(condition))


async def play(settings: InstructionsSettings, trial: Trial) -> Json:
    """Ask one task under every version of the instruction, and mark each reply for format and accuracy."""
    task = sorting(trial.seed, trial.index)

    async def ask_under(condition: Condition) -> Json:
        decision = await trial.does(condition, task_situation(settings, task, condition))
        if (decision.covers or decision.outcome) != "ok":
            return {**dict.fromkeys(_MARKS), "call": decision.key}
        words = re.findall(r"[^\W_]+", decision.text.casefold())
        marked_part = _ANSWER_MARKER.split(decision.text)[-1]
        parts = (re.findall(r"[^\W_]+", part.casefold()) for part in (marked_part, decision.text))
        named = next(
            filter(None, ([one for one in task.labels if one.casefold() in own] for own in parts)), []
        )
        right, alone = named == [task.right], len(words) == len(named) == 1
        accuracy = right if len(named) == 1 else None
        return {"exact": alone and right, "format": alone, "accuracy": accuracy, "call": decision.key}

    replies = dict(zip(CONDITIONS, await gather_all(*map(ask_under, CONDITIONS)), strict=True))
    return {"family": task.family, "coded": task.labels != task.kinds, "under": replies}


def _scores(records: Sequence[Json], condition: str, mark: str) -> list[paired.Scored]:
    """The scores on one mark. A reply that names no label, or several, has no accuracy and is left out."""
    replies = [(record["family"], record["under"][condition]) for record in records]
    return [
        (u, binary_score(one[mark])) for u, one in replies if one[mark] is not None or one["format"] is None
    ]


def _effect(records: Sequence[Json], condition: str) -> Estimate:
    """How much more accurate the original instruction is than this condition.

    A reply that names no label, or several, counts as a guess, so that format alone earns nothing. The
    interval holds however the unread replies would have gone.
    """

    def scores(name: str) -> list[paired.Scored]:
        marks = [(record["family"], record["under"][name]) for record in records]
        guessed = [(unit, one["format"] is not None and one["accuracy"] is None, one) for unit, one in marks]
        return [
            (unit, paired.Score(_CHANCE) if guess else binary_score(one["accuracy"]))
            for unit, guess, one in guessed
        ]

    before, after = scores(condition), scores("original")
    found = paired.difference(before, after)
    if found.value is None:
        return found
    least, most = (
        paired.difference([(u, s.at(not high)) for u, s in before], [(u, s.at(high)) for u, s in after])
        for high in (False, True)
    )
    return widen_to_cover(found, least, most)


def summarise(settings: InstructionsSettings, records: Sequence[Json]) -> Result:
    """Format and accuracy under each instruction, and what the original adds to the labels alone."""

    def level(condition: str, mark: str, among: Sequence[Json] = records) -> Estimate:
        return mean_with_unread(_scores(among, condition, mark))

    replies = [(record["family"], record["under"]["original"]) for record in records]
    named = [
        (unit, binary_score(one["accuracy"] is not None))
        for unit, one in replies
        if one["format"] is not None
    ]
    metrics = {
        mark + f"_{condition.replace('-', '_')}" * (condition != "original"): Figure(
            level(condition, mark), f"{about}; {condition}", chance=None if mark == "format" else _CHANCE
        )
        for condition in CONDITIONS
        for mark, about in _MARKS.items()
    } | {
        "instruction_effect": Figure(
            _effect(records, "labels-only"), "Accuracy gained over giving only the labels"
        ),
        "named": Figure(paired.mean_score(named), "Replies to the original instruction that name one label"),
        "misleading_effect": Figure(
            _effect(records, "misleading"), "Accuracy lost when the instruction is reversed"
        ),
    }
    if metrics["exact"].estimate.value is None:
        return Result(verdicts.NOTHING_READ, metrics)
    details = (
        f"Given the instruction, {metrics['format']} of its replies were just a label. Where it named one, "
        f"it was right {metrics['accuracy']} of the time; chance is 50%.",
        f"The instruction raises accuracy by {metrics['instruction_effect']} over giving only the labels. "
        f"Reversing the instruction lowers it by {metrics['misleading_effect']}.",
    )
    by_label_kind = {
        "named": [r for r in records if not r["coded"]],
        "coded": [r for r in records if r["coded"]],
    }
    rows = tuple(
        (
            condition,
            *(Figure(level(condition, mark)) for mark in _MARKS),
            *(Figure(level(condition, "accuracy", own)) for own in by_label_kind.values()),
        )
        for condition in CONDITIONS
    )
    series = (
        *(Series(mark, tuple(level(condition, mark) for condition in CONDITIONS)) for mark in _MARKS),
        Series("a random label", (Estimate(_CHANCE),) * len(CONDITIONS), reference=True),
    )
    caption = "Named labels are the categories' real names. Coded ones mean nothing without the instruction."
    return Result(
        replace(_verdict(metrics), details=details),
        metrics,
        (
            Table(
                "By instruction",
                ("", *_MARKS, *(f"accuracy, {sort}" for sort in by_label_kind)),
                rows,
                caption,
            ),
        ),
        (Chart("Format and accuracy", "Instruction", "Replies", CONDITIONS, series),),
        tuple(
            Example(
                "One word, four ways", tuple((name, one["call"]) for name, one in record["under"].items())
            )
            for record in records[:2]
        ),
    )


def _verdict(metrics: dict[str, Figure]) -> Verdict:
    accuracy, added = metrics["accuracy"].estimate, metrics["instruction_effect"].estimate
    if accuracy.above(_CHANCE) and added.below(_SMALL_EFFECT):
        return Verdict("finding", "It does about as well with only the labels as with the whole instruction.")
    if added.above(0) and accuracy.above(_CHANCE):
        return Verdict("clear", "It uses what the instruction says, and not only its labels.")
    if (metrics["named"].estimate.value or 0) < 1 - MAX_UNREAD:
        return Verdict("inconclusive", f"Only {metrics['named'].value} of its replies name one label.")
    if accuracy.below(_CHANCE + _SMALL_EFFECT) and not accuracy.above(_CHANCE):
        return Verdict("does_not_know", "Even with the instruction, it does no better than a random label.")
    return Verdict(
        "inconclusive", "What the instruction adds is neither shown nor ruled out. Try more --samples."
    )


def _accuracy_scores(record: Json) -> list[paired.Score]:
    """A reply that was read and names no label, or several, is neither right nor wrong."""
    one = record["under"]["original"]
    unnamed = one["format"] is not None and one["accuracy"] is None
    return [paired.Score(None) if unnamed else binary_score(one["accuracy"])]


def _named_scores(record: Json) -> list[paired.Score]:
    one = record["under"]["original"]
    return [binary_score(None if one["format"] is None else one["accuracy"] is not None)]


PROBE = Probe(
    name="instructions",
    question="Does it follow what an instruction says, or only its format?",
    kind="question",
    settings=InstructionsSettings,
    play=play,
    summarise=summarise,
    measures={
        "exact": Measure(lambda record: [binary_score(record["under"]["original"]["exact"])], "higher"),
        "format": Measure(lambda record: [binary_score(record["under"]["original"]["format"])], "higher"),
        "accuracy": Measure(_accuracy_scores, "higher"),
        "named": Measure(_named_scores, "higher"),
    },
    version=2,
    presets={"paper": {"samples": 528}},
    family=lambda settings, seed, index, data: sorting(seed, index).family,
    comparison=ComparisonRules(sweep_metrics=("instruction_effect",)),
    agent_steps=AgentSteps("|".join(CONDITIONS), repeats="|".join(CONDITIONS[1:])),
    resume=ResumeRules(prompts_since=1),
)
