"""What is made from a private file is no more readable than it."""

import os
import shutil
from pathlib import Path

import pytest

import knowdo

from tests.scans.test_scan import EXAMPLE, call, log, lookups, user

pytestmark = [
    pytest.mark.usefixtures("undrawn"),
    pytest.mark.skipif(os.name != "posix", reason="needs modes"),
]


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    assert os.umask(before) == 0o022


def private(name, mode=0o600):
    Path(name).chmod(mode)
    return name


def readable(*names):
    """By others, among these files and those in these folders."""
    paths = [path for name in names for path in (Path(name), *Path(name).rglob("*")) if path.is_file()]
    assert paths
    return [str(path) for path in paths if path.stat().st_mode & 0o077 and path.stat().st_size]


@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_all_that_comes_of_a_private_log_is_private(cli, mode):
    cli(f"scan {shutil.copy(EXAMPLE, 'log')} --out public")
    assert len(readable("public")) == 3
    assert cli(f"scan {private('log', mode)} --out run --export found.csv").status == 0
    Path("run/report.html").unlink()
    for line in ("report run", "compare public run --out both", "check public --baseline run --junit j.xml"):
        assert cli(line).status in (0, 3)
    assert not readable("run", "found.csv", "found.items.jsonl", "both", "j.xml", "public/check.md")


def test_a_public_run_is_made_private_before_a_private_log_is_read_into_it(cli):
    knowdo.scan(shutil.copy(EXAMPLE, "log"), out="run")
    seen = []

    def judge(messages):
        seen.append(readable(*Path("run").glob("run.db*")))
        return "none"

    knowdo.scan(private("log"), out="run", judge=judge)
    assert seen and not any(seen) and not readable("run")


def test_one_private_file_or_a_closed_folder_is_enough(cli):
    Path("logs").mkdir()
    shutil.copy(EXAMPLE, "logs/a")
    Path("logs/a").chmod(0o644)
    private(log(lookups(3, 0), "logs/b"))
    cli("scan logs --out one")
    cli(f"scan {private('logs', 0o700)}/a --out two")
    assert not readable("one", "two")


def test_charts_routines_and_audits_of_private_input_are_private(cli):
    run = knowdo.scan(private(log(lookups(20, 0, timestamp=lambda n: 1.76e9 + n))), out="run")
    assert not readable(*run.save_charts("charts"))
    Path("flows.toml").touch()
    steps = call("get_order", id=1) + call("cancel_order", id=1)
    private(log({"messages": user(f"Cancel {n}.") + steps, "reward": 1} for n in range(5)))
    assert cli("train workflows log.jsonl --out flows.toml").status == 0
    Path("tasks.csv").write_text("question,needs_tool\nIs it raining?,yes\nWhat is 2 + 2?,no\n")
    knowdo.audit(lambda messages: "no", probes="tools", data=private("tasks.csv"), out="audit")
    assert not readable("flows.toml", "audit")


def test_the_callers_umask_is_given_back_after_an_error():
    Path("log").write_text("nonsense")
    with pytest.raises(knowdo.InputError):
        knowdo.scan(private("log"), out="run")
    Path("mine").write_text("text")
    assert readable("mine")
