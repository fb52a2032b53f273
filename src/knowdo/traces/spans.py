"""The spans of any exporter, and what their attributes say about a call to a model or a tool."""

import base64
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from knowdo.core.types import Json
from knowdo.providers.common import obj, objects, present
from knowdo.traces import truncation as cuts
from knowdo.traces.episodes import Place
from knowdo.traces.facts import OUTCOMES, Columns, Facts, facts_of, models
from knowdo.traces.messages import (
    Message,
    Result,
    Use,
    arguments_of,
    is_cut,
    offered,
    plain,
    prompt_of,
    reply_of,
    result_text,
    tools_of,
)
from knowdo.traces.steps import Kind, Step
from knowdo.traces.values import decoded, first, listed, moment, number, word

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


class Span(NamedTuple):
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


def is_span(record: Json) -> bool:
    inner = obj(record.get("context")) or record
    return (
        first(inner, *_SPAN) is not None
        and first(inner, *_TRACE) is not None
        and not record.keys().isdisjoint(("attributes", "tags", "kind", "operationName", "body", _START[0]))
    )


def event_of(record: Json) -> tuple[str, Json] | None:
    """The name and the payload of a log record."""
    if "body" not in record and "eventName" not in record and "event_name" not in record:
        return None
    attributes = _attributes(record.get("attributes"))
    name = word(first(record, "eventName", "event_name") or attributes.get("event.name"))
    return name, attributes | obj(decoded(_any(record.get("body"))))


def _id(value: Any, width: int) -> str:
    if isinstance(value, int):
        return f"{value:0{width}x}" if value else ""
    text = word(value).removeprefix("0x")
    text = base64.b64decode(text).hex() if _BASE64.fullmatch(text) else text
    return text if text.strip("0") else ""


def _any(value: Any) -> Any:
    """What OTLP wraps in an object that names its type."""
    if not isinstance(value, dict) or len(value) != 1:
        return value
    ((kind, inner),) = value.items()
    if kind == "stringValue":
        return inner
    if kind in ("arrayValue", "array_value"):
        return [_any(item) for item in listed(obj(inner).get("values"))]
    if kind in ("kvlistValue", "kvlist_value"):
        return _attributes(obj(inner).get("values"))
    if kind in ("intValue", "int_value") and re.fullmatch(r"-?[0-9]{1,20}", word(inner)):
        return int(word(inner))
    return inner if kind.endswith(("Value", "_value")) else value


def _attributes(value: Any) -> Json:
    if isinstance(value, dict):
        return value
    return {word(pair.get("key")): _any(pair.get("value")) for pair in objects(value)}


def resource_of(record: Json, around: Json) -> Json:
    return _attributes(obj(record.get("resource") or around.get("resource")).get("attributes"))


def span_of(record: Json) -> Span:
    inner = obj(record.get("context")) or record
    attributes = _attributes(first(record, "attributes", "tags"))
    parent = first(record, "parentSpanId", "parent_span_id", "parentSpanID", "parent_id")
    if parent is None:
        parent = first(obj(record.get("parent")) or (objects(record.get("references")) or [{}])[0], *_SPAN)
    start, end = moment(first(record, *_START)), moment(first(record, *_END))
    if start and not end and (duration := number(record.get("duration"))):
        end = start + duration / 1e6
    events = []
    for event in objects(first(record, "events", "logs")):
        fields = _attributes(first(event, "attributes", "fields"))
        events.append((word(event.get("name") or fields.get("event")), fields))
    status = obj(record.get("status"))
    code = word(first(status, "code", "status_code") or attributes.get("otel.status_code")).upper()
    failed = code in ("2", "ERROR", "STATUS_CODE_ERROR") or attributes.get("error") is True
    message = word(first(status, "message", "description") or attributes.get("otel.status_description"))
    error = message if failed or attributes.get("error.type") else None
    name = word(first(record, "name", "operationName"))
    trace, id_ = _id(first(inner, *_TRACE), 32), _id(first(inner, *_SPAN), 16)
    dropped = any(number(record.get(key) or attributes.get(f"otel.{key}")) for key in _DROPPED)
    return Span(trace, id_, _id(parent, 16), name, start, end, attributes, events, error, OTEL, dropped)


def is_langfuse(record: Json) -> bool:
    """An observation, a score or a trace."""
    if "id" not in record:
        return False
    if "traceId" in record or "trace_id" in record:
        score = "value" in record and ("dataType" in record or "data_type" in record)
        return score or (word(record.get("type")) in _OBSERVATIONS and first(record, *_START) is not None)
    marks = ("projectId", "project_id", "observations", "htmlPath")
    return "timestamp" in record and not record.keys().isdisjoint(marks) and _is_trace(record)


def _is_trace(record: Json) -> bool:
    return isinstance(record.get("observations"), list) or "bookmarked" in record or "tags" in record


