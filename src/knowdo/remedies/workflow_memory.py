"""Workflow memory: show the agent routines that fit its request, and learn more from tasks that succeed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from knowdo.core.agent import Decision, Situation
from knowdo.core.conversation import ToolCall
from knowdo.core.errors import InputError, one_line
from knowdo.core.tool_effects import reads_as_error
from knowdo.core.types import Json
from knowdo.data.files import Data, expand_user
from knowdo.data.workflows import Routine, RoutineStep, read_workflows
from knowdo.models.retrieval import SearchIndex
from knowdo.providers.common import obj, objects, text_of
from knowdo.remedies.base import Done, GuardBehaviour, ModelCallSettings, Remedy, RemedyFiles, Turn
from knowdo.remedies.prompts import one_word_situation
from knowdo.remedies.workflow_induction import MEMORY_KEY, routines_in, with_success
from knowdo.remedies.workflow_outlines import SuccessfulCall, with_hashes

_INTRODUCTION = (
    "These routines have worked before. If one fits, make its calls one at a time, with the real value in "
    "place of each {variable}."
)
_JUDGE_SUCCESS = (
    "Judge an assistant's work. It succeeded only if its calls did all that the user asked, and its reply "
    "agrees with their results."
)
_MAX_QUERY_CHARS, _MAX_LINE_CHARS, _MAX_LINES, _MAX_CALLS = 4000, 600, 40, 100


class WorkflowSettings(ModelCallSettings):
    """Settings of `workflow-memory`."""

    file: Path | None = None
    """Routines that `knowdo train workflows` or you wrote."""
    online: bool = False
    """Learn routines from the finished tasks that the model judges successful."""
    count: int = Field(2, ge=1, le=50)
    """Routines shown with a request, at most."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not self.file and not self.online:
            raise ValueError("it needs routines; give file=FILE, online=true or both")
        if self.model and not self.online:
            raise ValueError("model= judges tasks for online=true; add that, or drop the model")
        return self


def read(settings: WorkflowSettings) -> Data[tuple[Routine, ...]] | None:
    """Read the file of routines, if the settings name one."""
    data = read_workflows(expand_user(settings.file)) if settings.file else None
    if data and not data.content and not settings.online:
        raise InputError(f"{settings.file} holds no routines. Add one, or set online=true.")
    return data


async def act(settings: WorkflowSettings, turn: Turn) -> Done:
    """Ask the agent with the matching routines shown. Online, learn from a task that is judged a success."""
    shown = _matching_routines(_all_routines(settings, turn), turn.situation, settings.count)
    decision = await turn.agent(_with_routines(turn.situation, shown))
    facts = {"shown": len(shown)}
    if not _may_end(settings, turn.situation) or decision.outcome != "ok" or decision.tool_calls:
        steps = [("With the routines", decision)] if shown else []
        return Done("showed routines" if shown else "had none that fit", decision, facts, steps=steps)
    verdict = await turn.ask(_success_question(turn.situation, decision))
    facts["judged"] = True
    steps = [("The task's last reply", decision), ("Did it succeed?", verdict)]
    if verdict.action is None:
        return Done("could not judge the task", decision, facts, failed=True, steps=steps)
    probabilities = verdict.probabilities or {verdict.action: 1.0}
    if probabilities.get("Yes", 0.0) <= 0.5:
        return Done("judged the task a failure", decision, facts, steps=steps)
    calls = _successful_calls(turn.situation)[:_MAX_CALLS]
    turn.state[MEMORY_KEY] = with_success(turn.state.get(MEMORY_KEY), calls, turn.keeps_text)
    return Done("learned from the task", decision, facts, steps=steps)


def _may_end(settings: WorkflowSettings, situation: Situation) -> bool:
    """Whether a reply without a tool call would now end a task that there is something to learn from."""
    return (
        settings.online and situation.messages[-1]["role"] == "tool" and len(_successful_calls(situation)) > 1
    )


def _all_routines(settings: WorkflowSettings, turn: Turn) -> list[Routine]:
    """The file's routines, and the learned ones for which the file has none with the same tools."""
    written = list(turn.data or ())
    learned = routines_in(turn.state.get(MEMORY_KEY)) if settings.online else ()
    covered = set(map(_tools, written))
    return written + [routine for routine in learned if _tools(routine) not in covered]


