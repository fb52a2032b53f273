"""Shapes that logs take in the wild: other writers, split records, and the files that lie beside a log."""

import json
from pathlib import Path

import agent_logs as logs
import pytest

import knowdo

from tests.traces import exports
from tests.traces.test_exports import accounts, meaning, talk
from tests.traces.test_sessions import WRITTEN, counts, write
from traces import lines, read, read_paths, transcript

SESSION = "0b1c2d3e-1111-4222-8333-444455556666"
ASKED = {"role": "user", "content": "Where is order 7?"}
ANSWER = {"role": "assistant", "content": "I will call look_up now."}
LISTED = [{"name": "look_up", "args": {"order": 7}}]


def item(stage, id_, kind, **fields):
    return {"type": f"item.{stage}", "item": {"id": id_, "type": kind, **fields}}


def command(stage, id_, text, code=None):
    output = "" if code is None else f"exit {code}"
    return item(stage, id_, "command_execution", command=text, aggregated_output=output, exit_code=code)


def codex_run(*items):
    return [{"type": "thread.started", "thread_id": "t"}, {"type": "turn.started"}, *items]


def test_codex_exec_gives_each_call_once_with_the_message_before_it():
    plan, search = {"items": [{"text": "Mend", "completed": False}]}, {"server": "docs", "tool": "find"}
    run = codex_run(
        item("completed", "0", "error", message="A skill was left out."),
        item("started", "1", "todo_list", **plan),
        item("completed", "2", "reasoning", text="Tests first."),
        item("completed", "3", "agent_message", text="I will run the tests."),
        *(command("started", "4", "pytest"), command("started", "5", "ls")),
        *(command("completed", "5", "ls", 0), command("completed", "4", "pytest", 1)),
        item("started", "6", "web_search", query=""),
        item("completed", "6", "web_search", query="off by one"),
        item(
            "completed", "7", "mcp_tool_call", **search, arguments={"q": "range"}, error={"message": "Down."}
        ),
        item(
            "completed", "8", "file_change", changes=[{"path": "a.py", "kind": "update"}], status="completed"
        ),
        item("completed", "9", "agent_message", text="It is mended."),
        item("completed", "1", "todo_list", **plan),
        {"type": "turn.completed", "usage": {}},
    )
    found = read(lines(run + codex_run(command("started", "4", "pytest"))))
    assert counts(found) == (2, 7, 7) and not found.skips
    turns = found.episodes[0].turns
    assert (turns[1].reasoning, turns[1].text) == ("Tests first.", "I will run the tests.")
    assert [(call.name, call.arguments, call.result, call.error) for t in turns[1:4] for call in t.calls] == [
        ("command_execution", {"command": "pytest"}, "exit 1", True),
        ("command_execution", {"command": "ls"}, "exit 0", False),
        ("web_search", {"query": "off by one"}, "", False),
        ("mcp__docs__find", {"q": "range"}, "Down.", True),
    ]


def test_a_call_that_codex_exec_does_not_print_is_no_finding():
    said = ("Let me run the tests now.", "All 12 tests pass.")
    write("log", codex_run(*(item("completed", str(n), "agent_message", text=t) for n, t in enumerate(said))))
    assert not knowdo.scan("log", out="run").summary["probes"]["scan"]["findings"]


def test_an_unknown_item_of_codex_exec_is_an_unread_call():
    write("log", codex_run(command("completed", "0", "ls", 0), item("completed", "1", "image_tool_call")))
    assert accounts()[0][2:] == (1, 1)


def harbor_step(message, call=None, **extra):
    step = {"source": "agent", "message": message or f"Executed Bash {call}", "extra": extra}
    if call:
        step["tool_calls"] = [{"tool_call_id": call, "function_name": "Bash", "arguments": {"command": call}}]
        step["observation"] = {"results": [{"source_call_id": call, "content": "ok"}]}
    return step


def trajectory(*steps):
    return {"schema_version": "ATIF-v1.2", "steps": [{"source": "user", "message": "Mend it."}, *steps]}


def test_a_reply_that_harbor_split_is_one_and_its_side_chain_is_a_thread():
    aside = {"source": "user", "message": "Search.", "extra": {"is_sidechain": True}}
    steps = [
        harbor_step("Let me look."),
        harbor_step("", "a"),
        aside,
        harbor_step("Found.", is_sidechain=True),
    ]
    (episode,) = read(json.dumps(trajectory(*steps, harbor_step("", "b"), harbor_step("Done.")))).episodes
    assert [(turn.thread, turn.text, len(turn.calls)) for turn in episode.turns] == [
        ("", "Let me look.", 1),
        ("sub-agent 2", "Found.", 0),
        ("", "", 1),
        ("", "Done.", 0),
    ]


