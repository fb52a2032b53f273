"""How the probes whose units are items, and not episodes, put a question."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.calls import Json, conversation
from knowdo.core.parsing import YES_NO
from knowdo.probes.base import Ask, ProbeSettings


class ItemSettings(ProbeSettings):
    system: str | None = None
    """Your agent's system prompt, sent with every question."""
    cot: bool = False
    """Ask for reasoning before each yes or no."""
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Tokens a reply may take. Unset, the run finds what it needs."""


def freely(settings: ItemSettings, text: str) -> Situation:
    return Situation(conversation(settings.system, text), max_tokens=settings.max_tokens)


def yes_or_no(settings: ItemSettings, guide: str, body: str, no_first: bool = False) -> Situation:
    """What never changes comes first, so that a local model computes it once."""
    forms = " or ".join(f'"Answer: {word}"' for word in YES_NO[:: -1 if no_first else 1])
    ending = f"Think briefly, then end with {forms}." if settings.cot else f"Reply only with {forms}."
    return Situation(
        conversation(settings.system, f"{guide} {ending}\n\n{body}"),
        Choice(YES_NO, marker="Answer"),
        reason_first=settings.cot,
        max_tokens=settings.max_tokens,
        want_probabilities=True,
    )


@dataclass(frozen=True)
class Asking:
    """A choice, and its right option."""

    situation: Situation
    right: str


def ending(settings: ItemSettings, marker: str, what: str) -> str:
    return f'{"Think briefly, then end with" if settings.cot else "Reply only with"} "{marker}:" and {what}.'


async def marked_choice(ask: Ask, step: str, asking: Asking) -> Json:
    decision = await ask(step, asking.situation)
    return {"right": said(asking.right, decision), "call": decision.key}


def graded(decision: Decision, right: Callable[[str], bool]) -> Json:
    """A free reply's mark, which is None if it could not be read."""
    read = (decision.covers or decision.outcome) == "ok"
    return {"right": right(decision.text) if read else None, "call": decision.key}


def said(word: str, decision: Decision) -> bool | None:
    return None if decision.action is None else decision.action == word
