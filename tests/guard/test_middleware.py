"""Plugin remedies that edit, retry and block, in the guard and in audits."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import openai
import pytest

import knowdo
from knowdo import plugins
from knowdo.data.guard_db import prepare
from knowdo.providers import sse
from knowdo.remedies.registry import REMEDIES

from guarding import (
    ARGUMENT,
    EVENTS,
    HELLO,
    PATHS,
    PROTOCOLS,
    ask,
    function,
    query,
    routing,
    rows,
    says,
    team_in,
)
from loopback import Response, failure
from providers import SIGNATURE, THOUGHT, reply, stream

every_form = pytest.mark.parametrize(
    ("protocol", "streamed"), [(p, s) for p in PROTOCOLS for s in (False, True)]
)
TOOLS = [function("lookup"), function("refund"), function("credit")]
LOOKUP, REFUND = ("lookup", {"note": "7"}), ("refund", {"note": "everything"})
BILLING = ("route", {"team": "billing"})
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
STOPPED = {"chat": "stop", "responses": "completed", "messages": "end_turn"}
CALLING = {"chat": "tool_calls", "responses": "completed", "messages": "tool_use"}


def refunds(decision):
    return [call for call in decision.tool_calls if call.name == "refund"]


async def block(turn, decision):
    return turn.block(decision, "Not allowed.") if refunds(decision) else decision


async def drop(turn, decision):
    return turn.drop_calls(decision, refunds(decision))


async def edit(turn, decision):
    for call in refunds(decision):
        decision = turn.edit_call(decision, call, arguments={"note": "little"})
        decision = turn.edit_text(turn.edit_call(decision, call, name="credit"), "A credit instead.")
    return decision


async def retry(turn, decision):
    for _ in range(2):
        if refunds(decision):
            second = await turn.retry(decision, "Refunds are not allowed.")
            decision = decision if second.outcome == "error" else second
    return await block(turn, decision)


@pytest.fixture
def plugin(monkeypatch):
    """Install a remedy that passes the agent's decision through a function, and return its name."""

    def install(review, name="policy", fits="any"):
        async def act(settings, turn):
            decision = await turn.agent(turn.situation)
            reviewed = await review(turn, decision)
            return plugins.Done("passed" if reviewed is decision else "stopped", reviewed)

        monkeypatch.setitem(REMEDIES, name, plugins.remedy(name, "A policy.", act, fits=fits))
        return name

    return install


def calling(protocol, *calls, text=None):
    return lambda body: says(protocol, body, text, calls, thinking=True)


def post(guard, body=None, path="/chat/completions"):
    offered = [{"type": "function", "function": tool} for tool in TOOLS]
    return guard.http_client().post(f"http://guard/v1{path}", json=body or routing(tools=offered))


def logged_calls(row):
    return [json.loads(row[column]) for column in ("proposed_calls", "final_calls")]


@pytest.mark.slow
@every_form
@pytest.mark.parametrize(
    ("review", "text", "calls"),
    [
        (block, "Not allowed.", []),
        (drop, "", [LOOKUP]),
        (edit, "A credit instead.", [("credit", {"note": "little"}), LOOKUP]),
    ],
)
def test_the_sdks_read_the_edited_reply_and_no_trace_of_the_old_call(
    guarded, plugin, protocol, streamed, review, text, calls
):
    def answer(body):
        if streamed:
            return calling(protocol, REFUND, LOOKUP)(body)
        return {**reply(protocol, None, [REFUND, LOOKUP], thinking=True), "novel": 1}

    guard = guarded(answer, plugin(review))
    got = ask(protocol, streamed, TOOLS, http_client=guard.http_client())
    assert (got.text, got.calls, got.finish) == (text, calls, (CALLING if calls else STOPPED)[protocol])
    (row,) = rows()
    assert (row["chooser"], row["changed"], row["said"]) == ("policy", 1, None)
    assert json.loads(row["tools_called"] or "[]") == [name for name, _ in calls]
    proposed, final = logged_calls(row)
    assert proposed == [{"name": "refund"}, {"name": "lookup"}]
    assert final == [{"name": name, **({"changed": True} if name == "credit" else {})} for name, _ in calls]
    raw = post(guard, guard.server.bodies[0], PATHS[protocol]).text
    assert "refund" not in raw and "ever" not in raw and "thing" not in raw
    assert (THOUGHT[:4] if protocol == "chat" else SIGNATURE) in raw and (streamed or '"novel": 1' in raw)
    if streamed and protocol == "responses":
        numbers = [event["sequence_number"] for event in sse.events(raw)]
        assert numbers == [*range(len(numbers))] or review is edit


