"""The agent inside a guard's remedies: the client's own request, sent on with whatever they change."""

import itertools
from dataclasses import replace
from typing import Any

from knowdo.core.agent import Call, Context, Decision, Situation
from knowdo.core.calls import Request
from knowdo.core.seeds import Rng
from knowdo.guard.calls import Calls, Made
from knowdo.guard.case import Case
from knowdo.guard.choices import attempted
from knowdo.guard.coverage import Unguardable
from knowdo.models.agents import ModelAgent
from knowdo.remedies.conversation import INSTRUCTING
from knowdo.remedies.stack import OWN


class ServedAgent:
    def __init__(self, case: Case, calls: Calls) -> None:
        self._case, self._calls = case, calls
        self.made: dict[str, Made] = {}
        """By call key."""
        self.deferred: Situation | None = None
        """What is still to be sent, since no remedy needs its reply. That reply can then be streamed."""

    async def act(self, situation: Situation, context: Context) -> Decision:
        self._check(situation)
        unread = not any(layer.buffers(situation) for layer in self._case.layers)
        if unread and not self.made and not self.deferred:
            self.deferred = situation
            return Decision(context.id, "ok", None)

        async def call(_: Request) -> Call:
            made = self.made[context.id] = await self._calls.agent(situation)
            return Call(context.id, made.reply)

        decision = await ModelAgent().act(situation, replace(context, call=call))
        # Remedies leave a failed call alone, and so they must a reply that is about something else.
        return replace(decision, outcome="error", action=None) if self._aside(decision) else decision

    def observe(self, decision_id: str, reward: float) -> None:
        """Rewards reach remedies through the history in the next choice."""

    def _check(self, situation: Situation) -> None:
        view = self._case.view
        if view.tool_choice == "required" and view.tools and not situation.tools:
            raise Unguardable("the client's tool_choice requires a call that a remedy would withhold")
        pairs = zip(view.messages, situation.messages, strict=False)
        if view.signed and any(old != new and old["role"] in INSTRUCTING for old, new in pairs):
            raise Unguardable("a remedy would change the system prompt of a model that signs its thinking")

    def _aside(self, decision: Decision) -> bool:
        """Mere text in reply to the first user message is, as in an audit, a failure to choose."""
        posed, reply = self._case.posed, decision.calls[-1].reply
        if not posed or attempted(posed, reply):
            return False
        roles = [message["role"] for message in self._case.view.messages]
        ungreeted = roles[roles.index("user") :] if "user" in roles else roles
        begun = "tool" in roles or "assistant" in ungreeted
        return begun or bool(reply.tool_calls) or reply.finish != "stop"


def context_for(name: str, rng: Rng, state: dict[str, Any], calls: Calls, owner: str = "") -> Context:
    """Its `call` is a remedy's own. Nothing is replayed in a guard, so all forks share one stream."""
    draws = itertools.count()

    async def call(request: Request) -> Call:
        made = await calls.own(owner, replace(request, seed=int(rng.integers(2**62))))
        return Call(f"{name}/{next(draws)}", made.reply)

    def fork(part: str) -> Context:
        remedy = part.removeprefix(OWN).rpartition(".")[0] if part.startswith(OWN) else owner
        return context_for(f"{name}/{part}", rng, state, calls, remedy)

    return Context(name, rng, state, call, fork)
