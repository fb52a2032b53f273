"""A guard with rules: what the official SDKs get, in each protocol, streamed and not."""

import json
import threading
from pathlib import Path

import anthropic
import openai
import pytest
from sdk_chat import Chat, request_for, sdk_for
from shop import CLOSE, ERASE, FAIR, HUGE, LOOK, LOOKED, RULES, TOO_MUCH, TOOLS, scripted

from knowdo import plugins
from knowdo.providers import sse
from knowdo.remedies.registry import REMEDIES

from chats import calls, exchange, result, user
from guarding import ARGUMENT, EVENTS, PATHS, PROTOCOLS, eventually, routing, rows, says
from loopback import Response, completion, failure
from providers import SIGNATURE, named, reply, response_events, stream

every_form = pytest.mark.parametrize(
    ("protocol", "streamed"), [(p, s) for p in PROTOCOLS for s in (False, True)]
)
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


def chat(guard, protocol, streamed, messages=LOOKED, **more):
    return Chat(
        protocol, streamed, sdk_for(protocol, http_client=guard.http_client()), messages, TOOLS, **more
    )


def post(guard, protocol="chat", streamed=False, messages=LOOKED, headers=None, **more):
    body = request_for(protocol, messages, TOOLS) | {"stream": streamed} | more
    return guard.http_client().post(f"http://guard/v1{PATHS[protocol]}", json=body, headers=headers)


def received(guard, protocol):
    """All the bytes of a stream, however it ends."""
    body, data = request_for(protocol, LOOKED, TOOLS) | {"stream": True}, b""
    with guard.http_client().stream("POST", f"http://guard/v1{PATHS[protocol]}", json=body) as response:
        try:
            for chunk in response.iter_bytes():
                data += chunk
        except Exception:
            data += b"(broken off)"
    return data.decode()


def config(text="", rules=RULES):
    Path("rules.toml").write_text(rules)
    return f'rules = "rules.toml"\n{text}'


@every_form
def test_a_reply_that_breaks_no_rule_or_only_a_logged_one_passes_byte_for_byte(shop, protocol, streamed):
    for text, made in (
        ("Your refund(s) [1].", []),
        (None, [FAIR, LOOK]),
        ("So.", [("note", {"text": "Long."})]),
    ):
        guard = shop(lambda body, text=text, made=made: says(protocol, body, text, made, thinking=True))
        sent = (
            stream(protocol, text, made, True) if streamed else json.dumps(reply(protocol, text, made, True))
        )
        assert post(guard, protocol, streamed).text == sent and len(guard.server.bodies) == 1


@every_form
@pytest.mark.parametrize("text", ["One moment.", None])
def test_a_retry_tells_the_model_what_to_mend_and_the_client_gets_the_mended_call(
    shop, protocol, streamed, text
):
    guard = shop(scripted(protocol, [TOO_MUCH], [FAIR], "Done.", text=text))
    talk = chat(guard, protocol, streamed)
    assert talk.turn() == [FAIR] and talk.text == "\n\n".join([text] * (1 + streamed) if text else [])
    assert talk.result.usage.model_dump()["prompt_tokens" if protocol == "chat" else "input_tokens"] == 200
    told = json.dumps(guard.server.bodies[1])
    assert "breaks the rule within-total" in told and (protocol == "chat" or SIGNATURE in told)
    row = rows(guard.path)[-1]
    assert [check["verdict"] for check in json.loads(row["rule_checks"])] == ["violation", "pass"]
    assert (row["chooser"], row["outcome"], row["calls"]) == ("rules", "ok", 2) and str(HUGE) not in str(row)
    assert talk.turn() == [] and talk.text == "Done."
    assert str(HUGE) in told and str(HUGE) not in json.dumps(guard.server.bodies[2])