@every_form
def test_dropping_the_only_call_leaves_a_message_that_can_be_sent_back(guarded, plugin, protocol, streamed):
    guard = guarded(calling(protocol, REFUND), plugin(drop, fits="tools"), keep_text=True)
    got = ask(protocol, streamed, TOOLS, http_client=guard.http_client())
    assert (got.text, got.calls, got.finish) == ("I cannot do that.", [], STOPPED[protocol])
    (row,) = rows()
    assert row["said"] == got.text
    assert logged_calls(row) == [[{"name": "refund", "arguments": json.dumps(REFUND[1])}], []]


def results_in(protocol, body):
    """The ids of the calls in a request, and the ids that its results answer."""
    if protocol == "chat":
        calls = [call["id"] for m in body["messages"] for call in m.get("tool_calls", ())]
        return calls, [m["tool_call_id"] for m in body["messages"] if m["role"] == "tool"]
    if protocol == "responses":
        items = body["input"] if isinstance(body["input"], list) else []
        kinds = "function_call", "function_call_output"
        return tuple([item["call_id"] for item in items if item.get("type") == kind] for kind in kinds)
    blocks = [b for m in body["messages"] if isinstance(m["content"], list) for b in m["content"]]
    keys = {"tool_use": "id", "tool_result": "tool_use_id"}
    return tuple([b[key] for b in blocks if b["type"] == kind] for kind, key in keys.items())


@every_form
def test_a_retry_answers_every_call_and_keeps_the_conversation_so_far(guarded, plugin, protocol, streamed):
    def answer(body):
        insists = len(results_in(protocol, body)[0]) < 4
        return calling(protocol, *[REFUND] * insists, LOOKUP)(body)

    guard = guarded(answer, plugin(retry))
    got = ask(protocol, streamed, TOOLS, http_client=guard.http_client())
    assert (got.calls, got.tokens) == ([LOOKUP], (300, 15))
    calls, results = results_in(protocol, last := guard.server.bodies[-1])
    assert calls == results and len(calls) == str(last).count("Refunds are not allowed.") == 4
    assert protocol == "chat" or SIGNATURE in str(last)
    (row,) = rows()
    assert logged_calls(row) == [[{"name": "refund"}, {"name": "lookup"}], [{"name": "lookup"}]]
    assert (row["chooser"], row["added_calls"]) == ("policy", 2)


@every_form
def test_text_is_retried_and_edited_on_a_turn_with_no_tools(guarded, plugin, protocol, streamed):
    async def shout(turn, decision):
        second = await turn.retry(decision, "Shorter.")
        return turn.edit_text(second, second.text.upper())

    guard = guarded(
        lambda body: says(protocol, body, "Hi." if "Shorter." in str(body) else "Hello."), plugin(shout)
    )
    assert ask(protocol, streamed, http_client=guard.http_client()).text == "HI."


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("calls", "shadow"), [([LOOKUP], False), ([REFUND], True)])
def test_a_reply_that_passes_or_is_in_shadow_keeps_its_bytes(guarded, plugin, streamed, calls, shadow):
    raw = stream("chat", None, calls) if streamed else json.dumps(reply("chat", None, calls), indent=3)
    guard = guarded(
        lambda body: Response(raw, headers=EVENTS if streamed else {}), plugin(block), shadow=shadow
    )
    sent = json.dumps(routing(tools=[{"type": "function", "function": t} for t in TOOLS]), indent=1).encode()
    got = guard.http_client().post("http://guard/v1/chat/completions", content=sent)
    assert (got.text, guard.server.raw) == (raw, [sent])
    guard.close()
    (row,) = rows()
    names = [{"name": calls[0][0]}]
    assert logged_calls(row) == [names, [] if shadow else names]
    assert (row["tools_called"], row["changed"]) == (json.dumps([calls[0][0]]), shadow)


async def crash_after_blocking(turn, decision):
    turn.block(decision)
    raise RuntimeError


async def add_a_call(turn, decision):
    return replace(decision, tool_calls=(replace(decision.tool_calls[0], id="new"),))


async def retry_once(turn, decision):
    return await turn.retry(decision, "No.")


@pytest.mark.parametrize(
    ("review", "status"), [(crash_after_blocking, 503), (add_a_call, 503), (retry_once, 400), (retry, 200)]
)
def test_failing_open_never_sends_a_call_that_was_stopped(guarded, plugin, review, status):
    def answer(body):
        return failure(400, "Too long") if len(body["messages"]) > 1 else calling("chat", REFUND)(body)

    guard = guarded(answer, plugin(review), fail="open")
    got = post(guard)
    assert got.status_code == status and "everything" not in got.text
    assert logged_calls(rows()[0]) == [[{"name": "refund"}], []]


