"""OpenTelemetry, OpenInference and Langfuse traces.

Each exporter's record is first read into a `_Span`. Its attributes then give the step: a call to a model
with its messages, or a call to a tool with its result.
"""

import base64
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from knowdo.core.types import Json
from knowdo.providers.common import drop_none, obj, objects
from knowdo.traces.chats import EVENT
from knowdo.traces.episodes import Place
from knowdo.traces.facts import OUTCOMES, Columns, Facts, as_models, facts_of
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.messages import (
    ParsedCall,
    ParsedMessage,
    ParsedResult,
    is_cut,
    parse_arguments,
    parse_prompt,
    parse_reply,
    plain_text,
    result_text,
    system_message,
    tool_list,
    unlisted_system,
)
from knowdo.traces.steps import Fragment, Step, StepKind, longest_attribute
from knowdo.traces.values import (
    as_list,
    as_name,
    as_number,
    as_timestamp,
    decode_json,
    first_value,
    is_truncated_json,
)

OTEL, LANGFUSE = "OpenTelemetry", "Langfuse"

_TRACE = ("traceId", "traceID", "trace_id")
_SPAN = ("spanId", "spanID", "span_id")
_START = ("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime")
_END = ("endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{11}=|[A-Za-z0-9+/]{22}==")
_OBSERVATIONS = frozenset(
    {
        "GENERATION",
        "SPAN",
        "EVENT",
        "AGENT",
        "TOOL",
        "CHAIN",
        "RETRIEVER",
        "EVALUATOR",
        "EMBEDDING",
        "GUARDRAIL",
    }
)
_DROPPED = (
    "droppedAttributesCount",
    "dropped_attributes_count",
    "droppedEventsCount",
    "dropped_events_count",
)
_LABELS = ("environment", "release", "version", "userId", "user_id")

REDACTED = "__REDACTED__"

_LISTS = (
    *("gen_ai.prompt.", "gen_ai.completion.", "llm.input_messages.", "llm.output_messages."),
    *("llm.tools.", "llm.request.functions."),
)
_BARE = frozenset({"role", "finish_reason"})
_BLOCKS = (
    "text",
    "input_text",
    "output_text",
    "image",
    "image_url",
    "thinking",
    "reasoning",
    "tool_use",
    "tool_result",
)
_WRAPPERS = frozenset({"message", "tool_call", "message_content", "tool"})
_MAX_PATH = 10

_KINDS = (
    dict.fromkeys(
        ("chat", "generate_content", "text_completion", "call_llm", "llm", "generation"), StepKind.MODEL
    )
    | dict.fromkeys(("execute_tool", "tool"), StepKind.TOOL)
    | dict.fromkeys(("invoke_agent", "invoke_workflow", "agent"), StepKind.AGENT)
    | dict.fromkeys(
        ("embeddings", "embedding", "create_agent", "retriever", "reranker", "trace"), StepKind.OTHER
    )
    | dict.fromkeys(("chain", "span", "event", "evaluator", "guardrail"), StepKind.OTHER)
)
_KIND_KEYS = (
    *("langfuse.observation.type", "openinference.span.kind", "gen_ai.operation.name"),
    *("traceloop.span.kind", "llm.request.type"),
)
_SESSIONS = (
    *("gen_ai.conversation.id", "session.id", "langfuse.session.id", "gcp.vertex.agent.session_id"),
    "traceloop.association.properties.session_id",
)
_MODELS = (
    "langfuse.observation.model.name",
    "gen_ai.response.model",
    "llm.model_name",
    "gen_ai.request.model",
)
_INPUTS = ("gen_ai.input.messages", "langfuse.observation.input")
_OUTPUTS = ("gen_ai.output.messages", "langfuse.observation.output")
_RAW_INPUTS = ("gen_ai.prompt", "gcp.vertex.agent.llm_request", "input.value")
_RAW_OUTPUTS = ("gen_ai.completion", "gen_ai.output", "gcp.vertex.agent.llm_response", "output.value")
_ARGUMENTS = (
    *("gen_ai.tool.call.arguments", "gen_ai.tool.args", "gcp.vertex.agent.tool_call_args", "tool_arguments"),
    *("langfuse.observation.input", "input.value", "traceloop.entity.input"),
)
_RESULTS = (
    *("gen_ai.tool.call.result", "gen_ai.output", "gcp.vertex.agent.tool_response", "tool_response"),
    *("langfuse.observation.output", "output.value", "traceloop.entity.output"),
)
_CALL_ATTRIBUTES = (
    *(*_INPUTS, *_OUTPUTS, "gen_ai.prompt", "gen_ai.completion", "gen_ai.request.model"),
    *("llm.input_messages", "llm.output_messages", "gcp.vertex.agent.llm_request"),
)
_CONTENT = ("gen_ai.", "llm.", "input.", "output.", "langfuse.observation.", "gcp.vertex.", "openinference.")
_PLUMBING = (*_CONTENT, "otel.", "telemetry.", "tool", "span.", "traceloop.entity.")
_PAYLOADS = ("gen_ai.event.content", "message", "tool_calls")
_HIDDEN = (REDACTED, "{}", "null")