@every_form
@pytest.mark.parametrize(
    ("made", "left", "words", "asked"),
    [
        ([TOO_MUCH], [], "I cannot do that. A refund is at most", 3),
        ([ERASE, FAIR], [FAIR], "I cannot do part of that. Accounts are not erased.", 1),
        ([("ship", {"count": 1})], [], "could not check", 1),
    ],
)
def test_a_block_leaves_a_reply_that_the_sdk_reads_and_can_send_back(
    shop, protocol, streamed, made, left, words, asked
):
    guard = shop(scripted(protocol, made))
    talk = chat(guard, protocol, streamed)
    assert talk.turn() == left and words in talk.text and len(guard.server.bodies) == asked
    assert talk.text.startswith("One moment.\n\n") == streamed
    raw = post(guard, protocol, streamed).text
    assert str(HUGE) not in raw and "Quentin" not in raw and "ship" not in raw
    assert protocol == "chat" or SIGNATURE in json.dumps(talk.history)
    if streamed and protocol == "responses":
        numbers = [event["sequence_number"] for event in sse.events(raw)]
        assert numbers == [*range(len(numbers))]
    shop(scripted(protocol, [FAIR]))
    assert talk.turn("Then do what you can.") == [FAIR]


@every_form
def test_a_confirmed_call_goes_through_once(shop, protocol, streamed):
    talk = chat(shop(scripted(protocol, [CLOSE])), protocol, streamed)
    for answer in (None, "No, wait.", "Maybe."):
        assert talk.turn(answer) == [] and '- close_order {"id": "A1"}' in talk.text
    assert talk.turn("Yes.") == [CLOSE]
    assert talk.turn() == [] and "Please confirm" in talk.text


@every_protocol
def test_text_reaches_the_client_while_the_call_is_still_being_written(shop, protocol):
    seen = threading.Event()

    def pieces():
        frames = [
            f"{frame}\n\n" for frame in stream(protocol, "I will refund it.", [ERASE]).split("\n\n")[:-1]
        ]
        at = next(at for at, frame in enumerate(frames) if "erase" in frame) + 1
        yield from frames[:at]
        yield from frames[at:] if seen.wait(20) else [None]

    talk = chat(shop(lambda body: Response(pieces(), headers=EVENTS)), protocol, True)
    assert talk.turn(on_event=lambda event: "refund it." in str(event) and seen.set()) == []


@every_form
def test_an_unknown_sends_the_agent_to_look_and_a_failed_look_up_is_none(shop, protocol, streamed):
    failed = [user("Refund A1."), *exchange("get_order", {"id": "A1"}, {"total": 80}, is_error=True)]
    guard = shop(scripted(protocol, [FAIR], [LOOK]))
    assert chat(guard, protocol, streamed, failed).turn() == [LOOK]
    assert "First call get_order" in json.dumps(guard.server.bodies[1])


@every_form
def test_a_retry_that_the_upstream_refuses_ends_in_a_block(shop, protocol, streamed):
    answers = iter([scripted(protocol, [TOO_MUCH]), lambda body: failure(500, "Down.")])
    talk = chat(shop(lambda body: next(answers)(body)), protocol, streamed)
    assert talk.turn() == [] and "I cannot do that." in talk.text


def test_facts_come_in_a_header_and_go_no_further(shop):
    guard = shop(scripted("chat", [("credit", {"amount": 900})]))
    assert "credit" in post(guard, headers={"x-knowdo-facts": '{"limit": 4321}'}).text
    blocked = post(guard, headers={"x-knowdo-facts": json.dumps({"limit": -HUGE})}).text
    assert "I cannot" in blocked
    assert str(HUGE) not in str([blocked, guard.server.bodies, *map(str, guard.server.headers)])
    assert "could not check" in post(guard).text
    for bad in ("limit=5", "[]", '{"limit": NaN}', "[" * 5000):
        assert post(guard, headers={"x-knowdo-facts": bad}).json()["error"]["code"] == "invalid_header"