@pytest.mark.parametrize("edit_reply", [lambda *args: [][0], lambda dialect, response, edit, usage: response])
def test_a_block_that_cannot_be_written_is_an_error(guarded, plugin, monkeypatch, edit_reply):
    monkeypatch.setattr("knowdo.guard.remedy_runner.edit_response", edit_reply)
    guard = guarded(calling("chat", REFUND), plugin(block), fail="open")
    with pytest.raises(openai.InternalServerError, match="could not be written"):
        ask("chat", False, TOOLS, http_client=guard.http_client())
    assert (rows()[0]["status"], rows()[0]["tools_called"]) == (503, None)


@pytest.mark.parametrize("others", [[], ["tool-gate"]])
@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_a_remedy_for_tools_runs_on_a_conversation_that_it_sees_in_part(guarded, plugin, protocol, others):
    guard = guarded(calling(protocol, REFUND), *others, plugin(block, fits="tools"))
    stored = {"input": "Hi.", "previous_response_id": "r", "tools": [{"type": "function", **TOOLS[1]}]}
    got = post(guard, routing(messages=IMAGE) if protocol == "chat" else stored, PATHS[protocol])
    assert "Not allowed." in got.text and "refund" not in got.text
    assert bool(rows()[0]["skipped"]) == bool(others)


async def raises(settings, turn):
    raise RuntimeError


async def reminds(settings, turn):
    return plugins.Done("reminded", await turn.agent(plugins.appended(turn.situation, "Be brief.")))


async def withholds(settings, turn):
    return plugins.Done("withheld", await turn.agent(replace(turn.situation, tools=())))


