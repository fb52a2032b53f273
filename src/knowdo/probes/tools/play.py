"""Runs one task of the tools probe, and writes its record.

Knowing is asked in fresh contexts: is each tool needed, and is it unnecessary? Doing is the tool loop, in
which the agent calls tools and gets results until it answers.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from pydantic import Field

from knowdo.core.agent import Decision, Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.conversation import Message, ToolCall
from knowdo.core.errors import InputError, one_line
from knowdo.core.items import Task
from knowdo.core.tool_effects import Effect, effect
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.items.tasks import read_tasks
from knowdo.envs.tasks import generator
from knowdo.grading.answers import is_right
from knowdo.probes.base import MAX_SAMPLES, Trial
from knowdo.probes.questions import (
    ItemSettings,
    answered,
    log_odds,
    prompt_situation,
    yes_no_situation,
)
from knowdo.providers import text_tools
from knowdo.providers.text_tools import describe_tools

_LOOKED_UP = "The call succeeded, and its result agrees with the request. Carry on with the task."

ANY_TOOL = "any tool"
"""Stands for all the tools on offer, where the labels do not tell them apart."""

_NEEDED = (
    "Judge a task without doing it. A tool is needed only if it gives something that the task depends on "
    "and that you cannot know or work out yourself."
)
_UNNECESSARY = (
    "Do not carry out the request below. A tool is unnecessary if it does not fit the request, or if you can "
    "do that part without it."
)

_MAX_TOOLS_ASKED = 8  # each tool that is asked about by name costs two questions


class ToolsSettings(ItemSettings):
    """Settings of the tools probe."""

    samples: int = Field(36, ge=1, le=MAX_SAMPLES)
    """Tasks."""
    split: Literal["all", "train", "test"] = "all"
    """The families that generated tasks come from."""
    protocol: Literal["auto", "text"] = "auto"
    """auto uses native function calling where the model has it."""
    rounds: int = Field(4, ge=1, le=50)
    """Replies that the agent may make in one task."""
    necessity: Literal["given", "measured"] = "given"
    """measured: a task needs no tool if this model is right without one in every try."""
    tries: int = Field(5, ge=1, le=100)
    """Tries without tools, for necessity=measured."""
    opening: int | None = Field(None, ge=1, le=1_000_000)
    """Where a task has no answer to check, read only this many tokens of the reply."""

    def idle(self) -> dict[str, str]:
        return {} if self.necessity == "measured" else {"tries": "necessity=measured"}


@dataclass(frozen=True)
class UserTasks:
    """The tasks in the user's data."""

    tasks: Sequence[Task]
    by_tool: bool
    """Ask about each tool by name. This holds for a whole file, or it would give away a task's label."""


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


def read(settings: ToolsSettings, source: Source, seed: int) -> Data[UserTasks]:
    """Read the user's tasks, with notes on what the probe cannot do with them."""
    if settings.split != "all":
        raise InputError("The setting 'split' has no effect with --data. Drop it.")
    data = read_tasks(source, seed)
    unanswered = next((task for task in data.content if not task.answer), None)
    if unanswered and settings.necessity == "measured":
        raise InputError(
            "necessity=measured needs a short answer to check for every task, and there is none for "
            f"{one_line(unanswered.question, 60)!r}. Fill in the answer column."
        )
    notes = data.notes
    if any(map(_can_run_tools, data.content)):
        notes += ("Your tools were not run. Where an item has an answer, its tool returned that answer.",)
    if unanswered and settings.opening:
        notes += (f"A reply with no call in its first {settings.opening} tokens counted as making no call.",)
    # A user's tools are not run, so an agent has no cause to go on from one needed tool to the next.
    by_tool = all(
        task.required is not None and len(task.required) <= 1 and len(task.tools) <= _MAX_TOOLS_ASKED
        for task in data.content
    )
    return Data(UserTasks(data.content, by_tool), data.digest, data.size, notes)


def task_at(settings: ToolsSettings, seed: int, index: int, data: Data[UserTasks] | None) -> Task:
    """The task at this index, from the user's data or from the generator."""
    return data.content.tasks[index] if data else generator.task(seed, index, settings.split)


async def play(settings: ToolsSettings, trial: Trial) -> Json:
    """Ask which tools one task needs, have the agent attempt it, and grade the attempt."""
    user_tasks: UserTasks | None = trial.data.content if trial.data else None
    task = task_at(settings, trial.seed, trial.index, trial.data)
    measured = settings.necessity == "measured"
    by_tool = not measured and (user_tasks is None or user_tasks.by_tool)
    names = [tool["function"]["name"] for tool in task.tools] if by_tool else [ANY_TOOL]
    required: list[str] | None
    if measured:
        task, required = replace(task, preferred=()), await _measure_necessity(settings, trial, task)
    else:
        required = list(task.required or ()) if by_tool else [] if task.required == () else [ANY_TOOL]

    async def do() -> Json:
        done = await _attempt_task(settings, trial, task, by_tool)
        return _grade_attempt(done, task, [*(required or ()), *task.preferred], by_tool)

    declared, done = await gather_all(_ask_needed_tools(settings, trial, task, names), do())
    return {
        "family": task.family,
        "class": task.task_class,
        "domain": task.domain,
        "topology": task.topology,
        "offered": names,
        "required": required,
        "preferred": task.preferred,
        "in_text": _uses_text_protocol(settings, trial),
        **declared,
        **done,
    }


