"""The wire formats, against made-up streams and against recordings as the official SDKs read them."""

import json
import re

import anthropic as anthropic_sdk
import openai
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from knowdo.core.model import ModelOutput, Request
from knowdo.providers import anthropic, chat, responses
from knowdo.providers.common import Params
from knowdo.providers.errors import Failure, read

from loopback import Response, sse
from tests.conftest import RECORDINGS

recorded = pytest.mark.skipif(not RECORDINGS.is_dir(), reason="no recordings; set KNOWDO_TEST_DATA")
HELLO = [{"role": "user", "content": "hi"}]


def stream_of(*fragments, finish="tool_calls"):
    deltas = [{"choices": [{"index": 0, "delta": {"tool_calls": [fragment]}}]} for fragment in fragments]
    return sse(*deltas, {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}, "[DONE]")


def fragment(arguments, name=None, **fields):
    return {**fields, "function": {"name": name, "arguments": arguments}}


def calls_in(text):
    return [(call.name, call.parsed()) for call in read(chat.FORMAT, 200, {}, text).tool_calls]


def test_streamed_argument_pieces_are_joined_and_the_finish_reason_kept():
    text = stream_of(fragment('{"id":', "lookup", index=0, id="a"), fragment("7}", index=0))
    assert calls_in(text) == [("lookup", {"id": 7})]
    assert read(chat.FORMAT, 200, {}, text).raw["choices"][0]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    "keys",
    [
        ({"index": 0, "id": "a"}, {"index": 0, "id": "b"}),
        ({"index": 0, "id": "a"}, {"index": 1, "id": "a"}),
        ({"id": "a"}, {"id": "b"}),
        ({}, {}),
    ],
)
def test_parallel_calls_stay_two_however_they_are_numbered(keys):
    text = stream_of(
        fragment('{"id":1}', "lookup", **keys[0]), fragment('{"id":2}', "lookup", **keys[1]), finish="stop"
    )
    assert calls_in(text) == [("lookup", {"id": 1}), ("lookup", {"id": 2})]


@pytest.mark.slow
@given(st.text(), st.integers(1, 9), st.sampled_from(["\n", "\r\n"]))
def test_a_stream_gives_the_same_call_however_it_is_cut(text, size, newline):
    arguments = json.dumps({"q": text})
    rest = [fragment(arguments[i : i + size], index=0) for i in range(0, len(arguments), size)]
    stream = ": keep-alive\n\n" + stream_of(fragment("", "f", index=0, id="a"), *rest)
    assert calls_in(stream.replace("\n", newline)) == [("f", {"q": text})]


KEYS = st.sampled_from(
    [
        "choices",
        "message",
        "delta",
        "content",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "index",
        "id",
        "finish_reason",
        "usage",
        "error",
        "type",
        "output",
        "summary",
        "text",
        "input",
        "stop_reason",
        "prompt_tokens",
        "code",
        "details",
        "logprobs",
        "function_call",
        "response",
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(JSON, st.sampled_from([chat, responses, anthropic]), st.sampled_from([200, 400]), st.booleans())
def test_any_body_is_a_reply_or_a_failure(body, wire, status, streamed):
    shaped = {"choices": [{"message": body, "delta": body, "finish_reason": "stop"}], "content": [body]}
    for value in (body, {**shaped, "output": [body], "usage": body}):
        text = sse(value) if streamed else json.dumps(value)
        assert isinstance(read(wire.FORMAT, status, {}, text), ModelOutput | Failure)


def test_a_responses_stream():
    item = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    done = {"type": "response.output_item.done", "item": item}
    end = {"type": "response.completed", "response": {"status": "completed", "output": []}}
    assert read(responses.FORMAT, 200, {}, sse(done, end)).tool_calls[0].id == "c"
    assert read(responses.FORMAT, 200, {}, sse(done)).kind == "transient"


def test_tool_turns_are_translated():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    turns = (
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    )
    request = Request((*HELLO, *turns))
    assert responses.build("m", request, Params(9))["input"][1:] == [
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"x": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": "2"},
    ]
    assert anthropic.build("m", request, Params(9))["messages"][1:] == [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "2"}]},
    ]


