"""One model step of an agent of the OpenAI Agents SDK. Its model is called directly, with no `Runner`."""

from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import agents

from knowdo.core.conversation import Message, ToolCall, ToolSpec
from knowdo.core.errors import InputError
from knowdo.core.model import ModelOutput, StopReason, Usage
from knowdo.core.types import Json
from knowdo.models.python.frameworks.step import (
    HOSTED_TOOLS,
    NO_KEEP_ALIVE,
    Step,
    parameters_of,
    plain_settings,
    tool_spec,
)
from knowdo.models.settings import FunctionSettings
from knowdo.providers.common import join_lines

_MCP = "The agent's MCP servers were not connected. Their tools were offered only where a case defines them."


class AgentAdapter:
    """Prepares the calls of an `agents.Agent`."""

    warning = ""

    def __init__(self, agent: Any, settings: FunctionSettings) -> None:
        if agent.prompt is not None:
            raise InputError(
                "The agent uses a prompt that is stored at OpenAI, which may bring tools that run there. "
                "Audit a clone that has it as instructions."
            )
        self._agent = agent

    @property
    def parts(self) -> Json:
        """The objects that hold the agent's instructions, model, settings and tools."""
        names = ("name", "instructions", "model", "model_settings", "tools", "handoffs")
        return {name: getattr(self._agent, name) for name in names}

    @cached_property
    def _model(self) -> Any:
        model = self._agent.model
        return (
            model if isinstance(model, agents.Model) else agents.RunConfig().model_provider.get_model(model)
        )

    async def prepare(self, turns: Sequence[Message], deps: Any) -> Step:
        """The call that follows these turns."""
        agent, context, model = self._agent, agents.RunContextWrapper(deps), self._model
        unconnected = copy(agent)
        unconnected.mcp_servers = []
        tools = await unconnected.get_all_tools(context)
        functions = [tool for tool in tools if isinstance(tool, agents.FunctionTool)]
        own = [
            tool_spec(tool.name, tool.description, tool.params_json_schema, tool.strict_json_schema)
            for tool in functions
        ]
        for target in agent.handoffs:
            one = target if isinstance(target, agents.Handoff) else agents.handoff(target)
            if await _is_enabled(one, context, agent):
                schema, strict = one.input_json_schema, one.strict_json_schema
                own.append(tool_spec(one.tool_name, one.tool_description, schema, strict))

        async def send(system: str, offered: Sequence[ToolSpec], must_call: bool) -> ModelOutput:
            given = agent.model_settings
            settings = replace(
                given,
                tool_choice="required" if must_call and offered else None,
                parallel_tool_calls=given.parallel_tool_calls if offered else None,
                extra_headers={**(given.extra_headers or {}), **NO_KEEP_ALIVE},
                extra_body=plain_settings(given.extra_body) or None,
                extra_args=plain_settings(given.extra_args) or None,
            )
            response = await model.get_response(
                system or None,
                [item for turn in turns for item in _items(turn)],
                settings,
                [*map(_stub, offered)],
                None,
                [],
                agents.ModelTracing.DISABLED,
                previous_response_id=None,
                conversation_id=None,
                prompt=None,
            )
            return _output(response, settings.max_tokens)

        notes = (HOSTED_TOOLS,) * (len(functions) < len(tools)) + (_MCP,) * bool(agent.mcp_servers)
        return Step(await agent.get_system_prompt(context) or "", tuple(own), send, notes)


async def _is_enabled(handoff: Any, context: Any, agent: Any) -> bool:
    enabled = handoff.is_enabled(context, agent) if callable(handoff.is_enabled) else handoff.is_enabled
    return bool(await enabled if hasattr(enabled, "__await__") else enabled)


def _items(message: Message) -> Iterator[Json]:
    if written := message.get("framework_output"):
        yield from deepcopy(written["items"])
        return
    if message["role"] == "tool":
        yield {
            "type": "function_call_output",
            "call_id": message["tool_call_id"],
            "output": message["content"],
        }
    elif message["content"] or not message.get("tool_calls"):
        yield {"role": message["role"], "content": message["content"]}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _stub(tool: ToolSpec) -> Any:
    async def never_run(context: Any, arguments: str) -> None:
        raise AssertionError("an audit runs no tool")

    function = tool["function"]
    about, schema = function.get("description", ""), deepcopy(parameters_of(tool))
    return agents.FunctionTool(function["name"], about, schema, never_run, bool(function.get("strict")))


def _output(response: Any, max_tokens: int | None) -> ModelOutput:
    """The SDK drops the finish reason, so a reply counts as cut if it is marked so or used every token."""
    items, used = response.output, response.usage
    parts = [part for item in items if item.type == "message" for part in item.content]
    thoughts = [p for item in items if item.type == "reasoning" for p in item.content or item.summary]
    refusal = join_lines(*(part.refusal for part in parts if part.type == "refusal"))
    is_cut = any(getattr(item, "status", None) == "incomplete" for item in items)
    is_cut |= bool(max_tokens and used.output_tokens >= max_tokens)
    finish: StopReason = "refused" if refusal else "length" if is_cut else "stop"
    details = used.input_tokens_details.cached_tokens, used.output_tokens_details.reasoning_tokens
    return ModelOutput(
        join_lines(*(part.text for part in parts if part.type == "output_text")),
        join_lines(*(part.text for part in thoughts)),
        tuple(ToolCall(one.call_id, one.name, one.arguments) for one in items if one.type == "function_call"),
        finish,
        Usage(used.input_tokens, used.output_tokens, *details) if used.total_tokens else None,
        detail=refusal,
        raw={"items": response.to_input_items()},
    )
