"""Adaptive computation: use the quick answer if confidence in it is high, and the slow remedies if not."""

from typing import Literal

from pydantic import Field

from knowdo.core.agent import Decision
from knowdo.core.concurrency import gather_all
from knowdo.core.parsing import split_steps
from knowdo.remedies.base import QUESTIONS, Done, Remedy, RemedyCost, Steps, Turn
from knowdo.remedies.prompts import final_answer_of
from knowdo.remedies.step_judge import JudgeSettings, StepJudge


class AdaptiveSettings(JudgeSettings):
    """Settings of `adaptive`."""

    by: Literal["agreement", "judge"] | None = None
    """Take confidence from the share of samples that agree, or from a judge (the default given a model)."""
    threshold: float = Field(0.7, ge=0, le=1)
    """Keep the quick answer if the confidence is at least this."""
    samples: int = Field(1, ge=1, le=16)
    """With by=agreement, how many more answers to sample."""
    temperature: float = Field(0.7, gt=0, le=100)
    """The sampling temperature. A Python agent keeps its own."""

    def idle(self) -> dict[str, str]:
        if self.by == "judge" or (self.model and not self.by):
            return dict.fromkeys(("samples", "temperature"), "by=agreement")
        return dict.fromkeys(("model", "score", "steps", "draws"), "by=judge")


async def _confidence(settings: AdaptiveSettings, turn: Turn, quick: Decision) -> tuple[float | None, Steps]:
    """The confidence in the quick answer, or None if it could not be measured, and the trace."""
    if settings.by == "judge" or (settings.model and not settings.by):
        judge, solution = StepJudge(settings, turn), split_steps(quick.text, settings.steps)
        (score,) = await judge.scores([solution])
        return score if solution else 0.0, [
            (f"The quick answer; its steps score {judge.format_scores(solution)}", quick)
        ]
    situation = turn.situation.with_config(temperature=settings.temperature)
    others = await gather_all(*(turn.quick(situation) for _ in range(settings.samples)))
    agree = [final_answer_of(other) == final_answer_of(quick) for other in others if other.outcome != "error"]
    steps = [("The quick answer", quick), *(("A sample, to see if it agrees", other) for other in others)]
    return sum(agree) / len(agree) if agree else None, steps


async def act(settings: AdaptiveSettings, turn: Turn) -> Done:
    """Get a quick answer, and escalate to the slow remedies if confidence in it is below the threshold."""
    quick = await turn.quick(turn.situation)
    if quick.outcome in ("error", "refused"):
        return Done("left alone", quick)
    unreadable: tuple[float | None, Steps] = 0.0, [("The quick answer, which could not be read", quick)]
    confidence, steps = await _confidence(settings, turn, quick) if quick.outcome == "ok" else unreadable
    if confidence is None:
        return Done("answered plainly", quick, failed=True, steps=steps)
    if confidence >= settings.threshold:
        return Done("answered quickly", quick, {"confidence": confidence}, steps=steps)
    slow = await turn.agent(turn.situation)
    return Done("escalated", slow, {"confidence": confidence}, steps=[*steps, ("The slow answer", slow)])


REMEDY = Remedy(
    "adaptive",
    "Answers at once when confident, and otherwise through the slow remedies that are named with it.",
    AdaptiveSettings,
    act,
    fits=QUESTIONS,
    cost=RemedyCost(needs_slow_remedy=True, costliest_answer=lambda options: "No"),
)
