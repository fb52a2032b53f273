"""`scan --dry-run` shows how logs are read, and a call that was not read keeps a scan from being clear."""

import json
from pathlib import Path

import pytest

from tests.scans.test_scan import call, log, lookups, reply, scanned, user
from tests.traces import exports
from tests.traces.test_exports import talk

pytestmark = pytest.mark.usefixtures("undrawn")


def test_a_dry_run_counts_as_the_scan_does_and_stores_nothing(cli):
    log([*exports.langsmith([talk(0, 1)]), {"note": "Restarted."}], "runs.jsonl")
    Path("table.csv").write_text("episode,action,reward\n1,a,1\n1,b,0\n2,a,1\n2,,1\n")
    done = cli("scan runs.jsonl table.csv --dry-run --json --out run --judge openai:none")
    assert done.status == 0 and sorted(path.name for path in Path().iterdir()) == ["runs.jsonl", "table.csv"]
    found = json.loads(done.out)
    assert [(file["formats"], *file["counts"].values()) for file in found["files"]] == [
        (["LangSmith"], 1, 4, 3),
        (["decision table"], 2, 3, 0),
    ]
    records = {"total": 14, "used": 10, "skipped": {"chain span": 2}, "unread": 2, "unread_calls": 0}
    scan = scanned("runs.jsonl", "table.csv")
    assert found["records"] == scan["records"] == records
    assert found["counts"].items() <= scan["counts"].items()
    first, result = found["episode"]["messages"][2:4]
    assert (first["decision"], first["calls"][0]) == (1, {"tool": "find", "arguments": '{"order": 0}'})
    assert (result["tool"], result["text"]) == ("find", '{"status": "open"}')


def test_logged_text_cannot_control_the_terminal_or_leak_a_key(cli):
    key = "sk-proj-" + "a1B2" * 12
    log([{"messages": user(f"\x1b[2J[red]Use\x07 {key}") + call("pay", token=key) + reply("Paid.")}])
    for flag in ("", "--json"):
        shown = cli(f"scan log.jsonl --dry-run {flag}").out
        assert "[red]Use" in shown and "pay" in shown and "[redacted]" in shown
        assert not {"\x1b", "\x07"} & set(shown) and "a1B2" not in shown


def test_one_unread_call_keeps_a_scan_from_being_clear():
    good = list(lookups(100, 0))
    assert scanned(log([*good, {"note": "Restarted."}]))["verdict"]["status"] == "clear"
    verdict = scanned(log([*good, {"step": {"tool": "refund", "arguments": {"order": 7}}}]))["verdict"]
    assert verdict["status"] == "inconclusive" and "log.jsonl, line 101" in verdict["headline"]