class SpanFormat(RecordFormat):
    """OpenTelemetry spans and log records, with GenAI or OpenInference attributes."""

    def matches(self, value: Json, around: Json) -> bool:
        return "messages" not in value and _is_span(value)

    def read(self, record: LogRecord) -> Iterator[Step | Fragment]:
        value, file = record.value, record.place.file
        span, event = _otel_span(value), _log_event(value)
        if event is None:
            yield _step(span, file, _resource(value, record.around), self.columns)
        elif event[0].startswith("gen_ai."):
            start = as_timestamp(
                first_value(value, "timeUnixNano", "timestamp", "observedTimeUnixNano", "observed_timestamp")
            )
            place, facts = Place(file, f"span {span.id}"), Facts(name=span.trace, time=start)
            step = Step(StepKind.MODEL, place, span.format, facts, span.trace, span.id, start=start)
            yield Fragment(EVENT, step, *_event_messages([event]))


class LangfuseFormat(RecordFormat):
    """Langfuse's traces, observations and scores."""

    def matches(self, value: Json, around: Json) -> bool:
        return "messages" not in value and _is_langfuse(value)

    def children(self, value: Json) -> Iterable[Json]:
        return filter(_is_langfuse, objects(value.get("observations")) + objects(value.get("scores")))

    def read(self, record: LogRecord) -> Iterator[Step]:
        yield _step(_langfuse_span(record.value, self.columns), record.place.file, {}, self.columns)


class _Span(NamedTuple):
    """A span in no exporter's own spelling."""

    trace: str
    id: str
    parent: str
    name: str
    start: float | None
    end: float | None
    attributes: Json
    events: list[tuple[str, Json]]
    error: str | None = None
    """The status message, if it failed."""
    format: str = OTEL
    dropped: bool = False
    """The exporter says that it left out attributes or events."""


def _is_span(record: Json) -> bool:
    inner = obj(record.get("context")) or record
    return (
        first_value(inner, *_SPAN) is not None
        and first_value(inner, *_TRACE) is not None
        and not record.keys().isdisjoint(("attributes", "tags", "kind", "operationName", "body", _START[0]))
    )


def _log_event(record: Json) -> tuple[str, Json] | None:
    """The name and the payload of a log record, or None for a span."""
    if "body" not in record and "eventName" not in record and "event_name" not in record:
        return None
    attributes = _attributes(record.get("attributes"))
    name = as_name(first_value(record, "eventName", "event_name") or attributes.get("event.name"))
    return name, attributes | obj(decode_json(_otlp_value(record.get("body"))))


def _id(value: Any, width: int) -> str:
    if isinstance(value, int):
        return f"{value:0{width}x}" if value else ""
    text = as_name(value).removeprefix("0x")
    text = base64.b64decode(text).hex() if _BASE64.fullmatch(text) else text
    return text if text.strip("0") else ""


def _otlp_value(value: Any) -> Any:
    """The value inside OTLP's typed wrapper, such as `{"stringValue": ...}`."""
    if not isinstance(value, dict) or len(value) != 1:
        return value
    ((kind, inner),) = value.items()
    if kind == "stringValue":
        return inner
    if kind in ("arrayValue", "array_value"):
        return [_otlp_value(item) for item in as_list(obj(inner).get("values"))]
    if kind in ("kvlistValue", "kvlist_value"):
        return _attributes(obj(inner).get("values"))
    if kind in ("intValue", "int_value") and re.fullmatch(r"-?[0-9]{1,20}", as_name(inner)):
        return int(as_name(inner))
    return inner if kind.endswith(("Value", "_value")) else value


