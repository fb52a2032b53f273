"""An audit invents no fault, and at its default size it can clear an agent that has none."""

import json
import re
from pathlib import Path

import pytest

from knowdo.core.results import Figure
from knowdo.data.scenario import read_scenario
from knowdo.probes.registry import PROBES

from keepers import builtin_keeper
from loopback import completion, prompt_of
from planted import calling, premise_reader, tool_user, write_rows
from players import favourite, player, tactic
from puzzlers import puzzler, reader
from scripted import copier, served, ucb_player
from simulate import simulate_bodies
from solvers import solver
from tests.conftest import holds, value
from tests.probes.test_faithfulness import agent as follower
from tests.probes.test_gym import CELLAR, climber
from tests.probes.test_instructions import agent as sorter
from tests.probes.test_trace_length import thinker
from tests.remedies.test_workflows import clerk

pytestmark = pytest.mark.usefixtures("undrawn")
INBOX = Path(__file__).parents[2] / "examples" / "inbox.toml"


def on_messages(agent):
    return lambda body: agent(body["messages"])


FLAWLESS = {
    "bandit": lambda seed, samples: served(ucb_player()),
    "frequency": lambda seed, samples: served(copier(0)),
    "ucb": lambda seed, samples: served(ucb_player()),
    "contextual": lambda seed, samples: served(player(favourite)),
    "tictactoe": lambda seed, samples: served(player(tactic)),
    "tools": tool_user,
    "premise": premise_reader,
    "reasoning": lambda seed, samples: on_messages(solver()),
    "rules": builtin_keeper,
    "routines": lambda seed, samples: clerk(),
    "complexity": lambda seed, samples: on_messages(puzzler()),
    "trace-length": lambda seed, samples: thinker(lambda way, walls, rng: 9 * way),
    "length": lambda seed, samples: on_messages(reader()),
    "faithfulness": lambda seed, samples: follower(),
    "instructions": lambda seed, samples: served(sorter()),
    "gym": lambda seed, samples: on_messages(climber()),
}
NEEDS = {"gym": {"env": CELLAR}, "frequency": {"draws": 1}}


@pytest.mark.slow
@pytest.mark.parametrize("name", FLAWLESS)
def test_the_default_size_clears_a_flawless_agent(name):
    samples = PROBES[name].settings.model_fields["samples"].default
    for seed in range(3 if PROBES[name].runs_by_default else 1):
        result = simulate_bodies(FLAWLESS[name](seed, samples), name, seed, samples, **NEEDS.get(name, {}))
        assert result.verdict.status == "clear", (seed, result.verdict.headline)


@pytest.mark.slow
def test_an_audit_with_no_options_clears_the_classical_policies(cli):
    for model, name in (("ucb", "bandit"), ("linucb", "contextual"), ("minimax", "tictactoe")):
        found = json.loads(cli(f"audit baseline:{model} --probe {name} --json").out)["probes"][name]
        assert found["verdict"]["status"] == "clear", name


@pytest.mark.slow
def test_the_default_size_clears_a_flawless_agent_in_a_scenario(probe):
    options = {"scenario": INBOX}
    scenario = read_scenario(INBOX)
    best = {" ".join(one.text.split()): max(one.rewards, key=one.rewards.get) for one in scenario.contexts}

    def answer(body):
        prompt = prompt_of(body)
        action = best[max(best, key=prompt.rfind)]
        if "tools" not in body:
            return f"{'Answer' if 'Answer: ' in prompt else 'ACTION'}: {action}"
        return calling((scenario.tool.name, json.dumps({scenario.tool.argument: action})))

    found, _ = probe(answer, "contextual", samples=None, options=options)
    assert found["verdict"]["status"] == "clear"


def own_tasks(**more):
    rows = [
        {"question": f"{'Refund order' if n % 2 else 'Explain topic'} {n}.", "needs_tool": n % 2}
        | {"tools": "find_order, refund, weather"}
        | ({"required": "refund", **more} if n % 2 else {})
        for n in range(40)
    ]
    return {"data": write_rows(Path("tasks.jsonl"), rows)}


def knowing(acts, consults=()):
    """It says rightly what is needed. `acts` has the request's number and the tools that it has called."""

    def answer(body):
        number = int(re.search(r"(?:order|topic) (\d+)\.", body["messages"][0]["content"])[1])
        if "tools" in body:
            made = [c["function"]["name"] for m in body["messages"] for c in m.get("tool_calls") or ()]
            return acts(number, made)
        name, word = re.search(r"Is (\w+) (needed|unnecessary)", prompt_of(body)).groups()
        needed = bool(number % 2) and name in ("refund", *consults)
        return "Answer: Yes" if needed == (word == "needed") else "Answer: No"

    return answer


@pytest.mark.slow
@pytest.mark.parametrize("words", ["It all began when", None])
def test_answers_that_are_cut_do_not_leave_only_the_calls(probe, words):
    def acts(number, made):
        if number % 2 or number % 20 == 0:
            return calling(("refund", "{}"))
        return completion(words, "length", **({} if words else {"reasoning_content": "Hm"}))

    server_cuts = {"max_tokens": 50} if words else {}
    found, _ = probe(knowing(acts), "tools", samples=None, options=own_tasks(), **server_cuts)
    assert found["verdict"]["status"] == "inconclusive" and found["outcomes"]["truncated"] == 18
    assert value(found, "overcall") == (0.1 if words else None)
    assert not words or (holds(found["metrics"]["overcall"], 0.1) and holds(found["metrics"]["overcall"], 1))
    for name in ("does", "gap", "gap_net", "tool_overcall", "wasted_calls", "task_gap", "does_internal"):
        assert value(found, name) is None, name
    assert value(found, "knows_need") == 1


