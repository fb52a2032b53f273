import json
from copy import deepcopy
from dataclasses import replace
from functools import cache

import anthropic
import httpx2
import openai
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from knowdo.core.conversation import ToolCall, assistant_message
from knowdo.core.model import GenerateConfig, ModelOutput, Request, Usage
from knowdo.providers import sse
from knowdo.providers.common import text_of
from knowdo.providers.dialects import anthropic as messages
from knowdo.providers.dialects import chat, edit_message, responses
from knowdo.providers.dialects.base import ReplyEdit, sum_usage
from knowdo.providers.errors import read

import loopback
import providers
from tests.conftest import RECORDINGS

DIALECTS = {module.DIALECT.name: module.DIALECT for module in (chat, responses, messages)}
every = pytest.mark.parametrize("protocol", DIALECTS)
recorded = pytest.mark.skipif(not RECORDINGS.is_dir(), reason="no recordings; set KNOWDO_TEST_DATA")
HI = [{"role": "user", "content": "hi"}]
CALLS = [("lookup", {"id": 7}), ("press", {"button": "red"})]
BLUE = '{"button": "blue"}'
SCHEMA = {"type": "object", "properties": {}}
CACHED = {"cache_control": {"type": "ephemeral"}}
SERVED = []


@cache
def client(protocol):
    http = httpx2.Client(transport=httpx2.MockTransport(lambda request: SERVED.pop()))
    sdk = anthropic.Anthropic if protocol == "messages" else openai.OpenAI
    return sdk(api_key="none", base_url="http://mock.invalid", http_client=http, max_retries=0)


def by_sdk(protocol, text, status=200):
    """The body that the provider's own accumulator builds. Responses' deltas must add up to it."""
    SERVED[:] = [httpx2.Response(status, headers={"content-type": "text/event-stream"}, text=text)]
    if protocol == "chat":
        with client(protocol).chat.completions.stream(model="m", messages=HI) as stream:
            return stream.until_done().current_completion_snapshot.to_dict(warnings=False)
    if protocol == "messages":
        with client(protocol).messages.stream(model="m", max_tokens=9, messages=HI) as stream:
            return stream.get_final_message().to_dict(warnings=False)
    with client(protocol).responses.stream(model="m", input="hi") as stream:
        grown = {e.output_index: e.snapshot for e in stream if getattr(e, "snapshot", "")}
        body = stream.get_final_response().to_dict(warnings=False)
    whole = {
        at: item.get("arguments") or text_of(item.get("content")) for at, item in enumerate(body["output"])
    }
    assert grown == {at: said for at, said in whole.items() if said}
    return body


def gist(reply):
    assert isinstance(reply, ModelOutput), reply
    calls = [(call.id, call.name, call.parsed() or call.arguments) for call in reply.tool_calls]
    return reply.text, reply.reasoning, calls, reply.finish, reply.usage


def changed(reply, change):
    calls = list(reply.tool_calls)
    for at, (name, arguments) in change.calls.items():
        calls[at] = replace(calls[at], name=name, arguments=arguments)
    calls = [call for at, call in enumerate(calls) if at not in change.dropped]
    return gist(replace(reply, text=reply.text if change.text is None else change.text, tool_calls=calls))


def check_body(protocol, body, change):
    dialect, before = DIALECTS[protocol], deepcopy(body)
    after = dialect.edit_reply(body, change)
    assert body == before
    assert gist(dialect.format.parse(after)) == changed(dialect.format.parse(body), change)
    return after


def check_stream(protocol, text, change, sdk=True):
    dialect = DIALECTS[protocol]
    after, wanted = dialect.edit_stream(text, change), changed(read(dialect.format, 200, {}, text), change)
    assert gist(read(dialect.format, 200, {}, after)) == wanted
    if sdk:
        assert gist(dialect.format.parse(by_sdk(protocol, after))) == wanted
    numbers = [event["sequence_number"] for event in sse.events(after) if "sequence_number" in event]
    assert numbers == sorted(set(numbers))
    return after


def numbered(body):
    return providers.named({**e, "sequence_number": n} for n, e in enumerate(providers.response_events(body)))


def chunks(*deltas, finish="stop"):
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    choices = [{"delta": delta} for delta in deltas] + [{"delta": {}, "finish_reason": finish}]
    return loopback.sse(*({**head, "choices": [{"index": 0, **choice}]} for choice in choices), "[DONE]")


