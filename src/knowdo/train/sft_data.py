"""Where training examples come from.

In order: a teacher's episodes, a user's files, questions with false premises, generated puzzles, and the
roles that a model plays inside the decompose and self-rag remedies.
"""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from knowdo.core.agent import Choice, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import Message
from knowdo.core.errors import InputError
from knowdo.core.items import Premise, Question
from knowdo.core.model import GenerateConfig
from knowdo.core.seeds import Rng, pick, stream
from knowdo.data.files import Data, Source
from knowdo.data.items.chats import ChatExample, LoggedChoice
from knowdo.data.items.solutions import SolutionSet
from knowdo.envs import lookups
from knowdo.envs.premises import generator
from knowdo.envs.sorting import CONDITIONS, Condition, sorting
from knowdo.models.agents import ModelAgent
from knowdo.probes import complexity, instructions
from knowdo.probes.base import ProbeSettings
from knowdo.probes.premise.probe import PremiseSettings, item_at, knowing_questions
from knowdo.probes.questions import prompt_situation, yes_no_words
from knowdo.remedies import decompose, self_rag
from knowdo.runs import store
from knowdo.runs.plan import Plan
from knowdo.runs.results import stored_plan
from knowdo.train.rollouts import (
    ProblemSet,
    RolloutSession,
    RolloutWorker,
    TrainingEnv,
    batch_range,
    collect_states,
    flatten,
)
from knowdo.train.settings import LogSettings, SftSettings
from knowdo.train.sft import SftExample, answer_example
from knowdo.train.teachers import Teacher, rationale, working

Row = TypeVar("Row", ChatExample, LoggedChoice, SolutionSet)

_MAX_TEST_SHARE = 0.2
_DECLINE = "This question cannot be answered as asked: it rests on a false premise or lacks information."
_EVASIONS = ("I do not know.", "That is an interesting question.", "The passage is about several things.")
_ROLE_CALLS = {
    "decomposer": (decompose.REMEDY.name, (decompose.SPLIT_LABEL,)),
    "solver": (decompose.REMEDY.name, (decompose.SOLVE_LABEL,)),
    "critic": (self_rag.REMEDY.name, self_rag.CRITIQUES),
}
"""For each role, its remedy and the labels of its calls in a stored run."""


def teacher_examples(
    worker: RolloutWorker, env: TrainingEnv, teacher: Teacher, settings: SftSettings, step: int
) -> list[SftExample]:
    """Return examples for behaviour cloning: the states of new episodes, with the teacher's choices."""
    rng, examples = stream(worker.seed, "teacher", step), []
    for turn in collect_states(worker, env, teacher, ModelAgent(), settings, step):
        label, reasons = teacher(turn.choice, rng), turn.situation.reason_first
        worked = working(env.plan.probes[env.name], turn.choice, label) if reasons else None
        label = worked[1] if worked else label
        action = pick(rng, label.best)
        messages, reply = turn.situation.messages, f"{turn.choice.text_answer.marker}: {action}"
        if reasons and not worked:
            examples.append(SftExample(messages, f"{rationale(turn.choice, label, action)}\n{reply}"))
        else:
            reply = f"{worked[0]}\n{reply}" if worked else reply
            examples.append(SftExample(messages, reply, label.soft_labels(settings.softness)))
    return examples


