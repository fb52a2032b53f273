"""Now and then, a random option in place of the agent's."""

from pydantic import Field

from knowdo.core.seeds import pick
from knowdo.core.settings import Settings
from knowdo.remedies.base import CHOICES, Done, Remedy, Turn, evenly


class EpsilonSettings(Settings):
    epsilon: float = Field(0.1, ge=0, le=1)
    """The share of choices that are made at random."""


async def act(settings: EpsilonSettings, turn: Turn) -> Done:
    """The agent is asked every time, since the propensity depends on what it would have chosen."""
    decision, options = await turn.agent(turn.situation), turn.choice.options
    if decision.outcome == "error":
        return Done("left alone", decision)
    drawn = turn.rng.random() < settings.epsilon
    action = pick(turn.rng, options) if drawn else decision.action
    chosen = turn.choose(action, decision, evenly(options, settings.epsilon))
    return Done("drew at random" if drawn else "left alone", chosen)


REMEDY = Remedy(
    "epsilon-greedy",
    "Replaces a share of the agent's choices with random ones.",
    EpsilonSettings,
    act,
    fits=CHOICES,
    buffers=True,
    trainable=True,
)
