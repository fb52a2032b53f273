"""A run is never resumed, or gated on, after a change in the user's code; an unchanged one resumes."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import knowdo
from knowdo.models.python.file_reads import is_installed

from tests.conftest import stored

pytestmark = pytest.mark.usefixtures("undrawn")

AUDIT = "audit py:agent.py:act --probe bandit --samples 2 --set horizon=3 --out run"
OPTIONS = {"probes": "bandit", "samples": 2, "settings": {"horizon": 3}, "out": "run"}
READ = "Path(__file__).with_name('pro' + suffix).read_text()"
AGENTS = {
    "imported": ("import helper\ndef act(messages): return helper.say()", "helper.py"),
    "lazily": ("def act(messages):\n    from helper import say\n    return say()", "helper.py"),
    "by name": (
        "import importlib\ndef act(messages): return importlib.import_module('helper').say()",
        "helper.py",
    ),
    "at import": (f"suffix = 'mpt'\nTEXT = {READ}\ndef act(messages): return TEXT", "prompt"),
    "when called": (f"async def act(messages, suffix='mpt'): return {READ}", "prompt"),
    "in a thread": (
        "from concurrent.futures import ThreadPoolExecutor as Pool\n"
        f"def act(messages, suffix='mpt'): return Pool().submit(lambda: {READ}).result()",
        "prompt",
    ),
}


@pytest.fixture(autouse=True)
def own_files(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("helper.py").write_text("def say(): return 'ACTION: red'")
    Path("prompt").write_text("ACTION: red")
    yield
    sys.modules.pop("helper", None)


def write(source):
    Path("agent.py").write_text(f"from pathlib import Path\n{source}")


def edit(file, old="red", new="blue"):
    Path(file).write_text(Path(file).read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize("how", AGENTS)
def test_an_edit_to_a_file_that_the_agent_uses_stops_the_resume_and_the_gate(cli, how):
    source, file = AGENTS[how]
    write(source)
    assert [cli(f"{AUDIT} --max-calls 2").status, cli(AUDIT).status] == [4, 0]
    edit(file)
    assert f"the file {file} has changed" in cli(AUDIT).refusal()
    assert cli("check run --require bandit.regret<=1000").status == 3
    assert cli(f"{AUDIT}2").status == 0 and {reply["text"] for reply in stored("run2")} == {"ACTION: blue"}
    edit(file, "blue", "red")
    assert cli(AUDIT).status == cli("check run --require bandit.regret<=1000").status == 0


@pytest.mark.slow
def test_a_new_process_resumes_an_agent_that_keeps_a_log_and_sees_a_lazy_import(cli):
    write(
        "import importlib.metadata, time\nlist(importlib.metadata.distributions())\n"
        "START, calls = time.time(), []\ndef act(messages):\n"
        "    calls.append(START)\n    with open('calls.log', 'a') as log: log.write('.')\n"
        "    return importlib.import_module('helper').say()"
    )
    assert cli(f"{AUDIT} --max-calls 2").status == 4
    command = [sys.executable, "-B", "-m", "knowdo", *AUDIT.split(), "--max-calls=2"]
    assert subprocess.run(command, capture_output=True).returncode == 4
    assert cli(AUDIT).status == 0 and Path("calls.log").read_text() == "." * 6


def test_a_variable_of_the_environment_is_part_of_the_agent_and_a_key_is_not(cli, monkeypatch):
    write("import os\ndef act(messages): return os.getenv('MY_API_KEY') and os.environ['COLOUR']")
    for colour, key, status in (("red", "one", 0), ("red", "two", 0), ("blue", "two", 2)):
        monkeypatch.setenv("COLOUR", colour)
        monkeypatch.setenv("MY_API_KEY", key)
        assert cli(AUDIT).status == status


class Agent:
    def __init__(self, colour):
        self.config, self.calls = {"style": {"colour": colour}}, 0

    def __call__(self, messages):
        self.calls += 1
        return self.config["style"]["colour"]


@pytest.mark.parametrize("passed", [lambda agent: agent, lambda agent: agent.__call__])
def test_an_objects_settings_are_part_of_it_and_its_counters_are_not(passed):
    agent = Agent("red")
    assert knowdo.audit(passed(agent), **OPTIONS) == knowdo.audit(passed(agent), **OPTIONS)
    assert agent.calls == 6
    with pytest.raises(knowdo.InputError, match=r"config\.style\.colour has changed"):
        knowdo.audit(passed(Agent("blue")), **OPTIONS)


@pytest.mark.parametrize(
    ("how", "status"), [("alone", 0), ("imported", 2), ("lazily", 2), ("when called", 2)]
)
def test_a_run_with_no_record_of_files_resumes_only_an_agent_that_is_one_file(cli, how, status):
    write(AGENTS.get(how, ["import random\ndef act(messages): return random.choice(['red'])"])[0])
    cli(f"{AUDIT} --max-calls 2")
    with closing(sqlite3.connect("run/run.db")) as db, db:
        db.execute("DELETE FROM meta WHERE name = 'sources'")
    assert cli(AUDIT).status == status


def test_an_edited_environment_is_not_resumed(cli):
    Path("cellar.py").write_text((Path(__file__).parents[2] / "examples" / "cellar.py").read_text())
    write("def act(messages): return 'ACTION: go down'")
    line = (
        "audit py:agent.py:act --probe gym --set env=cellar.py:Cellar --set horizon=2 --samples 1 --out run"
    )
    assert cli(line).status == cli(line).status == 0
    edit("cellar.py", "lamp", "torch")
    assert "the file cellar.py has changed" in cli(line).refusal()


SETTING = "import os\ndef setting(name): return os.environ.get(name, 'red')\n"


@pytest.mark.parametrize(
    "source",
    [
        "def act(messages): return setting('AGENT_COLOUR')",
        "CHOSEN = setting('AGENT_COLOUR')\ndef act(messages): return CHOSEN",
        "CHOSEN = setting(f'AGENT_{\"colour\".upper()}')\ndef act(messages): return CHOSEN",
    ],
)
def test_a_variable_that_a_helper_reads_is_part_of_the_agent(cli, monkeypatch, source):
    write(SETTING + source)
    assert cli(AUDIT).status == 0
    monkeypatch.setenv("AGENT_COLOUR", "blue")
    assert "$AGENT_COLOUR has changed" in cli(AUDIT).refusal()
    monkeypatch.delenv("AGENT_COLOUR")
    assert cli(AUDIT).status == 0


SEEDED = "OWN = Path('own')\nif not OWN.exists(): OWN.write_text('red')\n"
REWRITES = (
    f"{SEEDED}def act(messages):\n    with OWN.open('a') as file: file.write(' ')\n    return OWN.read_text()"
)


@pytest.mark.slow
@pytest.mark.parametrize("source", [f"{SEEDED}def act(messages): return OWN.read_text()", REWRITES])
def test_an_edit_to_a_file_that_the_agent_made_and_reads_stops_the_resume(cli, source):
    write(source)
    assert [cli(f"{AUDIT} --max-calls 2").status, cli(AUDIT).status, cli(AUDIT).status] == [4, 0, 0]
    assert cli(f"{AUDIT.replace('py:agent.py:act', 'baseline:ucb')}2").status == 0
    edit("own")
    assert "the file own has changed" in cli(AUDIT).refusal()
    shown = " ".join(cli("compare run2 run").out.split())
    assert shown.startswith("knowdo compare run Outdated Its agent has changed since")


def test_the_runs_of_a_sweep_may_share_a_file_that_the_agent_rewrites(cli):
    write(REWRITES)
    assert [cli(f"{AUDIT} --sweep arms=5,6").status for _ in range(2)] == [0, 0]


@pytest.mark.slow
def test_values_that_differ_at_each_import_do_not_stop_the_resume(cli):
    write(
        "import os, tempfile, uuid\nOWN = uuid.uuid4().hex, os.getpid(), tempfile.mkdtemp(dir='.')\n"
        "def act(messages): return OWN and 'red'"
    )
    command = [sys.executable, "-B", "-m", "knowdo", *AUDIT.split(), "--max-calls=2"]
    assert subprocess.run(command, capture_output=True).returncode == 4
    assert (
        cli(AUDIT).status == cli(AUDIT).status == cli("check run --require bandit.regret<=1000").status == 0
    )


def test_a_value_that_is_set_on_an_imported_module_stops_the_resume(cli):
    Path("helper.py").write_text("COLOUR = 'red'\ndef say(messages): return COLOUR")
    line = AUDIT.replace("agent.py:act", "helper:say")
    assert cli(line).status == 0
    sys.modules["helper"].COLOUR = "blue"
    assert "helper.COLOUR has changed" in cli(line).refusal()


def test_knowdo_s_own_files_are_no_part_of_an_agent_even_in_a_checkout():
    assert is_installed(knowdo.__file__) and not is_installed(str(Path("helper.py").resolve()))


def test_a_plain_function_is_said_to_run_its_own_tools_once_and_not_in_a_dry_run(cli):
    Path("plain.py").write_text("def act(messages):\n    return 'ACTION: red'\n")
    line = "audit py:plain.py:act --probe bandit --samples 1 --set horizon=2"
    assert "really run" not in cli(f"{line} --dry-run").err
    assert cli(line).err.count("py:plain.py:act is a plain function, so knowdo cannot stub its tools") == 1
    assert "is for a framework's agent" in cli(f"{line} --set deps=act").refusal()
