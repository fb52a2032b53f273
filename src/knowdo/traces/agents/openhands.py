"""OpenHands' events: the actions and observations of versions before 1.0, and the events of its SDK.

Either kind may be a list, a line each, a file each, or the `history` of an evaluation's output.
"""

import re
from collections.abc import Iterator
from pathlib import PurePath

from knowdo.core.types import Json
from knowdo.providers.common import drop_none, join_lines, obj, objects
from knowdo.traces.episodes import Place
from knowdo.traces.events import EventFormat
from knowdo.traces.facts import Facts, facts_of
from knowdo.traces.messages import is_message
from knowdo.traces.parts import plain_text
from knowdo.traces.threads import Compaction, Event
from knowdo.traces.values import as_json_text, as_list, as_name, as_timestamp, first_value

_SOURCES = ("agent", "user", "environment")
_SILENT = frozenset(
    {"null", "change_agent_state", "agent_state_changed", "recall", "condensation_request", "condense"}
    | {"loop_recovery", "loop_detection"}
)
_SILENT_KINDS = frozenset(
    {"ConversationStateUpdateEvent", "ConversationErrorEvent", "CondensationRequest", "PauseEvent"}
    | {"InterruptEvent", "TokenEvent", "StreamingDeltaEvent", "LLMCompletionLogEvent", "HookExecutionEvent"}
    | {"SecurityAnalysisEvent", "CondensationSummaryEvent"}
)
_DELEGATE_FAILED = "Delegator agent encountered an error"
_STILL_RUNNING = -1
_MAX_FORGOTTEN = 100_000


class _OpenHands(EventFormat):
    """What the two kinds of event share: their folders, and the evaluation's output around them."""

    name = "OpenHands"

    def stream(self, value: Json, place: Place) -> str:
        """The conversation's folder, if its events are a file each."""
        if "event" not in place.file:
            return ""
        path = PurePath(place.file)
        return (
            str(path.parent.parent)
            if path.parent.name in ("events", "event_cache") and _is_part(path)
            else ""
        )

    def sort_time(self, value: Json, place: Place) -> float | None:
        """File names such as 2.json and 10.json are not in order."""
        return as_timestamp(value.get("timestamp")) if self.stream(value, place) else None

    def facts(self, record: Json) -> Facts:
        report = obj(record.get("report")) or obj(obj(record.get("test_result")).get("report"))
        model = obj(obj(record.get("metadata")).get("llm_config")).get("model")
        return facts_of(
            record, self.columns, drop_none(resolved=report.get("resolved"), model=model) | record
        )


def _is_part(path: PurePath) -> bool:
    return re.fullmatch(r"[\d-]+|event-\d+-.+", path.stem) is not None


class OpenHandsFormat(_OpenHands):
    """Actions and observations. Each repeats the model's whole response, with all of its calls."""

    def is_event(self, value: Json) -> bool:
        if "args" in value:
            typed = isinstance(value.get("action"), str) and isinstance(value["args"], dict)
        else:
            typed = "extras" in value and isinstance(value.get("observation"), str)
        if not typed or "reward" in value:
            return False
        return "message" in value or ("id" in value and value.get("source") in _SOURCES)

    def about(self, value: Json) -> Json:
        return drop_none(model=obj(obj(value.get("tool_call_metadata")).get("model_response")).get("model"))

    def events(self, value: Json) -> Iterator[Event]:
        event = Event(id=as_name(value.get("id")), time=value.get("timestamp"))
        if value.get("id") == 0:
            yield Event(opens=True)
        if as_name(first_value(value, "action", "observation")) not in _SILENT:
            event = _action(event, value) if "args" in value else _observation(event, value)
            if value.get("action") == "delegate":
                event = event._replace(delegates=as_json_text(value["args"].get("inputs")))
            gave_up = value.get("observation") == "error" and value.get("content") == _DELEGATE_FAILED
            yield event._replace(returns=gave_up or value.get("observation") == "delegate")


def _action(event: Event, value: Json) -> Event:
    action, args, metadata = value["action"], value["args"], obj(value.get("tool_call_metadata"))
    if action == "system":
        return event._replace(
            item={"role": "system", "content": args.get("content")}, tools=args.get("tools")
        )
    if action == "condensation":
        start, end = args.get("forgotten_events_start_id"), args.get("forgotten_events_end_id")
        ranged = isinstance(start, int) and isinstance(end, int)
        ids = (
            range(start, min(end + 1, start + _MAX_FORGOTTEN)) if ranged else args.get("forgotten_event_ids")
        )
        return _condensed(event, args, ids if isinstance(ids, range) else as_list(ids))
    if value.get("source") in ("user", "environment"):
        if action == "message":
            return event._replace(item={"role": "user", "content": args.get("content")})
        return event._replace(item={"role": "user", "content": value.get("message")}, role="injected")
    response = obj(metadata.get("model_response"))
    choice = (objects(response.get("choices")) or [{}])[0]
    if message := obj(choice.get("message")):
        item = {**message, "role": "assistant", "finish_reason": choice.get("finish_reason")}
        calls = (as_name(call.get("id")) for call in objects(message.get("tool_calls")))
        alone = (
            metadata.get("total_calls_in_response") in (None, 1) and len(as_list(item.get("tool_calls"))) < 2
        )
        return event._replace(
            item=item, reply="" if alone else " ".join([as_name(response.get("id")), *calls])
        )
    if action == "message" or (action == "finish" and not metadata):
        text = first_value(args, "content", "final_thought", "thought") or value.get("message")
        return event._replace(item={"role": "assistant", "content": text})
    call = {
        "id": metadata.get("tool_call_id") or (event.id and f"event_{event.id}"),
        "name": metadata.get("function_name") or action,
        "arguments": {name: part for name, part in args.items() if name != "thought"},
    }
    return event._replace(item={"role": "assistant", "content": args.get("thought"), "tool_calls": [call]})


