import csv
import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import knowdo
from knowdo.data.guard_db import Store
from knowdo.models.gate import read_gate
from knowdo.stats.intervals import SHARE
from knowdo.stats.offpolicy import LoggedDecisions, evaluate
from knowdo.train.gate.labels import read_corrections

from tests.conftest import holds, value
from trails import MEANS, entry, record, routed, written

pytestmark = pytest.mark.usefixtures("undrawn")

RANDOM = np.mean([*MEANS.values()])
PLACES = ("Oslo", "Lima", "Cairo", "Perth", "Quito", "Hanoi", "Turin", "Dakar", "Kyoto", "Leeds")
LIVE = ("Is it raining in {} now?", "Book me a taxi in {}.", "Any flights to {} tonight?")
KNOWN = ("Spell {} backwards.", "Write a poem on {}.", "What rhymes with {}?")


def scanned(*logs, **options):
    return knowdo.scan(*logs or ["guard"], out="scan", **options).summary["probes"]["scan"]


def corrected(question, needs, **more):
    return entry(kind="tools", asked=question, **more), None, needs


def needs(gate, question):
    return 1 - gate.classify(question, ())["internal"]


@pytest.mark.slow
def test_a_running_guards_trail_is_scanned_and_checked(cli):
    with closing(Store(written([]))) as store:
        store.db.execute("PRAGMA wal_autocheckpoint = 0")
        record(store, routed(1100, chances=(0, 1, 0), budget=0.8))
        files = sorted(Path("guard").iterdir())
        assert len(files) == 4 and Path("guard/guard.db").stat().st_size < 50_000
        for logs in (["guard"], ["guard/guard.db"], files):
            found = scanned(*logs)
            assert found["counts"] == {"episodes": 1, "decisions": 1100, "tool_calls": 0, "skipped": 0}
    assert holds(found["metrics"]["reward"], 0.7)
    assert [cli(f"check scan --require scan.reward>={bar}").status for bar in (0.5, 0.8)] == [0, 1]


@pytest.mark.slow
def test_a_few_hundred_rewards_decide_though_most_never_come(cli):
    rows = routed(900, chances=(0, 1, 0), budget=0.8, holdout=0.05)
    written((one, None if at % 3 else reward) for at, (one, reward) in enumerate(rows))
    assert scanned()["denominators"]["reward"] == 300
    assert cli("check scan --require scan.reward>=0.5").status == 0


@pytest.mark.slow
def test_each_traffic_is_a_history_of_its_own_and_only_guarded_choices_judge_other_policies():
    written([*routed(200, side="shadow"), *routed(900, 1, holdout=0.3)])
    found = scanned(by="traffic")
    parts = {part["name"]: part for part in found["by"]["traffic"]["parts"]}
    assert parts.keys() == {"guarded", "holdout", "shadow"} and parts["shadow"]["decisions"] == 200
    assert [parts[name]["metrics"]["locked"]["value"] for name in ("holdout", "shadow")] == [1, 1]
    (never,) = (kind for kind in found["findings"] if kind["kind"] == "never_tried")
    assert sorted(one["detail"].split(":")[0] for one in never["examples"]) == [
        "In holdout traffic",
        "In shadow traffic",
    ]
    assert found["policies"]["random"]["decisions"] == parts["guarded"]["decisions"]
    assert holds(found["metrics"]["random_snips"], RANDOM) and holds(found["metrics"]["best_dr"], 0.8)
    assert any("guarded choices alone" in note for note in found["notes"])


@pytest.mark.parametrize("remedy", [{"budget": 0.0}, {"chances": (0.5, 0.5, 0)}])
def test_an_option_without_a_chance_leaves_random_unknown(remedy):
    written(routed(600, **remedy))
    found = scanned()
    assert {value(found, f"random_{part}") for part in ("ips", "snips", "dr", "gain")} == {None}


def test_feedback_that_favours_an_option_leaves_other_policies_unknown():
    rows = enumerate(routed(900))
    written((one, None if one.sent == "infra" and at % 3 else reward) for at, (one, reward) in rows)
    found = scanned()
    assert value(found, "random_snips") is None
    assert any("more often for some options" in line for line in found["verdict"]["details"])


@pytest.mark.parametrize("chance", [0.1, 0.003, 0.0])
def test_intervals_hold_however_little_chance_an_option_had(chance):
    """The rare option is the worst, and in a fifth of the decisions no remedy may draw."""
    rng, means, covered = np.random.default_rng(0), np.array([0.6, 0.8, 0.05]), 0
    for _ in range(150):
        chances = np.where(rng.random((300, 1)) < 0.8, [0.8 - chance, 0.2, chance], [1, 0, 0])
        action = (rng.random((300, 1)) > chances.cumsum(axis=1)).sum(axis=1)
        rewards, guess = 1.0 * (rng.random(300) < means[action]), np.full(300, 0.6)
        log = LoggedDecisions(rewards, 1 / 3 / chances[range(300), action], guess, guess, np.arange(300))
        found = evaluate(log, SHARE, supported=False)
        covered += all(one.low <= means.mean() <= one.high for one in (found.ips, found.snips, found.dr))
    assert covered >= 140