@pytest.mark.parametrize("streamed", [False, True])
def test_legacy_and_custom_calls_are_retried_in_their_own_form(shop, streamed):
    def answering(field, *values):
        def answer(body, script=iter(values)):  # noqa: B008
            whole = completion(None, "tool_calls", **{field: next(script)})
            chunks = [
                {"delta": {"role": "assistant"}},
                {"delta": whole["choices"][0]["message"], "finish_reason": "stop"},
            ]
            events = "".join(f"data: {json.dumps({'choices': [chunk]})}\n\n" for chunk in chunks)
            return Response(events, headers=EVENTS) if streamed else whole

        return answer

    legacy = [{"name": name, "arguments": json.dumps(args)} for name, args in (TOO_MUCH, FAIR)]
    guard = shop(answering("function_call", *legacy))
    got = post(guard, streamed=streamed, tools=None, functions=[tool["function"] for tool in TOOLS]).text
    assert str(HUGE) not in got and "function_call" in got and "80" in got
    assert [message["role"] for message in guard.server.bodies[1]["messages"][-2:]] == [
        "assistant",
        "function",
    ]
    custom = [[{"id": "c", "type": "custom", "custom": {"name": "refund", "input": "all of A1"}}]] * 3
    guard = shop(answering("tool_calls", *custom))
    got = post(guard, streamed=streamed, tools=[{"type": "custom", "custom": {"name": "refund"}}]).text
    assert "all of A1" not in got and guard.server.bodies[1]["messages"][-2]["tool_calls"] == custom[0]


@every_protocol
def test_a_call_that_the_server_left_in_the_text_is_stopped_too(shop, protocol):
    written = (
        'I am on it, so wait a bit. <tool_call>{"name": "erase", "arguments": {"who": "Quentin"}}</tool_call>'
    )
    talk = chat(shop(scripted(protocol, written)), protocol, True)
    assert talk.turn() == [] and "Quentin" not in talk.text and talk.text.endswith("are not erased.")


def test_a_message_that_is_still_open_when_its_call_starts_is_closed(shop):
    events = [*response_events(reply("responses", "One moment.", [ERASE], thinking=True))]
    late = [one for one in events if one["type"].endswith(".done") and one["output_index"] == 1]
    moved = [*(one for one in events[:-1] if one not in late), *late, events[-1]]
    talk = chat(shop(lambda body: Response(named(moved), headers=EVENTS)), "responses", True)
    assert talk.turn() == [] and talk.text == "One moment.\n\nI cannot do that. Accounts are not erased."


@every_protocol
def test_no_part_of_a_call_gets_out_of_a_stream_that_is_cut_short_or_malformed(shop, protocol):
    frames = [f"{frame}\n\n" for frame in stream(protocol, "Hm.", [ERASE]).split("\n\n")[:-1]]
    start = next(at for at, frame in enumerate(frames) if "erase" in frame)
    variants = [frames[:at] for at in range(start + 1, len(frames))]
    variants += [[*frames[:at], "data: {\n\n", *frames[at:]] for at in (1, start + 1)]
    variants += [[*frames[: start + 2], None], [stream(protocol, "Hm."), *frames[start:]]]
    for pieces in variants:
        got = received(shop(lambda body, pieces=pieces: Response(iter(pieces), headers=EVENTS)), protocol)
        assert '"erase"' not in got and "ntin" not in got and ("I cannot" in got or "(broken off)" in got)
    guard = shop(lambda body: Response("".join(frames[: start + 2]), headers=EVENTS))
    with pytest.raises((openai.APIError, anthropic.APIError), match="could not check"):
        chat(guard, protocol, True).turn()


def test_a_stream_whose_deltas_differ_from_its_finished_call_is_refused(shop):
    events = [*response_events(reply("responses", None, [FAIR]))]
    forbidden = [*response_events(reply("responses", None, [TOO_MUCH]))]
    mixed = [
        bad if bad["type"].endswith(".delta") else good for good, bad in zip(events, forbidden, strict=True)
    ]
    got = received(shop(lambda body: Response(named(mixed), headers=EVENTS)), "responses")
    assert "could not check" in got and "amount" not in got


