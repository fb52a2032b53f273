"""`knowdo fix`."""

import asyncio
import json
import random
import shutil
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

import knowdo

from planted import calling, gated_tool_user, screening_reader, write_rows
from tests.conftest import stored, value

pytestmark = pytest.mark.usefixtures("undrawn")

SMALL = "--probe bandit --set arms=4 --set horizon=16 --set noise=0.1"


def stubborn(body):
    return "ACTION: blue"


def guard(folder):
    return tomllib.loads(Path(folder, "guard.toml").read_text())


@pytest.mark.slow
def test_fix_finds_a_stack_proves_it_on_fresh_seeds_and_gives_the_model_no_false_credit(cli):
    Path("agent.py").write_text("def act(messages, tools=None):\n    return 'ACTION: blue'\n")
    summary = json.loads(cli(f"fix py:agent.py:act {SMALL} --samples 24 --out fix --json").out)
    found = summary["probes"]["bandit"]
    proof = found["confirmation"]
    assert summary["status"] == "confirmed" and proof["cut"]["value"] > 0.5
    assert (found["search"]["seed"], proof["seed"], proof["samples"]) == (0, 1, 24)
    means = [
        {str(r["means"]) for r in stored(f"fix/bandit/{p}/bare", "record", "records")}
        for p in ("search", "confirm")
    ]
    assert not means[0] & means[1]
    assert len({stack["samples"] for stack in found["search"]["stacks"]}) == 3
    assert proof["own_share"]["value"] < 0.5 and proof["credit"]["status"] != "better"
    assert {"the same stack around a random agent", "ucb alone"} <= proof["controls"].keys()
    page = Path("fix/report.html").read_text()
    assert all(
        words in page
        for words in ("no evidence that the model adds", "tokens per sample", "itself still made")
    )
    assert all(Path("fix", run, "report.html").is_file() for run in found["runs"])

    assert guard("fix")["choice"] == {"kind": "actions", "actions": ["blue", "green", "red", "yellow"]}
    assert guard("fix")["seed"] == 2
    again = json.loads(cli("audit --config fix/guard.toml --seed 1 --samples 24 --json").out)
    assert value(again["probes"]["bandit"], "regret") == proof["differences"]["regret"]["after"]["value"]


@pytest.mark.slow
def test_fix_takes_the_cheaper_of_two_equal_stacks_and_credits_a_model_that_earns_it():
    def reads_hints(messages, tools=None):
        lines = messages[0]["content"].partition("best choice now:\n")[2].splitlines()
        scores = {name: float(score) for name, score in (line.split(": ") for line in lines)}
        return f"ACTION: {max(sorted(scores), key=scores.get, default='blue')}"

    settings = {"arms": 4, "horizon": 24, "noise": 0.1}
    remedies = ["self-consistency:samples=2", "ucb-hints"]
    found = knowdo.fix(reads_hints, probes="bandit", remedies=remedies, settings=settings).summary["probes"][
        "bandit"
    ]
    assert len(found["search"]["stacks"]) == 3 and found["winner"] == "ucb-hints"
    assert (
        found["confirmation"]["credit"]["status"] == "better"
        and found["confirmation"]["own_share"]["value"] == 1
    )


@pytest.mark.slow
def test_nothing_helped_is_an_answer_and_a_lucky_leader_is_not_confirmed():
    leaders = 0
    for seed in range(4):
        rng = random.Random(seed)
        run = knowdo.fix(
            lambda messages, tools=None, rng=rng: f"ACTION: {rng.choice(['blue', 'green'])}",
            probes="bandit",
            remedies=["summary", "ucb-hints", "legal-actions"],
            samples=12,
            seed=seed,
            settings={"arms": 2, "horizon": 5},
        )
        leaders += run.summary["probes"]["bandit"]["winner"] is not None
        assert run.summary["status"] != "confirmed" and guard(run.path)["remedies"] == []
    assert leaders


@pytest.mark.slow
def test_own_keeps_a_stack_that_replaces_the_model_from_winning(cli, serve):
    line = f"fix openai:m --base-url {serve(stubborn).url} {SMALL} --samples 8 --json --with explore:budget=1"
    [stack] = json.loads(cli(line, "--own=0.9").out)["probes"]["bandit"]["search"]["stacks"]
    assert "of the decisions were the agent's own" in stack["out"]


@pytest.mark.slow
@pytest.mark.parametrize("budget", [520, 1200])
def test_fix_finishes_within_its_call_budget(cli, serve, budget):
    server = serve(stubborn)
    line = f"fix openai:m --base-url {server.url} {SMALL} --max-calls {budget} --json"
    assert json.loads(cli(line, "--dry-run").out)["calls"] <= budget and not server.bodies
    found = json.loads(cli(line).out)["probes"]["bandit"]
    assert len(server.bodies) <= budget and found["confirmation"]["samples"] >= 8
    assert any("budget ran out" in (stack["out"] or "") for stack in found["search"]["stacks"])


