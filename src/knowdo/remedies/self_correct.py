"""A second thought: the agent sees its own reply and chooses again."""

from knowdo.remedies.base import CHOICES, Done, ModelCallSettings, Remedy, Turn
from knowdo.remedies.prompts import again, continued, note, told, transcript

_RECONSIDER = "Look again: is that really the best choice? Keep it or change it, and reply in the same form."
_REVIEW = (
    "Below are a task and a player's reply. In two sentences, say whether another choice would be better."
)


async def act(settings: ModelCallSettings, turn: Turn) -> Done:
    first = await turn.agent(turn.situation)
    if first.outcome == "error":
        return Done("left alone", first)
    request, review = _RECONSIDER, ""
    if settings.model:
        shown = (
            f"{_REVIEW}\n\n<task>\n{transcript(turn.situation)}\n</task>\n<reply>\n{told(first)}\n</reply>"
        )
        if review := await note(turn, shown, None):
            request = f"A reviewer says: {review}\n\n{_RECONSIDER}"
    second = await turn.agent(continued(turn.situation, first, request))
    did = (
        "second reply unread"
        if second.action is None
        else "kept"
        if second.action == first.action
        else "changed"
    )
    return Done(did, again(first, second), failed=bool(settings.model and not review))


REMEDY = Remedy(
    "self-correct",
    "Shows the agent its reply and takes its second choice. A second model writes a review in between.",
    ModelCallSettings,
    act,
    fits=(*CHOICES, "label"),
    buffers=True,
    trainable=True,
)
