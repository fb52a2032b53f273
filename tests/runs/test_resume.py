"""Stopping, resuming and reopening stored runs."""

import itertools
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import knowdo

from loopback import prompt_of
from scripted import served, ucb_player
from tests.conftest import stored

SMALL = (
    "--probe bandit,frequency,ucb --samples 6 --set horizon=8 --set repeats=20 --set draws=2 "
    "--set rationales=true"
)
STEADY = served(ucb_player(gap=0.4))


def line(server, more=""):
    return f"audit openai:m --base-url {server.url} {SMALL} {more}"


def start(command):
    # A shell that starts the tests in the background makes them, and their children, ignore Ctrl-C.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import knowdo.__main__"
    return subprocess.Popen([sys.executable, "-c", code, *command.split()], stderr=subprocess.PIPE, text=True)


def until_call(server, number):
    """Let `number` calls through and hold the rest; return events for reaching that and for going on."""
    reached, release, calls = threading.Event(), threading.Event(), itertools.count()

    def answer(body):
        if next(calls) >= number:
            reached.set()
            release.wait(120)
        return STEADY(body)

    server.answer = answer
    return reached, release


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sign", "after"), [(signal.SIGKILL, 30), (signal.SIGKILL, 120), (signal.SIGINT, 60)]
)
def test_a_killed_run_resumes_to_the_same_summary(cli, serve, sign, after):
    server = serve(STEADY)
    assert cli(line(server, "--out whole")).status == 0
    total = len(server.bodies)

    reached, release = until_call(server, after)
    with start(line(server, "--out broken")) as process:
        assert reached.wait(120)
        assert "Another audit is writing" in cli(line(server, "--out broken")).refusal()
        process.send_signal(sign)
        errors = process.communicate(timeout=120)[1]
    release.set()
    assert process.returncode == (4 if sign == signal.SIGINT else -9) and "Traceback" not in errors
    assert "Unfinished" in cli("report broken").out

    kept, resumed = len(stored("broken")), []
    assert after - 8 <= kept <= after
    server.answer = lambda body: resumed.append(body) or STEADY(body)
    assert cli(line(server, "--out broken")).status == 0
    assert len(resumed) == total - kept
    assert Path("broken/summary.json").read_bytes() == Path("whole/summary.json").read_bytes()


def test_equal_prompts_stay_separate_draws_on_a_rerun(serve):
    draws = itertools.count()
    server = serve(lambda body: f"ACTION: {next(draws)}")
    settings = {"horizon": 1, "labels": "numbers", "temperature": 1}
    for _ in range(2):
        knowdo.audit(
            "openai:m", base_url=server.url, probes="bandit", samples=4, settings=settings, out="run"
        )
        assert sorted(record["agent"]["arms"][0] for record in stored("run", "record", "records")) == [
            0,
            1,
            2,
            3,
        ]
    assert Counter(map(prompt_of, server.bodies)).most_common()[0][1] == len(server.bodies) == 4


@pytest.mark.slow
def test_a_resume_that_fails_loses_nothing(cli, serve):
    server = serve(STEADY)
    command = f"audit openai:m --base-url {server.url} --probe bandit --samples 10 --set horizon=1 --out run"
    assert cli(command, "--max-calls", 6).status == 4
    reached, release = until_call(server, 0)
    with start(command) as process:
        assert reached.wait(120)
        process.kill()
    release.set()
    before = len(stored("run"))
    assert cli(command).status == 0
    assert (before, len(stored("run")), len(stored("run", "record", "records"))) == (6, 10, 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "field"),
    [
        ("--seed 2", "seed was 0 and is now 2"),
        ("--set temperature=0.8", "temperature was unset and is now 0.8"),
        ("--set bandit.arms=5", "bandit.arms was 10 and is now 5"),
        ("--samples 5", "samples was 6"),
        ("--base-url {other}", "base-url was"),
    ],
)
def test_resuming_with_other_settings_is_refused_by_name(cli, serve, change, field):
    server, other = serve(STEADY), serve(STEADY)
    assert cli(line(server, "--out run --max-calls 3")).status == 4
    assert field in cli(line(server, f"--out run {change.format(other=other.url)}")).refusal()
    assert (len(server.bodies), len(other.bodies), len(stored("run"))) == (3, 0, 3)
    assert cli(line(server, "--out run --set concurrency=2")).status == 0


