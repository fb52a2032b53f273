"""Rules in LangGraph: a `ToolNode` that checks its calls, and what it shares with the middleware."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage, convert_to_messages
from langgraph.func import task
from langgraph.prebuilt import ToolNode
from langgraph.runtime import get_runtime
from langgraph.types import interrupt

from knowdo.core.conversation import Message, ToolCall, assistant_message
from knowdo.core.types import Json
from knowdo.frameworks.checker import DECLINED, Blocked, Checker, Outcome, final_text, was_blocked
from knowdo.rules.confirmation import agrees

_ROLES = {"human": "user", "system": "system"}
_results = ContextVar[Mapping[str, str]]("results")


class RulesToolNode(ToolNode):  # type: ignore[misc]
    """Decides on all its calls before it runs any, since a node that is resumed starts again."""

    def __init__(self, checker: Checker, tools: Sequence[Any], **options: Any) -> None:
        wrap, awrap = options.pop("wrap_tool_call", None), options.pop("awrap_tool_call", None)

        def stopped(request: Any) -> Any:
            result = _results.get()[call_key(request.tool_call)]
            return result and error_message(request.tool_call, result)

        def wrap_tool_call(request: Any, run: Callable[[Any], Any]) -> Any:
            return stopped(request) or (wrap(request, run) if wrap else run(request))

        async def awrap_tool_call(request: Any, run: Callable[[Any], Any]) -> Any:
            return stopped(request) or await (awrap(request, run) if awrap else run(request))

        asynchronous = None if wrap and not awrap else awrap_tool_call
        super().__init__(tools, wrap_tool_call=wrap_tool_call, awrap_tool_call=asynchronous, **options)
        self._checker = checker

    def invoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        """Run the calls that the rules allow."""
        calls, review = self._reviewer(input, config)
        stored = _as_task(review)().result() if self._checker.confirms() else review()
        token = _results.set(_decide(calls, stored))
        try:
            return super().invoke(input, config, **kwargs)
        finally:
            _results.reset(token)

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        """Run the calls that the rules allow."""
        calls, review = self._reviewer(input, config)
        stored = await (_as_task(review)() if self._checker.confirms() else asyncio.to_thread(review))
        token = _results.set(_decide(calls, stored))
        try:
            return await super().ainvoke(input, config, **kwargs)
        finally:
            _results.reset(token)

    def _reviewer(self, input: Any, config: Any) -> tuple[list[Json], Callable[[], list[list[str]]]]:
        calls, state = self._parse_input(input)[0], self._extract_state(input, config or {})
        messages, deps = messages_in(state, self._messages_key), get_runtime().context

        def review() -> list[list[str]]:
            outcomes = [*review_calls(self._checker, messages, calls, deps)]
            history = as_messages(messages[: _reply_at(messages, calls)])
            if (words := final_text(outcomes)) and was_blocked(history):
                raise Blocked(words)  # a tool node cannot end the graph, and the model will not stop
            return [[*outcome] for outcome in outcomes]

        return calls, review


def _as_task(review: Callable[[], list[list[str]]]) -> Any:
    """A task's result is checkpointed, so on resuming each answer meets the call that it was given for."""
    return task(name="knowdo_rules")(review)


def _decide(calls: Sequence[Json], stored: Sequence[Any]) -> dict[str, str]:
    results: dict[str, str] = {}
    for call, outcome in zip(calls, stored, strict=True):
        results[call_key(call)] = results.get(call_key(call)) or result_for(call, Outcome(*outcome))
    return results


def result_for(call: Json, outcome: Outcome) -> str:
    """The error that takes the place of the call's result, or "". It may interrupt to ask the user."""
    if outcome.action != "confirm":
        return outcome.result
    answer = interrupt({"tool": call["name"], "args": call["args"], "rules": outcome.text})
    return "" if answer is True or (isinstance(answer, str) and agrees(answer, call["name"])) else DECLINED


def error_message(call: Json, text: str) -> Any:
    """The result of a call that was not run."""
    return ToolMessage(text, tool_call_id=call["id"], name=call["name"], status="error")


def call_key(call: Json) -> str:
    """Text that is the same only for the very same call."""
    return json.dumps([call["id"], call["name"], call["args"]], sort_keys=True, default=str)


def messages_in(state: Any, key: str = "messages") -> list[Any]:
    """The messages of a graph's state, which may be a list, a mapping or an object."""
    if isinstance(state, list):
        return state
    return list((state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)) or ())


def review_calls(
    checker: Checker, messages: Sequence[Any], calls: Sequence[Json], deps: Any
) -> list[Outcome]:
    """The outcomes of these calls, each in the place of the one with its id in the last reply."""
    at = _reply_at(messages, calls)
    text, made = (str(messages[at].text), messages[at].tool_calls) if at < len(messages) else ("", calls)
    if len(made) == len(calls):
        made, places = calls, [*range(len(calls))]
    else:  # each call is sent to the node by itself
        given = {call["id"]: call for call in calls}
        made = [given.get(call["id"], call) for call in made]
        places = [made.index(call) for call in calls]
    is_partial = not messages or any(map(_is_summary, convert_to_messages(messages)))
    outcomes = checker.review(as_messages(messages[:at]), text, [*map(_call, made)], deps, is_partial)
    return [outcomes[place] for place in places]


def _is_summary(message: Any) -> bool:
    """Whether `SummarizationMiddleware` wrote it in place of earlier messages."""
    return bool(message.additional_kwargs.get("lc_source") == "summarization")


def _reply_at(messages: Sequence[Any], calls: Sequence[Json]) -> int:
    """The position of the last reply, if it makes these calls. Otherwise they come after all the messages."""
    at = max((at for at, one in enumerate(messages) if isinstance(one, AIMessage)), default=None)
    made = {call["id"] for call in messages[at].tool_calls} if at is not None else set()
    return at if at is not None and {call["id"] for call in calls} <= made else len(messages)


def _call(call: Json) -> ToolCall:
    return ToolCall(call["id"] or "", call["name"], json.dumps(call["args"], ensure_ascii=False, default=str))


def as_messages(messages: Sequence[Any]) -> list[Message]:
    """LangChain's messages as knowdo's."""
    converted: list[Message] = []
    for one in convert_to_messages(messages):
        text = str(one.text)
        if isinstance(one, AIMessage):
            converted.append(assistant_message(text, [*map(_call, one.tool_calls)]))
        elif isinstance(one, ToolMessage):
            failed = one.status == "error"
            converted.append(
                Message(role="tool", tool_call_id=one.tool_call_id, content=text, is_error=failed)
            )
        else:
            converted.append(Message(role=_ROLES.get(one.type) or getattr(one, "role", "user"), content=text))
    return converted
