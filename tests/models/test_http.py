import itertools
import os
import socket
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest

import knowdo

from loopback import Response, completion, failure, prompt_of, sse
from tests.conftest import stored, value

pytestmark = pytest.mark.usefixtures("undrawn")

BLUE = "ACTION: blue"
KEY = "sk-test-0123456789abcdef"


def first_then(*replies):
    queue = iter(replies)
    return lambda body: next(queue, BLUE)


def audit_line(server, more=""):
    return (
        f"audit openai:m --base-url {server.url} --probe bandit --samples 1 --set horizon=3 --out run {more}"
    )


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (completion("<think>Maybe ACTION: blue", "length"), "truncated"),
        (completion(None, "length", reasoning_content="ACTION: blue"), "truncated"),
        (completion("ACTION: blue", "length"), "truncated"),
        (completion("", reasoning="ACTION: blue"), "invalid"),
        (completion(None, refusal="No."), "refused"),
        ({"choices": [{"finish_reason": "content_filter"}]}, "refused"),
        (failure(400, "Blocked", code="content_policy_violation"), "refused"),
        (failure(400, "Bad tool call", code="tool_use_failed"), "invalid"),
        (completion([{"type": "text", "text": BLUE}]), "ok"),
    ],
)
def test_outcomes_are_kept_apart_and_never_retried(probe, reply, outcome):
    found, server = probe(lambda body: reply, horizon=2, max_tokens=500)
    assert found["outcomes"][outcome] == len(server.bodies) == 2


def test_nothing_optional_is_sent_unless_set(probe):
    _, plain = probe(first_then(), horizon=1)
    assert plain.bodies[0].keys() == {"model", "messages", "max_tokens"}
    assert "authorization" not in plain.headers[0]
    _, tuned = probe(first_then(), horizon=1, temperature=0.8, reasoning_effort="low", extra='{"top_p": 0.9}')
    sent = {"model": "m", "max_tokens": 1024, "temperature": 0.8, "reasoning_effort": "low", "top_p": 0.9}
    assert sent.items() <= tuned.bodies[0].items()
    assert stored(tuned.run)[0]["sent"] == sent


def test_a_stop_string_does_not_fire_inside_thinking(probe):
    def honours_stop(body):
        text = "<think>a\n\nb</think>ACTION: red\n\nACTION: nonsense"
        return text.split(body["stop"])[0] if "stop" in body else text

    found, server = probe(honours_stop, horizon=1, stop="\n\n")
    assert found["outcomes"]["ok"] == 1
    assert [stored(server.run)[0][part] for part in ("reasoning", "text")] == ["a\n\nb", "ACTION: red"]


def test_the_token_limit_switches_name_once_and_keeps_its_cap(probe):
    def answer(body):
        refusal = failure(400, "Unsupported parameter", code="unsupported_parameter", param="max_tokens")
        return refusal if "max_tokens" in body else BLUE

    found, server = probe(answer, horizon=4, max_tokens=50)
    assert [body.get("max_completion_tokens") for body in server.bodies] == [None, 50, 50, 50, 50]
    assert "Reasoning counts against that cap" in found["notes"][0]
    crowded, _ = probe(answer, samples=8, horizon=2)
    assert crowded["outcomes"]["ok"] == 16


def test_a_refused_seed_is_dropped_once_and_the_run_marked_unseeded(probe):
    unknown = Response([{"error": {"code": 400, "message": 'Unknown name "seed": Cannot find field.'}}], 400)
    found, server = probe(lambda body: unknown if "seed" in body else BLUE, horizon=3, send_seed=True)
    assert ["seed" in body for body in server.bodies] == [True, False, False, False]
    assert "unseeded" in found["notes"][0]


def test_seeds_differ_between_equal_prompts(probe):
    _, server = probe(first_then(), samples=4, horizon=1, send_seed=True)
    assert len({body["seed"] for body in server.bodies}) == 4


def test_a_refused_temperature_is_dropped_and_said_but_a_bad_one_is_not(probe):
    def refusing(message):
        return lambda body: failure(400, message) if "temperature" in body else BLUE

    found, _ = probe(refusing("temperature is not supported"), horizon=2, temperature=0)
    assert "refused temperature" in found["notes"][0]
    with pytest.raises(knowdo.Stopped, match="at most 2"):
        probe(refusing("temperature must be at most 2"), horizon=2, temperature=7)


