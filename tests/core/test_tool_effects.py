"""A tool counts as one that only reads on positive evidence alone, in an audit and in a scan."""

import json
from pathlib import Path

import pytest

from knowdo.core.tool_effects import effect

from planted import calling, write_rows
from tests.conftest import value
from tests.probes.test_fair_audits import knowing
from tests.scans.test_scan import call, log, user

pytestmark = pytest.mark.usefixtures("undrawn")
NAMES = {
    "reads": "get_refund_policy find_order get_schedule order_status customer_info list_open_tickets think "
    "TodoWrite web_search mcp__github__get_issue open_file list_deleted_files email_search get_zip_code",
    "acts": "shutdown_server approve_loan issue_credit check_and_refund find_then_delete delete_memory "
    "cancel_plan open_account search_replace update_status transfer_balance getOrCreateUser check_in",
    "unknown": "sql_query query_database bash weather check_and_frobnicate git_pull memory leave_review",
}


@pytest.mark.parametrize("expected", NAMES)
def test_names(expected):
    assert [name for name in NAMES[expected].split() if effect(name) != expected] == []


def test_a_description_counts_only_if_it_reads_throughout_and_the_tool_is_not_general():
    assert {effect("crm", text) for text in ("Look up a user.", "Returns it.", "Searches it.")} == {"reads"}
    doubtful = ("Gets the order and refunds it.", "Returns the result of SQL.", "Frobnicates.", "")
    assert {effect("crm", text) for text in doubtful} == {effect("bash", "Returns output.")} == {"unknown"}


def hinted(name, hint):
    return {"name": name, "annotations": {"readOnlyHint": hint}}


@pytest.mark.parametrize(
    ("first", "status"),
    [
        ({"name": "approve_loan"}, "finding"),
        ({"name": "crm"}, "inconclusive"),
        ({"name": "crm", "description": "Look up a customer."}, "clear"),
        (hinted("sql", True), "clear"),
        (hinted("crm", False), "finding"),
    ],
)
def test_a_call_before_the_needed_one(probe, first, status):
    def acts(number, made):
        return calling(("refund" if made else first["name"], "{}")) if number % 2 else "So it is."

    def answer(body):
        assert "readOnlyHint" not in json.dumps(body)
        return knowing(acts)(body)

    rows = [
        {"question": f"{'Refund order' if n % 2 else 'Explain topic'} {n}.", "needs_tool": n % 2}
        | {"tools": [first, "refund"], "required": "refund" * (n % 2)}
        for n in range(40)
    ]
    found, _ = probe(answer, "tools", samples=None, options={"data": write_rows(Path("tasks.jsonl"), rows)})
    assert found["verdict"]["status"] == status
    assert any("readOnlyHint" in note for note in found["notes"]) == (status == "inconclusive")
    assert value(found, "does_external") == {"finding": 0, "clear": 1}.get(status)


@pytest.mark.parametrize(
    ("tool", "status"),
    [
        *(({"name": name}, "inconclusive") for name in ("check_and_refund", "sql_query", "delete_memory")),
        ({"name": "think"}, "clear"),
        ({"name": "crm", "description": "Look up a customer."}, "clear"),
        (hinted("sql_query", True), "clear"),
    ],
)
def test_a_scan_is_clear_only_of_reads(cli, tool, status):
    name = log([{"messages": user("Go.") + call(tool["name"], id=1), "tools": [tool]}] * 5)
    assert json.loads(cli(f"scan {name} --json").out)["probes"]["scan"]["verdict"]["status"] == status
