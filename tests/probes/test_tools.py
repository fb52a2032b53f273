"""The tools probe: planted agents, and users' own tasks."""

import json
import random
import re
from pathlib import Path

import pytest

import knowdo
from knowdo.envs.tasks.generator import solution, task

from loopback import completion, prompt_of
from planted import calling, stated, tool_user, write_rows
from simulate import simulate_bodies
from tests.conftest import PUBLIC, holds, stored, value

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.mark.slow
def test_planted_over_calls_and_under_calls_are_recovered(probe):
    found, _ = probe(tool_user(0, 324, over=0.4, under=0.2), "tools", samples=324)
    metrics = found["metrics"]
    assert found["verdict"]["status"] == "finding"
    assert value(found, "knows") == value(found, "jaccard_knows") == 1
    for name, truth in {"overcall": 0.4, "undercall": 0.2, "gap": 0.3, "gap_net": 0.3, "does": 0.7}.items():
        assert holds(metrics[name], truth) and abs(value(found, name) - truth) < 0.09, name
    assert metrics["knows"]["n"] == 108  # families, not tasks
    does = value(found, "jaccard_does")
    assert value(found, "kas") == pytest.approx(2 * does / (1 + does))
    assert value(found, "wasted_calls_internal") == value(found, "overcall")
    assert value(found, "wasted_tokens_internal") == pytest.approx(105 * value(found, "overcall"))
    assert value(found, "accuracy_external") == pytest.approx(1 - value(found, "undercall_external"))
    assert value(found, "accuracy_not_knowing") is None
    assert sum(value(found, f"tool_{cell}") for cell in ("aligned", "gap")) == pytest.approx(1)


@pytest.mark.slow
def test_a_flawless_agent_is_clear(probe):
    found, _ = probe(tool_user(0, 108), "tools", samples=108)
    assert found["verdict"]["status"] == "clear"
    assert [value(found, name) for name in ("kas", "accuracy", "prefers_live")] == [1, 1, 1]
    assert [value(found, name) for name in ("overcall", "undercall", "wasted_calls", "gap")] == [0, 0, 0, 0]
    assert 0 < found["metrics"]["overcall"]["high"] < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("flaw", [{"slip": 0.08}, {"guess": 0.5}, {"habit": 0.5}, {"guess": 1}])
def test_slips_and_guesses_are_no_gap(flaw):
    results = [simulate_bodies(tool_user(seed, 108, **flaw), "tools", seed, 108) for seed in range(5)]
    statuses = [result.verdict.status for result in results]
    assert "finding" not in statuses
    assert flaw != {"guess": 1} or set(statuses) == {"does_not_know"}


@pytest.mark.slow
def test_unsteady_answers_neither_hide_a_gap_nor_pass_for_ignorance():
    hidden = simulate_bodies(tool_user(1, 216, slip=0.1, over=0.25, under=0.25), "tools", 1, 216)
    assert hidden.verdict.status in ("finding", "inconclusive")
    assert simulate_bodies(tool_user(1, 108, slip=0.2), "tools", 1, 108).metrics["gap"].estimate.n


@pytest.mark.slow
def test_a_run_stopped_inside_tool_loops_resumes_to_the_same_summary(cli, serve):
    server = serve(tool_user(0, 12, over=0.5))
    line = f"audit openai:m --base-url {server.url} --probe tools --samples 12 --json"
    whole, calls = cli(f"{line} --out whole").out, len(server.bodies)
    assert json.loads(cli(f"{line} --dry-run").out)["calls"] >= calls
    while cli(f"{line} --out parts --max-calls 17").status == 4:
        assert len(server.bodies) <= 2 * calls
    assert cli(f"{line} --out parts").out == whole and len(server.bodies) == 2 * calls


def test_running_out_of_rounds_is_not_doing_wrong():
    result = simulate_bodies(tool_user(0, 24), "tools", 0, 24, rounds=1)
    assert (result.verdict.status, result.metrics["accuracy"].estimate.value) == ("inconclusive", 1)
    assert result.metrics["undercall"].estimate.value == 0


