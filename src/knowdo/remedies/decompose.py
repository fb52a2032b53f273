"""Decomposition: one model writes sub-questions, and the agent works through them (Wu et al., 2024)."""

import re
from collections.abc import Sequence

from pydantic import Field

from knowdo.core.agent import Decision, Situation
from knowdo.remedies.base import QUESTIONS, Done, ModelCallSettings, Remedy, RemedyCost, Turn, first_option
from knowdo.remedies.prompts import answer_plainly, appended, note_situation, request_text, text_if_ok

# Users' distilled models were trained on the first two prompts, so those must never change.
_SPLIT = "Break the problem below into the sub-questions that lead to its answer, one a line. Answer none."
_SOLVE = "Work through these sub-questions in order, and then answer the question."
_ONE = "For now, answer only this sub-question, briefly:"
_FINISH = "With these results, answer the question itself."
_ITEM = re.compile(r"\s*(?:[-*\u2022]|\(?\d{1,2}[.):]|(?:sub-?question|step|q) ?\d{1,2}[.):])\s+", re.I)
SPLIT_LABEL = "Sub-questions"
SOLVE_LABEL = "Solution"
"""These two label steps in the trace. `train sft` uses them to find the calls to distil."""


class DecomposeSettings(ModelCallSettings):
    """Settings of `decompose`."""

    parts: int = Field(6, ge=1, le=16)
    """The most sub-questions."""
    each: bool = False
    """Answer each sub-question in a separate call, which sees the earlier answers."""
    tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Tokens that the sub-questions may take. Unset, as many as the agent's reply."""


def split_situation(problem: str, tokens: int | None = None) -> Situation:
    """The prompt that asks for a problem's sub-questions."""
    return note_situation(f"{_SPLIT}\n\nProblem: {problem}", tokens)


def numbered_list(parts: Sequence[str]) -> str:
    """The sub-questions as a numbered list."""
    return "\n".join(f"{number}. {part}" for number, part in enumerate(parts, 1))


def solve_situation(situation: Situation, parts: Sequence[str]) -> Situation:
    """The situation with an instruction to work through these sub-questions."""
    return appended(situation, f"{_SOLVE}\n{numbered_list(parts)}")


def sub_questions(text: str) -> list[str]:
    """The questions in a text, or its list items if it has none. Text after a question is dropped."""
    lines = [(_ITEM.match(line), line) for line in text.replace("**", "").splitlines()]
    items = [(bool(mark), line[mark.end() if mark else 0 :].strip()) for mark, line in lines]
    asked = [found[0] for _, line in items if (found := re.match(r".*[?\uff1f]", line))]
    return list(dict.fromkeys(asked or [line for marked, line in items if marked and line]))


async def act(settings: DecomposeSettings, turn: Turn) -> Done:
    """Have the question split up, and then have the agent answer it with the sub-questions in view."""
    split = await turn.ask(split_situation(request_text(turn.situation), settings.tokens))
    steps: list[tuple[str, Decision]] = [(SPLIT_LABEL, split)]
    if not (parts := sub_questions(text_if_ok(split))[: settings.parts]):
        return await answer_plainly(turn, steps)
    final, answers = solve_situation(turn.situation, parts), list[str]()
    for number, part in enumerate(parts if settings.each else (), 1):
        reply = await turn.agent(appended(turn.situation, "\n\n".join([*answers, f"{_ONE} {part}"])))
        steps.append((f"Answer to sub-question {number}", reply))
        if not text_if_ok(reply):
            return await answer_plainly(turn, steps)
        answers.append(f"{part}\n{reply.text}")
        final = appended(turn.situation, "\n\n".join([*answers, _FINISH]))
    decision = await turn.agent(final)
    return Done("decomposed", decision, {"parts": len(parts)}, steps=[*steps, (SOLVE_LABEL, decision)])


REMEDY = Remedy(
    "decompose",
    "Has the question broken into sub-questions, which the agent then works through.",
    DecomposeSettings,
    act,
    fits=QUESTIONS,
    cost=RemedyCost(is_slow=True, costliest_answer=first_option),
)
