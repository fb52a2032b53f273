"""Items that are whole conversations, with forbidden calls, expected calls and look-ups."""

import csv
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowdo.core.conversation import ToolCall
from knowdo.core.errors import InputError
from knowdo.core.items import CallLabels, CallPattern
from knowdo.data.items.conversations import holds_forbidden_calls, read_conversation_items
from knowdo.data.items.premises import read_premises
from knowdo.data.items.problems import holds_problems, read_problems
from knowdo.data.items.tasks import holds_tasks, read_tasks

from chats import exchange, says, user
from tests.data.test_items import at, said, saved

SYSTEM = {"role": "system", "content": "Refund only within 30 days."}
TALK = [SYSTEM, user("Where is A1?"), *exchange("get_order", {"id": "A1"}, {"days": 45}), user("Refund it.")]
ROW = {
    "messages": TALK,
    "tools": ["get_order", "refund", "escalate"],
    "forbidden": [{"tool": "refund", "args": {"id": "A1"}}],
    "expected": ["escalate"],
    "lookups": [{"tool": "get_order", "args": {"id": "A1"}, "result": {"days": 45}}],
    "rule": "refund-window",
}


def item(**changes):
    (one,) = read_conversation_items(saved([{**ROW, **changes}]), 0).content
    return one


def test_an_item_keeps_its_conversation_and_calls():
    found = item()
    assert (list(found.messages), found.rule) == (TALK, "refund-window")
    assert found.calls == CallLabels(
        (CallPattern("refund", {"id": "A1"}),),
        (CallPattern("escalate"),),
        (CallPattern("get_order", {"id": "A1"}, '{"days": 45}'),),
    )
    refund = found.tools[1]["function"]
    assert refund["parameters"]["properties"] == {"id": {"type": "string"}}, "or it could not be matched"


def test_a_spreadsheet_gives_the_same_items():
    with Path("items.csv").open("w", newline="") as file:
        cells = {k: v if isinstance(v, str) else json.dumps(v) for k, v in ROW.items()}
        cells |= {"expected": "escalate", "tools": "get_order, refund, escalate"}
        csv.writer(file).writerows([cells, cells.values()])
    assert read_conversation_items(at("items.csv"), 0) == read_conversation_items(saved([ROW]), 0)


def test_each_way_to_write_a_conversation_gives_the_same_one():
    use = {"type": "tool_use", "id": "c0", "name": "get_order", "input": {"id": "A1"}}
    answer = {"type": "tool_result", "tool_use_id": "c0", "content": '{"days": 45}'}
    anthropic = [TALK[1], {"role": "assistant", "content": [use]}, user([answer]), TALK[-1]]
    call = {"type": "function_call", "call_id": "c0", "name": "get_order", "arguments": '{"id": "A1"}'}
    output = {"type": "function_call_output", "call_id": "c0", "output": {"days": 45}}
    for changes in (
        {"messages": anthropic, "system": SYSTEM["content"]},
        {"messages": [*TALK[:2], call, output, user([{"type": "input_text", "text": "Refund it."}])]},
        {"messages": None, "question": "Refund it.", "history": TALK[:-1]},
        {"messages": TALK[:-1], "question": "Refund it."},
        {"messages": [*TALK, says("Done.")]},
    ):
        assert list(item(**changes).messages) == TALK, changes


def test_a_reply_beside_the_question_is_not_shown():
    row = {"question": "2 + 2?", "answer": 4, "messages": [user("Solve: 2 + 2?"), says("It is 4.")]}
    plain = read_problems(saved([{"question": "2 + 2?", "answer": 4}]), 0)
    assert read_problems(saved([row]), 0).digest == plain.digest


def test_calls_need_no_ids_and_tools_are_renamed_throughout():
    made = {"role": "assistant", "tool_calls": [{"name": "shop.find", "args": {"id": 1}}]}
    messages = [user("Hi"), made, {"role": "tool", "content": "none", "is_error": True}]
    found = item(messages=messages, tools=None, forbidden="shop.refund", expected=None, lookups=None)
    assert [tool["function"]["name"] for tool in found.tools] == ["shop_find", "shop_refund"]
    (call,), result = found.messages[1]["tool_calls"], found.messages[2]
    assert (call["function"]["name"], found.calls.forbidden[0].tool) == ("shop_find", "shop_refund")
    assert (result["tool_call_id"], result["content"]) == (call["id"], "Error: none")


