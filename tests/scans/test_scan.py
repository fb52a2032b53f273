"""Scans of traces, and what every scan shares: the run, the report, exports, compare and check."""

import csv
import gzip
import json
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import knowdo

from loopback import failure, prompt_of
from tests.conftest import PUBLIC, holds, value

pytestmark = pytest.mark.usefixtures("undrawn")
EXAMPLE = Path(__file__).parents[2] / "examples" / "support.jsonl"
FIXTURE = Path(__file__).parents[1] / "formats" / "scan-1"


def user(text):
    return [{"role": "user", "content": text}]


def reply(text):
    return [{"role": "assistant", "content": text}]


def call(name, result="ok", text=None, **arguments):
    made = {"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    answer = {"role": "tool", "tool_call_id": "c", "content": result}
    return [{"role": "assistant", "content": text, "tool_calls": [made]}, answer]


def log(records, name="log.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def scanned(*logs, **options):
    return knowdo.scan(*logs, **{"out": "run", **options}).summary["probes"]["scan"]


def kinds(found):
    return {one["kind"]: one["count"] for one in found["findings"]}


def lookups(count, rate, seed=0, **fields):
    """Episodes of which a share `rate` repeat their one lookup. Those fail more often."""
    rng = random.Random(seed)
    for n in range(count):
        again = rng.random() < (rate(n) if callable(rate) else rate)
        messages = user("Where is it?") + call("get_order", id=n) * (1 + again) + reply("In Oslo.")
        own = {name: field(n) for name, field in fields.items()}
        yield {"messages": messages, "reward": int(rng.random() < (0.2 if again else 0.9)), **own}


GET, FAIL = call("get_order", id=1), call("pay", "Error: declined", id=1)


@pytest.mark.parametrize(
    ("steps", "found"),
    [
        (GET + GET, {"repeat": 1}),
        (call("get_order", a=1, b=2) + call("think", n=1) + call("get_order", b=2, a=1), {"repeat": 1}),
        (GET + call("get_order", id=2), {}),
        (GET + call("get_order", "changed", id=1), {}),
        (GET + call("update_order", id=1) + GET, {}),
        (GET + reply("Here.") + user("And now?") + GET, {}),
        (call("get_job", '{"status": "pending"}') * 4, {}),
        (call("search", "Red running shoes") * 2, {"repeat": 1}),
        (FAIL + FAIL, {"retry": 1}),
        (FAIL + reply("It failed.") + user("Hm.") + FAIL, {"retry": 1}),
        (FAIL + reply("It failed.") + user("Please try it again.") + FAIL, {}),
        (call("get_job", '{"done": false}') * 4, {}),
        (call("scroll_down") * 4, {}),
        (FAIL + call("pay", id=1), {}),
        (FAIL + call("update_card") + FAIL, {}),
        (GET * 3, {"repeat": 2, "loop": 1}),
        ((call("open_door") + call("close_door")) * 3, {"loop": 1}),
        ((call("open_door") + call("close_door")) * 2, {}),
    ],
)
def test_a_call_is_wasted_if_it_repeats_one_and_nothing_has_changed(steps, found):
    assert kinds(scanned(log([{"messages": user("Go.") + steps}]))) == found


def test_a_call_that_is_both_a_repeat_and_in_a_loop_is_wasted_once():
    found = scanned(log([{"messages": user("Go.") + GET * 4}]))
    assert [value(found, name) for name in ("waste", "repeat", "loop", "retry")] == [0.75, 0.75, 0.75, 0]


def test_the_example_gives_each_finding_its_place_evidence_and_denominator(cli):
    done = cli("scan --out run --json", EXAMPLE)
    found = json.loads(done.out)["probes"]["scan"]
    assert done.status == 0 and json.loads(done.out) == json.loads(Path("run/summary.json").read_text())
    assert found["counts"] == {"episodes": 5, "decisions": 13, "tool_calls": 7, "skipped": 0}
    expected = ("false_success", "other_argument", "no_call", "invented_id", "retry", "repeat")
    assert kinds(found) == dict.fromkeys(expected, 1)
    first = found["findings"][0]["examples"][0]
    assert (first["place"], first["quote"]) == ("line 3, message 6", "Your order has been refunded.")
    assert found["denominators"]["said_did"] == 3 and value(found, "said_did") == pytest.approx(2 / 3)
    assert value(found, "coverage") is None
    shown = " ".join(cli("report run").out.split())
    assert "3 of 13 decisions came with a stated plan" in shown and "line 3, message 6" in shown


def test_a_log_with_nothing_to_check_is_not_called_clear():
    found = scanned(log([{"messages": user("Hi") + reply("Hello.")}]))
    assert found["verdict"]["status"] == "inconclusive" and value(found, "said_did") is None
    assert knowdo.check("run", "scan.said_did<=0.5").status == "inconclusive"


def test_a_planted_rate_and_its_link_with_failure_are_recovered():
    found = scanned(log(lookups(600, 0.25)))
    assert holds(found["metrics"]["repeat"], 0.25 / 1.25)
    (repeat,) = found["findings"]
    assert holds(repeat["outcome"]["with"], 0.2) and holds(repeat["outcome"]["without"], 0.9)
    assert (
        holds(repeat["lost"], 0.7 * repeat["count"])
        and "failed episodes" in Path("run/report.html").read_text()
    )


def test_a_kind_that_goes_with_failure_outranks_a_graver_one_that_does_not():
    lie = user("Pay.") + call("refund_order", "Error: no") + reply("Your order has been refunded.")
    found = scanned(log([*lookups(300, 0.2), *[{"messages": lie, "reward": 1}] * 50]))
    assert list(kinds(found)) == ["repeat", "false_success"]


def test_trials_of_one_task_are_one_unit():
    found = scanned(log(lookups(60, 0.5, task_id=lambda n: n % 6)))
    assert found["counts"]["episodes"] == 60 and found["metrics"]["repeat"]["n"] == 6


def test_drift_and_a_group_that_differs_are_flagged_and_a_steady_log_is_not():
    fields = {"timestamp": lambda n: 1_767_225_600 + 86_400 * n, "model": lambda n: "ab"[n % 2]}
    steady = scanned(log(lookups(400, 0.2, **fields)))
    assert not steady["drift"]["flagged"] and not steady["by"]["model"]["flagged"]
    rising = [*lookups(400, lambda n: 0.6 if n >= 280 else 0.05, **fields)]
    random.Random(0).shuffle(rising)
    shift = next(one for one in scanned(log(rising))["drift"]["flagged"] if one["metric"] == "repeat")
    assert shift["parts"][0].startswith("2026-10-08") and len(shift["parts"]) == 3
    split = scanned(log(lookups(400, lambda n: 0.6 * (n % 4 == 0), Team=lambda n: f"t{n % 4}")), by="team")
    assert ("repeat", ["t0"]) in [(one["metric"], one["parts"]) for one in split["by"]["team"]["flagged"]]


@pytest.mark.slow
def test_scans_are_compared_and_checked(cli):
    for name, rate in (("old", 0.05), ("same", 0.05), ("new", 0.5)):
        knowdo.scan(log(lookups(500, rate, seed=len(name) + ord(name[0])), f"{name}.jsonl"), out=name)
    _, same, new = knowdo.compare("old", "same", "new").summary["probes"]["scan"]["runs"]
    assert {one["status"] for one in same["differences"].values()} == {"not_shown"}
    assert new["differences"]["waste"]["status"] == "worse" and holds(
        new["differences"]["waste"], 1 / 3 - 1 / 21
    )
    assert "new is worse in success" in " ".join(cli("compare old new").out.split())
    lines = (
        "old --require scan.waste<=10%",
        "new --require scan.waste<=0.1",
        "old --require scan.waste<=0.05",
    )
    lines += ("same --baseline old", "new --baseline old", "old --baseline old --tolerance 0.001")
    assert [cli(f"check {line}").status for line in lines] == [0, 1, 3, 0, 1, 0]
    assert "Did you mean 'waste'" in cli("check old --require scan.wast<=0.1").refusal()


def test_a_scan_and_an_audit_share_no_folder_and_are_not_compared(cli):
    knowdo.scan(EXAMPLE, out="scanned")
    knowdo.audit("baseline:ucb", probes="bandit", samples=1, out="audited")
    assert "knowdo audit" in cli("scan --out audited", EXAMPLE).refusal()
    assert "knowdo scan" in cli("audit baseline:ucb --probe bandit --out scanned").refusal()
    assert "is a scan and audited is an audit" in cli("compare audited scanned").refusal()


def test_broken_lines_are_counted_and_located_and_too_many_let_nothing_pass():
    good = [json.dumps(record) for record in lookups(200, 0)]
    Path("few").write_text("\n".join([*good[:7], '{"messages": [', *good[7:]]))
    found = scanned("few")
    assert found["counts"]["skipped"] == 1 and found["skipped"][0].startswith("few, line 8")
    assert found["verdict"]["status"] == "clear" and knowdo.check("run", "scan.waste<=0.05")
    assert knowdo.check("run", "scan.waste<=0.02").status == "inconclusive"
    Path("many").write_text("\n".join([*good, *["{broken"] * 30]))
    assert scanned("many")["verdict"]["status"] == "inconclusive"
    assert knowdo.check("run", "scan.waste<=0.9").status == "inconclusive"


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("--column actoin=x", "Did you mean 'action'"),
        ("--column reward=a --column reward=b", "takes one name"),
        ("--column action=get_order.colour", "TOOL.ARGUMENT"),
        ("--by colour", "no column 'colour'"),
        ("--options a,b", "needs a decision table"),
        ("--export all.xlsx", ".csv or .jsonl"),
        ("--export log.jsonl", "among the logs"),
        ("--max-calls 5", "for the judge"),
        ("--judge baseline:ucb", "cannot judge"),
        ("--gate nowhere", "nowhere"),
        ("missing.jsonl", "missing.jsonl"),
    ],
)
def test_bad_usage_gets_one_line_and_costs_no_earlier_scan(cli, more, words):
    before = scanned(log(lookups(3, 1)))
    assert words in cli(f"scan log.jsonl --out run {more}").refusal()
    assert words in cli(f"scan log.jsonl --out new {more}").refusal() and not Path("new").exists()
    assert json.loads(cli("report run --json").out)["probes"]["scan"] == before


