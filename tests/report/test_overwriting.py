"""No command replaces a file that is not its own earlier output."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from toys import QUIET, message, toy

AUDIT = "audit baseline:greedy --probe bandit --samples 4 --set horizon=4"
FIX = "fix baseline:greedy --probe bandit --samples 4 --set horizon=12 --with try-all"
RULE = "--require bandit.coverage>=0"
SUPPORT = Path(__file__).parents[2] / "examples" / "support.jsonl"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def runs(cli, undrawn):
    for name in "abc":
        assert cli(f"{AUDIT} --out {name}").status == 0


@pytest.mark.slow
def test_a_comparison_is_replaced_only_by_one_of_the_same_runs(cli, runs):
    assert cli("compare a b --out both").status == 0
    before = contents("both")
    for line in (AUDIT, FIX, f"{AUDIT} --sweep arms=2,3", f"scan {SUPPORT}"):
        assert "holds the results of knowdo compare" in cli(f"{line} --out both").refusal()
    assert "a comparison of other runs" in cli("compare a c --out both").refusal()
    assert contents("both") == before
    assert cli("compare a b --out both").status == 0


@pytest.mark.parametrize("name", ["report.html", "summary.json"])
def test_a_users_file_in_the_folder_is_kept(cli, runs, name):
    Path("mine").mkdir()
    Path("mine", name).write_text('{"comparisons": "mine"}')
    before = contents("mine")
    for line in (AUDIT, FIX, f"{AUDIT} --sweep arms=2,3", f"scan {SUPPORT}", "compare a b"):
        assert f"would replace {Path('mine', name)}" in cli(f"{line} --out mine").refusal()
    assert contents("mine") == before
    Path("mine", name).rename("mine/notes.txt")
    assert cli(f"{AUDIT} --out mine").status == 0


def test_fix_keeps_a_configuration_that_the_user_wrote_or_edited(cli, undrawn):
    (own := Path("guard.toml")).write_text("format = 1\n")
    assert "would replace guard.toml" in cli(f"{FIX} --out .").refusal()
    assert own.read_text() == "format = 1\n"
    assert [cli(f"{FIX} {more} --out fix").status for more in ("", "--set concurrency=2")] == [0, 0]
    edited = (written := Path("fix/guard.toml")).read_text() + "[guard]\nholdout = 0.2\n"
    written.write_text(edited)
    assert "was edited" in message(cli(f"{FIX} --out fix")) and written.read_text() == edited


def test_fix_runs_again_over_the_first_releases_configuration_and_leaves_it(cli, undrawn):
    assert cli(f"{FIX} --out fix").status == 0
    lines = (written := Path("fix/guard.toml")).read_text().splitlines(keepends=True)
    written.write_text(old := "".join(line for line in lines if not line.startswith(("seed =", "#"))))
    assert cli(f"{FIX} --out fix").status == 0 and written.read_text() == old


@pytest.mark.parametrize("name", ["notes.csv", "notes.jsonl"])
def test_a_scan_exports_only_over_its_own_export(cli, undrawn, name):
    Path(name).write_text("mine\n")
    assert "no export of a scan" in cli(f"scan {SUPPORT} --export {name}").refusal()
    assert Path(name).read_text() == "mine\n"
    assert [cli(f"scan {SUPPORT} --export new-{name}").status for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("name", ["found.csv", "found.items.jsonl"])
def test_an_export_that_was_edited_is_kept(cli, undrawn, name):
    assert cli(line := f"scan {SUPPORT} --export found.csv").status == 0
    Path(name).write_bytes(edited := b"".join(Path(name).read_bytes().splitlines(keepends=True)[:-1]))
    assert f"{name}, which was edited" in cli(line).refusal() and Path(name).read_bytes() == edited
    Path(name).unlink()
    assert cli(line).status == 0


def test_a_baseline_of_an_earlier_release_is_graded_again_as_the_refusal_says(cli, undrawn):
    Path("agent.py").write_text("def act(messages, tools=None): return 'Answer: no'")
    line = "audit py:agent.py:act --probe tools --samples 4 --out"
    assert cli(f"{line} old").status == cli(f"{line} new").status == 0
    with closing(sqlite3.connect("old/run.db")) as db, db:
        db.execute("UPDATE meta SET value = json_set(value, '$.probes.tools.version', 1) WHERE name = 'plan'")
    said = cli("compare old new").refusal()
    assert "old was made by an earlier release" in said and "Repeat its audit with --out old" in said
    assert cli(f"{line} old").status == cli("compare old new").status == 0


@pytest.mark.parametrize("option", ["--junit", "--markdown"])
def test_check_replaces_only_a_checks_result(cli, runs, option):
    Path("result").touch()
    assert [cli(f"check a {RULE} {option} result").status for _ in range(2)] == [0, 0]
    theirs = '<?xml version="1.0"?><testsuites><testsuite name="pytest"/></testsuites>'
    for text in (theirs, "### knowdo check: pass\n\nAnd my own notes.\n"):
        Path("result").write_text(text)
        for run in ("a", "absent"):
            assert "other than a check's result" in cli(f"check {run} {RULE} {option} result").refusal()
        assert Path("result").read_text() == text
    assert "the same file" in cli(f"check a {RULE} --junit one --markdown one").refusal()


@pytest.mark.slow
def test_charts_replace_no_other_picture(cli, runs):
    assert [cli("report a --charts charts").status for _ in range(2)] == [0, 0]
    min(Path("charts").iterdir()).unlink()
    max(Path("charts").iterdir()).write_text("<svg>retouched</svg>")
    before = contents("charts")
    assert "holds another picture" in cli("report a --charts charts").refusal()
    assert contents("charts") == before


@pytest.mark.slow
def test_lessons_are_exported_over_nothing_but_themselves(cli):
    line = f"train sft {toy()} --world bandit --set horizon=3 {QUIET} --json --export set.jsonl --steps"
    first, again = (json.loads(cli(line, 2).out)["conversations"] for _ in range(2))
    before = Path("set.jsonl").read_text()
    assert first == again == before.count("\n")
    for steps in (1, 3):
        assert "would replace set.jsonl" in cli(line, steps).refusal()
    assert Path("set.jsonl").read_text() == before


@pytest.mark.slow
def test_running_a_training_again_takes_nothing_from_its_report(cli, undrawn):
    line = f"train sft {toy()} --world tictactoe --set ability=false --out out --steps"
    assert cli(f"{line} 1 --set test_samples=2").status == 0
    before = contents("out")
    for more in ("test_samples=0", "test_samples=1", "test_samples=2 --set test_seed=1"):
        assert "would lose" in message(cli(f"{line} 1 --set {more}"))
    assert contents("out") == before
    assert cli(f"{line} 1 --set test_samples=3").status == cli(f"{line} 2 --set test_samples=0").status == 0
