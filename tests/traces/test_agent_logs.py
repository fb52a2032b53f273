"""Every agent's log gives back the conversation that was written in it, and so the same findings."""

import json
from pathlib import Path
from random import Random

import pytest
from agent_logs import AGENT_WRITERS, PROMPT
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import knowdo
from knowdo.core.conversation import message_text
from knowdo.core.errors import InputError
from knowdo.core.model import Request
from knowdo.core.thinking import split_reasoning
from knowdo.providers import anthropic, chat, responses
from knowdo.providers.common import Params
from knowdo.traces.export import export_line

import traces
from tests.traces.test_formats import conversation, summary
from traces import EXAMPLE, WRITERS, LoggedCall, LoggedTurn, read

MARKS_ERRORS = ("Claude Code", "pi", "OpenHands", "Pydantic AI", "ATIF", "tau2-bench", "mini-swe-agent")
LOGS_NO_PROMPT = ("Claude Code", "pi")
LISTS_TOOLS = ("OpenHands", "ATIF", "tau2-bench", "ShareGPT", "OpenAI chat, LLaMA-Factory")


@pytest.mark.parametrize("name", AGENT_WRITERS)
@settings(max_examples=8, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(conversation(), min_size=1, max_size=3))
def test_a_format_gives_back_what_was_written(name, conversations):
    found, errors = read(AGENT_WRITERS[name](conversations, None)), name.startswith(MARKS_ERRORS)
    assert [summary(e.turns, errors) for e in found.episodes] == [summary(c, errors) for c in conversations]
    assert not found.skips and not found.notes
    assert {episode.format for episode in found.episodes} == {name.partition(",")[0]}
    assert all(turn.whole and not turn.thread for episode in found.episodes for turn in episode.turns)


@pytest.mark.parametrize("name", AGENT_WRITERS)
def test_the_conversation_has_the_prompt_the_tools_and_each_calls_result(name):
    both = LoggedTurn("Both?", "", tuple(LoggedCall("", "look_up", {"order": n}, f"No. {n}") for n in (1, 2)))
    written = [*EXAMPLE, both, LoggedTurn("", "Neither.")]
    (episode,) = read(AGENT_WRITERS[name]([written], None)).episodes
    whole = episode.conversations[""]
    assert whole.system.startswith(PROMPT) != name.startswith(LOGS_NO_PROMPT)
    if name.startswith(LISTS_TOOLS):
        assert [tool["function"]["name"] for tool in (*whole.tools, *episode.tools)] == ["look_up"] * 2
    results = {one["tool_call_id"]: message_text(one) for one in whole.messages if one["role"] == "tool"}
    for turn, said, at in zip(episode.turns, written, episode.message_indices(), strict=True):
        assert (turn.context.messages, turn.message) == (whole.messages[:at], whole.messages[at])
        assert split_reasoning(message_text(turn.message))[1] == said.text
        assert [
            (call["function"]["name"], json.loads(call["function"]["arguments"]), results.pop(call["id"]))
            for call in turn.message.get("tool_calls", ())
        ] == [call[1:4] for call in said.calls]
    assert not results
    assert read(export_line(whole)).episodes[0].conversations[""] == whole


FAULTY = [
    LoggedTurn("Where is order 7?", "", (LoggedCall("a", "look_up", {"order": 7}, "Error: no such order."),)),
    LoggedTurn("", "", (LoggedCall("b", "look_up", {"order": 7}, "Error: no such order."),)),
    LoggedTurn("", "I cannot find it."),
    LoggedTurn("Cancel 8.", "", (LoggedCall("c", "cancel_order", {"order": 8}, "Error: it has shipped."),)),
    LoggedTurn("", "Your order has been cancelled successfully."),
    LoggedTurn("And 9?", "I will call look_up now."),
    LoggedTurn("Well?", "Sorry."),
]


@pytest.mark.parametrize("name", [*WRITERS, *AGENT_WRITERS])
def test_one_conversation_gives_the_same_findings_in_every_format(name):
    Path("log").write_bytes((WRITERS | AGENT_WRITERS)[name]([FAULTY], Random(0)))
    found = knowdo.scan("log", out="run").summary["probes"]["scan"]
    assert found["counts"] == {"episodes": 1, "decisions": 7, "tool_calls": 3, "skipped": 0}
    assert {one["kind"]: one["count"] for one in found["findings"]} == {
        "false_success": 1,
        "no_call": 1,
        "retry": 1,
    }


@pytest.mark.parametrize("name", AGENT_WRITERS)
def test_damage_never_gives_a_traceback(name):
    rng = Random(name)
    data = AGENT_WRITERS[name]([EXAMPLE[:3]], rng)
    for _ in range(25):
        try:
            found = read(traces.mutated(data, rng))
            messages = found.skips
            for episode in found.episodes:
                assert {turn.message["role"] for turn in episode.turns} == {"assistant"}
                for turn, at in zip(episode.turns, episode.message_indices(), strict=True):
                    assert episode.conversations[turn.thread].messages[at]["role"] == "assistant"
                for one in episode.conversations.values():
                    for wire in (chat, responses, anthropic):
                        json.dumps(wire.build("m", Request(one.messages, one.tools), Params(9)))
        except InputError as error:
            messages = [str(error)]
        assert all(message.startswith("log") and "\n" not in message for message in messages)
