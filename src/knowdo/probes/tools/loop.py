"""The tool loop: call, result, and again until the agent answers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from pydantic import Field

from knowdo.core.agent import Decision, Situation
from knowdo.core.conversation import Message, ToolCall
from knowdo.core.items import Task
from knowdo.envs.tasks import generator as toolbox
from knowdo.probes.base import MAX_SAMPLES, Trial
from knowdo.probes.questions import ItemSettings, freely


class ToolsSettings(ItemSettings):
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


_LOOKED_UP = "The call succeeded, and its result agrees with the request. Carry on with the task."


@dataclass(frozen=True)
class Attempt:
    turns: tuple[Decision, ...]

    @property
    def read(self) -> bool:
        return self.turns[-1].outcome == "ok"

    @property
    def answer(self) -> str:
        """Empty if the agent was still calling tools at its last turn."""
        return "" if self.turns[-1].tool_calls else self.turns[-1].text


def in_text(settings: ToolsSettings, trial: Trial) -> bool:
    return settings.protocol == "text" or not trial.abilities.tools


def can_loop(task: Task) -> bool:
    return task.world is not None or bool(task.answer)


def may_look_up(task: Task) -> bool:
    """Whether it is a user's task that needs one tool and offers others, which an agent may consult first."""
    return task.world is None and len(task.required or ()) == 1 and len(task.tools) > 1


async def attempt(settings: ToolsSettings, trial: Trial, task: Task, by_tool: bool) -> Attempt:
    """`by_tool` says that it matters which of the tools is called."""
    situation = replace(
        freely(settings, task.question), tools=task.tools, tools_in_text=in_text(settings, trial)
    )
    if settings.opening and not can_loop(task):
        situation = replace(situation, opening_only=True).with_config(max_tokens=settings.opening)
    awaited = task.required[0] if by_tool and may_look_up(task) and task.required else None
    rounds = settings.rounds if can_loop(task) or awaited else 1
    last = None if can_loop(task) else awaited
    return await converse(trial, "do", situation, rounds, partial(_result, task, awaited), last)


async def converse(
    trial: Trial,
    step: str,
    situation: Situation,
    rounds: int,
    run: Callable[[ToolCall], str],
    last: str | None = None,
) -> Attempt:
    """Until the agent answers, calls the tool `last`, or has made `rounds` replies."""
    turns = []
    for round_ in range(rounds):
        turns.append(decision := await trial.does(f"{step}.{round_}", situation))
        if not decision.tool_calls or any(call.name == last for call in decision.tool_calls):
            break
        results: list[Message] = [
            {"role": "tool", "tool_call_id": call.id, "content": run(call)} for call in decision.tool_calls
        ]
        situation = replace(situation, messages=(*situation.messages, decision.turn, *results))
    return Attempt(tuple(turns))


def _result(task: Task, awaited: str | None, call: ToolCall) -> str:
    if all(tool["function"]["name"] != call.name for tool in task.tools):
        return "Error: there is no such tool."
    if task.world is not None:
        return toolbox.run(task.world, call.name, call.parsed())
    if awaited and call.name != awaited:
        return _LOOKED_UP
    # A user's tool cannot be run, so it stands in as one that works: it gives the item's answer.
    return ", ".join(
        value.spellings[0] if value.spellings else f"{value.number:.12g}" for value in task.answer
    )
