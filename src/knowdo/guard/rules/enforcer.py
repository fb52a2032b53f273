"""Runs the remedy `rules` on the answer that the other remedies leave, as the client would read it."""

import json
import logging
from dataclasses import replace
from datetime import UTC, datetime

from knowdo.core.agent import Context, Decision, ModelCall, RemedyAction, Situation
from knowdo.core.model import ModelOutput
from knowdo.core.seeds import Rng
from knowdo.core.types import Json
from knowdo.guard.allowance import read_body
from knowdo.guard.calls import UpstreamCalls
from knowdo.guard.exchange import GuardError, HttpRequest, edit_response, read_reply
from knowdo.guard.pipeline import guard_context
from knowdo.guard.recorder import Recorder
from knowdo.guard.remedy_runner import Answer, RemedyRunner
from knowdo.guard.rules import coverage
from knowdo.guard.rules.chains import Chain, state_failed
from knowdo.guard.state.memory import RemedyState
from knowdo.guard.state.store import STORE_ERRORS
from knowdo.guard.worker import Worker
from knowdo.models.agents import UNFINISHED, parse_tool_calls
from knowdo.models.http import MAX_REPLY_BYTES
from knowdo.providers.dialects.base import (
    INPUT_TOOLS,
    PROVIDER_TOOLS,
    STORED,
    UNREAD_TOOLS,
    ReplyEdit,
    comparable,
    tool_names,
)
from knowdo.remedies.rule_check import ASKED, REMEDY
from knowdo.remedies.stack import Layer, Stack
from knowdo.rules.confirmation import reference_in
from knowdo.rules.enforcement import governs_text
from knowdo.rules.rule import Missing
from knowdo.rules.rule_set import RuleSet

FACTS_HEADER = "x-knowdo-facts"
MAX_FACTS_CHARS = 32_000
_REPEATABLE = ("", STORED, PROVIDER_TOOLS, UNREAD_TOOLS, INPUT_TOOLS)
"""The values of `RequestView.unsafe_reason` with which a reply can still be sent back to the model."""
_AWAITS_USER = "The user was asked to confirm it. If they agree, make it again with the same arguments."
_LOST = (
    "A request continues a stored conversation whose start the guard does not know, so rules that need it "
    "are unknown. Send every turn through the guard, and give all its workers one state."
)
_REMEDY_FOR = {
    "context": f"Send it as JSON in the {FACTS_HEADER} header.",
    "history": "Send the whole conversation, or every stored turn through the guard.",
}
"""What the operator can do about a missing fact that the model cannot supply."""
_UNCHECKED = (
    "The upstream's reply was broken or redirected, so the guard could not check it against its rules."
)


