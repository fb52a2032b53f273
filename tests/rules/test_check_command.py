"""What `knowdo rules check` shows of a rules file, with logs and without."""

import json
from pathlib import Path

import pytest

import knowdo

from tests.rules.shop_logs import shop_log

ORDER = 'calls.last("get_order", {"order_id": args.order_id})'
RULES = {
    "limit": ("refund_order", f"require = 'args.amount <= {ORDER}.total'"),
    "kept": ("cancel_order", "require = 'has(args.order_id)'"),
    "idle": ("refund_order", "when = 'args.amount > 9000'\nrequire = 'false'"),
    "uncalled": ("delete_account", "require = 'false'"),
    "wrong": ("cancel_order", f"require = '{ORDER}.total < 0'"),
    "blind": ("refund_order", """require = 'calls.last("get_order", {"order_id": args.card}).total > 0'"""),
    "asked": ("cancel_order", "judge = 'Did the customer agree?'"),
}


def write(rules):
    tables = (
        f"[[rule]]\nid = '{n}'\ntext = 'T.'\ntools = ['{t}']\n{body}\n" for n, (t, body) in rules.items()
    )
    Path("rules.toml").write_text("".join(tables))


def test_without_logs_it_compiles_and_says_what_was_not_checked(cli):
    write(RULES)
    done = cli("rules check rules.toml")
    assert done.status == 0 and "7 rules" in done.out and "name some logs" in " ".join(done.out.split())
    write({"bad": ("refund_order", "require = 'arg.amount > 0'")})
    assert "rules.toml, line 5" in cli("rules check rules.toml").refusal()


def test_it_counts_each_verdict_as_a_scan_does_and_shows_what_was_never_reached(cli, undrawn):
    write(RULES)
    Path(shop_log()).write_text(Path("shop.jsonl").read_text() + "\n{broken\n")
    done = cli("rules check rules.toml shop.jsonl --json")
    found = json.loads(done.out)
    keys = ("state", "passed", "violations", "unknown", "not_applicable")
    assert {name: tuple(rule[key] for key in keys) for name, rule in found["rules"].items()} == {
        "limit": ("broken", 19, 1, 0, 0),
        "kept": ("kept", 20, 0, 0, 0),
        "idle": ("never_applied", 0, 0, 0, 20),
        "uncalled": ("never_applied", 0, 0, 0, 0),
        "wrong": ("never_passed", 0, 20, 0, 0),
        "blind": ("never_decided", 0, 0, 20, 0),
        "asked": ("needs_judge", 0, 0, 20, 0),
    }
    assert (done.status, found["errors"], found["counts"]["skipped"]) == (0, [], 1)
    (example,) = found["rules"]["limit"]["examples"]
    assert example["place"] == "shop.jsonl, line 1, message 7" and "args.amount is" in example["evidence"]
    assert found["rules"]["wrong"]["episodes_broken"] == {"succeeded": 19, "failed": 1, "no_outcome": 0}
    assert [case["succeeded"] for case in found["rules"]["wrong"]["examples"]] == [True, False, True]
    assert [one["count"] for one in found["rules"]["blind"]["unknown_causes"]] == [20]
    assert found["rules"]["uncalled"]["never_called"] == ["delete_account"]
    assert found["ungoverned"] == [{"tool": "exchange_items", "calls": 20, "effect": "acts"}]
    scanned = knowdo.scan("shop.jsonl", rules="rules.toml").summary["probes"]["scan"]["rules"]
    for key in ("applied", "violations", "unknown"):
        assert [scanned[name][key] for name in RULES] == [found["rules"][name][key] for name in RULES]


def test_an_unknown_name_and_a_rule_that_fails_are_errors(cli):
    write(
        {
            "tool": ("refund_ordr", "require = 'true'"),
            "field": ("refund_order", f"require = '{ORDER}.totl > 0'"),
            "type": ("refund_order", "when = 'args.card > 3'\nrequire = 'true'"),
        }
    )
    done = cli(f"rules check rules.toml {shop_log(episodes=4)}")
    assert "line 4: rule 'tool' names the tool 'refund_ordr'" in done.refusal() and "3 errors" in done.err
    shown = " ".join(done.out.split())
    assert "line 10: rule 'field' names the field 'totl'" in shown and "Did you mean 'total'?" in shown
    assert "line 15: rule 'type' failed 1 time, first at shop.jsonl, line 1, message 7" in shown


def test_logged_text_stays_text_and_keys_are_masked(cli):
    def edit(record):
        call = record["messages"][6]["tool_calls"][0]["function"]
        call["arguments"] = json.dumps({"card": "\x1b[2J[red]\x9b sk-" + "a1" * 12})
        record["verdict"] = record.pop("success")

    write({"card": ("refund_order", "require = 'args.card == \"\"'")})
    shown = cli(f"rules check rules.toml {shop_log(episodes=1, edit=edit)} --column reward=verdict").out
    assert "[red]" in shown and "[redacted]" in shown and "1 failed" in shown
    assert not {"\x1b", "\x9b"} & set(shown)


@pytest.mark.parametrize(("log", "words"), [("absent.jsonl", "absent.jsonl"), ("t.csv", "no conversation")])
def test_logs_without_conversations_are_refused(cli, log, words):
    write(RULES)
    Path("t.csv").write_text("action,reward\na,1\nb,0\n")
    assert words in cli(f"rules check rules.toml {log}").refusal()
