"""One model step of a LangGraph graph. A copy runs up to its first chat model call, which is sent apart.

The copy has a checkpointer and a store of its own, and stops before any node that is not on the way there.
"""

import asyncio
import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.memory import InMemoryStore
from langsmith import tracing_context

from knowdo.core.conversation import Message, ToolCall, ToolSpec
from knowdo.core.errors import InputError
from knowdo.core.model import ModelOutput, StopReason, Usage
from knowdo.core.types import Json
from knowdo.models.python.frameworks.step import HOSTED_TOOLS, Captured, Step, parameters_of, plain_settings
from knowdo.models.settings import FunctionSettings
from knowdo.providers.common import join_lines, obj

_PREBUILT = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")
_HOOKS = (".before_agent", ".before_model", "pre_model_hook")
_FINISH: dict[str, StopReason] = {
    **dict.fromkeys(("length", "max_tokens", "incomplete"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "safety"), "refused"),
}
_ADVICE = "To let its nodes and their tools really run until a model is called, add --set real_tools=true."


class AgentAdapter:
    """Prepares the calls of a compiled `StateGraph`."""

    def __init__(self, graph: Any, settings: FunctionSettings) -> None:
        if not isinstance(graph, CompiledStateGraph):
            raise InputError("This graph is not a compiled StateGraph. Audit a function that runs it.")
        self._runs_all = bool(settings.real_tools)
        while not self._runs_all and isinstance(
            inner := _nodes(graph).get(_entry(graph)), CompiledStateGraph
        ):
            graph = inner
        nodes = _nodes(graph)
        tool_nodes = [node for node in nodes.values() if isinstance(node, ToolNode)]
        self._graph, self._key = graph, next((node._messages_key for node in tool_nodes), "messages")
        if self._key not in graph.channels:
            raise InputError(f"The graph's state has no {self._key!r}. Audit a function that runs it.")
        prebuilt = [name for name in ("model", "agent") if _is_prebuilt(nodes.get(name))]
        if self._runs_all:
            self._model_nodes = (
                prebuilt or [name for name in nodes if _leads_to_tools(graph, name)] or [*nodes]
            )
            self._running = [name for name, node in nodes.items() if node not in tool_nodes]
        elif prebuilt:
            self._model_nodes, self._running = (
                prebuilt,
                [*prebuilt, *(n for n in nodes if n.endswith(_HOOKS))],
            )
        elif (entry := _entry(graph)) and (len(nodes) == 1 or _leads_to_tools(graph, entry)):
            self._model_nodes = self._running = [entry]
        else:
            first = f"the node {entry!r}" if entry else "a choice of nodes"
            raise InputError(
                f"The graph starts with {first}, and knowdo cannot see whether that acts before the model is "
                f"called. {_ADVICE}"
            )
        own = ", ".join(repr(name) for name in self._running if name not in prebuilt)
        tools = "with any tools that it calls" if self._runs_all else "though no LangChain tool will"
        self.warning = own and (
            f"has code that knowdo cannot see into, in {own}. It will really run until the model is called, "
            f"{tools}."
        )

    @property
    def parts(self) -> Json:
        """The objects that hold the agent's instructions, model, settings and tools."""
        return _nodes(self._graph)

    async def prepare(self, turns: Sequence[Message], deps: Any) -> Step:
        """The call that follows these turns. A mapping in `deps` also fills the state and `configurable`."""
        graph, values = self._graph, dict(deps) if isinstance(deps, Mapping) else {}
        config = {key: value for key, value in (graph.config or {}).items() if key != "callbacks"}
        own = {"checkpointer": InMemorySaver(), "store": InMemoryStore(), "cache": None, "config": config}
        stops = [name for name in _nodes(graph) if name not in self._running]
        copy = graph.copy({**own, "interrupt_before_nodes": stops, "interrupt_after_nodes": ()})
        state = {key: value for key, value in values.items() if key in graph.channels}
        capture = _Capture(self._model_nodes, self._runs_all)
        try:
            with tracing_context(enabled=False):
                await copy.ainvoke(
                    {**state, self._key: [*map(_message, turns)]},
                    {"callbacks": [capture], "configurable": {"thread_id": "knowdo", **values}},
                    context=deps,
                )
        except* Captured:
            pass
        if capture.tool:
            raise InputError(f"The graph tried to run the tool {capture.tool!r} before its model. {_ADVICE}")
        if capture.call is None:
            raise RuntimeError(f"it reached no LangChain chat model in {', '.join(self._running)}")
        return capture.call.step()


def _nodes(graph: Any) -> Json:
    return {name: node.runnable for name, node in graph.builder.nodes.items()}


def _successors(graph: Any, name: str) -> set[str]:
    """The nodes that may follow this one. A branch that does not list its ends may lead to any."""
    builder = graph.builder
    found = {end for start, end in builder.edges if start == name}
    found |= {*(builder.nodes[name].ends or ())} if name in builder.nodes else set()
    for branch in builder.branches.get(name, {}).values():
        found |= {*(branch.ends.values() if branch.ends else builder.nodes)}
    return found & {*builder.nodes}


def _entry(graph: Any) -> str:
    """The node that always runs first, and alone. Empty if there is none."""
    first = _successors(graph, START)
    return first.pop() if len(first) == 1 else ""


def _leads_to_tools(graph: Any, name: str) -> bool:
    """Whether the node is followed by a ToolNode, or by one that leads straight back, as a tool loop does."""
    nodes = _nodes(graph)
    has_tool_node = any(isinstance(node, ToolNode) for node in nodes.values())
    return not isinstance(nodes[name], ToolNode) and any(
        isinstance(nodes[other], ToolNode) if has_tool_node else (other, name) in graph.builder.edges
        for other in _successors(graph, name)
    )


