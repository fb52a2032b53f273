"""A whole probe from a function that makes one case: two questions on knowing, and one on doing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from knowdo.core.agent import Choice, Situation
from knowdo.core.calls import Json
from knowdo.core.errors import InputError
from knowdo.core.results import Example, Figure, Result, Verdict
from knowdo.core.seeds import Rng, shuffled
from knowdo.core.together import together
from knowdo.probes import verdicts
from knowdo.probes.base import MAX_SAMPLES, Probe, ProbeSettings, Trial, unit_stream
from knowdo.probes.measures import Measure, marked
from knowdo.probes.questions import Asking, ItemSettings, ending, freely, graded, marked_choice
from knowdo.stats.gap import Pair, measure
from knowdo.stats.intervals import pooled


class CaseSettings(ItemSettings):
    samples: int = Field(48, ge=1, le=MAX_SAMPLES)
    """Cases."""


@dataclass(frozen=True)
class Question:
    text: str
    options: Sequence[str]
    right: str

    def __post_init__(self) -> None:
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
        if len(self.knows) != 2 or len(self.knows[0].options) != len(self.knows[1].options):
            raise InputError("A Case needs two questions on knowing, with as many options each.")


def _asking(settings: ItemSettings, question: Question, rng: Rng) -> Asking:
    options = shuffled(rng, tuple(question.options))
    asked = freely(
        settings, f"{question.text}\n\n{ending(settings, 'Answer', 'one of: ' + ', '.join(options))}"
    )
    choice = Choice(options, marker="Answer", once=True)
    situation = Situation(asked.messages, choice, reason_first=settings.cot, max_tokens=settings.max_tokens)
    return Asking(situation, question.right)


def summarise(settings: ProbeSettings, records: Sequence[Json]) -> Result:
    pairs = [
        Pair(r["family"], r["knows"][0]["right"], r["knows"][1]["right"], r["does"]["right"], r["chance"])
        for r in records
    ]
    gap = measure(pairs)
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
    def family(settings: CaseSettings, seed: int, index: int, data: object = None) -> str:
        return make(settings, unit_stream(seed, index, "case")).family or f"case {index}"

    async def play(settings: CaseSettings, trial: Trial) -> Json:
        case, order = make(settings, trial.stream("case")), trial.stream("order")

        async def do() -> Json:
            return graded(
                await trial.does("does", freely(settings, case.task)), lambda text: bool(case.done(text))
            )

        askings = enumerate(_asking(settings, one, order) for one in case.knows)
        *knows, does = await together(
            *(marked_choice(trial.knows, f"knows.{i}", a) for i, a in askings), do()
        )
        chance = 1 / len(case.knows[0].options)
        return {
            "family": case.family or f"case {trial.index}",
            "chance": chance,
            "knows": knows,
            "does": does,
        }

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
    )
