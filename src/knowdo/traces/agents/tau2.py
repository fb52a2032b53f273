"""The results of tau2-bench, in which the simulated user has tools too."""

from collections.abc import Iterator

from knowdo.core.types import Json
from knowdo.providers.common import drop_none, obj, objects
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.events import unread_piece
from knowdo.traces.facts import facts_of
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.messages import is_message
from knowdo.traces.threads import Event, Session
from knowdo.traces.values import Piece, as_list, first_value

_NAME = "tau2-bench"


class Tau2Format(RecordFormat):
    """A simulation. The `info` of the results around it has the policy, the tools and the model."""

    def matches(self, value: Json, around: Json) -> bool:
        if "reward_info" in value:
            return "task_id" in value and any(
                isinstance(value.get(name), list) for name in ("messages", "ticks")
            )
        return "simulation_index" in value and not value.get("simulations")

    def read(self, record: LogRecord) -> Iterator[Episode]:
        value, info = record.value, obj(record.around.get("info"))
        if "reward_info" not in value:  # The index of a folder that has a file for each simulation.
            return
        messages, environment = as_list(value.get("messages")), obj(info.get("environment_info"))
        if not messages and value.get("ticks"):
            record.skip(
                Piece(f"{record.place}: a voice simulation that holds ticks in place of messages.", 1)
            )
            return
        session = Session(self.counts)
        policy = value.get("policy") or environment.get("policy")
        if policy and not any(obj(message).get("role") == "system" for message in messages[:1]):
            session.add(Event({"role": "system", "content": policy}), record.place)
        for number, message in enumerate(messages, 1):
            place = Place(record.place.file, f"{record.place.at}, message {number}")
            for item in objects(obj(message).get("tool_messages")) or [obj(message)]:
                if not is_message(item):
                    record.skip(unread_piece(place, item, _NAME, 1 / len(messages)))
                    session.add(Event(unread=item), place)
                elif _reaches_agent(item):
                    session.add(Event(item, time=item.get("timestamp")), place)
        about = drop_none(
            reward=obj(value["reward_info"]).get("reward"),
            model=obj(info.get("agent_info")).get("llm"),
            domain=environment.get("domain_name"),
            timestamp=value.get("start_time"),
        )
        facts = facts_of(value, self.columns, value | about)
        signatures = objects(list(obj(environment.get("tool_defs")).values()))
        facts.offer(value.get("tools"), [*map(_tool, signatures)])
        yield from session.episodes(facts, record.place, _NAME)


def _reaches_agent(message: Json) -> bool:
    """The user's calls go to the environment, and their results back to the user."""
    if message.get("role") == "user":
        return not message.get("tool_calls")
    return message.get("requestor") != "user"


def _tool(signature: Json) -> Json:
    return {
        "name": signature.get("name"),
        "description": first_value(signature, "doc", "description"),
        "parameters": first_value(signature, "params", "parameters"),
    }
