"""Every format gives each thread's conversation, and what the model saw before each reply."""

import json
import pickle
import sqlite3
import tracemalloc
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

from knowdo.core.conversation import Conversation, Message
from knowdo.core.model import Request
from knowdo.data import guard_db
from knowdo.providers import anthropic, chat, ollama, responses
from knowdo.providers.common import Params
from knowdo.traces import reader
from knowdo.traces.export import export_line
from knowdo.traces.formats import RecordFormat

import traces
from tests.conftest import PUBLIC
from traces import (
    EXAMPLE,
    REACT,
    WRITERS,
    LoggedCall,
    LoggedTurn,
    lines,
    otlp,
    read,
    read_paths,
    requests,
    spans,
    transcript,
)

USER = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Hello"}
PNG = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aW1n"}}


def outline(messages):
    return [
        (one["role"], one["content"] or None, one.get("tool_call_id"), one.get("tool_calls"))
        for one in messages
    ]


def only_episode(data):
    (episode,) = read(data).episodes
    return episode


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_gives_the_conversation_and_each_context(name):
    episode, expected = only_episode(WRITERS[name]([EXAMPLE], Random(0))), outline(transcript(EXAMPLE))
    assert outline(episode.conversations[""].messages) == expected
    replies = [at for at, (role, *_) in enumerate(expected) if role == "assistant"]
    for turn, at in zip(episode.turns, replies, strict=True):
        assert outline([*turn.context.messages, turn.message]) == expected[: at + 1]
    assert [call.id for turn in episode.turns for call in turn.calls] == ["call_1", "call_1", "call_2"]
    assert pickle.loads(pickle.dumps(episode)).conversations == episode.conversations


def test_a_tool_span_gives_the_result_and_the_error_that_no_history_holds():
    messages = only_episode(json.dumps(otlp(spans([EXAMPLE[:2]])))).conversations[""].messages
    results = [(one["content"], one.get("is_error")) for one in messages if one["role"] == "tool"]
    assert results == [("No such order.", True)] * 2


def test_a_history_that_is_cut_to_a_window_still_gives_the_whole_conversation():
    loop = [
        *(LoggedTurn("Go" * (not n), "", (LoggedCall("c", "poll", {}, "wait"),)) for n in range(6)),
        LoggedTurn("", "Done."),
    ]
    records = requests([loop])
    for record in records:
        messages = record["request"]["messages"]
        record["request"]["messages"] = messages[:2] + messages[2:][-4:]
    episode = only_episode(lines(records))
    assert outline(episode.conversations[""].messages) == outline(transcript(loop))
    assert list(episode.turns[-1].context.messages) == records[-1]["request"]["messages"]


def test_a_retry_adds_nothing_and_a_new_system_prompt_is_added():
    records = json.loads(json.dumps(requests([EXAMPLE])))
    records[-1]["request"]["messages"][0]["content"] = "Be kind."
    records.insert(1, records[1] | {"response": {"error": {"message": "Overloaded"}}})
    episode = only_episode(lines(record | {"session_id": "s"} for record in records))
    *earlier, last = transcript(EXAMPLE)
    assert list(episode.conversations[""].messages) == [
        *earlier,
        {"role": "system", "content": "Be kind."},
        last,
    ]
    assert [turn.context.system for turn in episode.turns[-2:]] == ["Be brief.", "Be kind."]


def test_a_reminder_that_comes_again_is_kept_each_time():
    reminder = {"role": "system", "content": "Be brief."}
    messages = [reminder, USER, REPLY, reminder, USER, REPLY]
    records = [{"messages": messages[:at], "response": REPLY} for at in (2, 5)]
    assert list(only_episode(lines(records)).conversations[""].messages) == messages


def test_a_response_that_names_the_one_before_gets_its_history():
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "ok"}
    second = {"input": [result], "instructions": "B", "previous_response_id": "r1"}
    records = [
        {
            "request": {"input": "Go", "instructions": "A"},
            "response": {"id": "r1", "object": "response", "output": [call]},
        },
        {"request": second, "response": {"id": "r2", "object": "response", "output": [REPLY]}},
    ]
    episode = only_episode(lines(records))
    turn, whole = episode.turns[1], episode.conversations[""].messages
    assert [one["content"] for one in whole] == ["A", "Go", None, "ok", "B", "Hello"]
    assert [one["content"] for one in (*turn.context.messages, turn.message)] == [
        "B",
        "Go",
        None,
        "ok",
        "Hello",
    ]


def test_each_thread_has_a_conversation_and_each_turn_its_tools():
    records = [
        record | {"session_id": "s"}
        for record in requests([[LoggedTurn("Hi", "Hello")], [LoggedTurn("Look.", "None.")]])
    ]
    for record, name in zip(records, "ab", strict=True):
        record["request"]["tools"] = [{"name": name, "inputSchema": {}, "annotations": {"title": name}}]
    episode = only_episode(lines(records))
    assert {name: one.messages[-1]["content"] for name, one in episode.conversations.items()} == {
        "": "Hello",
        "thread 2": "None.",
    }
    assert [[tool["annotations"]["title"] for tool in turn.context.tools] for turn in episode.turns] == [
        ["a"],
        ["b"],
    ]


def test_calls_without_ids_get_them_and_other_keys_are_kept():
    call = {"name": "f", "arguments": "{"}
    messages = [
        {"from": "human", "value": "Hi", "sent": 7},
        {"role": "critic", "content": "Hm."},
        {"role": "assistant", "function_call": call},
        {"role": "function", "name": "f", "content": "ok"},
    ]
    user, reply, result = only_episode(json.dumps({"messages": messages})).conversations[""].messages
    assert user == USER | {"log_fields": messages[0] | {"unread": [messages[1]]}}
    assert reply["tool_calls"] == [{"id": result["tool_call_id"], "type": "function", "function": call}]
    assert result["tool_call_id"]