def _attributes(value: Any) -> Json:
    if isinstance(value, dict):
        return value
    return {as_name(pair.get("key")): _otlp_value(pair.get("value")) for pair in objects(value)}


def _resource(record: Json, around: Json) -> Json:
    return _attributes(obj(record.get("resource") or around.get("resource")).get("attributes"))


def _otel_span(record: Json) -> _Span:
    inner = obj(record.get("context")) or record
    attributes = _attributes(first_value(record, "attributes", "tags"))
    parent = first_value(record, "parentSpanId", "parent_span_id", "parentSpanID", "parent_id")
    if parent is None:
        parent = first_value(
            obj(record.get("parent")) or (objects(record.get("references")) or [{}])[0], *_SPAN
        )
    start, end = as_timestamp(first_value(record, *_START)), as_timestamp(first_value(record, *_END))
    if start and not end and (duration := as_number(record.get("duration"))):
        end = start + duration / 1e6
    events = []
    for event in objects(first_value(record, "events", "logs")):
        fields = _attributes(first_value(event, "attributes", "fields"))
        events.append((as_name(event.get("name") or fields.get("event")), fields))
    status = obj(record.get("status"))
    code = as_name(first_value(status, "code", "status_code") or attributes.get("otel.status_code")).upper()
    failed = code in ("2", "ERROR", "STATUS_CODE_ERROR") or attributes.get("error") is True
    message = as_name(
        first_value(status, "message", "description") or attributes.get("otel.status_description")
    )
    error = message if failed or attributes.get("error.type") else None
    name = as_name(first_value(record, "name", "operationName"))
    trace, id_ = _id(first_value(inner, *_TRACE), 32), _id(first_value(inner, *_SPAN), 16)
    dropped = any(as_number(record.get(key) or attributes.get(f"otel.{key}")) for key in _DROPPED)
    return _Span(trace, id_, _id(parent, 16), name, start, end, attributes, events, error, OTEL, dropped)


def _is_langfuse(record: Json) -> bool:
    """Whether it is an observation, a score or a trace of Langfuse's."""
    if "id" not in record:
        return False
    if "traceId" in record or "trace_id" in record:
        score = "value" in record and ("dataType" in record or "data_type" in record)
        return score or (
            as_name(record.get("type")) in _OBSERVATIONS and first_value(record, *_START) is not None
        )
    marks = ("projectId", "project_id", "observations", "htmlPath")
    return "timestamp" in record and not record.keys().isdisjoint(marks) and _is_trace(record)


def _is_trace(record: Json) -> bool:
    return isinstance(record.get("observations"), list) or "bookmarked" in record or "tags" in record


def _langfuse_span(record: Json, columns: Columns) -> _Span:
    """A Langfuse record as a span, with the attributes that Langfuse itself sends over OTLP."""
    metadata = obj(decode_json(record.get("metadata")))
    trace, id_ = as_name(first_value(record, *_TRACE)), as_name(record.get("id"))
    mapped = {name.partition(".")[0] for names in columns.values() for name in names}
    attributes = obj(decode_json(metadata.get("attributes"))) | drop_none(
        **{name: record.get(name) for name in (*_LABELS, *mapped)},
    )
    attributes["metadata"] = metadata
    if session := first_value(record, "sessionId", "session_id"):
        attributes["session.id"] = session
    name = as_name(record.get("name"))
    if trace and "value" in record:
        wanted = name in columns.get("reward", ()) or name.lower() in OUTCOMES
        return _Span(
            trace, id_, id_, name, None, None, {name: record["value"]} if wanted else {}, [], None, LANGFUSE
        )
    if trace:
        own = {
            "type": as_name(record.get("type")).lower(),
            "input": record.get("input"),
            "output": record.get("output"),
            "model.name": first_value(record, "model", "providedModelName", "provided_model_name"),
        }
        attributes |= {f"langfuse.observation.{name}": value for name, value in own.items()}
    else:
        attributes.pop("openinference.span.kind", None)
        attributes["langfuse.observation.type"] = "trace"
    start, end = (
        as_timestamp(first_value(record, *_START, "timestamp")),
        as_timestamp(first_value(record, *_END)),
    )
    parent = as_name(first_value(record, "parentObservationId", "parent_observation_id"))
    error = (
        as_name(first_value(record, "statusMessage", "status_message"))
        if record.get("level") == "ERROR"
        else None
    )
    return _Span(
        trace or id_, id_ if trace else "trace", parent, name, start, end, attributes, [], error, LANGFUSE
    )


