"""Each format gives back the episodes that were written in it."""

import json
from pathlib import Path
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from knowdo.core.errors import InputError
from knowdo.core.model import Request
from knowdo.providers import anthropic, chat, ollama, responses
from knowdo.providers.common import Params
from knowdo.traces.episodes import Call

import traces
from tests.conftest import PUBLIC
from traces import EXAMPLE, REACT, WRITERS, LoggedCall, LoggedTurn, lines, read, read_paths, transcript

LOGS = PUBLIC / "logs"
public = pytest.mark.skipif(not LOGS.is_dir(), reason="the public logs are absent")
few = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])

USER = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Hello"}

# Few values, so that ids, calls and whole conversations repeat.
calls = st.builds(
    LoggedCall,
    st.sampled_from(["a", "b"]),
    st.sampled_from(["find", "book"]),
    st.sampled_from([{}, {"q": "é"}, {"q": [1]}]),
    st.sampled_from(["ok", "none", '{"n": 1}']),
    st.booleans(),
)


@st.composite
def conversation(draw):
    turns = []
    for made in [*draw(st.lists(st.lists(calls, max_size=2), max_size=4)), []]:
        user_text = "" if turns and turns[-1].calls else draw(st.sampled_from(["Hi", "Go on\n😀"]))
        text = draw(st.sampled_from(["Yes.", "No.", ""][: 3 if made else 2]))
        turns.append(LoggedTurn(user_text, text, tuple(made)))
    return turns


def summary(turns, errors):
    return repr(
        [
            (t.user_text, t.text, [(c.name, c.arguments, c.result, errors and c.error) for c in t.calls])
            for t in turns
        ]
    )


@pytest.mark.parametrize("name", WRITERS)
@few
@given(st.lists(conversation(), min_size=1, max_size=3), st.integers(0, 999))
def test_a_format_gives_back_what_was_written(name, conversations, seed):
    errors = "anthropic" in name or name.startswith(
        ("otlp", "jaeger", "openinference", "langfuse", "inspect")
    )
    errors = errors and name != "otlp traces"  # Equal openings may trade the errors of their tool spans.
    found = read(WRITERS[name](conversations, Random(seed)))
    assert sorted(summary(e.turns, errors) for e in found.episodes) == sorted(
        summary(c, errors) for c in conversations
    )
    assert not found.skips and not found.notes
    assert {turn.thread for episode in found.episodes for turn in episode.turns} == {""}


@pytest.mark.parametrize("name", [*WRITERS, "ReAct", "table"])
def test_damage_never_gives_a_traceback(name):
    rng = Random(name)
    others = {"ReAct": REACT.encode(), "table": b'action,reward\na,1\n"b\nc",0\n'}
    data = others.get(name) or WRITERS[name]([EXAMPLE[:3]], rng)
    for _ in range(25):
        try:
            found = read(traces.mutated(data, rng))
            messages = found.skips
            for episode in found.episodes:
                assert {turn.message["role"] for turn in episode.turns} == {"assistant"}
                for one in episode.conversations.values():
                    for wire in (chat, responses, anthropic, ollama):
                        json.dumps(wire.build("m", Request(one.messages, one.tools), Params(9)))
        except InputError as error:
            messages = [str(error)]
        assert all(message.startswith("log") and "\n" not in message for message in messages)


@few
@given(
    st.lists(st.lists(st.sampled_from(["x", "a [b]", ""]), max_size=3), min_size=1, max_size=3), st.booleans()
)
def test_react_gives_back_what_was_written(episodes, numbered):
    text = ""
    for searches in episodes:
        text += "Question: Why?\n"
        for n, query in enumerate(searches, 1):
            action = f"Action {n}: Search[{query}]" if numbered else f"Action: Search\nAction Input: {query}"
            n = f" {n}" * numbered
            text += f"Thought{n}: Look.\n{action}\nObservation{n}: One.\n\nTwo.\n"
        n = len(searches) + 1
        text += (
            f"Thought {n}: So.\nAction {n}: Finish[So]\n" if numbered else "Thought: So.\nFinal Answer: So\n"
        )
    found = read(text).episodes
    assert [[turn.calls for turn in episode.turns] for episode in found] == [
        [*((Call("Search", query, "One.\n\nTwo."),) for query in searches), ()] for searches in episodes
    ]
    assert {(e.task, e.turns[0].user_text, e.turns[-1].text, e.outcome) for e in found} == {
        ("Why?", "Why?", "So", None)
    }