@pytest.mark.parametrize(
    "part",
    [
        {"inline_data": {"mime_type": "image/png", "data": "aW1n"}},
        {"type": "blob", "modality": "image", "mime_type": "image/png", "content": "aW1n"},
        {"type": "image", "image": PNG["image_url"]["url"], "detail": "auto"},
        {"type": "image", "image": {"image": PNG["image_url"]}},
        {"type": "image", "data": "aW1n", "mimeType": "image/png"},
        {"type": "image_url", "image_url": PNG["image_url"]["url"]},
    ],
    ids=["Gemini", "OpenTelemetry", "Inspect", "OpenInference", "MCP", "bare URL"],
)
def test_spellings_of_an_image(part):
    (user,) = only_episode(json.dumps([{"role": "user", "content": [part]}, REPLY])).turns[0].context.messages
    assert user["content"] == [PNG] and user["log_fields"] == {"content": [part]}


def test_inspect_keeps_its_own_reply_with_the_signature():
    log = traces.inspect_log([[LoggedTurn("Hi", "Hello")]])
    reply = log["samples"][0]["messages"][-1]
    reply["content"] = [
        {"type": "reasoning", "reasoning": "Hm.", "signature": "s"},
        {"type": "text", "text": "Hello"},
    ]
    assert only_episode(json.dumps(log)).turns[0].message == REPLY | {"reasoning": "Hm.", "inspect": reply}


def test_a_log_that_inspect_wrote():
    episodes = read_paths(Path(__file__).parents[1] / "logs" / "halves.eval").episodes
    turn = min(episodes, key=lambda episode: episode.task).turns[1]
    *_, call, result = turn.context.messages
    assert (result["tool_call_id"], result["is_error"]) == (call["tool_calls"][0]["id"], True)
    assert (
        result["content"] == "Cannot divide by zero."
        and turn.context.tools[0]["function"]["name"] == "divide"
    )


def test_react_text():
    user, call, result, answer = only_episode(REACT).conversations[""].messages
    assert (user["content"], call["reasoning"], answer["content"]) == (
        "Who wrote Emma?",
        "I should search Emma.",
        "Jane Austen",
    )
    assert call["tool_calls"][0]["function"] == {"name": "Search", "arguments": "Emma [novel]"}
    assert result["tool_call_id"] == call["tool_calls"][0]["id"] and result["content"].startswith("Emma is")
    assert answer["log_fields"]["Observation"] == "Answer is CORRECT"


def test_a_guards_log_gives_the_last_request_and_the_reply():
    tools = [{"type": "function", "function": {"name": "find", "strict": True}}]
    with closing(sqlite3.connect(guard_db.prepare(Path("state")))) as db, db:
        db.execute("INSERT INTO toolsets VALUES ('t', ?, 1)", (json.dumps(tools),))
        db.execute(
            "INSERT INTO decisions "
            "(id, time, traffic, kind, outcome, asked, reply, said, tools_called, toolset) "
            """VALUES ('d', 1, 'guarded', 'tools', 'ok', 'Hi', 'Go away', 'Hello', '["find"]', 't')"""
        )
    (turn,) = read_paths("state").episodes[0].turns
    assert (turn.context.messages, turn.context.tools) == ((USER,), tuple(tools))
    assert (turn.message["content"], turn.message["log_fields"]["replaced_reply"]) == ("Hello", "Go away")
    assert turn.message["tool_calls"][0]["function"]["name"] == "find"


def test_an_episode_does_not_hold_the_history_once_for_each_call():
    records = requests([[LoggedTurn(f"{n}" + "x" * 20_000, f"{n}") for n in range(20)]])
    Path("log").write_bytes(lines(records))
    tracemalloc.start()
    (episode,) = read_paths("log").episodes
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(episode.turns[-1].context.messages) == 40 and held < 0.3 * Path("log").stat().st_size


class TicketFormat(RecordFormat):
    """Records such as {"ticket": "Where is my order?", "answer": "It has shipped.", "reward": 1}."""

    def matches(self, value, around):
        return "ticket" in value and "answer" in value

    def read(self, record):
        user = Message(role="user", content=record.value["ticket"])
        reply = Message(role="assistant", content=record.value["answer"])
        return self.episodes(Conversation((user, reply)), "tickets", record.place, record.value)


def test_a_new_format_is_one_class_and_one_registration(monkeypatch):
    monkeypatch.setattr(reader, "FORMATS", [TicketFormat, *reader.FORMATS])
    episode = only_episode(lines([{"ticket": "Hi", "answer": "Hello", "reward": 1}]))
    (turn,) = episode.turns
    assert (episode.format, episode.outcome, turn.user_text, turn.text) == ("tickets", 1, "Hi", "Hello")
    assert [*turn.context.messages, turn.message] == [USER, REPLY]


@pytest.mark.skipif(not (PUBLIC / "logs").is_dir(), reason="the public logs are absent")
@pytest.mark.parametrize(
    "folder", ["inspect", "langfuse", "openinference", "otel-agentevals", "otel-any-agent"]
)
def test_public_logs_can_be_sent_and_exported(folder):
    for episode in read_paths(PUBLIC / "logs" / folder).episodes:
        for turn in episode.turns:
            assert [call["function"]["name"] for call in turn.message.get("tool_calls", ())] == [
                call.name for call in turn.calls
            ]
        for conversation in episode.conversations.values():
            assert only_episode(export_line(conversation)).conversations[""] == conversation
            for wire in (chat, responses, anthropic, ollama):
                body = wire.build("m", Request(conversation.messages, conversation.tools), Params(9))
                assert '"log_fields"' not in json.dumps(body)
