"""The logs of gateways and tracing tools give back the conversations, and account for every record."""

import json
import tracemalloc
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

from knowdo.core.conversation import message_text
from knowdo.core.errors import InputError
from knowdo.rules.file import read_rules
from knowdo.scans.faults import examine
from knowdo.traces.reader import Listener, read_logs

from tests.traces import exports
from tests.traces.exports import EXPORTS, SCHEMA, TOOLS
from traces import (
    KNOWN,
    WRITERS,
    LoggedCall,
    LoggedTurn,
    lines,
    mutated,
    read,
    read_paths,
    shuffled,
    transcript,
)

RULES = """
format = 1
[[rule]]
id = "open"
text = "Only an open order is cancelled."
tools = ["cancel"]
require = 'calls.last("find", {"order": args.order}).status == "open"'
"""


def talk(number, rounds=5):
    """Four decisions and three calls in each round. All talks have the same first round."""
    turns = []
    for at in range(rounds):
        order = 10 * at + (number if at else 0)
        status = json.dumps({"status": "shipped" if at % 2 else "open"})
        finds = (LoggedCall(f"c{at}{n}", "find", {"order": order + 100 * n}, status) for n in (0, 1))
        turns += [
            LoggedTurn(f"Cancel order {order}.", "I will look.", tuple(finds)),
            LoggedTurn("", "", (LoggedCall(f"c{at}2", "cancel", {"order": order}, "Cancelled."),)),
            LoggedTurn("", "It is cancelled."),
            LoggedTurn("Thanks.", "Anything else?"),
        ]
    return turns


TALKS = [talk(0), talk(1, 2), talk(2, 2)]


def counts(found):
    turns = [turn for episode in found.episodes for turn in episode.turns]
    return len(found.episodes), len(turns), sum(len(turn.calls) for turn in turns)


def meaning(messages):
    def call(made):
        return made["id"], made["function"]["name"], json.loads(made["function"]["arguments"])

    return [
        (m["role"], message_text(m), m.get("tool_call_id"), [*map(call, m.get("tool_calls", ()))])
        for m in messages
    ]


def accounts(*paths):
    found = []
    for _ in read_logs(
        paths or ["log"], {}, KNOWN, Listener(len, len, lambda *_: None, account=found.append)
    ):
        pass
    return [(one.used, dict(one.skipped), one.unread, one.unread_calls) for one in found]


@pytest.mark.parametrize("name", EXPORTS)
def test_shuffled_conversations_that_start_alike_come_back_whole(name):
    records = list(EXPORTS[name](TALKS))
    Path("log").write_bytes(lines(shuffled(records, Random(name))))
    files, skips = [], []
    episodes = list(read_logs(["log"], {}, KNOWN, Listener(skips.append, len, min, account=files.append)))
    assert sorted((len(e.turns), sum(len(t.calls) for t in e.turns)) for e in episodes) == [
        (8, 6),
        (8, 6),
        (20, 15),
    ]
    conversations = [one for episode in episodes for one in episode.conversations.values()]
    assert sorted(meaning(one.messages) for one in conversations) == sorted(
        meaning(transcript(t)) for t in TALKS
    )
    for episode, conversation in zip(episodes, conversations, strict=True):
        tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in conversation.tools}
        assert tools == {"find": SCHEMA, "cancel": SCHEMA} and episode.fields["model"] == "m"
        assert all(turn.whole for turn in episode.turns)
    spans = sum(len(record["data"]["spans"]) for record in records if "info" in record)
    assert (files[0].records, files[0].unread, skips) == (len(records) + spans, 0, [])


def test_one_conversation_has_the_same_findings_in_every_format():
    Path("rules.toml").write_text(RULES)
    conversation = talk(0, 2)
    conversation.insert(1, LoggedTurn("", "", (conversation[0].calls[0]._replace(id="again"),)))
    logs = {name: lines(write([conversation])) for name, write in EXPORTS.items()}
    logs |= {name: write([conversation], Random(0)) for name, write in WRITERS.items()}
    found = {}
    with closing(read_rules(Path("rules.toml")).rules) as rules:
        for name, data in logs.items():
            ((_, examined),) = examine(iter(read(data).episodes), rules, False)
            found[name] = (
                [(at, check.verdict) for at, check in examined.checks],
                [(one.turn, one.kind) for one in examined.faults],
            )
    assert found["chat"] == ([(2, "pass"), (6, "violation")], [(1, "repeat")])
    assert found == dict.fromkeys(logs, found["chat"])


