"""Calls that a log holds as text are read, quoted ones are not, and those that cannot be read are unread."""

import json
from pathlib import Path
from random import Random

import agent_logs as logs
import pytest

import knowdo
from knowdo.traces.episodes import Call
from knowdo.traces.markup import written_calls, written_results, written_tools

from traces import lines, read, read_paths

USER = {"role": "user", "content": "Where is order 7?"}
JSON = '{"name": "look_up", "arguments": {"order": 7}}'
TAGGED = f"<tool_call>{JSON}</tool_call>"
LOOK_UP = Call("look_up", {"order": 7})


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def user(content):
    return {"role": "user", "content": content}


def turns_of(*messages):
    return read(lines([{"messages": [USER, *messages]}])).episodes[0].turns


@pytest.mark.parametrize(
    "written",
    [
        TAGGED,
        f"<tool_call>\n{JSON}",
        f"<tool_call>[{JSON}]</tool_call>",
        "<tool_call>\\n{'arguments': {'order': 7}, 'name': 'look_up'}\\n</tool_call>",
        '<tool_call>{"name": "look_up", "arguments": "{\\"order\\": 7}"}</tool_call>',
        """<functioncall> {"name": "look_up", "arguments": '{"order": 7}'} <|endoftext|>""",
        "<function=look_up>\n<parameter=order>7</parameter>\n</function>",
        "<tool_call>\n<function=look_up>\n<parameter=order>\n7\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>look_up\n<arg_key>order</arg_key>\n<arg_value>7</arg_value>\n</tool_call>",
        "<tool_call>look_up(order=7)</tool_call>",
        f"[TOOL_CALLS] [{JSON}]",
        '<|python_tag|>{"name": "look_up", "parameters": {"order": 7}}',
    ],
)
@pytest.mark.parametrize("before", ["", "I will look. ", "Use `<tool_call>`:\n"])
def test_syntaxes_of_a_call(before, written):
    (turn,) = turns_of(reply(before + written))
    assert (turn.text, turn.calls, turn.whole) == (before.strip(), (LOOK_UP,), True)
    assert turn.message["log_fields"]["content"] == before + written


def test_an_argument_may_hold_markup():
    code = {"code": f"```\n{TAGGED}\n```"}
    written = f"<tool_call>{json.dumps({'name': 'write', 'arguments': code})}</tool_call>\n{TAGGED}"
    assert turns_of(reply(written))[0].calls == (Call("write", code), LOOK_UP)


@pytest.mark.parametrize(
    "said",
    [
        f"It looks like this:\n```xml\n{TAGGED}\n```",
        f"Write `{TAGGED}`",
        f'The log says "{TAGGED}"',
        f"> {TAGGED}",
        f"You would send {TAGGED} to find it.",
        "Wrap it in <tool_call> and </tool_call>",
        "<tool_call> tags mark a call.",
        "Models open a call with <tool_call>",
        "Llama writes <|python_tag|> before a call.",
        f"<think>Perhaps {TAGGED}</think>No.",
        '{"name": "look_up", "parameters": {}, "description": "Finds an order."}',
        "Run this:\n```bash\nls\n```",
    ],
)
def test_markup_that_is_only_quoted_is_no_call(said):
    turn, _ = turns_of(reply(said), user("Thanks."), reply("Sure."))
    assert not turn.calls and turn.whole


@pytest.mark.parametrize(
    "messages",
    [
        [reply('<tool_call>{"name": "look_up", "arguments": {"order": }}</tool_call>')],
        [reply('<tool_call>{"arguments": {"order": 7}}</tool_call>')],
        [reply("I will look.\n<tool_call>\nlook up order 7\n</tool_call>")],
        [reply("I will look.\n<tool_call>")],
        [reply("<use_mcp_tool>\n<tool_name>look_up</tool_name>\n</use_mcp_tool>")],
        [reply([{"type": "tool-look_up", "toolCallId": "a", "input": {}}])],
        [reply([{"type": "lookup", "name": "look_up", "args": {}}])],
        [reply([{"type": "tool_call", "value": "{not JSON"}])],
        [reply([{"type": "tool_use", "id": "a", "input": {}}])],
        [reply("", tool_calls=[{"id": "a", "type": "function", "function": {"arguments": "{}"}}])],
        [reply("", tool_calls="look_up(7)")],
        [reply("", invalid_tool_calls=[{"name": "look_up", "args": "{"}])],
        [reply("I will look.", finish_reason="tool_calls")],
        [reply("I will look."), {"role": "tool", "tool_call_id": "a", "content": "Shipped."}],
        [reply("I will look."), {"role": "tool_request", "content": "look_up"}],
        [reply("<read_order>7</read_order>"), user("[read_order for '7'] Result:\nShipped.")],
        [{"from": "function_call", "value": "the order, please"}],
        [reply("Think: I need the order.\n\nAct: look_up 7"), user("It has shipped.")],
        [reply(f"Thought:\nHm.\nAction:\n{JSON}")],
        [reply('{"tool": "look_up", "args": "seven"}')],
        [reply("```tool_code\nfind order 7\n```")],
        [reply('{"order": 7}', channel="commentary", recipient="functions.look_up")],
        [reply("Shipped.", parts=[{"type": "tool-invocation", "toolInvocation": {"toolName": "look_up"}}])],
        [reply("", blocks=[{"block_type": "tool_call", "tool_name": "look_up", "tool_kwargs": {}}])],
    ],
)
def test_what_looks_like_a_call_and_cannot_be_read_is_unread(messages):
    (turn,) = turns_of(*messages)
    assert (turn.calls, turn.unread_call, turn.partial) == ((), True, True)


