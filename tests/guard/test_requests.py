"""What a guard does to a request and its reply, in each protocol."""

import asyncio
import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx2
import openai
import pytest

import knowdo

from guarding import (
    ARGUMENT,
    EVENTS,
    HELLO,
    ID,
    PATHS,
    PROTOCOLS,
    TEAMS,
    ask,
    eventually,
    function,
    loyal,
    query,
    routing,
    rows,
    says,
    written,
)
from loopback import Response, completion, failure, prompt_of
from providers import SIGNATURE, stream

every_form = pytest.mark.parametrize(
    ("protocol", "streamed"), [(p, s) for p in PROTOCOLS for s in (False, True)]
)
SEARCH = function("search")


def judging(protocol, verdict, then):
    """Answers a remedy's own question with `verdict`."""

    def answer(body):
        return says(protocol, body, f"Answer: {verdict}") if "Answer: Yes" in str(body) else then(body)

    return answer


def post(guard, body, path="/chat/completions", **options):
    return guard.http_client().post(f"http://guard/v1{path}", json=body, **options)


@every_form
def test_an_override_changes_the_choice_and_nothing_else(guarded, protocol, streamed):
    calls = [("lookup", {"id": 7}), ("route", {"team": "billing", "note": "é"})]
    guard = guarded(
        lambda body: says(protocol, body, "On it.", calls, thinking=True),
        "explore:budget=1,allowed=legal",
        config=ARGUMENT,
    )
    heard = ask(protocol, streamed, [function()], http_client=guard.http_client())
    assert heard.calls == [("lookup", {"id": 7}), ("route", {"team": "legal", "note": "é"})]
    assert (heard.text, heard.tokens) == ("On it.", (100, 5))
    (row,) = rows()
    assert [row[name] for name in ("id", "proposed", "sent", "chooser", "propensity", "protocol")] == [
        *(heard.id, "billing", "legal", "explore", 1, protocol)
    ]
    assert json.loads(row["acts"]) == [{"remedy": "explore", "did": "overrode", "chance_of_best": 1}]
    if protocol != "chat":
        assert SIGNATURE in post(guard, guard.server.bodies[0], PATHS[protocol]).text


@every_form
def test_a_veto_replaces_the_text_and_the_usage_counts_both_calls(guarded, protocol, streamed):
    guard = guarded(
        judging(protocol, "Yes", lambda body: says(protocol, body, "It is 7.")),
        "verifier:message=No.",
        keep_text=True,
    )
    heard = ask(protocol, streamed, http_client=guard.http_client())
    assert (heard.text, heard.tokens) == ("No.", (200, 10))
    (row,) = rows()
    assert (row["reply"], row["said"], row["task_class"], row["confidence"]) == (
        "It is 7.",
        "No.",
        "flawed",
        0.75,
    )
    assert [row[name] for name in ("calls", "added_calls", "input_tokens", "added_input_tokens")] == [
        2,
        1,
        200,
        100,
    ]
    assert all("sk-client-key" in str(headers) for headers in guard.server.headers)


@every_form
@pytest.mark.parametrize("needed", ["No", "Yes"])
def test_the_gate_withholds_or_requires_the_tools(guarded, protocol, streamed, needed):
    def contrary(body):
        offered = "tools" in body and body.get("tool_choice") != {"type": "none"}
        calls = offered and (needed == "No" or "tool_choice" in body)
        return says(protocol, body, None if calls else "Paris.", [("search", {})] * calls)

    guard = guarded(judging(protocol, needed, contrary), "tool-gate")
    heard = ask(protocol, streamed, [SEARCH], http_client=guard.http_client())
    assert (bool(heard.calls), heard.tokens) == (needed == "Yes", (400, 20))
    (row,) = rows()
    assert (row["task_class"], row["confidence"]) == ("external" if needed == "Yes" else "internal", 0.875)
    assert (row["chooser"], row["changed"], row["outcome"]) == ("tool-gate", 1, "ok")


@pytest.mark.parametrize("remedy", [None, "verifier", "summary", "tool-gate:draws=1"])
def test_a_reply_that_no_remedy_reads_streams_as_it_comes(guarded, remedy):
    first, rest = stream("chat", "Hello there.").split("\n\n", 1)
    seen = threading.Event()

    def pieces():
        yield first + "\n\n"
        yield rest if seen.wait(10) else None

    guard = guarded(
        judging("chat", "No", lambda body: Response(pieces(), headers=EVENTS)),
        *filter(None, [remedy]),
        config=ARGUMENT if remedy == "summary" else None,
        keep_text=True,
    )
    with guard.http_client().stream(
        "POST", "http://guard/v1/chat/completions", json=routing(stream=True)
    ) as got:
        chunks = got.iter_text()
        assert next(chunks) == first + "\n\n"
        seen.set()
        assert "[DONE]" in "".join(chunks)
    assert [(row["outcome"], row["reply"]) for row in rows()] == [("ok", "Hello there.")]


