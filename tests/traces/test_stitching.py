"""Where calls repeat their history, each decision counts once."""

import io
import json
from pathlib import Path
from random import Random

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from knowdo.core.errors import InputError
from knowdo.traces.episodes import Call

from traces import (
    EXAMPLE,
    LoggedCall,
    LoggedTurn,
    current,
    exchanges,
    lines,
    otlp,
    otlp_lines,
    read,
    read_paths,
    requests,
    spans,
)

TEXTS = [said.text for said in EXAMPLE]
RESULTS = ["No such order.", "No such order.", "Shipped."]


def only(found):
    (episode,) = found.episodes
    assert not found.skips
    return [t.text for t in episode.turns], [c.result for t in episode.turns for c in t.calls]


def document(found):
    return json.dumps(otlp(found))


def model_spans(found):
    return [span for span in found if "gen_ai.output.messages" in span]


@pytest.mark.parametrize("form", ["console", "to_json", "protobuf", "protobuf names"])
def test_spans_that_the_sdk_wrote(form):
    provider, memory, console = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter(), io.StringIO()
    provider.add_span_processor(SimpleSpanProcessor(memory))
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=console)))
    start = provider.get_tracer("agent").start_as_current_span
    with start("run", attributes={"reward": 1, "team": "a"}):
        for said, (history, reply, _) in zip(EXAMPLE, exchanges(EXAMPLE), strict=True):
            with start(
                "chat", attributes=current(history, reply) | {"gen_ai.response.finish_reasons": ["stop"]}
            ):
                pass
            for call in said.calls:
                with start("tool", attributes={"gen_ai.tool.name": call.name}) as span:
                    span.set_status(StatusCode.ERROR if call.error else StatusCode.OK)
    ended = memory.get_finished_spans()
    if form.startswith("protobuf"):
        data = json.dumps(MessageToDict(encode_spans(ended), preserving_proto_field_name="names" in form))
    else:
        data = console.getvalue() if form == "console" else "\n".join(s.to_json(indent=None) for s in ended)
    found = read(data)
    assert only(found) == (TEXTS, RESULTS)
    (episode,) = found.episodes
    assert [call.error for turn in episode.turns for call in turn.calls] == [True, True, False]
    assert (episode.outcome, episode.fields["team"], episode.fields["model"]) == (1, "a", "m")
    assert episode.turns[0].place.at == f"span {ended[0].context.span_id:016x}"


def test_a_trace_spread_over_files_and_copied():
    found = spans([EXAMPLE])
    for name, part in {"a": found[::2], "b": found[1::2], "c": found}.items():
        Path(name).write_bytes(otlp_lines(part, Random(0)))
    found = read_paths("a", "b", "c", "a")
    assert only(found) == (TEXTS, RESULTS) and "count once" in found.notes[0]


@pytest.mark.parametrize("missing", range(4))
def test_a_reply_known_only_from_history_counts_once(missing):
    records = requests([EXAMPLE])
    del records[missing]
    traced = spans([EXAMPLE])
    traced.remove(model_spans(traced)[missing])
    for found in (read(lines(records)), read(document(traced))):
        assert only(found) == (TEXTS, RESULTS) and found.notes[0].endswith(": 1.")


@pytest.mark.parametrize("unique", [True, False])
def test_a_loop_whose_history_is_cut_to_a_window(unique):
    loop = [
        LoggedTurn("Go" * (not n), "", (LoggedCall(f"c{n * unique}", "poll", {}, "wait"),)) for n in range(8)
    ]
    records = requests([[*loop, LoggedTurn("", "Done.")]])
    for record in records:
        messages = record["request"]["messages"]
        record["request"]["messages"] = messages[:2] + messages[2:][-4:]
    assert only(read(lines(records))) == ([""] * 8 + ["Done."], ["wait"] * 8)


def test_a_history_that_rewrites_replies_and_system_prompts():
    records = json.loads(json.dumps(requests([EXAMPLE])))
    for number, record in enumerate(records):
        for message in record["request"]["messages"]:
            if message["role"] == "system":
                message["content"] = f"It is {number} o'clock."
            elif message["content"] == "I cannot find it.":
                message["content"] = "Agent: I cannot find it."
    assert only(read(lines(records))) == (TEXTS, RESULTS)


def test_clocks_that_disagree():
    found = model_spans(spans([EXAMPLE]))
    found[2]["time"] = found[3]["time"] + 1
    assert only(read(document(found))) == (TEXTS, RESULTS)


