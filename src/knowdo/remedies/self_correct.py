"""Self-correction: show the agent its own reply, and let it choose again."""

from knowdo.remedies.base import CHOICES, Done, ModelCallSettings, Remedy, Turn
from knowdo.remedies.prompts import best_attempt, continued, reply_text, transcript, write_note

_RECONSIDER = "Look again: is that really the best choice? Keep it or change it, and reply in the same form."
_REVIEW = (
    "Below are a task and a player's reply. In two sentences, say whether another choice would be better."
)


async def act(settings: ModelCallSettings, turn: Turn) -> Done:
    """Ask the agent twice. If a second model is set, it reviews the first reply in between."""
    first = await turn.agent(turn.situation)
    if first.outcome == "error":
        return Done("left alone", first)
    request, review = _RECONSIDER, ""
    if settings.model:
        task, reply = transcript(turn.situation), reply_text(first)
        shown = f"{_REVIEW}\n\n<task>\n{task}\n</task>\n<reply>\n{reply}\n</reply>"
        if review := await write_note(turn, shown, None):
            request = f"A reviewer says: {review}\n\n{_RECONSIDER}"
    second = await turn.agent(continued(turn.situation, first, request))
    if second.action is None:
        did = "second reply unread"
    else:
        did = "kept" if second.action == first.action else "changed"
    return Done(did, best_attempt(first, second), failed=bool(settings.model and not review))


REMEDY = Remedy(
    "self-correct",
    "Shows the agent its reply and takes its second choice. A second model writes a review in between.",
    ModelCallSettings,
    act,
    fits=(*CHOICES, "label"),
    trainable=True,
)
