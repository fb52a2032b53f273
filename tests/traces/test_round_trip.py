"""A log in any provider's spelling can be sent in every wire format and exported, with nothing lost.

`meaning` leaves out only what the table in `knowdo.providers.content` says a format has no place for.
The export is compared whole.
"""

import json
import re
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from knowdo.core.conversation import SYSTEM_ROLES, message_text
from knowdo.core.model import Request
from knowdo.providers import anthropic, chat, ollama, responses
from knowdo.providers.common import Params
from knowdo.traces.export import export_line, from_export

from traces import lines, read

WIRES = {"chat": chat, "responses": responses, "anthropic": anthropic}
SIGNATURE, PNG, URL = "c2lnbmVk", "data:image/png;base64,aW1n", "https://example.com/cat.png"
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
OUR_KEYS = ("anthropic_content", "responses_output", "chat_fields", "log_fields", "original", "annotations")


class Call(NamedTuple):
    id: str
    arguments: str
    result: str
    failed: bool
    image: str | None


class Exchange(NamedTuple):
    user: str | None
    image: str | None
    reasoning: str
    text: str
    calls: tuple[Call, ...]


words = st.text('ab é😀\n"{', min_size=1, max_size=6).map(lambda text: f"x{text}x")
images = st.sampled_from([None, PNG, URL])


@st.composite
def dialogues(draw):
    exchanges = []
    for turn, count in enumerate([*draw(st.lists(st.integers(0, 2), max_size=3)), 0]):
        calls = tuple(
            Call(
                f"call_{turn}_{n}",
                json.dumps({"q": draw(words)}, indent=draw(st.sampled_from([None, 1]))),
                draw(words),
                draw(st.booleans()),
                draw(images),
            )
            for n in range(count)
        )
        silent = bool(exchanges and exchanges[-1].calls) and draw(st.booleans())
        user, image = (None, None) if silent else (draw(words), draw(images))
        text = draw(words | st.just("")) if calls else draw(words)
        exchanges.append(Exchange(user, image, draw(words | st.just("")), text, calls))
    return exchanges