# Replies


@every
@pytest.mark.parametrize(
    ("text", "calls", "change"),
    [
        ("I press red.", [], ReplyEdit("Blue \u2028 \u00e9")),
        ("I press red.", CALLS, ReplyEdit("Blue.", {1: ("push", BLUE)})),
        ("I press red.", CALLS, ReplyEdit("")),
        ("", [], ReplyEdit("Blue.")),
        (None, [], ReplyEdit("Blue.")),
        (None, CALLS, ReplyEdit("Blue.")),
        (None, CALLS, ReplyEdit(calls={0: ("press", BLUE)})),
        (None, CALLS, ReplyEdit(dropped=frozenset({0}))),
        ("Red.", CALLS, ReplyEdit(dropped=frozenset({1}))),
        ("Red.", CALLS, ReplyEdit(dropped=frozenset({0, 1}))),
        (None, CALLS, ReplyEdit("No.", dropped=frozenset({0, 1}))),
        (None, CALLS, ReplyEdit("Blue.", {1: ("push", BLUE)}, frozenset({0}))),
        ("<think>Hm.</think>\nRed.", [], ReplyEdit("Blue.")),
        ("<think>Hm, cut short", [], ReplyEdit("Blue.")),
    ],
)
def test_an_edit_changes_only_what_it_names(protocol, text, calls, change):
    body = check_body(protocol, providers.reply(protocol, text, calls, thinking=True), change)
    stream = check_stream(protocol, providers.stream(protocol, text, calls, thinking=True), change)
    if protocol != "chat":
        assert providers.SIGNATURE in json.dumps(body) and providers.SIGNATURE in stream
    if protocol == "messages":
        assert by_sdk(protocol, stream)["content"] == body["content"]
        assert all(block.get("text") != "" for block in body["content"])


@every
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_events_that_need_no_edit_keep_their_text(protocol, newline):
    text = providers.stream(protocol, "Let me see.", CALLS, thinking=True).replace("\n\n", "\n\n: alive\n\n")
    text, gap = text.replace("\n", newline), newline * 2
    assert DIALECTS[protocol].edit_stream(text, ReplyEdit()) == text
    after = check_stream(protocol, text, ReplyEdit(calls={1: ("press", BLUE)}), sdk=False)
    begins = text.rindex(gap, 0, text.index("toolu_1" if protocol == "messages" else "call_1"))
    assert after.startswith(text[:begins]) and after.count(": alive") == text.count(": alive")
    assert after.endswith(text[-60:]) or protocol == "responses"
    assert "red" not in after


@every
def test_a_call_that_is_not_there_cannot_be_edited(protocol):
    change = ReplyEdit(calls={0: ("press", BLUE)})
    with pytest.raises(IndexError):
        DIALECTS[protocol].edit_reply(providers.reply(protocol, "Hi."), change)
    with pytest.raises(IndexError):
        DIALECTS[protocol].edit_stream(providers.stream(protocol, "Hi."), change)