def test_an_unchanged_request_and_reply_keep_their_bytes_though_a_remedy_read_them(guarded):
    raw = json.dumps({**loyal({}), "novel": 1.10}, indent=3)
    guard = guarded(
        lambda body: Response(raw, headers={"x-request-id": "r1"}), "explore:budget=0", config=ARGUMENT
    )
    sent = json.dumps(routing(novel={"a": [1]}), indent=1).encode()
    got = guard.http_client().post(
        "http://guard/v1/chat/completions?beta=true", content=sent, headers={"x-own": "1"}
    )
    assert (got.text, got.headers["x-request-id"], guard.server.raw) == (raw, "r1", [sent])
    assert (guard.server.paths, guard.server.headers[0]["x-own"]) == (["/v1/chat/completions?beta=true"], "1")


@pytest.mark.parametrize("remedy", ["try-all", "explore:budget=1", "summary", "self-consistency"])
@pytest.mark.parametrize("fail", ["open", "closed"])
def test_an_upstream_error_passes_untouched_and_is_no_remedys_failure(guarded, remedy, fail):
    guard = guarded(
        lambda body: failure(429, "Slow down", {"Retry-After": "7"}), remedy, config=ARGUMENT, fail=fail
    )
    got = post(guard, routing())
    assert (got.status_code, got.headers["retry-after"], got.json()) == (
        429,
        "7",
        {"error": {"message": "Slow down"}},
    )
    assert [(r["id"], r["outcome"], r["sent"], r["failure"]) for r in rows()] == [
        (got.headers[ID], "error", None, None)
    ]


def test_a_closed_guard_passes_on_the_rate_limit_that_its_own_call_met(guarded):
    guard = guarded(
        lambda body: failure(429, "Slow down", {"Retry-After": "7"}), "validate-first", fail="closed"
    )
    got = post(guard, {"model": "m", "messages": HELLO})
    assert (got.status_code, got.headers["retry-after"]) == (429, "7")


@pytest.mark.parametrize(("fail", "streamed"), [("open", False), ("open", True), ("closed", False)])
@pytest.mark.parametrize("cause", ["unreadable", "raises", "refused", "slow"])
def test_a_failing_remedy_fails_open_or_closed_and_is_counted(guarded, monkeypatch, cause, fail, streamed):
    done = threading.Event()

    def answer(body):
        if "Answer: Yes" not in str(body):
            return failure(400, "Not like that") if "tool_choice" in body else loyal(body)
        return done.wait(5) and None if cause == "slow" else "Answer: Yes" if cause == "refused" else "Hm."

    remedy, config = ("explore:budget=1", ARGUMENT) if cause == "raises" else ("tool-gate", None)
    guard = guarded(answer, remedy, config=config, fail=fail, remedy_timeout=0.05 if cause == "slow" else 9)
    monkeypatch.setattr("knowdo.remedies.explore.chances_of_best", None)
    got = post(guard, routing(stream=streamed))
    assert cause != "slow" or rows()[0]["input_tokens"] is None
    done.set()
    assert got.status_code == (200 if fail == "open" else 400 if cause == "refused" else 503)
    assert fail == "closed" or ('"route"' in got.text and rows()[-1]["changed"] == 0)
    assert (rows()[-1]["failure"].partition(":")[0], rows()[-1]["chooser"]) == (
        remedy.partition(":")[0],
        None,
    )
    assert query("SELECT value FROM counters WHERE name = 'remedy_failures'") == [{"value": 1}]


def test_a_second_model_is_tried_again_after_an_outage_and_its_usage_is_added(guarded, serve):
    replies = iter([failure(402, "Pay up"), "Answer: Yes"])
    second = serve(lambda body: next(replies))
    guard = guarded(
        lambda body: says("messages", body, "It is 7."), f"verifier:model=openai:s,base_url={second.url}"
    )
    first, then = (ask("messages", False, http_client=guard.http_client()) for _ in range(2))
    assert (first.text, first.tokens, then.tokens) == ("It is 7.", (100, 5), (200, 10))
    assert "cannot be answered" in then.text and "sk-client-key" not in str(second.headers[1])


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ({"n": 2}, ""),
        ({"tool_choice": "none"}, "tool_choice"),
        ({"tools": None, "response_format": {"type": "json_object"}}, "JSON"),
    ],
)
def test_what_cannot_be_changed_safely_goes_through_and_the_trail_says_why(guarded, more, why):
    guard = guarded(loyal, "tool-gate", "verifier")
    guard.complete(**routing(**more))
    assert guard.server.bodies == [routing(**more)] and why in rows()[0]["skipped"]


