"""Codex's rollouts: the items of the Responses API, one to a line, among lines that repeat them for display.

The oldest rollouts hold bare items, which are read like any messages that are logged one to a line.
"""

import re
from collections.abc import Iterator

from knowdo.core.types import Json
from knowdo.providers.common import obj, objects
from knowdo.traces.events import EventFormat
from knowdo.traces.messages import is_message
from knowdo.traces.parts import plain_text
from knowdo.traces.threads import Compaction, Event
from knowdo.traces.values import as_name, decode_json, first_value

_BOOKKEEPING = frozenset(
    {"event_msg", "turn_context", "world_state", "inter_agent_communication_metadata", "token_usage_record"}
)
_KINDS = _BOOKKEEPING | {"session_meta", "response_item", "compacted", "inter_agent_communication"}
_SILENT_ITEMS = frozenset({"ghost_snapshot", "compaction", "compaction_summary", "context_compaction"})
_OLD_HEADER = frozenset({"id", "timestamp", "instructions", "git", "cwd", "originator", "cli_version"})
_INJECTED = (
    *("<environment_context>", "<user_instructions>", "# AGENTS.md instructions", "<turn_aborted>"),
    *("<user_shell_command>", "<skill>"),
)
_EXIT_CODE = re.compile(r"^(?:Exit code:|Process exited with code) (-?\d+)$", re.M)
_HEAD = 200  # characters of a result in which its exit code is looked for


class CodexFormat(EventFormat):
    """The lines of `~/.codex/sessions/YYYY/MM/DD/rollout-*.jsonl`."""

    name = "Codex"

    def is_event(self, value: Json) -> bool:
        if "payload" in value:
            return as_name(value.get("type")) in _KINDS
        if "instructions" in value:
            return "timestamp" in value and "id" in value and value.keys() <= _OLD_HEADER
        return value.get("record_type") == "state"

    def about(self, value: Json) -> Json:
        kind, payload = value.get("type"), obj(value.get("payload", value))
        if kind == "turn_context":
            return {"model": payload.get("model")}
        if kind != "session_meta" and "instructions" not in value:
            return {}
        shown = {name: payload.get(name) for name in ("cwd", "originator", "cli_version", "model_provider")}
        return shown | {"session_id": payload.get("id")}

    def events(self, value: Json) -> Iterator[Event]:
        kind, payload, time = value.get("type"), obj(value.get("payload", value)), value.get("timestamp")
        if kind == "session_meta" or "instructions" in value:
            yield from _header(payload, time)
        elif kind == "response_item":
            if as_name(payload.get("type")) not in _SILENT_ITEMS:
                yield _item(payload)._replace(time=time)
        elif kind == "compacted":
            summary = objects(payload.get("replacement_history")) or [_user(payload.get("message"))]
            yield Event(compaction=Compaction(summary))
        elif kind == "inter_agent_communication":
            yield Event(_user(payload.get("content")), time=time)
        elif payload.get("type") == "turn_aborted":
            yield Event(interrupts=True)
        elif payload.get("type") == "thread_rolled_back" and isinstance(payload.get("num_turns"), int):
            yield Event(rewinds=payload["num_turns"])


def _user(content: object) -> Json:
    return {"role": "user", "content": plain_text(content)}


def _header(payload: Json, time: object) -> Iterator[Event]:
    """A fork, and a sub-agent, may begin with the history of the session that started it."""
    inherits = bool(payload.get("forked_from_id") or obj(payload.get("source")).get("subagent"))
    yield Event(time=time, opens=True, inherits=inherits, tools=payload.get("dynamic_tools"))
    if text := plain_text(first_value(payload, "base_instructions", "instructions")):
        yield Event({"role": "system", "content": text}, id="instructions")


def _item(item: Json) -> Event:
    kind = as_name(item.get("type"))
    if kind == "agent_message":  # What another agent sent to this one.
        return Event(_user(item.get("content")))
    if kind == "tool_search_output":
        output = {"type": "function_call_output", "call_id": item.get("call_id"), "output": item.get("tools")}
        return Event(output, tools=[tool for one in objects(item.get("tools")) for tool in _tools(one)])
    if kind.endswith("_call"):
        return Event(item if "call_id" in item else {"call_id": item.get("id"), **item})
    if kind.endswith("_call_output"):
        return Event({"call_id": None, **item, "is_error": _has_failed(item.get("output"))})
    if not is_message(item):
        return Event(unread=item)
    injected = item.get("role") == "user" and plain_text(item.get("content")).lstrip().startswith(_INJECTED)
    return Event(item, role="injected" if injected else "")


def _tools(entry: Json) -> list[Json]:
    return objects(entry.get("tools")) if entry.get("type") == "namespace" else [entry]


def _has_failed(output: object) -> bool:
    """Each version of Codex reports a command's exit code in its own way."""
    if isinstance(output, str) and not output.startswith('{"output"'):
        code = _EXIT_CODE.search(output[:_HEAD].partition("\nOutput:")[0])
        return code is not None and code[1] != "0"
    fields = obj(decode_json(output))
    return fields.get("success") is False or bool(obj(fields.get("metadata")).get("exit_code"))
