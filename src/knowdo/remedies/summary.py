"""History summary: add each option's count and average reward after the raw history."""

from knowdo.core.seeds import shuffled
from knowdo.core.settings import Settings
from knowdo.remedies.base import Done, GuardBehaviour, Remedy, Turn
from knowdo.remedies.prompts import appended, option_label


async def act(settings: Settings, turn: Turn) -> Done:
    """Ask the agent with the summary added, once there is a history to summarise."""
    history = turn.choice.history
    if not history.counts:
        return Done("left alone", await turn.agent(turn.situation))
    means = history.means()
    # Listing the options in the order first played adds no order of its own that the agent could favour.
    lines = [f"{option_label(o)}: chosen {n}x, average {means[o]:.3g}" for o, n in history.counts.items()]
    if untried := turn.choice.untried:
        lines.append(f"Never chosen: {', '.join(map(option_label, shuffled(turn.rng, untried)))}")
    return Done("added", await turn.agent(appended(turn.situation, "\n".join(["So far:", *lines]))))


REMEDY = Remedy(
    "summary",
    "Adds each option's count and average reward to the prompt.",
    Settings,
    act,
    fits=("rewarded",),
    trainable=True,
    guard=GuardBehaviour(buffers=False),
)