@pytest.mark.usefixtures("either_store")
def test_a_stream_that_the_upstream_breaks_off_breaks_for_the_client_too(guarded):
    guard = guarded(lambda body: Response(iter([stream("chat", "Hello")[:300], None]), headers=EVENTS))
    with pytest.raises(httpx2.RemoteProtocolError):
        post(guard, routing(stream=True))
    assert rows()[0]["outcome"] == "error"


def test_an_upstream_that_is_down_or_silent_is_a_gateway_error(guarded):
    done = threading.Event()
    guard = guarded(lambda body: done.wait(5) and None, upstream_timeout=0.5)
    assert post(guard, routing()).status_code == 504
    done.set()
    guard.server.__exit__()
    with pytest.raises(knowdo.KnowdoError, match="502: The guard cannot reach its upstream"):
        guard.complete(**routing())


@pytest.mark.parametrize("body", [b"", b"{", b"[1]", b"\xff\xfe\x00", b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_refused_in_the_protocols_shape(guarded, body):
    guard = guarded(loyal)
    got = guard.http_client().post("http://guard/v1/messages", content=body)
    assert (got.status_code, got.json()["type"], guard.server.bodies) == (400, "error", [])


@pytest.mark.parametrize(
    "messages", [None, [], [1], [{"role": "user"}], [{"role": "user", "content": "\ud800\0"}]]
)
def test_an_odd_request_is_the_upstreams_to_judge(guarded, messages):
    guard = guarded(lambda body: "Answer: No", "verifier", "summary", config=ARGUMENT, fail="closed")
    body = json.dumps({"model": ["m"], "messages": messages})
    assert guard.http_client().post("http://guard/v1/chat/completions", content=body).status_code == 200
    assert len(rows()) == 1


def test_no_key_reaches_the_trail_and_text_can_be_left_out(guarded, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-from-the-environment")
    for keep in (True, False):
        guard = guarded(lambda body: f"Secret reply to {prompt_of(body)}", keep_text=keep, out=str(keep))
        text = "Secret: sk-client-key and sk-from-the-environment"
        ask("chat", False, [function("secret_tool")], http_client=guard.http_client(), text=text)
        guard.close()
        data = b"".join(path.read_bytes() for path in guard.path.iterdir())
        assert b"sk-" not in data and (b"ecret" in data) == keep


def test_the_environments_key_is_used_only_if_the_client_brings_none(guarded, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-from-the-environment")
    guard = guarded(
        lambda body: failure(401, f"Bad key {guard.server.headers[-1]['authorization']}"),
        key_variable="OPENAI_API_KEY",
    )
    assert post(guard, routing()).json()["error"]["message"] == "Bad key Bearer [redacted]"
    assert "Bearer mine" in post(guard, routing(), headers={"authorization": "Bearer mine"}).text


@pytest.mark.usefixtures("either_store")
def test_old_and_surplus_decisions_are_forgotten_and_what_they_taught_is_not(guarded):
    guard = guarded(loyal, config=ARGUMENT)
    asked = {"model": "m", "messages": HELLO, "tools": [{"type": "function", "function": SEARCH}]}
    corrected = guard.complete(**asked)["decision_id"]
    ids = [guard.complete(**routing())["decision_id"] for _ in range(5)]
    assert guard.feedback(corrected, needs_tool=False) and guard.feedback(ids[0], 1)
    guard.close()
    guard = guarded(loyal, config=ARGUMENT, keep_rows=2)
    eventually(lambda: [row["id"] for row in rows()] == [corrected, *ids[-2:]])
    with pytest.raises(knowdo.InputError, match="past keeping"):
        guard.feedback(ids[1], 1)
    guarded(loyal, keep_days=1e-9)
    eventually(lambda: not rows() and not query("SELECT * FROM toolsets"))
    assert query("SELECT action, count FROM rewards") == [{"action": "billing", "count": 1}]


@pytest.mark.parametrize(("fail", "status"), [("open", 200), ("closed", 503)])
def test_a_locked_trail_fails_open_or_closed_and_acknowledges_no_feedback(guarded, monkeypatch, fail, status):
    monkeypatch.setattr("knowdo.data.guard_db._BUSY_MS", 20)
    guard = guarded(loyal, "explore", config=ARGUMENT, fail=fail)
    earlier = guard.complete(**routing())["decision_id"]
    with closing(sqlite3.connect(guard.path / "guard.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        assert post(guard, routing()).status_code == status
        with pytest.raises(knowdo.KnowdoError, match="not stored"):
            guard.feedback(earlier, 1)
    assert guard.feedback(earlier, 1) and post(guard, routing()).status_code == 200


@pytest.mark.usefixtures("either_store")
def test_a_guard_works_inside_a_running_loop_and_a_cancelled_call_is_recorded(guarded):
    done = threading.Event()
    guard = guarded(
        lambda body: (done.wait(5) and None) if body["model"] == "slow" else says("chat", body, "Hi there.")
    )

    async def notebook():
        client = openai.AsyncOpenAI(api_key="k", http_client=guard.async_http_client())
        chunks = await client.chat.completions.create(model="m", messages=HELLO, stream=True)
        assert "".join([c.choices[0].delta.content or "" async for c in chunks if c.choices]) == "Hi there."
        assert guard.complete(model="m", messages=HELLO)["choices"]
        slow = asyncio.ensure_future(client.chat.completions.create(model="slow", messages=HELLO))
        await asyncio.to_thread(eventually, lambda: len(guard.server.bodies) == 3)
        slow.cancel()

    asyncio.run(notebook())
    eventually(lambda: [row["outcome"] for row in rows()] == ["ok", "ok", "cancelled"])
    done.set()


def test_a_function_can_be_guarded_and_a_closed_guard_says_so():
    config = written(f'[choice]\nkind = "actions"\nactions = {TEAMS}')
    with knowdo.Guard(
        lambda messages: "ACTION: billing", config=config, remedies="explore:budget=1,allowed=infra"
    ) as guard:
        result = guard.complete(messages=HELLO)
        assert result["choices"][0]["message"]["content"] == "ACTION: infra"
        assert guard.feedback(result["decision_id"], 1) and guard.status()["format"] == 1
    with pytest.raises(knowdo.InputError, match="closed"):
        guard.complete(messages=HELLO)


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        ("", "", "Name what to guard"),
        ("--upstream URL --model hf:x", "", "not both"),
        ("--upstream ftp://x", "", "--upstream is not a URL"),
        ("--model baseline:ucb", "", "cannot be served"),
        ("--upstream URL --with try-all", "", "acts on a choice, and none is named"),
        ("--upstream URL --with explore:allowed=sales", ARGUMENT, "Unknown option in explore"),
        ("--upstream URL --with try-all --with tool-gate", '[choice]\nkind = "tool"', "would never act"),
        ("--upstream URL", '[choice]\nkind = "actions"\nactions = ["a", "A"]', "each named once"),
        ("--upstream URL --set holdot=1", "", "Did you mean 'holdout'"),
        ("--upstream URL --set price=cheap", "", "write it as IN,OUT"),
        ("--upstream URL", "[guard]\nholdout = 2", "guard.toml, [guard]: holdout = 2"),
        ("--upstream URL", "[settings]\nshadow = true", "move shadow from [settings] to a [guard] table"),
        ("--upstream URL", 'scenario = "gone.toml"', "copy it too"),
        ("--upstream URL --host 0.0.0.0", "", "Set KNOWDO_API_KEY"),
        ("--upstream URL --port PORT", "", "Address already in use"),
        ("--upstream URL --port 0 --out guard.toml", "", "Cannot keep the guard's state"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(cli, serve, flags, config, cause):
    server = serve(loyal)
    flags = flags.replace("URL", server.url).replace("PORT", str(server.server_port))
    assert cause in cli(f"serve {flags} --config {written(config)}").refusal()


@pytest.mark.slow
def test_the_file_that_fix_wrote_names_the_upstream_and_still_audits(serve):
    server = serve(lambda body: completion("ACTION: billing"))
    released = Path(__file__).parents[1] / "formats" / "guard-1"
    Path("tickets.toml").write_text((released / "tickets.toml").read_text())
    text = (
        (released / "guard.toml")
        .read_text()
        .replace('"baseline:random"', f'"openai:m"\nbase_url = "{server.url}"')
    )
    config = written(f"{text}\n[guard]\nseed = 1\n")
    assert knowdo.audit(config=config, samples=1).summary["probes"]["bandit"]["remedies"]
    Path("tickets.toml").unlink()
    with knowdo.Guard(config=config) as guard:
        said = {
            guard.complete(model="m", messages=HELLO)["choices"][0]["message"]["content"] for _ in range(20)
        }
    assert said == {f"ACTION: {team}" for team in TEAMS}


def test_another_file_or_a_newer_format_is_left_as_it_is(guarded):
    guarded(loyal).close()
    for pragma, cause in (
        ("user_version = 2", "reads up to 1"),
        ("application_id = 0", "not a guard's state"),
    ):
        query(f"PRAGMA {pragma}")
        with pytest.raises(knowdo.InputError, match=cause):
            guarded(loyal)


@pytest.mark.parametrize("shadow", [False, True])
def test_a_second_try_that_the_upstream_refuses_is_a_failure_in_shadow_too(guarded, shadow):
    def answer(body):
        return failure(400, "No") if len(body["messages"]) > 1 or body["model"] == "bad" else loyal(body)

    guard = guarded(answer, "self-correct", "summary", config=ARGUMENT, shadow=shadow)
    assert [post(guard, routing(model=name)).status_code for name in ("m", "bad")] == [200, 400]
    guard.close()
    assert [row["failure"] for row in rows()] == [
        "self-correct: the upstream refused the changed request",
        None,
    ]


def test_one_prompt_that_is_too_long_for_a_second_model_fails_no_other(guarded, serve):
    refused = threading.Event()

    def judge(body):
        if "long" in prompt_of(body):
            return failure(400, "prompt is too long")
        return refused.wait(10) and "Answer: No"

    second = serve(judge)
    guard = guarded(lambda body: "7", f"verifier:model=openai:s,base_url={second.url}", fail="closed")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(post, guard, {"model": "m", "messages": HELLO})
        eventually(lambda: second.bodies)
        assert (
            post(guard, {"model": "m", "messages": [{"role": "user", "content": "long"}]}).status_code == 503
        )
        refused.set()
        assert waiting.result().status_code == 200


@pytest.mark.usefixtures("either_store")
def test_closing_ends_the_calls_of_other_threads_and_records_them(guarded):
    done = threading.Event()
    guard = guarded(lambda body: done.wait(10) and None, drain=0)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(guard.complete, **routing())
        eventually(lambda: guard.server.bodies)
        guard.close()
        with pytest.raises(knowdo.InputError, match="closed"):
            waiting.result(10)
    done.set()
    assert [row["outcome"] for row in rows()] == ["cancelled"]


def test_a_route_that_only_ends_like_a_guarded_one_keeps_its_path(guarded):
    guard = guarded(loyal)
    post(guard, {}, "/threads/t1/messages")
    guard.http_client().post("http://guard/v1beta/openai/chat/completions", json=routing())
    assert guard.server.paths == ["/v1/threads/t1/messages", "/v1/chat/completions"] and len(rows()) == 1


def test_a_long_stream_is_recorded_whole(guarded):
    head, piece, rest = stream("chat", "abc").split("\n\n", 2)
    guard = guarded(
        lambda body: Response("\n\n".join([head, *[piece] * 1000, rest]), headers=EVENTS), keep_text=True
    )
    post(guard, routing(stream=True))
    assert rows()[0]["reply"] == "a" * 1000 + "bc"


def test_a_call_that_cannot_be_forced_is_asked_for_in_words(guarded):
    def answer(body):
        if "tool_choice" in body:
            return failure(400, "Thinking may not be enabled when tool_choice forces tool use.")
        return loyal(body) if "Call one of your tools" in prompt_of(body) else "Paris."

    guard = guarded(judging("chat", "Yes", answer), "tool-gate:draws=1", fail="closed")
    assert guard.complete(**routing())["usage"]["total_tokens"] == 315 and rows()[0]["failure"] is None


def test_a_tool_loop_is_costed_by_episode_and_its_later_turns_are_no_decisions(guarded):
    def answer(body):
        return loyal(body) if "tools" in body and len(body["messages"]) == 1 else "Paris."

    guard = guarded(judging("chat", "No", answer), "tool-gate:draws=1", holdout=0.5)
    for episode in range(30):
        asked = routing(extra_headers={"x-knowdo-episode": str(episode)})
        if (result := guard.complete(**asked))["choices"][0]["message"].get("tool_calls"):
            heard = {"role": "tool", "tool_call_id": "call_0", "content": "Paris"}
            result = guard.complete(**asked | {"messages": [*HELLO, result["choices"][0]["message"], heard]})
        guard.feedback(result["decision_id"], 1)
    found = guard.status()
    assert [found["cost"]["tokens"][side]["value"] for side in ("guarded", "holdout", "difference")] == [
        210,
        210,
        0,
    ]
    assert found["cost"]["tool_calls"]["difference"]["value"] == -1
    assert (found["feedback"]["holdout"]["value"], found["overrides"]["guarded"]["value"]) == (1, 1)
