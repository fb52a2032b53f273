"""Filling in one request's row of the trail, and writing it."""

import sqlite3
from collections.abc import Iterator

from knowdo.core.agent import Decision
from knowdo.core.calls import Reply
from knowdo.guard.case import Case
from knowdo.guard.choices import attempted, strayed
from knowdo.guard.exchange import CREDENTIALS
from knowdo.guard.parts import Parts
from knowdo.guard.ruling import Ruling
from knowdo.guard.state.entry import Entry, Traffic
from knowdo.models.agents import UNFINISHED, action_in
from knowdo.models.secrets import hiding
from knowdo.remedies.prompts import request_of


class Record:
    def __init__(self, case: Case, traffic: Traffic, parts: Parts) -> None:
        self._case, self._parts, self._hide = case, parts, hiding(_keys(case))
        self.entry = entry = Entry(case.dialect.name, case.model, traffic, "other", case.episode or None)
        entry.stack, entry.holdout = (
            parts.setup.stack,
            0 if traffic == "shadow" else parts.setup.settings.holdout,
        )
        entry.asked, entry.skipped = request_of(case.situation) or None, case.skipped
        entry.after_call = bool(case.view.messages) and case.view.messages[-1]["role"] == "tool"
        if case.posed:
            entry.kind, entry.choice, entry.options = "choice", case.posed.name, case.posed.choice.options
            entry.context = case.context or None
        elif case.view.tools:
            entry.kind, entry.tools = "tools", case.view.tools
        elif case.view.messages:
            entry.kind = "question"

    def decided(self, decision: Decision) -> None:
        entry = self.entry
        entry.chooser = decision.chooser
        # The tools that were used have a column of their own, which is known only once the reply is.
        entry.acts = tuple(
            {"remedy": act.remedy, "did": act.did, **{k: v for k, v in act.facts.items() if k != "used"}}
            for act in decision.acts
        )
        for act in reversed(decision.acts):
            if "class" in act.facts:
                entry.task_class, entry.confidence = act.facts["class"], act.facts["confidence"]
            elif (flawed := act.facts.get("flawed")) is not None:
                entry.task_class, entry.confidence = (
                    "flawed" if flawed > 0.5 else "sound",
                    max(flawed, 1 - flawed),
                )
            if act.facts.get("failed"):
                entry.failure = f"{act.remedy}: a call of its own failed or could not be read"

    def set_aside(self, failure: str) -> None:
        """Whatever the remedies decided has not taken effect."""
        entry = self.entry
        entry.failure, entry.chooser = failure, None
        entry.acts = tuple({**act, "did": "set aside"} for act in entry.acts)

    def replied(self, reply: Reply) -> None:
        """As the agent wrote it."""
        entry, posed = self.entry, self._case.posed
        entry.outcome = UNFINISHED.get(reply.finish, "ok")
        entry.reply, entry.tools_called = reply.text or None, tuple(call.name for call in reply.tool_calls)
        if posed and attempted(posed, reply):
            entry.proposed = entry.sent = action_in(reply, posed.choice)
            entry.outcome = "ok" if entry.sent else "invalid"
        elif posed and self._case.layers and strayed(posed, reply):
            entry.skipped = "the agent took an option outside choice.actions"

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
            self._parts.mention(f"Remedies left a request alone: {self.entry.skipped}.")
        try:
            self._parts.trail.write(self.entry, self.redact, last)
        except sqlite3.Error as error:
            self._parts.trail_failed(error)
            return False
        return True

    def redact(self, text: str) -> str:
        return self._hide(self._parts.redact(text))


def _keys(case: Case) -> Iterator[str]:
    return (value.rpartition(" ")[2] for name, value in case.incoming.headers if name in CREDENTIALS)
