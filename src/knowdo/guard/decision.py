"""Running the remedies on one request, and working out what must change in the reply."""

import itertools
import traceback
from dataclasses import dataclass, replace
from typing import Any

from knowdo.core.agent import Choice, Context, Decision, ModelCall, Situation
from knowdo.core.errors import KnowdoError, one_line
from knowdo.core.model import Request
from knowdo.core.seeds import Rng
from knowdo.guard.calls import Calls, Made
from knowdo.guard.case import Case, Posed, attempted, call_for, position, text_for
from knowdo.guard.coverage import NO_CHOICE, Unguardable
from knowdo.guard.privacy import is_ours
from knowdo.guard.state import memory
from knowdo.guard.worker import Parts
from knowdo.models.agents import ModelAgent, action_in
from knowdo.providers.dialects.base import Change
from knowdo.remedies.prompts import INSTRUCTING
from knowdo.remedies.stack import OWN, Stack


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

        async def call(_: Request) -> ModelCall:
            made = self.made[context.id] = await self._calls.agent(situation)
            return ModelCall(context.id, made.reply)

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

    async def call(request: Request) -> ModelCall:
        made = await calls.own(owner, request.with_config(seed=int(rng.integers(2**62))))
        return ModelCall(f"{name}/{next(draws)}", made.reply)

    def fork(part: str) -> Context:
        remedy = part.removeprefix(OWN).rpartition(".")[0] if part.startswith(OWN) else owner
        return context_for(f"{name}/{part}", rng, state, calls, remedy)

    return Context(name, rng, state, call, fork)


UNWRITTEN = "its decision could not be written into the reply"
REJECTED = "the upstream refused the changed request"


class RemedyFailed(Exception):
    """Its text is the remedy's name, a colon, and why."""

    def __init__(self, cause: str, error: Made | None = None) -> None:
        """`error` is the upstream's own, which tells a client more than the guard's would."""
        super().__init__(cause)
        self.error = error


@dataclass(frozen=True)
class GuardDecision:
    decision: Decision
    deferred: Situation | None = None
    """To be sent and passed on as it comes. Otherwise `made` is the call whose reply goes out."""
    made: Made | None = None
    change: Change | None = None


@dataclass(frozen=True)
class Ruler:
    case: Case
    calls: Calls
    parts: Parts
    rng: Rng
    scope: str
    """Keeps what is done in shadow apart from what is really done."""

    async def rule(self) -> GuardDecision:
        try:
            ruling = await self._rule()
            if made := next((made for made in self.calls.made if made.rejected and not made.plain), None):
                raise RemedyFailed(f"{self.blamed(ruling.decision)}: {REJECTED}", made)
            return ruling
        except (RemedyFailed, Unguardable):
            raise
        except Exception as error:
            # Only our own messages are known to quote no text of the user's.
            told = isinstance(error, KnowdoError) and (self.parts.setup.settings.keep_text or is_ours(error))
            why = one_line(error, 200) if told else type(error).__name__
            raise RemedyFailed(f"{self._culprit(error)}: {why}") from error

    def blamed(self, decision: Decision) -> str:
        return decision.chooser or self.case.layers[-1].remedy.name

    async def _rule(self) -> GuardDecision:
        case, agent = self.case, ServedAgent(self.case, self.calls)
        states = {
            name: memory.RemedyState(self.parts.store, f"{self.scope}/{key}")
            for name, key in self.parts.keys.items()
        }
        situation = (
            replace(case.situation, choice=self._informed(case.posed)) if case.posed else case.situation
        )
        context = context_for("", self.rng, dict(states), self.calls)
        decision = await Stack(agent, case.layers, self.parts.setup.settings.keep_text).act(
            situation, context
        )
        if agent.deferred:
            return GuardDecision(decision, agent.deferred)
        if not case.posed:
            return GuardDecision(decision, None, agent.made[decision.calls[-1].key], _said(decision))
        if decision.key is None:
            return await self._forced(case.posed, decision)
        if not attempted(case.posed, (made := agent.made[decision.key]).reply):
            for state in states.values():
                state.undo()
            return GuardDecision(_void(decision), None, made)
        return await self._applied(case.posed, decision, made)

    def _informed(self, posed: Posed) -> Choice:
        store, setup = self.parts.store, self.parts.setup
        context = self.parts.context(self.case.context)
        choice = memory.informed(store.db, posed.choice, posed.name, context, bool(setup.contexts))
        if not choice.untried:
            return choice
        store.hold()  # so that two workers do not both force an option
        name = f"{self.scope}/{posed.name}"
        return replace(choice, awaited=memory.awaited(store.db, choice, name, setup.settings.patience))

    async def _forced(self, posed: Posed, decision: Decision) -> GuardDecision:
        """A remedy chose without asking. The agent is still asked, for the rest of the reply."""
        assert decision.action
        store, name, played = self.parts.store, f"{self.scope}/{posed.name}", False
        store.hold()
        memory.mark_played(store.db, name, decision.action)  # now, or other requests would force it too
        try:
            made = await self.calls.agent(self.case.situation)
            if not attempted(posed, made.reply):
                return GuardDecision(_void(decision), None, made)
            own = action_in(made.reply, posed.choice)
            chooser = None if own == decision.action else decision.chooser
            ruling = await self._applied(posed, replace(decision, proposed=own, chooser=chooser), made)
            played = True
            return ruling
        finally:
            if not played:
                store.hold()
                memory.mark_played(store.db, name, decision.action, played=False)

    async def _applied(self, posed: Posed, decision: Decision, made: Made) -> GuardDecision:
        action, reply, said = decision.action, made.reply, _said(decision)
        if action is None:
            return GuardDecision(decision, None, made)
        if posed.choice.in_text:
            text = text_for(said.text if said and said.text else reply.text, posed.choice, action)
            if text is None:
                raise RemedyFailed(f"{self.blamed(decision)}: {UNWRITTEN}")
            return GuardDecision(decision, None, made, None if text == reply.text else Change(text))
        if action_in(reply, posed.choice) == action:
            return GuardDecision(decision, None, made, said)
        at = position(posed, reply)
        assert at is not None
        if call := call_for(posed, reply.tool_calls[at], action):
            return GuardDecision(decision, None, made, replace(said or Change(), call=(at, *call)))
        only = tuple(tool for tool in self.case.view.tools if tool["function"]["name"] == action)
        told = await self.calls.agent(replace(self.case.situation, tools=only).with_config(must_call=True))
        if not attempted(posed, told.reply) or action_in(told.reply, posed.choice) != action:
            raise RemedyFailed(
                f"{self.blamed(decision)}: the agent wrote no arguments for the tool that was chosen"
            )
        return GuardDecision(decision, None, told)

    def _culprit(self, error: Exception) -> str:
        """The innermost remedy that was running."""
        owners = {layer.remedy.act.__code__: layer.remedy.name for layer in self.case.layers}
        running = [owners[f.f_code] for f, _ in traceback.walk_tb(error.__traceback__) if f.f_code in owners]
        return running[-1] if running else self.case.layers[0].remedy.name


def _said(decision: Decision) -> Change | None:
    differs = decision.said is not None and decision.said != decision.calls[-1].reply.text
    return Change(decision.said) if differs else None


def _void(decision: Decision) -> Decision:
    """The reply made no choice, so nothing that was decided about one took effect."""
    acts = tuple(replace(act, did=NO_CHOICE) for act in decision.acts)
    return replace(decision, action=None, proposed=None, chooser=None, chances=None, acts=acts)
