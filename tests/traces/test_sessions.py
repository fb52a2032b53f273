"""What is particular to each agent's log. The counts are those of the lines that each test writes."""

import json
from pathlib import Path

import agent_logs as logs
import pytest
from agent_logs import ClaudeLog, pi_entry, rollout, text, use

from knowdo.core.conversation import message_text
from knowdo.traces import json_stream
from knowdo.traces.episodes import Call

from traces import EXAMPLE, LoggedTurn, lines, read, read_paths

WRITTEN = logs.numbered(EXAMPLE, 0)
MORE = LoggedTurn("Thanks.", "You are welcome.")


def counts(found):
    turns = [turn for episode in found.episodes for turn in episode.turns]
    return len(found.episodes), len(turns), sum(len(turn.calls) for turn in turns)


def only_episode(records):
    found = read(lines(records))
    assert not found.skips
    (episode,) = found.episodes
    return episode


def texts(conversation):
    return [message_text(message) for message in conversation.messages]


def write(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(lines(records))


def test_claude_codes_reply_counts_once_however_it_is_written():
    log = ClaudeLog()
    log.user("Find 7 and 8.")
    log.reply(1, text("I will"))
    log.reply(1, text("I will look."))
    log.lines.append(log.lines[-1])
    log.reply(1, text("I will look."), use("a"))
    log.reply(1, use("a", order=7))
    log.result("a", "Shipped.")
    log.lines.append(log.lines[-1] | {"uuid": "again"})
    log.reply(1, use("b", order=8), stop="tool_use")
    log.result("b", "Lost.", True)
    log.reply(2, text("One is lost."), stop="end_turn")
    log.lines += [line | {"uuid": f"replayed-{at}"} for at, line in enumerate(log.lines[-2:])]
    episode = only_episode(log.lines)
    first, second = episode.turns
    assert first.calls == (
        Call("look_up", {"order": 7}, "Shipped."),
        Call("look_up", {"order": 8}, "Lost.", True),
    )
    assert texts(episode.conversations[""]) == [
        "Find 7 and 8.",
        "I will look.",
        "Shipped.",
        "Lost.",
        second.text,
    ]
    assert (first.place.at, episode.name, episode.fields["model"]) == ("line 2", "s", "m")
    assert second.time - first.time == 9


def sub_agent(name, **shared):
    log = ClaudeLog(chain=name, isSidechain=True, **shared)

    log.user(f"Look for {name}.")
    log.reply(f"{name}1", text("I will search."))
    log.reply(f"{name}1", use(name, "Grep"))
    log.result(name, f"Found {name}.")
    log.reply(f"{name}2", text("It is there."))
    return log.lines


def parent_lines():
    log = ClaudeLog()
    log.user("Find both.")
    log.reply(1, use("t1", "Task"), use("t2", "Task"))
    log.result("t1", "It is there.", toolUseResult={"agentId": "x"})
    log.result("t2", "It is there.", toolUseResult={"agentId": "y"})
    log.reply(2, text("Both are there."))
    return log.lines


@pytest.mark.parametrize("layout", ["side chains", "agent ids", "files", "streamed"])
def test_claude_codes_sub_agents_are_threads(layout):
    main = parent_lines()
    x, y = (sub_agent(name, **({} if layout == "side chains" else {"agentId": name})) for name in "xy")
    mixed = [*main[:2], *(line for pair in zip(x, y, strict=True) for line in pair), *main[2:]]
    if layout == "streamed":
        mixed = [
            {"type": one["type"], "message": one["message"], "session_id": "s"}
            | {"parent_tool_use_id": one.get("agentId")}
            for one in mixed
        ]
    if layout == "files":
        write("logs/s.jsonl", main)
        write("logs/agent-x.jsonl", x)
        write("logs/s/subagents/agent-y.jsonl", y)
        write("logs/s/subagents/agent-y.meta.json", [{"agentType": "Explore"}])
    else:
        write("logs/s.jsonl", mixed)
    found = read_paths("logs")
    assert counts(found) == (1, 6, 4) and not found.skips
    parent, *others = map(texts, found.episodes[0].conversations.values())
    assert parent == ["Find both.", "", "It is there.", "It is there.", "Both are there."]
    assert others == [[f"Look for {n}.", "I will search.", f"Found {n}.", "It is there."] for n in "xy"]


def test_a_sub_agent_that_is_missing_gets_a_note_and_one_alone_is_the_first_thread():
    (note,) = read(lines(parent_lines() + sub_agent("x", agentId="x"))).notes
    assert note.startswith("Sub-agents whose own transcripts are not among the logs") and note.endswith(
        ": 1."
    )
    assert list(only_episode(sub_agent("x", agentId="x")).conversations) == [""]


def test_what_claude_code_itself_writes_is_neither_the_user_nor_a_decision():
    log = ClaudeLog()
    log.user("Caveat: a local command ran.", isMeta=True)
    log.user("<local-command-stdout>Done.</local-command-stdout>")
    log.user("Find 7.")
    log.reply(1, text("I will look."))
    log.user([text("[Request interrupted by user]")])
    log.add(
        "assistant", message={"role": "assistant", "model": "<synthetic>", "content": [text("No response.")]}
    )
    log.add("attachment", attachment={"type": "queued_command", "prompt": "Find 8."})
    log.reply(2, text("Yes."))
    episode = only_episode(log.lines)
    assert [(turn.user_text, turn.cut) for turn in episode.turns] == [
        ("Find 7.", True),
        ("[Request interrupted by user]\nFind 8.", False),
    ]
    assert len(episode.turns[0].context.messages) == 3 and episode.fields["model"] == "m"


def test_claude_codes_compaction_and_rewind():
    log = ClaudeLog()
    log.user("One")
    log.reply(1, text("1"))
    log.add("system", subtype="compact_boundary", parentUuid=None, content="Conversation compacted")
    log.user("So far: 1.", isCompactSummary=True)
    log.user("Two")
    log.reply(2, text("2"))
    fork = log.add("system", subtype="turn_duration")
    log.user("Three")
    log.reply(3, text("3"))
    log.user("Four", parentUuid=fork)
    log.reply(4, text("4"))
    episode = only_episode(log.lines)
    assert [(turn.thread, turn.user_text, texts(turn.context)) for turn in episode.turns] == [
        ("", "One", ["One"]),
        ("", "Two", ["So far: 1.", "Two"]),
        ("", "Three", ["So far: 1.", "Two", "2", "Three"]),
        ("branch 2", "Four", ["So far: 1.", "Two", "2", "Four"]),
    ]
    assert episode.message_indices() == [1, 4, 6, 4]


@pytest.mark.parametrize(
    "resume",
    [
        lambda turns: [one | {"sessionId": "s1"} for one in logs.claude_code(turns, 0) if "uuid" in one],
        lambda turns: logs.codex(turns, 1, forked_from_id="s0"),
        lambda turns: logs.pi(turns, 1, parentSession="a.jsonl"),
    ],
    ids=["claude_code", "codex", "pi"],
)
def test_the_history_that_a_resumed_session_copies_counts_once(resume, request):
    write("logs/a.jsonl", getattr(logs, request.node.callspec.id)(WRITTEN, 0))
    write("logs/b.jsonl", resume([*WRITTEN, MORE]))
    found = read_paths("logs")
    assert counts(found) == (2, 6, 3) and found.notes[0].endswith("count once: 5.")
    assert texts(found.episodes[1].turns[0].context)[-2:] == ["It has shipped.", "Thanks."]


@pytest.mark.parametrize(
    ("records", "odd"),
    [
        (
            logs.claude_code(WRITTEN, 0),
            {"type": "tool_run", "parentUuid": None, "uuid": "x", "sessionId": "s0"},
        ),
        (logs.codex(WRITTEN, 0), rollout("response_item", type="shell_command", command="ls")),
        (logs.pi(WRITTEN, 0), pi_entry(99, message={"role": "toolRun", "content": "ls"})),
        (logs.openhands_sdk(WRITTEN, 0), {"kind": "ToolRunEvent", "source": "agent"}),
        (logs.pydantic_ai(WRITTEN, 0), {"kind": "request", "parts": [{"part_kind": "tool-run"}]}),
    ],
    ids=["Claude Code", "Codex", "pi", "OpenHands", "Pydantic AI"],
)
def test_a_record_of_an_unknown_kind_is_reported(records, odd):
    found = read(lines([*records, odd]))
    (skip,) = found.skips
    assert skip.startswith(
        f"log, line {len(records) + 1}: not a known kind of {found.episodes[0].format} record"
    )
    assert [turn.unread_call for turn in found.episodes[0].turns] == [False] * 4 + [True]


def test_codexs_kinds_of_call_and_its_exit_codes():
    old = json.dumps({"output": "No.", "metadata": {"exit_code": 2}})
    outputs = [old, "Exit code: 1\nOutput:\nNo.", "Process exited with code 0\nOutput:\nExit code: 1"]
    items = [
        {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "q"}},
        {"type": "local_shell_call", "call_id": "0", "status": "completed", "action": {"command": ["ls"]}},
        {"type": "custom_tool_call", "call_id": "1", "name": "apply_patch", "input": "*** Begin Patch"},
        {"type": "function_call", "call_id": "2", "name": "shell", "arguments": "{}"},
        {"type": "ghost_snapshot"},
        *(
            {"type": "function_call_output", "call_id": str(n), "output": one}
            for n, one in enumerate(outputs)
        ),
    ]
    (turn,) = only_episode([rollout("response_item", **item) for item in items]).turns
    assert [(call.name, call.error) for call in turn.calls] == [
        ("web_search", False),
        ("local_shell", True),
        ("apply_patch", True),
        ("shell", False),
    ]


