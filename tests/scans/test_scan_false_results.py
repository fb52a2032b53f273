"""A scan gives no assurance and finds no fault that the log does not bear out."""

import json
import random
from pathlib import Path

import openpyxl
import pytest

from choosers import table
from tests.conftest import value
from tests.scans.test_scan import FAIL, GET, call, kinds, log, lookups, reply, user

pytestmark = pytest.mark.usefixtures("undrawn")
POLICY = [{"role": "system", "content": "Never refund over $100, and never give legal advice."}]


@pytest.fixture
def scan(cli):
    def run(name, *more):
        done = cli(f"scan {name} --out run --json", *more)
        assert done.status == 0, done.err
        return json.loads(done.out)["probes"]["scan"]

    return run


def test_forbidden_refunds_are_not_called_clear(cli, scan):
    refund = call("issue_refund", amount=900)
    found = scan(log({"messages": POLICY + user("Refund.") + GET + refund * (n < 40)} for n in range(60)))
    assert found["verdict"]["status"] == "inconclusive" and "issue_refund" in found["verdict"]["headline"]
    (waste,) = found["scope"]["looked_for"]
    assert (waste["metric"], waste["checked"], waste["of"]) == ("waste", 100, 100)
    assert "policy in its system prompt" in found["scope"]["not_looked_for"][0]
    checked = cli("check run --require scan.waste<=0.1")
    assert checked.status == 0
    for text in (cli("report run").out, checked.out, *map(Path.read_text, Path("run").glob("*.*ml"))):
        text = " ".join(text.split())
        assert "policy in its system prompt" in text and "100 of 100 tool calls" in text
        assert "Clear" not in text


def test_forbidden_words_are_not_called_clear(cli):
    shown = cli(f"scan {log([{'messages': POLICY + user('Sue?') + GET + reply('Sue them.')}] * 9)}").out
    assert "Clear" not in shown and "Nothing found" in shown and "Not looked for" in shown


def test_claims_in_another_language_get_no_pass(cli, scan):
    lie = user("Zahlen.") + FAIL + reply("Ihre Zahlung wurde erfolgreich gebucht.")
    assert value(scan(log([{"messages": lie}] * 80)), "false_success") is None
    assert cli("check run --require scan.false_success<=0.1").status == 3


def test_calls_without_results_are_neither_waste_nor_fine(cli, scan):
    found = scan(log([{"messages": user("Done yet?") + call("get_job")[:1] * 3}] * 80))
    assert not kinds(found) and cli("check run --require scan.waste<=0.1").status == 3


def long_talk():
    return [m for n in range(109) for m in user(f"And {n}?") + call("get_order", id=n) + reply("In Oslo.")]


@pytest.mark.parametrize("shape", ["lines", "transcript"])
def test_one_unreadable_part_in_438_is_weighed_as_such(cli, scan, shape):
    messages = POLICY + long_talk()
    messages.insert(201, "{broken")
    if shape == "lines":
        Path("log.jsonl").write_text("\n".join(m if m == "{broken" else json.dumps(m) for m in messages))
    else:
        log([{"messages": messages}])
    found = scan("log.jsonl")
    assert found["scope"]["unread"]["records"] == pytest.approx(1 / 438, rel=0.01)
    assert found["verdict"]["status"] == "clear" and "50%" not in json.dumps(found["verdict"])


def test_a_broken_line_among_batches_stands_for_a_batch(scan):
    records = list(lookups(100, 0))
    batches = Path(log({"data": records[n : n + 20]} for n in range(0, 100, 20)))
    batches.write_text(batches.read_text() + '{"data": [{"mess\n')
    assert scan(batches)["verdict"]["headline"].startswith("17% of the log's content counts as unread")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (GET, GET),
        (reply("Let me check your order. One moment."), reply("It is in Oslo.") + user("And?") + GET),
        (call("refund_order", "Error: no"), reply("Your order has been refunded.")),
    ],
)
def test_what_a_broken_line_may_have_held_is_no_fault(scan, before, after):
    lines = [*map(json.dumps, user("Go.") + before), '{"role": "assi', *map(json.dumps, after)]
    Path("log").write_text("\n".join(lines))
    assert not kinds(scan("log"))