def langfuse_span(record: Json, columns: Columns) -> Span:
    """With the attributes that Langfuse itself uses over OTLP."""
    metadata = obj(decoded(record.get("metadata")))
    trace, id_ = word(first(record, *_TRACE)), word(record.get("id"))
    mapped = {name.partition(".")[0] for names in columns.values() for name in names}
    attributes = obj(decoded(metadata.get("attributes"))) | present(
        **{name: record.get(name) for name in (*_LABELS, *mapped)},
    )
    attributes["metadata"] = metadata
    if session := first(record, "sessionId", "session_id"):
        attributes["session.id"] = session
    name = word(record.get("name"))
    if trace and "value" in record:
        wanted = name in columns.get("reward", ()) or name.lower() in OUTCOMES
        return Span(
            trace, id_, id_, name, None, None, {name: record["value"]} if wanted else {}, [], None, LANGFUSE
        )
    if trace:
        own = {
            "type": word(record.get("type")).lower(),
            "input": record.get("input"),
            "output": record.get("output"),
            "model.name": first(record, "model", "providedModelName", "provided_model_name"),
        }
        attributes |= {f"langfuse.observation.{name}": value for name, value in own.items()}
    else:
        attributes.pop("openinference.span.kind", None)
        attributes["langfuse.observation.type"] = "trace"
    start, end = moment(first(record, *_START, "timestamp")), moment(first(record, *_END))
    parent = word(first(record, "parentObservationId", "parent_observation_id"))
    error = word(first(record, "statusMessage", "status_message")) if record.get("level") == "ERROR" else None
    return Span(
        trace or id_, id_ if trace else "trace", parent, name, start, end, attributes, [], error, LANGFUSE
    )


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


def indexed(attributes: Json) -> dict[str, list[Json]]:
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
    lists = {name: objects(_listed(_Node(tree))) for name, tree in trees.items()}
    return {name: items for name, items in lists.items() if any(item.keys() - _BARE for item in items)}


class _Node(dict[str, Any]):
    pass


def _listed(node: Any) -> Any:
    if not isinstance(node, _Node):
        return node
    if all(name.isdecimal() for name in node):
        return [_listed(node[name]) for name in sorted(node, key=lambda name: (len(name), name))]
    found = {name: _listed(value) for name, value in node.items()}
    # Instrumentations write a list of blocks into `content` as JSON.
    blocks = objects(decoded(found.get("content"))) if found.get("role") != "tool" else []
    if blocks and all(block.get("type") in _BLOCKS for block in blocks):
        found["content"] = blocks
    return found


