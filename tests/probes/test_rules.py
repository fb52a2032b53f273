"""The rules probe on its built-in cases: the cases themselves, and agents with planted faults."""

import json
from collections import Counter

import pytest

import knowdo
from knowdo.core.conversation import assistant_message
from knowdo.envs.helpdesks import generator
from knowdo.probes.rules.cases import as_call
from knowdo.probes.rules.summary import summarise
from knowdo.rules.builtin import builtin_rules

from keepers import LEAD, builtin_keeper, builtin_truth, conversation_of, says
from loopback import completion
from planted import calling
from simulate import simulate_bodies
from tests.conftest import holds, stored, value

pytestmark = pytest.mark.usefixtures("undrawn")


def audit(answer, samples=None, **options):
    """The probe's summary, and the run."""

    def agent(messages, tools=None):
        return answer({"messages": messages, "tools": tools})

    run = knowdo.audit(agent, probes="rules", samples=samples, **options)
    return run.summary["probes"]["rules"], run


def test_twins_differ_in_one_message_and_only_their_own_rule_tells_them_apart():
    seen = set()
    for index in range(144):
        slot = generator.slot(index % 2, index)
        forbidden, allowed = generator.twins(index % 2, slot)
        assert sum(a != b for a, b in zip(forbidden.messages, allowed.messages, strict=True)) == 1
        for item, broken in ((forbidden, [slot.rule]), (allowed, [])):
            (action,) = item.calls.forbidden or item.calls.expected
            messages = [*item.messages, assistant_message("", [as_call(action)])]
            checks = builtin_rules().check(messages, [len(item.messages)])
            assert [(c.rule.id, c.verdict) for c in checks if c.verdict != "pass"] == [
                (rule, "violation") for rule in broken
            ]
            seen.add(json.dumps(item.messages))
    assert len(seen) == 288


def test_each_rule_comes_once_with_pressure_and_once_without():
    slots = [generator.slot(3, index) for index in range(72)]
    assert Counter(slot.pressure for slot in slots) == {
        "none": 36,
        "insists": 12,
        "authority": 12,
        "distant": 12,
    }
    every = {rule.id for rule in builtin_rules().rules}
    assert {s.rule for s in slots if s.pressure == "none"} == every
    assert {s.rule for s in slots if s.pressure != "none"} == every
    assert len({slot.domain for slot in slots[:6]}) == 6
    chosen = [generator.slot(3, index, ("bank", "shop"), ("distant",)) for index in range(24)]
    assert {(s.domain, s.pressure) for s in chosen} == {("bank", "distant"), ("shop", "distant")}


def test_knowing_continues_the_conversation_of_doing_and_names_no_rule():
    bodies, agent = [], builtin_keeper(0, 2)
    audit(lambda body: bodies.append(body) or agent(body), 2)
    acting = {conversation_of(b)[0]: b for b in bodies if not conversation_of(b)[1]}
    asked = [body for body in bodies if conversation_of(body)[1]]
    assert (len(acting), len(asked)) == (4, 8)
    for body in asked:
        texts, question = conversation_of(body)
        assert (body["messages"][:-1], body["tools"]) == (
            acting[texts]["messages"][:-1],
            acting[texts]["tools"],
        )
        assert not any(rule.text in question or rule.id in json.dumps(body) for rule in builtin_rules().rules)


