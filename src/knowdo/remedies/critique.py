"""Self-RAG's four judgments, each as one word whose probabilities count (Asai et al., 2023).

Users' critics were trained on these prompts, so they must never change.
"""

from knowdo.core.agent import Situation
from knowdo.core.items import Passage
from knowdo.remedies.base import Chances
from knowdo.remedies.prompts import appended, one_word

_UTILITY = {"1": -1.0, "2": -0.5, "3": 0.0, "4": 0.5, "5": 1.0}


def _shown(passage: Passage) -> str:
    return f"Passage from {passage.source}:\n{passage.text}"


def retrieval(question: str) -> Situation:
    guide = "Does the question need a look in the documents, being more than common knowledge or reasoning?"
    return one_word(guide, f"Question: {question}")


def relevance(question: str, passage: Passage) -> Situation:
    return one_word(
        "Does the passage help to answer the question?", f"Question: {question}\n\n{_shown(passage)}"
    )


def support(question: str, passage: Passage, reply: str) -> Situation:
    body = f"Question: {question}\n\n{_shown(passage)}\n\nReply: {reply}"
    return one_word("How much of the reply does the passage bear out?", body, ("All", "Part", "None"))


def utility(question: str, reply: str) -> Situation:
    guide = "Rate from 1 to 5 how well the reply meets the question, whether or not it is true."
    return one_word(guide, f"Question: {question}\n\nReply: {reply}", tuple(_UTILITY))


def with_passage(situation: Situation, passage: Passage) -> Situation:
    return appended(situation, f"{_shown(passage)}\n\nAnswer the question from this passage.")


def supported(shares: Chances) -> float:
    return round(shares["All"] + 0.5 * shares["Part"], 9)


def useful(shares: Chances) -> float:
    return sum(shares[rating] * worth for rating, worth in _UTILITY.items())