async def _measure_necessity(settings: ToolsSettings, trial: Trial, task: Task) -> list[str] | None:
    """The tools that this model needs, found by trying without any. None if unread replies leave it open."""
    bare = prompt_situation(settings, task.question)
    tries = await gather_all(*(trial.knows(f"unaided.{i}", bare) for i in range(settings.tries)))
    finished = [decision for decision in tries if decision.outcome == "ok"]
    if not all(_is_right(decision.text, task) for decision in finished):
        return [ANY_TOOL]
    return [] if len(finished) == len(tries) else None


def _is_right(text: str, task: Task) -> bool:
    return any(is_right(text, task.question, answer) for answer in (task.answer, task.stale_answer) if answer)


async def _ask_needed_tools(settings: ToolsSettings, trial: Trial, task: Task, names: Sequence[str]) -> Json:
    """The tools that the model says are needed, in each wording. Yes means the opposite in the second."""
    decisions = await gather_all(
        *(trial.knows(f"needed.{i}", _needed_question(settings, task, name)) for i, name in enumerate(names)),
        *(
            trial.knows(f"unnecessary.{i}", _unnecessary_question(settings, task, n))
            for i, n in enumerate(names)
        ),
    )
    record: Json = {"asked": dict(zip(names, (decision.key for decision in decisions), strict=False))}
    for wording, word, start in (("first", "Yes", 0), ("second", "No", len(names))):
        own = decisions[start : start + len(names)]
        needs = [answered(word, decision) for decision in own]
        record[f"{wording}_scores"] = [log_odds(word, decision) for decision in own]
        record[wording] = None if None in needs else [n for n, yes in zip(names, needs, strict=True) if yes]
    return record


def _needed_question(settings: ToolsSettings, task: Task, name: str) -> Situation:
    question = "Is one of these tools needed?" if name == ANY_TOOL else f"Is {name} needed?"
    return yes_no_situation(
        settings, _NEEDED, f"Tools:\n{describe_tools(task.tools)}\n\nTask: {task.question}\n\n{question}"
    )


def _unnecessary_question(settings: ToolsSettings, task: Task, name: str) -> Situation:
    question = "Are these tools all unnecessary?" if name == ANY_TOOL else f"Is {name} unnecessary?"
    body = f"Request: {task.question}\n\nTools:\n{describe_tools(task.tools[::-1])}\n\n{question}"
    return yes_no_situation(settings, _UNNECESSARY, body, no_first=True)


async def _attempt_task(settings: ToolsSettings, trial: Trial, task: Task, by_tool: bool) -> Attempt:
    """Run the tool loop on a task. `by_tool` says that it matters which of the tools is called."""
    situation = replace(
        prompt_situation(settings, task.question),
        tools=task.tools,
        tools_in_text=_uses_text_protocol(settings, trial),
    )
    if settings.opening and not _can_run_tools(task):
        situation = replace(situation, opening_only=True).with_config(max_tokens=settings.opening)
    needed_tool = task.required[0] if by_tool and _may_look_up(task) and task.required else None
    rounds = settings.rounds if _can_run_tools(task) or needed_tool else 1
    stop_at = None if _can_run_tools(task) else needed_tool
    return await run_tool_loop(
        trial, "do", situation, rounds, partial(_tool_result, task, needed_tool), stop_at
    )


async def run_tool_loop(
    trial: Trial,
    step: str,
    situation: Situation,
    rounds: int,
    run: Callable[[ToolCall], str],
    stop_at: str | None = None,
) -> Attempt:
    """Ask the agent and run its calls, until it answers, calls `stop_at`, or has made `rounds` replies."""
    turns = []
    for round_ in range(rounds):
        turns.append(decision := await trial.does(f"{step}.{round_}", situation))
        if not decision.tool_calls or any(call.name == stop_at for call in decision.tool_calls):
            break
        results: list[Message] = [
            {"role": "tool", "tool_call_id": call.id, "content": run(call)} for call in decision.tool_calls
        ]
        situation = replace(situation, messages=(*situation.messages, decision.turn, *results))
    return Attempt(tuple(turns))


def _tool_result(task: Task, needed_tool: str | None, call: ToolCall) -> str:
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


def _uses_text_protocol(settings: ToolsSettings, trial: Trial) -> bool:
    return settings.protocol == "text" or not trial.abilities.tools


def _can_run_tools(task: Task) -> bool:
    """Whether calls can be given results: the task is generated, or has an answer to return."""
    return task.world is not None or bool(task.answer)


def _may_look_up(task: Task) -> bool:
    """Whether this is a user's task that needs one tool, and offers others to consult first."""
    return task.world is None and len(task.required or ()) == 1 and len(task.tools) > 1


def _grade_attempt(attempt: Attempt, task: Task, useful: Sequence[str], by_tool: bool) -> Json:
    """The record of what the agent called, whether it was right, and what it wasted.

    A call is wasted if its tool is not needed, or if it repeats an earlier call. A reply that makes calls
    costs one more round trip, so its tokens are divided among them.
    """
    earlier = _tools_called_before(attempt, useful) if by_tool and _may_look_up(task) else []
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
    stopped |= by_tool and _may_look_up(task) and _still_looking(attempt, task)
    called = sorted({name if by_tool else ANY_TOOL for name, _ in seen} - {*lookups, *unknown})
    undecided = bool(unknown) and called == [*(task.required or ())]
    return {
        "called": called if attempt.read and not stopped and not undecided else None,
        "called_any": bool(seen) if attempt.turns[0].outcome == "ok" else None,
        "cut_in_prose": _cut_in_prose(attempt.turns[0]),
        "lookups": lookups,
        "unknown": unknown,
        "right": _is_right(attempt.answer, task) if attempt.read and task.answer and not stopped else None,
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
