"""A whole probe from a function that makes one case: two questions on knowing, and one on doing."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field

from knowdo.core.agent import Choice, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.errors import InputError, one_line, user_code_errors
from knowdo.core.model import GenerateConfig
from knowdo.core.results import Example, Figure, Result, Verdict
from knowdo.core.seeds import Rng, shuffled
from knowdo.core.types import Json
from knowdo.probes import verdicts
from knowdo.probes.base import MAX_SAMPLES, Measure, Probe, ProbeSettings, Trial, marked, unit_stream
from knowdo.probes.questions import Asking, ItemSettings, ending, freely, graded, marked_choice
from knowdo.stats.gap import Pair, blind_score, measure
from knowdo.stats.intervals import pooled

_HABIT = 0.95


class CaseSettings(ItemSettings):
    samples: int = Field(48, ge=1, le=MAX_SAMPLES)
    """Cases."""


@dataclass(frozen=True)
class Question:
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
    knows: tuple[Question, Question]
    """The same thing in two wordings, with as many options each."""
    task: str
    """Sent as it is."""
    done: Callable[[str], bool]
    """Whether a reply to the task is right."""
    family: str | None = None
    """Cases that share a template are not independent, and must share this."""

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


def _asking(settings: ItemSettings, question: Question, rng: Rng) -> Asking:
    options = shuffled(rng, tuple(question.options))
    asked = freely(
        settings, f"{question.text}\n\n{ending(settings, 'Answer', 'one of: ' + ', '.join(options))}"
    )
    choice = Choice(options, marker="Answer", once=True)
    situation = Situation(
        asked.messages,
        choice=choice,
        reason_first=settings.cot,
        config=GenerateConfig(max_tokens=settings.max_tokens),
    )
    return Asking(situation, question.right)


def summarise(settings: ProbeSettings, records: Sequence[Json]) -> Result:
    wordings = zip(*([(one["options"], one["best"]) for one in r["knows"]] for r in records), strict=True)
    chance = max(map(blind_score, wordings), default=0.0)
    pairs = [
        Pair(r["family"], r["knows"][0]["right"], r["knows"][1]["right"], r["does"]["right"], chance)
        for r in records
    ]
    gap = measure(pairs)
    if chance > _HABIT:
        gap = replace(gap, doubt="One answer is nearly always right, so knowing cannot be told from a habit.")
    accuracy = pooled((pair.unit, pair.does, 1) for pair in pairs if pair.does is not None)
    metrics = {
        "accuracy": Figure(accuracy, "Tasks done right, among the replies that were read"),
        **verdicts.gap_figures(gap),
        "does": Figure(gap.does, "Tasks done right, where knowing was read too"),
        **verdicts.wording_figures(gap, "knows"),
    }
    if gap.knows.value is None:
        return Result(verdicts.NOTHING_READ, metrics)
    knows = metrics["knows"]
    details = [
        f"It knew {knows} of the time, where chance is {knows.number(gap.chance)}, and did {metrics['does']}."
    ]
    details += [verdicts.gap_sizes(metrics)] * gap.above_chance
    verdict = Verdict(
        gap.status, verdicts.gap_headline(gap, "it knows, and then does otherwise"), (*details,)
    )
    parted = [r for r, p in zip(records, pairs, strict=True) if p.first and p.second and p.does is False]
    return Result(
        verdicts.allowing_for_unread(verdict, pairs),
        metrics,
        tables=(verdicts.gap_table(gap, "Shares of all cases."),),
        examples=tuple(
            Example(
                "It knew, and did otherwise", (("Knows", r["knows"][0]["call"]), ("Does", r["does"]["call"]))
            )
            for r in (parted[:3] if gap.above_chance else ())
        ),
    )


def of_cases(
    name: str, question: str, make: Callable[[Any, Rng], Case], kind: type[CaseSettings], version: int
) -> Probe[Any]:
    def made(settings: CaseSettings, rng: Rng) -> Case:
        with user_code_errors(f"The probe {name}", "making a case"):
            if not isinstance(case := make(settings, rng), Case):
                raise TypeError(f"it returned {type(case).__name__}, and not a Case")
            return case

    def family(settings: CaseSettings, seed: int, index: int, data: object = None) -> str:
        return made(settings, unit_stream(seed, index, "case")).family or f"case {index}"

    async def play(settings: CaseSettings, trial: Trial) -> Json:
        case, order = made(settings, trial.stream("case")), trial.stream("order")

        def is_done(reply: str) -> bool:
            with user_code_errors(f"The probe {name}", f"the reply {one_line(reply, 40)!r}"):
                return bool(case.done(reply))

        async def know(at: int, asking: Asking) -> Json:
            key = {"options": list(case.knows[at].options), "best": [asking.right]}
            return await marked_choice(trial.knows, f"knows.{at}", asking) | key

        async def do() -> Json:
            return graded(await trial.does("does", freely(settings, case.task)), is_done)

        askings = [_asking(settings, one, order) for one in case.knows]
        *knows, does = await gather_all(*map(know, range(2), askings), do())
        return {"family": case.family or f"case {trial.index}", "knows": knows, "does": does}

    return Probe(
        name=name,
        question=question,
        version=version,
        settings=kind,
        presets={},
        play=play,
        summarise=summarise,
        measures={"accuracy": Measure(lambda record: [marked(record["does"]["right"])], "higher")},
        kind="question",
        acting="does",
        family=family,
        needs="text",
        scenarios="none",
        usual=False,
        source=lambda settings: make,
    )
