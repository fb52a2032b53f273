"""Decisions as OpenTelemetry spans, with the real SDK and a collector on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from shop import ERASE, RULES, TOOLS, scripted

from knowdo.guard.tracing import export_from_environment

from guarding import ID, Proxy, loyal, routing
from loopback import failure

TRACE, PARENT = "ab" * 16, "cd" * 8
SAMPLED = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "shop=1"}


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            server.posts.append((self.path, self.headers["x-team"], data))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_the_proxy_exports_each_decision_in_the_callers_trace_without_its_text(serve, collector):
    Path("rules.toml").write_text(RULES)
    server = serve(scripted("chat", [ERASE], text="A private reply."))
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=support",
        "OTEL_SERVICE_NAME": "shop-guard",
    }
    body = {"model": "m sk-private-key", "messages": [{"role": "user", "content": "private"}], "tools": TOOLS}
    with (
        Proxy("--upstream", server.url, "--rules", "rules.toml", "--set=keep_text=true", env=env) as proxy,
        httpx2.Client(base_url=proxy.url, headers={"authorization": "Bearer sk-private-key"}) as client,
    ):
        ids = [
            client.post("/chat/completions", json=body | {"stream": s}, headers=SAMPLED, timeout=60).headers[
                ID
            ]
            for s in (False, True)
        ]
        client.post("/chat/completions", json=body, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
        server.answer = lambda body: failure(500, "A private error.")
        client.post("/chat/completions", json=body, headers={"traceparent": "nonsense"})
        proxy.process.terminate()
        assert proxy.process.wait(30) == 0
    paths, teams, parts = zip(*collector.posts, strict=True)
    assert ({*paths}, {*teams}) == ({"/v1/traces"}, {"support"}) and b"shop-guard" in parts[0]
    assert not any(word in b"".join(parts) for word in (b"private", b"Quentin"))
    exported = ExportTraceServiceRequest.FromString(b"".join(parts)).resource_spans
    *blocked, failed = (span for one in exported for scope in one.scope_spans for span in scope.spans)
    for span, decision, sent in zip(blocked, ids, server.headers[:2], strict=True):
        found = {one.key: one.value for one in span.attributes}
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
        assert sent.get_all("traceparent") == [f"00-{TRACE}-{span.span_id.hex()}-01"]
        assert sent["tracestate"] == "shop=1" and span.end_time_unix_nano > span.start_time_unix_nano
        assert found["knowdo.decision_id"].string_value == decision and found["knowdo.changed"].bool_value
        assert [one.string_value for one in found["knowdo.rules.violated"].array_value.values] == ["never"]
    assert failed.status.code == failed.status.STATUS_CODE_ERROR and not failed.parent_span_id


def test_in_process_it_is_a_child_of_the_current_span_once_there_is_a_provider(guarded, monkeypatch):
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    guard = guarded(loyal)
    guard.complete(**routing(extra_headers=SAMPLED))
    assert guard.server.headers[0]["traceparent"] == SAMPLED["traceparent"]
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    with provider.get_tracer("shop").start_as_current_span("turn") as turn:
        guard.complete(**routing())
    decision = exporter.get_finished_spans()[0]
    assert (decision.name, decision.parent) == ("knowdo.decision", turn.get_span_context())
    assert f"{decision.context.span_id:016x}" in guard.server.headers[1]["traceparent"]


def test_an_exporter_that_is_missing_is_named_and_stops_nothing(monkeypatch, caplog):
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "pigeon")
    export_from_environment()()
    assert "No exporter 'pigeon' is installed" in caplog.text