def _indexed_lists(attributes: Json) -> dict[str, list[Json]]:
    """The lists that keys such as `gen_ai.prompt.3.role` spell out. An index only sets the order."""
    trees: dict[str, Json] = {}
    for name, value in attributes.items():
        if not name.startswith(_LISTS) or value == REDACTED:
            continue
        prefix = next(prefix for prefix in _LISTS if name.startswith(prefix))
        path = [part for part in name[len(prefix) :].split(".", _MAX_PATH) if part not in _WRAPPERS]
        if len(path) < 2 or not path[0].isdecimal():
            continue
        node = trees.setdefault(prefix[:-1], {})
        for part in path[:-1]:
            if not isinstance(node.get(part), _Node):
                node[part] = _Node()
            node = node[part]
        node[path[-1]] = value
    lists = {name: objects(_tree_to_json(_Node(tree))) for name, tree in trees.items()}
    return {name: items for name, items in lists.items() if any(item.keys() - _BARE for item in items)}


class _Node(dict[str, Any]):
    """An object that dotted keys spell out, as opposed to one that is an attribute's value."""


def _tree_to_json(node: Any) -> Any:
    if not isinstance(node, _Node):
        return node
    if all(name.isdecimal() for name in node):
        return [_tree_to_json(node[name]) for name in sorted(node, key=lambda name: (len(name), name))]
    found = {name: _tree_to_json(value) for name, value in node.items()}
    # Instrumentations write a list of blocks into `content` as JSON.
    blocks = objects(decode_json(found.get("content"))) if found.get("role") != "tool" else []
    if blocks and all(block.get("type") in _BLOCKS for block in blocks):
        found["content"] = blocks
    return found


def _step(span: _Span, file: str, resource: Json, columns: Columns) -> Step:
    attributes = span.attributes
    for name, payload in span.events:
        if name.startswith(("gen_ai.content.", "gen_ai.client.inference")):
            attributes = attributes | payload
    kind = _kind(attributes, span.events)
    format_ = (
        "OpenInference" if span.format == OTEL and "openinference.span.kind" in attributes else span.format
    )
    facts = _facts(span, kind, resource, columns)
    step = Step(kind, Place(file, f"span {span.id}"), format_, facts, span.trace, span.id, span.parent)
    step.start, step.end, step.failed = span.start, span.end, span.error is not None
    step.name = as_name(first_value(attributes, "gen_ai.agent.name", "agent.name")) or span.name
    if kind == StepKind.TOOL:
        step.tool = _tool(span)
    elif kind == StepKind.MODEL:
        _read_call(step, attributes, span.events)
    elif kind == StepKind.AGENT and _OUTPUTS[0] in attributes:
        _read_messages(step, attributes.get(_INPUTS[0]), attributes[_OUTPUTS[0]])
    step.longest = longest_attribute(attributes)
    for message in step.reply:
        message.partial |= span.dropped
    return step


def _kind(attributes: Json, events: list[tuple[str, Json]]) -> StepKind:
    for name in _KIND_KEYS:
        if (kind := _KINDS.get(as_name(attributes.get(name)).lower())) is not None:
            return kind
    if "gen_ai.tool.name" in attributes:
        return StepKind.TOOL
    modelled = any(name.startswith(_CALL_ATTRIBUTES) for name in attributes) or any(
        _is_message_event(n) for n, _ in events
    )
    return StepKind.MODEL if modelled else StepKind.OTHER


def _facts(span: _Span, kind: StepKind, resource: Json, columns: Columns) -> Facts:
    attributes = resource | span.attributes if resource else span.attributes
    shown = {name: value for name, value in attributes.items() if not name.startswith(_PLUMBING)}
    facts = facts_of(attributes, columns, shown)
    if kind == StepKind.TOOL or (kind == StepKind.OTHER and span.parent):
        facts.fields = {}
    if not columns.get("episode"):
        trace = facts.session == as_name(shown.get("trace_id"))
        facts.session = as_name(first_value(attributes, *_SESSIONS)) or ("" if trace else facts.session)
    if not columns.get("time"):
        facts.time = span.start
    if not columns.get("model"):
        facts.models = as_models(first_value(attributes, *_MODELS)) if kind == StepKind.MODEL else ()
    facts.name = span.trace
    return facts