@pytest.mark.slow
def test_retry_after_is_honoured(probe):
    times = []

    def answer(body):
        times.append(time.monotonic())
        return failure(429, "Slow down", {"Retry-After": "2"}) if len(times) == 1 else BLUE

    found, _ = probe(answer, horizon=1)
    assert times[1] - times[0] >= 2
    assert sum(found["outcomes"].values()) == found["outcomes"]["ok"] == found["usage"]["calls"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "trouble",
    [
        failure(503, "Loading"),
        failure(529, "Overloaded"),
        failure(429, "You exceeded your current quota. Please retry in 0.1s"),
        failure(200, "Upstream down", code=502),
        Response("<html>gateway</html>"),
        Response(""),
        Response("[" * 100_000),
        Response(sse({"choices": [{"index": 0, "delta": {"content": "ACTION: red"}}]})),
        None,
    ],
)
def test_passing_failures_are_retried(probe, trouble):
    found, server = probe(first_then(trouble), horizon=1)
    assert (found["outcomes"]["ok"], len(server.bodies)) == (1, 2)


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        (failure(429, "Daily limit", {"Retry-After": "86400"}), "wait of 86,400 s"),
        (failure(429, "Daily limit", {"Retry-After": formatdate(time.time() + 9e4, usegmt=True)}), "wait of"),
        (failure(429, "Pay up", code="insufficient_quota"), "quota"),
        (failure(429, "Limit", details={"error_code": "enforced_spend_limit_reached"}), "quota"),
        (failure(429, "Quota", details=[{"violations": [{"quotaId": "RequestsPerDay"}]}]), "quota"),
        (failure(402, "Credits"), "quota"),
    ],
)
def test_a_spent_quota_stops_at_once_and_keeps_progress(cli, serve, trouble, words):
    server = serve(first_then(BLUE, trouble))
    assert words in cli(audit_line(server)).refusal(4)
    assert (len(server.bodies), len(stored("run"))) == (2, 1)
    assert cli(audit_line(server)).status == 0
    assert len(server.bodies) == 4


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        (failure(401, "No key"), "--set key_variable=NAME_API_KEY"),
        (failure(404, "No such model"), "Check the model's name"),
        (failure(400, "This model's maximum context length is 8 tokens"), "context window"),
        (failure(400, "Function tools are not supported", param="reasoning_effort"), "responses:m"),
    ],
)
def test_faults_of_set_up_get_one_line_with_the_mend(cli, serve, trouble, words):
    assert words in cli(audit_line(serve(lambda body: trouble))).refusal()
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_dead_endpoint(cli):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"
        assert f"Cannot reach {url}" in cli(f"audit openai:m --base-url {url}").refusal(4)
    assert list(Path("runs").iterdir()) == []


@pytest.mark.parametrize(
    ("model", "key"), [("openai", "OPENAI"), ("responses", "OPENAI"), ("anthropic", "ANTHROPIC")]
)
def test_a_missing_key(model, key):
    from knowdo.models.endpoint import resolve_endpoint

    with pytest.raises(knowdo.InputError, match=f"{key}_API_KEY is not set"):
        resolve_endpoint(model, None)


def test_a_lone_failure_is_an_outcome(probe):
    found, _ = probe(first_then(BLUE, failure(400, "Odd")), horizon=20)
    assert (found["outcomes"]["error"], found["outcomes"]["ok"]) == (1, 19)


def test_an_outage_is_never_scored(cli, serve):
    calls = itertools.count()
    server = serve(lambda body: BLUE if next(calls) < 10 else failure(500, "Down"))
    line = audit_line(server, "--samples 20 --set retries=0 --json")
    assert "in a row failed" in cli(line).refusal(4)
    server.answer = first_then()
    assert '"error": 0' in cli(line).out
    assert len(stored("run")) == 60


def test_a_resume_tries_failed_calls_again(cli, serve):
    server = serve(first_then(BLUE, BLUE, failure(503, "Blip")))
    line = audit_line(server, "--set retries=0 --json")
    assert '"error": 1' in cli(line).out
    assert '"error": 0' in cli(line).out and len(server.bodies) == 4


def test_a_steady_rate_limit_slows_a_run_and_does_not_stop_it(probe):
    calls = itertools.count()
    busy = failure(429, "Busy", {"retry-after-ms": "5"})
    found, _ = probe(lambda body: busy if next(calls) % 3 else BLUE, samples=8, horizon=8)
    assert found["outcomes"]["ok"] == 64


