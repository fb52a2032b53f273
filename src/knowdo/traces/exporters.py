"""Reading a span as any OpenTelemetry exporter writes it: OTLP, Jaeger, Zipkin, or an SDK's own objects."""

import base64
import re
from typing import Any

from knowdo.core.types import Json
from knowdo.providers.common import obj, objects
from knowdo.traces.spans import OTEL, Span
from knowdo.traces.values import as_list, as_name, as_number, as_timestamp, decode_json, first_value

TRACE_KEYS = ("traceId", "traceID", "trace_id")
_SPAN = ("spanId", "spanID", "span_id")
START_KEYS = ("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime")
END_KEYS = ("endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{11}=|[A-Za-z0-9+/]{22}==")
_DROPPED = (
    "droppedAttributesCount",
    "dropped_attributes_count",
    "droppedEventsCount",
    "dropped_events_count",
)
_CONTEXTS = ("context", "spanContext", "_spanContext")
_OPERATIONS = ("ai.operationId", "gen_ai.operation.name", "openinference.span.kind", "mlflow.spanType")


def is_span(record: Json) -> bool:
    """Whether it is a span or a log record. One without ids must have the attributes of a convention."""
    if record.keys().isdisjoint(("attributes", "tags", "kind", "operationName", "body", START_KEYS[0])):
        return False
    if "attributes" not in record and ("request" in record or "output" in record):
        return False
    trace, id_ = _ids(record)
    if trace is not None and id_ is not None:
        return True
    return "name" in record and not obj(record.get("attributes")).keys().isdisjoint(_OPERATIONS)


def _ids(record: Json) -> tuple[Any, Any]:
    """The ids of the trace and of the span."""
    inner = obj(first_value(record, *_CONTEXTS)) or record
    has_attributes = "name" in record and isinstance(first_value(record, "attributes", "tags"), dict)
    return first_value(inner, *TRACE_KEYS), first_value(inner, *_SPAN, *["id"] * has_attributes)


def _time(value: Any) -> float | None:
    """A time, which JavaScript's SDK gives as seconds and nanoseconds."""
    if isinstance(value, list) and len(value) == 2:
        value = (as_number(value[0]) or 0) + (as_number(value[1]) or 0) / 1e9
    return as_timestamp(value)


def log_event(record: Json) -> tuple[str, Json] | None:
    """The name and the payload of a log record, or None for a span."""
    if "body" not in record and "eventName" not in record and "event_name" not in record:
        return None
    attributes = attributes_of(record.get("attributes"))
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
        return attributes_of(obj(inner).get("values"))
    if kind in ("intValue", "int_value") and re.fullmatch(r"-?[0-9]{1,20}", as_name(inner)):
        return int(as_name(inner))
    return inner if kind.endswith(("Value", "_value")) else value


def attributes_of(value: Any) -> Json:
    """Attributes by name, from an object or from a list of keys and values."""
    if isinstance(value, dict):
        return value
    return {as_name(pair.get("key")): _otlp_value(pair.get("value")) for pair in objects(value)}


def resource_of(record: Json, around: Json) -> Json:
    """The attributes of the service that wrote a span."""
    return attributes_of(obj(record.get("resource") or around.get("resource")).get("attributes"))


def otel_span(record: Json) -> Span:
    """The span that a record holds."""
    attributes = attributes_of(first_value(record, "attributes", "tags"))
    parent = first_value(record, "parentSpanId", "parent_span_id", "parentSpanID", "parent_id", "parentId")
    if parent is None:
        above = obj(first_value(record, "parent", "parentSpanContext"))
        parent = first_value(above or (objects(record.get("references")) or [{}])[0], *_SPAN)
    start, end = _time(first_value(record, *START_KEYS, "timestamp")), _time(first_value(record, *END_KEYS))
    if start and not end and (duration := as_number(record.get("duration"))):
        end = start + duration / 1e6
    events = []
    for event in objects(first_value(record, "events", "logs")):
        fields = attributes_of(first_value(event, "attributes", "fields"))
        events.append((as_name(event.get("name") or fields.get("event")), fields))
    status = obj(record.get("status")) or {
        "code": record.get("status_code"),
        "message": record.get("status_message"),
    }
    code = as_name(first_value(status, "code", "status_code") or attributes.get("otel.status_code")).upper()
    failed = code in ("2", "ERROR", "STATUS_CODE_ERROR") or attributes.get("error") is True
    message = as_name(
        first_value(status, "message", "description") or attributes.get("otel.status_description")
    )
    error = message if failed or attributes.get("error.type") else None
    name = as_name(first_value(record, "name", "operationName"))
    trace, id_ = map(_id, _ids(record), (32, 16))
    dropped = any(as_number(record.get(key) or attributes.get(f"otel.{key}")) for key in _DROPPED)
    return Span(trace, id_, _id(parent, 16), name, start, end, attributes, events, error, OTEL, dropped)
