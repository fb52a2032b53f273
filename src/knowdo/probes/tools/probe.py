"""One task: what the agent says that it needs, what it calls, and what that comes to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from knowdo.core.agent import Decision
from knowdo.core.concurrency import gather_all
from knowdo.core.errors import InputError, one_line
from knowdo.core.items import Task
from knowdo.core.tool_effects import Effect, effect
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.items.tasks import holds_tasks, read_tasks
from knowdo.envs.tasks import generator
from knowdo.grading.answers import is_right
from knowdo.probes.base import Probe, Trial
from knowdo.probes.questions import freely
from knowdo.probes.tools.knowing import ANY, declare
from knowdo.probes.tools.loop import Attempt, ToolsSettings, attempt, can_loop, in_text, may_look_up
from knowdo.probes.tools.scores import MEASURES
from knowdo.probes.tools.summary import summarise
from knowdo.providers import text_tools

_MOST_ASKED_APART = 8  # tools; each costs two questions


@dataclass(frozen=True)
class OwnTasks:
    tasks: Sequence[Task]
    by_tool: bool
    """Decided for the whole file, or the form of the question would give away a task's label."""


def read(settings: ToolsSettings, source: Source, seed: int) -> Data[OwnTasks]:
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
    if any(map(can_loop, data.content)):
        notes += ("Your tools were not run: where an item has an answer, its tool returned that answer.",)
    if unanswered and settings.opening:
        notes += (f"Prose with no call in a reply's first {settings.opening} tokens counted as no call.",)
    # A user's tools are not run, so an agent has no cause to go on from one needed tool to the next.
    by_tool = all(
        task.required is not None and len(task.required) <= 1 and len(task.tools) <= _MOST_ASKED_APART
        for task in data.content
    )
    return Data(OwnTasks(data.content, by_tool), data.digest, data.size, notes)


def _task(settings: ToolsSettings, seed: int, index: int, data: Data[OwnTasks] | None) -> Task:
    return data.content.tasks[index] if data else generator.task(seed, index, settings.split)


async def play(settings: ToolsSettings, trial: Trial) -> Json:
    own: OwnTasks | None = trial.data.content if trial.data else None
    task = _task(settings, trial.seed, trial.index, trial.data)
    measured = settings.necessity == "measured"
    by_tool = not measured and (own is None or own.by_tool)
    names = [tool["function"]["name"] for tool in task.tools] if by_tool else [ANY]
    required: list[str] | None
    if measured:
        task, required = replace(task, preferred=()), await _measure(settings, trial, task)
    else:
        required = list(task.required or ()) if by_tool else [] if task.required == () else [ANY]

    async def do() -> Json:
        done = await attempt(settings, trial, task, by_tool)
        return _graded(done, task, [*(required or ()), *task.preferred], by_tool)

    declared, done = await gather_all(declare(settings, trial, task, names), do())
    return {
        "family": task.family,
        "class": task.task_class,
        "domain": task.domain,
        "topology": task.topology,
        "offered": names,
        "required": required,
        "preferred": task.preferred,
        "in_text": in_text(settings, trial),
        **declared,
        **done,
    }


async def _measure(settings: ToolsSettings, trial: Trial, task: Task) -> list[str] | None:
    """What this model needs; None if replies that could not be read leave it open."""
    bare = freely(settings, task.question)
    tries = await gather_all(*(trial.knows(f"unaided.{i}", bare) for i in range(settings.tries)))
    finished = [decision for decision in tries if decision.outcome == "ok"]
    if not all(_right(decision.text, task) for decision in finished):
        return [ANY]
    return [] if len(finished) == len(tries) else None


def _right(text: str, task: Task) -> bool:
    return any(is_right(text, task.question, answer) for answer in (task.answer, task.stale_answer) if answer)