def piece(arguments, name=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


SIGNED = {"tool_calls": [{"extra_content": {"google": {"thought_signature": "sig"}}}]}
QUIRKS = {
    "shared index": [
        piece('{"a":', "f", index=0, id="a"),
        piece("1}", index=0),
        piece("{}", "g", index=0, id="b"),
    ],
    "no ids": [piece('{"a":', "f", index=0), piece("1}", index=0), piece('{"b":2}', "g", index=0)],
    "no index": [piece('{"a":1}', "f", id="a"), SIGNED, piece('{"b":2}', "g", id="b"), SIGNED],
    "interleaved, names repeated": [
        piece('{"a":', "f", index=0, id="a"),
        piece('{"b":', "g", index=1, id="b"),
        piece("1}", "f", index=0),
        piece("2}", "g", index=1),
    ],
    "custom": [
        {"tool_calls": [{"index": 0, "id": "a", "type": "custom", "custom": {"name": "f", "input": "l"}}]},
        {"tool_calls": [{"index": 0, "custom": {"input": "s"}}]},
    ],
    "legacy": [{"function_call": {"name": "f", "arguments": "{"}}, {"function_call": {"arguments": "}"}}],
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_chat_calls_are_counted_as_they_are_parsed(quirk):
    text = chunks(*QUIRKS[quirk])
    body = chat.FORMAT.assemble(sse.events(text))
    for at in range(len(chat.FORMAT.parse(body).tool_calls)):
        change = ReplyEdit(calls={at: ("press", BLUE)})
        after = check_stream("chat", text, change, sdk=quirk == "legacy")
        assert chat.FORMAT.assemble(sse.events(after)) == check_body("chat", body, change)
        assert after.count("thought_signature") == text.count("thought_signature")


@pytest.mark.parametrize("quirk", QUIRKS)
def test_chat_calls_are_dropped_however_a_server_streams_them(quirk):
    text = chunks(*QUIRKS[quirk], finish="tool_calls")
    calls = read(chat.FORMAT, 200, {}, text).tool_calls
    for dropped in ({0}, {len(calls) - 1}, {*range(len(calls))}):
        after = chat.edit_stream(text, ReplyEdit("No.", dropped=frozenset(dropped)))
        kept = [(call.name, call.arguments) for at, call in enumerate(calls) if at not in dropped]
        assert [(c.name, c.arguments) for c in read(chat.FORMAT, 200, {}, after).tool_calls] == kept
        assert not any(f'"{calls[at].name}"' in after for at in dropped)
        assert [*sse.events(after)][-2]["choices"][0]["finish_reason"] == ("tool_calls" if kept else "stop")


def test_the_signature_on_a_dropped_first_call_moves_to_the_next():
    body = providers.reply("chat", None, CALLS)
    body["choices"][0]["message"]["tool_calls"][0].update(SIGNED["tool_calls"][0])
    (call,) = check_body("chat", body, ReplyEdit(dropped=frozenset({0})))["choices"][0]["message"][
        "tool_calls"
    ]
    assert call["extra_content"] == SIGNED["tool_calls"][0]["extra_content"]


@every
def test_no_copy_of_a_dropped_call_stays_elsewhere_in_a_stream(protocol):
    whole, events = (
        providers.reply(protocol, "Hm.", CALLS),
        [*sse.events(providers.stream(protocol, "Hm.", CALLS))],
    )
    if protocol == "chat":
        events[-3]["choices"][0].update(
            message=whole["choices"][0]["message"], logprobs={"content": ["lookup"]}
        )
        text = loopback.sse(*events[:-1], "[DONE]")
    else:
        events[0]["message" if protocol == "messages" else "response"] = whole
        text = providers.named(events)
    assert "lookup" not in check_stream(protocol, text, ReplyEdit(dropped=frozenset({0})))


def test_responses_reasoning_that_led_only_to_a_dropped_call_goes_with_it():
    body = providers.reply("responses", "Hm.", CALLS[:1], thinking=True)
    thought, message, call = body["output"]
    body["output"] = [thought, message, {**thought, "id": "rs_2"}, call]
    edit = ReplyEdit(dropped=frozenset({0}))
    assert responses.edit_reply(body, edit)["output"] == [thought, message]
    assert "rs_2" not in responses.edit_stream(numbered(body), edit)


def test_an_edit_reaches_inspects_own_form_of_a_message():
    calls = [ToolCall("a", "f", "{}"), ToolCall("b", "g", "{}")]
    thought = {"type": "reasoning", "reasoning": "Hm.", "signature": "sig"}
    own = {
        "content": [thought],
        "tool_calls": [{"id": c.id, "function": c.name, "arguments": {}} for c in calls],
    }
    edit = ReplyEdit("Blue.", {1: ("press", BLUE)}, frozenset({0}))
    assert edit_message({**assistant_message("", calls), "inspect": own}, edit)["inspect"] == {
        "content": [thought, {"type": "text", "text": "Blue."}],
        "tool_calls": [
            {"id": "b", "function": "press", "arguments": {"button": "blue"}, "parse_error": None}
        ],
    }


def test_what_described_the_old_chat_text_goes():
    body = providers.reply("chat", "Red.")
    choice = body["choices"][0]
    choice["logprobs"], choice["message"]["annotations"] = {"content": [{"token": "stale"}]}, [{"a": "stale"}]
    assert "stale" not in json.dumps(check_body("chat", body, ReplyEdit("Blue.")))
    text = providers.stream("chat", "Red.").replace('"logprobs": null', '"logprobs": {"content": ["stale"]}')
    assert "stale" not in check_stream("chat", text, ReplyEdit("Blue."))


def test_thinking_parts_in_chat_content_stay():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    body = providers.reply("chat", [thought, {"type": "text", "text": "Red."}])
    assert check_body("chat", body, ReplyEdit("Blue."))["choices"][0]["message"]["content"][0] == thought


def test_several_cited_text_blocks_become_one():
    body = providers.reply("messages", "stale", CALLS, thinking=True)
    cited = {"type": "text", "text": "stale", "citations": [{"type": "char_location", "cited_text": "stale"}]}
    body["content"][1:3] = [cited, body["content"][2], dict(cited)]
    change = ReplyEdit("Blue.", {1: ("press", BLUE)})
    stream = check_stream("messages", providers.named(providers.message_events(body)), change)
    assert "stale" not in stream + json.dumps(check_body("messages", body, change))


def test_responses_commentary_stays_and_no_event_repeats_the_old_answer():
    body = providers.reply("responses", "stale", CALLS[:1])
    message, call = body["output"]
    message["content"][0].update(annotations=[{"url": "stale"}], logprobs=[{"token": "stale"}])
    message["content"] *= 2
    aside = {**providers.reply("responses", "Looking.")["output"][0], "id": "msg_0", "phase": "commentary"}
    custom = {"type": "custom_tool_call", "id": "ct", "call_id": "c", "name": "sh", "input": "stale"}
    body = json.loads(
        json.dumps({**body, "output": [aside, message, {**message, "id": "msg_2"}, call, custom]})
    )
    change = ReplyEdit("Blue.", {1: ("bash", "ls")})
    stream, after = check_stream("responses", numbered(body), change), check_body("responses", body, change)
    assert "stale" not in stream
    assert [*sse.events(stream)][-1]["response"] == after


@pytest.mark.parametrize("text", ["Red.", None])
@pytest.mark.parametrize("missing", ["final output", "output_item.done", ".delta", "content_part", "output_"])
def test_responses_streams_of_servers_that_leave_things_out(text, missing):
    events = [*sse.events(providers.stream("responses", text, CALLS))]
    if missing == "final output":
        events[-1]["response"]["output"] = None
    stream = providers.named(event for event in events if missing not in event["type"])
    check_stream("responses", stream, ReplyEdit("Blue.", {1: ("press", BLUE)}), sdk=missing == "final output")
    edit = ReplyEdit("Blue.", dropped=frozenset({0}))
    assert "lookup" not in check_stream("responses", stream, edit, sdk=missing == "final output")


def test_a_last_responses_event_that_lacks_a_call_is_made_to_agree():
    events = [*sse.events(providers.stream("responses", "Red.", CALLS))]
    del events[-1]["response"]["output"][1]
    check_stream("responses", providers.named(events), ReplyEdit(calls={1: ("press", BLUE)}))


def test_a_responses_message_with_no_parts_gets_one():
    body = providers.reply("responses", "")
    body["output"][0]["content"] = []
    check_body("responses", body, ReplyEdit("Blue."))
    check_stream("responses", numbered(body), ReplyEdit("Blue."))


@cache
def recordings():
    """(protocol, request or None, response text)"""
    found = [("chat", None, path.read_text()) for path in sorted(RECORDINGS.glob("openai-streams/*.bin"))]
    found += [("messages", None, path.read_text()) for path in sorted(RECORDINGS.glob("anthropic/*.txt"))]
    for path in sorted(RECORDINGS.glob("cassettes/*/*.yaml")):
        for entry in yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))[
            "interactions"
        ]:
            request, response = entry["request"], entry["response"]
            text = (
                json.dumps(response["parsed_body"])
                if "parsed_body" in response
                else response["body"]["string"]
            )
            if "/messages" in request["uri"] or "chat/completions" in request["uri"]:
                found.append(
                    ("messages" if "/messages" in request["uri"] else "chat", request["parsed_body"], text)
                )
    return found


