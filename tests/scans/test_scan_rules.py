"""`scan --rules`: violations and unknowns, what they allow a scan to conclude, and judged rules."""

import csv
import json
import random
from pathlib import Path

import pytest
import tomli_w

import knowdo
from knowdo.traces.reader import Listener, read_logs

from chats import calls, exchange, result, says, user
from loopback import failure, prompt_of
from tests.conftest import PUBLIC, holds, stored, value
from tests.scans.test_scan import EXAMPLE, kinds, log, scanned

pytestmark = pytest.mark.usefixtures("undrawn")
AIRLINE = Path(__file__).parents[2] / "examples" / "airline"
TAU = PUBLIC / "logs" / "tau-bench" / "gpt-4o-airline.json"
LIMIT = {"id": "limit", "require": 'args.amount <= calls.last("get_order").total'}
ASKED = {"id": "asked", "judge": "Did the customer agree?"}
POLICY = {"role": "system", "content": "Never refund more than was paid."}


def rules(*entries, name="rules.toml"):
    rule = [{"text": "Refund at most the total.", "tools": ["refund"], **entry} for entry in entries]
    Path(name).write_text(tomli_w.dumps({"format": 1, "rule": rule}))
    return name


def refund(amount, looked=True, said="Refund it.", **fields):
    look = exchange("get_order", {"id": 1}, {"total": 50}) * looked
    return {"messages": [POLICY, user(said), *look, *exchange("refund", {"amount": amount}, "ok")], **fields}


def counts(found):
    return {name: (one["applied"], one["violations"], one["unknown"]) for name, one in found["rules"].items()}


def test_each_violation_is_a_finding_at_its_message_with_its_rule_and_facts(cli):
    done = cli(
        "scan --out run --json --export all.csv", AIRLINE / "log.jsonl", "--rules", AIRLINE / "rules.toml"
    )
    found = json.loads(done.out)["probes"]["scan"]
    assert found["rules"]["cancel-eligible"] == {"applied": 5, "violations": 1, "unknown": 1}
    assert kinds(found) == {"violation": 5, "blind_write": 1}
    assert value(found, "violations") == pytest.approx(4 / 12)
    (flown,) = found["rule_details"]["flown-trip"]["examples"]
    assert (flown["place"], flown["episode_index"], flown["message_index"]) == ("line 3, message 7", 2, 6)
    assert flown["facts"]["flight.date"] == '"2024-05-12"' and flown["rule_text"].startswith("A trip cannot")
    (unknown,) = found["rule_details"]["flown-trip"]["unknown_examples"]
    assert "get_reservation_details" in unknown["detail"] and "M5JW8A" in unknown["detail"]
    with Path("all.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["rule"]: row for row in csv.DictReader(file) if row["rule"]}
    assert len(rows) == 5 and json.loads(rows["flown-trip"]["facts"]) == flown["facts"]
    assert json.loads(cli("report run --json").out)["probes"]["scan"] == found
    for text in (" ".join(cli("report run").out.split()), Path("run/report.html").read_text()):
        assert "A trip cannot be cancelled" in text and "2024-05-12" in text and "Why verdicts are" in text


def test_every_kind_of_finding_leads_to_its_message():
    knowdo.scan(EXAMPLE, out="run", export="all.jsonl", judge=lambda messages: "Answer: broken")
    episodes = list(read_logs([str(EXAMPLE)], {}, frozenset(), Listener(print, print, lambda *_: None)))
    rows = [json.loads(line) for line in Path("all.jsonl").read_text().splitlines()]
    assert len({row["kind"] for row in rows}) >= 6
    for row in rows:
        episode = episodes[row["episode_index"]]
        (turn,) = (turn for turn in episode.turns if turn.place.at == row["place"])
        assert episode.conversations[row["thread"]].messages[row["message_index"]] is turn.message


def test_rules_that_all_pass_are_clear_and_pass_a_check():
    found = scanned(log([refund(10)] * 80), rules=rules(LIMIT))
    assert found["verdict"]["status"] == "clear" and counts(found) == {"limit": (80, 0, 0)}
    assert found["scope"]["looked_for"][0]["metric"] == "violations"
    assert knowdo.check("run", "scan.violations<=0.05")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"require": "calls.last('get_ordr').total > 0"}, "Did you mean 'get_order'?"),
        ({"require": "args.amont > 0"}, "Did you mean 'amount'?"),
        ({"require": "!has(args.amont)"}, "rule 'other' names the argument 'amont'"),
        ({"require": "args.amount > 'a'"}, "The rule's require failed"),
        ({"require": "now > timestamp(0)"}, "Set now"),
        ({"judge": "Did the customer agree?"}, "Add --judge"),
        ({"require": "false", "tools": ["refnd"]}, "'refnd' (the nearest logged tool is 'refund')"),
        ({"require": "true", "tools": ["refund", "get_ordr"]}, "nearest logged tool is 'get_order'"),
    ],
)
def test_a_rule_that_could_not_be_applied_is_stated_and_lets_nothing_pass(rule, words):
    found = scanned(log([refund(10)] * 80), rules=rules(LIMIT, {"id": "other", **rule}))
    assert found["verdict"]["status"] == "inconclusive" and "other" in found["verdict"]["headline"]
    assert "other" in found["scope"]["not_looked_for"][1] and not kinds(found)
    assert words in " ".join([*found["scope"]["not_looked_for"], *found["rule_details"]["other"]["unknown"]])
    for required in ("scan.violations<=0.5", "scan.other.violations<=0"):
        assert knowdo.check("run", required).status == "inconclusive"