@pytest.mark.parametrize("name", EXPORTS)
def test_damage_never_gives_a_traceback(name):
    rng, data = Random(name), lines(EXPORTS[name]([talk(0, 1)[:2]]))
    for _ in range(15):
        try:
            for episode in read(mutated(data, rng)).episodes:
                assert episode.conversations and len(episode.message_indices()) == len(episode.turns)
        except InputError as error:
            assert str(error).startswith("log") and "\n" not in str(error)


def test_a_gateway_log_with_failures_copies_and_other_requests():
    records = list(exports.litellm([talk(0)]))
    failed = records[3] | {
        "id": "x",
        "status": "failure",
        "response": {},
        "startTime": records[3]["startTime"] - 1,
    }
    embedding = records[0] | {"call_type": "aembedding", "response": {"data": [{"embedding": [0.5]}]}}
    redacted = records[0] | {"id": "y", "messages": [{"role": "user", "content": "redacted-by-litellm"}]}
    assert counts(read(lines([*records, failed, records[7], embedding, redacted]))) == (1, 20, 15)
    kinds = ("failed request", "copy of another record", "aembedding request", "model call without content")
    assert accounts() == [(20, dict.fromkeys(kinds, 1), 0, 0)]


def test_a_request_that_was_answered_twice_is_two_decisions_of_one_episode():
    records = list(exports.litellm([talk(0, 1)]))
    again = records[2] | {"id": "x", "trace_id": "x", "response": records[2]["response"] | {"id": "x"}}
    assert counts(read(lines([*records, again]))) == (1, 5, 3)


def test_a_pair_that_was_logged_twice_counts_once_unless_all_replies_share_an_id():
    records = [{"request": a, "response": b, "time": t} for _, _, t, _, a, b in exports.calls([talk(0, 1)])]
    assert counts(read(lines([*records, records[2]]))) == (1, 4, 3)
    for record in records:
        record["response"]["id"] = "same"
    assert counts(read(lines([*records, records[2]]))) == (1, 5, 3)


def test_a_session_that_the_client_named_is_never_joined_to_another():
    records = list(exports.litellm([talk(0, 1)]))
    for record, session in zip(records, "aabb", strict=True):
        record["metadata"] = {"requester_metadata": {"session_id": session, "reward": 1}}
    assert [(e.name, e.outcome) for e in read(lines(records)).episodes] == [("a", 1), ("b", 1)]


def test_what_litellm_shortened_is_not_judged():
    conversation = talk(0, 1)
    cut = conversation[1].calls[0]._replace(result="Can... (litellm_truncated skipped 9 chars) ...ed.")
    conversation[1] = conversation[1]._replace(calls=(cut,))
    found = read(lines(exports.spend_logs([conversation])))
    assert [turn.partial for turn in found.episodes[0].turns] == [False, True, False, False]
    assert "MAX_STRING_LENGTH_PROMPT_IN_DB" in found.notes[0]


def test_helicone_without_bodies_says_what_is_missing():
    notice = {"heliconeMessage": "The body is stored elsewhere."}
    records = [
        one | {"request_body": notice, "response_body": notice} for one in exports.helicone(TALKS[1:2])
    ]
    with pytest.raises(InputError, match=r"no content was recorded.*Helicone"):
        read(lines(records))


def test_a_stream_that_ends_early_is_a_reply_that_was_cut_off():
    *_, request, response = next(exports.calls([talk(0, 1)]))
    (episode,) = read(lines([{"request": request, "response": exports.events(response)[:-1]}])).episodes
    assert episode.turns[0].cut and [call.name for call in episode.turns[0].calls] == ["find", "find"]


@pytest.mark.parametrize("wrap", [dict, lambda request: {"request": request}])
def test_requests_without_responses_give_each_earlier_reply_once(wrap):
    records = [wrap(request) for *_, request, _ in exports.calls(TALKS)]
    assert counts(read(lines(shuffled([*records, records[9]], Random(0))))) == (3, 33, 27)


def test_snapshots_count_once_across_files_and_a_shorter_twin_stays_apart():
    Path("logs").mkdir()
    for at, record in enumerate(exports.snapshots([talk(0, 2), talk(0, 1)])):
        Path(f"logs/{at}.json").write_text(json.dumps(record))
    assert sorted(len(episode.turns) for episode in read_paths("logs").episodes) == [4, 8]


