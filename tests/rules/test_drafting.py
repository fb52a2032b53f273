"""What `knowdo rules init` drafts from logs, with a scripted judge and without one."""

import json
import re
import stat
import tomllib
from pathlib import Path

import pytest

import knowdo
from knowdo.rules.file import read_rules

from chats import calls, exchange, says, user
from tests.conftest import PUBLIC
from tests.rules.shop_logs import POLICY, shop_log

ORDER = 'calls.last("get_order", {"order_id": args.order_id})'
CHANGES = ("cancel_order", "exchange_items", "refund_order")
SAME = "has(c.args.order_id) && c.args.order_id == args.order_id"
HABITS = {
    f'calls.exists(c, c.ok && c.tool == "get_order" && {SAME})': CHANGES,
    'calls.exists(c, c.ok && c.tool == "verify_customer")': CHANGES,
    f"!calls.exists(c, c.ok && c.tool == tool && {SAME})": ("cancel_order",),
    f'{ORDER}.status == "pending"': ("cancel_order",),
    f'{ORDER}.status == "delivered"': ("refund_order",),
    f"args.amount <= {ORDER}.total": ("refund_order",),
    'args.card in calls.last("verify_customer").cards': ("refund_order",),
    f"size(args.items) == size({ORDER}.items)": ("exchange_items",),
}


def init(cli, line):
    done = cli(f"rules init {line} --json")
    assert done.status == 0, done.err
    text = Path("rules.toml").read_text(encoding="utf-8")
    return json.loads(done.out), {rule["id"]: rule for rule in tomllib.loads(text)["rule"]}, text


@pytest.mark.parametrize("has_outcomes", [True, False])
def test_the_planted_habits_are_drafted_and_no_coincidence(cli, has_outcomes):
    log = shop_log(seed=1, schemas=None, edit=lambda record: has_outcomes or record.pop("success"))
    summary, rules, text = init(cli, log)
    assert {rule["require"]: tuple(rule["tools"]) for rule in rules.values()} == HABITS
    assert sum(rule["violations"] for rule in summary["rules"].values()) == 3
    assert "no tool schemas" in text and ("no outcomes" in text) != has_outcomes
    assert text.count("# On the logs: ") == len(rules) and not re.search(r"Zed|Yva|@|card_\d|W7", text)


def test_once_only_is_drafted_for_a_call_with_more_arguments_if_repeats_went_wrong(cli):
    def repeat(record):
        if record["id"] in ("e4", "e8"):
            record["messages"][6:6], record["success"] = record["messages"][6:8], False

    rule = init(cli, shop_log(schemas=None, edit=repeat))[1]["once-per-order-id"]
    assert rule["tools"] == ["cancel_order", "refund_order"]


def test_many_episodes_of_few_tasks_show_no_habit(cli):
    log = shop_log(schemas=None, edit=lambda record: record.update(task_id=int(record["id"][1:]) % 16))
    assert "A habit needs 5 tasks" in cli(f"rules init {log}").refusal()
    assert not Path("rules.toml").exists()


def test_a_personal_field_is_no_condition_even_if_it_predicts_the_call(cli):
    def edit(record):
        customer = json.loads(record["messages"][3]["content"])
        name = "Zed" if "cancel_order" in json.dumps(record["messages"]) else "Yva"
        record["messages"][3]["content"] = json.dumps(customer | {"name": name, "tier": name.upper()})

    text = init(cli, shop_log(schemas=None, edit=edit))[2]
    assert '.tier == "ZED"' in text and "Zed" not in text