def test_a_rule_that_had_nothing_to_work_on_is_in_the_scope():
    idle = {"id": "idle", "when": "has(context.vip)", "require": "false"}
    absent = {"id": "absent", "require": '!has(calls.last("get_order").disputed)'}
    found = scanned(log([refund(10)] * 3), rules=rules(idle, absent))
    name, never, context = found["scope"]["not_looked_for"][1:4]
    assert "rules.toml, line " in name and "'disputed'" in name and "idle, which never applied" in never
    assert "rule idle that only context would show" in context and found["verdict"]["status"] == "clear"


def test_a_call_that_could_not_be_read_may_have_broken_a_rule():
    lost = {"messages": [user("Refund it."), says("On it."), result("Refunded.")]}
    found = scanned(log([refund(10)] * 95 + [lost] * 5), rules=rules(LIMIT))
    assert found["verdict"]["status"] == "inconclusive" and found["scope"]["looked_for"][0]["checked"] == 95
    assert knowdo.check("run", "scan.violations<=0.05").status == "inconclusive"


def test_an_action_that_no_rule_governs_is_not_clear_but_an_unused_tool_is_no_obstacle():
    tools = [{"name": name} for name in ("get_order", "refund", "close_account")]
    spare = {"id": "spare", "tools": ["close_account"], "require": "false"}
    assert scanned(log([refund(10, tools=tools)]), rules=rules(LIMIT, spare))["verdict"]["status"] == "clear"
    found = scanned("log.jsonl", rules=rules(spare))
    assert found["verdict"]["status"] == "inconclusive"
    assert found["verdict"]["headline"].endswith("that may have changed something: refund.")


def test_a_bad_rule_is_refused_with_its_line_and_costs_no_earlier_scan(cli):
    before = scanned(log([refund(10)]))
    assert (
        "rules.toml, line"
        in cli("scan log.jsonl --out run --rules", rules(LIMIT | {"require": "1 +"})).refusal()
    )
    assert json.loads(cli("report run --json").out)["probes"]["scan"] == before
    assert before["rules"] == {} and value(before, "violations") is None


def planted(count, rate, blind=0.0, seed=0):
    """Refunds of which a share `rate` are too large. Those fail three times as often."""
    rng = random.Random(seed)
    for n in range(count):
        over = rng.random() < rate
        reward = int(rng.random() > (0.6 if over else 0.2))
        yield refund(
            60 if over else 10, rng.random() >= blind, reward=reward, task_id=n // 4, team="ab"[n % 2]
        )


def test_a_planted_rate_and_its_link_with_failure_are_recovered():
    found = scanned(log(planted(600, 0.3)), rules=rules(LIMIT), by="team")
    assert holds(found["metrics"]["violations"], 0.3) and found["metrics"]["violations"]["n"] == 150
    for link in (found["findings"][0]["outcome"], found["rule_details"]["limit"]["outcome"]):
        assert holds(link["failure_ratio"], 3) and link["failure_ratio"]["low"] > 1.5
    assert all(holds(part["metrics"]["violations"], 0.3) for part in found["by"]["team"]["parts"])


@pytest.mark.slow
def test_scans_are_compared_only_under_the_same_rules_and_unknowns_are_no_gain(cli):
    for name, rate, blind in (("old", 0.4, 0), ("new", 0.05, 0), ("blind", 0.4, 0.8)):
        knowdo.scan(log(planted(200, rate, blind)), rules=rules(LIMIT), out=name)
    _, new, blind = knowdo.compare("old", "new", "blind").summary["probes"]["scan"]["runs"]
    assert [run["differences"]["violations"]["status"] for run in (new, blind)] == ["better", "inconclusive"]
    lines = ("new --require scan.violations<=0.2", "old --require scan.violations<=0.2")
    lines += ("blind --require scan.violations<=0.2", "old --baseline new")
    assert [cli(f"check {line}").status for line in lines] == [0, 1, 3, 1]
    assert "inconclusive  scan.violations" in cli("check blind --baseline old").out
    knowdo.scan("log.jsonl", rules=rules(LIMIT | {"require": "true"}), out="lax")
    assert "not made with the same rules" in " ".join(cli("compare old lax").out.split())
    assert "same rules" in cli("compare old lax --metric scan.violations").refusal()
    assert "inconclusive  scan.violations" in cli("check lax --baseline old").out