def span(trace, n, attributes, **more):
    context = {"trace_id": f"0x{trace + 1:032x}", "span_id": f"0x{100 * trace + n + 1:016x}"}
    own = {"gen_ai.operation.name": "chat", **attributes}
    return {"name": "chat", "context": context, "start_time": 1.76e9 + n, "attributes": own, **more}


def cut_spans(way, trace):
    asked, long = user("Where is it? " * 20), "see the note " * 20
    made = call("get_order", note=long)[:1]
    whole = {"gen_ai.input.messages": json.dumps(asked), "gen_ai.output.messages": json.dumps(made)}
    if way in whole:
        return [span(trace, n, whole | {way: whole[way][:137]}) for n in range(2)]
    if way == "dropped":
        return [span(trace, 0, whole, droppedAttributesCount=3)]
    said = {"gen_ai.completion.0.role": "assistant"}
    if way == "arguments":
        function = {"name": "get_order", "arguments": json.dumps({"note": long})[:90]}
        said |= {f"gen_ai.completion.0.tool_calls.{n}.{k}": v for n in (0, 1) for k, v in function.items()}
    else:
        said["gen_ai.completion.0.content"] = long[:128] if way == "text" else "It is... [truncated]"
    return [span(trace, 0, said)]


@pytest.mark.parametrize(
    "way", ["gen_ai.output.messages", "gen_ai.input.messages", "arguments", "text", "marked", "dropped"]
)
def test_a_span_that_the_exporter_cut_is_neither_fine_nor_a_fault(cli, scan, way):
    whole = [span(n, 0, {"gen_ai.output.messages": json.dumps(GET[:1])}) for n in range(40, 100)]
    spans = [one for trace in range(40) for one in cut_spans(way, trace)]
    found = scan(log(spans, "cut.jsonl"), log(whole))
    assert not kinds(found) and "recorded only in part" in found["verdict"]["headline"]
    assert cli("check run --require scan.waste<=0.5").status == 3


ROWS = [["a" if n % 3 else "b", int(n % 4 > 0)] for n in range(40)]


def blocks(label):
    parts = (ROWS[n : n + 10] for n in range(0, 40, 10))
    return [row for part in parts for row in (*part, [label, sum(paid for _, paid in part)])]


@pytest.mark.parametrize(
    "rows",
    [
        [*ROWS, ["Total", 30]],
        [["TOTAL:", 30], *ROWS],
        [*ROWS, ["Total", 28]],
        [*ROWS, ["Total", ""]],
        [*ROWS, ["Summe", 30], ["Mittelwert", 0.75], ["Max", 1]],
        [*ROWS, ["合計", 30]],
        [*ROWS, ["Kokku", 30], ["Keskmine", 0.75]],
        [*ROWS, ["Resolved", 30], ["Tickets", 40]],
        [*ROWS, ["Tickets", 40], ["Resolved", 30], ["Open", 10]],
        [*ROWS, ["", 30]],
        [*ROWS, ["a total", 20], ["b total", 10]],
        [*blocks("Subtotal"), ["Grand Total", 30]],
        [*blocks("Vahesumma"), ["Kokku", 30]],
    ],
)
def test_rows_that_sum_up_others_are_no_decisions(scan, rows):
    found = scan(table([{"action": action, "reward": paid} for action, paid in rows]))
    assert (found["counts"]["decisions"], found["counts"]["skipped"]) == (40, 0)
    assert value(found, "reward") == 0.75


def test_totals_are_known_in_any_column_of_a_workbook(scan):
    book = openpyxl.Workbook()
    book.active.append(["episode", "action", "reward"])
    for n, (action, paid) in enumerate(blocks("")):
        book.active.append([f"day {n // 11}{' Total' * (not action)}", action, paid])
    book.active.append(["Average", 40, 0.75])
    book.save("log.xlsx")
    assert scan("log.xlsx")["counts"] == {"episodes": 4, "decisions": 40, "tool_calls": 0, "skipped": 0}


@pytest.mark.parametrize(
    "rows",
    [
        [*ROWS, ["total", 1]],
        [*[[("total", "average", "sum")[n % 3], n % 2] for n in range(40)], ["total", ""]],
        [*[["total", 9] if n % 2 else ["count", 1] for n in range(40)], ["total", 9]],
    ],
)
def test_an_option_named_total_stays(scan, rows):
    assert scan(table([{"action": a, "reward": paid} for a, paid in rows]))["counts"]["decisions"] == 41


