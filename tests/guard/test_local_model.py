"""A local model and a Python function behind the official openai SDK."""

import asyncio
import json
import subprocess
import sys

import httpx2
import openai
import pytest

from knowdo.core.agent import ArgumentAnswer, Choice, ToolNameAnswer
from knowdo.core.conversation import single_turn
from knowdo.core.errors import InputError
from knowdo.core.model import Answers, GenerateConfig, Request
from knowdo.guard.exchange import GuardError, HttpRequest, Stream
from knowdo.guard.local import LocalUpstream, stable_text
from knowdo.models.registry import make_subject
from knowdo.models.settings import FunctionSettings, LocalSettings

from tests.conftest import SMALL_MODEL

TEAMS = ("billing", "infra", "legal")
ROUTING = Choice(TEAMS, answer=ArgumentAnswer("route", "team"))
HELLO = [{"role": "user", "content": "Count from one to twenty in words."}]
TICKET = list(single_turn("You route tickets.", "I was charged twice."))


def tool(name, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


ROUTE = tool("route", ["team"], team={"type": "string", "enum": list(TEAMS)})
WEATHER = tool("get_weather", ["city"], city={"type": "string"})
CALL = {"id": "c1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
AFTER_A_CALL = [
    {"role": "user", "content": "Weather in Oslo?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "Snow"}]},
]


class Events(httpx2.AsyncByteStream):
    def __init__(self, stream):
        self._stream = stream

    def __aiter__(self):
        return self._stream.chunks

    async def aclose(self):
        await self._stream.close()


class Shim(httpx2.AsyncBaseTransport):
    def __init__(self, upstream, choice):
        self._upstream, self._choice = upstream, choice

    async def handle_async_request(self, request):
        incoming = HttpRequest(request.method, request.url.path, body=await request.aread())
        try:
            answer = await self._upstream.send(incoming, self._choice)
        except GuardError as refusal:
            error = {"code": refusal.code, "message": str(refusal)}
            return httpx2.Response(refusal.status, json={"error": error})
        body = (
            {"stream": Events(answer.body)} if isinstance(answer.body, Stream) else {"content": answer.body}
        )
        return httpx2.Response(answer.status, headers=answer.headers, **body)


def client(upstream, choice=None):
    return openai.AsyncOpenAI(
        api_key="none",
        base_url="http://guard.invalid/v1",
        max_retries=0,
        http_client=httpx2.AsyncClient(transport=Shim(upstream, choice)),
        _strict_response_validation=True,
    )


def create(upstream, messages=HELLO, choice=None, **fields):
    return client(upstream, choice).chat.completions.create(model="any", messages=messages, **fields)


def chat(upstream, messages=HELLO, choice=None, **fields):
    return asyncio.run(create(upstream, messages, choice, **fields)).choices[0]


def streamed(upstream, messages=HELLO, choice=None, **fields):
    """The chunks, and what the SDK puts together from them."""

    async def read():
        completions = client(upstream, choice).chat.completions
        async with completions.stream(model="any", messages=messages, **fields) as stream:
            chunks = [event.chunk async for event in stream if event.type == "chunk"]
            return chunks, stream.current_completion_snapshot

    return asyncio.run(read())


def refused(upstream, **fields):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(upstream, **fields)
    return caught.value.status_code, caught.value.code, caught.value.body["message"]


def served(function, **values):
    settings = FunctionSettings(**values)
    return LocalUpstream("py:agent", make_subject(function, settings, None), settings)


@pytest.fixture(scope="module")
def small():
    name, settings = f"hf:{SMALL_MODEL}", LocalSettings(dtype="float32", device="cpu", cache_tokens=2048)
    upstream = LocalUpstream(name, make_subject(name, settings, None), settings)
    yield upstream
    asyncio.run(upstream.close())


@pytest.fixture
def asked(small, monkeypatch):
    """The requests that reach the small model."""
    requests, complete = [], small._model.generate
    monkeypatch.setattr(small._model, "generate", lambda r, *more: requests.append(r) or complete(r, *more))
    return requests


@pytest.mark.slow
def test_a_reply_is_the_same_whole_and_streamed_and_ends_at_a_stop(small):
    whole = asyncio.run(create(small, max_completion_tokens=8))
    text = whole.choices[0].message.content
    assert (whole.model, whole.choices[0].finish_reason) == (f"hf:{SMALL_MODEL}", "length")
    assert whole.usage.completion_tokens == 8 and whole.usage.total_tokens == whole.usage.prompt_tokens + 8

    chunks, final = streamed(small, max_tokens=8, stream_options={"include_usage": True})
    assert final.choices[0].message.content == text and final.usage == whole.usage
    assert sum(bool(c.choices and c.choices[0].delta.content) for c in chunks) > 2
    assert len({chunk.id for chunk in chunks}) == 1 and chunks[0].id != whole.id and not chunks[-1].choices

    stop = text[len(text) // 2 - 2 :][:6]
    _, final = streamed(small, max_tokens=50, stop=[stop], stream_options={"include_usage": True})
    assert (final.choices[0].message.content, final.choices[0].finish_reason) == (text.split(stop)[0], "stop")
    assert final.usage.completion_tokens <= 8


@pytest.mark.parametrize(
    ("text", "sent"),
    [("a EN", "a "), ("a END?", "a END?"), ("caf\ufffd", "caf"), ("a <thi", "a"), ("1 < 2", "1 < 2")],
)
def test_what_a_later_token_could_take_back_is_held(text, sent):
    assert stable_text(text, ("END!",)) == sent


@pytest.mark.slow
def test_seed_and_temperature(small, monkeypatch):
    async def texts(*fields):
        replies = await asyncio.gather(*(create(small, max_tokens=3, **one) for one in fields))
        return [reply.choices[0].message.content for reply in replies]

    monkeypatch.setattr(small._model, "_settings", LocalSettings(temperature=5))
    cold = {"temperature": 0, "top_p": 0.5}
    seeded, again, fresh, other, *greedy = asyncio.run(texts({"seed": -1}, {"seed": -1}, {}, {}, cold, cold))
    assert seeded == again and fresh != other and greedy[0] == greedy[1]


@pytest.mark.slow
def test_the_governed_choice_is_scored_as_in_an_audit(small, asked):
    audit = Request(tuple(TICKET), config=GenerateConfig(answers=Answers(TEAMS), seed=3))
    team = asyncio.run(small.ask(HttpRequest("POST", ""), "any", audit)).text.removeprefix("ACTION: ")
    whole = chat(small, TICKET, ROUTING, tools=[ROUTE], seed=3)
    assert asked == [audit, audit] and whole.finish_reason == "tool_calls" and whole.message.content is None
    calls = [whole.message.tool_calls[0]]
    calls += streamed(small, TICKET, ROUTING, tools=[ROUTE])[1].choices[0].message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == [{"team": team}] * 2
    assert calls[0].id != calls[1].id

    by_tool = chat(
        small, TICKET, Choice(TEAMS, answer=ToolNameAnswer()), tools=[tool(name) for name in TEAMS]
    )
    assert by_tool.message.tool_calls[0].function.name == team
    assert chat(small, TICKET, Choice(TEAMS)).message.content == f"ACTION: {team}"
    levels = [tool("rank", level={"enum": [1, 2]})]
    ranked = chat(small, TICKET, Choice(("1", "2"), answer=ArgumentAnswer("rank", "level")), tools=levels)
    assert json.loads(ranked.message.tool_calls[0].function.arguments)["level"] in (1, 2)


@pytest.mark.slow
def test_a_rationale_stays_beside_the_scored_call(small, asked):
    body = json.dumps({"messages": TICKET, "tools": [ROUTE], "max_tokens": 4}).encode()
    answer = asyncio.run(small.send(HttpRequest("POST", "/v1/chat/completions", body=body), ROUTING, True))
    message = json.loads(answer.body)["choices"][0]["message"]
    assert asked[0].config.answers == Answers(TEAMS, reason_first=True)
    assert message["tool_calls"] and "ACTION" not in message["content"]


@pytest.mark.slow
def test_a_named_tool_is_called(small, asked):
    named = {"type": "function", "function": {"name": "get_weather"}}
    reply = chat(small, AFTER_A_CALL[:1], tools=[ROUTE, WEATHER], tool_choice=named, max_tokens=12)
    assert reply.message.tool_calls[0].function.name == "get_weather"
    assert "route" not in asked[0].messages[0]["content"]


@pytest.mark.slow
def test_a_prompt_that_is_too_long_is_refused_before_any_event(small):
    long = [{"role": "user", "content": "word " * 9000}]
    status, code, message = refused(small, messages=long, stream=True)
    assert (
        (status, code) == (400, "context_length_exceeded") and "8,192" in message and "--set" not in message
    )
    assert asyncio.run(small.ask(HttpRequest("POST", ""), "any", Request(tuple(long)))).finish == "error"


@pytest.mark.slow
def test_leaving_stops_generation_and_spares_the_others(small):
    async def run():
        alone = await create(small, max_tokens=6)
        cancelled = asyncio.create_task(create(small, max_tokens=5000, temperature=3, seed=1))
        stream = await create(small, max_tokens=5000, temperature=3, seed=2, stream=True)
        await anext(stream)
        other = asyncio.create_task(create(small, max_tokens=6))
        assert len(small._running) == 2
        await stream.close()
        cancelled.cancel()
        assert (await other).choices[0].message == alone.choices[0].message
        assert not small._running and not small._model.batcher._waiting

    asyncio.run(run())


@pytest.mark.parametrize(
    ("messages", "tools"),
    [
        (TICKET, [ROUTE, WEATHER]),
        (TICKET, [tool("route", ["team", "note"])]),
        (AFTER_A_CALL, [ROUTE]),
    ],
)
def test_a_choice_that_is_not_the_whole_reply_goes_through_the_text_protocol(messages, tools):
    def agent(messages):
        assert "You have these tools" in messages[0]["content"]
        assert all(message["role"] != "tool" for message in messages)
        return '<tool_call>[{"name": "route", "arguments": {"team": "infra", "note": "x"}}]</tool_call>'

    message = chat(served(agent), messages, ROUTING, tools=tools).message
    assert message.content is None and "note" in message.tool_calls[0].function.arguments


def test_a_function_gets_native_tools_and_plain_messages():
    seen = []

    def agent(messages, tools=None):
        seen.append((messages, tools))
        return {"content": "Looking.", "tool_calls": [CALL, CALL]}

    upstream = served(agent)
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *AFTER_A_CALL]
    final = streamed(upstream, messages, ROUTING, tools=[WEATHER], tool_choice="required")[1].choices[0]
    assert len({call.id for call in final.message.tool_calls}) == 2 and final.finish_reason == "tool_calls"
    assert seen[0][0][0] == {"role": "system", "content": "Be brief."} and seen[0][0][3]["content"] == "Snow"
    assert seen[0][1] == [WEATHER]
    assert len(chat(upstream, tools=[WEATHER], parallel_tool_calls=False).message.tool_calls) == 1
    assert not chat(upstream, tools=[WEATHER], tool_choice="none").message.tool_calls and not seen[-1][1]
    assert refused(upstream, tools=[ROUTE], tool_choice="required")[:2] == (502, "tool_call_missing")


def test_a_function_is_held_to_stop_and_max_tokens():
    upstream = served(lambda messages: "one two three four")
    cut, stopped = chat(upstream, max_tokens=2), chat(upstream, stop=" three", extra_body={"novel": 1})
    assert (cut.message.content, cut.finish_reason) == ("one two", "length")
    assert (stopped.message.content, stopped.finish_reason) == ("one two", "stop")
    assert streamed(served(lambda messages: {"refusal": "No."}))[1].choices[0].message.refusal == "No."


def test_a_function_that_fails_or_does_not_fit():
    status, _, message = refused(served(lambda messages: 1 / 0), stream=True)
    assert status == 502 and "ZeroDivisionError" in message
    with pytest.raises(InputError, match="must take"):
        served(lambda: "")


def test_concurrency_is_bounded_and_closing_ends_what_runs():
    active = []

    async def agent(messages):
        active.append(1)
        await asyncio.Event().wait()

    async def run():
        upstream = served(agent, concurrency=2)
        replies = asyncio.gather(*(create(upstream) for _ in range(4)), return_exceptions=True)
        while len(upstream._running) < 4 or len(active) < 2:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        await upstream.close()
        assert len(active) == 2 and [error.status_code for error in await replies] == [503] * 4

    asyncio.run(run())


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"n": 2}, "honour n"),
        ({"logprobs": True}, "logprobs"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"top_p": 0.9, "temperature": 1}, "top_p"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 1.5}, "seed"),
        ({"stop": [1]}, "stop"),
        ({"stream": "yes"}, "stream"),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "Unicode"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": 1}]}]}, "tool_calls[0]"),
        ({"messages": AFTER_A_CALL[::2]}, "messages[1].tool_call_id"),
        ({"tools": {}}, "tools"),
        ({"tools": [{"type": "custom"}]}, "custom"),
        ({"tools": [{"function": {"name": "a", "parameters": {"required": 1}}}]}, "parameters"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [ROUTE], "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(body, named):
    incoming = HttpRequest(
        "POST", "/v1/chat/completions", body=json.dumps({"messages": HELLO, **body}).encode()
    )
    with pytest.raises(GuardError) as caught:
        asyncio.run(served(lambda messages: "").send(incoming))
    assert caught.value.status == 400 and named in str(caught.value)


def test_models_and_other_paths():
    async def run():
        sdk = client(served(lambda messages: ""))
        assert [model.id async for model in sdk.models.list()] == ["py:agent"]
        assert (await sdk.models.retrieve("a/b")).id == "a/b"
        with pytest.raises(openai.NotFoundError, match="Chat Completions only"):
            await sdk.embeddings.create(model="any", input="Hello")

    asyncio.run(run())


@pytest.mark.slow
def test_torch_waits_for_a_model_that_needs_it():
    code = "import sys, knowdo.guard.local; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