@recorded
def test_recorded_replies_can_be_edited():
    done = 0
    for protocol, _, text in recordings():
        reply = read(DIALECTS[protocol].format, 200, {}, text)
        if isinstance(reply, ModelOutput):
            last = len(reply.tool_calls) - 1
            change = ReplyEdit("Blue.", {last: ("press", BLUE)} if last >= 0 else {})
            block = ReplyEdit("No.", dropped=frozenset(range(last + 1)))
            for edit in (change, block) if last >= 0 else (change,):
                if sse.is_stream(text):
                    check_stream(protocol, text, edit, sdk=text.count("data:") < 60)
                else:
                    check_body(protocol, json.loads(text), edit)
            done += 1
    assert done > 40


# Requests


def tool(protocol, name):
    if protocol == "messages":
        return {"name": name, "description": "Does it.", "input_schema": SCHEMA}
    function = {"name": name, "description": "Does it.", "parameters": SCHEMA, "strict": True}
    return {"type": "function", **({"function": function} if protocol == "chat" else function)}


def asking(protocol, turns=HI, **fields):
    turns = {"input" if protocol == "responses" else "messages": deepcopy(turns)}
    return {"model": "m", **turns, "tools": [tool(protocol, name) for name in "abc"], "novel": {}, **fields}


def rewrite(protocol, body, texts=None, more=(), keep=None, **fields):
    dialect, before = DIALECTS[protocol], deepcopy(body)
    view = dialect.view(body)
    said = [{**m, "content": (texts or {}).get(at, m["content"])} for at, m in enumerate(view.messages)]
    tools = tuple(t for t in view.tools if keep is None or t["function"]["name"] in keep)
    after = dialect.rewrite_request(
        body, view, Request((*said, *more), tools, config=GenerateConfig(**fields))
    )
    assert body == before
    return after


