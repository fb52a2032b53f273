"""Running an agent inside a stack of remedies, each of which wraps the ones after it."""

import itertools
import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from knowdo.core.agent import Agent, Context, Decision, Outcome, RemedyAction, Situation
from knowdo.core.settings import Settings
from knowdo.data.files import Data
from knowdo.models.agents import ModelAgent
from knowdo.remedies.base import Remedy, Turn

OWN_MODEL_PREFIX = "@"
"""Starts the name of a fork whose calls go to a remedy's own model."""

_Actions = dict[tuple[str, int], RemedyAction]
"""What the remedies did, under keys that sort by context and then from the outermost remedy in."""


@dataclass(frozen=True)
class Layer:
    """A remedy with its settings, and the files that it has read."""

    remedy: Remedy[Any]
    settings: Settings
    data: Data[Any] | None = None

    def has_seen(self, family: str) -> bool:
        """Whether the remedy's data was trained on this family of items."""
        files = self.remedy.files
        return bool(self.data and files and files.trained_on and files.trained_on(self.data.content, family))

    def buffers(self, situation: Situation) -> bool:
        """Whether the remedy needs the whole reply to this situation before any of it is passed on."""
        guard = self.remedy.guard
        return guard.buffers and not (guard.streams_when and guard.streams_when(self.settings, situation))


@dataclass(frozen=True)
class Stack:
    """An agent inside remedies, which is itself an agent. The first layer is the outermost."""

    agent: Agent
    layers: tuple[Layer, ...]
    keeps_text: bool = True
    on_reject: Callable[[str, Decision], None] = lambda remedy, decision: None
    """Is told the remedy's name and the decision, whenever one is edited, blocked or retried."""
    on_change: Callable[[str], None] = lambda remedy: None
    """Is told the remedy's name, whenever one passes on another situation than the one that it was given."""

    async def act(self, situation: Situation, context: Context) -> Decision:
        """Decide one turn, through the remedies that fit it."""
        fitting = [layer for layer in self.layers if situation.kind in layer.remedy.fits]
        if not fitting:
            return await self.agent.act(situation, context)
        actions: _Actions = {}
        decision = await self._run(fitting, situation, context, actions)
        # The model's probabilities are not those of the stack's choices.
        acts = tuple(actions[key] for key in sorted(actions))
        return replace(decision, id=context.id, probabilities=None, acts=acts)

    def observe(self, decision_id: str, reward: float) -> None:
        """Pass a reward to the agent. Remedies get it through the history in their next choice."""
        self.agent.observe(decision_id, reward)

    async def _run(
        self, layers: Sequence[Layer], situation: Situation, context: Context, actions: _Actions
    ) -> Decision:
        if not layers:
            decision = await self.agent.act(situation, context)
            calls = decision.reply.tool_calls if situation.choice else decision.tool_calls
            return replace(decision, proposed=decision.action, tool_calls=calls)
        layer, *inner = layers
        name, uses, asks = layer.remedy.name, itertools.count(), itertools.count()
        answered: dict[str | None, Situation] = {}
        outcomes: dict[str | None, Outcome] = {}

        def agent(through: Sequence[Layer], changed: Situation) -> Awaitable[Decision]:
            if changed is not situation:
                self.on_change(name)
            # The first use keeps the bare agent's keys, and so its seeds. Only the others are extra calls.
            use = next(uses)
            return run_inner(through, changed, context.fork(f"{name}.{use}") if use else context)

        async def run_inner(through: Sequence[Layer], changed: Situation, fork: Context) -> Decision:
            decision = await self._run(through, changed, fork, actions)
            answered[decision.key], outcomes[decision.key] = changed, decision.outcome
            # Remedies for choices leave a failed call alone, and must do the same if there is no choice.
            hidden = decision.no_choice and not layer.remedy.fits_any
            return replace(decision, outcome="error") if hidden else decision

        def ask(own: Situation) -> Awaitable[Decision]:
            own = own.with_config(max_tokens=own.config.max_tokens or situation.config.max_tokens)
            return ModelAgent().act(own, context.fork(f"{OWN_MODEL_PREFIX}{name}.{next(asks)}"))

        turn = Turn(
            remedy=name,
            situation=situation,
            agent=partial(agent, inner),
            quick=partial(agent, [one for one in inner if not one.remedy.cost.is_slow]),
            ask=ask,
            rng=context.fork(name).rng,
            state=context.state.setdefault(name, {}),
            data=layer.data and layer.data.content,
            keeps_text=self.keeps_text,
            answered=answered,
            on_reject=partial(self.on_reject, name),
        )
        done = await layer.remedy.act(layer.settings, turn)
        facts = {**done.facts, **({"failed": True} if done.failed else {})}
        steps = tuple((label, step.key) for label, step in done.steps if step.key)
        actions[context.id, -len(layers)] = RemedyAction(name, done.did, facts, steps)
        decision = done.decision
        if decision.no_choice and decision.outcome == "error":
            return replace(decision, outcome=outcomes.get(decision.key, "error"))
        return decision


def remedy_that_raised(error: BaseException) -> str | None:
    """The name of the innermost remedy that was running when an error was raised."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    layers = [frame.f_locals.get("layer") for frame in frames if frame.f_code is Stack._run.__code__]
    return next((layer.remedy.name for layer in reversed(layers) if layer), None)