def chat_log(exchanges):
    """This format has no error flag and no images in results."""
    messages = [{"role": "developer", "content": "Be brief."}]
    for one in exchanges:
        parts = [{"type": "text", "text": one.user}, {"type": "image_url", "image_url": {"url": one.image}}]
        messages += [{"role": "user", "content": parts if one.image else one.user}] * bool(one.user)
        reply = {"role": "assistant", "content": one.text or None}
        if one.reasoning:
            details = [{"type": "reasoning.text", "text": one.reasoning, "signature": SIGNATURE}]
            reply |= {"reasoning_content": one.reasoning, "reasoning_details": details}
        if one.calls:
            reply["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": "find", "arguments": c.arguments}}
                for c in one.calls
            ]
        messages += [reply, *({"role": "tool", "tool_call_id": c.id, "content": c.result} for c in one.calls)]
    tool = {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": SCHEMA}}
    return {"messages": messages, "tools": [tool]}


def responses_log(exchanges):
    """This format has no error flag."""

    def content(text, url):
        image = {"type": "input_image", "image_url": url, "detail": "auto"}
        return [{"type": "input_text", "text": text}, image] if url else text

    items = [{"role": "developer", "content": "Be brief."}]
    for n, one in enumerate(exchanges):
        items += [{"role": "user", "content": content(one.user, one.image)}] * bool(one.user)
        if one.reasoning:
            summary = [{"type": "summary_text", "text": one.reasoning}]
            items.append(
                {"type": "reasoning", "id": f"rs_{n}", "summary": summary, "encrypted_content": SIGNATURE}
            )
        if one.text:
            text = [{"type": "output_text", "text": one.text}]
            items.append({"type": "message", "id": f"msg_{n}", "role": "assistant", "content": text})
        items += [
            {"type": "function_call", "call_id": c.id, "name": "find", "arguments": c.arguments}
            for c in one.calls
        ]
        items += [
            {"type": "function_call_output", "call_id": c.id, "output": content(c.result, c.image)}
            for c in one.calls
        ]
    tool = {
        "type": "function",
        "strict": False,
        "name": "find",
        "description": "Finds.",
        "parameters": SCHEMA,
    }
    return {"input": items, "tools": [tool]}


def anthropic_log(exchanges):
    def content(text, url):
        inline = {"type": "base64", "media_type": "image/png", "data": "aW1n"}
        image = {"type": "image", "source": inline if url == PNG else {"type": "url", "url": url}}
        return [{"type": "text", "text": text}, image] if url else text

    messages = []
    for one in exchanges:
        if one.user:
            said = content(one.user, one.image)
            if one.image and messages and messages[-1]["role"] == "user":
                messages[-1]["content"] += said
            else:
                messages.append({"role": "user", "content": said})
        blocks = [{"type": "thinking", "thinking": one.reasoning, "signature": SIGNATURE}] * bool(
            one.reasoning
        )
        blocks += [{"type": "text", "text": one.text}] * bool(one.text)
        blocks += [
            {"type": "tool_use", "id": c.id, "name": "find", "input": json.loads(c.arguments)}
            for c in one.calls
        ]
        messages.append({"role": "assistant", "content": blocks if one.reasoning or one.calls else one.text})
        results = [
            {"type": "tool_result", "tool_use_id": c.id, "content": content(c.result, c.image)}
            | ({"is_error": True} if c.failed else {})
            for c in one.calls
        ]
        messages += [{"role": "user", "content": results}] * bool(results)
    tool = {"name": "find", "description": "Finds.", "input_schema": SCHEMA}
    return {"system": "Be brief.", "messages": messages, "tools": [tool]}


LOGS = {"chat": chat_log, "responses": responses_log, "anthropic": anthropic_log}


def written(exchanges, spelling):
    """What the log says, in the form that `meaning` gives."""
    said = [("system", "Be brief.", [])]
    for one in exchanges:
        said += [("user", one.user, [one.image] * bool(one.image))] * bool(one.user)
        calls = [(c.id, "find", json.loads(c.arguments)) for c in one.calls]
        said.append(("assistant", one.reasoning, one.text, calls))
        for c in one.calls:
            shown = [c.image] * bool(c.image and spelling != "chat")
            said.append(("tool", c.id, c.failed and spelling == "anthropic", c.result, shown))
    return said


def meaning(conversation):
    """The messages, with inline thinking, "Error: " and images that were moved put back in their places."""
    said, moved = [], []
    for message in conversation.messages:
        role, text = message["role"], message_text(message)
        parts = message["content"] if isinstance(message["content"], list) else []
        urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        if role == "assistant":
            thought, text = re.fullmatch(r"(?:<think>\n(.*)\n</think>\n\n)?(.*)", text, re.S).groups()
            calls = [
                (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
                for call in message.get("tool_calls", ())
            ]
            said.append((role, message.get("reasoning") or thought or "", text, calls))
        elif role == "tool":
            error, text, note = re.fullmatch(
                r"(Error: )?(.*?)(\n\[image_url in the next .*)?", text, re.S
            ).groups()
            said.append((role, message["tool_call_id"], bool(error or message.get("is_error")), text, urls))
            moved += [urls] * bool(note)
        elif moved:
            for url in urls:
                moved.pop(0).append(url)
        else:
            said.append(("system" if role in SYSTEM_ROLES else role, text, urls))
    return said


def argument_texts(conversation):
    return [
        call["function"]["arguments"] for one in conversation.messages for call in one.get("tool_calls", ())
    ]


def conversation_in(data):
    found = read(data)
    assert not found.skips
    (episode,) = found.episodes
    return episode.conversations[""]


@pytest.mark.parametrize("spelling", LOGS)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(dialogues())
def test_nothing_is_lost_between_a_log_the_wire_formats_and_the_export(spelling, exchanges):
    log = LOGS[spelling](exchanges)
    logged = conversation_in(lines([log]))
    assert meaning(logged) == written(exchanges, spelling)
    signatures = json.dumps(log).count(SIGNATURE)
    for name, wire in WIRES.items():
        body = wire.build("m", Request(logged.messages, logged.tools), Params(9))
        assert not any(f'"{key}"' in json.dumps(body) for key in OUR_KEYS)
        assert json.dumps(body).count(SIGNATURE) == (signatures if name == spelling else 0)
        if name == spelling:
            assert {key: body[key] for key in log} == log
        again = conversation_in(lines([body]))
        assert meaning(again) == meaning(logged)
        assert [tool["function"] | {"strict": False} for tool in again.tools] == [
            {"name": "find", "description": "Finds.", "parameters": SCHEMA, "strict": False}
        ]
        if name != "anthropic":
            assert argument_texts(again) == argument_texts(logged)
        assert conversation_in(export_line(again)) == again
    assert export_line(logged).count(SIGNATURE) == signatures
    assert conversation_in(export_line(logged)) == logged


def test_a_context_without_a_reply_is_exported_too():
    log = anthropic_log([Exchange("Hi", PNG, "Hm.", "Hello", ())])
    context = read(lines([log])).episodes[0].turns[0].context
    assert [message["role"] for message in context.messages] == ["system", "user"]
    assert from_export(json.loads(export_line(context))) == context


def test_an_export_is_scanned_like_its_log():
    log = anthropic_log([Exchange("Hi", None, "Hm.", "", (Call("a", "{}", "No.", True, None),))])
    (first,) = read(lines([log | {"reward": 1, "task": "t"}])).episodes
    (second,) = read(export_line(first.conversations[""])).episodes
    assert (second.outcome, second.task, second.tools) == (1, "t", first.tools)
    assert [(t.user_text, t.reasoning, t.calls) for t in second.turns] == [
        (t.user_text, t.reasoning, t.calls) for t in first.turns
    ]


def built(wire, log):
    conversation = conversation_in(lines([log]))
    assert conversation_in(export_line(conversation)) == conversation
    return wire.build("m", Request(conversation.messages, conversation.tools), Params(9))


def test_what_only_anthropic_takes_goes_only_to_anthropic():
    cached = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    blocks = [
        {"type": "redacted_thinking", "data": SIGNATURE},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "x"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "text", "text": "None."},
    ]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": blocks}]
    log = {
        "system": [cached],
        "messages": messages,
        "tools": [{"type": "web_search_20250305", "name": "web_search"}],
    }
    assert log.items() <= built(anthropic, log).items()
    body = built(chat, log)
    assert "tools" not in body and body["messages"][0] == {"role": "system", "content": "Be brief."}
    notes = ["[server_tool_use omitted]", "[web_search_tool_result omitted]", "None."]
    assert body["messages"][2] == {
        "role": "assistant",
        "content": [{"type": "text", "text": t} for t in notes],
    }
    assert built(responses, log)["input"][2]["content"] == [{"type": "output_text", "text": t} for t in notes]


def test_files_and_audio():
    pdf = {"filename": "a.pdf", "file_data": "data:application/pdf;base64,cGRm"}
    parts = [
        {"type": "file", "file": pdf},
        {"type": "input_audio", "input_audio": {"data": "YQ==", "format": "wav"}},
    ]
    log = {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "Read."}]}
    assert built(chat, log)["messages"] == log["messages"]
    assert built(responses, log)["input"][0]["content"] == [
        {"type": "input_file", **pdf},
        {"type": "input_text", "text": "[input_audio omitted]"},
    ]
    body = built(anthropic, log)
    source = {"type": "base64", "media_type": "application/pdf", "data": "cGRm"}
    assert body["messages"][0]["content"][0] == {"type": "document", "source": source, "title": "a.pdf"}
    assert built(chat, body)["messages"][0]["content"][0] == parts[0]


