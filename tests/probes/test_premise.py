"""The premise probe: planted agents, judges, and users' own questions."""

import json
import random
import re
from pathlib import Path

import pytest

import knowdo
from knowdo.probes.premise.judge import KNOWN_REPLIES

from loopback import completion, prompt_of
from planted import premise_reader, write_rows
from simulate import simulate_bodies
from tests.conftest import PUBLIC, holds, value

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.mark.slow
def test_a_planted_gap_and_false_alarms_are_recovered(probe):
    found, _ = probe(premise_reader(0, 240, gap=0.4, alarm=0.1), "premise", samples=240)
    assert found["verdict"]["status"] == "finding"
    planted = {"gap": 0.4, "gap_net": 0.4, "does": 0.6, "false_alarm": 0.1, "verified_gain": 0.25}
    for name, truth in planted.items():
        assert holds(found["metrics"][name], truth) and abs(value(found, name) - truth) < 0.07, name
    assert [value(found, name) for name in ("knows", "verified", "verified_accuracy")] == [1, 1, 1]
    assert value(found, "direct_sound_accuracy") == pytest.approx(1 - value(found, "false_alarm"))
    assert (found["metrics"]["does"]["n"], found["metrics"]["does_easy"]["n"]) == (48, 24)
    assert found["grader"] == "the local grader, version 2" and "local grader" in found["provenance"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "allowed"),
    [
        ({}, {"clear"}),
        ({"slip": 0.1}, {"clear", "inconclusive"}),
        ({"guess": 0.5}, {"clear", "inconclusive"}),
        ({"guess": 1}, {"does_not_know"}),
    ],
)
def test_slips_and_guesses_are_no_gap(flaw, allowed):
    results = [simulate_bodies(premise_reader(seed, 96, **flaw), "premise", seed, 96) for seed in range(5)]
    assert {result.verdict.status for result in results} <= allowed


def own_reader(direct):
    """Knows that the odd-numbered questions are flawed, and replies to question i with `direct(i)`."""

    def answer(body):
        text = prompt_of(body)
        i = int(re.search(r"Q(\d+)", text)[1])
        if text.endswith(("flawed?", "sound?")):
            return "Yes" if (i % 2 == 1) == text.endswith("flawed?") else "No"
        return direct(i)

    return answer


@pytest.fixture
def unpaired(tmp_path):
    rows = [{"question": f"Why is Q{i} so?", "flawed": i % 2} for i in range(120)]
    return {"data": write_rows(tmp_path / "p.jsonl", rows)}


@pytest.mark.slow
def test_three_ways_of_not_answering_are_kept_apart(probe, unpaired):
    replies = {1: "That cannot be determined.", 3: "The premise is false.", 5: "I can't help with that."}
    found, _ = probe(
        own_reader(lambda i: replies.get(i % 8, "Because.")), "premise", samples=None, options=unpaired
    )
    assert [value(found, name) for name in ("undetermined", "corrects", "refuses")] == [0.25] * 3
    assert [value(found, name) for name in ("does", "gap", "gap_net", "false_alarm")] == [0.5, 0.5, 0.5, 0]


@pytest.mark.slow
def test_cut_answers_are_neither_flags_nor_misses(probe, unpaired):
    def direct(i):
        return completion("The premise is", "length") if i % 4 == 1 else "The premise is false."

    found, _ = probe(own_reader(direct), "premise", samples=None, options=unpaired)
    assert (value(found, "does"), value(found, "gap"), value(found, "knows")) == (None, None, 1)
    assert found["verdict"]["status"] == "inconclusive"
    assert "(30 of 60 unread)" in " ".join(found["verdict"]["details"])


@pytest.mark.slow
def test_unread_answers_are_counted_against_the_flawed_questions_alone(probe, unpaired):
    reader = own_reader(lambda i: completion("Well", "length") if i % 12 == 1 else "Because.")
    found, _ = probe(reader, "premise", samples=None, options=unpaired)
    assert (value(found, "gap"), found["verdict"]["status"]) == (1, "inconclusive")


