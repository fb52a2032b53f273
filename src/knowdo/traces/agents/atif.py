"""The Agent Trajectory Interchange Format (ATIF), in which Harbor stores the runs of any agent."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from knowdo.core.types import Json
from knowdo.providers.common import drop_none, join_lines, join_unique, obj, objects
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.events import MESSAGE, unread_piece
from knowdo.traces.facts import Facts, as_models, facts_of
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.parts import plain_text, result_text
from knowdo.traces.side_files import trial_file
from knowdo.traces.steps import Fragment, Step, StepKind
from knowdo.traces.threads import SIDE_CHAIN, Compaction, Event, Session
from knowdo.traces.values import MAX_RECORD, as_list, as_name, first_value, parse_json

_NAME = "ATIF"


class AtifFormat(RecordFormat):
    """A `trajectory.json`. The trajectories of sub-agents that it embeds are its threads.

    In a Harbor trial, so are the trajectories beside it, and the trial gives the task and the outcome.
    """

    def matches(self, value: Json, around: Json) -> bool:
        if "steps" not in value or "schema_version" not in value:
            return False
        numbered = any("step_id" in step and "message" in step for step in objects(value["steps"])[:1])
        return numbered or as_name(value["schema_version"]).startswith(_NAME)

    def read(self, record: LogRecord) -> Iterator[Episode | Fragment]:
        trial, label = trial_file(Path(record.place.file)) or (None, "")
        steps = list(_steps(record.value, record.place.at, label))
        facts = Facts() if label else self._facts(record.value, _trial_result(trial) if trial else {})
        facts.models = facts.models or _models(steps)
        session = Session(self.counts)
        for step, at, thread, agent in steps:
            place = Place(record.place.file, at)
            events = [one._replace(thread=thread, time=step.get("timestamp")) for one in _events(step, agent)]
            for event in events:
                if event.unread is not None:
                    record.skip(unread_piece(place, step, _NAME, 1 / len(steps)))
                if not trial:
                    session.add(event, place)
            if trial:  # Its other trajectories are in other files.
                yield Fragment(
                    MESSAGE, Step(StepKind.TRANSCRIPT, place, _NAME, facts, span=str(trial)), events
                )
                facts = Facts()
        if not trial:
            yield from session.episodes(facts, record.place, _NAME)

    def _facts(self, trajectory: Json, result: Json) -> Facts:
        agent, rewards = obj(trajectory.get("agent")), obj(obj(result.get("verifier_result")).get("rewards"))
        about = drop_none(
            agent=agent.get("name"),
            version=agent.get("version"),
            reward=next(iter(rewards.values())) if len(rewards) == 1 else rewards.get("reward"),
            task_id=result.get("task_name"),
            session_id=result.get("trial_name"),
        )
        return facts_of(result | trajectory, self.columns, obj(trajectory.get("extra")) | trajectory | about)


def _trial_result(trial: Path) -> Json:
    """A trial's `result.json`, or else as much of one as the verifier's own files give."""
    if result := obj(_json_in(trial / "result.json")):
        return result
    rewards = _json_in(trial / "verifier/reward.json") or {"reward": _json_in(trial / "verifier/reward.txt")}
    return {"task_name": trial.name.rpartition("__")[0] or None, "verifier_result": {"rewards": rewards}}


def _json_in(path: Path) -> Any:
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= MAX_RECORD:
            return parse_json(path.read_text("utf-8"))
    return None


def _models(steps: list[tuple[Json, str, str, Json]]) -> tuple[str, ...]:
    models = set[str]()
    for step, _, _, agent in steps:
        if step.get("source") == "agent":
            models.update(as_models(step.get("model_name") or agent.get("model_name")))
    return tuple(models)


def _steps(trajectory: Json, at: str, thread: str) -> Iterator[tuple[Json, str, str, Json]]:
    """Each step, with its place, its thread and its agent."""
    agent = obj(trajectory.get("agent"))
    for number, step in _whole_steps(as_list(trajectory.get("steps"))):
        yield step, f"{at}, step {number}", SIDE_CHAIN if _is_aside(step) else thread, agent
        agent = agent | {"tool_definitions": None} if agent.get("tool_definitions") else agent
    for number, inner in enumerate(objects(trajectory.get("subagent_trajectories")), 1):
        name = as_name(inner.get("trajectory_id")) or f"{thread} {number}".strip()
        yield from _steps(inner, f"{at}, sub-agent {number}", name)


def _is_aside(step: Json) -> bool:
    """Whether it is a step of one of Claude Code's sub-agents, which Harbor lists among the others."""
    return bool(obj(step.get("extra")).get("is_sidechain"))


