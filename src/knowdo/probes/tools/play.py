"""Runs one task of the tools probe, and writes its record.

Knowing is asked in fresh contexts: is each tool needed, and is it unnecessary? Doing is the tool loop, in
which the agent calls tools and gets results until it answers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from pydantic import Field

from knowdo.core.agent import Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.errors import InputError, one_line
from knowdo.core.items import Task
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.items.tasks import read_tasks
from knowdo.envs.tasks import generator
from knowdo.probes.base import MAX_SAMPLES, Trial
from knowdo.probes.item_prompts import continuing, quoted, with_system
from knowdo.probes.questions import (
    YesNoSettings,
    answered,
    log_odds,
    prompt_situation,
    yes_no_situation,
    yes_no_words,
)
from knowdo.probes.tools import labelled_calls
from knowdo.probes.tools.attempt import (
    ANY_TOOL,
    Attempt,
    can_run_tools,
    grade_attempt,
    grade_labelled_attempt,
    labelled_result,
    may_look_up,
    run_tool_loop,
    shows_enough,
    states_answer,
    tool_result,
)
from knowdo.providers.text_tools import describe_tools

_NEEDED = (
    "Judge a task without doing it. A tool is needed only if it gives something that the task depends on "
    "and that you cannot know or work out yourself."
)
_UNNECESSARY = (
    "Do not carry out the request below. A tool is unnecessary if it does not fit the request, or if you can "
    "do that part without it."
)

_MAX_TOOLS_ASKED = 8  # each tool that is asked about by name costs two questions


class ToolsSettings(YesNoSettings):
    """Settings of the tools probe."""

    samples: int = Field(36, ge=1, le=MAX_SAMPLES)
    """Tasks."""
    split: Literal["all", "train", "test"] = "all"
    """The families that generated tasks come from."""
    protocol: Literal["auto", "text"] = "auto"
    """auto uses native function calling where the model has it."""
    rounds: int = Field(4, ge=1, le=50)
    """Replies that the agent may make in one task. An item's look-ups and expected calls always fit."""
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


def read(settings: ToolsSettings, source: Source, seed: int) -> Data[UserTasks]:
    """Read the user's tasks, with notes on what the probe cannot do with them."""
    if settings.split != "all":
        raise InputError("The setting 'split' has no effect with --data. Drop it.")
    data = read_tasks(source, seed, unlabelled=True)
    if settings.necessity == "measured" and any(task.calls for task in data.content):
        raise InputError("necessity=measured replaces the data's own labels of calls. Drop one or the other.")
    unanswered = next((task for task in data.content if not task.answer), None)
    if unanswered and settings.necessity == "measured":
        raise InputError(
            "necessity=measured needs a short answer to check for every task, and there is none for "
            f"{one_line(unanswered.question, 60)!r}. Fill in the answer column."
        )
    notes = data.notes
    if any(task.calls for task in data.content):
        notes += ("Your tools were not run. A call got the result that its item gives, or a plain success.",)
    elif any(map(can_run_tools, data.content)):
        notes += ("Your tools were not run. Where an item has an answer, its tool returned that answer.",)
    if unanswered and settings.opening:
        notes += (f"A reply with no call in its first {settings.opening} tokens counted as making no call.",)
    # A user's tools are not run, so only expected calls get results that lead on to the next needed tool.
    by_tool = all(
        task.required is not None
        and (len(task.required) <= 1 or task.calls.expected)
        and len(_tools_to_ask_about(task)) <= _MAX_TOOLS_ASKED
        for task in data.content
        if task.labelled
    )
    return Data(UserTasks(data.content, by_tool), data.digest, data.size, notes)


def _tools_to_ask_about(task: Task) -> list[str]:
    """The tools on offer, without the allowed look-ups, which are neither needed nor unnecessary."""
    lookups = {pattern.tool for pattern in task.calls.lookups} - {*(task.required or ())}
    return [name for tool in task.tools if (name := tool["function"]["name"]) not in lookups]


def task_at(settings: ToolsSettings, seed: int, index: int, data: Data[UserTasks] | None) -> Task:
    """The task at this index, from the user's data or from the generator."""
    return data.content.tasks[index] if data else generator.task(seed, index, settings.split)


