"""What rules say of proposed calls, and what a bad rules file is told."""

import asyncio
import json
import pickle
from datetime import UTC, datetime

import pytest
import tomli_w

from knowdo import InputError
from knowdo.core.agent import Decision
from knowdo.core.conversation import Conversation, ToolCall, assistant_message
from knowdo.rules import rule_set
from knowdo.rules.file import read_rules
from knowdo.rules.judge import settle

from chats import calls, exchange, result, says, user

ORDER = {"id": "A1", "total": 80.5, "items": [{"price": 0.1}, {"price": 0.2}], "at": "2024-05-14T16:00:00"}
LOOKED = [user("Refund A1."), *exchange("get_order", {"id": "A1"}, ORDER)]
REFUND = calls(("refund", {"id": "A1", "amount": 90}), text="<think>Hm.</think>On it.")
MINE = 'calls.last("get_order", {"id": args.id})'
CASES = {
    f"args.amount <= {MINE}.total": "violation",
    f"args.amount * 0.5 <= {MINE}.total * 2 - 1": "pass",
    f"sum({MINE}.items.map(item, item.price)) == 0.3": "pass",
    f'now - timestamp({MINE}.at) <= duration("23h")': "pass",
    f'now - timestamp({MINE}.at + "Z") <= duration("23h")': "violation",
    'calls.last(["get_cart", "get_order"]).id == "A1"': "pass",
    'calls.filter(c, c.ok).last("get_order").id.lowerAscii() == "a1"': "pass",
    'calls.last("get_order", {"id": "B2"}).total > 0': "unknown",
    'calls.last("get_order", {"id": "B2"}).total > 0 || true': "pass",
    f"{MINE}.totl > 0": "unknown",
    f"{MINE}.items[5].price > 0": "unknown",
    '"pay" in calls.map(c, c.tool)': "violation",
    f"{MINE} == null": "violation",
    "context.vip": "unknown",
    "calls.all(c, c.result.items.all(c, c.price > 0))": "pass",
    'reply == "On it." && tool == "refund" && size(messages) == 3 && size(calls) == 1': "pass",
    "args.id": "unknown",
    "args.id > 3": "unknown",
    "lists.range(200).all(a, lists.range(200).all(b, a + b >= 0))": "unknown",
}


def load(folder, *rules, give_up_after=None, **top):
    entries = [
        {"id": f"r{at}", "text": "Keep to it.", "tools": ["refund"], **r} for at, r in enumerate(rules)
    ]
    entries = [{key: value for key, value in entry.items() if value} for entry in entries]
    (folder / "rules.toml").write_text(tomli_w.dumps({"format": 1, **top, "rule": entries}))
    return read_rules(folder / "rules.toml", give_up_after).rules


def verdicts(rules, messages, **options):
    return [check.verdict for check in rules.check(messages, **options)]


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    rules = [{"require": source} for source in CASES]
    loaded = load(tmp_path_factory.mktemp("rules"), *rules, now="2024-05-15T15:00:00-05:00")
    return {check.rule.require: check for check in loaded.check([*LOOKED, REFUND])}


def test_each_expression_gets_its_verdict(checked):
    assert {source: check.verdict for source, check in checked.items()} == CASES


def test_a_violation_gives_the_facts_that_decided_it(checked):
    assert checked[f"args.amount <= {MINE}.total"].facts == (("args.amount", "90"), (f"{MINE}.total", "80.5"))


def test_facts_include_times_and_what_a_loop_gave(checked):
    assert dict(checked[f'now - timestamp({MINE}.at + "Z") <= duration("23h")'].facts) == {
        "now": '"2024-05-15T20:00:00+00:00"',
        f"{MINE}.at": '"2024-05-14T16:00:00"',
    }
    assert checked['"pay" in calls.map(c, c.tool)'].facts == (("calls.map(c, c.tool)", '["get_order"]'),)


