"""Running the remedies on one request, and working out what must change in the reply."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from knowdo.core.agent import Choice, Context, Decision, ModelCall, Situation
from knowdo.core.conversation import SYSTEM_ROLES, ToolCall
from knowdo.core.errors import KnowdoError, one_line
from knowdo.core.model import ModelOutput, Request
from knowdo.core.seeds import Rng
from knowdo.guard.calls import UpstreamCall, UpstreamCalls
from knowdo.guard.choice import (
    RequestedChoice,
    call_choosing,
    choice_call_position,
    makes_choice,
    text_choosing,
)
from knowdo.guard.metrics import NO_CHOICE
from knowdo.guard.privacy import raised_by_knowdo
from knowdo.guard.request import GuardRequest
from knowdo.guard.state import memory
from knowdo.guard.state.store import STORE_ERRORS
from knowdo.guard.worker import Worker
from knowdo.models.agents import ModelAgent, parse_action
from knowdo.providers.dialects.base import ReplyEdit
from knowdo.remedies.stack import OWN_MODEL_PREFIX, Layer, Stack, remedy_that_raised

UNWRITTEN = "its decision could not be written into the reply"
REJECTED = "the upstream refused the changed request"


class Unguardable(KnowdoError):
    """What a remedy wants would break the client's request. The message says how."""


class RemedyFailed(Exception):
    """A remedy could not do its work. The message is the remedy's name, a colon, and why."""

    def __init__(self, cause: str, upstream_error: UpstreamCall | None = None) -> None:
        """`upstream_error` is the call that failed, whose response tells a client more than ours would."""
        super().__init__(cause)
        self.remedy, self.upstream_error = cause.partition(":")[0], upstream_error


@dataclass(frozen=True)
class GuardDecision:
    """What the remedies decided, and how the client's reply comes from it."""

    decision: Decision
    deferred: Situation | None = None
    """A request that is still to be sent. No remedy needs its reply, so that is passed on as it comes."""
    call: UpstreamCall | None = None
    """Otherwise, the call whose reply goes out."""
    edit: ReplyEdit = field(default_factory=ReplyEdit)
    """What must change in that reply."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that the reply has after the edit."""
    failure: str | None = None
    """A failure that a remedy has already fallen back from, worded as for `RemedyFailed`."""


class UpstreamAgent:
    """The innermost agent of the guard's stack, which sends each situation to the upstream."""

    def __init__(self, request: GuardRequest, calls: UpstreamCalls) -> None:
        self._request, self._calls = request, calls
        self.by_key: dict[str | None, UpstreamCall] = {}
        self.may_defer = True
        self.deferred: Situation | None = None

    async def act(self, situation: Situation, context: Context) -> Decision:
        """Ask the upstream, or defer that if no remedy reads the reply, so that it can be streamed."""
        self._check(situation)
        if self.may_defer and not any(layer.buffers(situation) for layer in self._request.layers):
            self.may_defer, self.deferred = False, situation
            return Decision(context.id, "ok", None)

        async def call(_: Request) -> ModelCall:
            finished = self.by_key[context.id] = await self._calls.ask_agent(situation)
            self.may_defer = False
            return ModelCall(context.id, finished.reply)

        decision = await ModelAgent().act(situation, replace(context, call=call))
        reply = decision.reply
        # A client may run the calls even of a reply that was cut short, so remedies must see those too.
        decision = replace(decision, tool_calls=reply.tool_calls or decision.tool_calls)
        if self._is_about_something_else(reply):
            outcome = "ok" if reply.finish == "stop" else decision.outcome
            return replace(decision, outcome=outcome, action=None, no_choice=True)
        return decision

    def observe(self, decision_id: str, reward: float) -> None:
        """Do nothing. Rewards reach remedies through the history in their next choice."""

    def _check(self, situation: Situation) -> None:
        view = self._request.view
        if view.tool_choice == "required" and view.tools and not situation.tools:
            raise Unguardable("the client's tool_choice requires a call that a remedy would withhold")
        if any(layer.remedy.guard.patches_system_prompt for layer in self._request.layers):
            return
        pairs = zip(view.messages, situation.messages, strict=False)
        if view.signs_thinking and any(old != new and old["role"] in SYSTEM_ROLES for old, new in pairs):
            raise Unguardable("a remedy would change the system prompt of a model that signs its thinking")

    def _is_about_something_else(self, reply: ModelOutput) -> bool:
        """Whether a reply to the choice rightly makes none.

        Mere text in reply to the first user message is a failure to choose, as it is in an audit.
        """
        choice = self._request.choice
        if not choice or makes_choice(choice, reply):
            return False
        roles = [message["role"] for message in self._request.view.messages]
        since_user = roles[roles.index("user") :] if "user" in roles else roles
        under_way = "tool" in roles or "assistant" in since_user
        return under_way or bool(reply.tool_calls) or reply.finish != "stop"