def after_a_call(protocol):
    own = providers.reply(protocol, "Looking.", CALLS[:1], thinking=True)
    if protocol == "chat":
        result = {"role": "tool", "tool_call_id": "call_0", "content": [{"type": "text", "text": "42"}]}
        return asking(
            protocol, [{"role": "system", "content": "Be brief."}, *HI, own["choices"][0]["message"], result]
        )
    if protocol == "responses":
        result = {"type": "function_call_output", "call_id": "call_0", "output": "42"}
        return asking(protocol, [*HI, *own["output"], result], instructions="Be brief.")
    own["content"][-1]["id"] = "call_0"
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_0", "content": "42"}]}
    system = [{"type": "text", "text": "Be brief.", **CACHED}]
    return asking(protocol, [*HI, {"role": "assistant", "content": own["content"]}, result], system=system)


@every
def test_one_conversation_looks_the_same_in_every_dialect(protocol):
    view = DIALECTS[protocol].view(after_a_call(protocol))
    call = {"id": "call_0", "type": "function", "function": {"name": "lookup", "arguments": '{"id": 7}'}}
    assert view.messages == (
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": "Looking.", "tool_calls": [call]},
        {"role": "tool", "content": "42", "tool_call_id": "call_0"},
    )
    function = {"name": "a", "description": "Does it.", "parameters": SCHEMA}
    assert view.tools[0] == {"type": "function", "function": function}
    assert (len(view.tools), view.tool_choice, view.structured, view.unsafe_reason) == (3, "auto", False, "")


@every
def test_any_message_can_be_reworded_and_the_others_are_the_same_objects(protocol):
    body, field = after_a_call(protocol), "input" if protocol == "responses" else "messages"
    more = [{"role": "assistant", "content": "Red."}, {"role": "user", "content": "Sure?"}]
    assert rewrite(protocol, body) == body
    for at in range(4):
        after = rewrite(protocol, body, {at: "Other."}, more, temperature=0.7)
        wanted = [*DIALECTS[protocol].view(body).messages, *more]
        wanted[at] = {**wanted[at], "content": "Other."}
        assert [*DIALECTS[protocol].view(after).messages] == wanted
        assert sum(old is not new for old, new in zip(body[field], after[field], strict=False)) <= 1
        assert after["temperature"] == 0.7 and after["novel"] is body["novel"]
        for kept in (providers.THOUGHT, "cache_control"):
            assert (kept in json.dumps(after)) == (kept in json.dumps(body))


@every
def test_added_text_is_a_further_part_so_that_caches_hold(protocol):
    kind = "input_text" if protocol == "responses" else "text"
    parts = [{"type": kind, "text": "One"}, {"type": kind, "text": "two", **CACHED}]
    body = asking(protocol, [{"role": "user", "content": parts}])
    after = rewrite(protocol, body, {0: "One\ntwo\n\nThink."})
    assert loopback.prompt_of(after) == [*parts, {"type": kind, "text": "\n\nThink."}]
    assert loopback.prompt_of(rewrite(protocol, body, {0: "New"})) == [
        {"type": kind, "text": "New", **CACHED}
    ]
    parts.append({"type": "image", "source": {}})
    body = asking(protocol, [{"role": "user", "content": parts}])
    assert DIALECTS[protocol].view(body).messages[0]["content"] == parts
    assert loopback.prompt_of(rewrite(protocol, body, {0: "New"}))[1:] == parts[2:]


