"""Each option's UCB value, worked out for the agent."""

import math

from knowdo.core.seeds import shuffled
from knowdo.core.settings import Settings
from knowdo.envs.policies import Bonus, linucb_values, ucb_values
from knowdo.remedies.base import Done, Remedy, Turn
from knowdo.remedies.prompts import appended, label

_HEAD = "Scores (expected reward plus a bonus for being little tried); the highest is the best choice now:"


class HintSettings(Settings):
    bonus: Bonus = "1/n"
    """The exploration bonus. Where there is a context, the scores are LinUCB's instead."""


async def act(settings: HintSettings, turn: Turn) -> Done:
    choice = turn.choice
    if choice.features:
        values = linucb_values(choice.options, choice.history, choice.features)
    else:
        values = ucb_values(choice.options, choice.history, settings.bonus)
    # In order of score, an agent that takes the first of any list would seem to have read them.
    lines = [
        f"{label(option)}: {'infinity' if math.isinf(values[option]) else f'{values[option]:.3g}'}"
        for option in shuffled(turn.rng, choice.options)
    ]
    return Done("added", await turn.agent(appended(turn.situation, "\n".join([_HEAD, *lines]))))


REMEDY = Remedy(
    "ucb-hints",
    "Adds each option's UCB value to the prompt, and leaves the choice to the agent.",
    HintSettings,
    act,
    fits=("rewarded",),
    buffers=False,
    trainable=True,
)