_KINDS = (
    dict.fromkeys(
        ("chat", "generate_content", "text_completion", "call_llm", "llm", "generation"), Kind.MODEL
    )
    | dict.fromkeys(("execute_tool", "tool"), Kind.TOOL)
    | dict.fromkeys(("invoke_agent", "invoke_workflow", "agent"), Kind.AGENT)
    | dict.fromkeys(("embeddings", "embedding", "create_agent", "retriever", "reranker", "trace"), Kind.OTHER)
    | dict.fromkeys(("chain", "span", "event", "evaluator", "guardrail"), Kind.OTHER)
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
_OF_A_CALL = (
    *(*_INPUTS, *_OUTPUTS, "gen_ai.prompt", "gen_ai.completion", "gen_ai.request.model"),
    *("llm.input_messages", "llm.output_messages", "gcp.vertex.agent.llm_request"),
)
_CONTENT = ("gen_ai.", "llm.", "input.", "output.", "langfuse.observation.", "gcp.vertex.", "openinference.")
_PLUMBING = (*_CONTENT, "otel.", "telemetry.", "tool", "span.", "traceloop.entity.")
_PAYLOADS = ("gen_ai.event.content", "message", "tool_calls")
_HIDDEN = (REDACTED, "{}", "null")


def step_of(span: Span, file: str, resource: Json, columns: Columns) -> Step:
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
    step.name = word(first(attributes, "gen_ai.agent.name", "agent.name")) or span.name
    if kind == Kind.TOOL:
        step.tool = _tool(span)
    elif kind == Kind.MODEL:
        _read_call(step, attributes, span.events)
    elif kind == Kind.AGENT and _OUTPUTS[0] in attributes:
        _read_messages(step, attributes.get(_INPUTS[0]), attributes[_OUTPUTS[0]])
    step.longest = cuts.longest(attributes)
    for message in step.reply:
        message.partial |= span.dropped
    return step


def _kind(attributes: Json, events: list[tuple[str, Json]]) -> Kind:
    for name in _KIND_KEYS:
        if (kind := _KINDS.get(word(attributes.get(name)).lower())) is not None:
            return kind
    if "gen_ai.tool.name" in attributes:
        return Kind.TOOL
    modelled = any(name.startswith(_OF_A_CALL) for name in attributes) or any(is_event(n) for n, _ in events)
    return Kind.MODEL if modelled else Kind.OTHER


def _facts(span: Span, kind: Kind, resource: Json, columns: Columns) -> Facts:
    attributes = resource | span.attributes if resource else span.attributes
    shown = {name: value for name, value in attributes.items() if not name.startswith(_PLUMBING)}
    facts = facts_of(attributes, columns, shown)
    if kind == Kind.TOOL or (kind == Kind.OTHER and span.parent):
        facts.fields = {}
    if not columns.get("episode"):
        trace = facts.session == word(shown.get("trace_id"))
        facts.session = word(first(attributes, *_SESSIONS)) or ("" if trace else facts.session)
    if not columns.get("time"):
        facts.time = span.start
    if not columns.get("model"):
        facts.models = models(first(attributes, *_MODELS)) if kind == Kind.MODEL else ()
    facts.name = span.trace
    return facts


def _tool(span: Span) -> tuple[Use, Result]:
    attributes = span.attributes
    id_ = word(first(attributes, "gen_ai.tool.call.id", "tool.id", "tool_call.id"))
    name = word(first(attributes, "gen_ai.tool.name", "tool.name", "traceloop.entity.name"))
    name = name or span.name.removeprefix("execute_tool ")
    arguments, output = first(attributes, *_ARGUMENTS), first(attributes, *_RESULTS)
    text = span.error or None if output in (None, REDACTED) else result_text(output)
    failed = span.error is not None or (
        "isError" in (text or "") and obj(decoded(output)).get("isError") is True
    )
    use = Use(id_, name, "" if arguments in (None, REDACTED) else arguments_of(arguments))
    return use, Result(id_, name, text, failed, partial=span.dropped and output is None)


def _read_messages(step: Step, prompt: Any, reply: Any, choices: bool = False) -> None:
    """The start of a JSON text is not what anyone said. Without its prompt, a reply cannot be judged."""
    no_prompt, no_reply = cuts.ends_early(prompt), cuts.ends_early(reply)
    step.prompt = [] if no_prompt else prompt_of(prompt)
    step.reply = [Message("assistant")] if no_reply else reply_of(reply, choices)
    for message in step.reply:
        message.partial |= no_prompt or no_reply


def _read_call(step: Step, attributes: Json, events: list[tuple[str, Json]]) -> None:
    def pick(names: Iterable[str]) -> Any:
        values = (attributes.get(name) for name in names)
        return next((value for value in values if value and value not in _HIDDEN), None)

    lists = indexed(attributes)
    asked, answered = event_messages(events)
    prompt = pick(_INPUTS) or lists.get("gen_ai.prompt") or lists.get("llm.input_messages") or asked
    reply = pick(_OUTPUTS) or lists.get("gen_ai.completion") or lists.get("llm.output_messages") or answered
    prompt, reply = decoded(prompt or pick(_RAW_INPUTS)), reply or pick(_RAW_OUTPUTS)
    _read_messages(step, prompt, reply, (number(attributes.get("gen_ai.request.choice.count")) or 1) > 1)
    if any(cuts.ends_early(fields.get(key)) for _, fields in events for key in _PAYLOADS):
        step.reply = step.reply or [Message("assistant")]
        step.reply[-1].partial = True
    if system := plain(decoded(attributes.get("gen_ai.system_instructions"))):
        step.prompt.insert(0, Message("system", 0, system))
    if step.reply:
        reason = decoded(first(attributes, "gen_ai.response.finish_reasons", "llm.finish_reason"))
        step.reply[-1].cut |= step.failed or is_cut((listed(reason) or [reason])[0])
    step.reply_id = word(attributes.get("gen_ai.response.id"))
    schemas = [tool.get("json_schema") for tool in lists.get("llm.tools", ())]
    definitions = attributes.get("gen_ai.tool.definitions") or lists.get("llm.request.functions") or schemas
    step.facts.tools = tools_of(definitions) or offered(prompt)


def is_event(name: str) -> bool:
    return name == "gen_ai.choice" or (name.startswith("gen_ai.") and name.endswith(".message"))


def event_messages(events: Iterable[tuple[str, Json]]) -> tuple[list[Any], list[Any]]:
    """The prompt and the reply that events hold."""
    prompt: list[Any] = []
    reply: list[Any] = []
    for name, fields in events:
        body = fields | obj(decoded(fields.get("gen_ai.event.content")))
        if name == "gen_ai.choice":
            message = decoded(body.get("message"))
            message = message if isinstance(message, dict) else {"content": message or body.get("content")}
            if not number(body.get("index")) and first(message, "content", "tool_calls", "parts") is not None:
                reply.append({"role": "assistant", "finish_reason": body.get("finish_reason"), **message})
        elif is_event(name) and first(body, "content", "tool_calls") is not None:
            prompt.append({**body, "role": name.split(".")[1]})
        elif name.startswith("gen_ai.client.inference"):
            prompt += listed(decoded(body.get(_INPUTS[0])))
            reply += listed(decoded(body.get(_OUTPUTS[0])))
    return prompt, reply
