"""MLflow's traces, of versions 2 and 3. Its spans are OpenTelemetry's, and each attribute is JSON text."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from knowdo.core.types import Json
from knowdo.providers.common import obj, objects
from knowdo.traces.exporters import attributes_of, is_span, otel_span
from knowdo.traces.facts import OUTCOMES
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.spans import Span, mapped_keys, run_attributes, span_step
from knowdo.traces.steps import Step
from knowdo.traces.values import as_name, decode_json, first_value, parse_json

_NAME = "MLflow"
_METADATA = ("trace_metadata", "request_metadata")
_NOT_GIVEN = ("<openai.Omit ", "<anthropic.Omit ", "NOT_GIVEN")
"""How the arguments that a client was not given are written."""


class MlflowFormat(RecordFormat):
    """A trace as `Trace.to_json` or the REST API writes it, or as a row of `search_traces`."""

    def matches(self, value: Json, around: Json) -> bool:
        value = _served(value) or value
        info = obj(first_value(value, "info", "trace_info")) or value
        if info is value and "spans" not in value and "trace" not in value:
            return False
        if "trace_id" not in info and "request_id" not in info:
            return False
        return not info.keys().isdisjoint((*_METADATA, "trace_location", "execution_time_ms"))

    def children(self, value: Json) -> Iterable[Json]:
        return _spans(_served(value) or value)

    def read(self, record: LogRecord) -> Iterator[Step]:
        value, file = record.value, record.place.file
        if is_span(value):
            yield span_step(from_mlflow(otel_span(value)), file, {}, self.columns)
            return
        value = value | _served(value)
        info = obj(first_value(value, "info", "trace_info")) or value
        labels = attributes_of(decode_json(first_value(info, *_METADATA)))
        labels = labels | attributes_of(decode_json(info.get("tags")))
        attributes = mapped_keys(value, self.columns) | self._scores(info)
        attributes["metadata"] = {name: one for name, one in labels.items() if not name.startswith("mlflow.")}
        attributes |= {"gen_ai.operation.name": "trace", "session.id": labels.get("mlflow.trace.session")}
        first = next(iter(_spans(value)), None)
        trace = otel_span(first).trace if first else as_name(first_value(info, "trace_id", "request_id"))
        span = Span(trace, "trace", "", "", None, None, attributes, [], None, _NAME, whole=True)
        yield span_step(span, file, {}, self.columns)

    def _scores(self, info: Json) -> Json:
        """The assessments that may be the outcome, except those that were overridden."""
        return {
            name: obj(one.get("feedback")).get("value")
            for one in objects(decode_json(info.get("assessments")))
            if (name := as_name(first_value(one, "assessment_name", "name")))
            and (name.lower() in OUTCOMES or name in self.columns.get("reward", ()))
            and one.get("valid") is not False
        }


def _served(record: Json) -> Json:
    """The trace inside the response of a Databricks endpoint, or inside a row of its inference table."""
    response = obj(decode_json(record.get("response"))) if "databricks_request_id" in record else record
    return obj(obj(response["databricks_output"]).get("trace")) if "databricks_output" in response else {}


def _spans(trace: Json) -> list[Json]:
    """The spans of a trace. A row has them twice, and its text of the whole trace keeps their types best."""
    whole = obj(decode_json(trace.get("trace"))) or trace
    spans = obj(whole.get("data")).get("spans") or decode_json(trace.get("spans"))
    return objects(spans)


def is_mlflow(span: Span) -> bool:
    """Whether MLflow wrote the span's attributes."""
    return "mlflow.spanType" in span.attributes or "mlflow.traceRequestId" in span.attributes


def from_mlflow(span: Span) -> Span:
    """An MLflow span with the attributes of the GenAI conventions."""

    def get(name: str) -> Any:
        return _decoded(span.attributes.get(name))

    kind = as_name(get("mlflow.spanType")).lower().replace("chat_model", "llm") or "unknown"
    wanted = kind in ("llm", "tool") or not span.parent
    inputs, outputs = (get("mlflow.spanInputs"), get("mlflow.spanOutputs")) if wanted else (None, None)
    if kind == "llm":
        inputs, outputs = _exchange(inputs, outputs, objects(get("mlflow.chat.messages")))
    attributes = run_attributes(kind, inputs, outputs, not span.parent)
    if kind == "llm":
        model = get("mlflow.llm.model") or get("model") or obj(get("invocation_params")).get("model")
        attributes["gen_ai.request.model"] = model or attributes.get("gen_ai.request.model")
        attributes["gen_ai.tool.definitions"] = obj(inputs).get("tools") or get("mlflow.chat.tools")
        if isinstance(inputs, list) and isinstance(instructions := get("instructions"), str):
            attributes["gen_ai.system_instructions"] = instructions
    elif not span.parent:
        own = (name for name in span.attributes if not name.startswith(("mlflow.", "gen_ai.")))
        attributes = {name: get(name) for name in own} | attributes
    if kind == "tool" and (call_id := get("tool_call_id")):
        attributes["gen_ai.tool.call.id"] = call_id
    attributes["session.id"] = get("session.id") or obj(get("metadata")).get("thread_id")
    # Version 2 numbers the spans of a trace that have the same name.
    name, _, number = span.name.rpartition("_")
    if kind == "tool" and number.isdecimal():
        attributes["tool.unnumbered_name"] = name
    return span._replace(attributes=attributes, format=_NAME, whole=True)


def _decoded(value: Any) -> Any:
    with suppress(ValueError):
        return parse_json(value) if isinstance(value, str) else value
    return value


def _exchange(inputs: Any, outputs: Any, messages: list[Json]) -> tuple[Any, Any]:
    """A model call's request and response. Version 2 also lists their messages, in one shape for all."""
    if isinstance(inputs, dict):
        inputs = {name: one for name, one in inputs.items() if not as_name(one).startswith(_NOT_GIVEN)}
    if outputs and messages and messages[-1].get("role") == "assistant":
        asked = max((at + 1 for at, one in enumerate(messages) if one.get("role") != "assistant"), default=0)
        kept = {name: obj(inputs).get(name) for name in ("model", "tools", "previous_response_id")}
        reply = outputs if obj(outputs).keys() & {"choices", "stop_reason", "object"} else messages[asked:]
        return kept | {"messages": messages[:asked]}, reply
    return inputs, outputs
