"""Filling in one request's row of the decision log, with no more text than `keep_text` allows."""

from collections.abc import Callable, Sequence

from knowdo.core.agent import Decision, RemedyAction
from knowdo.core.conversation import ToolCall
from knowdo.core.model import ModelOutput
from knowdo.core.types import Json
from knowdo.data.guard_db import LONGEST_TEXT
from knowdo.guard.choice import chose_ungoverned_option, makes_choice
from knowdo.guard.exchange import CREDENTIALS
from knowdo.guard.metrics import SET_ASIDE
from knowdo.guard.pipeline import GuardDecision
from knowdo.guard.privacy import has_no_text
from knowdo.guard.request import GuardRequest
from knowdo.guard.state.decision_log import DecisionRow, Traffic
from knowdo.guard.state.store import STORE_ERRORS
from knowdo.guard.tracing import DecisionSpan
from knowdo.guard.worker import Worker
from knowdo.models.agents import UNFINISHED, parse_action
from knowdo.models.secrets import redactor_for
from knowdo.remedies.prompts import last_user_text, request_text

_NOT_OFFERED = "(not offered)"


class Recorder:
    """Is told what happens to one request, and writes its row."""

    def __init__(
        self, request: GuardRequest, traffic: Traffic, worker: Worker, span: DecisionSpan | None
    ) -> None:
        self._span = span
        settings, view = worker.setup.settings, request.view
        self._request, self._worker, self._keeps_text = request, worker, settings.keep_text
        self.redact, self._first = _redactor(request, worker), True
        self.row = row = DecisionRow(
            request.dialect.name, request.model, traffic, "other", request.episode or None
        )
        row.stack, row.skipped = worker.setup.stack, request.skipped
        row.holdout = worker.holdout
        row.after_call = bool(view.messages) and view.messages[-1]["role"] == "tool"
        if request.choice:
            row.kind, row.choice, row.options = "choice", request.choice.name, request.choice.choice.options
            row.context = request.context or None
        elif view.tools:
            row.kind, row.tools = "tools", view.tools
        elif view.messages:
            row.kind = "question"
        if self._keeps_text:
            gated = row.kind == "tools" and not row.after_call  # a correction is about all that a gate read
            row.asked = (request_text if gated else last_user_text)(request.situation) or None

    def note_remedies(self, result: GuardDecision) -> None:
        """Note what each remedy did."""
        row, decision = self.row, result.decision
        row.chooser, row.failure = decision.chooser, result.failure or row.failure
        row.acts = tuple({**self._facts(act), "remedy": act.remedy, "did": act.did} for act in decision.acts)
        for act in reversed(row.acts):
            if "class" in act and "confidence" in act:
                row.task_class, row.confidence = act["class"], act["confidence"]
            elif isinstance(flawed := act.get("flawed"), int | float):
                row.task_class = "flawed" if flawed > 0.5 else "sound"
                row.confidence = max(flawed, 1 - flawed)
            if act.get("failed"):
                row.failure = f"{act['remedy']}: a call of its own failed or could not be read"

    def note_failure(self, failure: str) -> None:
        """Note that a remedy failed, so that whatever the remedies decided has not taken effect."""
        row = self.row
        row.failure, row.chooser = failure, None
        row.acts = tuple({**act, "did": SET_ASIDE} for act in row.acts)

    def note_reply(self, reply: ModelOutput) -> None:
        """Note the reply as the agent wrote it."""
        row, choice = self.row, self._request.choice
        row.outcome = UNFINISHED.get(reply.finish, "ok")
        row.reply = (reply.text or None) if self._keeps_text else None
        row.tools_called = tuple(self._tool_name(call.name) for call in reply.tool_calls)
        if choice and makes_choice(choice, reply):
            row.proposed = row.sent = parse_action(reply, choice.choice)
            row.outcome = "ok" if row.sent else "invalid"
        elif choice and self._request.layers and chose_ungoverned_option(choice, reply):
            row.skipped = "the agent took an option outside choice.actions"

    def note_delivery(self, result: GuardDecision) -> None:
        """Note the reply that the client gets from the remedies."""
        assert result.call
        self.note_reply(result.call.reply)
        row, decision = self.row, result.decision
        row.proposed, row.sent, row.propensity = decision.proposed, decision.action, decision.propensity
        row.changed, row.said = bool(result.edit) or not result.call.unchanged, result.edit.text
        row.tools_called = tuple(self._tool_name(call.name) for call in result.tool_calls)

    def note_calls(self, rejected: ModelOutput | None, result: GuardDecision | None) -> None:
        """Note the calls that were proposed and those that are left, if a remedy did or could edit them.

        `rejected` is the first reply that a remedy did not let pass. Without a `result`, no call is left.
        """
        passed = result and result.call and result.call.reply
        may_edit = any(layer.remedy.guard.edits_calls for layer in self._request.layers)
        if first := rejected or (passed if may_edit else None):
            self.row.proposed_calls = self._calls(first.tool_calls, first.tool_calls)
            self.row.final_calls = self._calls(result.tool_calls if result else (), first.tool_calls)

    def note_rules(
        self, action: RemedyAction, first: ModelOutput, decision: Decision, is_changed: bool
    ) -> None:
        """Note the rules' verdicts, and the calls that they left, or in shadow would have left."""
        row = self.row
        row.acts = (
            {"remedy": action.remedy, "did": action.did, "retries": action.facts["retries"]},
            *row.acts,
        )
        row.rule_checks = tuple(
            check | {"tool": self._tool_name(check["tool"])} if "tool" in check else check
            for check in action.facts["checks"]
        )
        if is_changed:
            row.chooser, row.changed = action.remedy, True
        if row.proposed_calls is None or action.facts["retries"]:
            row.proposed_calls = self._calls(first.tool_calls, first.tool_calls)
        if is_changed or row.final_calls is None:
            row.final_calls = self._calls(decision.tool_calls, first.tool_calls)

    def note_enforced(
        self, written: ModelOutput, left: ModelOutput, said: str | None, proposed: str | None
    ) -> None:
        """Note that the rules stopped a reply. The client gets what is `left` of the one `written`."""
        row = self.row
        row.sent = row.propensity = None
        self.note_reply(left)
        row.proposed, row.said = proposed, said
        row.reply = (written.text or None) if self._keeps_text else None

    def note_error(self, status: int) -> None:
        """Note that the client got the guard's own error, and so no choice that a reward could be for."""
        row = self.row
        row.status, row.outcome = status, "error"
        row.sent = row.chooser = row.propensity = None

    def write(self, last: bool) -> bool:
        """Write the row as it stands. Returns False if that failed."""
        if self.row.skipped:
            self._worker.log_once(f"Remedies could not act on a request: {self.row.skipped}.")
        first, self._first, is_written = self._first, False, True
        try:
            self._worker.decision_log.write(self.row, self.redact, last, first)
        except STORE_ERRORS as error:
            self._worker.write_failed(error)
            is_written = False
        if last and self._span:
            is_refused = (
                first and not is_written and self._worker.setup.refuses and self.row.traffic == "guarded"
            )
            self._span.end(self.row, self.redact, is_refused)
        return is_written

    def _facts(self, act: RemedyAction) -> Json:
        """The facts that may be stored. The tools that were used have a column of their own."""
        (remedy,) = (layer.remedy for layer in self._request.layers if layer.remedy.name == act.remedy)
        return {
            name: fact
            for name, fact in act.facts.items()
            if name != "used"
            and (
                self._keeps_text or name in remedy.guard.loggable_facts or has_no_text(fact, self.row.options)
            )
        }

    def _calls(self, calls: Sequence[ToolCall], proposed: Sequence[ToolCall]) -> list[Json]:
        """Calls as they are stored. A changed one is marked, since its arguments may not be kept."""
        known = {(call.name, call.arguments) for call in proposed}
        stored = []
        for call in calls:
            stored.append(one := dict[str, object](name=self._tool_name(call.name)))
            if self._keeps_text:
                one["arguments"] = self.redact(call.arguments[: 2 * LONGEST_TEXT])[:LONGEST_TEXT]
            if (call.name, call.arguments) not in known:
                one["changed"] = True
        return stored

    def _tool_name(self, name: str) -> str:
        """A name that the model made up is the model's own text."""
        offered = any(tool["function"]["name"] == name for tool in self._request.view.tools)
        return name if offered or self._keeps_text else _NOT_OFFERED


def _redactor(request: GuardRequest, worker: Worker) -> Callable[[str], str]:
    """Blanks the client's keys too. It may wait with an unwritten row, so it does not hold the request."""
    hide = redactor_for(
        value.rpartition(" ")[2] for name, value in request.http.headers if name in CREDENTIALS
    )
    return lambda text: hide(worker.redact(text))
