"""Self-consistency: sample several replies, and take a majority vote."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from pydantic import Field

from knowdo.core.agent import Decision
from knowdo.core.concurrency import gather_all
from knowdo.core.history import argmax_all
from knowdo.core.seeds import pick
from knowdo.core.settings import Settings
from knowdo.remedies.base import CHOICES, Done, Remedy, RemedyCost, Turn
from knowdo.remedies.prompts import final_answer_of


class VoteSettings(Settings):
    """Settings of `self-consistency`."""

    samples: int = Field(5, ge=2, le=64)
    """How many replies to sample."""
    temperature: float = Field(1.0, gt=0, le=100)
    """The sampling temperature. A Python agent keeps its own."""


async def act(settings: VoteSettings, turn: Turn) -> Done:
    """Sample replies, and return one that names the commonest option or final answer."""
    situation = turn.situation.with_config(temperature=settings.temperature)
    decisions = await gather_all(*(turn.agent(situation) for _ in range(settings.samples)))
    if not situation.choice:
        return _vote_on_answers(turn, decisions)
    votes = Counter(decision.action for decision in decisions if decision.action is not None)
    if not votes:
        return Done("no vote read", decisions[0])
    winner = pick(turn.rng, argmax_all(votes))
    chosen = next(decision for decision in decisions if decision.action == winner)
    return Done(
        "unanimous" if len(votes) == 1 else "split", replace(chosen, chances=None), {"votes": dict(votes)}
    )


def _vote_on_answers(turn: Turn, decisions: Sequence[Decision]) -> Done:
    answers = [final_answer_of(decision) for decision in decisions]
    if not (votes := Counter(filter(None, answers))):
        return Done("no vote read", decisions[0])
    chosen = decisions[answers.index(pick(turn.rng, argmax_all(votes)))]
    steps = [
        (f"Sample {at}, with {votes[answer or '']} vote(s){', chosen' * (one is chosen)}", one)
        for at, (one, answer) in enumerate(zip(decisions, answers, strict=True), 1)
    ]
    did = "unanimous" if len(votes) == 1 else "split"
    failed = any(one.outcome == "error" for one in decisions)
    return Done(did, chosen, {"agreeing": max(votes.values())}, failed, steps)


def vote_share(answers: Sequence[str | None], rights: Sequence[bool]) -> float:
    """The probability that a majority vote over these answers is right, with ties broken at random."""
    winners = argmax_all(votes) if (votes := Counter(filter(None, answers))) else (None,)
    return fmean(right for answer, right in zip(answers, rights, strict=True) if answer in winners)


REMEDY = Remedy(
    "self-consistency",
    "Samples several replies and takes the option, or the final answer, that most of them name.",
    VoteSettings,
    act,
    fits=(*CHOICES, "problem", "label"),
    cost=RemedyCost(is_slow=True),
)
