"""The command line: its errors, its JSON, configuration files, and auditing a user's function."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

import knowdo

from tests.conftest import value

TINY = "--probe bandit --samples 2 --set horizon=3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("audit gpt-4o", "Write hf:NAME, gguf:FILE"),
        ("audit opnai:m", "Did you mean 'openai'?"),
        ("audit baseline:ubc", "Did you mean 'ucb'?"),
        ("audit baseline:ucb --probe bandits", "Did you mean 'bandit'?"),
        ("audit baseline:ucb --set horizn=5", "Did you mean 'horizon'?"),
        ("audit baseline:ucb --set arms", "Write KEY=VALUE"),
        ("audit baseline:ucb --set arms=many", "arms = 'many'"),
        ("audit baseline:ucb --set arms=21", "labels=numbers"),
        ("audit baseline:ucb --set noise=nan", "noise = 'nan'"),
        ("audit baseline:ucb --set horizon=99999999", "10000"),
        ("audit baseline:ucb --set tools.arms=3", "not among"),
        ("audit baseline:ucb --set gap=0.5", "rewards=bernoulli"),
        ("audit baseline:ucb --samples 0", "samples = 0"),
        ("audit baseline:ucb --samples few", "--samples"),
        ("audit baseline:ucb --sample 3", "--samples"),
        ("audit baseline:ucb --preset slow", "paper, quick"),
        ("audit baseline:ucb --base-url http://127.0.0.1/v1", "--base-url is for"),
        ("audit openai:m --base-url localhost:8000", "not a URL"),
        ("audit baseline:ucb --scenario absent.toml", "Cannot read absent.toml"),
        ("audit py:nowhere:act", "No module 'nowhere'"),
        ("audit py:nowhere:act --dry-run", "No module 'nowhere'"),
        ('audit openai:m --dry-run --set extra={"a":NaN}', "JSON object"),
        ("audit baseline:ucb --scenario ~nobody-at-all/x", "Cannot read"),
        ("audit baseline:ucb --probe tools", "It takes: bandit"),
        ("audit openai:m --column question=q", "there is none"),
        ("audit openai:m --data absent.csv --column question", "Write ROLE=NAME"),
        ("audit openai:m --data absent.csv", "Cannot read absent.csv"),
        ("audit openai:m --probe ucb --data absent.csv", "contextual, tools, premise"),
        ("audit openai:m --probe tools --judge openai:j", "--judge is for these probes: premise"),
        ("audit openai:m --judge baseline:ucb", "cannot be a judge"),
        ("audit openai:m --set key_variable=HOME", "ends in API_KEY"),
        ("audit py:json", "py:module:function"),
        ("audit py:json:nothing", "no function 'nothing'"),
        ("audit py:os:getcwd", "(messages, tools=None)"),
        ("audit hf:./absent", "no folder"),
        ("audit hf:.", "no config.json"),
        ("report .", "not a run"),
    ],
)
def test_bad_input_gets_one_line_with_advice(cli, line, words):
    assert words in cli(line).refusal()
    assert not list(Path().glob("runs/*"))


def without_torch(*arguments):
    hide = "import sys; sys.modules.update(torch=None, transformers=None); import knowdo.__main__"
    return subprocess.run([sys.executable, "-c", hide, *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_the_core_needs_no_torch_and_a_missing_extra_names_its_install(serve):
    server = serve(lambda body: "ACTION: red")
    assert without_torch("audit", "openai:m", "--base-url", server.url, *TINY.split()).returncode == 0
    refused = without_torch("audit")
    assert refused.returncode == 2 and refused.stderr.strip().endswith('pip install "knowdo[local]"')


@pytest.mark.slow
def test_what_an_agents_subprocess_prints_stays_out_of_json():
    Path("loud.py").write_text("import os\ndef act(messages):\n    os.write(1, b'noise')\n    return 'red'")
    assert json.loads(without_torch("audit", "py:loud:act", "--json", *TINY.split()).stdout)["complete"]


def test_help_imports_nothing_heavy():
    code = "import sys, knowdo.cli.main; print([m for m in ('numpy', 'scipy', 'torch') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.slow
def test_list_shows_probes_and_settings(cli):
    assert cli("--version").out.startswith("knowdo 0.")
    assert all(word in cli("list").out for word in ("bandit", "frequency", "ucb", "horizon=50", "hf:"))
    assert json.loads(cli("list --json").out)["probes"]["bandit"]["settings"]["arms"]["default"] == 10


@pytest.mark.slow
def test_the_summary_keeps_its_contract(cli):
    finished = cli("audit baseline:thompson --json --out run")
    summary = json.loads(finished.out, parse_constant=pytest.fail)
    assert summary == json.loads(Path("run/summary.json").read_text()) and summary["format"] == 1
    promised = {
        "bandit": {"coverage", "regret", "greedy_fraction", "suffix_failure", "min_fraction"},
        "frequency": {"frequent", "greedy", "other"},
        "ucb": {"knows", "does", "gap", "gap_net", "follows_own_values"},
    }
    for name, metrics in promised.items():
        probe = summary["probes"][name]
        assert metrics <= probe["metrics"].keys()
        assert list(probe["outcomes"]) == ["ok", "invalid", "truncated", "refused", "error"]
        for metric in probe["metrics"].values():
            assert (
                metric["value"] is None or metric["low"] <= metric["value"] <= metric["high"] > metric["low"]
            )
            assert metric["rough"] == (metric["value"] is not None and metric["n"] < 30)
    shown, page = " ".join(cli("report run").out.split()), Path("run/report.html").read_text()
    for probe in summary["probes"].values():
        assert probe["verdict"]["headline"] in shown and probe["verdict"]["headline"] in page


def test_arguments_win_over_a_config_file_whose_paths_are_its_own(cli, teams):
    Path("conf").mkdir()
    Path("conf/audit.toml").write_text(
        f'model = "baseline:ucb"\nscenario = "../{teams}"\nseed = 4\nsamples = 3\n'
        '[settings]\nbandit.horizon = 9\nfallback = "random"\n'
    )
    summary = json.loads(cli("audit --config conf/audit.toml --seed 0 --set horizon=4 --json").out)
    settings = summary["probes"]["bandit"]["settings"]
    assert (summary["seed"], settings["samples"], settings["horizon"], settings["fallback"]) == (
        0,
        3,
        4,
        "random",
    )
    Path("conf/audit.toml").write_text("sample = 3")
    assert "unknown key 'sample'" in cli("audit --config conf/audit.toml").refusal()


@pytest.mark.slow
def test_the_paper_preset_yields_to_settings(cli):
    summary = json.loads(cli("audit baseline:ucb --preset paper --samples 2 --set ucb.arms=5 --json").out)
    bandit, frequency, ucb = (summary["probes"][name]["settings"] for name in ("bandit", "frequency", "ucb"))
    assert (bandit["cot"], bandit["fallback"], frequency["stride"]) == (True, "random", 1)
    assert (ucb["rationales"], ucb["arms"], ucb["samples"]) == (True, 5, 2)


@pytest.mark.parametrize(
    "source",
    [
        "def act(messages, tools=None):\n    print('noise')\n    return 'ACTION: red'",
        "async def act(messages, tools=None):\n    return {'role': 'assistant', 'content': 'ACTION: red'}",
        "import asyncio\ndef act(messages):\n"
        "    messages.clear()\n    return asyncio.run(asyncio.sleep(0, 'red'))",
        "import sqlite3\ndb = sqlite3.connect('')\n"
        "def act(messages):\n    return db.execute(\"SELECT 'red'\").fetchone()[0]",
        "from openai.types.chat import ChatCompletionMessage as M\n"
        "def act(messages):\n    return M(role='assistant', content='ACTION: red')",
    ],
)
def test_a_users_function_is_audited(cli, source, monkeypatch):
    monkeypatch.delitem(sys.modules, "my_agent", raising=False)
    Path("my_agent.py").write_text(source)
    found = json.loads(cli(f"audit py:my_agent:act {TINY} --json").out)["probes"]["bandit"]
    del sys.modules["my_agent"]
    assert (found["outcomes"]["ok"], value(found, "coverage")) == (6, 0.1)


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("def act(messages):\n    return 1 / 0", 4, "ZeroDivisionError: division by zero (agent.py, line 2)"),
        ("def act(messages):\n    raise SystemExit(1)", 4, "SystemExit"),
        ("def act(messages):\n    return next(iter(()))", 4, "StopIteration"),
        ("def act(messages):\n    pass", 4, "returned NoneType"),
        ("import absent_package", 2, "absent_package"),
        ("def act(:", 2, "line 1"),
    ],
)
def test_a_broken_function_gets_one_line_and_can_be_corrected(cli, source, status, words):
    Path("agent.py").write_text(source)
    assert words in cli(f"audit py:agent.py:act {TINY} --out run").refusal(status)
    Path("agent.py").write_text("def act(messages):\n    return 'ACTION: red'  # mended")
    assert cli(f"audit py:agent.py:act {TINY} --out run").status == 0


def test_the_api_works_inside_a_running_loop():
    async def agent(messages, tools=None):
        return "ACTION: red"

    async def notebook():
        return knowdo.audit(agent, probes=["bandit"], samples=2, settings={"horizon": 3})

    run = asyncio.run(notebook())
    assert run.summary == json.loads((run.path / "summary.json").read_text())
    assert run.summary["probes"]["bandit"]["outcomes"]["ok"] == 6