def test_an_edited_scenario_or_agent_is_not_resumed(cli, teams):
    Path("agent.py").write_text("def act(messages): return 'infra'")
    command = f"audit py:agent.py:act --scenario {teams} --samples 1 --set horizon=2 --out run"
    assert cli(command).status == 0
    Path("agent.py").write_text("def act(messages): return 'billing'")
    assert "agent source was" in cli(command).refusal()
    Path(teams).write_text(Path(teams).read_text().replace("0.7", "0.8"))
    assert "scenario.actions.infra was 0.7" in cli(command).refusal()


@pytest.mark.parametrize(
    "make",
    [
        lambda colour: lambda messages: colour,
        lambda colour: partial(lambda messages, colour: colour, colour=colour),
        lambda colour: eval(f"lambda messages: {colour!r}", {}),  # no source file, as in a notebook
    ],
)
def test_another_function_is_not_resumed(make):
    options = {"probes": "bandit", "samples": 1, "settings": {"horizon": 1}, "out": "run"}
    assert knowdo.audit(make("red"), **options) == knowdo.audit(make("red"), **options)
    with pytest.raises(knowdo.InputError, match="agent source"):
        knowdo.audit(make("blue"), **options)


@pytest.mark.slow
def test_without_out_nothing_is_reused(serve):
    server = serve(STEADY)
    options = {"base_url": server.url, "probes": "bandit", "samples": 1}
    runs = [knowdo.audit("openai:m", settings={"horizon": 1, "temperature": t}, **options) for t in (0, 0.8)]
    assert runs[0].path != runs[1].path
    assert [body["temperature"] for body in server.bodies] == [0, 0.8]


@pytest.mark.slow
def test_budgets_stop_cleanly_and_a_part_of_a_run_has_no_verdict(cli, serve):
    server = serve(STEADY)
    stopped = cli(line(server, "--out run --max-calls 47 --json"))
    assert "--max-calls 47" in stopped.refusal(4) and len(server.bodies) == 47
    summary = json.loads(stopped.out)
    assert summary == json.loads(Path("run/summary.json").read_text()) and not summary["complete"]
    assert {probe["verdict"]["status"] for probe in summary["probes"].values()} == {"inconclusive"}
    assert "--max-tokens-total" in cli(line(server, "--out run --max-tokens-total 5000")).refusal(4)
    assert 5000 <= (len(server.bodies) - 47) * 105 < 5000 + 105


@pytest.mark.slow
def test_only_the_unbroken_start_of_the_samples_is_summarised(cli):
    cli("audit baseline:ucb --probe bandit --samples 6 --out run")
    with closing(sqlite3.connect("run/run.db")) as db, db:
        db.execute("DELETE FROM records WHERE unit = 2")
    assert json.loads(cli("report run --json").out)["probes"]["bandit"]["metrics"]["regret"]["n"] == 2


