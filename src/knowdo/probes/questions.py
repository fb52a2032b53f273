"""How the probes whose units are items, and not episodes, put a question."""

from pydantic import Field

from knowdo.core.agent import Choice, Decision, Situation
from knowdo.core.calls import conversation
from knowdo.core.parsing import YES_NO
from knowdo.probes.base import ProbeSettings


class ItemSettings(ProbeSettings):
    system: str | None = None
    """Your agent's system prompt, sent with every question."""
    cot: bool = False
    """Ask for reasoning before each yes or no."""
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Tokens a reply may take. Unset, 256 locally and 1024 over an API."""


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
    )


def said(word: str, decision: Decision) -> bool | None:
    return None if decision.action is None else decision.action == word
