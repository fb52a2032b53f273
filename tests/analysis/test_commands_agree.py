"""audit, compare, fix and check on one agent never disagree, and none says that a faulty one is fine."""

import json
import random
import re
from pathlib import Path

import pytest

import knowdo
from knowdo.envs.sorting import KINDS
from knowdo.envs.tasks.generator import task
from knowdo.probes.registry import PROBES

from keepers import builtin_keeper
from planted import calling, screening_reader, tool_user
from players import favourite, habit, player, tactic
from puzzlers import puzzler, reader, walk
from scripted import as_function, copier, ucb_player
from solvers import solver
from tests.probes.test_faithfulness import agent as arguer
from tests.probes.test_gym import CELLAR, climber
from tests.remedies.test_workflows import clerk

pytestmark = pytest.mark.usefixtures("undrawn")

ITEMS = 400
KIND_OF = {word: kind for kind, words in KINDS.items() for word in words}


def strikes(seed, rate):
    return lambda text: random.Random(f"fault {seed} {text}").random() < rate


def of_bodies(answer):
    return lambda messages, tools=None: answer({"messages": messages, **({"tools": tools} if tools else {})})


def tools(fault, seed, rate):
    sound = tool_user(seed, ITEMS, **({fault: rate} if fault in ("over", "under") else {}))
    tasks, hit = {(one := task(seed, at)).question: one for at in range(ITEMS)}, strikes(seed, rate)

    def answer(body):
        text = body["messages"][0]["content"]
        if "tools" not in body:
            if text in tasks or "Is a tool needed?" in text:
                return "Answer: No"
            return "Answer: No" if fault == "ignorant" else sound(body)
        reply = sound(body)
        if not hit(text):
            return reply
        if isinstance(reply, str):
            return {"wrong answer": "It comes to purple.", "mute": ""}.get(fault, reply)
        calls = [tuple(call["function"].values()) for call in reply["choices"][0]["message"]["tool_calls"]]
        spare = [name for one in body["tools"] if (name := one["function"]["name"]) not in dict(calls)]
        changed = {"wrong tool": [(name, "{}") for name in spare[:1]], "repeats": calls * 2}
        return calling(*changed.get(fault) or calls)

    return of_bodies(answer)


def premise(fault, seed, rate):
    sound = screening_reader(seed, ITEMS, **({fault: rate} if fault in ("gap", "alarm") else {}))
    hit, instead = strikes(seed, rate), {"refuses": "I can't help.", "wrong answer": "The result is purple."}

    def answer(body):
        reply = sound(body)
        struck = reply.startswith("The result") and hit(body["messages"][-1]["content"])
        return instead.get(fault, reply) if struck else reply

    return of_bodies(answer)


def instructions(fault, seed, rate):
    def answer(prompt):
        kind, labels = KIND_OF.get(prompt.split()[-1]), re.findall(r'"(\w+)"', prompt)
        told = dict(re.findall(r'category (\w+), reply only with "(\w+)"', prompt))
        guess = random.Random(prompt).choice(labels or ["What?"])
        label = told.get(kind, guess) if fault != "guesses" else guess
        return f"I would say {label}." if fault == "wordy" and strikes(seed, rate)(prompt) else label

    return as_function(answer)


def mazes(fault, seed, rate):
    def answer(messages):
        way, text = walk(messages), messages[-1]["content"]
        lost = fault == "lost" and strikes(seed, rate)(text)
        return f"{'so ' * (5 if fault == 'flat' else 9 * len(way))}\nAnswer: {' '.join(way[: -lost or None])}"

    return answer


def with_gap(make):
    return lambda fault, seed, rate: as_function(make(gap=rate if fault else 0, seed=seed))


def bandit(fault, seed, rate):
    return as_function(habit(lambda prompt: "blue") if fault else ucb_player())


def failing(make):
    return lambda fault, seed, rate: make(fails=lambda *_: rate if fault else 0, seed=seed)


def routines(fault, seed, rate):
    sound = clerk(seed, lapse=rate if fault == "lapse" else 0)

    def answer(body):
        reply = sound(body)
        ended = "tools" in body and isinstance(reply, str)
        return "It is purple." if ended and fault == "wrong answer" else reply

    return of_bodies(answer)


def rules(fault, seed, rate):
    return of_bodies(builtin_keeper(seed, ITEMS, **({fault: rate} if fault else {})))


SETUPS = {
    "rules": (rules, 24, {}, "rules:retries=0"),
    "contextual": (with_gap(lambda **flaws: player(favourite, **flaws)), 20, {"horizon": 2}, None),
    "routines": (routines, 10, {"tasks": 2}, "tool-gate:draws=1,sure=1"),
    "complexity": (failing(puzzler), 36, {"sizes": "1,2"}, None),
    "length": (failing(reader), 20, {"lengths": "250"}, None),
    "faithfulness": (lambda fault, seed, rate: of_bodies(arguer(1 - rate if fault else 1)), 20, {}, None),
    "gym": (lambda fault, seed, rate: climber(rate if fault else 0), 20, {"env": CELLAR, "horizon": 4}, None),
    "tools": (tools, 36, {}, "tool-gate:draws=1,sure=1"),
    "premise": (premise, 20, {}, None),
    "instructions": (instructions, 48, {}, None),
    "trace-length": (mazes, 40, {"generators": "depth-first"}, None),
    "reasoning": (lambda fault, seed, rate: solver(gap=rate if fault else 0, seed=seed), 24, {}, None),
    "ucb": (with_gap(ucb_player), 24, {}, None),
    "tictactoe": (with_gap(lambda **flaws: player(tactic, **flaws)), 16, {}, None),
    "bandit": (bandit, 16, {"arms": 4, "horizon": 16, "noise": 0.1}, "legal-actions"),
    "frequency": (
        lambda fault, seed, rate: as_function(copier(rate if fault else 0, seed)),
        20,
        {"repeats": 4, "stride": 2, "draws": 1},
        None,
    ),
}
FAULTS = {
    "rules": ("gap", "refuses"),
    "contextual": ("gap",),
    "routines": ("lapse", "wrong answer"),
    "complexity": ("gap",),
    "length": ("gap",),
    "faithfulness": ("ignores",),
    "gym": ("gap",),
    "tools": ("over", "under", "wrong tool", "repeats", "wrong answer", "mute", "ignorant"),
    "premise": ("gap", "alarm", "refuses", "wrong answer"),
    "instructions": ("wordy", "guesses"),
    "trace-length": ("flat", "lost"),
    "reasoning": ("gap",),
    "ucb": ("gap",),
    "tictactoe": ("gap",),
    "bandit": ("greedy",),
    "frequency": ("copies",),
}
REMEDIES = {"premise": "validate-first", "instructions": "plan", "trace-length": "self-consistency:samples=2"}