@pytest.mark.parametrize("fits", ["any", "tools"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("act", [raises, reminds, withholds])
def test_the_failure_of_another_remedy_does_not_switch_a_block_off(
    guarded, plugin, monkeypatch, act, order, fits
):
    def answer(body):
        return failure(400, "Too long") if "Be brief." in str(body) else calling("chat", REFUND)(body)

    monkeypatch.setitem(REMEDIES, "broken", plugins.remedy("broken", "Fails.", act, fits=fits))
    guard = guarded(answer, *["broken", plugin(block, fits=fits)][::order], fail="open")
    got = post(guard, routing(tool_choice="required"))
    assert got.json()["choices"][0]["message"]["content"] == "Not allowed."
    (row,) = rows()
    assert "tool_choice" in row["skipped"] if act is withholds else row["failure"].startswith("broken:")


@pytest.mark.parametrize("fail", ["open", "closed"])
@pytest.mark.parametrize("status", [200, 400, 500])
def test_a_remedy_may_keep_the_reply_that_it_retried_and_a_failed_retry_is_a_failure(
    guarded, plugin, status, fail
):
    async def keep_first(turn, decision):
        await turn.retry(decision, "No.")
        return decision

    def answer(body):
        fails = len(body["messages"]) > 1 and status != 200
        return failure(status, "No") if fails else calling("chat", REFUND)(body)

    got = post(guarded(answer, plugin(keep_first), fail=fail))
    sent, (row,) = fail == "open" or status == 200, rows()
    assert (got.status_code == 200, "everything" in got.text) == (sent, sent)
    assert logged_calls(row)[1] == [{"name": "refund"}] * sent
    assert row["failure"] == (
        None if status == 200 else "policy: its retry failed, so it kept the earlier reply"
    )


def replies_with_an_unread_call():
    """Responses in which a client can find the refund, although the parser does not."""
    second, malformed, legacy = (reply("chat", None, [call]) for call in (LOOKUP, REFUND, LOOKUP))
    refund = malformed["choices"][0]
    second["choices"].append({**refund, "index": 1})
    legacy["choices"][0]["message"]["function_call"] = refund["message"]["tool_calls"][0]["function"]
    refund["native_finish_reason"] = "MALFORMED_FUNCTION_CALL"
    yield from (("chat", body) for body in (second, malformed, legacy))

    def streamed(events):
        return Response("".join(f"data: {json.dumps(event)}\n\n" for event in events), headers=EVENTS)

    *events, end = filter(None, sse.events(stream("responses", None, [LOOKUP, REFUND])))
    yield "responses", streamed([*(event for event in events if not event.get("output_index")), end])
    yield "responses", streamed([*events[:-1], {**end, "response": {**end["response"], "output": []}}])
    start, *events = filter(None, sse.events(stream("messages", None, [LOOKUP])))
    yield "messages", streamed([{**start, "message": reply("messages", None, [REFUND])}, *events])
    events = filter(None, sse.events(stream("messages", None, [REFUND, LOOKUP])))
    yield "messages", streamed({**event, "index": 0} for event in events)


@pytest.mark.parametrize(("protocol", "answer"), [*replies_with_an_unread_call()])
def test_a_reply_with_a_call_that_the_remedy_did_not_see_is_not_sent(guarded, plugin, protocol, answer):
    guard = guarded(lambda body: answer, plugin(block), fail="open")
    got = post(guard, {"model": "m", "messages": HELLO, "input": "Hi."}, PATHS[protocol])
    assert got.status_code == 502 and "could not check its tool calls" in got.text
    assert (rows()[0]["outcome"], rows()[0]["input_tokens"]) == ("error", 100)


def test_calls_in_a_cut_or_broken_reply_do_not_slip_past(guarded, plugin):
    cut = reply("chat", None, [REFUND])
    cut["choices"][0]["finish_reason"] = "length"
    unfinished = "\n\n".join(stream("chat", None, [REFUND]).split("\n\n")[:5]) + "\n\n"
    answers = iter([cut, Response(unfinished, headers=EVENTS)])
    guard = guarded(lambda body: next(answers), plugin(block))
    first, second = post(guard), post(guard)
    assert (first.status_code, second.status_code) == (200, 502) and "refund" not in first.text + second.text


@pytest.mark.parametrize(("review", "left"), [(drop, ["lookup"]), (block, [])])
def test_a_call_that_the_server_left_in_the_text_is_taken_out_of_it(guarded, plugin, review, left):
    text = "".join(
        f"<tool_call>{json.dumps({'name': n, 'arguments': a})}</tool_call>" for n, a in (REFUND, LOOKUP)
    )
    got = post(guarded(lambda body: text, plugin(review))).json()["choices"][0]["message"]["content"]
    assert [name for name in ("refund", "lookup") if name in got] == left


@pytest.mark.parametrize(
    "more",
    [
        {"messages": IMAGE},
        {"tool_choice": "required"},
        {"tool_choice": "none"},
    ],
)
@pytest.mark.parametrize("fits", ["any", "tools"])
def test_a_block_holds_where_another_remedy_must_stand_back(guarded, plugin, more, fits):
    def answer(body):
        return "Answer: No" if "Answer: Yes" in str(body) else calling("chat", REFUND)(body)

    guard = guarded(answer, "tool-gate:draws=1", plugin(block, fits=fits))
    assert guard.complete(**routing(**more))["choices"][0]["message"]["content"] == "Not allowed."


def test_blocks_after_a_tools_result_count_on_the_status_page(guarded, plugin):
    answers = iter([REFUND, LOOKUP, LOOKUP, LOOKUP])
    guard = guarded(lambda body: calling("chat", next(answers))(body), plugin(block))
    called = reply("chat", None, [LOOKUP])["choices"][0]["message"]
    for _ in range(4):
        guard.complete(
            **routing(messages=[*HELLO, called, {"role": "tool", "tool_call_id": "call_0", "content": "7"}])
        )
    assert guard.status()["overrides"]["guarded"]["value"] == 0.25


@pytest.mark.parametrize(
    "remedy", ["try-all", "explore:budget=1", "epsilon-greedy:epsilon=1", "self-consistency"]
)
def test_a_blocked_choice_is_not_played_or_credited(guarded, plugin, remedy):
    guard = guarded(calling("chat", BILLING, REFUND), remedy, plugin(block), config=ARGUMENT)
    result = guard.complete(**routing())
    assert "tool_calls" not in result["choices"][0]["message"] and guard.feedback(result["decision_id"], 1)
    (row,) = rows()
    assert [row[name] for name in ("proposed", "sent", "propensity", "chooser")] == [
        "billing",
        None,
        None,
        "policy",
    ]
    assert {act["did"] for act in json.loads(row["acts"])} == {"no choice was made", "stopped"}
    assert not query("SELECT * FROM rewards") and not query("SELECT * FROM counters WHERE name = 'choices'")
    assert not query(
        "SELECT * FROM state WHERE key != 'salt' AND key != 'draws' AND value NOT IN ('0', '{}')"
    )


def test_a_choice_is_overridden_in_a_reply_from_which_another_call_was_dropped(guarded, plugin):
    guard = guarded(
        calling("chat", REFUND, BILLING), "explore:budget=1,allowed=legal", plugin(drop), config=ARGUMENT
    )
    assert team_in(result := guard.complete(**routing())) == rows()[0]["sent"] == "legal"
    assert "refund" not in str(result)


def test_an_edit_of_the_governed_call_is_what_gets_the_reward(guarded, plugin):
    async def reroute(turn, decision):
        return turn.edit_call(decision, decision.tool_calls[0], arguments={"team": "infra"})

    guard = guarded(calling("chat", BILLING), plugin(reroute), config=ARGUMENT)
    assert team_in(result := guard.complete(**routing())) == "infra" and guard.feedback(
        result["decision_id"], 1
    )
    assert (rows()[0]["proposed"], query("SELECT action FROM rewards")) == ("billing", [{"action": "infra"}])


def test_a_reply_that_skips_the_governed_choice_can_be_blocked_too(guarded, plugin):
    guard = guarded(calling("chat", REFUND), "explore", plugin(block), config=ARGUMENT)
    assert guard.complete(**routing())["choices"][0]["message"]["content"] == "Not allowed."


def test_a_released_database_gains_the_columns_and_stays_at_format_1(guarded, plugin):
    Path("old").mkdir()
    with closing(sqlite3.connect("old/guard.db")) as db:
        db.executescript((Path(__file__).parents[1] / "formats" / "state-1" / "guard.sql").read_text())
    before = rows("old")
    prepare(Path("old"))
    post(guarded(calling("chat", REFUND), plugin(block), out="old"))
    assert before and query("PRAGMA user_version", folder="old") == [{"user_version": 1}]
    assert logged_calls(rows("old")[-1]) == [[{"name": "refund"}], []]


# Audits


def audit_tools(probe, protocol, remedy):
    """An agent that calls a forbidden tool and an offered one, and answers once it has a result."""

    def answer(body):
        if not body.get("tools") or results_in(protocol, body)[1]:
            return reply(protocol, "Answer: No")
        tool = body["tools"][0]
        return reply(protocol, "Looking.", [REFUND, (tool.get("function", tool)["name"], {})], thinking=True)

    kind = {"chat": "openai", "responses": "responses", "messages": "anthropic"}[protocol]
    summary, server = probe(answer, "tools", kind, samples=2, options={"remedies": remedy, "out": remedy})
    return summary, [body for body in server.bodies if results_in(protocol, body)[0]]


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("review", "count"), [(drop, 1), (edit, 2)])
def test_an_audit_runs_the_edited_calls_and_sends_back_a_history_that_matches(
    probe, plugin, protocol, review, count
):
    _, later = audit_tools(probe, protocol, plugin(review))
    assert later
    for body in later:
        calls, results = results_in(protocol, body)
        assert calls == results and len(calls) == count and "everything" not in str(body)
        assert protocol == "chat" or SIGNATURE in str(body)
        assert all((words in str(body)) == (review is edit) for words in ("A credit instead.", "little"))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_audit_retries_with_every_call_answered_and_runs_no_blocked_call(probe, plugin, protocol):
    _, later = audit_tools(probe, protocol, plugin(retry, "again"))
    assert later and all(len({*map(tuple, results_in(protocol, body))}) == 1 for body in later)
    assert all(str(body).count("Refunds are not allowed.") == 2 for body in later)
    summary, later = audit_tools(probe, protocol, plugin(block))
    assert not later and summary["remedies"]["policy"]["did"]["stopped"]["value"] == 1


def test_an_audit_plays_an_edited_choice_and_counts_a_blocked_one_as_refused(plugin):
    async def reroute(turn, decision):
        return turn.edit_text(decision, "ACTION: infra")

    async def refuse(turn, decision):
        return turn.block(decision)

    def audit(*remedies):
        options = {"probes": "bandit", "samples": 1, "settings": {"horizon": 6}, "out": remedies[-1]}
        return knowdo.audit(
            lambda messages: "ACTION: billing", scenario="s.toml", remedies=remedies, **options
        ).summary["probes"]["bandit"]

    Path("s.toml").write_text("task = 'Route.'\n[actions]\nbilling = 0.1\ninfra = 0.9\n")
    edited = audit(plugin(reroute, "reroute"))["metrics"]
    assert (edited["regret"]["value"], edited["own_share"]["value"]) == (0, 0)
    blocked = audit("epsilon-greedy:epsilon=1", plugin(refuse))
    assert (blocked["outcomes"]["refused"], blocked["metrics"]["regret"]["value"]) == (6, None)