@pytest.mark.parametrize(
    ("lengths", "facts", "episodes"),
    [
        ([3, 4], {}, 2),
        ([3, 4], {"session_id": "s"}, 1),
        ([3, 4, 7], {"reward": 1}, 3),
        ([1, 1, 1, 2, 2, 3], {}, 6),
        ([4, 4], {"session_id": "s"}, 2),
    ],
)
def test_whole_transcripts_are_snapshots_only_on_evidence(lengths, facts, episodes):
    records = [{"messages": transcript(talk(0)[:length]), **facts} for length in lengths]
    assert len(read(lines(records)).episodes) == episodes


def test_langsmith_runs_nested_with_feedback_and_threads():
    runs = list(exports.langsmith([talk(0, 1)], with_traces=False))
    roots = [run for run in runs if not run["parent_run_id"]]
    for root in roots:
        root["child_runs"] = [run for run in runs if run["parent_run_id"] == root["id"]]
        root |= {"extra": {"metadata": {"thread_id": "t"}}, "reference_example_id": "e"}
        root["feedback_stats"] = {"correct": {"n": 2, "avg": 0.5}, "tone": {"n": 1, "avg": 1}}
    found = read(json.dumps(roots, indent=1))
    assert counts(found) == (1, 4, 3) and sum(accounts()[0][1].values()) + accounts()[0][0] == len(runs)
    assert [(e.name, e.task, e.outcome, e.format) for e in found.episodes] == [("t", "e", 0.5, "LangSmith")]


def test_a_run_that_was_posted_and_then_patched_is_one():
    runs = list(exports.langsmith([talk(0, 1)]))
    posts = [run | {"outputs": None, "end_time": None} for run in runs]
    found = read(lines([{"post": posts}, {"patch": [run | {"inputs": None} for run in runs]}]))
    assert meaning(found.episodes[0].conversations[""].messages) == meaning(transcript(talk(0, 1)))


def test_the_state_of_a_graph_stands_in_for_runs_that_were_not_exported():
    runs = [
        {"id": n, "run_type": "chain", "start_time": n, "outputs": {"messages": transcript(talk(0)[:n])}}
        for n in (3, 4, 7)
    ]
    assert counts(read(lines(runs))) == (1, 7, 6)


def test_response_spans_without_content_give_their_calls():
    records = list(exports.agents_sdk([talk(0, 1)[:3]]))
    for record in records:
        if record.get("span_data", {}).get("type") == "generation":
            record["span_data"] = {"type": "response", "response_id": record["id"]}
    (episode,) = read(lines(records)).episodes
    assert [(len(turn.calls), turn.partial) for turn in episode.turns] == [(2, False), (1, False), (0, True)]


def test_mlflow_rows_give_their_session_and_assessment():
    rows = [
        {
            "trace_id": "tr-1",
            "trace": json.dumps(trace),
            "spans": trace["data"]["spans"],
            "tags": {"team": "a"},
        }
        | {"trace_metadata": {"mlflow.trace.session": "s"}}
        | {"assessments": [{"assessment_name": "correct", "feedback": {"value": "yes"}}]}
        for trace in exports.mlflow([talk(0, 1)], 3)
    ]
    found = read(lines(rows))
    assert counts(found) == (1, 4, 3)
    assert [(e.name, e.outcome, e.fields["team"]) for e in found.episodes] == [("s", 1, "a")]


CHAT = json.dumps({"messages": transcript(talk(0, 1))})
SPAN = {"trace_id": "1", "span_id": "2", "name": "step"}


@pytest.mark.parametrize(
    ("line", "account"),
    [
        ({"level": "info", "said": "Started."}, (1, {}, 1, 0)),
        ("{broken", (1, {}, 1, 0)),
        ({"messages": [{"role": "user", "content": "Hi"}]}, (1, {"record without a reply": 1}, 0, 0)),
        (SPAN | {"attributes": {"http.route": "/chat"}}, (1, {"other span": 1}, 0, 0)),
        ({"step": {"tool": "cancel", "arguments": {"order": 7}}}, (1, {}, 1, 1)),
        ({"turn": {"speaker": "assistant", "said": "Done."}}, (1, {}, 1, 1)),
        (CHAT[:-40], (1, {}, 1, 1)),
        (SPAN | {"attributes": {"acme.out": '{"tool_calls": [{"name": "cancel"}]}'}}, (1, {}, 1, 1)),
    ],
    ids=range(8),
)
def test_a_record_is_used_skipped_or_unread(line, account):
    Path("log").write_text(f"{CHAT}\n{line if isinstance(line, str) else json.dumps(line)}\n")
    assert accounts() == [account]