def test_a_harbor_job_gives_one_episode_for_each_trial_with_its_task_and_reward():
    for name in ("config.json", "result.json", "job.log"):
        write(f"job/{name}", [{"job_name": "nightly"}])
    for trial in ("sort__a", "sort__b"):
        write(f"job/{trial}/agent/trajectory.json", [trajectory(harbor_step("Look.", "a"))])
        write(f"job/{trial}/agent/trajectory.summary-1.json", [trajectory(harbor_step("So far, a."))])
        write(f"job/{trial}/agent/sessions/own.jsonl", [{"messages": [ASKED, ANSWER]}])
        write(f"job/{trial}/verifier/reward.txt", [0])
    result = {
        "task_name": "sort",
        "trial_name": "first",
        "verifier_result": {"rewards": {"reward": 1, "f": 0.5}},
    }
    write("job/sort__a/result.json", [result])
    found = read_paths("job")
    assert counts(found) == (2, 4, 2) and not found.skips and not found.notes
    assert [(one.task, one.outcome, list(one.conversations)) for one in found.episodes] == [
        ("sort", reward, ["", "sub-agent summary-1"]) for reward in (1, 0)
    ]
    (alone,) = read_paths("job/sort__a/agent/trajectory.json", reward="verifier_result.rewards.f").episodes
    assert (alone.name, alone.outcome) == ("first", 0.5)


def test_atif_steps_whose_messages_have_roles():
    call = {"tool_calls": [{"id": "a", "name": "look_up", "arguments": {}}]}
    steps = [{"step_id": 1, "message": ASKED}, {"step_id": 2, "message": ANSWER, **call}]
    steps[1]["observation"] = {"results": [{"source_call_id": "a", "content": "Shipped."}]}
    (episode,) = read(json.dumps({"schema_version": "1.5", "steps": steps})).episodes
    assert (episode.format, episode.turns[0].calls[0].result) == ("ATIF", "Shipped.")


def test_the_files_beside_a_log_are_passed_over():
    Path("logs").mkdir()
    Path(f"logs/{SESSION}.jsonl").write_bytes(logs.AGENT_WRITERS["Claude Code"]([WRITTEN], None))
    write("logs/run.traj", [{"history": [ASKED, ANSWER]}])
    for name in (
        *(f"{SESSION}/tool-results/a.txt", f"{SESSION}/subagents/workflows/w/journal.jsonl"),
        *("memory/MEMORY.md", "sessions-index.json", "run.pred", "run.trace.log"),
        *("other/memory/kept.jsonl", "other/agent/kept.jsonl", "other/result.json"),
    ):
        write(f"logs/{name}", [{"messages": [ASKED, ANSWER]}])
    found = read_paths("logs")
    names = sorted(Path(episode.place.file).name for episode in found.episodes)
    assert names == [f"{SESSION}.jsonl", "kept.jsonl", "kept.jsonl", "result.json", "run.traj"]
    assert not found.skips


@pytest.mark.parametrize("with_traces", [True, False])
def test_a_langsmith_patch_need_not_say_what_kind_of_run_it_ends(with_traces):
    records = []
    for run in exports.langsmith([talk(0, 1)], with_traces):
        ended = {name: run.pop(name, None) for name in ("end_time", "outputs")}
        records += [run, {"id": run["id"], **ended}]
    found = read(lines(records))
    assert counts(found) == (1, 4, 3) and not found.skips
    assert meaning(found.episodes[0].conversations[""].messages) == meaning(transcript(talk(0, 1)))


def test_spans_that_each_have_a_trace_of_their_own_count_once():
    spans = list(exports.vercel([talk(0, 1)], 5))
    for number, span in enumerate(spans):
        span["_spanContext"]["traceId"], span["endTime"] = f"trace{number}", span["startTime"]
        del span["parentSpanContext"]
        if span["name"] == "ai.generateText":
            span["attributes"]["ai.response.text"] = "Anything else?"
            span["endTime"] = [span["startTime"][0] + 1000, 0]
    found = read(lines(spans))
    assert counts(found) == (1, 4, 3) and not found.skips


