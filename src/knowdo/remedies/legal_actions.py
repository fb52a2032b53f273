"""Legal actions: list the options in the prompt, and ask again after an illegal reply."""

from knowdo.core.seeds import shuffled
from knowdo.core.settings import Settings
from knowdo.remedies.base import CHOICES, Done, Remedy, Turn
from knowdo.remedies.prompts import appended, best_attempt, continued


class LegalSettings(Settings):
    """Settings of `legal-actions`."""

    retry: bool = True
    """Ask once more after a reply that names no legal option."""


async def act(settings: LegalSettings, turn: Turn) -> Done:
    """Ask with the legal options listed, and once more if the reply names none of them."""
    reminder = f"The legal choices are: {', '.join(shuffled(turn.rng, turn.choice.options))}."
    situation = appended(turn.situation, reminder)
    first = await turn.agent(situation)
    if first.outcome != "invalid" or not settings.retry:
        return Done("listed", first)
    second = await turn.agent(continued(situation, first, f"That is not a legal choice. {reminder}"))
    return Done("asked again", best_attempt(first, second))


REMEDY = Remedy(
    "legal-actions",
    "Lists the legal options last in the prompt, and asks again after an illegal reply.",
    LegalSettings,
    act,
    fits=CHOICES,
    trainable=True,
)
