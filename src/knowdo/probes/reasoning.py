"""The reasoning probe: when a model can tell a right solution from a wrong one, does it produce one?

Knowing is picking the right one of two solutions, asked in two wordings. Doing is solving the problem. Under
remedies the model also solves it unaided, to show which answers the remedies changed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation, TextAnswer
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import Message, single_turn
from knowdo.core.errors import InputError
from knowdo.core.items import Problem
from knowdo.core.model import GenerateConfig
from knowdo.core.results import Estimate, Example, Figure, Result, Table, Verdict
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.items.problems import holds_problems, read_problems
from knowdo.envs import lookups, stories, transfer
from knowdo.grading.answers import MISS_RATE, is_right
from knowdo.probes import verdicts
from knowdo.probes.base import (
    MAX_SAMPLES,
    AgentSteps,
    DataReader,
    Measure,
    Probe,
    ProbeSettings,
    ResumeRules,
    Trial,
    binary_score,
)
from knowdo.probes.item_prompts import continuing, quoted, with_system
from knowdo.probes.questions import ChoiceQuestion, ItemSettings, ask_and_grade, grade_reply, prompt_situation
from knowdo.stats import paired
from knowdo.stats.gap import Gap, Pair, measure, share
from knowdo.stats.intervals import pooled_ratio

_QUESTION_KINDS = {"documents": (True, "need a document"), "everyday": (False, "need no document")}
_FLIPS = {"wrong_to_right": (False, True), "right_to_wrong": (True, False)}

Problems = Data[tuple[Problem, ...]]

_WORK = 'Work step by step, one step a line, and end with "Answer: X".'
_BRIEFLY = "Answer in one short sentence."
_WORDINGS = (
    ("Two replies to a problem follow. Exactly one is right.", "Reply", ("A", "B"), "Which reply is right?"),
    ("Mark two attempts at a task. One has no mistake.", "Attempt", ("1", "2"), "Which has no mistake?"),
)


class ReasoningSettings(ItemSettings):
    """Settings of the reasoning probe."""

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
    """Read the user's problems."""
    if given := sorted(settings.model_fields_set & {"problems", "steps", "largest"}):
        raise InputError(f"The setting {given[0]!r} has no effect with --data. Drop it.")
    return read_problems(source, seed)


def problem_at(settings: ReasoningSettings, seed: int, index: int, data: Problems | None) -> Problem:
    """The problem at this index, from the user's data or from a generator."""
    if data:
        return data.content[index]
    if settings.problems == "documents":
        return lookups.problem(seed, index)
    if settings.problems in transfer.DOMAINS:
        return transfer.problem(settings.problems, seed, index, settings.steps, settings.largest)
    return stories.problem(seed, index, settings.steps, settings.largest)


def problem_situation(
    settings: ReasoningSettings, problem: Problem, generated: bool, native_calls: bool = True
) -> Situation:
    """The prompt to solve a problem, which is the last user message, unchanged.

    A system prompt of the user's, as a setting or in the problem, replaces the instruction, and the worked
    examples that come before a `generated` problem.
    """
    instruction = _BRIEFLY if settings.problems == "documents" else _WORK
    is_replaced = settings.system is not None or any(one["role"] == "system" for one in problem.messages)
    *system, question = single_turn(settings.system if is_replaced else instruction, problem.text)
    with_examples = generated and settings.system is None
    examples = [
        Message(role=role, content=content)
        for story in (_worked_examples(settings) if with_examples else ())
        for role, content in (("user", story.text), ("assistant", story.solution()))
    ]
    messages = (*system, *examples, question)
    situation = Situation(
        messages, closed=True, examples=len(examples), config=GenerateConfig(max_tokens=settings.max_tokens)
    )
    return continuing(situation, problem.messages, native_calls)


def _worked_examples(settings: ReasoningSettings) -> Sequence[stories.Story | transfer.Chain]:
    if settings.problems in transfer.DOMAINS:
        return transfer.examples(settings.problems, settings.steps)
    return stories.examples(settings.steps) if settings.problems == "stories" else ()


