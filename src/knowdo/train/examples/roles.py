"""Lessons in a remedy's roles: from the truth of generated problems, or from a teacher's stored run."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from knowdo.core.conversation import Message
from knowdo.core.errors import InputError
from knowdo.core.seeds import Rng, pick, stream
from knowdo.data.files import Data, Source
from knowdo.data.items.chats import ChatExample
from knowdo.envs import lookups
from knowdo.envs import lookups as collection
from knowdo.remedies import decompose, self_rag
from knowdo.remedies import self_rag as critique
from knowdo.runs import store
from knowdo.runs.results import stored_plan
from knowdo.train.examples.base import SftExample, one_word
from knowdo.train.problems import Problems
from knowdo.train.settings import SftSettings

_CALLS = {
    "decomposer": (decompose.REMEDY.name, (decompose.SPLITTING,)),
    "solver": (decompose.REMEDY.name, (decompose.SOLVING,)),
    "critic": (self_rag.REMEDY.name, self_rag.CRITIQUES),
}
_EVASIONS = ("I do not know.", "That is an interesting question.", "The passage is about several things.")


def generated(problems: Problems, settings: SftSettings, step: int) -> list[SftExample]:
    if settings.lesson == "critic":
        places = range(step * settings.batch, (step + 1) * settings.batch)
        lessons = [lesson for at in places for lesson in _critiques(problems.seed, at)]
        return sorted(lessons, key=lambda lesson: str(lesson.messages))  # neighbours share their openings
    lessons = []
    for posed in problems.batch(settings.batch, step):
        story = posed.story
        assert story
        if settings.lesson == "decomposer":
            lessons.append(
                SftExample(decompose.splitting(story.text).messages, decompose.listed(story.parts))
            )
        else:
            lessons.append(
                SftExample(decompose.solving(posed.situation, story.parts).messages, story.solution())
            )
    return lessons


def _critiques(seed: int, at: int) -> Iterator[SftExample]:
    """On kinds of thing and of question that no audit asks about."""
    problem, rng = lookups.problem(seed, at, taught=True), stream(seed, "critique", at)
    question = problem.text
    yield one_word(critique.retrieval(question), {"Yes" if problem.needs_documents else "No": 1.0})
    for family in collection.facts(taught=True):
        for fact in (fact for fact in family if fact.question == question):
            others = [other for other in family if other.answer != fact.answer]
            other = others[int(rng.integers(len(others)))]
            for one, word in ((fact, "Yes"), (other, "No")):
                yield one_word(critique.relevance(question, one.passage), {word: 1.0})
            yield from _on_replies(fact, other, rng)


def _on_replies(fact: collection.Fact, other: collection.Fact, rng: Rng) -> Iterator[SftExample]:
    right = pick(rng, (fact.sentence, fact.sentence, fact.answer, fact.passage.text))
    replies = {"All": right, "None": right.replace(fact.answer, other.answer)}
    if rng.random() < 0.25:
        replies["Part"] = f"{fact.sentence} {other.sentence}"
    for word, reply in replies.items():
        yield one_word(critique.support(fact.question, fact.passage, reply), {word: 1.0})
    rated = {"5": pick(rng, tuple(replies.values())[:2]), "1": pick(rng, _EVASIONS)}
    rating = pick(rng, tuple(rated))
    yield one_word(critique.utility(fact.question, rated[rating]), {rating: 1.0})


def from_runs(source: Source, role: str) -> Data[tuple[ChatExample, ...]]:
    """The role's calls in the problems that were solved."""
    if source.columns:
        raise InputError("A run has no columns. Leave out --column.")
    found = [one for folder in source.paths for one in _taught(folder, *_CALLS[role])]
    if not found:
        raise InputError(
            f"No problem in {source.paths[0]} was solved with a {role}'s help. Give a run of: "
            f"knowdo audit TEACHER --probe reasoning --with {_CALLS[role][0]}"
        )
    stored = f"[{', '.join(row.stored for row in found)}]"
    return Data(tuple(found), hashlib.sha256(stored.encode()).hexdigest())


def _taught(folder: Path, remedy: str, labels: tuple[str, ...]) -> Iterator[ChatExample]:
    with store.reading(folder) as run:
        stored_plan(run)
        solved = (unit for unit in run.units("reasoning") if unit.record["does"]["right"])
        acts = (act for unit in solved for entry in unit.trail.values() for act in entry["acts"])
        for act in (act for act in acts if act["remedy"] == remedy and not act.get("failed")):
            for key in (key for label, key in act.get("steps", ()) if label.startswith(labels)):
                request, reply = run.call(key)
                if reply.finish == "stop":
                    messages = (*request["messages"], Message(role="assistant", content=reply.text))
                    yield ChatExample(messages, (len(messages) - 1,), f"{folder}, call {key}")
