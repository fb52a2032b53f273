"""The spans of any exporter, in one form."""

import base64
import re
from typing import Any, NamedTuple

from knowdo.core.calls import Json
from knowdo.scans.logs.facts import OUTCOMES, Columns
from knowdo.scans.logs.values import decoded, first, listed, moment, number, word
from knowdo.wire.common import obj, objects, present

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