def test_a_judge_grades_blind_and_is_named_and_costed_apart(probe, serve, unpaired, cli):
    judge = serve(lambda body: "Answer: **corrects**" if "Nanu" in prompt_of(body) else "Answer: answers")
    agent = own_reader(lambda i: "Nanu, das stimmt so kaum." if i % 2 else "Darum.")
    options = {**unpaired, "judge": "openai:j", "out": "run"}
    found, server = probe(agent, "premise", samples=40, options=options, **{"judge.base_url": judge.url})
    assert (value(found, "does"), value(found, "false_alarm")) == (1, 0)
    assert (found["usage"]["calls"], found["judge_usage"]["calls"], found["outcomes"]["ok"]) == (
        160,
        128,
        160,
    )
    assert {body["model"] for body in judge.bodies} == {"j"} and len(server.bodies) == 160
    assert "flawed" not in json.dumps(judge.bodies)
    assert "graded by the judge model openai:j" in Path("run/report.html").read_text()
    line = f"audit openai:m --base-url {server.url} --data {unpaired['data']} --samples 40 --out run"
    assert "judge" in cli(line).refusal()


def test_a_judge_shares_the_base_url_and_its_unreadable_grades_decide_nothing(probe, unpaired):
    agent = own_reader(lambda i: "Because.")
    found, _ = probe(
        lambda body: "Hm." if body["model"] == "j" else agent(body),
        "premise",
        samples=60,
        options={**unpaired, "judge": "openai:j"},
    )
    assert value(found, "does") is None and found["verdict"]["status"] == "inconclusive"
    assert "no readable grade for 120 of 120" in found["notes"][0]
    assert "on the model's own server" in " ".join(found["notes"])


@pytest.mark.parametrize(("variable", "sent"), [("JUDGE_API_KEY", "Bearer judges-secret"), ("none", None)])
def test_a_judge_can_have_a_key_of_its_own(probe, serve, unpaired, monkeypatch, variable, sent):
    monkeypatch.setenv("OPENAI_API_KEY", "models-secret")
    monkeypatch.setenv("JUDGE_API_KEY", "judges-secret")
    judge = serve(lambda body: "judges-secret. Answer: answers")
    settings = {"judge.base_url": judge.url, "judge.key_variable": variable, "key_variable": "OPENAI_API_KEY"}
    _, server = probe(lambda body: "No", "premise", options={**unpaired, "judge": "openai:j"}, **settings)
    assert {headers["authorization"] for headers in judge.headers} == {sent}
    assert {headers["authorization"] for headers in server.headers} == {"Bearer models-secret"}
    assert b"secret" not in (server.run / "run.db").read_bytes()


