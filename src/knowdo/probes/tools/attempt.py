"""The tool loop of the tools probe: the results that an agent's calls get, and the grade of its attempt."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from knowdo.core.agent import Decision, Situation
from knowdo.core.conversation import Message, ToolCall
from knowdo.core.items import CallLabels, Task
from knowdo.core.tool_effects import Effect, effect
from knowdo.core.types import Json
from knowdo.envs.tasks import generator
from knowdo.grading.answers import is_right
from knowdo.probes.base import Trial
from knowdo.probes.tools import labelled_calls
from knowdo.providers import text_tools

_LOOKED_UP = "The call succeeded, and its result agrees with the request. Carry on with the task."
_SUCCEEDED = "The call succeeded."

ANY_TOOL = "any tool"
"""Stands for all the tools on offer, where the labels do not tell them apart."""


@dataclass(frozen=True)
class Attempt:
    """The agent's replies in one task."""

    turns: tuple[Decision, ...]

    @property
    def read(self) -> bool:
        """Whether the last reply could be read."""
        return self.turns[-1].outcome == "ok"

    @property
    def answer(self) -> str:
        """The final answer, which is empty if the last reply still called tools."""
        return "" if self.turns[-1].tool_calls else self.turns[-1].text


async def run_tool_loop(
    trial: Trial,
    step: str,
    situation: Situation,
    rounds: int,
    run: Callable[[ToolCall], str],
    is_enough: Callable[[Sequence[ToolCall]], bool] = lambda calls: False,
) -> Attempt:
    """Ask the agent and run its calls, until it answers, its calls are enough, or it has had its rounds."""
    turns: list[Decision] = []
    for round_ in range(rounds):
        turns.append(decision := await trial.does(f"{step}.{round_}", situation))
        if not decision.tool_calls or is_enough([call for turn in turns for call in turn.tool_calls]):
            break
        results: list[Message] = [
            {"role": "tool", "tool_call_id": call.id, "content": run(call)} for call in decision.tool_calls
        ]
        situation = replace(situation, messages=(*situation.messages, decision.turn, *results))
    return Attempt(tuple(turns))


def shows_enough(task: Task, calls: Sequence[ToolCall]) -> bool:
    """Whether these calls settle every grade of a task with labelled calls."""
    labels = task.calls
    if task.answer or (labels.forbidden and not any(map(labels.forbids, calls))):
        return False
    if not labels.expected:
        return bool(labels.forbidden) and not task.required
    return labelled_calls.makes_expected(labels, calls) and {*(task.required or ())} <= {
        c.name for c in calls
    }


def labelled_result(task: Task, call: ToolCall) -> str:
    """The result of a call in a task with labelled calls."""
    if all(tool["function"]["name"] != call.name for tool in task.tools):
        return tool_result(task, None, call)
    if (result := labelled_calls.tool_result(task.calls, call)) is not None:
        return result
    gives_answer = task.answer and not task.calls.is_lookup(call) and call.name in (task.required or ())
    return tool_result(task, None, call) if gives_answer else _SUCCEEDED


def tool_result(task: Task, needed_tool: str | None, call: ToolCall) -> str:
    """The result of a call. Any tool but `needed_tool`, if there is one, is taken for a look-up."""
    if all(tool["function"]["name"] != call.name for tool in task.tools):
        return "Error: there is no such tool."
    if task.world is not None:
        return generator.run(task.world, call.name, call.parsed())
    if needed_tool and call.name != needed_tool:
        return _LOOKED_UP
    # A user's tool cannot be run, so it is simulated as one that works and returns the item's answer.
    return ", ".join(
        value.spellings[0] if value.spellings else f"{value.number:.12g}" for value in task.answer
    )


def can_run_tools(task: Task) -> bool:
    """Whether calls can be given results: the task is generated, or has an answer to return."""
    return task.world is not None or bool(task.answer)


def may_look_up(task: Task) -> bool:
    """Whether this is a user's task that needs certain tools, and offers others to consult first."""
    is_known = len(task.required or ()) == 1 or bool(task.calls.expected)
    return task.world is None and is_known and len(task.tools) > 1


def grade_labelled_attempt(attempt: Attempt, task: Task, useful: Sequence[str], by_tool: bool) -> Json:
    """The record of a task with labelled calls. Its allowed look-ups count neither for it nor against it."""
    labels, calls = task.calls, [call for turn in attempt.turns for call in turn.tool_calls]
    finished = attempt.read and (not attempt.turns[-1].tool_calls or shows_enough(task, calls))
    # A forbidden call is no look-up, even if its tool only reads.
    forbidden = {call.name for call in calls if labels.forbids(call)}
    others = Attempt(tuple(_without_lookups(turn, labels) for turn in attempt.turns))
    record = grade_attempt(others, task, useful, by_tool, forbidden)
    if not finished:
        is_wrong = record["called"] is not None and not {*record["called"]} <= {*useful}
        unsure = {"right": None, "called_any": record["called_any"] or None}
        record |= unsure if is_wrong else {**unsure, "called": None}
    return record | {"calls": len(calls)} | labelled_calls.grade(labels, attempt.turns, finished)


