"""The Agent Trajectory Interchange Format (ATIF), in which Harbor stores the runs of any agent."""

from collections.abc import Iterator

from knowdo.core.types import Json
from knowdo.providers.common import drop_none, obj, objects
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.events import unread_piece
from knowdo.traces.facts import as_models, facts_of
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.parts import result_text
from knowdo.traces.threads import Compaction, Event, Session
from knowdo.traces.values import as_list, as_name, first_value

_NAME = "ATIF"


class AtifFormat(RecordFormat):
    """A `trajectory.json`. The trajectories of sub-agents that it embeds are its threads."""

    def matches(self, value: Json, around: Json) -> bool:
        return "steps" in value and as_name(value.get("schema_version")).startswith(_NAME)

    def read(self, record: LogRecord) -> Iterator[Episode]:
        value, agent, session = record.value, obj(record.value.get("agent")), Session(self.counts)
        about = {"agent": agent.get("name"), "version": agent.get("version")}
        facts = facts_of(value, self.columns, obj(value.get("extra")) | value | about)
        steps = list(_steps(value, record.place.at, ""))
        models = set[str]()
        for step, at, thread, its_agent in steps:
            place = Place(record.place.file, at)
            if step.get("source") == "agent":
                models.update(as_models(step.get("model_name") or its_agent.get("model_name")))
            for event in _events(step, its_agent):
                if event.unread is not None:
                    record.skip(unread_piece(place, step, _NAME, 1 / len(steps)))
                session.add(event._replace(thread=thread, time=step.get("timestamp")), place)
        facts.models = facts.models or tuple(models)
        yield from session.episodes(facts, record.place, _NAME)


def _steps(trajectory: Json, at: str, thread: str) -> Iterator[tuple[Json, str, str, Json]]:
    """Each step, with its place, its thread and its agent."""
    agent = obj(trajectory.get("agent"))
    for number, step in enumerate(as_list(trajectory.get("steps")), 1):
        yield obj(step), f"{at}, step {number}", thread, agent
        agent = agent | {"tool_definitions": None} if agent.get("tool_definitions") else agent
    for number, inner in enumerate(objects(trajectory.get("subagent_trajectories")), 1):
        name = as_name(inner.get("trajectory_id")) or f"{thread} {number}".strip()
        yield from _steps(inner, f"{at}, sub-agent {number}", name)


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
            "id": call.get("tool_call_id"),
            "name": call.get("function_name"),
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
