"""Bounded exploration: make a limited share of the choices by Thompson sampling."""

from typing import Any

import numpy as np
from pydantic import Field, field_validator

from knowdo.core.errors import unknown_name
from knowdo.core.settings import Settings
from knowdo.envs.policies import chances_of_best
from knowdo.remedies.base import Done, GuardBehaviour, Remedy, Turn


class ExploreSettings(Settings):
    """Settings of `explore`."""

    budget: float = Field(0.2, ge=0, le=1)
    """The share of choices that are sampled. Overrides never exceed this share of the choices so far."""
    allowed: tuple[str, ...] | None = Field(None, min_length=1)
    """The only options that it may put in the agent's place, as a|b|c. Unset, all."""

    @field_validator("allowed", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        return [name.strip() for name in value.split("|")] if isinstance(value, str) else value


def check(settings: ExploreSettings, options: tuple[str, ...]) -> None:
    """Raise InputError if `allowed` names something that is not an option."""
    if unknown := [name for name in settings.allowed or () if name not in options]:
        raise unknown_name("option in explore:allowed=a|b", unknown[0], options)


async def act(settings: ExploreSettings, turn: Turn) -> Done:
    """Ask the agent and, while the budget allows, sometimes play a Thompson sample instead."""
    choice, state = turn.choice, turn.state
    if not choice.in_guard:
        check(settings, choice.options)
    allowed = tuple(
        name for name in dict.fromkeys(settings.allowed or choice.options) if name in choice.options
    )
    decision = await turn.agent(turn.situation)
    if decision.outcome == "error" or not allowed:
        return Done("left alone", decision)
    state["choices"] = state.get("choices", 0) + 1
    within_budget = state.get("overrides", 0) + 1 <= settings.budget * state["choices"] + 1e-9
    share = settings.budget if within_budget else 0.0
    chances = chances_of_best(allowed, choice.history, choice.features, turn.rng) if within_budget else {}
    explores = turn.rng.random() < share
    action = (
        allowed[turn.rng.choice(len(allowed), p=np.array([*chances.values()]))]
        if explores
        else decision.action
    )
    state["overrides"] = state.get("overrides", 0) + (action != decision.action)
    did = "overrode" if action != decision.action else "agreed" if explores else "left alone"
    chosen = turn.choose(action, decision, {option: share * chances[option] for option in chances})
    return Done(did, chosen, {"chance_of_best": chances[action]} if explores and action else {})


REMEDY = Remedy(
    "explore",
    "Makes a bounded share of the choices by Thompson sampling, for the context at hand.",
    ExploreSettings,
    act,
    fits=("rewarded",),
    trainable=True,
    guard=GuardBehaviour(check_options=check),
)