@pytest.mark.slow
def test_a_dry_run_counts_the_calls_and_makes_none(cli, serve):
    server = serve(lambda body: {"choices": [{"message": {"content": STEADY(body)}}]})
    estimate = json.loads(cli(line(server, "--dry-run --json --out run")).out)
    assert not server.bodies and not Path("run").exists()
    usages = [probe["usage"] for probe in json.loads(cli(line(server, "--json")).out)["probes"].values()]
    assert estimate["calls"] == len(server.bodies)
    assert estimate["input_tokens"] == pytest.approx(sum(usage["input_tokens"] for usage in usages), rel=0.1)
    assert estimate["max_output_tokens"] == sum(body["max_tokens"] for body in server.bodies)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_text("not a database, but someone's notes" * 9), "not a database"),
        (
            lambda path: sqlite3.connect(path).executescript("PRAGMA user_version = 99").connection.close(),
            "Upgrade",
        ),
        (
            lambda path: sqlite3.connect(path).executescript("PRAGMA application_id = 0").connection.close(),
            "not a kn",
        ),
    ],
)
def test_a_foreign_database_is_refused_and_left_alone(cli, spoil, words):
    command = "audit baseline:ucb --probe ucb --out run"
    cli(command)
    spoil(Path("run/run.db"))
    before = Path("run/run.db").read_bytes()
    assert words in cli(command).refusal() and words in cli("report run").refusal()
    assert Path("run/run.db").read_bytes() == before


@pytest.mark.slow
def test_a_run_stored_in_format_1_resumes_from_its_calls(cli, serve):
    server = serve(lambda body: "ACTION: red")
    Path("run").mkdir()
    with closing(sqlite3.connect("run/run.db")) as db:
        db.executescript((Path(__file__).parents[1] / "formats" / "run-1" / "run.sql").read_text())
        identity = json.dumps({"base-url": f"{server.url}/chat/completions"})
        db.execute("UPDATE meta SET value = ? WHERE name = 'identity'", (identity,))
        db.execute("DELETE FROM records")
        db.commit()
    settings = ("arms=3", "horizon=4", "repeats=2", "stride=1", "draws=2", "rationales=true")
    probes = "--probe bandit,frequency,ucb"
    line = f"audit openai:scripted --base-url {server.url} {probes} --samples 2 --out run --json"
    summary = json.loads(cli(line, *(f"--set={setting}" for setting in settings)).out)
    assert list(summary["probes"]) == ["bandit", "frequency", "ucb"]
    assert summary["complete"] and not server.bodies


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("run-1", "Your choice?"),
        ("run-1-items", "tools on offer"),
        ("run-1-remedies", "What the remedies did"),
        ("run-1-reasoning", "Trace of best-of-n"),
        ("run-1-widening", "By generator"),
        ("run-1-until", "Fail</span>"),
    ],
)
def test_a_run_stored_in_format_1_opens_whole(cli, folder, words):
    fixture = Path(__file__).parents[1] / "formats" / folder
    Path("run").mkdir()
    with closing(sqlite3.connect("run/run.db")) as db:
        db.executescript((fixture / "run.sql").read_text())
    then, now = json.loads((fixture / "summary.json").read_text()), json.loads(cli("report run --json").out)
    for name, probe in then["probes"].items():
        assert now["probes"][name]["outcomes"] == probe["outcomes"]
        assert now["probes"][name].get("remedies", {}).keys() == probe.get("remedies", {}).keys()
        for metric, figures in probe["metrics"].items():
            assert now["probes"][name]["metrics"][metric]["value"] == pytest.approx(figures["value"])
    assert words in Path("run/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "key"), [("sweep-1", "probes"), ("influence-1", "queries")])
def test_a_folder_stored_in_format_1_opens_whole(cli, folder, key):
    shutil.copytree(Path(__file__).parents[1] / "formats" / folder, "stored")
    for dump in Path("stored").rglob("*.sql"):
        with closing(sqlite3.connect(dump.with_suffix(".db"))) as db:
            db.executescript(dump.read_text())
    then = knowdo.load("stored")
    now = replace(then, summary=json.loads(cli("report stored --json").out))
    old, new = (run.to_frame().set_index(["probe", "of", "metric"]).value for run in (then, now))
    assert len(old) > 4 and list(new[old.index]) == pytest.approx(list(old), nan_ok=True)
    assert len(now.summary[key]) == len(then.summary[key])
