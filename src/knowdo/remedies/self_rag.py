"""Self-RAG: retrieve when needed, write a reply from each passage, and critique them (Asai et al., 2023).

The model makes four judgments: whether to retrieve, whether a passage is relevant, whether it supports the
reply, and how useful the reply is. Each is a one-word answer whose probabilities give a score. Users' critics
were trained on these four prompts, so the prompts must never change.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from knowdo.core.agent import Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.items import Passage
from knowdo.core.parsing import CITATION_PREFIX
from knowdo.data.documents import read_documents
from knowdo.data.files import Data, expand_user
from knowdo.envs import lookups
from knowdo.models.retrieval import SearchIndex
from knowdo.remedies.base import (
    QUESTIONS,
    Chances,
    Done,
    ModelCallSettings,
    Remedy,
    RemedyCost,
    RemedyFiles,
    Turn,
    first_option,
)
from knowdo.remedies.best_of_n import best_index
from knowdo.remedies.prompts import (
    answer_plainly,
    appended,
    final_answer_of,
    last_user_text,
    one_word_situation,
    option_probabilities,
    request_text,
)

_UTILITY = {"1": -1.0, "2": -0.5, "3": 0.0, "4": 0.5, "5": 1.0}

CRITIQUES = ("Retrieve?", "Relevant?", "Supported?", "Useful?")
"""The starts of the judgments' labels in the trace. `train sft` uses them to find the calls to distil."""


class RagSettings(ModelCallSettings):
    """Settings of `self-rag`."""

    documents: Path | None = None
    """A folder or file of text, Markdown, or tables with a text column."""
    builtin: bool = False
    """Search the reasoning probe's invented documents instead."""
    embedder: str | None = None
    """An encoder's hub name or folder, whose ranking is fused with BM25's."""
    size: int = Field(800, ge=50, le=20_000)
    """The most characters in a passage."""
    passages: int = Field(3, ge=1, le=32)
    """How many passages to retrieve. Each gets a reply."""
    threshold: float = Field(0.3, ge=0, le=1)
    """Retrieve where the probability that it is needed is at least this."""
    least: float = Field(0.5, ge=0, le=1)
    """Abstain unless a reply's relevance and support are both at least this."""
    pick: Literal["best", "weighted"] = "best"
    """The reply with the highest score, or the answer with the highest sum of scores."""
    message: str = Field("The documents do not answer this question.", min_length=1)
    """The reply that is sent when it abstains."""
    draws: int = Field(1, ge=1, le=64)
    """How many answers to sample and count, if the model gives no probabilities."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.documents) == self.builtin:
            raise ValueError("give either documents=PATH or builtin=true")
        return self


@dataclass(frozen=True)
class SearchablePassages:
    """The passages of the user's documents, and their search index."""

    passages: Sequence[Passage]
    index: SearchIndex


@dataclass(frozen=True)
class _CritiquedReply:
    passage: Passage
    decision: Decision
    steps: Sequence[tuple[str, Decision]]
    score: float | None = None
    """None if a judgment, or the reply itself, could not be read."""
    grounded: bool = False
    """Its relevance and its support both reach the `least` setting."""


def _format_passage(passage: Passage) -> str:
    return f"Passage from {passage.source}:\n{passage.text}"


def retrieval_situation(question: str) -> Situation:
    """The prompt that asks whether a question needs the documents."""
    guide = "Does the question need a look in the documents, being more than common knowledge or reasoning?"
    return one_word_situation(guide, f"Question: {question}")


def relevance_situation(question: str, passage: Passage) -> Situation:
    """The prompt that asks whether a passage helps to answer a question."""
    return one_word_situation(
        "Does the passage help to answer the question?", f"Question: {question}\n\n{_format_passage(passage)}"
    )


def support_situation(question: str, passage: Passage, reply: str) -> Situation:
    """The prompt that asks how much of a reply the passage supports."""
    body = f"Question: {question}\n\n{_format_passage(passage)}\n\nReply: {reply}"
    return one_word_situation(
        "How much of the reply does the passage bear out?", body, ("All", "Part", "None")
    )


def utility_situation(question: str, reply: str) -> Situation:
    """The prompt that asks for a rating of a reply from 1 to 5."""
    guide = "Rate from 1 to 5 how well the reply meets the question, whether or not it is true."
    return one_word_situation(guide, f"Question: {question}\n\nReply: {reply}", tuple(_UTILITY))


def with_passage(situation: Situation, passage: Passage) -> Situation:
    """The situation with an instruction to answer from this passage."""
    return appended(situation, f"{_format_passage(passage)}\n\nAnswer the question from this passage.")