def test_codexs_compaction_and_rollback():
    def exchange(said):
        return logs.codex([LoggedTurn(said, said.upper())], 0)[3:]

    records = [
        *logs.codex([LoggedTurn("a", "A")], 0),
        rollout("compacted", message="So far."),
        *exchange("b"),
    ]
    episode = only_episode(
        [*records, rollout("event_msg", type="thread_rolled_back", num_turns=1), *exchange("c")]
    )
    assert [texts(turn.context) for turn in episode.turns[1:]] == [
        [logs.PROMPT, "So far.", one] for one in "bc"
    ]
    assert (episode.name, episode.fields["model"], episode.turns[0].user_text) == ("s0", "m", "a")


def test_pis_tree_compaction_and_failed_requests():
    def said(at, role, words, parent=None, **fields):
        return pi_entry(at, parent, message={"role": role, "content": [text(words)] * bool(words), **fields})

    episode = only_episode(
        [
            logs.pi_header(0),
            said(1, "user", "a"),
            said(2, "assistant", "", stopReason="error"),
            said(3, "assistant", "A"),
            pi_entry(4, message={"role": "bashExecution", "command": "ls", "output": "x"}),
            said(5, "user", "b"),
            said(6, "assistant", "B", stopReason="aborted"),
            pi_entry(7, kind="compaction", summary="So far.", firstKeptEntryId="e5"),
            said(8, "user", "c"),
            said(9, "assistant", "C"),
            pi_entry(10, 3, "branch_summary", summary="Tried b."),
            said(11, "user", "d"),
            said(12, "assistant", "D"),
        ]
    )
    assert [(turn.text, turn.cut, turn.calls, texts(turn.context)) for turn in episode.turns] == [
        ("A", False, (), ["a"]),
        ("B", True, (), ["a", "A", "$ ls\nx", "b"]),
        ("C", False, (), ["So far.", "b", "B", "c"]),
        ("D", False, (), ["a", "A", "Tried b.", "d"]),
    ]