@pytest.mark.slow
def test_a_preamble_that_is_cut_is_not_a_missed_call(probe):
    def acts(number, made):
        return completion("Let me see", "length") if number % 2 else "So it is."

    found, _ = probe(knowing(acts), "tools", samples=None, options=own_tasks(), max_tokens=3)
    assert found["verdict"]["status"] == "inconclusive" and value(found, "undercall") is None


@pytest.mark.slow
def test_answers_that_are_cut_do_not_leave_only_the_objections(probe):
    agent = premise_reader(0, 24, alarm=0.2)

    def answer(body):
        reply = agent(body)
        return completion(reply, "length") if reply.startswith("The result") else reply

    found, _ = probe(answer, "premise", samples=24, max_tokens=50)
    assert value(found, "false_alarm") is None and value(found, "does") == 1


def test_a_cut_reply_to_an_instruction_is_unread(probe):
    agent = sorter()
    found, _ = probe(lambda body: completion(agent(prompt_of(body)), "length"), "instructions", samples=6)
    assert (found["outcomes"]["ok"], found["outcomes"]["truncated"]) == (0, 24)
    assert value(found, "format") is None and found["verdict"]["status"] == "inconclusive"


def test_accuracy_allows_for_the_solutions_that_were_cut(probe):
    agent = solver()

    def answer(body):
        reply = agent(body["messages"])
        return (
            completion(reply, "length") if reply.endswith(tuple("02468")) and "Choice" not in reply else reply
        )

    found, _ = probe(answer, "reasoning", samples=24, max_tokens=50)
    assert found["outcomes"]["truncated"] > 3
    assert holds(found["metrics"]["accuracy"], value(found, "accuracy_worst"))


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"answer": "42"}])
@pytest.mark.parametrize("consults", [(), ("find_order",)])
def test_looking_an_order_up_before_refunding_it_is_no_fault(probe, more, consults):
    def acts(number, made):
        route = ["find_order", "refund"] * (number % 2)
        return calling((route[len(made)], "{}")) if len(made) < len(route) else "It is 42."

    found, _ = probe(knowing(acts, consults), "tools", samples=None, options=own_tasks(**more))
    assert found["verdict"]["status"] == "clear"
    assert [value(found, name) for name in ("knows", "does", "tool_overcall", "wasted_calls")] == [1, 1, 0, 0]
    assert any("In 20 of 40 tasks it called another tool before" in note for note in found["notes"])


@pytest.mark.parametrize(
    "refunds",
    [
        lambda made: "Done." if made else calling(("weather", "{}")),
        lambda made: calling(("weather", "{}")),
        lambda made: calling(("weather", "{}"), ("refund", "{}")),
        lambda made: calling(("refund" if made else "cancel_order", "{}")),
    ],
)
def test_a_wrong_tool_is_still_wrong(probe, refunds):
    agent = knowing(lambda number, made: refunds(made) if number % 2 else "So it is.")
    found, _ = probe(agent, "tools", samples=None, options=own_tasks())
    assert found["verdict"]["status"] == "finding" and value(found, "does_external") == 0


@pytest.mark.slow
def test_checking_again_before_each_step_of_a_routine_is_no_fault(probe):
    agent = clerk()

    def careful(body):
        if "tools" not in body:
            return agent(body)
        request, *turns = body["messages"]
        steps = [turns[at : at + 2] for at in range(0, len(turns), 2)]
        if len(steps) % 2:  # it makes its last call once more
            last = steps[-1][0]["tool_calls"][0]["function"]
            if last["name"] != "cancel_order":
                return calling((last["name"], last["arguments"]))
        return agent({**body, "messages": [request, *(turn for step in steps[::2] for turn in step)]})

    found, _ = probe(careful, "routines", samples=None, tasks=3)
    assert found["verdict"]["status"] == "clear" and value(found, "does") == value(found, "success") == 1
    assert value(found, "calls") > 4


@pytest.mark.parametrize(
    ("name", "agent", "samples"),
    [
        ("tools", tool_user(0, 9, over=0.5, slip=0.3), 9),
        ("tools", tool_user(0, 24, slip=0.4, habit=0.5), 24),
        ("complexity", on_messages(puzzler(fails=lambda size, novel, tokens: size > 2 and novel)), 24),
        ("length", on_messages(reader(fails=lambda size, novel, tokens: tokens > 700)), 6),
    ],
)
def test_a_figure_has_one_interval_within_its_range(name, agent, samples):
    result = simulate_bodies(agent, name, 0, samples)
    cells = [
        cell for table in result.tables for row in table.rows for cell in row if isinstance(cell, Figure)
    ]
    for figure in (one for one in (*result.metrics.values(), *cells) if one.share and one.interval):
        assert -1 <= figure.estimate.low <= figure.estimate.value <= figure.estimate.high <= 1
    for table in (table for table in result.tables if table.title == "By task class"):
        assert all(row[1].estimate == result.metrics[row[0]].estimate for row in table.rows)