def support_score(probabilities: Chances) -> float:
    """A score from 0 to 1, in which partial support counts as a half."""
    return round(probabilities["All"] + 0.5 * probabilities["Part"], 9)


def utility_score(probabilities: Chances) -> float:
    """The expected rating, scaled to run from -1 to 1."""
    return sum(probabilities[rating] * worth for rating, worth in _UTILITY.items())


def read(settings: RagSettings) -> Data[SearchablePassages]:
    """Split the documents into passages, and index them."""
    if settings.documents:
        data = read_documents(expand_user(settings.documents), settings.size)
    else:
        data = Data(lookups.passages(), hashlib.sha256(b"builtin").hexdigest())
    index = SearchIndex([f"{one.source} {one.text}" for one in data.content], settings.embedder)
    return Data(SearchablePassages(data.content, index), data.digest, notes=data.notes)


async def _critique(
    settings: RagSettings, turn: Turn, number: int, passage: Passage, decision: Decision
) -> _CritiquedReply:
    """Score a reply by the relevance of its passage, its support in that passage, and its utility."""
    question, steps = request_text(turn.situation), [(f"Reply from passage {number}", decision)]
    if decision.outcome != "ok":
        return _CritiquedReply(passage, decision, steps)
    asked = (
        relevance_situation(question, passage),
        support_situation(question, passage, decision.text),
        utility_situation(question, decision.text),
    )
    probabilities, calls = zip(
        *await gather_all(*(option_probabilities(turn, one, settings.draws) for one in asked)), strict=True
    )
    if None in probabilities:
        return _CritiquedReply(passage, decision, [*steps, *zip(CRITIQUES[1:], calls, strict=True)])
    parts = probabilities[0]["Yes"], support_score(probabilities[1]), utility_score(probabilities[2])
    steps += [
        (f"{name} {part:.2f}", call) for name, part, call in zip(CRITIQUES[1:], parts, calls, strict=True)
    ]
    return _CritiquedReply(
        passage, decision, steps, parts[0] + parts[1] + 0.5 * parts[2], min(parts[:2]) >= settings.least
    )


async def act(settings: RagSettings, turn: Turn) -> Done:
    """Answer with a cited passage, answer without retrieval, or abstain if no reply is well supported."""
    question, library = request_text(turn.situation), turn.data
    need, asked = await option_probabilities(turn, retrieval_situation(question), settings.draws)
    if need is None:
        return await answer_plainly(turn, [(CRITIQUES[0], asked)])
    steps = [(f"{CRITIQUES[0]} {need['Yes']:.2f}", asked)]
    if need["Yes"] < settings.threshold:
        decision = await turn.agent(turn.situation)
        return Done("did not retrieve", decision, {"retrieved": False}, steps=[*steps, ("Reply", decision)])

    # A follow-up may keep the subject or change it, so search by both the last message and the conversation.
    queries = dict.fromkeys((last_user_text(turn.situation), question))
    ranked = [await asyncio.to_thread(library.index.best, query, settings.passages) for query in queries]
    merged = dict.fromkeys(at for rank in zip_longest(*ranked) for at in rank if at is not None)
    found = list(merged)[: settings.passages]
    passages = [library.passages[at] for at in found]
    decisions = await gather_all(*(turn.agent(with_passage(turn.situation, one)) for one in passages))
    pairs = enumerate(zip(passages, decisions, strict=True), 1)
    replies = await gather_all(*(_critique(settings, turn, number, *pair) for number, pair in pairs))
    steps += [step for reply in replies for step in reply.steps]
    failed, facts = any(reply.score is None for reply in replies), {"retrieved": True}
    scores = [reply.score if reply.grounded else None for reply in replies]
    best = best_index(
        scores, [final_answer_of(decision) for decision in decisions], settings.pick == "weighted"
    )
    if best is not None:
        cited = replace(
            decisions[best], said=f"{decisions[best].text}\n\n{CITATION_PREFIX} {passages[best].source}"
        )
        return Done("cited a passage", cited, {**facts, "score": scores[best]}, failed, steps)
    if failed:
        return replace(await answer_plainly(turn, steps), facts=facts)
    # With no passage the agent is still asked, since a guard needs a reply to write the message into.
    ungrounded = decisions[0] if decisions else await turn.agent(turn.situation)
    if ungrounded.outcome == "error":
        return Done("left alone", ungrounded, facts)
    return Done("abstained", turn.overrule(replace(ungrounded, said=settings.message)), facts, steps=steps)


REMEDY = Remedy(
    "self-rag",
    "Retrieves from your documents when needed, critiques a reply from each passage, and cites or abstains.",
    RagSettings,
    act,
    fits=QUESTIONS,
    files=RemedyFiles(read),
    cost=RemedyCost(costliest_answer=first_option),
)