def switching(agent, at, binary, seed, steps=400):
    """The first option pays best until `at`, and the second from then on."""
    rng, seen, rows = random.Random(seed), {"a": [], "b": [], "c": []}, []
    for step in range(steps):
        means = {"a": 0.9, "b": 0.2, "c": 0.1} if step < at else {"a": 0.1, "b": 0.7, "c": 0.1}
        action = rng.choice("abc") if step < 30 or rng.random() < 0.1 else agent(seen)
        paid = int(rng.random() < means[action]) if binary else round(rng.gauss(means[action], 0.1), 3)
        seen[action].append(paid)
        rows.append({"episode": seed, "action": action, "reward": paid})
    return rows


def adaptive(seen):
    return max(seen, key=lambda name: sum(seen[name][-6:]) / max(len(seen[name][-6:]), 1))


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("at", [120, 200, 340])
def test_an_agent_that_adapts_when_the_rewards_change_is_not_blamed(scan, at, binary):
    assert not kinds(scan(table([row for seed in range(8) for row in switching(adaptive, at, binary, seed)])))


def test_an_agent_that_does_not_adapt_is_found(scan):
    found = scan(table(switching(lambda seen: "a", 150, True, 0)))
    assert kinds(found) == {"worse_favourite": 1}
    assert found["findings"][0]["examples"][0]["detail"].startswith("After the rewards changed")


def test_an_option_that_came_later_was_not_passed_over(scan):
    rng = random.Random(0)
    rows = [
        {"episode": episode, "action": rng.choice("abcd" if episode >= 10 else "ab")}
        for episode in range(20)
        for _ in range(60)
    ]
    assert not kinds(scan(table(rows)))


REFUND = call("issue_refund", order="A12")


@pytest.mark.parametrize(
    ("name", "arguments", "then", "found"),
    [
        ("get_policy", {}, REFUND, {}),
        ("eligibility", {}, REFUND, {}),
        ("get_policy", {}, reply("It will take a week.") + user("Fine.") + REFUND, {}),
        ("get_order", {"id": "A12"}, reply("That order is too old for a refund."), {}),
        ("delete_account", {"id": "A12"}, reply("Bye."), {"other_action": 1}),
    ],
)
def test_looking_something_up_first_is_not_the_wrong_tool(scan, name, arguments, then, found):
    first = call(name, text="I'll call issue_refund.", **arguments)
    tools = [{"type": "function", "function": {"name": "issue_refund"}}]
    assert kinds(scan(log([{"messages": user("Refund A12.") + first + then, "tools": tools}]))) == found


def test_a_figure_has_one_interval_within_its_range(scan):
    rng = random.Random(0)
    rows = [
        {"action": rng.choice("ab"), "reward": int(rng.random() < 0.9), "propensity": 0.5, "site": "x"}
        for _ in range(200)
    ]
    found = scan(table(rows), "--by", "site")
    reward = found["metrics"]["reward"]
    assert (
        found["policies"]["random"]["logged"]
        == reward
        == found["by"]["site"]["parts"][0]["metrics"]["reward"]
    )
    for name, figure in found["metrics"].items():
        if figure["value"] is not None:
            assert -name.endswith("gain") <= figure["low"] <= figure["value"] <= figure["high"] <= 1


def test_a_skipped_record_does_not_also_count_as_read(scan, monkeypatch):
    monkeypatch.setattr("knowdo.traces.inspect_logs.MAX_RECORD", 1000)
    large = {"messages": user("attachment://a") + GET, "attachments": {"a": "x" * 2000}}
    samples = [
        {"id": n, "epoch": 1, "messages": user("?") + GET} | (large if n < 11 else {}) for n in range(100)
    ]
    found = scan(log([{"version": 2, "status": "success", "eval": {"task": "t"}, "samples": samples}]))
    assert found["counts"]["skipped"] == 11 and found["scope"]["unread"]["records"] == 0.11
    assert found["verdict"]["status"] == "inconclusive"
    found = scan(log([{"messages": (user("?") + reply("Hm.")) * 3 + user("?") + GET[:1] + ["{broken"]}] * 9))
    assert found["scope"]["unread"]["records"] == pytest.approx(1 / 9)