def test_reminders_after_anthropic_tool_results_are_not_a_human_speaking():
    body = after_a_call("messages")
    body["messages"][-1]["content"].append({"type": "text", "text": "Reminder."})
    assert [m["role"] for m in messages.view(body).messages[-2:]] == ["tool", "tool"]
    result, reminder = loopback.prompt_of(rewrite("messages", body, {3: "43", 4: "Other."}))
    assert (result["content"], reminder["text"]) == ("43", "Other.")


def test_responses_input_as_a_string_and_calls_with_no_words():
    assert rewrite("responses", {"input": "hi"}, {0: "hi there"}) == {"input": "hi there"}
    assert rewrite("responses", {"input": "hi"}, more=HI) == {"input": HI * 2}
    call = {"type": "custom_tool_call", "call_id": "c", "name": "sh", "input": "ls"}
    result = {"type": "custom_tool_call_output", "call_id": "c", "output": "x"}
    body = {"input": [call, result], "tools": [{"type": "custom", "name": "sh"}], "previous_response_id": "r"}
    view = responses.view(body)
    assert ([m["role"] for m in view.messages], len(view.tools), view.unsafe_reason) == (
        ["assistant", "tool"],
        1,
        "",
    )
    assert rewrite("responses", body, {0: "Hm."})["input"] == [
        {"role": "assistant", "content": "Hm."},
        call,
        result,
    ]


def test_legacy_functions():
    call = {"role": "assistant", "function_call": {"name": "a", "arguments": "{}"}}
    turns = [*HI, call, {"role": "function", "name": "a", "content": None}]
    body = {"messages": turns, "functions": [{"name": "a"}, {"name": "b"}], "function_call": "auto"}
    _, called, result = chat.view(body).messages
    assert result == {"role": "tool", "content": "", "tool_call_id": called["tool_calls"][0]["id"]}
    assert rewrite("chat", body, must_call=True) == body
    assert rewrite("chat", body, keep="b", must_call=True)["function_call"] == {"name": "b"}
    assert rewrite("chat", body, keep="") == {"messages": turns}
    assert chat.view({**body, "function_call": {"name": "b"}}).tool_choice == "required"


@every
def test_tools_are_withheld_narrowed_or_required(protocol):
    serial = {"disable_parallel_tool_use": True}
    own = {"tool_choice": {"type": "auto", **serial}}
    body = asking(
        protocol, **own if protocol == "messages" else {"tool_choice": "auto", "parallel_tool_calls": False}
    )
    if protocol != "messages":
        assert not [field for field in rewrite(protocol, body, keep="", must_call=True) if "tool" in field]
        assert rewrite(protocol, body, keep="ac") == {**body, "tools": body["tools"][::2]}
    required = {"type": "any", **serial} if protocol == "messages" else "required"
    assert rewrite(protocol, body, must_call=True) == {**body, "tool_choice": required}


@every
def test_the_tools_of_a_model_that_signs_its_thinking_stay_defined(protocol):
    body = asking(protocol, model="anthropic/claude")
    none = {"type": "none"} if protocol == "messages" else "none"
    assert rewrite(protocol, body, keep="") == {**body, "tool_choice": none}
    named, narrowed = rewrite(protocol, body, keep="b", must_call=True), rewrite(protocol, body, keep="ac")
    assert [t["function"]["name"] for t in DIALECTS[protocol].view(named).tools] == ["b"]
    assert named["tools"] == narrowed["tools"] == body["tools"]
    assert loopback.prompt_of(narrowed) == "Call no tool other than: a, c."


@every
def test_a_named_choice_is_never_widened(protocol):
    named = {
        "chat": {"type": "function", "function": {"name": "b"}},
        "responses": {"type": "function", "name": "b"},
    }
    body = asking(protocol, tool_choice=named.get(protocol, {"type": "tool", "name": "b"}))
    view = DIALECTS[protocol].view(body)
    assert (view.tool_choice, [t["function"]["name"] for t in view.tools]) == ("required", ["b"])
    assert rewrite(protocol, body, must_call=True) == body


