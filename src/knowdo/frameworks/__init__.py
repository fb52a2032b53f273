"""Enforces a rules file inside an agent of the OpenAI Agents SDK, Pydantic AI or LangGraph."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeVar

from knowdo.frameworks.checker import Blocked, Checker

__all__ = ["Blocked", "Rules"]

A = TypeVar("A")


class Rules:
    """A rules file, ready to be attached to agents. Make one and share it, since it keeps a process."""

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        context: Mapping[str, Any] | Callable[[Any], Mapping[str, Any]] | None = None,
        retries: int = 2,
        judge: str | Callable[..., Any] | None = None,
        base_url: str | None = None,
        skip: Sequence[str] = (),
    ) -> None:
        """Read and compile the rules. Raises InputError if one is bad, or cannot be enforced here.

        `context` holds the facts that rules read under that name, or makes them from a run's deps or context.
        `judge` and `base_url` name a model as in `knowdo.audit`. `skip` lists the ids of rules to leave out.
        """
        self._checker = Checker(path, context, retries, judge, base_url, skip)

    def attach(self, agent: A) -> A:
        """Guard an agent of the OpenAI Agents SDK, and those that it hands off to or calls. Returns it."""
        from knowdo.frameworks.openai_agents import attach

        attach(agent, self._checker)
        return agent

    def capability(self) -> Any:
        """A capability for a Pydantic AI agent."""
        from knowdo.frameworks.pydantic_ai import RulesCapability

        return RulesCapability(self._checker)

    def middleware(self) -> Any:
        """A middleware for LangChain's `create_agent`."""
        from knowdo.frameworks.langchain import RulesMiddleware

        return RulesMiddleware(self._checker)

    def tool_node(self, tools: Sequence[Any], **options: Any) -> Any:
        """A LangGraph `ToolNode` that checks each call. The arguments are those of `ToolNode`."""
        from knowdo.frameworks.langgraph import RulesToolNode

        return RulesToolNode(self._checker, tools, **options)