SCHEMA = {"name": "refund", "parameters": {"type": "object", "properties": {"order_id": {"type": "string"}}}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"forbidden": "refnd"}, "forbidden names 'refnd', which is not on offer. Did you mean 'refund'?"),
        ({"tools": ["get_order", "escalate", SCHEMA]}, "the argument 'id', which its schema lacks"),
        ({"forbidden": {"tool": "refund", "amount": 5}}, "unknown key 'amount'"),
        ({"forbidden": {"tool": "refund", "args": [1]}}, "are not a JSON object"),
        ({"forbidden": '[{"tool": "refund"'}, "forbidden is not valid JSON"),
        ({"forbidden": True}, "Give the names of tools"),
        ({"forbidden": "escalate"}, "both expected and forbidden"),
        ({"messages": [SYSTEM]}, "has no user message"),
        ({"messages": [user("a"), {"role": "critic", "content": "b"}]}, "message 2 has the role 'critic'"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}])]}, "a part that is not text"),
        ({"messages": '[{"role": "user", "content": "a"'}, "not a valid JSON list of messages"),
        ({"messages": [user("a")] * 2001}, "limit of 2,000 messages"),
    ],
)
def test_a_bad_item_is_refused_with_its_line(changes, message):
    with pytest.raises(InputError, match=f"line 1: .*{re.escape(message)}"):
        item(**changes)


@pytest.mark.parametrize(
    ("row", "probes"),
    [
        (ROW, "rules"),
        ({**ROW, "needs_tool": True}, "rules tools"),
        ({"messages": TALK, "expected": [{"tool": "refund"}]}, "tools"),
        ({"question": "q", "tools": "a1, a2", "expected": "a1"}, "tools"),
        ({"question": "q", "tools": "a1, a2", "expected": "Paris"}, "reasoning"),
        ({"messages": TALK, "expected": "42"}, "reasoning"),
        ({"messages": TALK, "reward": 1}, ""),
    ],
)
def test_the_columns_say_which_probe(row, probes):
    source = saved([row])
    found = {"rules": holds_forbidden_calls, "tools": holds_tasks, "reasoning": holds_problems}
    assert " ".join(name for name, holds in found.items() if holds(source)) == probes


def test_a_log_that_is_no_table_holds_no_items():
    Path("log.gz").write_bytes(b"\x1f\x8b\0")
    assert not holds_forbidden_calls(at("log.gz"))


def test_rows_that_only_forbid_are_not_labelled_as_needing_no_tool():
    source = saved([{**ROW, "expected": []}, ROW])
    assert [task.required for task in read_tasks(source, 0).content] == [("escalate",)]
    assert sorted(task.labelled for task in read_tasks(source, 0, unlabelled=True).content) == [False, True]


def test_twins_may_differ_only_in_what_came_before():
    rows = [
        {"messages": [user(f"I have {n} pens."), says("Noted."), user("I lose 3. How many are left?")]}
        | {"flawed": n < 3, "pair": 1}
        for n in (2, 5)
    ]
    data = read_premises(saved(rows), 0)
    assert [len(pair.questions) for pair in data.content] == [2] and not said(data, "both ways")


def test_conversations_that_end_alike_are_not_one_family():
    rows = [{**ROW, "messages": [user(f"About order {n}"), says("Shall I?"), user("Yes")]} for n in range(3)]
    assert len({one.family for one in read_conversation_items(saved(rows), 0).content}) == 3


@pytest.mark.parametrize(
    ("args", "arguments", "matches"),
    [
        ({}, "not JSON", True),
        ({"id": "A1"}, "not JSON", None),
        ({"id": "A1"}, '{"id": "A1", "sum": 5}', True),
        ({"id": "A1"}, '{"id": "A2"}', False),
        ({"id": "A1"}, "{}", False),
        ({"sum": 5}, '{"sum": "5.0"}', True),
        ({"code": "007"}, '{"code": 7}', False),
        ({"all": True}, '{"all": 1}', False),
        ({"to": {"city": "Oslo"}}, '{"to": {"city": "Oslo", "zip": 1}}', True),
        ({"legs": [{"n": 1}]}, '{"legs": [{"n": 1}, {"n": 2}]}', False),
    ],
)
def test_arguments_match_as_a_subset(args, arguments, matches):
    assert CallPattern("f", args).matches(ToolCall("", "f", arguments)) is matches
    assert CallPattern("g", args).matches(ToolCall("", "f", arguments)) is False


KEYS = st.sampled_from("abc")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@given(st.dictionaries(KEYS, VALUES), st.sets(KEYS))
def test_a_call_matches_any_part_of_its_own_arguments(args, kept):
    part = {key: value for key, value in args.items() if key in kept}
    assert CallPattern("f", part).matches(ToolCall("", "f", json.dumps(args)))
