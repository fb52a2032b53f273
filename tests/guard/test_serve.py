"""`knowdo serve` as a process: its clients, its limits, and its ends."""

import json
import select
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest
import websockets
import yaml
from prometheus_client.parser import text_string_to_metric_families

from guarding import (
    ARGUMENT,
    EVENTS,
    ID,
    PATHS,
    PROTOCOLS,
    Proxy,
    ask,
    eventually,
    function,
    loyal,
    query,
    routing,
    rows,
    says,
    team_in,
    written,
)
from loopback import Response, Server, failure
from providers import stream
from tests.conftest import RECORDINGS

KEY = "the-client-key"


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """One proxy with no remedy for the tests that can share it."""
    folder = tmp_path_factory.mktemp("bare")
    limits = ("--set", "max_body=2000000", "--set", "max_in_flight=3")
    with (
        Server(loyal) as server,
        Proxy("--upstream", server.url, "--out", folder, *limits, log=folder / "serve.log") as proxy,
        httpx2.Client(base_url=proxy.root) as client,
    ):
        yield SimpleNamespace(server=server, proxy=proxy, client=client, folder=folder)
        assert "Traceback" not in proxy.said


def samples(text):
    return {
        (s.name, *s.labels.values()): s.value for f in text_string_to_metric_families(text) for s in f.samples
    }


def raw_request(proxy, target, body=b"", length=None):
    connection = socket.create_connection(("127.0.0.1", httpx2.URL(proxy.url).port), 10)
    head = f"POST {target} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_official_sdks_work_through_it(bare, protocol, streamed):
    calls = [("lookup", {"id": 7}), ("route", {"team": "infra"})]
    bare.server.answer = lambda body: says(protocol, body, "On it.", calls, thinking=True)
    heard = ask(protocol, streamed, [function(), function("lookup")], bare.proxy.url)
    assert (heard.text, heard.calls, heard.tokens) == ("On it.", calls, (100, 5))
    assert bare.server.paths[-1] == f"/v1{PATHS[protocol]}" and "sk-client-key" in str(
        bare.server.headers[-1]
    )
    row = eventually(lambda: (row := rows(bare.folder)[-1])["outcome"] and row)
    assert (row["id"], row["outcome"], row["tools_called"], row["input_tokens"]) == (
        heard.id,
        "ok",
        '["lookup", "route"]',
        100,
    )


def test_models_and_other_routes_pass_and_errors_raise_in_the_sdks(bare):
    client = openai.OpenAI(base_url=bare.proxy.url, api_key="k", max_retries=0)
    bare.server.answer = lambda body: {
        "object": "list",
        "id": "a/b",
        "data": [{"id": "m", "embedding": [0.5]}],
    }
    assert [model.id for model in client.models.list()] == ["m"] and client.models.retrieve("a/b").id == "a/b"
    assert client.embeddings.create(model="m", input="x").data[0].embedding == [0.5]
    bare.server.answer = lambda body: failure(429, "Slow down", {"Retry-After": "7"})
    for protocol, kind in (("chat", openai.RateLimitError), ("messages", anthropic.RateLimitError)):
        with pytest.raises(kind, match="Slow down") as caught:
            ask(protocol, True, url=bare.proxy.url)
        assert caught.value.response.headers["retry-after"] == "7"


def test_a_websocket_is_refused_in_words_that_the_sdks_caller_can_read(bare):
    client, before = openai.OpenAI(base_url=bare.proxy.url, api_key="k"), len(bare.server.paths)
    with pytest.raises(websockets.InvalidStatus, match="HTTP 422") as caught:
        client.responses.connect().enter()
    assert b"Send POST /v1/responses" in caught.value.response.body and len(bare.server.paths) == before
    assert "takes no WebSocket" in bare.proxy.said


