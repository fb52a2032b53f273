"""The pi coding agent's sessions, and the events that it prints with `--mode json`.

From version 2 the entries of a session form a tree. The system prompt and the tools are not logged.
"""

from collections.abc import Iterator

from knowdo.core.types import Json
from knowdo.providers.common import obj
from knowdo.traces.events import EventFormat
from knowdo.traces.messages import is_message
from knowdo.traces.threads import Compaction, Event
from knowdo.traces.values import as_name, first_value

_ENTRY_KEYS = frozenset({"type", "id", "parentId", "timestamp", "message"})
_SETTINGS = frozenset({"model_change", "thinking_level_change", "custom", "label", "session_info"})
_TOLD = frozenset({"compaction", "branch_summary", "custom_message"})
_PROGRESS = frozenset(
    {"agent_start", "agent_end", "turn_start", "turn_end", "message_start", "message_update"}
    | {"tool_execution_start", "tool_execution_update", "tool_execution_end"}
    | {"auto_compaction_start", "auto_compaction_end", "auto_retry_start", "auto_retry_end"}
)
"""Printed events, which repeat what `message_end` says."""
_PROGRESS_KEYS = frozenset(
    {"type", "message", "messages", "toolResults", "assistantMessageEvent", "toolCallId", "toolName", "args"}
    | {"partialResult", "result", "isError", "reason", "aborted", "willRetry", "errorMessage", "success"}
    | {"attempt", "maxAttempts", "delayMs", "finalError", "usage"}
)
_INJECTED_ROLES = ("custom", "hookMessage", "branchSummary", "compactionSummary")


class PiFormat(EventFormat):
    """The lines of `~/.pi/agent/sessions/PROJECT/*.jsonl`."""

    name = "pi"
    lists = ("entries", "events")

    def is_event(self, value: Json) -> bool:
        if not isinstance(kind := value.get("type"), str):
            return False
        if kind in ("message", "message_end", "message_start"):
            message = obj(value.get("message"))
            stamped = "parentId" in value or "timestamp" in message
            return stamped and "role" in message and value.keys() <= _ENTRY_KEYS
        if kind in _PROGRESS:
            return value.keys() <= _PROGRESS_KEYS
        if kind == "session":
            return "cwd" in value and "id" in value
        if kind in ("custom", "label"):
            return "parentId" in value and ("customType" in value or "targetId" in value)
        return (kind in _SETTINGS or kind in _TOLD) and "timestamp" in value

    def about(self, value: Json) -> Json:
        if value["type"] == "session":
            return {"session_id": value["id"], "cwd": value["cwd"]}
        message = obj(value.get("message"))
        return {"model": message["model"]} if message.get("model") and message.get("content") else {}

    def events(self, value: Json) -> Iterator[Event]:
        kind, message = value["type"], obj(value.get("message"))
        time = value.get("timestamp") or message.get("timestamp")
        entry = Event(None, as_name(value.get("id")), as_name(value.get("parentId")), time)
        if kind == "session":
            yield Event(
                time=time, opens=True, inherits=bool(first_value(value, "parentSession", "branchedFrom"))
            )
        elif kind == "compaction":
            summary = [{"role": "user", "content": value.get("summary")}]
            yield entry._replace(compaction=Compaction(summary, as_name(value.get("firstKeptEntryId"))))
        elif kind in _TOLD:
            yield _injected(entry, first_value(value, "summary", "content"))
        elif kind in _SETTINGS:
            yield entry
        elif kind not in _PROGRESS:
            yield _message(entry, message)


def _injected(entry: Event, content: object) -> Event:
    return entry._replace(item={"role": "user", "content": content}, role="injected")


def _message(entry: Event, message: Json) -> Event:
    role = message["role"]
    if role == "bashExecution":  # A command that the user ran.
        text = f"$ {as_name(message.get('command'))}\n{as_name(message.get('output'))}"
        return entry if message.get("excludeFromContext") else _injected(entry, text)
    if role in _INJECTED_ROLES:
        return _injected(entry, first_value(message, "summary", "content"))
    if not is_message(message):
        return entry._replace(unread=message)
    if (
        role == "assistant"
        and not message.get("content")
        and message.get("stopReason") in ("error", "aborted")
    ):
        return entry
    return entry._replace(item=message, stamp=as_name(message.get("timestamp")))