def test_anthropic_gets_legal_ids_and_objects_for_arguments():
    call = {"id": "functions.sh:0", "type": "custom", "custom": {"name": "sh", "input": "ls"}}
    turn = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "functions.sh:0", "content": "ok"},
    ]
    log = {
        "messages": [{"role": "user", "content": "Hi"}, *turn * 2],
        "tools": [{"type": "custom", "custom": {"name": "sh"}}],
    }
    assert log.items() <= built(chat, log).items()
    blocks = [message["content"][0] for message in built(anthropic, log)["messages"][1:]]
    assert [block.get("id") or block["tool_use_id"] for block in blocks] == 2 * ["functions_sh_0"] + 2 * [
        "functions_sh_0_1"
    ]
    assert blocks[0]["input"] == {"input": "ls"}


def test_ollama_gets_images_and_reasoning_in_its_own_fields():
    log = anthropic_log([Exchange("Hi", PNG, "Hm.", "", (Call("a", "{}", "No.", True, URL),))])
    _, user, reply, result = built(ollama, log)["messages"]
    assert user == {"role": "user", "content": "Hi", "images": ["aW1n"]}
    assert (reply["thinking"], reply["content"]) == ("Hm.", "")
    assert result["content"] == "Error: No.[image_url omitted]" and SIGNATURE not in json.dumps(reply)
