"""How an order is put to a local model, which is how an audit puts it, and how the reply is read."""

import json
import re
from bisect import bisect_right
from dataclasses import replace

from knowdo.core.agent import Choice
from knowdo.core.calls import Reply, ToolCall, estimate_tokens, estimated_usage
from knowdo.guard.choices import allowed_values, schemas_of
from knowdo.guard.exchange import Refusal
from knowdo.guard.local.order import Order
from knowdo.models.agents import action_in, calls_in, choice_request, free_request
from knowdo.wire import text_tools

Calls = dict[str, ToolCall]


class Asking:
    def __init__(self, order: Order, choice: Choice | None, reason_first: bool, native_tools: bool) -> None:
        self.order, situation = order, order.situation
        self._calls = None if native_tools or choice is None else _call_for_each(order, choice)
        self._choice = None
        if not native_tools and (self._calls is not None or not situation.tools):
            situation = replace(situation, messages=text_tools.in_words(situation.messages), tools=())
        if choice and self._calls is not None:
            self._choice = Choice(tuple(self._calls) or choice.options, marker=choice.marker)
            request = choice_request(replace(situation, reason_first=reason_first), self._choice)
        else:
            request = free_request(replace(situation, tools_in_text=not native_tools))
        if order.named and request.lead:
            request = replace(request, lead=text_tools.start_of(situation.tools[0]["function"]["name"]))
        self.request = replace(request, seed=order.seed)

    @property
    def plain(self) -> bool:
        """Whatever the model writes is content. With tools on offer, only its end tells it from a call."""
        return not self.order.situation.tools and self._choice is None

    def read(self, reply: Reply, limited: bool) -> Reply:
        """The reply as the client is to have it. `limited` says that the model has kept to max_tokens."""
        if reply.finish == "error":
            raise Refusal(502, "model_error", f"The model failed: {reply.detail}")
        reply = self._as_call(reply) or self._free(reply, limited)
        return replace(reply, usage=reply.usage or estimated_usage(self.request, reply))

    def _as_call(self, reply: Reply) -> Reply | None:
        """The option that was named, as its call. Any rationale stays, since a remedy may read it."""
        choice = self._choice
        if not (choice and self._calls and reply.finish == "stop" and (action := action_in(reply, choice))):
            return None
        answer = rf"(?:\A|{re.escape(choice.marker)}\W*){re.escape(action)}\W*\Z"
        rationale = before_stop(re.sub(answer, "", reply.text, flags=re.I), self.order.stops).strip()
        return replace(reply, text=rationale, tool_calls=(self._calls[action],))

    def _free(self, reply: Reply, limited: bool) -> Reply:
        text = before_stop(reply.text, self.order.stops)
        reply = replace(reply, text=text, finish=reply.finish if text == reply.text else "stop")
        if calls := self._called(reply):
            return replace(reply, text=text if reply.tool_calls else "", tool_calls=calls)
        if self.order.situation.must_call and reply.finish == "stop":
            raise Refusal(502, "tool_call_missing", "tool_choice requires a call, and the model made none.")
        return _within(replace(reply, tool_calls=()), None if limited else self.request.max_tokens)

    def _called(self, reply: Reply) -> tuple[ToolCall, ...]:
        situation = self.order.situation
        calls = (calls_in(reply, situation) or ()) if situation.tools else ()
        if situation.must_call:
            offered = {tool["function"]["name"] for tool in situation.tools}
            calls = tuple(call for call in calls if call.name in offered)
        return calls[:1] if self.order.one_call else calls


def before_stop(text: str, stops: tuple[str, ...]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _call_for_each(order: Order, choice: Choice) -> Calls | None:
    """The call that each option stands for; None unless an option alone makes a whole reply."""
    if order.situation.messages[-1]["role"] != "user" or not choice.options:
        return None
    schemas = schemas_of(order.situation.tools)
    if choice.in_text:
        return None if schemas else {}
    if choice.tool is None:
        if any(name not in choice.options or schema.get("required") for name, schema in schemas.items()):
            return None
        return {name: ToolCall("", name, "{}") for name in choice.options if name in schemas} or None
    tool, argument = choice.tool
    if [*schemas] != [tool] or any(name != argument for name in schemas[tool].get("required") or ()):
        return None
    values = {str(value): value for value in allowed_values(schemas[tool], argument)}  # they may be numbers
    return {
        option: ToolCall("", tool, json.dumps({argument: values.get(option, option)}, ensure_ascii=False))
        for option in choice.options
    }


def _within(reply: Reply, limit: int | None) -> Reply:
    text = reply.text
    if limit is None or estimate_tokens(text) <= limit:
        return reply
    end = bisect_right(range(len(text)), limit, key=lambda length: estimate_tokens(text[:length])) - 1
    return replace(reply, text=text[:end].rstrip(), finish="length")
