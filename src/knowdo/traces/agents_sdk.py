"""The traces and spans that the OpenAI Agents SDK exports, in Python or JavaScript.

A `generation` span holds a call's messages. A `response` span holds only the id of the response, unless the
exporter adds its input and its output.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from knowdo.core.types import Json
from knowdo.providers.common import obj, objects
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.parts import plain_text
from knowdo.traces.spans import Span, mapped_keys, run_attributes, span_step
from knowdo.traces.steps import Step
from knowdo.traces.values import as_name, as_timestamp, decode_json, first_value

_KINDS = {"generation": "llm", "response": "llm", "function": "tool"}
_SUMMARY = "<CONVERSATION HISTORY>"


class AgentsFormat(RecordFormat):
    """Traces and spans. The traces with one `group_id` are one conversation."""

    def matches(self, value: Json, around: Json) -> bool:
        if "span_data" in value or "spanData" in value:
            return "type" in _data(value)
        return value.get("object") == "trace" or ("workflow_name" in value and "group_id" in value)

    def children(self, value: Json) -> Iterable[Json]:
        trace = {"trace_id": first_value(value, "trace_id", "id")}
        return [trace | span for span in objects(value.get("spans"))]

    def read(self, record: LogRecord) -> Iterator[Step]:
        value, data = record.value, _data(record.value)
        kind = as_name(data.get("type")) or "trace"
        trace = as_name(first_value(value, "trace_id", "traceId", *["id"] * (not data))) or record.place.file
        id_ = (as_name(first_value(value, "id", "span_id", "spanId")) or record.place.at) if data else "trace"
        inputs, outputs = (
            first_value(data, "input", "_input"),
            first_value(data, "output", "response", "_response"),
        )
        kind = _KINDS.get(kind, kind)
        attributes = run_attributes(
            kind, _without_summary(inputs) if kind == "llm" else inputs, outputs, False
        )
        if kind == "llm":
            attributes["gen_ai.request.model"] = data.get("model") or obj(outputs).get("model")
            attributes["gen_ai.response.id"] = data.get("response_id")
            attributes["gen_ai.tool.definitions"] = data.get("tools")
        attributes |= {"session.id": value.get("group_id"), "workflow": value.get("workflow_name")}
        attributes = mapped_keys(value, self.columns) | attributes | {"metadata": value.get("metadata")}
        start = as_timestamp(first_value(value, "started_at", "startedAt"))
        end = as_timestamp(first_value(value, "ended_at", "endedAt"))
        error = decode_json(value.get("error"))
        why = as_name(obj(error).get("message") or error) if error else None
        parent, name = as_name(first_value(value, "parent_id", "parentId")), as_name(data.get("name"))
        span = Span(trace, id_, parent, name, start, end, attributes, [], why, "Agents SDK", whole=True)
        yield span_step(span, record.place.file, {}, self.columns)


def _data(value: Json) -> Json:
    return obj(decode_json(first_value(value, "span_data", "spanData")))


def _without_summary(messages: Any) -> Any:
    """After a handoff, the SDK may retell the history in an assistant's message, which no model wrote."""
    if not isinstance(messages, list):
        return messages
    return [
        message | {"role": "user"}
        if obj(message).get("role") == "assistant" and _SUMMARY in plain_text(message.get("content"))[:300]
        else message
        for message in messages
    ]