def _whole_steps(steps: list[Any]) -> list[tuple[int, Json]]:
    """The steps and their numbers, with each reply in one step.

    Harbor may make one step of a reply's text and another of its call, as Claude Code logs them apart.
    """
    found: list[tuple[int, Json]] = []
    for number, step in enumerate(map(_with_source, steps), 1):
        if _is_bare_call(step):
            step = step | {"message": ""}
            while found and _is_only_text(text := found[-1][1]) and _is_aside(text) == _is_aside(step):
                found.pop()
                step["message"] = join_lines(plain_text(text.get("message")), step["message"])
                thoughts = (as_name(one.get("reasoning_content")) for one in (text, step))
                step["reasoning_content"] = join_unique(*thoughts)
        found.append((number, step))
    return found


def _with_source(value: Any) -> Json:
    """A step in the standard form. Some writers give a message with a role in place of the step's source."""
    step, message = obj(value), obj(obj(value).get("message"))
    if "source" in step or "role" not in message:
        return step
    source = "agent" if message["role"] == "assistant" else message["role"]
    return message | step | {"source": source, "message": message.get("content")}


def _is_bare_call(step: Json) -> bool:
    """Whether its message is the one that Harbor makes up for a call without text."""
    call = obj((as_list(step.get("tool_calls")) or [None])[0])
    return step.get("message") == f"Executed {call.get('function_name')} {call.get('tool_call_id')}"


def _is_only_text(step: Json) -> bool:
    return step.get("source") == "agent" and not step.get("tool_calls") and not step.get("observation")


def _events(step: Json, agent: Json) -> Iterator[Event]:
    source, extra = step.get("source"), obj(step.get("extra"))
    results = objects(obj(step.get("observation")).get("results"))
    yield Event(tools=agent.get("tool_definitions"))
    if source == "agent":
        yield from _reply(step, results)
    elif source not in ("user", "system"):
        yield Event(unread=step)
    elif obj(extra.get("context_management")).get("boundary") == "replace":
        yield Event(
            compaction=Compaction([{"role": "user", "content": one.get("content")} for one in results])
        )
    else:
        yield Event({"role": source, "content": step.get("message")})
        for content in filter(None, (result.get("content") for result in results)):
            yield Event({"role": "user", "content": content}, role="injected")


def _reply(step: Json, results: list[Json]) -> Iterator[Event]:
    calls = [
        {
            "id": first_value(call, "tool_call_id", "id"),
            "name": first_value(call, "function_name", "name"),
            "arguments": call.get("arguments"),
        }
        for call in map(obj, as_list(step.get("tool_calls")))
    ]
    item = {"role": "assistant", "content": step.get("message")}
    item |= drop_none(reasoning_content=step.get("reasoning_content"), tool_calls=calls or None)
    decided = not step.get("is_copied_context") and step.get("llm_call_count") != 0
    yield Event(item, role="" if decided else "example")
    named = [result.get("source_call_id") for result in results]
    waiting = [call["id"] for call in calls if call["id"] not in named]
    # One screen of a terminal answers all the commands that were typed into it. It goes to the last.
    waiting = waiting[-named.count(None) :]
    for result in results:
        call_id = result.get("source_call_id") or (waiting.pop(0) if waiting else None)
        flags = obj(step.get("extra")) if len(results) == 1 else {}
        failed = first_value(flags | obj(result.get("extra")), "is_error", "tool_result_is_error") is True
        if call_id or result.get("content"):
            content = result_text(result.get("content"))
            yield Event({"role": "tool", "tool_call_id": call_id, "content": content, "is_error": failed})
