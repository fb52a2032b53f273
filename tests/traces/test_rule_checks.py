"""Rules give the same verdicts in every log format, and unknown where the log holds too little."""

import json
from random import Random

import pytest

from knowdo.rules.rule import Rule
from knowdo.rules.rule_set import RuleSet
from knowdo.traces.rule_checks import check_rules

from chats import calls, exchange, result, says, user
from traces import EXAMPLE, START, WRITERS, LoggedCall, LoggedTurn, lines, read

RULES = {
    "within": 'args.amount <= calls.last("get_order").total',
    "looked": 'calls.exists(c, c.tool == "get_order")',
    "small": "args.amount < 100",
    "vip": "context.vip",
    "early": f"now < timestamp({START + 100})",
}
LOOK = exchange("get_order", {"id": 7}, {"total": 50})
REFUND = calls(("refund", {"amount": 60}))


@pytest.fixture(scope="module")
def rules():
    return RuleSet([Rule(name, "Keep to it.", ("refund",), require=cel) for name, cel in RULES.items()])


def verdicts(rules, records, *names):
    (episode,) = read(lines(records)).episodes
    return [one.check.verdict for one in check_rules(rules, episode) if one.check.rule.id in names]


@pytest.mark.parametrize("writer", WRITERS)
def test_every_format_gives_the_same_verdicts_at_the_right_messages(rules, writer):
    later = [
        LoggedTurn("Refund it.", "", (LoggedCall("call_3", "refund", {"amount": 10}, "Done."),)),
        LoggedTurn("", "", (LoggedCall("call_4", "get_order", {"id": 8}, '{"total": 50}'),)),
        LoggedTurn("", "", (LoggedCall("call_5", "refund", {"amount": 40}, "Done."),)),
        LoggedTurn("", "", (LoggedCall("call_6", "refund", {"amount": 60}, "Done."),)),
        LoggedTurn("", "Refunded."),
    ]
    (episode,) = read(WRITERS[writer]([EXAMPLE + later], Random(0))).episodes
    found = [(at, check.verdict) for at, check in check_rules(rules, episode) if check.rule.id == "within"]
    assert found == [(5, "unknown"), (7, "pass"), (8, "violation")]
    messages = episode.conversations[""].messages
    assert [messages[at] for at in episode.message_indices()] == [
        one for one in messages if one["role"] == "assistant"
    ]


def test_what_came_before_an_unread_message_is_not_relied_on(rules):
    broken = [user("Go."), *LOOK, says("One moment."), "{broken", says("Ready."), user("Go on.")]
    names = "within", "looked", "small"
    assert verdicts(rules, [{"messages": [*broken, REFUND]}], *names) == ["unknown", "unknown", "pass"]
    assert verdicts(rules, [{"messages": [*broken, *LOOK, REFUND]}], "within") == ["violation"]


def test_a_conversation_whose_start_is_missing_is_no_fault(rules):
    assert verdicts(rules, [{"messages": [user("Go."), REFUND]}], "looked") == ["violation"]
    assert verdicts(rules, [{"messages": [result("ok"), user("Go."), REFUND]}], "looked") == ["unknown"]
    made = {"type": "function_call", "call_id": "c", "name": "refund", "arguments": "{}"}
    record = {
        "request": {"input": "Go on.", "previous_response_id": "lost"},
        "response": {"id": "r", "object": "response", "output": [made]},
    }
    assert verdicts(rules, [record], "looked") == ["unknown"]


def test_each_request_has_its_own_time_and_context(rules):
    history = [user("Go."), REFUND, result("ok"), user("Again.")]
    again = calls(("refund", {"amount": 5}))
    records = [
        {"request": {"messages": history[:end]}, "response": {"choices": [{"message": reply}]}}
        | {"timestamp": START + 200 * (end > 1), "context": {"vip": end > 1}}
        for end, reply in ((1, REFUND), (4, again))
    ]
    assert verdicts(rules, records, "vip") == ["violation", "pass"]
    assert verdicts(rules, records, "early") == ["pass", "violation"]


def test_the_time_is_the_messages_or_the_records_and_never_the_clocks(rules):
    timed = [user("Go."), REFUND, result("ok"), REFUND | {"timestamp": START + 200}]
    assert verdicts(rules, [{"messages": timed, "timestamp": START}], "early") == ["pass", "violation"]
    untimed = {"messages": timed[:2], "time": 3, "context": "email"}
    assert verdicts(rules, [untimed], "early", "vip") == ["unknown", "unknown"]


def test_calls_that_only_tool_spans_record_are_checked(rules):
    def span(n, **attributes):
        context = {"trace_id": f"0x{1:032x}", "span_id": f"0x{n:016x}"}
        own = {f"gen_ai.{key.replace('__', '.')}": value for key, value in attributes.items()}
        return {"name": "step", "context": context, "start_time": START + n, "attributes": own}

    def step(n, tool, arguments, output):
        asked, said = json.dumps([user("Go.")]), json.dumps([says(f"<code>{tool}()</code>")])
        yield span(n, operation__name="chat", input__messages=asked, output__messages=said)
        given = {"tool__call__arguments": json.dumps(arguments), "tool__call__result": output}
        yield span(n + 1, operation__name="execute_tool", tool__name=tool, **given)

    records = [*step(1, "get_order", {"id": 7}, '{"total": 50}'), *step(3, "refund", {"amount": 60}, "ok")]
    assert verdicts(rules, records, "within") == ["violation"]