@pytest.mark.slow
def test_a_stopped_fix_resumes_to_the_same_answer_and_refuses_a_second_look(cli, serve):
    server = serve(stubborn)
    line = f"fix openai:m --base-url {server.url} {SMALL} --samples 8 --json"
    line += " --with try-all --with explore:budget=1"

    def without_seconds(done):
        return [row for row in done.out.splitlines() if '"seconds"' not in row]

    whole, calls = cli(line, "--out=whole"), len(server.bodies)
    assert calls <= json.loads(cli(line, "--dry-run").out)["calls"]
    assert "--out parts to resume" in cli(line, "--out=parts", "--max-tokens-total=2000").refusal(4)
    assert (
        without_seconds(cli(line, "--out=parts")) == without_seconds(whole)
        and len(server.bodies) == 2 * calls
    )
    assert "Cannot resume parts: --with was" in cli(line, "--out=parts", "--with=summary").refusal()
    assert "holds the results of knowdo fix" in cli("audit baseline:ucb --out parts").refusal()


@pytest.mark.slow
def test_items_are_confirmed_on_families_that_the_search_never_saw(serve):
    tools, premises = gated_tool_user(0, 400, over=0.8, under=0.5), screening_reader(0, 400, gap=0.9)

    def answer(body):
        try:
            return tools(body)
        except (KeyError, TypeError):
            return premises(body)

    async def in_a_notebook():
        return knowdo.fix("openai:m", base_url=serve(answer).url, probes=["tools", "premise"], samples=24)

    run = asyncio.run(in_a_notebook())
    for name, found in run.summary["probes"].items():
        searched, confirmed = (
            {record["family"] for record in stored(run.path / name / part / "bare", "record", "records")}
            for part in ("search", "confirm")
        )
        assert found["status"] == "confirmed" and len(confirmed) == 24 and not searched & confirmed
    assert [remedy["name"] for remedy in guard(run.path)["remedies"]] == ["tool-gate", "validate-first"]
    assert guard(run.path)["choice"] == {"kind": "tool"}


@pytest.mark.slow
def test_a_gate_that_costs_accuracy_is_no_fix(serve):
    rows = [
        {"question": f"Task {n} {'live' if n % 2 else 'known'}", "needs_tool": n % 2, "answer": 999}
        for n in range(90)
    ]

    def needs_its_crutch(body):
        text = json.dumps(body["messages"])
        if "Answer: " in text:
            return "Answer: Yes" if " live" in text else "Answer: No"
        return (
            "It is 999." if '"tool"' in text else calling(("search", "{}")) if "tools" in body else "It is 1."
        )

    data = write_rows(Path("rows.jsonl"), rows)
    found = knowdo.fix(
        "openai:m", base_url=serve(needs_its_crutch).url, data=data, remedies="tool-gate"
    ).summary
    assert found["status"] == "nothing_helped"
    assert found["probes"]["tools"]["search"]["stacks"][0]["out"].startswith(
        "It lowered accuracy from 100% to"
    )
    assert "is ruled out" in found["probes"]["tools"]["headline"]


@pytest.mark.slow
def test_guard_toml_names_the_scenarios_choice_moves_with_its_folder_and_holds_no_password(cli, serve):
    Path("project").mkdir()
    scenario = (
        'task = "Route."\n[actions]\nbilling = 0.1\ninfra = 0.9\n[tool]\nname = "route"\nargument = "team"\n'
    )
    Path("project/teams.toml").write_text(scenario)
    url = serve(lambda body: calling(("route", '{"team": "billing"}'))).url.replace("//", "//me:hunter2@")
    flags = "--scenario project/teams.toml --set horizon=12 --samples 12 --with explore:budget=1"
    assert cli(f"fix openai:m --base-url {url} {flags} --out project/fix").status == 0
    shutil.move("project", "moved")
    written = guard("moved/fix")
    assert written["choice"] == {
        "kind": "argument",
        "tool": "route",
        "argument": "team",
        "actions": ["billing", "infra"],
    }
    assert written["remedies"] == [{"name": "explore", "budget": 1.0}]
    assert not any(b"hunter2" in path.read_bytes() for path in Path("moved").rglob("*") if path.is_file())
    assert "explore:budget=1" in cli("audit --config moved/fix/guard.toml --samples 1").out
    Path("moved/teams.toml").write_text(scenario.replace("infra", "legal"))
    assert "choice.actions is" in cli("audit --config moved/fix/guard.toml").refusal()