class Enforcer:
    """Checks the answers to one request. It is also the agent that the remedy asks for them."""

    def __init__(
        self,
        chain: Chain,
        worker: Worker,
        calls: UpstreamCalls,
        recorder: Recorder,
        runner: RemedyRunner,
        rng: Rng,
    ) -> None:
        setup = worker.setup
        assert setup.enforcement and setup.rules
        self._layer: Layer = setup.enforcement
        self._rules: RuleSet = setup.rules
        self._chain, self._request, self._worker = chain, chain.request, worker
        self._calls, self._recorder, self._runner, self._rng = calls, recorder, runner, rng
        self.enforces = setup.enforces
        """Otherwise the rules only watch: all of them say `log`, or the guard is in shadow."""
        self.holds_text = any(map(governs_text, self._rules.rules))
        self.has_judge = any(rule.judge for rule in self._rules.rules)
        self._facts: Json = {}
        self._attempts: list[tuple[Answer, ModelOutput]] = []
        self._first: tuple[Answer, ModelOutput]
        self._action: RemedyAction | None = None
        self._asked = ""

    @property
    def watched_names(self) -> frozenset[str]:
        """The tools whose calls some rule governs."""
        offered = tool_names(self._request.view.tools) if self._rules.governs_every_reply else ()
        return self._rules.governed.union(offered)

    def admit(self) -> None:
        """Refuse a request that the rules cannot check, before the model is asked."""
        try:
            self._facts = _read_facts(self._request.http)
            if self.enforces and (why := coverage.why_uncheckable(self._request, self._rules)):
                self._recorder.row.skipped = why
                raise coverage.refusal(why)
        except GuardError as error:
            if self.enforces:
                self._worker.count("refusals", error.code)
                raise
            self._worker.warn(str(error))
        if self._chain.is_lost:
            self._worker.log_once(_LOST, logging.WARNING)
        self._chain.begin()

    async def review(self, answer: Answer, unsent: bytes | None = None) -> Answer:
        """The same answer if the rules pass it, and otherwise the one that takes its place.

        `unsent` is the part of it that the client has not had yet, if that is not all of it.
        """
        if (reply := self._read(answer, unsent)).finish == "error":
            return answer
        state = RemedyState(self._worker.store, "guarded/rules")
        can_retry = self._request.view.unsafe_reason in _REPEATABLE
        proposed = self._recorder.row.proposed
        try:
            decision = await self._decide(answer, reply, state, can_retry)
            state.commit()  # a confirmation is used up before its call goes out
        except STORE_ERRORS as error:
            self._worker.write_failed(error)
            self._recorder.note_failure(f"{REMEDY.name}: the database failed")
            raise state_failed() from None
        except Exception as error:
            cause = f"The rules could not be checked ({type(error).__name__})"
            self._worker.warn(f"{cause}.")
            self._recorder.note_failure(f"{REMEDY.name}: {type(error).__name__}")
            raise GuardError(503, "remedy_failed", f"{cause}, so the agent's reply was stopped.") from None
        final, chosen = self._attempts[int(decision.key or 0)]
        # Calls that were read from the text stay in the text.
        if edit := ReplyEdit.between(chosen, decision.text, decision.tool_calls if chosen.tool_calls else ()):
            final = self._edited(final, edit, decision)
        self._action = decision.acts[0]
        self._asked = reference_in(decision.text) if self._action.did == ASKED else ""
        if final is not answer:
            self._recorder.note_enforced(chosen, self._reply_of(final), edit.text, proposed)
        self._recorder.note_rules(self._action, reply, decision, is_changed=final is not answer)
        return final

    async def watch(self, answer: Answer) -> None:
        """Record the verdicts on an answer that goes out whatever they are."""
        if (reply := self._reply_of(answer)).finish == "error":
            return
        try:
            decision = await self._decide(answer, reply, {}, can_retry=False)
        except Exception as error:
            self._recorder.row.failure = f"{REMEDY.name}: {type(error).__name__}"
            return
        self._recorder.note_rules(decision.acts[0], reply, decision, is_changed=bool(decision.chooser))

    def remember(self, delivered: Answer) -> None:
        """Note what the client got, for its later requests that refer to it."""
        assert delivered.call
        if self._chain.is_stored:
            note = _AWAITS_USER if self._asked else self._broken_rules()
            is_retry = len(self._attempts) > 1
            self._chain.end(delivered.call, self._reply_of(delivered), note, self._asked, is_retry)

    async def act(self, situation: Situation, context: Context) -> Decision:
        """Give the remedy the first answer, and a new one each time that it asks again."""
        self._attempts.append(await self._ask_again(situation) if self._attempts else self._first)
        reply = self._attempts[-1][1]
        call = ModelCall(str(len(self._attempts) - 1), reply)
        outcome, calls = UNFINISHED.get(reply.finish, "ok"), parse_tool_calls(reply, situation) or ()
        return Decision(context.id, outcome, None, (call,), tool_calls=calls)

    def observe(self, decision_id: str, reward: float) -> None:
        """Do nothing, since the rules learn nothing from rewards."""

    async def _decide(self, answer: Answer, reply: ModelOutput, state: object, can_retry: bool) -> Decision:
        layer, view, self._first = self._layer, self._request.view, (answer, reply)
        if not can_retry:
            layer = replace(layer, settings=layer.settings.model_copy(update={"retries": 0}))
        now = datetime.fromtimestamp(self._recorder.row.time, UTC)
        metadata = {"now": now, "context": self._facts, "history": self._chain.history}
        context = guard_context("", self._rng, {REMEDY.name: state}, self._calls)
        stack = Stack(self, (layer,), self._worker.setup.settings.keep_text)
        decision = await stack.act(Situation(view.messages, view.tools, metadata=metadata), context)
        checks = decision.acts[0].facts["checks"]
        for check in (check for check in checks if check.get("missing") in _REMEDY_FOR):
            missing = Missing(check["missing"], check.get("name", ""))
            hint = f"Rule {check['rule']} is unknown without {missing.about}. {_REMEDY_FOR[missing.kind]}"
            self._worker.log_once(hint, logging.WARNING)
        if failed := {check["rule"] for check in checks if check.get("failed")}:
            self._worker.warn(
                f"A rule crashed, took too long or got no judgment: {', '.join(sorted(failed))}."
            )
        return decision

    async def _ask_again(self, situation: Situation) -> tuple[Answer, ModelOutput]:
        """A governed choice was drawn for the first answer, so remedies for choices do not act again."""
        request = self._request
        layers = tuple(one for one in request.layers if one.remedy.always_runs or not request.choice)
        again = replace(
            request, situation=replace(request.situation, messages=situation.messages), layers=layers
        )
        try:
            answer = await self._runner.answer(again)
            if not answer.call:
                whole = await read_body(answer.response, MAX_REPLY_BYTES, strict=True)
                answer = await self._runner.finish(whole, answer.unchanged)
            return answer, self._read(answer)
        except GuardError:
            return self._first[0], ModelOutput(finish="error")

    def _reply_of(self, answer: Answer) -> ModelOutput:
        assert answer.call
        is_unedited = answer.response is answer.call.response
        return answer.call.reply if is_unedited else read_reply(self._request.dialect, answer.response)[0]

    def _read(self, answer: Answer, unsent: bytes | None = None) -> ModelOutput:
        """The reply in an answer. Raises GuardError if a client could find more in it than that."""
        response, reply, dialect = answer.response, self._reply_of(answer), self._request.dialect
        data = response.body
        assert isinstance(data, bytes)
        if response.status >= 300:
            is_safe = response.status >= 400  # a client would follow a redirect past the guard
        elif reply.finish == "error":
            is_safe = coverage.is_only_an_error(
                dialect, data if unsent is None else unsent, reply, self.holds_text
            )
        else:
            is_safe = not coverage.hides_calls(dialect, data, reply, self.watched_names.__contains__)
        if not is_safe:
            raise GuardError(502, "upstream_broke", _UNCHECKED)
        return reply

    def _edited(self, answer: Answer, edit: ReplyEdit, decision: Decision) -> Answer:
        try:
            edited = replace(answer, response=edit_response(self._request.dialect, answer.response, edit, {}))
            written = self._read(edited)  # servers vary, so check what the client will read
        except (ValueError, LookupError, TypeError, RecursionError, StopIteration, GuardError):
            raise coverage.unwritten_error() from None
        calls = decision.tool_calls if decision.reply.tool_calls else ()
        if written.finish == "error" or comparable(written.tool_calls) != comparable(calls):
            raise coverage.unwritten_error()
        return edited

    def _broken_rules(self) -> str:
        checks = self._action.facts["checks"] if self._action else ()
        stopping = {check["rule"] for check in checks if check["verdict"] in ("violation", "unknown")}
        return " ".join(
            rule.text for rule in self._rules.rules if rule.id in stopping and rule.on_violation != "log"
        )


def _read_facts(http: HttpRequest) -> Json:
    """What the application passes for the rules' `context`."""
    if not (written := http.header(FACTS_HEADER)):
        return {}
    try:
        facts = (
            json.loads(written.encode("latin-1"), parse_constant=int)
            if len(written) <= MAX_FACTS_CHARS
            else None
        )
    except (ValueError, RecursionError):
        facts = None
    if not isinstance(facts, dict):
        limit = f"of at most {MAX_FACTS_CHARS:,} characters"
        raise GuardError(400, "invalid_header", f"{FACTS_HEADER} must be a JSON object {limit}.")
    return facts