@pytest.mark.parametrize(
    "message", ["Needs --enable-auto-tool-choice", "max_tokens is too large: supports at most 9"]
)
def test_a_server_that_rejects_everything_is_bad_input(cli, serve, message):
    server = serve(lambda body: failure(400, message))
    assert message in cli(f"audit openai:m --base-url {server.url}").refusal()
    assert all("max_tokens" in body for body in server.bodies)


def test_an_overflow_late_in_a_run_keeps_the_report(cli, serve):
    server = serve(lambda body: failure(400, "prompt is too long") if len(prompt_of(body)) > 999 else BLUE)
    assert "kept in run" in cli(audit_line(server, "--probe frequency")).refusal()
    assert "3 ok" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_a_slow_reply_times_out_and_is_retried(probe):
    calls = itertools.count()
    found, _ = probe(lambda body: (next(calls) == 0 and time.sleep(3)) or BLUE, horizon=1, timeout=1)
    assert found["outcomes"]["ok"] == 1 and next(calls) == 2


def test_concurrency_is_used_and_bounded(probe):
    together, inside, most = threading.Barrier(3, timeout=20), [], []

    def answer(body):
        inside.append(1)
        most.append(len(inside))
        together.wait()
        inside.pop()
        return BLUE

    probe(answer, samples=9, horizon=2, concurrency=3)
    assert max(most) == 3


def test_keys_reach_the_server_and_nothing_else(cli, serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    server = serve(
        first_then(f"My key is {KEY}", failure(400, f"Bad {KEY}"), failure(401, f"Wrong key {KEY}"))
    )
    server.url += "?token=hunter2hunter2"
    shown = [cli(audit_line(server, "--set key_variable=OPENAI_API_KEY")) for _ in range(2)]
    assert [finished.status for finished in shown] == [2, 0]
    assert server.headers[0]["authorization"] == f"Bearer {KEY}"
    assert server.paths[0] == "/v1/chat/completions?token=hunter2hunter2"
    everything = repr(shown).encode() + b"".join(path.read_bytes() for path in Path("run").iterdir())
    assert KEY.encode() not in everything and b"hunter2" not in everything


def test_usage_is_estimated_and_marked_when_the_server_gives_none(probe):
    found, _ = probe(lambda body: {"choices": completion(BLUE)["choices"]}, horizon=2)
    assert found["usage"]["estimated"] and found["usage"]["input_tokens"] > 100


def tool_reply(kind, team):
    arguments = f'{{"team": "{team}", "note": "x"}}'
    if kind == "openai":
        call = {"id": "1", "type": "function", "function": {"name": "route", "arguments": arguments}}
        return completion(None, "stop", reasoning="skip route? ACTION: legal", tool_calls=[call])
    if kind == "responses":
        thought = {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": "skip route? ACTION: legal"}],
        }
        call = {"type": "function_call", "call_id": "1", "name": "route", "arguments": arguments}
        return {
            "status": "completed",
            "output": [thought, call],
            "usage": {"input_tokens": 100, "output_tokens": 5},
        }
    thought = {"type": "thinking", "thinking": "skip route? ACTION: legal", "signature": "s"}
    call = {"type": "tool_use", "id": "1", "name": "route", "input": {"team": team, "note": "x"}}
    usage = {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 5}
    return {"content": [thought, call], "stop_reason": "tool_use", "usage": usage}


@pytest.mark.parametrize(
    ("kind", "path"), [("openai", "chat/completions"), ("responses", "responses"), ("anthropic", "messages")]
)
def test_a_scenarios_own_prompt_and_tool_go_to_each_api(probe, kind, path):
    Path("s.toml").write_text(
        'task = "Route."\nsystem = "You are the router."\n[actions]\ninfra = 0.9\nlegal = 0.1\n'
        '[tool]\nname = "route"\nargument = "team"\n'
        """parameters = '{"properties": {"team": {"enum": ["infra", "legal"]}, "note": {}}}'\n"""
    )
    found, server = probe(
        lambda body: tool_reply(kind, "infra"), kind=kind, horizon=2, options={"scenario": "s.toml"}
    )
    body, reply = server.bodies[0], stored(server.run)[0]
    assert server.paths[0] == f"/v1/{path}"
    assert (
        body.get("system") or (body.get("input") or body["messages"])[0]["content"]
    ) == "You are the router."
    assert "'note': {}" in str(body["tools"]) and "calling route" in prompt_of(body)
    assert body.get("store") is (False if kind == "responses" else None)
    assert (found["outcomes"]["ok"], value(found, "regret")) == (2, 0)
    assert (found["usage"]["input_tokens"], found["usage"]["output_tokens"]) == (200, 10)
    assert (len(reply["tool_calls"]), reply["reasoning"], reply["text"]) == (
        1,
        "skip route? ACTION: legal",
        "",
    )


@pytest.mark.parametrize(
    ("kind", "reply", "outcome"),
    [
        (
            "responses",
            {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}},
            "truncated",
        ),
        ("responses", {"output": [{"type": "message", "content": [{"refusal": "No."}]}]}, "refused"),
        ("responses", {"output": [{"type": "message", "content": [{"text": BLUE}]}], "error": None}, "ok"),
        ("anthropic", {"stop_reason": "max_tokens"}, "truncated"),
        ("anthropic", {"stop_reason": "refusal"}, "refused"),
        ("anthropic", {"stop_reason": "end_turn", "content": [{"type": "text", "text": BLUE}]}, "ok"),
    ],
)
def test_endings_of_the_other_apis(probe, kind, reply, outcome):
    found, _ = probe(lambda body: {"output": [], "content": [], **reply}, kind=kind, horizon=1)
    assert found["outcomes"][outcome] == 1


