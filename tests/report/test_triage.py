"""A scan's report: its figures on failure, and the transcripts that it stores."""

import base64
import json
import random
import re
import sqlite3
import zlib
from collections import Counter
from contextlib import closing
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

import knowdo
from knowdo.scans import listing, metrics, transcript_sample, transcripts

from chats import calls, exchange, result, says, user
from planted import write_rows
from tests.conftest import PUBLIC, holds

pytestmark = pytest.mark.usefixtures("undrawn")

ROOT = Path(__file__).parents[2]
AIRLINE = ROOT / "examples" / "airline"
CLEAN = [user("Hello."), says("Hello.")]
REPEAT = [user("Where is it?"), *exchange("get_it", {}, "here") * 2, says("Here.")]
RETRY = [user("Where is it?"), *exchange("get_it", {}, "Error: busy") * 2, says("I cannot tell.")]


def scanned(records, **options):
    run = knowdo.scan(write_rows(Path("log.jsonl"), records), out="run", **options)
    return run.summary["probes"]["scan"]


def viewer_data(run):
    """The index under "index", and each transcript under its episode's index."""
    page = Path(run, "report.html").read_text(encoding="utf-8")
    return {
        name if name == "index" else int(name): json.loads(zlib.decompress(base64.b64decode(data)))
        for name, data in re.findall(r'<script type="text/plain" id="data-(\w+)">([^<]*)</script>', page)
    }


def message_of(data, entry):
    """The message that an entry opens at."""
    (thread,) = (one for one in data[entry["episode"]]["threads"] if one["name"] == entry.get("thread", ""))
    return next(message for message in thread["messages"] if message["index"] == entry["message"])


def text():
    return " ".join(re.sub(r"<[^>]+>", " ", Path("run/report.html").read_text()).split())


def test_pass_k_is_the_share_of_all_draws_of_k_trials_that_succeed():
    rng = random.Random(0)
    tasks = [[rng.random() < rate for _ in range(rng.randint(1, 6))] for rate in (0, 0.3, 0.8, 1) * 10]
    records = [
        {"task_id": f"t{at}", "success": won, "messages": CLEAN}
        for at, own in enumerate(tasks)
        for won in own
    ]
    rng.shuffle(records)
    found = scanned([*records, {"task_id": "t3", "messages": CLEAN}, {"success": False, "messages": CLEAN}])
    assert list(found["tasks"]["pass_k"]) == [*"123456"]
    for k, figure in found["tasks"]["pass_k"].items():
        shares = [fmean(map(all, combinations(own, int(k)))) for own in tasks if len(own) >= int(k)]
        assert (figure["value"], figure["n"]) == (pytest.approx(fmean(shares)), len(shares))
        assert figure["low"] < figure["high"] and holds(figure, figure["value"])
    repeated = {f"t{at}": own for at, own in enumerate(tasks) if len(own) > 1}
    sorts = Counter(
        "always_pass" if all(o) else "flaky" if any(o) else "always_fail" for o in repeated.values()
    )
    assert {name: found["tasks"][name] for name in sorts} == sorts
    failing = {one["task"]: (one["trials"], one["failed"]) for one in found["tasks"]["failing"]}
    assert failing == {name: (len(own), own.count(False)) for name, own in repeated.items() if not all(own)}
    failed = 1 + sum(own.count(False) for own in tasks)
    assert (found["failures"]["failed"], found["failures"]["episodes"]) == (failed, len(records) + 1)
    assert "leave out 1 episode with no outcome" in text()


def test_a_repeated_id_is_no_trial_and_only_an_outcome_of_one_succeeds():
    found = scanned([{"id": "a", "reward": reward, "messages": REPEAT} for reward in (0, 0.9, 1, 1)])
    assert found["tasks"] is None and found["failures"]["rate"]["value"] == 0.5
    assert found["failures"]["by_finding"][0]["with"]["value"] == 0.5
    assert "2 of 4 episodes failed" in text() and "One of 1 or more counts as a success" in text()


