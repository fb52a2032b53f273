"""What the Agents SDK and LangGraph really write, when they run against a scripted model."""

import asyncio
import json

import pytest

from loopback import completion
from tests.traces.test_exports import counts, meaning
from traces import SYSTEM, LoggedCall, LoggedTurn, exchanges, lines, read, transcript

pytestmark = pytest.mark.slow

TALK = [
    LoggedTurn(
        "Where are 7 and 8?",
        "I will look.",
        tuple(LoggedCall(f"c{n}", "find", {"order": n}, "Oslo") for n in (7, 8)),
    ),
    LoggedTurn("", "In Oslo."),
    LoggedTurn("And 9?", "", (LoggedCall("c9", "find", {"order": 9}, "Oslo"),)),
    LoggedTurn("", "In Oslo too."),
]
ASKED = [turn.user_text for turn in TALK if turn.user_text]


def find(order: int) -> str:
    """Say where an order is."""
    return "Oslo"


def model(body):
    (reply,) = next(reply for history, reply, _ in exchanges(TALK) if len(history) == len(body["messages"]))
    own = {"id": f"r{len(body['messages'])}", "created": 1, "model": "m", "object": "chat.completion"}
    return completion(reply["content"], tool_calls=reply.get("tool_calls")) | own


def check(data, server, name):
    found = read(data)
    assert counts(found) == (1, len(server.bodies), 3) and not found.skips
    (conversation,) = found.episodes[0].conversations.values()
    assert meaning(conversation.messages) == meaning(transcript(TALK)) and found.episodes[0].format == name
    assert [tool["function"]["name"] for tool in conversation.tools] == ["find"]


def test_the_agents_sdk(serve):
    agents, openai = pytest.importorskip("agents"), pytest.importorskip("openai")
    server, records = serve(model), []

    class Exporter(agents.TracingProcessor):
        on_trace_start = on_span_end = staticmethod(lambda item: records.append(item.export()))
        on_trace_end = on_span_start = shutdown = force_flush = staticmethod(lambda *_, **__: None)

    async def talk():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="none") as client:
            chat = agents.OpenAIChatCompletionsModel("m", client)
            tools, history = [agents.function_tool(find)], []
            agent = agents.Agent(name="clerk", instructions=SYSTEM["content"], tools=tools, model=chat)
            for text in ASKED:
                asked = [*history, {"role": "user", "content": text}]
                history = (await agents.Runner.run(agent, asked)).to_input_list()

    agents.set_trace_processors([Exporter()])
    agents.set_tracing_disabled(False)
    asyncio.run(talk())
    agents.set_trace_processors([])
    check(lines(records), server, "Agents SDK")


def test_langgraph_traced_by_langsmith(serve):
    langsmith, agents = pytest.importorskip("langsmith"), pytest.importorskip("langchain.agents")
    server, collector = serve(model), serve(lambda body: {})
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(model="m", base_url=server.url, api_key="none")
    graph, history = agents.create_agent(chat, [find], system_prompt=SYSTEM["content"]), []
    limits = dict.fromkeys(("size_limit", "scale_up_qsize_trigger", "scale_down_nempty_trigger"), 100)
    batches = limits | {"use_multipart_endpoint": False, "scale_up_nthreads_limit": 1}
    client = langsmith.Client(collector.url, api_key="none", info={"batch_ingest_config": batches})
    with langsmith.tracing_context(enabled=True, client=client):
        for text in ASKED:
            history = graph.invoke({"messages": [*history, ("user", text)]})["messages"]
    client.flush()
    check(lines(collector.bodies), server, "LangSmith")


def test_langgraph_whose_runs_a_collector_keeps(serve):
    agents, server = pytest.importorskip("langchain.agents"), serve(model)
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(model="m", base_url=server.url, api_key="none")
    graph, history = agents.create_agent(chat, [find], system_prompt=SYSTEM["content"]), []
    collector = pytest.importorskip("langchain_core.tracers.run_collector").RunCollectorCallbackHandler()
    for text in ASKED:
        history = graph.invoke({"messages": [*history, ("user", text)]}, {"callbacks": [collector]})[
            "messages"
        ]

    def tree(run):
        return run.model_dump() | {"child_runs": [*map(tree, run.child_runs)]}

    check(json.dumps([*map(tree, collector.traced_runs)], default=str), server, "LangSmith")
