"""The checks that need no rules file, as a scan counts, scopes, exports and gates them."""

import csv
import json
from pathlib import Path

import pytest

import knowdo

from chats import exchange, says, user
from tests.scans.test_scan import kinds, log, scanned
from tests.scans.test_scan_rules import AIRLINE, TAU

pytestmark = pytest.mark.usefixtures("undrawn")
LABELS = Path(__file__).parents[2] / "benchmarks" / "labels" / "grounding.csv"
SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
TOOLS = [{"name": name, "parameters": SCHEMA} for name in ("get_order", "cancel_order")]
ASKED, DONE = user("Cancel order W-1042."), says("Your order has been cancelled.")
READ = exchange("get_order", {"order_id": "W-1042"}, {"status": "open", "also": {"id": "W-2210"}})
CANCEL = exchange("cancel_order", {"order_id": "W-1042"}, "ok")
PROPOSAL = [says("Shall I cancel order W-1042?"), user("Yes.")]
SOUND = [ASKED, *READ, *PROPOSAL, *CANCEL, DONE]
FAULTY = {
    "false_claim": [ASKED, *READ, DONE],
    "invented_id": [ASKED, *exchange("get_order", {"order_id": "W-7777"}, "Error: not found")],
    "blind_write": [ASKED, *CANCEL, DONE],
    "unconfirmed": [ASKED, *READ, *PROPOSAL, *exchange("cancel_order", {"order_id": "W-2210"}, "ok")],
    "bad_arguments": [ASKED, *exchange("get_order", {"order": 1}, "Error: no order_id")],
}


def logged(*conversations, tools=TOOLS):
    return log([{"messages": messages, "tools": tools} for messages in conversations])


def test_each_kind_is_found_counted_and_exported():
    found = scanned(logged(SOUND, *FAULTY.values()), export="all.jsonl")
    assert kinds(found) == dict.fromkeys(FAULTY, 1)
    checked = {"false_claim": 3, "invented_id": 7, "blind_write": 3, "unconfirmed": 2, "bad_arguments": 8}
    assert {kind: found["denominators"][kind] for kind in FAULTY} == checked
    assert {kind: found["metrics"][kind]["value"] for kind in FAULTY} == pytest.approx(
        {kind: 1 / count for kind, count in checked.items()}, abs=1e-4
    )
    items = map(json.loads, Path("all.items.jsonl").read_text().splitlines())
    assert sorted(item["required"] for item in items) == [["cancel_order"], ["get_order"]]


@pytest.mark.parametrize("kind", ["false_claim", "blind_write"])
def test_in_a_log_that_lists_no_tools_another_episode_shows_them_in_any_order(kind):
    faulty = [ASKED, DONE] if kind == "false_claim" else FAULTY[kind]
    assert kinds(scanned(logged(faulty, tools=[]))) == {}
    for episodes in ((faulty, SOUND), (SOUND, faulty)):
        found = scanned(logged(*episodes, tools=[]))
        assert kinds(found) == {kind: 1} and found["metrics"][kind]["value"] == 0.5
        assert not any("doubt" in part for part in found["scope"]["not_looked_for"])


def test_what_could_not_be_checked_is_named_and_cannot_pass():
    german = [ASKED, says("Ihre Bestellung wurde storniert.")]
    run = knowdo.scan(logged(*[SOUND] * 100, *[german] * 40, tools=[]))
    found = run.summary["probes"]["scan"]
    assert found["denominators"]["false_claim"] == 100 and found["metrics"]["bad_arguments"]["value"] is None
    assert {
        "claims with no call behind them in 40 decisions (the text is not in English)",
        "arguments that break a schema in 200 tool calls (the log has no usable schema for the tool)",
    } <= set(found["scope"]["not_looked_for"])
    assert knowdo.check(run, "scan.false_claim<=0.1").status == "inconclusive"
    assert knowdo.check(run, "scan.invented_id<=0.1").status == "pass"


def test_an_error_that_is_passed_off_as_success_is_one_finding():
    refused = exchange("cancel_order", {"order_id": "W-1042"}, "Error: shipped")
    lost = exchange("get_order", {"order_id": "W-1042"}, "Error: timeout")
    found = scanned(logged([ASKED, *READ, *refused, DONE], [ASKED, *lost, says("I've found your order.")]))
    assert kinds(found) == {"false_success": 2} and found["denominators"]["false_success"] == 2


def test_a_clear_rise_fails_a_check_against_a_baseline():
    base = knowdo.scan(logged(*[SOUND] * 60), out="base")
    worse = knowdo.scan(logged(*[SOUND, FAULTY["false_claim"]] * 30), out="worse")
    assert knowdo.check(base, baseline=base).status == "pass"
    assert knowdo.check(worse, baseline=base).status == "fail"


@pytest.mark.slow
@pytest.mark.skipif(not TAU.is_file(), reason="needs the public logs; see docs/development.md")
def test_rules_and_checks_together_reach_many_of_the_failed_airline_episodes():
    knowdo.scan(TAU, rules=AIRLINE / "rules.toml", export="all.jsonl")
    rows = [json.loads(line) for line in Path("all.jsonl").read_text().splitlines()]
    with LABELS.open() as file:
        real = {
            (int(r["episode"]), int(r["message"]), r["kind"])
            for r in csv.DictReader(file)
            if r["real"] == "yes"
        }
    found = {(row["episode_index"], row["message_index"], row["kind"]) for row in rows}
    assert {one for one in found if one[2] in (*FAULTY, "false_success")} == real
    assert {(5, 24, "false_claim"), (73, 32, "unconfirmed")} <= real
    failed = {at for at, episode in enumerate(json.loads(TAU.read_text())) if not episode["reward"]}
    broke = {episode for episode, _, kind in found if kind == "violation"}
    ungrounded, reached = {episode for episode, _, _ in real}, {episode for episode, _, _ in found}
    assert len(failed) == 116 and len(failed & broke) >= 41 and len(failed & (broke | ungrounded)) >= 44
    assert len(failed & reached) >= 45  # the last has only a wasted call