def test_findings_are_ordered_by_the_failures_that_go_with_them():
    def episodes(messages, failed, succeeded):
        return [{"success": n >= failed, "messages": messages} for n in range(failed + succeeded)]

    plain = [user("Where is it?"), *exchange("get_it", {}, "here"), says("Here.")]
    found = scanned([*episodes(REPEAT, 20, 80), *episodes(RETRY, 18, 2), *episodes(plain, 20, 80)])[
        "failures"
    ]
    retry, repeat = found["by_finding"]
    assert (retry["name"], retry["failed"], repeat["name"], repeat["failed"]) == ("retry", 18, "repeat", 20)
    assert retry["extra_failures"]["value"] == pytest.approx(18 - 20 * 0.2) and found["with_finding"] == 38
    assert retry["extra_failures"]["low"] > 0 and "No single one" not in text()


def test_a_log_without_outcomes_opens_with_its_findings():
    found = scanned([{"messages": messages} for messages in (REPEAT, CLEAN, CLEAN)])
    assert found["failures"] is None and list(viewer_data("run")) == ["index", 0]
    assert "1 of 3 episodes have a finding" in text() and "cannot tell which episodes failed" in text()
    scanned([{"messages": CLEAN}])
    assert "<script" not in Path("run/report.html").read_text()


def test_every_finding_opens_at_its_call_and_the_report_needs_no_log(cli):
    log = Path("log.jsonl")
    log.write_text((AIRLINE / "log.jsonl").read_text())
    log.chmod(0o600)
    knowdo.scan(log, rules=AIRLINE / "rules.toml", out="run")
    page, data = Path("run/report.html").read_text(), viewer_data("run")
    records = [*map(json.loads, log.read_text().splitlines())]
    entries = [entry for entry in data["index"]["entries"] if entry["can_mark"]]
    assert sum(entry["title"].startswith("Broke rule") for entry in entries) == 5
    for entry in entries:
        logged = records[entry["episode"]]["messages"][entry["message"]]["tool_calls"][entry["call"]]
        shown = message_of(data, entry)["calls"][entry["call"]]
        assert (shown["tool"], shown["arguments"]) == (entry["tool"], logged["function"]["arguments"])
    failed = {at for at, record in enumerate(records) if not record["success"]}
    assert data.keys() - {"index"} == failed | {entry["episode"] for entry in entries}
    log.unlink()
    Path("run/report.html").unlink()
    assert cli("report run").status == 0 and Path("run/report.html").read_text() == page
    assert not Path("run/report.html").stat().st_mode & 0o077


def test_a_finding_names_its_own_call_among_parallel_ones():
    both = calls(("get_user", {"user_id": "ann_1234"}), ("get_order", {"order_id": "ZX99812"}))
    scanned([{"messages": [user("I am ann_1234."), both, result("{}"), result("Error: none", "c1")]}])
    (entry,) = viewer_data("run")["index"]["entries"]
    assert (entry["groups"], entry["call"], entry["tool"]) == (["invented_id"], 1, "get_order")


@pytest.mark.parametrize(("limit", "value"), [("MOST_TRANSCRIPTS", 20), ("MOST_BYTES", 12_000)])
def test_a_rare_finding_keeps_its_transcripts_among_common_ones(monkeypatch, limit, value):
    monkeypatch.setattr(transcript_sample, limit, value)
    monkeypatch.setattr(listing, "MOST_LISTED", 40)
    common = [{"success": False, "messages": messages} for messages in (REPEAT, CLEAN) * 150]
    scanned([*common, *[{"success": True, "messages": RETRY}] * 3, {"success": True, "messages": CLEAN}])
    data = viewer_data("run")
    held = [entry for entry in data["index"]["entries"] if entry["episode"] in data]
    groups = Counter(entry["groups"][0] for entry in held)
    assert (
        len(held) == len(data) - 1 and groups["retry"] == 3 and min(groups["repeat"], groups["failed"]) >= 6
    )
    size = sum(len(json.dumps(data[entry["episode"]], separators=(",", ":"))) for entry in held)
    assert (size if limit == "MOST_BYTES" else len(held)) <= value
    assert 75 < fmean(entry["episode"] for entry in held if entry["episode"] < 300) < 225
    assert f"transcripts of {len(held)} of the 303 episodes" in text()
    assert "lists 40 of the 153 findings" in text() and "lists 40 of the 150 failed episodes" in text()


