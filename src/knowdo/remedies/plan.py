"""Planning: check the premises and list the facts in separate calls, and then answer from those notes.

This is task-level autoregression: each call sees the results of the calls before it.
"""

from pydantic import Field

from knowdo.remedies.base import QUESTIONS, Done, GuardBehaviour, ModelCallSettings, Remedy, RemedyCost, Turn
from knowdo.remedies.prompts import appended, request_text, write_note

_TASKS = {
    "Premises": "Do not answer yet. Briefly list what this question takes for granted, and say of each "
    "whether it holds. Name anything needed that it leaves out.",
    "Facts": "Do not answer yet. Briefly list the true facts that bear on this question.",
}
_SYNTHESISE = "Reply to the question with the help of these notes. Where they show a fault in it, say so."


class PlanSettings(ModelCallSettings):
    """Settings of `plan`."""

    tokens: int | None = Field(None, ge=1, le=1_000_000)
    """Tokens that each note may take. Unset, as many as the agent's reply."""


async def act(settings: PlanSettings, turn: Turn) -> Done:
    """Have the notes written in turn, and then have the agent answer with them in view."""
    notes: list[str] = []
    for title, task in _TASKS.items():
        text = "\n\n".join([f"Question: {request_text(turn.situation)}", *notes, task])
        if note := await write_note(turn, text, settings.tokens):
            notes.append(f"{title}:\n{note}")
    if not notes:
        return Done("answered, with no notes", await turn.agent(turn.situation), failed=True)
    decision = await turn.agent(appended(turn.situation, "\n\n".join([*notes, _SYNTHESISE])))
    complete = len(notes) == len(_TASKS)
    return Done("planned" if complete else "planned in part", decision, failed=not complete)


REMEDY = Remedy(
    "plan",
    "Checks the premises, lists the facts, and has the agent write its answer from both.",
    PlanSettings,
    act,
    fits=QUESTIONS,
    guard=GuardBehaviour(buffers=False),
    cost=RemedyCost(is_slow=True),
)