def test_a_call_that_is_really_made_twice_counts_twice():
    found = model_spans(spans([EXAMPLE[:1]]))
    (episode,) = read(document([*found, found[0] | {"id": "ff", "time": found[0]["time"] + 5}])).episodes
    assert [turn.user_text for turn in episode.turns] == ["Where is order 7?", ""]


def test_responses_that_name_the_one_before():
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "ok"}
    text = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    records = [
        {"request": {"input": "Go"}, "response": {"id": "r1", "object": "response", "output": [call]}},
        {
            "request": {"input": [result], "previous_response_id": "r1"},
            "response": {"id": "r2", "object": "response", "output": [text], "status": "incomplete"},
        },
    ]
    found = read(lines(records))
    assert only(found) == (["", "Done."], ["ok"]) and found.episodes[0].turns[1].cut


def test_conversations_that_differ_only_in_their_model_stay_apart():
    records = requests([EXAMPLE, EXAMPLE])
    for record in records[5:]:
        record["request"]["model"] = "n"
    found = read(lines(Random(0).sample(records, 10)))
    assert sorted((e.fields["model"], len(e.turns)) for e in found.episodes) == [("m", 5), ("n", 5)]


def test_a_failed_request_is_no_decision():
    records = requests([EXAMPLE])
    records.insert(1, records[1] | {"response": {"error": {"message": "Overloaded"}}})
    found = read(lines(records))
    assert only(found) == (TEXTS, RESULTS) and "failed" in found.notes[0]


def test_a_sub_agent_under_a_tool_is_a_thread():
    found = spans([EXAMPLE])
    inner = [
        s | {"id": "f" + s["id"][1:], "time": s["time"] + 20} for s in spans([[LoggedTurn("Look.", "None.")]])
    ]
    found[2]["parent"] = found[1]["id"]
    inner[0] |= {"parent": found[2]["id"], "gen_ai.agent.name": "clerk"}
    inner[1]["parent"] = inner[0]["id"]
    (episode,) = read(document(found + inner)).episodes
    assert [turn.thread for turn in episode.turns] == ["", "clerk 2", "", "", "", ""]


def test_tool_spans_are_the_calls_of_an_agent_that_asks_in_text():
    found = spans([EXAMPLE[:1]])
    found[1] |= current(
        [{"role": "user", "content": "Hi"}], [{"role": "assistant", "content": "Action: look"}]
    )
    (turn,) = read(document(found)).episodes[0].turns
    assert turn.calls == (Call("look_up", {"order": 7}, "No such order.", True),)


def test_spans_without_content():
    bare = [
        {k: v for k, v in s.items() if "messages" not in k and ".call." not in k} for s in spans([EXAMPLE])
    ]
    with pytest.raises(InputError, match=r"log: no content was recorded.*CAPTURE_MESSAGE_CONTENT"):
        read(document(bare))
    Path("chat").write_bytes(lines(requests([EXAMPLE])))
    assert "no content was recorded: 5." in read_paths("log", "chat").notes[0]


def test_cyclic_parents_and_huge_indices():
    found = model_spans(spans([EXAMPLE]))
    for span, parent in zip(found, found[1:] + found[:1], strict=True):
        span["parent"] = parent["id"]
    assert only(read(document(found))) == (TEXTS, RESULTS)
    attributes = {f"gen_ai.prompt.{n}.content": str(n)[:2] for n in ("9" * 5000, 10, 2)}
    span = {"trace": "1", "id": "1", "parent": "1", "time": 1, "gen_ai.completion.0.content": "Hi"}
    attributes |= {name.replace("content", "role"): "user" for name in attributes}
    assert read(document([span | attributes])).episodes[0].turns[0].user_text == "2\n10\n99"


def test_a_langfuse_trace_gives_its_session_and_score():
    observation = {"id": "o", "traceId": "t", "type": "GENERATION", "startTime": "2026-01-01T00:00:00Z"}
    observation |= {"input": "Hi", "output": "Hello", "providedModelName": "m"}
    scores = [
        {"id": name, "traceId": "t", "name": name, "value": value, "dataType": "NUMERIC"}
        for name, value in (("success", 1), ("toxicity", 0.2))
    ]
    trace = {"id": "t", "timestamp": "2026-01-01", "sessionId": "s", "observations": ["o"], "scores": scores}
    data = lines([{"data": [observation], "meta": {"cursor": None}}, trace])
    assert [(e.name, e.outcome, e.fields["model"]) for e in read(data).episodes] == [("s", 1, "m")]
    assert read(data, reward="toxicity").episodes[0].outcome == 0.2