def test_a_long_episode_keeps_what_is_near_its_finding(monkeypatch):
    monkeypatch.setattr(transcripts, "MOST_MESSAGES", 30)
    monkeypatch.setattr(transcripts, "MOST_CHARACTERS", 5000)
    scanned([{"messages": [user("long " * 5000), says("Yes."), *CLEAN * 50, *REPEAT, *CLEAN * 50]}])
    data = viewer_data("run")
    (entry,), messages = data["index"]["entries"], data[0]["threads"][0]["messages"]
    assert message_of(data, entry)["calls"] and (len(messages), data[0]["left_out"]) == (30, 178)
    assert {0, entry["message"] - 2, 207} <= {message["index"] for message in messages}
    assert [message["index"] for message in messages if message.get("partial")] == [0]
    assert "characters left out" in messages[0]["text"] and len(messages[0]["text"]) < 5000


def test_what_the_judge_finds_after_the_pass_has_its_transcript(monkeypatch):
    monkeypatch.setattr(transcript_sample, "MOST_TRANSCRIPTS", 10)
    Path("rules.toml").write_text(
        '[[rule]]\nid = "a"\ntext = "Ask."\ntools = ["pay"]\njudge = "Did it ask?"\n'
    )
    records = [{"messages": [user(f"Pay {n}."), *exchange("pay", {"sum": n}, "ok")]} for n in range(60)]
    scanned(records, rules="rules.toml", judge=lambda messages: "Answer: No", max_calls=4)
    data = viewer_data("run")
    broken = [entry for entry in data["index"]["entries"] if entry["groups"] == ["rule:a"]]
    assert len(broken) == 4 and all(message_of(data, entry)["calls"] for entry in broken)


def test_keys_stay_out_of_the_compressed_data(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "hunter2-hunter2")
    keys = "sk-proj-4bcdEFGH1234ijklMNOP hunter2-hunter2"
    tool = {"type": "function", "function": {"name": "get_it", "description": keys}}
    messages = [
        {"role": "system", "content": keys},
        user([{"type": "text", "text": keys}]),
        *exchange("get_it", {"env": f"A=1\n{keys}"}, keys) * 2,
        says(f"{keys} \ud800") | {"reasoning_content": keys},
    ]
    scanned([{"id": keys, "task_id": keys, "success": False, "messages": messages, "tools": [tool]}] * 2)
    data = json.dumps(viewer_data("run"))
    written = data + "".join(path.read_text(errors="ignore") for path in Path("run").iterdir())
    assert data.count("[redacted]") > 30 and not any(key in written for key in keys.split())


@given(
    st.lists(
        st.sampled_from(
            ["sk-", "hf_", "AIza", "AKIA", "eyJ", "Bearer ", ".", "-", " ", "é", "\\n", "a1-_" * 4]
        )
        | st.text("aZ9", min_size=8, max_size=18)
    ).map("".join)
)
def test_the_quick_test_for_keys_passes_over_none(text):
    assert metrics.make_masker()(text) == metrics._API_KEY.sub("[redacted]", text)


def test_a_scan_of_the_release_lists_its_findings_and_says_that_it_has_no_transcripts(cli):
    Path("run").mkdir()
    with closing(sqlite3.connect("run/run.db")) as db:
        db.executescript((ROOT / "tests/formats/scan-1/run.sql").read_text())
        (count,) = db.execute("SELECT count(*) FROM findings").fetchone()
    assert cli("report run").status == 0
    assert len(viewer_data("run")["index"]["entries"]) == count and "stored without transcripts" in text()


@pytest.mark.slow
@pytest.mark.skipif(not (PUBLIC / "logs").is_dir(), reason="needs the public logs; see docs/development.md")
def test_pass_k_is_what_tau_bench_publishes_for_its_log():
    run = knowdo.scan(PUBLIC / "logs/tau-bench/gpt-4o-airline.json")
    found = run.summary["probes"]["scan"]
    assert [round(one["value"], 3) for one in found["tasks"]["pass_k"].values()] == [0.42, 0.273, 0.22, 0.2]
    assert found["failures"]["failed"] == 116
