"""An OpenTelemetry span for each decision. OpenTelemetry is imported only if something exports spans."""

import logging
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from knowdo.core.errors import InputError, one_line
from knowdo.core.extras import require
from knowdo.guard.exchange import HttpRequest
from knowdo.guard.state.decision_log import DecisionRow

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

LOG = logging.getLogger("knowdo.guard")
_EXPORTER = "OTEL_TRACES_EXPORTER"
_SWITCHES = (_EXPORTER, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_LONGEST_NAME = 200


def export_from_environment() -> Callable[[], object]:
    """Export spans as the OTEL_ variables say, and return the function that sends the last of them.

    The variables may be set for a whole cluster, so one that cannot be followed does not stop the guard.
    """
    names = {name.strip() for name in (os.environ.get(_EXPORTER) or "otlp").lower().split(",")} - {"none"}
    is_off = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if is_off or not names or not any(map(os.environ.get, _SWITCHES)) or _provider():
        return lambda: None
    try:
        require("otel", "Tracing", "opentelemetry")
        require("otel", "Tracing", "opentelemetry.sdk")
        from opentelemetry import trace
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporters = [*map(_exporter, sorted(names))]
        resource = Resource.create({"service.name": "knowdo"}).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in exporters:
            provider.add_span_processor(BatchSpanProcessor(exporter))
    except Exception as error:  # another library's message may quote a header that holds a key
        cause = one_line(error) if isinstance(error, InputError) else f"{type(error).__name__}."
        LOG.warning("No spans are exported. Check the OTEL_ variables. %s", cause)
        return lambda: None
    trace.set_tracer_provider(provider)
    return provider.shutdown


def _exporter(name: str) -> Any:
    if name == "otlp":
        protocol = next(filter(None, map(os.environ.get, _PROTOCOLS)), "http/protobuf").strip()
        name = _OTLP.get(protocol, protocol)
    for found in entry_points(group="opentelemetry_traces_exporter", name=name):
        return found.load()()
    hint = f"Run: pip install opentelemetry-exporter-{name.replace('_', '-')}" * (name in _OTLP.values())
    raise InputError(f"No exporter {name!r} is installed. {hint}")


def _provider() -> Any:
    """The process's tracer provider, if it has been given one."""
    if not (trace := sys.modules.get("opentelemetry.trace")) or not hasattr(trace, "get_tracer_provider"):
        return None
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider) else provider


class Tracing:
    """Starts the spans of one worker. An application may set its provider after it has made a guard."""

    def __init__(self) -> None:
        self._tracer: Tracer | None = None

    def start(self, http: HttpRequest) -> "DecisionSpan | None":
        """The span of a request, if spans are exported."""
        if not self._tracer and (provider := _provider()):
            self._tracer = provider.get_tracer("knowdo")
        return DecisionSpan(self._tracer, http) if self._tracer else None


class DecisionSpan:
    """A child of the current span, as in the caller's own process, or else of the one in `traceparent`."""

    def __init__(self, tracer: "Tracer", http: HttpRequest) -> None:
        from opentelemetry import context, propagate, trace

        is_nested = trace.get_current_span().get_span_context().is_valid
        parent = context.get_current() if is_nested else propagate.extract(dict(http.headers))
        kind = trace.SpanKind.INTERNAL if is_nested else trace.SpanKind.SERVER
        self._span = tracer.start_span("knowdo.decision", parent, kind)
        own: dict[str, str] = {}
        propagate.inject(own, trace.set_span_in_context(self._span, parent))
        own = {name.lower(): value for name, value in own.items()}
        self.http = replace(http, headers=(*(h for h in http.headers if h[0] not in own), *own.items()))
        """The request as it goes to the upstream, which names this span as its parent."""

    def end(self, row: DecisionRow, redact: Callable[[str], str], is_refused: bool) -> None:
        """End it when the client had its reply. With `is_refused` that was a 503, whatever the row says."""
        from opentelemetry.trace import StatusCode

        if self._span.is_recording():
            status, outcome = (503, "error") if is_refused else (row.status, row.outcome)
            found = _attributes(row) | {
                "http.response.status_code": status,
                "knowdo.outcome": outcome,
                "knowdo.model": redact(row.model)[:_LONGEST_NAME].encode(errors="replace").decode(),
            }
            self._span.set_attributes({name: value for name, value in found.items() if value not in _EMPTY})
            if outcome == "error":
                self._span.set_status(StatusCode.ERROR)
        start = getattr(self._span, "start_time", None)
        self._span.end(start and start + int((row.seconds or 0) * 1e9))


_EMPTY: tuple[object, ...] = (None, "", [])


def _attributes(row: DecisionRow) -> dict[str, Any]:
    """Only numbers and names. None is `gen_ai`'s, or a backend would count the model's call twice."""

    def rules(verdict: str) -> list[str]:
        return sorted({check["rule"] for check in row.rule_checks if check["verdict"] == verdict})

    plain = ("protocol", "traffic", "kind", "changed", "chooser", "proposed", "sent", "calls", "added_calls")
    return {
        "knowdo.decision_id": row.id,
        **{f"knowdo.{name}": getattr(row, name) for name in (*plain, "input_tokens", "output_tokens")},
        "knowdo.acts": [f"{act['remedy']}: {act['did']}" for act in row.acts],
        "knowdo.rules.violated": rules("violation"),
        "knowdo.rules.unknown": rules("unknown"),
        "knowdo.failed_remedy": row.failure and row.failure.partition(":")[0],
    }