@pytest.mark.parametrize("as_row", [False, True])
def test_a_trace_inside_the_response_of_a_databricks_endpoint(as_row):
    (trace,) = exports.mlflow([talk(0, 1)[:3]], 3)
    response = {"choices": [{"message": ANSWER}], "databricks_output": {"trace": trace}}
    row = {"databricks_request_id": "r", "response": json.dumps(response)}
    assert counts(read(json.dumps(row if as_row else response))) == (1, 3, 3)


def test_a_choice_is_a_reply_even_under_the_users_role():
    response = {"choices": [{"message": {"role": "user", "content": "Shipped."}}]}
    assert counts(read(json.dumps({"request": {"messages": [ASKED]}, "response": response}))) == (1, 1, 0)


def test_a_command_in_a_block_whose_result_has_the_role_of_a_tool():
    reply = {"role": "assistant", "content": "```bash\nmake\n```"}
    result = {"role": "tool", "content": "<returncode>2</returncode>\n<output>No rule.</output>"}
    (call,) = read(json.dumps({"messages": [ASKED, reply, result]})).episodes[0].turns[0].calls
    assert (call.name, call.arguments, call.error) == ("bash", {"command": "make"}, True)


@pytest.mark.parametrize(
    ("record", "calls", "unread"),
    [
        ({"messages": [ASKED, {"message": ANSWER, "tool_calls": LISTED}]}, 1, False),
        ({"messages": [ASKED, ANSWER | {"invocations": LISTED}]}, 0, True),
        ({"messages": [ASKED, ANSWER], "tool_calls": LISTED}, 0, True),
        ({"messages": [ASKED], "response": ANSWER["content"], "tools_used": LISTED}, 0, True),
        ({"messages": [ASKED, ANSWER], "steps": LISTED}, 0, True),
        ({"messages": [ASKED, ANSWER], "helper": [ASKED, ANSWER | {"tool_calls": LISTED}]}, 0, True),
        ({"messages": [ASKED, ANSWER], "reference": [ASKED, ANSWER | {"tool_calls": LISTED}]}, 0, False),
        ({"messages": [ASKED], "response": "Message(content=None, tool_calls=[Call(id='a')])"}, 0, True),
        ({"messages": [ASKED, ANSWER], "tool_calls": 0, "expected_tool_calls": LISTED}, 0, False),
        ({"messages": [ASKED, ANSWER | {"tools": [{"name": "look_up", "parameters": {}}]}]}, 0, False),
    ],
)
def test_calls_beside_a_reply_never_vanish(record, calls, unread):
    (turn,) = read(json.dumps(record)).episodes[0].turns
    assert (len(turn.calls), turn.unread_call) == (calls, unread)


TYPED = {"plan": "I will list it.", "commands": [{"keystrokes": "cd a\n"}, {"keystrokes": "ls\n"}]}
UI_CALL = {"type": "tool-look_up", "toolCallId": "a", "state": "output-available", "input": {}, "output": "b"}


@pytest.mark.parametrize(
    ("content", "answer", "calls", "unread"),
    [
        ("[look_up(order=7), ping()]", None, [("look_up", None), ("ping", None)], False),
        ("[Look Up Order(order=7)]", None, [], True),
        ("<execute_bash>\nls\n</execute_bash>", "tool", [("execute_bash", "b")], False),
        ("[see the manual (page 7)]", None, [], False),
        (json.dumps(TYPED), "user", [("bash_command", ""), ("bash_command", "b")], False),
        (json.dumps(TYPED)[:-5], "user", [], True),
        ('The word "keystrokes" means key presses.', "user", [], False),
        (f"Now:\n```json\n{json.dumps(LISTED[0])}\n```", "tool", [("look_up", "b")], False),
        (f"For example:\n```json\n{json.dumps(LISTED[0])}\n```", "user", [], False),
        ([{"type": "step-start"}, UI_CALL], None, [], True),
    ],
)
def test_other_ways_to_write_a_call(content, answer, calls, unread):
    after = [{"role": answer, "content": "b"}] if answer else []
    (turn,) = read(json.dumps([ASKED, {"role": "assistant", "content": content}, *after])).episodes[0].turns
    assert ([(call.name, call.result) for call in turn.calls], turn.unread_call) == (calls, unread)


def old_event(at, kind, name, source="agent", **fields):
    body = (
        {"args": fields} if kind == "action" else {"content": fields.pop("content"), "extras": {}, **fields}
    )
    return {"id": at, "source": source, "message": "", kind: name, **body}


