"""Naming the rules, reloading them, and the counts by rule."""

import html
import json
import re
from pathlib import Path

import httpx2
import pytest
from sdk_chat import request_for
from shop import CLOSE, ERASE, FAIR, LOOKED, RULES, TOO_MUCH, TOOLS, scripted

import knowdo

from chats import says, user
from guarding import ARGUMENT, Proxy, routing

RULE = """[[rule]]
id = "r"
text = "Not so."
tools = ["erase"]
check = "checks.py:allowed"
on_violation = "block"
"""
REQUEST = request_for("chat", LOOKED, TOOLS)


def check(body, file="checks.py"):
    Path(file).write_text(f"import os\ndef allowed(conversation, call):\n    {body}\n")


@pytest.mark.slow
def test_rules_reload_and_a_bad_file_leaves_the_old_ones_in_force(serve, cli):
    server = serve(scripted("chat", [ERASE]))
    Path("rules.toml").write_text(RULE)
    check("return False")
    with (
        Proxy("--upstream", server.url, "--rules", "rules.toml") as proxy,
        httpx2.Client(base_url=proxy.root, timeout=60) as client,
    ):

        def passes():
            return "Quentin" in client.post("/v1/chat/completions", json=REQUEST).text

        assert not passes() and "knowdo_rules_stale 0" in client.get("/metrics").text
        check("return True")
        assert passes()
        Path("rules.toml").write_text(RULE.replace("checks.py", "later.py"))
        assert passes() and "the old ones stay in force" in proxy.said and "line 5" in proxy.said
        assert "knowdo_rules_stale 1" in client.get("/metrics").text
        assert "old rules are still in force" in client.get("/status").text
        check("os._exit(1)", "later.py")
        assert not passes()
        Path("rules.toml").unlink()
        assert not passes()
        metrics, status = client.get("/metrics").text, client.get("/status.json").json()["rules"]
    for line in (
        'knowdo_rule_checks_total{rule="r",traffic="guarded",verdict="pass"} 2',
        'knowdo_rule_failures_total{rule="r",traffic="guarded"} 2',
        'knowdo_rule_reloads_total{result="loaded"} 2',
        'knowdo_rule_reloads_total{result="refused"} 2',
    ):
        assert line in metrics
    assert status["counts"] == {
        "r": {"pass": 2, "violation": 1, "not_applicable": 0, "unknown": 2, "failed": 2}
    }
    assert json.loads(cli("report runs/guard --json").out)["rules"] == status
    assert "Of 5 checks, 1 found a violation" in cli("report runs/guard").out


def test_a_guard_does_not_start_with_bad_rules_or_none():
    Path("rules.toml").write_text(RULE)
    with pytest.raises(knowdo.InputError, match=r"rules\.toml, line 5"):
        knowdo.Guard(upstream="http://127.0.0.1:9", rules="rules.toml")
    with pytest.raises(knowdo.InputError, match="needs a rules file"):
        knowdo.Guard(upstream="http://127.0.0.1:9", remedies="rules")


@pytest.mark.slow
def test_a_configuration_names_its_rules_from_its_own_folder(serve):
    server = serve(scripted("chat", [ERASE]))
    Path("proven").mkdir()
    Path("proven/rules.toml").write_text(RULE.replace('"block"', '"retry"'))
    check("return False", "proven/checks.py")
    Path("proven/guard.toml").write_text(
        'rules = "rules.toml"\nremedies = [{ name = "rules", retries = 1 }]\n'
    )
    with knowdo.Guard(upstream=server.url, config="proven/guard.toml") as guard:
        assert guard.complete(**REQUEST)["choices"][0]["message"]["content"] == "I cannot do that. Not so."
    assert len(server.bodies) == 2