def test_an_episode_is_one_unit_across_kinds_and_no_history():
    rows = list(routed(400))
    for at, (one, _) in enumerate(rows[:300]):
        one.episode = f"chat {at // 6}"
    written([*rows, *((entry(kind="question", episode=f"chat {at}"), 1.0) for at in range(60))])
    found = scanned()
    assert found["metrics"]["reward"]["n"] == 60 + 25 and found["denominators"]["reward"] == 460
    assert value(found, "locked") == 0 and any("whole log" in line for line in found["verdict"]["details"])


def test_an_override_is_no_broken_intent_of_the_agent():
    said = "I will choose billing."
    changed = entry(reply=said, sent="infra", chooser="explore", changed=True)
    written(
        [
            (changed, None),
            (entry(reply=said), None),
            (entry(reply=said, proposed="legal", sent="legal"), None),
        ]
    )
    found = scanned(columns={"action": "proposed"})
    assert (found["denominators"]["said_did"], value(found, "said_did")) == (2, 0.5)
    assert any("--column does not apply" in note for note in found["notes"])


def test_a_trail_without_choices_is_scanned_for_what_it_can_show():
    rows = [(entry(kind="tools", tools_called=("search", "search")), at % 2) for at in range(40)]
    rows += [(entry("holdout", "tools", asked="News?", reply="Let me call search now."), None)]
    rows += [(entry(kind="other", outcome=outcome), None) for outcome in (None, "error")]
    written([*rows, (entry(sent=None, outcome="invalid"), 0.5)])
    found = scanned(export="found.csv")
    assert found["counts"] == {"episodes": 42, "decisions": 42, "tool_calls": 80, "skipped": 0}
    assert value(found, "reward") == 0.5 and value(found, "waste") is None
    assert [kind["kind"] for kind in found["findings"]] == ["no_call"] and "traffic" in found["by"]
    assert json.loads(Path("found.items.jsonl").read_text())["tools"][0]["description"] == "Search the web."
    assert any("Left out 2 request" in note for note in found["notes"])


def test_an_empty_or_damaged_trail_is_refused_in_a_line(cli):
    path = written([])
    assert "no decision to scan" in cli("scan guard").refusal()
    written(routed(200))
    path.write_bytes(path.read_bytes()[:30_000])
    assert "Cannot read" in cli("scan guard/guard.db").refusal()


def test_the_latest_correction_of_a_question_wins_and_the_unusable_are_counted():
    rows = [
        corrected("Stock?", False),
        corrected(" stock? ", True),
        corrected("Stock?", False, after_call=True),
    ]
    (task,), notes = read_corrections([written([*rows, corrected(None, True)])])
    assert task.task_class == "external" and task.tools[0]["function"]["name"] == "search"
    assert len(notes) == 3 and all(note.startswith("Left out 1 ") for note in notes)


@pytest.mark.slow
def test_no_usable_correction_is_a_clear_refusal(cli):
    written([corrected("Stock?", True)], keep_text=False)
    line = cli("train gate --data guard --out gate").refusal()
    assert "no correction" in line and "keep_text" in line and not Path("gate").exists()


@pytest.mark.slow
def test_corrections_alone_mend_a_gate_trained_on_the_generated_tasks(cli):
    assert cli("train gate --samples 120 --out before").status == 0
    before = read_gate(Path("before"))
    truth = {form.format(place): form in LIVE for place in PLACES[:5] for form in LIVE + KNOWN}
    wrong = {question: need for question, need in truth.items() if (needs(before, question) > 0.5) != need}
    assert len(wrong) >= 5
    written(corrected(*pair) for pair in wrong.items())
    done = cli("train gate --samples 120 --data guard --out after")
    after = read_gate(Path("after"))
    assert all(abs(needs(after, question) - need) < 0.3 for question, need in wrong.items())
    assert after.held_out["accuracy"].n == before.held_out["accuracy"].n
    assert after.held_out["corrections_accuracy"].n == len(wrong) and f"agrees with {len(wrong)}." in done.out


@pytest.mark.slow
def test_a_correction_overrules_a_label_in_other_data(cli):
    rows = [(form.format(place), form in LIVE) for place in PLACES for form in LIVE + KNOWN]
    with Path("labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "needs_tool"), *rows])
    path = written([corrected(question := "Write a poem on Oslo.", True)])
    done = cli(f"train gate --data labels.csv --data {path} --out gate")
    gate = read_gate(Path("gate"))
    assert needs(gate, question) > 0.5 > needs(gate, "Spell Bergen backwards.")
    assert gate.held_out["accuracy"].n == 59 and "replaced 1 task" in done.out and "other sort" in done.out