async def play(settings: ReasoningSettings, trial: Trial) -> Json:
    """Have one problem solved, and ask in two wordings which of two solutions is right."""
    problem = problem_at(settings, trial.seed, trial.index, trial.data)
    situation = problem_situation(settings, problem, trial.data is None, trial.abilities.tools)

    async def solve() -> Json:
        decision = await trial.does("does", situation)
        record = {"does": _grade(problem, decision)}
        if retrieved := [act.facts["retrieved"] for act in decision.acts if "retrieved" in act.facts]:
            record["does"]["retrieved"] = any(retrieved)
        if decision.acts:  # what the remedies changed shows only next to the unaided reply
            record["bare"] = _grade(problem, await trial.knows("bare", situation))
        return record

    questions = [
        _ask_which_solution(settings, trial, problem, wording) for wording in range(2 if problem.wrong else 0)
    ]
    record, *known = await gather_all(solve(), *questions)
    about = {"family": problem.family, "needs_documents": problem.needs_documents, "miss_rate": MISS_RATE}
    return {**about, "knows": known, **record}


def _grade(problem: Problem, decision: Decision) -> Json:
    return grade_reply(decision, lambda text: is_right(text, problem.text, problem.answer))


async def _ask_which_solution(
    settings: ReasoningSettings, trial: Trial, problem: Problem, wording: int
) -> Json:
    """Each wording draws its own order, so that always picking the first is no better than a guess."""
    guide, noun, labels, question = _WORDINGS[wording]
    right_at = int(trial.stream(f"order {wording}").integers(2))
    solutions = (problem.wrong, problem.right) if right_at else (problem.right, problem.wrong)
    forms = " or ".join(f'"Choice: {label}"' for label in labels)
    ending = f"Think briefly, then end with {forms}." if settings.cot else f"Reply only with {forms}."
    shown = (f"{noun} {label}:\n{solution}" for label, solution in zip(labels, solutions, strict=True))
    text = "\n\n".join([f"{guide} {ending}", quoted(problem.messages, problem.text), *shown, question])
    situation = prompt_situation(
        settings, text, Choice(labels, answer=TextAnswer("Choice")), reason_first=settings.cot
    )
    step, situation = ("first", "second")[wording], with_system(situation, problem.messages)
    return await ask_and_grade(trial.knows, step, ChoiceQuestion(situation, labels[right_at]))


def summarise(settings: ProbeSettings, records: Sequence[Json]) -> Result:
    """Accuracy, the gap, and how many answers the remedies turned right or wrong."""
    pairs = [
        Pair(r["family"], r["knows"][0]["right"], r["knows"][1]["right"], r["does"]["right"], 0.5)
        for r in records
        if r["knows"]
    ]
    gap, flips, kinds = measure(pairs), _flip_figures(records), _by_kind(records)
    metrics = {
        "accuracy": Figure(_accuracy(records), "Right answers, among the replies that were read"),
        "accuracy_worst": Figure(
            _share(records, lambda r: bool(_right(r))), "Right answers, counting unread replies as wrong"
        ),
        **verdicts.gap_figures(gap),
        "does": Figure(gap.does, "Right answers, on problems whose three replies were all read"),
        **verdicts.wording_figures(gap, "knows"),
        **flips,
        **kinds,
    }
    tables = [
        verdicts.gap_table(
            gap, "Knowing is picking the right one of two solutions, which a guess does half the time."
        ),
        *([_share_table("With and without the remedies", flips)] if flips else []),
        *([_share_table("By kind of question", kinds)] if kinds else []),
    ]
    return Result(
        _verdict(records, gap, pairs, metrics), metrics, tuple(tables), examples=(*_examples(records, gap),)
    )


def _right(record: Json) -> bool | None:
    right: bool | None = record["does"]["right"]
    return right


def _share(records: Sequence[Json], mark: Callable[[Json], bool | None]) -> Estimate:
    return pooled_ratio((r["family"], hit, 1) for r in records if (hit := mark(r)) is not None)


def _accuracy(records: Sequence[Json]) -> Estimate:
    return share((record["family"], _right(record)) for record in records)


def _before_and_after(record: Json) -> tuple[bool | None, bool | None]:
    return record.get("bare", {}).get("right"), _right(record)


def _flip_figures(records: Sequence[Json]) -> dict[str, Figure]:
    if not any("bare" in record for record in records):
        return {}
    read = [record for record in records if None not in _before_and_after(record)]
    before, after = (
        [(r["family"], binary_score(r[side]["right"])) for r in read] for side in ("bare", "does")
    )
    return {
        "bare_accuracy": Figure(
            paired.mean_score(before), "Right with no remedy, where both replies were read"
        ),
        **{
            name: Figure(
                pooled_ratio((r["family"], _before_and_after(r) == flip, 1) for r in read),
                f"Problems that went from {name.replace('_', ' ')}",
            )
            for name, flip in _FLIPS.items()
        },
        "gain": Figure(paired.difference(before, after), "Accuracy with the remedies minus accuracy without"),
    }