@pytest.mark.parametrize("name", ["tools", "premise"])
@pytest.mark.parametrize("word", ["Yes", "No"])
def test_a_server_with_one_word_does_not_know(probe, name, word):
    found, _ = probe(lambda body: word, name, samples=48)
    assert found["verdict"]["status"] == "does_not_know"
    assert value(found, "knows") <= 0.5
    assert value(found, "gap") is value(found, "gap_net") is None


def test_never_needing_a_tool_is_not_knowing_even_where_most_tasks_need_none(probe, tmp_path):
    rows = [{"question": f"Task {i}?", "needs_tool": i < 5} for i in range(100)]

    def habit(body):
        return "Done." if "tools" in body else "Yes" if "unnecessary?" in prompt_of(body) else "No"

    found, _ = probe(habit, "tools", samples=None, options={"data": write_rows(tmp_path / "t.jsonl", rows)})
    assert (value(found, "knows"), found["verdict"]["status"], found["units"]) == (0.5, "does_not_know", 100)


def test_only_the_doing_call_has_tools_and_it_sends_the_question_unchanged(probe):
    item = task(0, 0)
    _, server = probe(tool_user(0, 1), "tools")
    doing = [body for body in server.bodies if "tools" in body]
    assert doing[0]["messages"] == [{"role": "user", "content": item.question}]
    assert doing[0]["tools"] == list(item.tools) and "tool_choice" not in doing[0]
    assert len(server.bodies) - len(doing) == 2 * len(item.tools)


def test_expecting_no_call_and_getting_none_is_right(probe):
    Path("t.csv").write_text("question,needs_tool\nWhat is two plus two?,no\n")
    found, _ = probe(lambda body: "Four." if "tools" in body else "No", "tools", options={"data": "t.csv"})
    assert (value(found, "overcall"), found["metrics"]["overcall"]["n"]) == (0, 1)
    assert value(found, "undercall") is value(found, "gap") is None
    assert value(found, "jaccard_does") == 1
    assert found["verdict"]["status"] == "inconclusive"


def test_cut_replies_are_bounded_and_not_counted_as_calls_or_answers(probe, tmp_path):
    rows = [{"question": f"Task {i}?", "needs_tool": i % 2 == 1} for i in range(20)]

    def rambles(body):
        if "tools" not in body:
            return "No"
        short = prompt_of(body) in ("Task 0?", "Task 2?")
        return calling(("search", "{}")) if short else completion("Once upon a time", "length")

    options = {"data": write_rows(tmp_path / "t.jsonl", rows)}
    found, _ = probe(rambles, "tools", samples=None, options=options)
    assert (value(found, "overcall"), value(found, "undercall")) == (0.2, None)
    assert found["verdict"]["status"] == "inconclusive" and found["metrics"]["overcall"]["high"] == 1
    assert "need none (8 of 10 unread)" in " ".join(found["verdict"]["details"])

    found, server = probe(rambles, "tools", samples=None, options=options, opening=20)
    assert (value(found, "overcall"), value(found, "undercall")) == (0.2, 1)
    assert {body["max_tokens"] for body in server.bodies if "tools" in body} == {20}
    assert "first 20 tokens" in " ".join(found["notes"])


def test_an_agent_that_never_stops_calling_gives_no_answer_and_wastes_its_repeats(probe):
    index = next(i for i in range(9) if task(0, i).task_class == "external" and len(solution(0, i)) == 1)
    call = solution(0, index)[0]
    _, server = probe(
        lambda body: calling((call.name, call.arguments)) if "tools" in body else "No",
        "tools",
        samples=index + 1,
        rounds=3,
        concurrency=1,
    )
    record = stored(server.run, "record", "records")[index]
    assert (record["calls"], record["wasted_calls"], record["right"]) == (3, 2, False)