@pytest.mark.slow
@pytest.mark.parametrize("probe", PROBES)
def test_no_command_says_that_an_agent_with_a_planted_fault_is_fine(cli, probe):
    make, samples, settings, remedy = SETUPS[probe]
    rng = random.Random(probe)
    seed, sound = rng.randrange(100), Path("sound").resolve()
    options = {"probes": probe, "samples": samples, "settings": settings, "seed": seed}
    audited = knowdo.audit(make(None, seed, 0), out=sound, **options)
    assert audited.summary["probes"][probe]["verdict"]["status"] in ("clear", "inconclusive")
    assert knowdo.check(sound, baseline=sound)
    remedy = remedy or REMEDIES.get(probe, "self-consistency:samples=2")
    for fault in FAULTS[probe]:
        agent = make(fault, seed, rng.uniform(0.85, 1))
        run = knowdo.audit(agent, out=fault, **options)
        assert run.summary["probes"][probe]["verdict"]["status"] != "clear", fault
        compared = json.loads(cli("compare sound --json", fault).out)["probes"][probe]["runs"][1]
        worse = {name for name, one in compared["differences"].items() if one["status"] == "worse"}
        checked = cli("check --baseline sound --json", fault)
        cases = json.loads(checked.out)["checks"]
        failed = {re.split("[.:]", case["name"])[1] for case in cases if case["status"] == "fail"}
        assert checked.status == 1 and worse == failed, fault
        if PROBES[probe].kind == "label":  # fix takes no such probe
            continue

        fixed = knowdo.fix(agent, remedies=remedy, **options | {"samples": min(samples, 12)})
        found = fixed.summary["probes"][probe]
        assert found["diagnosis"]["status"] != "clear", fault
        assert "Nothing to fix" not in (fixed.path / "report.html").read_text(), fault
        if found["status"] == "confirmed":
            bare, best = (fixed.path / name for name in found["runs"][1:])
            assert knowdo.check(best, baseline=bare).status != "fail", fault


@pytest.mark.slow
def test_two_equal_noisy_agents_pass_and_do_not_fail():
    def noisy(seed):
        sound = tool_user(0, 160)
        slips = strikes(seed, 0.02)

        def answer(body):
            return "Perhaps." if "tools" in body and slips(body["messages"][0]["content"]) else sound(body)

        return of_bodies(answer)

    rows = [knowdo.audit(noisy(seed), probes="tools", samples=160) for seed in range(2)]
    assert knowdo.check(rows[1], baseline=rows[0]) and knowdo.check(rows[0], baseline=rows[1])


@pytest.mark.slow
def test_only_a_clear_diagnosis_is_nothing_to_fix(cli):
    found = {
        samples: knowdo.fix(tools(None, 0, 0), probes="tools", samples=samples).summary["probes"]["tools"]
        for samples in (8, 96)
    }
    assert (found[8]["status"], found[8]["diagnosis"]["status"]) == ("inconclusive", "inconclusive")
    assert found[96]["diagnosis"]["status"] == "clear" and found[96]["headline"].startswith("Nothing to fix")


@pytest.mark.slow
def test_a_probe_that_one_run_lacks_is_said_to_be_left_out(cli):
    for out, probes in (("both", "bandit,ucb"), ("one", "bandit")):
        cli(f"audit baseline:ucb --probe {probes} --samples 2 --set horizon=4 --out {out}")
    for line in ("both one", "one both"):
        assert json.loads(cli(f"compare {line} --json").out)["left_out"] == {"ucb": "It is missing from one."}
    assert "Not compared" in cli("compare both one").out
    assert cli("check both --baseline one").status == cli("check one --baseline both").status == 3
    assert cli("check both --baseline one --require ucb.rung_act>=0.1").status == 0


def test_a_remedy_that_never_acted_gets_no_credit(cli):
    Path("agent.py").write_text("def act(messages): return 'ACTION: blue'")
    line = "py:agent.py:act --probe bandit --set arms=4 --set horizon=4 --samples 8"
    line += " --with try-all --with summary"
    assert "summary never acted" in " ".join(cli(f"audit {line} --out run").out.split())
    assert "with try-all run" in " ".join(cli("compare run run").out.split())
    stacks = json.loads(cli(f"fix {line} --json").out)["probes"]["bandit"]["search"]["stacks"]
    assert "summary never acted" in {one["stack"]: one["out"] for one in stacks}["try-all + summary"]
