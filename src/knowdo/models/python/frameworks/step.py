"""What all the adapters share: one prepared model call, and the parts of an agent that count."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

from knowdo.core.conversation import Message, ToolSpec
from knowdo.core.model import ModelOutput
from knowdo.core.types import Json
from knowdo.models.python.file_reads import SECRET, is_installed

HOSTED_TOOLS = "The agent's provider-run and built-in tools were not offered, since they cannot be stubbed."
NO_KEEP_ALIVE = {"Connection": "close"}
"""An open connection would stay in the agent's client, tied to an event loop that ends with the audit."""

_TOOL_OR_FORMAT_SETTING = re.compile(
    r"tool|web_search|mcp_servers|response_format|output_format|previous_response|conversation|container|^prompt$"
)
_STATE = re.compile(
    r"^id$|client|callback|cache|checkpoint|store|lock|entered|resolution|override|profile|metadata"
)
_PACKAGES = ("agents", "pydantic_ai", "langchain", "langgraph")
_MAX_DEPTH = 12


@dataclass(frozen=True)
class Step:
    """The model call that an agent was about to make. Its framework never sees the reply, so runs no tool."""

    system: str
    tools: tuple[ToolSpec, ...]
    send: Callable[[str, Sequence[ToolSpec], bool], Awaitable[ModelOutput]]
    """Calls the agent's model with this system prompt and these tools, and demands a call if told to.

    The reply's `raw` is the framework's own message as JSON, which comes back in a turn's `framework_output`.
    """
    notes: tuple[str, ...] = ()


class Adapter(Protocol):
    """Has one framework prepare an agent's next model call."""

    @property
    def parts(self) -> Json:
        """The objects that hold the agent's instructions, model, settings and tools."""

    @property
    def warning(self) -> str:
        """What will really run that might act, as a predicate. Empty if nothing will."""

    async def prepare(self, turns: Sequence[Message], deps: Any) -> Step:
        """The call that follows these turns, which are text and hold no system prompt."""


class Captured(BaseException):
    """Ends a run just before its model call. It is no Exception, so that no retry or fallback catches it."""


def tool_spec(name: str, description: str | None, parameters: Json, strict: bool | None) -> ToolSpec:
    """A tool's definition in the Chat Completions shape."""
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function if strict is None else {**function, "strict": strict}}


def parameters_of(tool: ToolSpec) -> Json:
    """The schema of a tool's arguments, even if its definition has none."""
    return tool["function"].get("parameters") or {"type": "object", "properties": {}}


def plain_settings(settings: Mapping[str, Any] | None) -> Json:
    """Request settings without those that add or force tools, fix the reply's format, or use stored turns."""
    return {
        name: plain_settings(value) if name == "extra_body" and isinstance(value, Mapping) else value
        for name, value in (settings or {}).items()
        if not _TOOL_OR_FORMAT_SETTING.search(name)
    }


def configuration(value: Any, depth: int = _MAX_DEPTH, inside: tuple[int, ...] = ()) -> Any:
    """A framework's object as nested dictionaries of plain values and the user's own functions and objects.

    Frameworks keep prompts in private attributes and closures, beside clients and caches that change in use.
    """
    if isinstance(value, str | int | float) or value is None:
        return value
    if not depth or id(value) in inside or inspect.isclass(value):
        return None
    members: Mapping[Any, Any] = {}
    if isinstance(value, Mapping):
        members = value
    elif isinstance(value, list | tuple):
        members = dict(enumerate(value))
    elif isinstance(value, partial):
        members = {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
    elif inspect.ismethod(value):
        members = {"self": value.__self__}
    elif inspect.isfunction(value):
        if not is_installed(value.__code__.co_filename):
            return value
        members = _without_state(value, inspect.getclosurevars(value).nonlocals)
    elif type(value).__module__.startswith(_PACKAGES):
        members = _without_state(value, getattr(value, "__dict__", {}))
    else:
        file = getattr(inspect.getmodule(type(value)), "__file__", None)
        is_users = type(value).__module__ == "__main__" or (file and not is_installed(file))
        return value if is_users else None
    found = {str(key): configuration(one, depth - 1, (*inside, id(value))) for key, one in members.items()}
    return {key: one for key, one in found.items() if one is not None} or None


def _without_state(owner: Any, members: Mapping[str, Any]) -> Json:
    return {
        name: value
        for name, value in members.items()
        if not (_STATE.search(name) or SECRET.search(name))
        and not isinstance(getattr(type(owner), name, None), cached_property)
    }
