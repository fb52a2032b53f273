"""OpenTelemetry spans and log records, with the attributes of any convention that knowdo knows."""

from collections.abc import Iterator

from knowdo.core.types import Json
from knowdo.traces.accounting import Skipped
from knowdo.traces.chats import EVENT
from knowdo.traces.episodes import Place
from knowdo.traces.exporters import is_span, log_event, otel_span, resource_of
from knowdo.traces.facts import Facts
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.markup import mentions_call
from knowdo.traces.mlflow import from_mlflow, is_mlflow
from knowdo.traces.spans import event_messages, span_step
from knowdo.traces.steps import Fragment, Step, StepKind
from knowdo.traces.values import as_timestamp, first_value
from knowdo.traces.vercel import from_vercel, is_vercel


class SpanFormat(RecordFormat):
    """Spans and log records, with the attributes of GenAI, OpenInference, MLflow or the Vercel AI SDK."""

    def matches(self, value: Json, around: Json) -> bool:
        return "messages" not in value and is_span(value)

    def read(self, record: LogRecord) -> Iterator[Step | Fragment | Skipped]:
        value, file = record.value, record.place.file
        span, event = otel_span(value), log_event(value)
        if event is None:
            span = from_mlflow(span) if is_mlflow(span) else from_vercel(span) if is_vercel(span) else span
            span = span if span.id else span._replace(trace=span.trace or file, id=record.place.at)
            yield span_step(span, file, resource_of(value, record.around), self.columns)
        elif event[0].startswith("gen_ai."):
            start = as_timestamp(
                first_value(value, "timeUnixNano", "timestamp", "observedTimeUnixNano", "observed_timestamp")
            )
            place, facts = Place(file, f"span {span.id}"), Facts(name=span.trace, time=start)
            step = Step(StepKind.MODEL, place, span.format, facts, span.trace, span.id, start=start)
            yield Fragment(EVENT, step, *event_messages([event]))
        elif mentions_call(event[1]):
            record.skip(
                f"{record.place}: a log record that looks like a call, in no convention that is known."
            )
        else:
            yield Skipped("log record")
