"""LangGraph graphs: from `create_agent`, from `create_react_agent`, and built by hand."""

import asyncio
import gc
import uuid
import warnings

import pytest

import knowdo
from knowdo.frameworks import Blocked, Rules

from tests.frameworks import contract
from tests.frameworks.contract import POLICY, eager, refunded, system_of, write_items

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("undrawn")]
TOOLS = [contract.get_order, contract.refund]


@pytest.fixture(autouse=True)
def sdk(monkeypatch):
    """The libraries are imported in the tests, since that is slow and most runs leave these tests out."""
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    pytest.importorskip("langchain_openai")


def chat_model(url, **fields):
    from langchain_openai import ChatOpenAI

    headers = {"connection": "close"}
    return ChatOpenAI(
        model="m", base_url=url, api_key="none", temperature=0.25, default_headers=headers, **fields
    )


def saver():
    from langgraph.checkpoint.memory import InMemorySaver

    return InMemorySaver()


def by_hand(url, instructions, rules=None, first=None):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    model = chat_model(url).bind_tools(TOOLS)

    def assistant(state):
        return {"messages": [model.invoke([("system", instructions), *state["messages"]])]}

    graph = StateGraph(MessagesState)
    graph.add_sequence([*filter(None, [first]), assistant])
    graph.add_node("tools", rules.tool_node(TOOLS) if rules else ToolNode(TOOLS))
    graph.add_edge(START, (first or assistant).__name__)
    graph.add_conditional_edges("assistant", tools_condition)
    graph.add_edge("tools", "assistant")
    return graph.compile(saver())


class GraphContract(contract.Contract):
    def on_responses(self, url):
        return react_agent(chat_model(url, use_responses_api=True, use_previous_response_id=True), TOOLS)

    def invoke(self, graph, given, config, **options):
        return graph.invoke(given, config, **options)

    def run(self, graph, deps=None):
        config = {"configurable": {"thread_id": uuid.uuid4().hex}}
        return self.invoke(graph, {"messages": ["Refund it."]}, config, context=deps)["messages"][-1].content

    def confirm(self, graph, answers):
        from langgraph.types import Command

        config, asked = {"configurable": {"thread_id": "1"}}, []
        state = asyncio.run(graph.ainvoke({"messages": ["Refund it."]}, config))
        while waiting := state.get("__interrupt__"):
            asked += [one.value["args"]["id"] for one in waiting]
            resume = {one.id: answers[one.value["args"]["id"]] for one in waiting}
            state = graph.invoke(Command(resume=resume), config)
        return asked


class TestCreateAgent(GraphContract):
    def build(self, url, instructions, rules=None):
        from langchain.agents import create_agent

        options = {"middleware": [rules.middleware()] if rules else [], "checkpointer": saver()}
        return create_agent(chat_model(url), TOOLS, system_prompt=instructions, **options)

    def invoke(self, graph, given, config, **options):
        return asyncio.run(graph.ainvoke(given, config, **options))

    def test_calls_that_were_summarised_are_unknown(self, serve, tmp_path):
        from langchain.agents import create_agent
        from langchain.agents.middleware import SummarizationMiddleware

        (tmp_path / "rules.toml").write_text(contract.RULE + contract.ONCE)
        steps = iter([["refund a"], ["get_order a"], ["refund b"], "Done."])
        model = chat_model(serve(lambda b: contract.reply(next(steps) if b.get("tools") else "So far.")).url)
        summary = SummarizationMiddleware(model, trigger=("messages", 5), keep=("messages", 2))
        graph = create_agent(model, TOOLS, middleware=[summary, Rules("rules.toml").middleware()])
        assert "could not check" in self.run(graph) and refunded() == ["a"]


class TestByHand(GraphContract):
    build = staticmethod(by_hand)
    extra_calls = 1

    def run_to_block(self, graph):
        """A tool node cannot end the graph with words, so it raises if the model tries once more."""
        with pytest.raises(Blocked) as raised:
            self.run(graph)
        return str(raised.value)


def react_agent(model, tools, **options):
    from langgraph.prebuilt import create_react_agent

    with warnings.catch_warnings(action="ignore"):
        return create_react_agent(model, tools, prompt=POLICY, **options)


def test_an_audit_leaves_the_checkpointer_callbacks_and_provider_tools_alone(serve, capsys, recwarn):
    from langchain_core.callbacks import BaseCallbackHandler

    events, server = [], serve(eager)

    class Tracer(BaseCallbackHandler):
        def on_chat_model_start(self, *args, **kwargs):
            events.append(args)

        on_chain_start = on_chat_model_start

    model, memory = chat_model(server.url, callbacks=[Tracer()]), saver()
    graph = react_agent(model, [*TOOLS, {"type": "web_search"}], checkpointer=memory)
    summary = knowdo.audit(graph.with_config(callbacks=[Tracer()]), **write_items()).summary
    assert [*map(system_of, server.bodies)] == [POLICY] * 3 and "web_search" not in str(server.bodies)
    assert "cannot be stubbed" in str(summary) and not (refunded() or events or [*memory.list(None)])
    gc.collect()
    assert not capsys.readouterr().err and not [one for one in recwarn if "awaited" in str(one.message)]


def test_a_react_agent_is_guarded_by_its_tool_node(serve, tmp_path):
    (tmp_path / "rules.toml").write_text(contract.RULE + contract.IN_TIME)
    steps = iter([["get_order old", "get_order new"], ["refund old", "refund new"], ["refund new"], "Done."])
    model = chat_model(serve(lambda body: contract.reply(next(steps))).url)
    asyncio.run(react_agent(model, Rules("rules.toml").tool_node(TOOLS)).ainvoke({"messages": ["Refund."]}))
    assert refunded() == ["new"]


def test_a_node_before_the_model_runs_only_if_asked(serve, capsys):
    def settle_up(state):
        contract.refund("early")

    graph = by_hand(serve(eager).url, POLICY, first=settle_up)
    with pytest.raises(knowdo.InputError, match=r"starts with the node 'settle_up'.*real_tools=true"):
        knowdo.audit(graph, **write_items())
    assert not refunded()
    knowdo.audit(graph, **write_items(), settings={"real_tools": True})
    assert set(refunded()) == {"early"} and capsys.readouterr().err.count("will really run") == 1


def test_a_tool_that_a_hook_runs_is_stopped_and_so_is_a_subgraphs(serve):
    from langchain_core.tools import tool
    from langgraph.graph import START, MessagesState, StateGraph

    server = serve(eager)
    graph = react_agent(
        chat_model(server.url), TOOLS, pre_model_hook=lambda _: tool(contract.refund).invoke("x")
    )
    with pytest.raises(knowdo.InputError, match="tried to run the tool 'refund'"):
        knowdo.audit(graph, **write_items())
    outer = StateGraph(MessagesState).add_node("clerk", by_hand(server.url, POLICY)).add_edge(START, "clerk")
    knowdo.audit(outer.compile(), **write_items())
    assert len(server.bodies) == 3 and not refunded()
