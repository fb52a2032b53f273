"""Rules in LangChain's `create_agent`, as middleware around each model call and each tool call."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ExtendedModelResponse, ModelResponse
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import AIMessage
from langgraph.types import Command

from knowdo.frameworks.checker import Blocked, Checker, Outcome, final_text
from knowdo.frameworks.langgraph import call_key, error_message, messages_in, result_for, review_calls


class _RulesState(AgentState):  # type: ignore[misc]
    knowdo_outcomes: NotRequired[Annotated[dict[str, list[str]], PrivateStateAttr]]  # type: ignore[valid-type]


class RulesMiddleware(AgentMiddleware):  # type: ignore[misc]
    """Checks each reply, and keeps the outcomes in the state, so that a resumed run carries out the same."""

    state_schema = _RulesState

    def __init__(self, checker: Checker) -> None:
        super().__init__()
        self._checker = checker

    def wrap_model_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        """Check the reply."""
        return self._checked(request, handler(request))

    async def awrap_model_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        """Check the reply."""
        return await asyncio.to_thread(self._checked, request, await handler(request))

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        """Run the call if the rules allow it."""
        result = result_for(request.tool_call, self._outcome(request))
        return error_message(request.tool_call, result) if result else handler(request)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        """Run the call if the rules allow it."""
        result = result_for(request.tool_call, await asyncio.to_thread(self._outcome, request))
        return error_message(request.tool_call, result) if result else await handler(request)

    def _checked(self, request: Any, response: Any) -> Any:
        """If all the calls are blocked, words take their place and end the run."""
        reply = next((one for one in response.result if isinstance(one, AIMessage)), None)
        if reply is None or not reply.tool_calls:
            return response
        messages = [*filter(None, [request.system_message]), *messages_in(request.state), reply]
        outcomes = review_calls(self._checker, messages, reply.tool_calls, request.runtime.context)
        if words := final_text(outcomes):
            if request.response_format is not None:
                raise Blocked(words)
            return ModelResponse([AIMessage(words, name=reply.name, usage_metadata=reply.usage_metadata)])
        # Of two calls that are the same, a stopped one comes last and so decides.
        pairs = sorted(
            zip(reply.tool_calls, outcomes, strict=True), key=lambda pair: pair[1].action != "allow"
        )
        stored = {call_key(call): [*outcome] for call, outcome in pairs}
        return ExtendedModelResponse(response, Command(update={"knowdo_outcomes": stored}))

    def _outcome(self, request: Any) -> Outcome:
        """A call that has been edited since the reply was checked is checked again."""
        if stored := request.state.get("knowdo_outcomes", {}).get(call_key(request.tool_call)):
            return Outcome(*stored)
        messages = messages_in(request.state)
        return review_calls(self._checker, messages, [request.tool_call], request.runtime.context)[0]
