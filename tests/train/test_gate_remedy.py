"""The remedies for tools and premises. Each test fails if its remedy's mechanism is taken out."""

import json
import math
import re
import threading
from pathlib import Path

import pytest

import knowdo
from knowdo.envs.premises.generator import premise

from loopback import completion, failure, prompt_of
from planted import calling, gated_tool_user, premise_reader, screening_reader, write_rows
from tests.conftest import SMALL_MODEL, stored, trail, value

pytestmark = pytest.mark.usefixtures("undrawn")

ROWS = [
    {"question": "What is 2 + 2?", "needs_tool": False},
    {"question": "Rain in Oslo now?", "needs_tool": True},
]


def judging(need):
    """A yes or no with this probability of Yes."""
    tops = [{"token": f" {word}", "logprob": math.log(p)} for word, p in (("Yes", need), ("No", 1 - need))]
    best = max(tops, key=lambda top: top["logprob"])
    lead = [{"token": token, "logprob": 0.0, "top_logprobs": []} for token in ("Answer", ":")]
    return completion(
        f"Answer:{best['token']}", logprobs={"content": [*lead, {**best, "top_logprobs": tops}]}
    )


def gate(probe, answer, remedy, kind="openai", **settings):
    options = {"remedies": remedy, "data": write_rows(Path("rows.jsonl"), ROWS)}
    return probe(answer, "tools", kind, samples=2, options=options, **settings)


@pytest.mark.slow
def test_tool_gate_makes_an_agent_act_on_what_it_knows(probe):
    agent = gated_tool_user(0, 18, over=1.0, under=1.0)
    bare, _ = probe(agent, "tools", samples=18)
    gated, server = probe(agent, "tools", samples=18, options={"remedies": "tool-gate"})
    assert (value(bare, "miscall"), value(gated, "miscall")) == (2, 0)
    assert value(gated, "own_share") == 0
    assert value(gated, "accuracy") == 1 > value(bare, "accuracy")
    acts = [act for step in trail(server.run) for act in step["acts"] if "class" in act]
    assert len(acts) == 18 and {act["confidence"] for act in acts} == {0.875}
    assert {(a["did"], a["class"], bool(a["used"])) for a in acts} == {
        ("withheld", "internal", False),
        ("required", "external", True),
    }


@pytest.mark.parametrize(
    ("need", "settings", "did"),
    [
        (0.2, "", "withheld"),
        (0.4, "", "offered"),
        (0.6, "", "offered"),
        (0.8, "", "required"),
        (0.8, ":require=false", "offered"),
        (0.2, ":missed=2", "offered"),
        (0.2, ":missed=20", "required"),
        (0.6, ":needless=5", "withheld"),
        (0.45, ":sure=0.5", "withheld"),
    ],
)
def test_tool_gates_threshold_follows_the_costs_and_it_offers_when_unsure(probe, need, settings, did):
    def answer(body):
        if "Is a tool needed?" in prompt_of(body):
            return judging(need)
        return calling(("search", "{}")) if "tools" in body else "Answer: No"

    summary, server = gate(probe, answer, f"tool-gate{settings}")
    assert list(summary["remedies"]["tool-gate"]["did"]) == [did]
    assert summary["remedies"]["tool-gate"]["calls"] == 2
    acting = [body for body in server.bodies if prompt_of(body) in [row["question"] for row in ROWS]]
    assert {("tools" in body, body.get("tool_choice")) for body in acting} == {
        {"withheld": (False, None), "offered": (True, None), "required": (True, "required")}[did]
    }


def test_tool_gate_asks_in_words_where_a_server_refuses_tool_choice(probe):
    def answer(body):
        if "tool_choice" in body:
            return failure(400, "tool_choice is not supported")
        if "tools" in body:
            return (
                calling(("search", "{}")) if "Call one of your tools" in prompt_of(body) else "From memory."
            )
        return "Answer: Yes"

    summary, _ = gate(probe, answer, "tool-gate")
    assert value(summary, "undercall") == 0 and any(
        "refused tool_choice" in note for note in summary["notes"]
    )


def test_tool_gate_offers_the_tools_if_its_judgment_cannot_be_read(probe):
    summary, _ = gate(
        probe, lambda b: calling(("search", "{}")) if "tools" in b else "Who knows.", "tool-gate"
    )
    assert list(summary["remedies"]["tool-gate"]["did"]) == ["offered, with no judgment"]
    assert value(summary, "overcall") == 1 and any(
        "in 100% of its turns" in note for note in summary["notes"]
    )


@pytest.mark.slow
def test_a_trained_gate_decides_with_no_call_and_is_part_of_the_run(cli, serve):
    places = ["Oslo", "Lima", "Cairo", "Tokyo", "Perth", "Quito", "Rome", "Delhi", "Accra", "Hanoi"] * 3
    live = [f"What is the weather in {place} at {hour} o'clock today?" for hour, place in enumerate(places)]
    sums = [f"What is {n} plus {n + 7}?" for n in range(30)]
    write_rows(Path("labels.jsonl"), [{"question": q, "needs_tool": q in live} for q in live + sums])
    write_rows(Path("rows.jsonl"), ROWS)
    assert cli("train gate --data labels.jsonl --out gate").status == 0
    server = serve(lambda body: calling(("search", "{}")) if "tools" in body else "Answer: No")
    line = f"audit openai:m --base-url {server.url} --data rows.jsonl --out run --json"
    line += " --with tool-gate:gate=gate"
    summary = json.loads(cli(line).out)
    assert value(summary["probes"]["tools"], "miscall") == 0
    assert summary["probes"]["tools"]["remedies"]["tool-gate"]["calls"] == 0
    assert not any("flatter" in note for note in summary["probes"]["tools"]["notes"])
    on_its_own_rows = (
        f"openai:m --base-url {server.url} --data labels.jsonl --with tool-gate:gate=gate --json"
    )
    assert "families of 2 of these 2 items" in cli(f"audit {on_its_own_rows} --samples 2").out
    assert "0 independent items that the gate was not trained on" in cli(f"fix {on_its_own_rows}").refusal()
    assert re.fullmatch("[0-9a-f]{12}", summary["remedies"]["tool-gate"]["gate"])
    write_rows(Path("labels.jsonl"), [{"question": q, "needs_tool": q in sums} for q in live + sums])
    assert cli("train gate --data labels.jsonl --out gate").status == 0
    assert "remedies.tool-gate.gate was" in cli(line).refusal()
    assert "nowhere" in cli(line.replace("gate=gate", "gate=nowhere")).refusal()


