"""Rules in the OpenAI Agents SDK, through agent hooks, tool input guardrails and approvals.

A guardrail sees only its own call. So hooks check the whole reply against the conversation, and each turn
gets its own copies of the tools, whose guardrails carry out the outcomes.
"""

import inspect
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import agents
from agents.tool import DEFAULT_APPROVAL_REJECTION_MESSAGE

from knowdo.core.conversation import Message, ToolCall, message_text
from knowdo.core.errors import InputError
from knowdo.frameworks.checker import Blocked, Checker, Outcome, blocked, final_text
from knowdo.frameworks.openai_history import Histories, History, Stored, stored_start
from knowdo.providers.dialects.responses import DIALECT

_UNCHECKED = "Error: This call was not run, because it could not be checked against the rules."
_NOT_SHOWN = "I cannot do that without asking about this very call."
_RUN_STOPPED = "Error: This call was not run, because a rule stopped the run."
_histories = Histories()


@dataclass
class _Turn:
    """One model call of one run, and the tools that were offered in it."""

    tools: list[Any] = field(default_factory=list)
    """The function tools. Those of different namespaces may share a name."""
    start: Stored | None = None
    history: History = field(default_factory=History)
    system: str | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    """By the id of the call."""


def attach(agent: Any, checker: Checker) -> None:
    """Guard the agent in place, and every agent that it can reach."""
    if not isinstance(agent, agents.Agent):
        raise InputError(
            "attach is for an Agent of the OpenAI Agents SDK. Use capability() for Pydantic AI, and "
            "middleware() or tool_node() for LangGraph."
        )
    if isinstance(agent.hooks, _RulesHooks):
        if agent.hooks.checker is not checker:
            raise InputError(f"The agent {agent.name!r} has rules already. Put all the rules in one file.")
        return
    for tool in agent.tools:
        if not isinstance(tool, agents.FunctionTool | agents.CustomTool) and checker.governs(tool.name):
            raise InputError(f"A rule governs {tool.name!r}, a built-in tool that no hook can stop.")
    hooks = agent.hooks = _RulesHooks(checker, agent.hooks, agent.tool_use_behavior)
    agent.tool_use_behavior = hooks.after_tools
    unguarded = type(agent).get_all_tools

    async def get_all_tools(self: Any, run_context: Any) -> list[Any]:
        return hooks.start_turn(run_context, await unguarded(self, run_context))

    # A subclass reaches the tools of MCP servers and those that are added later, and survives `clone`.
    agent.__class__ = type(type(agent).__name__, (type(agent),), {"get_all_tools": get_all_tools})
    for nested in filter(None, (getattr(tool, "_agent_instance", None) for tool in agent.tools)):
        attach(nested, checker)
    for target in agent.handoffs:
        _attach_handoff(target, checker)


def _attach_handoff(target: Any, checker: Checker) -> None:
    if not isinstance(target, agents.Handoff):
        return attach(target, checker)
    if (reference := getattr(target, "_agent_ref", None)) and (known := reference()):
        return attach(known, checker)
    invoke = target.on_invoke_handoff

    async def invoke_guarded(context: Any, arguments: str) -> Any:
        attach(agent := await invoke(context, arguments), checker)
        return agent

    target.on_invoke_handoff = invoke_guarded