@pytest.mark.parametrize(
    ("kind", "content"), [("delegate", "It is 3.1."), ("error", "Delegator agent encountered an error")]
)
@pytest.mark.parametrize("is_logged", [True, False])
def test_a_delegate_of_openhands_is_a_thread(kind, content, is_logged):
    inner = [
        old_event(2, "action", "browse", url="docs"),
        old_event(3, "observation", "browse", content="Version 3.1", cause=2),
        old_event(4, "action", "finish", thought="Found."),
    ]
    events = [
        old_event(0, "action", "message", "user", content="Which version?"),
        old_event(1, "action", "delegate", agent="BrowsingAgent", inputs={"task": "Read docs."}),
        *inner * is_logged,
        old_event(5, "observation", kind, content=content),
        old_event(6, "action", "finish", thought="Done."),
    ]
    found = read(lines(events))
    turns = found.episodes[0].turns
    assert [turn.thread for turn in turns] == ["", *["sub-agent 1"] * 2 * is_logged, ""]
    assert (turns[0].calls[0].result, turns[0].calls[0].error) == (content, kind == "error")
    assert ("Read docs." in str(turns[1].context.messages[0])) == is_logged != bool(found.notes)


@pytest.mark.parametrize("has_own_file", [False, True])
def test_a_sub_agents_calls_in_claude_codes_progress_lines_count_once(has_own_file):
    main, inner, own = logs.ClaudeLog(), logs.ClaudeLog(), {"isSidechain": True, "agentId": "x"}
    inner.user("Search.")
    inner.reply(2, logs.use("b", "Grep"))
    inner.result("b", "a.py")
    main.user("Find it.")
    main.reply(1, logs.use("a", "Task"))
    for line in inner.lines:
        quoted = {name: line[name] for name in ("type", "message", "timestamp")}
        main.add("progress", data={"type": "agent_progress", "agentId": "x", "message": quoted})
    main.result("a", "In a.py.", toolUseResult={"agentId": "x"})
    main.reply(3, logs.text("It is in a.py."))
    write("logs/main.jsonl", main.lines)
    if has_own_file:
        ids = ({"uuid": f"x{at}", "parentUuid": f"x{at - 1}"} for at in range(3))
        write("logs/subagents/x.jsonl", [line | own | next(ids) for line in inner.lines])
    found = read_paths("logs")
    assert counts(found) == (1, 3, 2) and not found.notes
    (call,) = (turn.calls[0] for turn in found.episodes[0].turns if turn.thread)
    assert (call.name, call.result) == ("Grep", "a.py")


def test_the_messages_of_a_session_without_a_reply_are_skipped():
    write(
        "log", [one | {"session_id": name} for one, name in zip([ASKED, ANSWER, ASKED], "aab", strict=True)]
    )
    assert accounts() == [(2, {"record without a reply": 1}, 0, 0)]


def test_skipped_records_do_not_dilute_those_that_could_not_be_read():
    log = logs.ClaudeLog()
    log.user("Hello.")
    log.reply(1, logs.text("Hello."))
    for _ in range(100):
        log.add("progress", data={"type": "hook_progress"})
    write("log", [*log.lines, *[{"note": "unknown"}] * 2])
    assert "50%" in knowdo.scan("log", out="run").summary["probes"]["scan"]["verdict"]["headline"]


def chat(number, rounds):
    said = [
        (ASKED | {"content": f"Order {number}, part {at}?"}, ANSWER | {"content": "Yes."})
        for at in range(rounds)
    ]
    return {"messages": [message for pair in said for message in pair]}


@pytest.mark.parametrize("lengths", [(1, 2, 3), (3, 2, 1)])
def test_snapshots_count_once_however_far_apart_they_lie(lengths, cli):
    write("log", [chat(number, rounds) for rounds in lengths for number in range(250)])
    found = knowdo.scan("log", out="run").summary["probes"]["scan"]
    preview = json.loads(cli("scan log --dry-run --json").out)
    for one in (found, preview):
        assert (one["counts"]["episodes"], one["counts"]["decisions"], one["records"]["used"]) == (
            250,
            750,
            250,
        )
    assert any("count twice" in note for note in read_paths("log").notes)


def test_a_few_openings_that_many_conversations_share_are_no_snapshots():
    common = [chat(number, rounds) for rounds in (1, 2) for number in range(12)]
    write("log", [*(chat(number, 2) for number in range(100, 350)), *common * 3])
    assert knowdo.scan("log", out="run").summary["probes"]["scan"]["counts"]["episodes"] == 322