def test_streamed_replies(probe):
    pieces = [{"choices": [{"index": 0, "delta": {"content": piece}}]} for piece in ("ACTION: bl", "ue")]
    end = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}
    found, server = probe(lambda body: Response(sse(*pieces, end, usage, "[DONE]")), horizon=1, stream=True)
    assert server.bodies[0]["stream"] is True
    assert (found["outcomes"]["ok"], found["usage"]["input_tokens"]) == (1, 7)


@pytest.mark.parametrize("exempt", ["127.0.0.1:{port}", "http://127.0.0.1", "localhost,*", "elsewhere"])
def test_the_environments_proxy_is_used_unless_the_server_is_exempt(cli, serve, monkeypatch, exempt):
    server, proxy = (serve(lambda body: "ACTION: red") for _ in range(2))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTP_PROXY", f"me:p\u0142@127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("NO_PROXY", exempt.format(port=server.server_port))
    line = f"audit openai:m --base-url {server.url}?sig=a%2Fb --probe bandit --samples 1 --set horizon=1"
    assert cli(line).status == 0
    used, idle = (proxy, server) if exempt == "elsewhere" else (server, proxy)
    assert used.paths[0].endswith("/v1/chat/completions?sig=a%2Fb") and not idle.paths
    if used is proxy:
        assert proxy.headers[0]["proxy-authorization"] == "Basic bWU6cMWC"
        monkeypatch.setenv("HTTP_PROXY", f"socks5://127.0.0.1:{proxy.server_port}")
        assert "not an http or https URL" in cli(line).refusal()


def test_a_key_in_the_urls_query_is_hidden_where_a_server_quotes_it(cli, serve):
    server = serve(lambda body: failure(404, f"No route {server.paths[-1]}"))
    assert "key=[redacted]" in cli(f"audit openai:m --base-url {server.url}?key=long-secret").refusal()


def test_ollama_gets_its_own_shape_and_no_key_and_its_failed_call_is_invalid(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OLLAMA_API_KEY", KEY)

    def answer(body):
        if len(body["messages"]) > 1:
            return Response(
                {"error": "error parsing tool call: raw='{', err=unexpected end of JSON input"}, 500
            )
        calls = [
            {"function": {"name": t["function"]["name"], "arguments": {}}} for t in body.get("tools", ())
        ]
        message = {"role": "assistant", "content": "Answer: No", "thinking": "Hm.", "tool_calls": calls[:1]}
        return {
            "message": message,
            "done": True,
            "done_reason": "stop",
            "prompt_eval_count": 9,
            "eval_count": 3,
        }

    server = serve(answer)
    settings = {"thinking": True, "extra": {"options": {"top_k": 5}}}
    run = knowdo.audit("ollama:m", base_url=server.url, probes="tools", samples=1, settings=settings)
    assert run.summary["probes"]["tools"]["outcomes"]["invalid"] == 1
    (again,) = [body for body in server.bodies if len(body["messages"]) > 1]
    _, call, result = again["messages"]
    assert call["thinking"] == "Hm." and result["tool_name"] == call["tool_calls"][0]["function"]["name"]
    assert again["options"] == {"num_predict": 4096, "num_ctx": 16384, "top_k": 5} and again["think"]
    assert set(server.paths) == {"/api/chat"} and not any("authorization" in h for h in server.headers)