def recordings():
    """Each as (path, request, status, content type, body)."""
    for folder, pattern, path in (("openai-streams", "*.bin", "chat"), ("anthropic", "*.txt", "messages")):
        for file in sorted((RECORDINGS / folder).glob(pattern)):
            yield PATHS[path], routing(stream=True), 200, EVENTS["content-type"], file.read_bytes().decode()
    entries = [
        e
        for file in sorted(RECORDINGS.glob("anthropic/tool_runner/*.json"))
        for e in json.loads(file.read_text())
    ]
    for file in sorted(RECORDINGS.glob("cassettes/*/*.yaml")):
        entries += yaml.load(file.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["interactions"]
    for entry in entries:
        request, response = entry["request"], entry["response"]
        address = request.get("uri") or request["url"]
        body = response["parsed_body"] if "parsed_body" in response else response["body"]
        body = body.get("string", body) if isinstance(body, dict) else body
        yield (
            next((path for path in PATHS.values() if path in address), "/other"),
            request.get("parsed_body") or request.get("body") or {},
            response.get("status_code") or response["status"]["code"],
            EVENTS["content-type"] if isinstance(body, str) and "data:" in body else "application/json",
            body if isinstance(body, str) else json.dumps(body, ensure_ascii=False),
        )


@pytest.mark.slow
@pytest.mark.skipif(not RECORDINGS.is_dir(), reason="no recordings; set KNOWDO_TEST_DATA")
def test_with_no_remedy_each_recording_comes_out_as_it_went_in(bare):
    played = 0
    for path, request, status, sort, text in recordings():
        pieces = iter([text[at : at + 997] for at in range(0, len(text), 997)])
        response = Response(pieces if "stream" in sort else text, status, {"content-type": sort})
        bare.server.answer = lambda body, response=response: response
        sent = json.dumps(request, ensure_ascii=False).encode()
        got = bare.client.post(f"/v1{path}", content=sent)
        assert (got.status_code, got.headers["content-type"], got.content) == (status, sort, text.encode())
        assert bare.server.raw[-1] == sent
        played += 1
    assert played >= 83


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_hangs_up_ends_the_upstream_call(bare, streamed):
    asked, ended = threading.Event(), threading.Event()

    def pieces(connection):
        yield from [stream("chat", "Hello")[:200]] * streamed
        asked.set()
        if select.select([connection], [], [], 10)[0] and not connection.recv(1):
            ended.set()
        yield None

    def answer(body):
        waiting = pieces(bare.server.connection)
        return Response(waiting, headers=EVENTS) if streamed else next(waiting)

    bare.server.answer = answer
    with raw_request(
        bare.proxy, "/v1/chat/completions", json.dumps(routing(stream=streamed)).encode()
    ) as client:
        assert asked.wait(10) and (not streamed or client.recv(12) == b"HTTP/1.1 200")
    assert ended.wait(10)
    eventually(lambda: rows(bare.folder)[-1]["outcome"] == "cancelled")


def test_a_broken_stream_is_not_passed_off_as_whole(bare):
    bare.server.answer = lambda body: Response(iter([stream("chat", "Hello")[:300], None]), headers=EVENTS)
    with pytest.raises(httpx2.TransportError):
        httpx2.post(f"{bare.proxy.url}/chat/completions", json=routing(stream=True))


def test_overload_is_refused_at_once_while_feedback_and_health_still_work(bare):
    bare.server.answer, free = loyal, threading.Event()
    earlier = bare.client.post("/v1/chat/completions", json=routing()).headers[ID]
    before, bare.server.answer = len(bare.server.bodies), lambda body: free.wait(20) and loyal(body)
    with ThreadPoolExecutor(3) as pool:
        held = [
            pool.submit(bare.client.post, "/v1/chat/completions", json=routing(), timeout=30)
            for _ in range(3)
        ]
        eventually(lambda: len(bare.server.bodies) == before + 3)
        refused = bare.client.post("/v1/chat/completions", json=routing())
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert bare.client.post("/v1/feedback", json={"decision_id": earlier, "reward": 1}).status_code == 200
        assert bare.client.get("/healthz").json() == {"status": "ok"}
        free.set()
        assert [one.result().status_code for one in held] == [200] * 3
    assert samples(bare.client.get("/metrics").text)["knowdo_refusals_total", "overloaded"] == 1


def test_a_large_body_is_refused_whether_or_not_it_says_its_length(bare):
    with raw_request(bare.proxy, "/v1/messages", length=10**10) as client:
        assert client.recv(12) == b"HTTP/1.1 413"
    got = bare.client.post("/v1/chat/completions", content=iter([b" " * 500_000] * 5))
    assert got.status_code == 413 and "max_body" in got.json()["error"]["message"]


@pytest.mark.parametrize(
    "target", ["/v1/../x", "/v1/%2e%2e/x", "/v1//x", "/v1/chat%2Fcompletions", "/v1/Chat/Completions", "/x"]
)
def test_a_path_cannot_leave_the_upstreams_base_or_slip_past_the_remedies(bare, target):
    before = len(bare.server.paths)
    with raw_request(bare.proxy, target, b"{}") as client:
        assert client.recv(12) == b"HTTP/1.1 404" and len(bare.server.paths) == before


def test_a_request_cannot_name_another_upstream_and_a_web_page_cannot_call(bare, serve):
    other, bare.server.answer = serve(loyal), loyal
    hints = {"host": f"127.0.0.1:{other.server_port}", "x-forwarded-host": other.url}
    assert bare.client.post(
        "/v1/chat/completions", json=routing(base_url=other.url), headers=hints
    ).is_success
    assert not other.bodies
    for headers in ({"host": "shop.example"}, {"origin": "https://shop.example"}, {"origin": "null"}):
        assert bare.client.get("/status", headers=headers).status_code == 403


@pytest.mark.slow
def test_a_key_covers_all_but_health_and_sigterm_drains(serve):
    asked, free = threading.Event(), threading.Event()
    server = serve(lambda body: (body["model"] != "slow" or asked.set() or free.wait(20)) and loyal(body))
    env = {"KNOWDO_API_KEY": KEY, "OPENAI_API_KEY": "sk-the-upstream-key"}
    flags = (
        "--upstream",
        server.url,
        "--config",
        written(ARGUMENT),
        "--with",
        "explore:budget=1,allowed=legal",
        "--set=key_variable=OPENAI_API_KEY",
    )
    with Proxy(*flags, env=env) as proxy, httpx2.Client(base_url=proxy.root, timeout=60) as client:
        for method, path in [("POST", "/v1/chat/completions"), ("POST", "/v1/feedback")] + [
            ("GET", path) for path in ("/v1/models", "/metrics", "/", "/status", "/status.json")
        ]:
            assert client.request(method, path).status_code == 401
            assert (
                client.request(method, path, headers={"authorization": f"Bearer {KEY}x"}).status_code == 401
            )
        assert client.get("/healthz").is_success and not server.bodies

        assert ask("chat", False, [function()], proxy.url, key=KEY).calls[0][1]["team"] == "legal"
        own = {"x-knowdo-key": KEY, "authorization": "Bearer sk-their-own"}
        client.post("/v1/chat/completions", json=routing(model="<script>"), headers=own)
        assert [h["authorization"] for h in server.headers] == [
            "Bearer sk-the-upstream-key",
            "Bearer sk-their-own",
        ]
        assert KEY not in "".join(map(str, server.headers))
        assert (
            samples(client.get("/metrics", headers=own).text)["knowdo_overrides_total", "explore", "guarded"]
            == 2
        )
        page = client.get("/status", auth=("", KEY))
        assert "explore" in page.text and "<script>" not in page.text
        assert client.get("/status.json", headers=own).json()["format"] == 1

        with ThreadPoolExecutor(1) as pool:
            slow = pool.submit(client.post, "/v1/chat/completions", json=routing(model="slow"), headers=own)
            assert asked.wait(10)
            proxy.process.terminate()
            eventually(lambda: not accepts(proxy))
            free.set()
            assert team_in(slow.result().json()) == "legal"
        assert proxy.process.wait(20) == 0 and len(rows()) == 3
        assert "Traceback" not in proxy.said and "key" not in proxy.said


def accepts(proxy):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx2.URL(proxy.url).port)) == 0


