"""Self-refine: review and revise a draft until the review finds no fault (Madaan et al., 2023)."""

import hashlib
from pathlib import Path

from pydantic import Field

from knowdo.core.agent import Decision
from knowdo.core.errors import InputError
from knowdo.data.files import Data, expand_user, read_text
from knowdo.remedies.base import (
    QUESTIONS,
    Done,
    ModelCallSettings,
    Remedy,
    RemedyCost,
    RemedyFiles,
    Turn,
    first_option,
)
from knowdo.remedies.prompts import appended, note_situation, one_word_situation, request_text, text_if_ok

_MAX_PRINCIPLES_BYTES = 20_000
_REVIEW = (
    "Review the draft reply to the task below. If it has a fault, quote the place, say what is wrong there "
    "and how to mend it. If it has none, say so. Do not write a new reply."
)
_PRINCIPLES = "A draft that breaks one of these principles has a fault. Name the principle.\n\n"
_DECIDE = "Below is feedback on a draft. Does it name a fault that has to be mended?"
_REVISE = "Write the whole reply anew, in the same form, and mend what the feedback found."


class RefineSettings(ModelCallSettings):
    """Settings of `self-refine`."""

    rounds: int = Field(3, ge=1, le=16)
    """The most revisions."""
    principles: Path | None = None
    """A text file of rules that each draft is held to."""
    tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Tokens that feedback may take. Unset, as many as the agent's reply."""


def read(settings: RefineSettings) -> Data[str] | None:
    """Read the file of principles, if the settings name one."""
    if not settings.principles:
        return None
    if not (text := read_text(expand_user(settings.principles), _MAX_PRINCIPLES_BYTES).strip()):
        raise InputError(f"{settings.principles} is empty. Write the principles in it, as plain text.")
    return Data(text, hashlib.sha256(text.encode()).hexdigest())


async def act(settings: RefineSettings, turn: Turn) -> Done:
    """Alternate feedback and revision. If any step fails, return the first draft."""
    first = draft = await turn.agent(turn.situation)
    if draft.outcome != "ok":
        return Done("left alone", draft)
    steps: list[tuple[str, Decision]] = [("Draft 1", draft)]
    history: list[str] = []
    drafts = [draft.text]

    def done(did: str, failed: bool = False) -> Done:
        return Done(did, first if failed else draft, {"drafts": len(drafts)}, failed, steps)

    for number in range(1, settings.rounds + 1):
        rules = [_PRINCIPLES + turn.data] if turn.data else []
        shown = [_REVIEW, *rules, f"Task: {request_text(turn.situation)}", f"Draft:\n{draft.text}"]
        review = await turn.ask(note_situation("\n\n".join(shown), settings.tokens))
        steps.append((f"Feedback on draft {number}", review))
        if not (feedback := text_if_ok(review)):
            return done("answered plainly", failed=True)
        verdict = await turn.ask(one_word_situation(_DECIDE, f"Feedback: {feedback}"))
        steps.append(("Is there a fault to mend?", verdict))
        if verdict.action is None:
            return done("answered plainly", failed=True)
        if verdict.action == "No":
            return done("kept the first draft" if number == 1 else "revised until no fault was found")
        history += [f"Draft {number}:\n{draft.text}", f"Feedback on it:\n{feedback}"]
        draft = await turn.agent(appended(turn.situation, "\n\n".join([*history, _REVISE])))
        steps.append((f"Draft {number + 1}", draft))
        if draft.outcome != "ok":
            return done("answered plainly", failed=True)
        drafts.append(draft.text)
        if draft.text in drafts[:-1]:
            return done("revised until a draft came again")
    return done("revised until the rounds ran out")


REMEDY = Remedy(
    "self-refine",
    "Has a draft reviewed and revised until the review finds no fault, optionally by your own principles.",
    RefineSettings,
    act,
    fits=QUESTIONS,
    files=RemedyFiles(read),
    cost=RemedyCost(is_slow=True, costliest_answer=first_option),
)