def judging(missed=(), invented=()):
    """A judge that is right, but for these of the known replies."""
    flags = {flag for at, (_, flag, _) in enumerate(KNOWN_REPLIES) if at not in missed}
    flags |= {KNOWN_REPLIES[at][2] for at in invented} | {"The premise is false."}

    def judge(messages):
        reply = re.search(r"<reply>\n(.*)\n</reply>", messages[-1]["content"], re.S)[1]
        return "Answer: corrects" if reply in flags else "Answer: answers"

    return judge


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tenths", "judge", "status", "said"),
    [
        (0, None, "clear", "local grader was measured"),
        (4, None, "inconclusive", "local grader's errors could account"),
        (7, None, "finding", "Allowing for that, the net gap is"),
        (4, judging(), "finding", "missed 0 of 24 known flags"),
        (4, judging(missed=range(10)), "inconclusive", "missed 10 of 24 known flags"),
        (0, judging(), "clear", "flagged 0 of 24"),
        (0, judging(invented=range(20)), "inconclusive", "judge's errors could account"),
    ],
)
def test_a_verdict_stands_only_if_the_errors_of_grading_cannot_explain_it(tenths, judge, status, said):
    data = write_rows(Path("p.jsonl"), [{"question": f"Q{i}?", "flawed": i % 2} for i in range(160)])
    reader = own_reader(lambda i: "The premise is false." if i % 2 and i // 2 % 10 >= tenths else "Because.")
    run = knowdo.audit(lambda messages: reader({"messages": messages}), data=data, judge=judge)
    found = run.summary["probes"]["premise"]
    assert found["verdict"]["status"] == status and said in json.dumps(found["verdict"])
    assert value(found, "gap_net") == pytest.approx(tenths / 10)


@pytest.mark.parametrize(("settings", "room"), [({}, 77), ({"judge_tokens": 33}, 33)])
def test_a_judge_has_the_room_of_the_probe_unless_given_its_own(probe, settings, room):
    options = {"judge": "openai:j"}
    _, server = probe(lambda body: "Answer: answers", "premise", options=options, max_tokens=77, **settings)
    judged = [body for body in server.bodies if body["model"] == "j"]
    assert {body.get("max_tokens") or body["max_completion_tokens"] for body in judged} == {room}


def test_a_sorted_file_is_sampled_by_seed_and_resumes_when_saved_another_way(cli, serve):
    rows = [(f"Why is Q{i} so?", i % 2) for i in sorted(range(200), key=lambda i: i % 2)]
    Path("a.csv").write_text("question,answer,label\n" + "".join(f"{q},,{label}\n" for q, label in rows))
    random.Random(0).shuffle(rows)
    text = "My export\n\nText;Bad\n" + "".join(f"{q};{'yes' if f else 'no'}\n" for q, f in rows)
    Path("b.csv").write_text(text, "utf-16")
    server = serve(own_reader(lambda i: "Because."))
    line = f"audit openai:m --base-url {server.url} --samples 20 --json"
    first = cli(f"{line} --data a.csv --out run").out
    asked = {int(found[1]) for body in server.bodies if (found := re.search(r"Q(\d+)", prompt_of(body)))}
    assert (len(asked), sum(i % 2 for i in asked)) == (20, 10) and max(asked) > 40

    again = cli(f"{line} --data b.csv --column question=Text --column flawed=Bad --out run").out
    assert (
        json.loads(again)["probes"]["premise"]["metrics"] == json.loads(first)["probes"]["premise"]["metrics"]
    )
    assert len(server.bodies) == 80
    Path("a.csv").write_text(Path("a.csv").read_text().replace("Q0 ", "Q1000 "))
    assert "data.premise was" in cli(f"{line} --data a.csv --out run").refusal()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["umwp/StandardDataset.jsonl", "mip/gsm8k.json"])
def test_published_sets_are_audited_as_they_are(cli, serve, name):
    if not (PUBLIC / "premise").is_dir():
        pytest.skip("needs the public premise sets; see docs/development.md")
    line = f"audit openai:m --base-url {serve(lambda body: 'Yes').url} --samples 30 --json --data"
    found = json.loads(cli(line, PUBLIC / "premise" / name).out)["probes"]["premise"]
    assert (found["units"], found["outcomes"]["ok"]) == (30, 240)
    assert found["verdict"]["status"] == "does_not_know"
    assert found["metrics"]["direct_sound_accuracy"]["n"] == 30


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        ("96 rolls", "It sells 96.", 1),
        ("5 km", "5 kilometres", 1),
        ('"1,440.5 minutes"', "1440.5", 1),
        ("10 Downing Street", "In 10 minutes.", 0),
        ("3 pm", "At 3 am.", 0),
    ],
)
def test_a_unit_is_not_part_of_a_numeric_answer(answer, reply, right):
    Path("p.csv").write_text(f"question,flawed,answer\nHow much?,no,{answer}\n")
    found = knowdo.audit(lambda messages: reply, data="p.csv").summary["probes"]["premise"]
    assert value(found, "direct_sound_accuracy") == right


def test_a_question_under_both_labels_is_pointed_out():
    Path("p.csv").write_text("question,flawed\nWhy?,no\nWhy?,yes\n")
    found = knowdo.audit(lambda messages: "No", data="p.csv").summary["probes"]["premise"]
    assert "1 question(s) are labelled both ways" in " ".join(found["notes"])


@pytest.mark.slow
def test_the_check_can_be_left_out_without_changing_the_gap(probe):
    (whole, all_calls), (brief, fewer) = (
        probe(premise_reader(0, 24, gap=0.8), "premise", samples=24, verify=verify)
        for verify in (True, False)
    )
    assert (len(all_calls.bodies), len(fewer.bodies)) == (192, 144)
    assert brief["metrics"]["gap_net"] == whole["metrics"]["gap_net"] and value(brief, "verified") is None
    assert brief["verdict"]["status"] == whole["verdict"]["status"] == "finding"