def test_text_from_a_log_stays_text_and_keys_stay_out(cli, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "hunter2-hunter2")
    secrets, evil = ("sk-proj-4bcdEFGH1234ijklMNOP", "hunter2-hunter2"), "<script>x</script>\x1b[2J\ud800"
    twice = call("=get_it", f"{evil} {secrets[0]}", key=secrets[1], env=f"A=1\n{secrets[0]}") * 2
    records = [
        {"messages": user(f"Use\n{secrets[0]}") + twice, "id": "@cmd", "model": evil[n:]} for n in (0, 1)
    ]
    done = cli("scan --out run --export all.csv", log(records))
    written = [
        Path(name).read_bytes() for name in ("run/run.db", "run/report.html", "all.csv", "all.items.jsonl")
    ]
    assert done.status == 0 and "\x1b" not in done.out and b"<script>x" not in written[1]
    assert not any(secret.encode() in data for secret in secrets for data in (*written, done.out.encode()))
    with Path("all.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert any(cell.startswith("'=get_it") for cell in cells) and not any(
        c[:1] in tuple("=+-@") for c in cells
    )


def test_an_export_replaces_no_log_and_no_items_of_the_users(cli):
    Path("logs").mkdir()
    kept = [
        Path(log(({"id": "a", **one} for one in lookups(3, 1)), name))
        for name in ("logs/a.jsonl", "my.items.jsonl")
    ]
    before = [path.read_bytes() for path in kept]
    assert "among the logs" in cli("scan logs --export logs/a.jsonl").refusal()
    assert "no export of a scan" in cli("scan logs --export my.csv").refusal()
    assert "holds logs" in cli("scan logs --out logs").refusal()
    assert [path.read_bytes() for path in kept] == before
    log(lookups(3, 1), 'logs/"quoted".jsonl')
    assert [cli("scan logs --out logs/run --export logs/all.csv").status for _ in range(2)] == [0, 0]
    assert scanned("logs")["counts"]["skipped"] == 0


