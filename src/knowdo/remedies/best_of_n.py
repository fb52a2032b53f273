"""Several solutions, of which a judge of steps picks one (Lightman et al., 2023; Wang et al., 2023)."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from knowdo.core.concurrency import gather_all
from knowdo.core.history import argmax_all
from knowdo.core.parsing import steps_of
from knowdo.remedies.base import QUESTIONS, Done, Remedy, Turn, the_first
from knowdo.remedies.prompts import answer_of, plainly, written
from knowdo.remedies.step_judge import JudgeSettings, StepJudge


class BestSettings(JudgeSettings):
    samples: int = Field(8, ge=2, le=64)
    """Solutions to choose from."""
    temperature: float = Field(1.0, gt=0, le=100)
    """At which they are sampled. A Python agent keeps its own."""
    pick: Literal["best", "weighted"] = "best"
    """The solution with the highest score, or the answer with the highest sum of scores."""


def winner(scores: Sequence[float | None], answers: Sequence[str | None], weighted: bool) -> int | None:
    """The place of the one to take. Between equal scores, the answer with more behind it wins."""
    scored = {at: score for at, score in enumerate(scores) if score is not None}
    behind: dict[object, float] = defaultdict(float)
    for at, score in scored.items():
        behind[answers[at] or at] += score
    order = -1 if weighted else 1
    return max(scored, key=lambda at: (scored[at], behind[answers[at] or at])[::order], default=None)


async def act(settings: BestSettings, turn: Turn) -> Done:
    situation, judge = turn.situation.with_config(temperature=settings.temperature), StepJudge(settings, turn)
    decisions = await gather_all(*(turn.agent(situation) for _ in range(settings.samples)))
    solutions = [steps_of(written(decision), settings.steps) for decision in decisions]
    if not any(solutions):
        return Done("no solution read", decisions[0])
    scores, answers = await judge.scores(solutions), [answer_of(decision) for decision in decisions]
    best = winner(scores, answers, settings.pick == "weighted")
    steps = [
        (f"Sample {at + 1}{', chosen' * (at == best)}; its steps score {judge.told(solutions[at])}", decision)
        for at, decision in enumerate(decisions)
    ]
    if best is None:
        return await plainly(turn, steps)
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
    BestSettings,
    act,
    fits=QUESTIONS,
    buffers=True,
    trainable=False,
    costliest=the_first,
    slow=True,
)
