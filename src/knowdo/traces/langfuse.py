"""Langfuse's traces, observations and scores."""

from collections.abc import Iterable, Iterator

from knowdo.core.types import Json
from knowdo.providers.common import drop_none, obj, objects
from knowdo.traces.exporters import END_KEYS, START_KEYS, TRACE_KEYS
from knowdo.traces.facts import OUTCOMES, Columns
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.spans import Span, mapped_keys, span_step
from knowdo.traces.steps import Step
from knowdo.traces.values import as_name, as_timestamp, decode_json, first_value

LANGFUSE = "Langfuse"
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
_LABELS = ("environment", "release", "version", "userId", "user_id")


class LangfuseFormat(RecordFormat):
    """Langfuse's traces, observations and scores."""

    def matches(self, value: Json, around: Json) -> bool:
        return "messages" not in value and _is_langfuse(value)

    def children(self, value: Json) -> Iterable[Json]:
        return filter(_is_langfuse, objects(value.get("observations")) + objects(value.get("scores")))

    def read(self, record: LogRecord) -> Iterator[Step]:
        yield span_step(_langfuse_span(record.value, self.columns), record.place.file, {}, self.columns)


def _is_langfuse(record: Json) -> bool:
    """Whether it is an observation, a score or a trace of Langfuse's."""
    if "id" not in record:
        return False
    if "traceId" in record or "trace_id" in record:
        score = "value" in record and ("dataType" in record or "data_type" in record)
        return score or (
            as_name(record.get("type")) in _OBSERVATIONS and first_value(record, *START_KEYS) is not None
        )
    marks = ("projectId", "project_id", "observations", "htmlPath")
    return "timestamp" in record and not record.keys().isdisjoint(marks) and _is_trace(record)


def _is_trace(record: Json) -> bool:
    return isinstance(record.get("observations"), list) or "bookmarked" in record or "tags" in record


def _langfuse_span(record: Json, columns: Columns) -> Span:
    """A Langfuse record as a span, with the attributes that Langfuse itself sends over OTLP."""
    metadata = obj(decode_json(record.get("metadata")))
    trace, id_ = as_name(first_value(record, *TRACE_KEYS)), as_name(record.get("id"))
    attributes = obj(decode_json(metadata.get("attributes"))) | drop_none(
        **{name: record.get(name) for name in _LABELS}
    )
    attributes |= mapped_keys(record, columns)
    attributes["metadata"] = metadata
    if session := first_value(record, "sessionId", "session_id"):
        attributes["session.id"] = session
    name = as_name(record.get("name"))
    if trace and "value" in record:
        wanted = name in columns.get("reward", ()) or name.lower() in OUTCOMES
        score = {"langfuse.observation.type": "score"} | ({name: record["value"]} if wanted else {})
        return Span(trace, id_, id_, name, None, None, score, [], None, LANGFUSE)
    if trace:
        own = {
            "type": "tool" if "ai.toolCall.name" in attributes else as_name(record.get("type")).lower(),
            "input": record.get("input"),
            "output": record.get("output"),
            "model.name": first_value(record, "model", "providedModelName", "provided_model_name"),
        }
        if "ai.toolCall.name" in attributes:
            attributes["gen_ai.tool.name"] = attributes["ai.toolCall.name"]
        attributes |= {f"langfuse.observation.{name}": value for name, value in own.items()}
    else:
        attributes.pop("openinference.span.kind", None)
        attributes["langfuse.observation.type"] = "trace"
    start, end = (
        as_timestamp(first_value(record, *START_KEYS, "timestamp")),
        as_timestamp(first_value(record, *END_KEYS)),
    )
    parent = as_name(first_value(record, "parentObservationId", "parent_observation_id"))
    error = (
        as_name(first_value(record, "statusMessage", "status_message"))
        if record.get("level") == "ERROR"
        else None
    )
    return Span(
        trace or id_, id_ if trace else "trace", parent, name, start, end, attributes, [], error, LANGFUSE
    )