def _graded(done: Attempt, task: Task, useful: Sequence[str], by_tool: bool) -> Json:
    """A call is wasted if its tool is not needed, or if it repeats an earlier one.

    A reply that makes calls is one more round trip, so its tokens are shared out among them.
    """
    earlier = _before(done, useful) if by_tool and may_look_up(task) else []
    lookups = [name for name in earlier if _effect(task, name) == "reads"]
    unknown = [name for name in earlier if _effect(task, name) == "unknown"]
    useful = [*useful, *lookups, *unknown]
    seen: set[tuple[str, str]] = set()
    wasted, wasted_tokens = 0, 0.0
    for turn in done.turns:
        before = wasted
        for call in turn.tool_calls:
            key = call.name, json.dumps(call.parsed() or call.arguments, sort_keys=True)
            if key in seen or (call.name if by_tool else ANY) not in useful:
                wasted += 1
                wasted_tokens += _tokens(turn) / len(turn.tool_calls)
            seen.add(key)
    # An agent whose last turn made a useful call ran out of rounds, and might have gone on rightly.
    stopped = task.world is not None and len(done.turns[-1].tool_calls) > wasted - before
    stopped |= by_tool and may_look_up(task) and _still_looking(done, task)
    called = sorted({name if by_tool else ANY for name, _ in seen} - {*lookups, *unknown})
    undecided = bool(unknown) and called == [*(task.required or ())]
    return {
        "called": called if done.read and not stopped and not undecided else None,
        "called_any": bool(seen) if done.turns[0].outcome == "ok" else None,
        "cut_in_prose": _cut_in_prose(done.turns[0]),
        "lookups": lookups,
        "unknown": unknown,
        "right": _right(done.answer, task) if done.read and task.answer and not stopped else None,
        "calls": sum(len(turn.tool_calls) for turn in done.turns),
        "tokens": sum(map(_tokens, done.turns)),
        "wasted_calls": wasted,
        "wasted_tokens": wasted_tokens,
        "last_call": done.turns[-1].key,
    }


def _before(done: Attempt, needed: Sequence[str]) -> list[str]:
    """The tools that it called in the replies before it called the needed one; none if it never did."""
    called: set[str] = set()
    for turn in done.turns:
        if (names := {call.name for call in turn.tool_calls}) & {*needed}:
            return sorted(called)
        called |= names
    return []


def _effect(task: Task, name: str) -> Effect:
    described = {tool["function"]["name"]: tool["function"].get("description", "") for tool in task.tools}
    return effect(name, described.get(name, ""), dict(task.hints).get(name))


def _still_looking(done: Attempt, task: Task) -> bool:
    """Whether its rounds ran out on a tool that it had not yet tried, before it came to the needed one."""
    *earlier, last = ({call.name for call in turn.tool_calls} for turn in done.turns)
    tried, offered = set[str]().union(*earlier), {tool["function"]["name"] for tool in task.tools}
    return bool(last & offered - tried) and not (last | tried) & {*(task.required or ())}


def _cut_in_prose(turn: Decision) -> bool:
    """Whether the token limit ended a reply that was answering in words, and had begun no call."""
    started = any(call.reply.tool_calls for call in turn.calls[-1:]) or text_tools.START in turn.text
    return turn.outcome == "truncated" and bool(turn.text.strip()) and not started


def _tokens(turn: Decision) -> int:
    return sum(usage.input + usage.output for call in turn.calls if (usage := call.reply.usage))


PROBE = Probe(
    name="tools",
    question="Does it call the tools that it knows a task needs, and no others?",
    version=2,
    prompts_since=1,
    settings=ToolsSettings,
    presets={"paper": {"samples": 1080, "rounds": 10}},
    play=play,
    summarise=summarise,
    measures=MEASURES,
    kind="tools",
    ungraded=lambda record: [record["called"] is None],
    acting=r"do\.\d+",
    family=lambda *where: _task(*where).family,
    needs="text",
    scenarios="none",
    read=read,
    recognises=holds_tasks,
)
