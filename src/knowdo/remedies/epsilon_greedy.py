"""Epsilon-greedy: replace a fixed share of the agent's choices with random ones."""

from pydantic import Field

from knowdo.core.seeds import pick
from knowdo.core.settings import Settings
from knowdo.remedies.base import CHOICES, Done, Remedy, Turn, uniform_chances


class EpsilonSettings(Settings):
    """Settings of `epsilon-greedy`."""

    epsilon: float = Field(0.1, ge=0, le=1)
    """The share of choices that are made at random."""


async def act(settings: EpsilonSettings, turn: Turn) -> Done:
    """Ask the agent, and with probability epsilon play a random option instead.

    The agent is asked every time, since the propensity depends on what it would have chosen.
    """
    decision, options = await turn.agent(turn.situation), turn.choice.options
    if decision.outcome == "error":
        return Done("left alone", decision)
    explores = turn.rng.random() < settings.epsilon
    action = pick(turn.rng, options) if explores else decision.action
    chosen = turn.choose(action, decision, uniform_chances(options, settings.epsilon))
    return Done("drew at random" if explores else "left alone", chosen)


REMEDY = Remedy(
    "epsilon-greedy",
    "Replaces a share of the agent's choices with random ones.",
    EpsilonSettings,
    act,
    fits=CHOICES,
    trainable=True,
)
