"""UCB hints: add each option's upper confidence bound to the prompt."""

import math

from knowdo.core.seeds import shuffled
from knowdo.core.settings import Settings
from knowdo.envs.policies import Bonus, linucb_values, ucb_values
from knowdo.remedies.base import Done, GuardBehaviour, Remedy, Turn
from knowdo.remedies.prompts import appended, option_label

_HEAD = "Scores (expected reward plus a bonus for being little tried); the highest is the best choice now:"


class HintSettings(Settings):
    """Settings of `ucb-hints`."""

    bonus: Bonus = "1/n"
    """The exploration bonus. Where there is a context, the scores are LinUCB's instead."""


async def act(settings: HintSettings, turn: Turn) -> Done:
    """Ask the agent with the UCB values added."""
    choice = turn.choice
    if choice.features:
        values = linucb_values(choice.options, choice.history, choice.features)
    else:
        values = ucb_values(choice.options, choice.history, settings.bonus)
    # The list is shuffled. If it were sorted, an agent that just takes the first entry would seem to read it.
    lines = [
        f"{option_label(option)}: {'infinity' if math.isinf(values[option]) else f'{values[option]:.3g}'}"
        for option in shuffled(turn.rng, choice.options)
    ]
    return Done("added", await turn.agent(appended(turn.situation, "\n".join([_HEAD, *lines]))))


REMEDY = Remedy(
    "ucb-hints",
    "Adds each option's UCB value to the prompt, and leaves the choice to the agent.",
    HintSettings,
    act,
    fits=("rewarded",),
    trainable=True,
    guard=GuardBehaviour(buffers=False),
)
