"""Best-of-n: sample several solutions, and let a step judge pick one (Lightman et al.; Wang et al., 2023)."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from knowdo.core.concurrency import gather_all
from knowdo.core.history import argmax_all
from knowdo.core.parsing import split_steps
from knowdo.remedies.base import QUESTIONS, Done, Remedy, RemedyCost, Turn, first_option
from knowdo.remedies.prompts import answer_plainly, final_answer_of, text_if_ok
from knowdo.remedies.step_judge import JudgeSettings, StepJudge


class BestOfNSettings(JudgeSettings):
    """Settings of `best-of-n`."""

    samples: int = Field(8, ge=2, le=64)
    """Solutions to choose from."""
    temperature: float = Field(1.0, gt=0, le=100)
    """The sampling temperature. A Python agent keeps its own."""
    pick: Literal["best", "weighted"] = "best"
    """The solution with the highest score, or the answer with the highest sum of scores."""


def best_index(scores: Sequence[float | None], answers: Sequence[str | None], weighted: bool) -> int | None:
    """The index of the best solution, or None if none has a score.

    Solutions rank by their own score, and ties by the total score of their answer. `weighted` reverses that.
    """
    scored = {at: score for at, score in enumerate(scores) if score is not None}
    total_by_answer: dict[object, float] = defaultdict(float)
    for at, score in scored.items():
        total_by_answer[answers[at] or at] += score
    order = -1 if weighted else 1
    return max(scored, key=lambda at: (scored[at], total_by_answer[answers[at] or at])[::order], default=None)


async def act(settings: BestOfNSettings, turn: Turn) -> Done:
    """Sample solutions, score their steps, and return the best solution."""
    situation, judge = turn.situation.with_config(temperature=settings.temperature), StepJudge(settings, turn)
    decisions = await gather_all(*(turn.agent(situation) for _ in range(settings.samples)))
    solutions = [split_steps(text_if_ok(decision), settings.steps) for decision in decisions]
    if not any(solutions):
        return Done("no solution read", decisions[0])
    scores, answers = await judge.scores(solutions), [final_answer_of(decision) for decision in decisions]
    best = best_index(scores, answers, settings.pick == "weighted")
    steps = []
    for at, decision in enumerate(decisions):
        name = f"Sample {at + 1}, chosen" if at == best else f"Sample {at + 1}"
        steps.append((f"{name}; its steps score {judge.format_scores(solutions[at])}", decision))
    if best is None:
        return await answer_plainly(turn, steps)
    votes = Counter(filter(None, answers))
    did = (
        "picked the commonest answer"
        if votes and answers[best] in argmax_all(votes)
        else "picked a rarer answer"
    )
    failed = judge.failed or any(one.outcome == "error" for one in decisions)
    return Done(did, decisions[best], {"scores": scores, "picked": best}, failed, steps)


REMEDY = Remedy(
    "best-of-n",
    "Samples several solutions, has each step judged, and takes the best.",
    BestOfNSettings,
    act,
    fits=QUESTIONS,
    cost=RemedyCost(is_slow=True, costliest_answer=first_option),
)
