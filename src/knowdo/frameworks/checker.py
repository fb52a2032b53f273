"""Decides what happens to each call of a reply, as the proxy does, for the hooks of any framework.

A stopped call gets an error as its result, so later rules see it as not `ok`. Those results also show how
often the agent has tried, so nothing is kept between steps.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from os import PathLike, fspath
from typing import Any, Literal, NamedTuple

from knowdo.core.agent import Context, Decision, ModelCall, Situation
from knowdo.core.conversation import Conversation, Message, ToolCall, assistant_message, message_text
from knowdo.core.errors import InputError, KnowdoError, unknown_name
from knowdo.core.model import ModelOutput, Request
from knowdo.core.seeds import stream
from knowdo.rules.cel_source import variables
from knowdo.rules.enforcement import action_for, blocked_text, enforced, feedback, rule_texts
from knowdo.rules.file import read_rules
from knowdo.rules.judge import needs_judge, settle
from knowdo.rules.rule import Rule, RuleCheck, UserMessages
from knowdo.rules.rule_set import RuleSet

MAX_RETRIES = 10
_SENT_BACK = "Error: This call was not run.\n"
_BLOCKED = "Error: This call is blocked. Do not make it again. Tell the user: "
DECLINED = "Error: The user did not confirm this call, so it was not run."

_log = logging.getLogger("knowdo.rules")


class Blocked(KnowdoError):
    """A rule stopped a call, and the run could not end with a reply in words. The message is for the user."""


class Outcome(NamedTuple):
    """What happens to one call. It is plain text, so that a framework can store it."""

    action: Literal["allow", "confirm", "retry", "hold", "block"]
    """`hold` is for a call that breaks no rule, beside one that must be mended."""
    text: str = ""
    """For the user: why the call is stopped, or the rules that ask for confirmation."""
    result: str = ""
    """For the model, in place of the tool's result. Empty if the call may go on."""


ALLOWED = Outcome("allow")


def blocked(text: str) -> Outcome:
    """The outcome of a call that is blocked, with these words for the user."""
    return Outcome("block", text, _BLOCKED + text)


def final_text(outcomes: Sequence[Outcome]) -> str:
    """The reply that ends the run if every call is blocked. Otherwise it is empty."""
    return outcomes[0].text if outcomes and all(one.action == "block" for one in outcomes) else ""


def was_blocked(messages: Sequence[Message]) -> bool:
    """Whether these messages end with the result of a blocked call."""
    return bool(messages) and message_text(messages[-1]).startswith(_BLOCKED)


class Checker:
    """Compiled rules, with the settings of `knowdo.frameworks.Rules`."""

    def __init__(
        self,
        path: str | PathLike[str],
        context: Mapping[str, Any] | Callable[[Any], Mapping[str, Any]] | None,
        retries: int,
        judge: str | Callable[..., Any] | None,
        base_url: str | None,
        skip: Sequence[str],
    ) -> None:
        if not isinstance(retries, int) or not 0 <= retries <= MAX_RETRIES:
            raise InputError(f"retries must be a whole number from 0 to {MAX_RETRIES}.")
        if not (context is None or callable(context) or isinstance(context, Mapping)):
            raise InputError("context must be a mapping, or a function that returns one.")
        file, skip = read_rules(fspath(path)), [skip] if isinstance(skip, str) else skip
        ids = [rule.id for rule in file.rules.rules]
        if unknown := [name for name in skip if name not in ids]:
            raise unknown_name("rule", unknown[0], ids)
        kept = [rule for rule in file.rules.rules if rule.id not in skip]
        for rule in kept:
            if problem := _problem(rule, has_judge=judge is not None):
                raise InputError(
                    f"{file.place(rule)}: rule {rule.id!r} {problem}, or drop it with skip=[{rule.id!r}]."
                )
        self.rules = (
            RuleSet(kept, file.rules.now, user_messages=file.rules.user_messages) if skip else file.rules
        )
        self._context, self._retries = context, retries
        self._hinted: set[str] = set()
        self._judge = _Judge(judge, base_url) if judge is not None else None

    def __deepcopy__(self, memo: object) -> "Checker":
        return self

    def governs(self, tool: str) -> bool:
        """Whether some rule is about calls of this tool."""
        return self.rules.governs_every_reply or tool in self.rules.governed

    def confirms(self) -> bool:
        """Whether some rule may ask the user to confirm a call."""
        return any(rule.on_violation == "confirm" for rule in self.rules.rules)

    def review(
        self,
        messages: Sequence[Message],
        text: str,
        calls: Sequence[ToolCall],
        deps: Any,
        is_partial: bool = False,
    ) -> list[Outcome]:
        """The outcome of each call in the reply that follows these messages. It waits for the rules."""
        if not any(self.governs(call.name) for call in calls):
            return [ALLOWED] * len(calls)
        context = self._context(deps) if callable(self._context) else self._context

        def check(kept: Sequence[ToolCall]) -> list[RuleCheck]:
            whole, now = (*messages, assistant_message(text, kept)), datetime.now(UTC)
            checks = self.rules.check(whole, [len(messages)], now=now, context=context, is_partial=is_partial)
            is_judged = self._judge and any(map(needs_judge, checks))
            return self._judge.settle(checks, whole) if self._judge and is_judged else checks

        checks = check(calls)
        for one in (one for one in checks if one.stops and one.call is not None):
            _log.warning("Rule %s on a call of %s: %s", one.rule.id, calls[one.call or 0].name, one.verdict)
            if one.missing and one.missing.kind == "context":
                self._hint_once(f"Rule {one.rule.id} needs {one.missing.about}. Pass it with context=.")
        stopping = enforced(checks)
        action = action_for(stopping, _times_sent_back(messages) < self._retries)
        if action == "retry":
            result, own = _SENT_BACK + feedback(stopping, calls), {one.call for one in stopping}
            words = blocked_text(stopping, self.rules.user_messages)
            return [Outcome("retry" if at in own else "hold", words, result) for at in range(len(calls))]
        return _stop(calls, stopping, action == "confirm", check, self.rules.user_messages)

    async def areview(self, *arguments: Any) -> list[Outcome]:
        """`review`, without blocking the event loop."""
        return await asyncio.to_thread(self.review, *arguments)

    def _hint_once(self, hint: str) -> None:
        if hint not in self._hinted:
            self._hinted.add(hint)
            _log.warning("%s", hint)


