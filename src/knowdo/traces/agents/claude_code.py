"""Claude Code's transcripts, and the `stream-json` output of its command line and its Agent SDK.

Each block of a reply is a line of its own. A sub-agent's lines stand in the session's file, or in a file of
their own with the session's id. The system prompt and the tools' definitions are not logged.
"""

from collections.abc import Iterator

from knowdo.core.types import Json
from knowdo.providers.common import obj
from knowdo.traces.episodes import Place
from knowdo.traces.events import EventFormat
from knowdo.traces.messages import is_message
from knowdo.traces.parts import plain_text
from knowdo.traces.threads import EXCERPT, SIDE_CHAIN, UNIQUE_ID, Compaction, Event
from knowdo.traces.values import as_list, as_name, first_value

_BOOKKEEPING = frozenset(
    {"system", "summary", "progress", "attachment", "queue-operation", "last-prompt", "mode", "tag"}
    | {"file-history-snapshot", "file-history-delta", "attribution-snapshot", "content-replacement"}
    | {"permission-mode", "custom-title", "ai-title", "agent-name", "agent-color", "agent-setting"}
    | {"pr-link", "frame-link", "worktree-state", "task-summary", "speculation-accept", "bridge-session"}
    | {"result", "stream_event", "rate_limit_event", "tool_progress", "tool_use_summary", "auth_status"}
)
"""The kinds of line that hold nothing of the conversation, or only repeat it."""
_OWN_KEYS = frozenset({"parentUuid", "isSidechain", "leafUuid", "isSnapshotUpdate", "parent_tool_use_id"})
_LINE_KEYS = frozenset({"type", "message", "uuid", "promptId", "agentId", "isMeta", *_OWN_KEYS})
"""The keys of a line that say nothing of its session."""
_INJECTED = ("<local-command-", "<system-reminder>", "<bash-std", "<task-notification>")
_INTERRUPTED = "[Request interrupted by user"
_MADE_UP = "<synthetic>"
"""The model of a reply that Claude Code wrote itself, such as the report of an API's error."""


class ClaudeCodeFormat(EventFormat):
    """The lines of a session, such as `~/.claude/projects/PROJECT/SESSION.jsonl`."""

    name = "Claude Code"

    def is_event(self, value: Json) -> bool:
        if not isinstance(kind := value.get("type"), str):
            return "agentType" in value and len(value) < 12  # The .meta.json beside a sub-agent's file.
        if not _OWN_KEYS.isdisjoint(value):
            return True
        if "sessionId" in value:
            return kind in _BOOKKEEPING or (kind in ("user", "assistant") and "uuid" in value)
        if kind == "file-history-snapshot":
            return True
        reports = "subtype" in value or "uuid" in value
        return "session_id" in value and kind in _BOOKKEEPING and reports and "role" not in value

    def stream(self, value: Json, place: Place) -> str:
        return as_name(first_value(value, "sessionId", "session_id"))

    def about(self, value: Json) -> Json:
        message = obj(value.get("message"))
        if not message or value.get("toolUseResult") or message.get("model") == _MADE_UP:
            return {}
        if "model" in message:
            return {"model": message["model"], "session_id": first_value(value, "sessionId", "session_id")}
        return {name: part for name, part in value.items() if name not in _LINE_KEYS}

    def events(self, value: Json) -> Iterator[Event]:
        kind, message = value.get("type"), value.get("message")
        side_chain = (as_name(value.get("agentId")) or SIDE_CHAIN) if value.get("isSidechain") else ""
        thread = as_name(value.get("parent_tool_use_id")) or side_chain
        line = Event(
            None, as_name(value.get("uuid")), as_name(value.get("parentUuid")), value.get("timestamp"), thread
        )
        attachment = obj(value.get("attachment"))
        if value.get("subtype") == "compact_boundary":
            yield line._replace(compaction=Compaction())
        elif attachment.get("type") == "queued_command":  # What the user typed while the agent worked.
            yield line._replace(item={"role": "user", "content": attachment.get("prompt")}, parent="")
        elif kind in _BOOKKEEPING or kind is None:
            if "parentUuid" in value:
                yield line
            if kind == "progress":
                yield from self._quoted(value)
        elif not isinstance(message, dict) or not is_message(item := {"role": kind, **message}):
            yield line._replace(unread=value)
        elif item["role"] != "assistant":
            yield _input(line, item, value)
        elif item.get("model") == _MADE_UP or value.get("isApiErrorMessage"):
            yield line._replace(interrupts=bool(value.get("isApiErrorMessage")))
        else:
            reply = as_name(item.get("id") or value.get("requestId"))
            stamp = f"{reply} {as_name(line.time)}"
            yield line._replace(item=item, reply=reply, stamp=stamp, inherits=len(reply) >= UNIQUE_ID)

    def _quoted(self, value: Json) -> Iterator[Event]:
        """A line of progress may quote a sub-agent's prompt, call or result."""
        data = obj(value.get("data"))
        quoted, agent = obj(data.get("message")), as_name(data.get("agentId") or value.get("parentToolUseID"))
        if agent and quoted.get("type") in ("user", "assistant"):
            for event in self.events(quoted):
                reply = event.reply and event.reply + EXCERPT
                yield event._replace(id="", parent="", thread=agent + EXCERPT, reply=reply)


def _input(line: Event, item: Json, value: Json) -> Event:
    """A user's line, which is a prompt, a tool's result, or something that Claude Code told the model."""
    content = item.get("content")
    if obj((as_list(content) or [None])[0]).get("type") == "tool_result":
        return line._replace(item=item, spawns=as_name(obj(value.get("toolUseResult")).get("agentId")))
    text = plain_text(content).strip()
    flagged = any(map(value.get, ("isMeta", "isCompactSummary", "isSynthetic")))
    injected = flagged or (text.startswith(_INJECTED) and text.endswith(">"))
    return line._replace(
        item=item, role="injected" if injected else "", interrupts=text.startswith(_INTERRUPTED)
    )
