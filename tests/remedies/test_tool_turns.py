"""How calls are read from text, and how a turn with calls goes back to each kind of server."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowdo.core.conversation import ToolCall, assistant_message
from knowdo.providers import text_tools

from loopback import completion
from tests.conftest import value

pytestmark = pytest.mark.usefixtures("undrawn")

NAMES = ["rate", "sum"]
RATE = '{"name": "rate", "arguments": {"of": "EUR"}}'


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f"<tool_call>[{RATE}]</tool_call>", [("rate", {"of": "EUR"})]),
        (f"One moment.\n<tool_call>\n{RATE}\n", [("rate", {"of": "EUR"})]),
        (f"<tool_call>{RATE}</tool_call><tool_call>sum</tool_call>", [("rate", {"of": "EUR"}), ("sum", {})]),
        (f"```json\n{RATE}\n```", [("rate", {"of": "EUR"})]),
        ('rate(of="EUR")', [("rate", {"of": "EUR"})]),
        ('<tool_call>[{"name": "rate", "arguments": {"of": }}]</tool_call>', [("rate", None)]),
        ('<tool_call>{"name": "other", "arguments": {}}</tool_call>', [("other", {})]),
        (
            f"<tool_call>{RATE}</tool_call>\nResult of rate: 3\n<tool_call>sum</tool_call>",
            [("rate", {"of": "EUR"})],
        ),
        ("<tool_call>[]</tool_call> It is 4.", []),
        ("I could call rate(of='EUR'), but it is 4.", []),
        ('Here is a person: {"name": "Ann", "arguments": 2}', []),
        ("```python\nxs = [1]\nsum(xs)\n```", []),
        ("<tool_call>None</tool_call> It is 4.", []),
        ('<tool_call>[{"name": "none", "arguments": {}}]</tool_call>', []),
        ('<function=rate>{"of": "EUR"}</function>', [("rate", {"of": "EUR"})]),
        ('[TOOL_CALLS]rate[ARGS]{"of": "EUR"}', [("rate", {"of": "EUR"})]),
        ('Let me check.\nrate(of="EUR")', [("rate", {"of": "EUR"})]),
        ('{"name": "rate", "argu', [("rate", None)]),
        ('<tool_call>[{"name": "other", "arguments": {"of": "a lo', [("other", None)]),
        ('<tool_call>rate(of: "EU', [("rate", None)]),
        ("rate[EUR]", [("rate", None)]),
        ("[rate(of=EUR)]", [("rate", {"of": "EUR"})]),
        ("Let me look. <tool_call>[", None),
        ("<tool_call>look it up!</tool_call>", None),
    ],
)
def test_calls_are_read_from_text(text, calls):
    found = text_tools.calls_in(text, NAMES)
    assert (found if found is None else [(call.name, call.parsed()) for call in found]) == calls


def test_a_local_model_is_stopped_after_a_call_and_not_after_declining_one():
    assert re.search(text_tools.UNTIL, f"<tool_call>[{RATE}]</tool_call>")
    assert not re.search(text_tools.UNTIL, "<tool_call>[]</tool_call> It is")


PIECES = st.sampled_from(["<tool_call>", "</tool_call>", RATE, *'{}[]()":,\n', "name", "rate", "```"])


@pytest.mark.slow
@given(st.lists(PIECES | st.text(max_size=4), max_size=20).map("".join))
def test_any_text_gives_calls_or_none(text):
    assert all(isinstance(call.arguments, str) for call in text_tools.calls_in(text, NAMES) or ())


@pytest.mark.slow
@given(st.lists(st.dictionaries(st.text("abc", min_size=1), st.text('x "\n{]é') | st.integers()), min_size=1))
def test_written_calls_read_back(arguments):
    turn = assistant_message("", [ToolCall(str(i), "rate", json.dumps(a)) for i, a in enumerate(arguments)])
    written = text_tools.offer([turn], [])[-1]["content"]
    assert [call.parsed() for call in text_tools.calls_in(written, NAMES)] == arguments


def second_request(probe, kind, first, last):
    """What is sent after the reply `first`, which calls two tools."""

    def answer(body):
        return first if "tools" in body and len(body.get("messages") or body["input"]) == 1 else last

    found, server = probe(answer, "tools", kind)
    assert found["outcomes"]["error"] == 0 and value(found, "accuracy") == 0
    return max(server.bodies, key=lambda body: len(body.get("messages") or body["input"]))


def test_chat_signatures_go_back_and_missing_ids_are_filled_in(probe):
    signed = {"google": {"thought_signature": "SIG"}}
    calls = [
        {"function": {"name": "a", "arguments": {}}, "extra_content": signed},
        {"function": {"name": "b"}},
    ]
    first = completion(None, tool_calls=calls, reasoning_details=[{"data": "X"}], refusal=None)
    _, turn, *results = second_request(probe, "openai", first, "No")["messages"]
    assert turn["reasoning_details"] == [{"data": "X"}] and "refusal" not in turn
    assert turn["tool_calls"][0]["extra_content"] == signed
    assert [call["function"]["arguments"] for call in turn["tool_calls"]] == ["{}", "{}"]
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in turn["tool_calls"]]
    assert results[0]["content"] == "Error: there is no such tool."


def test_anthropic_thinking_goes_back_and_results_share_a_message(probe):
    uses = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in "ab"]
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "SIG"}, *uses]
    first = {"content": [{"type": "text", "text": ""}, *blocks], "stop_reason": "tool_use"}
    last = {"content": [{"type": "text", "text": "No"}], "stop_reason": "end_turn"}
    _, turn, results = second_request(probe, "anthropic", first, last)["messages"]
    assert turn == {"role": "assistant", "content": blocks}
    assert [block["tool_use_id"] for block in results["content"]] == ["a", "b"]


def test_responses_reasoning_items_go_back(probe):
    calls = [{"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in "ab"]
    items = [{"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "SIG"}, *calls]
    last = {"output": [{"type": "message", "content": [{"type": "output_text", "text": "No"}]}]}
    sent = second_request(probe, "responses", {"output": items}, last)["input"]
    assert sent[1:4] == items
    assert [(item["type"], item["call_id"]) for item in sent[4:]] == [
        ("function_call_output", n) for n in "ab"
    ]
