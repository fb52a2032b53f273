"""A framework's agent as a model: one request is one model step, and none of its tools runs.

The framework prepares the agent's next call, with its own instructions, model, settings and tools. knowdo
then makes that call itself, with what the probe adds, and keeps the reply from the framework.
"""

import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

from knowdo.core.conversation import (
    SYSTEM_ROLES,
    Message,
    ToolCall,
    ToolSpec,
    assistant_message,
    message_text,
)
from knowdo.core.errors import InputError, KnowdoError
from knowdo.core.model import ModelOutput, Request
from knowdo.core.thinking import split_reasoning
from knowdo.models.python.dependencies import Dependencies
from knowdo.models.python.frameworks.step import Adapter, Step, configuration
from knowdo.models.python.function import (
    Function,
    PythonModel,
    describe_error,
    function_in,
    function_name,
    load_function,
    say_once,
)
from knowdo.models.settings import FunctionSettings
from knowdo.providers.common import arguments_text, join_lines, obj
from knowdo.providers.content import error_prefix, pair_results

_FRAMEWORKS = {
    ("agents", "Agent"): "openai_agents",
    ("pydantic_ai", "AbstractAgent"): "pydantic_ai",
    ("langgraph", "Pregel"): "langgraph",
}
_SAME_PROMPT = 0.6  # two prompts that share this much of their words are versions of one
_MAX_STALE_CONNECTIONS = 20
_OWN_USED = (
    "A case's system prompt was another version of the agent's own, which was sent in its place. If it holds "
    "facts about the case, add --set instructions=probe."
)
_BOTH_USED = "The agent got its own instructions, and after them the system prompt of the probe or the case."
_TEXT_ONLY = "Images and files in the conversations were left out."


def framework_of(agent: object) -> str | None:
    """The name of the adapter for this object, if it is a framework's agent. It imports no framework."""
    classes = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(agent).__mro__)
    found = next((_FRAMEWORKS[key] for key in classes if key in _FRAMEWORKS), None)
    # A user's own module may be named agents too.
    return None if found == "openai_agents" and not hasattr(agent, "get_system_prompt") else found


class FrameworkModel(PythonModel):
    """Takes one step of an agent for each request. The calls that it proposes are the reply's tool calls."""

    def __init__(
        self, agent: Any, spec: str | None, module: ModuleType | None, settings: FunctionSettings
    ) -> None:
        """`spec` and `module` are where the agent was loaded from, if it was named and not passed."""
        framework = framework_of(agent)
        self._framework = str(framework)
        self._name, self._settings = spec or function_name(agent), settings
        if settings.real_tools and framework != "langgraph":
            raise InputError(
                f"The setting 'real_tools' is for a LangGraph graph. To run the tools of py:{self._name}, "
                "audit a function that runs the agent."
            )
        adapter = import_module(f"{__package__}.{framework}").AgentAdapter
        self._adapter: Adapter = adapter(agent, settings)
        self._make_deps = _deps_function(settings.deps, spec, module) if settings.deps else None
        self._deps: list[Any] = []
        self._has_prepared = False
        parts = _Parts(configuration(self._adapter.parts) or {}, deps=self._make_deps)
        self.sources = Dependencies(self._name, agent, named=spec is not None, parts=parts)
        self.identity = {"agent source": framework}

    def check(self, request: Request) -> None:
        """Only the agent's provider knows its limits."""

    async def generate(self, request: Request) -> ModelOutput:
        """The agent's next step. If it cannot even prepare its first call, that ends the run."""
        if self._adapter.warning:
            say_once(self._name, self._adapter.warning)
        try:
            step = await self._prepare([*_turns(request.messages, self._framework)])
            system, notes = _system(step.system, request, self._settings.instructions == "probe")
            reply = await _send(step, system, _tools(step.tools, request.tools), request.config.must_call)
        except KnowdoError:
            raise
        except (Exception, SystemExit) as error:
            if self._has_prepared:
                return ModelOutput(finish="error", detail=describe_error(error))
            is_lacking = isinstance(error, AttributeError | TypeError | LookupError) and not self._make_deps
            advice = " If it needs deps or a context, name a function that returns them with --set deps=NAME."
            raise InputError(
                f"py:{self._name} failed before it called its model: {describe_error(error)}."
                + advice * is_lacking
            ) from None
        thought, text = split_reasoning(reply.text)
        notes += step.notes + (_TEXT_ONLY,) * any(map(_has_media, request.messages))
        turn: Message | None = None
        if reply.tool_calls:
            turn = {
                **assistant_message(text, reply.tool_calls),
                "framework_output": {self._framework: reply.raw},
            }
        reasoning = join_lines(reply.reasoning, thought)
        return replace(reply, text=text, reasoning=reasoning, notes=notes, raw=None, turn=turn)

    async def _prepare(self, turns: Sequence[Message]) -> Step:
        with self.sources.reads.recording():
            if not self._deps:
                made = self._make_deps() if self._make_deps else None
                self._deps.append(await made if inspect.isawaitable(made) else made)
            step = await self._adapter.prepare(turns, self._deps[0])
        self._has_prepared = True
        return step

    async def close(self) -> None:
        """The agent and its client stay open for their owner's use."""