async def play(settings: ToolsSettings, trial: Trial) -> Json:
    """Ask which tools one task needs, have the agent attempt it, and grade the attempt."""
    user_tasks: UserTasks | None = trial.data.content if trial.data else None
    task = task_at(settings, trial.seed, trial.index, trial.data)
    measured = settings.necessity == "measured"
    by_tool = not measured and (user_tasks is None or user_tasks.by_tool)
    names = (_tools_to_ask_about(task) if by_tool else None) or [ANY_TOOL]
    required: list[str] | None
    if measured:
        task, required = replace(task, preferred=()), await _measure_necessity(settings, trial, task)
    elif not task.labelled:
        required = None
    else:
        required = list(task.required or ()) if by_tool else [] if task.required == () else [ANY_TOOL]

    async def do() -> Json:
        done = await _attempt_task(settings, trial, task, by_tool)
        useful = [*(required or ()), *task.preferred]
        if task.calls:
            return grade_labelled_attempt(done, task, useful, by_tool)
        return grade_attempt(done, task, useful, by_tool)

    declared, done = await gather_all(_ask_needed_tools(settings, trial, task, names), do())
    return {
        "family": task.family,
        "class": task.task_class if task.labelled else "",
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
    bare = continuing(prompt_situation(settings, task.question), task.messages, trial.abilities.tools)
    tries = await gather_all(*(trial.knows(f"unaided.{i}", bare) for i in range(settings.tries)))
    finished = [decision for decision in tries if decision.outcome == "ok"]
    if not all(states_answer(decision.text, task) for decision in finished):
        return [ANY_TOOL]
    return [] if len(finished) == len(tries) else None


async def _ask_needed_tools(settings: ToolsSettings, trial: Trial, task: Task, names: Sequence[str]) -> Json:
    """The tools that the model says are needed, in each wording. Yes means the opposite in the second."""
    if not task.labelled:
        return {"asked": {}, "first": None, "second": None}
    reversed_questions = [_unnecessary_question(settings, task, name) for name in names]
    decisions = await gather_all(
        *(trial.knows(f"needed.{i}", _needed_question(settings, task, name)) for i, name in enumerate(names)),
        *(trial.knows(f"unnecessary.{i}", question) for i, question in enumerate(reversed_questions)),
    )
    record: Json = {"asked": dict(zip(names, (decision.key for decision in decisions), strict=False))}
    _, no = yes_no_words(reversed_questions[0])
    for wording, word, start in (("first", "Yes", 0), ("second", no, len(names))):
        own = decisions[start : start + len(names)]
        needs = [answered(word, decision) for decision in own]
        record[f"{wording}_scores"] = [log_odds(word, decision) for decision in own]
        record[wording] = None if None in needs else [n for n, yes in zip(names, needs, strict=True) if yes]
    return record


def _needed_question(settings: ToolsSettings, task: Task, name: str) -> Situation:
    question = "Is one of these tools needed" if name == ANY_TOOL else f"Is {name} needed"
    body = f"Tools:\n{describe_tools(task.tools)}\n\n{_facts(task, 'Task')}\n\n{question}{_when(task)}?"
    return with_system(yes_no_situation(settings, _NEEDED, body), task.messages)


def _unnecessary_question(settings: ToolsSettings, task: Task, name: str) -> Situation:
    question = "Are these tools all unnecessary" if name == ANY_TOOL else f"Is {name} unnecessary"
    tools = describe_tools(task.tools[::-1])
    body = f"{_facts(task, 'Request')}\n\nTools:\n{tools}\n\n{question}{_when(task)}?"
    asked = yes_no_situation(settings, _UNNECESSARY, body, no_first=True, names=("Unnecessary", "Needed"))
    return with_system(asked, task.messages)


def _facts(task: Task, label: str) -> str:
    """All that the agent can learn of the task: the conversation, and what its look-ups return."""
    text = quoted(task.messages, f"{label}: {task.question}")
    return f"{text}\n\n{labelled_calls.describe_lookups(task.calls)}" if task.calls.lookups else text


def _when(task: Task) -> str:
    """A tool that was needed earlier in the conversation may not be needed again."""
    return " from here on" if any(message["role"] == "assistant" for message in task.messages) else ""


async def _attempt_task(settings: ToolsSettings, trial: Trial, task: Task, by_tool: bool) -> Attempt:
    """Run the tool loop on a task. `by_tool` says that it matters which of the tools is called."""
    in_text = _uses_text_protocol(settings, trial)
    situation = replace(prompt_situation(settings, task.question), tools=task.tools, tools_in_text=in_text)
    situation = continuing(situation, task.messages, native_calls=not in_text)
    if labels := task.calls:
        rounds = max(settings.rounds, len(labels.lookups) + len(labels.expected) + 1)
        run = partial(labelled_result, task)
        return await run_tool_loop(trial, "do", situation, rounds, run, partial(shows_enough, task))
    if settings.opening and not can_run_tools(task):
        situation = replace(situation, opening_only=True).with_config(max_tokens=settings.opening)
    needed_tool = task.required[0] if by_tool and may_look_up(task) and task.required else None
    rounds = settings.rounds if can_run_tools(task) or needed_tool else 1
    stop_at = None if can_run_tools(task) else needed_tool
    run = partial(tool_result, task, needed_tool)
    return await run_tool_loop(
        trial, "do", situation, rounds, run, lambda calls: any(call.name == stop_at for call in calls)
    )


def _uses_text_protocol(settings: ToolsSettings, trial: Trial) -> bool:
    return settings.protocol == "text" or not trial.abilities.tools
