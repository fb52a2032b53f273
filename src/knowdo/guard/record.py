"""Filling in one request's row of the trail, and writing it."""

import sqlite3
from collections.abc import Callable, Iterator

from knowdo.core.agent import Act, Decision
from knowdo.core.calls import Json, Reply
from knowdo.guard.case import Case
from knowdo.guard.choices import attempted, strayed
from knowdo.guard.coverage import SET_ASIDE
from knowdo.guard.exchange import CREDENTIALS
from knowdo.guard.parts import Parts
from knowdo.guard.privacy import episode_name, is_wordless
from knowdo.guard.ruling import Ruling
from knowdo.guard.state.entry import Entry, Traffic
from knowdo.models.agents import UNFINISHED, action_in
from knowdo.models.secrets import hiding
from knowdo.remedies.conversation import last_words, request_of

_NOT_OFFERED = "(not offered)"


class Record:
    def __init__(self, case: Case, traffic: Traffic, parts: Parts) -> None:
        self._case, self._parts, self._keeps_text = case, parts, parts.setup.settings.keep_text
        self.redact, self._first = _redactor(case, parts), True
        episode = case.episode if self._keeps_text else episode_name(case.episode, parts.salt)
        self.entry = entry = Entry(case.dialect.name, case.model, traffic, "other", episode or None)
        entry.stack, entry.holdout = (
            parts.setup.stack,
            0 if traffic == "shadow" else parts.setup.settings.holdout,
        )
        entry.skipped = case.skipped
        entry.after_call = bool(case.view.messages) and case.view.messages[-1]["role"] == "tool"
        if case.posed:
            entry.kind, entry.choice, entry.options = "choice", case.posed.name, case.posed.choice.options
            entry.context = parts.context(case.context) or None
        elif case.view.tools:
            entry.kind, entry.tools = "tools", case.view.tools
        elif case.view.messages:
            entry.kind = "question"
        if self._keeps_text:
            gated = entry.kind == "tools" and not entry.after_call  # a correction is of all that a gate read
            entry.asked = (request_of if gated else last_words)(case.situation) or None

    def decided(self, decision: Decision) -> None:
        entry = self.entry
        entry.chooser = decision.chooser
        entry.acts = tuple(
            {**self._facts(act), "remedy": act.remedy, "did": act.did} for act in decision.acts
        )
        for act in reversed(entry.acts):
            if "class" in act and "confidence" in act:
                entry.task_class, entry.confidence = act["class"], act["confidence"]
            elif isinstance(flawed := act.get("flawed"), int | float):
                entry.task_class, entry.confidence = (
                    "flawed" if flawed > 0.5 else "sound",
                    max(flawed, 1 - flawed),
                )
            if act.get("failed"):
                entry.failure = f"{act['remedy']}: a call of its own failed or could not be read"

    def _facts(self, act: Act) -> Json:
        """The tools that were used have a column of their own, which is known only once the reply is."""
        (remedy,) = (layer.remedy for layer in self._case.layers if layer.remedy.name == act.remedy)
        return {
            name: fact
            for name, fact in act.facts.items()
            if name != "used"
            and (self._keeps_text or name in remedy.plain_facts or is_wordless(fact, self.entry.options))
        }

    def set_aside(self, failure: str) -> None:
        """Whatever the remedies decided has not taken effect."""
        entry = self.entry
        entry.failure, entry.chooser = failure, None
        entry.acts = tuple({**act, "did": SET_ASIDE} for act in entry.acts)

    def replied(self, reply: Reply) -> None:
        """As the agent wrote it."""
        entry, posed = self.entry, self._case.posed
        entry.outcome = UNFINISHED.get(reply.finish, "ok")
        entry.reply = (reply.text or None) if self._keeps_text else None
        entry.tools_called = tuple(self._tool_name(call.name) for call in reply.tool_calls)
        if posed and attempted(posed, reply):
            entry.proposed = entry.sent = action_in(reply, posed.choice)
            entry.outcome = "ok" if entry.sent else "invalid"
        elif posed and self._case.layers and strayed(posed, reply):
            entry.skipped = "the agent took an option outside choice.actions"

    def _tool_name(self, name: str) -> str:
        """A name that the model made up is its own text."""
        offered = any(tool["function"]["name"] == name for tool in self._case.view.tools)
        return name if offered or self._keeps_text else _NOT_OFFERED

    def applied(self, ruling: Ruling) -> None:
        assert ruling.made
        self.replied(ruling.made.reply)
        entry, decision, change = self.entry, ruling.decision, ruling.change
        entry.proposed, entry.sent, entry.propensity = decision.proposed, decision.action, decision.propensity
        entry.changed, entry.said = bool(change) or not ruling.made.plain, change.text if change else None
        if change and change.call:
            at, name, _ = change.call
            entry.tools_called = (*entry.tools_called[:at], name, *entry.tools_called[at + 1 :])

    def withheld(self, status: int) -> None:
        """The client got the guard's own error, and so no choice that a reward could be for."""
        entry = self.entry
        entry.status, entry.outcome, entry.sent, entry.chooser, entry.propensity = (
            status,
            "error",
            None,
            None,
            None,
        )

    def write(self, last: bool) -> bool:
        if self.entry.skipped:
            self._parts.mention(f"Remedies could not act on a request: {self.entry.skipped}.")
        first, self._first = self._first, False
        try:
            self._parts.trail.write(self.entry, self.redact, last, first)
        except sqlite3.Error as error:
            self._parts.trail_failed(error)
            return False
        return True


def _redactor(case: Case, parts: Parts) -> Callable[[str], str]:
    """It may wait with a row that could not be written, so it does not hold on to the request."""
    hide = hiding(_keys(case))
    return lambda text: hide(parts.redact(text))


def _keys(case: Case) -> Iterator[str]:
    return (value.rpartition(" ")[2] for name, value in case.incoming.headers if name in CREDENTIALS)