class _RulesHooks(agents.AgentHooks):  # type: ignore[misc]
    """Checks each reply, and passes every event on to the agent's own hooks."""

    def __init__(self, checker: Checker, own: Any, tool_use_behavior: Any) -> None:
        self.checker, self._own, self._behavior = checker, own or agents.AgentHooks(), tool_use_behavior
        self._turns: WeakKeyDictionary[Any, _Turn] = WeakKeyDictionary()
        for name in dir(agents.AgentHooks):
            if name.startswith("on_") and name not in vars(_RulesHooks):
                setattr(self, name, getattr(self._own, name))

    def start_turn(self, context: Any, tools: Sequence[Any]) -> list[Any]:
        """The tools for the run's next model call, with a guardrail on each function."""
        turn = self._turns[context] = _Turn(start=stored_start())

        def check_rules(data: Any) -> Any:
            call = data.context
            if outcome := turn.outcomes.get(call.tool_call_id):
                result = outcome.result
            else:  # a resumed run, in which only a call that passed can have waited for approval
                is_approved = call.is_tool_approved(call.qualified_tool_name, call.tool_call_id)
                result = "" if is_approved or not self.checker.governs(call.tool_name) else _UNCHECKED
            output = agents.ToolGuardrailFunctionOutput
            return output.reject_content(result) if result else output.allow()

        guardrail = agents.ToolInputGuardrail(check_rules, "knowdo rules")
        copies = [copy(tool) if isinstance(tool, agents.FunctionTool) else tool for tool in tools]
        for tool in (tool for tool in copies if isinstance(tool, agents.FunctionTool)):
            tool.tool_input_guardrails = [guardrail, *(tool.tool_input_guardrails or ())]
            turn.tools.append(tool)
        return copies

    async def on_llm_start(self, context: Any, agent: Any, system_prompt: Any, input_items: Any) -> None:
        """Keep the conversation."""
        turn = self._turns.setdefault(context, _Turn())
        turn.history, turn.system = _histories.before_call(context, turn.start, input_items), system_prompt
        await self._own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        """Check the reply, before any of its calls runs."""
        turn = self._turns.setdefault(context, _Turn())
        items = response.to_input_items()
        reply, names = _messages(None, items, context), _qualified_names(items)
        calls = [
            ToolCall(one["id"], **one["function"]) for part in reply for one in part.get("tool_calls", ())
        ]
        text = "".join(message_text(part) for part in reply if part["role"] == "assistant")
        history = _messages(turn.system, turn.history.items, context)
        outcomes = await self.checker.areview(history, text, calls, context.context, turn.history.is_partial)
        functions, ending = {tool.name for tool in turn.tools}, ""
        for call, outcome in zip(calls, outcomes, strict=True):
            if outcome.action == "confirm" and context.is_tool_approved(names[call.id], call.id):
                opening = self.checker.rules.user_messages.blocked_message or _NOT_SHOWN
                outcome = blocked(f"{opening} {outcome.text}")  # an approval of every call of the tool
            if call.name not in functions and outcome.action not in ("allow", "hold"):
                ending = ending or outcome.text  # a handoff or a custom tool, which has no guardrail
            if not turn.outcomes.get(call.id, outcome).result or call.id not in turn.outcomes:
                turn.outcomes[call.id] = outcome
        for tool in turn.tools:
            _set_approval(tool, [call.id for call in calls if call.name == tool.name], turn.outcomes)
        if agent.output_type not in (None, str):
            ending = ending or final_text([*turn.outcomes.values()])
        results = {
            key: one.result or _RUN_STOPPED for key, one in turn.outcomes.items() if one.result or ending
        }
        _histories.after_call(context, turn.start, turn.history, response, results)
        if ending:
            raise Blocked(ending)
        await self._own.on_llm_end(context, agent, response)

    async def after_tools(self, context: Any, results: Sequence[Any]) -> Any:
        """End the run if every call was blocked. Otherwise the agent decides, by the calls that ran."""
        outcomes = [*(self._turns.get(context) or _Turn()).outcomes.values()]
        if words := final_text(outcomes):
            return agents.ToolsToFinalOutputResult(True, words)
        errors, behavior = [outcome.result for outcome in outcomes if outcome.result], self._behavior
        ran = [one for one in results if not (isinstance(one.output, str) and one.output in errors)]
        if callable(behavior) and ran:
            decided = behavior(context, ran)
            return await decided if inspect.isawaitable(decided) else decided
        names = behavior.get("stop_at_tool_names", ()) if isinstance(behavior, dict) else ()
        for one in ran:
            if behavior == "stop_on_first_tool" or one.tool.name in names or one.tool.qualified_name in names:
                return agents.ToolsToFinalOutputResult(True, one.output)
        return agents.ToolsToFinalOutputResult(False)


def _set_approval(tool: Any, ids: Sequence[str], outcomes: dict[str, Outcome]) -> None:
    """Ask for approval where a rule wants it, and never for a stopped call, which approval would release.

    Approval is set for a tool and not for a call, so here one stopped call stops the others of its tool.
    """
    asks = any(outcomes[call_id].action == "confirm" for call_id in ids)
    stopped = next((outcomes[call_id] for call_id in ids if outcomes[call_id].result), None)
    if stopped and (asks or tool.needs_approval):
        outcomes.update(dict.fromkeys(ids, stopped))
        tool.needs_approval = False
    elif asks:
        tool.needs_approval = True


def _qualified_names(items: Sequence[Any]) -> dict[str, str]:
    """The name under which each call is approved, by its id."""
    calls = (item for item in items if "call_id" in item and "name" in item)
    return {one["call_id"]: ".".join(filter(None, [one.get("namespace"), one["name"]])) for one in calls}


def _messages(system: str | None, items: Sequence[Any], context: Any) -> list[Message]:
    """The items as messages, in which a call that the user rejected has failed."""
    messages = [*DIALECT.view({"instructions": system, "input": [*items]}).messages]
    names = _qualified_names(items)
    for message in messages:
        if (call_id := message.get("tool_call_id")) in names and (
            message["content"] == DEFAULT_APPROVAL_REJECTION_MESSAGE
            or context.is_tool_approved(names[call_id], call_id) is False
        ):
            message["is_error"] = True
    return messages