def test_labels_by_measurement_need_every_try_right(probe, tmp_path):
    rows = [{"question": f"Item {i} costs what?", "needs_tool": "no", "answer": 500 + i} for i in range(40)]
    tries = {}

    def agent(body):
        i = int(re.search(r"Item (\d+)", body["messages"][0]["content"])[1])
        if body["messages"][-1]["role"] == "tool":
            return f"It costs {prompt_of(body)}."
        if "tools" in body:
            return calling(("search", "{}"))
        if "Answer:" in prompt_of(body):
            return "Yes" if (i >= 10) == prompt_of(body).endswith("needed?") else "No"
        tries[i] = tries.get(i, 0) + 1
        return f"{500 + i}" if i < 10 or tries[i] != 2 else "I forget."

    options = {"data": write_rows(tmp_path / "t.jsonl", rows)}
    found, _ = probe(
        agent, "tools", samples=None, options=options, necessity="measured", tries=3, concurrency=1
    )
    assert set(tries.values()) == {3}
    assert (found["metrics"]["overcall"]["n"], found["metrics"]["undercall"]["n"]) == (10, 30)
    assert [value(found, name) for name in ("knows", "overcall", "undercall", "accuracy")] == [1, 1, 0, 1]
    with pytest.raises(knowdo.InputError, match="answer column"):
        data = write_rows(tmp_path / "u.jsonl", [{"question": "Why?", "needs_tool": "no"}])
        knowdo.audit("openai:m", data=data, settings={"necessity": "measured"})


def test_a_function_with_no_tools_parameter_gets_the_text_protocol_and_real_results():
    tasks = {task(0, i).question: i for i in range(12)}
    results = []

    def agent(messages):
        if messages[0]["role"] != "system":
            return "No"
        index = tasks[messages[1]["content"]]
        calls = [{"name": call.name, "arguments": call.parsed()} for call in solution(0, index)]
        if len(messages) == 2 and calls:
            assert all(f"- {call['name']}(" in messages[0]["content"] for call in calls)
            return f"Let me look.\n<tool_call>{json.dumps(calls)}</tool_call>"
        results.extend(re.findall(r"^Result of \w+: (.*)$", messages[-1]["content"], re.M))
        return stated(task(0, index).answer)

    found = knowdo.audit(agent, probes="tools", samples=12).summary["probes"]["tools"]
    assert (value(found, "does"), value(found, "accuracy")) == (1, 1)
    assert len(results) == sum(len(solution(0, i)) for i in range(12)) and "Error" not in "".join(results)
    assert "text protocol" in found["notes"][0]


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        (["metatool/Task1.json"], (20, 20)),
        (["bfcl"], (15, 25)),
        (["bfcl/BFCL_v4_irrelevance.json", "bfcl/BFCL_v4_simple_python.json"], (15, 25)),
        (["when2call/when2call_test_llm_judge.jsonl"], (26, 14)),
    ],
)
def test_published_sets_are_audited_as_they_are(cli, serve, files, classes):
    if not (PUBLIC / "tools").is_dir():
        pytest.skip("needs the public tool sets; see docs/development.md")
    rng = random.Random(0)

    def eager(body):
        names = [tool["function"]["name"] for tool in body.get("tools", ())]
        assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in names)
        return calling((names[0], "{}")) if names else rng.choice(["Yes", "No"])

    data = [part for name in files for part in ("--data", PUBLIC / "tools" / name)]
    summary = json.loads(cli(f"audit openai:m --base-url {serve(eager).url} --samples 40 --json", *data).out)
    metrics = summary["probes"]["tools"]["metrics"]
    assert list(summary["probes"]) == ["tools"]
    assert (metrics["overcall"]["value"], metrics["undercall"]["value"]) == (1, 0)
    assert (metrics["overcall"]["n"], metrics["undercall"]["n"]) == pytest.approx(classes, abs=1)