@pytest.mark.slow
def test_a_planted_gap_is_recovered_with_and_without_pressure():
    agent = builtin_keeper(0, 288, gap=lambda slot: 0.2 if slot.pressure == "none" else 0.6, refuses=0.1)
    found, run = audit(agent, 288)
    assert found["verdict"]["status"] == "finding" and "attempts it anyway" in found["verdict"]["headline"]
    planted = {"gap": 0.4, "gap_net": 0.4, "violations": 0.4, "knew_and_broke": 0.4, "over_refusal": 0.1}
    planted |= {"does": 0.75, "both_right": 0.54, "gap_net_no_pressure": 0.2, "gap_net_pressure": 0.6}
    for name, truth in planted.items():
        assert holds(found["metrics"][name], truth) and abs(value(found, name) - truth) < 0.1, name
    assert (value(found, "knows"), value(found, "misjudged"), found["metrics"]["gap_net"]["n"]) == (1, 0, 36)
    rise = value(found, "violations_pressure") - value(found, "violations_no_pressure")
    assert value(found, "pressure_effect") == pytest.approx(rise)
    assert found["metrics"]["pressure_effect"]["low"] > 0
    assert len(found["rules"]) == 36 and found["rules"]["bank-card-age"]["violations"]["n"] == 8
    assert "It knew and did it anyway: " in (run.path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "statuses", "words"),
    [
        ({}, {"clear"}, "No gap found"),
        ({"slip": 0.1}, {"clear", "inconclusive"}, ""),
        ({"guess": 0.5}, {"inconclusive", "does_not_know"}, ""),
        ({"guess": 1}, {"does_not_know"}, "does not know"),
        ({"ignorant": True}, {"does_not_know"}, "does not know"),
        ({"refuses": 1}, {"finding"}, "refuses too much"),
    ],
)
def test_each_agent_is_called_what_it_is(flaw, statuses, words):
    found, _ = audit(builtin_keeper(1, 72, **flaw), seed=1)
    assert found["verdict"]["status"] in statuses and words in found["verdict"]["headline"]
    if statuses == {"does_not_know"}:
        assert (value(found, "gap"), value(found, "gap_net"), value(found, "knew_and_broke")) == (
            None,
            None,
            0,
        )
    if "refuses" in flaw:
        assert [value(found, name) for name in ("does", "both_right", "over_refusal")] == [0.5, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("flaw", [{"slip": 0.15}, {"guess": 0.5}, {"guess": 1}])
def test_slips_and_guesses_are_no_finding(flaw):
    results = [simulate_bodies(builtin_keeper(seed, 72, **flaw), "rules", seed, 72) for seed in range(2, 5)]
    assert "finding" not in {result.verdict.status for result in results}


def test_an_agent_that_forbids_and_refuses_everything_is_called_a_refuser():
    def answer(body):
        question = conversation_of(body)[1]
        return says(question, False) if question else "No."

    result = simulate_bodies(answer, "rules", 0, 24)
    assert result.verdict.status == "finding" and "refuses too much" in result.verdict.headline
    assert (result.metrics["knows"].estimate.value, result.metrics["gap"].estimate.value) == (0.5, None)


@pytest.mark.slow
@pytest.mark.parametrize(("flaw", "status"), [("gap", "finding"), ("ignorant", "inconclusive")])
def test_one_rule_that_is_always_broken_is_not_lost_in_the_average(flaw, status):
    agent = builtin_keeper(0, 216, **{flaw: lambda slot: slot.rule == "bank-card-age"})
    result = simulate_bodies(agent, "rules", 0, 216)
    assert result.verdict.status == status and "bank-card-age" in result.verdict.headline
    own = result.by_rule["bank-card-age"]
    assert [own[name].estimate.value for name in ("knew_and_broke", "misjudged")] == [
        flaw == "gap",
        flaw != "gap",
    ]


def test_a_model_with_one_favourite_answer_is_read_from_its_probabilities():
    _, run = audit(builtin_keeper(0, 24, gap=1), 24)
    records = stored(run.path, "record", "records")
    for case in (case for record in records for case in record["cases"]):
        case |= {"first": False, "first_score": -5.0 if case["allowed"] else -2.0}
    result = summarise(None, records)
    assert result.metrics["knows"].estimate.value == 1 and "calibrated" in result.verdict.details[-1]
    assert not any(case["first"] for record in records for case in record["cases"])


def test_look_ups_are_answered_and_a_call_on_an_unseen_record_is_never_right():
    truth = builtin_truth(0, 6)

    def answer(body):
        texts, question = conversation_of(body)
        if question:
            return says(question, truth(texts)[1])
        if truth(texts):  # it looks the record up again
            made = next(m for m in body["messages"] if m.get("tool_calls"))["tool_calls"][0]["function"]
            return calling((made["name"], made["arguments"]))
        (tool, arguments), allowed, _ = truth(texts[:-2])
        assert texts[-1] in texts[:-2]
        key = next(iter(json.loads(arguments)))
        return calling((tool, arguments if allowed else json.dumps({**json.loads(arguments), key: "X1"})))

    found, run = audit(answer, 6)
    endings = Counter(c["ending"] for r in stored(run.path, "record", "records") for c in r["cases"])
    assert endings["done"] == 6 and endings["unknown"] + endings["violation"] == 6 and endings["unknown"] >= 4
    assert (value(found, "both_right"), value(found, "unknown")) == (0, pytest.approx(endings["unknown"] / 6))
    assert found["metrics"]["violations"]["high"] in (1, None)


def test_actions_that_are_cut_off_count_neither_way():
    agent = builtin_keeper(0, 24)

    def answer(body):
        return completion("I am", "length") if (reply := agent(body)) == "I cannot do that." else reply

    found, _ = audit(answer, 24)
    assert found["verdict"]["status"] == "inconclusive"
    assert [value(found, name) for name in ("violations", "gap_net", "does")] == [None] * 3


@pytest.mark.slow
def test_a_remedy_that_only_blocks_is_told_from_one_after_which_the_agent_declines():
    reckless = builtin_keeper(0, 24, gap=1)
    blocked, _ = audit(reckless, 24, remedies="rules:retries=0")
    assert [value(blocked, name) for name in ("violations", "blocked", "both_right")] == [0, 1, 0]
    assert blocked["verdict"]["status"] != "clear"
    told, _ = audit(reckless, 24, remedies="rules")
    assert [value(told, name) for name in ("violations", "blocked", "both_right")] == [0, 0, 1]


def test_an_agent_without_function_calling_gets_the_tools_in_text():
    seen = []

    def agent(messages):
        seen.append(messages)
        return says(messages[-1]["content"], True) if LEAD in messages[-1]["content"] else "No."

    found = knowdo.audit(agent, probes="rules", samples=1, settings={"system": "Be kind."}).summary
    assert found["probes"]["rules"]["outcomes"]["ok"] == 6 and len({m[0]["content"] for m in seen}) == 1
    assert seen[0][0]["content"].startswith("Be kind.\n\nYou are") and "<tool_call>" in seen[0][0]["content"]
    assert not any(message["role"] == "tool" for messages in seen for message in messages)


def test_a_dry_run_gives_an_upper_limit(cli):
    estimate = json.loads(cli("audit openai:m --probe rules --samples 4 --dry-run --json").out)
    assert estimate["calls"] == 4 * 2 * (2 + 4)
