"""Rules: check each reply against a rules file, and retry it, block it or have the user confirm it.

The situation's `metadata` may give `now`, the time of the decision, and `context`, the application's facts.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from pydantic import Field

from knowdo.core.agent import Decision
from knowdo.core.conversation import Conversation, Message, ToolCall, assistant_message
from knowdo.core.errors import InputError
from knowdo.core.types import Json
from knowdo.data.files import Data
from knowdo.remedies.base import QUESTIONS, Done, GuardBehaviour, ModelCallSettings, Remedy, RemedyFiles, Turn
from knowdo.rules.confirmation import Confirmations
from knowdo.rules.enforcement import action_for, blocked_text, enforced, feedback, is_confirmable
from knowdo.rules.file import read_rules
from knowdo.rules.judge import needs_judge, settle
from knowdo.rules.rule import RuleCheck
from knowdo.rules.rule_set import RuleSet

PASSED, LOGGED, RETRIED, BLOCKED = "passed", "logged", "retried", "blocked"
ASKED, CONFIRMED, NO_REPLY = "asked to confirm", "passed as confirmed", "got no reply"
"""What the remedy `did`. RETRIED means that a later reply passed, and BLOCKED may come after retries."""


class RuleSettings(ModelCallSettings):
    """Settings of `rules`."""

    rules: Path | None = None
    """The rules file. Unset, the one given with --rules."""
    retries: int = Field(2, ge=0, le=10)
    """How often the agent is told what to mend before its call is blocked."""
    confirm: bool = False
    """Treat each rule that says retry as if it said confirm, so that the user may override it."""


@dataclass(frozen=True)
class StoredHistory:
    """What the rules see in place of the situation's messages, if a provider holds some of them.

    It is given in the situation's `metadata`, under `history`.
    """

    messages: Sequence[Message]
    is_partial: bool = False
    """The start of the conversation is missing."""
    asked: str = ""
    """The reference of a request for confirmation with which the missing part ends."""


def read(settings: RuleSettings) -> Data[RuleSet] | None:
    """Compile the rules file, if the settings name one."""
    rules = read_rules(settings.rules).rules if settings.rules else None
    return Data(rules, rules.digest) if rules else None


async def act(settings: RuleSettings, turn: Turn) -> Done:
    """Ask the agent until its reply breaks no rule, or else stop the calls that break one."""
    if turn.data is None:
        raise InputError("The remedy rules needs a rules file. Give --rules FILE.")
    decision = await turn.agent(turn.situation)
    if decision.reply.finish == "error":
        return Done(NO_REPLY, decision)
    review, retries = _Review(turn, settings.confirm), 0
    checks = await review.check(decision)
    while action_for(stopping := review.unconfirmed(checks, decision), retries < settings.retries) == "retry":
        second = await turn.retry(decision, feedback(stopping, decision.tool_calls))
        retries += 1
        if second.reply.finish == "error" or not (second.text.strip() or second.tool_calls):
            done = await review.conclude(decision, checks, retries)
            return replace(done, decision=replace(done.decision, covers=second.outcome), failed=True)
        decision, checks = second, await review.check(second)
    return await review.conclude(decision, checks, retries)


class _Review:
    """Checks the replies of one turn. A reply that was sent back is no part of the conversation."""

    def __init__(self, turn: Turn, asks_user: bool) -> None:
        given = turn.situation.metadata
        history, now, context = given.get("history"), given.get("now"), given.get("context")
        self._turn, self._asks_user = turn, asks_user
        self._rules: RuleSet = turn.data
        self._history = (
            history if isinstance(history, StoredHistory) else StoredHistory(turn.situation.messages)
        )
        self._now = now if isinstance(now, datetime) else None
        self._context = context if isinstance(context, Mapping) else None
        self._confirmations = Confirmations(turn.state, self._history.messages, self._history.asked)
        self._recorded: list[Json] = []
        self._seen: set[object] = set()

    async def check(self, decision: Decision) -> list[RuleCheck]:
        """Check a reply and record the verdicts. A call that the agent only repeats is recorded once."""
        self._confirmations.void_copies(decision.text)
        checks, earlier = await self._checks(decision.text, decision.tool_calls), set(self._seen)
        for check in checks:
            call = None if check.call is None else decision.tool_calls[check.call]
            key = check.rule.id, check.verdict, (call.name, call.arguments) if call else decision.text
            if key not in earlier:
                self._seen.add(key)
                self._recorded.append(self._record(check, call))
        return checks

    def unconfirmed(self, checks: Sequence[RuleCheck], decision: Decision) -> list[RuleCheck]:
        """The checks that stop something, without those that the user has overridden."""
        stopping, confirmed = enforced(checks), self._confirmed(checks, decision)
        return [check for check in stopping if not (is_confirmable(check) and check.call in confirmed)]

    async def conclude(self, decision: Decision, checks: Sequence[RuleCheck], retries: int) -> Done:
        """Pass the reply, ask the user about it, or take out the calls that are stopped."""
        turn, stopping = self._turn, self.unconfirmed(checks, decision)
        action = action_for(stopping, can_retry=False)
        if action == "confirm":
            own, random = self._rules.user_messages, turn.rng.bytes(16)
            question = self._confirmations.ask(stopping, decision.tool_calls, own, random)
            did, decision = ASKED, turn.block(decision, question)
        elif action == "block":
            did, decision = BLOCKED, await self._block(decision, stopping)
        elif self._use_confirmations(checks, decision):
            did = CONFIRMED
        else:
            did = RETRIED if retries else LOGGED if any(check.stops for check in checks) else PASSED
        failed = any(check.get("failed") for check in self._recorded)
        return Done(did, decision, {"checks": self._recorded, "retries": retries}, failed)

    async def _block(self, decision: Decision, stopping: list[RuleCheck]) -> Decision:
        """The other calls go ahead, if they still pass without those that came before them."""
        kept, reasons, own = decision, list(stopping), self._rules.user_messages
        while stopping:
            stopped = {check.call for check in stopping}
            calls = tuple(call for at, call in enumerate(kept.tool_calls) if at not in stopped)
            if None in stopped or not calls:
                return self._turn.block(decision, blocked_text(reasons, own))
            kept = replace(kept, tool_calls=calls)
            checks = await self._checks(decision.text, calls)
            reasons += (stopping := self.unconfirmed(checks, kept))
        self._use_confirmations(checks, kept)
        dropped = self._turn.drop_calls(
            decision, (c for c in decision.tool_calls if not _among(c, kept.tool_calls))
        )
        return self._turn.edit_text(dropped, blocked_text(reasons, own, is_partial=True))

    async def _checks(self, text: str, calls: Sequence[ToolCall]) -> list[RuleCheck]:
        messages, reply = self._history.messages, assistant_message(text, calls)
        checks = await self._rules.check_reply(
            messages, reply, now=self._now, context=self._context, is_partial=self._history.is_partial
        )
        checks = [_as_confirmable(check) for check in checks] if self._asks_user else checks
        if not any(map(needs_judge, checks)):
            return checks
        conversation = Conversation((*messages, reply), self._turn.situation.tools)
        return await settle(checks, conversation, lambda _, question: self._turn.ask(question))

    def _confirmed(self, checks: Sequence[RuleCheck], decision: Decision) -> set[int]:
        asking = {check.call for check in enforced(checks) if is_confirmable(check)}
        calls = {at: call for at, call in enumerate(decision.tool_calls) if at in asking}
        return self._confirmations.confirmed(calls) if calls else set()

    def _use_confirmations(self, checks: Sequence[RuleCheck], decision: Decision) -> bool:
        if confirmed := self._confirmed(checks, decision):
            self._confirmations.use(decision.tool_calls[at] for at in confirmed)
        return bool(confirmed)

    def _record(self, check: RuleCheck, call: ToolCall | None) -> Json:
        missing = check.missing
        optional = {
            "version": self._rules.versions[check.rule.id],
            "tool": call and call.name,
            "missing": missing and missing.kind,
            # A name that the rule does not spell out comes from the conversation.
            "name": missing and _spells_out(check.rule.source, missing.name) and missing.name,
            "failed": check.failed,
            "evidence": self._turn.keeps_text and check.stops and check.evidence,
        }
        return {"rule": check.rule.id, "verdict": check.verdict} | {k: v for k, v in optional.items() if v}


def _spells_out(source: str, name: str) -> bool:
    return bool(re.search(rf"""[.'"]{re.escape(name)}(?!\w)""", source))


def _as_confirmable(check: RuleCheck) -> RuleCheck:
    if check.rule.on_violation != "retry" or check.call is None:
        return check
    return replace(check, rule=replace(check.rule, on_violation="confirm"))


def _among(call: ToolCall, calls: Sequence[ToolCall]) -> bool:
    """By identity, since a reply may make the same call twice under one id."""
    return any(call is other for other in calls)


REMEDY = Remedy(
    "rules",
    "Checks each call against a rules file, and has it mended, blocks it or asks the user.",
    RuleSettings,
    act,
    fits=("tools", *QUESTIONS),
    files=RemedyFiles(read),
    guard=GuardBehaviour(edits_calls=True, needs_whole_conversation=False),
)