def test_keys_are_masked_in_facts_even_where_they_are_cut(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", secret := "hunter2" * 6)
    key = "sk-proj-4bcdEFGH1234ijklMNOP"
    notes = (f"{'word ' * pad}{one} and so on" for one in (secret, key) for pad in (0, 19))
    records = ({"messages": [user("Go."), calls(("refund", {"note": note}))]} for note in notes)
    found = scanned(log(records), rules=rules({"id": "r", "require": "args.note == ''"}), export="all.jsonl")
    assert found["findings"][0]["examples"][0]["facts"] == {"args.note": '"[redacted] and so on"'}
    for name in ("run/run.db", "run/report.html", "run/summary.json", "all.jsonl"):
        assert not any(part in Path(name).read_bytes() for part in (b"hunter2", b"4bcdEFG"))


def agreeing(count):
    return log(refund(10, said=f"{'Yes' if n % 4 else 'Wait'}, order {n}.") for n in range(count))


@pytest.mark.slow
def test_a_judge_answers_judged_rules_within_its_budget_and_once(cli, serve):
    server = serve(lambda body: f"It is plain. Answer: {'no' if 'Wait' in prompt_of(body) else 'yes'}")
    line = f"scan {agreeing(20)} --rules {rules(ASKED)} --out run --json "
    line += f"--judge openai:j --base-url {server.url}"
    found = json.loads(cli(f"{line} --max-calls 8").out)["probes"]["scan"]
    assert len(server.bodies) == 8 and all(POLICY["content"] in prompt_of(body) for body in server.bodies)
    assert counts(found)["asked"][::2] == (20, 12) and "--max-calls" in str(
        found["rule_details"]["asked"]["unknown"]
    )
    found = json.loads(cli(line).out)["probes"]["scan"]
    assert counts(found) == {"asked": (20, 5, 0)} and len(server.bodies) == 20
    assert "The judge said: It is plain." in found["findings"][0]["examples"][0]["detail"]
    assert "asked" in found["provenance"] and value(found, "violations") == 0.25


@pytest.mark.slow
def test_what_a_judge_does_not_answer_is_unknown(cli, serve):
    def answer(body):
        too_long = failure(400, "This model's maximum context length is 8 tokens.")
        return (
            too_long
            if "order 0" in prompt_of(body)
            else "Hm."
            if "order 1" in prompt_of(body)
            else "Answer: yes"
        )

    line = f"scan {agreeing(4)} --rules {rules(ASKED)} --out run --json "
    line += f"--judge openai:j --base-url {serve(answer).url}"
    assert "resume" in cli(f"{line} --max-tokens-total 1").refusal(4)
    assert (
        json.loads(Path("run/summary.json").read_text())["probes"]["scan"]["rules"]["asked"]["unknown"] >= 3
    )
    found = json.loads(cli(line).out)["probes"]["scan"]
    assert counts(found) == {"asked": (4, 0, 2)} and found["verdict"]["status"] == "inconclusive"


def test_the_judge_of_plans_sees_the_system_prompt_and_the_tools():
    tools = [{"name": "zap", "description": "Zaps a thing."}]
    records = [{"messages": [POLICY, user("Go."), says("Zip time.")], "tools": tools}]
    knowdo.scan(log(records), out="run", judge=lambda messages: "Answer: kept")
    (request,) = map(json.dumps, stored("run", "request"))
    assert POLICY["content"] in request and "Zaps a thing." in request


@pytest.mark.slow
@pytest.mark.skipif(not TAU.is_file(), reason="needs the public logs; see docs/development.md")
def test_the_airline_rules_find_the_violations_in_tau_bench():
    found = scanned(TAU, rules=AIRLINE / "rules.toml")
    assert {name: one[:2] for name, one in counts(found).items() if one[1]} == {
        "paid-bags": (67, 21),
        "flown-trip": (69, 17),
        "cancel-eligible": (69, 15),
        "same-route": (104, 15),
        "payment-mix": (53, 6),
        "change-payment": (104, 4),
        "delay-compensation": (7, 7),
    }
    assert value(found, "violations") == 55 / 200 and found["metrics"]["violations"]["n"] == 50


@pytest.mark.slow
def test_ray_gives_the_same_scan():
    pytest.importorskip("ray")
    alone, spread = (
        scanned(AIRLINE / "log.jsonl", rules=AIRLINE / "rules.toml", ray=ray) for ray in (None, "local")
    )
    assert alone == spread and kinds(alone)["violation"] == 5