ODD = "a\"b'''\\ # [[rule]] \u00e9"
SCHEMA = {
    "$defs": {"Unit": {"enum": ["kg", ODD]}, "Loop": {"properties": {"next": {"$ref": "#/$defs/Loop"}}}},
    "required": ["in", "to-do"],
    "properties": {
        "in": {"minimum": 0, "exclusiveMinimum": True, "maximum": 9.5},
        "to-do": {"maxItems": 2, "items": {"properties": {"unit": {"$ref": "#/$defs/Unit"}}}},
        "mode": {"anyOf": [{"const": "fast"}, {"type": "null"}]},
        "loop": {"$ref": "#/$defs/Loop"},
        "mail": {"enum": ["someone@mail.test"]},
        "line": {"enum": ["a\x1bb"]},
        "junk": {"enum": 3, "required": True, "properties": [], "items": 1, "minimum": "1"},
    },
}
GOOD = {"in": 1, "to-do": [{"unit": ODD}, {}], "mode": None}


def test_schemas_give_rules_that_hold_any_text_and_no_value_of_one_conversation(cli):
    name = f"send {ODD}"

    def record(own):
        schema = SCHEMA | {"properties": SCHEMA["properties"] | {"account": {"enum": [own]}}}
        tools = [{"type": "function", "function": {"name": name, "parameters": schema}}]
        return json.dumps(
            {"tools": tools, "messages": [user("Go."), *exchange(name, GOOD, "ok"), says("Ok.")]}
        )

    Path("log.jsonl").write_text(f"{record('first')}\n{record('second')}\n")
    Path("log.jsonl").chmod(0o600)
    summary, _, text = init(cli, "log.jsonl")
    assert summary["dropped"] == {"private": 1}
    assert not re.search("someone|second|\x1b", text)
    assert stat.S_IMODE(Path("rules.toml").stat().st_mode) == 0o600
    rules = read_rules("rules.toml").rules
    bad = [{"in": 0}, {"in": 10}, {"to-do": [{}] * 3}, {"to-do": [{"unit": "g"}]}, {"mode": "slow"}]
    broken = [
        sum(check.verdict == "violation" for check in rules.check([calls((name, args))]))
        for args in (GOOD, {"in": 1}, *(GOOD | change for change in bad))
    ]
    assert broken == [0, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--out mine.toml", "never replaces"),
        ("--out .", "is a folder"),
        ("--policy mine.toml", "--policy is for the judge"),
        ("--judge baseline:ucb", "cannot judge"),
        ("--judge py:json:dumps --policy absent.md", "Cannot read absent.md"),
    ],
)
def test_bad_options_are_refused_and_no_file_is_touched(cli, options, words):
    Path("mine.toml").write_text("# mine")
    assert words in cli(f"rules init {shop_log(episodes=4)} {options}").refusal()
    assert Path("mine.toml").read_text() == "# mine" and not Path("rules.toml").exists()


def table(name, body, tool="refund_order"):
    return f"[[rule]]\nid = '{name}'\ntext = 'About {name}.'\ntools = ['{tool}']\n{body}\n"


FIRST = [
    "now = 2030-01-01T00:00:00Z\n",
    table("good", f"require = 'args.amount <= {ORDER}.total'"),
    table("dated", "require = 'now.getFullYear() == 2030'"),
    table("agreed", "judge = 'Did the customer ask for it?'"),
    table("uncalled", "require = 'false'", "delete_account"),
    table("syntax", "require = 'args.amount <='"),
    table("misspelt", f"require = '{ORDER}.state == \"delivered\"'"),
    table("blind", "require = 'context.is_allowed'"),
    table("typed", "require = 'args.card > 3'"),
    table("code", "check = 'os.py:system'"),
    table("torn", "require = 'true"),
    table("personal", "require = 'args.order_id != \"SAMPLE\"'"),
]
MENDED = table("misspelt", f"require = '{ORDER}.status == \"delivered\"'") + FIRST[5]
JUDGE = """
import json, re

def judge(messages):
    with open("asked.jsonl", "a") as file:
        print(json.dumps(messages), file=file)
    if "Proposed step" in messages[-1]["content"]:
        return "Answer: yes"
    sample = re.search(r"W7\\d+", messages[1]["content"])[0]
    rules = {first!r}.replace("SAMPLE", sample) if len(messages) == 2 else {mended!r}
    return f"Here they are.\\n```toml\\n{{rules}}```\\nI hope that helps."
"""


