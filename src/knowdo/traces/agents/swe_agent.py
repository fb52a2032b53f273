"""The trajectories of SWE-agent and mini-swe-agent. `actions.py` reads the commands in their text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from knowdo.core.types import Json
from knowdo.providers.common import drop_none, obj, objects
from knowdo.traces.actions import MINI_SWE_AGENT, SHELL_TOOL, SWE_AGENT, has_failed
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.events import unread_piece
from knowdo.traces.facts import facts_of
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.messages import is_message
from knowdo.traces.parts import plain_text
from knowdo.traces.threads import Event, Session
from knowdo.traces.values import as_list, as_name, decode_json, first_value

_REFUSED = "Replies that mini-swe-agent refused for their form and left out of its history"
_FORCED_EXIT = re.compile(r"Exit due to ")
"""How SWE-agent begins the reply that it writes itself when it stops a run."""


class _Trajectory(RecordFormat):
    def _episodes(
        self, record: LogRecord, messages: Sequence[Iterable[Event]], model: object, name: str
    ) -> Iterator[Episode]:
        """The episode of the events that each message gives."""
        value, session = record.value, Session(self.counts, name)
        for number, events in enumerate(messages, 1):
            place = Place(record.place.file, f"{record.place.at}, message {number}")
            for event in events:
                if not is_message(event.item):
                    record.skip(unread_piece(place, event.item, name, 1 / len(messages)))
                session.add(event, place)
        info = obj(value.get("info"))
        about = drop_none(model=model, exit_status=info.get("exit_status"), resolved=info.get("resolved"))
        facts = facts_of(value, self.columns, about | value)
        stem, suffix, _ = PurePath(record.place.file).name.partition(".traj")
        facts.task = facts.task or (stem if suffix and not self.columns.get("task") else "")
        facts.offer([SHELL_TOOL] if name == MINI_SWE_AGENT else None)
        yield from session.episodes(facts, record.place, name)


class SweAgentFormat(_Trajectory):
    """A `.traj` file. Its `history` is what the model saw, and its `trajectory` lists the steps again."""

    def matches(self, value: Json, around: Json) -> bool:
        if "environment" not in value and "info" not in value:
            return False
        steps = objects(as_list(value.get("trajectory"))[:1])
        return bool(steps) and steps[0].keys() >= {"action", "observation", "response"}

    def read(self, record: LogRecord) -> Iterator[Episode]:
        for number, run in enumerate(objects(record.value.get("attempts")) or [record.value], 1):
            at = record.place.at if run is record.value else f"{record.place.at}, attempt {number}"
            steps = objects(run.get("trajectory"))
            history = [*map(obj, as_list(run.get("history")))] or [m for s in steps for m in _of_step(s)]
            last = history[-1] if history else {}
            if steps and last.get("action") and last["action"] == steps[-1].get("action"):
                # The run ends before the last result joins the history.
                history.append({"role": "tool", "content": as_name(steps[-1].get("observation"))})
            model = obj(obj(obj(decode_json(run.get("replay_config"))).get("agent")).get("model")).get("name")
            its = record._replace(value=run, place=Place(record.place.file, at))
            yield from self._episodes(its, [[_event(message)] for message in history], model, SWE_AGENT)


def _of_step(step: Json) -> Iterator[Json]:
    yield {"role": "assistant", "content": step.get("response"), "action": step.get("action")}
    yield {"role": "user", "content": step.get("observation") or ""}


def _event(message: Json) -> Event:
    if message.get("role") == "assistant":
        forced = _FORCED_EXIT.match(as_name(first_value(message, "thought", "content")))
        item = message | {"action": ""} if forced else message
        return Event(item, role="example" if forced or message.get("is_demo") else "")
    ids = as_list(message.get("tool_call_ids"))
    item = message | {"tool_call_id": ids[0]} if ids else message
    return Event(item, role="injected" if message.get("is_demo") and message.get("role") == "user" else "")


class MiniSweAgentFormat(_Trajectory):
    """A `.traj.json` file, whose replies hold commands as text, as calls, or as Responses items."""

    def matches(self, value: Json, around: Json) -> bool:
        return "messages" in value and as_name(value.get("trajectory_format")).startswith(MINI_SWE_AGENT)

    def read(self, record: LogRecord) -> Iterator[Episode]:
        config = obj(obj(record.value.get("info")).get("config"))
        messages = [self._events(obj(message)) for message in as_list(record.value["messages"])]
        return self._episodes(record, messages, obj(config.get("model")).get("model_name"), MINI_SWE_AGENT)

    def _events(self, message: Json) -> Iterator[Event]:
        extra = obj(message.get("extra"))
        time = extra.get("timestamp") or message.get("timestamp")
        if extra.get("interrupt_type") == "FormatError":
            self.counts[_REFUSED] += 1
            yield Event(message, role="injected")
        elif message.get("object") == "response":
            yield from (Event(item, time=time) for item in objects(message.get("output")))
        elif message.get("role") == "tool" or message.get("type") == "function_call_output":
            failed = extra.get("returncode") or has_failed(
                plain_text(first_value(message, "content", "output"))
            )
            yield Event(message | {"is_error": bool(failed)})
        elif message.get("role") != "exit":
            yield Event(message, time=time)