def _observation(event: Event, value: Json) -> Event:
    kind, extras, cause = value["observation"], obj(value["extras"]), as_name(value.get("cause"))
    call_id = obj(value.get("tool_call_metadata")).get("tool_call_id")
    content = value.get("content") or (as_json_text(extras["outputs"]) if extras.get("outputs") else "")
    if kind == "error" and not (call_id or cause or content == _DELEGATE_FAILED):
        # The harness refused a reply that it did not log.
        return event._replace(item={"role": "user", "content": content}, role="injected")
    failed = kind in ("error", "user_rejected") or _has_exit_code(extras)
    item = {"role": "tool", "tool_call_id": call_id or (cause and f"event_{cause}"), "content": content}
    return event._replace(item=item | {"is_error": failed}, cause=cause)


def _has_exit_code(fields: Json) -> bool:
    code = fields.get("exit_code", obj(fields.get("metadata")).get("exit_code"))
    return isinstance(code, int) and code not in (0, _STILL_RUNNING)


def _condensed(event: Event, fields: Json, forgotten: range | list[object]) -> Event:
    summary = [{"role": "user", "content": fields["summary"]}] if fields.get("summary") else []
    return event._replace(compaction=Compaction(summary, forget=frozenset(map(as_name, forgotten))))


class OpenHandsSdkFormat(_OpenHands):
    """Events that have a `kind`. Each call of a reply is an event of its own."""

    def is_event(self, value: Json) -> bool:
        if "source" not in value:  # The base_state.json beside the events holds only settings.
            return "confirmation_policy" in value and "agent" in value
        kind = as_name(value.get("kind"))
        return kind.endswith(("Event", "Observation")) or kind.startswith("Condensation")

    def events(self, value: Json) -> Iterator[Event]:
        kind = as_name(value.get("kind"))
        event = Event(None, as_name(value.get("id")), as_name(value.get("parent_id")), value.get("timestamp"))
        if "source" not in value:
            return
        if kind in _SILENT_KINDS:
            yield event
        elif kind == "SystemPromptEvent":
            text = plain_text([value.get("system_prompt"), value.get("dynamic_context")])
            tools = [*map(_tool, objects(value.get("tools")))]
            yield Event(opens=True)
            yield event._replace(item={"role": "system", "content": text}, tools=tools)
        elif kind == "MessageEvent" and is_message(message := obj(value.get("llm_message"))):
            content = [*as_list(message.get("content")), *as_list(value.get("extended_content"))]
            injected = message.get("role") == "user" and value["source"] != "user"
            item = message | {"content": content or message.get("content")}
            yield event._replace(item=item, role="injected" if injected else "")
        elif kind == "ActionEvent":
            named = {"id": value.get("tool_call_id"), "name": value.get("tool_name")}
            call = obj(value.get("tool_call")) or named | {"arguments": _without_kind(value.get("action"))}
            item = {"role": "assistant", "content": plain_text(value.get("thought")), "tool_calls": [call]}
            item |= {
                name: value[name] for name in ("reasoning_content", "thinking_blocks") if value.get(name)
            }
            yield event._replace(item=item, reply=as_name(value.get("llm_response_id")))
        elif kind in ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation"):
            yield event._replace(item=_result(value))
        elif kind == "ACPToolCallEvent":
            yield from _delegated_call(event, value)
        elif kind == "Condensation":
            yield _condensed(event, value, as_list(value.get("forgotten_event_ids")))
        else:
            yield event._replace(unread=value)


def _without_kind(value: object) -> Json:
    return {name: part for name, part in obj(value).items() if name != "kind"}


def _tool(tool: Json) -> Json:
    """Later versions log a tool's class in place of its name and its schema."""
    if "function" in tool or tool.get("mcp_tool"):
        return obj(tool.get("mcp_tool")) or tool
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", as_name(tool.get("kind")).removesuffix("Tool")).lower()
    return drop_none(
        name=tool.get("name") or name,
        description=tool.get("description"),
        annotations=tool.get("annotations"),
    )


def _result(value: Json) -> Json:
    seen = obj(value.get("observation"))
    text = first_value(seen, "content", "output", "text", "message", "error")
    text = as_json_text(_without_kind(seen)) if seen and text is None else plain_text(text)
    return {
        "role": "tool",
        "tool_call_id": value.get("tool_call_id"),
        "name": value.get("tool_name"),
        "content": join_lines(text, as_name(first_value(value, "error", "rejection_reason"))),
        "is_error": not seen or bool(seen.get("is_error") or seen.get("error")) or _has_exit_code(seen),
    }


def _delegated_call(event: Event, value: Json) -> Iterator[Event]:
    """A call of an agent that OpenHands only drives. It is logged again whenever its status changes."""
    if value.get("status") not in ("pending", "in_progress"):
        call_id, name = value.get("tool_call_id"), first_value(value, "tool_kind", "title")
        call = {"id": call_id, "name": name, "arguments": value.get("raw_input")}
        failed = bool(value.get("is_error")) or value.get("status") == "failed"
        yield event._replace(item={"role": "assistant", "content": None, "tool_calls": [call]})
        yield Event(
            {"role": "tool", "tool_call_id": call_id, "content": value.get("raw_output"), "is_error": failed}
        )