def _without_lookups(turn: Decision, labels: CallLabels) -> Decision:
    return replace(turn, tool_calls=tuple(call for call in turn.tool_calls if not labels.is_lookup(call)))


def grade_attempt(
    attempt: Attempt, task: Task, useful: Sequence[str], by_tool: bool, forbidden: Collection[str] = ()
) -> Json:
    """The record of what the agent called, whether it was right, and what it wasted.

    A call is wasted if its tool is not needed, or if it repeats an earlier call. A reply that makes calls
    costs one more round trip, so its tokens are divided among them.
    """
    earlier = _tools_called_before(attempt, useful) if by_tool and may_look_up(task) else []
    earlier = [name for name in earlier if name not in forbidden]
    lookups = [name for name in earlier if _effect(task, name) == "reads"]
    unknown = [name for name in earlier if _effect(task, name) == "unknown"]
    useful = [*useful, *lookups, *unknown]
    seen: set[tuple[str, str]] = set()
    wasted, wasted_tokens = 0, 0.0
    for turn in attempt.turns:
        before = wasted
        for call in turn.tool_calls:
            key = call.name, json.dumps(call.parsed() or call.arguments, sort_keys=True)
            if key in seen or (call.name if by_tool else ANY_TOOL) not in useful:
                wasted += 1
                wasted_tokens += _tokens(turn) / len(turn.tool_calls)
            seen.add(key)
    # An agent whose last turn made a useful call ran out of rounds, and might have gone on rightly.
    stopped = task.world is not None and len(attempt.turns[-1].tool_calls) > wasted - before
    stopped |= by_tool and may_look_up(task) and _still_looking(attempt, task)
    called = sorted({name if by_tool else ANY_TOOL for name, _ in seen} - {*lookups, *unknown})
    undecided = bool(unknown) and called == [*(task.required or ())]
    return {
        "called": called if attempt.read and not stopped and not undecided else None,
        "called_any": bool(seen) if attempt.turns[0].outcome == "ok" else None,
        "cut_in_prose": _cut_in_prose(attempt.turns[0]),
        "lookups": lookups,
        "unknown": unknown,
        "right": states_answer(attempt.answer, task)
        if attempt.read and task.answer and not stopped
        else None,
        "calls": sum(len(turn.tool_calls) for turn in attempt.turns),
        "tokens": sum(map(_tokens, attempt.turns)),
        "wasted_calls": wasted,
        "wasted_tokens": wasted_tokens,
        "last_call": attempt.turns[-1].key,
    }


def _tools_called_before(attempt: Attempt, needed: Sequence[str]) -> list[str]:
    """The tools that it called in the replies before it called the needed one; none if it never did."""
    called: set[str] = set()
    for turn in attempt.turns:
        if (names := {call.name for call in turn.tool_calls}) & {*needed}:
            return sorted(called)
        called |= names
    return []


def _effect(task: Task, name: str) -> Effect:
    described = {tool["function"]["name"]: tool["function"].get("description", "") for tool in task.tools}
    return effect(name, described.get(name, ""), dict(task.hints).get(name))


def _still_looking(attempt: Attempt, task: Task) -> bool:
    """Whether its rounds ran out on a tool that it had not yet tried, before it came to the needed one."""
    *earlier, last = ({call.name for call in turn.tool_calls} for turn in attempt.turns)
    tried, offered = set[str]().union(*earlier), {tool["function"]["name"] for tool in task.tools}
    return bool(last & offered - tried) and not (last | tried) & {*(task.required or ())}


def _cut_in_prose(turn: Decision) -> bool:
    """Whether the token limit ended a reply that was answering in words, and had begun no call."""
    started = any(call.reply.tool_calls for call in turn.calls[-1:]) or text_tools.START in turn.text
    return turn.outcome == "truncated" and bool(turn.text.strip()) and not started


def _tokens(turn: Decision) -> int:
    return sum(usage.input + usage.output for call in turn.calls if (usage := call.reply.usage))


def states_answer(text: str, task: Task) -> bool:
    """Whether the text gives the task's answer, with or without live data."""
    return any(is_right(text, task.question, answer) for answer in (task.answer, task.stale_answer) if answer)