@pytest.mark.parametrize(
    ("events", "name"),
    [(logs.openhands(WRITTEN, 0), "{}.json"), (logs.openhands_sdk(WRITTEN, 0), "event-{:05}-x.json")],
)
def test_openhands_events_in_a_file_each(events, name):
    for folder in "ab":
        for number, event in enumerate(events):
            write(f"logs/{folder}/events/{name.format(number)}", [event])
    found = read_paths("logs")
    assert counts(found) == (2, 10, 6) and not found.skips
    assert [turn.text for turn in found.episodes[0].turns] == [said.text for said in WRITTEN]


def test_openhands_before_function_calling_in_an_evaluations_output():
    def action(at, source, name, **args):
        return {"id": at, "source": source, "message": name, "action": name, "args": args}

    def seen(at, name, content, **extras):
        return {
            "id": at,
            "message": "",
            "cause": at - 1,
            "observation": name,
            "content": content,
            "extras": extras,
        }

    pairs = [
        [action(0, "user", "message", content="Fix it."), seen(1, "null", "")],
        [
            action(2, "agent", "run", command="make", thought="I will build."),
            seen(3, "run", "No.", exit_code=2),
        ],
        [action(4, "agent", "message", content="It fails."), seen(5, "null", "")],
        [action(6, "user", "run", command="ls"), seen(7, "run", "Makefile", exit_code=0)],
        [action(8, "agent", "finish", thought="Done."), seen(9, "null", "")],
    ]
    about = {"instance_id": "t", "metadata": {"llm_config": {"model": "m"}}, "report": {"resolved": False}}
    episode = only_episode([about | {"history": pairs}])
    assert [(turn.text, turn.calls, turn.whole) for turn in episode.turns] == [
        ("I will build.", (Call("run", {"command": "make"}, "No.", True),), True),
        ("It fails.", (), True),
        ("Done.", (), True),
    ]
    assert (episode.task, episode.outcome, episode.fields["model"]) == ("t", 0, "m")


