"""A log that an API would refuse is mended in the request, and stays as it was in its conversation."""

import json
from copy import deepcopy

import pytest

from knowdo.core.model import Request
from knowdo.providers import anthropic, chat, ollama, responses
from knowdo.providers.common import Params
from knowdo.providers.content import NO_CALL, NO_RESULT
from knowdo.traces.export import export_line, from_export

from traces import lines, read

WIRES = pytest.mark.parametrize("wire", [chat, responses, anthropic, ollama], ids=lambda wire: wire.__name__)
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
CACHED = {"cache_control": {"type": "ephemeral"}}
CALL_ITEM = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
RESULT_ITEM = {"type": "function_call_output", "call_id": "c", "output": "r"}


def user(content):
    return {"role": "user", "content": content}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calls(*ids, text=None, arguments="{}"):
    function = {"name": "f", "arguments": arguments}
    return reply(text, tool_calls=[{"id": one, "type": "function", "function": function} for one in ids])


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def text(words):
    return {"type": "text", "text": words}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "f", "input": {}}


def result_block(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def logged(*messages, **fields):
    (episode,) = read(lines([{"messages": [*messages, reply("Done.")], **fields}])).episodes
    return from_export(json.loads(export_line(episode.turns[-1].context)))


def body_of(wire, conversation):
    before = deepcopy(conversation)
    body = wire.build("m", Request(conversation.messages, conversation.tools), Params(9))
    assert conversation == before
    return body


def sent(wire, *messages):
    return body_of(wire, logged(*messages))["input" if wire is responses else "messages"]


def outline(messages):
    return [(one["role"], one.get("tool_call_id"), one["content"] or None) for one in messages]


@WIRES
@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ([calls("c"), user("Stop.")], [calls("c"), result("c", NO_RESULT), user("Stop.")]),
        (
            [calls("c", "d"), result("d", "r")],
            [calls("c", "d"), result("d", "r"), result("c", NO_RESULT)],
        ),
        ([result("c", "r")], [user(NO_CALL + "r")]),
        ([user([result_block("c", "r", **CACHED)])], [user(NO_CALL + "r")]),
        ([user([result_block("", "r", **CACHED)])], [user("r")]),
        ([calls("c"), user("Hurry."), result("c", "r")], [calls("c"), result("c", "r"), user("Hurry.")]),
        ([calls("c"), reply("Wait."), result("c", "r")], [calls("c"), result("c", "r"), reply("Wait.")]),
        (
            [calls("c"), result("c", "r"), result("c", "s")],
            [calls("c"), result("c", "r"), user(NO_CALL + "s")],
        ),
    ],
    ids=["no result", "one of two", "no call", "block", "no id", "user between", "late", "two results"],
)
def test_each_call_is_followed_by_one_result(wire, log, expected):
    body = wire.build("m", Request((user("Hi"), *expected)), Params(9))
    assert body_of(wire, logged(user("Hi"), *log)) == body
    if wire is chat:
        assert body["messages"] == [user("Hi"), *expected]


def test_the_conversation_keeps_the_order_of_the_log():
    log = [user("Hi"), result("x", "r"), calls("c", "d"), user("Hurry."), result("c", "r")]
    assert outline(logged(*log).messages) == outline(log)


@pytest.mark.parametrize("thoughts", [[], [THOUGHT]])
@pytest.mark.parametrize(("call_id", "answers"), [("t", "t"), ("functions.f:0",) * 2, ("t", "other")])
def test_anthropics_own_blocks_get_the_ids_that_are_sent(thoughts, call_id, answers):
    turn = [reply([*thoughts, use(call_id)]), user([result_block(answers, [IMAGE], **CACHED)])]
    legal = "t" if call_id == "t" else "functions_f_0"
    assert sent(anthropic, user("Hi"), *turn, *turn)[1:] == [
        message
        for one in (legal, f"{legal}_1")
        for message in (reply([*thoughts, use(one)]), user([result_block(one, [IMAGE], **CACHED)]))
    ]


def test_anthropic_gets_nothing_blank():
    log = [user([text(""), IMAGE]), reply(""), user("So?"), calls("c", "d", text="\n\n")]
    log += [result("c", [text(" "), text("r")]), result("d", "") | {"is_error": True}, reply("Hm."), user("")]
    assert sent(anthropic, *log) == [
        user([IMAGE]),
        user("So?"),
        reply([use("c"), use("d")]),
        user([result_block("c", [text("r")]), result_block("d", "Error", is_error=True)]),
        reply("Hm."),
        user("[empty message]"),
    ]


@pytest.mark.parametrize("summary", ["", "Hm."])
def test_a_logs_reasoning_item_is_not_sent_by_its_id(summary):
    thought = {"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": summary}]}
    search = {"type": "web_search_call", "id": "ws", "status": "completed"}
    items = [thought, search, CALL_ITEM | {"id": "fc"}]
    assert logged(user("Hi"), *items, RESULT_ITEM).messages[1]["responses_output"] == items
    assert sent(responses, user("Hi"), *items, RESULT_ITEM)[1:] == [
        *[reply("<think>\nHm.\n</think>\n\n")] * bool(summary),
        reply("[web_search_call omitted]"),
        CALL_ITEM,
        RESULT_ITEM,
    ]
    live = Request((responses.parse({"output": items}).turn, result("c", "r")))
    assert responses.build("m", live, Params(9))["input"] == [*items, RESULT_ITEM]


def test_a_responses_result_matches_its_call_in_id_and_kind():
    custom = {"type": "custom_tool_call", "call_id": "c", "name": "f", "input": "ls"}
    output = RESULT_ITEM | {"type": "custom_tool_call_output"}
    assert sent(responses, user("Hi"), custom, output | {"call_id": "other"})[1:] == [custom, output]
    assert sent(responses, user("Hi"), custom, user("Stop."))[1:3] == [
        CALL_ITEM | {"arguments": "ls"},
        RESULT_ITEM | {"output": NO_RESULT},
    ]


def test_tools_without_names_stay_apart():
    tools = [{"type": "mcp", "server_label": label} for label in "ab"]
    tools += [{"type": "file_search", "vector_store_ids": [store]} for store in "ab"]
    assert body_of(responses, logged(user("Hi"), tools=tools))["tools"] == tools


def test_ollama_gets_a_logs_free_text_arguments():
    turn = calls("c", arguments="ls -la"), result("c", "r")
    assert sent(ollama, user("Hi"), *turn)[1]["tool_calls"][0]["function"]["arguments"] == {"input": "ls -la"}
    live = ollama.build("m", Request(turn), Params(9))
    assert live["messages"][0]["tool_calls"][0]["function"]["arguments"] == {}


@WIRES
@pytest.mark.parametrize("transcript", [{}, {"transcript": "Hello"}])
def test_a_spoken_reply_is_sent_as_its_transcript(wire, transcript):
    audio = {"id": "a", **transcript}
    said = reply("\n".join(["[audio omitted]", *transcript.values()]))
    spoken = sent(wire, user("Hi"), reply(None, audio=audio), user("So?"))[1]
    assert spoken == (reply("", audio=audio) if wire is chat else said)


@pytest.mark.parametrize("data", [{"text": "Hi", "order": 7}, {"order": 7}, {"type": "order", "id": 7}])
def test_content_that_is_data_is_sent_as_json(data):
    assert json.loads(sent(chat, user(data))[0]["content"]) == data


def test_a_text_part_without_a_type_is_sent_as_text():
    assert sent(chat, user([{"text": "Hi", "thoughtSignature": "s", "inline_data": None}])) == [user("Hi")]
