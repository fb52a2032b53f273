"""Matching the tool spans of an episode to its calls, or making calls of them where no reply has any."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from knowdo.traces.accounting import Ledger
from knowdo.traces.conversations import Transcript
from knowdo.traces.episodes import Place
from knowdo.traces.messages import ParsedMessage
from knowdo.traces.parts import ParsedCall, ParsedResult
from knowdo.traces.steps import Step, call_hash
from knowdo.traces.turns import CallDraft, PendingCalls, TurnDraft, draft_of

NO_CONTENT = "Model calls left out because no content was recorded"
ONLY_CALLS = "Decisions without recorded content, of which only the tool calls are known"


class _ToolSpan(NamedTuple):
    place: Place
    call: ParsedCall
    result: ParsedResult
    inside_tool: bool
    after: TurnDraft | None
    """The latest turn when it began."""


@dataclass(slots=True)
class _BlankCall:
    """A call to a model whose reply is known only by the tool spans that follow it."""

    place: Place
    time: float | None
    is_recorded: bool
    """It has a span of its own."""
    gave_turns: bool = False
    tools: list[_ToolSpan] = field(default_factory=list)


class ToolSpans:
    """The tool spans of one episode, which are given in order of time."""

    def __init__(self, counts: Counter[str], ledger: Ledger) -> None:
        self._counts, self._ledger = counts, ledger
        self._pending = PendingCalls()
        self._unmatched: list[_ToolSpan] = []
        self._blanks: list[_BlankCall] = []
        self._latest: dict[str, _BlankCall] = {}
        """By agent."""

    def expect(self, calls: list[CallDraft]) -> None:
        """Add the calls of a turn."""
        self._pending.add((call, _keys(call.parsed)) for call in calls)

    def add_blank(self, step: Step, agent: str, gave_turns: bool) -> None:
        """Add a call to a model whose reply was not recorded."""
        self._blanks.append(_BlankCall(step.place, step.start, True, gave_turns))
        self._latest[agent] = self._blanks[-1]

    def add(self, step: Step, agent: str, inside_tool: bool, after: TurnDraft | None) -> None:
        """Add a tool span."""
        assert step.tool
        call, result = step.tool
        if self._answer(_keys(call), result):
            return
        if step.other_name and self._answer(_keys(call._replace(name=step.other_name)), result):
            return
        self._unmatched.append(span := _ToolSpan(step.place, call, result, inside_tool, after))
        if call.arguments != "" and after is None:
            if agent not in self._latest:
                self._blanks.append(_BlankCall(step.place, step.start, False))
            self._latest.get(agent, self._blanks[-1]).tools.append(span)

    def settle(self, turns: Sequence[TurnDraft]) -> list[TurnDraft]:
        """Deal with the spans that matched no call. Returns the turns that they imply, if there are none."""
        if not turns and any(blank.tools for blank in self._blanks):
            self._skip_empty()
            self._counts[ONLY_CALLS] += sum(blank.is_recorded for blank in self._blanks)
            return [*map(_turn, self._blanks)]
        for blank in self._blanks:
            self._counts[NO_CONTENT] += blank.is_recorded
            if blank.is_recorded and not blank.gave_turns:
                self._ledger.skip(blank.place.file, "model call without content")
        if not turns:
            self._skip_empty()
        elif self._unmatched:
            self._match_late([call.parsed for turn in turns for call in turn.calls])
        return []

    def _skip_empty(self) -> None:
        for span in self._unmatched:
            if span.call.arguments == "":
                self._ledger.skip(span.place.file, "tool span without content")

    def _match_late(self, made: list[ParsedCall]) -> None:
        """If no reply has a call, the agent asks for tools in text, and the tool spans are its calls."""
        known = {key for call in made for key in _keys(call)[:-1]}
        for place, call, result, inside_tool, after in self._unmatched:
            if made and self._answer(_keys(call)[:-1], result):
                continue
            if after and not made and call.arguments != "":
                after.calls.append(CallDraft(call, result.text, result.error, result.partial))
            elif inside_tool:
                self._ledger.skip(place.file, "step inside a tool")
            elif not known.isdisjoint(_keys(call)):
                self._ledger.skip(place.file, "repeated span")
            else:
                self._ledger.lose_call(place, "a tool span that matches no call of a model")

    def _answer(self, keys: list[Hashable], result: ParsedResult) -> bool:
        """Give a tool span's result to its call, unless a later history says what the model was told."""
        if call := self._pending.take(keys):
            call.span_result = result._replace(id=call.parsed.id, name=call.parsed.name)
            if call.result is None:
                call.result, call.partial = result.text, result.partial
            call.error |= result.error
        return call is not None


def _turn(blank: _BlankCall) -> TurnDraft:
    """The turn of a call without content. If it called no tool, nothing of its reply is known."""
    item = {"role": "assistant", "tool_calls": [span.call._asdict() for span in blank.tools]}
    message = ParsedMessage("assistant", raw=(item,), partial=not blank.tools)
    draft = draft_of(message, blank.place, Transcript([message]), 0, "")
    draft.time = blank.time
    draft.calls += [
        CallDraft(call, result.text, result.error, result.partial, result)
        for _, call, result, *_ in blank.tools
    ]
    return draft


def _keys(call: ParsedCall) -> list[Hashable]:
    """The keys by which a span finds its call, surest first. The last is the tool's name alone."""
    return [*([(call.id, call.name), ("id", call.id, 0)] if call.id else []), call_hash(call), (call.name,)]