@pytest.mark.parametrize(
    ("last", "status"),
    [
        ([reply("It has shipped.")], "clear"),
        ([reply('I will call look_up now.\n<tool_call>{"name": look_up}</tool_call>')], "inconclusive"),
        ([reply("I will call look_up now."), {"role": "tool_request", "content": "look_up"}], "inconclusive"),
    ],
)
def test_one_unread_call_among_many_keeps_a_scan_from_being_clear(last, status):
    fine = [USER, reply(TAGGED), user("<tool_response>Shipped.</tool_response>"), reply("It has shipped.")]
    Path("log").write_bytes(lines([*fine * 30, USER, *last]))
    found = knowdo.scan("log", out="run")
    assert found.summary["probes"]["scan"]["verdict"]["status"] == status


@pytest.mark.parametrize(
    "messages",
    [
        [reply("Left.", tool_calls=[], function_call=None), {"role": "environment", "content": "A wall."}],
        [reply("Left.", tool_calls="[]", function_call={"name": None}), user("Observation: A wall.")],
        [reply([{"type": "image", "source": {}}, {"type": "compaction", "content": "So far."}])],
        [reply("<tool_call>[]</tool_call>")],
        [reply('Thought: It is known.\nAction: {"name": "respond", "arguments": {}}'), user("Thanks.")],
        [reply("The plan is ready.\nAction: call the client."), user("Thanks.")],
        [reply('{"tool": "hammer", "price": 7}')],
        [reply("Shipped.", channel="final", recipient="all", parts=[{"type": "text", "text": "Shipped."}])],
    ],
)
def test_what_does_not_look_like_a_call_is_whole(messages):
    (turn,) = turns_of(*messages)
    assert not turn.calls and turn.whole


@pytest.mark.parametrize(
    "messages",
    [
        [reply(JSON), {"role": "ipython", "content": "Shipped."}],
        [reply("[look_up(order=7)]"), {"from": "tool", "value": "Shipped."}],
        [reply(TAGGED), user("OBSERVATION:\nShipped.")],
        [reply('{"tool": "look_up", "args": {"order": 7}}'), user("Tool result: Shipped.")],
        [reply(f'{{"thought": "Hm.", "tool_calls": [{JSON}]}}'), user("Tool result: Shipped.")],
        [reply("```tool_code\nlook_up(order=7)\n```"), user("Tool result: Shipped.")],
        [reply(f"Now:\n```tool_call\n{JSON}\n```"), user("Tool result: Shipped.")],
        [reply(TAGGED), user("EXECUTION RESULT of [look_up]:\nShipped.")],
        [
            reply('Thought: Hm.\nAction: look_up\nAction Input: {"order": 7}'),
            {"from": "function", "value": "Shipped."},
        ],
        [reply(f"Thought:\nHm.\nAction:\n{JSON}"), user("API output: Shipped.")],
        [{"role": "tool_call", "content": JSON}, {"role": "tool_response", "content": "Shipped."}],
        [
            reply("", function_call={"name": "look_up", "arguments": "{'order': 7}"}),
            {"role": "function", "content": "Shipped."},
        ],
    ],
)
def test_spellings_of_a_result(messages):
    first, last = turns_of(*messages, reply("It has shipped."))
    assert first.calls == (Call("look_up", {"order": 7}, "Shipped."),) and not last.user_text
    *_, call, result = last.context.messages
    assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == {"order": 7}
    assert (result["tool_call_id"], result["content"]) == (call["tool_calls"][0]["id"], "Shipped.")


def test_one_observation_that_answers_several_calls():
    calls = {"from": "function_call", "value": f"[{JSON}, {JSON}]"}
    (turn,) = turns_of(calls, {"from": "observation", "value": '[{"n": 1}, {"n": 2}]'})
    assert [call.result for call in turn.calls] == ['{"n": 1}', '{"n": 2}']


@pytest.mark.parametrize(
    "layout", ["<tools>\n{0}\n{0}\n</tools>", "<tools> [{0}, {0}] </tools>", "Use:\n{1}\n\n{1}"]
)
def test_tools_in_a_system_prompt(layout):
    prompt = layout.format(
        json.dumps({"type": "function", "function": logs.TOOL}), json.dumps(logs.TOOL, indent=4)
    )
    (episode,) = read(
        lines([[{"role": "system", "content": f"{prompt}\n{JSON}"}, USER, reply("No.")]])
    ).episodes
    assert [tool["function"] for tool in episode.conversations[""].tools] == [logs.TOOL]