@pytest.mark.slow
def test_kill_9_under_load_loses_no_acknowledged_feedback_and_exploration_goes_on(serve):
    flags = ("--upstream", serve(loyal).url, "--config", written(ARGUMENT), "--with", "explore:budget=0.5")
    acknowledged = {}

    def work(url, steps=10**6):
        teams = []
        with httpx2.Client(base_url=url, timeout=30) as client, suppress(httpx2.TransportError):
            for _ in range(steps):
                got = client.post("/chat/completions", json=routing())
                teams.append(team_in(got.json()))
                feedback = {"decision_id": got.headers[ID], "reward": float(teams[-1] == "infra")}
                client.post("/feedback", json=feedback).raise_for_status()
                acknowledged[got.headers[ID]] = feedback["reward"]
        return teams

    with ThreadPoolExecutor(8) as pool, Proxy(*flags, "--workers", 2) as proxy:
        loads = [pool.submit(work, proxy.url) for _ in range(8)]
        eventually(lambda: len(acknowledged) >= 300, 60)
    assert sum(len(load.result()) for load in loads) >= 300 and proxy.process.returncode == -signal.SIGKILL

    with Proxy(*flags, "--workers", 2) as proxy:
        rewards = {row["id"]: row["reward"] for row in rows() if row["reward"] is not None}
        assert acknowledged.items() <= rewards.items()
        assert query("SELECT sum(count) AS n, sum(total) AS won FROM rewards") == [
            {"n": len(rewards), "won": sum(rewards.values())}
        ]
        again = {"decision_id": next(iter(acknowledged)), "reward": 1}
        assert httpx2.post(f"{proxy.url}/feedback", json=again).status_code == 409
        assert set(work(proxy.url, 40)) == {"billing", "infra"}
        chosen = Counter(row["chooser"] for row in rows())
        (state,) = query("SELECT value FROM state WHERE key LIKE 'guarded/explore/%'")
        assert json.loads(state["value"]) == {"choices": chosen.total(), "overrides": chosen["explore"]}
        assert chosen["explore"] <= chosen.total() / 2
        proxy.process.kill()  # the supervisor alone
        eventually(lambda: not accepts(proxy))
