import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from knowdo import plugins

EXAMPLE = Path(__file__).parents[1] / "examples" / "plugin"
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