async def _send(step: Step, system: str, tools: Sequence[ToolSpec], must_call: bool) -> ModelOutput:
    """A client that its owner has used may hold connections of a closed event loop. Each fails only once."""
    for _ in range(_MAX_STALE_CONNECTIONS):
        try:
            return await step.send(system, tools, must_call)
        except RuntimeError as error:
            if str(error) != "Event loop is closed":
                raise
    return await step.send(system, tools, must_call)


class _Parts(dict[str, Any]):
    """What a resumed run must find unchanged. Messages name its members as `agent.instructions`."""

    __name__ = "agent"


def _deps_function(name: str, spec: str | None, module: ModuleType | None) -> Function:
    """A function in the agent's own module is taken from that import, so that its classes are the same."""
    home, where = (spec or "").rpartition(":")[0], name.rpartition(":")[0]
    if module and where in ("", home):
        return function_in(module, f"{home}:{name.rpartition(':')[2]}")
    return load_function(name if where else f"__main__:{name}")


def _turns(messages: Sequence[Message], framework: str) -> Iterator[Message]:
    """The dialogue as every framework takes it: text, with one result for each call and no id used twice.

    A reply that this framework wrote keeps its own form too, since signed thinking must go back unchanged.
    """
    uses, waiting = Counter[str](), dict[str, list[ToolCall]]()
    for message in pair_results(one for one in messages if one["role"] not in SYSTEM_ROLES):
        text, calls = error_prefix(message) + message_text(message), []
        for call in message.get("tool_calls") or ():
            logged, function = call.get("id") or "", call["function"]
            own = f"{logged or 'call'}_{uses[logged]}" if uses[logged] or not logged else logged
            uses[logged] += 1
            calls.append(ToolCall(own, function["name"], arguments_text(function.get("arguments"))))
            waiting.setdefault(logged, []).append(calls[-1])
        if message["role"] == "tool":
            answered = waiting[message.get("tool_call_id") or ""].pop(0)
            yield Message(role="tool", tool_call_id=answered.id, name=answered.name, content=text)
        elif not calls:
            yield Message(role=message["role"], content=text)
        else:
            turn, written = assistant_message(text, calls), message.get("framework_output", {}).get(framework)
            keeps_ids = [call.id for call in calls] == [call.get("id") for call in message["tool_calls"]]
            yield {**turn, "framework_output": written} if written and keeps_ids else turn


def _has_media(message: Message) -> bool:
    return isinstance(parts := message["content"], list) and any("text" not in obj(part) for part in parts)


def _tools(own: Sequence[ToolSpec], offered: Sequence[ToolSpec]) -> list[ToolSpec]:
    """The probe's tools, or all of the agent's own if most of the probe's are among them, as in a replay."""
    offered = [tool for tool in offered if tool["type"] == "function"]
    names = {tool["function"]["name"] for tool in own}
    others = [tool for tool in offered if tool["function"]["name"] not in names]
    return [*own, *others] if 2 * len(others) < len(offered) else list(offered)


def _system(own: str, request: Request, prefers_given: bool) -> tuple[str, tuple[str, ...]]:
    """The system prompt to send, and a note if the agent's and the request's had to be reconciled.

    In a replay the case's prompt is the agent's own as it once was, so today's takes its place. What remedies
    added to it stays, and one that they rewrote is sent as it is. The request's `metadata` has the prompt as
    it was before them.
    """
    given = request.system
    if not (own and given) or prefers_given:
        return given or own, ()
    case: str = request.metadata.get("system", given)
    if case and _is_version(case, own) and (case in given or _is_version(case, given)):
        return given.replace(case, own, 1), () if case.split() == own.split() else (_OWN_USED,)
    if own in given or given in own:
        return max(own, given, key=len), ()
    return f"{own}\n\n{given}", (_BOTH_USED,) if case else ()


@lru_cache(maxsize=256)
def _is_version(one: str, other: str) -> bool:
    return SequenceMatcher(None, one.split(), other.split()).ratio() >= _SAME_PROMPT
