"""The events that `codex exec --json` prints, and that Codex's SDK streams.

They are a summary for display. The prompt is not among them, and a call is named by its kind of item.
"""

from collections.abc import Iterator

from knowdo.core.types import Json
from knowdo.providers.common import obj
from knowdo.traces.events import EventFormat
from knowdo.traces.parts import result_text
from knowdo.traces.threads import Event
from knowdo.traces.values import as_json_text, as_name, first_value

_ITEM_EVENTS = ("item.started", "item.updated", "item.completed")
_RUN_EVENTS = ("thread.started", "turn.started", "turn.completed", "turn.failed")
_RUN_KEYS = frozenset({"type", "thread_id", "usage", "error", "timestamp"})
_ARGUMENTS = {
    "command_execution": ("command",),
    "file_change": ("changes",),
    "web_search": ("query", "action"),
    "todo_list": ("items",),
    "collab_tool_call": ("prompt", "receiver_thread_ids"),
    "mcp_tool_call": (),
}
"""By kind of call, the keys of its item that the model chose."""
_FILLED_LATE = ("web_search", "collab_tool_call")
"""The kinds of call whose arguments are whole only when the call has ended."""


class CodexExecFormat(EventFormat):
    """The lines of one run. A file may hold several runs, one after the other."""

    name = "Codex"

    def is_event(self, value: Json) -> bool:
        if (kind := value.get("type")) in _ITEM_EVENTS:
            return isinstance(value.get("item"), dict)
        if kind == "error":
            return value.keys() == {"type", "message"} and isinstance(value["message"], str)
        return kind in _RUN_EVENTS and value.keys() <= _RUN_KEYS

    def about(self, value: Json) -> Json:
        return {"id": value["thread_id"]} if "thread_id" in value else {}

    def events(self, value: Json) -> Iterator[Event]:
        item, ended = obj(value.get("item")), value["type"] == "item.completed"
        kind = as_name(first_value(item, "type", "item_type"))
        if value["type"] in ("thread.started", "turn.started"):
            yield Event(opens=True)
        elif value["type"] == "turn.failed":
            yield Event(interrupts=True)
        elif kind in _ARGUMENTS:
            if ended or kind not in _FILLED_LATE:
                yield from _call(item, kind, ended)
        elif kind == "reasoning":
            if ended:
                summary = [{"type": "summary_text", "text": item.get("text")}]
                yield Event({"type": "reasoning", "summary": summary})
        elif kind in ("agent_message", "assistant_message"):
            if ended:
                # Some calls are not printed, so a message that another follows is not known to lack one.
                yield Event({"role": "assistant", "content": item.get("text"), "phase": "commentary"})
        elif item and kind != "error":
            yield Event(unread=item)


def _call(item: Json, kind: str, ended: bool) -> Iterator[Event]:
    """A call and its result. Each event of an item repeats the call, which counts once by the item's id."""
    id_, name = as_name(item.get("id")), as_name(item.get("tool")) or kind
    arguments = {key: item[key] for key in _ARGUMENTS[kind] if key in item}
    if kind == "mcp_tool_call":
        name, arguments = f"mcp__{as_name(item.get('server'))}__{name}", obj(item.get("arguments"))
    yield Event({"type": "function_call", "call_id": id_, "name": name, "arguments": arguments}, id_)
    if ended != (kind == "todo_list"):  # A list is answered at each change, and ends only with the run.
        output = first_value(item, "aggregated_output", "agents_states")
        output = output or result_text(obj(item.get("result")).get("content"))
        failed = item.get("status") in ("failed", "declined") or bool(
            item.get("exit_code") or item.get("error")
        )
        text = as_name(obj(item.get("error")).get("message")) or as_json_text(output)
        yield Event({"role": "tool", "tool_call_id": id_, "content": text, "is_error": failed})
