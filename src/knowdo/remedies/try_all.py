"""Try-all: play each option once before the agent is asked at all."""

from knowdo.core.seeds import pick
from knowdo.core.settings import Settings
from knowdo.remedies.base import Done, GuardBehaviour, Remedy, Turn, uniform_chances


async def act(settings: Settings, turn: Turn) -> Done:
    """Play a random untried option if there is one, and otherwise ask the agent."""
    if untried := turn.choice.untried:
        return Done("forced", turn.choose(pick(turn.rng, untried), drawn=uniform_chances(untried)))
    return Done("left alone", await turn.agent(turn.situation))


REMEDY = Remedy(
    "try-all",
    "Plays each option once, in a random order, before the agent chooses.",
    Settings,
    act,
    fits=("rewarded",),
    trainable=True,
    guard=GuardBehaviour(buffers=False),
)