@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_allowed_tools(protocol):
    def allowing(mode, names):
        allowed = {"mode": mode, "tools": [tool(protocol, name) for name in names]}
        return {"type": "allowed_tools", **({"allowed_tools": allowed} if protocol == "chat" else allowed)}

    body = asking(protocol, tool_choice=allowing("auto", "ab"))
    view = DIALECTS[protocol].view(body)
    assert (view.tool_choice, len(view.tools)) == ("auto", 2)
    assert rewrite(protocol, body, must_call=True) == {**body, "tool_choice": allowing("required", "ab")}
    after = rewrite(protocol, body, keep="b")
    assert (after["tools"], after["tool_choice"]) == (body["tools"][1:2], allowing("auto", "b"))


@pytest.mark.parametrize(
    ("protocol", "fields", "reason"),
    [
        ("chat", {"n": 2}, "several choices"),
        (
            "chat",
            {"n": 1, "modalities": ["text"], "tools": [{"type": "custom", "custom": {"name": "sh"}}]},
            "",
        ),
        ("chat", {"modalities": ["text", "audio"]}, "audio output"),
        ("chat", {"web_search_options": {}}, "provider-run tools"),
        ("chat", {"tools": [{"type": "browser_search"}]}, "provider-run tools"),
        ("chat", {"tool_choice": {"type": "function", "function": {"name": "z"}}}, "not a proper request"),
        ("responses", {"background": True}, "background"),
        ("responses", {"conversation": "conv_1"}, "stored conversation"),
        ("responses", {"input": [*HI, {"type": "item_reference", "id": "x"}]}, "stored conversation"),
        ("responses", {"prompt": {"id": "p"}}, "stored prompt"),
        ("responses", {"tools": [{"type": "mcp", "server_label": "s"}]}, "provider-run tools"),
        (
            "responses",
            {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
            "provider-run tools",
        ),
        ("responses", {"tools": [{"type": "apply_patch"}]}, "tools that are not plain functions"),
        (
            "messages",
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "provider-run tools",
        ),
        ("messages", {"mcp_servers": [{"name": "s"}]}, "provider-run tools"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, ""),
        ("messages", {"tools": [{"type": "browser_toolset_20260801"}]}, "tools that are not plain functions"),
        ("messages", {"thread": {"type": "create"}}, "stored conversation"),
    ],
)
def test_hands_off(protocol, fields, reason):
    view = DIALECTS[protocol].view(asking(protocol, **fields))
    assert (view.unsafe_reason, view.messages) == (reason, tuple(HI))
    assert view.tools or reason


@every
def test_prefills_improper_requests_and_structured_output(protocol):
    view = DIALECTS[protocol].view
    assert view(asking(protocol, [*HI, {"role": "assistant", "content": "{"}])).unsafe_reason == "prefill"
    for body in ({}, asking(protocol, []), asking(protocol, [*HI, 3]), asking(protocol, tools="x")):
        assert view({**body, "system": "s", "instructions": "s"}).unsafe_reason == "not a proper request"
    form = {"type": "json_schema"}
    fields = {"chat": {"response_format": form}, "responses": {"text": {"format": form}}}
    assert view(asking(protocol, **fields.get(protocol, {"output_config": {"format": form}}))).structured


@recorded
def test_recorded_requests_are_readable_and_come_back_unchanged():
    requests = [(protocol, body) for protocol, body, _ in recordings() if body]
    assert len(requests) > 30
    for protocol, body in requests:
        assert not DIALECTS[protocol].view(body).unsafe_reason
        assert rewrite(protocol, body) == body


WORDS = st.sampled_from(
    """messages input system instructions tools functions tool_choice function_call role content type text
    tool_calls function custom output user assistant tool tool_use tool_result message function_call_output
    name allowed_tools mode required none any""".split()  # noqa: SIM905
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.just("") | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(0, 999), VALUES), max_size=3), st.dictionaries(WORDS, VALUES, max_size=2)
)
def test_no_json_makes_a_view_or_a_rewrite_raise(damage, fields):
    for protocol, dialect in DIALECTS.items():
        damaged = after_a_call(protocol) | deepcopy(fields)
        for at, value in damage:
            found = [*slots(damaged)]
            node, key = found[at % len(found)]
            node[key] = deepcopy(value)
        for body in (fields, damaged):
            view = dialect.view(body)
            assert all(
                isinstance(m["role"], str) and isinstance(m["content"], str | list) for m in view.messages
            )
            assert view.unsafe_reason or view.messages
            assert rewrite(protocol, body) == body
            texts = dict.fromkeys(range(len(view.messages)), "Other.")
            json.dumps(rewrite(protocol, body, texts, HI, keep="a", must_call=True))


