"""A reminder of what may be chosen, and a second try after an illegal reply."""

from knowdo.core.seeds import shuffled
from knowdo.core.settings import Settings
from knowdo.remedies.base import CHOICES, Done, Remedy, Turn
from knowdo.remedies.prompts import again, appended, continued


class LegalSettings(Settings):
    retry: bool = True
    """Ask once more after a reply that names no legal option."""


async def act(settings: LegalSettings, turn: Turn) -> Done:
    listed = f"The legal choices are: {', '.join(shuffled(turn.rng, turn.choice.options))}."
    situation = appended(turn.situation, listed)
    first = await turn.agent(situation)
    if first.outcome != "invalid" or not settings.retry:
        return Done("listed", first)
    second = await turn.agent(continued(situation, first, f"That is not a legal choice. {listed}"))
    return Done("asked again", again(first, second))


REMEDY = Remedy(
    "legal-actions",
    "Lists the legal options last in the prompt, and asks again after an illegal reply.",
    LegalSettings,
    act,
    fits=CHOICES,
    buffers=True,
    trainable=True,
)