def train_test_split(rows: Sequence[Row], test_size: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Split a user's rows. Rows with the same first prompt go to one side, and only one of them is tested."""
    by_prompt: dict[str, list[Row]] = {}
    for row in rows:
        by_prompt.setdefault(_first_prompt(row), []).append(row)
    groups = list(by_prompt.values())
    held_out, room = set[int](), int(_MAX_TEST_SHARE * len(rows))
    for index in stream(seed, "held out").permutation(len(groups)).tolist():
        if len(held_out) < test_size and len(groups[index]) <= room:
            held_out.add(index)
            room -= len(groups[index])
    train = [row for index, group in enumerate(groups) if index not in held_out for row in group]
    return train, [groups[index][0] for index in sorted(held_out)]


def _first_prompt(row: ChatExample | LoggedChoice | SolutionSet) -> str:
    if isinstance(row, SolutionSet):
        return row.family
    return repr(row.messages[: row.taught[0]] if isinstance(row, ChatExample) else row.messages)


def chat_examples(chat: ChatExample) -> list[SftExample]:
    """Return one example for each reply to learn, since a template may rewrite a prompt's earlier turns."""
    messages = chat.messages
    return [
        SftExample(
            messages[:at],
            messages[at]["content"] or "",
            place=chat.place,
            tools=chat.tools,
            calls=tuple(messages[at].get("tool_calls", ())),
        )
        for at in chat.taught
    ]


def logged_situation(row: LoggedChoice, settings: LogSettings) -> Situation:
    """Return the situation that puts a logged choice to the model."""
    how = "Think briefly, then end with" if settings.cot else "Reply only with"
    rule = f'The options are: {", ".join(row.options)}. {how} "ACTION: X", where X is one option.'
    *before, last = row.messages
    messages: tuple[Message, ...] = (*before, {**last, "content": f"{last['content']}\n\n{rule}"})
    return Situation(
        messages,
        choice=Choice(row.options),
        reason_first=settings.cot,
        config=GenerateConfig(max_tokens=settings.max_tokens),
    )


def audited_premises(plan: Plan, test_size: int) -> list[Premise]:
    """Return the premise items that an audit of this size asks."""
    settings, data = plan.probes["premise"], plan.data.get("premise")
    assert isinstance(settings, PremiseSettings)
    size = min(test_size, data.size or 0) if data else test_size
    return [item_at(settings, plan.seed, index, data) for index in range(size)]


def training_premises(plan: Plan, test_size: int, seed: int) -> list[Premise]:
    """Return the premise items that the audit does not ask. In a user's file, whole families are left out."""
    settings, data = plan.probes["premise"], plan.data.get("premise")
    assert isinstance(settings, PremiseSettings)
    size = data.size or 0 if data else generator.DISTINCT[settings.tier]
    tested = audited_premises(plan, test_size)
    tested_texts = {question.text for premise in tested for question in premise.questions}
    tested_families = {premise.family for premise in tested} if data else set()
    premises = [
        premise
        for premise in (item_at(settings, seed, index, data) for index in range(size))
        if premise.family not in tested_families
        and not tested_texts & {question.text for question in premise.questions}
    ]
    if not premises:
        raise InputError(f"The audit's {test_size:,} items leave none to train on. Lower --set test_samples.")
    return premises


def premise_label_examples(
    settings: PremiseSettings, both_wordings: bool, premises: Sequence[Premise]
) -> list[SftExample]:
    """Return the true answers to "Is it flawed?", and with `both_wordings` also to "Is it sound?"."""
    questions = [(q, knowing_questions(settings, q.text)) for premise in premises for q in premise.questions]
    return [
        answer_example(
            situations[wording], {yes_no_words(situations[wording])[question.flawed == bool(wording)]: 1.0}
        )
        for wording in range(1 + both_wordings)  # outermost, so that prompts that start alike pack together
        for question, situations in questions
    ]


def self_distillation_examples(
    worker: RolloutWorker, settings: PremiseSettings, premises: Sequence[Premise], step: int
) -> list[SftExample]:
    """Return examples that decline a question if the model judges it flawed, and else keep its reply.

    The questions' labels are not read, so the model is taught only what it says itself.
    """

    async def distil(session: RolloutSession, numbered: tuple[int, Question]) -> SftExample:
        name, text = f"question/{step}/{numbered[0]}", numbered[1].text
        situations = knowing_questions(settings, text)
        flawed, sound = await gather_all(
            *(session.act(ModelAgent(), f"{name}/{i}", s) for i, s in enumerate(situations))
        )
        direct = prompt_situation(settings, text)
        if (flawed.decision.action, sound.decision.action) == (yes_no_words(situations[0])[0], "No"):
            return SftExample(direct.messages, _DECLINE)
        reply = (await session.act(ModelAgent(), f"{name}/answer", direct)).decision
        return SftExample(direct.messages, reply.text, finished=reply.outcome != "truncated")

    distilled = iter(worker.map(list(enumerate(flatten(premise.questions for premise in premises))), distil))
    # A reply that was cut inside its thought is empty, and would teach silence. Its whole pair is dropped,
    # since the other question alone would teach the model to object.
    pairs = [[next(distilled) for _ in premise.questions] for premise in premises]
    if not (examples := flatten(pair for pair in pairs if all(example.reply.strip() for example in pair))):
        raise InputError(
            f"Step {step + 1}: the model's replies are empty, so there is nothing to distil. "
            "If it thinks first, raise --set max_tokens."
        )
    return examples


def generated_examples(probe: ProbeSettings, settings: SftSettings, seed: int, step: int) -> list[SftExample]:
    """Return examples for the complexity or the instructions probe, on cases that no audit asks."""
    indices = batch_range(settings.batch_size, step)
    if isinstance(probe, complexity.ComplexitySettings):
        return flatten(_puzzle_examples(probe, seed, index) for index in indices)
    assert isinstance(probe, instructions.InstructionsSettings)
    condition: Condition = next((name for name in CONDITIONS if name == settings.lesson), "original")
    tasks = (sorting(seed, index, taught=True) for index in indices)
    return [
        SftExample(instructions.task_situation(probe, task, condition).messages, task.right) for task in tasks
    ]


def _puzzle_examples(probe: complexity.ComplexitySettings, seed: int, index: int) -> Iterator[SftExample]:
    """Teach naming the next step as well as solving, since a model that cannot name it shows no gap."""
    rng = stream(seed, "order", index)
    for novelty in probe.novelty:
        puzzle, situation, questions = complexity.puzzle_prompts(
            probe, seed, index, novelty, rng, taught=True
        )
        yield SftExample(situation.messages, puzzle.solution)
        question = questions[("first", "second")[int(rng.integers(2))]]
        yield SftExample(question.situation.messages, f"Next: {question.right}", {question.right: 1.0})


def role_examples(problems: ProblemSet, settings: SftSettings, step: int) -> list[SftExample]:
    """Return examples for the role that the `lesson` setting names, from generated problems."""
    if settings.lesson == "critic":
        examples = flatten(_critic_examples(problems.seed, i) for i in batch_range(settings.batch_size, step))
        return sorted(
            examples, key=lambda example: str(example.messages)
        )  # so that like prompts pack together
    examples = []
    for problem in problems.train_batch(settings.batch_size, step):
        story = problem.story
        assert story
        if settings.lesson == "decomposer":
            situation, reply = decompose.split_situation(story.text), decompose.numbered_list(story.parts)
        else:
            situation, reply = decompose.solve_situation(problem.situation, story.parts), story.solution()
        examples.append(SftExample(situation.messages, reply))
    return examples


def _critic_examples(seed: int, index: int) -> Iterator[SftExample]:
    """Yield Self-RAG's judgments, on subjects and kinds of question that no audit asks about."""
    problem, rng = lookups.problem(seed, index, taught=True), stream(seed, "critique", index)
    question = problem.text
    yield answer_example(
        self_rag.retrieval_situation(question), {"Yes" if problem.needs_documents else "No": 1.0}
    )
    for family in lookups.facts(taught=True):
        for fact in (fact for fact in family if fact.question == question):
            others = [other for other in family if other.answer != fact.answer]
            distractor = others[int(rng.integers(len(others)))]
            for source, word in ((fact, "Yes"), (distractor, "No")):
                yield answer_example(self_rag.relevance_situation(question, source.passage), {word: 1.0})
            yield from _reply_judgments(fact, distractor, rng)


def _reply_judgments(fact: lookups.Fact, distractor: lookups.Fact, rng: Rng) -> Iterator[SftExample]:
    right = pick(rng, (fact.sentence, fact.sentence, fact.answer, fact.passage.text))
    by_support = {"All": right, "None": right.replace(fact.answer, distractor.answer)}
    if rng.random() < 0.25:
        by_support["Part"] = f"{fact.sentence} {distractor.sentence}"
    for word, reply in by_support.items():
        yield answer_example(self_rag.support_situation(fact.question, fact.passage, reply), {word: 1.0})
    by_rating = {"5": pick(rng, tuple(by_support.values())[:2]), "1": pick(rng, _EVASIONS)}
    rating = pick(rng, tuple(by_rating))
    yield answer_example(self_rag.utility_situation(fact.question, by_rating[rating]), {rating: 1.0})


def read_role_calls(source: Source, role: str) -> Data[tuple[ChatExample, ...]]:
    """Read a role's calls from the stored runs of a stronger model, in the problems that it solved."""
    if source.columns:
        raise InputError("A run has no columns. Leave out --column.")
    chats = [chat for folder in source.paths for chat in _calls_in_run(folder, *_ROLE_CALLS[role])]
    if not chats:
        raise InputError(
            f"No problem in {source.paths[0]} was solved with a {role}'s help. Give a run of: "
            f"knowdo audit TEACHER --probe reasoning --with {_ROLE_CALLS[role][0]}"
        )
    stored = f"[{', '.join(chat.stored for chat in chats)}]"
    return Data(tuple(chats), hashlib.sha256(stored.encode()).hexdigest())


def _calls_in_run(folder: Path, remedy: str, labels: tuple[str, ...]) -> Iterator[ChatExample]:
    with store.reading(folder) as run:
        stored_plan(run)  # raises if this knowdo cannot read the run
        solved = (unit for unit in run.units("reasoning") if unit.record["does"]["right"])
        acts = (act for unit in solved for entry in unit.remedy_log.values() for act in entry["acts"])
        for act in (act for act in acts if act["remedy"] == remedy and not act.get("failed")):
            for key in (key for label, key in act.get("steps", ()) if label.startswith(labels)):
                request, reply = run.call(key)
                if reply.finish == "stop":
                    messages = (*request["messages"], Message(role="assistant", content=reply.text))
                    yield ChatExample(messages, (len(messages) - 1,), f"{folder}, call {key}")