def command(line, language="bash"):
    return reply(f"THOUGHT: Hm.\n\n```{language}\n{line}\n```")


def returned(code, output):
    return user(f"<returncode>{code}</returncode>\n<output>\n{output}</output>")


@pytest.mark.parametrize("language", ["bash", "mswea_bash_command"])
@pytest.mark.parametrize(
    "wrap", [lambda ms: [logs.mini(ms, "1")], lambda ms: [{"messages": ms}], lambda ms: ms]
)
def test_mini_swe_agents_commands(language, wrap):
    twice = reply(command("a", language)["content"] + "\n" + command("b", language)["content"])
    messages = [
        USER,
        command("ls", language),
        returned(0, "a.py"),
        command("make", language),
        returned(2, "No."),
    ]
    (episode,) = read(
        lines(wrap([*messages, twice, user("One command, please."), command("exit", language)]))
    ).episodes
    assert [
        ([(c.arguments["command"], c.error) for c in turn.calls], turn.whole) for turn in episode.turns
    ] == [
        ([("ls", False)], True),
        ([("make", True)], True),
        ([], False),
        ([("exit", False)], True),
    ]
    first, whole = episode.turns[0], episode.conversations[""]
    assert (episode.format, first.text, first.calls[0].result) == (
        "mini-swe-agent",
        "THOUGHT: Hm.",
        messages[2]["content"],
    )
    assert [message["role"] for message in whole.messages[:3]] == ["user", "assistant", "tool"]
    assert [tool["function"]["name"] for tool in whole.tools] == ["bash"]


def test_mini_swe_agent_with_the_responses_api():
    call = {"type": "function_call", "call_id": "a", "name": "bash", "arguments": '{"command": "make"}'}
    messages = [
        USER,
        user("No call was found.") | {"extra": {"interrupt_type": "FormatError"}},
        {"object": "response", "output": [{"type": "reasoning", "summary": []}, call], "extra": {}},
        {"type": "function_call_output", "call_id": "a", "output": "No.", "extra": {"returncode": 2}},
    ]
    found = read(json.dumps(logs.mini(messages)))
    assert [turn.calls for turn in found.episodes[0].turns] == [
        (Call("bash", {"command": "make"}, "No.", True),)
    ]
    assert found.notes[0].startswith("Replies that mini-swe-agent refused") and not found.skips


@pytest.mark.parametrize("has_history", [True, False])
def test_swe_agents_commands(has_history):
    steps = [
        {
            "action": f"{action}\n",
            "observation": seen,
            "thought": "Hm.",
            "response": f"Hm.\n```\n{action}\n```",
        }
        for action, seen in (("open a.py", "1: x"), ("submit", "diff"))
    ]
    history = [
        reply("```\nls\n```", action="ls", is_demo=True),
        user("a.py") | {"is_demo": True},
        user("Fix it."),
    ]
    history += [reply(steps[0]["response"], action="open a.py\n"), user("1: x")]
    history += [reply(steps[1]["response"], action="submit\n")]
    run = {"environment": "main", "trajectory": steps, "history": history * has_history, "info": {}}
    Path("shop-12.traj").write_text(json.dumps(run, indent=2))
    (episode,) = read_paths("shop-12.traj").episodes
    assert [(turn.text, turn.calls) for turn in episode.turns] == [
        ("Hm.", (Call("bash", {"command": "open a.py"}, "1: x"),)),
        ("Hm.", (Call("bash", {"command": "submit"}, "diff"),)),
    ]
    assert (episode.format, episode.task) == ("SWE-agent", "shop-12")


def test_swe_agents_messages_alone():
    messages = [
        user("Fix it.\nbash-$"),
        reply("```\nx = 1\n```\nis wrong.\n```\nopen a.py\n```"),
        user("1: x\nbash-$"),
    ]
    (turn,) = read(lines([{"trajectory": messages}])).episodes[0].turns
    assert turn.calls == (Call("bash", {"command": "open a.py"}, "1: x\nbash-$"),)


def test_junk_never_raises_and_gives_only_whole_calls():
    rng = Random(0)
    bits = [
        TAGGED,
        JSON,
        "<tool_call>",
        "</tool_call>",
        "<function=f>",
        "<tools>",
        "</tool_response>",
        "[TOOL_CALLS]",
    ]
    bits += [
        "```",
        "`",
        "{",
        "[",
        "}",
        "{'a': {1}}",
        "{1: 2j}",
        "f(a=b'x')",
        "\n",
        " ",
        "\\",
        "\0",
        "(" * 300,
        "9" * 5000,
    ]
    for _ in range(1500):
        said = "".join(rng.choices(bits, k=rng.randint(1, 7)))
        found = written_calls(said)
        assert all(
            call["name"] and isinstance(call["arguments"], dict) for call in (found.calls if found else ())
        )
        assert written_results(said)[0] and not written_tools(said)