def _matching_routines(routines: Sequence[Routine], situation: Situation, count: int) -> list[Routine]:
    offered = {tool["function"]["name"] for tool in situation.tools}
    usable = [routine for routine in routines if offered.issuperset(_tools(routine))]
    user_texts = [text_of(message["content"]) for message in situation.messages if message["role"] == "user"]
    if not usable or not user_texts:
        return []
    best = _index(tuple(map(_search_text, usable))).best(
        with_hashes(" ".join(user_texts)[-_MAX_QUERY_CHARS:]), count
    )
    return [usable[at] for at in best]


def _tools(routine: Routine) -> tuple[str, ...]:
    return tuple(call.name for call in routine.calls)


def _search_text(routine: Routine) -> str:
    names = " ".join((routine.name, *_tools(routine))).replace("_", " ").replace("-", " ")
    return " ".join((routine.about, *routine.keywords, *dict.fromkeys(names.split())))


@lru_cache(maxsize=32)
def _index(texts: tuple[str, ...]) -> SearchIndex:
    return SearchIndex(texts)


def _with_routines(situation: Situation, routines: Sequence[Routine]) -> Situation:
    """Add the routines to the last user message, where they stay put through the calls that follow."""
    if not routines:
        return situation
    blocks = [
        "\n".join(
            [f"Routine: {one.about}" if one.about else "Routine:", *map(_step_line, enumerate(one.calls, 1))]
        )
        for one in routines
    ]
    text, messages = "\n\n".join(["", _INTRODUCTION, *blocks]), list(situation.messages)
    at = max(at for at, message in enumerate(messages) if message["role"] == "user")
    old = messages[at]["content"]
    content = [*old, {"type": "text", "text": text}] if isinstance(old, list) else text_of(old) + text
    messages[at] = {**messages[at], "content": content}
    return replace(situation, messages=tuple(messages))


def _step_line(numbered: tuple[int, RoutineStep]) -> str:
    number, step = numbered
    gives = f", which gives {', '.join(f'{{{name}}}' for name in step.gives)}" if step.gives else ""
    return f"{number}. {step.call}{', as often as needed' * step.repeated}{gives}"


def _events(situation: Situation) -> list[str | tuple[ToolCall, str]]:
    """The conversation as a list of user texts and of calls with their results."""
    events: list[str | tuple[ToolCall, str]] = []
    asked: dict[str, Json] = {}
    for message in situation.messages:
        if message["role"] == "user":
            events.append(text_of(message.get("content")))
        elif message["role"] == "assistant":
            asked |= {str(c.get("id")): obj(c.get("function")) for c in objects(message.get("tool_calls"))}
        elif message["role"] == "tool" and (found := asked.get(str(message.get("tool_call_id")))):
            call = ToolCall("", text_of(found.get("name")), text_of(found.get("arguments")))
            events.append((call, text_of(message.get("content"))))
    return events


def _successful_calls(situation: Situation) -> list[SuccessfulCall]:
    """The calls that did not fail. Undeclared argument names are dropped, since they might be values."""
    declared = {
        tool["function"]["name"]: obj(obj(tool["function"].get("parameters")).get("properties"))
        for tool in situation.tools
    }
    calls, user_text = [], ""
    for event in _events(situation):
        if isinstance(event, str):
            user_text += f"{event}\n"
            continue
        call, result = event
        if call.name in declared and (given := call.parsed()) is not None and not reads_as_error(result):
            named = {name: value for name, value in given.items() if name in declared[call.name]}
            others = [value for name, value in given.items() if name not in named]
            calls.append(SuccessfulCall(user_text, call.name, {**named, "": others}, result))
            user_text = ""
    return calls


def _success_question(situation: Situation, decision: Decision) -> Situation:
    lines = [
        f"User: {one_line(event, _MAX_LINE_CHARS)}"
        if isinstance(event, str)
        else f"Call: {one_line(f'{event[0].name} {event[0].arguments}', _MAX_LINE_CHARS)}\n"
        f"Result: {one_line(event[1], _MAX_LINE_CHARS)}"
        for event in _events(situation)
    ]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES // 2 : -_MAX_LINES // 2] = ["..."]
    body = "\n".join([*lines, f"Reply: {one_line(decision.text, 2 * _MAX_LINE_CHARS)}"])
    return one_word_situation(_JUDGE_SUCCESS, f"{body}\n\nDid the assistant succeed?").with_config(
        want_probabilities=True
    )


REMEDY = Remedy(
    "workflow-memory",
    "Shows the agent the routines of tool calls that fit a request, from a file or learned as it works.",
    WorkflowSettings,
    act,
    fits=("tools",),
    files=RemedyFiles(read),
    guard=GuardBehaviour(
        streams_when=lambda settings, situation: not _may_end(settings, situation),
        needs_whole_conversation=False,
    ),
)