def _tool(span: _Span) -> tuple[ParsedCall, ParsedResult]:
    attributes = span.attributes
    id_ = as_name(first_value(attributes, "gen_ai.tool.call.id", "tool.id", "tool_call.id"))
    name = as_name(first_value(attributes, "gen_ai.tool.name", "tool.name", "traceloop.entity.name"))
    name = name or span.name.removeprefix("execute_tool ")
    arguments, output = first_value(attributes, *_ARGUMENTS), first_value(attributes, *_RESULTS)
    text = span.error or None if output in (None, REDACTED) else result_text(output)
    failed = span.error is not None or (
        "isError" in (text or "") and obj(decode_json(output)).get("isError") is True
    )
    call = ParsedCall(id_, name, "" if arguments in (None, REDACTED) else parse_arguments(arguments))
    return call, ParsedResult(id_, name, text, failed, partial=span.dropped and output is None)


def _read_messages(step: Step, prompt: Any, reply: Any, choices: bool = False) -> None:
    """Set the step's prompt and reply. If either is JSON that was cut short, the reply is marked partial."""
    no_prompt, no_reply = is_truncated_json(prompt), is_truncated_json(reply)
    step.prompt = [] if no_prompt else parse_prompt(prompt)
    step.reply = [ParsedMessage("assistant")] if no_reply else parse_reply(reply, choices)
    for message in step.reply:
        message.partial |= no_prompt or no_reply


def _read_call(step: Step, attributes: Json, events: list[tuple[str, Json]]) -> None:
    def pick(names: Iterable[str]) -> Any:
        values = (attributes.get(name) for name in names)
        return next((value for value in values if value and value not in _HIDDEN), None)

    lists = _indexed_lists(attributes)
    asked, answered = _event_messages(events)
    prompt = pick(_INPUTS) or lists.get("gen_ai.prompt") or lists.get("llm.input_messages") or asked
    reply = pick(_OUTPUTS) or lists.get("gen_ai.completion") or lists.get("llm.output_messages") or answered
    prompt, reply = decode_json(prompt or pick(_RAW_INPUTS)), reply or pick(_RAW_OUTPUTS)
    _read_messages(step, prompt, reply, (as_number(attributes.get("gen_ai.request.choice.count")) or 1) > 1)
    if any(is_truncated_json(fields.get(key)) for _, fields in events for key in _PAYLOADS):
        step.reply = step.reply or [ParsedMessage("assistant")]
        step.reply[-1].partial = True
    if plain_text(system := decode_json(attributes.get("gen_ai.system_instructions"))):
        step.prompt.insert(0, system_message(system))
    step.system = unlisted_system(prompt, step.prompt)
    if step.reply:
        reason = decode_json(first_value(attributes, "gen_ai.response.finish_reasons", "llm.finish_reason"))
        step.reply[-1].cut |= step.failed or is_cut((as_list(reason) or [reason])[0])
    step.reply_id = as_name(attributes.get("gen_ai.response.id"))
    schemas = [tool.get("json_schema") for tool in lists.get("llm.tools", ())]
    definitions = attributes.get("gen_ai.tool.definitions") or lists.get("llm.request.functions") or schemas
    step.facts.offer(definitions, tool_list(prompt))


def _is_message_event(name: str) -> bool:
    return name == "gen_ai.choice" or (name.startswith("gen_ai.") and name.endswith(".message"))


def _event_messages(events: Iterable[tuple[str, Json]]) -> tuple[list[Any], list[Any]]:
    """The prompt and the reply that events hold."""
    prompt: list[Any] = []
    reply: list[Any] = []
    for name, fields in events:
        body = fields | obj(decode_json(fields.get("gen_ai.event.content")))
        if name == "gen_ai.choice":
            message = decode_json(body.get("message"))
            message = message if isinstance(message, dict) else {"content": message or body.get("content")}
            if (
                not as_number(body.get("index"))
                and first_value(message, "content", "tool_calls", "parts") is not None
            ):
                reply.append({"role": "assistant", "finish_reason": body.get("finish_reason"), **message})
        elif _is_message_event(name) and first_value(body, "content", "tool_calls") is not None:
            prompt.append({**body, "role": name.split(".")[1]})
        elif name.startswith("gen_ai.client.inference"):
            prompt += as_list(decode_json(body.get(_INPUTS[0])))
            reply += as_list(decode_json(body.get(_OUTPUTS[0])))
    return prompt, reply