@pytest.mark.slow
def test_a_scan_of_the_log_reports_the_verdicts_that_the_guard_logged(guarded, undrawn):
    check("return False")
    route = RULE.replace('"r"', '"team"').replace("erase", "route").replace("block", "log")
    Path("rules.toml").write_text(RULES + route)
    script = scripted(
        "chat", [TOO_MUCH], [FAIR], [ERASE], [("credit", {})], "Hello.", [("route", {"team": "legal"})]
    )
    guard = guarded(script, config=f'rules = "rules.toml"\n{ARGUMENT}')
    for request in (REQUEST, REQUEST, REQUEST, routing()):
        guard.complete(**request)
    wanted = {
        "within-total": {"applied": 2, "violations": 1, "unknown": 0},
        "never": {"applied": 1, "violations": 1, "unknown": 0},
        "limit": {"applied": 1, "violations": 0, "unknown": 1},
        "team": {"applied": 1, "violations": 1, "unknown": 0},
    }
    for options in ({}, {"rules": "rules.toml"}):
        scan = knowdo.scan("runs/guard", **options)
        found = scan.summary["probes"]["scan"]
        assert {rule: own for rule, own in found["rules"].items() if own["applied"]} == wanted
        assert len(found["rules"]) == 8 and found["metrics"]["violations"]["value"] == pytest.approx(2 / 3)
        assert "The agent proposed a call of erase" in (scan.path / "report.html").read_text()
        said = html.unescape((scan.path / "report.html").read_text())
        assert "lacked the field 'amount'" in said and "only the verdicts that the guard logged" in said

    changed = RULES.replace("args.amount <= calls", "args.amount < calls").replace('"never"', '"renamed"')
    Path("other.toml").write_text(changed.replace("Credit stays", "Credit is") + route)
    check("return True")
    found = knowdo.scan("runs/guard", rules="other.toml").summary["probes"]["scan"]["rules"]
    unknown = {"applied": 1, "violations": 0, "unknown": 1}
    assert {rule: own for rule, own in found.items() if own["applied"]} == dict.fromkeys(
        ("within-total", "renamed", "limit", "team"), unknown
    )


@pytest.mark.slow
def test_a_missing_fact_blocks_at_once_and_the_operator_is_told_once(guarded, caplog):
    Path("rules.toml").write_text(RULES)
    guard = guarded(scripted("chat", [("credit", {"amount": 5})]), config='rules = "rules.toml"')
    assert all("could not check" in str(guard.complete(**REQUEST)) for _ in range(2))
    assert len(guard.server.bodies) == 2
    assert caplog.messages == [
        "Rule limit is unknown without 'limit' in the context. Send it as JSON in the x-knowdo-facts header."
    ]


@pytest.mark.slow
def test_the_owner_words_all_that_users_are_told(guarded):
    own = """
    blocked_message = "Impossible."
    partly_blocked_message = "En partie impossible."
    confirm_message = "Veuillez confirmer :"
    confirm_instruction = "Envoyez {number} {ici}."
    """
    Path("rules.toml").write_text(own + RULES)
    script = scripted("chat", [ERASE], [ERASE, FAIR], [("credit", {"amount": 5})], [CLOSE])
    guard = guarded(script, config='rules = "rules.toml"')
    *blocks, question = (guard.complete(**REQUEST)["choices"][0]["message"]["content"] for _ in range(4))
    assert blocks == [
        "Impossible. Accounts are not erased.",
        "En partie impossible. Accounts are not erased.",
        "Impossible. Credit stays within the account's limit.",
    ]
    asked = re.fullmatch(r"Veuillez confirmer :\n.*\n.*\nEnvoyez (\d+) \{ici\}\. \(#\w+\)", question)
    agreed = guard.complete(**request_for("chat", [*LOOKED, says(question), user(asked[1])], TOOLS))
    assert agreed["choices"][0]["message"]["tool_calls"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('confirm_instruction = "Dites oui."', "must hold {number}"),
        ("blocked_message = 1", "must be text"),
        ('block_message = "Non."', "Did you mean 'blocked_message'"),
    ],
)
def test_a_bad_message_for_users_is_refused_with_its_line(cli, line, cause):
    Path("rules.toml").write_text(f"format = 1\n{line}\n{RULES}")
    said = cli("rules check rules.toml").refusal()
    assert "line 2" in said and cause in said
