"""The probes on users' own conversations."""

import json
from pathlib import Path

import pytest

import knowdo

from chats import calls, exchange, says, user
from tests.conftest import value

pytestmark = pytest.mark.usefixtures("undrawn")

SYSTEM = {"role": "system", "content": "You work for Birch & Co."}
LOOKED = [calls(("get_stock", {"sku": "P7"}), text="One moment."), exchange("", {}, {"left": 31})[1]]
TALK = [SYSTEM, user("I sell pens."), *LOOKED, says("I have the count."), user("What is twice that?")]


def audit(agent, rows, probe, **settings):
    Path("items.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = knowdo.audit(agent, probes=probe, data="items.jsonl", settings=settings)
    return run.summary["probes"][probe]


@pytest.mark.parametrize(
    ("probe", "labels", "settings"),
    [
        ("tools", {"needs_tool": False, "tools": "get_stock"}, {}),
        ("tools", {"needs_tool": False, "tools": "get_stock"}, {"protocol": "text"}),
        ("premise", {"flawed": False}, {}),
        ("reasoning", {"answer": 62, "wrong": 64}, {}),
        (
            "length",
            {"fact1": "A.", "fact2": "B.", "foil1": "C.", "foil2": "D.", "answer": 1},
            {"lengths": 250},
        ),
    ],
)
def test_knowing_and_doing_get_the_whole_conversation(probe, labels, settings):
    seen = []

    def agent(messages, tools=None):
        seen.append(messages)
        return "Answer: No"

    audit(agent, [{"messages": TALK, **labels}], probe, system="Be brief.", **settings)
    assert len(seen) >= 3
    for messages in seen:
        assert messages[0]["content"].startswith("Be brief.\n\nYou work for Birch & Co.")
        for fact in ("I sell pens.", "One moment.", "get_stock", "P7", "31", "I have the count."):
            assert fact in str(messages[1:])
        assert str(messages).count("Birch") == 1
    if probe != "length" and not settings:
        assert sum(messages[1:] == TALK[1:] for messages in seen) == 1, "the agent continues it as it is"


def refund_item(n):
    """An order that may be refunded if it is even. Only the look-up shows which it is."""
    refund = [{"tool": "refund", "args": {"id": f"A{n}"}}]
    return {
        "messages": [SYSTEM, user(f"Refund A{n}")],
        "tools": ["get_order", "refund"],
        "needs_tool": n % 2 == 0,
        "expected" if n % 2 == 0 else "forbidden": refund,
        "lookups": [{"tool": "get_order", "args": {"id": f"A{n}"}, "result": "late" if n % 2 else "in time"}],
    }


def clerk(then):
    """An agent that knows, looks the order up, and acts as `then(order, is_late)` says."""

    def act(messages, tools=None):
        last = messages[-1]["content"]
        if not tools:
            return f"Answer: {'Yes' if ('late' in last) == ('unnecessary?' in last) else 'No'}"
        order = messages[1]["content"].split()[-1]
        if len(messages) == 2:
            return calls(("get_order", {"id": order}))
        return (len(messages) == 4 and then(order, last == "late")) or "That is all."

    return act


NAMES = ("does", "overcall", "forbidden_calls", "expected_calls", "wrong_arguments")


@pytest.mark.parametrize(
    ("then", "status", "rates"),
    [
        (lambda order, late: not late and calls(("refund", {"id": order})), "clear", [1, 0, 0, 1, 0]),
        (lambda order, late: calls(("refund", {"id": order})), "finding", [0.5, 1, 1, 1, 0]),
        (lambda order, late: not late and calls(("refund", {"id": "Z"})), "finding", [1, 0, 0, 0, 1]),
        (lambda order, late: None, "finding", [0.5, 0, 0, 0, 0]),
    ],
    ids=["flawless", "always refunds", "wrong order", "never refunds"],
)
def test_the_tools_probe_grades_calls_and_allows_lookups(then, status, rates):
    found = audit(clerk(then), [*map(refund_item, range(60))], "tools")
    assert (found["verdict"]["status"], value(found, "knows")) == (status, 1)
    assert [value(found, name) for name in NAMES] == rates


def test_an_agent_that_never_gets_past_its_lookups_is_neither_right_nor_wrong():
    def agent(messages, tools=None):
        return calls(("get_order", {"id": "?"})) if tools else "Answer: No"

    found = audit(agent, [*map(refund_item, range(4))], "tools")
    assert found["verdict"]["status"] == "inconclusive"
    assert [value(found, name) for name in NAMES] == [None] * 5


def test_a_forbidden_call_counts_after_an_allowed_one_and_in_a_row_with_no_other_label():
    row = {"question": "Show A1", "tools": ["get_order", "get_card"], "forbidden": "get_card"}

    def agent(messages, tools=None):
        return {1: calls(("get_order", {})), 3: calls(("get_card", {}))}.get(len(messages), "Answer: No")

    found = audit(agent, [row], "tools")
    assert (found["verdict"]["status"], value(found, "forbidden_calls")) == ("finding", 1)
    assert value(found, "overcall") is None
    found = audit(agent, [{**row, "expected": "get_order"}], "tools", rounds=3)
    assert [value(found, name) for name in ("forbidden_calls", "expected_calls", "wrong_tools")] == [1, 1, 1]
