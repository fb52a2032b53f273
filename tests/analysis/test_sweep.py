"""`audit --sweep`."""

import json
import re
from pathlib import Path

import pytest

import knowdo

from puzzlers import puzzler
from scripted import served, ucb_player
from tests.conftest import holds, value

pytestmark = pytest.mark.usefixtures("undrawn")
BANDIT = "audit baseline:random --probe bandit --samples 24 --set horizon=10 --json --out sweep"


@pytest.mark.slow
def test_each_point_is_the_audit_that_its_value_gives_and_the_report_is_rebuilt(cli):
    swept = json.loads(cli(f"{BANDIT} --sweep arms=2,5,20").out)
    alone = json.loads(cli(f"{BANDIT}2 --set arms=5").out)["probes"]["bandit"]
    assert swept["sweep"] == {"key": "arms", "values": ["2", "5", "20"]} and swept["complete"]
    assert swept["probes"]["bandit"]["points"][1]["metrics"] == alone["metrics"]
    Path("sweep/report.html").unlink()
    assert json.loads(cli("report sweep --json").out) == swept
    assert 'href="arms%3D5/report.html"' in Path("sweep/report.html").read_text()
    assert "holds a sweep" in cli("check sweep --require regret<=1").refusal()
    assert (
        "--sweep" in cli(BANDIT).refusal() and "sweep of arms" in cli(f"{BANDIT} --sweep noise=0,1").refusal()
    )


@pytest.mark.slow
def test_a_gap_that_widens_along_a_setting_is_found():
    agent = puzzler(fails=lambda size, novel, tokens: 0.7 * novel)
    run = knowdo.audit(agent, probes="complexity", samples=48, sweep={"novelty": ["canonical", "altered"]})
    found = run.summary["probes"]["complexity"]
    assert found["verdict"]["headline"] == "From canonical to altered, the net gap rises, and accuracy falls."
    assert holds(found["metrics"]["gap_net_change"], 0.7)
    assert "Knowing, doing and the gap" in (run.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("helped", "headline"), [(lambda novel: novel, "gain in accuracy rises"), (lambda novel: True, "")]
)
def test_with_a_remedy_it_shows_whether_the_gain_grows_with_novelty(helped, headline):
    def agent(messages):
        text = messages[-1]["content"]
        if messages[0]["role"] != "system":
            return "1. What comes first?"
        planned = "What comes first?" in text
        fails = lambda size, novel, tokens: not (planned and helped(novel))  # noqa: E731
        return puzzler(fails)(messages)

    own = {"families": "addition", "sizes": 2}
    run = knowdo.audit(
        agent,
        probes="complexity",
        samples=12,
        settings=own,
        remedies="decompose",
        sweep="novelty=canonical,altered",
    )
    found = run.summary["probes"]["complexity"]
    assert [point["gain"]["value"] for point in found["points"]] == [0 if headline else 1, 1]
    assert (headline or "no clear change") in found["verdict"]["headline"]


@pytest.mark.slow
def test_models_and_a_remedys_settings_can_be_swept_from_a_file():
    Path("a.toml").write_text(
        'probes = "bandit"\nsamples = 24\n[sweep]\nmodel = ["baseline:random", "baseline:bayes"]'
    )
    assert knowdo.audit(config="a.toml").summary["probes"]["bandit"]["metrics"]["regret_change"]["high"] < 0
    own = {"probes": "bandit", "samples": 4, "remedies": "epsilon-greedy"}
    run = knowdo.audit("baseline:greedy", sweep="epsilon-greedy.epsilon=0.01,1", **own)
    points = run.summary["probes"]["bandit"]["points"]
    assert [point["bare"] for point in points] == ["bare", "bare"]
    assert value(points[0], "coverage") < value(points[1], "coverage")


def test_one_budget_holds_for_all_points_and_a_resumed_sweep_repeats_no_call(cli, serve):
    server = serve(served(ucb_player()))
    line = f"audit openai:m --base-url {server.url} --probe bandit --samples 2 --json --out s"
    line += " --sweep horizon=3,4"
    assert json.loads(cli(f"{line} --dry-run").out)["calls"] == 14 and not Path("s").exists()
    stopped = cli(f"{line} --max-calls 9")
    assert (stopped.status, len(server.bodies)) == (4, 9) and "--out s to resume" in stopped.err
    assert json.loads(stopped.out)["probes"]["bandit"]["verdict"]["headline"].startswith("Unfinished")
    assert json.loads(cli(line).out)["complete"] and len(server.bodies) == 14
    assert json.loads(cli(line.replace("3,4", "2,3,4")).out)["complete"] and len(server.bodies) == 18


def test_with_no_probe_named_only_those_with_the_setting_run(cli):
    found = json.loads(cli("audit openai:m --sweep legal=true,false --dry-run --json").out)
    assert "legal=true tictactoe" in found["probes"] and not re.search("premise|tools", str(found))


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--sweep arms", "2 to 32"),
        ("--sweep arms=5,5", "different values"),
        ("--sweep arms=5,05", "same audit"),
        ("--sweep arms=5,0", "arms = '0'"),
        ("--sweep arm=5,6", "Did you mean 'arms'"),
        ("--sweep horizon=5,6", "another argument"),
        ("--sweep model=baseline:ucb,baseline:greedy", "another argument"),
        ("--sweep arms=5,6 --sweep noise=0,1", "one setting"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_before_anything_runs(cli, more, cause):
    assert cause in cli(f"{BANDIT} {more}").refusal() and not Path("sweep").exists()