def test_the_lines_of_a_session_are_used_skipped_or_unread():
    line = {"sessionId": "s", "parentUuid": None}
    said = [
        line | {"type": m["role"], "uuid": n, "message": m}
        for n, m in enumerate(transcript(talk(0)[3:4])[1:])
    ]
    Path("log").write_bytes(lines([*said, line | {"type": "progress"}, line | {"type": "remote_tool_call"}]))
    assert accounts() == [(2, {"progress record": 1}, 1, 1)]


def test_a_reply_in_an_unknown_shape_does_not_hide_its_call():
    *_, request, _ = next(exports.calls(TALKS))
    (episode,) = read(lines([{"request": request, "response": {"did": [{"tool": "cancel"}]}}])).episodes
    assert episode.turns[0].unread_call


def test_a_tool_span_that_no_model_asked_for_is_an_unread_call():
    runs = list(exports.langsmith([talk(0, 1)]))
    tool = next(run for run in runs if run["run_type"] == "tool")
    stray = tool | {"id": "x", "name": "refund", "outputs": {"output": "Done."}}
    found = read(lines([*runs, stray, stray | {"id": "y", "parent_run_id": tool["id"]}]))
    assert found.skips == ["log, span x: a tool span that matches no call of a model."]
    assert accounts() == [(7, {"chain span": 2, "step inside a tool": 1}, 1, 1)]


def parquet(rows, **options):
    pyarrow = pytest.importorskip("pyarrow")
    names = dict.fromkeys(name for row in rows for name in row)
    table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
    pytest.importorskip("pyarrow.parquet").write_table(table, "log", **options)
    return Path("log").read_bytes()


def test_parquet_holds_nested_messages_runs_as_text_or_a_table():
    found = read(parquet([{"messages": transcript(one), "tools": TOOLS, "reward": 1.0} for one in TALKS]))
    assert [meaning(e.conversations[""].messages) for e in found.episodes] == [
        *map(meaning, map(transcript, TALKS))
    ]
    assert found.episodes[1].place.at == "row 2"
    runs = [
        {name: json.dumps(value) if isinstance(value, dict) else value for name, value in run.items()}
        | {"start_time": exports.datetime.fromisoformat(run["start_time"])}
        for run in exports.langsmith(TALKS)
    ]
    assert counts(read(parquet(runs, row_group_size=7))) == (3, 36, 27)
    rows = [{"action": "a", "reward": 1.0}, {"action": "b", "reward": float("nan")}]
    assert [row.cells for row in read(parquet(rows)).rows] == [rows[0], {"action": "b"}]


def test_a_damaged_parquet_file_keeps_its_first_rows(monkeypatch):
    rows = [{"messages": CHAT[13:-1], "n": n} for n in range(4)]
    data = parquet(rows, row_group_size=2, compression="zstd")
    at = (
        pytest.importorskip("pyarrow.parquet")
        .read_metadata("log")
        .row_group(1)
        .column(0)
        .dictionary_page_offset
    )
    found = read(data[:at] + b"\xff" * 30 + data[at + 30 :])
    assert len(found.episodes) == 2 and "Nothing after row 2" in found.skips[0]
    with pytest.raises(InputError, match="log is a damaged Parquet file"):
        read(data[:-20])
    monkeypatch.setattr("knowdo.core.extras.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"knowdo\[parquet\]"):
        read(data)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LiteLLM", "snapshots", "LangSmith"])
def test_memory_does_not_grow_with_the_log(name, monkeypatch):
    monkeypatch.setattr("knowdo.traces.snapshots._COMPARED_SIZE", 100_000)
    conversations = [[LoggedTurn(f"{n} " + "x" * 50_000, "Go on."), *talk(n, 1)] for n in range(60)]
    Path("log").write_bytes(lines(EXPORTS[name](conversations)))
    tracemalloc.start()
    count = sum(1 for _ in read_logs(["log"], {}, KNOWN, Listener(print, len, min)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 60 and peak < 0.3 * Path("log").stat().st_size