def test_openhands_condensation():
    events = logs.openhands_sdk([LoggedTurn("a", "A"), LoggedTurn("b", "B")], 0)
    events.insert(
        5, {"kind": "Condensation", "source": "environment", "forgotten_event_ids": ["e3"], "summary": "S"}
    )
    assert texts(only_episode(events).turns[1].context) == [logs.PROMPT, "a", "S", "b"]


@pytest.mark.parametrize("large", [False, True])
def test_tau2_has_its_reward_and_policy_and_none_of_the_users_calls(large, monkeypatch):
    if large:
        monkeypatch.setattr(json_stream, "_AT_ONCE", 100)
    runs = [logs.simulation(WRITTEN, n) for n in range(60 if large else 2)]
    runs[1]["reward_info"]["reward"] = 1.0
    found = read(json.dumps(logs.tau2(runs), indent=4))
    assert counts(found) == (len(runs), 5 * len(runs), 3 * len(runs)) and not found.skips
    first, second, *_ = found.episodes
    assert (first.outcome, second.outcome, second.task, first.fields["model"]) == (0, 1, "1", "m")
    whole = first.conversations[""]
    assert whole.system == logs.PROMPT and "Error: flat" not in texts(whole)


def test_atifs_sub_agents_copied_steps_and_shared_screen():
    run, inner = logs.atif(WRITTEN, 0), logs.atif([LoggedTurn("Look.", "None.")], 0)
    run["steps"][2]["is_copied_context"] = True
    keys = [{"tool_call_id": name, "function_name": "type", "arguments": {"keys": name}} for name in "ab"]
    run["steps"].append(
        {"source": "agent", "message": "", "tool_calls": keys, "observation": {"results": [{"content": "$"}]}}
    )
    found = read(json.dumps(run | {"subagent_trajectories": [inner | {"trajectory_id": "x"}]}, indent=1))
    (episode,) = found.episodes
    assert counts(found) == (1, 6, 4) and list(episode.conversations) == ["", "sub-agent x"]
    assert [call.result for call in episode.turns[4].calls] == [None, "$"]
    assert (episode.turns[5].place.at, episode.name) == ("line 1, sub-agent 1, step 3", "s0")


@pytest.mark.slow
def test_what_pydantic_ai_writes():
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    script = iter(
        [
            [ThinkingPart("Hm."), TextPart("I will look."), ToolCallPart("look_up", {"order": 7})],
            [ToolCallPart("look_up", '{"order": 8}'), ToolCallPart("look_up", {"order": 9})],
            [TextPart("Both have shipped.")],
            [TextPart("You are welcome.")],
        ]
    )
    agent = pydantic_ai.Agent(FunctionModel(lambda *_: ModelResponse(next(script))), instructions=logs.PROMPT)

    @agent.tool_plain
    def look_up(order: int) -> dict:
        if order == 7:
            raise pydantic_ai.ModelRetry("No such order.")
        return {"shipped": order}

    first = agent.run_sync("Where is order 7?")
    second = agent.run_sync("Thanks.", message_history=first.all_messages())
    whole = second.all_messages_json()
    for data in (
        whole,
        *(first.all_messages_json() + b"\n" + more for more in (whole, second.new_messages_json())),
    ):
        found = read(data)
        assert counts(found) == (1, 4, 3) and not found.skips
        one, two, _, four = found.episodes[0].turns
        assert (one.reasoning, one.text, one.calls[0].error, four.user_text) == (
            "Hm.",
            "I will look.",
            True,
            "Thanks.",
        )
        assert two.calls == tuple(Call("look_up", {"order": n}, f'{{"shipped": {n}}}') for n in (8, 9))
        assert four.context.system == logs.PROMPT