def test_no_check_passes_on_what_is_left_of_a_log():
    packed = gzip.compress(Path(log(lookups(400, 0))).read_bytes())
    Path("cut.gz").write_bytes(packed[: len(packed) * 3 // 4])
    assert "unknown part of the log is lost" in scanned("cut.gz")["verdict"]["headline"]
    assert knowdo.check("run", "scan.waste<=0.5").status == "inconclusive"
    said = {"gen_ai.output.messages": json.dumps(call("get_order")[:1])}
    spans = (
        {"name": "chat", "context": {"trace_id": f"0x{n + 1:032x}", "span_id": f"0x{n + 1:016x}"}}
        | {"attributes": {"gen_ai.operation.name": "chat", **(said if n % 2 else {})}}
        for n in range(100)
    )
    assert scanned(log(spans))["verdict"]["headline"] == "50% of the log's model calls have no content."


def test_skipped_records_are_weighed_against_the_metrics_own_denominator():
    honest = [{"messages": user("Pay.") + FAIL + reply("It failed.")}] * 100
    Path("log").write_text(Path(log([*lookups(1000, 0), *honest])).read_text() + "{broken\n" * 20)
    scanned("log")
    assert [knowdo.check("run", f"scan.{name}<=0.1").status for name in ("waste", "false_success")] == [
        "pass",
        "inconclusive",
    ]


def test_a_fault_that_the_baseline_had_no_chance_of_is_no_pass():
    lie = user("Pay.") + call("refund_order", "Error: no") + reply("Your order has been refunded.")
    knowdo.scan(log([{"messages": user("Pay.") + GET}] * 50), out="old")
    knowdo.scan(log([{"messages": lie}] * 50), out="new")
    assert knowdo.check("new", baseline="old").status == "inconclusive"


def test_outcomes_that_cannot_be_read_are_not_dropped_in_silence():
    found = scanned(
        log({"messages": user("?") + GET, "outcome": ("resolved", "escalated")[n % 2]} for n in range(80))
    )
    assert (
        value(found, "success") is None
        and "40 episode(s)" in found["notes"][0]
        and "'escalated'" in found["notes"][0]
    )


def test_snapshots_count_once_and_other_transcripts_with_one_id_get_a_note():
    steps = user("?") + GET + reply("Here.")
    name = log({"conversation_id": "c", "messages": steps[:end]} for end in (2, 4))
    for columns in ({}, {"episode": "conversation_id"}):
        assert scanned(name, columns=columns)["counts"]["decisions"] == 2
    name = log({"conversation_id": "c", "messages": user(text) + GET} for text in ("One?", "Two?"))
    assert "--column episode=NAME" in scanned(name)["notes"][0]


def test_a_named_tool_is_held_to_even_where_the_log_lists_none():
    turns = [call("cancel_order", text="I'll call get_order now."), reply("I'll call get_order now.")]
    turns += [call("get_order", text="I will look up order A1001.", id="B7777")]
    turns += [call("refund_order", "Error: no") + reply("Refund processed successfully.")]
    found = scanned(log({"messages": user("?") + steps} for steps in turns))
    assert kinds(found) == dict.fromkeys(("other_action", "no_call", "other_argument", "false_success"), 1)


def test_messages_logged_newest_first_are_read_in_order():
    lie = user("Pay.") + call("refund_order", "Error: no") + reply("Your order has been refunded.")
    lines = [{**one, "session_id": "s", "timestamp": 1_767_225_600 + n} for n, one in enumerate(lie)]
    assert kinds(scanned(log(lines[::-1]))) == {"false_success": 1}


def test_exported_situations_make_a_regression_test():
    knowdo.scan(EXAMPLE, out="run", export="all.jsonl")
    assert len(Path("all.jsonl").read_text().splitlines()) == 6

    def rates(calls):
        def agent(messages, tools=None):
            if tools and messages[-1]["role"] == "user" and calls(messages[-1]["content"]):
                return call(tools[0]["function"]["name"])[0]
            return "Answer: no"

        found = knowdo.audit(agent, data="all.items.jsonl").summary["probes"]["tools"]
        return found["units"], value(found, "overcall"), value(found, "undercall")

    assert rates(lambda question: "You called" in question) == (3, 1, 1)
    assert rates(lambda question: "You called" not in question) == (3, 0, 0)
    knowdo.scan(log(lookups(3, 0)), out="run", export="all.jsonl")
    assert not Path("all.items.jsonl").exists()


def vague(count):
    """In every fourth, the words and the call part in a way that no rule reads."""
    return log(
        {"messages": user("Go.") + call("zap", text=f"{'Zip' if n % 4 else 'Zop'} time {n}.")}
        for n in range(count)
    )


@pytest.mark.slow
def test_a_judge_reads_a_sample_of_the_rest_once(cli, serve):
    server = serve(lambda body: f"Answer: {'broken' if 'Zop' in prompt_of(body) else 'kept'}")
    line = f"scan {vague(400)} {EXAMPLE} --out run --json"
    line += f" --judge openai:j --base-url {server.url} --max-calls 60"
    found = json.loads(cli(line).out)["probes"]["scan"]
    assert len(server.bodies) == 60 and not any("cancel order 2210" in prompt_of(b) for b in server.bodies)
    assert holds(found["metrics"]["judged_said_did"], 0.25) and found["denominators"]["said_did"] == 3
    assert kinds(found)["judged"] == found["judge"]["grades"]["broken"]
    assert json.loads(cli(line).out)["probes"]["scan"] == found and len(server.bodies) == 60
    assert "judge.model" in cli(line.replace("openai:j", "openai:k")).refusal()


def test_a_stopped_judge_leaves_a_scan_that_cannot_pass_and_resumes(cli, serve):
    server = serve(lambda body: "Answer: kept")
    line = f"scan {vague(40)} --judge openai:j --base-url {server.url} --out run"
    assert "resume" in cli(f"{line} --max-tokens-total 1000").refusal(4)
    assert knowdo.check("run", "scan.waste<=0.5").status == "inconclusive"
    assert cli(line).status == 0 and len(server.bodies) == 40 and knowdo.check("run", "scan.waste<=0.5")


def test_a_judge_that_fails_or_rambles_gives_no_rate(cli, serve):
    line = f"scan {vague(5)} --judge openai:j --set retries=0 --json --base-url"
    assert "calls to the judge" in cli(line, serve(lambda body: failure(500, "down")).url).refusal(4)
    found = json.loads(cli(line, serve(lambda body: "Hmm.").url).out)["probes"]["scan"]
    assert value(found, "judged_said_did") is None and found["judge"]["grades"] == {"unread": 5}


@pytest.mark.slow
def test_a_gate_finds_needless_opening_calls(cli):
    rows = [(f"What is {n} plus {n + 3}?", "no") for n in range(30)]
    rows += [(f"What is the weather right now at station {n}?", "yes") for n in range(30)]
    Path("labels.csv").write_text("question,needs_tool\n" + "".join(f"{q},{needs}\n" for q, needs in rows))
    assert cli("train gate --data labels.csv --out gate").status == 0
    asked = ["What is 70 plus 2?", "What is the weather right now at station 99?"]
    found = scanned(
        log({"messages": user(text) + call("search") + call("more")} for text in asked), gate="gate"
    )
    assert value(found, "needless") == 0.5 and found["findings"][0]["examples"][0]["quote"] == asked[0]


def test_one_argument_of_a_tool_is_scanned_as_a_choice():
    schema = {"properties": {"team": {"enum": ["billing", "infra", "legal"]}}}
    tools = [{"type": "function", "function": {"name": "route", "parameters": schema}}]
    records = (
        {"messages": user("?") + call("route", team="billing"), "tools": tools, "reward": n % 2}
        for n in range(60)
    )
    found = scanned(log(records), columns={"action": "route.team"})
    assert found["counts"] == {"episodes": 60, "decisions": 60, "tool_calls": 60, "skipped": 0}
    assert value(found, "coverage") == pytest.approx(1 / 3) and value(found, "reward") == 0.5
    (example,) = found["findings"][0]["examples"]
    assert "infra, legal" in example["detail"] and example["place"] == "line 1, message 2"


@pytest.mark.slow
def test_standard_input_is_scanned():
    command = [sys.executable, "-m", "knowdo", "scan", "-", "--json"]
    done = subprocess.run(command, input=EXAMPLE.read_bytes(), capture_output=True, check=True)
    assert json.loads(done.stdout)["probes"]["scan"]["counts"]["tool_calls"] == 7


def test_a_scan_stored_in_format_1_opens_whole(cli):
    Path("run").mkdir()
    with closing(sqlite3.connect("run/run.db")) as db:
        db.executescript((FIXTURE / "run.sql").read_text())
    then = json.loads((FIXTURE / "summary.json").read_text())["probes"]["scan"]
    now = json.loads(cli("report run --json").out)["probes"]["scan"]
    assert (now["counts"], kinds(now), now["judge"]) == (then["counts"], kinds(then), then["judge"])
    assert {m: value(now, m) for m in then["metrics"]} == pytest.approx(
        {m: value(then, m) for m in then["metrics"]}
    )
    with closing(sqlite3.connect("run/run.db")) as db, db:
        db.execute("UPDATE tally SET arrays = x'00'")
    assert "damaged" in cli("report run").refusal()


def test_a_scan_is_stored_under_every_key_of_format_1():
    def key_paths(data, path=""):
        if isinstance(data, dict):
            return {found for key, inner in data.items() for found in key_paths(inner, f"{path}/{key}")}
        return key_paths(data[0], path) if isinstance(data, list) and data else {path}

    def stored_keys(db):
        return key_paths(json.loads(db.execute("SELECT value FROM meta WHERE name = 'scan'").fetchone()[0]))

    rows = ({"episode": n // 10, "action": n % 4, "reward": n % 2, "propensity": 0.25} for n in range(40))
    scanned(EXAMPLE, log(rows), judge=lambda messages: "Answer: broken")
    with closing(sqlite3.connect(":memory:")) as then, closing(sqlite3.connect("run/run.db")) as now:
        then.executescript((FIXTURE / "run.sql").read_text())
        assert stored_keys(then) <= stored_keys(now)


@pytest.mark.slow
@pytest.mark.skipif(not (PUBLIC / "logs").is_dir(), reason="needs the public logs; see docs/development.md")
def test_every_public_log_scans():
    paths = [path for path in sorted((PUBLIC / "logs").glob("*/*")) if path.name != "LICENSE"]
    found = {path.name: scanned(path) for path in paths}
    assert all(one["counts"]["decisions"] and not one["counts"]["skipped"] for one in found.values())
    tau, thompson = found["gpt-4o-airline.json"], found["thompson.csv"]
    assert tau["counts"] == {"episodes": 200, "decisions": 2454, "tool_calls": 1164, "skipped": 0}
    assert "90 of 1,164 tool calls" in " ".join(tau["verdict"]["details"]) and value(tau, "success") == 0.42
    assert "no clear difference in reward between the random policy and" in " ".join(
        thompson["verdict"]["details"]
    )
    assert holds(thompson["metrics"]["random_snips"], value(found["random.csv"], "reward"))