def _is_prebuilt(node: Any) -> bool:
    return getattr(getattr(node, "func", None), "__module__", "") in _PREBUILT


@dataclass(frozen=True)
class _Call:
    """A chat model, and what it was about to be sent."""

    model: Any
    messages: list[Any]
    arguments: Json

    @property
    def has_hosted_tools(self) -> bool:
        """Whether the call offers a tool that is not a plain function."""
        return not all(map(_is_function, self.arguments.get("tools") or ()))

    def step(self) -> Step:
        """The call as a step, whose system prompt and tools can still be changed."""
        tools = filter(_is_function, self.arguments.get("tools") or ())
        system = "\n\n".join(one.text for one in self.messages if isinstance(one, SystemMessage))
        notes = (HOSTED_TOOLS,) * self.has_hosted_tools
        return Step(system, tuple(map(convert_to_openai_tool, tools)), self._send, notes)

    async def _send(self, system: str, offered: Sequence[ToolSpec], must_call: bool) -> ModelOutput:
        changes: Json = {"callbacks": None, "cache": False, "mcp_servers": None}
        changes["use_previous_response_id"] = False
        for name in ("model_kwargs", "extra_body"):
            changes[name] = (given := getattr(self.model, name, None)) and plain_settings(given)
        fields = type(self.model).model_fields
        model = self.model.model_copy(update={name: one for name, one in changes.items() if name in fields})
        arguments = plain_settings(self.arguments)
        if offered:
            functions = [{**tool["function"], "parameters": parameters_of(tool)} for tool in offered]
            tools = [{"type": "function", "function": function} for function in functions]
            model = model.bind_tools(tools, **({"tool_choice": "any"} if must_call else {}))
            arguments |= {k: v for k, v in self.arguments.items() if k == "parallel_tool_calls"}
        dialogue = [one for one in self.messages if not isinstance(one, SystemMessage)]
        sent = [SystemMessage(system), *dialogue] if system else dialogue
        with tracing_context(enabled=False):  # the synchronous client is tied to no event loop
            return _output(await asyncio.to_thread(model.invoke, sent, **arguments))


class _Capture(BaseCallbackHandler):  # type: ignore[misc]
    """Ends the run at the agent's model call, or at a tool. Calls that only route or summarise go ahead."""

    run_inline = raise_error = True

    def __init__(self, model_nodes: Sequence[str], runs_tools: bool) -> None:
        self._model_nodes, self._runs_tools = model_nodes, runs_tools
        self.call: _Call | None = None
        self.tool = ""

    def on_chat_model_start(self, serialized: Json, messages: list[list[Any]], **about: Any) -> None:
        """LangChain does not give a callback the model, so it is taken from the frame that called."""
        frame, waiting = inspect.currentframe(), list[Any]()
        while frame and not isinstance(frame.f_locals.get("self"), BaseChatModel):
            waiting += (*frame.f_locals.get("inline_tasks", ()), *frame.f_locals.get("non_inline_tasks", ()))
            frame = frame.f_back
        if frame is None:
            raise Captured
        found = frame.f_locals
        call = _Call(found["self"], messages[0], {**found["kwargs"], "stop": found["stop"]})
        is_structured = "ls_structured_output_format" in obj(about.get("options"))
        is_agents = (
            call.arguments.get("tools") or about["metadata"].get("langgraph_node") in self._model_nodes
        )
        if call.has_hosted_tools or (is_agents and not is_structured):
            self.call = self.call or call
            for other in waiting:  # the model's own callbacks, which would be reported as never awaited
                if inspect.getcoroutinestate(other) == inspect.CORO_CREATED:
                    other.close()
            raise Captured

    def on_tool_start(self, serialized: Json, input_str: str, **about: Any) -> None:
        """Stop a tool that a node runs by itself."""
        if not self._runs_tools:
            self.tool = obj(serialized).get("name") or "?"
            raise Captured


def _is_function(tool: Any) -> bool:
    tool = obj(tool)
    return tool.get("type", "function") == "function" and bool(tool.keys() & {"function", "name"})


def _message(turn: Message) -> Any:
    if written := turn.get("framework_output"):
        return AIMessage(**written)
    if turn["role"] == "tool":
        return ToolMessage(turn["content"], tool_call_id=turn["tool_call_id"], name=turn["name"])
    if turn["role"] != "assistant":
        return HumanMessage(turn["content"])
    calls = [ToolCall(call["id"], **call["function"]) for call in turn.get("tool_calls", ())]
    made = [{"id": call.id, "name": call.name, "args": call.parsed() or {}} for call in calls]
    return AIMessage(turn["content"] or "", tool_calls=made)


def _output(reply: Any) -> ModelOutput:
    calls = [ToolCall(one["id"] or "", one["name"], json.dumps(one["args"])) for one in reply.tool_calls]
    calls += [
        ToolCall(one["id"] or "", one["name"] or "", one["args"] or "") for one in reply.invalid_tool_calls
    ]
    about, used = reply.response_metadata, reply.usage_metadata
    reason = about.get("finish_reason") or about.get("stop_reason") or about.get("status")
    refusal = reply.additional_kwargs.get("refusal") or ""
    return ModelOutput(
        str(reply.text),
        join_lines(*(block.get("reasoning", "") for block in reply.content_blocks)),
        tuple(calls),
        "refused" if refusal else _FINISH.get(str(reason).lower(), "stop"),
        used
        and Usage(
            used["input_tokens"],
            used["output_tokens"],
            used.get("input_token_details", {}).get("cache_read", 0),
            used.get("output_token_details", {}).get("reasoning", 0),
        ),
        detail=refusal,
        raw=reply.model_dump(mode="json", exclude={"id"}, fallback=str),
    )