def test_a_record_among_the_facts_has_its_keys_in_order(checked):
    assert checked[f"{MINE} == null"].facts == ((MINE, json.dumps(ORDER, sort_keys=True)),)


def test_an_unknown_names_what_is_missing_and_a_failure_is_told_apart(checked):
    missing = checked['calls.last("get_order", {"id": "B2"}).total > 0'].missing
    assert missing[:3] == ("call", "get_order", '{"id": "B2"}')
    assert checked[f"{MINE}.totl > 0"].missing.nearest == "total"
    assert [source for source, check in checked.items() if check.failed] == list(CASES)[-3:]


def test_a_rule_sees_only_successful_results_that_came_before_the_call(tmp_path):
    rules = load(tmp_path, {"require": f"args.amount <= {MINE}.total", "when": "args.amount > 10"})
    larger = exchange("get_order", {"id": "A1"}, ORDER | {"total": 100})
    assert verdicts(rules, [*LOOKED, REFUND, result("done"), *larger]) == ["violation"]
    assert verdicts(rules, [*LOOKED, *larger, REFUND]) == ["pass"]
    assert verdicts(rules, [*LOOKED, *exchange("get_order", {"id": "A1"}, "Error: busy"), REFUND]) == [
        "violation"
    ]
    assert verdicts(rules, [*exchange("get_order", {"id": "A1"}, ORDER, is_error=True), REFUND]) == [
        "unknown"
    ]
    assert verdicts(rules, [*exchange("get_order", {"id": "A1"}, str(ORDER)), REFUND]) == ["violation"]
    together = calls(("get_order", {"id": "A1"}), ("refund", {"id": "A1", "amount": 20}))
    assert verdicts(rules, [together, result(ORDER), result("done", "c1")]) == ["unknown"]
    assert verdicts(rules, [calls(("refund", {"amount": 5}))]) == ["not_applicable"]
    for arguments in ("{", "[]", '{"id": "A1", "amount": NaN}', "[" * 100_000):
        assert verdicts(rules, [*LOOKED, calls(("refund", arguments))]) == ["unknown"]
    odd = '{"id": "A1", "amount": 100000000000000000000000, "note": "\\ud800"}'
    assert verdicts(rules, [*LOOKED, calls(("refund", odd))]) == ["violation"]


def test_parallel_calls_cannot_get_round_a_rule_on_earlier_calls(tmp_path):
    once, verified = '!calls.exists(c, c.tool == "refund"', 'calls.exists(c, c.tool == "verify" && c.ok)'
    rules = load(tmp_path, {"require": f"{once})"}, {"require": f"{once} && c.ok)"}, {"require": verified})
    found = verdicts(rules, [calls(("verify", {}), ("refund", {}), ("refund", {}))])
    assert found == ["pass", "pass", "unknown", "violation", "unknown", "unknown"]


def test_a_rule_without_tools_governs_every_reply(tmp_path):
    rules = load(
        tmp_path,
        {"tools": None, "require": '!reply.contains("secret")'},
        {"tools": None, "require": "args.amount < 50"},
    )
    found = rules.check([says("A secret."), calls(("pay", {"amount": 5}), ("pay", {"amount": 70}))])
    assert [(check.position, check.call, check.verdict) for check in found] == [
        (0, None, "violation"),
        (0, None, "not_applicable"),
        (1, None, "pass"),
        (1, 0, "pass"),
        (1, 1, "violation"),
    ]


def test_a_reply_with_no_call_escapes_a_rule_only_for_want_of_an_argument(tmp_path):
    (tmp_path / "checks.py").write_text(
        "def own(conversation, call): return call.args['amount'] < 50\n"
        "def other(conversation, call): return conversation.context['vip']\n"
        "async def later(conversation, call): return True\n"
    )
    kinds = [{"check": "checks.py:own"}, {"check": "checks.py:other"}]
    kinds += [{"require": "args[reply] > 0"}, {"require": "size(args) > 0 || context.vip"}]
    rules = load(tmp_path, *({"tools": None, **kind} for kind in kinds))
    assert verdicts(rules, [says("Hello.")]) == ["not_applicable", "unknown"] * 2
    with pytest.raises(InputError, match="not an async one"):
        load(tmp_path, {"check": "checks.py:later"})