class Pipeline:
    """Runs the remedies once on one request."""

    def __init__(
        self, request: GuardRequest, calls: UpstreamCalls, worker: Worker, rng: Rng, scope: str
    ) -> None:
        """`scope` is the kind of traffic, which keeps state in shadow apart from the real state."""
        self._request, self._calls, self._worker, self._scope = request, calls, worker, scope
        self._agent = UpstreamAgent(request, calls)
        self._states = {
            name: memory.RemedyState(worker.store, f"{scope}/{key}", worker.local_state(name))
            for name, key in worker.state_keys.items()
        }
        self._context = guard_context("", rng, dict(self._states), calls)
        self._rejections: list[tuple[str, Decision]] = []
        self._changed_request: set[str] = set()

    @property
    def rejected_reply(self) -> ModelOutput | None:
        """The first reply that a remedy edited, blocked or retried. Failing open must never send it."""
        return self._rejections[0][1].reply if self._rejections else None

    async def run(self) -> GuardDecision:
        """Run the remedies. Whatever goes wrong is raised as RemedyFailed or Unguardable."""
        earlier = len(self._calls.calls)
        try:
            result = await self._run()
        except (RemedyFailed, Unguardable):
            raise
        except STORE_ERRORS as error:
            self._worker.write_failed(error)
            remedy = remedy_that_raised(error) or _first_to_drop(self._request.layers)
            raise RemedyFailed(f"{remedy}: the database failed") from error
        except Exception as error:
            # Only our own messages are known to quote no text of the user's.
            keeps_text = self._worker.setup.settings.keep_text
            quotable = isinstance(error, KnowdoError) and (keeps_text or raised_by_knowdo(error))
            why = one_line(error, 200) if quotable else type(error).__name__
            remedy = remedy_that_raised(error) or self._request.layers[0].remedy.name
            raise RemedyFailed(f"{remedy}: {why}") from error
        kept = [remedy for remedy, rejected in self._rejections if rejected.key == result.decision.key]
        if kept and not result.edit and any(c.reply.finish == "error" for c in self._agent.by_key.values()):
            return replace(result, failure=f"{kept[-1]}: its retry failed, so it kept the earlier reply")
        refused = [call for call in self._calls.calls[earlier:] if call.rejected and not call.unchanged]
        # A remedy whose retry was refused may still have edited or blocked the first reply, and that stands.
        if refused and not (self._rejections and result.edit):
            raise RemedyFailed(f"{self.responsible_for_request()}: {REJECTED}", refused[0])
        return result

    def responsible_for(self, decision: Decision) -> str:
        """The remedy to name if a decision cannot be carried out."""
        return decision.chooser or _first_to_drop(self._request.layers)

    def responsible_for_request(self) -> str:
        """The remedy to name if a changed request is refused, or cannot be sent."""
        layers = self._request.layers
        return _first_to_drop([one for one in layers if one.remedy.name in self._changed_request] or layers)

    async def _run(self) -> GuardDecision:
        request, choice = self._request, self._request.choice
        situation = request.situation
        try:
            situation = replace(situation, choice=self._with_history(choice)) if choice else situation
        except STORE_ERRORS:
            if not all(layer.remedy.always_runs for layer in request.layers):  # those may be blocking calls
                raise
        decision = await self._act(request.layers, situation, self._context)
        if self._agent.deferred:
            return GuardDecision(decision, deferred=self._agent.deferred)
        self._agent.may_defer = False
        if not choice:
            return self._result(decision, decision.text)
        if decision.key is None:
            return await self._force_choice(choice, decision)
        return await self._write_choice(choice, decision)

    async def _act(self, layers: tuple[Layer, ...], situation: Situation, context: Context) -> Decision:
        keeps_text = self._worker.setup.settings.keep_text
        stack = Stack(self._agent, layers, keeps_text, self._note_rejection, self._changed_request.add)
        decision = await stack.act(situation, context)
        changed = decision.reply.tool_calls and decision.tool_calls != decision.reply.tool_calls
        if changed and not self._was_rejected(decision):  # a remedy went around the methods of `Turn`
            self._note_rejection(self.responsible_for(decision), decision)
        return decision if layers else replace(decision, proposed=decision.action)

    def _note_rejection(self, remedy: str, decision: Decision) -> None:
        if decision.reply.finish != "error":
            self._rejections.append((remedy, decision))

    def _was_rejected(self, decision: Decision) -> bool:
        return any(rejected.key == decision.key for _, rejected in self._rejections)

    def _result(
        self, decision: Decision, text: str, calls: tuple[ToolCall, ...] | None = None
    ) -> GuardDecision:
        """The decision's reply with this text, and with these calls if not the decision's own."""
        call = self._agent.by_key[decision.key]
        if calls is None:  # calls that were read from the text stay in the text
            calls = decision.tool_calls if call.reply.tool_calls else ()
        return GuardDecision(decision, None, call, ReplyEdit.between(call.reply, text, calls), calls)

    # The rest is for a request that asks for the governed choice.

    def _with_history(self, requested: RequestedChoice) -> Choice:
        store, setup = self._worker.store, self._worker.setup
        context = self._worker.decision_log.context_name(self._request.context)
        choice = memory.with_history(self._worker.rewards(), requested.choice, context, bool(setup.contexts))
        if not choice.untried:
            return choice
        name = f"{self._scope}/{requested.name}"
        try:
            store.hold()  # so that two workers do not both force an option
            awaited = memory.awaited_options(store.db, choice, name, setup.settings.patience)
        except STORE_ERRORS:
            if setup.refuses:
                raise
            awaited = choice.untried  # another worker may have forced any of them
        return replace(choice, awaiting_reward=awaited)

    async def _force_choice(self, choice: RequestedChoice, forced: Decision) -> GuardDecision:
        """A remedy chose without asking the agent, so ask it now for the rest of the reply."""
        assert forced.action
        store, name, played = self._worker.store, f"{self._scope}/{choice.name}", False
        store.hold()
        memory.mark_played(store.db, name, forced.action)  # now, or other requests would force it too
        try:
            own = await self._ask_again(forced, self._request.situation, "forced", skip=forced.chooser)
            chooser = own.chooser if own.action == forced.action else forced.chooser
            decision = replace(own, action=forced.action, chances=forced.chances, chooser=chooser)
            result = await self._write_choice(choice, decision)
            played = result.decision.action is not None
            return result
        finally:
            if not played:
                with suppress(*STORE_ERRORS):
                    store.hold()
                    memory.mark_played(store.db, name, forced.action, played=False)

    async def _write_choice(self, choice: RequestedChoice, decision: Decision) -> GuardDecision:
        """Put the decision's action into the reply."""
        action, reply = decision.action, self._edited_reply(decision)
        if decision.no_choice or not makes_choice(choice, reply):
            return self._without_choice(decision)
        if action is None:
            return self._result(decision, reply.text)
        if choice.choice.in_text:
            if (text := text_choosing(decision.text or reply.text, choice.choice, action)) is None:
                raise RemedyFailed(f"{self.responsible_for(decision)}: {UNWRITTEN}")
            return self._result(decision, text)
        if parse_action(reply, choice.choice) == action:
            return self._result(decision, decision.text)
        calls, at = list(reply.tool_calls), choice_call_position(choice, reply)
        assert at is not None
        if written := call_choosing(choice, calls[at], action):
            calls[at] = ToolCall(calls[at].id, *written)
            return self._result(decision, decision.text, tuple(calls))
        return await self._ask_for_arguments(choice, decision)

    async def _ask_for_arguments(self, choice: RequestedChoice, decision: Decision) -> GuardDecision:
        """A remedy chose a tool that needs arguments of its own, so ask the agent to call that tool."""
        only = tuple(tool for tool in self._request.view.tools if tool["function"]["name"] == decision.action)
        situation = replace(self._request.situation, tools=only).with_config(must_call=True)
        second = replace(await self._ask_again(decision, situation, "arguments"), proposed=decision.proposed)
        reply = self._edited_reply(second)
        if makes_choice(choice, reply) and parse_action(reply, choice.choice) == decision.action:
            chosen = replace(
                second, action=decision.action, chances=decision.chances, chooser=decision.chooser
            )
            return self._result(chosen, reply.text)
        if second.no_choice and second.chooser:
            return self._without_choice(second)
        why = "the agent wrote no arguments for the tool that was chosen"
        raise RemedyFailed(f"{self.responsible_for(decision)}: {why}")

    async def _ask_again(
        self, first: Decision, situation: Situation, name: str, skip: str | None = None
    ) -> Decision:
        """Get a reply on the guard's own account. Remedies that fit any turn must see this one too."""
        layers = tuple(one for one in self._request.layers if one.remedy.fits_any and one.remedy.name != skip)
        decision = await self._act(layers, situation, self._context.fork(name))
        again = {act.remedy for act in decision.acts}
        return replace(
            decision, acts=(*(act for act in first.acts if act.remedy not in again), *decision.acts)
        )

    def _edited_reply(self, decision: Decision) -> ModelOutput:
        """The reply with the edits that remedies made, but without their action yet."""
        reply = decision.reply
        if not self._was_rejected(decision):
            return reply
        return replace(reply, text=decision.text, tool_calls=decision.tool_calls if reply.tool_calls else ())

    def _without_choice(self, decision: Decision) -> GuardDecision:
        """The client gets no choice, so nothing that was decided about one counts or uses up a budget."""
        rejecting = [remedy for remedy, _ in self._rejections]
        standing = {
            *rejecting,
            *(layer.remedy.name for layer in self._request.layers if layer.remedy.fits_any),
        }
        for name, state in self._states.items():
            if name not in standing:
                state.undo()
        void = replace(
            decision,
            action=None,
            chances=None,
            proposed=decision.proposed if rejecting else None,
            chooser=rejecting[-1] if rejecting else None,
            acts=tuple(
                act if act.remedy in standing else replace(act, did=NO_CHOICE) for act in decision.acts
            ),
        )
        return self._result(void, self._edited_reply(decision).text)


def _first_to_drop(layers: Sequence[Layer]) -> str:
    """The name of the innermost remedy. One that may be blocking calls is named only if there is no other."""
    return ([layer for layer in layers if not layer.remedy.always_runs] or layers)[-1].remedy.name


def guard_context(
    name: str, rng: Rng, state: dict[str, Any], calls: UpstreamCalls, owner: str = ""
) -> Context:
    """A context whose `call` is a remedy's own. A guard replays nothing, so all forks share one stream."""
    draws = itertools.count()

    async def call(request: Request) -> ModelCall:
        finished = await calls.ask_own(owner, request.with_config(seed=int(rng.integers(2**62))))
        return ModelCall(f"{name}/{next(draws)}", finished.reply)

    def fork(part: str) -> Context:
        remedy = (
            part.removeprefix(OWN_MODEL_PREFIX).rpartition(".")[0]
            if part.startswith(OWN_MODEL_PREFIX)
            else owner
        )
        return guard_context(f"{name}/{part}", rng, state, calls, remedy)

    return Context(name, rng, state, call, fork)