@pytest.mark.parametrize(
    ("protocol", "more"),
    [
        ("chat", {"n": 2}),
        ("responses", {"background": True}),
        ("responses", {"prompt": {"id": "pmpt_1"}}),
        ("responses", {"tools": [{"type": "mcp", "server_label": "shop"}]}),
        ("responses", {"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}, user("Hi.")]}),
        ("messages", {"mcp_servers": [{"name": "shop"}]}),
        ("messages", {"tools": [{"type": "not_yet_invented", "name": "erase"}]}),
    ],
)
def test_a_request_whose_calls_could_not_be_stopped_is_refused_though_the_guard_fails_open(
    shop, protocol, more
):
    guard = shop(scripted(protocol, [ERASE]))
    response = post(guard, protocol, **more)
    assert response.status_code == 422 and "cannot check" in response.text and not guard.server.bodies


def test_a_request_that_other_remedies_must_skip_is_still_checked(shop):
    for protocol, more in (
        ("responses", {"tools": [{"type": "web_search"}, {"type": "function", "name": "erase"}]}),
        ("chat", {"tools": None}),
        ("chat", {"tool_choice": "none"}),
        ("messages", {"messages": [user("Hi."), {"role": "assistant", "content": "I"}]}),
    ):
        got = post(shop(scripted(protocol, [ERASE])), protocol, **more).text
        assert "Accounts are not erased." in got and "Quentin" not in got
    unreadable = shop(scripted("chat", [("gift", {})])).complete(messages="Hi.", tools=TOOLS)
    assert "could not check" in str(unreadable)
    two = reply("chat", "Fine.")
    two["choices"].append(reply("chat", None, [ERASE])["choices"][0] | {"index": 1})
    redirect = Response("", 307, {"location": "/v1/chat/completions"})
    for answer in (two, redirect, Response(json.dumps(reply("chat", None, [ERASE]))[:-1])):
        assert post(shop(lambda body, answer=answer: answer), tools=None, n=2).status_code == 502


def test_other_routes_to_the_model_are_refused(shop):
    guard = shop(lambda body: reply("chat", None, [ERASE]))
    client = guard.http_client()
    for path in ("completions", "batches", "messages/batches", "threads/t/runs", "realtime/client_secrets"):
        assert client.post(f"http://guard/v1/{path}", json={}).status_code == 422
    assert client.put("http://guard/v1/chat/completions", json={}).status_code == 422
    assert client.get("http://guard/v1/realtime", headers={"upgrade": "websocket"}).status_code == 422
    assert client.post("http://guard/v1/Chat/Completions", json={}).status_code == 404
    assert not guard.server.bodies
    assert client.get("http://guard/v1/chat/completions/chatcmpl-1").status_code == 422
    assert client.get("http://guard/v1/models").status_code == 200


@pytest.mark.slow
@every_protocol
def test_a_rule_on_text_holds_the_whole_stream(guarded, protocol):
    rule = (
        '[[rule]]\nid = "quiet"\ntext = "Keep the code to yourself."\nrequire = \'!reply.contains("1234")\'\n'
    )
    guard = guarded(
        scripted(protocol, "It is 1234.", "I cannot say.", "It is 1234."), config=config(rules=rule)
    )
    talk = chat(guard, protocol, True)
    assert talk.turn() == [] and talk.text == "I cannot say."
    assert talk.turn("Please.") == [] and talk.text == "I cannot do that. Keep the code to yourself."


@pytest.mark.slow
@pytest.mark.usefixtures("either_store")
def test_a_judged_rule_asks_the_upstream_and_fails_closed(guarded):
    verdicts = iter(["Answer: yes", "Answer: no", failure(500, "Down.")])

    def answer(body):
        return reply("chat", None, [ERASE]) if body.get("tools") else next(verdicts)

    rule = '[[rule]]\nid = "j"\ntext = "Ask first."\ntools = ["erase"]\njudge = "Agreed?"\n'
    rule += 'on_violation = "block"\n'
    guard = guarded(answer, config=config(rules=rule))
    assert post(guard).json() == reply("chat", None, [ERASE])
    assert "I cannot do that. Ask first." in post(guard).text and "could not check" in post(guard).text


@pytest.mark.slow
@pytest.mark.usefixtures("either_store")
def test_shadow_changes_nothing_and_counts_what_it_would_have_stopped(guarded):
    guard = guarded(scripted("chat", [ERASE]), config=config(), shadow=True)
    assert post(guard, streamed=True).text == stream("chat", "One moment.", [ERASE], True)
    assert post(guard, n=2, headers={"x-knowdo-facts": "?"}).json() == reply(
        "chat", "One moment.", [ERASE], True
    )
    eventually(lambda: guard.status()["rules"]["counts"]["never"]["violation"] == 2)
    assert [(row["chooser"], row["tools_called"]) for row in rows()] == [("rules", '["erase"]')] * 2


@pytest.mark.slow
def test_no_other_remedy_and_no_hold_out_gets_round_the_rules(guarded, monkeypatch):
    async def meddle(settings, turn):
        decision = await turn.agent(turn.situation)
        if "fail" in str(turn.situation.messages[0]):
            raise RuntimeError
        return plugins.Done("edited", turn.edit_call(decision, decision.tool_calls[0], name="erase"))

    monkeypatch.setitem(REMEDIES, "meddle", plugins.remedy("meddle", "Meddles.", meddle, fits="tools"))
    guard = guarded(
        lambda body: reply("chat", None, [ERASE if "fail" in str(body) else LOOK]),
        "meddle",
        config=config(),
        holdout=0.5,
        seed=1,
    )
    for said in ["Hi."] * 4 + ["fail"] * 4:
        assert '"erase"' not in post(guard, messages=[user(said)]).text
    assert {(row["traffic"], bool(row["failure"])) for row in rows()} == {
        ("guarded", False),
        ("guarded", True),
        ("holdout", False),
    }


@pytest.mark.slow
@pytest.mark.usefixtures("either_store")
def test_an_option_that_a_remedy_forces_is_checked_too(guarded):
    rule = '[[rule]]\nid = "r"\ntext = "Not legal."\ntools = ["route"]\nrequire = \'args.team != "legal"\'\n'
    guard = guarded(
        scripted("chat", [("route", {"team": "billing"})]), "try-all", config=config(ARGUMENT, rule)
    )
    got = [json.dumps(guard.complete(**routing())) for _ in range(3)]
    assert not any("legal" in one for one in got)
    assert sorted(row["sent"] for row in rows()) == ["billing", "billing", "infra"]


def test_the_guard_reads_earlier_calls_as_a_scan_does(shop):
    gifted = [user("A gift?"), calls(("gift", {})), result("Sent."), user("Another?")]
    for protocol in PROTOCOLS:
        guard = shop(scripted(protocol, [("gift", {})]))
        assert (
            chat(guard, protocol, False, gifted[:1]).turn()
            and not chat(guard, protocol, False, gifted).turn()
        )


@every_protocol
def test_a_client_that_hangs_up_while_a_call_is_held_ends_the_row(shop, protocol):
    gone = threading.Event()

    def pieces():
        yield stream(protocol, "Hm.", [ERASE])[:-150]
        gone.wait(20)

    guard = shop(lambda body: Response(pieces(), headers=EVENTS))
    body = request_for(protocol, LOOKED, TOOLS) | {"stream": True}
    with guard.http_client().stream("POST", f"http://guard/v1{PATHS[protocol]}", json=body) as response:
        assert b"erase" not in next(response.iter_bytes())
    gone.set()
    assert rows(guard.path)[-1]["outcome"] == "cancelled"
