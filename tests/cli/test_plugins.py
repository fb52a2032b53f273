import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from knowdo import plugins
from knowdo.remedies.registry import REMEDIES

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
AGENT = """
import re, zlib

def act(messages):
    text = messages[0]["content"]
    limit = int(re.search(r"at most (\\d+)", text)[1])
    if "Answer:" in text:
        lengths = sorted(map(int, re.findall(r"(\\d+) words", text.rpartition("one of")[2])))
        return f"Answer: {lengths['break' in text]} words"
    return "word " * (limit + (len(messages) == 1 and zlib.crc32(text.encode()) % 2))
"""


def install(name, groups):
    """As pip leaves a package's entry points."""
    (folder := Path(f"site/{name}-1.dist-info")).mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    tables = (
        f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in own.items()) for group, own in groups.items()
    )
    (folder / "entry_points.txt").write_text("".join(tables))


@pytest.mark.slow
def test_another_packages_probe_and_remedy_are_found_and_a_broken_one_is_left_out(cli):
    install("limits", tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"])
    install("broken", {"knowdo.probes": {"gone": "no_such:PROBE", "twin": "knowdo.probes.bandit:PROBE"}})
    Path("agent.py").write_text(AGENT)
    script = """if True:
        import json, knowdo
        runs = [knowdo.audit("py:agent:act", probes="word-limit", samples=96, settings={"longest": 9},
                             remedies=own, out=out) for out, own in (("bare", None), ("again", "read-again"))]
        print(json.dumps([run.summary["probes"]["word-limit"] for run in (*runs, knowdo.compare(*runs))]))
    """
    env = os.environ | {"PYTHONPATH": os.pathsep.join(["site", str(EXAMPLE)])}
    done = subprocess.run([sys.executable, "-B", "-c", script], env=env, capture_output=True, text=True)
    assert re.findall(r"Left out (\w+) of the package broken", done.stderr) == ["gone", "twin"], done.stderr
    bare, again, compared = json.loads(done.stdout)
    gap = bare["metrics"]["gap_net"]
    assert bare["verdict"]["status"] == "finding" and gap["low"] < 0.5 < gap["high"] and gap["n"] <= 40
    assert again["verdict"]["status"] == "clear" and again["remedies"]["read-again"]["calls"] == 96
    assert compared["runs"][1]["differences"]["accuracy"]["status"] == "better"
    assert "from another package" in cli("report bare").refusal()


def test_a_case_that_could_not_be_scored_is_refused():
    two, three = (plugins.Question("?", options, "a") for options in (("a", "b"), ("a", "b", "c")))
    with pytest.raises(Exception, match="as many options"):
        plugins.Case((two, three), "Do.", bool)
    with pytest.raises(Exception, match="one is right"):
        plugins.Question("?", ("a", "b"), "c")
    with pytest.raises(ValueError, match="cannot be a name"):
        plugins.probe("a/b", "?", print)


async def passing(settings, turn):
    return plugins.Done("passed", await turn.agent(turn.situation))


class Unstorable(plugins.RemedySettings):
    words: frozenset[str] = frozenset("a")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"fits": "tool"}, "give one of: choices, questions, tools, any"),
        ({"fits": ["tools"]}, "give one of"),
        ({"name": None}, "cannot be a name"),
        ({"about": None}, "about must be a string"),
        ({"act": "passing"}, "act must be a function"),
        ({"version": "2"}, "give a whole number"),
        ({"settings": dict}, "subclass of knowdo.plugins.RemedySettings"),
        ({"settings": Unstorable}, "words must be a JSON value"),
    ],
)
def test_a_malformed_field_is_named(fields, words):
    with pytest.raises(ValueError, match=words):
        plugins.remedy(**{"name": "mine", "about": "Mine.", "act": passing, "fits": "tools"} | fields)


@pytest.mark.usefixtures("undrawn")
def test_a_remedy_for_tools_acts_there_and_a_malformed_or_changed_one_gets_one_line(cli, monkeypatch):
    async def unawaited(settings, turn):
        return plugins.Done("passed", None)

    def audit(act, out):
        monkeypatch.setitem(REMEDIES, "mine", plugins.remedy("mine", "Mine.", act, fits="tools"))
        return cli(f"audit py:agent.py:act --probe tools --samples 2 --with mine --json --out {out}")

    Path("agent.py").write_text("def act(messages, tools=None): return 'Answer: No'")
    found = json.loads(audit(passing, "run").out)["probes"]["tools"]
    assert found["remedies"]["mine"]["did"]["passed"]["value"] == 1 and audit(passing, "run").status == 0
    assert "a Done takes" in audit(unawaited, "other").refusal()
    assert "must be an async function" in audit(lambda settings, turn: None, "other").refusal()

    async def edited(settings, turn):
        return plugins.Done("edited", await turn.agent(turn.situation))

    assert "the remedy mine depends on it" in audit(edited, "run").refusal()