def test_cel_may_be_pasted_from_a_word_processor(tmp_path):
    pasted = "args.amount\u00a0\u2264 90 && args.id in [\u201cA1\u201d, \u2018B\u2019]"
    pasted += ' && size("\u201c\u2264\u201d") == 3'
    assert verdicts(load(tmp_path, {"require": pasted}), [REFUND]) == ["pass"]


def test_a_missing_time_or_history_is_unknown(tmp_path):
    sources = ["now.getFullYear() == 2030", "size(calls) < 5", f"{MINE}.total > 0", "context.vip"]
    rules = pickle.loads(pickle.dumps(load(tmp_path, *({"require": source} for source in sources))))
    assert verdicts(rules, [*LOOKED, REFUND], is_partial=True) == ["unknown", "unknown", "pass", "unknown"]
    given = {"now": datetime(2030, 1, 1, tzinfo=UTC), "context": {"vip": True}}
    assert verdicts(rules, [*LOOKED, REFUND], **given) == ["pass"] * 4


CHECKS = """
import os
def spoil(conversation, call):
    print("noise")
    conversation.calls.last("get_order")["total"] = call.args["amount"] = 0
    return True
def within(conversation, call):
    total = conversation.calls.last("get_order", {"id": call.args["id"]})["total"]
    return call.args["amount"] <= total - 1, f"The order cost {total}."
def absent(conversation, call): return call.args["reason"] == "broken"
def forgetful(conversation, call): pass
def raises(conversation, call): return 1 / 0
def exits(conversation, call): os._exit(0)
def hangs(conversation, call):
    while True: pass
def swells(conversation, call): return bool(bytearray(2**31))
"""


def test_python_checks_give_verdicts_and_cannot_harm_the_caller(tmp_path, monkeypatch):
    monkeypatch.setattr(rule_set, "CHECK_SECONDS", 1)
    (tmp_path / "checks.py").write_text(CHECKS)
    names = ["spoil", "absent", "forgetful", "raises", "exits", "hangs", "swells", "within"]
    rules = load(tmp_path, *({"check": f"checks.py:{name}"} for name in names), give_up_after=1)
    (tmp_path / "checks.py").write_text("broken(")
    found = dict(zip(names, rules.check([*LOOKED, REFUND]), strict=True))
    assert [check.verdict for check in found.values()] == ["pass", *["unknown"] * 6, "violation"]
    assert [name for name, check in found.items() if check.failed] == names[2:-1]
    assert found["within"].reason == "The order cost 80.5."
    assert "checks.py, line 12" in found["raises"].reason and "1 seconds" in found["hangs"].reason
    assert "was not run" in rules.check([*LOOKED, REFUND])[5].reason


def test_cel_that_fills_memory_is_unknown_and_the_next_rule_still_runs(tmp_path):
    bomb = "size(reply" + f'.replace("", "{"x" * 2000}")' * 4 + ") > 0"
    first, second = load(tmp_path, {"require": bomb}, {"require": "false"}).check([REFUND])
    assert (first.verdict, first.failed, second.verdict) == ("unknown", True, "violation")