def _problem(rule: Rule, has_judge: bool) -> str:
    read = variables(rule.when) | variables(rule.require)
    if not rule.tools and (rule.check or rule.judge or "reply" in read or not rule.is_about_calls):
        return "is about every reply, and these hooks see only calls. Give it tools, use knowdo serve"
    if rule.judge and not has_judge:
        return "needs a judge. Name one with judge="
    return ""


def _times_sent_back(messages: Sequence[Message]) -> int:
    """How many replies in a row, up to the last, had their calls sent back."""
    count, is_sent_back = 0, False
    for message in reversed(messages):
        if message["role"] == "tool":
            is_sent_back |= message_text(message).startswith((_SENT_BACK, _BLOCKED))
        elif message["role"] == "assistant" and not message.get("tool_calls"):
            continue  # the words of a reply may be a message of their own
        elif message["role"] == "assistant" and is_sent_back:
            count, is_sent_back = count + 1, False
        else:
            break
    return count


def _stop(
    calls: Sequence[ToolCall],
    stopping: list[RuleCheck],
    asks: bool,
    check: Callable[[Sequence[ToolCall]], list[RuleCheck]],
    own: UserMessages,
) -> list[Outcome]:
    """Block the stopped calls, or ask about them. The others go on if they still pass without those."""
    asked = {one.call: [other for other in stopping if other.call == one.call] for one in stopping if asks}
    kept, reasons = list(range(len(calls))), [] if asks else list(stopping)
    while stopping:
        kept = [at for place, at in enumerate(kept) if all(one.call != place for one in stopping)]
        stopping = enforced(check([calls[at] for at in kept])) if kept else []
        reasons += stopping
    stopped = blocked(blocked_text(reasons, own, is_partial=bool(kept or asked)))
    return [
        ALLOWED if at in kept else Outcome("confirm", rule_texts(asked[at])) if at in asked else stopped
        for at in range(len(calls))
    ]


class _Judge:
    """A judge model on an event loop of its own, since agents call from any thread and any loop."""

    def __init__(self, model: str | Callable[..., Any], base_url: str | None) -> None:
        from knowdo.models.registry import make_subject, model_name, settings_kind

        subject = make_subject(model, settings_kind(model_name(model)).model_validate({}), base_url)
        if subject.open is None:
            raise InputError(f"{model} reads no text, so it cannot be a judge. Name a language model.")
        self._agent, self._model, self._loop = subject.agent, subject.open(), asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="knowdo-judge", daemon=True).start()

    def settle(self, checks: Sequence[RuleCheck], messages: tuple[Message, ...]) -> list[RuleCheck]:
        """The checks with the judge's verdicts."""
        settling = settle(checks, Conversation(messages), self._ask)
        return asyncio.run_coroutine_threadsafe(settling, self._loop).result()

    async def _ask(self, name: str, situation: Situation) -> Decision:
        async def call(request: Request) -> ModelCall:
            try:
                return ModelCall(name, await self._model.generate(request))
            except KnowdoError as error:
                return ModelCall(name, ModelOutput(finish="error", detail=str(error)))

        context: Context = Context(name, stream(0, name), {}, call, lambda _: context)
        return await self._agent.act(situation, context)