def test_an_observation_may_quote_labels():
    (episode,) = read(REACT).episodes
    first, last = episode.turns
    result = "Emma is a novel.\nQuestion: a word in it.\nAction: another."
    assert first.calls == (Call("Search", "Emma [novel]", result),)
    assert (first.place.at, last.reasoning, last.text) == ("line 5", "It is Austen.", "Jane Austen")
    assert (episode.outcome, episode.fields) == (1, {"trial": "1"})


def test_langchains_verbose_output():
    run = (
        "\n\x1b[1m> Entering new AgentExecutor chain...\x1b[0m\n\x1b[32;1m I must add.\nAction: add\n"
        'Action Input: {"a": 1}\x1b[0m\nObservation: \x1b[36;1m2\x1b[0m\nThought: Known.\nFinal Answer: 2\n\n'
        "\x1b[1m> Finished chain.\x1b[0m\n"
    )
    episodes = read(run * 2).episodes
    assert [[(t.reasoning, t.calls, t.text) for t in e.turns] for e in episodes] == 2 * [
        [("I must add.", (Call("add", {"a": 1}, "2"),), ""), ("Known.", (), "2")]
    ]


@pytest.mark.parametrize(
    ("reply", "reasoning", "call"),
    [
        ({"content": "<think>Hm.</think>Yes"}, "Hm.", None),
        ({"content": "Yes", "reasoning_content": "Hm."}, "Hm.", None),
        (
            {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes"}]},
            "Hm.",
            None,
        ),
        ({"content": "Yes", "function_call": {"name": "f", "arguments": "{"}}, "", Call("f", "{", "ok")),
        (
            {"content": "Yes", "tool_calls": [{"custom": {"name": "f", "input": "ls"}}]},
            "",
            Call("f", "ls", "ok"),
        ),
    ],
)
def test_spellings_of_a_reply(reply, reasoning, call):
    messages = [USER, {"role": "assistant", **reply}, {"role": "function", "name": "f", "content": "ok"}]
    (turn,) = read(json.dumps(messages)).episodes[0].turns
    assert (turn.text, turn.reasoning, turn.calls) == ("Yes", reasoning, (call,) if call else ())


def test_the_last_status_of_a_result_counts():
    results = [
        {"type": "tool_result", "tool_use_id": "a", "status": status, "content": status}
        for status in ("running", "failed")
    ]
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
    (episode,) = read(
        lines([{"messages": [USER, use, {"role": "user", "content": results}, REPLY]}])
    ).episodes
    assert episode.turns[0].calls == (Call("f", {}, "failed", True),)
    assert (episode.format, episode.turns[1].user_text) == ("Anthropic messages", "")


@pytest.mark.parametrize("time", [1_760_000_000 * 10**n for n in (0, 3, 6, 9)] + ["2025-10-09 08:53:20"])
def test_facts_are_found_under_their_usual_names(time):
    record = {"history": [USER, REPLY], "Task ID": 0, "success": False, "timestamp": time, "model": "m"}
    (episode,) = read(lines([record | {"long": "x" * 201, "metadata": {"Team": "a"}}])).episodes
    assert (episode.task, episode.outcome, episode.time) == ("0", 0, 1_760_000_000)
    assert episode.fields.keys() == {"taskid", "success", "timestamp", "model", "team"}
    assert str(episode.turns[0].place) == "log, line 1, message 2"


def test_mapped_columns_join_records_into_episodes():
    def record(user, messages, model, grade):
        return {"who": {"user": user}, "day": 1, "a": {"b": messages}, "llm": model, "grade": grade}

    data = lines(
        [
            record("x", [USER, REPLY], "n", None),
            record("y", [USER, REPLY], "m", None),
            record("x", [USER, REPLY], "m", "pass"),
            record("y", [USER, REPLY, USER, REPLY], "m", None),
        ]
    )
    found = read(data, episode="who.user,day", messages="a.b", model="llm", reward="grade")
    assert [(e.name, len(e.turns), e.fields["model"], e.outcome) for e in found.episodes] == [
        ("x / 1", 2, "m + n", 1),
        ("y / 1", 2, "m", None),
    ]
    assert found.notes == ["Some episodes have no reward under grade."]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a: {"episodes": [{"messages": a}, {"messages": a}], "count": 2},
        lambda a: {"first": {"messages": a}, "second": {"messages": a}},
        lambda a: {"first": a, "second": a},
        lambda a: [{"steps": a}, {"messages": json.dumps(a)}],
    ],
)
def test_episodes_inside_a_document(wrap):
    found = read(json.dumps(wrap(transcript(EXAMPLE)), indent=1))
    assert [len(episode.turns) for episode in found.episodes] == [5, 5] and not found.skips