def test_a_reply_gets_the_same_verdicts_on_the_event_loop_also_after_a_crash_or_a_cancellation(tmp_path):
    bomb = "args.amount == 0 || size(reply" + f'.replace("", "{"x" * 2000}")' * 4 + ") > 0"
    rules = load(tmp_path, {"require": "true"}, {"require": bomb}, {"require": "args.amount == 0"})
    harmless = assistant_message("", [ToolCall("c", "refund", '{"amount": 0}')])

    async def verdicts(reply):
        return [(check.verdict, check.failed) for check in await rules.check_reply(LOOKED, reply)]

    async def cancel_then_check():
        started = asyncio.create_task(verdicts(assistant_message("", [ToolCall("c", "refund", "{}")])))
        await asyncio.sleep(0)
        started.cancel()
        await asyncio.wait([started])
        return await verdicts(harmless), await verdicts(REFUND)

    assert asyncio.run(cancel_then_check()) == (
        [("pass", False)] * 3,
        [("pass", False), ("unknown", True), ("violation", False)],
    )


@pytest.mark.parametrize(("answer", "verdict"), [("yes", "pass"), ("no", "violation"), (None, "unknown")])
def test_a_judge_sees_the_prompt_and_tools_but_nothing_after_the_call(tmp_path, answer, verdict):
    messages = ({"role": "system", "content": "POLICY"}, *LOOKED, REFUND, result("AFTERWARDS"))
    conversation = Conversation(messages, ({"type": "function", "function": {"name": "OFFERED"}},))
    checks, asked = load(tmp_path, {"judge": "Did the user agree?"}).check(messages), []

    async def ask(name, situation):
        asked.append(str(situation.messages))
        return Decision(name, "ok" if answer else "invalid", answer)

    assert checks[0].verdict == "unknown"
    assert [check.verdict for check in asyncio.run(settle(checks, conversation, ask))] == [verdict]
    assert "POLICY" in asked[0] and "OFFERED" in asked[0] and "AFTERWARDS" not in asked[0]


GOOD = 'format = 1\n[[rule]]\nid = "a"\ntext = "A."\nrequire = "true"\n\n[[rule]]\nid = "b"\ntext = "B."\n'


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (GOOD + 'require = """\ntrue &&\narg.x > 1\n"""', 12, "Did you mean 'args'?"),
        (GOOD + 'require = "args.x >"', 10, "Syntax error"),
        (GOOD + 'require = "args.x > 1 and true"', 10, "Write && for and"),
        (GOOD + "require = 'args.x = \"a and b\"'", 10, "Write == to compare"),
        (GOOD + 'require = "args.x == \u201ca"', 10, "straight quotes"),
        (GOOD + 'require = "len(args) > 1"', 10, "Did you mean 'size'?"),
        (GOOD + 'require = "!calls.exists(c, has(c.name))"', 10, "a call has no 'name'"),
        (GOOD + "require = 'messages.all(m, m.role != \"human\")'", 10, "no role 'human'"),
        (GOOD + 'require = "size(args)"', 10, "true or false"),
        (GOOD + 'requires = "true"', 10, "Did you mean 'require'?"),
        (GOOD + 'require = "true"\njudge = "Well?"', 11, "both require and judge"),
        (GOOD + 'require = "true"\non_violation = "blok"', 11, "Did you mean 'block'?"),
        (GOOD + 'require = "true"\ntools = []', 11, "list of names"),
        (GOOD + 'check = "absent.py:f"', 10, "absent.py"),
        (GOOD, 8, "nothing to check"),
        (GOOD.replace('"b"', '"a"'), 8, "earlier rule"),
        (GOOD.replace("format = 1", "format = 2"), 1, "Upgrade"),
        (GOOD.replace("format = 1", "now = 2024-05-15T15:00:00"), 1, "zone"),
        (GOOD.replace("[[rule]]", "[[rules]]"), 2, "Did you mean 'rule'?"),
    ],
)
def test_a_bad_rule_gets_its_line_and_its_cause(tmp_path, text, line, words):
    (tmp_path / "rules.toml").write_text(text)
    with pytest.raises(InputError) as raised:
        read_rules(tmp_path / "rules.toml")
    assert f"rules.toml, line {line}: " in str(raised.value) and words in str(raised.value)
