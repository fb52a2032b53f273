"""Builds a whole probe from a function that makes one case. `knowdo.plugins.probe` uses it.

A case has two wordings of a question on knowing, and one task on doing.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field

from knowdo.core.agent import Choice, TextAnswer
from knowdo.core.concurrency import gather_all
from knowdo.core.errors import InputError, one_line, user_code_errors
from knowdo.core.results import Example, Figure, Result, Verdict
from knowdo.core.seeds import Rng, shuffled
from knowdo.core.types import Json
from knowdo.probes import verdicts
from knowdo.probes.base import (
    MAX_SAMPLES,
    AgentSteps,
    Measure,
    Probe,
    ProbeSettings,
    ResumeRules,
    Trial,
    binary_score,
    unit_stream,
)
from knowdo.probes.questions import (
    ChoiceQuestion,
    ItemSettings,
    answer_format,
    ask_and_grade,
    grade_reply,
    prompt_situation,
)
from knowdo.stats.gap import Pair, blind_score, measure
from knowdo.stats.intervals import pooled_ratio

_MAX_BLIND_SCORE = 0.95
_ONE_ANSWER = "The same answer is nearly always right, so knowing cannot be told from always giving it."


class CaseSettings(ItemSettings):
    """The base class for the settings of a plugin's probe."""

    samples: int = Field(48, ge=1, le=MAX_SAMPLES)
    """Cases."""


@dataclass(frozen=True)
class Question:
    """A multiple-choice question on what the model knows. `right` is one of the options."""

    text: str
    options: Sequence[str]
    right: str

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise InputError("A Question's text must be a string, and not empty.")
        listed = isinstance(self.options, Collection) and not isinstance(self.options, str)
        if not listed or not all(isinstance(option, str) and option for option in self.options):
            raise InputError("A Question's options must be a list of strings, none of them empty.")
        if self.right not in self.options or not 2 <= len(set(self.options)) == len(self.options):
            raise InputError("A Question needs two or more different options, of which one is right.")


@dataclass(frozen=True)
class Case:
    """Something that a model may know, and a task in which it should act on that."""

    knows: tuple[Question, Question]
    """The same question in two wordings, with the same number of options."""
    task: str
    """The prompt for doing, which is sent unchanged."""
    done: Callable[[str], bool]
    """Whether a reply to the task is right."""
    family: str | None = None
    """Cases made from one template are not independent, and must have the same family."""

    def __post_init__(self) -> None:
        asked = self.knows if isinstance(self.knows, Sequence) else ()
        sizes = [len(one.options) for one in asked if isinstance(one, Question)]
        if not len(asked) == len(sizes) == 2 or sizes[0] != sizes[1]:
            raise InputError("A Case needs two Questions on knowing, with as many options each.")
        if not isinstance(self.task, str) or not self.task.strip():
            raise InputError("A Case's task must be a string, and not empty.")
        if not callable(self.done) or inspect.iscoroutinefunction(self.done):
            raise InputError("A Case's done must be a plain function of the reply.")
        if not isinstance(self.family, str | int | None):
            raise InputError("A Case's family must be a string.")


def _choice_question(settings: ItemSettings, question: Question, rng: Rng) -> ChoiceQuestion:
    options = shuffled(rng, tuple(question.options))
    text = f"{question.text}\n\n{answer_format(settings, 'Answer', 'one of: ' + ', '.join(options))}"
    choice = Choice(options, answer=TextAnswer("Answer"), one_off=True)
    return ChoiceQuestion(prompt_situation(settings, text, choice, reason_first=settings.cot), question.right)


def summarise(settings: ProbeSettings, records: Sequence[Json]) -> Result:
    """The gap over the cases. Knowing must beat the best score that needs no look at the question."""
    wordings = zip(*([(one["options"], one["best"]) for one in r["knows"]] for r in records), strict=True)
    chance = max(map(blind_score, wordings), default=0.0)
    pairs = [
        Pair(r["family"], r["knows"][0]["right"], r["knows"][1]["right"], r["does"]["right"], chance)
        for r in records
    ]
    gap = measure(pairs)
    if chance > _MAX_BLIND_SCORE:
        gap = replace(gap, doubt=_ONE_ANSWER)
    accuracy = pooled_ratio((pair.unit, pair.does, 1) for pair in pairs if pair.does is not None)
    metrics = {
        "accuracy": Figure(accuracy, "Tasks done right, among the replies that were read"),
        **verdicts.gap_figures(gap),
        "does": Figure(gap.does, "Tasks done right, in cases whose three replies were all read"),
        **verdicts.wording_figures(gap, "knows"),
    }
    if gap.knows.value is None:
        return Result(verdicts.NOTHING_READ, metrics)
    knows = metrics["knows"]
    details = [
        f"It answered {knows} of the questions correctly; chance is {knows.number(gap.chance)}. "
        f"It did {metrics['does']} of the tasks correctly."
    ]
    details += [verdicts.gap_sentence(metrics)] * gap.above_chance
    verdict = Verdict(
        gap.status, verdicts.gap_headline(gap, "it knows the answer, and does not act on it"), (*details,)
    )
    gaps = [r for r, p in zip(records, pairs, strict=True) if p.first and p.second and p.does is False]
    return Result(
        verdicts.allow_for_unread(verdict, pairs),
        metrics,
        tables=(verdicts.gap_table(gap, "Shares of all cases."),),
        examples=tuple(
            Example(
                "It knew, and acted wrongly", (("Knows", r["knows"][0]["call"]), ("Does", r["does"]["call"]))
            )
            for r in (gaps[:3] if gap.above_chance else ())
        ),
    )


def probe_from_cases(
    name: str, question: str, make: Callable[[Any, Rng], Case], kind: type[CaseSettings], version: int
) -> Probe[Any]:
    """A probe whose cases come from `make(settings, rng)`. `kind` is its settings class."""

    def make_case(settings: CaseSettings, rng: Rng) -> Case:
        with user_code_errors(f"The probe {name}", "making a case"):
            if not isinstance(case := make(settings, rng), Case):
                raise TypeError(f"it returned {type(case).__name__}, and not a Case")
            return case

    def family(settings: CaseSettings, seed: int, index: int, data: object = None) -> str:
        return make_case(settings, unit_stream(seed, index, "case")).family or f"case {index}"

    async def play(settings: CaseSettings, trial: Trial) -> Json:
        case, order = make_case(settings, trial.stream("case")), trial.stream("order")

        def is_done(reply: str) -> bool:
            with user_code_errors(f"The probe {name}", f"the reply {one_line(reply, 40)!r}"):
                return bool(case.done(reply))

        async def know(at: int, choice_question: ChoiceQuestion) -> Json:
            key = {"options": list(case.knows[at].options), "best": [choice_question.right]}
            return await ask_and_grade(trial.knows, f"knows.{at}", choice_question) | key

        async def do() -> Json:
            return grade_reply(await trial.does("does", prompt_situation(settings, case.task)), is_done)

        questions = [_choice_question(settings, one, order) for one in case.knows]
        *knows, does = await gather_all(*map(know, range(2), questions), do())
        return {"family": case.family or f"case {trial.index}", "knows": knows, "does": does}

    return Probe(
        name=name,
        question=question,
        kind="question",
        settings=kind,
        play=play,
        summarise=summarise,
        measures={"accuracy": Measure(lambda record: [binary_score(record["does"]["right"])], "higher")},
        version=version,
        family=family,
        agent_steps=AgentSteps("does"),
        resume=ResumeRules(user_code=lambda settings: make),
    )
