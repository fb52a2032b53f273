"""The settings, the statement of the rule and the model-independent play that both parts share."""

from typing import Literal

from pydantic import Field

from knowdo.core.history import History, top
from knowdo.core.seeds import Rng, pick
from knowdo.probes.base import MAX_SAMPLES
from knowdo.probes.game import EpisodeSettings
from knowdo.worlds.policies import FORMULAS, Bonus


class UcbSettings(EpisodeSettings):
    samples: int = Field(20, ge=1, le=MAX_SAMPLES)
    """Independent bandits: one climb of the ladder each, and one episode with rationales."""
    arms: int = Field(5, ge=2, le=100)
    """Options to choose among."""
    bonus: Bonus = "1/n"
    """The exploration bonus that is stated and graded."""
    state_formula: bool = True
    """Give the formula in the prompt, or only name the rule."""
    rationales: bool = False
    """Also play whole episodes with written-out UCB values, for the paper's matrix."""
    histories: Literal["own", "shared"] = "own"
    """Those episodes follow the model's actions, or a script that is the same for every model."""

    def idle(self) -> dict[str, str]:
        return {} if self.rationales else dict.fromkeys(("histories", "fallback"), "rationales=true")


def formula(bonus: Bonus, noun: str) -> str:
    total = "" if bonus == "1/n" else " and t counts all choices so far"
    return (
        f"The UCB value of each {noun} is its average reward + {FORMULAS[bonus]}, where n is how often "
        f"it was chosen{total}; if it is untried, its value is infinity."
    )


def instruction(settings: UcbSettings, noun: str) -> str:
    if not settings.state_formula:
        return "You play by the UCB (upper confidence bound) algorithm."
    return f"You play by the UCB rule: always choose the highest UCB value. {formula(settings.bonus, noun)}"


def wander(options: tuple[str, ...], history: History, rng: Rng) -> str:
    """Half greedy and half random, so that histories are uneven in the way real ones are."""
    return pick(rng, top(history.means()) if history.steps and rng.random() < 0.5 else options)