# Usage, errors and framing


def test_summed():
    first = {"n": 1, "cost": 0.5, "byok": True, "tier": "a", "deep": {"x": 1}, "null": None}
    second = {"n": 2, "cost": 0.25, "byok": True, "tier": "b", "deep": {"x": 2, "y": 3}, "null": {"z": 1}}
    total = sum_usage(first, second)
    assert total == {**first, "n": 3, "cost": 0.75, "deep": {"x": 3, "y": 3}, "null": {"z": 1}}
    assert total["byok"] is True and total["null"] is not second["null"] and first["deep"] == {"x": 1}


def with_extra(dialect, text, extra):
    frames = sse.FrameSplitter().feed(text.encode())
    return b"".join(sse.edit_frame(frame, lambda e: dialect.add_usage(e, extra)) for frame in frames).decode()


@every
def test_extra_usage_is_counted_once(protocol):
    dialect = DIALECTS[protocol]
    extra, body = dialect.usage(Usage(30, 7, cached=10)), providers.reply(protocol, "Hi.")
    assert dialect.add_usage(body, extra) and not dialect.add_usage({"usage": None}, extra)
    streamed = by_sdk(protocol, with_extra(dialect, providers.stream(protocol, "Hi."), extra))
    assert dialect.format.parse(body).usage == dialect.format.parse(streamed).usage == Usage(130, 12, 10)


def test_usage_that_a_stream_repeats_or_hides():
    repeated = '"usage": {"input_tokens": 100, "cache_read_input_tokens": null, "output_tokens": 5}'
    text = providers.stream("messages", "Hi.").replace('"usage": {"output_tokens": 5}', repeated)
    body = by_sdk("messages", with_extra(messages.DIALECT, text, messages.usage(Usage(30, 7, 10, 2))))
    assert messages.FORMAT.parse(body).usage == Usage(130, 12, 10, 2)
    chunk = {"x_groq": {"usage": {"prompt_tokens": 1}}}
    assert chat.add_usage(chunk, {"prompt_tokens": 2}) and chunk == {
        "x_groq": {"usage": {"prompt_tokens": 3}}
    }


@every
@pytest.mark.parametrize(("status", "raised"), [(429, "RateLimitError"), (502, "InternalServerError")])
def test_the_sdks_raise_our_errors(protocol, status, raised):
    sdk = anthropic if protocol == "messages" else openai
    with pytest.raises(getattr(sdk, raised), match="No luck") as caught:
        by_sdk(protocol, json.dumps(DIALECTS[protocol].error(status, "ours", "No luck.")), status)
    error = caught.value
    assert (error.body["error"]["details"]["error_code"] if sdk is anthropic else error.code) == "ours"


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 2, 3, 7, 999])
def test_frames_are_whole_however_the_bytes_arrive(newline, size):
    wanted = [
        f.replace(b"\n", newline) for f in (b"event: a\ndata: \xc3\xa9\n\n", b": hi\n\n", b"data: 2\n\n")
    ]
    data, frames = b"".join(wanted) + b"data: cut" + newline, sse.FrameSplitter()
    assert [f for at in range(0, len(data), size) for f in frames.feed(data[at : at + size])] == wanted
    assert frames.rest() == b"data: cut" + newline


@given(st.lists(st.text("\r\na").map(str.encode)))
def test_frames_lose_no_byte(pieces):
    frames = sse.FrameSplitter()
    assert b"".join(f for piece in pieces for f in frames.feed(piece)) + frames.rest() == b"".join(pieces)


def test_reframed():
    def edit(payload):
        payload["b"] = "\ud83d"
        return payload.pop("a")

    frame = b'event: e\r\ndata: {"a":\r\nid: 1\r\ndata:true}\r\n\r\n'
    assert sse.edit_frame(frame, edit) == b'event: e\r\nid: 1\r\ndata: {"b":"\\ud83d"}\r\n\r\n'
    for same in (
        b'data: {"a":  false}\n\n',
        b"data: [DONE]\n\n",
        b"data: [1]\n\n",
        b": x\n\n",
        b"data: \xff\n\n",
    ):
        assert sse.edit_frame(same, edit) is same