def test_an_agent_that_cannot_be_read_gets_no_search(cli, serve):
    done = cli(f"fix openai:m --base-url {serve(lambda body: 'Hello.').url} {SMALL} --samples 8 --json")
    found = json.loads(done.out)
    assert found["status"] == "inconclusive" and found["probes"]["bandit"]["search"]["stacks"] == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--probe bandit --max-calls 100", "Allow at least 1,600"),
        ("--probe bandit --probe ucb", "A fix governs one choice"),
        ("--probe bandit --with verifier", "nothing to act on in bandit"),
        ("--probe reasoning --with adaptive", "adaptive"),
        ("--own 50", "--own is 50"),
        ("--data few.jsonl", "The data has 4 independent items"),
    ],
)
def test_a_fix_that_cannot_work_is_refused_before_any_call(cli, serve, flags, words):
    write_rows(Path("few.jsonl"), [{"question": f"Q{n}", "needs_tool": n % 2} for n in range(4)])
    server = serve(stubborn)
    assert words in cli(f"fix openai:m --base-url {server.url} --out fix {flags}").refusal()
    assert not server.bodies and not Path("fix").exists()


@pytest.mark.parametrize(
    "flags",
    ["--probe contextual --set horizon=3", "--probe bandit --probe premise --set horizon=3 --set tier=easy"],
)
def test_audit_loads_whatever_guard_toml_fix_writes(cli, flags):
    assert (
        cli(
            f"fix py:knowdo.analysis.fix.controls:tosses_a_coin {flags} --with try-all --samples 4 --out fix"
        ).status
        == 0
    )
    assert guard("fix")["settings"] == {"horizon": 3}
    assert cli("audit --config fix/guard.toml --dry-run").status == 0


def test_a_probe_that_no_named_remedy_fits_is_said_to_be_left_out(cli):
    line = "fix baseline:greedy --probe bandit --set horizon=4 --samples 4 --with try-all"
    assert json.loads(cli(f"{line} --json").out)["left_out"] == {}
    Path("agent.py").write_text("def act(messages, tools=None): return 'ACTION: blue'")
    line = line.replace("baseline:greedy", "py:agent.py:act --probe tools")
    reason = "No fix was tried for tools, because no remedy named by --with fits it."
    for text in (cli(f"{line} --dry-run").out, cli(f"{line} --out fix").out):
        assert reason in " ".join(text.split())
    summary = json.loads(Path("fix/summary.json").read_text())
    assert list(summary["probes"]) == ["bandit"] and summary["left_out"]["tools"].startswith(reason)
    assert all(reason in Path("fix", name).read_text() for name in ("report.html", "guard.toml"))


@pytest.mark.slow
def test_a_fix_resumes_though_the_random_agents_source_differs_between_releases(cli, serve):
    server = serve(gated_tool_user(0, 400, over=0.8, under=0.5))
    line = f"fix openai:m --base-url {server.url} --probe tools --with tool-gate --samples 8 --out fix"
    assert cli(line).status == 0
    calls = len(server.bodies)
    with closing(sqlite3.connect("fix/tools/confirm/random-agent/run.db")) as db, db:
        (plan,) = db.execute("SELECT value FROM meta WHERE name = 'plan'").fetchone()
        db.execute("UPDATE meta SET value = ? WHERE name = 'identity'", ['{"agent source": "earlier"}'])
    assert json.loads(plan)["model"] == "py:knowdo.analysis.fix.controls:tosses_a_coin"
    assert cli(line).status == 0 and len(server.bodies) == calls


def test_second_models_run_on_the_shared_server_and_one_that_cannot_be_read_is_named(serve):
    run = knowdo.fix(
        lambda messages, tools=None: "Answer: No",
        probes="premise",
        base_url=serve(lambda body: "Hm.").url,
        remedies=[f"verifier:model=openai:c,model.temperature={t}" for t in (0, 1)],
        samples=8,
    )
    found = run.summary["probes"]["premise"]
    assert len(found["search"]["stacks"]) == 2
    assert found["status"] == "inconclusive" and "verifier could not read" in found["headline"]


@pytest.mark.slow
def test_a_remedys_retries_are_inside_the_budget():
    rows = [{"question": f"Task {n} {'live' if n % 2 else 'known'}", "needs_tool": n % 2} for n in range(200)]

    def only_when_told(messages, tools=None):
        text = messages[-1]["content"]
        if "Answer: " in text:
            return "Answer: Yes" if " live" in text else "Answer: No"
        return calling(("search", "{}")) if "Call one of your tools" in text else "From memory."

    run = knowdo.fix(only_when_told, data=write_rows(Path("rows.jsonl"), rows), max_calls=600)
    assert run.summary["status"] == "confirmed"


def test_a_guard_toml_of_format_1_loads():
    summary = knowdo.audit(
        config=Path(__file__).parents[1] / "formats" / "guard-1" / "guard.toml", samples=1
    ).summary
    assert (
        summary["remedies"]["explore"]["budget"] == 1 and summary["probes"]["bandit"]["outcomes"]["ok"] == 30
    )