def test_messages_one_to_a_line_part_where_the_system_prompt_comes_again():
    episodes = read(lines(transcript(EXAMPLE) * 2)).episodes
    assert [(len(e.turns), e.turns[0].place.at) for e in episodes] == [(5, "line 3"), (5, "line 14")]


def test_a_log_that_inspect_wrote():
    found = read_paths(Path(__file__).parents[1] / "logs" / "halves.eval")
    eight, nine = sorted(found.episodes, key=lambda episode: episode.task)
    assert (eight.task, eight.outcome, nine.outcome, eight.fields["level"]) == ("halves/eight", 1, 0, "easy")
    assert [turn.text for turn in eight.turns] == ["I will divide.", "I will divide.", "It is 4."]
    assert eight.turns[0].calls == (Call("divide", {"a": 8, "b": 0}, "Cannot divide by zero.", True),)
    assert eight.turns[0].place.at == "sample eight, epoch 1, message 4"
    assert eight.tools[0]["function"]["name"] == "divide"
    assert nine.turns[0].cut and not eight.turns[-1].cut and not found.notes


def test_an_unfinished_inspect_log_with_attachments():
    log = traces.inspect_log([[LoggedTurn("Hi", "attachment://k")], [LoggedTurn("Hi", "Hello")]])
    log["samples"][0] |= {"attachments": {"k": "Long"}, "scores": {"match": {"value": "P"}}}
    log["samples"][1] |= {
        "attachments": {"k": "x" * 10**5},
        "messages": [{"content": "attachment://k"}] * 700,
    }
    found = read(traces.eval_archive(log | {"status": "started"}, "_journal/start.json"))
    assert [(e.turns[0].text, e.outcome) for e in found.episodes] == [("Long", 0.5)]
    assert "did not finish" in found.notes[0] and "limit" in found.skips[0]


@public
@pytest.mark.parametrize(
    ("path", "counts"),
    [
        ("tau-bench", (200, 2454, 1164)),
        ("react", (500, 1795, 1343)),
        ("inspect/log_formats.eval", (1, 1, 0)),
        ("inspect/log_formats.json", (1, 1, 0)),
        ("inspect/log_streaming.eval", (4, 4, 0)),
        ("inspect", (5, 5, 0)),
        ("langfuse/crewai-2025-07-11.trace.json", (1, 1, 0)),
        ("langfuse/google-adk-2025-08-28.trace.json", (1, 2, 1)),
        ("langfuse/langgraph-python-2025-08-22.trace.json", (1, 2, 1)),
        ("langfuse/openai-agents-2025-09-30.trace.json", (1, 2, 1)),
        ("openinference", (1, 1, 0)),
        ("otel-agentevals/helm.json", (1, 2, 1)),
        ("otel-agentevals/tempo_export_with_batches.json", (1, 2, 1)),
        ("otel-any-agent/AGNO_trace.json", (1, 3, 2)),
        ("otel-any-agent/GOOGLE_trace.json", (1, 3, 3)),
        ("otel-any-agent/LANGCHAIN_trace.json", (1, 4, 2)),
        ("otel-any-agent/OPENAI_trace.json", (1, 3, 2)),
        ("otel-any-agent", (4, 13, 9)),
    ],
)
def test_public_logs(path, counts):
    found = read_paths(LOGS / path)
    turns = [turn for episode in found.episodes for turn in episode.turns]
    made = [call for turn in turns for call in turn.calls]
    assert (len(found.episodes), len(turns), len(made)) == counts
    assert all(call.result is not None for call in made) and not found.skips


@public
def test_each_call_of_tau_bench_has_its_own_result():
    path = LOGS / "tau-bench" / "gpt-4o-airline.json"
    for record, episode in zip(json.loads(path.read_text()), read_paths(path).episodes, strict=True):
        results = [(m["name"], m["content"]) for m in record["traj"] if m["role"] == "tool"]
        assert [(call.name, call.result) for turn in episode.turns for call in turn.calls] == results
        assert (episode.task, episode.outcome) == (str(record["task_id"]), record["reward"])


@public
def test_public_outcomes_and_rows():
    outcomes = [episode.outcome for episode in read_paths(LOGS / "react").episodes]
    assert (outcomes.count(1), outcomes.count(0)) == (170, 330)
    assert len(read_paths(LOGS / "open-bandit").rows) == 20_000