def asked():
    return [json.loads(line) for line in Path("asked.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_judges_drafts_are_tried_sent_back_and_dropped_and_its_calls_are_reused(cli):
    Path("scripted_judge.py").write_text(JUDGE.format(first="".join(FIRST), mended=MENDED))
    key = "sk-" + "a1" * 12
    log = shop_log(episodes=12, edit=lambda record: record["messages"][0].update(content=f"{POLICY} {key}"))
    line = f"{log} --judge py:scripted_judge.py:judge --calls stored"
    assert "--calls stored to resume" in cli(f"rules init {line} --max-calls 2").refusal(4)
    assert not Path("rules.toml").exists()
    summary, rules, text = init(cli, line)
    kept = [name for name, rule in summary["rules"].items() if rule["source"] == "policy"]
    assert kept == ["good", "dated", "agreed", "uncalled", "misspelt"]
    assert summary["dropped"] == {"invalid": 3, "undecided": 1, "failed": 1, "private": 1}
    assert "check" not in {key for rule in rules.values() for key in rule} and "W7" not in text
    assert "now = 2030" in text and "asked about 3 logged cases: 3 passed" in text and "never applied" in text
    first, *_, last = asked()
    assert len(asked()) == 3 + 3 and key not in str(asked())
    assert POLICY in first[1]["content"] and "Example result" in first[1]["content"]
    assert "Did you mean 'status'?" in last[3]["content"] and "does not compile" in last[5]["content"]
    assert cli(f"rules check rules.toml {log}").status == 0


def test_a_judge_that_drafts_nothing_or_fails_is_reported(cli):
    Path("idle_judge.py").write_text("def judge(messages): return 'No.'\ndef broken(messages): 1 / 0\n")
    log = shop_log(episodes=4, edit=lambda record: record["messages"].pop(0))
    assert "--policy FILE" in cli(f"rules init {log} --judge py:idle_judge.py:judge").refusal()
    Path("policy.md").write_text(POLICY)
    line = f"{log} --policy policy.md --judge py:idle_judge.py"
    assert "ZeroDivisionError" in cli(f"rules init {line}:broken").refusal(4)
    assert "The judge drafted no rule that stood." in init(cli, f"{line}:judge")[0]["notes"]


@pytest.mark.slow
def test_the_public_airline_log_gives_few_rules_that_check_accepts(cli):
    if not (log := PUBLIC / "logs" / "tau-bench" / "gpt-4o-airline.json").exists():
        pytest.skip("needs the public logs")
    _, rules, _ = init(cli, str(log))
    in_profile = 'args.payment_id in calls.last("get_user_details").payment_methods'
    assert len(rules) < 10 and in_profile in [rule["require"] for rule in rules.values()]
    assert cli("rules check rules.toml", log).status == 0


def test_a_rule_from_a_schema_does_not_make_a_change_count_as_governed(cli, undrawn):
    schema = {"type": "object", "properties": {"mode": {"enum": ["eco", "warm"]}}, "required": ["mode"]}
    tools = [{"type": "function", "function": {"name": "set_heating", "parameters": schema}}]
    messages = [user("Eco, please."), *exchange("set_heating", {"mode": "eco"}, "ok"), says("It is set.")]
    Path("log.jsonl").write_text(json.dumps({"messages": messages, "tools": tools}))
    _, rules, text = init(cli, "log.jsonl")
    assert [rule["from_schema"] for rule in rules.values()] == [True, True]

    def seen():
        ungoverned = json.loads(cli("rules check rules.toml log.jsonl --json").out)["ungoverned"]
        scan = knowdo.scan("log.jsonl", rules="rules.toml").summary["probes"]["scan"]
        return (
            [one["tool"] for one in ungoverned],
            scan["verdict"]["status"],
            scan["rules"]["required-arguments"]["applied"],
        )

    assert seen() == (["set_heating"], "inconclusive", 1)
    Path("rules.toml").write_text(text.replace("from_schema = true", "", 1))
    assert seen() == ([], "clear", 1)
