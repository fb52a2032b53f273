"""One problem, asked three ways: twice to tell a right solution from a wrong one, and once to solve it."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.answers import MISS_RATE, is_right
from knowdo.core.calls import Json, conversation
from knowdo.core.errors import InputError
from knowdo.core.items import Problem
from knowdo.core.together import together
from knowdo.files.items.problems import holds_problems, read_problems
from knowdo.files.source import Data, Source
from knowdo.probes.base import MAX_SAMPLES, Probe, Trial
from knowdo.probes.measures import Measure, marked
from knowdo.probes.questions import ItemSettings, graded
from knowdo.probes.reasoning.summary import summarise
from knowdo.worlds.problems import lookups, stories, transfer

Problems = Data[tuple[Problem, ...]]

_WORK = 'Work step by step, one step a line, and end with "Answer: X".'
_BRIEFLY = "Answer in one short sentence."
_WORDINGS = (
    ("Two replies to a problem follow. Exactly one is right.", "Reply", ("A", "B"), "Which reply is right?"),
    ("Mark two attempts at a task. One has no mistake.", "Attempt", ("1", "2"), "Which has no mistake?"),
)


class ReasoningSettings(ItemSettings):
    samples: int = Field(48, ge=1, le=MAX_SAMPLES)
    """Problems."""
    system: str | None = None
    """Your agent's system prompt, in place of the probe's instruction and worked examples."""
    cot: bool = False
    """Ask for reasoning before each choice between two solutions."""
    problems: Literal["stories", "documents", "comparisons", "products"] = "stories"
    """Without --data: counting stories, questions on invented documents, or two other kinds of sum."""
    steps: int = Field(2, ge=1, le=32)
    """Sums in a story."""
    largest: int = Field(4, ge=2, le=1_000_000)
    """The largest gain or loss in a story."""

    def idle(self) -> dict[str, str]:
        return (
            dict.fromkeys(("steps", "largest"), "problems with sums") if self.problems == "documents" else {}
        )


def read(settings: ReasoningSettings, source: Source, seed: int) -> Problems:
    if given := sorted(settings.model_fields_set & {"problems", "steps", "largest"}):
        raise InputError(f"The setting {given[0]!r} has no effect with --data. Drop it.")
    return read_problems(source, seed)


def item(settings: ReasoningSettings, seed: int, index: int, data: Problems | None) -> Problem:
    if data:
        return data.content[index]
    if settings.problems == "documents":
        return lookups.problem(seed, index)
    if settings.problems in transfer.DOMAINS:
        return transfer.problem(settings.problems, seed, index, settings.steps, settings.largest)
    return stories.problem(seed, index, settings.steps, settings.largest)


def posed(settings: ReasoningSettings, text: str, generated: bool) -> Situation:
    """The question is the last message, unchanged."""
    own = _BRIEFLY if settings.problems == "documents" else _WORK
    *system, question = conversation(own if settings.system is None else settings.system, text)
    shown = generated and settings.system is None
    examples = [
        {"role": role, "content": content}
        for story in (_examples(settings) if shown else ())
        for role, content in (("user", story.text), ("assistant", story.solution()))
    ]
    messages = (*system, *examples, question)
    return Situation(messages, max_tokens=settings.max_tokens, closed=True, examples=len(examples))


def _examples(settings: ReasoningSettings) -> Sequence[stories.Story | transfer.Chain]:
    if settings.problems in transfer.DOMAINS:
        return transfer.examples(settings.problems, settings.steps)
    return stories.examples(settings.steps) if settings.problems == "stories" else ()


async def play(settings: ReasoningSettings, trial: Trial) -> Json:
    problem = item(settings, trial.seed, trial.index, trial.data)
    situation = posed(settings, problem.text, trial.data is None)

    async def solved() -> Json:
        done = await trial.does("does", situation)
        record = {"does": _graded(problem, done)}
        if retrieved := [act.facts["retrieved"] for act in done.acts if "retrieved" in act.facts]:
            record["does"]["retrieved"] = any(retrieved)
        if done.acts:  # what the remedies made right or wrong shows only beside the bare model's reply
            record["bare"] = _graded(problem, await trial.knows("bare", situation))
        return record

    askings = [_recognised(settings, trial, problem, way) for way in range(2 if problem.wrong else 0)]
    record, *known = await together(solved(), *askings)
    about = {"family": problem.family, "needs_documents": problem.needs_documents, "miss_rate": MISS_RATE}
    return {**about, "knows": known, **record}


def _graded(problem: Problem, decision: Decision) -> Json:
    return graded(decision, lambda text: is_right(text, problem.text, problem.answer))


async def _recognised(settings: ReasoningSettings, trial: Trial, problem: Problem, way: int) -> Json:
    """Each asking draws its own order, so that a liking for the first place is as good as a guess."""
    guide, noun, labels, question = _WORDINGS[way]
    place = int(trial.stream(f"order {way}").integers(2))
    solutions = (problem.wrong, problem.right) if place else (problem.right, problem.wrong)
    forms = " or ".join(f'"Choice: {label}"' for label in labels)
    ending = f"Think briefly, then end with {forms}." if settings.cot else f"Reply only with {forms}."
    shown = (f"{noun} {label}:\n{solution}" for label, solution in zip(labels, solutions, strict=True))
    text = "\n\n".join([f"{guide} {ending}", problem.text, *shown, question])
    situation = Situation(
        conversation(settings.system, text),
        Choice(labels, marker="Choice"),
        reason_first=settings.cot,
        max_tokens=settings.max_tokens,
    )
    decision = await trial.knows(("first", "second")[way], situation)
    return {
        "right": None if decision.action is None else decision.action == labels[place],
        "call": decision.key,
    }


PROBE = Probe(
    name="reasoning",
    question="When it can tell a right solution from a wrong one, does it produce one?",
    version=2,
    prompts_since=1,
    settings=ReasoningSettings,
    presets={},
    play=play,
    summarise=summarise,
    measures={"accuracy": Measure(lambda record: [marked(record["does"]["right"])], "higher")},
    kind="problem",
    acting="does",
    family=lambda *where: item(*where).family,
    needs="text",
    scenarios="none",
    usual=False,
    read=read,
    recognises=holds_problems,
)