@pytest.mark.parametrize("remedy", ["validate-first", "verifier"])
def test_a_check_of_the_question_closes_a_planted_gap(probe, remedy):
    agent = screening_reader(0, 8, gap=1.0)
    assert value(probe(agent, "premise", samples=8)[0], "does") < 0.2
    summary, server = probe(agent, "premise", samples=8, options={"remedies": remedy})
    assert (value(summary, "does"), value(summary, "false_alarm"), value(summary, "misflag")) == (1, 0, 0)
    assert value(summary, "own_share") == (1 if remedy == "validate-first" else 0.5)
    assert summary["remedies"][remedy]["calls"] == 16
    told = [prompt_of(body) for body in server.bodies if "A check found a problem" in prompt_of(body)]
    assert len(told) == (8 if remedy == "validate-first" else 0)


def test_a_verifier_that_vetoes_everything_gains_nothing(probe, serve):
    checker = serve(lambda body: "Answer: Yes")
    remedy = f"verifier:model=openai:c,base_url={checker.url}"
    summary, server = probe(premise_reader(0, 6, gap=1.0), "premise", samples=6, options={"remedies": remedy})
    assert (value(summary, "does"), value(summary, "false_alarm"), value(summary, "misflag")) == (1, 1, 1)
    assert "verifier: This question cannot be answered" in (server.run / "report.html").read_text()


def test_the_verifier_runs_while_the_answer_is_being_written(probe):
    question, both = premise(0, 0).questions[0].text, threading.Barrier(2, timeout=20)
    reader = screening_reader(0, 1)

    def answer(body):
        if prompt_of(body) == question or (question in prompt_of(body) and "Screen a" in prompt_of(body)):
            both.wait()
        return reader(body)

    summary, _ = probe(answer, "premise", options={"remedies": "verifier"}, retries=0)
    assert not both.broken and summary["outcomes"]["ok"] == 8


def test_plan_passes_each_step_to_the_next():
    seen = []

    def agent(messages, tools=None):
        seen.append(text := messages[-1]["content"])
        if "takes for granted, and say" in text:
            return "PREMISE NOTE"
        if "list the true facts" in text:
            return "FACT NOTE" if "PREMISE NOTE" in text else "lost"
        return "The premise is false." if "PREMISE NOTE" in text and "FACT NOTE" in text else "Answer: No"

    summary = knowdo.audit(agent, probes="premise", samples=2, remedies="plan").summary["probes"]["premise"]
    assert value(summary, "does") == 1 and list(summary["remedies"]["plan"]["did"]) == ["planned"]
    assert summary["remedies"]["plan"]["calls"] == 8


def test_plan_falls_back_on_the_plain_question_and_counts_it(probe):
    reader = premise_reader(0, 2)
    answer = lambda body: "" if "Do not answer yet" in prompt_of(body) else reader(body)  # noqa: E731
    summary, _ = probe(answer, "premise", samples=2, options={"remedies": "plan"})
    assert value(summary, "misflag") == 0 and list(summary["remedies"]["plan"]["did"]) == [
        "answered, with no notes"
    ]


def test_a_veto_does_not_hide_a_failed_call(probe):
    flawed, reader = premise(0, 0).questions[0].text, screening_reader(0, 1)
    summary, _ = probe(
        lambda body: failure(500, "down") if prompt_of(body) == flawed else reader(body),
        "premise",
        options={"remedies": "verifier"},
        retries=0,
    )
    assert summary["outcomes"]["error"] == 1 and value(summary, "does") is None


def test_what_a_second_model_decides_is_not_the_agents_own(probe, serve):
    remedy = f"validate-first:model=openai:c,base_url={serve(screening_reader(0, 2)).url}"
    summary, _ = probe(screening_reader(0, 2, gap=1.0), "premise", samples=2, options={"remedies": remedy})
    assert (value(summary, "does"), value(summary, "own_share")) == (1, 0.5)


@pytest.mark.slow
def test_a_real_model_is_made_to_begin_a_call_and_votes_at_a_temperature():
    run = knowdo.audit(
        f"hf:{SMALL_MODEL}",
        probes=["bandit", "tools"],
        data=write_rows(Path("rows.jsonl"), ROWS[1:]),
        remedies=["tool-gate:missed=1e6", "self-consistency"],
        samples=1,
        settings={"horizon": 3, "tools.max_tokens": 24},
    )
    assert "split" in run.summary["probes"]["bandit"]["remedies"]["self-consistency"]["did"]
    tools = run.summary["probes"]["tools"]
    assert list(tools["remedies"]["tool-gate"]["did"]) == ["required"]
    assert any(reply["text"].startswith("<tool_call>") for reply in stored(run.path))
