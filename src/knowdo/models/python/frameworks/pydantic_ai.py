"""One model step of a Pydantic AI agent. Its run is ended at the first model request, which is sent apart."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider
from pydantic_ai import Agent, InstrumentationSettings, ToolDefinition, direct, messages
from pydantic_ai.capabilities import Hooks, Instrumentation
from pydantic_ai.models import ModelRequestParameters

from knowdo.core.conversation import Message, ToolCall, ToolSpec
from knowdo.core.model import ModelOutput, StopReason, Usage
from knowdo.core.types import Json
from knowdo.models.python.frameworks.step import (
    HOSTED_TOOLS,
    NO_KEEP_ALIVE,
    Captured,
    Step,
    parameters_of,
    plain_settings,
    tool_spec,
)
from knowdo.models.settings import FunctionSettings

_FINISH: dict[str, StopReason] = {"length": "length", "content_filter": "refused", "error": "error"}
_SYSTEM_PARTS = ("system-prompt", "instruction-baseline", "instruction-delta", "tool-availability-delta")
_PARTS = (
    *("_instructions", "_system_prompts", "_system_prompt_functions", "_cap_instructions"),
    *("model", "model_settings", "toolsets"),
)
_NO_DEPS = "The agent declares deps and was given None. Name a function that returns them: --set deps=NAME."


class AgentAdapter:
    """Prepares the calls of a `pydantic_ai.Agent`."""

    warning = ""

    def __init__(self, agent: Any, settings: FunctionSettings) -> None:
        while hasattr(agent, "wrapped"):  # a durable wrapper would record the run
            agent = agent.wrapped
        self._agent = agent

    @property
    def parts(self) -> Json:
        """The objects that hold the agent's instructions, model, settings and tools."""
        return {name.lstrip("_"): getattr(self._agent, name, None) for name in _PARTS}

    async def prepare(self, turns: Sequence[Message], deps: Any) -> Step:
        """The call that follows these turns."""
        request, own = await self._first_request(history := _history(turns), deps)
        parameters = request.model_request_parameters
        # A run with a history leaves out `system_prompt`, which a live conversation would start with.
        prompts = await self._agent.system_prompt_parts(deps=deps, message_history=history)
        prompts += [
            part for one in request.messages for part in one.parts if part.part_kind == "system-prompt"
        ]
        texts = dict.fromkeys(part.content for part in (*prompts, *(parameters.instruction_parts or ())))

        async def send(system: str, offered: Sequence[ToolSpec], must_call: bool) -> ModelOutput:
            settings = plain_settings(request.model_settings)
            settings["extra_headers"] = {**settings.get("extra_headers", {}), **NO_KEEP_ALIVE}
            if offered and "parallel_tool_calls" in (request.model_settings or {}):
                settings["parallel_tool_calls"] = request.model_settings["parallel_tool_calls"]
            wanted = ModelRequestParameters(
                function_tools=[*map(_definition, offered)],
                instruction_parts=[messages.InstructionPart(system)] if system else [],
                thinking=parameters.thinking,
            )
            async with request.model as model:
                response = await direct.model_request(
                    model,
                    [one for one in map(_without_system, request.messages) if one.parts],
                    model_settings=settings | ({"tool_choice": "required"} if must_call and offered else {}),
                    model_request_parameters=wanted,
                    instrument=False,
                )
            return _output(response)

        lacks_deps = deps is None and self._agent.deps_type not in (type(None), object)
        notes = (HOSTED_TOOLS,) * bool(parameters.native_tools) + (_NO_DEPS,) * lacks_deps
        return Step("\n\n".join(filter(None, texts)), own, send, notes)

    async def _first_request(self, history: list[Any], deps: Any) -> tuple[Any, tuple[ToolSpec, ...]]:
        captured = []

        async def capture(context: Any, request_context: Any) -> None:
            captured.append(request_context)
            raise Captured

        untraced = InstrumentationSettings(
            tracer_provider=NoOpTracerProvider(), meter_provider=NoOpMeterProvider()
        )
        added = [Instrumentation(settings=untraced), Hooks(prepare_model_request=capture)]
        try:
            async with self._agent.iter(
                message_history=[*history], deps=deps, capabilities=added, infer_name=False
            ) as run:
                async for node in run:
                    if Agent.is_call_tools_node(node):  # one of its hooks replied in the model's place
                        break
        except* Captured:
            pass
        if not captured:
            raise RuntimeError("one of its hooks replied, or ended the run, in the model's place")
        tools = captured[0].model_request_parameters.function_tools
        own = (tool_spec(one.name, one.description, one.parameters_json_schema, one.strict) for one in tools)
        return captured[0], tuple(own)


def _history(turns: Sequence[Message]) -> list[Any]:
    history: list[Any] = []
    for turn in turns:
        text = turn["content"]
        if written := turn.get("framework_output"):
            history += messages.ModelMessagesTypeAdapter.validate_python([written])
            continue
        if turn["role"] == "assistant":
            calls = [
                messages.ToolCallPart(call["function"]["name"], call["function"]["arguments"], call["id"])
                for call in turn.get("tool_calls", ())
            ]
            history.append(messages.ModelResponse([messages.TextPart(text), *calls] if text else calls))
            continue
        if not history or history[-1].kind == "response":
            history.append(messages.ModelRequest([]))
        history[-1].parts.append(
            messages.ToolReturnPart(turn["name"], text, turn["tool_call_id"])
            if turn["role"] == "tool"
            else messages.UserPromptPart(text)
        )
    return history


def _without_system(message: Any) -> Any:
    """The message without what the run said of its instructions and tools, which are sent afresh."""
    if message.kind == "response":
        return message
    parts = [part for part in message.parts if part.part_kind not in _SYSTEM_PARTS]
    return replace(message, parts=parts, instructions=None)


def _definition(tool: ToolSpec) -> Any:
    function = tool["function"]
    return ToolDefinition(
        name=function["name"],
        description=function.get("description"),
        parameters_json_schema=parameters_of(tool),
        strict=function.get("strict"),
    )


def _output(response: Any) -> ModelOutput:
    used = response.usage
    counts = used.input_tokens, used.output_tokens, used.cache_read_tokens
    return ModelOutput(
        response.text or "",
        response.thinking or "",
        tuple(
            ToolCall(one.tool_call_id, one.tool_name, one.args_as_json_str()) for one in response.tool_calls
        ),
        _FINISH.get(response.finish_reason, "stop"),
        Usage(*counts, used.details.get("reasoning_tokens", 0)) if any(counts) else None,
        raw=messages.ModelMessagesTypeAdapter.dump_python([response], mode="json")[0],
    )
