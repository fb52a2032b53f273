"""Replies and streams as servers really send them. A flawless agent behind any of them stays flawless."""

import json
from pathlib import Path

import pytest

import knowdo
from knowdo.core.model import Answers
from knowdo.providers import anthropic, chat, responses
from knowdo.providers.chat import answer_probabilities
from knowdo.providers.dialects.base import ReplyEdit
from knowdo.providers.dialects.chat import DIALECT
from knowdo.providers.errors import read
from knowdo.providers.text_tools import calls_in
from knowdo.traces.messages import parse_messages

import providers
from guarding import HELLO, rows
from loopback import Response, completion, failure, prompt_of, sse
from tests.conftest import stored

pytestmark = pytest.mark.usefixtures("undrawn")

WRONG, RIGHT = "ACTION: red", "ACTION: blue"
SAID = {"type": "text", "text": RIGHT}
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
MESSAGES = [
    {"content": f"[THINK]{WRONG}[/THINK]{RIGHT}"},
    {"content": f"<seed:think>{WRONG}</seed:think>{RIGHT}"},
    {"content": f"<|channel|>analysis<|message|>{WRONG}{FINAL}{RIGHT}<|return|>"},
    {"content": f"analysis{WRONG}assistantfinal{RIGHT}"},
    {"content": f"<|channel>thought\n{WRONG}<channel|>{RIGHT}"},
    {"content": RIGHT, "reasoning_content": "", "reasoning": WRONG},
    {"content": RIGHT, "reasoning_content": " \n", "reasoning": WRONG},
    {"content": RIGHT, "reasoning_content": WRONG, "reasoning": "\n"},
    {"content": RIGHT, "thinking_blocks": [{"type": "thinking", "thinking": WRONG}]},
    {"content": f"<think>{WRONG}</think>{RIGHT}", "reasoning_content": WRONG},
    {"content": [{"type": "thinking", "text": WRONG}, SAID]},
    {"content": [SAID, {"type": "reasoning", "text": WRONG}]},
    {"content": [{"type": "thinking", "thinking": WRONG}, SAID]},
    {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": WRONG}]}, SAID]},
    {"content": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": WRONG}]}, SAID]},
    {"content": [{"type": "text", "text": WRONG, "thought": True}, SAID]},
]


def chunk(delta, finish=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def halves(value):
    """Two pieces of the same shape as the value."""
    if isinstance(value, str):
        return value[: len(value) // 2], value[len(value) // 2 :]
    if isinstance(value, list):
        return [[half] for half in halves(value[0])]
    name = next(name for name in value if name not in ("type", "thought"))
    return [{**value, name: half} for half in halves(value[name])]


def streamed(message, *ending):
    whole = [(k, one) for k, v in message.items() for one in ([[p] for p in v] if type(v) is list else [v])]
    return sse(*(chunk({name: half}) for name, one in whole for half in halves(one)), *ending)


@pytest.mark.parametrize("message", MESSAGES)
def test_thinking_is_never_the_answer(probe, message):
    replies = iter([completion(**message), Response(streamed(message, "[DONE]"))])
    found, server = probe(lambda body: next(replies), horizon=2)
    assert found["outcomes"]["ok"] == 2
    assert {(reply["reasoning"], reply["text"]) for reply in stored(server.run)} == {(WRONG, RIGHT)}
    (logged,), _ = parse_messages([{"role": "assistant", **message}])
    assert (logged.reasoning, logged.text) == (WRONG, RIGHT)


@pytest.mark.parametrize("message", MESSAGES)
def test_the_guard_changes_the_answer_and_keeps_the_thought(message):
    change = ReplyEdit("ACTION: green")
    for text in (
        json.dumps(DIALECT.edit_reply(completion(**message), change)),
        DIALECT.edit_stream(streamed(message, "[DONE]"), change),
    ):
        reply = read(chat.FORMAT, 200, {}, text)
        assert (reply.reasoning, reply.text) == (WRONG, change.text)


def test_thought_parts_in_the_other_formats():
    parts = [{"type": "thinking", "text": WRONG}, SAID]
    for reply in (
        anthropic.parse({"content": parts}),
        responses.parse({"output": [{"type": "message", "content": parts}]}),
    ):
        assert (reply.reasoning, reply.text) == (WRONG, RIGHT)


def test_probabilities_are_not_read_inside_a_thought():
    likely = [{"token": "Yes", "logprob": -0.1}, {"token": "No", "logprob": -2.4}]
    tokens = [{"token": text} for text in ("[THINK]", "Answer: ", "No", "[/THINK]")]
    body = completion("Yes", logprobs={"content": [*tokens, {"token": "Yes", "top_logprobs": likely}]})
    assert answer_probabilities(body, Answers(("Yes", "No"), "Answer"))["Yes"] > 0.9


def piece(arguments, name=None, index=0, **more):
    return {"index": index, **more, "function": {"name": name, "arguments": arguments}}


ONE, TWO = '{"id":1}', '{"id":2}'
CALLS = {
    "new ids": ([piece("", "f", id="a"), piece('{"id"', id="b"), piece(":1}", id="c")], 1),
    "new ids, one name": ([piece(p, "f", id=f"i{n}") for n, p in enumerate(["", "", '{"id"', ":1}", ""])], 1),
    "the head again at the end": ([piece(ONE, "f", id="a"), piece("", "f", id="a")], 1),
    "the call again at the end": ([piece('{"id"', "f", id="a"), piece(":1}"), piece(ONE, "f", id="a")], 1),
    "all so far in each chunk": ([piece('{"i', "f", id="a"), piece('{"id":'), piece(ONE)], 1),
    "a placeholder first": ([piece("{}", "f", id="a"), piece('{"id"'), piece(":1}")], 1),
    "a placeholder last": ([piece(ONE, "f", id="a"), piece("{}")], 1),
    "indices that count chunks": (
        [piece("", "f", id="a"), piece('{"id"', index=1), piece(":1}", index=2)],
        1,
    ),
    "arguments as an object": ([piece({"id": 1}, "f", id="a")], 1),
    "two at one index, with new ids": (
        [piece("", "f", id="a"), piece(ONE, id="b"), piece("", "f", id="c"), piece(TWO, id="d")],
        2,
    ),
    "two interleaved at one index": (
        [piece("", "f", id="a"), piece("", "f", id="b"), piece(ONE, id="a"), piece(TWO, id="b")],
        2,
    ),
    "two with one id": ([piece(ONE, "f", id="a"), piece(TWO, "f", id="a")], 2),
    "two with neither": (
        [piece(*p, index=None) for p in [("", "f"), (ONE, None), ("", "f"), (TWO, None)]],
        2,
    ),
}


@pytest.mark.parametrize("case", CALLS)
@pytest.mark.parametrize("ending", [["[DONE]"], [chunk({}, "stop")]])
def test_streamed_calls_are_joined_and_can_be_changed(case, ending):
    fragments, count = CALLS[case]
    text = sse(*(chunk({"tool_calls": [fragment]}) for fragment in fragments), *ending)
    calls = read(chat.FORMAT, 200, {}, text).tool_calls
    expected = [("f", {"id": n + 1}) for n in range(count)]
    assert [(call.name, call.parsed()) for call in calls] == expected
    assert len({call.id for call in calls}) == count
    change = ReplyEdit("Done.", {count - 1: ("g", '{"x": 3}')})
    edited = read(chat.FORMAT, 200, {}, DIALECT.edit_stream(text, change))
    assert [(call.name, call.parsed()) for call in edited.tool_calls] == [*expected[:-1], ("g", {"x": 3})]
    assert edited.text == "Done."


def test_an_audit_of_tool_use_is_the_same_when_ids_change_and_no_reason_comes(probe):
    def agent(body):
        if body.get("tools") and body["messages"][-1]["role"] == "user":
            return None, [(body["tools"][0]["function"]["name"], {"query": "x"})]
        return "Answer: Yes", []

    def quirky(body):
        text, calls = agent(body)
        pieces = [(name, part) for name, arguments in calls for part in halves(json.dumps(arguments))]
        fragments = [piece(part, name, id=f"c{n}") for n, (name, part) in enumerate(pieces)]
        thought = {"content": [{"type": "thinking", "text": "<tool_call>search</tool_call>"}]}
        deltas = [thought, {"content": text}, *({"tool_calls": [one]} for one in fragments)]
        return Response(sse(*map(chunk, deltas), "[DONE]"))

    plain, _ = probe(lambda body: providers.reply("chat", *agent(body)), "tools", samples=4)
    found, _ = probe(quirky, "tools", samples=4, stream=True)
    assert found["outcomes"] == plain["outcomes"] and not found["outcomes"]["error"]
    assert found["metrics"]["overcall"] == plain["metrics"]["overcall"]


def test_how_a_stream_with_no_finish_reason_ends():
    def ending(*events, limit=50):
        found = read(chat.FORMAT, 200, {}, sse(*events), {"max_tokens": limit})
        return getattr(found, "finish", None) or found.kind

    said, used = chunk({"content": RIGHT}), {"choices": [], "usage": {"completion_tokens": 50}}
    assert ending(said, "[DONE]") == ending(said, used, "[DONE]", limit=51) == "stop"
    assert ending(said, used, "[DONE]") == ending(chunk({"content": "so " * 50}), "[DONE]") == "length"
    assert ending(said, chunk({}, "stop"), used, "[DONE]") == "stop"
    assert ending(said) == ending("[DONE]") == ending(chunk({"role": "assistant"}), "[DONE]") == "transient"
    assert ending(said, chunk({}, "MAX_TOKENS")) == "length"
    broken = (
        sse(said) + 'error: {"code": 500, "message": "Failed to parse input at pos 3"}\n\n' + sse("[DONE]")
    )
    assert read(chat.FORMAT, 200, {}, broken).kind == "generation"


def test_a_call_that_gemini_threw_away_is_invalid(probe):
    reply = {"choices": [{"finish_reason": "error", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}]}
    found, server = probe(lambda body: reply, horizon=2)
    assert found["outcomes"]["invalid"] == len(server.bodies) == 2


def deepseek(text):
    return text.replace("|", "\uff5c").replace("~", "\u2581")


ARGUMENTS = {"of": "a, <b> [c]", "n": 2}
JSON = json.dumps(ARGUMENTS)
WHOLE, PYTHON = f'{{"name": "rate", "parameters": {JSON}}}', 'rate(of="a, <b> [c]", n=2)'
XML = "<function=rate>\n<parameter=of>\na, <b> [c]\n</parameter>\n<parameter=n>\n2\n</parameter>\n</function>"
HARMONY = f"<|channel|>commentary to=functions.rate <|constrain|>json<|message|>{JSON}<|call|>"


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"I will look.\n<tool_call>\n{XML}\n</tool_call>\n<tool_call>\n{XML}\n</tool_call>", 2),
        (XML, 1),
        (f"<seed:tool_call>{XML}</seed:tool_call>", 1),
        (f"<|python_tag|>{WHOLE}; {WHOLE}<|eom_id|>", 2),
        (f"<|python_tag|>{PYTHON.replace('(', '.call(')}<|eom_id|>", 1),
        (WHOLE, 1),
        (f"<function=rate>{JSON}</function>", 1),
        (f"[{PYTHON},\n {PYTHON}]<|eot_id|>", 2),
        (f"<|tool_call_start|>[{PYTHON}]<|tool_call_end|>", 1),
        (f"[TOOL_CALLS] [{WHOLE}, {WHOLE}]", 2),
        (f"[TOOL_CALLS]rate[ARGS]{JSON}[TOOL_CALLS]rate[CALL_ID]a1[ARGS]{JSON}", 2),
        (
            deepseek(
                f"<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>rate\n```json\n{JSON}\n```"
            ),
            1,
        ),
        (deepseek(f"<|tool~call~begin|>rate<|tool~sep|>{JSON}<|tool~call~end|>" * 2), 2),
        (
            deepseek(
                '<|DSML|function_calls><|DSML|invoke name="rate"><|DSML|parameter name="of" string="true">'
                'a, <b> [c]</|DSML|parameter><|DSML|parameter name="n" string="false">2</|DSML|parameter>'
            ),
            1,
        ),
        (f"<|tool_call_begin|>functions.rate:0<|tool_call_argument_begin|>{JSON}<|tool_call_end|>", 1),
        (
            "<tool_call>rate\n<arg_key>of</arg_key>\n<arg_value>a, <b> [c]</arg_value>\n"
            "<arg_key>n</arg_key><arg_value>2</arg_value></tool_call>",
            1,
        ),
        (f"<|tool_call|>[{WHOLE}]", 1),
        (f"<|START_ACTION|>[{WHOLE.replace('name', 'tool_name')}]<|END_ACTION|>", 1),
        ('<|tool_call>call:rate{of:<|"|>a, <b> [c]<|"|>,n:2}<tool_call|>', 1),
        (f"<|channel|>analysis<|message|>Or {WHOLE}?<|end|><|start|>assistant{HARMONY}", 1),
        (f"<|start|>assistant to=functions.rate<|channel|>commentary json<|message|>{JSON}", 1),
        (f"analysisI need it.assistantcommentary to=functions.rate json{JSON}", 1),
        (f"[THINK]{XML}[/THINK]It is 4.", 0),
        (f"<|channel|>analysis<|message|>{WHOLE}{FINAL}It is 4.", 0),
        ("Mistral writes `[TOOL_CALLS]` first. It is 4.", 0),
        ("[TOOL_CALLS][] It is 4.", 0),
        ("[print(x=1)]", 0),
    ],
)
def test_calls_left_in_the_text(text, count):
    calls = calls_in(chat.parse(completion(text)).text, ["rate"])
    assert [(call.name, call.parsed()) for call in calls] == [("rate", ARGUMENTS)] * count


def test_a_call_that_is_cut_has_no_arguments_and_one_with_no_name_is_unread():
    for text in (XML[:35], f"[TOOL_CALLS]rate[ARGS]{JSON[:9]}"):
        assert [(call.name, call.parsed()) for call in calls_in(text, ["rate"])] == [("rate", None)]
    assert calls_in("<|python_tag|>look it up!", ["rate"]) is None


def own_calls(guard, path="/v1/chat/completions", **body):
    """What the remedy sent for one request of a client's."""
    with guard.http_client() as client:
        assert client.post(f"http://guard{path}", json={"model": "m", "messages": HELLO, **body}).is_success
    return guard.server.bodies[:-1]


@pytest.mark.parametrize(
    ("settings", "client", "inner"),
    [
        ({}, {"max_completion_tokens": 9000, "reasoning_effort": "low"}, (9000, "low")),
        ({}, {"max_tokens": 5}, (1024, None)),
        ({}, {}, (None, None)),
        ({"max_tokens": 70, "reasoning_effort": "high"}, {"reasoning_effort": "low"}, (70, "high")),
    ],
)
def test_a_remedy_in_the_guard_thinks_as_the_client_does(guarded, settings, client, inner):
    off = {"enable_thinking": False}
    sent = own_calls(guarded(lambda body: "Noted.", "plan", **settings), chat_template_kwargs=off, **client)
    assert {(body.get("max_tokens"), body.get("reasoning_effort")) for body in sent} == {inner}
    assert all(body["chat_template_kwargs"] == off for body in sent)


def test_a_remedy_in_the_guard_thinks_as_an_anthropic_client_does(guarded):
    asked = {"max_tokens": 8000, "thinking": {"type": "enabled", "budget_tokens": 4000}}
    sent = own_calls(
        guarded(lambda body: providers.reply("messages", "Ok."), "plan"), "/v1/messages", **asked
    )
    assert sent and all(asked.items() <= body.items() for body in sent)


def test_the_guard_serves_the_plain_request_when_a_template_refuses_the_changed_one(guarded):
    def answer(body):
        changed = prompt_of(body).startswith(HELLO[0]["content"]) and body["messages"] != HELLO
        return failure(500, "Jinja Exception: roles must alternate") if changed else "Noted."

    own_calls(guard := guarded(answer, "plan", out="out"))
    assert guard.server.bodies[-1]["messages"] == HELLO and "refused" in rows("out")[0]["failure"]


def test_the_judge_of_a_scan_gets_the_room_and_effort_that_are_set(serve):
    server = serve(
        lambda body: "Answer: kept" if body["max_tokens"] > 3000 else completion("<think>", "length")
    )
    call = {"id": "c", "function": {"name": "zap", "arguments": "{}"}}
    turn = {"role": "assistant", "content": "Zip time.", "tool_calls": [call]}
    Path("log.jsonl").write_text(json.dumps({"messages": [*HELLO, turn]}))
    for settings, grade in (({"max_tokens": 1000}, "unread"), ({"max_tokens": 4000}, "kept"), ({}, "kept")):
        options = {"base_url": server.url, "settings": {"reasoning_effort": "low", **settings}, "out": "run"}
        scan = knowdo.scan("log.jsonl", judge="openai:j", **options)
        assert scan.summary["probes"]["scan"]["judge"]["grades"] == {grade: 1}
    assert {body["reasoning_effort"] for body in server.bodies} == {"low"}