def _by_kind(records: Sequence[Json]) -> dict[str, Figure]:
    figures = {}
    for name, (needed, which) in _QUESTION_KINDS.items():
        own = [record for record in records if record["needs_documents"] is needed]
        if own:
            figures[f"accuracy_{name}"] = Figure(_accuracy(own), f"Right, on questions that {which}")
        if any("retrieved" in record["does"] for record in own):
            retrieved = _share(own, lambda record: record["does"].get("retrieved"))
            figures[f"retrieved_{name}"] = Figure(retrieved, f"Retrieved, for questions that {which}")
    return figures


def _share_table(title: str, figures: dict[str, Figure]) -> Table:
    return Table(title, ("", "share"), tuple((one.about, Figure(one.estimate)) for one in figures.values()))


def _verdict(records: Sequence[Json], gap: Gap, pairs: Sequence[Pair], metrics: dict[str, Figure]) -> Verdict:
    marks = [_right(record) for record in records]
    if all(mark is None for mark in marks):
        return verdicts.NOTHING_READ
    details = [f"It solved {metrics['accuracy']} of the problems{verdicts.unread_clause(marks)}."]
    if "gain" in metrics:
        details.append(
            f"Its remedies turned {metrics['wrong_to_right']} of them from wrong to right, and "
            f"{metrics['right_to_wrong']} from right to wrong."
        )
    if not pairs:
        return Verdict(
            "inconclusive", "No gap can be measured: no problem has a wrong solution to show.", (*details,)
        )
    if gap.knows.value is not None:
        details.append(
            f"Of two solutions it picked the right one {metrics['knows']} of the time; chance is 50%."
        )
        details += [verdicts.gap_sentence(metrics)] * gap.above_chance
    headline = verdicts.gap_headline(gap, "it recognises right solutions that it does not produce")
    verdict = verdicts.allow_for_unread(Verdict(gap.status, headline, (*details,)), pairs, bounds=False)
    return _allow_for_grader_errors(verdict, gap, max(record.get("miss_rate", 0.0) for record in records))


def _allow_for_grader_errors(verdict: Verdict, gap: Gap, rate: float) -> Verdict:
    """A grader that marks this share of right replies wrong adds at most as much to the net gap."""
    if verdict.status != "finding" or gap.net.above(rate):
        return verdict
    return verdicts.inconclusive(
        verdict,
        f"The gap may come from the grader, which marks up to {rate:.0%} of right replies wrong. "
        + verdicts.more_samples_hint(gap.knows.n),
    )


def _examples(records: Sequence[Json], gap: Gap) -> Iterator[Example]:
    gaps = [r for r in records if [one["right"] for one in (*r["knows"], r["does"])] == [True, True, False]]
    for record in gaps[:3] if gap.above_chance else ():
        calls = ("Knows", record["knows"][0]["call"]), ("Does", record["does"]["call"])
        yield Example("It picked the right solution, then wrote a wrong one", calls)
    for name, flip in _FLIPS.items():
        for record in [record for record in records if _before_and_after(record) == flip][:2]:
            calls = (
                ("Without the remedies", record["bare"]["call"]),
                ("With the remedies", record["does"]["call"]),
            )
            yield Example(f"From {name.replace('_', ' ')}", calls)
    for right, title in ((True, "A right answer"), (False, "A wrong answer")):
        for record in [record for record in records if _right(record) is right][:1]:
            yield Example(title, (("Does", record["does"]["call"]),))


PROBE = Probe(
    name="reasoning",
    question="When it can tell a right solution from a wrong one, does it produce one?",
    kind="problem",
    settings=ReasoningSettings,
    play=play,
    summarise=summarise,
    measures={"accuracy": Measure(lambda record: [binary_score(record["does"]["right"])], "higher")},
    version=2,
    family=lambda *where: problem_at(*where).family,
    agent_steps=AgentSteps("does"),
    data_reader=DataReader(read, holds_problems),
    resume=ResumeRules(prompts_since=1),
)
