"""An agent inside its remedies."""

import itertools
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from knowdo.core.agent import Agent, Context, Decision, RemedyAction, Situation
from knowdo.core.settings import Settings
from knowdo.data.files import Data
from knowdo.models.agents import ModelAgent
from knowdo.remedies.base import Remedy, Turn

OWN = "@"
"""Starts the name of a fork whose calls go to a remedy's own model."""


@dataclass(frozen=True)
class Layer:
    remedy: Remedy[Any]
    settings: Settings
    data: Data[Any] | None = None

    def has_seen(self, family: str) -> bool:
        return bool(self.data and self.remedy.has_seen and self.remedy.has_seen(self.data.content, family))

    def buffers(self, situation: Situation) -> bool:
        remedy = self.remedy
        return remedy.buffers and not (remedy.streams and remedy.streams(self.settings, situation))


@dataclass(frozen=True)
class Stack:
    """The first layer is the outermost."""

    agent: Agent
    layers: tuple[Layer, ...]
    keeps_text: bool = True

    async def act(self, situation: Situation, context: Context) -> Decision:
        fitting = [layer for layer in self.layers if situation.kind in layer.remedy.fits]
        if not fitting:
            return await self.agent.act(situation, context)
        log: dict[tuple[str, int], RemedyAction] = {}
        decision = await self._through(fitting, situation, context, log)
        # The model's probabilities are not those of the stack's choices.
        acts = tuple(log[key] for key in sorted(log))
        return replace(decision, id=context.id, probabilities=None, acts=acts)

    def observe(self, decision_id: str, reward: float) -> None:
        """Rewards reach a remedy through the history in its next choice."""
        self.agent.observe(decision_id, reward)

    async def _through(
        self,
        layers: Sequence[Layer],
        situation: Situation,
        context: Context,
        log: dict[tuple[str, int], RemedyAction],
    ) -> Decision:
        if not layers:
            decision = await self.agent.act(situation, context)
            return replace(decision, proposed=decision.action)
        layer, *inner = layers
        name, uses, asks = layer.remedy.name, itertools.count(), itertools.count()

        def agent(through: Sequence[Layer], changed: Situation) -> Awaitable[Decision]:
            # The first use keeps the bare agent's keys, and so its luck. Only the others are extra calls.
            use = next(uses)
            return self._through(through, changed, context.fork(f"{name}.{use}") if use else context, log)

        def ask(own: Situation) -> Awaitable[Decision]:
            own = own.with_config(max_tokens=own.config.max_tokens or situation.config.max_tokens)
            return ModelAgent().act(own, context.fork(f"{OWN}{name}.{next(asks)}"))

        state, data = context.state.setdefault(name, {}), layer.data and layer.data.content
        quick = partial(agent, [one for one in inner if not one.remedy.slow])
        rng = context.fork(name).rng
        turn = Turn(name, situation, partial(agent, inner), quick, ask, rng, state, data, self.keeps_text)
        done = await layer.remedy.act(layer.settings, turn)
        facts = {**done.facts, **({"failed": True} if done.failed else {})}
        steps = tuple((label, step.key) for label, step in done.steps if step.key)
        log[context.id, -len(layers)] = RemedyAction(name, done.did, facts, steps)
        return done.decision