def test_a_reply_goes_back_to_its_own_provider_as_it_came():
    call = {
        "id": "f:0",
        "type": "function",
        "function": {"name": "f", "arguments": "{"},
        "extra_content": {"s": 1},
    }
    message = {"role": "assistant", "content": "So.", "tool_calls": [call], "reasoning": "Hm.", "own": 1}
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "tool_use", "id": "f:0", "name": "f", "input": {}},
    ]
    items = [
        {"type": "reasoning", "summary": [], "encrypted_content": "s"},
        {"type": "function_call", "call_id": "f:0", "name": "f", "arguments": "{"},
    ]
    result = {"role": "tool", "tool_call_id": "f:0", "content": "2"}

    def sent(wire, body):
        return wire.build("m", Request((wire.parse(body).turn, result)), Params(9))

    assert sent(chat, {"choices": [{"message": message}]})["messages"] == [message, result]
    assert sent(responses, {"output": items})["input"][:2] == items
    assert sent(anthropic, {"content": blocks})["messages"] == [
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "f:0", "content": "2"}]},
    ]


def exchanges():
    """Every recorded response, as (name, format, status, body)."""
    for path in sorted(RECORDINGS.glob("openai-streams/*.bin")):
        yield path.name[:8], "chat", 200, path.read_text()
    for path in sorted(RECORDINGS.glob("anthropic/*.txt")):
        yield path.stem, "anthropic", 200, path.read_text()
    for path in sorted(RECORDINGS.glob("anthropic/tool_runner/*.json")):
        for entry in json.loads(path.read_text()):
            body = entry["response"]["body"]
            text = body if isinstance(body, str) else json.dumps(body)
            yield path.name[:8], "anthropic", entry["response"]["status_code"], text
    for path in sorted(RECORDINGS.glob("cassettes/*/*.yaml")):
        for entry in yaml.safe_load(path.read_text())["interactions"]:
            response, uri = entry["response"], entry["request"]["uri"]
            text = (
                json.dumps(response["parsed_body"])
                if "parsed_body" in response
                else response["body"]["string"]
            )
            kind = "anthropic" if "/messages" in uri else "chat" if "chat/completions" in uri else "foreign"
            yield path.stem, kind, response["status"]["code"], text


FAILING_UNDER_200 = {
    "test_invalid_response": "transient",
    "test_openrouter_stream_error": "request",
    "test_tool_use_failed_error_streaming": "generation",
}


def by_openai_sdk(url, streamed):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        if not streamed:
            message = client.chat.completions.create(model="m", messages=HELLO).choices[0].message
        else:
            with client.chat.completions.stream(model="m", messages=HELLO) as stream:
                try:
                    message = stream.get_final_completion().choices[0].message
                except openai.LengthFinishReasonError as cut:
                    message = cut.completion.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return (message.content or "").split("</think>")[-1], calls


def by_anthropic_sdk(url, streamed):
    with anthropic_sdk.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        if not streamed:
            blocks = client.messages.create(model="m", max_tokens=9, messages=HELLO).content
        else:
            with client.messages.stream(model="m", max_tokens=9, messages=HELLO) as stream:
                blocks = stream.get_final_message().content
    calls = [(block.name, block.input) for block in blocks if block.type == "tool_use"]
    return "".join(block.text for block in blocks if block.type == "text"), calls


@pytest.mark.slow
@recorded
def test_recordings_read_as_the_official_sdks_read_them(serve):
    server, replies, thoughts = serve(None), 0, 0
    for name, kind, status, text in exchanges():
        found = read((anthropic if kind == "anthropic" else chat).FORMAT, status, {}, text)
        if isinstance(found, Failure):
            assert status >= 400 or kind == "foreign" or found.kind == FAILING_UNDER_200[name], name
            continue
        streamed = not text.startswith("{")
        headers = {"content-type": "text/event-stream"} if streamed else {}
        server.answer = lambda body, reply=Response(text + "\n\n", 200, headers): reply  # noqa: B008
        said, calls = (by_anthropic_sdk if kind == "anthropic" else by_openai_sdk)(server.url, streamed)
        assert status == 200 and found.text == said.strip(), name
        if found.finish != "length":
            assert [(call.name, call.parsed()) for call in found.tool_calls] == calls, name
        assert all(call.id for call in found.tool_calls), name
        assert bool(found.usage) == bool(re.search(r'(prompt|input)_tokens": ?[1-9]', text)), name
        replies += 1
        thoughts += bool(found.reasoning)
    assert replies > 70 and thoughts > 15


@recorded
def test_recorded_endings():
    found = {
        name: read((anthropic if k == "anthropic" else chat).FORMAT, s, {}, t)
        for name, k, s, t in exchanges()
    }
    assert found["refusal_response"].finish == found["173417d5"].finish == "refused"
    assert found["incomplete_partial_json_response"].finish == found["4cc50a61"].finish == "length"
    assert found["incomplete_partial_json_response"].tool_calls[0].parsed() is None
    assert found["test_openrouter_errors_raised"].kind == "rate"
    assert found["test_anthropic_model_thinking_part_stream"].raw["content"][0]["signature"]
